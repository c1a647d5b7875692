"""The task of predicting one of several classes."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import log_softmax, softmax

from bach_jax.cohorts.labels import canonicalize_label
from bach_jax.config import registry
from bach_jax.core.errors import InputError
from bach_jax.stats.differences import estimate_paired_difference
from bach_jax.stats.intervals import format_estimates
from bach_jax.tasks import classification_metrics
from bach_jax.tasks.class_order import Ranks, find_class, rank_by_severity
from bach_jax.tasks.patients import pool_patients
from bach_jax.tasks.results import Columns, Failure, SampleResult, get_group_indices, split_by_value
from bach_jax.tasks.task import Estimates, Labeled, Loss, Metrics, Row, Task, select_estimates


def cross_entropy(logits: Array, labels: Array, smoothing: float = 0.0) -> Array:
    """Map logits [n, classes] and labels [n] to losses [n]."""
    class_count = logits.shape[-1]
    targets = (1 - smoothing) * jax.nn.one_hot(labels, class_count) + smoothing / class_count
    return -jnp.sum(targets * jax.nn.log_softmax(logits), axis=-1)


class Classification(Task):
    """A target is an index into `classes`. `class_map` may merge the run's classes."""

    has_classes = True
    primary_metric, ranking_metric = "accuracy", "auc"
    metric_names: ClassVar = {
        "accuracy": "Accuracy",
        "balanced_accuracy": "Balanced accuracy",
        "auc": "AUC",
    }
    default_penalty = 100.0

    @functools.cached_property
    def loss(self) -> Loss:
        smoothing = self._settings.get("train.label_smoothing")
        built_in = {"cross_entropy": functools.partial(cross_entropy, smoothing=smoothing)}
        return registry.get_component("loss", self._settings, built_in)

    @functools.cached_property
    def severity_ranks(self) -> Ranks:
        """From the class names, else the names of the merged classes, else `data.positive`."""
        if ranks := rank_by_severity(self.classes) or self.class_map.rank_merged_classes():
            return ranks
        positive = self._find_requested_positive()
        return None if positive is None else [1 - positive, positive]

    @property
    def positive_class(self) -> str:
        """Of two classes, the one whose sensitivity is reported."""
        index = self._find_requested_positive()
        if index is None:
            index = self.severity_ranks.index(1) if self.severity_ranks else 1
        return self.classes[index]

    def check_settings(self) -> None:
        self.compute_target_weights(np.full(self.output_count, 1 / self.output_count))
        positive = self._settings.data.positive
        if positive and self.output_count != 2:
            raise InputError(
                f"data.positive={positive} is for two classes, and the cohort has "
                f"{self.output_count}. Leave it out: the report gives every class's sensitivity."
            )
        if positive and self._find_requested_positive() is None:
            raise InputError(
                f"data.positive={positive} is not a class. Set it to {' or '.join(self.classes)}."
            )

    def encode_targets(
        self, samples: Sequence[Labeled], training_samples: Sequence[Labeled]
    ) -> np.ndarray:
        return self.get_strata(samples)

    def get_strata(self, samples: Sequence[Labeled]) -> np.ndarray:
        return np.array([self.classes.index(sample.label) for sample in samples], np.int32)

    def get_label_fields(self, sample: Labeled) -> dict[str, Any]:
        return {"label": self.classes.index(sample.label)}

    def compute_target_weights(self, fractions: np.ndarray) -> np.ndarray | None:
        setting = self._settings.get("train.class_weights")
        if setting == "none":
            return None
        weights = 1 / fractions if setting == "balanced" else self._parse_class_weights(setting)
        # A mean weight of 1 over the examples leaves the effective learning rate unchanged.
        return (weights / (weights @ fractions)).astype(np.float32)

    def compute_sample_weights(self, targets: np.ndarray) -> np.ndarray:
        counts = np.bincount(targets, minlength=self.output_count)
        weights = self.compute_target_weights(np.maximum(counts, 1e-9) / len(targets))
        if weights is None:
            return super().compute_sample_weights(targets)
        return weights[targets] / weights[targets].mean()

    def compute_step_metrics(self, logits: Array, targets: Array) -> dict[str, Array]:
        return {"accuracy": logits.argmax(axis=1) == targets}

    def compute_negative_log_likelihood(
        self, logits: np.ndarray, targets: np.ndarray
    ) -> np.ndarray:
        return -log_softmax(logits, axis=1)[np.arange(len(targets)), targets]

    def compute_logit_gradients(self, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return softmax(logits, axis=1) - np.eye(self.output_count)[targets]

    def compute_ranking_score(self, logits: np.ndarray, targets: np.ndarray) -> float:
        probabilities, patients = softmax(logits.astype(float), axis=1), np.arange(len(targets))
        estimate = classification_metrics.estimate_macro_auc(targets, probabilities, patients)
        return estimate.value if estimate else 0.5

    def compute_check_score(self, probabilities: np.ndarray, targets: np.ndarray) -> float:
        return float(np.mean(probabilities.argmax(axis=1) == targets))

    def format_prediction(self, probabilities: np.ndarray, value: float | None = None) -> Row:
        pairs = zip(self.classes, probabilities.tolist(), strict=True)
        columns = {f"p_{name}": round(probability, 8) for name, probability in pairs}
        return {"prediction": self.classes[int(probabilities.argmax())], **columns}

    def describe_output(self) -> str:
        return f"the probabilities of {', '.join(self.classes)}"

    def format_label(self, result: SampleResult | Failure) -> Row:
        return {"label": self.classes[result.label]}

    def create_patient_rows(
        self, results: Sequence[SampleResult], failures: Sequence[Failure] = ()
    ) -> list[Row]:
        return [
            {
                "patient": patient.name,
                **self.format_prediction(patient.probabilities),
                "label": "" if patient.label is None else self.classes[patient.label],
                "images": len(patient.images),
                "wrong": patient.error_count,
                "flagged": patient.flagged_count,
                "failed": patient.failure_count,
            }
            for patient in pool_patients(results, self.severity_ranks, failures)
        ]

    def replace_predictions(
        self,
        results: Sequence[SampleResult],
        logits: np.ndarray,
        training_samples: Sequence[Labeled],
    ) -> list[SampleResult]:
        pairs = zip(results, softmax(logits, axis=1), strict=True)
        return [dataclasses.replace(result, probabilities=row) for result, row in pairs]

    def estimate_metrics(self, results: Sequence[SampleResult]) -> Estimates:
        labels = np.array([result.label for result in results])
        probabilities = np.stack([result.probabilities for result in results])
        patients = get_group_indices(results)
        return {"auc": classification_metrics.estimate_macro_auc(labels, probabilities, patients)}

    def compute_summary(self, results: Sequence[SampleResult]) -> Metrics:
        return self._format_estimates(results) | classification_metrics.compute_accuracies(results)

    def compute_metrics(
        self,
        results: Sequence[SampleResult],
        failures: Sequence[Failure] = (),
        columns: Columns | None = None,
        site_column: str | None = None,
    ) -> Metrics:
        classes, ranks, columns = self.classes, self.severity_ranks, columns or {}
        metrics: Metrics = {"classes": classes, **self._format_estimates(results)}
        metrics |= classification_metrics.compute_overall_metrics(results, failures, classes, ranks)
        if not results:
            return metrics
        within_sites = None
        if site_column:
            within_sites = {"column": site_column}
            within_sites |= classification_metrics.score_within_sites(results, columns[site_column])
        by = {}
        for column_name, values in columns.items():
            subgroups = split_by_value(results, failures, values)
            overall = classification_metrics.compute_subgroup_metrics(subgroups, classes, ranks)
            by[column_name] = {
                value: self._format_estimates(members) | overall[value]
                for value, (members, _) in subgroups.items()
            }
        return {
            **metrics,
            **classification_metrics.compute_confidence_metrics(results),
            **classification_metrics.compute_window_metrics(results, classes),
            "by": by,
            "positive": self.positive_class if len(classes) == 2 else None,
            "within_sites": within_sites,
        }

    def count_labels(self, samples: Sequence[Labeled]) -> Metrics:
        counts = np.bincount(self.get_strata(samples), minlength=self.output_count)
        return {"samples": counts.tolist()}

    def select_public_metrics(self, metrics: Metrics) -> Metrics:
        names = "sensitivity", "specificity", "auc"
        per_class = [select_estimates(metrics["per_class"][x], names) for x in self.classes]
        return super().select_public_metrics(metrics) | {"per_class": per_class}

    def compute_difference(
        self,
        results: Sequence[Sequence[SampleResult]],
        baseline: Sequence[Sequence[SampleResult]],
        groups: Sequence[str],
    ) -> Metrics:
        hits, baseline_hits = (
            np.array([np.mean([result.is_correct for result in seeds]) for seeds in samples])
            for samples in (results, baseline)
        )
        labels = np.array([seeds[0].label for seeds in baseline])
        accuracies = estimate_paired_difference(hits - baseline_hits, labels, groups)
        return accuracies | super().compute_difference(results, baseline, groups)

    def _format_estimates(self, results: Sequence[SampleResult]) -> Metrics:
        estimates = self.estimate_metrics(results) if results else dict.fromkeys(self.metric_names)
        return format_estimates(**estimates)

    def _find_requested_positive(self) -> int | None:
        is_binary = len(self.classes) == 2
        return find_class(self._settings.data.positive, self.classes) if is_binary else None

    def _parse_class_weights(self, setting: str) -> np.ndarray:
        """Parse `InSitu=2,Invasive=3`. A class that is not listed has weight 1."""
        weights = dict.fromkeys(map(canonicalize_label, self.classes), 1.0)
        for entry in setting.split(","):
            name, _, value = entry.rpartition("=")
            try:
                weight = float(value)
            except ValueError:
                weight = math.nan
            if canonicalize_label(name) not in weights or not 0 < weight < math.inf:
                raise InputError(
                    f"train.class_weights must be none, balanced, or a list such as "
                    f"{self.classes[0]}=2, with weights above 0 for any of "
                    f"{', '.join(self.classes)}; not '{entry}'."
                )
            weights[canonicalize_label(name)] = weight
        return np.array([weights[canonicalize_label(name)] for name in self.classes])
