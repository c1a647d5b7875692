"""AlexNet with the scales' maps joined after conv4. Table I of Tong, Sha and Wang (2019)."""

from ml_collections import ConfigDict

from bach_jax.config import base_config


def get_config() -> ConfigDict:
    config = base_config()
    config.model.fusion = "conv4_concat"
    return config
