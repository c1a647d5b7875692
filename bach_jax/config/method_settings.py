"""The settings of each training method. A field's key is `train.<field>` unless it has a `Key`."""

import dataclasses
from typing import Annotated, ClassVar, Literal

from bach_jax.config.schema import Key, Range

BatchSize = Annotated[int, Range(1, 65_536)]


@dataclasses.dataclass(frozen=True)
class OptimizationSettings:
    """The settings of every method that takes gradient steps."""

    steps: Annotated[int | None, Range(1, 10**8)] = None
    epochs: Annotated[float | None, Range(1e-6, 10**6)] = None
    batch_size: BatchSize = 60
    optimizer: str = "sgd"
    learning_rate: Annotated[float | None, Range(1e-12)] = None
    weight_decay: Annotated[float, Range(0)] = 0.0
    schedule: Literal["constant", "cosine"] = "constant"
    loss: str = "cross_entropy"
    label_smoothing: Annotated[float, Range(0, 0.9)] = 0.0
    class_weights: str = "none"
    micro_batch: Annotated[int | None, Range(1, 65_536)] = None
    checkpoint_seconds: Annotated[float, Range(0)] = 120.0


@dataclasses.dataclass(frozen=True)
class FineTuneSettings(OptimizationSettings):
    """Trains on crops everything after the stage `frozen`."""

    name: ClassVar[str] = "fine_tune"
    description: ClassVar[str] = "fine-tuning"

    frozen: Annotated[str, Key("model.frozen")] = "none"  # or a stage's name, or "encoder"
    bag_size: BatchSize = 8
    cache: bool = False
    probe: Annotated[int, Range(0, 100_000)] = 0
    augmentation: str = "none"
    average: Annotated[float, Range(0, 1)] = 0.0
    crops_on: Literal["auto", "host", "device"] = "auto"
    checks: Annotated[int, Range(0, 10**6)] = 5
    keep_every: Annotated[int | None, Range(1, 10**8)] = None
    stain_augment: Annotated[float, Key("stain.augment"), Range(0, 3)] = 0.0
    sampling: Annotated[Literal["random", "grid"], Key("crops.sampling")] = "random"
    max_white: Annotated[float, Key("crops.max_white"), Range(0, 1)] = 0.3


@dataclasses.dataclass(frozen=True)
class ProbeSettings:
    """Fits a linear head to frozen features, in closed form."""

    name: ClassVar[str] = "probe"
    description: ClassVar[str] = "a closed-form linear probe (model.frozen=all)"
    frozen: ClassVar[str] = "all"

    penalty: Annotated[float, Range(0.001, 1000)] = 0.3


@dataclasses.dataclass(frozen=True)
class MilSettings(OptimizationSettings):
    """Trains an ensemble of aggregators on bags of frozen tile features."""

    name: ClassVar[str] = "mil"
    description: ClassVar[str] = "multiple-instance learning (--config mil)"
    frozen: ClassVar[str] = "all"

    members: Annotated[int | None, Range(1, 50)] = None
    bag_size: BatchSize = 8
    bag: Annotated[Literal["slide", "patient"], Key("data.bag")] = "slide"
    features: Annotated[str | None, Key("data.features")] = None
    # The models that model.aggregator=auto combines.
    candidates: tuple[str, ...] = ("linear", "top_k", "gated_attention")
    # The ridge penalty of top-k detectors, as a multiple of the task's default penalty.
    detector_penalty: Annotated[float, Range(0, 1000)] = 1.0
    # Higher values damp the features' leading principal components less.
    whitening_shrinkage: Annotated[float, Range(0.001, 10**6)] = 10.0
    # Where model.fusion merges the scales. In the bag model it can be trained.
    fusion_stage: Annotated[Literal["bag", "encoder"], Key("model.fusion_stage")] = "bag"


type MethodSettings = FineTuneSettings | ProbeSettings | MilSettings

METHOD_CLASSES = (FineTuneSettings, ProbeSettings, MilSettings)


def select_method_class(frozen: str, aggregator: str) -> type[MethodSettings]:
    """Map the documented `model.frozen` and `model.aggregator` to a method."""
    if frozen != "all":
        return FineTuneSettings
    return ProbeSettings if aggregator == "none" else MilSettings
