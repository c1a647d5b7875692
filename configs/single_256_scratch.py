"""AlexNet from scratch on the 256 px field alone. Table I of Tong, Sha and Wang (2019)."""

from ml_collections import ConfigDict

from bach_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("single_256")
    config.model.weights = "none"
    return config
