"""Describes how a multiple-instance model was trained and selected."""

import collections
from collections.abc import Iterator
from typing import NamedTuple

from bach_jax.config.method_settings import MilSettings
from bach_jax.features.bag_dataset import FeatureKind
from bach_jax.models.bag_ensembles import count_scales, is_fused_in_bag, list_member_kinds
from bach_jax.reports.citations import Bibliography
from bach_jax.reports.formatting import join_words
from bach_jax.reports.optimization_text import describe_optimization
from bach_jax.runs.run import Run
from bach_jax.tasks import create_task
from bach_jax.tasks.task import Metrics

_AGGREGATORS = {
    "linear": "a linear model on the mean feature",
    "mean": "mean pooling",
    "gated_attention": "gated attention",
    "top_k": "top-k pooling",
}
_FUSIONS = {"z_concat": "concatenated", "z_mean": "averaged"}


class SelectionTable(NamedTuple):
    caption: str
    column_names: list[str]
    rows: list[list[str]]


def describe_mil(run: Run, method: MilSettings, bibliography: Bibliography) -> Iterator[str]:
    settings, model = run.settings, run.settings.model
    if settings.reads_features:
        kind = FeatureKind(**model.architecture or {})
        yield f"The input is precomputed tile features: {kind.describe()}."
        if count_scales(settings) > 1:
            fusion = _FUSIONS.get(model.fusion, f"fused by the module {model.fusion}")
            yield (
                "Each of the finest tiles is paired with the coarser tile that contains its "
                f"center, and their features are {fusion} {bibliography.cite('multi-scale')}."
            )
    else:
        yield "The encoder is frozen, and each window is one tile of a bag."
    if method.bag == "patient":
        yield "A bag contains the tiles of all slides of a patient."
    whitened = [_AGGREGATORS[x] for x in list_member_kinds(settings) if x in ("mean", "top_k")]
    whitening = ""
    if whitened and not is_fused_in_bag(settings):
        whitening = f", whitened for {join_words(whitened)},"
    yield (
        f"Features are standardized on the training bags{whitening} and pooled by "
        f"multiple-instance learning. Each aggregator is an ensemble of size {method.members}, and "
        "each member holds out a subset of the training patients."
    )
    if is_fused_in_bag(settings):
        yield "Each member applies its own copy of the fusion to the standardized features."
    yield _describe_aggregator_selection(run, bibliography)
    yield from _describe_linear_parts(run, method)
    examples = f"bags of at most {method.bag_size:,} randomly sampled tiles"
    yield from describe_optimization(run, method, examples)
    yield "The weights of the last step are used, and prediction uses all tiles."
    if not run.is_packed and run.read_record(run.folds[0], "aggregators").get("corrects_size"):
        yield (
            "The effect of the number of tiles on the logits is estimated from random subsets of "
            "the held-out bags, and subtracted."
        )
    if model.calibration == "none":
        yield "The outputs are not calibrated."
    else:
        yield "The logits are calibrated by a scale and a bias fitted on held-out patients."


def _describe_linear_parts(run: Run, method: MilSettings) -> Iterator[str]:
    kinds = list_member_kinds(run.settings)
    if "top_k" in kinds:
        penalty = method.detector_penalty * create_task(run.settings, run.classes).default_penalty
        ridge = f", with a ridge penalty of {penalty:g} on its coefficients" if penalty else ""
        yield f"Top-k pooling averages the tiles that a linear detector scores highest{ridge}."
    if covariates := run.settings.data.covariates:
        yield (
            f"A linear term of {join_words(covariates)} is added to the logits. Numbers are "
            "standardized and categories one-hot encoded, and a missing value is replaced by the "
            "training mean and an indicator."
        )
    if "linear" in kinds and is_fused_in_bag(run.settings):
        yield "The linear model reads the concatenated scales, without the fusion."
    if covariates or "linear" in kinds:
        yield "The linear model has a ridge penalty, selected on held-out training patients."


def summarize_selection(run: Run, metrics: Metrics) -> SelectionTable | None:
    """Returns the report's table of the candidate models, if there were several."""
    if len(aggregators := metrics.get("aggregators", {})) < 2:
        return None
    is_stacked = all("weight" in scores for scores in aggregators.values())
    caption = (
        "Each fold averages these models, with weights fitted on held-out training patients."
        if is_stacked
        else "Each fold selects the aggregator with the lowest loss on held-out training patients."
    )
    return SelectionTable(
        caption,
        ["Aggregator", "Validation loss", "Weight" if is_stacked else "Folds that selected it"],
        [
            [
                format_aggregator(run, name),
                f"{scores['loss']:.3f}",
                f"{scores['weight']:.0%}" if is_stacked else str(scores["folds_chosen"]),
            ]
            for name, scores in aggregators.items()
        ],
    )


def format_aggregator(run: Run, aggregator: str) -> str:
    if (index := aggregator.removeprefix("top_k_background")).isdecimal():
        return f"top-k pooling with {run.classes[int(index)]} as the default"
    return _AGGREGATORS.get(aggregator, aggregator)


def _describe_aggregator_selection(run: Run, bibliography: Bibliography) -> str:
    if run.is_packed:  # a pack has no aggregators.json
        return f"Tiles are pooled according to model.aggregator={run.settings.model.aggregator}."
    records = [run.read_record(fold, "aggregators") for fold in run.folds]
    aggregators = dict.fromkeys(name for record in records for name in record["held_out"])
    candidates = dict.fromkeys(
        format_aggregator(run, name.partition("_background")[0])
        + (f" {bibliography.cite('attention')}" if name == "gated_attention" else "")
        for name in aggregators
    )
    if len(aggregators) == 1:
        return f"Tiles are aggregated by {join_words(candidates)}."
    if all("weight" in record["held_out"][record["chosen"]] for record in records):
        return (
            f"The logits are a weighted average of those of {join_words(candidates)}, with "
            "weights fitted on the held-out patients (stacking)."
        )
    counts = collections.Counter(format_aggregator(run, record["chosen"]) for record in records)
    by_fold = [f"{name} in {count} of the folds" for name, count in counts.most_common()]
    return (
        f"Among variants of {join_words(candidates)}, the aggregator with the lowest loss on the "
        f"held-out patients is selected: {join_words(by_fold if len(counts) > 1 else counts)}."
    )
