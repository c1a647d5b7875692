"""Loads a config, applies its overrides, and resolves it into typed settings."""

import difflib
import json
import typing
from collections.abc import Collection, Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from bach_jax.config import registry, setting_rules
from bach_jax.config.known_weights import find_pathology_encoder
from bach_jax.config.method_settings import FineTuneSettings, MilSettings, select_method_class
from bach_jax.config.setting_rules import MICRON_KEYS, convert_lengths_to_pixels
from bach_jax.config.settings import DEFAULTS, NUCLEI_KEYS, SPECS, FlatSettings, Settings
from bach_jax.core.errors import InputError
from bach_jax.core.files import run_python_file

_DERIVED_KEYS = ("model.architecture", *NUCLEI_KEYS)
_CONFIGURABLE_SPECS = {key: spec for key, spec in SPECS.items() if key not in _DERIVED_KEYS}
_ALTERNATIVE_KEYS = [("train.steps", "train.epochs"), *MICRON_KEYS.items()]  # one of each pair
_VIEWS_UPGRADE = (
    "train.views was removed, because augmented views did not improve accuracy. Leave it out, and "
    "set model.windows=separate to keep separate windows."
)
# The only model for which shared windows were verified to keep the predictions on real images.
_SHARED_WINDOW_MODEL = {
    "model.backbone": "resnet50",
    "model.fusion": "none",
    "model.frozen": "none",
    "model.orientations": 1,
    "model.vote": "majority",
    "model.calibration": "none",
    "crops.fields": [512],
    "crops.size": 512,
    "crops.stride": 256,
}
_BOOLEANS = {"true": True, "false": False}
_TYPE_DESCRIPTIONS = {int: "a whole number", float: "a number", bool: "True or False"}
_RECIPE_DEPTH = 12  # of the transformers for which the built-in configs choose model.blocks
_PROVISIONAL_MPP = 0.42  # BACH's. It converts lengths in µm until the cohort's scale is known.


def base_config() -> ConfigDict:
    """Return the multi-scale paper's protocol. Custom keys may be added beside its sections."""
    config = ConfigDict()
    for key, spec in _CONFIGURABLE_SPECS.items():
        section, name = _get_section(config, key)
        value_type = typing.get_origin(spec.value_type) or spec.value_type
        section[name] = placeholder(value_type) if spec.default is None else spec.default
    # load_config fills this in, so that get_explicit_keys can tell the user's settings apart.
    config.origin = {"built_in": "", "typed": ()}
    for section in config.values():
        if isinstance(section, ConfigDict):
            section.lock()
    return config


def list_built_in_configs() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    # A wheel has the configs inside the package, and a checkout has them beside it.
    parent = package if (package / "configs").is_dir() else package.parent
    return {path.stem: path for path in sorted(parent.glob("configs/*.py"))}


def load_config(name: str, overrides: Mapping[str, str] | None = None) -> ConfigDict:
    """Run a config file or a built-in config, then parse and apply `overrides`."""
    built_in_paths, overrides = list_built_in_configs(), overrides or {}
    path = Path(name) if Path(name).is_file() else built_in_paths.get(name)
    if path is None:
        raise InputError(
            f"--config {name} is neither a file nor a built-in config. "
            f"The built-in ones are {', '.join(built_in_paths)}."
        )
    try:
        config = run_python_file(path)["get_config"]()
        # A config that extends a built-in one must not inherit its name, and so its run directory.
        if not config.name or config.name in built_in_paths:
            config.name = path.stem
    except Exception as error:  # the file is the user's own program
        remedy = (
            "It must define get_config(), which returns a changed bach_jax.config.base_config(). "
            "Keys of your own go at the top level, as in config.my_key."
        )
        remedy = _VIEWS_UPGRADE if '"views"' in str(error) else remedy
        raise InputError(f"{path} failed with {type(error).__name__}: {error}\n{remedy}") from error
    if path.stem in built_in_paths and built_in_paths[path.stem].read_bytes() == path.read_bytes():
        config.origin.built_in = path.stem

    for key, text in overrides.items():
        _apply_override(config, key, text)
    for pair in _ALTERNATIVE_KEYS:
        for key, other_key in (pair, pair[::-1]):
            if overrides.get(key, "none").lower() != "none" and other_key not in overrides:
                config.update_from_flattened_dict({other_key: None})
    config.origin.typed = (*config.origin.typed, *overrides)
    return config


def get_explicit_keys(config: ConfigDict) -> set[str]:
    """Return the keys that the user set, as opposed to those of the built-in config."""
    name = config.origin.built_in
    recipe = _flatten(load_config(str(list_built_in_configs()[name])) if name else base_config())
    return {
        key
        for key, value in _flatten(config).items()
        if value is not None and (key in config.origin.typed or value != recipe.get(key))
    }


def _flatten(config: ConfigDict, prefix: str = "") -> FlatSettings:
    flat: FlatSettings = {}
    for name, value in config.items():
        if not isinstance(value, ConfigDict):
            flat[prefix + name] = list(value) if isinstance(value, tuple) else value
        elif prefix + name != "origin":
            flat |= _flatten(value, f"{prefix}{name}.")
    return flat


def _get_section(config: ConfigDict, key: str) -> tuple[ConfigDict, str]:
    """Return the section that holds `key`, created if necessary, and the key's last part."""
    *section_names, name = key.split(".")
    for section_name in section_names:
        if section_name not in config:
            config[section_name] = ConfigDict()
        config = config[section_name]
    return config, name


def _create_unknown_key_error(key: str, known_keys: Collection[str]) -> InputError:
    if key == "train.views":
        return InputError(_VIEWS_UPGRADE)
    same_name = [other for other in known_keys if other.split(".")[-1] == key.split(".")[-1]]
    nearest = (same_name or difflib.get_close_matches(key, known_keys, n=1, cutoff=0))[0]
    return InputError(f"There is no setting {key}. The nearest is {nearest}.")


def _apply_override(config: ConfigDict, key: str, text: str) -> None:
    if key not in (flat := _flatten(config)):
        raise _create_unknown_key_error(key, flat)
    if not text.strip():  # usually an unset shell variable
        raise InputError(f"--config.{key} has no value. Write --config.{key}=VALUE.")
    section, name = _get_section(config, key)
    if text.lower() == "none" and DEFAULTS.get(key, flat[key]) is None:
        section[name] = None
        return

    value_type = SPECS[key].value_type if key in SPECS else section.get_type(name)
    if value_type in (tuple, list):  # a custom key, whose items keep their type
        value_type = value_type[type(flat[key][0]) if flat[key] else str]
    try:
        section[name] = _parse_value(text, value_type)
    except (KeyError, ValueError) as error:
        expected = _TYPE_DESCRIPTIONS.get(
            value_type, "a list such as 256,512, typed like its default"
        )
        raise InputError(f"{key} must be {expected}, not '{text}'.") from error
    except TypeError as error:
        raise InputError(f"{key} has no type. Give it a value in the config file.") from error


def _parse_value(text: str, value_type: Any) -> Any:
    if sequence_type := typing.get_origin(value_type):
        item_type = typing.get_args(value_type)[0]
        text = text[1:-1] if text[0] + text[-1] in ("()", "[]") else text
        # A column name may contain spaces and parentheses.
        items = text.split(",") if item_type is str else text.replace(",", " ").split()
        items = [item.strip(" '\"") for item in items if item.strip()]
        return sequence_type(_parse_value(item, item_type) for item in items)
    return _BOOLEANS[text.lower()] if value_type is bool else value_type(text)


def resolve_settings(config: ConfigDict) -> Settings:
    """Check a config, select its method, and fill in the defaults that depend on other settings."""
    flat, explicit_keys = _flatten(config), get_explicit_keys(config)
    _check_values(flat)
    _select_alternatives(flat, explicit_keys)
    flat |= _adapt_to_encoder(flat, explicit_keys)
    settings = convert_lengths_to_pixels(Settings.from_flat(flat), _PROVISIONAL_MPP)
    has_no_fusion = settings.model.fusion == "none" and "model.fusion" not in explicit_keys
    if has_no_fusion and len(settings.crops.fields) > 1:  # the user added fields of view
        settings = settings.replace({"model.fusion": "z_concat"})

    is_mil_config = flat["train.members"] and settings.model.aggregator != "none"
    if is_mil_config and isinstance(settings.method, FineTuneSettings):
        raise InputError(
            "Multiple-instance learning encodes each tile once, so it cannot train the encoder or "
            f"the fusion. Remove model.frozen={settings.method.frozen}. To fine-tune on images or "
            "annotated regions, use --config quick."
        )
    setting_rules.check_combinations(settings)
    setting_rules.check_settings_are_used(settings, explicit_keys)
    unused_keys = setting_rules.find_unused_settings(settings)
    settings = settings.replace({key: DEFAULTS[key] for key in unused_keys})
    registry.check_options_are_used(settings)
    return settings.replace(_compute_dependent_defaults(settings))


def _check_values(flat: FlatSettings) -> None:
    for key, value in flat.items():
        if key not in _CONFIGURABLE_SPECS:
            _check_custom_key(key, value)
        elif value is not None:
            SPECS[key].check_value(value)
        elif DEFAULTS[key] is not None and not flat.get(MICRON_KEYS.get(key, "")):
            raise InputError(f"{key} cannot be None. Its default is {DEFAULTS[key]!r}.")
    if flat["model.batch_norm"] == "none":  # only `load_model` sets it, for an encoder without any
        raise InputError("model.batch_norm must be one of auto, frozen, groups, not 'none'.")


def _check_custom_key(key: str, value: Any) -> None:
    """Reject a probable misspelled or misplaced setting, which would silently have no effect."""
    is_misplaced = key in {other.split(".")[-1] for other in _CONFIGURABLE_SPECS}
    sections = {other.split(".")[0] for other in _CONFIGURABLE_SPECS if "." in other}
    if is_misplaced or difflib.get_close_matches(
        key.split(".")[0], [*sections, "seed"], cutoff=0.8
    ):
        raise _create_unknown_key_error(key, _CONFIGURABLE_SPECS)
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"A run cannot record {key}. Give it a number, text, a boolean or a tuple of those."
        ) from error


def _select_alternatives(flat: FlatSettings, explicit_keys: Collection[str]) -> None:
    """Where both keys of a pair are set, keep the user's and clear the built-in config's."""
    for first, second in _ALTERNATIVE_KEYS:
        if flat[first] is not None and flat[second] is not None:
            if first in explicit_keys and second in explicit_keys:
                raise InputError(f"{first} and {second} are both set. Keep one of them.")
            flat[second if first in explicit_keys else first] = None


def _adapt_to_encoder(flat: FlatSettings, explicit_keys: set[str]) -> FlatSettings:
    """Return the changes to a built-in config's settings that the user's encoder requires."""
    changes: FlatSettings = {}
    if encoder := find_pathology_encoder(flat["model.weights"]):
        changes |= {"model.backbone": "vit"}
        is_mil = select_method_class(flat["model.frozen"], flat["model.aggregator"]) is MilSettings
        if is_mil and explicit_keys.isdisjoint([*MICRON_KEYS, *MICRON_KEYS.values()]):
            width = encoder.mpp * encoder.tile_size  # of the tiles that it was pretrained on
            changes |= dict.fromkeys(MICRON_KEYS.values(), width) | {"crops.fields_um": [width]}
    if explicit_keys & {"model.weights", "model.backbone"}:
        if encoder or flat["model.backbone"] != "vit":
            changes["model.blocks"] = []  # the encoder's standard output
        elif flat["model.weights"] != "none":
            # The depth is known only once the checkpoint is read. See `resolve_blocks`.
            changes["model.blocks"] = [Fraction(b, _RECIPE_DEPTH) for b in flat["model.blocks"]]
    return {key: value for key, value in changes.items() if key not in explicit_keys}


def _compute_dependent_defaults(settings: Settings) -> FlatSettings:
    """Return the values of the settings that are unset or `auto`."""
    model, flat = settings.model, settings.to_flat()
    defaults: FlatSettings = {}
    is_pretrained = model.weights != "none"
    if not (flat.get("train.steps") or flat.get("train.epochs")):
        defaults["train.steps"] = 1000
    if not flat.get("train.learning_rate"):
        defaults["train.learning_rate"] = 0.0002 if is_pretrained else 0.01
    if model.batch_norm == "auto":
        keeps_statistics = is_pretrained or settings.method.frozen != "none"
        defaults["model.batch_norm"] = "frozen" if keeps_statistics else "groups"
    encoder = find_pathology_encoder(model.weights) if model.backbone == "vit" else None
    if model.tokens == "auto":
        defaults["model.tokens"] = (
            encoder.tokens if encoder and model.windows != "dense" else "mean"
        )
    if model.windows == "auto":
        is_verified = _SHARED_WINDOW_MODEL.items() <= flat.items()
        defaults["model.windows"] = "shared" if is_verified else "separate"
        # A pathology encoder is trained for its class token, which dense maps do not use.
        if not (encoder or setting_rules.find_dense_map_obstacle(settings)):
            defaults["model.windows"] = "dense"
    return defaults
