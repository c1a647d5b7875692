"""Upgrades what formats 1 to 4 stored, in memory. The files are not modified."""

import logging
import re
from collections.abc import Collection
from typing import Any

from bach_jax.config.settings import FlatSettings, Settings
from bach_jax.models.variables import VariablePath

_log = logging.getLogger(__name__)

# The value of each setting in a run that does not store it. These never change, so the defaults
# may. For a new setting, add the value that reproduces the behavior of earlier runs.
IMPLICIT_SETTINGS: FlatSettings = {
    "task": "classification",
    "data.bag": "slide",
    "data.covariates": [],
    "data.exclude_tiles": ["pen"],
    "stain.augment": 0.0,
    "crops.exact_tiles": True,
    "model.aggregator": "none",
    "model.head": "linear",
    "model.blocks": [],
    "model.tokens": "mean",
    "model.frozen": "none",
    "model.windows": "separate",
    "model.orientations": 1,
    "model.vote": "mean",
    "model.calibration": "none",
    "model.review_below": 0.6,
    "model.smooth_maps": False,
    "model.lesion_gap_um": 0.0,
    "train.precision": "auto",
    "train.loss": "cross_entropy",
    "train.label_smoothing": 0.0,
    "train.class_weights": "none",
    "train.bag_size": 8,
    "train.cache": False,
    "train.augmentation": "none",
    "train.average": 0.0,
    "train.crops_on": "auto",
    "train.penalty": 0.3,
    "train.candidates": ["mean", "top_k", "gated_attention"],
    "train.detector_penalty": 0.0,
    "train.whitening_shrinkage": 2.0,
    "model.fusion_stage": "encoder",
    "nuclei.min_glass_intensity": 200,
    "nuclei.min_green_blue_ratio": 1.15,
    "nuclei.max_eosin_ratio": 0.5,
    "nuclei.min_peak_hematoxylin": 0.35,
    "nuclei.min_hematoxylin_ratio": 0.15,
    "nuclei.min_darkness_fraction": 0.36,
    "nuclei.min_contrast_fraction": 0.2,
    "nuclei.background_kernel_size": 9,
    "nuclei.fold_density": 1.2,
    "nuclei.thick_stroma_density": 1.0,
    "nuclei.thick_stroma_hematoxylin_ratio": 0.22,
    "nuclei.ink_kernel_size": 5,
    "nuclei.half_weight_fraction": 0.1,
    "nuclei.cellular_fraction": 0.15,
}

# Their defaults differ from the implicit values, which a resumed run keeps.
_CHANGED_DEFAULT_KEYS = (
    "data.exclude_tiles",
    "crops.exact_tiles",
    "train.detector_penalty",
    "train.whitening_shrinkage",
    "model.fusion_stage",
    "model.smooth_maps",
    "model.lesion_gap_um",
)

_PARTS = ("encoder", "fusion", "aggregator", "head")
# Formats 1 to 3 joined nested layer names with dots. Each group is now a Flax submodule.
_NESTINGS = (
    r"(layer\d\.\d+)\.(.+)",
    r"(Conv2d_\w+)\.(conv|bn)",
    r"(Mixed_\w+)\.(\w+)\.(conv|bn)",
    r"(blocks\.\d+)\.(attn|mlp)\.(\w+)",
    r"(blocks\.\d+)\.(\w+)",
)
_TABLES = {"positions": "pos_embed", "prefix": "prefix_tokens"}


def upgrade_manifest(manifest: dict[str, Any], version: int) -> None:
    """Upgrade the contents of run.json in place."""
    settings = manifest["settings"] = IMPLICIT_SETTINGS | manifest["settings"]
    _rename_keys(manifest, photos="samples")
    if version < 4:
        settings.get("model.architecture", {}).pop("taps", None)
        for sample in manifest["samples"]:
            _rename_keys(sample, likeness="perceptual_hash", looks="quality")
        for fold in manifest["folds"]:
            _rename_keys(fold, usual="quality_range")
    if version < 5:
        if not settings.get("train.views"):  # a nonzero value stays on record, as a custom key
            settings.pop("train.views", None)
        # The keys without a space are the package's own files, which are no longer compared.
        manifest["code"] = {key: h for key, h in manifest.get("code", {}).items() if " " in key}
        for sample in manifest["samples"]:
            _rename_keys(sample, marks="annotation_hash")
        _rename_keys(manifest.get("packed") or {}, photo_size="image_size")


def upgrade_record(name: str, record: Any) -> None:
    """Upgrade a fold's `<name>.json` in place. The folds of a resumed run may differ in format."""
    if name == "calibration":
        _rename_keys(record, photos="samples")
    if name in ("scores", "calibration"):
        for scores in record if name == "scores" else record["samples"]:
            _rename_keys(scores, photo="sample", centre="center")
            if "bag" in scores:
                _rename_keys(scores, weights="evidence")


def upgrade_recipe(
    stored: Settings, requested: Settings, explicit_keys: Collection[str]
) -> FlatSettings:
    """Return the changes to `requested` with which an earlier release's command reopens its run."""
    changes: FlatSettings = {
        key: IMPLICIT_SETTINGS[key]
        for key in _CHANGED_DEFAULT_KEYS
        if stored.get(key) == IMPLICIT_SETTINGS[key] and key not in explicit_keys
    }
    if view_count := stored.custom.get("train.views"):
        changes["train.views"] = view_count
        _log.warning("train.views was removed. Any remaining folds get no augmented views.")
    # Until 0.4.0, `quick` and `best` read only the last block of DINOv2-small.
    has_new_blocks = requested.model.blocks and "model.blocks" not in explicit_keys
    if has_new_blocks and stored.name == requested.name and not stored.model.blocks:
        changes["model.blocks"] = ()
        if "model.weights" not in explicit_keys and stored.model.weights == "facebook/dinov2-small":
            changes["model.weights"] = stored.model.weights
        _log.warning(
            "This run keeps its own recipe, which reads the last block of %s. For the current "
            "recipe of %s, choose another --workdir.",
            stored.model.weights,
            stored.name,
        )
    return changes


def _rename_keys(record: dict[str, Any], **new_names: str) -> None:
    for old_name, new_name in new_names.items():
        if old_name in record:
            record[new_name] = record.pop(old_name)


def upgrade_variable_path(path: VariablePath) -> VariablePath:
    """Convert (collection, stage, layer, leaf). A path of format 4 or later is unchanged."""
    if path[1] in _PARTS:
        return path
    collection, _stage, layer, leaf = path
    if layer in _TABLES:
        return collection, "encoder", _TABLES[layer]
    for pattern in _NESTINGS:
        if match := re.fullmatch(pattern, layer):
            return collection, "encoder", *match.groups(), leaf
    return collection, "encoder", layer, leaf


def downgrade_variable_path(path: VariablePath, stage: str) -> VariablePath:
    """Invert `upgrade_variable_path` for a variable of the encoder's `stage`."""
    collection, _encoder, *layers, leaf = path
    if not layers:
        return collection, stage, {new: old for old, new in _TABLES.items()}[leaf], "scale"
    return collection, stage, ".".join(layers), leaf
