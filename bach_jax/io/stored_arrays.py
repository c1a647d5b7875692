"""Reads rows of a large array in a file.

Training draws random rows from hundreds of files in each epoch. h5py does that slowly, and on one
thread at a time, so uncompressed rows are copied directly from their file offsets.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

from bach_jax.core.errors import InputError

MAX_BLOCK_VALUES = 2**22


class ByteLayout(NamedTuple):
    """The file offsets and strides of a matrix, in bytes."""

    dtype: np.dtype
    row_offsets: int | np.ndarray  # the start of row 0, or of each row
    row_stride: int
    column_stride: int


class Utf8Layout(NamedTuple):
    """A contiguous matrix in which each byte is stored as one UTF-8 character."""

    dtype: np.dtype
    offsets: np.ndarray  # [lines + 1]: the byte offsets that delimit each row, or each column
    is_column_major: bool


@contextmanager
def open_hdf5(path: Path) -> Iterator[h5py.File]:
    """Read through a Python file object, for which HDF5 takes no lock and shares no handle.

    Many clusters' file systems refuse the lock, and `locking=False` conflicts with any other handle
    that this process has on the file.
    """
    with path.open("rb") as stream, h5py.File(stream, "r") as file:
        yield file


def find_matrix_axes(shape: tuple[int, ...]) -> tuple[int, int] | None:
    """Return the row and column axes, or None unless all other axes have length 1."""
    axes = list(range(len(shape)))
    while len(axes) > 2 and (unit_axes := [axis for axis in axes if shape[axis] == 1]):
        axes.remove(unit_axes[-1])
    return (axes[0], axes[1]) if len(axes) == 2 else None


def read_matrix(dataset: h5py.Dataset, rows: slice = slice(None)) -> np.ndarray:
    """Return [rows, columns], without the dataset's other axes of length 1."""
    row_axis, column_axis = _get_matrix_axes(dataset)
    index: list[int | slice] = [0] * dataset.ndim
    index[row_axis], index[column_axis] = rows, slice(None)
    return dataset[tuple(index)]


def _get_matrix_axes(dataset: h5py.Dataset) -> tuple[int, int]:
    axes = find_matrix_axes(dataset.shape)
    assert axes
    return axes


def get_local_dataset(path: Path, file: h5py.File, name: str) -> h5py.Dataset | None:
    """Refuse a dataset for which HDF5 would read another file, or return fill values."""
    link = file.get(name, getlink=True)
    if link is None:
        return None
    dataset = file[name] if isinstance(link, h5py.HardLink) else None
    if dataset is not None and not isinstance(dataset, h5py.Dataset):
        raise ValueError(f"`{name}` is not an array")
    if dataset is None or dataset.external or dataset.is_virtual:
        raise InputError(
            f"{path} has only a link instead of `{name}`, and links are not followed. "
            "Store the array itself in the file."
        )
    if dataset.chunks:
        expected_chunk_count = math.prod(
            -(-n // c) for n, c in zip(dataset.shape, dataset.chunks, strict=True)
        )
        is_complete = dataset.id.get_num_chunks() >= expected_chunk_count
    else:
        is_complete = dataset.id.get_storage_size() >= dataset.nbytes
    if not is_complete:
        raise ValueError(f"some of `{name}` was never written")
    return dataset


def get_byte_layout(dataset: h5py.Dataset) -> ByteLayout | None:
    """Return None if only HDF5 can read the values, as when they are compressed."""
    (row_axis, column_axis), dtype = _get_matrix_axes(dataset), dataset.dtype
    row_count, width = dataset.shape[row_axis], dataset.shape[column_axis]
    row_bytes = width * dtype.itemsize
    is_native = dataset.id.get_type() == h5py.h5t.py_create(dtype)
    if not is_native or dataset.id.get_create_plist().get_nfilters() or dataset.file.userblock_size:
        return None
    if not dataset.chunks:
        first = dataset.id.get_offset()
        return None if first is None else ByteLayout(dtype, first, row_bytes, dtype.itemsize)
    chunk_rows = dataset.chunks[row_axis]
    if dataset.chunks[column_axis] != width or math.prod(dataset.chunks) != chunk_rows * width:
        return None
    # TRIDENT and CLAM store each row as a chunk of its own.
    starts = np.full(-(-row_count // chunk_rows), -1, np.int64)

    def record_offset(chunk: h5py.h5d.StoreInfo) -> None:
        starts[chunk.chunk_offset[row_axis] // chunk_rows] = chunk.byte_offset

    dataset.id.chunk_iter(record_offset)
    if starts.min() < 0:
        raise ValueError("some of its rows were never written")
    chunk_indices, row_indices = np.divmod(np.arange(row_count), chunk_rows)
    return ByteLayout(
        dtype, starts[chunk_indices] + row_indices * row_bytes, row_bytes, dtype.itemsize
    )


def index_utf8_lines(
    path: Path, start: int, size: int, line_count: int, line_bytes: int
) -> np.ndarray:
    """Return the offsets [line_count + 1] that divide the text into lines of `line_bytes`."""
    offsets, character_count = [], 0
    for position in range(start, start + size, MAX_BLOCK_VALUES):
        count = min(MAX_BLOCK_VALUES, start + size - position)
        block = np.fromfile(path, np.uint8, count, offset=position)
        characters = np.flatnonzero(block & 0xC0 != 0x80)  # the others are continuation bytes
        offsets.append(position + characters[-character_count % line_bytes :: line_bytes])
        character_count += len(characters)
    if character_count != line_count * line_bytes:
        raise ValueError(f"it has {character_count} bytes, and needs {line_count * line_bytes}")
    return np.concatenate([*offsets, [start + size]])


def decode_rows(path: Path, layout: Utf8Layout, rows: np.ndarray) -> np.ndarray:
    """Return [rows, width], in the stored type."""
    with path.open("rb") as file:

        def decode_line(index: int) -> np.ndarray:
            start, stop = layout.offsets[index : index + 2].tolist()
            file.seek(start)
            return np.frombuffer(file.read(stop - start).decode().encode("latin-1"), layout.dtype)

        if layout.is_column_major:
            return np.stack([decode_line(i)[rows] for i in range(len(layout.offsets) - 1)], axis=1)
        return np.stack([decode_line(row) for row in rows.tolist()])


def copy_rows(path: Path, layout: ByteLayout, rows: np.ndarray, width: int) -> np.ndarray:
    """Return [rows, width], in the stored type."""
    if isinstance(layout.row_offsets, np.ndarray):
        starts = layout.row_offsets[rows]
    else:
        starts = layout.row_offsets + rows * layout.row_stride
    content, size = np.memmap(path, mode="r"), layout.dtype.itemsize
    span = (width - 1) * layout.column_stride + size
    # A view in which a row begins at every byte, so that one gather copies all the rows.
    shape = (len(content) - span + 1, width, size)
    byte_view = np.ndarray(shape, np.uint8, content, strides=(1, layout.column_stride, 1))
    return np.ascontiguousarray(byte_view[starts]).view(layout.dtype)[:, :, 0]


def decompress_rows(dataset: h5py.Dataset, rows: np.ndarray) -> np.ndarray:
    """Return float32 [rows, width]. Each row of chunks is read at most once."""
    row_axis, column_axis = _get_matrix_axes(dataset)
    width = dataset.shape[column_axis]
    values = np.empty((len(rows), width), np.float32)
    chunk_rows = MAX_BLOCK_VALUES // width
    chunk_rows = min(chunk_rows, dataset.chunks[row_axis]) if dataset.chunks else chunk_rows
    order = np.argsort(rows)
    _, boundaries = np.unique(rows[order] // chunk_rows, return_index=True)
    for positions in np.split(order, boundaries)[1:]:
        selected = rows[positions]
        values[positions] = read_matrix(dataset, slice(selected[0], selected[-1] + 1))[
            selected - selected[0]
        ]
    return values
