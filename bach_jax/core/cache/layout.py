"""The cache's location, and which files in it belong to this package.

BACH_JAX_CACHE may name a directory that also holds the user's files, even under `features/` or
`weights/`. Only paths that match `SECTIONS` are ever counted, deleted or made private.
"""

import contextlib
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

PRIVATE_MODE = 0o700
PIN_DIRECTORY = ".bach-jax-pins"

_HASH = "[0-9a-f]{16}"
_LOCK = r"\.lock(\.lease)?"


class Section(NamedTuple):
    """One type of cached data. An entry is a directory that a command uses as a unit."""

    description: str
    entry_pattern: str  # relative to the cache root
    file_pattern: str  # relative to the entry
    is_download: bool = False  # public data, which an offline machine cannot restore
    is_optional: bool = False  # a reader recomputes any file that is missing


SECTIONS = (
    Section(
        "BACH archive",
        "downloads",
        rf"ICIAR2018_BACH_Challenge\.zip(\.part|{_LOCK})?",
        is_download=True,
    ),
    Section("BACH dataset", f"bach-{_HASH}", rf"{_LOCK}|bach/.+"),
    Section(
        "pretrained weights",
        "weights",
        rf"[\w-]+-[0-9a-f]{{8}}\.pth(\.part|{_LOCK})?",
        is_download=True,
    ),
    Section(
        "prepared images",
        f"prepared/{_HASH}",
        rf"{_LOCK}|[0-9a-f]+\.array_record"
        rf"|({_HASH}/)?[0-9a-f]+/(whole-{_HASH}|(photos|downloads)/.+)",  # of earlier releases
    ),
    Section("features", f"features/{_HASH}", rf"{_LOCK}|(\.draft-)?{_HASH}(\.\w+)?\.npy"),
    Section("dense maps", f"maps/{_HASH}", rf"{_HASH}(\.\w+)?\.npy", is_optional=True),
    Section("explorer indexes", f"explorer/{_HASH}", rf"{_LOCK}|(\.draft-)?{_HASH}\.(index|npy)"),
    Section(
        "synthetic images",
        f"synthetic-{_HASH}",
        rf"{_LOCK}|(\.draft-)?synthetic\.csv|\w+/synthetic_[\w-]+\.png",
    ),
    Section(
        "compiled code",
        "compiled",
        r"\.lockfile|\.verified|.+-[0-9a-f]{64}-(cache|atime)|xla_gpu_\w+(/.+)?",
    ),
)
_PARENT_NAMES = ("prepared", "features", "maps", "explorer")


class CachedFile(NamedTuple):
    path: str
    size: int
    modified_time: float


def get_cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "bach_jax"
    return Path(os.environ.get("BACH_JAX_CACHE") or default).expanduser().absolute()


def find_section(entry_name: str) -> Section | None:
    return next((s for s in SECTIONS if re.fullmatch(s.entry_pattern, entry_name)), None)


def list_entries(root: Path) -> Iterator[tuple[str, Section]]:
    """Yield each entry's path relative to `root`, with its section."""
    for parent in (root, *(root / name for name in _PARENT_NAMES)):
        for path in parent.glob("*/"):
            name = path.relative_to(root).as_posix()
            if section := find_section(name):
                yield name, section


def list_files(directory: Path, section: Section) -> list[CachedFile]:
    """List the regular files that this package wrote in one entry. Links are not followed."""
    pattern, files = re.compile(section.file_pattern), []
    for parent, subdirectories, names in os.walk(directory):
        prefix = "".join(f"{part}/" for part in Path(parent).relative_to(directory).parts)
        if section.is_download:
            subdirectories.clear()
            # Users keep files of the same names. Only `download` leaves a lock file beside them.
            stems = tuple(name.removesuffix(".lock") for name in names if name.endswith(".lock"))
            names = [name for name in names if name.startswith(stems)]
        for name in names:
            if pattern.fullmatch(prefix + name):
                path = f"{parent}/{name}"
                with contextlib.suppress(FileNotFoundError):  # deleted by another process
                    status = os.lstat(path)
                    if stat.S_ISREG(status.st_mode):
                        files.append(CachedFile(path, status.st_size, status.st_mtime))
    return files


def restrict_permissions(root: Path) -> None:
    """Make every entry private, and each parent directory that holds nothing but entries."""
    owned_names = {PIN_DIRECTORY}
    for name, section in list_entries(root):
        # An entry with a plain name, such as `weights`, may be the user's own directory.
        if re.search(_HASH, name) or _has_only_cached_files(root / name, section):
            owned_names.add(name)
    for parent_name in (*_PARENT_NAMES, ""):
        children = [p.relative_to(root).as_posix() for p in (root / parent_name).glob("*")]
        # Release 0.4.0 kept the lock of `prepared/<hash>` beside it.
        if all(child.removesuffix(".lock") in owned_names for child in children):
            owned_names.add(parent_name)
    for name in owned_names:
        with contextlib.suppress(OSError):  # absent, read-only, or another user's
            make_private(root / name)


def make_private(directory: Path) -> None:
    if (mode := stat.S_IMODE(directory.stat().st_mode)) & ~PRIVATE_MODE:
        directory.chmod(mode & PRIVATE_MODE)


def _has_only_cached_files(directory: Path, section: Section) -> bool:
    if section.is_download:
        return len(list_files(directory, section)) == len(list(directory.glob("*")))
    return all(re.fullmatch(section.file_pattern, path.name) for path in directory.glob("*"))
