"""A tiny three-scale network on generated tissue. It needs no download."""

from ml_collections import ConfigDict

from bach_jax.config import base_config


def get_config() -> ConfigDict:
    config = base_config()
    config.data.root = "builtin:synthetic"
    config.crops.fields = (32, 96, 256)
    config.crops.size = 32
    config.crops.stride = 64
    config.crops.window = 256
    config.model.backbone = "tiny"
    config.model.weights = "none"
    config.train.steps = 300
    config.train.batch_size = 32
    config.train.optimizer = "adamw"
    config.train.learning_rate = 0.005
    config.train.schedule = "cosine"
    return config
