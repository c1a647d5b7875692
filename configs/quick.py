"""Dense maps from three blocks of a frozen DINOv2-small, with a linear head."""

from ml_collections import ConfigDict

from bach_jax.config import base_config


def get_config() -> ConfigDict:
    config = base_config()
    config.stain.method = "none"
    # In µm, so that the recipe holds at any scale. On BACH a tile is 1024 px.
    config.crops.fields = config.crops.stride = config.crops.window = None
    config.crops.fields_um = (430,)
    config.crops.stride_um = 215.0
    config.crops.window_um = 430.0
    config.model.backbone = "vit"
    config.model.weights = "facebook/dinov2-small"
    config.model.blocks = (5, 8, 12)  # the last block alone transfers worst to other patients
    config.model.fusion = "none"
    config.model.frozen = "all"
    config.model.windows = "auto"  # dense, unless a setting of yours needs separate windows
    config.model.vote = "learned"
    config.model.calibration = "temperature"
    config.train.penalty = 1.0
    return config
