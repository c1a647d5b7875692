"""An output directory, in which a command replaces only the files that the same job wrote.

Files are written to a hidden staging directory, recorded in a journal, and then moved to their
final paths. The journal therefore lists every output file, even after the process is killed.
"""

import collections
import json
import shutil
import tempfile
import threading
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from bach_jax.core.errors import InputError
from bach_jax.core.files import compute_file_hash, lock_directory, replace_atomically
from bach_jax.io.journal import JournalEntry, get_journal_path, read_journal
from bach_jax.runs.run import is_run


class OutputDirectory:
    """Each file belongs to one `source`: the input it was computed from, or None for all inputs."""

    def __init__(self, path: Path, command: str, job: str) -> None:
        self.path, self._job = path, job
        self._journal_path = get_journal_path(path, command)
        self._journal_lock = threading.Lock()
        self._staging_directory = path / ".bach-jax-staging"
        entries = read_journal(path, command)
        if conflict := next((entry for entry in entries if entry.job != job), None):
            raise InputError(
                f"{path} contains results of `{command}` with another run, cohort or reference, "
                f"such as {conflict.file}. Choose another --out, or delete them."
            )
        # Entries by source and file. After a kill, the file on disk may match an older entry.
        self._entries: dict[str, dict[str, list[JournalEntry]]] = collections.defaultdict(dict)
        self._source_by_file: dict[str, str] = {}
        unmodified = {entry.file: entry for entry in entries if self._is_unmodified(entry)}
        entries = [entry for entry in entries if unmodified.get(entry.file, entry) is entry]
        for entry in entries:
            self._index_entry(entry)
        if self._journal_path.exists():
            with replace_atomically(self._journal_path) as temporary_path:
                temporary_path.write_text("".join(json.dumps(entry) + "\n" for entry in entries))

    def check_writable(self, paths: Iterable[Path], source: Path | None = None) -> None:
        """Raises InputError if a path exists and is not an unedited output of `source`."""
        key = _get_source_key(source)
        for path in paths:
            file = path.relative_to(self.path).as_posix()
            if not path.exists(follow_symlinks=False) or self._is_owned(file, key):
                continue
            if (owner := self._source_by_file.get(file, "")) not in ("", key):
                raise InputError(
                    f"{path} holds the results of {owner}, which those of {source} would replace. "
                    "Choose another --out, or pass the directory that contains both inputs."
                )
            raise InputError(
                f"{path} would be lost: this command did not write it, or it has been edited "
                "since. Move it, or write to another directory."
            )

    @contextmanager
    def stage_files(self, source: Path | None = None) -> Iterator[Path]:
        """Yields an empty directory, whose files replace all outputs of `source` on exit."""
        self._staging_directory.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self._staging_directory) as name:
            yield (directory := Path(name))
            paths = sorted(filter(Path.is_file, directory.rglob("*")))
            files = [path.relative_to(directory).as_posix() for path in paths]
            self.check_writable((self.path / file for file in files), source)
            self.discard(source, keep=files)
            for path, file in zip(paths, files, strict=True):
                self._append_entry(path, file, _get_source_key(source))
                (self.path / file).parent.mkdir(parents=True, exist_ok=True)
                path.replace(self.path / file)

    def discard(self, source: Path | None, keep: Collection[str] = ()) -> None:
        """Deletes the outputs of `source`, except those in `keep` and any that were edited."""
        key = _get_source_key(source)
        for file in self._entries[key].keys() - keep:
            if self._is_owned(file, key):
                (self.path / file).unlink()
            del self._entries[key][file]

    def adopt(self, files: Iterable[str]) -> None:
        """Records existing `files` as outputs of this job, if it has no journal yet."""
        if not self._journal_path.exists():
            for file in files:
                if (self.path / file).is_file():
                    self._append_entry(self.path / file, file, "")

    def get_sources(self) -> list[Path]:
        """Returns the inputs that have output files."""
        return [Path(key) for key, files in self._entries.items() if key and files]

    def get_files(self, source: Path) -> list[Path]:
        return [self.path / file for file in self._entries[_get_source_key(source)]]

    def close(self) -> None:
        shutil.rmtree(self._staging_directory, ignore_errors=True)

    def _append_entry(self, path: Path, file: str, source_key: str) -> None:
        stat, digest = path.stat(), compute_file_hash(path, "sha256")
        entry = JournalEntry(file, source_key, self._job, stat.st_size, stat.st_mtime_ns, digest)
        with self._journal_lock, self._journal_path.open("a") as journal:
            journal.write(json.dumps(entry) + "\n")
            self._index_entry(entry)

    def _index_entry(self, entry: JournalEntry) -> None:
        if (owner := self._source_by_file.get(entry.file, entry.source)) != entry.source:
            self._entries[owner].pop(entry.file, None)
        self._source_by_file[entry.file] = entry.source
        self._entries[entry.source].setdefault(entry.file, []).append(entry)

    def _is_unmodified(self, entry: JournalEntry) -> bool:
        stat = (self.path / entry.file).stat()
        return (stat.st_size, stat.st_mtime_ns) == (entry.size, entry.mtime_ns)

    def _is_owned(self, file: str, source_key: str) -> bool:
        path, entries = self.path / file, self._entries[source_key].get(file, [])
        if not (entries and path.is_file()):
            return False
        if any(map(self._is_unmodified, reversed(entries))):
            return True
        # A copy of the directory has the same contents with new modification times.
        return compute_file_hash(path, "sha256") in {entry.sha256 for entry in entries}


def get_source_path(path: Path) -> Path:
    """Resolves the parent directory only, so that a symlink to a file is a separate input."""
    return path.parent.resolve() / path.name


def _get_source_key(source: Path | None) -> str:
    return str(get_source_path(source)) if source else ""


@contextmanager
def open_output_directory(path: Path, command: str, job: str = "") -> Iterator[OutputDirectory]:
    """Locks `path`. Call this before any computation, so that an unusable path fails early.

    `job` is a hash of everything that must match for earlier results to be replaced or extended.
    """
    if is_run(path):
        raise InputError(
            f"--out {path} is a run directory, whose results would be replaced. Choose another."
        )
    with lock_directory(path, "--out"), closing(OutputDirectory(path, command, job)) as outputs:
        yield outputs
