"""Walks a directory tree through symbolic links, and preserves the paths that the user gave."""

import collections
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

# File systems create these, and ordinary users may not read them.
_SYSTEM_DIRECTORIES = ("lost+found", "$RECYCLE.BIN", "System Volume Information")


def make_absolute(path: str | Path) -> Path:
    """Return an absolute path without `..`. Only the links before a `..` are resolved."""
    parts = Path(path).expanduser().absolute().parts
    end = max((index + 1 for index, part in enumerate(parts) if part == ".."), default=1)
    return Path(*parts[:end]).resolve().joinpath(*parts[end:])


class Directory(NamedTuple):
    relative_path: PurePosixPath
    subdirectory_names: list[str]  # remove a name to skip that subdirectory
    file_names: list[str]


@dataclasses.dataclass
class DirectoryWalker:
    """Visits each directory under `root` once, by a path without links if there is one."""

    root: Path
    errors: dict[Path, str] = dataclasses.field(default_factory=dict)  # by unreadable directory
    broken_links: list[Path] = dataclasses.field(default_factory=list)  # also in `file_names`
    # For each further path to a directory, the path by which it was visited.
    aliases: dict[Path, Path] = dataclasses.field(default_factory=dict)

    def walk(self) -> Iterator[Directory]:
        """Hidden directories are skipped."""
        real_root = self.root.resolve()
        visited: dict[Path, Path] = {}
        queue = collections.deque([(PurePosixPath(), real_root)])
        while queue:
            relative_path, real_path = queue.popleft()
            path = self.root / relative_path
            if real_path in real_root.parents:  # a link out of the tree and back into it
                continue
            if (first_path := visited.setdefault(real_path, path)) != path:
                if first_path not in path.parents:
                    self.aliases[path] = first_path
                continue
            try:
                directory, link_names = self._scan_directory(relative_path)
            except OSError as error:
                self.errors[path] = error.strerror or str(error)
                continue
            yield directory
            for name in directory.subdirectory_names:
                if name in link_names:  # after all the directories that are reached without links
                    queue.append((relative_path / name, (path / name).resolve()))
                else:
                    queue.appendleft((relative_path / name, real_path / name))

    def _scan_directory(self, relative_path: PurePosixPath) -> tuple[Directory, set[str]]:
        """The directory, and the names of its entries that are links."""
        directory, link_names = Directory(relative_path, [], []), set()
        with os.scandir(self.root / relative_path) as iterator:
            entries = sorted(iterator, key=lambda entry: entry.name)
        for entry in entries:
            if entry.is_symlink():
                link_names.add(entry.name)
            if entry.name in link_names and not Path(entry).exists():
                self.broken_links.append(Path(entry))
                directory.file_names.append(entry.name)
            elif not entry.is_dir():
                directory.file_names.append(entry.name)
            elif not entry.name.startswith(".") and entry.name not in _SYSTEM_DIRECTORIES:
                directory.subdirectory_names.append(entry.name)
        return directory, link_names
