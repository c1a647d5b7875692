"""What a fold learns about windows besides its weights: how they vote, and which are novel."""

import dataclasses
from typing import Any

import numpy as np

from bach_jax.config.nuclei import NucleiThresholds
from bach_jax.features.types import Features, Weighting
from bach_jax.inference.novelty import NoveltyModel
from bach_jax.inference.scores import Scores
from bach_jax.stain.nuclei import compute_cellularity


@dataclasses.dataclass(frozen=True)
class WindowRule:
    """Stored as a fold's maps.json. `weighting` and `background` apply to dense maps only."""

    weighting: Weighting = "nuclei"
    background: int | None = None  # the class of a slide's tissue that has no nuclei
    novelty: NoveltyModel | None = None

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"novelty": self.novelty and self.novelty.to_json()}

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> WindowRule:
        novelty = record["novelty"] and NoveltyModel.from_json(record["novelty"])
        return cls(record["weighting"], record["background"], novelty)

    def compute_vote_weights(
        self, features: Features, is_slide: bool, thresholds: NucleiThresholds
    ) -> np.ndarray | None:
        """Return [windows], or None if they are equal. A slide's window represents its center."""
        if is_slide and features.center_statistics and self.weighting == "nuclei":
            return compute_cellularity(features.center_statistics.nuclei, thresholds) + 0.01
        return features.weights

    def create_scores(
        self,
        probabilities: np.ndarray,
        features: Features,
        is_slide: bool,
        thresholds: NucleiThresholds,
    ) -> Scores:
        """Complete the head's `probabilities` [windows, classes]."""
        centers = features.center_statistics if is_slide else None
        if centers and self.background is not None:
            cellularity = compute_cellularity(centers.nuclei, thresholds)
            probabilities = probabilities * cellularity[:, None]
            probabilities[:, self.background] += 1 - cellularity
        return Scores(
            probabilities,
            weights=self.compute_vote_weights(features, is_slide, thresholds),
            novelty=self.novelty(features) if self.novelty else None,
        )
