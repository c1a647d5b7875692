"""Decides whether a transformer's backward pass recomputes its blocks to save memory."""

import math

from bach_jax.config.settings import Settings
from bach_jax.models.classifier import Classifier
from bach_jax.models.encoders.vit import ViT
from bach_jax.training.memory import get_device_memory_budget

# Recomputing costs an extra forward pass, whereas micro-batches of this size cost almost nothing.
_EFFICIENT_MICRO_BATCH_SIZE = 8


def estimate_activation_bytes(encoder: ViT, window_count: int) -> int:
    """Return the float32 bytes that the backward pass stores without rematerialization."""
    config = encoder.config
    token_values = 10 * config.width + 3 * config.hidden + 2 * config.heads * config.token_count
    return 4 * math.prod((window_count, encoder.blocks[-1], config.token_count, token_values))


def needs_rematerialization(settings: Settings, model: Classifier, micro_batch_size: int) -> bool:
    if not isinstance(model.encoder, ViT):
        return False
    example_count = min(micro_batch_size, _EFFICIENT_MICRO_BATCH_SIZE)
    bag_size = settings.get("train.bag_size") if model.aggregator else 1
    window_count = example_count * bag_size * len(settings.crops.fields)
    return estimate_activation_bytes(model.encoder, window_count) > get_device_memory_budget()
