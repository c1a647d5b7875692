"""Aligns one slide's feature files of several magnifications by their coordinates."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np

from bach_jax.core.errors import InputError
from bach_jax.features.bag_files import BagFile

MIN_SIZE_RATIO = 1.2  # of the tiles of two magnifications
_RATIO_TOLERANCE = 0.1
_MIN_RELIABLE_TILE_COUNT = 16  # the most common gap between fewer tiles may span several tiles
_MIN_OVERLAP_FRACTION = 0.5


@dataclasses.dataclass(frozen=True)
class MultiScaleBag:
    """Each row joins a tile of `files[0]` to the tile that contains it in each other file."""

    files: Sequence[BagFile]  # the finest first
    size_ratios: Sequence[float]  # each file's tile size over the finest's, for files that lack it

    @property
    def tile_count(self) -> int:
        return self.files[0].tile_count

    @property
    def width(self) -> int:
        return sum(file.width for file in self.files)

    def read(self, rows: np.ndarray | None = None) -> np.ndarray:
        """Return float32 [rows, width]. By default, return all rows."""
        blocks = [self.files[0].read(rows)]
        for file, indices in zip(self.files[1:], self.context_indices, strict=True):
            selected = indices if rows is None else indices[np.asarray(rows, np.int64)]
            distinct, inverse = np.unique(selected, return_inverse=True)
            blocks.append(file.read(distinct)[inverse])
        return np.hstack(blocks)

    @functools.cached_property
    def context_indices(self) -> list[np.ndarray]:
        """For each coarser file, its row [tiles] for each of the finest tiles."""
        finest, units = self.files[0], _get_unit_lengths(self.files)
        sizes = self._resolve_tile_sizes()
        centers = [
            np.asarray(file.coords(), float) * unit + size / 2
            for file, unit, size in zip(self.files, units, sizes, strict=True)
        ]
        all_indices = []
        for file, context_centers, size in list(zip(self.files, centers, sizes, strict=True))[1:]:
            indices, is_inside = find_context_tiles(centers[0], context_centers, size)
            # Either file may cover only part of the tissue, but then it lies within the other.
            used_fraction = len(np.unique(indices[is_inside])) / file.tile_count
            if max(is_inside.mean(), used_fraction) < _MIN_OVERLAP_FRACTION:
                raise InputError(
                    f"Only {is_inside.mean():.0%} of the tiles of {finest.path} lie in a tile of "
                    f"{file.path}. Check that both are of one slide, and that their coords are x "
                    "and y in level-0 pixels."
                )
            all_indices.append(indices.astype(np.int32))
        return all_indices

    def _resolve_tile_sizes(self) -> list[float]:
        """CLAM states no tile size, and the gaps between a few coarse tiles do not show it."""
        sizes = _measure_tile_sizes(self.files)
        known = [size / ratio for size, ratio in zip(sizes, self.size_ratios, strict=True) if size]
        expected_sizes = [min(known, default=1) * ratio for ratio in self.size_ratios]
        resolved = []
        for file, size, expected in zip(self.files, sizes, expected_sizes, strict=True):
            if not (size and _has_reliable_size(file)):
                size = expected
            elif not math.isclose(size, expected, rel_tol=_RATIO_TOLERANCE):
                ratios = " : ".join(f"{ratio:.3g}" for ratio in self.size_ratios)
                smallest = min(filter(None, sizes))
                actual = " : ".join(f"{x / smallest:.3g}" if x else "?" for x in sizes)
                raise InputError(
                    f"The tile sizes of {' and '.join(str(x.path) for x in self.files)} are as "
                    f"{actual}, and those of the training slides as {ratios}. Extract every slide "
                    "at the same magnifications."
                )
            resolved.append(size)
        return resolved


def find_context_tiles(
    points: np.ndarray, centers: np.ndarray, tile_size: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the nearest square tile [points] to each point, and whether it contains the point.

    `points` is [points, 2], and `centers` [tiles, 2]. The order of `centers` decides no tie.
    """
    from scipy.spatial import KDTree  # slow to import

    order = np.lexsort(centers.T)
    distances, indices = KDTree(centers[order]).query(points, p=np.inf)
    return order[indices], distances <= tile_size / 2


def sort_by_magnification(files: Sequence[BagFile]) -> list[BagFile]:
    """Return one slide's `files` from the finest to the coarsest. Raise if they cannot align."""
    for file in files:
        if not file.has_coords:
            raise InputError(
                f"{file.path} has no coords, by which two magnifications are aligned. Give .h5 "
                "files that have them, such as CLAM's h5_files in place of its pt_files."
            )
    if len({file.attributes.get("source_content") for file in files} - {None}) > 1:
        raise InputError(
            f"{' and '.join(str(file.path) for file in files)} were embedded from different "
            "images. Embed the same file at each magnification."
        )
    sizes = _measure_tile_sizes(files)
    if not all(map(_has_reliable_size, files)) or None in sizes:
        sizes = [1 / file.tile_count for file in files]
    return [files[index] for index in np.argsort(np.array(sizes), kind="stable")]


def estimate_size_ratios(slides: Sequence[Sequence[BagFile]]) -> list[float]:
    """Return each magnification's median tile size relative to the finest's.

    `slides` has the result of `sort_by_magnification` for each slide.
    """
    reliable = [files for files in slides if all(map(_has_reliable_size, files))]
    sizes = [row for row in map(_measure_tile_sizes, reliable or slides) if None not in row]
    paths = " and ".join(str(file.path) for file in slides[0])
    if not sizes:
        raise InputError(
            f"Feature files such as {paths} state no tile size, and have no neighboring tiles that "
            "show it. Give their coords the attribute patch_size_level0, in level-0 pixels."
        )
    array = np.array(sizes, float)
    slide_ratios = array / array[:, :1]
    ratios = np.quantile(slide_ratios, 0.5, axis=0, method="lower")
    if (ratios[1:] < MIN_SIZE_RATIO * ratios[:-1]).any():
        raise InputError(
            f"Feature files such as {paths} have tiles of the same size. Give data.features one "
            "directory for each magnification, with coords in level-0 pixels."
        )
    return ratios.round(3).tolist()


def _has_reliable_size(file: BagFile) -> bool:
    return bool(file.stated_tile_size) or file.tile_count >= _MIN_RELIABLE_TILE_COUNT


def _measure_tile_sizes(files: Sequence[BagFile]) -> list[float | None]:
    pairs = zip(files, _get_unit_lengths(files), strict=True)
    return [file.tile_size and file.tile_size * unit for file, unit in pairs]


def _get_unit_lengths(files: Sequence[BagFile]) -> list[float]:
    """Return the length of one unit of each file's coords, in a unit that all files share."""
    in_microns = [file for file in files if file.coords_in_microns]
    if len(in_microns) in (0, len(files)):
        return [1.0] * len(files)
    # A nominal magnification is 1% off, which is a whole tile at the far edge of a slide.
    if unscaled := [file for file in files if not (file.coords_in_microns or file.level0_mpp)]:
        raise InputError(
            f"{in_microns[0].path} has coords in µm, and {unscaled[0].path} has them in pixels "
            "without the slide's µm/px. Extract both magnifications with one tool."
        )
    return [1.0 if file.coords_in_microns else file.level0_mpp or 1.0 for file in files]
