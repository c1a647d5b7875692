"""Reads a Vision Transformer's architecture and tensors from timm, transformers or DINOv2."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image

from bach_jax.config.known_weights import (
    IMAGENET_SCALING,
    InputScaling,
    find_encoder_by_name,
    find_pathology_encoder,
    find_scaling,
)
from bach_jax.core.errors import InputError
from bach_jax.models.encoders.vit import ViTConfig

Tensors = dict[str, np.ndarray]

# Applied in order, these convert every library's names to timm's.
_RENAMES = [
    (r"^(vit|dinov2|dinov2_with_registers)\.", ""),
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^embeddings\.position_embeddings", "pos_embed"),
    (r"^embeddings\.", ""),
    (r"^register_tokens", "reg_token"),
    (r"^(encoder\.layer|layers)\.", "blocks."),
    (r"^layernorm\.", "norm."),
    (r"layernorm_before", "norm1"),
    (r"layernorm_after", "norm2"),
    (r"attention\.attention\.([qkv])\w+|attention\.([qkv])_proj", r"attn.\1\2"),
    (r"attention\.(output\.dense|o_proj)", "attn.proj"),
    (r"intermediate\.dense|mlp\.(weights_in|w12)", "mlp.fc1"),
    (r"output\.dense|mlp\.(weights_out|w3|down_proj)", "mlp.fc2"),
    (r"(layer_scale|ls)(\d)\.(lambda1|gamma)", r"ls\2.weight"),
]
_JOINED = {"attn.qkv": ("attn.q", "attn.k", "attn.v"), "mlp.fc1": ("mlp.gate_proj", "mlp.up_proj")}
_DROPPED = re.compile(r"(head|fc|classifier|pooler)\..*|mask_token")
_DINOV2_NAME = re.compile(r"mask_token|register_tokens|blocks\.0\.mlp\.w12\.weight")
_DINOV2_GRID_OFFSET = 0.1  # `interpolate_offset` in DINOv2's code, for models without registers
# The head count of each standard width. No tensor's shape determines it.
_HEADS = {192: 3, 384: 6, 768: 12, 1024: 16, 1280: 16, 1408: 16, 1536: 24}
_SCALING_SYNTAX = (
    "imagenet, the name of a pathology encoder, or the mean and std of RGB from 0 to 1 "
    "(two numbers, as in 0.5,0.5; or three means and then three deviations)"
)


def adapt_vit_checkpoint(
    tensors: Tensors,
    config: Mapping[str, Any],
    size: int,
    source: str,
    scaling: InputScaling | None,
) -> tuple[ViTConfig, Tensors]:
    """Return the architecture, and its tensors for inputs of `size` px.

    `config` merges the checkpoint's config.json and preprocessor_config.json, if they exist.
    `scaling` comes from `model.scaling`, and overrides any other. `tensors` is emptied, so that
    memory holds one copy.
    """
    from_transformers = any("embeddings." in name for name in tensors)
    # Only DINOv2's own code saves these names. timm drops or renames them when it loads the file.
    from_dinov2 = "pretrained_cfg" not in config and any(map(_DINOV2_NAME.fullmatch, tensors))
    tensors = _rename_tensors(tensors)
    try:
        vit = _infer_architecture(tensors, config, size, source, scaling, from_transformers)
        # Resample the position embeddings as the checkpoint's library does.
        antialias = vit.prefix > 1 or not (from_transformers or from_dinov2)
        offset = _DINOV2_GRID_OFFSET if from_dinov2 else 0
        tensors["prefix_tokens"], tensors["pos_embed"] = _extract_token_embeddings(
            tensors, vit, antialias, offset
        )
    except (KeyError, ValueError, TypeError, ArithmeticError) as error:
        raise InputError(
            f"model.weights={source} is not a ViT or DINOv2 with a class token "
            f"({type(error).__name__}: {error}). Choose other weights, or another model.backbone."
        ) from error
    for index in range(vit.depth):
        tensors.setdefault(f"blocks.{index}.attn.qkv.bias", np.zeros(3 * vit.width, np.float32))
    return vit, tensors


def read_config_scaling(config: Mapping[str, Any], source: str) -> InputScaling | None:
    """Return the input scaling in a timm or transformers config, or None."""
    try:
        section = config.get("pretrained_cfg", config)
        mean = section.get("image_mean") or section.get("mean")
        std = section.get("image_std") or section.get("std")
        if not (mean and std):
            return None
        return InputScaling(_broadcast_to_channels(mean), _broadcast_to_channels(std))
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(
            f"The config of {source} has no usable mean and std. Give three numbers for each."
        ) from error


def _broadcast_to_channels(values: Any) -> tuple[float, ...]:
    return tuple(float(value) for value in np.broadcast_to(values, 3))


def parse_scaling(text: str) -> InputScaling:
    """Parse the value of `model.scaling`."""
    if text == "imagenet":
        return IMAGENET_SCALING
    if encoder := find_encoder_by_name(text):
        return encoder.scaling
    try:
        numbers = np.array(text.strip("()[]").split(","), float)
        mean, std = map(_broadcast_to_channels, numbers.reshape(2, -1))
    except ValueError:
        mean = std = (math.nan,)
    if not (all(0 <= value <= 1 for value in mean) and all(0 < value <= 1 for value in std)):
        raise InputError(f"model.scaling must be {_SCALING_SYNTAX}, not '{text}'.")
    return InputScaling(mean, std)


def _resolve_scaling(config: Mapping[str, Any], source: str) -> InputScaling:
    if scaling := find_scaling(source) or read_config_scaling(config, source):
        return scaling
    raise InputError(
        f"{source} has no config that gives its input scaling, and a wrong one would silently "
        f"degrade its features. Look in the model card, and set model.scaling to {_SCALING_SYNTAX}."
    )


def _check_known_shape(source: str, width: int, depth: int, patch: int) -> None:
    """Check that a directory that is named after a known encoder has that encoder's shape."""
    encoder = find_pathology_encoder(source)
    if encoder and Path(source).expanduser().exists():
        layout = encoder.shape
        if (width, depth, patch) != (layout.width, layout.depth, layout.patch):
            raise InputError(
                f"{source} is named like a copy of {encoder.source}, but holds another network "
                f"(width {width}, depth {depth}, patch {patch}). Rename its directory."
            )


def _rename_tensors(tensors: Tensors) -> Tensors:
    renamed = {}
    for name in list(tensors):
        tensor = tensors.pop(name)
        for pattern, replacement in _RENAMES:
            name = re.sub(pattern, replacement, name)
        if not _DROPPED.fullmatch(name):
            renamed[name] = tensor
    for joined_name, parts in _JOINED.items():
        for first in [name for name in renamed if f".{parts[0]}." in name]:
            names = [first.replace(parts[0], part) for part in parts]
            if set(names) <= renamed.keys():
                joined = np.concatenate([renamed.pop(name) for name in names])
                renamed[first.replace(parts[0], joined_name)] = joined
    return renamed


def _infer_architecture(
    tensors: Tensors,
    config: Mapping[str, Any],
    size: int,
    source: str,
    scaling: InputScaling | None,
    from_transformers: bool,
) -> ViTConfig:
    width, _, patch, _ = tensors["patch_embed.proj.weight"].shape
    depth = sum(name.endswith(".norm1.weight") for name in tensors)
    hidden = tensors["blocks.0.mlp.fc2.weight"].shape[1]
    swiglu = len(tensors["blocks.0.mlp.fc1.weight"]) == 2 * hidden
    _check_known_shape(source, width, depth, patch)
    if size % patch:
        raise InputError(f"crops.size must be a multiple of {patch} for {source}, not {size}.")
    if not swiglu and config.get("hidden_act", "gelu") != "gelu":  # SwiGLU ignores that entry
        raise InputError(f"{source} uses {config['hidden_act']}. Choose a ViT with GELU or SwiGLU.")
    heads = config.get("num_attention_heads") or config.get("model_args", {}).get("num_heads")
    encoder = find_pathology_encoder(source)
    heads = encoder.shape.heads if encoder else heads or _HEADS.get(width)
    if not heads or width % heads:
        raise InputError(
            f"The number of heads in {source} is unknown. "
            'Put a config.json beside it, with {"num_attention_heads": N}.'
        )

    layer_scale = "blocks.0.ls1.weight" in tensors
    is_vit_model = from_transformers and not layer_scale  # its ViTModel has defaults of its own
    mean, std = scaling or _resolve_scaling(config, source)
    return ViTConfig(
        size=size,
        patch=patch,
        width=width,
        depth=depth,
        heads=int(heads),
        hidden=hidden,
        prefix=1 + (tensors["reg_token"].size // width if "reg_token" in tensors else 0),
        swiglu=swiglu,
        layer_scale=layer_scale,
        epsilon=float(config.get("layer_norm_eps", 1e-12 if is_vit_model else 1e-6)),
        mean=mean,
        std=std,
    )


def _extract_token_embeddings(
    tensors: Tensors, vit: ViTConfig, antialias: bool, grid_offset: float
) -> tuple[np.ndarray, np.ndarray]:
    """Pop the prefix tokens [prefix, width] and the position embeddings [patches, width]."""
    parts = [tensors.pop("cls_token"), tensors.pop("reg_token", np.empty(0))]
    prefix = np.concatenate([part.reshape(-1, vit.width) for part in parts]).astype(np.float32)
    positions = tensors.pop("pos_embed").reshape(-1, vit.width).astype(np.float32)
    # The grid is square, so any remaining positions belong to the first prefix tokens.
    grid_size = math.isqrt(len(positions))
    prefix_count = len(positions) - grid_size**2
    prefix[:prefix_count] += positions[:prefix_count]

    identity = np.eye(grid_size, dtype=np.float32)
    if antialias:  # Pillow's bicubic filter is torch's with antialiasing, and OpenCV's without
        resampling = np.asarray(
            Image.fromarray(identity).resize((grid_size, vit.grid_size), Image.Resampling.BICUBIC)
        )
    else:  # the offset changes the scale factor, but not the rounded output size
        scale = 1 if grid_size == vit.grid_size else (vit.grid_size + grid_offset) / grid_size
        resampling = cv2.resize(identity, None, fx=1, fy=scale, interpolation=cv2.INTER_CUBIC)
    grid = positions[prefix_count:].T.reshape(vit.width, grid_size, grid_size)
    return prefix, (resampling @ grid @ resampling.T).reshape(vit.width, -1).T
