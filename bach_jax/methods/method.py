"""The `Method` contract: a method fits one fold, and this class saves and tests it."""

import abc
import collections
import dataclasses
import functools
import itertools
import math
import shutil
from collections.abc import Callable, Collection, Iterator, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import jax
import numpy as np
from flax.traverse_util import flatten_dict

from bach_jax.cohorts.cohort import Cohort
from bach_jax.cohorts.splits import Split, make_inner_folds
from bach_jax.config.settings import Settings
from bach_jax.core import progress
from bach_jax.core.errors import InputError
from bach_jax.datasets.dataset import Dataset
from bach_jax.features.bag_dataset import get_model_input
from bach_jax.features.encoder import FeatureEncoder
from bach_jax.features.pipeline import Pipeline
from bach_jax.features.types import Features, FoldWeights, ModelInput, Weighting
from bach_jax.inference.calibration import calibrate_fold, load_vote, needs_calibration, save_vote
from bach_jax.inference.ensemble import Ensemble, add_blurred_fraction
from bach_jax.inference.fold_model import FoldModel
from bach_jax.inference.scores import Scores
from bach_jax.inference.slide_regions import get_grid_indices
from bach_jax.inference.voting import ScalarVote
from bach_jax.models import initialization
from bach_jax.models.variables import VariablePath, Variables, split_variables
from bach_jax.runs.run import Fold, Run
from bach_jax.runs.weights import contains_variables, save_variables
from bach_jax.tasks import create_task
from bach_jax.tasks.scalar import compute_scores
from bach_jax.training import hosts

TestBag = dict[int, ModelInput]  # by sample index

_MAX_CUT_PATIENT_COUNT = 256  # bounds the extra scoring for each fold


class FittedFold(NamedTuple):
    variables: Variables  # without the frozen ones
    records: dict[str, Any]  # JSON values by file stem, such as "history"
    # [training bags, outputs], if the method has them. Otherwise they are computed where needed.
    training_logits: np.ndarray | None = None


class Method(abc.ABC):
    uses_all_hosts = False  # if False, only process 0 fits
    needs_validation_split = False  # if False, it calibrates by inner cross-validation

    def __init__(self, run: Run, dataset: Dataset, pretrained: initialization.Pretrained) -> None:
        self.run, self.settings, self.dataset = run, run.settings, dataset
        self.task = create_task(run.settings, run.classes)
        self.pipeline = Pipeline.from_settings(run.settings, self.task.output_count)
        self.frozen_pipeline = self.pipeline  # the part whose outputs can be stored
        self.strata = self.task.get_strata(run.samples)
        self._targets: dict[int, np.ndarray] = {}  # by fold index
        self._pretrained = pretrained

    @classmethod
    @abc.abstractmethod
    def check_settings(cls, settings: Settings, pipeline: Pipeline) -> None:
        """Raise InputError for a model that it cannot train, before any data is prepared."""

    @classmethod
    def check_cohort(cls, settings: Settings, cohort: Cohort) -> None:
        """Raise InputError for samples that it cannot train on. By default, accept all."""
        return

    @classmethod
    def adapt_settings(
        cls, settings: Settings, dataset: Dataset, explicit_keys: Collection[str]
    ) -> Settings:
        """Return `settings` with the defaults that depend on the size of a new run's cohort."""
        return settings

    @abc.abstractmethod
    def fit(self, fold: Fold) -> FittedFold:
        """Fit the fold's training samples, resuming from a checkpoint if there is one."""

    @abc.abstractmethod
    def iterate_test_bags(
        self, fold: Fold, ensemble: Ensemble, indices: Sequence[int]
    ) -> Iterator[TestBag]:
        """Yield the samples `indices`, grouped into the bags that each get one prediction."""

    @abc.abstractmethod
    def score_held_out(
        self, fold: Fold, ensemble: Ensemble, validation: dict[int, Scores]
    ) -> dict[int, Scores]:
        """Return the scores on which to fit the vote: of samples unseen by the scoring weights."""

    def compact_scores(self, scores: Scores) -> Scores:
        """Drop what a run need not store of a test sample's scores."""
        return scores

    def create_score_records(
        self, ensemble: Ensemble, scores: dict[int, Scores]
    ) -> dict[int, dict[str, Any]]:
        return {index: sample_scores.to_json() for index, sample_scores in scores.items()}

    def fit_folds(self) -> None:
        for fold in self.run.folds:
            is_pending = np.bool_(not self.run.get_weights_path(fold).exists())
            if hosts.broadcast_from_leader(is_pending) if self.uses_all_hosts else is_pending:
                self.save_fold(fold, self.fit(fold))

    def test_fold(self, fold: Fold) -> None:
        """Calibrate and test the saved weights, with the scorer that `predict` uses."""
        shutil.rmtree(self.run.get_fold_directory(fold) / "checkpoints", ignore_errors=True)
        model = self.load_model(fold)
        ensemble = self.create_ensemble(model)
        scores = self._score_samples(fold, ensemble, fold.validation)
        held_out = (
            self.score_held_out(fold, ensemble, scores) if needs_calibration(self.settings) else {}
        )
        if held_out:
            targets = self.get_targets(fold)[list(held_out)]
            calibrate_fold(self.run, fold, list(held_out.values()), targets)
        self._save_scalar_vote(
            fold, lambda vote: self._score_training(fold, ensemble, held_out, vote)
        )
        if (vote := load_vote(self.run, fold)) != model.vote:
            ensemble = self.create_ensemble(model._replace(vote=vote))
        scores |= self._score_samples(fold, ensemble, fold.test)

        records = self.create_score_records(ensemble, scores)
        for index, record in records.items():
            if scores[index].evidence is None and (cells := self.get_grid_cells(index)) is not None:
                record["cells"] = cells.tolist()
        self.run.write_record(fold, "scores", [{"sample": i, **r} for i, r in records.items()])

    def load_model(self, fold: Fold) -> FoldModel:
        return FoldModel.load(self.run, fold, self.frozen)

    def create_ensemble(self, model: FoldModel) -> Ensemble:
        return Ensemble(self.settings, [model], self.run.classes, self.run.mpp)

    def get_source(self, index: int) -> Any:
        return get_model_input(self.dataset, index, self.settings.stain.method)

    def create_frozen_encoder(
        self, fold: Fold, weightings: Sequence[Weighting] = ("nuclei",)
    ) -> FeatureEncoder:
        weights = [FoldWeights(self.frozen, fold.get_reference_fit(), name) for name in weightings]
        return FeatureEncoder(self.frozen_pipeline, weights, self.settings.precision, True)

    def load_stored_features(self, fold: Fold, indices: Sequence[int]) -> dict[int, Features]:
        """Return each sample's frozen features on disk. Only missing ones are encoded."""
        inputs = list(map(self.get_source, indices))
        return dict(
            zip(indices, self.create_frozen_encoder(fold).encode_stored(inputs), strict=True)
        )

    def load_frozen_features(self, fold: Fold, indices: Sequence[int]) -> dict[int, Features]:
        """Return the features [windows, width] that a fitted fold's frozen encoder gives."""
        return self.load_stored_features(fold, indices)

    def get_targets(self, fold: Fold) -> np.ndarray:
        """Return the targets [samples, ...] of all the run's samples, on the fold's scale."""
        if fold.index not in self._targets:
            samples = self.run.samples
            training_samples = [samples[index] for index in fold.train]
            self._targets[fold.index] = self.task.encode_targets(samples, training_samples)
        return self._targets[fold.index]

    def get_labels(self, indices: Sequence[int]) -> dict[int, int]:
        """Return each sample's stratum, which for a task with classes is its class."""
        return {index: int(self.strata[index]) for index in indices}

    def get_tissue_groups(self, indices: Sequence[int]) -> dict[int, str]:
        """Return each sample's group, omitting blank ROIs, which would distort a novelty model."""
        qualities = zip(indices, map(self.dataset.get_quality, indices), strict=True)
        return {i: self.run.samples[i].group for i, x in qualities if not (x and x.is_blank)}

    def create_inner_splits(self, indices: Sequence[int], seed_offset: int = 0) -> list[Split]:
        """Split training samples by patient or site. Empty if some class has only one patient."""
        groups = [sample.group for sample in self.run.samples]
        seed, by = self.settings.seed + seed_offset, self.settings.split.by
        return make_inner_folds(self.dataset.cohort, groups, indices, seed, by)

    def create_rng_keys(self, fold_index: int) -> jax.Array:
        """Return a key for the initial weights and one for dropout."""
        return jax.random.split(jax.random.fold_in(jax.random.key(self.settings.seed), fold_index))

    def initialize_variables(self, fold: Fold) -> Variables:
        return self._initialize_from(fold.index, {**self._pretrained, **flatten_dict(self.frozen)})

    @functools.cached_property
    def frozen(self) -> Variables:
        """The variables that are not trained. All folds share them, even if they are random."""
        if self.settings.method.frozen == "none" or self.settings.reads_features:
            return {}
        return split_variables(self._initialize_from(0, self._pretrained), self.is_frozen)[0]

    def is_frozen(self, path: VariablePath) -> bool:
        encoder, size = self.pipeline.model.encoder, self.settings.crops.size
        return initialization.is_frozen(encoder, size, self.settings.method.frozen, path)

    def save_frozen(self) -> None:
        """Save the frozen variables before the first fold. On resuming, check that they match."""
        path, has_started = self.run.frozen_path, any(self.run.path.glob("fold_*"))
        if not self.frozen:
            return
        if not (has_started and path.exists()):
            if has_started and not self._pretrained:  # formats 1 to 3 wrote the file last
                raise InputError(f"{path} is missing, and was random. Choose another --workdir.")
            save_variables(path, self.frozen)
        elif not contains_variables(path, self.frozen):
            raise InputError(
                f"model.weights no longer gives the weights in {path}, which the run began with. "
                "Put back the file that it began with, or choose another --workdir."
            )

    def save_fold(self, fold: Fold, fitted: FittedFold) -> None:
        """The weights come last, because their file marks the fold as fitted."""
        if hosts.is_leader():
            for name, record in fitted.records.items():
                self.run.write_record(fold, name, record)
            if (logits := fitted.training_logits) is not None:
                self._save_scalar_vote(fold, lambda _: compute_scores(logits))
            save_variables(self.run.get_weights_path(fold), fitted.variables)
            shutil.rmtree(self.run.get_fold_directory(fold) / "checkpoints", ignore_errors=True)

    def _save_scalar_vote(
        self, fold: Fold, score_training: Callable[[ScalarVote], np.ndarray | list[float]]
    ) -> None:
        """Store the target's units and the cut between risk groups, since a pack has no samples."""
        vote = load_vote(self.run, fold)
        if isinstance(vote, ScalarVote):
            if self.task.has_cut and vote.cut is None:
                vote = dataclasses.replace(vote, cut=float(np.median(score_training(vote))))
            save_vote(self.run, fold, vote)

    def _score_training(
        self, fold: Fold, ensemble: Ensemble, held_out: dict[int, Scores], vote: ScalarVote
    ) -> list[float]:
        """Return the mean score of each training patient, or of an evenly spaced subset.

        Cross-validated scores are preferred, since in-sample ones are skewed like the targets.
        """
        by_group = collections.defaultdict(list)
        for index in fold.train:
            by_group[self.run.samples[index].group].append(index)
        groups, scores = list(by_group.values()), held_out
        if not held_out.keys() >= set(fold.train):
            groups = groups[:: math.ceil(len(groups) / _MAX_CUT_PATIENT_COUNT)]
            scores = self._score_samples(fold, ensemble, sorted(itertools.chain(*groups)))
        return [fmean(vote.pool_scores(*scores[i].get_vote_inputs()) for i in x) for x in groups]

    def _score_samples(
        self, fold: Fold, ensemble: Ensemble, indices: Sequence[int]
    ) -> dict[int, Scores]:
        if not indices:
            return {}
        bags, queued_bags = itertools.tee(self.iterate_test_bags(fold, ensemble, indices))
        samples, scores = self.run.samples, {}
        inputs = (
            [x._replace(covariates=samples[index].covariates) for index, x in bag.items()]
            for bag in queued_bags
        )
        with progress.track_task(f"Testing fold {fold.index}", len(indices)) as update:
            for bag, predictions in zip(bags, ensemble.predict_bags(inputs), strict=True):
                for index, prediction in zip(bag, predictions, strict=True):
                    prediction.check_finite(samples[index].file)
                    fold_scores = self._add_blurred_fraction(index, prediction.fold_scores[0])
                    scores[index] = self.compact_scores(fold_scores)
                update(len(scores), "")
        return scores

    def _add_blurred_fraction(self, index: int, scores: Scores) -> Scores:
        """Stored features do not carry it."""
        if scores.blurred_fraction is None:
            return add_blurred_fraction([scores], self.get_source(index))[0]
        return scores

    def _initialize_from(self, fold_index: int, pretrained: initialization.Pretrained) -> Variables:
        crops, key = self.settings.crops, self.create_rng_keys(fold_index)[0]
        return initialization.initialize_variables(
            self.pipeline.model, len(crops.fields), crops.size, key, pretrained
        )

    def get_grid_cells(self, index: int) -> np.ndarray | None:
        """Return the grid indices [windows, 2] of a whole slide's windows."""
        if not self.dataset.cohort.samples[index].is_whole_slide:
            return None
        source = self.dataset.images[index]
        stride = self.dataset.crops.slide_stride * source.image.downsample_factor
        return get_grid_indices(source.centers, stride)


def check_fusion_is_fixed(settings: Settings, pipeline: Pipeline, remedy: str) -> None:
    shapes = initialization.compute_variable_shapes(
        pipeline.model, len(settings.crops.fields), settings.crops.size
    )
    if any(path[1] == "fusion" for path in shapes):
        raise InputError(
            f"model.fusion={settings.model.fusion} has a layer to train, and this config trains "
            f"only what follows the fusion. Set {remedy}."
        )
