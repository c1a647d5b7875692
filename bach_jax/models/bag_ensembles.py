"""Builds the `BagEnsemble` that the settings name, and locates the scales in its input."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from flax.core import FrozenDict

from bach_jax.config import registry
from bach_jax.config.method_settings import MilSettings
from bach_jax.config.settings import Settings
from bach_jax.core.errors import InputError
from bach_jax.models.aggregators import AGGREGATORS, MeanAggregator
from bach_jax.models.fusions import FUSIONS, MapFusion, ZConcat
from bach_jax.models.heads import HEADS, LinearHead
from bach_jax.models.mil import (
    BagEnsemble,
    LinearMember,
    Member,
    PooledMember,
    TileFusion,
    TopKMember,
    format_member_name,
)

LINEAR_MEMBER = format_member_name("linear", 0)
_CANDIDATES = ("linear", "mean", "top_k", "gated_attention")
_MAX_BACKGROUND_CLASSES = 6


def create_bag_ensemble(settings: Settings, class_count: int) -> BagEnsemble:
    """Create `train.members` members of each kind that `model.aggregator` allows."""
    options, kinds = _get_options(settings), list_member_kinds(settings)
    aggregator = registry.get_component("aggregator", settings, {**AGGREGATORS, "auto": None})
    head = registry.get_component("head", settings, HEADS)
    factories: dict[str, Any] = {
        kind: aggregator or AGGREGATORS[kind] for kind in kinds if kind not in ("linear", "top_k")
    }
    backgrounds: dict[str, int | None] = {}
    if "top_k" in kinds:
        # The data determines which class is the background, so each candidate gets a member.
        backgrounds = {f"top_k_background{label}": label for label in range(class_count)}
        if class_count > _MAX_BACKGROUND_CLASSES:
            backgrounds = {"top_k": None}

    members: dict[str, Member] = {}
    if "linear" in kinds:
        members[LINEAR_MEMBER] = LinearMember(MeanAggregator(), LinearHead(class_count))
    for seed in range(options.members or 1):
        # Each member has its own fusion, since a shared one would train on held-out patients.
        for kind, create in factories.items():
            member = PooledMember(create(), head(class_count), _create_tile_fusion(settings))
            members[format_member_name(kind, seed)] = member
        for kind, background in backgrounds.items():
            members[format_member_name(kind, seed)] = TopKMember(
                class_count, background, options.bag_size, _create_tile_fusion(settings)
            )
    return BagEnsemble(FrozenDict(members))


def list_member_kinds(settings: Settings) -> Sequence[str]:
    if settings.model.aggregator != "auto":
        return [settings.model.aggregator]
    kinds = _get_options(settings).candidates
    if not set(kinds) <= set(_CANDIDATES) or set(kinds) <= {"linear"}:
        raise InputError(
            f"train.candidates must be a list of {', '.join(_CANDIDATES)}, with at least one "
            f"besides linear, not '{','.join(kinds)}'."
        )
    return kinds


def is_fused_in_bag(settings: Settings) -> bool:
    """Whether the bag model applies model.fusion, so that the encoder only concatenates scales."""
    if not isinstance(settings.method, MilSettings) or settings.method.fusion_stage != "bag":
        return False
    fusion = registry.get_component("fusion", settings, FUSIONS)()
    return not isinstance(fusion, ZConcat | MapFusion)


def count_scales(settings: Settings) -> int:
    """Return the number of magnifications that have their own columns in a tile's features."""
    if settings.reads_features:
        return len(_get_scale_widths(settings)) or 1
    is_concatenated = is_fused_in_bag(settings) or settings.model.fusion == "z_concat"
    return len(settings.crops.fields) if is_concatenated else 1


def get_column_scales(settings: Settings, width: int) -> np.ndarray:
    """Return the index of the scale of each of a tile's features, [width]. The finest is 0."""
    scale_count, section_count = count_scales(settings), _count_sections(settings)
    widths = _get_scale_widths(settings) or width // (scale_count * section_count)
    return np.tile(np.repeat(np.arange(scale_count), widths), section_count)


def _create_tile_fusion(settings: Settings) -> TileFusion | None:
    if not is_fused_in_bag(settings):
        return None
    if len(set(widths := _get_scale_widths(settings))) > 1:
        raise InputError(
            f"model.fusion={settings.model.fusion} needs features of one width, and the "
            f"directories of data.features have {', '.join(map(str, widths))}. Set "
            "model.fusion=z_concat."
        )
    fusion = registry.get_component("fusion", settings, FUSIONS)()
    return TileFusion(fusion, count_scales(settings), _count_sections(settings))


def _get_scale_widths(settings: Settings) -> Sequence[int]:
    """Empty unless the run reads feature directories of several magnifications."""
    return (settings.model.architecture or {}).get("scale_widths", ())


def _count_sections(settings: Settings) -> int:
    return 2 if settings.model.windows == "dense" else 1


def _get_options(settings: Settings) -> MilSettings:
    assert isinstance(settings.method, MilSettings)
    return settings.method
