"""Hashes, atomic writes and directory locks."""

import hashlib
import json
import os
import runpy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from bach_jax.core.errors import InputError
from bach_jax.core.locks import acquire_lock


def compute_short_hash(value: Any) -> str:
    """Hash `repr(value)` to 16 hexadecimal digits."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def compute_file_hash(path: Path, algorithm: str) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which is renamed to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".draft-{path.name}")
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def lock_directory(path: Path, option: str) -> Iterator[None]:
    """Exclude other commands from a directory. `option` names it in the error message."""
    path.mkdir(parents=True, exist_ok=True)
    try:
        lock = acquire_lock(path / ".lock", blocking=False)
    except filelock.Timeout as error:
        raise InputError(
            f"Another command is writing to {path}. Wait, or choose another {option}."
        ) from error
    try:
        yield
    finally:
        lock.release()


def write_json(path: Path, value: Any) -> None:
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(value, indent=1, allow_nan=False) + "\n")


def run_python_file(path: Path) -> dict[str, Any]:
    """Run a user's Python file, with its directory on `sys.path`, and return its globals."""
    directory = str(path.parent.absolute())
    sys.path.append(directory)
    try:
        return runpy.run_path(str(path))
    finally:
        sys.path.remove(directory)
