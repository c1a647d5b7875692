"""The recommended recipe: `quick` with DINOv2-base, at three times its cost (docs/results.md)."""

from ml_collections import ConfigDict

from bach_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("quick")
    config.model.weights = "facebook/dinov2-base"
    config.model.blocks = (4, 6, 8, 10)
    return config
