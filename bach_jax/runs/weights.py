"""Variables as one safetensors file with a checksum. No function holds a second copy of them."""

import hashlib
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict

from bach_jax.core.errors import InputError
from bach_jax.core.files import replace_atomically
from bach_jax.models.variables import VariablePath, Variables, copy_aligned
from bach_jax.runs.migrations import upgrade_variable_path

_CHECKSUM_KEY = "bach_jax_sha256"


def save_variables(path: Path, variables: Variables) -> None:
    arrays = {
        name: np.asarray(a, order="C") for name, a in flatten_dict(variables, sep="/").items()
    }
    checksum = _combine_digests({name: _hash_array(array) for name, array in arrays.items()})
    # save_file writes a file with a random name, so a known directory keeps it removable.
    scratch_path = path.with_name(f".draft-{path.name}-parts") / path.name
    scratch_path.parent.mkdir(parents=True, exist_ok=True)
    try:
        safetensors.numpy.save_file(arrays, scratch_path, {_CHECKSUM_KEY: checksum})
        with replace_atomically(path) as temporary_path:
            temporary_path.touch()
            shutil.copymode(temporary_path, scratch_path)  # save_file ignores the umask
            scratch_path.replace(temporary_path)
    except safetensors.SafetensorError as error:
        raise OSError(f"Cannot write {path} ({error})") from error
    finally:
        shutil.rmtree(scratch_path.parent)


def load_variables(path: Path) -> Variables:
    return unflatten_dict({key: copy_aligned(a, a.dtype) for key, a in _read_arrays(path)})


def check_variables(path: Path) -> None:
    """Raise InputError unless the file is intact."""
    for _ in _read_arrays(path):
        pass


def contains_variables(path: Path, variables: Variables) -> bool:
    """Return whether the file has each of `variables`, with equal values."""
    expected = flatten_dict(variables)
    equal_keys = {key for key, a in _read_arrays(path) if np.array_equal(a, expected.get(key, ()))}
    return equal_keys >= expected.keys()


def _read_arrays(path: Path) -> Iterator[tuple[VariablePath, np.ndarray]]:
    """Yield one array at a time. The checksum is verified after the last."""
    digests, is_all_zero = {}, True
    try:
        # The pages of a memory map would count towards the process's memory a second time.
        with safetensors.safe_open(path, "numpy", backend="pread") as file:
            checksum = (file.metadata() or {}).get(_CHECKSUM_KEY)
            for name in file.offset_keys():
                array = file.get_tensor(name)
                digests[name], is_all_zero = _hash_array(array), is_all_zero and not array.any()
                yield upgrade_variable_path(tuple(name.split("/"))), array
    except (safetensors.SafetensorError, FileNotFoundError) as error:
        raise _create_damage_error(path, str(error)) from error
    if checksum and checksum != _combine_digests(digests):
        raise _create_damage_error(path, "its tensors do not match its checksum")
    if not checksum and digests and is_all_zero:  # formats 1 to 4 have no checksum
        raise _create_damage_error(path, "all its tensors are zero")


def _hash_array(array: np.ndarray) -> str:
    digest = hashlib.sha256(array.reshape(-1).view(np.uint8)).hexdigest()
    return f"{array.dtype.name} {list(array.shape)} {digest}"


def _combine_digests(digests: dict[str, str]) -> str:
    lines = "".join(f"{name} {digests[name]}\n" for name in sorted(digests))
    return hashlib.sha256(lines.encode()).hexdigest()


def _create_damage_error(path: Path, reason: str) -> InputError:
    return InputError(f"{path} is damaged or missing ({reason}). Copy the run directory again.")
