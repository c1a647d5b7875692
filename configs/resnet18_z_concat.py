"""ResNet18 with the scales' last vectors joined, on a schedule short enough for a CPU."""

from ml_collections import ConfigDict

from bach_jax.config import base_config


def get_config() -> ConfigDict:
    config = base_config()
    config.model.backbone = "resnet18"
    config.model.weights = "timm/resnet18.a1_in1k"
    config.train.steps = 180
    config.train.batch_size = 8
    config.train.optimizer = "adamw"
    config.train.learning_rate = 0.00005
    config.train.probe = 1000
    config.train.weight_decay = 0.01
    config.train.schedule = "cosine"
    config.train.checks = 1
    return config
