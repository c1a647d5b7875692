"""Reads the feature files of `embed`, TRIDENT, CLAM and STAMP."""

import dataclasses
import functools
import hashlib
import math
import re
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from bach_jax.core.errors import InputError
from bach_jax.features.bags import MICRONS_AT_1X
from bach_jax.io.stored_arrays import (
    MAX_BLOCK_VALUES,
    ByteLayout,
    Utf8Layout,
    copy_rows,
    decode_rows,
    decompress_rows,
    find_matrix_axes,
    get_byte_layout,
    get_local_dataset,
    index_utf8_lines,
    open_hdf5,
    read_matrix,
)
from bach_jax.models.pretrained.tensor_file import locate_tensor

MAX_TILES, MAX_WIDTH = 20_000_000, 65_536
_STAMP_CODE_HASH = re.compile(r"-[0-9a-f]{8}$")
# The largest accepted ratio of a tile's RMS to the median. It is under 1.1 in 1,833 TCGA bags.
MAX_RMS_RATIO = 100
_MAX_VALUE = 1e15  # sums of squares of larger values overflow float32
_FLOAT16_MAX = 65504
_HASHED_CHANNEL_COUNT = 16
_SPACING_SAMPLE_COUNT = 512  # reading all the coords of every file would take minutes


@dataclasses.dataclass(frozen=True)
class BagFile:
    """A feature file's metadata. It holds no open file, so threads and processes may share it."""

    path: Path
    tile_count: int
    width: int
    size_and_mtime: tuple[int, int]
    encoder: str = ""
    tile_microns: float | None = None
    coords_in_microns: bool = False  # as STAMP's are. All others are in level-0 pixels.
    stated_tile_size: float | None = None
    attributes: Mapping[str, str] = dataclasses.field(default_factory=dict, hash=False)
    dataset_name: str = ""  # in an HDF5 file
    tile_pixels: int | None = None  # as stated, at the magnification of the tiles
    has_coords: bool = False
    level0_mpp: float | None = None
    coords_spacing: float | None = None  # of the first tiles, if `tile_pixels` is not stated
    contiguous_layout: ByteLayout | None = None  # saves opening an HDF5 file again

    @property
    def tiles(self) -> int:
        """The documented name of `tile_count`."""
        return self.tile_count

    def read(self, rows: np.ndarray | None = None) -> np.ndarray:
        """Return float32 [rows, width]. By default, return all rows."""
        rows = np.arange(self.tile_count) if rows is None else np.asarray(rows, np.int64)
        if len(rows) and not 0 <= rows.min() <= rows.max() < self.tile_count:
            raise IndexError(f"{self.path} has only {self.tile_count} tiles.")
        with self._check_unchanged(), np.errstate(over="ignore"):  # check_bag reports overflow
            if self._layout:
                return self._read_in_blocks(self._layout, rows)
            with open_hdf5(self.path) as file:
                return decompress_rows(file[self.dataset_name], rows)

    def _read_in_blocks(self, layout: ByteLayout | Utf8Layout, rows: np.ndarray) -> np.ndarray:
        """Bound the temporary arrays and the mapped pages, whatever the number of `rows`."""

        def read_block(block: np.ndarray) -> np.ndarray:
            if isinstance(layout, Utf8Layout):
                return decode_rows(self.path, layout, block)
            return copy_rows(self.path, layout, block, self.width)

        step = MAX_BLOCK_VALUES // self.width
        if 0 < len(rows) <= step:
            return read_block(rows).astype(np.float32, copy=False)
        values = np.empty((len(rows), self.width), np.float32)
        for start in range(0, len(rows), step):
            values[start : start + step] = read_block(rows[start : start + step])
        return values

    def coords(self, limit: int | None = None) -> np.ndarray | None:
        """Return [tiles, 2]: x and y of the top left corners of the first `limit` tiles."""
        if not self.has_coords:
            return None
        with self._check_unchanged(), open_hdf5(self.path) as file:
            coords = get_local_dataset(self.path, file, "coords")
            return None if coords is None else read_matrix(coords, slice(limit))

    @functools.cached_property
    def tile_size(self) -> float | None:
        """In the units of `coords`. None if it is unstated, and no tile has a neighbor."""
        if self.stated_tile_size:
            return self.stated_tile_size
        coords = self.coords()
        return None if coords is None else infer_tile_spacing(coords)

    @contextmanager
    def _check_unchanged(self) -> Iterator[None]:
        with _convert_read_errors(self.path):
            if _get_size_and_mtime(self.path) != self.size_and_mtime:
                raise InputError(f"{self.path} changed while it was in use. Repeat the command.")
            yield

    @functools.cached_property
    def _layout(self) -> ByteLayout | Utf8Layout | None:
        if self.contiguous_layout:
            return self.contiguous_layout
        if self.dataset_name:
            with open_hdf5(self.path) as file:
                return get_byte_layout(file[self.dataset_name])
        dtype, shape, start, strides, utf8_size = locate_tensor(self.path)
        row_stride, column_stride = (strides[axis] for axis in find_matrix_axes(shape) or ())
        if not utf8_size:
            return ByteLayout(dtype, start, row_stride, column_stride)
        is_column_major = row_stride < column_stride
        count, length = (self.tile_count, self.width)[:: -1 if is_column_major else 1]
        offsets = index_utf8_lines(self.path, start, utf8_size, count, length * dtype.itemsize)
        return Utf8Layout(dtype, offsets, is_column_major)


def open_bag(path: Path) -> BagFile:
    """Read only the file's metadata."""
    with _convert_read_errors(path):
        size_and_mtime = _get_size_and_mtime(path)
        if not size_and_mtime[0]:
            raise InputError(f"{path} is empty. Extract its features again, or remove it.")
        if path.suffix.lower() == ".pt":
            tensor = locate_tensor(path)
            return BagFile(path, *_validate_shape(path, tensor.shape, tensor.dtype), size_and_mtime)
        with open_hdf5(path) as file:
            return _read_hdf5_metadata(path, file, size_and_mtime)


class BagSummary(NamedTuple):
    digest: str  # of the float32 values, however they are stored
    rounded_hash: str  # also equal after the tiles are reordered, or rounded to float16
    median_rms: float  # over the tiles that are not all zeros


def check_bag(file: BagFile) -> str:
    """Validate the whole file, and return the digest of its features."""
    return summarize_bag(file).digest


def summarize_bag(file: BagFile) -> BagSummary:
    """Validate the whole file, one block of tiles at a time."""
    digest = hashlib.sha256(f"{file.tile_count} x {file.width}".encode())
    channels = np.linspace(0, file.width - 1, _HASHED_CHANNEL_COUNT).astype(int)
    sampled = np.empty((file.tile_count, len(channels)), np.float16)
    maxima = np.full(file.width, -np.inf, np.float32)
    peaks, rms = np.empty((2, file.tile_count), np.float32)
    step = MAX_BLOCK_VALUES // file.width
    with np.errstate(over="ignore", invalid="ignore"):  # _check_magnitudes reports these
        for start in range(0, file.tile_count, step):
            block = slice(start, min(start + step, file.tile_count))
            values = file.read(np.arange(block.start, block.stop))
            digest.update(values.data)
            peaks[block] = np.maximum(values.max(axis=1), -values.min(axis=1))
            rms[block] = np.sqrt(np.einsum("ij,ij->i", values, values) / file.width)
            sampled[block], maxima = values[:, channels], np.maximum(maxima, values.max(axis=0))
        # Adding 0 turns -0.0, whose order beside 0.0 is arbitrary, into 0.0.
        rounded = np.append(np.sort(sampled, axis=0), maxima.astype(np.float16)) + 0
    median_rms = _check_magnitudes(file.path, peaks, rms)
    _check_container(file)
    fits_float16 = 1e-4 < median_rms < 1e4  # otherwise distinct bags may round to the same values
    rounded_hash = hashlib.sha256(rounded.data) if fits_float16 else digest
    return BagSummary(digest.hexdigest(), rounded_hash.hexdigest(), median_rms)


def is_rms_outlier(rms: float, median_rms: float) -> bool:
    """The median counts as at least 1, since sparse features of background tiles are near 0."""
    return rms > MAX_RMS_RATIO * max(median_rms, 1)


def _check_magnitudes(path: Path, peaks: np.ndarray, rms: np.ndarray) -> float:
    """Validate each tile's largest absolute value and its RMS. Return the median nonzero RMS.

    Tiles are compared by RMS, so that the few outlier channels of a transformer are accepted.
    """
    remedy = "Extract them again, in float32, or remove it."
    if not (is_finite := np.isfinite(peaks)).all():
        raise InputError(
            f"{path} has NaN or infinite features, first in tile {is_finite.argmin()}. {remedy}"
        )
    if not (peak := peaks.max()):
        raise InputError(f"{path} holds only zeros. Extract its features again, or remove it.")
    if peak == _FLOAT16_MAX or peak > _MAX_VALUE:  # np.nan_to_num turns infinity into these
        raise InputError(
            f"{path} has features that overflowed: tile {peaks.argmax()} has a value of magnitude "
            f"{peak:.5g}. {remedy}"
        )
    median_rms = float(np.sort(rms[peaks > 0])[(np.count_nonzero(peaks) - 1) // 2])
    if is_rms_outlier(rms.max(), median_rms):
        raise InputError(
            f"{path} has corrupt features: tile {rms.argmax()} has a root mean square of "
            f"{rms.max():.3g}, and the median tile has {median_rms:.3g}. {remedy}"
        )
    return median_rms


def _check_container(file: BagFile) -> None:
    with _convert_read_errors(file.path):
        coords = file.coords()
        if coords is not None and not np.isfinite(coords).all():
            raise ValueError("its coords are not all numbers")
        if not file.dataset_name and zipfile.is_zipfile(file.path):
            with zipfile.ZipFile(file.path) as archive:
                if archive.testzip():
                    raise ValueError("its checksum is wrong")


def _get_size_and_mtime(path: Path) -> tuple[int, int]:
    stat = path.stat()
    return stat.st_size, stat.st_mtime_ns


@contextmanager
def _convert_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError, MemoryError:
        raise
    except FileNotFoundError as error:
        raise InputError(f"{path} does not exist. Check the path.") from error
    except PermissionError as error:
        raise InputError(f"{path} may not be read. Check its permissions.") from error
    except Exception as error:  # HDF5, zip and pickle each raise their own types
        raise InputError(
            f"{path} is damaged, or is not a file of tile features ({error}). "
            "Extract or copy it again, or remove it."
        ) from error


def _validate_shape(path: Path, shape: tuple[int, ...] | None, dtype: np.dtype) -> tuple[int, int]:
    if shape and 0 in shape:  # TRIDENT writes the shape [0] for a slide with no tissue
        raise InputError(f"{path} holds no tiles. Check the slide's tissue mask, or remove it.")
    if not (matrix_shape := _get_matrix_shape(shape)):
        raise InputError(
            f"{path} has features of shape {list(shape or ())}, and not [tiles, width]. "
            "Give one vector for each tile, and not the output of a slide encoder or a feature map."
        )
    tile_count, width = matrix_shape
    if tile_count > MAX_TILES or width > MAX_WIDTH:
        raise InputError(
            f"{path} has {tile_count:,} tiles of {width:,} features, and the limits are "
            f"{MAX_TILES:,} and {MAX_WIDTH:,}. Check that it is the right file."
        )
    if "float" not in dtype.name:
        raise ValueError(f"its features are {dtype.name}, and not floating-point numbers")
    return tile_count, width


def _get_matrix_shape(shape: tuple[int, ...] | None) -> tuple[int, int] | None:
    axes = find_matrix_axes(shape or ())
    return (shape[axes[0]], shape[axes[1]]) if shape and axes else None


def remove_code_hash(extractor: str) -> str:
    """Some releases of STAMP append a hash of their own code to the encoder's name."""
    return _STAMP_CODE_HASH.sub("", extractor)


def _read_hdf5_metadata(path: Path, file: h5py.File, size_and_mtime: tuple[int, int]) -> BagFile:
    name = "features" if file.get("features", getlink=True) else "feats"  # the latter is STAMP's
    features, coords = get_local_dataset(path, file, name), get_local_dataset(path, file, "coords")
    if features is None and coords is not None:
        raise InputError(
            f"{path} holds the tiles' coords, and no features. Give the directory of features "
            "(features_* from TRIDENT, h5_files or pt_files from CLAM), and not that of patches."
        )
    if features is None:
        raise ValueError("it has no array called features or feats")
    tile_count, width = _validate_shape(path, features.shape, features.dtype)
    if coords is not None and (
        _get_matrix_shape(coords.shape) != (tile_count, 2) or coords.dtype.kind not in "iuf"
    ):
        raise ValueError(
            f"it has {tile_count} tiles, and {coords.dtype} coords of shape {coords.shape}"
        )

    attributes = {key: text for key in file.attrs if (text := _parse_text(file.attrs[key]))}
    stamp_encoder = remove_code_hash(attributes.get("extractor", ""))
    tiling = {} if coords is None else coords.attrs
    tile_pixels = _get_number(file.attrs, "tile_size_px") or _get_number(tiling, "patch_size")
    stamp_microns = _get_number(file.attrs, "tile_size_um")
    if attributes.get("unit") == "um":  # earlier releases of STAMP
        stamp_microns = stamp_microns or _get_number(file.attrs, "tile_size")
    mpp = _get_number(tiling, "target_mpp")
    if not mpp and (magnification := _get_number(tiling, "target_magnification")):
        mpp = MICRONS_AT_1X / magnification
    needs_spacing = coords is not None and not (tile_pixels or stamp_microns)
    first_coords = read_matrix(coords, slice(_SPACING_SAMPLE_COUNT)) if needs_spacing else None
    return BagFile(
        path,
        tile_count,
        width,
        size_and_mtime,
        encoder=_parse_text(features.attrs.get("encoder")) or stamp_encoder,
        tile_microns=stamp_microns or (tile_pixels * mpp if tile_pixels and mpp else None),
        coords_in_microns=bool(stamp_microns),
        stated_tile_size=stamp_microns or _get_number(tiling, "patch_size_level0"),
        attributes=attributes,
        dataset_name=name,
        tile_pixels=round(tile_pixels) if tile_pixels else None,
        has_coords=coords is not None,
        level0_mpp=_get_number(tiling, "level0_mpp"),
        coords_spacing=None if first_coords is None else infer_tile_spacing(first_coords),
        contiguous_layout=None if features.chunks else get_byte_layout(features),
    )


def _parse_text(value: Any) -> str:
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    return str(value) if isinstance(value, str) and value != "None" else ""  # TRIDENT writes it


def _get_number(attributes: Mapping[str, Any], name: str) -> float | None:
    """Return None unless the attribute is a positive, finite number."""
    value: Any = attributes.get(name)
    is_number = isinstance(value, np.integer | np.floating)
    return float(value) if is_number and 0 < value < math.inf else None


def infer_tile_spacing(coords: np.ndarray) -> float | None:
    """Return the most common gap along rows and columns. CLAM has a grid per piece of tissue."""
    gaps = []
    for points in (coords, coords[:, ::-1]):
        steps = np.diff(points[np.lexsort(points.T)].astype(np.float64), axis=0)
        gaps.append(steps[(steps[:, 1] == 0) & (steps[:, 0] > 0), 0])
    values, counts = np.unique(np.concatenate(gaps).round(2), return_counts=True)
    return float(values[counts.argmax()]) if len(values) else None
