"""Finds the files that a table names. The table was often written on another machine."""

import collections
import functools
import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from bach_jax.cohorts.labels import normalize_label
from bach_jax.core.errors import InputError
from bach_jax.io.image_files import SUFFIXES
from bach_jax.io.listing import list_files


def normalize_file_name(name: str) -> str:
    """Windows and macOS ignore case and the encoding of accents."""
    return unicodedata.normalize("NFC", name).casefold()


def strip_float_suffix(name: str) -> str:
    """pandas writes the id 7001 as 7001.0 if its column has a missing value."""
    return re.sub(r"^(\d+)\.0+$", r"\1", name)


class FileFinder:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._list_entries = functools.cache(_list_entries)

    def find(self, cell: str, label: str = "") -> Path:
        """Return the path in `cell`, or if that is absent, the only file that matches it.

        Every suffix of an absolute path is tried. A file name may be in any subdirectory, and may
        lack an image's suffix.
        """
        if os.path.isfile(literal := self.directory / cell):  # noqa: PTH113 (it never raises)
            return literal
        parts = PurePosixPath(cell).parts
        starts = range(1, len(parts)) if re.match(r"/|[A-Za-z]:/", cell) else [0]
        *directories, name = parts or ("",)
        return (
            next(filter(None, (self._resolve(parts[start:]) for start in starts)), None)
            or self._search(directories, name, label)
            or self._search(directories, strip_float_suffix(name), label)
            or literal
        )

    def _resolve(self, parts: Sequence[str]) -> Path | None:
        """Follow `parts` from `directory`, comparing normalized names."""
        path = self.directory
        for part in map(normalize_file_name, parts):
            names = [part] if part == ".." else self._list_entries(path).get(part, [])
            if len(names) != 1:
                return None
            path /= names[0]
        return path if path.is_file() else None

    def _search(self, directories: Sequence[str], name: str, label: str) -> Path | None:
        """Find `name` at any depth, in a directory whose path ends with `directories`."""
        tail = normalize_file_name("/".join(["", *directories, ""]))
        class_key = normalize_label(label)
        paths = self._paths_by_name.get(normalize_file_name(name), [])
        paths = [p for p in paths if normalize_file_name(f"{p.parent.as_posix()}/").endswith(tail)]
        paths = [p for p in paths if normalize_label(p.parent.name) == class_key] or paths
        if len(paths) > 1:
            raise InputError(
                f"'{'/'.join([*directories, name])}' in the table could be {paths[0]} or "
                f"{paths[1]}. Write its directory and its suffix."
            )
        return paths[0] if paths else None

    @functools.cached_property
    def _paths_by_name(self) -> dict[str, list[Path]]:
        paths = collections.defaultdict(list)
        for path in map(self.directory.joinpath, list_files(self.directory, skip_unreadable=True)):
            names = {path.name}
            if path.suffix.lower() in SUFFIXES:
                names |= {path.stem, path.stem.removesuffix(".ome")}
            for name in names:
                paths[normalize_file_name(name)].append(path)
        return paths


def _list_entries(directory: Path) -> dict[str, list[str]]:
    """Return the names in `directory`, by normalized name."""
    names: dict[str, list[str]] = {}
    for path in directory.iterdir() if directory.is_dir() else ():
        names.setdefault(normalize_file_name(path.name), []).append(path.name)
    return names
