"""`embed`'s output directory: resuming, shards, concurrent jobs and the user's files."""

import os
import shutil
import signal
import subprocess
import sys

import h5py
import numpy as np
import pytest
import tifffile
from PIL import Image
from support import slides, vit_parity
from support.embedding import (
    OPTIONS,
    draw_section,
    get_modification_times,
    run_embed,
    write_slide_directory,
)

from bach_jax.core.errors import InputError
from bach_jax.features.bag_files import open_bag
from bach_jax.images.tissue_mask import TissueMask
from bach_jax.io.listing import list_directory
from bach_jax.workflows import feature_directory
from bach_jax.workflows.embed import EmbedOptions
from bach_jax.workflows.shards import select_shard


@pytest.fixture
def slide_directory(tmp_path):
    return write_slide_directory(tmp_path / "slides")


def test_mask_thumbnails_are_not_listed_as_images(slide_directory, tmp_path):
    run_embed([slide_directory], tmp_path / "out")
    (tmp_path / "copy").mkdir()
    shutil.copy(tmp_path / "out/a.mask.jpg", tmp_path / "copy")
    Image.fromarray(draw_section(0)).save(tmp_path / "copy/own.mask.jpg")
    assert list_directory(tmp_path / "copy").images == ["own.mask.jpg"]


def test_a_table_beside_the_slides_causes_no_warning(slide_directory, tmp_path, caplog):
    for name in ("labels.csv", "notes.docx"):
        (slide_directory / name).write_text("slide,label")
    run_embed([slide_directory], tmp_path / "out")
    assert "Skipped 1 of the files" in caplog.text
    assert "labels.csv" not in caplog.text


def test_only_missing_or_changed_inputs_are_encoded_again(slide_directory, tmp_path):
    output_directory = tmp_path / "out"
    files = run_embed([slide_directory], output_directory)
    before, features = get_modification_times(output_directory), open_bag(files[0]).read()
    moved = shutil.copytree(slide_directory, tmp_path / "scratch")
    assert run_embed([moved], output_directory) == files
    assert get_modification_times(output_directory) == before

    files[2].unlink()
    slides.write_svs(slide_directory / "b.svs", draw_section(0))
    run_embed([slide_directory], output_directory)
    changed = {
        path.name
        for path, mtime in get_modification_times(output_directory).items()
        if mtime != before[path]
    }
    assert changed - {"quality.html"} == {"b.h5", "b.mask.jpg", "c.h5", "c.mask.jpg"}
    np.testing.assert_allclose(open_bag(files[1]).read(), features, atol=1e-5)

    run_embed(
        [slide_directory / "a.svs"], output_directory, EmbedOptions(0.25, 0.5, 96)
    )  # its scale is corrected
    assert open_bag(files[0]).tile_size == 192


@pytest.mark.parametrize(
    ("options", "changes", "message"),
    [
        (EmbedOptions(None, 1.0, 96), {}, "--tile-mpp 0.5"),
        (EmbedOptions(None, 0.5, 64), {}, "--tile-size 96"),
        (OPTIONS, {"crops__stride": 48}, "crops.stride 96"),
        (OPTIONS, {"model__tokens": "mean"}, "model.tokens class"),
        (OPTIONS, {"model__weights": vit_parity.DIRECTORY / "dinov2"}, "encoder timm"),
    ],
)
def test_one_directory_holds_one_kind_of_features(
    slide_directory, tmp_path, options, changes, message
):
    run_embed([slide_directory / "a.svs"], tmp_path / "out")
    with pytest.raises(InputError, match=message):
        run_embed([slide_directory / "b.svs"], tmp_path / "out", options, **changes)
    assert not (tmp_path / "out/b.h5").exists()


def test_a_job_with_other_settings_that_finishes_first_stops_this_one(
    slide_directory, tmp_path, monkeypatch
):
    other = run_embed([slide_directory / "b.svs"], tmp_path / "other", EmbedOptions(None, 0.5, 64))[
        0
    ]
    write_mask = feature_directory.FeatureDirectory.write_mask

    def write_other_job_first(*arguments):
        shutil.copy(other, tmp_path / "out/z.h5")
        write_mask(*arguments)

    monkeypatch.setattr(feature_directory.FeatureDirectory, "write_mask", write_other_job_first)
    with pytest.raises(InputError, match="--tile-size 64"):
        run_embed([slide_directory / "a.svs"], tmp_path / "out")
    assert [path.name for path in (tmp_path / "out").glob("*.h5")] == ["z.h5"]


def test_unrelated_files_are_not_replaced(slide_directory, tmp_path):
    output_directory = tmp_path / "out"
    run_embed([slides.write_svs(tmp_path / "elsewhere/a.svs", draw_section(2))], output_directory)
    (output_directory / "b.h5").write_text("notes")
    (output_directory / "tumor").mkdir()
    Image.fromarray(draw_section(0)).save(output_directory / "tumor/c.mask.jpg")
    before = get_modification_times(output_directory)
    with pytest.raises(InputError, match=r"(?s)another image.*b\.h5 would be lost.*c\.mask\.jpg"):
        run_embed([slide_directory], output_directory)
    assert get_modification_times(output_directory) == before

    with h5py.File(output_directory / "b.h5", "w") as file:
        file["features"] = np.ones((3, 8))
    with pytest.raises(InputError, match="another tool's features"):
        run_embed([slide_directory], output_directory)


def test_interruption_leaves_no_partial_file(slide_directory, tmp_path, monkeypatch):
    def write_and_interrupt(path, *_):
        path.write_bytes(b"half")
        raise KeyboardInterrupt

    monkeypatch.setattr(feature_directory, "write_bag", write_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        run_embed([slide_directory / "a.svs"], tmp_path / "out")
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["a.mask.jpg"]


def test_shards_fill_one_directory(slide_directory, tmp_path, monkeypatch):
    first = run_embed([slide_directory], tmp_path / "out", shard=(0, 2))
    for name, value in {"ID": 2, "MIN": 1, "MAX": 2, "COUNT": 2}.items():
        monkeypatch.setenv(f"SLURM_ARRAY_TASK_{name}", str(value))
    second = run_embed([slide_directory], tmp_path / "out")
    assert [[path.stem for path in shard] for shard in (first, second)] == [["a", "c"], ["b"]]
    assert run_embed([slide_directory], tmp_path / "out", shard=(5, 6)) == []
    assert (
        len(run_embed([slide_directory / "a.svs"], tmp_path / "out")) == 1
    )  # the task's own slide


@pytest.mark.parametrize("tasks", [range(4), range(1, 4), range(10, 31, 5), [7], [1, 2, 5]])
def test_the_tasks_of_an_array_take_each_input_once(tasks, monkeypatch):
    def select_inputs(task):
        values = {"ID": task, "MIN": tasks[0], "MAX": tasks[-1], "COUNT": len(tasks)}
        for name, value in (values | {"STEP": getattr(tasks, "step", 1)}).items():
            monkeypatch.setenv(f"SLURM_ARRAY_TASK_{name}", str(value))
        return select_shard(range(11), None)

    if tasks == [1, 2, 5]:
        with pytest.raises(InputError, match="--shard"):
            select_inputs(1)
    else:
        assert sorted(item for task in tasks for item in select_inputs(task)) == list(range(11))


@pytest.mark.parametrize("windows", ["separate", "dense"])
def test_slide_edited_between_sampled_bytes_is_embedded_again(tmp_path, windows, monkeypatch):
    # The edit is also outside the pixels that give the slide's key.
    for name in ("digest", "detail_hash"):
        monkeypatch.setattr(TissueMask, name, "unchanged")
    uncompressed = {"factors": (1,), "compression": None, "compressionargs": None}
    path = slides.write_svs(tmp_path / "a.svs", draw_section(0), **uncompressed)
    (output,) = run_embed([path], tmp_path / "out", model__windows=windows)
    before, features = get_modification_times(tmp_path / "out"), open_bag(output).read()
    os.utime(path)
    run_embed([path], tmp_path / "out", model__windows=windows)
    assert get_modification_times(tmp_path / "out") == before

    sampled_hash = feature_directory._hash_sampled_chunks(path)
    content = bytearray(path.read_bytes())
    with tifffile.TiffFile(path) as tiff:
        tile_start = tiff.pages[0].dataoffsets[8]  # all tissue
    period = (len(content) - 2**14) / 63
    start = round((tile_start // period + 1) * period) + 20_000
    content[start : start + 30_000] = bytes(max(x - 20, 0) for x in content[start:][:30_000])
    path.write_bytes(content)
    assert feature_directory._hash_sampled_chunks(path) == sampled_hash
    run_embed([path], tmp_path / "out", model__windows=windows)
    assert np.abs(open_bag(output).read() - features).max() > 1e-3


def test_next_run_removes_the_temporary_directory_of_a_killed_job(slide_directory, tmp_path):
    program = (
        "import os, pathlib, sys; from bach_jax.io.shared_directory import write_atomically; "
        "write_atomically(pathlib.Path(sys.argv[1]), "
        "lambda path: (path.write_text('half'), os.kill(os.getpid(), 9)))"
    )
    command = [sys.executable, "-c", program, tmp_path / "out/tumor/c.h5"]
    assert subprocess.run(command, check=False).returncode == -signal.SIGKILL
    assert len(list((tmp_path / "out").rglob(".draft-*"))) == 1
    (unrelated := tmp_path / "out/.draft-paper").mkdir()
    (unrelated / "notes.txt").touch()
    run_embed([slide_directory / "a.svs"], tmp_path / "out")
    assert list((tmp_path / "out").rglob(".draft-*")) == [unrelated]
