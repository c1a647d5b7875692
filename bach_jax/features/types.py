"""The inputs and outputs of encoding."""

from collections.abc import Mapping
from typing import Literal, NamedTuple, Protocol

import numpy as np

from bach_jax.images.prepared_image import PreparedImage
from bach_jax.images.scale import Scale
from bach_jax.models.variables import Variables
from bach_jax.stain.normalize import StainFit
from bach_jax.stain.nuclei import CellStatistics

# How the cells of a dense map are weighted within a window.
type Weighting = Literal["nuclei", "tissue"]
WEIGHTINGS: tuple[Weighting, ...] = ("nuclei", "tissue")


class FeatureRows(Protocol):
    """An array [tiles, ...] on disk, from which any rows can be read."""

    @property
    def tile_count(self) -> int: ...

    def read(self, rows: np.ndarray | None = None) -> np.ndarray: ...


class Features(NamedTuple):
    """The features of an image's windows, from an encoder, the store or a file."""

    values: np.ndarray | FeatureRows  # [windows, width]
    locations: np.ndarray  # [windows, 2]: x and y of each center
    # Only pooling a dense map gives the remaining fields.
    weights: np.ndarray | None = None  # [windows]: the mean weight of each window's cells
    style: np.ndarray | None = None  # [windows, style channels]
    center_statistics: CellStatistics | None = None  # [windows] each: of the central square

    @property
    def tile_count(self) -> int:
        return len(self.locations)

    def read(self, rows: np.ndarray | None = None) -> np.ndarray:
        """Return `values[rows]` in memory. By default, return all rows."""
        if not isinstance(self.values, np.ndarray):
            return self.values.read(rows)
        return self.values if rows is None else self.values[rows]


class FoldWeights(NamedTuple):
    """One fold's variables, with the stain reference and the cell weighting that they expect."""

    variables: Variables
    reference: StainFit | None
    weighting: Weighting = "nuclei"


class FeatureInput(NamedTuple):
    """An input whose features are already computed, so that it has no pixels."""

    rows: FeatureRows
    centers: np.ndarray  # [tiles, 2], in the units of the file's coords
    key: str = ""  # the digest of a file's features
    scale: Scale = Scale(source="features")
    covariates: Mapping[str, str] | None = None  # the cells of the columns in data.covariates
    blurred_fraction: float | None = None  # of the slide's tissue, if it is known


type ModelInput = PreparedImage | FeatureInput
