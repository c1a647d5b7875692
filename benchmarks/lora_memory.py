"""Measures the peak memory of a whole `bach-jax train` with LoRA, against the encoder's weights.

    python -m benchmarks.lora_memory facebook/dinov2-large --sizes 28 224

At a small crops.size the activations are negligible, so any copy of the weights stands out.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import jax

from bach_jax.cohorts.synthetic import write_cohort
from bach_jax.methods.rematerialization import estimate_activation_bytes
from bach_jax.models.build import create_encoder
from bach_jax.runs.frozen import load_frozen_variables
from bach_jax.runs.run import Run

_SETTINGS = {
    "split.folds": 2,
    "train.steps": 2,
    "train.batch_size": 1,
    "train.checks": 2,
    "train.keep_every": 1,
    "train.schedule": "constant",
    "crops.fields": "(256,)",
    "crops.stride": 256,
    "model.fusion": "none",
}


def measure_training(directory: Path, settings: dict[str, object]) -> int:
    """Return the peak resident bytes of the command, on Linux."""
    command = [sys.executable, "-m", "bach_jax", "train", "--config=demo", f"--workdir={directory}"]
    command += [f"--config.{key}={value}" for key, value in (_SETTINGS | settings).items()]
    _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
    if status:
        sys.exit(f"Training failed: {' '.join(command)}")
    return usage.ru_maxrss * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights")
    parser.add_argument("--sizes", type=int, nargs="+", default=[28, 224])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        data: dict[str, object] = {"data.root": write_cohort(directory / "data", 2, seed=1)}
        baseline = measure_training(directory / "baseline", data)
        lora = {"model.backbone": "vit", "model.weights": arguments.weights, "model.lora_rank": 8}
        peaks = {
            size: measure_training(directory / str(size), data | lora | {"crops.size": size})
            for size in arguments.sizes
        }
        print(f"With a tiny network, the command peaks at {baseline / 1e9:.2f} GB.\n")
        print("| crops.size | Weights, GB | Activations, GB | Peak, GB | The rest / weights |")
        print("| --- | --- | --- | --- | --- |")
        for size, peak in peaks.items():
            run = Run.open(directory / str(size))
            weights = sum(array.nbytes for array in jax.tree.leaves(load_frozen_variables(run)))
            activations = estimate_activation_bytes(create_encoder(run.settings), 1)
            gigabytes = " | ".join(f"{value / 1e9:.2f}" for value in (weights, activations, peak))
            print(f"| {size} | {gigabytes} | {(peak - baseline - activations) / weights:.2f} |")


if __name__ == "__main__":
    main()
