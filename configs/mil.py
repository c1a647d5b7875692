"""Learns from one label for each slide, or for each file of tile features. See docs/mil.md."""

from ml_collections import ConfigDict

from bach_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("quick")  # its encoder and tiles, when data.root holds slides
    config.model.blocks = ()
    config.model.vote = "mean"
    config.model.aggregator = "auto"
    config.train.members = 5
    config.train.epochs = 20
    config.train.batch_size = 4
    config.train.bag_size = 2048
    config.train.optimizer = "adamw"
    config.train.learning_rate = 5e-4
    config.train.weight_decay = 1e-5
    config.train.schedule = "cosine"
    config.train.class_weights = "balanced"
    return config
