"""Pools window scores into a prediction with review flags, identically for every command."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from bach_jax.config.settings import Settings
from bach_jax.core.errors import InputError
from bach_jax.images.crops import CropGeometry, is_mostly_padding
from bach_jax.images.quality import QualityMetrics, QualityRange
from bach_jax.images.scale import Scale
from bach_jax.inference.review import REVIEW_FLAGS, compute_quality_flags
from bach_jax.inference.scores import Scores
from bach_jax.inference.slide_regions import MIN_TISSUE_MM2, SlideGrid
from bach_jax.inference.voting import ScalarVote, Vote, convert_to_probabilities
from bach_jax.tasks.task import Row, Task

_MAX_BLURRED_FRACTION = 0.2  # of a slide's tissue, including folds


@dataclasses.dataclass(frozen=True)
class Prediction:
    label: str
    probabilities: np.ndarray  # [classes]
    classes: tuple[str, ...]
    embedding: np.ndarray  # [encoders × width]: each encoder's mean over the windows
    fold_scores: Sequence[Scores]
    centres: np.ndarray  # [windows, 2]: x and y in the image's pixels
    review_flags: tuple[str, ...]  # in order of priority
    scale: Scale  # the µm/px at which the input was read, and its source
    task: Task = dataclasses.field(repr=False)
    output: float | None = None  # `value` or `risk`, whichever the task has
    window_outputs: np.ndarray | None = None  # [windows]: the same for each window alone

    @property
    def columns(self) -> Row:
        """The task's columns in predictions.csv."""
        return self.task.format_prediction(self.probabilities, self.output)

    def get_window_columns(self, index: int) -> Row:
        """Return `columns` for one window."""
        output = None if self.window_outputs is None else float(self.window_outputs[index])
        return self.task.format_prediction(self.windows[index], output)

    @property
    def value(self) -> float | None:
        """The predicted value of a regression run, in the target's units."""
        return self.output if "value" in self.columns else None

    @property
    def risk(self) -> float | None:
        """A survival run's log hazard ratio against its median training patient."""
        return self.output if "risk" in self.columns else None

    @property
    def review(self) -> str:
        """The first review flag, or "" if there is none."""
        return self.review_flags[0] if self.review_flags else ""

    @functools.cached_property
    def windows(self) -> np.ndarray:
        """Probabilities [windows, classes], averaged over the folds."""
        return np.mean([scores.windows for scores in self.fold_scores], axis=0)

    @functools.cached_property
    def evidence(self) -> np.ndarray | None:
        """Each window's contribution [windows] to a bag's prediction, scaled to a maximum of 1."""
        folds = [scores.evidence for scores in self.fold_scores if scores.evidence is not None]
        if not folds:
            return None
        mean = np.mean(folds, axis=0)
        return mean / max(mean.max(), 1e-30)

    def check_finite(self, input_name: object) -> None:
        """Raise InputError for NaN, which argmax would report as the first class."""
        if not (np.isfinite(self.probabilities).all() and np.isfinite(self.windows).all()):
            raise InputError(
                f"{input_name} has no prediction: the model's output for it is not finite. If "
                "other inputs work, check this one for extreme values; otherwise, check the run's "
                "weights."
            )


class Decision(NamedTuple):
    probabilities: np.ndarray  # [classes]
    output: float | None  # the value or the risk, for a task without classes
    review_flags: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class DecisionRule:
    settings: Settings
    task: Task
    mpp: float | None
    votes: Sequence[Vote]  # one for each fold
    quality_range: QualityRange

    def decide(
        self,
        folds: Sequence[Scores],
        image_size: np.ndarray | None,
        quality: QualityMetrics | None,
        cells: np.ndarray | None,
    ) -> Decision:
        """Pool the folds' scores, and set the review flags.

        `image_size` [2] is in the run's pixels. Only an ROI has `quality`, and only a whole slide
        has `cells` [windows, 2], the grid indices of its windows.
        """
        is_bag, has_window_labels = folds[0].bag is not None, folds[0].evidence is None
        voting_windows = folds if is_bag else self.select_voting_windows(folds, cells)
        probabilities = self.pool(voting_windows)

        novelties = [
            np.average(scores.novelty, weights=scores.weights)
            for scores in voting_windows
            if scores.novelty is not None
        ]
        min_probability = self.settings.model.review_below
        flags: dict[str, Any] = {
            "blurred": (folds[0].blurred_fraction or 0) > _MAX_BLURRED_FRACTION,
            "unfamiliar": novelties and np.mean(novelties) > 1,
            "uncertain": self.task.has_classes and probabilities.max() < min_probability,
        }
        if quality:
            flags |= compute_quality_flags(quality, self.quality_range)
        elif self.mpp and (is_bag or cells is not None):
            area = len(voting_windows[0].windows) * (self._cell_microns / 1000) ** 2
            flags["thin"] = area < MIN_TISSUE_MM2
        if image_size is not None and (quality or has_window_labels):
            flags["too small"] = is_mostly_padding(image_size, self.settings.crops.fields[-1])
        if cells is not None and has_window_labels and self.task.has_classes:
            flags["mixed"] = self.create_grid(folds, cells).is_mixed(int(probabilities.argmax()))
        review_flags = tuple(name for name in REVIEW_FLAGS if flags.get(name))
        output = None if self.task.has_classes else float(self.compute_output(voting_windows))
        return Decision(probabilities, output, review_flags)

    def select_voting_windows(
        self, folds: Sequence[Scores], cells: np.ndarray | None
    ) -> Sequence[Scores]:
        """On a whole slide, only the windows of the most severe lesion vote."""
        if cells is None:
            return folds
        indices = self.create_grid(folds, cells).get_deciding_windows()
        return [scores.select(indices) for scores in folds]

    def pool(self, folds: Sequence[Scores]) -> Any:
        """Return [classes]. Each fold pools its own windows, as it did in testing."""
        if not self.task.has_classes:  # the mean score has the sign of the mean risk
            scores = [score for _, score in self._compute_scores(folds)]
            return convert_to_probabilities(sum(scores) / len(scores))
        pairs = zip(self.votes, folds, strict=True)
        pooled = [vote(*scores.get_vote_inputs()) for vote, scores in pairs]
        return sum(pooled) / len(pooled)

    def compute_output(self, folds: Sequence[Scores]) -> Any:
        """Return the task's result: the probabilities [classes], or else the value or risk."""
        if self.task.has_classes:
            return self.pool(folds)
        outputs = [vote.mean + vote.std * score for vote, score in self._compute_scores(folds)]
        return sum(outputs) / len(outputs)

    def compute_window_outputs(self, folds: Sequence[Scores]) -> np.ndarray | None:
        """Return each window's value or risk [windows], or None for a task with classes."""
        if self.task.has_classes:
            return None
        return self.compute_output([Scores(scores.windows[:, None]) for scores in folds])

    def create_grid(self, folds: Sequence[Scores], cells: np.ndarray) -> SlideGrid:
        windows = np.mean([scores.windows for scores in folds], axis=0)
        max_gap = self.settings.model.lesion_gap_um
        return SlideGrid(windows, cells, self._cell_microns, self.task.classes, max_gap)

    def _compute_scores(self, folds: Sequence[Scores]) -> list[tuple[ScalarVote, Any]]:
        pairs = zip(cast("Sequence[ScalarVote]", self.votes), folds, strict=True)
        return [(vote, vote.compute_score(*scores.get_vote_inputs())) for vote, scores in pairs]

    @property
    def _cell_microns(self) -> float:
        assert self.mpp  # a run without one cannot read slides
        return CropGeometry.from_settings(self.settings).slide_stride * self.mpp
