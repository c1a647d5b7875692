"""Kills each kind of long job at random times, and checks that its final output is unchanged.

    cd tests
    python -m support.interruptions                        # every kind, 10 kills each
    python -m support.interruptions embed pack --kills 3

This takes several minutes, so it is not part of the test suite. To add a kind, write a function
that creates its inputs and returns a `Job`, and add it to `JOB_FACTORIES`.
"""

import argparse
import contextlib
import hashlib
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

from bach_jax.cohorts import synthetic
from support import slides
from support.common import FileServer, create_train_command, format_config_flags

RANDOM = random.Random(0)
BACH_JAX = (sys.executable, "-m", "bach_jax")
TINY_VIT = {"model.weights": Path(__file__).parents[1].absolute() / "references/vit/timm"}
TINY_VIT |= {"crops.size": 32}
FREQUENT_CHECKPOINTS = "--config.train.checkpoint_seconds=0.1"
SMALL_FINE_TUNE = {"split__fold": 0, "stain__method": "none", "train__batch_size": 4}
SMALL_FINE_TUNE |= {"crops__fields": 256, "crops__stride": 256, "model__fusion": "none"}
RUN_OUTPUTS = ("*.csv", "metrics.json", "**/*.safetensors")
DOWNLOAD_SCRIPT = """
import sys, pathlib
from bach_jax.core.download import download_file
download_file(sys.argv[1], pathlib.Path("out/a").absolute(), "md5", sys.argv[2], "")
"""
EXPLORE_SCRIPT = """
import os, sys, bach_jax
explorer = bach_jax.open_features(sys.argv[1], sample=100)
os.makedirs("out", exist_ok=True)
explorer.compute_slide_map().to_csv("out/slides.csv")
explorer.compute_tile_map().to_csv("out/tiles.csv")
explorer.find_neighbors("0", 0).to_csv("out/neighbors.csv")
"""


class Job(NamedTuple):
    """A command that writes to `out`, and caches in `cache`, in its own working directory."""

    command: list
    trigger_pattern: str  # each kill follows the next modification of a matching path
    max_delay_seconds: float  # from that modification to the kill
    output_patterns: tuple[str, ...]  # the files in `out` that must equal an uninterrupted job's
    initial_output: Path | None = None  # copied to `out` before the first start


def create_download_job(inputs):
    data, server = np.random.default_rng(0).bytes(2**29), FileServer()
    server.files["/a"], server.handle_error = data, lambda *_: None
    arguments = [f"{server.url}/a", hashlib.md5(data).hexdigest()]
    return Job([sys.executable, "-c", DOWNLOAD_SCRIPT, *arguments], "out/a.part", 0.01, ("a",))


def create_prepare_job(inputs):
    command = create_train_command(ensure_cohort(inputs), "out", split__fold=0)
    return Job(command, "cache/prepared/*/*.array_record", 0.15, RUN_OUTPUTS)


def create_train_job(inputs):
    command = create_train_command(ensure_cohort(inputs), "out", split__fold=0, train__steps=300)
    return Job([*command, FREQUENT_CHECKPOINTS], "out/tensorboard/*/*", 1.5, RUN_OUTPUTS)


def create_checkpoint_job(inputs):
    return Job(create_train_job(inputs).command, "out/*/checkpoints/*", 0.05, RUN_OUTPUTS)


def create_constant_schedule_command(inputs, workdir, **overrides):
    overrides = SMALL_FINE_TUNE | {"train__schedule": "constant"} | overrides
    return create_train_command(ensure_cohort(inputs), workdir, **overrides)


def create_kept_steps_job(inputs):
    command = create_constant_schedule_command(inputs, "out", train__keep_every=6)
    outputs = (*RUN_OUTPUTS, "fold_*/step_*/scores.json")
    return Job([*command, FREQUENT_CHECKPOINTS], "out/fold_*/step_*/*", 0.05, outputs)


def create_extension_job(inputs):
    run_to_completion(create_constant_schedule_command(inputs, "short"), inputs)
    command = create_constant_schedule_command(inputs, "out", train__steps=60)
    outputs = (*RUN_OUTPUTS, "report_step_*/metrics.json", "fold_*/step_*/scores.json")
    return Job([*command, FREQUENT_CHECKPOINTS], "out/**/*step_*", 0.002, outputs, inputs / "short")


def create_lora_job(inputs):
    overrides = SMALL_FINE_TUNE | TINY_VIT | {"model__backbone": "vit", "model__lora_rank": 2}
    command = create_train_command(ensure_cohort(inputs), "out", train__steps=200, **overrides)
    return Job([*command, FREQUENT_CHECKPOINTS], "out/*/checkpoints/*", 0.1, RUN_OUTPUTS)


def create_sweep_job(inputs):
    overrides = {"data.root": ensure_cohort(inputs), "data.mpp": 4, "split.fold": 0} | TINY_VIT
    options = [*format_config_flags(overrides), "--vary", "train.penalty", "0.1", "100"]
    outputs = ("selection.*", "comparison.csv", "*/*.csv", "**/*.safetensors")
    command = [*BACH_JAX, "sweep", "best", *options, "--out", "out"]
    return Job(command, "out/inner/*/fold_*/*", 0.02, outputs)


def create_predict_job(inputs):
    pixels = np.tile(slides.draw_tissue("nests_smooth"), (24, 18, 1))
    slide = slides.write_svs(inputs / "s.svs", pixels)
    command = [*BACH_JAX, "predict", ensure_run(inputs), slide, "--out", "out"]
    return Job(command, "out/.slides/*/*/*", 0.1, ("*.csv", "*.geojson", "s.html"))


def create_embed_job(inputs):
    for seed in range(12):
        slides.write_svs(inputs / f"slides/{seed}.svs", slides.draw_section(seed=seed))
    options = ["--config", "embed", *format_config_flags(TINY_VIT), "--tile-size", "64"]
    command = [*BACH_JAX, "embed", inputs / "slides", *options, "--out", "out"]
    return Job(command, "out/.draft-*/*", 0.01, ("*.h5", "*.jpg", "quality.html"))


def create_quality_page_job(inputs):
    """The page is written after the last feature file."""
    return create_embed_job(inputs)._replace(trigger_pattern="out/11.h5", max_delay_seconds=0.005)


def create_mil_job(inputs):
    overrides = {"data.root": ensure_bags(inputs), "split.folds": 2, "train.members": 2}
    command = create_config_command("mil", overrides | {"train.epochs": 30})
    return Job([*command, FREQUENT_CHECKPOINTS], "out/fold_*/**/*", 0.3, RUN_OUTPUTS)


def create_survival_job(inputs):
    job = create_mil_job(inputs)
    outcome = {"data.target": "months", "data.event": "died", "data.covariates": "age"}
    return job._replace(command=job.command + format_config_flags(outcome | {"task": "survival"}))


def create_maps_job(inputs):
    overrides = {"data.root": ensure_cohort(inputs), "data.mpp": 4, "split.folds": 2}
    command = create_config_command("best", overrides | TINY_VIT)
    return Job(command, "cache/maps/*/*", 0.05, RUN_OUTPUTS)


def create_dense_job(inputs):
    return create_maps_job(inputs)._replace(trigger_pattern="out/fold_*/*")


def create_cached_job(inputs):
    overrides = {"crops__sampling": "grid", "model__frozen": "conv2", "train__cache": True}
    command = create_train_command(ensure_cohort(inputs), "out", split__fold=0, **overrides)
    return Job(command, "cache/features/*/*.npy", 0.05, RUN_OUTPUTS)


def create_refit_job(inputs):
    slide = slides.write_svs(inputs / "annotated.svs", slides.draw_section())
    slides.write_qupath(slide, [("nests_smooth", slides.get_corners(*slides.TISSUE_BOXES[0]), [])])
    command = [*BACH_JAX, "refit", ensure_run(inputs), slide, "--out", "out"]
    return Job(command, "out/.draft-refit/**/*", 0.01, ("run.json", "fold_*/*"))


def create_explore_job(inputs):
    (inputs / "features").mkdir()
    for seed in range(40):
        with h5py.File(inputs / f"features/{seed}.h5", "w") as file:
            file["features"] = np.random.default_rng(seed).standard_normal((3000, 256), np.float32)
    command = [sys.executable, "-c", EXPLORE_SCRIPT, inputs / "features"]
    return Job(command, "cache/explorer/*/.draft-*", 0.05, ("*.csv",))


def create_pack_job(inputs):
    command = [*BACH_JAX, "pack", ensure_run(inputs), "--out", "out"]
    return Job(command, "out/**/.draft-*", 0.003, ("**/*.*",))


JOB_FACTORIES = {
    "download": create_download_job,
    "prepare": create_prepare_job,
    "train": create_train_job,
    "checkpoint": create_checkpoint_job,
    "kept_steps": create_kept_steps_job,
    "extension": create_extension_job,
    "lora": create_lora_job,
    "sweep": create_sweep_job,
    "predict": create_predict_job,
    "embed": create_embed_job,
    "quality_page": create_quality_page_job,
    "mil": create_mil_job,
    "survival": create_survival_job,
    "maps": create_maps_job,
    "dense": create_dense_job,
    "cached": create_cached_job,
    "refit": create_refit_job,
    "explore": create_explore_job,
    "pack": create_pack_job,
}


def ensure_cohort(inputs):
    table = inputs / "cohort/synthetic.csv"
    return table if table.exists() else synthetic.write_cohort(table.parent, patients_per_class=4)


def ensure_bags(inputs):
    """Returns the table of 48 feature files, each with a class, an age and a survival time."""
    rows = ["slide,patient,label,age,months,died"]
    (inputs / "bags").mkdir(exist_ok=True)
    for seed in range(48):
        rng, is_tumor = np.random.default_rng(seed), seed % 2
        features = rng.standard_normal((90 + seed, 16), np.float32)
        features[: 6 * is_tumor] += 2
        with h5py.File(inputs / f"bags/{seed}.h5", "w") as file:
            file["features"] = features
        outcome = f"{rng.integers(40, 80)},{rng.exponential(60 - 40 * is_tumor)},{min(seed % 3, 1)}"
        rows.append(f"{seed}.h5,case{seed},{('clear', 'tumor')[is_tumor]},{outcome}")
    (inputs / "bags/table.csv").write_text("\n".join(rows))
    return inputs / "bags/table.csv"


def ensure_run(inputs):
    if not (inputs / "run").exists():
        run_to_completion(create_train_command(ensure_cohort(inputs), "run"), inputs)
    return inputs / "run"


def create_config_command(config, overrides):
    flags = format_config_flags(overrides)
    return [*BACH_JAX, "train", "--config", config, *flags, "--workdir", "out"]


def start_process(command, directory):
    directory.mkdir(parents=True, exist_ok=True)
    environment = os.environ | {"BACH_JAX_CACHE": str(directory / "cache")}
    with (directory / "log").open("w") as log:
        return subprocess.Popen(command, cwd=directory, env=environment, stderr=log)


def run_to_completion(command, directory):
    assert start_process(command, directory).wait() == 0, (directory / "log").read_text()


def get_latest_mtime(directory, pattern):
    with contextlib.suppress(FileNotFoundError):  # the job renames and deletes files concurrently
        return max((path.stat().st_mtime_ns for path in directory.glob(pattern)), default=0)
    return 0


def run_and_kill(job, directory):
    """Returns False if the job finished before the kill."""
    mtime = get_latest_mtime(directory, job.trigger_pattern)
    process = start_process(job.command, directory)
    while process.poll() is None and get_latest_mtime(directory, job.trigger_pattern) <= mtime:
        time.sleep(0.002)
    time.sleep(RANDOM.uniform(0, job.max_delay_seconds))
    process.kill()
    assert process.wait() in (0, -signal.SIGKILL), (directory / "log").read_text()
    return bool(process.returncode)


def read_outputs(job, directory):
    contents = {}
    for pattern in job.output_patterns:
        paths = list((directory / "out").glob(pattern))
        assert paths, f"{directory} has no {pattern}"
        contents |= {str(path.relative_to(directory)): path.read_bytes() for path in paths}
    return contents


def reset_directory(job, directory):
    shutil.rmtree(directory, ignore_errors=True)
    if job.initial_output:
        shutil.copytree(job.initial_output, directory / "out")


def check_job(job, kill_count, directory):
    """If the job finishes before `kill_count` kills, it is checked and started from scratch."""
    reset_directory(job, directory / "uninterrupted")
    run_to_completion(job.command, directory / "uninterrupted")
    expected = read_outputs(job, directory / "uninterrupted")
    while kill_count:
        reset_directory(job, directory / "killed")
        assert run_and_kill(job, directory / "killed"), f"It never wrote {job.trigger_pattern}"
        kill_count -= 1
        while kill_count and run_and_kill(job, directory / "killed"):
            kill_count -= 1
        run_to_completion(job.command, directory / "killed")
        actual = read_outputs(job, directory / "killed")
        differing = [name for name in expected | actual if expected.get(name) != actual.get(name)]
        assert not differing, f"These files differ from an uninterrupted job's: {differing}"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("kinds", nargs="*", choices=JOB_FACTORIES, help="default: all")
    parser.add_argument("--kills", type=int, default=10, help="the number for each kind")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as directory:
        inputs = Path(directory, "inputs")
        inputs.mkdir()
        for name in arguments.kinds or JOB_FACTORIES:
            check_job(JOB_FACTORIES[name](inputs), arguments.kills, Path(directory, name))
            shutil.rmtree(Path(directory, name))
            print(f"{name}: the outputs are identical after {arguments.kills} kills.", flush=True)


if __name__ == "__main__":
    main()
