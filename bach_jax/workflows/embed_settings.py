"""Converts a training config to the settings of `embed`, which has no run and no cohort."""

import dataclasses
import logging
import numbers
from collections.abc import Collection

from ml_collections import ConfigDict

from bach_jax.config.known_weights import find_pathology_encoder
from bach_jax.config.loading import get_explicit_keys, resolve_settings
from bach_jax.config.setting_rules import MICRON_KEYS, check_combinations, convert_lengths_to_pixels
from bach_jax.config.settings import FlatSettings, Settings
from bach_jax.core.errors import InputError
from bach_jax.features.recipe import FEATURE_SETTINGS
from bach_jax.images.scale import check_mpp
from bach_jax.io import bach
from bach_jax.models.bag_ensembles import is_fused_in_bag
from bach_jax.ops.precision import ENCODING_PRECISIONS

_TILE_SIZES = range(8, 16_385)
_LENGTH_SETTINGS = (*MICRON_KEYS, *MICRON_KEYS.values())
_USED_SETTINGS = (
    *FEATURE_SETTINGS,
    *_LENGTH_SETTINGS,
    "model.weights",
    "model.scaling",
    "model.fusion_stage",
    "stain.reference",
    "crops.exact_tiles",
    "data.mpp",
    "data.masks",
    "data.exclude_tiles",
)


@dataclasses.dataclass(frozen=True)
class EmbedOptions:
    mpp: float | None = None  # of the images
    tile_mpp: float | None = None
    tile_size: int | None = None  # in pixels of `tile_mpp`
    precision: str = "auto"

    def __post_init__(self) -> None:
        for mpp in (self.mpp, self.tile_mpp):
            if mpp is not None:
                check_mpp(mpp)
        size = self.tile_size
        if size is not None and not (isinstance(size, numbers.Integral) and size in _TILE_SIZES):
            raise InputError(f"--tile-size must be a whole number from 8 to 16,384, not {size}.")
        if self.precision not in ENCODING_PRECISIONS:
            raise InputError(f"precision is auto, float32 or bfloat16, not '{self.precision}'.")


def resolve_embedding_settings(config: ConfigDict, options: EmbedOptions) -> tuple[Settings, float]:
    """Return the settings and the tiles' µm/px. The settings' lengths are in tile pixels."""
    settings, explicit_keys = resolve_settings(config), get_explicit_keys(config)
    for key in config.origin.typed:
        if key not in _USED_SETTINGS and key not in settings.custom:
            raise InputError(f"{key} would have no effect: `embed` trains nothing. Leave it out.")
    if settings.model.weights == "none":
        raise InputError(
            f"The config {settings.name} has random weights, whose features mean nothing. "
            "Use --config embed, or set model.weights."
        )
    tile_mpp, lengths = _resolve_tiling(settings, explicit_keys, options)
    changes = lengths | {
        "stain.method": _resolve_stain_method(settings, explicit_keys),
    }
    if is_fused_in_bag(settings):
        changes["model.fusion"] = "z_concat"
    if settings.model.windows == "shared":  # shared windows only approximate a tile's features
        changes["model.windows"] = "separate"
    model = settings.model
    is_general_vit = model.backbone == "vit" and not find_pathology_encoder(model.weights)
    if is_general_vit and config.model.tokens == "auto" and not _is_pooled(settings):
        changes["model.tokens"] = "class"  # as timm and transformers give it
    settings = settings.replace(changes)
    check_combinations(settings)
    return settings.replace({"model.aggregator": "none", "model.head": "linear"}), tile_mpp


def _is_pooled(settings: Settings) -> bool:
    """Whether the config pools cells or tiles, and so keeps the tiles and tokens of training."""
    return settings.model.windows == "dense" or settings.model.aggregator != "none"


def _resolve_stain_method(settings: Settings, explicit_keys: Collection[str]) -> str:
    """A run normalizes to its most typical training image, which `embed` does not have."""
    method = settings.stain.method
    if method == "none" or settings.stain.reference:
        return method
    remedy = "Name a reference image with --config.stain.reference=IMAGE"
    if "stain.method" in explicit_keys:
        raise InputError(f"stain.method={method} needs a reference. {remedy}, or set it to none.")
    logging.getLogger(__name__).warning("Stain is not normalized without a reference. %s.", remedy)
    return "none"


def _resolve_tiling(
    settings: Settings, explicit_keys: Collection[str], options: EmbedOptions
) -> tuple[float, FlatSettings]:
    # Fields of view in µm set the µm/px of the encoder's input. Those in pixels imply BACH's.
    microns = settings.crops.fields_um
    mpp = microns[0] / settings.crops.size if microns else bach.MPP
    crops = convert_lengths_to_pixels(settings, mpp).crops
    encoder = find_pathology_encoder(settings.model.weights)
    has_explicit_fields = not {"crops.fields", "crops.fields_um"}.isdisjoint(explicit_keys)
    # An added field of view must not change the tile size or the stride.
    default_sizes = [crops.window, *([encoder.mpp * encoder.tile_size / mpp] if encoder else [])]
    matching = (round(length) for length in default_sizes if round(length) in crops.fields)
    field_of_view = next(matching, crops.fields[0 if has_explicit_fields else -1])
    size = config_size = crops.window if settings.model.windows == "dense" else field_of_view

    if encoder and not has_explicit_fields:
        has_encoder_tiles = microns == (encoder.mpp * encoder.tile_size,)
        if has_encoder_tiles or (len(crops.fields) == 1 and not _is_pooled(settings)):
            mpp, size = encoder.mpp, encoder.tile_size
    mpp, size = float(options.tile_mpp or mpp), int(options.tile_size or size)

    def scale_length(length: int) -> int:
        return max(1, round(length * size / config_size))

    stride = scale_length(crops.stride) if settings.model.aggregator != "none" else size
    if "crops.stride" in explicit_keys or "crops.stride_um" in explicit_keys:
        stride = convert_lengths_to_pixels(settings, mpp).crops.stride
    lengths = {"fields": list(map(scale_length, crops.fields)), "window": size, "stride": stride}
    changes = {f"crops.{name}": length for name, length in lengths.items()}
    return mpp, changes | dict.fromkeys(MICRON_KEYS.values())
