"""Splits and merges trees of Flax variables."""

import hashlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt
from flax.traverse_util import flatten_dict, unflatten_dict

Variables = dict[str, Any]  # as in variables["params"]["encoder"]["layer1.0"]["conv1"]["kernel"]
VariablePath = tuple[str, ...]

_ALIGNMENT = 64  # bytes


def merge_variables(*trees: Variables) -> Variables:
    """Merge `trees`. If a variable is in several, the last value is kept."""
    flat = {}
    for tree in trees:
        flat.update(flatten_dict(tree))
    return unflatten_dict(flat)


def split_variables(
    variables: Variables, predicate: Callable[[VariablePath], bool]
) -> tuple[Variables, Variables]:
    """Return the variables whose paths satisfy `predicate`, and the remaining ones."""
    flat = flatten_dict(variables)
    selected = {path: array for path, array in flat.items() if predicate(path)}
    remaining = {path: array for path, array in flat.items() if path not in selected}
    return unflatten_dict(selected), unflatten_dict(remaining)


def hash_variables(variables: Variables) -> str:
    hasher = hashlib.sha256()
    for _, array in sorted(flatten_dict(variables).items()):
        hasher.update(np.ascontiguousarray(array).data)
    return hasher.hexdigest()[:32]


def copy_aligned(array: np.ndarray, dtype: npt.DTypeLike) -> np.ndarray:
    """Return a C-contiguous copy that JAX's CPU backend can use without copying it again."""
    byte_count = math.prod(array.shape) * np.dtype(dtype).itemsize
    buffer = np.empty(byte_count + _ALIGNMENT, np.uint8)
    offset = -buffer.ctypes.data % _ALIGNMENT
    copy = np.ndarray(array.shape, dtype, buffer, offset)
    copy[...] = array
    return copy
