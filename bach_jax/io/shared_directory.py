"""Atomic writes to a directory that jobs on many hosts share, and cleanup after killed ones.

Each write has its own temporary directory, locked while the writer lives. Where locks do not reach
other hosts, cleanup may remove a live job's directory, and that job then writes its file again.
"""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

_PREFIX = ".draft-"
_CONTENTS = {"lock", "file", ".draft-file"}
_MAX_ATTEMPTS = 10


def write_atomically(path: Path, write: Callable[[Path], None]) -> None:
    """Call `write` with a temporary path, and rename the complete file to `path`."""
    for attempt in range(1, _MAX_ATTEMPTS + 1):
        with _create_temporary_directory(path.parent) as directory:
            try:
                with (directory / "lock").open("wb") as lock:
                    _try_lock(lock)
                    write(temporary_path := directory / "file")
                    with temporary_path.open("rb+") as file:
                        os.fsync(file.fileno())
                    temporary_path.replace(path)
                return
            except OSError:
                if directory.exists() or attempt == _MAX_ATTEMPTS:
                    raise


def check_is_writable(directory: Path) -> None:
    """Create `directory` if necessary. Raise OSError if it cannot be written."""
    with _create_temporary_directory(directory):
        pass


def remove_abandoned_directories(root: Path) -> None:
    """Remove the temporary directories that killed writers left below `root`."""
    for directory in list(root.rglob(f"{_PREFIX}*/")):
        with contextlib.suppress(OSError):  # its writer has finished, or it is another user's
            if directory.is_symlink() or {path.name for path in directory.iterdir()} - _CONTENTS:
                continue
            with (directory / "lock").open("ab") as lock:
                is_abandoned = _try_lock(lock)
            if is_abandoned:  # renamed first, so that a live writer sees all of it disappear
                shutil.rmtree(directory.rename(directory.with_name(f"{directory.name}-")))


@contextlib.contextmanager
def _create_temporary_directory(parent: Path) -> Iterator[Path]:
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(
        prefix=_PREFIX, dir=parent, ignore_cleanup_errors=True
    ) as name:
        yield Path(name)


def _try_lock(file: IO[bytes]) -> bool:
    """Return False only if another writer holds the lock. Some file systems have no locks."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True
