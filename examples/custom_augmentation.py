"""Trains with cutout (DeVries and Taylor 2017): a square of each crop is set to white."""

import tempfile

import numpy as np
from ml_collections import ConfigDict

import bach_jax


@bach_jax.register("augmentation", "cutout")
def apply_cutout(crops: np.ndarray, rng: np.random.Generator, fraction: float) -> np.ndarray:
    """uint8 [scales, size, size, 3] -> the same shape.

    Use only `rng` for randomness, so that the run is reproducible and resumes exactly.
    """
    size = crops.shape[1]
    cutout_size = round(fraction * size)
    for crop in crops:
        top, left = rng.integers(size - cutout_size, size=2)
        crop[top : top + cutout_size, left : left + cutout_size] = 255
    return crops


def get_config() -> ConfigDict:
    config = bach_jax.load_config("demo", {"split.folds": 2, "split.fold": 0})
    config.train.augmentation = "cutout"
    config.cutout = {"fraction": 0.25}
    return config


if __name__ == "__main__":
    result = bach_jax.train(get_config(), tempfile.mkdtemp(prefix="bach-jax-"))
    print(f"Balanced accuracy {result.metrics['balanced_accuracy']:.2f}, in {result.path}")
