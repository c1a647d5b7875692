"""A control for resnet18_z_concat: three copies of one field of view, which add no context."""

from ml_collections import ConfigDict

from bach_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("resnet18_z_concat")
    config.crops.fields = (512, 512, 512)
    return config
