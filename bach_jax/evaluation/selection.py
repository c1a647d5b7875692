"""Selects a sweep's settings by nested cross-validation.

Each fold selects on its own validation patients. A choice pooled over the folds would leak, since
one fold's validation patients are another's test patients.
"""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from bach_jax.evaluation.comparison import Experiment
from bach_jax.evaluation.results import load_held_out_results
from bach_jax.runs.run import Fold, Run
from bach_jax.tasks import create_task
from bach_jax.tasks.results import SampleResult, filter_by_part
from bach_jax.tasks.task import Metrics


class Candidate(NamedTuple):
    name: str  # the values of the varied settings
    run: Run
    inner_run: Run | None = None  # tested on validation patients, if `run` holds out none

    def load_validation_results(self) -> list[SampleResult]:
        if self.inner_run:
            return filter_by_part("test", load_held_out_results(self.inner_run))
        return filter_by_part("validation", load_held_out_results(self.run))


def has_validation_results(run: Run) -> bool:
    return all(fold.validation and fold.test for fold in run.folds)


def have_same_folds(runs: Sequence[Run]) -> bool:
    """Return whether the runs of each seed share their task, labels, patients and test sets."""
    splits = collections.defaultdict(set)
    for run in runs:
        samples = [(s.digest, s.label, s.event, s.group) for s in run.samples]
        test_sets = [(fold.index, fold.test) for fold in run.folds]
        splits[run.settings.seed].add(repr((run.settings.task, samples, test_sets)))
    return all(len(variants) == 1 for variants in splits.values())


def select_settings(name: str, candidates: Sequence[Candidate]) -> Metrics:
    """Return every validation score, and the test metrics of each fold's best candidate."""
    task = create_task(candidates[0].run.settings, candidates[0].run.classes)
    keys = list(dict.fromkeys([task.primary_metric, task.ranking_metric]))  # the second breaks ties
    trials = collections.defaultdict[tuple[int, int], list[tuple[Metrics, Run, Fold]]](list)
    for candidate in candidates:
        run, results = candidate.run, candidate.load_validation_results()
        for fold in run.folds:
            summary = task.compute_summary([r for r in results if r.fold == fold.index])
            row = {
                "config": name,
                "seed": run.settings.seed,
                "fold": fold.index,
                "settings": candidate.name,
                "validation_samples": summary["photos"],
                **{f"validation_{key}": summary[key] for key in keys},
                "selected": 0,
                "run": run.path.name,
            }
            trials[run.settings.seed, fold.index].append((row, run, fold))

    def get_scores(row: Metrics) -> list[float]:
        scores = (row[f"validation_{key}"] for key in keys)
        return [-math.inf if score is None else score for score in scores]

    selected_runs, fold_counts = [], dict.fromkeys((c.name for c in candidates), 0)
    for fold_trials in trials.values():
        row, run, fold = max(fold_trials, key=lambda trial: get_scores(trial[0]))
        row["selected"] = 1
        fold_counts[row["settings"]] += 1
        selected_runs.append(dataclasses.replace(run, folds=[fold]))
    return {
        "config": name,
        "metric": task.primary_metric,
        "metric_names": task.metric_names,
        "folds_selected": fold_counts,
        "trials": [row for fold_trials in trials.values() for row, _, _ in fold_trials],
        "test": Experiment(name, selected_runs).compute_metrics(),
    }
