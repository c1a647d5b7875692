"""Compares the metrics of runs, with paired intervals for their differences."""

import collections
import dataclasses
import json
import logging
from collections.abc import Iterable, Sequence
from statistics import fmean

import numpy as np

from bach_jax.config.setting_rules import get_used_settings
from bach_jax.config.settings import FlatSettings
from bach_jax.evaluation.results import load_held_out_results
from bach_jax.runs.run import Run
from bach_jax.tasks import create_task
from bach_jax.tasks.results import SampleResult, filter_by_part
from bach_jax.tasks.task import Metrics

_log = logging.getLogger(__name__)

_MAX_NAMED_SETTINGS = 3  # limits the length of an experiment's name
# Runs that differ only in these settings belong to one experiment. The data is compared by
# content and not by path, and the last three settings do not affect a run's predictions.
_POOLED_SETTINGS = (
    "seed",
    "split.fold",
    "data.root",
    "data.features",
    "data.clinical",
    "train.keep_every",
    "data.positive",
    "data.site",
)


class Experiment:
    """Runs that differ only in their seed or their fold."""

    def __init__(self, name: str, runs: Sequence[Run]) -> None:
        self.name, self.runs = name, runs
        self.task = create_task(runs[0].settings, runs[0].classes)
        self.validation: list[SampleResult] = []
        self.test_folds: list[list[SampleResult]] = []
        # One test result per seed. The key identifies a sample across cohorts.
        self.test_by_sample = collections.defaultdict[tuple, list[SampleResult]](list)
        for run in runs:
            results = load_held_out_results(run)
            test = filter_by_part("test", results)
            self.validation += filter_by_part("validation", results)
            self.test_folds += [
                [result for result in test if result.fold == fold.index]
                for fold in run.folds
                if fold.test
            ]
            for result in test:
                sample = run.samples[result.index]
                self.test_by_sample[sample.digest, sample.label, sample.event].append(result)

    @property
    def test_results(self) -> list[SampleResult]:
        return [result for fold in self.test_folds for result in fold]

    @property
    def seeds(self) -> list[int]:
        return sorted({run.settings.seed for run in self.runs})

    def compute_metrics(self) -> Metrics:
        summarize = self.task.compute_summary
        values = (summarize(fold)[self.task.primary_metric] for fold in self.test_folds)
        fold_values = [value for value in values if value is not None]
        return {
            **summarize(self.test_results),
            "photos": len(self.test_by_sample),
            "fold_mean": float(np.mean(fold_values)) if fold_values else None,
            "fold_deviation": float(np.std(fold_values, ddof=1)) if len(fold_values) > 1 else None,
            "validation": summarize(self.validation) if self.validation else None,
        }

    def compute_best_on_test(self) -> Metrics:
        """Return the multi-scale paper's statistic, for which the test set selects the step."""
        folds = [(run, fold) for run in self.runs for fold in run.folds]
        checks = [run.read_record(fold, "history")["check_accuracy"] for run, fold in folds]
        if self.validation or not all(checks):  # a run with a validation set checks only that
            return {"best_on_test_centre_accuracy": None}
        test_counts = [len(fold.test) for _, fold in folds]
        return {
            "best_on_test_centre_accuracy": fmean(map(max, checks), test_counts),
            "last_centre_accuracy": fmean((curve[-1] for curve in checks), test_counts),
            "check_count": max(map(len, checks)),
        }

    def list_split_differences(self, reference: Experiment) -> list[str]:
        def collect_test_sets(experiment: Experiment) -> set[frozenset[str]]:
            folds = ((run, fold) for run in experiment.runs for fold in run.folds)
            return {frozenset(run.samples[i].digest for i in fold.test) for run, fold in folds}

        differences = {
            f"seed {', '.join(map(str, self.seeds))}": self.seeds != reference.seeds,
            "test folds": collect_test_sets(self) != collect_test_sets(reference),
        }
        return [name for name, differs in differences.items() if differs]

    def compute_difference(self, baseline: Experiment) -> Metrics | None:
        """Return the paired difference on the test samples of both, or None if there are none."""
        keys = [key for key in baseline.test_by_sample if key in self.test_by_sample]
        if baseline is self or not keys:
            return None
        results = [self.test_by_sample[key] for key in keys]
        baseline_results = [baseline.test_by_sample[key] for key in keys]
        # If only one experiment was split by patient, its coarser groups give the wider interval.
        groups = min(
            ([seeds[-1].group for seeds in samples] for samples in (baseline_results, results)),
            key=lambda groups: len(set(groups)),
        )
        difference = self.task.compute_difference(results, baseline_results, groups)
        return {"baseline": baseline.name, "photos": len(keys), **difference}


def compare_runs(runs: Sequence[Run]) -> list[Metrics]:
    """Return one row per experiment. Its baseline is the first with its task and split.scheme.

    The metrics of a final model, which has no test set, are None.
    """
    experiments = _group_experiments(runs)
    _warn_of_leaks(experiments)
    rows = []
    baselines: dict[tuple[str, str], Experiment] = {}
    for experiment in experiments:
        run = experiment.runs[0]
        baseline = baselines.setdefault((run.settings.task, run.settings.split.scheme), experiment)
        rows.append(
            {
                "name": experiment.name,
                "runs": [str(member.path) for member in experiment.runs],
                "seeds": len(experiment.seeds),
                "seed_values": experiment.seeds,
                "fold_indices": sorted({f.index for r in experiment.runs for f in r.folds}),
                "differs_in": _list_differences(run, experiments[0].runs[0]),
                "split_differs_in": experiment.list_split_differences(experiments[0]),
                "steps": run.folds[0].steps,
                "cohort_kind": run.cohort_kind,
                "settings": run.settings,
                "task": experiment.task,
                "results": experiment.test_results,
                **experiment.compute_metrics(),
                **experiment.compute_best_on_test(),
                "difference": experiment.compute_difference(baseline),
            }
        )
    return rows


def _get_identifying_settings(run: Run) -> FlatSettings:
    settings = get_used_settings(run.settings)
    return {key: value for key, value in settings.items() if key not in _POOLED_SETTINGS}


def _encode_partition(names: Iterable[str]) -> list[int]:
    """Encode which of `names` are equal, independently of the names themselves."""
    first_index: dict[str, int] = {}
    return [first_index.setdefault(name, index) for index, name in enumerate(names)]


def _collect_contents(run: Run) -> dict[str, object]:
    """Return the inputs of `run` other than its settings, keyed by their names in the report."""
    samples, inputs = run.samples, dict(run.inputs)
    return {
        "images, labels or scales": [
            (s.digest, s.label, s.event, s.covariates, s.annotation_hash, s.mpp) for s in samples
        ],
        "patients": [
            _encode_partition(sample.group for sample in samples),
            _encode_partition(sample.patient for sample in samples),
        ],
        "predefined split": inputs.pop("split.predefined", None),
        "weights, masks or stain reference": inputs,
        "code": [run.code, run.environment.get("code")],
    }


def _list_differences(run: Run, reference: Run) -> list[str]:
    """Return the settings and the inputs in which `run` differs from `reference`."""
    settings, other = _get_identifying_settings(run), _get_identifying_settings(reference)
    if run.weights_revision and run.weights_revision == reference.weights_revision:
        # The hashes are of the loaded variables, which a fusion or a choice of blocks reshapes.
        inputs = reference.inputs | {"model.weights": run.inputs.get("model.weights", "")}
        reference = dataclasses.replace(reference, inputs=inputs)
    contents, other_contents = _collect_contents(run), _collect_contents(reference)
    # Another method's settings do not apply to `run`, so their absence is no difference.
    is_same_method = run.settings.method.name == reference.settings.method.name
    keys = list(settings | other if is_same_method else settings)
    keys = [key for key in keys if key not in ("name", "model.architecture")]
    return [
        *(f"{key}={settings.get(key)}" for key in keys if settings.get(key) != other.get(key)),
        *(name for name in contents if contents[name] != other_contents[name]),
    ]


def _format_experiment_name(run: Run, others: Sequence[Run]) -> str:
    """Join the config's name and the settings that vary among its runs, if there are few."""
    name, settings = run.settings.name, _get_identifying_settings(run)
    siblings = [_get_identifying_settings(other) for other in others if other.settings.name == name]
    keys = [key for key in settings if any(other.get(key) != settings[key] for other in siblings)]
    varied = [f"{key}={settings[key]}" for key in keys if key != "model.architecture"]
    return ", ".join([name, *varied]) if name and len(varied) <= _MAX_NAMED_SETTINGS else ""


def _group_experiments(runs: Sequence[Run]) -> list[Experiment]:
    grouped = collections.defaultdict(list)
    for run in runs:
        identity = _get_identifying_settings(run), _collect_contents(run)
        grouped[json.dumps(identity, sort_keys=True)].append(run)
    groups = list(grouped.values())
    first_runs = [members[0] for members in groups]
    # If the settings give no unique names, use the runs' directories.
    for format_name in (
        lambda run: _format_experiment_name(run, first_runs),
        lambda run: run.path.name,
        lambda run: str(run.path),
    ):
        names = list(map(format_name, first_runs))
        if all(names) and len(set(names)) == len(names):
            break
    return list(map(Experiment, names, groups, strict=True))


def _count_leaked_images(run: Run, reference: Run) -> int:
    """Count the test images of `run` whose patient, according to `reference`, it trains on."""
    patients_by_digest = {sample.digest: sample.patient_id for sample in reference.samples}
    patients = [patients_by_digest.get(sample.digest, "") for sample in run.samples]
    leaked_count = 0
    for fold in run.folds:
        training_patients = {patients[index] for index in fold.train} - {""}
        leaked_count += sum(patients[index] in training_patients for index in fold.test)
    return leaked_count


def _warn_of_leaks(experiments: Sequence[Experiment]) -> None:
    """Detect a split by the wrong patient column. split.by=image leaks by design."""
    for experiment in experiments:
        if (run := experiment.runs[0]).settings.split.by == "image":
            continue
        for other in experiments:
            if other is not experiment and (count := _count_leaked_images(run, other.runs[0])):
                _log.warning(
                    "'%s' tests on %d images of its training patients, going by the patients of "
                    "'%s'. If those are the true ones, its figures overstate the accuracy.",
                    experiment.name,
                    count,
                    other.name,
                )
                break
