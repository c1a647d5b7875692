"""A bag is the features of one image's tiles. It is written in TRIDENT's layout."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

from bach_jax.images.tile_quality import TileScores
from bach_jax.io.resize import Shape

MICRONS_AT_1X = 10.0  # the convention by which 0.5 µm/px is called 20×
QUALITY_GROUP = "quality"


class Bag(NamedTuple):
    features: np.ndarray  # float32 [tiles, width]
    coords: np.ndarray  # int64 [tiles, 2]: x and y of each top left corner, in level-0 pixels
    level0_tile_size: int  # in level-0 pixels
    mpp: float  # of level 0
    tile_size: int  # in pixels of `tile_mpp`
    tile_mpp: float
    overlap: int  # of neighboring tiles, in pixels of `tile_mpp`
    image_size: Shape  # of level 0
    encoder: str
    quality: TileScores | None = None  # of a slide's tiles


def write_bag(path: Path, bag: Bag, name: str, attributes: Mapping[str, str] | None = None) -> None:
    """Write `bag` for the image called `name`, with `attributes` on the file's root group."""
    # A new file has no other users, and many clusters' file systems refuse HDF5's lock.
    with h5py.File(path, "w", locking=False) as file:
        file.attrs.update(attributes or {})
        features = file.create_dataset("features", data=bag.features, dtype=np.float32)
        features.attrs.update(name=name, encoder=bag.encoder)
        coords = file.create_dataset("coords", data=bag.coords, dtype=np.int64)
        coords.attrs.update(
            name=name,
            patch_size=bag.tile_size,
            patch_size_level0=bag.level0_tile_size,
            level0_magnification=MICRONS_AT_1X / bag.mpp,
            target_magnification=MICRONS_AT_1X / bag.tile_mpp,
            overlap=bag.overlap,
            level0_width=bag.image_size[0],
            level0_height=bag.image_size[1],
            level0_mpp=bag.mpp,
            target_mpp=bag.tile_mpp,
        )
        for score_name, scores in (bag.quality._asdict() if bag.quality else {}).items():
            file.create_dataset(f"{QUALITY_GROUP}/{score_name}", data=scores, dtype=np.float32)
