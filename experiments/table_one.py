"""Trains the eight pretrained rows of the multi-scale paper's Table I, on two kinds of split.

python -m experiments.table_one DATA --out runs/table_one

DATA contains bach/<Class>/ images and weights/alexnet-convolutions.safetensors. That file lacks
AlexNet's two dense layers, so they start from the same random values in every run. Runs resume,
and `--only` and `--splits` let several processes share the rows.
"""

import argparse
import json
import os
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

import bach_jax
from experiments.common import parse_arguments

_CONFIGS = (
    "z_concat",  # first, since it is the baseline of the comparison
    "z_mean",
    "conv3_concat",
    "conv4_concat",
    "partial_fusion",
    "single_256",
    "single_512",
    "single_1024",
)
_SPLITS = ("image", "patient")
_DENSE_SHAPES = {"classifier.1": (4096, 9216), "classifier.4": (4096, 4096)}
# It is sized for a CPU. The rate is the paper's, with AdamW for the random dense layers.
_RECIPE = {
    "model.frozen": "conv3",
    "train.cache": True,
    "crops.sampling": "grid",
    "crops.size": 222,  # maps of 12 px take 9 Winograd tiles, where 13 px take 16
    "train.optimizer": "adamw",
    "train.steps": 150,
    "train.learning_rate": 0.0002,
    "train.schedule": "cosine",
    "train.micro_batch": 60,
    "train.checks": 0,
    "train.checkpoint_seconds": 900,
}


def write_weights(convolutions_path: Path, output_path: Path) -> None:
    """Add dense layers with the initialization of torch.nn.Linear."""
    tensors, rng = load_file(convolutions_path), np.random.default_rng(0)
    for name, shape in _DENSE_SHAPES.items():
        bound = shape[1] ** -0.5
        tensors[f"{name}.weight"] = rng.uniform(-bound, bound, shape).astype(np.float32)
        tensors[f"{name}.bias"] = rng.uniform(-bound, bound, shape[0]).astype(np.float32)
    temporary_path = output_path.with_suffix(f".{os.getpid()}")
    save_file(tensors, temporary_path)
    temporary_path.replace(output_path)


def compute_loss_by_fifth(run_path: Path) -> np.ndarray:
    """Return the mean training loss [5] over the folds, in each fifth of the steps."""
    paths = sorted(run_path.glob("fold_*/history.json"))
    losses = np.mean([json.loads(path.read_bytes())["loss"] for path in paths], axis=0)
    return np.array([part.mean() for part in np.array_split(losses, 5)])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=_CONFIGS, default=_CONFIGS)
    parser.add_argument("--splits", nargs="+", choices=_SPLITS, default=_SPLITS)
    arguments, overrides = parse_arguments(parser)
    arguments.out.mkdir(parents=True, exist_ok=True)
    if not (weights_path := arguments.out / "alexnet.safetensors").exists():
        write_weights(arguments.data / "weights/alexnet-convolutions.safetensors", weights_path)
    inputs = {"data.root": arguments.data / "bach", "model.weights": weights_path}
    for split in arguments.splits:
        run_paths = [arguments.out / split / name for name in arguments.only]
        for path in run_paths:
            settings = _RECIPE | inputs | {"split.by": split} | overrides
            metrics = bach_jax.train(bach_jax.load_config(path.name, settings), path).metrics
            losses = ", ".join(f"{loss:.3f}" for loss in compute_loss_by_fifth(path))
            print(f"{path.name} by {split}: {metrics['accuracy']:.1%}; loss {losses}", flush=True)
        if len(run_paths) > 1:
            bach_jax.compare(run_paths, arguments.out / split / "comparison")


if __name__ == "__main__":
    main()
