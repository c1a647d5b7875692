"""Repairs JAX's persistent compilation cache."""

import contextlib
import os
import time
from compression import zstd
from pathlib import Path

_CLOCK_MARGIN_SECONDS = 2  # for file systems with coarse timestamps


def remove_truncated_executables(directory: Path) -> None:
    """JAX writes files non-atomically and never overwrites one, so a kill leaves permanent damage.

    Each file is one Zstandard frame. Only files modified since the last call are checked.
    """
    marker, start_time = directory / ".verified", time.time() - _CLOCK_MARGIN_SECONDS
    verified_time = marker.stat().st_mtime if marker.exists() else 0
    for path in directory.glob(f"*-{'[0-9a-f]' * 64}-cache"):
        with contextlib.suppress(FileNotFoundError):  # evicted by another process
            if path.stat().st_mtime >= verified_time and not _is_complete_frame(path):
                path.unlink()
    marker.touch()
    os.utime(marker, (start_time, start_time))


def _is_complete_frame(path: Path) -> bool:
    try:
        return bool(zstd.decompress(path.read_bytes()))
    except zstd.ZstdError:
        return False
