"""The typed settings of a run. docs/settings.md explains each, under its key.

The defaults are the multi-scale paper's protocol. `loading.resolve_settings` creates the settings
from a config.
"""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from bach_jax.config.capabilities import Capability, list_unsupported
from bach_jax.config.method_settings import (
    METHOD_CLASSES,
    MethodSettings,
    select_method_class,
)
from bach_jax.config.nuclei import NucleiThresholds
from bach_jax.config.schema import Key, Range, list_specs
from bach_jax.core.errors import InputError

FlatSettings = dict[str, Any]  # by documented key, as a run stores them: {"train.steps": 1000}


@dataclasses.dataclass(frozen=True)
class DataSettings:
    root: str | None = None
    mpp: Annotated[float | None, Range(0.01, 100)] = None
    patient: str | None = None
    target: str | None = None
    labels: str | None = None
    unmarked: str | None = None
    positive: str | None = None
    grades: str | None = None
    site: str | None = None
    event: str | None = None
    censored: str | None = None
    covariates: tuple[str, ...] = ()
    clinical: str | None = None
    masks: str | None = None
    exclude_tiles: tuple[str, ...] = ("pen", "fold", "blur")


@dataclasses.dataclass(frozen=True)
class SplitSettings:
    scheme: Literal["folds", "holdout", "eva", "all"] = "folds"
    folds: Annotated[int, Range(2, 1000)] = 4
    fold: int | None = None
    by: Literal["patient", "image", "site"] = "patient"
    predefined: str | None = None


@dataclasses.dataclass(frozen=True)
class StainSettings:
    method: Literal["vahadane", "macenko", "reinhard", "none"] = "vahadane"
    reference: str | None = None


@dataclasses.dataclass(frozen=True)
class CropSettings:
    fields: tuple[int, ...] = (256, 512, 1024)
    size: Annotated[int, Range(8, 4096)] = 224
    stride: Annotated[int, Range(1, 100_000)] = 256
    window: Annotated[int, Range(1, 100_000)] = 1024
    fields_um: tuple[float, ...] | None = None
    stride_um: Annotated[float | None, Range(0.01, 100_000)] = None
    window_um: Annotated[float | None, Range(0.01, 100_000)] = None
    exact_tiles: bool = False


@dataclasses.dataclass(frozen=True)
class ModelSettings:
    backbone: str = "alexnet"
    fusion: str = "z_concat"
    aggregator: str = "none"
    head: str = "linear"
    weights: str = "imagenet"
    scaling: str | None = None
    batch_norm: Literal["auto", "frozen", "groups", "none"] = "auto"
    blocks: tuple[int, ...] = ()
    tokens: Literal["auto", "class", "mean", "extremes"] = "auto"
    windows: Literal["separate", "shared", "dense", "auto"] = "separate"
    orientations: Annotated[int, Range(1, 8)] = 1
    vote: Literal["mean", "majority", "learned"] = "mean"
    calibration: Literal["none", "temperature"] = "none"
    review_below: Annotated[float, Range(0, 1)] = 0.6
    smooth_maps: bool = True
    lesion_gap_um: Annotated[float, Range(0, 10_000)] = 250.0
    lora_rank: Annotated[int | None, Range(1, 1024)] = None
    # Derived, not configurable: a transformer's shape as read from its checkpoint, or the
    # description of the run's feature files.
    architecture: dict[str, Any] | None = None


SECTIONS: dict[str, Any] = {
    "data": DataSettings,
    "split": SplitSettings,
    "stain": StainSettings,
    "crops": CropSettings,
    "model": ModelSettings,
    "nuclei": NucleiThresholds,
}


@dataclasses.dataclass(frozen=True)
class Settings:
    data: DataSettings
    split: SplitSettings
    stain: StainSettings
    crops: CropSettings
    model: ModelSettings
    nuclei: NucleiThresholds  # not configurable; a run keeps the values that it began with
    method: MethodSettings
    custom: FlatSettings  # the keys that a config file added
    name: str = ""
    seed: Annotated[int, Range(0, 2**31 - 1)] = 0
    task: Literal["classification", "ordinal", "regression", "survival"] = "classification"
    precision: Annotated[
        Literal["auto", "float32", "bfloat16", "direct"], Key("train.precision")
    ] = "auto"

    @property
    def reads_features(self) -> bool:
        """Whether the samples are feature files, so that the run has no encoder."""
        return self.model.backbone == "features" and self.model.architecture is not None

    def supports(self, capability: Capability) -> bool:
        return capability not in self._list_unsupported()

    def require(self, capability: Capability) -> None:
        """Raise InputError, with the reason and the remedy, unless `capability` is supported."""
        if message := self._list_unsupported().get(capability):
            raise InputError(message)

    def _list_unsupported(self) -> dict[Capability, str]:
        model = self.model
        return list_unsupported(self.method, self.task, model.windows, model.head, model.aggregator)

    @classmethod
    def from_flat(cls, flat: Mapping[str, Any]) -> Settings:
        """Missing keys get their defaults. The keys of the other methods are dropped."""
        values = {key: _convert_sequences(v, tuple) for key, v in {**DEFAULTS, **flat}.items()}

        def get_fields(settings_class: type) -> dict[str, Any]:
            return {spec.field_name: values[spec.key] for spec in CLASS_SPECS[settings_class]}

        method_class = select_method_class(values["model.frozen"], values["model.aggregator"])
        return cls(
            **{name: section(**get_fields(section)) for name, section in SECTIONS.items()},
            **get_fields(cls),
            method=method_class(**get_fields(method_class)),
            custom={key: value for key, value in values.items() if key not in SPECS},
        )

    def to_flat(self) -> FlatSettings:
        """Return the settings by key, with lists for tuples as in JSON."""
        flat = {
            spec.key: getattr(section, spec.field_name)
            for section in (self, *(getattr(self, name) for name in SECTIONS), self.method)
            for spec in CLASS_SPECS[type(section)]
        }
        flat |= {"model.frozen": self.method.frozen} | self.custom
        return {key: _convert_sequences(value, list) for key, value in flat.items()}

    def get(self, key: str) -> Any:
        """Return the value of a documented key, or its default if it belongs to another method."""
        return self.to_flat().get(key, DEFAULTS[key])

    def replace(self, changes: Mapping[str, Any]) -> Settings:
        """Return a copy with `changes` by key, as in `settings.replace({"train.steps": 10})`."""
        return Settings.from_flat({**self.to_flat(), **changes})

    def get_options(self, component: str) -> dict[str, Any]:
        """Return the custom section that is named after a registered component."""
        return {
            key.removeprefix(f"{component}."): value
            for key, value in self.custom.items()
            if key.startswith(f"{component}.")
        }


CLASS_SPECS = {
    **{section: list_specs(section, f"{name}.") for name, section in SECTIONS.items()},
    Settings: list_specs(Settings, ""),
    **{method_class: list_specs(method_class, "train.") for method_class in METHOD_CLASSES},
}
SPECS = {spec.key: spec for specs in CLASS_SPECS.values() for spec in specs}
NUCLEI_KEYS = tuple(spec.key for spec in CLASS_SPECS[NucleiThresholds])


def _convert_sequences(value: Any, sequence_type: type) -> Any:
    if not isinstance(value, list | tuple):
        return value
    return sequence_type(_convert_sequences(item, sequence_type) for item in value)


DEFAULTS: FlatSettings = {key: _convert_sequences(s.default, list) for key, s in SPECS.items()}
