"""A probe on dense maps, which also selects how a window weights the cells of its map."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from bach_jax.cohorts.splits import Split
from bach_jax.core import progress
from bach_jax.datasets.dataset import Dataset
from bach_jax.features.types import WEIGHTINGS, Features
from bach_jax.inference.ensemble import Ensemble
from bach_jax.inference.window_rule import WindowRule
from bach_jax.methods.method import TestBag
from bach_jax.methods.probe import Probe, subsample_rows
from bach_jax.models.initialization import Pretrained
from bach_jax.runs.run import Fold, Run
from bach_jax.stain.nuclei import compute_nuclei_weight
from bach_jax.tasks.class_order import find_negative_class

_MIN_STANDARD_ERRORS = 2  # with 1, a sixth of the folds would change their weighting by chance
_MIN_BACKGROUND_RATIO = 1.25  # between the two classes with the most tissue without nuclei


class DenseProbe(Probe):
    def __init__(self, run: Run, dataset: Dataset, pretrained: Pretrained) -> None:
        super().__init__(run, dataset, pretrained)
        self._pooled: dict[int, dict[str, Features]] = {}  # by sample and weighting
        self._pooled_reference: object = None

    def load_training_features(self, fold: Fold) -> None:
        """The store holds the maps. Their pooled windows are kept in memory across folds."""
        if self._pooled_reference != fold.reference:
            self._pooled, self._pooled_reference = {}, fold.reference
        if not (missing := [index for index in fold.train if index not in self._pooled]):
            return
        images = (
            image._replace(centers=subsample_rows(image.centers))
            for image in map(self.get_source, missing)
        )
        encoded = zip(
            missing, self.create_frozen_encoder(fold, WEIGHTINGS).encode(images), strict=True
        )
        with progress.track_task("Encoding images", len(missing)) as update:
            for count, (index, features) in enumerate(encoded, start=1):
                self._pooled[index] = dict(zip(WEIGHTINGS, features, strict=True))
                update(count, "")

    def get_features(self, index: int, rule: WindowRule) -> Features:
        return self._pooled[index][rule.weighting]

    def load_frozen_features(self, fold: Fold, indices: Sequence[int]) -> dict[int, Features]:
        self.load_training_features(dataclasses.replace(fold, train=list(indices)))
        rule = self.load_model(fold).window_rule
        return {index: self.get_features(index, rule) for index in indices}

    def iterate_test_bags(
        self, fold: Fold, ensemble: Ensemble, indices: Sequence[int]
    ) -> Iterator[TestBag]:
        return ({index: self.get_source(index)} for index in indices)

    def select_window_rule(self, fold: Fold, splits: Sequence[Split]) -> WindowRule:
        """Weight cells by their nuclei, unless cross-validation shows that to be worse."""
        if splits:
            nuclei_losses, tissue_losses = (
                self.cross_validate(fold, splits, WindowRule(name)).losses for name in WEIGHTINGS
            )
            differences = nuclei_losses - tissue_losses
            # Patients are the independent units of the standard error.
            groups = [self.run.samples[i].group for split in splits for i in split.validation]
            group_indices = np.unique(groups, return_inverse=True)[1]
            deviations = np.bincount(group_indices, differences - differences.mean())
            if differences.sum() > _MIN_STANDARD_ERRORS * np.linalg.norm(deviations):
                return WindowRule("tissue")
        return WindowRule("nuclei", self._select_background_class(fold.train))

    def _select_background_class(self, indices: Sequence[int]) -> int | None:
        """Return the class with clearly the most tissue without nuclei, if there is one."""
        if not self.task.has_classes:
            return None
        labels = self.strata[list(indices)]
        fractions = np.array(list(map(self._measure_acellular_fraction, indices)))
        means = np.bincount(labels, fractions) / np.bincount(labels)
        second, first = np.argsort(means)[-2:]
        if means[first] > _MIN_BACKGROUND_RATIO * means[second]:
            return int(first)
        # Among classes this close, the class name decides, so that the folds agree.
        named = find_negative_class(self.run.classes)
        if named is not None and _MIN_BACKGROUND_RATIO * means[named] > means[first]:
            return named
        return None

    def _measure_acellular_fraction(self, index: int) -> float:
        nuclei, tissue = (self._pooled[index][name] for name in WEIGHTINGS)
        assert nuclei.center_statistics and nuclei.weights is not None
        assert tissue.weights is not None
        if self.is_slide(index):  # a whole window would extend beyond a small annotation
            return (
                1
                - compute_nuclei_weight(
                    nuclei.center_statistics.nuclei, self.settings.nuclei
                ).mean()
            )
        return max(0, 1 - nuclei.weights.sum() / tissue.weights.sum())
