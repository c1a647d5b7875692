"""Inception-V3, trained as resnet50_cpu is. Its last three blocks and the head train."""

from ml_collections import ConfigDict

from bach_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("resnet50_cpu")
    config.model.backbone = "inception_v3"
    config.model.frozen = "mixed6"
    return config
