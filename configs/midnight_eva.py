"""A linear probe on Midnight, after eva's BACH protocol. It has NOT been run on the real weights.

As in eva: its split of 268 and 132 images, the center square of each image resized to 224 px, no
stain normalization or augmentation, a frozen encoder, its class token alone, and a linear head.
eva reports a balanced accuracy of 0.904. The departures are these:

- The head is a regularized linear discriminant, solved in closed form. eva trains one by
  cross-entropy, with AdamW for up to 12,500 steps.
- eva stops early and picks a checkpoint by the 132 test images. Here they choose nothing.
- eva gives the mean of five seeds. This fit has no randomness, so it runs once.
- Images are downsampled by our own resampling, and not by torchvision's bilinear filter.
"""

from ml_collections import ConfigDict

from bach_jax.config import base_config


def get_config() -> ConfigDict:
    config = base_config()
    config.split.scheme = "eva"
    config.stain.method = "none"
    # One window, as high as a BACH image.
    config.crops.fields = (1536,)
    config.crops.stride = config.crops.window = 1536
    config.model.backbone = "vit"
    config.model.weights = "midnight"
    config.model.tokens = "class"  # eva's choice. Midnight's authors add the mean patch token.
    config.model.fusion = "none"
    config.model.frozen = "all"
    return config
