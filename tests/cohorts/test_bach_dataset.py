"""BACH's TFDS builder, with generated images in the layout of the official release."""

import hashlib
import io
import logging
import shutil
import sys
import zipfile

import numpy as np
import pytest
import tensorflow_datasets as tfds
import tifffile
from support import generated_images

from bach_jax import InputError
from bach_jax.cohorts import bach_dataset
from bach_jax.cohorts.cohort import read_cohort
from bach_jax.io import bach
from bach_jax.io.image_files import read_image

NAMES = ["Benign/b032.tif", "InSitu/is001.tif", "Invasive/iv100.tif", "Normal/n046.tif"]
IMAGES = {
    name: np.random.default_rng(seed).integers(0, 256, (30, 40, 3), np.uint8)
    for seed, name in enumerate(NAMES)
}
TOP_DIRECTORY = "ICIAR2018_BACH_Challenge"


def create_archive():
    """Like the official archive, it has 16-bit TIFFs, slides and file browsers' metadata."""
    files = dict.fromkeys(["Photos/Benign/Thumbs.db", "WSI/A01.svs", "WSI/A01_thumb.png"], b"other")
    files["Photos/microscopy_ground_truth.csv"] = b"n046.tif,Normal\r\n"
    for name, pixels in IMAGES.items():
        tiff = io.BytesIO()
        tifffile.imwrite(tiff, pixels * np.uint16(257), photometric="rgb", resolution=(96, 96))
        files[f"Photos/{name}"] = tiff.getvalue()
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(f"{TOP_DIRECTORY}/{name}", data)
            archive.writestr(f"__MACOSX/{TOP_DIRECTORY}/{name}", b"resource fork")
    return buffer.getvalue()


@pytest.fixture
def release(server, tmp_path, monkeypatch):
    """The loopback server, serving the archive at `bach.URL`."""
    server.files["/BACH.zip"] = create_archive()
    monkeypatch.setenv("BACH_JAX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(bach, "IMAGE_SIZE", (40, 30))
    monkeypatch.setattr(bach, "URL", f"{server.url}/BACH.zip")
    monkeypatch.setattr(bach, "MD5", hashlib.md5(server.files["/BACH.zip"]).hexdigest())
    monkeypatch.setattr(bach_dataset, "_IMAGES_PER_SHARD", 2)
    return server


def assert_is_release(cohort):
    assert (cohort.kind, cohort.classes) == ("bach", bach.CLASSES)
    assert [sample.file for sample in cohort.samples] == NAMES
    assert (cohort.samples[0].patient, cohort.compute_median_mpp()) == ("11", 0.42)
    for sample in cohort.samples:
        np.testing.assert_array_equal(read_image(sample.source), IMAGES[sample.file])


def test_builder_gives_images_labels_patients_and_splits(release, tmp_path):
    builder = tfds.builder("bach", data_dir=tmp_path / "tfds")
    builder.download_and_prepare()
    splits = tfds.data_source("bach", data_dir=tmp_path / "tfds")
    actual = {
        split: [(x["file_name"], bach.CLASSES[x["label"]], x["patient"]) for x in examples]
        for split, examples in splits.items()
    }
    assert actual == {
        "train": [
            (b"b032.tif", "Benign", b"11"),
            (b"is001.tif", "InSitu", b""),
            (b"iv100.tif", "Invasive", b""),
        ],
        "test": [(b"n046.tif", "Normal", bach.load_patients()["n046"].encode())],
    }
    for example, pixels in zip([*splits["train"], *splits["test"]], IMAGES.values(), strict=True):
        np.testing.assert_array_equal(example["image"], pixels)
    assert "tensorflow" not in sys.modules

    (tmp_path / "link").symlink_to(shutil.move(builder.data_dir, tmp_path / "moved"))
    assert_is_release(read_cohort(tmp_path / "link"))


def test_default_cohort_is_read_from_the_dataset(release, tmp_path, caplog, capsys):
    with caplog.at_level(logging.INFO, "bach_jax"):
        assert_is_release(read_cohort(None))
    assert "CC BY-NC-ND 4.0" in caplog.text
    assert not capsys.readouterr().out

    archive = shutil.move(bach.get_archive_path(), tmp_path)
    release.files.clear()
    assert_is_release(read_cohort(None))

    shutil.unpack_archive(archive, tmp_path / "unpacked")
    directory = tmp_path / "unpacked" / TOP_DIRECTORY
    for root in (archive, directory.parent, directory, directory / "Photos"):
        assert_is_release(read_cohort(root))


def test_evicted_dataset_is_rebuilt_from_the_archive(release):
    for path in read_cohort(None).root.iterdir():
        path.unlink()
    release.files.clear()
    assert_is_release(read_cohort(None))


def test_damaged_dataset_is_reported(release):
    root = read_cohort(None).root
    min(root.glob("bach-train.*")).write_bytes(b"truncated")
    with pytest.raises(InputError, match=r"b032\.tif in .* is damaged"):
        read_image(read_cohort(None).samples[0].source)
    (root / "dataset_info.json").write_text("{")
    with pytest.raises(InputError, match=r"is damaged.*Delete that directory"):
        read_cohort(None)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "must be a directory or a zip archive"),
        (["Benign/1.png"], "one copy of BACH's images"),
        (["raw/b001.png", "normalized/b001.png"], "one copy of BACH's images"),
        (["Benign/b001.png"], r"b001\.png has the size"),
    ],
)
def test_builder_rejects_other_images(tmp_path, names, message):
    generated_images.write_images(tmp_path / "source", names)
    builder = tfds.builder("bach", source=tmp_path / "source", data_dir=tmp_path / "tfds")
    with pytest.raises(InputError, match=message):
        builder.download_and_prepare()
    assert not builder.is_prepared()


def test_real_images_round_trip(real_data, tmp_path):
    source = tmp_path / "source"
    source.mkdir()
    for path in sorted((real_data / "bach").glob("*/*001.jpg")):
        shutil.copy(path, source)
    builder = tfds.builder("bach", source=source, data_dir=tmp_path)
    builder.download_and_prepare()
    cohort = read_cohort(builder.data_dir)
    assert (cohort.classes, cohort.compute_median_mpp()) == (bach.CLASSES, bach.MPP)
    expected = {sample.file: sample.source for sample in read_cohort(real_data / "bach").samples}
    for sample in cohort.samples:
        np.testing.assert_array_equal(read_image(sample.source), read_image(expected[sample.file]))
