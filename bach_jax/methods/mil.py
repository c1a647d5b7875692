"""Multiple-instance learning: fits an ensemble of small models to bags of frozen tile features.

Each member has its own seed, and holds out a different fifth of the training patients. Those
patients determine the weight of each kind of member and the calibration, with no further training.
"""

import functools
import itertools
import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bach_jax.cohorts.bags import get_bag_names, group_into_bags
from bach_jax.cohorts.cohort import Cohort
from bach_jax.cohorts.splits import Split
from bach_jax.config.method_settings import MilSettings
from bach_jax.config.settings import Settings
from bach_jax.core.errors import InputError
from bach_jax.datasets.dataset import Dataset
from bach_jax.features.bag_dataset import get_model_input
from bach_jax.features.pipeline import Pipeline
from bach_jax.features.types import FeatureInput, Features
from bach_jax.inference.ensemble import Ensemble
from bach_jax.inference.scores import Scores
from bach_jax.inference.scoring import pad_bag
from bach_jax.methods.bag_evaluation import evaluate_members
from bach_jax.methods.bag_linear import BagLinearModel, fit_bag_linear_model
from bach_jax.methods.bag_sampler import BagBatch, BagSampler, TrainingBag
from bach_jax.methods.bag_stacking import (
    COVARIATES,
    Candidate,
    Stack,
    StackingTargets,
    stack_candidates,
)
from bach_jax.methods.gradient_training import check_optimization_settings, train_fold
from bach_jax.methods.method import FittedFold, Method, TestBag, check_fusion_is_fixed
from bach_jax.methods.mil_defaults import choose_defaults, select_members
from bach_jax.methods.novelty_threshold import IN_SAMPLE_MARGIN, NOVELTY_QUANTILE
from bach_jax.methods.scale_contributions import compute_scale_contributions, list_scale_names
from bach_jax.models.bag_ensembles import LINEAR_MEMBER, count_scales
from bach_jax.models.initialization import Pretrained
from bach_jax.models.mil import BagEnsemble, get_member_kind, get_member_path, get_member_seed
from bach_jax.models.variables import Variables, merge_variables
from bach_jax.models.whitening import fit_whitening
from bach_jax.models.whitening_folding import fold_whitening
from bach_jax.runs.run import Fold, Run
from bach_jax.tasks.task import Task
from bach_jax.training.optimizers import create_optimizer
from bach_jax.training.partition import BatchPartition
from bach_jax.training.state import TrainState

_log = logging.getLogger(__name__)

_CPU_MICRO_BATCH_VALUES = 2048 * 1024  # more features would exceed the CPU's cache
_WHITENING_VALUE_COUNT = 2**24  # bounds the tiles on which the whitening is fitted
_MAX_LOADED_VALUES = 2**26  # a fold with fewer features is trained from memory
_STORED_TILE_COUNT = 32  # of a feature file in scores.json: it has no image to show the rest on


def compute_bag_loss(
    task: Task, penalty: Array, apply: Callable[..., Any], batch: BagBatch
) -> tuple[Array, dict[str, Array]]:
    """Return each bag's loss and metrics, averaged over the members that train on it.

    `penalty` is the ridge penalty of a top-k member's coefficients, for one bag.
    """
    logits = apply(batch.tiles, batch.mask, method="compute_member_logits")
    targets, norms = jnp.asarray(batch.targets), apply(method="compute_detector_norms")

    def compute_member_loss(name: str) -> tuple[Array, dict[str, Array]]:
        ridge = penalty * norms.get(name, 0) / 2
        ridge -= jax.lax.stop_gradient(ridge)  # the history shows the loss without it
        losses = batch.weights * task.loss(logits[name], targets) + ridge
        return losses, task.compute_step_metrics(logits[name], targets)

    is_trained = jnp.stack([batch.training_mask[:, get_member_seed(name)] for name in logits])
    member_counts = jnp.maximum(is_trained.sum(axis=0), 1)
    return jax.tree.map(
        lambda *values: (is_trained * jnp.stack(values)).sum(axis=0) / member_counts,
        *map(compute_member_loss, logits),
    )


class Mil(Method):
    def __init__(self, run: Run, dataset: Dataset, pretrained: Pretrained) -> None:
        super().__init__(run, dataset, pretrained)
        assert isinstance(run.settings.method, MilSettings)
        assert isinstance(self.pipeline.model.aggregator, BagEnsemble)
        self.options, self._members = run.settings.method, self.pipeline.model.aggregator
        self._bag_names = get_bag_names(dataset.cohort.samples, self.options.bag)
        # These are created once, so that all folds share the compiled step.
        self._loss = functools.partial(compute_bag_loss, self.task)
        self._apply, self._init = self._members.apply, jax.jit(self._members.init)
        self._get_optimizer = functools.cache(functools.partial(create_optimizer, self.settings))

    @classmethod
    def check_settings(cls, settings: Settings, pipeline: Pipeline) -> None:
        check_optimization_settings(settings)
        if not settings.reads_features:
            check_fusion_is_fixed(settings, pipeline, remedy="model.fusion=z_concat")

    @classmethod
    def check_cohort(cls, settings: Settings, cohort: Cohort) -> None:
        assert isinstance(settings.method, MilSettings)
        get_bag_names(cohort.samples, settings.method.bag)

    @classmethod
    def adapt_settings(
        cls, settings: Settings, dataset: Dataset, explicit_keys: Collection[str]
    ) -> Settings:
        names = get_bag_names(dataset.cohort.samples, settings.get("data.bag"))
        bag_sizes = [
            sum(len(get_model_input(dataset, index, "none").centers) for index in bag)
            for bag in group_into_bags(names, range(len(names)))
        ]
        defaults = choose_defaults(settings, bag_sizes)
        return settings.replace({k: x for k, x in defaults.items() if k not in explicit_keys})

    def fit(self, fold: Fold) -> FittedFold:
        groups, splits = group_into_bags(self._bag_names, fold.train), self._create_splits(fold)
        bags = self._create_training_bags(fold, groups, splits[: self.options.members])
        variables, history = self._train_members(fold, bags)

        first_indices = [indices[0] for indices in groups]
        candidates, distances = evaluate_members(
            self._members,
            variables,
            bags,
            self.task.get_strata([self.run.samples[index] for index in first_indices]),
            self.options.bag_size,
            title=f"Calibrating fold {fold.index}",
        )
        targets = StackingTargets.from_bags(bags)
        linear = fit_bag_linear_model(
            self.task,
            bags if LINEAR_MEMBER in self._members.members else [],
            [[self.run.samples[index].covariates for index in indices] for indices in groups],
            targets,
            [np.isin(first_indices, split.train) for split in splits],
        )
        candidates = linear.candidates | candidates
        is_calibrated = self.settings.model.calibration != "none"
        stack = stack_candidates(self.task, candidates, targets, is_calibrated)
        variables = self._finalize_variables(variables, linear, stack, candidates, distances)

        records = {"history": history, "aggregators": _record_stack(fold, stack)}
        if term := linear.covariate_term:
            kernel = stack.coefficients.get(COVARIATES, 0) * term.kernel
            records["covariates"] = term._replace(kernel=kernel).to_json()
        if count_scales(self.settings) > 1:
            records["scales"] = self._record_scales(fold, variables)
        return FittedFold(variables, records, stack.compute_logits(candidates))

    def iterate_test_bags(
        self, fold: Fold, ensemble: Ensemble, indices: Sequence[int]
    ) -> Iterator[TestBag]:
        stored = self.load_stored_features(fold, indices)
        for bag in group_into_bags(self._bag_names, indices):
            yield {index: FeatureInput(stored[index], stored[index].locations) for index in bag}

    def score_held_out(
        self, fold: Fold, ensemble: Ensemble, validation: dict[int, Scores]
    ) -> dict[int, Scores]:
        return {}  # `fit` stores the calibration in the weights

    def compact_scores(self, scores: Scores) -> Scores:
        if not self.settings.reads_features or scores.evidence is None:
            return scores
        return scores.select(np.argsort(-scores.evidence)[:_STORED_TILE_COUNT])._replace(
            bag=scores.bag
        )

    def _create_splits(self, fold: Fold) -> list[Split]:
        """Return the inner folds, repeated with other seeds until each member has one."""
        if not (splits := self.create_inner_splits(fold.train)):
            raise InputError(
                f"Fold {fold.index} trains on one patient of some class, and multiple-instance "
                "learning holds some out. Add patients, or raise split.folds."
            )
        repeats = (self.create_inner_splits(fold.train, offset) for offset in itertools.count(1))
        missing_count = max(0, (self.options.members or 1) - len(splits))
        return [*splits, *itertools.islice(itertools.chain.from_iterable(repeats), missing_count)]

    def _create_training_bags(
        self, fold: Fold, groups: Sequence[Sequence[int]], member_splits: Sequence[Split]
    ) -> list[TrainingBag]:
        """`groups` has the sample indices of each bag."""
        stored = self.load_stored_features(fold, fold.train)
        width = stored[fold.train[0]].read(np.arange(1)).size
        if width * sum(rows.tile_count for rows in stored.values()) <= _MAX_LOADED_VALUES:
            stored = {i: Features(rows.read(), rows.locations) for i, rows in stored.items()}
        targets = self.get_targets(fold)[[indices[0] for indices in groups]]
        weights = self.task.compute_sample_weights(targets)
        training_sets = [set(split.train) for split in member_splits]
        return [
            TrainingBag(
                [stored[index] for index in indices],
                target,
                weight,
                np.array([indices[0] in training_set for training_set in training_sets]),
            )
            for indices, target, weight in zip(groups, targets, weights, strict=True)
        ]

    def _train_members(self, fold: Fold, bags: Sequence[TrainingBag]) -> tuple[Variables, Any]:
        """Return the variables of the `BagEnsemble`, and the history as JSON."""
        state, seed = self._create_initial_state(fold, bags), (self.settings.seed, fold.index)
        member_bag_count = np.sum([bag.training_mask for bag in bags], axis=0).mean()
        penalty = self.options.detector_penalty * self.task.default_penalty / member_bag_count
        state, history = train_fold(
            self.run,
            fold,
            state,
            jax.tree_util.Partial(self._loss, np.float32(penalty)),
            BagSampler(bags, self.options.batch_size, self.options.bag_size, seed).sample_batch,
            self._plan_batch_partition(bags, len(state.frozen["constants"]["whitening"]["mean"])),
        )
        return jax.device_get(state.variables), history.to_json()

    def _plan_batch_partition(self, bags: Sequence[TrainingBag], width: int) -> BatchPartition:
        max_size = self.options.batch_size
        if jax.default_backend() == "cpu":
            bag_size = min(self.options.bag_size, max(bag.tile_count for bag in bags))
            max_size = max(1, _CPU_MICRO_BATCH_VALUES // (bag_size * width))
        return BatchPartition.create(
            self.options.batch_size, False, jax.device_count(), self.options.micro_batch or max_size
        )

    def _create_initial_state(self, fold: Fold, bags: Sequence[TrainingBag]) -> TrainState:
        rng = np.random.default_rng([self.settings.seed, fold.index])
        first_tile = bags[0].read(1, rng)
        tile_count = max(1, _WHITENING_VALUE_COUNT // (len(bags) * first_tile.size))
        tiles = np.concatenate([bag.read(tile_count, rng) for bag in bags])
        whitening = fit_whitening(tiles, self.options.whitening_shrinkage)

        weights_key, dropout_key = self.create_rng_keys(fold.index)
        variables = self._init(weights_key, *pad_bag(first_tile))
        variables = merge_variables(variables, {"constants": {"whitening": whitening}})
        return TrainState.create(
            self._apply,
            _filter_members(variables, select_members(self._members, self.task, len(bags))),
            self._get_optimizer(fold.steps),
            key=dropout_key,
        )

    def _finalize_variables(
        self,
        variables: Variables,
        linear: BagLinearModel,
        stack: Stack,
        candidates: dict[str, Candidate],
        distances: np.ndarray,
    ) -> Variables:
        """Return the classifier's variables, with only the members that have a weight."""
        weights = {k: np.float32(x) for k, x in stack.coefficients.items() if k != COVARIATES}
        limits = IN_SAMPLE_MARGIN * np.quantile(distances, NOVELTY_QUANTILE, axis=0)
        constants = {
            "weights": weights,
            "calibration": {"bias": stack.bias.astype(np.float32)},
            "size_bias": stack.combine_size_biases(candidates),
            "distance_limits": np.float32(limits),
        }
        variables = merge_variables(variables, {"constants": constants})
        nested = {name: {"aggregator": variables[name]} for name in ("params", "constants")}
        variables = _get_ensemble_variables(fold_whitening(self._members, nested))
        variables["params"] |= linear.create_params(variables["constants"]["whitening"])
        names = [name for name in self._members.members if get_member_kind(name) in weights]
        return {name: {"aggregator": x} for name, x in _filter_members(variables, names).items()}

    def _record_scales(self, fold: Fold, variables: Variables) -> dict[str, Any]:
        """This reads no label and changes no weight, so it may describe the test bags."""
        indices = fold.test if len(fold.test) > 1 else fold.train
        stored = self.load_stored_features(fold, indices)
        bags = [[stored[i] for i in bag] for bag in group_into_bags(self._bag_names, indices)]
        contributions = compute_scale_contributions(
            self.settings, self._members, _get_ensemble_variables(variables), bags
        )
        names = list_scale_names(self.settings, self.run.mpp)
        return {"names": names, "contributions": contributions}


def _filter_members(variables: Variables, names: Sequence[str]) -> Variables:
    """Return a BagEnsemble's variables with only the members `names`."""
    params = {get_member_path(name): variables["params"][get_member_path(name)] for name in names}
    return {**variables, "params": params}


def _get_ensemble_variables(classifier_variables: Variables) -> Variables:
    return {name: tree["aggregator"] for name, tree in classifier_variables.items()}


def _record_stack(fold: Fold, stack: Stack) -> dict[str, Any]:
    """Log the candidates' weights, and return the contents of aggregators.json."""
    weights = {kind: metrics["weight"] for kind, metrics in stack.metrics.items()}
    if len(weights) > 1:
        text = ", ".join(f"{kind} {weight:.0%}" for kind, weight in weights.items())
        _log.info("Fold %d, weights from held-out training patients: %s.", fold.index, text)
    selected_kind = max(weights, key=weights.__getitem__)
    return {"chosen": selected_kind, "held_out": stack.metrics, "corrects_size": True}
