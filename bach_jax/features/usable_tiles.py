"""Applies `data.exclude_tiles` to a file of `embed`, as it applies to that file's slide."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from bach_jax.features.bag_files import BagFile
from bach_jax.features.bags import QUALITY_GROUP
from bach_jax.features.types import FeatureInput, FeatureRows
from bach_jax.images.tile_quality import ScoredTiles, TileScores
from bach_jax.io.stored_arrays import open_hdf5


class SelectedRows(NamedTuple):
    source: FeatureRows
    indices: np.ndarray

    @property
    def tile_count(self) -> int:
        return len(self.indices)

    def read(self, rows: np.ndarray | None = None) -> np.ndarray:
        return self.source.read(self.indices if rows is None else self.indices[rows])


def select_usable_tiles(
    model_input: FeatureInput, file: BagFile, exclude_tiles: Collection[str], is_required: bool
) -> FeatureInput:
    """`model_input` has all tiles of `file`.

    If none is usable, raise InputError if one `is_required`. Otherwise keep all, to be flagged.
    """
    if fraction := file.attributes.get("blurred_fraction"):
        model_input = model_input._replace(blurred_fraction=float(fraction))
    if set(file.attributes.get("kept_artifacts", "").split(",")).isdisjoint(exclude_tiles):
        return model_input
    with open_hdf5(file.path) as hdf5:
        scores = TileScores(*(hdf5[QUALITY_GROUP][name][:] for name in TileScores._fields))
    tiles = ScoredTiles(model_input.centers, scores, scores.find_artifacts(exclude_tiles))
    if is_required:
        tiles.check_any_kept(file.path)
    if not tiles.is_kept.any():
        return model_input
    tiles.log_artifacts(file.path)
    rows = SelectedRows(model_input.rows, np.flatnonzero(tiles.is_kept))
    return model_input._replace(rows=rows, centers=tiles.centers[tiles.is_kept])
