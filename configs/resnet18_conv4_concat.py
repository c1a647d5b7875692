"""ResNet18 with the scales' maps joined after layer3, trained as resnet18_z_concat is."""

from ml_collections import ConfigDict

from bach_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("resnet18_z_concat")
    config.model.fusion = "conv4_concat"
    return config
