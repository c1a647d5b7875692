"""The task of predicting one of several ordered grades."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import softmax

from bach_jax.cohorts.labels import canonicalize_label
from bach_jax.config import registry
from bach_jax.config.settings import Settings
from bach_jax.core.errors import InputError, format_names
from bach_jax.stats import agreement
from bach_jax.tasks.class_order import Ranks
from bach_jax.tasks.classification import Classification
from bach_jax.tasks.grade_order import order_grades
from bach_jax.tasks.results import SampleResult, get_group_indices
from bach_jax.tasks.task import Estimates, Loss

# Multiplies each higher-order trend across the grades, so that a linear fit shrinks it more.
_NONLINEAR_TREND_SCALE = 0.3


def cumulative_log_loss(logits: Array, grades: Array, smoothing: float = 0.0) -> Array:
    """Map logits [n, grades] and grades [n] to losses [n].

    It sums the log loss of "the grade exceeds k" over all k, so a distant error costs more.
    """
    grade_count, log_probabilities = logits.shape[1], jax.nn.log_softmax(logits)
    targets = (1 - smoothing) * jax.nn.one_hot(grades, grade_count) + smoothing / grade_count
    is_below = jnp.cumsum(targets, axis=1)[:, :-1]
    log_below = jax.lax.cumlogsumexp(log_probabilities, axis=1)[:, :-1]
    log_above = jax.lax.cumlogsumexp(log_probabilities, axis=1, reverse=True)[:, 1:]
    return -jnp.sum(is_below * log_below + (1 - is_below) * log_above, axis=1)


class Ordinal(Classification):
    """`classes` are the grades, from the lowest to the highest."""

    primary_metric = ranking_metric = "kappa"
    metric_names: ClassVar = {
        "kappa": "Quadratic weighted kappa",
        "linear_kappa": "Linear weighted kappa",
        "mean_absolute_error": "Mean absolute error",
        **Classification.metric_names,
    }

    @classmethod
    def order_classes(cls, settings: Settings, classes: Sequence[str]) -> Sequence[str]:
        return _find_order(settings, classes) or classes  # `check_settings` refuses the latter

    @functools.cached_property
    def loss(self) -> Loss:
        smoothing = self._settings.get("train.label_smoothing")
        built_in = {"cross_entropy": functools.partial(cumulative_log_loss, smoothing=smoothing)}
        return registry.get_component("loss", self._settings, built_in)

    @functools.cached_property
    def severity_ranks(self) -> Ranks:
        return list(range(self.output_count))

    @property
    def logit_basis(self) -> np.ndarray:
        """Orthogonal polynomials of the grade. The linear one alone is an ordinal model."""
        count = self.output_count
        if count == 2:
            return super().logit_basis
        polynomials = np.linalg.qr(np.vander(np.linspace(-1, 1, count), increasing=True)).Q.T[1:]
        return polynomials * np.where(np.arange(count - 1), _NONLINEAR_TREND_SCALE, 1)[:, None]

    def check_settings(self) -> None:
        super().check_settings()
        run_classes, grades = self.class_map.run_classes, self._settings.data.grades
        if not _find_order(self._settings, run_classes):
            problem = (
                f"data.grades={grades} does not list each of"
                if grades
                else "task=ordinal needs the order of"
            )
            raise InputError(
                f"{problem} the grades {format_names(run_classes, 20)}{' once' if grades else ''}. "
                "Set data.grades to all of them, from the lowest to the highest, joined by commas."
            )

    def check_class_map(self) -> None:
        run_classes = self.class_map.run_classes
        merged = [name for members in self.class_map.members.values() for name in members]
        if merged != list(run_classes):
            raise InputError(
                f"--labels merges grades that are not adjacent in {', '.join(run_classes)}, so the "
                "result has no order. Merge only adjacent grades."
            )

    def compute_ranking_score(self, logits: np.ndarray, targets: np.ndarray) -> float:
        expected_grades = softmax(logits.astype(float), axis=1) @ np.arange(self.output_count)
        estimate = agreement.estimate_correlation(targets, expected_grades, np.arange(len(targets)))
        return estimate.value if estimate else 0.0

    def estimate_metrics(self, results: Sequence[SampleResult]) -> Estimates:
        observed, predicted = np.array([(r.label, r.predicted) for r in results]).T
        patients = get_group_indices(results)
        error = agreement.estimate_mean_error(predicted - observed, patients, 1)
        return {
            "kappa": agreement.estimate_kappa(observed, predicted, patients, power=2),
            "linear_kappa": agreement.estimate_kappa(observed, predicted, patients, power=1),
            "mean_absolute_error": error
            and dataclasses.replace(error, max_magnitude=self.output_count - 1),
            **super().estimate_metrics(results),
        }


def _find_order(settings: Settings, classes: Sequence[str]) -> list[str] | None:
    if not settings.data.grades:
        return order_grades(classes)
    listed = [canonicalize_label(name) for name in settings.data.grades.split(",")]
    if any(listed.count(canonicalize_label(name)) != 1 for name in classes):
        return None
    return sorted(classes, key=lambda name: listed.index(canonicalize_label(name)))
