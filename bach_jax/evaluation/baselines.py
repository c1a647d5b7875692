"""Compares a model with its baselines, on the same test samples and with paired intervals."""

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from bach_jax.cohorts.cohort import Cohort
from bach_jax.evaluation import baseline_models
from bach_jax.evaluation.baseline_models import BASELINES, IMAGE_FREE_BASELINES
from bach_jax.runs.run import Run
from bach_jax.tasks.results import SampleResult
from bach_jax.tasks.task import Metrics, Task

CHANCE_LEVELS = {"auc": 0.5, "c_index": 0.5, "kappa": 0.0, "pearson_r": 0.0}

type BaselineResults = dict[str, list[SampleResult]]  # each in the order of the model's results


class ImageValue(NamedTuple):
    """Whether the model is better than chance and than every baseline that sees no image."""

    is_shown: bool
    baseline: str | None  # the baseline that is hardest to beat, or None for chance


def has_baselines(run: Run) -> bool:
    return all(run.has_record(fold, "baselines") for fold in run.folds)


def load_baseline_results(run: Run, task: Task, test: Sequence[SampleResult]) -> BaselineResults:
    """Return the baselines' results for the run's own `test` results, each from its fold."""
    results: dict[str, dict[tuple[int, int], SampleResult]] = collections.defaultdict(dict)
    informative_names, model_results = set(), {(r.fold, r.index): r for r in test}
    for fold in (fold for fold in run.folds if fold.test):
        stored = baseline_models.load_test_logits(run, fold)
        informative_names |= {name for name, logits in stored.items() if _varies(logits)}
        keys = [(fold.index, index) for index in fold.test]
        fold_results = [model_results[key] for key in keys]
        training_samples = [run.samples[index] for index in fold.train]
        for name in BASELINES:
            # A fold whose training inputs were constant predicts the null model.
            logits = stored.get(name, np.zeros((len(keys), task.output_count)))
            replaced = task.replace_predictions(fold_results, logits, training_samples)
            results[name] |= dict(zip(keys, replaced, strict=True))
    return {
        name: [results[name][result.fold or 0, result.index] for result in test]
        for name in BASELINES
        if name in informative_names
    }


def predict_baseline_results(
    run: Run,
    task: Task,
    test: Sequence[SampleResult],
    cohort: Cohort,
    embeddings: Mapping[int, np.ndarray],
) -> BaselineResults:
    """Apply the run's baselines to a new `cohort`. Like the model, they are not fitted to it."""
    tile_counts = {result.index: len(result.windows) for result in test}
    inputs = baseline_models.create_inputs(run, cohort, embeddings, tile_counts)
    logits = baseline_models.predict_baselines(run, [inputs[result.index] for result in test])
    results = {}
    for name in BASELINES:
        if name in logits and _varies(logits[name]):
            merged = task.class_map.merge_probabilities(softmax(logits[name], axis=1))
            results[name] = task.replace_predictions(test, np.log(merged + 1e-300), run.samples)
    return results


def compute_baseline_metrics(
    task: Task, test: Sequence[SampleResult], baselines: BaselineResults
) -> Metrics:
    """Return each baseline's metrics, with the model's minus the baseline's under `difference`."""
    groups, by_name = [result.group for result in test], {}
    keys = {task.ranking_metric, *task.metric_names}
    for name, results in baselines.items():
        summary = task.compute_summary(results)
        by_name[name] = {k: v for k, v in summary.items() if k.removesuffix("_interval") in keys}
        by_name[name]["difference"] = task.compute_difference(
            [[result] for result in test], [[result] for result in results], groups
        )
    return by_name


def assess_image_value(metrics: Metrics, key: str) -> ImageValue | None:
    """Return None if the metric `key` has no interval.

    Every comparison must succeed, so their number needs no correction. The comparison with chance
    matters because a baseline without signal can score below chance when folds are pooled.
    """
    if not (interval := metrics[f"{key}_interval"]):
        return None
    margins = {
        name: baseline["difference"][f"{key}_interval"][0]
        for name, baseline in metrics["baselines"].items()
        if name in IMAGE_FREE_BASELINES and baseline["difference"][f"{key}_interval"]
    }
    is_above_chance = interval[0] > CHANCE_LEVELS[key]
    not_beaten = [name for name, margin in margins.items() if margin <= 0]
    scores = {name: metrics["baselines"][name][key] for name in not_beaten or margins}
    strongest = max(scores, key=scores.__getitem__, default=None)
    if not is_above_chance and not (strongest and scores[strongest] > metrics[key]):
        strongest = None
    return ImageValue(is_above_chance and not not_beaten, strongest)


def _varies(logits: np.ndarray) -> bool:
    return bool(np.ptp(logits, axis=0).max() > 1e-9)
