"""ResNet18 on the 256 px field alone, trained as resnet18_z_concat is."""

from ml_collections import ConfigDict

from bach_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("resnet18_z_concat")
    config.crops.fields = (256,)
    config.model.fusion = "none"
    return config
