"""Combines a fold's candidate models with positive weights, fitted to their held-out logits.

Averaging is more accurate than selecting: a few hundred bags cannot rank similar models reliably,
and their errors differ.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from bach_jax.methods.bag_sampler import TrainingBag
from bach_jax.tasks.task import Task

COVARIATES = "covariates"  # the candidate that is added to the average of the others
_MIN_FRACTION = 0.05  # a candidate with less weight is not worth its time in prediction
_LOSS_TEMPERATURE = 0.03  # a mean loss that is higher by this divides a prior weight by e
# Of each logit's bias. The midpoint is a better prior for two classes than for several.
_BINARY_BIAS_STD, _BIAS_STD = 0.15, 0.5
_MAX_Z_SCORE = 30  # keeps the search's exponentials finite


class Candidate(NamedTuple):
    held_out_logits: np.ndarray  # [held-out bags, outputs], each from a member that held it out
    training_logits: np.ndarray  # [bags, outputs], from all members
    size_bias: dict[str, np.ndarray] | None = None  # already subtracted from both


class StackingTargets(NamedTuple):
    """Of each training bag."""

    targets: np.ndarray
    weights: np.ndarray
    is_held_out: np.ndarray  # by some member

    @classmethod
    def from_bags(cls, bags: Sequence[TrainingBag]) -> StackingTargets:
        rows = [(bag.target, bag.weight, not bag.training_mask.all()) for bag in bags]
        return cls(*map(np.array, zip(*rows, strict=True)))


class Stack(NamedTuple):
    """The model's logits are `bias` plus the sum of `coefficients` times the candidates' logits."""

    coefficients: dict[str, float]  # without the dropped candidates
    bias: np.ndarray  # [outputs]
    metrics: dict[str, dict[str, float]]  # of every candidate that reads the images

    def compute_logits(self, candidates: Mapping[str, Candidate]) -> np.ndarray:
        """Return the logits [bags, outputs] of the training bags."""
        terms = [x * candidates[kind].training_logits for kind, x in self.coefficients.items()]
        return np.sum(terms, axis=0) + self.bias

    def combine_size_biases(self, candidates: Mapping[str, Candidate]) -> dict[str, np.ndarray]:
        """Return the table of `interpolate_size_bias`, or {} if no candidate has one."""
        tables = {kind: x for kind in self.coefficients if (x := candidates[kind].size_bias)}
        if not tables:
            return {}
        terms = [self.coefficients[kind] * table["logits"] for kind, table in tables.items()]
        return next(iter(tables.values())) | {"logits": np.sum(terms, axis=0, dtype=np.float32)}


def stack_candidates(
    task: Task, candidates: Mapping[str, Candidate], bags: StackingTargets, is_calibrated: bool
) -> Stack:
    """Calibrate each candidate, and then fit their weights.

    Without `is_calibrated`, those weights average the uncalibrated logits.
    """
    targets = bags.targets[bags.is_held_out]
    centers = {
        kind: _find_center(task, x.training_logits[bags.is_held_out], targets)
        for kind, x in candidates.items()
    }
    centered = {kind: x.held_out_logits - centers[kind] for kind, x in candidates.items()}
    fit_mixture = functools.partial(_fit_mixture, task, bags)
    alone = {kind: fit_mixture({kind: logits}, {kind: 0.0}) for kind, logits in centered.items()}
    scaled = {kind: alone[kind].scale * logits for kind, logits in centered.items()}

    # A few bags cannot fit the weights, so the prior favors the candidates that are good alone.
    priors = {kind: -x.loss / _LOSS_TEMPERATURE for kind, x in alone.items() if kind != COVARIATES}
    mixture = fit_mixture(scaled, priors)
    if dropped := [kind for kind in priors if mixture.fractions[kind] < _MIN_FRACTION]:
        kept = {kind: logits for kind, logits in scaled.items() if kind not in dropped}
        mixture = fit_mixture(kept, {kind: priors[kind] for kind in priors if kind in kept})

    metrics = {
        kind: {
            "loss": alone[kind].loss,
            **_compute_class_metrics(task, scaled[kind] + alone[kind].bias, targets),
            "weight": mixture.fractions.get(kind, 0.0),
        }
        for kind in priors
    }
    if not is_calibrated:
        return Stack(mixture.fractions, np.zeros(task.output_count), metrics)
    coefficients = {k: mixture.scale * x * alone[k].scale for k, x in mixture.fractions.items()}
    bias = mixture.bias - sum(x * centers[kind] for kind, x in coefficients.items())
    return Stack(coefficients, bias, metrics)


class _Mixture(NamedTuple):
    fractions: dict[str, float]
    scale: float
    bias: np.ndarray  # [outputs]
    loss: float  # the mean over the held-out bags


def _fit_mixture(
    task: Task, bags: StackingTargets, logits: Mapping[str, np.ndarray], priors: Mapping[str, float]
) -> _Mixture:
    """Fit `scale * sum(fractions * logits) + bias` by maximum a posteriori estimation.

    The fractions of the kinds in `priors`, which has their prior logarithms, sum to 1. Any other
    fraction has a prior of 1.
    """
    from scipy.optimize import minimize  # slow to import, and prediction does not need it

    targets = bags.targets[bags.is_held_out]
    weights = bags.weights[bags.is_held_out].astype(float)  # finite differences need float64
    stacked, is_averaged = np.stack(list(logits.values())), np.isin(list(logits), list(priors))
    prior_logs = np.array([priors.get(kind, 0) for kind in logits])
    bias_std = _BINARY_BIAS_STD if task.output_count == 2 else _BIAS_STD
    prior_bias = np.zeros(task.output_count)
    if task.has_classes:  # equal with balanced class weights
        prior_bias = np.log(np.bincount(bags.targets, bags.weights, task.output_count))
        prior_bias -= prior_bias.mean()

    def create_mixture(values: np.ndarray) -> _Mixture:
        """`values` are in units of their priors' standard deviations."""
        (log_scale,), offsets, logs = np.split(values, [1, 1 + task.output_count])
        fractions = np.exp(logs)
        fractions[is_averaged] = softmax((logs + prior_logs)[is_averaged])
        scale, bias = float(np.exp(log_scale)), prior_bias + bias_std * offsets
        mixed = scale * np.tensordot(fractions, stacked, 1) + bias
        loss = np.average(task.compute_negative_log_likelihood(mixed, targets), weights=weights)
        return _Mixture(
            dict(zip(logits, fractions.tolist(), strict=True)), scale, bias, float(loss)
        )

    def compute_objective(values: np.ndarray) -> float:
        return float(weights.sum() * create_mixture(values).loss + values @ values / 2)

    start = np.zeros(1 + task.output_count + len(logits))
    bounds = [(-_MAX_Z_SCORE, _MAX_Z_SCORE)] * len(start)
    return create_mixture(minimize(compute_objective, start, method="L-BFGS-B", bounds=bounds).x)


def _find_center(task: Task, training_logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the logits [outputs] that calibration's prior maps to zero.

    A temperature is not enough: training suppresses the top tiles of its own negative bags, so its
    threshold is too low for new ones. The prior puts the threshold midway between the classes.
    """
    if not task.has_classes:
        return training_logits.mean(axis=0)
    medians = [np.median(training_logits[targets == label], axis=0) for label in np.unique(targets)]
    return np.mean(medians, axis=0) * (len(medians) == task.output_count)  # zero if one is missing


def _compute_class_metrics(task: Task, logits: np.ndarray, targets: np.ndarray) -> dict[str, float]:
    if not task.has_classes:
        return {}
    is_correct = logits.argmax(axis=1) == targets
    recalls = [is_correct[targets == label].mean() for label in np.unique(targets)]
    return {"balanced_accuracy": float(np.mean(recalls))}
