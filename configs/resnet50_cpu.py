"""resnet50, reduced for a CPU: patches at half size, and only layer4 and the head train."""

from ml_collections import ConfigDict

from bach_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("resnet50")
    config.crops.size = 256
    config.model.windows = "separate"
    config.model.frozen = "layer3"
    config.train.cache = True
    config.train.probe = 1000
    config.train.epochs = None
    config.train.steps = 350
    config.train.micro_batch = 32
    config.train.optimizer = "adamw"
    config.train.learning_rate = 0.0001
    config.train.schedule = "cosine"
    config.train.checks = 1
    return config
