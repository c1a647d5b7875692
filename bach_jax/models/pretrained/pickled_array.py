"""Locates the values of a pickled NumPy array, without loading them or importing what it names."""

import dataclasses
import io
import mmap
import pickle
import pickletools
import struct
from typing import IO, Any, NamedTuple, cast

import numpy as np

from bach_jax.models.pretrained.pickle_guard import check_pickle

_MAX_OPCODES = 500  # an array takes about 70
_MIN_PAYLOAD_BYTES = 8  # shorter strings are type codes, such as "f4" and "latin1"
# The opcodes that can hold an array's values, and the format of the length that follows each.
_LENGTH_FORMATS = {
    pickle.BINUNICODE: "<I",
    pickle.BINUNICODE8: "<Q",
    pickle.SHORT_BINBYTES: "<B",
    pickle.BINBYTES: "<I",
    pickle.BINBYTES8: "<Q",
    pickle.BYTEARRAY8: "<Q",
}


class Payload(NamedTuple):
    start: int  # a byte offset in the file
    size: int
    is_utf8: bool  # protocol 2, torch's default, stores each byte as one UTF-8 character


@dataclasses.dataclass
class _Dtype:
    code: str

    def __setstate__(self, state: tuple) -> None:
        self.code = state[1] + self.code  # the byte order


@dataclasses.dataclass
class PickledArray:
    """The fields of an array's pickle. No value is read."""

    payload: Any = None
    element_type: Any = None
    shape: tuple[int, ...] = ()
    order: str = "C"

    def __setstate__(self, state: tuple) -> None:
        _, self.shape, self.element_type, is_fortran, self.payload = state
        self.order = "F" if is_fortran else "C"

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(str(self.element_type.code))


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        match module.partition(".")[0], name:
            case "numpy", "_reconstruct" | "ndarray":
                return lambda *_: PickledArray()
            case "numpy", "_frombuffer":  # protocol 5
                return lambda *fields: PickledArray(*fields[:4])
            case "numpy", "dtype":
                return lambda code, *_: _Dtype(code)
            case ("_codecs", "encode") | ("__builtin__", "bytes"):
                return lambda payload=None, *_: payload
        raise pickle.UnpicklingError(f"it holds a {module}.{name}, and only arrays are loaded")

    def persistent_load(self, pid: Any) -> Payload:
        start, size, is_utf8 = map(int, pid.split())
        return Payload(start, size, bool(is_utf8))


def is_pickled_array(content: mmap.mmap) -> bool:
    """Return whether the pickle at the current position starts with a NumPy function."""
    return b"numpy." in content[content.tell() : content.tell() + 20]


def read_pickled_array(content: mmap.mmap) -> PickledArray:
    """Parse the pickle at the current position of `content`."""
    structure = io.BytesIO(_replace_payloads(content))
    check_pickle(structure)
    array = _ArrayUnpickler(structure).load()
    if not isinstance(array, PickledArray):
        raise ValueError(f"it holds a {type(array).__name__}, and not one array")
    return array


def _replace_payloads(content: mmap.mmap) -> bytes:
    """Copy the pickle, and replace each payload by a persistent id that holds its location."""
    parts, opcodes = [], pickletools.genops(cast("IO[bytes]", content))
    for _ in range(_MAX_OPCODES):
        position = content.tell()
        code = content[position : position + 1]
        if length_format := _LENGTH_FORMATS.get(code):
            (size,) = struct.unpack_from(length_format, content, position + 1)
            start = position + 1 + struct.calcsize(length_format)
            if start + size > len(content):
                raise ValueError("it is truncated")
            if size >= _MIN_PAYLOAD_BYTES:
                is_utf8 = code in (pickle.BINUNICODE, pickle.BINUNICODE8)
                parts.append(pickle.PERSID + b"%d %d %d\n" % (start, size, is_utf8))
                content.seek(start + size)
                continue
        next(opcodes)
        if code != pickle.FRAME:  # its length would count the payload
            parts.append(content[position : content.tell()])
        if code == pickle.STOP:
            return b"".join(parts)
    raise ValueError(f"its pickle has over {_MAX_OPCODES} opcodes, too many for one array")
