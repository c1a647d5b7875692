"""Fine-tuning: trains the network on random crops, by gradient steps."""

import dataclasses
import functools
import itertools
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bach_jax.cohorts.cohort import Cohort
from bach_jax.config import registry
from bach_jax.config.method_settings import FineTuneSettings
from bach_jax.config.settings import Settings
from bach_jax.core.errors import InputError
from bach_jax.datasets import device_dataset
from bach_jax.datasets.dataset import Dataset
from bach_jax.datasets.device_dataset import DeviceDataset
from bach_jax.datasets.sampler import Batch, CropRequest, CropSampler, iterate_crops_and_color_maps
from bach_jax.features.encoder import FeatureEncoder
from bach_jax.features.pipeline import Pipeline
from bach_jax.features.types import FeatureInput, Features, FoldWeights
from bach_jax.inference.calibration import create_default_vote
from bach_jax.inference.ensemble import Ensemble
from bach_jax.inference.fold_model import FoldModel
from bach_jax.inference.scores import Scores
from bach_jax.inference.window_rule import WindowRule
from bach_jax.methods import capacity
from bach_jax.methods.gradient_training import check_optimization_settings, copy_at_step, train_fold
from bach_jax.methods.linear_heads import fit_probe_head
from bach_jax.methods.method import FittedFold, Method, TestBag
from bach_jax.methods.novelty_threshold import IN_SAMPLE_MARGIN, fit_novelty_model
from bach_jax.methods.rematerialization import needs_rematerialization
from bach_jax.models import lora
from bach_jax.models.encoders.vit import ViT
from bach_jax.models.folding import fold_batch_norm
from bach_jax.models.initialization import Pretrained, get_frozen_stages
from bach_jax.models.stage_split import split_classifier
from bach_jax.models.variables import VariablePath, Variables, merge_variables, split_variables
from bach_jax.runs.checkpoint_migration import upgrade_state
from bach_jax.runs.run import Fold, Run
from bach_jax.stain.normalize import IDENTITY_COLOR_MAP
from bach_jax.tasks.task import Task
from bach_jax.training import hosts
from bach_jax.training.history import History
from bach_jax.training.optimizers import create_optimizer
from bach_jax.training.state import TrainState

_log = logging.getLogger(__name__)

BatchFactory = Callable[[Iterable[int]], Batch]  # takes the indices of the batch's examples

_NOVELTY_IMAGE_COUNT, _NOVELTY_WINDOW_COUNT = 48, 3  # bounds the extra encoding for each fold


def compute_loss(
    task: Task,
    pipeline: Pipeline,
    dataset: DeviceDataset | None,
    target_weights: Array | None,
    apply: Callable[[Array], Any],
    batch: Batch,
) -> tuple[Array, dict[str, Array]]:
    """Return each example's loss and metrics. With its first four arguments, it is a `loss_fn`."""
    crops: Any = batch.crops
    if isinstance(crops, CropRequest):
        assert dataset
        extract = functools.partial(device_dataset.extract_crops, dataset, pipeline.crops)
        crops = jax.vmap(extract)(jnp.asarray(crops.image_indices), jnp.asarray(crops.candidates))
    targets = jnp.asarray(batch.labels)
    logits = apply(pipeline.recolor(crops, batch.color_maps)).logits
    losses = task.loss(logits, targets)
    if target_weights is not None and losses.shape == targets.shape[:1]:  # the step rejects others
        losses *= target_weights[targets]
    return losses, task.compute_step_metrics(logits, targets)


class FineTune(Method):
    uses_all_hosts = needs_validation_split = True

    def __init__(self, run: Run, dataset: Dataset, pretrained: Pretrained) -> None:
        super().__init__(run, dataset, pretrained)
        assert isinstance(run.settings.method, FineTuneSettings)
        self.options = run.settings.method
        # Under train.cache the frozen stages' maps are stored, and batches pass through the rest.
        self._trained = self.pipeline
        if self.options.cache:
            stage_count = len(get_frozen_stages(self.pipeline.model.encoder, self.options.frozen))
            early, late = split_classifier(self.pipeline.model, stage_count)
            self.frozen_pipeline = dataclasses.replace(self.pipeline, model=early)
            self._trained = dataclasses.replace(self.pipeline, model=late, stain_method="none")
        self._training_model = self._trained.model
        # These are created once, so that all folds share the compiled step.
        self._get_optimizer = functools.cache(functools.partial(create_optimizer, self.settings))
        self._loss = functools.partial(compute_loss, self.task, self._trained)
        self._device_dataset: DeviceDataset | None = None

    @classmethod
    def check_settings(cls, settings: Settings, pipeline: Pipeline) -> None:
        registry.get_component("augmentation", settings, {"none": None})
        check_optimization_settings(settings)
        if settings.model.lora_rank:
            _check_lora_settings(settings, pipeline)
        capacity.check_batch_memory(settings, pipeline)

    @classmethod
    def check_cohort(cls, settings: Settings, cohort: Cohort) -> None:
        assert isinstance(settings.method, FineTuneSettings)
        if settings.method.cache and any(sample.slide_labels for sample in cohort.samples):
            raise InputError("A slide has too many windows to cache. Set train.cache=False.")

    def fit_folds(self) -> None:
        is_pending = not all(self.run.get_weights_path(fold).exists() for fold in self.run.folds)
        if hosts.broadcast_from_leader(np.bool_(is_pending)):
            self._device_dataset = capacity.create_device_dataset(self.settings, self.dataset)
            self._configure_rematerialization()
            super().fit_folds()
            self._device_dataset = None  # frees the device memory

    def fit(self, fold: Fold) -> FittedFold:
        sampler = self._create_sampler(fold)
        target_weights = self.task.compute_target_weights(sampler.compute_class_fractions())
        create_batch = self._create_batch_factory(fold, sampler, self._device_dataset is None)
        state = self.create_state(fold, self.initialize_variables(fold))
        partition = capacity.plan_batch_partition(
            self.settings, self.pipeline, has_batch_norm=bool(state.batch_stats)
        )
        examples = partition.list_local_examples()
        state, history = train_fold(
            self.run,
            fold,
            state,
            jax.tree_util.Partial(self._loss, self._device_dataset, target_weights),
            lambda step: create_batch((step * partition.batch_size + examples).tolist()),
            partition,
            warm_start=functools.partial(self._initialize_head, fold, target_weights),
            upgrade_checkpoint=functools.partial(
                upgrade_state, self.settings, self.pipeline.model.encoder
            ),
            evaluate=functools.partial(self._evaluate_centers, fold),
            evaluation_count=min(self.options.checks, fold.steps) if fold.test else 0,
            keep=functools.partial(self._keep_step, fold) if hosts.is_leader() else None,
        )
        return self._create_fitted_fold(state, history)

    def apply(self, variables: Variables, images: Array, **options: Any) -> Any:
        if self.settings.model.batch_norm == "frozen":
            variables = fold_batch_norm(self._training_model, variables)
        with lora.use_adapters() if self.settings.model.lora_rank else nullcontext():
            return self._training_model.apply(variables, images, **options)

    def is_frozen(self, path: VariablePath) -> bool:
        if self.settings.model.lora_rank:
            return path[1] == "encoder" and not lora.is_adapter(path)
        return super().is_frozen(path)

    def initialize_variables(self, fold: Fold) -> Variables:
        variables = super().initialize_variables(fold)
        if not (rank := self.settings.model.lora_rank):
            return variables
        _, adapted = split_variables(variables, super().is_frozen)
        key = self.create_rng_keys(fold.index)[0]
        return merge_variables(variables, lora.create_adapters(adapted, rank, key))

    @functools.cached_property
    def frozen(self) -> Variables:
        if self.settings.model.lora_rank:
            return split_variables(self._initialize_from(0, self._pretrained), self.is_frozen)[0]
        return super().frozen

    def save_frozen(self) -> None:
        if not self.run.base_weights:
            super().save_frozen()

    def create_state(self, fold: Fold, variables: Variables) -> TrainState:
        def is_constant(path: VariablePath) -> bool:
            is_statistic = path[:2] == ("batch_stats", "encoder")
            keeps_statistics = self.settings.model.batch_norm == "frozen"
            return (is_statistic and keeps_statistics) or self.is_frozen(path)

        frozen, trainable = split_variables(variables, is_constant)
        averaged_steps = math.ceil(self.options.average * fold.steps)
        return TrainState.create(
            self.apply,
            trainable,
            # A constant schedule ignores the step count, so its folds share one compiled step.
            self._get_optimizer(1 if self.options.schedule == "constant" else fold.steps),
            frozen=frozen,
            key=self.create_rng_keys(fold.index)[1],
            average_from=fold.steps - averaged_steps if averaged_steps else None,
        )

    def load_model(self, fold: Fold) -> FoldModel:
        """Also fit the novelty model, which needs the trained encoder's features."""
        model = super().load_model(fold)
        indices = fold.train[:: math.ceil(len(fold.train) / _NOVELTY_IMAGE_COUNT)]
        images = (
            image._replace(
                centers=image.centers[:: math.ceil(len(image.centers) / _NOVELTY_WINDOW_COUNT)]
            )
            for image in map(self.get_source, indices)
        )
        encoded = self.create_ensemble(model).encoder.encode(images)
        features = {index: folds[0] for index, folds in zip(indices, encoded, strict=True)}
        if not all(np.isfinite(sample.read()).all() for sample in features.values()):
            raise InputError(
                f"Fold {fold.index} predicts NaN. Lower train.learning_rate, in a new --workdir."
            )
        novelty = fit_novelty_model(
            self.get_tissue_groups(indices), features.__getitem__, margin=IN_SAMPLE_MARGIN
        )
        rule = WindowRule(novelty=novelty)
        self.run.write_record(fold, "maps", rule.to_json())
        return model._replace(window_rule=rule)

    def iterate_test_bags(
        self, fold: Fold, ensemble: Ensemble, indices: Sequence[int]
    ) -> Iterator[TestBag]:
        if not self.options.cache:
            yield from ({index: self.get_source(index)} for index in indices)
            return
        encoder = FeatureEncoder(self._trained, [ensemble.folds[0].weights], ensemble.precision)
        stored = self.load_stored_features(fold, indices)
        rows = encoder.encode_crops(
            (window, IDENTITY_COLOR_MAP) for maps in stored.values() for window in maps.read()
        )
        for index, maps in stored.items():
            values = np.stack(list(itertools.islice(rows, maps.tile_count)))
            yield {index: FeatureInput(Features(values, maps.locations), maps.locations)}

    def score_held_out(
        self, fold: Fold, ensemble: Ensemble, validation: dict[int, Scores]
    ) -> dict[int, Scores]:
        if self.pipeline.model.aggregator:
            return validation
        return {
            index: ensemble.rule.select_voting_windows([scores], self.get_grid_cells(index))[0]
            for index, scores in validation.items()
        }

    def create_score_records(
        self, ensemble: Ensemble, scores: dict[int, Scores]
    ) -> dict[int, dict[str, Any]]:
        """Add the center window's probabilities, which are the multi-scale paper's test."""
        # An ROI's grid contains its center only if the number of windows is odd.
        centers = {
            index: windows[len(windows) // 2]
            for index, (windows, *_) in scores.items()
            if len(windows) % 2 and not self.dataset.cohort.samples[index].slide_labels
        }
        centers |= self._score_centers(ensemble, [i for i in scores if i not in centers])
        return {i: scores[i].to_json() | {"center": centers[i].tolist()} for i in scores}

    def _configure_rematerialization(self) -> None:
        model = self._trained.model
        size = capacity.plan_batch_partition(self.settings, self.pipeline, False).micro_batch_size
        # Hosts may differ in memory, and all must compile the same step.
        if hosts.reduce_any(needs_rematerialization(self.settings, model, size)):
            _log.info("To save memory, the backward pass recomputes the encoder's blocks.")
            self._training_model = model.clone(encoder=model.encoder.clone(remat=True))

    def _create_fitted_fold(self, state: TrainState, history: History) -> FittedFold:
        variables = merge_variables(state.frozen, state.average or state.trainable)
        _, trained = split_variables(variables, self.is_frozen)
        return FittedFold(trained, {"history": history.to_json()})

    def _keep_step(self, fold: Fold, state: TrainState, history: History) -> None:
        """Save, calibrate and test the current weights, exactly as if the fold ended here."""
        method = copy_at_step(self, history.step_count)
        if not method.run.is_fold_finished(fold):  # a resumed run may repeat the step
            method.frozen = state.frozen  # already on the devices
            method.save_fold(fold, self._create_fitted_fold(state, history))
            method.test_fold(fold)

    def _create_sampler(self, fold: Fold, stream: int = 0) -> CropSampler:
        """Each `stream` is an independent sequence of examples."""
        return CropSampler(
            self.dataset,
            self.get_labels(fold.train),
            seed=(self.settings.seed, fold.index, stream),
            stain=self.settings.stain,
            reference=fold.get_reference_fit(),
            augmentation=registry.get_component("augmentation", self.settings, {"none": None}),
            stain_augment=self.options.stain_augment,
            bag_size=self.options.bag_size if self.pipeline.model.aggregator else None,
            targets=self.get_targets(fold),
        )

    def _create_batch_factory(
        self, fold: Fold, sampler: CropSampler, crop_on_host: bool = True
    ) -> BatchFactory:
        if not self.options.cache:
            return functools.partial(sampler.create_batch, crop_on_host=crop_on_host)
        maps = self.load_stored_features(fold, fold.train)
        return functools.partial(sampler.create_feature_map_batch, maps.__getitem__)

    def _initialize_head(
        self, fold: Fold, target_weights: np.ndarray | None, state: TrainState
    ) -> TrainState:
        """Under train.probe, start from a head that is fitted to the initial features."""
        if not self.options.probe:
            return state
        encoder = FeatureEncoder(
            self._trained.with_one_orientation(),
            [FoldWeights(lora.merge_adapters(state.variables), None)],
            self.settings.precision,
        )
        head = fit_probe_head(
            self._create_batch_factory(fold, self._create_sampler(fold, stream=1)),
            lambda batches: encoder.encode_crops(iterate_crops_and_color_maps(batches)),
            self.options.probe,
            self.task,
            target_weights,
        )
        return self.create_state(
            fold, merge_variables(state.variables, hosts.broadcast_from_leader(head))
        )

    def _evaluate_centers(self, fold: Fold, state: TrainState) -> dict[str, float]:
        """Return the uncalibrated loss and the score of the held-out samples' center windows."""
        weights = FoldWeights(lora.merge_adapters(state.variables), fold.get_reference_fit())
        model = FoldModel(weights, create_default_vote(self.run, fold), fold.quality_range)
        centers = self._score_centers(self.create_ensemble(model), fold.validation or fold.test)
        probabilities = np.stack(list(centers.values()))
        targets = self.get_targets(fold)[list(centers)]
        losses = self.task.compute_negative_log_likelihood(np.log(probabilities + 1e-30), targets)
        name = "accuracy" if self.task.has_classes else "score"
        score = self.task.compute_check_score(probabilities, targets)
        return {"loss": float(losses.mean()), name: score}

    def _score_centers(self, ensemble: Ensemble, indices: Sequence[int]) -> dict[int, np.ndarray]:
        scored = ensemble.score_inputs(self.get_source(i).select_center_window() for i in indices)
        return {
            i: window_scores.folds[0].windows[0]
            for i, (_, window_scores) in zip(indices, scored, strict=True)
        }


def _check_lora_settings(settings: Settings, pipeline: Pipeline) -> None:
    encoder, frozen = pipeline.model.encoder, settings.method.frozen
    if not isinstance(encoder, ViT):
        raise InputError(
            f"model.lora_rank adapts attention layers, and model.backbone={settings.model.backbone}"
            " has none. Use a vit, or leave model.lora_rank out."
        )
    if encoder.spec.stages[-2] in get_frozen_stages(encoder, frozen):
        raise InputError(
            f"model.frozen={frozen} leaves no block for the adapters of model.lora_rank. Set "
            "model.frozen to none, or to the last block that gets no adapter."
        )
