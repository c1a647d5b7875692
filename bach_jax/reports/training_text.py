"""Sentences that describe how a run was trained and calibrated.

`_DESCRIPTIONS` is the only code in this package that depends on the method.
"""

from collections.abc import Callable, Iterator
from typing import Any

from bach_jax.config.method_settings import (
    FineTuneSettings,
    MilSettings,
    ProbeSettings,
)
from bach_jax.config.setting_rules import get_used_settings
from bach_jax.inference.calibration import load_vote
from bach_jax.reports.citations import Bibliography
from bach_jax.reports.formatting import format_count, join_words
from bach_jax.reports.mil_text import describe_mil
from bach_jax.reports.optimization_text import describe_optimization
from bach_jax.runs.run import Run
from bach_jax.tasks import create_task

_PROBE_HEADS = {  # by task
    **dict.fromkeys(("classification", "ordinal"), "a linear discriminant with equal priors"),
    "regression": "a linear regression",
    "survival": "a linear regression of the martingale residuals of the training outcomes",
}


def describe_training(run: Run, bibliography: Bibliography) -> Iterator[str]:
    yield from _DESCRIPTIONS[run.settings.method.name](run, run.settings.method, bibliography)
    for refit in run.refits:
        added = f", which adds {join_words(refit.added_classes)}" if refit.added_classes else ""
        yield (
            f"The model is then refitted on {format_count(refit.slide_count, 'slides')} with "
            f"annotations of {join_words(refit.window_counts)}{added}."
        )
    if run.refits:
        yield (
            "A refit adds radial basis functions with compact support to the head, centered on "
            "the features of the annotated windows. The calibration is not fitted again."
        )


def _describe_probe(run: Run, method: ProbeSettings, bibliography: Bibliography) -> Iterator[str]:
    yield (
        f"The encoder is frozen. The head is {_PROBE_HEADS[run.settings.task]}, fitted on the "
        f"windows of the training images with a ridge penalty of {method.penalty:g}."
    )
    yield _describe_temperature(run, bibliography, "cross-validated training predictions")


def _describe_fine_tuning(
    run: Run, method: FineTuneSettings, bibliography: Bibliography
) -> Iterator[str]:
    model, used_settings = run.settings.model, get_used_settings(run.settings)
    if method.frozen == "encoder":
        yield "The encoder is frozen."
    elif method.frozen != "none":
        yield f"The encoder stages up to {method.frozen} are frozen."
    if rank := used_settings.get("model.lora_rank"):
        layers = "attention layer" if method.frozen == "none" else "later attention layer"
        yield (
            f"The pretrained weights are fixed, and low-rank adapters {bibliography.cite('LoRA')} "
            f"of rank {rank} are trained on the query, key, value and output projections of each "
            f"{layers}."
        )
    if model.head != "linear":
        yield f"The head is {model.head}."
    if method.probe:
        yield f"The last layer is first fitted alone, on {method.probe:,} crops."
    examples = "crops" if model.aggregator == "none" else f"bags of {method.bag_size} crops"
    locations = "at random locations and angles"
    if method.sampling == "grid":
        locations = "on a grid, " + ("without rotation" if method.cache else "in six orientations")
    yield from describe_optimization(run, method, f"{examples}, extracted {locations}")
    if method.average:
        yield f"The weights are averaged over the last {100 * method.average:g}% of the steps."
    else:
        yield "The weights of the last step are used."
    if strength := used_settings.get("stain.augment"):
        yield f"Stain augmentation is applied with strength {strength:g}."
    if used_settings.get("train.augmentation", "none") != "none":
        yield f"Crops are augmented by {method.augmentation}."
    if model.aggregator != "none":
        yield f"The windows of an image are pooled by the aggregator {model.aggregator}."
    yield _describe_temperature(run, bibliography, "the validation images")


_DESCRIPTIONS: dict[str, Callable[[Run, Any, Bibliography], Iterator[str]]] = {
    ProbeSettings.name: _describe_probe,
    FineTuneSettings.name: _describe_fine_tuning,
    MilSettings.name: describe_mil,
}


def _describe_temperature(run: Run, bibliography: Bibliography, calibration_data: str) -> str:
    outputs = "probabilities" if create_task(run.settings, run.classes).has_classes else "scores"
    if run.settings.model.calibration == "none":
        return f"The {outputs} are not calibrated."
    unfitted = [fold.index for fold in run.folds if load_vote(run, fold).temperature == 1]
    if len(unfitted) == len(run.folds):
        return f"Too few patients could be held out, so the {outputs} are not calibrated."
    exception = ", in the folds that have enough patients to hold some out" if unfitted else ""
    return (
        f"The {outputs} are calibrated by a temperature {bibliography.cite('temperature')} "
        f"fitted on {calibration_data}{exception}."
    )
