"""ResNet50 fine-tuned on 512 px patches, with a majority vote. Table 1 of Vesal et al. (2018).

The 100 epochs need an accelerator. --config.train.steps=N shortens them.
"""

from ml_collections import ConfigDict

from bach_jax.config import base_config


def get_config() -> ConfigDict:
    config = base_config()
    config.split.scheme = "holdout"
    config.stain.method = "reinhard"
    config.crops.fields = (512,)
    config.crops.size = 512
    config.crops.window = 512
    config.crops.sampling = "grid"
    config.model.backbone = "resnet50"
    config.model.fusion = "none"
    config.model.windows = "auto"
    config.model.vote = "majority"
    config.train.epochs = 100.0
    config.train.batch_size = 32
    config.train.optimizer = "nesterov"
    config.train.learning_rate = 0.0001
    return config
