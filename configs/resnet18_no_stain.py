"""A control for resnet18_z_concat: no stain normalization."""

from ml_collections import ConfigDict

from bach_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("resnet18_z_concat")
    config.stain.method = "none"
    return config
