"""Least-recently-used eviction, across all sections of the cache."""

import contextlib
import math
import os
import time
from pathlib import Path
from typing import NamedTuple

from bach_jax.core.cache.layout import CachedFile, Section, list_entries, list_files
from bach_jax.core.cache.pins import freeze_pins
from bach_jax.core.errors import InputError

MAX_UNUSED_DAYS = 30
_DEFAULT_LIMIT_GB = "50"


class CacheItem(NamedTuple):
    """The unit of eviction: a whole entry, or one file of an optional section."""

    entry_name: str
    section: Section
    files: list[CachedFile]
    last_used_time: float

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


def get_size_limit() -> float:
    """Return the limit in bytes."""
    text = os.environ.get("BACH_JAX_CACHE_GB") or _DEFAULT_LIMIT_GB
    try:
        gigabytes = float(text)
    except ValueError:
        gigabytes = math.nan
    if not gigabytes >= 0:
        raise InputError(f"BACH_JAX_CACHE_GB must be a number of gigabytes, not '{text}'.")
    return gigabytes * 1e9


def list_items(root: Path) -> list[CacheItem]:
    items = []
    for name, section in list_entries(root):
        files = list_files(root / name, section)
        if section.is_optional and files:
            items += [CacheItem(name, section, [file], file.modified_time) for file in files]
        else:
            with contextlib.suppress(FileNotFoundError):  # evicted by another process
                items.append(CacheItem(name, section, files, (root / name).stat().st_mtime))
    return items


def evict_items(root: Path, size_limit: float) -> list[CacheItem]:
    """Delete expired items, then the least recently used, until `size_limit` bytes remain.

    Downloads go last and never expire. A limit of 0 clears the cache. Return the deleted items.
    """
    items = sorted(list_items(root), key=lambda i: (i.section.is_download, i.last_used_time))
    excess = sum(item.size for item in items) - size_limit
    expiry_time = time.time() - MAX_UNUSED_DAYS * 24 * 3600
    evicted = []
    with freeze_pins(root) as pinned_names:
        # A running command keeps its optional files too, unless they alone exceed the limit.
        pinned_items = [item for item in items if item.entry_name in pinned_names]
        optional_bytes = sum(item.size for item in pinned_items if item.section.is_optional)
        for item in items:
            if item.entry_name in pinned_names:
                if not item.section.is_optional or optional_bytes <= size_limit:
                    continue
                optional_bytes -= item.size
            is_expired = item.last_used_time < expiry_time and not item.section.is_download
            if excess > 0 or is_expired or not size_limit:
                # Reverse order first deletes the completion markers, whole-* and synthetic.csv.
                for file in sorted(item.files, reverse=True):
                    Path(file.path).unlink(missing_ok=True)
                excess -= item.size
                evicted.append(item)
        for name in {item.entry_name for item in evicted} - pinned_names:
            _remove_entry_directories(root, name)
    return evicted


def _remove_entry_directories(root: Path, entry_name: str) -> None:
    """Remove those that are empty. An entry with a plain name may be the user's own directory."""
    if entry_name.isalpha():
        return
    for directory, _, _ in (root / entry_name).walk(top_down=False):
        with contextlib.suppress(OSError):
            directory.rmdir()
    (root / f"{entry_name}.lock").unlink(missing_ok=True)  # written by release 0.4.0
