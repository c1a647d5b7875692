"""Pretrained AlexNet on the 1024 px field alone. Table I of Tong, Sha and Wang (2019)."""

from ml_collections import ConfigDict

from bach_jax.config import base_config


def get_config() -> ConfigDict:
    config = base_config()
    config.crops.fields = (1024,)
    config.model.fusion = "none"
    return config
