"""Trains with the focal loss (Lin et al. 2017), which down-weights easy examples.

This file is also a config: bach-jax train --config examples/custom_loss.py --config.focal.gamma=1
"""

import tempfile

import jax.numpy as jnp
import optax
from jax import Array
from ml_collections import ConfigDict

import bach_jax


@bach_jax.register("loss", "focal")
def compute_focal_loss(logits: Array, labels: Array, gamma: float) -> Array:
    """[batch, classes] and [batch] -> each example's loss [batch]."""
    cross_entropy = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    error_probability = 1 - jnp.exp(-cross_entropy)
    return error_probability**gamma * cross_entropy


def get_config() -> ConfigDict:
    config = bach_jax.load_config("demo", {"split.folds": 2, "split.fold": 0})
    config.train.loss = "focal"
    config.focal = {"gamma": 2.0}  # a section with a component's name holds its options
    return config


if __name__ == "__main__":
    result = bach_jax.train(get_config(), tempfile.mkdtemp(prefix="bach-jax-"))
    print(f"Balanced accuracy {result.metrics['balanced_accuracy']:.2f}, in {result.path}")
