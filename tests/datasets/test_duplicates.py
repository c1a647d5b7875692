"""Duplicates stay on one side of a split, and `evaluate` marks them as seen."""

import numpy as np
import pytest
from PIL import Image, ImageOps
from support import slides
from support.common import create_quick_config, read_csv
from support.generated_images import draw_image, save_image, write_images

from bach_jax.cohorts.cohort import read_cohort
from bach_jax.cohorts.patients import merge_groups
from bach_jax.core.errors import InputError
from bach_jax.datasets.dataset import Dataset
from bach_jax.datasets.duplicates import find_duplicates
from bach_jax.images import hashing
from bach_jax.images.crops import CropGeometry
from bach_jax.io.image_files import load_pixels
from bach_jax.workflows.evaluate import evaluate
from bach_jax.workflows.stain import StainNormalizer
from bach_jax.workflows.train import train

TRANSPOSITIONS = list(Image.Transpose)  # the seven rotations and flips other than the identity


def find_duplicate_groups(root):
    cohort = read_cohort(root)
    pairs = find_duplicates(Dataset(cohort, CropGeometry((8,), 8, "random", 8, 8, 0.3)))
    files = [sample.file for sample in cohort.samples]
    return dict(zip(files, merge_groups(files, pairs), strict=True))


@pytest.mark.parametrize("suffix", [".png", ".jpg"])
def test_finds_every_rotation_and_flip_and_nothing_else(tmp_path, suffix):
    for seed, transposition in enumerate(TRANSPOSITIONS):
        image = Image.open(save_image(tmp_path / f"a/{seed}.png", draw_image(seed, 120, 170)))
        copy = ImageOps.scale(image, 0.8) if suffix == ".jpg" else image
        copy.transpose(transposition).save(tmp_path / f"a/{seed}_copy{suffix}", quality=85)
    assert all(
        group == f"a/{file[2]}.png" for file, group in find_duplicate_groups(tmp_path).items()
    )


def test_a_flipped_tile_that_is_mostly_glass_is_found(tmp_path):
    pixels = np.full((96, 96, 3), 250, np.uint8)
    pixels[:36, :36] = draw_image(0, 36, 36)
    save_image(tmp_path / "a/0.png", pixels)
    save_image(tmp_path / "a/1.png", pixels[::-1])
    assert len(set(find_duplicate_groups(tmp_path).values())) == 1


def test_groups_exact_duplicates_but_not_blank_images(tmp_path):
    for name in ("a/1.png", "a/2.png"):
        save_image(tmp_path / name, draw_image(0))
    for name in ("a/3.png", "a/4.png", "b/5.png"):
        save_image(tmp_path / name, np.full((96, 96, 3), 244, np.uint8))
    assert [group[2] for group in find_duplicate_groups(tmp_path).values()] == list("11345")
    save_image(tmp_path / "b/6.png", np.rot90(draw_image(0)))
    with pytest.raises(InputError, match=r"(?s)different labels.*a/1\.png and b/6\.png"):
        find_duplicate_groups(tmp_path)


def test_hash_index_matches_exhaustive_search():
    rng = np.random.default_rng(0)
    stored, index = rng.random((2000, 256)) < 0.5, hashing.PerceptualHashIndex()
    for row, bits in enumerate(stored):
        index.add(row, np.packbits(bits).tobytes().hex())
    for row in range(200):
        query = stored[row].copy()
        query[rng.choice(256, rng.integers(30), replace=False)] ^= True
        expected = np.flatnonzero((stored != query).sum(axis=1) <= 24).tolist()
        assert [
            n for n, _ in index.find_neighbors([np.packbits(query).tobytes().hex()])
        ] == expected


def test_real_images_match_only_their_own_rotations(real_data, tmp_path):
    for index, path in enumerate(sorted(real_data.glob("breakhis/*/*.jpg"))[::12]):
        save_image(tmp_path / f"a/{index}.jpg", load_pixels(path))
        Image.open(path).transpose(TRANSPOSITIONS[index % 7]).save(tmp_path / f"a/{index}.t.jpg")
    assert all(
        g.split(".")[0] == f.split(".")[0] for f, g in find_duplicate_groups(tmp_path).items()
    )
    assert len(set(find_duplicate_groups(tmp_path).values())) == index + 1


@pytest.mark.parametrize("method", ["macenko", "reinhard"])
def test_restained_copies_of_real_crops_are_found(real_data, tmp_path, method):
    crops = [load_pixels(path)[:300, :400] for path in sorted(real_data.glob("bach/Benign/*"))[:12]]
    normalizer = StainNormalizer(crops[0], method)
    for index, crop in enumerate(crops):
        save_image(tmp_path / f"a/{index}.png", crop)
        save_image(tmp_path / f"a/{index}.n.png", normalizer(crop))
    groups = find_duplicate_groups(tmp_path)
    assert all(group.split(".")[0] == file.split(".")[0] for file, group in groups.items())
    assert len(set(groups.values())) == len(crops)


def test_finds_a_recolored_duplicate_with_a_distant_hash(tmp_path):
    pixels = draw_image(0, 200, 200)
    recolored = (pixels * np.linspace(1, 0.45, 200)[None, :, None]).astype(np.uint8)
    first_hash, second_hash = (
        int(hashing.compute_perceptual_hashes(p)[0], 16) for p in (pixels, recolored)
    )
    assert (first_hash ^ second_hash).bit_count() > 24
    save_image(tmp_path / "a/0.png", pixels)
    save_image(tmp_path / "a/1.png", recolored)
    assert len(set(find_duplicate_groups(tmp_path).values())) == 1


def test_split_by_image_keeps_rotated_duplicates_together(tmp_path, without_page):
    for seed in range(8):
        for transposition in range(4):
            name = f"data/{'ab'[seed % 2]}/{transposition}_{seed}.png"
            save_image(tmp_path / name, np.rot90(draw_image(seed, 200, 200), transposition))
    run = train(
        create_quick_config(tmp_path / "data", split__by="image", train__steps=1), tmp_path / "r"
    )
    assert len({(r["file"][-5], r["fold"]) for r in read_csv(run.path / "predictions.csv")}) == 8


def read_seen_column(output_directory):
    return [row["seen"] for row in read_csv(output_directory / "predictions.csv")]


def test_rotated_training_image_is_marked_as_seen(run, cohort, tmp_path, without_page):
    original = Image.open(cohort.parent / run.samples[0].file)
    directory = tmp_path / "data" / run.samples[0].label
    save_image(directory / "new.png", slides.draw_tissue("cords_smooth"))
    for transposition in TRANSPOSITIONS:
        original.transpose(transposition).save(
            directory / f"rotated{transposition.value}.jpg", quality=85
        )
    evaluate(run.path, tmp_path / "data", tmp_path / "out", mpp=0.5)
    assert read_seen_column(tmp_path / "out") == ["0"] + ["1"] * 7


@pytest.fixture(scope="module")
def numbered_run(tmp_path_factory):
    """A run on case directories numbered 1 to 8."""
    directory = tmp_path_factory.mktemp("numbered")
    write_images(directory / "data", [f"{'ab'[p % 2]}/{p}/0.png" for p in range(1, 9)], size=200)
    return train(create_quick_config(directory / "data", train__steps=1), directory / "run")


def test_matching_numeric_patient_ids_require_confirmation(numbered_run, tmp_path, without_page):
    write_images(tmp_path, [f"{p}.png" for p in (7, 8, 9)], size=200)
    table = tmp_path / "t.csv"
    table.write_text("path,label,patient\n7.png,a,7\n8.png,b,08\n9.png,a,9\n")
    with pytest.raises(InputError, match=r"2 patient ids .* 7, 8\. .*--same-patients"):
        evaluate(numbered_run.path, table, tmp_path / "out", mpp=0.5)
    for answer, expected in ((True, "110"), (False, "000")):
        evaluate(numbered_run.path, table, tmp_path / "out", mpp=0.5, same_patients=answer)
        assert read_seen_column(tmp_path / "out") == list(expected)

    # A training image with the same id confirms that the ids are shared.
    training_image = numbered_run.path.parent / "data/a/2/0.png"
    table.write_text(table.read_text() + f"{training_image},a,2\n")
    evaluate(numbered_run.path, table, tmp_path / "out", mpp=0.5)
    assert sorted(read_seen_column(tmp_path / "out")) == list("0111")


def test_single_case_directory_of_a_training_patient_is_seen(numbered_run, tmp_path, without_page):
    write_images(tmp_path / "data", ["a/2/new.png", "b/77/new.png"], size=200)
    evaluate(numbered_run.path, tmp_path / "data", tmp_path / "out", mpp=0.5, same_patients=True)
    assert read_seen_column(tmp_path / "out") == ["1", "0"]


def test_a_later_visit_of_a_training_patient_is_seen(tmp_path, without_page):
    names = [f"{'ab'[p % 2]}/P1{p}_{year}0304/0.png" for p in range(4) for year in (2021, 2022)]
    root = write_images(tmp_path / "data", names, size=200)
    run = train(create_quick_config(root, train__steps=1), tmp_path / "run")
    layouts = {"a/P10_20230101 b/P77_20230101": "10", "a/P10_1 a/P10_2": "11"}
    for index, (directories, expected) in enumerate(layouts.items()):
        new_root = write_images(
            tmp_path / f"new{index}", [f"{f}/0.png" for f in directories.split()], 200
        )
        evaluate(run.path, new_root, tmp_path / f"out{index}", mpp=0.5, same_patients=True)
        assert read_seen_column(tmp_path / f"out{index}") == list(expected)


def test_evaluate_uses_the_runs_patient_pattern(tmp_path, without_page):
    names = [f"{'ab'[p % 2]}/H2019-77{p}0_x.png" for p in range(4)]
    root = write_images(tmp_path / "data", names, size=200)
    run = train(
        create_quick_config(root, data__patient=r"/(.+)_", train__steps=1), tmp_path / "run"
    )
    write_images(tmp_path / "new", ["a/H2019-7700_y.png", "a/H2020-1111_y.png"], size=200)
    evaluate(run.path, tmp_path / "new", tmp_path / "out", mpp=0.5)
    assert read_seen_column(tmp_path / "out") == ["1", "0"]
    write_images(tmp_path / "unlike", ["a/1.png"], size=200)
    assert evaluate(run.path, tmp_path / "unlike", tmp_path / "other", mpp=0.5)["photos"] == 1
