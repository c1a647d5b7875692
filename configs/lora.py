"""Fine-tunes low-rank adapters in a frozen DINOv2-small. See docs/training.md."""

from ml_collections import ConfigDict

from bach_jax.config import base_config


def get_config() -> ConfigDict:
    config = base_config()
    config.stain.method = "none"
    config.stain.augment = 1.0

    # In µm, so that the recipe holds at any scale. On BACH a window is 1024 px.
    config.crops.fields = config.crops.stride = config.crops.window = None
    config.crops.fields_um = (430,)
    config.crops.stride_um = 215.0
    config.crops.window_um = 430.0

    config.model.backbone = "vit"
    config.model.weights = "facebook/dinov2-small"
    config.model.fusion = "none"
    config.model.lora_rank = 8

    config.train.probe = 512  # a random head's gradients would distort the pretrained features
    config.train.steps = 300
    config.train.batch_size = 16
    config.train.optimizer = "adamw"
    config.train.learning_rate = 2e-4
    return config
