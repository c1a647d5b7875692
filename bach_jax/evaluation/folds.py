"""The metrics of a run's cross-validation folds."""

import collections
from collections.abc import Sequence
from statistics import fmean

from bach_jax.evaluation.results import load_held_out_results
from bach_jax.runs.run import Run
from bach_jax.tasks import create_task
from bach_jax.tasks.results import SampleResult, filter_by_part
from bach_jax.tasks.task import Metrics


def compute_run_metrics(run: Run) -> Metrics:
    """Return the metrics of a finished run's test samples, overall and per fold."""
    task, results = create_task(run.settings, run.classes), load_held_out_results(run)
    test_metrics = task.compute_metrics(filter_by_part("test", results))
    return test_metrics | compute_fold_metrics(run, results)


def compute_fold_metrics(run: Run, results: Sequence[SampleResult]) -> Metrics:
    """Return the metrics that only a run's own held-out `results` have."""
    if not (test := filter_by_part("test", results)):
        return {}
    task = create_task(run.settings, run.classes)
    metrics: Metrics = {
        "folds": [
            {"fold": fold.index, **task.compute_summary([r for r in test if r.fold == fold.index])}
            for fold in run.folds
        ]
    }
    if aggregators := _summarize_aggregators(run):
        metrics["aggregators"] = aggregators
    if validation := filter_by_part("validation", results):
        metrics["validation"] = task.compute_summary(validation)
        return metrics
    checks = [run.read_record(fold, "history")["check_accuracy"] for fold in run.folds]
    if all(checks):
        # The multi-scale paper's protocol. It is optimistic, since the test set selects the step.
        test_counts = [len(fold.test) for fold in run.folds]
        metrics["best_on_test_centre_accuracy"] = fmean(map(max, checks), test_counts)
    return metrics


def _summarize_aggregators(run: Run) -> Metrics:
    """Average each aggregator's metrics on held-out training patients over the folds."""
    folds = [fold for fold in run.folds if run.has_record(fold, "aggregators")]
    records = [run.read_record(fold, "aggregators") for fold in folds]
    trials = collections.defaultdict(list)
    for record in records:  # a fold with few bags trains fewer aggregators
        for name, trial in record["held_out"].items():
            trials[name].append(trial)
    return {
        name: {
            **{key: fmean(trial[key] for trial in fold_trials) for key in fold_trials[0]},
            "folds_chosen": sum(record["chosen"] == name for record in records),
        }
        for name, fold_trials in trials.items()
    }
