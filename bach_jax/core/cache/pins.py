"""Pins, which protect a cache entry from eviction while any process uses it.

A pin is a lock on a file with a unique name, so the pins of a killed process are released.
"""

import contextlib
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from bach_jax.core.cache.layout import PIN_DIRECTORY, PRIVATE_MODE
from bach_jax.core.locks import LEASE_SUFFIX, acquire_lock, hold_lock, is_locked


def pin_entry(root: Path, entry_name: str) -> Callable[[], None]:
    """Return the function that releases the pin."""
    directory = root / PIN_DIRECTORY
    directory.mkdir(PRIVATE_MODE, exist_ok=True)
    path = directory / f"{entry_name.replace('/', '+')}.{uuid.uuid4().hex}.pin"
    with hold_lock(directory / ".lock"):
        lock = acquire_lock(path)

    def release_pin() -> None:
        with contextlib.suppress(OSError):
            lock.release()
            path.unlink()

    return release_pin


@contextlib.contextmanager
def freeze_pins(root: Path) -> Iterator[set[str]]:
    """Yield the names of the pinned entries. No process can add a pin until the context exits."""
    directory = root / PIN_DIRECTORY
    if not directory.is_dir():  # it is not created here, since the disk may be full
        yield set()
        return
    with hold_lock(directory / ".lock"):
        pinned_names = set()
        for path in list(directory.glob("*.pin")):
            if is_locked(path):
                pinned_names.add(path.name.partition(".")[0].replace("+", "/"))
            else:
                path.unlink(missing_ok=True)
                Path(f"{path}{LEASE_SUFFIX}").unlink(missing_ok=True)
        yield pinned_names
