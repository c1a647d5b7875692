"""The journal: a hidden file that lists what a command has written to an output directory."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from bach_jax.core.errors import InputError


class JournalEntry(NamedTuple):
    file: str  # relative to the output directory
    source: str  # the input that produced it, or "" if all inputs did
    job: str
    size: int
    mtime_ns: int
    sha256: str


def get_journal_path(output_directory: Path, command: str) -> Path:
    return output_directory / f".written-by-{command}.jsonl"


def read_journal(output_directory: Path, command: str) -> list[JournalEntry]:
    """Return the entries whose files still exist inside `output_directory`."""
    path = get_journal_path(output_directory, command)
    lines = path.read_text().split("\n")[:-1] if path.is_file() else []  # the last may be partial
    try:
        entries = [JournalEntry(*json.loads(line)) for line in lines]
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged. Choose another --out.") from error
    root = output_directory.resolve()
    entries = [entry for entry in entries if (root / entry.file).resolve().is_relative_to(root)]
    return [entry for entry in entries if (root / entry.file).is_file()]


def list_journal_commands(names: Iterable[str]) -> list[str]:
    """Return the commands whose journals are among the file `names`."""
    matches = (re.fullmatch(r"\.written-by-(\w+)\.jsonl", name) for name in names)
    return [match[1] for match in matches if match]
