"""Inception-V3, trained as resnet50 is. Table 1 of Vesal et al. (2018)."""

from ml_collections import ConfigDict

from bach_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("resnet50")
    config.model.backbone = "inception_v3"
    return config
