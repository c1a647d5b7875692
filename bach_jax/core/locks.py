"""Interprocess locks that are released when their holder dies, with or without flock."""

import errno
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

# What flock reports on Lustre mounted without `flock`, and on NFS without a lock daemon.
_UNSUPPORTED_ERRNOS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_LEASE_SECONDS = 30.0
_MAX_CLOCK_SKEW_SECONDS = 600
LEASE_SUFFIX = ".lease"


def acquire_lock(path: Path, blocking: bool = True) -> filelock.BaseFileLock:
    """Return the acquired lock. Without `blocking`, raise filelock.Timeout if it is held.

    filelock's own fallback is a marker file, which another node can never prove stale. A lease is
    renewed by its holder, so another node can take it over after `_LEASE_SECONDS` without renewal.
    """
    lock: filelock.BaseFileLock
    try:
        lock = filelock.FileLock(path, fallback_to_soft=False, thread_local=False)
        lock.acquire(blocking=blocking)
    except OSError as error:
        if error.errno not in _UNSUPPORTED_ERRNOS:
            raise
        lock = filelock.SoftFileLease(
            f"{path}{LEASE_SUFFIX}", lease_duration=_LEASE_SECONDS, thread_local=False
        )
        lock.acquire(timeout=-1 if blocking else 1.5 * _LEASE_SECONDS)
    return lock


@contextmanager
def hold_lock(path: Path, blocking: bool = True) -> Iterator[None]:
    lock = acquire_lock(path, blocking)
    try:
        yield
    finally:
        lock.release()


def is_locked(path: Path) -> bool:
    """Return whether a live process holds the lock, without waiting for a lease to expire."""
    try:
        with filelock.FileLock(path, fallback_to_soft=False, blocking=False):
            return False
    except filelock.Timeout:
        return True
    except OSError as error:
        if error.errno not in _UNSUPPORTED_ERRNOS:
            raise
    try:
        age = time.time() - Path(f"{path}{LEASE_SUFFIX}").stat().st_mtime
    except FileNotFoundError:
        return False
    return age < _LEASE_SECONDS + _MAX_CLOCK_SKEW_SECONDS
