"""Measures bach-jax's time and peak memory on large slides and cohorts.

python -m benchmarks.scaling DATA --only maps tiles

DATA contains bach/<Class>/ images and, for `maps`, regions/*.svs. `streaming` needs 60 GB of disk,
and runs only if it is named.
"""

import functools
import json
from argparse import Namespace
from pathlib import Path

import numpy as np

from benchmarks import inputs
from benchmarks.inputs import MPP, remove_directory
from benchmarks.measurement import create_parser, print_timings, run_job
from benchmarks.reading import time_cores
from benchmarks.suite import run_suite

_JAX_TRAINING = "benchmarks.jobs.jax_training"
_time_command = functools.partial(run_job, "benchmarks.jobs.command.time_command")


def time_large_slides(arguments: Namespace, workdir: Path) -> None:
    cohort, run_path = (
        inputs.copy_small_cohort(inputs.list_bach_images(arguments.data), workdir),
        workdir / "demo",
    )
    run_job("benchmarks.jobs.jax_inference.create_run", "demo", cohort, run_path)
    timings = {}
    for size in (10_240, 20_480, 40_960):
        slide = inputs.write_sparse_slide(workdir / f"{size}.svs", (100_000, 80_000), size)
        timings[f"{(size * MPP / 1000) ** 2:.0f} mm² of tissue"] = _time_command(
            "predict", run_path, slide, "--out", remove_directory(workdir / "predictions")
        )
    print_timings("`predict` on a slide of 100,000×80,000, with the tiny backbone", timings)


def time_dense_maps(arguments: Namespace, workdir: Path) -> None:
    """Train `best`, predict on slides of real tissue, and retrain with one annotation."""
    regions, directory = (
        sorted(arguments.data.glob("regions/*.svs")),
        remove_directory(workdir / "maps"),
    )
    remove_directory(workdir / "cache")
    directory.mkdir()
    run_path, retrained_path = directory / "run", directory / "retrained"
    train = functools.partial(_time_command, "train", "--config", "best", "--workdir")
    timings = {"train on BACH": train(run_path, f"--config.data.root={arguments.data / 'bach'}")}
    for column_count, row_count in ((5, 6), (9, 9)):
        slide = directory / f"{column_count}.svs"
        inputs.write_region_mosaic(slide, regions, column_count, row_count)
        timings[f"predict, {3.65 * column_count * row_count:.0f} mm²"] = _time_command(
            "predict", run_path, slide, "--out", directory / "first"
        )
    slide = directory / "5.svs"
    table = _write_annotated_table(run_path, arguments.data / "bach", slide)
    timings["train again, with an annotation"] = train(
        retrained_path, f"--config.data.root={table}"
    )
    timings["predict again, 110 mm²"] = _time_command(
        "predict", retrained_path, slide, "--out", directory / "second"
    )
    print_timings("Whole commands, with best", timings)


def _write_annotated_table(run_path: Path, image_directory: Path, mosaic: Path) -> Path:
    """List a run's images and `mosaic`, with the invasive tumor of one region annotated."""
    ring = [(3 * 4096 + x, y) for x, y in ((1500, 1000), (3800, 1000), (3800, 3500), (1500, 3500))]
    feature = {
        "type": "Feature",
        "geometry": {"type": "Polygon", "coordinates": [[*ring, ring[0]]]},
        "properties": {"classification": {"name": "Invasive"}},
    }
    mosaic.with_suffix(".geojson").write_text(json.dumps([feature]))
    samples = json.loads((run_path / "run.json").read_text())["samples"]
    rows = [f"{image_directory.absolute() / s['file']},{s['label']},{s['group']}" for s in samples]
    table = mosaic.with_suffix(".csv")
    table.write_text("\n".join(["path,label,patient", *rows, f"{mosaic.name},,A03"]))
    return table


def time_small_tiles(arguments: Namespace, workdir: Path) -> None:
    images, timings = inputs.list_bach_images(arguments.data), {}
    for count in (1000, 10_000):
        cohort = inputs.write_tile_cohort(images, workdir / f"tiles_{count}", count)
        flags = f"--config.data.root={cohort}", f"--config.data.mpp={MPP}"
        timings[f"{count:,} tiles"] = _time_command(
            "train", "--config", "quick", *flags, "--workdir", remove_directory(workdir / "run")
        )
    print_timings("Training quick on tiles of 96 px, from the files to the report", timings)


def time_preparation(arguments: Namespace, workdir: Path) -> None:
    cohort = inputs.write_shifted_cohort(
        inputs.list_bach_images(arguments.data), workdir / "tif", 400, ".tif"
    )
    for function, title in {
        "time_preparation": "Preparing 400 16-bit TIFFs",
        "time_startup": "From the start of the process to the first step of conv3_concat",
    }.items():
        names = ("first run", "second run")
        print_timings(
            title, {name: run_job(f"{_JAX_TRAINING}.{function}", cohort) for name in names}
        )


def time_large_bags(arguments: Namespace, workdir: Path) -> None:
    table = inputs.write_bags(workdir / "bags", inputs.generate_bags(500, 10_000, 768, np.float16))
    run_path, overrides = remove_directory(workdir / "run"), {"train.epochs": 1, "split.fold": 0}
    timing = run_job(f"{_JAX_TRAINING}.time_mil", table, run_path, overrides)
    print_timings("mil on 500 bags of 10,000 × 768", {"One fold, one epoch": timing})


def time_streaming(arguments: Namespace, workdir: Path) -> None:
    images, timings = inputs.list_bach_images(arguments.data), {}
    for count in (400, 4000):
        cohort = inputs.write_shifted_cohort(images, workdir / str(count), count, ".jpg")
        timings[f"{count} images"] = run_job(
            f"{_JAX_TRAINING}.time_training", "z_concat", cohort, 60, 120
        )
    print_timings("Training z_concat, per sample", timings)


BENCHMARKS = {
    "slides": time_large_slides,
    "cores": lambda arguments, workdir: time_cores(workdir),
    "maps": time_dense_maps,
    "tiles": time_small_tiles,
    "preparation": time_preparation,
    "bags": time_large_bags,
    "streaming": time_streaming,
}


if __name__ == "__main__":
    run_suite(create_parser(__doc__), BENCHMARKS, optional=["streaming"])
