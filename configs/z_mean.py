"""AlexNet with the scales' last vectors averaged. Table I of Tong, Sha and Wang (2019)."""

from ml_collections import ConfigDict

from bach_jax.config import base_config


def get_config() -> ConfigDict:
    config = base_config()
    config.model.fusion = "z_mean"
    return config
