"""Directory trees with links, unreadable directories, nested copies and edge fragments."""

import errno
import os
import random
import shutil
from pathlib import Path

import pytest
from support import generated_images
from support.cohort_files import CLASSES, train_mil, write_feature_file, write_table
from support.common import create_quick_config

from bach_jax import InputError
from bach_jax.cohorts.cohort import read_cohort
from bach_jax.config.loading import resolve_settings
from bach_jax.datasets.fields_of_view import fit_fields_of_view
from bach_jax.io.directories import make_absolute
from bach_jax.io.listing import list_files

NAMES = sorted(f"{CLASSES[i % 2]}/P{i}/a.png" for i in range(4))
IDC_NAMES = [f"{8800 + i}/{c}/{8800 + i}_idx5_x1_y1_class{c}.png" for i in range(6) for c in "01"]


def list_paths(root, **options):
    return sorted(sample.path for sample in read_cohort(root, **options).samples)


def deny_access(monkeypatch, *directories):
    """File modes do not restrict root, who may run the tests."""
    scandir = os.scandir

    def scan_or_deny(path):
        if Path(path) in directories:
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return scandir(path)

    monkeypatch.setattr(os, "scandir", scan_or_deny)


@pytest.mark.parametrize("seed", range(5))
def test_links_inside_a_tree_add_no_files(tmp_path, seed):
    root = generated_images.write_images(tmp_path / "data", NAMES)
    generated_images.write_images(tmp_path, ["unrelated/a.png"])
    directories, rng = [root, *sorted(root.glob("**/"))], random.Random(seed)
    for index in range(12):
        (rng.choice(directories) / f"a{index}").symlink_to(rng.choice([tmp_path, *directories]))
    assert list_files(root) == list_paths(root) == NAMES


def test_linked_directory_is_read_once_by_the_links_name(tmp_path, caplog):
    generated_images.write_images(tmp_path, ["data/normal/P0/a.png", "store/P1/a.png"])
    for name in ("tumor", "tumor_link"):
        (tmp_path / "data" / name).symlink_to("../store")
    sources = [sample.source.path for sample in read_cohort(tmp_path / "data").samples]
    assert sources == [tmp_path / "data/normal/P0/a.png", tmp_path / "data/tumor/P1/a.png"]
    assert "tumor_link is" in caplog.text


def test_all_unreadable_directories_are_reported(tmp_path, monkeypatch):
    generated_images.write_images(tmp_path, [*NAMES, "lost+found/a.png"])
    (tmp_path / "unmounted").symlink_to("/absent/class")
    deny_access(monkeypatch, *(tmp_path / name for name in ("normal", "tumor/P1", "lost+found")))
    with pytest.raises(InputError, match=r"(?s)normal: Permission.*P1: Permission.*unmounted"):
        read_cohort(tmp_path)
    with pytest.raises(InputError, match="cannot be read") as error:
        list_files(tmp_path)
    assert "lost+found" not in str(error.value)


def test_table_file_search_skips_an_unreadable_directory(tmp_path, monkeypatch, caplog):
    generated_images.write_images(tmp_path, ["images/a.png", "private/b.png"])
    deny_access(monkeypatch, tmp_path / "private")
    (sample,) = read_cohort(write_table(tmp_path / "t.csv", [("a.png", "x")])).samples
    assert sample.source.path == tmp_path / "images/a.png"
    assert "private: Permission denied" in caplog.text


def test_linked_table_reads_the_files_beside_the_link(tmp_path):
    generated_images.write_images(tmp_path, ["raw/a.png", "normalized/a.png"])
    link = tmp_path / "normalized/t.csv"
    link.symlink_to(write_table(tmp_path / "raw/t.csv", [("a.png", "x")]))
    assert read_cohort(link).samples[0].source.path == tmp_path / "normalized/a.png"


def test_make_absolute_resolves_links_only_before_a_parent_reference(tmp_path):
    (tmp_path / "deep/target").mkdir(parents=True)
    (tmp_path / "link").symlink_to("deep/target")
    assert make_absolute(tmp_path / "link/../t.csv") == tmp_path / "deep/t.csv"
    assert make_absolute(tmp_path / "deep/../link/t.csv") == tmp_path / "link/t.csv"


def test_file_and_a_link_to_it_count_once(tmp_path, caplog):
    generated_images.write_images(tmp_path, NAMES)
    (tmp_path / "normal/P0/0.png").symlink_to("a.png")
    assert list_paths(tmp_path) == NAMES
    assert "normal/P0/0.png" in caplog.text


def test_latin1_names_train_and_are_reported(tmp_path):
    for i in range(8):
        name = os.fsdecode(b"data/%b/P%d/caf\xe9%d.h5" % (CLASSES[i % 2].encode(), i, i))
        write_feature_file(tmp_path / name, i)
    result = train_mil(tmp_path / "data", tmp_path / "run", split__folds=2)
    assert len(result.predictions) == 8
    assert (tmp_path / "run/report.html").stat().st_size


@pytest.mark.parametrize("as_zip", [False, True])
def test_nested_copy_of_the_tree_is_excluded(tmp_path, as_zip, caplog):
    root = generated_images.write_images(tmp_path / "data", IDC_NAMES)
    generated_images.write_images(root / "IDC_regular_ps50_idx5", IDC_NAMES)
    cohort = read_cohort(shutil.make_archive(root, "zip", root) if as_zip else root)
    assert (cohort.classes, len(cohort.samples)) == (("0", "1"), len(IDC_NAMES))
    assert "IDC_regular_ps50_idx5, whose 12 images are a second copy" in caplog.text


def test_nested_tree_of_other_images_is_rejected(tmp_path):
    generated_images.write_images(
        tmp_path, IDC_NAMES + [f"normalized/{name}" for name in IDC_NAMES]
    )
    with pytest.raises(InputError, match=r"look like cases.* but normalized does not"):
        read_cohort(tmp_path)
    assert read_cohort(tmp_path, target="([^/]+)/[^/]+$").classes == ("0", "1")


@pytest.mark.parametrize(
    ("shapes", "expected_field"),
    [
        ([(1, 50)], 50),
        ([(50, 1), (30, 50), (3, 3)], 50),
        ([(20, 20)], 50),
        ([(20, 20)] * 3, 20),  # a part of the class, and not fragments
    ],
)
def test_edge_fragments_do_not_reduce_the_fields_of_view(tmp_path, shapes, expected_field):
    generated_images.write_images(
        tmp_path, [f"{label}/{i}.png" for label in CLASSES for i in range(6)], size=50
    )
    for i, (height, width) in enumerate(shapes):
        generated_images.save_image(
            tmp_path / f"tumor/edge{i}.png", generated_images.draw_image(i)[:height, :width]
        )
    settings = fit_fields_of_view(
        resolve_settings(create_quick_config(tmp_path)), read_cohort(tmp_path), explicit_keys=()
    )
    assert settings.crops.fields[-1] == expected_field
