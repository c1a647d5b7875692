"""The quality scores of a slide's tiles, and the rule by which tiles are left out."""

import logging
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from bach_jax.core.errors import InputError

# A tile has an artifact if its score exceeds the limit. It is counted under the first it has.
ARTIFACT_LIMITS = {"pen": 0.25, "fold": 0.25, "blur": 0.5}
ARTIFACT_DESCRIPTIONS = {
    "pen": "pen or ink",
    "fold": "folded",
    "blur": "blurred",
    "damaged": "damaged in the file",
}
MAX_QUIET_FRACTION = 0.2  # of a slide's tiles; more artifacts than this cause a warning
KEEP_ADVICE = "To keep them, set data.exclude_tiles=none (--exclude-tiles none for a finished run)."


class TileScores(NamedTuple):
    """float32 [tiles] each, from 0 to 1."""

    tissue: np.ndarray  # the fraction of the tile's area, like `pen` and `fold`
    blur: np.ndarray  # the mean over the tile's tissue
    pen: np.ndarray
    fold: np.ndarray

    def select(self, indices: np.ndarray) -> TileScores:
        return TileScores(*(scores[indices] for scores in self))

    def find_artifacts(self, names: Collection[str] = ARTIFACT_LIMITS.keys()) -> np.ndarray:
        """Return the name [tiles] of each tile's first artifact among `names`, or ""."""
        artifacts = np.full(len(self.tissue), "", "U7")
        for name, limit in reversed(ARTIFACT_LIMITS.items()):
            if name in names:
                artifacts[getattr(self, name) > limit] = name
        return artifacts

    def compute_blurred_fraction(self) -> float:
        """Return the fraction of the tissue that lies in blurred or folded tiles."""
        is_blurred = np.isin(self.find_artifacts(), ("fold", "blur"))
        return float(self.tissue[is_blurred].sum() / max(self.tissue.sum(), 1e-9))


class ScoredTiles(NamedTuple):
    """The tiles of a slide's grid that have tissue or pen."""

    centers: np.ndarray  # [tiles, 2]
    scores: TileScores
    exclusions: np.ndarray  # [tiles]: the artifact for which a tile is left out, or ""

    @property
    def is_kept(self) -> np.ndarray:
        return self.exclusions == ""

    def select(self, indices: np.ndarray) -> ScoredTiles:
        return ScoredTiles(
            self.centers[indices], self.scores.select(indices), self.exclusions[indices]
        )

    def check_any_kept(self, name: object) -> None:
        """Raise InputError if there are tiles, and all of them are left out."""
        if len(self.centers) and not self.is_kept.any():
            counts = describe_counts(count_artifacts(self.exclusions))
            raise InputError(f"{name} has no usable tile: {counts}. {KEEP_ADVICE}")

    def log_artifacts(self, name: object) -> None:
        """Count the tiles that are left out, and those that are kept despite an artifact."""
        kept_artifacts = self.scores.find_artifacts()[self.is_kept]
        for verb, artifacts, advice in (
            ("Left out", self.exclusions, KEEP_ADVICE),
            ("Kept", kept_artifacts, ""),
        ):
            counts = count_artifacts(artifacts)
            if not (count := sum(counts.values())):
                continue
            fraction = f"{count:,} of {len(self.centers):,}"
            message = f"{verb} {fraction} tiles of {name}: {describe_counts(counts)}."
            if count > MAX_QUIET_FRACTION * len(self.centers):
                logging.getLogger(__name__).warning("%s", f"{message} {advice}".strip())
            else:
                logging.getLogger(__name__).info("%s", message)


def count_artifacts(artifacts: np.ndarray) -> dict[str, int]:
    return {name: int((artifacts == name).sum()) for name in ARTIFACT_DESCRIPTIONS}


def describe_counts(counts: Mapping[str, int]) -> str:
    """As in "12 blurred, 3 pen or ink"."""
    ordered = sorted(counts.items(), key=lambda item: -item[1])
    return ", ".join(f"{n:,} {ARTIFACT_DESCRIPTIONS[name]}" for name, n in ordered if n)
