"""Locates the values in a .pt file of one tensor (CLAM) or one NumPy array (TRIDENT)."""

import io
import math
import mmap
import struct
import zipfile
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from bach_jax.models.pretrained.pickled_array import is_pickled_array, read_pickled_array
from bach_jax.models.pretrained.pth import Tensor, TensorUnpickler, skip_legacy_preamble

_HEADER_BYTES = 2**16  # far more than the pickle of one tensor needs


class StoredTensor(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]
    start: int  # a byte offset in the file; the strides are in bytes too
    strides: tuple[int, ...]
    utf8_size: int = 0  # if each byte is stored as a UTF-8 character, the size of that text


def locate_tensor(path: Path) -> StoredTensor:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        is_zip = content[:2] == b"PK"
        if is_zip:
            content.seek(_locate_member(file, "data.pkl")[0])
        else:
            content.seek(skip_legacy_preamble(io.BytesIO(content[:_HEADER_BYTES])))
        if is_pickled_array(content):
            return _locate_array(content)
        position, header = content.tell(), io.BytesIO(content.read(_HEADER_BYTES))
        unpickler = TensorUnpickler(header)
        tensor = unpickler.load()
        if not isinstance(tensor, Tensor):
            raise ValueError(f"it holds a {type(tensor).__name__}, and not one tensor")
        dtype = unpickler.dtypes[tensor.storage]
        if is_zip:
            start, size = _locate_member(file, f"data/{tensor.storage}")
        else:
            TensorUnpickler(header).load()  # the names of the storages
            size = struct.unpack("<Q", header.read(8))[0] * dtype.itemsize
            start = position + header.tell()
        if start + size > len(content):
            raise ValueError("it is truncated")
    # Creating the view checks the tensor against its storage, without reading any value.
    tensor.view(np.memmap(path, np.uint8, "r")[start : start + size].view(dtype))
    strides = tuple(stride * dtype.itemsize for stride in tensor.strides)
    return StoredTensor(dtype, tensor.shape, start + tensor.offset * dtype.itemsize, strides)


def _locate_array(content: mmap.mmap) -> StoredTensor:
    array = read_pickled_array(content)
    dtype, shape = array.dtype, tuple(map(int, array.shape))
    if min(shape, default=0) <= 0 or dtype.kind != "f":  # the caller reports these
        return StoredTensor(dtype, shape, 0, ())
    start, size, is_utf8 = array.payload
    if not is_utf8 and size != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"it has {size} bytes for an array of shape {shape}")
    strides = tuple(
        dtype.itemsize * math.prod(shape[:axis] if array.order == "F" else shape[axis + 1 :])
        for axis in range(len(shape))
    )
    return StoredTensor(dtype, shape, start, strides, size if is_utf8 else 0)


def _locate_member(file: IO[bytes], name: str) -> tuple[int, int]:
    """Return the byte offset and the size of a member of torch's zip format."""
    with zipfile.ZipFile(file) as archive:
        root = archive.namelist()[0].split("/")[0]
        member = archive.getinfo(f"{root}/{name}")
    if member.compress_type != zipfile.ZIP_STORED:
        raise ValueError("it is compressed, which torch's files are not")
    # A member's data follows its header, which ends with the lengths of two more fields.
    file.seek(member.header_offset + 26)
    lengths = struct.unpack("<HH", file.read(4))
    return file.tell() + sum(lengths), member.file_size
