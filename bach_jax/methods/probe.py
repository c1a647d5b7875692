"""A linear probe: a linear head on a frozen encoder's features, fitted in closed form."""

import dataclasses
import functools
import logging
import math
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from bach_jax.cohorts.splits import Split
from bach_jax.config.method_settings import ProbeSettings
from bach_jax.config.settings import Settings
from bach_jax.datasets.dataset import Dataset
from bach_jax.features.pipeline import Pipeline
from bach_jax.features.types import FeatureInput, Features
from bach_jax.inference.ensemble import Ensemble
from bach_jax.inference.scores import Scores
from bach_jax.inference.scoring import score_windows
from bach_jax.inference.window_rule import WindowRule
from bach_jax.methods.linear_heads import fit_discriminant_head, fit_ridge_head
from bach_jax.methods.method import FittedFold, Method, TestBag, check_fusion_is_fixed
from bach_jax.methods.novelty_threshold import fit_novelty_model
from bach_jax.models.initialization import Pretrained
from bach_jax.models.variables import Variables
from bach_jax.runs.run import Fold, Run
from bach_jax.tasks.scalar import ScalarTask
from bach_jax.training.history import History

_MAX_WINDOWS = 200  # of one sample, for fitting. A slide's regions can have thousands.
_ANNOTATION_WEIGHT = 10  # in ROIs, so that a few corrections count among hundreds of images
_MIN_NUCLEI_FRACTION = 0.2  # an annotation with fewer nuclei has proportionally less weight


class CrossValidation(NamedTuple):
    heads: list[Variables]  # one for each inner split
    scale: float  # the inverse temperature that calibrates their logits
    losses: np.ndarray  # [held-out samples], split by split, at that scale


class Probe(Method):
    def __init__(self, run: Run, dataset: Dataset, pretrained: Pretrained) -> None:
        super().__init__(run, dataset, pretrained)
        assert isinstance(run.settings.method, ProbeSettings)
        self._penalty = run.settings.method.penalty
        self._stored: dict[int, Features] = {}
        self._cross_validations: dict[tuple[int, str], CrossValidation] = {}

    @classmethod
    def check_settings(cls, settings: Settings, pipeline: Pipeline) -> None:
        check_fusion_is_fixed(settings, pipeline, remedy="model.frozen=encoder")

    def fit(self, fold: Fold) -> FittedFold:
        start_time = time.monotonic()
        self.load_training_features(fold)
        splits = self.create_inner_splits(fold.train)
        rule = self.select_window_rule(fold, splits)
        novelty = fit_novelty_model(
            self.get_tissue_groups(fold.train),
            lambda index: self.get_features(index, rule),
            lambda index: self._compute_window_weights(index, rule),
        )
        head = self._calibrate_head(self._fit_head(fold, fold.train, rule), fold, splits, rule)
        records = {
            "maps": dataclasses.replace(rule, novelty=novelty).to_json(),
            "history": History(seconds=time.monotonic() - start_time).to_json(),
        }
        return FittedFold(head, records)

    def load_training_features(self, fold: Fold) -> None:
        self._stored = self.load_stored_features(fold, fold.train)

    def get_features(self, index: int, rule: WindowRule) -> Features:
        """Return the windows of a training sample on which the head is fitted."""
        stored = self._stored[index]
        rows = subsample_rows(np.arange(len(stored.locations)))
        return Features(stored.read(rows), stored.locations[rows])

    def select_window_rule(self, fold: Fold, splits: Sequence[Split]) -> WindowRule:
        return WindowRule()

    def iterate_test_bags(
        self, fold: Fold, ensemble: Ensemble, indices: Sequence[int]
    ) -> Iterator[TestBag]:
        stored = self.load_stored_features(fold, indices)
        return ({index: FeatureInput(x, x.locations)} for index, x in stored.items())

    def score_held_out(
        self, fold: Fold, ensemble: Ensemble, validation: dict[int, Scores]
    ) -> dict[int, Scores]:
        """Score each training sample with a head that did not train on its patient."""
        if not (splits := self.create_inner_splits(fold.train)):
            logging.getLogger(__name__).warning(
                "Fold %d trains on one patient of some class, so none can be held out to fit the "
                "vote. Its probabilities are not calibrated.",
                fold.index,
            )
            return {}
        self.load_training_features(fold)
        rule, scores = ensemble.folds[0].window_rule, {}
        for split, head in zip(splits, self.cross_validate(fold, splits, rule).heads, strict=True):
            calibrated_head = self._calibrate_head(head, fold, splits, rule)
            for index in split.validation:
                features = self.get_features(index, rule)
                probabilities = score_windows(self.pipeline.model, calibrated_head, features.read())
                scores[index] = rule.create_scores(
                    probabilities, features, self.is_slide(index), self.settings.nuclei
                )
        return scores

    def cross_validate(
        self, fold: Fold, splits: Sequence[Split], rule: WindowRule
    ) -> CrossValidation:
        """Memoized: selecting the rule, scaling the head and fitting the vote all use it."""
        if (key := (fold.index, rule.weighting)) not in self._cross_validations:
            heads = [self._fit_head(fold, split.train, rule) for split in splits]
            logits = np.array(
                [
                    self._compute_mean_logits(head, index, rule)
                    for head, split in zip(heads, splits, strict=True)
                    for index in split.validation
                ]
            )
            targets = self.get_targets(fold)[[i for split in splits for i in split.validation]]
            calibration = self.task.fit_calibration(lambda _: logits, targets)
            self._cross_validations[key] = CrossValidation(
                heads, calibration.scale, calibration.losses
            )
        return self._cross_validations[key]

    def is_slide(self, index: int) -> bool:
        return bool(self.dataset.cohort.samples[index].slide_labels)

    def _compute_window_weights(self, index: int, rule: WindowRule) -> np.ndarray:
        """Return [windows]. Those of an ROI sum to 1."""
        features = self.get_features(index, rule)
        weights = rule.compute_vote_weights(features, self.is_slide(index), self.settings.nuclei)
        if weights is None:
            return np.full(len(features.locations), 1 / len(features.locations))
        if not self.is_slide(index):
            return weights / weights.sum()
        total = max(weights.sum(), _MIN_NUCLEI_FRACTION * len(weights))
        return _ANNOTATION_WEIGHT * weights / total

    def _fit_head(self, fold: Fold, indices: Sequence[int], rule: WindowRule) -> Variables:
        def get_features(index: int) -> np.ndarray:
            return self.get_features(index, rule).read()

        get_weights = functools.partial(self._compute_window_weights, rule=rule)
        if not isinstance(self.task, ScalarTask):
            labels = self.get_labels(indices)
            return fit_discriminant_head(get_features, get_weights, labels, self._penalty)
        linearized = self.task.linearize_targets(self.get_targets(fold)[list(indices)])
        values = dict(zip(indices, linearized.tolist(), strict=True))
        return fit_ridge_head(get_features, get_weights, values, self._penalty)

    def _compute_mean_logits(self, head: Variables, index: int, rule: WindowRule) -> np.ndarray:
        values, layer = self.get_features(index, rule).read(), head["params"]["head"]["logits"]
        mean = np.average(values, axis=0, weights=self._compute_window_weights(index, rule))
        return mean @ layer["kernel"] + layer["bias"]

    def _calibrate_head(
        self, head: Variables, fold: Fold, splits: Sequence[Split], rule: WindowRule
    ) -> Variables:
        """With the temperature in the head, the single windows of a map are calibrated too."""
        if not splits or self.settings.model.calibration == "none":
            return head
        scale = np.float32(self.cross_validate(fold, splits, rule).scale)
        return jax.tree.map(lambda array: array * scale, head)


def subsample_rows(rows: np.ndarray) -> np.ndarray:
    return rows[:: math.ceil(len(rows) / _MAX_WINDOWS)]
