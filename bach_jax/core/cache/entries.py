"""Opens cache entries for reading and writing."""

import atexit
import contextlib
import functools
import logging
import os
import weakref
from collections.abc import Iterator
from pathlib import Path

from bach_jax.core.cache import layout
from bach_jax.core.cache.eviction import evict_items, get_size_limit
from bach_jax.core.cache.pins import pin_entry
from bach_jax.core.errors import InputError

_EVICTION_INTERVAL = 0.05  # the fraction of the size limit that is written between evictions


class _Cache:
    """One process's state for one cache root."""

    def __init__(self, root: Path) -> None:
        self.root, self.size_limit = root, get_size_limit()
        self.pins: dict[weakref.finalize, str] = {}
        self.written_bytes = 0
        root.mkdir(layout.PRIVATE_MODE, parents=True, exist_ok=True)
        layout.restrict_permissions(root)
        atexit.register(self.close)

    def evict(self) -> None:
        self.written_bytes = 0
        with contextlib.suppress(OSError):  # a read-only cache
            evicted = evict_items(self.root, self.size_limit)
            if {item.entry_name for item in evicted} & set(self.pins.values()):
                self._log_limit()

    def close(self) -> None:
        for release_pin in list(self.pins):
            release_pin()
        self.evict()

    @functools.cache  # noqa: B019 - once for each cache, which lives as long as the process
    def _log_limit(self) -> None:
        logging.getLogger(__name__).info(
            "This command's data exceeds the cache limit of %g GB, so some will be computed or "
            "downloaded again. Raise BACH_JAX_CACHE_GB to keep it.",
            self.size_limit / 1e9,
        )


_open_cache = functools.cache(_Cache)


class CacheEntry:
    """A private directory in the cache. It is pinned for as long as this object is referenced."""

    def __init__(self, name: str) -> None:
        """`name` matches one of `layout.SECTIONS`. Raise OSError if the cache is not writable."""
        section = layout.find_section(name)
        assert section, name
        root = layout.get_cache_root()
        self.path = root / name
        self._cache = _open_cache(root)
        root.mkdir(layout.PRIVATE_MODE, parents=True, exist_ok=True)  # a user may have deleted it
        self._cache.pins[weakref.finalize(self, pin_entry(root, name))] = name
        self.path.parent.mkdir(layout.PRIVATE_MODE, exist_ok=True)
        self.path.mkdir(layout.PRIVATE_MODE, exist_ok=True)
        if not name.isalpha():
            layout.make_private(self.path)  # fails if another user owns it
        os.utime(self.path)

    def record_write(self, byte_count: int) -> None:
        """Evict periodically, so that the limit also holds during a long command."""
        self._cache.written_bytes += byte_count
        if self._cache.written_bytes > _EVICTION_INTERVAL * self._cache.size_limit:
            self._cache.evict()


def pin_directory(name: str) -> Path:
    """Return the directory of an entry, which stays pinned until the process exits."""
    root = layout.get_cache_root()
    if (root, name) not in _process_entries or not (root / name).is_dir():
        _process_entries[root, name] = CacheEntry(name)
    return root / name


_process_entries: dict[tuple[Path, str], CacheEntry] = {}


def get_download_path(entry_name: str, url: str) -> Path:
    """Return the cache path for `url`. An existing file is usable in a read-only cache too."""
    path = layout.get_cache_root() / entry_name / url.rsplit("/", 1)[1]
    try:
        pin_directory(entry_name)
    except OSError:
        if not path.exists():
            raise
    return path


@contextlib.contextmanager
def explain_write_errors() -> Iterator[None]:
    """For commands that cannot continue without the cache."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot write the cache in {layout.get_cache_root()} ({error}). Free space with "
            "`bach-jax cache --clear`, or set BACH_JAX_CACHE to a directory of your own on a "
            "larger disk."
        ) from error
