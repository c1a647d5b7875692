"""Reads torch's `.pth` files without torch, and without running anything that they name."""

import collections
import dataclasses
import io
import math
import mmap
import pickle
import struct
import zipfile
from pathlib import Path
from typing import IO, Any, cast

import jax.numpy as jnp
import numpy as np

from bach_jax.models.pretrained.pickle_guard import check_pickle

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_DTYPES: dict[str, np.dtype] = {
    "FloatStorage": np.dtype("<f4"),
    "DoubleStorage": np.dtype("<f8"),
    "HalfStorage": np.dtype("<f2"),
    "BFloat16Storage": np.dtype(jnp.bfloat16),
    "LongStorage": np.dtype("<i8"),
}


@dataclasses.dataclass(frozen=True)
class Tensor:
    storage: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def view(self, values: np.ndarray) -> np.ndarray:
        numbers = (self.offset, *self.shape, *self.strides)
        if len(numbers) > 20 or not all(type(n) is int and 0 <= n < 2**63 for n in numbers):
            raise ValueError("a tensor has an invalid shape, offset or stride")
        if math.prod(self.shape) > values.size:
            raise ValueError("a tensor is larger than its data")
        size = values.itemsize
        # This constructor, unlike as_strided, rejects a view that exceeds its buffer.
        strides = [stride * size for stride in self.strides]
        return np.ndarray(
            self.shape, values.dtype, values.view(np.uint8), self.offset * size, strides
        )


class TensorUnpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        check_pickle(file)
        super().__init__(file)
        self.dtypes: dict[str, np.dtype] = {}

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return collections.OrderedDict
            case "torch._utils", "_rebuild_tensor_v2" | "_rebuild_tensor":
                return lambda *fields: Tensor(*fields[:4])
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch", _ if name in _DTYPES:
                return name
        raise pickle.UnpicklingError(f"it holds a {module}.{name}, and only tensors are loaded")

    def persistent_load(self, pid: Any) -> str:
        _, kind, key, *_ = pid
        if not isinstance(key, str):
            raise ValueError("a tensor's data has no name")
        self.dtypes[key] = _DTYPES[kind]
        return key


def read_pth(path: Path) -> dict[str, np.ndarray]:
    """Read a saved `state_dict`, in the zip format or the legacy format before torch 1.6."""
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK"
        file.seek(0)
        state, storages = _read_zip(file) if is_zip else _read_legacy(file)
    state = state.get("state_dict", state)
    if not all(isinstance(name, str) for name in state):
        raise ValueError("its entries have no names")
    if invalid_names := [name for name, value in state.items() if not isinstance(value, Tensor)]:
        raise ValueError(f"its entry {invalid_names[0][:100]!r} is not a tensor")
    tensors = {name: tensor.view(storages[tensor.storage]) for name, tensor in state.items()}
    # Views take no memory until they are converted, so check their total size now.
    if sum(t.nbytes for t in tensors.values()) > 10 * sum(s.nbytes for s in storages.values()):
        raise ValueError("its tensors are over ten times the size of their storage")
    return tensors


def _read_zip(file: IO[bytes]) -> tuple[Any, dict[str, np.ndarray]]:
    with zipfile.ZipFile(file) as archive:
        if sum(member.file_size for member in archive.infolist()) > 10 * file.seek(0, io.SEEK_END):
            raise ValueError("it decompresses to over ten times its size")
        root = archive.namelist()[0].split("/")[0]
        unpickler = TensorUnpickler(io.BytesIO(archive.read(f"{root}/data.pkl")))
        state = unpickler.load()
        return state, {
            key: np.frombuffer(archive.read(f"{root}/data/{key}"), dtype)
            for key, dtype in unpickler.dtypes.items()
        }


def skip_legacy_preamble(file: IO[bytes]) -> int:
    """Return the byte offset of the saved object in the format before torch 1.6."""
    magic, _version, _system = (TensorUnpickler(file).load() for _ in range(3))
    if magic != _LEGACY_MAGIC:
        raise ValueError("torch did not write it")
    return file.tell()


def _read_legacy(file: IO[bytes]) -> tuple[Any, dict[str, np.ndarray]]:
    # With a memory map, a corrupt length cannot make `read` allocate more than the file size.
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        header = cast("IO[bytes]", content)
        skip_legacy_preamble(header)
        unpickler = TensorUnpickler(header)
        state, keys = unpickler.load(), TensorUnpickler(header).load()
        file_size = len(content)
        file.seek(content.tell())
    storages = {}
    for key in keys:
        dtype = unpickler.dtypes[key]
        (count,) = struct.unpack("<Q", file.read(8))
        if count * dtype.itemsize > file_size - file.tell():
            raise ValueError("it is truncated")
        storages[key] = np.frombuffer(file.read(count * dtype.itemsize), dtype)
    return state, storages
