"""Rules that involve several settings: which have no effect, and which conflict."""

import math
from collections.abc import Collection, Sequence

from bach_jax.config import registry
from bach_jax.config.method_settings import (
    METHOD_CLASSES,
    FineTuneSettings,
    MilSettings,
    OptimizationSettings,
)
from bach_jax.config.settings import CLASS_SPECS, DEFAULTS, NUCLEI_KEYS, FlatSettings, Settings
from bach_jax.core.errors import InputError

MICRON_KEYS = {key: f"{key}_um" for key in ("crops.fields", "crops.stride", "crops.window")}
# The settings that do not apply to a cohort of feature files.
IMAGE_KEYS = (
    "stain.method",
    "stain.reference",
    "data.mpp",
    "data.unmarked",
    "data.masks",
    "data.exclude_tiles",
    "model.lora_rank",
    "crops.size",
    "crops.exact_tiles",
    "model.backbone",
    "model.scaling",
    "model.fusion",
    "model.weights",
    "model.blocks",
    "model.tokens",
    "model.windows",
    "model.smooth_maps",
    "model.lesion_gap_um",
    "model.orientations",
    *MICRON_KEYS,
    *MICRON_KEYS.values(),
)

_MAX_FIELD_OF_VIEW = 16_384
_VECTOR_FUSIONS = ("none", "z_concat", "z_mean")
_MAP_FUSIONS = ("conv3_concat", "conv4_concat", "partial")
# train.cache stores each window of the grid once, without augmentation.
_CACHE_REQUIREMENTS = {
    "crops.sampling": "grid",
    "stain.augment": 0,
    "train.augmentation": "none",
    "model.aggregator": "none",
    "model.orientations": 1,
    "model.windows": "separate",
}


def find_unused_settings(settings: Settings) -> dict[str, str]:
    """Return the keys that have no effect given the other settings, each with the reason."""
    split, model, method = settings.split, settings.model, settings.method
    unused = {
        spec.key: f"it is for {other.description}, and this config uses {method.description}"
        for other in reversed(METHOD_CLASSES)
        for spec in CLASS_SPECS[other]
        if not hasattr(method, spec.field_name)
    }
    if isinstance(method, FineTuneSettings):
        if method.sampling == "grid":
            unused["crops.max_white"] = "crops.sampling=grid uses every location"
        if method.frozen == "none":
            unused["train.cache"] = "model.frozen=none freezes no stage"
        elif method.cache:
            unused["train.crops_on"] = "train.cache trains on feature maps, not on crops"
        if model.aggregator == "none":
            unused["train.bag_size"] = "it is for a model.aggregator"
        if split.scheme == "all":
            unused["train.checks"] = "split.scheme=all holds out no images"
    else:
        unused["model.lora_rank"] = "model.frozen=all trains no encoder, unlike --config lora"
    if isinstance(method, OptimizationSettings):
        if method.loss != "cross_entropy":
            unused["train.label_smoothing"] = "it is for cross_entropy"
        if method.optimizer not in ("sgd", "nesterov", "adamw"):
            unused["train.weight_decay"] = f"your optimizer reads the section {method.optimizer}"
    if isinstance(method, MilSettings):
        if model.aggregator != "auto":
            unused["train.candidates"] = "it is for model.aggregator=auto"
        if model.aggregator not in ("auto", "top_k"):
            unused["train.detector_penalty"] = "it is for top-k pooling"
        if settings.reads_features or len(settings.crops.fields) == 1:
            unused["model.fusion_stage"] = "it is for images with several crops.fields"
    if model.aggregator != "none":
        unused["model.vote"] = unused["model.lesion_gap_um"] = "model.aggregator pools the windows"
    if model.windows not in ("dense", "auto"):
        unused["model.smooth_maps"] = "it is for model.windows=dense"
    if model.batch_norm == "none":
        unused["model.batch_norm"] = f"{model.backbone} has no BatchNorm"
    if model.backbone != "vit" or model.weights == "none":
        unused["model.scaling"] = "it is for a pretrained vit"
    if settings.stain.method == "none":
        unused["stain.reference"] = "stain.method is none"
    if split.scheme != "folds":
        unused["split.folds"] = "it is for split.scheme=folds"
    if split.scheme == "eva":
        unused["split.by"] = "split.scheme=eva is a fixed split"
    if settings.task != "ordinal":
        unused["data.grades"] = "it is for task=ordinal"
    if settings.task in ("regression", "survival"):
        class_keys = ["data.positive", "model.review_below", "model.lesion_gap_um"]
        class_keys += ["train.class_weights"]
        unused |= dict.fromkeys(class_keys, f"task={settings.task} has no classes")
    if settings.task != "survival":
        unused |= dict.fromkeys(("data.event", "data.censored"), "it is for task=survival")
    return unused


def get_used_settings(settings: Settings) -> FlatSettings:
    """Return the settings that have a value and an effect, for reports and comparisons."""
    unused_keys = set(find_unused_settings(settings))
    if settings.reads_features:
        unused_keys |= set(IMAGE_KEYS) - {"stain.method", "model.backbone", "model.weights"}
        if (settings.model.architecture or {}).get("scales"):  # files of several magnifications
            unused_keys.remove("model.fusion")
    flat = settings.to_flat()
    unused_keys |= {key for key in NUCLEI_KEYS if flat[key] == DEFAULTS[key]}
    return {key: flat[key] for key in flat if key not in unused_keys and flat[key] is not None}


def check_settings_are_used(settings: Settings, explicit_keys: Collection[str]) -> None:
    """Raise InputError if one of `explicit_keys`, which the user set, has no effect."""
    for key, reason in find_unused_settings(settings).items():
        if key in explicit_keys:
            raise InputError(f"{key} would have no effect: {reason}. Leave it out.")


def check_feature_file_settings(explicit_keys: Collection[str]) -> None:
    if image_keys := [key for key in IMAGE_KEYS if key in explicit_keys]:
        raise InputError(
            f"{image_keys[0]} would have no effect: data.root holds features that are already "
            "computed. Leave it out, or give it to `bach-jax embed`."
        )


def check_combinations(settings: Settings) -> None:
    """Raise InputError for conflicting settings. models/build.py checks those of the network."""
    model, split, fields = settings.model, settings.split, list(settings.crops.fields)
    are_sizes = all(isinstance(field, int) and field > 0 for field in fields)
    if not fields or not are_sizes or fields != sorted(fields):
        raise InputError(f"crops.fields must be sizes in pixels, narrowest first, not {fields}.")
    if fields[-1] > _MAX_FIELD_OF_VIEW:
        raise InputError(f"crops.fields must be at most {_MAX_FIELD_OF_VIEW:,}, not {fields[-1]}.")
    fold_count = split.folds if split.scheme == "folds" else 1
    if not split.predefined and split.fold not in (None, *range(fold_count)):
        raise InputError(f"split.fold must be from 0 to {fold_count - 1}, not {split.fold}.")
    if settings.data.covariates:
        settings.require("covariates")
    if settings.data.event and settings.data.censored:
        raise InputError("data.event and data.censored are both set. Keep one of them.")
    if settings.method.frozen != "none" and model.batch_norm == "groups":
        raise InputError("model.frozen keeps BatchNorm's statistics. Set model.batch_norm=frozen.")

    has_linear_head_only = model.aggregator == "none" and model.head == "linear"
    match settings.method:
        case FineTuneSettings() as method:
            if method.probe and not has_linear_head_only:
                raise InputError("train.probe fits a linear head on single windows. Set it to 0.")
            if method.cache and method.frozen != "none":
                _check_cache_requirements(settings)
        case MilSettings(members=int()) as method:
            _check_mil_settings(settings, method)
        case _ if not has_linear_head_only:
            raise InputError(
                "This config fits a linear head alone. To train an aggregator on a frozen "
                "encoder, use --config mil. For another head, set model.frozen=encoder."
            )
    if model.windows == "dense" and (obstacle := find_dense_map_obstacle(settings)):
        raise InputError(f"model.windows=dense needs {obstacle}. Set that, or model.windows=auto.")


def _check_cache_requirements(settings: Settings) -> None:
    flat = settings.to_flat()
    for key, value in _CACHE_REQUIREMENTS.items():
        if flat[key] not in (value, "auto"):
            raise InputError(f"train.cache needs {key}={value}. Set that, or train.cache=False.")


def _check_mil_settings(settings: Settings, method: MilSettings) -> None:
    if settings.stain.method != "none" and not settings.stain.reference:
        raise InputError(
            "Bags are encoded once for all folds, so stain.method needs a stain.reference. Give "
            "one, or set stain.method=none."
        )
    if method.bag == "patient" and settings.split.by == "image":
        raise InputError(
            "data.bag=patient keeps a patient's slides together. Set split.by=patient."
        )
    if settings.model.head != "linear" and settings.model.aggregator in ("auto", "top_k"):
        raise InputError("Top-k pooling has no head. Name another model.aggregator for yours.")


def find_dense_map_obstacle(settings: Settings) -> str:
    """Return the first requirement of model.windows=dense that is not met, or ""."""
    requirements = {
        "model.frozen=all": settings.method.frozen == "all",
        "model.tokens=mean": settings.model.tokens in ("auto", "mean"),
        "crops.fields that divide each other": bool(compute_map_scales(settings.crops.fields)),
        "a fusion of vectors, such as model.fusion=z_concat": not _is_map_fusion(settings),
    }
    return next((name for name, is_met in requirements.items() if not is_met), "")


def _is_map_fusion(settings: Settings) -> bool:
    """Whether the scales are joined inside the encoder. Such a module names that stage `after`."""
    built_in = dict.fromkeys(_VECTOR_FUSIONS + _MAP_FUSIONS)
    factory = registry.get_component("fusion", settings, built_in)
    return hasattr(factory(), "after") if factory else settings.model.fusion in _MAP_FUSIONS


def compute_map_scales(fields_of_view: Sequence[int]) -> list[int]:
    """Return how many times each field of view fits in the widest, or [] if they do not tile it."""
    widest = fields_of_view[-1]
    counts = [round(widest / field) for field in fields_of_view]
    errors = [abs(n * field / widest - 1) for n, field in zip(counts, fields_of_view, strict=True)]
    return counts if max(errors) < 0.05 and all(counts[0] % n == 0 for n in counts) else []


def convert_lengths_to_pixels(settings: Settings, mpp: float) -> Settings:
    """Set each pixel length whose `_um` counterpart is set, at `mpp` µm/px."""

    def convert_to_pixels(microns: float) -> int:
        if not 0 < microns < math.inf:  # the other lengths have a Range
            raise InputError(f"crops.fields_um must be positive widths in µm, not {microns}.")
        return max(1, round(microns / mpp))

    flat = settings.to_flat()
    for key, micron_key in MICRON_KEYS.items():
        if isinstance(length := flat[micron_key], list):
            flat[key] = list(map(convert_to_pixels, length))
        elif length:
            flat[key] = convert_to_pixels(length)
    return Settings.from_flat(flat)
