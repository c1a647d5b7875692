"""The contract between a type of target and the methods and commands that use it."""

import abc
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
from jax import Array

from bach_jax.config.settings import Settings
from bach_jax.stats.intervals import Auc, format_estimates
from bach_jax.stats.jackknife import Statistic, subtract_estimates
from bach_jax.tasks.class_map import ClassMap
from bach_jax.tasks.results import Columns, Failure, SampleResult

Loss = Callable[[Array, Array], Array]  # logits [n, outputs] and targets [n, ...] -> losses [n]
Metrics = dict[str, Any]  # JSON values; None where a metric is undefined
Estimates = dict[str, Statistic | Auc | None]
Row = Mapping[str, str | int | float | None]  # of a CSV file, by column name


class Calibration(NamedTuple):
    """The calibrated logits are `scale * compute_logits(parameters)`."""

    scale: float
    parameters: np.ndarray  # [parameter_count]
    losses: np.ndarray  # [n]: each sample's negative log-likelihood after calibration


class LinearFit(NamedTuple):
    kernel: np.ndarray  # [width, outputs]
    bias: np.ndarray  # [outputs]

    def compute_logits(self, features: np.ndarray) -> np.ndarray:
        return features @ self.kernel + self.bias


class Labeled(Protocol):
    """A sample of a cohort or of a run."""

    @property
    def label(self) -> str: ...

    @property
    def event(self) -> bool | None: ...


def select_estimates(metrics: Metrics, names: Iterable[str]) -> Metrics:
    """Return the metrics `names` with their intervals."""
    return {key: metrics.get(key) for name in names for key in (name, f"{name}_interval")}


class Task(abc.ABC):
    """Defines the targets, the loss, the calibration, the metrics and the output columns."""

    has_classes: ClassVar[bool]  # if False, `classes` only name the two signs of a score
    has_cut: ClassVar[bool] = False  # whether outputs are relative to the training patients' median
    # The keys of `compute_summary` that are averaged over folds, and compared with the baselines.
    primary_metric: ClassVar[str]
    ranking_metric: ClassVar[str]
    metric_names: ClassVar[dict[str, str]]  # of `compute_summary` and `compute_difference`
    default_penalty: ClassVar[float]  # for `fit_linear` on standardized features

    def __init__(self, settings: Settings, class_map: ClassMap) -> None:
        self.class_map, self.classes = class_map, class_map.classes
        self._settings = settings

    @classmethod
    def order_classes(cls, settings: Settings, classes: Sequence[str]) -> Sequence[str]:
        """Return the names of the model's outputs, given a cohort's distinct labels."""
        return classes

    @property
    def output_count(self) -> int:
        """The number of logits that the model's head returns."""
        return len(self.classes)

    @property
    def logit_basis(self) -> np.ndarray:
        """[rank, outputs]: maps the coefficients that `fit_linear` penalizes to logits."""
        return np.array([[-0.5, 0.5]]) if self.output_count == 2 else np.eye(self.output_count)

    @property
    @abc.abstractmethod
    def loss(self) -> Loss:
        """The training loss that `train.loss` names."""

    @abc.abstractmethod
    def check_settings(self) -> None:
        """Raise InputError if a setting contradicts the cohort's labels."""

    def check_class_map(self) -> None:
        """Raise InputError if the merged classes have no metrics. By default, accept all."""
        return

    @abc.abstractmethod
    def encode_targets(
        self, samples: Sequence[Labeled], training_samples: Sequence[Labeled]
    ) -> np.ndarray:
        """Return the targets [n, ...] of the loss, on a scale that `training_samples` determine."""

    @abc.abstractmethod
    def get_strata(self, samples: Sequence[Labeled]) -> np.ndarray:
        """Return the indices [n] of the groups that splits and sampling keep in balance."""

    @abc.abstractmethod
    def get_label_fields(self, sample: Labeled) -> dict[str, Any]:
        """Return the fields of a `SampleResult` or a `Failure` that hold the sample's label."""

    def compute_target_weights(self, fractions: np.ndarray) -> np.ndarray | None:
        """Return the loss weight of each class, or None for uniform weights.

        `fractions` [classes] has each class's fraction of the training examples.
        """
        return None

    def compute_sample_weights(self, targets: np.ndarray) -> np.ndarray:
        """Return the loss weights [n] of the training samples that have `targets`."""
        return np.ones(len(targets), np.float32)

    def compute_step_metrics(self, logits: Array, targets: Array) -> dict[str, Array]:
        """Return the per-example metrics [n] that the training step logs."""
        return {}

    @abc.abstractmethod
    def compute_negative_log_likelihood(
        self, logits: np.ndarray, targets: np.ndarray
    ) -> np.ndarray:
        """Return the losses [n] that calibration minimizes, whatever `train.loss` is."""

    @abc.abstractmethod
    def compute_logit_gradients(self, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return the gradients [n, outputs] of `compute_negative_log_likelihood`."""

    @abc.abstractmethod
    def compute_ranking_score(self, logits: np.ndarray, targets: np.ndarray) -> float:
        """Return how well `logits` order the samples. If undefined, return the chance level."""

    def compute_check_score(self, probabilities: np.ndarray, targets: np.ndarray) -> float:
        """Return the metric that `train.checks` records during training."""
        return self.compute_ranking_score(np.log(probabilities + 1e-30), targets)

    @abc.abstractmethod
    def format_prediction(self, probabilities: np.ndarray, value: float | None) -> Row:
        """Return the columns of a prediction. Only regression and survival have a `value`."""

    @abc.abstractmethod
    def describe_output(self) -> str:
        """Return a noun phrase for what the model predicts."""

    @abc.abstractmethod
    def format_label(self, result: SampleResult | Failure) -> Row:
        """Return the columns of the true label."""

    @abc.abstractmethod
    def create_patient_rows(
        self, results: Sequence[SampleResult], failures: Sequence[Failure] = ()
    ) -> list[Row]:
        """Return the rows of patient_predictions.csv."""

    @abc.abstractmethod
    def replace_predictions(
        self,
        results: Sequence[SampleResult],
        logits: np.ndarray,
        training_samples: Sequence[Labeled],
    ) -> list[SampleResult]:
        """Return `results` as predicted by another model, from its `logits` [n, outputs]."""

    @abc.abstractmethod
    def estimate_metrics(self, results: Sequence[SampleResult]) -> Estimates:
        """Estimate the main metrics that are not proportions. `results` must not be empty."""

    @abc.abstractmethod
    def compute_summary(self, results: Sequence[SampleResult]) -> Metrics:
        """Return the main metrics with their intervals, as listed for a fold or a compared run."""

    @abc.abstractmethod
    def compute_metrics(
        self,
        results: Sequence[SampleResult],
        failures: Sequence[Failure] = (),
        columns: Columns | None = None,
        site_column: str | None = None,
    ) -> Metrics:
        """Return the contents of metrics.json, also for each value of each of `columns`.

        `site_column` is the key in `columns` that holds the samples' sites.
        """

    def count_labels(self, samples: Sequence[Labeled]) -> Metrics:
        """Return the counts that describe a training cohort in a packed model."""
        return {"samples": [len(samples)]}

    def select_public_metrics(self, metrics: Metrics) -> Metrics:
        """Return the part of `compute_metrics` that a packed model keeps: aggregates only."""
        return {"groups": metrics["groups"], **select_estimates(metrics, self.metric_names)}

    def compute_difference(
        self,
        results: Sequence[Sequence[SampleResult]],
        baseline: Sequence[Sequence[SampleResult]],
        groups: Sequence[str],
    ) -> Metrics:
        """Return the main metrics of `results` minus those of `baseline`, with paired intervals.

        All three arguments have one item per sample. The first two hold one result per seed.
        """
        estimates, baseline_estimates = (
            self.estimate_metrics(
                [
                    dataclasses.replace(result, group=group)
                    for seeds, group in zip(samples, groups, strict=True)
                    for result in seeds
                ]
            )
            for samples in (results, baseline)
        )
        return format_estimates(
            **{key: subtract_estimates(x, baseline_estimates[key]) for key, x in estimates.items()}
        )

    def fit_linear(
        self,
        features: np.ndarray,
        targets: np.ndarray,
        penalty: float | np.ndarray,
        *,
        weights: np.ndarray | None = None,
        offset: np.ndarray | None = None,
        initial: LinearFit | None = None,
    ) -> LinearFit:
        """Minimize `weights @ losses + sum(penalty * coefficients**2) / 2` over linear models.

        `features` is [n, width], and `penalty` is a scalar or [width]. `offset` [n, outputs] is
        added to the logits. The search starts from `initial`.
        """
        from scipy.optimize import minimize  # slow to import, and prediction does not need it

        basis, row_count = self.logit_basis, len(features)
        sample_weights = np.ones(row_count) if weights is None else np.asarray(weights, float)
        # The last coefficient is the bias, which has no penalty.
        design = np.column_stack([np.asarray(features, float), np.ones(row_count)])
        penalties = np.append(np.broadcast_to(penalty, features.shape[1]), 0)[:, None]
        # Dividing by the approximate curvature lets L-BFGS converge in few iterations.
        curvatures = (sample_weights @ design**2)[:, None] / 4 * np.square(basis).sum(axis=1)
        scales = (curvatures / np.square(basis).sum(axis=1).max() + penalties + 1e-12) ** -0.5

        def compute_objective(values: np.ndarray) -> tuple[float, np.ndarray]:
            coefficients = scales * values.reshape(scales.shape)
            logits = design @ coefficients @ basis + (0 if offset is None else offset)
            loss = sample_weights @ self.compute_negative_log_likelihood(logits, targets)
            gradients = sample_weights[:, None] * self.compute_logit_gradients(logits, targets)
            gradient = design.T @ (gradients @ basis.T) + penalties * coefficients
            return loss + np.sum(penalties * coefficients**2) / 2, (scales * gradient).ravel()

        start = np.zeros(scales.shape)
        if initial:
            start = np.vstack(initial) @ np.linalg.pinv(basis) / scales
        solution = minimize(
            compute_objective, start.ravel(), jac=True, method="L-BFGS-B", options={"ftol": 1e-11}
        )
        parameters = (scales * solution.x.reshape(scales.shape)) @ basis
        return LinearFit(parameters[:-1], parameters[-1])

    def fit_calibration(
        self,
        compute_logits: Callable[[np.ndarray], np.ndarray],
        targets: np.ndarray,
        *,
        parameter_count: int = 0,
        log_scale_std: float = 1.0,
    ) -> Calibration:
        """Fit a scale to held-out logits by maximum a posteriori estimation.

        `compute_logits` maps pooling parameters [parameter_count], which are fitted too, to logits
        [n, outputs]. Normal priors keep all values finite on a small or perfectly separated set.
        """
        from scipy.optimize import minimize  # slow to import, and prediction does not need it

        def calibrate(values: np.ndarray) -> Calibration:
            """`values` are in units of their priors' standard deviations."""
            scale, parameters = float(np.exp(log_scale_std * values[0])), values[1:]
            logits = scale * np.asarray(compute_logits(parameters), float)
            return Calibration(
                scale, parameters, self.compute_negative_log_likelihood(logits, targets)
            )

        def compute_objective(values: np.ndarray) -> float:
            return float(calibrate(values).losses.sum() + values @ values / 2)

        initial_values = np.zeros(1 + parameter_count)
        # The default finite-difference step is below the resolution of float32 logits.
        solution = minimize(
            compute_objective, initial_values, method="L-BFGS-B", options={"eps": 1e-4}
        )
        return calibrate(solution.x)
