"""Loads the encoder variables that `model.weights` names."""

import dataclasses
import json

from bach_jax.config.known_weights import find_encoder_by_name
from bach_jax.config.settings import Settings
from bach_jax.core.errors import InputError
from bach_jax.models.build import ENCODERS, create_classifier, create_encoder, resolve_blocks
from bach_jax.models.initialization import Pretrained
from bach_jax.models.pretrained.convert import convert_tensors
from bach_jax.models.pretrained.vit_checkpoints import Tensors, adapt_vit_checkpoint, parse_scaling
from bach_jax.models.pretrained.weights import check_scaling, read_config, read_weights


def resolve_architecture(settings: Settings) -> Settings:
    """Fill in `model.architecture` from a transformer's checkpoint. Other encoders have none."""
    return _read_vit(settings)[0] if _is_pretrained_vit(settings) else settings


def load_pretrained(settings: Settings) -> tuple[Settings, Pretrained]:
    """Return the result of `resolve_architecture`, and the converted variables."""
    weights, backbone = settings.model.weights, settings.model.backbone
    if weights == "none":
        return settings, {}
    if _is_pretrained_vit(settings):
        settings, tensors = _read_vit(settings)
    elif backbone in ENCODERS and find_encoder_by_name(weights.partition("@")[0]):
        raise InputError(f"model.weights={weights} is a transformer. Set model.backbone=vit.")
    else:
        spec = create_encoder(settings).spec
        tensors = read_weights(weights, backbone)
        check_scaling(weights, backbone, spec.mean, spec.std)
    model = create_classifier(settings, class_count=2)  # the head is not among the weights
    crops = settings.crops
    return settings, convert_tensors(tensors, model, len(crops.fields), crops.size, weights)


def _is_pretrained_vit(settings: Settings) -> bool:
    return settings.model.backbone == "vit" and settings.model.weights != "none"


def _read_vit(settings: Settings) -> tuple[Settings, Tensors]:
    weights, size = settings.model.weights, settings.crops.size
    scaling = parse_scaling(settings.model.scaling) if settings.model.scaling else None
    tensors = read_weights(weights, "vit")
    config, tensors = adapt_vit_checkpoint(
        tensors, read_config(weights, "vit"), size, weights, scaling
    )
    architecture = json.loads(json.dumps(dataclasses.asdict(config)))
    blocks = resolve_blocks(settings.model.blocks, config.depth)
    return settings.replace({"model.architecture": architecture, "model.blocks": blocks}), tensors
