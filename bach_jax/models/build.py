"""Builds the classifier that the settings name."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import flax.linen as nn

from bach_jax.config import registry
from bach_jax.config.method_settings import MilSettings
from bach_jax.config.setting_rules import compute_map_scales
from bach_jax.config.settings import Settings
from bach_jax.core.errors import InputError
from bach_jax.models.aggregators import AGGREGATORS
from bach_jax.models.bag_ensembles import create_bag_ensemble, is_fused_in_bag
from bach_jax.models.classifier import Classifier
from bach_jax.models.dense import DenseClassifier
from bach_jax.models.encoders.alexnet import AlexNet
from bach_jax.models.encoders.base import Encoder, PlainEncoder
from bach_jax.models.encoders.convnext import ConvNeXt
from bach_jax.models.encoders.inception import InceptionV3
from bach_jax.models.encoders.precomputed import Precomputed
from bach_jax.models.encoders.resnet import resnet18, resnet50
from bach_jax.models.encoders.tiny import TinyNet
from bach_jax.models.encoders.vit import ViT, ViTConfig
from bach_jax.models.fusions import FUSIONS, MapFusion, ZConcat
from bach_jax.models.heads import HEADS
from bach_jax.models.mil import IdentityHead

ENCODERS: dict[str, Callable[..., Encoder]] = {
    "alexnet": AlexNet,
    "resnet18": resnet18,
    "resnet50": resnet50,
    "inception_v3": InceptionV3,
    "convnext_tiny": ConvNeXt,
    "vit": ViT,
    "tiny": TinyNet,
}


def create_classifier(settings: Settings, class_count: int) -> Classifier:
    encoder = create_encoder(settings)
    fusion = registry.get_component("fusion", settings, FUSIONS)()
    _check_fusion(settings, encoder, fusion)
    if isinstance(settings.method, MilSettings):
        aggregator, head = create_bag_ensemble(settings, class_count), IdentityHead(class_count)
        fusion = ZConcat() if is_fused_in_bag(settings) else fusion
    else:
        aggregator = registry.get_component("aggregator", settings, AGGREGATORS)()
        head = registry.get_component("head", settings, HEADS)(class_count)
    if settings.model.windows != "dense":
        return Classifier(encoder, fusion, aggregator, head)

    last_block = len(encoder.spec.stages) - 2  # the last stage that returns a feature map
    taps = settings.model.blocks or (last_block,)
    _check_blocks(list(taps), last_block)
    tile_counts = compute_map_scales(settings.crops.fields)
    downsample_factors = tuple(tile_counts[0] // n for n in tile_counts)
    return DenseClassifier(encoder, fusion, aggregator, head, taps, downsample_factors)


def resolve_blocks(blocks: Sequence[int | Fraction], depth: int) -> list[int]:
    """Convert the entries of `blocks` that are fractions of `depth` into block numbers."""
    numbers = (math.ceil(b * depth) if isinstance(b, Fraction) else b for b in blocks)
    return list(dict.fromkeys(numbers))


def _check_blocks(blocks: list[int], last_block: int) -> None:
    if blocks != sorted(set(blocks)) or blocks[0] < 1 or blocks[-1] > last_block:
        raise InputError(f"model.blocks={blocks} must increase, from 1 to {last_block}.")


def create_encoder(settings: Settings) -> Encoder:
    if settings.reads_features:
        return Precomputed()
    name, factory = settings.model.backbone, registry.get_component("encoder", settings, ENCODERS)
    if name == "vit":
        return _create_vit(settings)
    has_taps = settings.model.blocks and settings.model.windows != "dense"
    if has_taps or settings.model.tokens not in ("auto", "mean"):
        raise InputError(
            f"model.blocks and model.tokens are for vit. With {name}, set them to () and mean."
        )
    module = factory()
    encoder = module if isinstance(module, Encoder) else PlainEncoder(module)
    if settings.crops.size < encoder.spec.min_size:
        raise InputError(f"crops.size must be at least {encoder.spec.min_size} for {name}.")
    return encoder


def _create_vit(settings: Settings) -> ViT:
    stored: dict[str, Any] = settings.model.architecture or {"size": settings.crops.size}
    fields: Any = {k: tuple(v) if isinstance(v, list) else v for k, v in stored.items()}
    config = ViTConfig(**fields)
    if config.size % config.patch:
        raise InputError(f"crops.size must be a multiple of {config.patch} for this ViT.")
    blocks = list(settings.model.blocks) or [config.depth]
    _check_blocks(blocks, config.depth)
    if settings.model.windows == "dense":  # the classifier reads maps, and needs no summaries
        blocks = blocks[-1:]
    return ViT(config, tuple(blocks), settings.model.tokens)


def can_fuse(encoder: Encoder, fusion: nn.Module) -> bool:
    if not isinstance(fusion, MapFusion):
        return True
    points = (*encoder.spec.stages[:-1], *encoder.spec.fusion_points)
    return fusion.after in points and not isinstance(encoder, ViT)


def _check_fusion(settings: Settings, encoder: Encoder, fusion: nn.Module) -> None:
    name, fields = settings.model.fusion, list(settings.crops.fields)
    if not can_fuse(encoder, fusion):
        supported = [other for other, create in FUSIONS.items() if can_fuse(encoder, create())]
        raise InputError(
            f"model.fusion must be one of {', '.join(supported)} for {settings.model.backbone}, "
            f"not '{name}': it has no map called {fusion.after}."
        )
    if name in FUSIONS and (name == "none") != (len(fields) == 1):
        raise InputError(
            f"model.fusion={name} is incompatible with crops.fields={fields}. "
            "Use model.fusion=none with one field of view, and another fusion with several."
        )
