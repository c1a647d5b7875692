"""The results in an output directory of `predict`, which accumulate over several commands."""

import collections
import json
import logging
import shutil
import zipfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bach_jax.cohorts.labels import normalize_label
from bach_jax.core.errors import InputError
from bach_jax.core.files import compute_short_hash, replace_atomically
from bach_jax.io import bach
from bach_jax.io.image_files import is_feature_file
from bach_jax.reports.index_page import IndexEntry, IndexPage
from bach_jax.reports.page_files import ASSET_DIRECTORY, INDEX_FILE, LinkedFile, get_file_stamp
from bach_jax.reports.tables import Row, write_csv
from bach_jax.workflows.outputs import OutputDirectory

TABLE_FILE = "predictions.csv"
CHALLENGE_CLASSES = {normalize_label(name): index for index, name in enumerate(bach.CLASSES)}


class FileResult(NamedTuple):
    entry: IndexEntry
    embedding: np.ndarray  # [features], or empty if it was not requested
    version: str = ""  # for a slide: a hash of everything that its result depends on


class PatientResult(NamedTuple):
    row: Row  # of patients.csv
    sources: list[str]  # the files that were pooled


class ResultStore:
    """Holds everything that the tables and index.html are written from, by source path."""

    def __init__(
        self, outputs: OutputDirectory, options: Mapping[str, Any], sources: Sequence[Path]
    ) -> None:
        """Loads the earlier results that are still valid.

        `options` are the command-line options that all rows of one table must share, and `sources`
        are the inputs of the current command.
        """
        self.outputs, self._options, self._sources = outputs, options, dict.fromkeys(sources)
        self._path = outputs.path / ASSET_DIRECTORY / "results.npz"
        self.results: dict[Path, FileResult] = {}
        self.page_data: dict[str, dict[str, Any]] = {}  # by LinkedFile.key, for inputs with no page
        self.patients: dict[str, PatientResult] = {}
        self._challenge_cases: dict[Path, str] = {}
        self.has_embeddings = False
        stored_options = self._load() if self._path.exists() else options

        # Deleting the table resets it, except for slides, which are expensive to predict again.
        has_table = (outputs.path / TABLE_FILE).exists()
        if not has_table:
            self.patients, self._challenge_cases, self.has_embeddings = {}, {}, False
        self.results = {
            source: result
            for source, result in self.results.items()
            if (outputs.get_files(source) if result.entry.page else has_table)
        }
        outdated = [source for source in self.results if self._is_outdated(source, stored_options)]
        for source in outputs.get_sources():
            if source in self.results or source in self._sources:
                continue
            if not is_feature_file(source):
                raise InputError(
                    f"{outputs.path} contains files of {source} but no record of its prediction, "
                    "so its row would be lost. Pass that slide again too, or choose another --out."
                )
            outdated.append(source)
        for source in outdated:  # after the checks, so that a refused command deletes nothing
            self.discard(source)
        unchanged = set(map(str, self.results.keys() - self._sources))
        self.patients = {
            name: patient
            for name, patient in self.patients.items()
            if unchanged.issuperset(patient.sources)
        }

    def request_tables(
        self, embeddings: bool, challenge_cases: Mapping[Path, str], patients: Collection[str]
    ) -> None:
        """Adds the current command's optional tables, and checks that all can be written."""
        self.has_embeddings |= embeddings
        self._challenge_cases |= challenge_cases
        for case, count in collections.Counter(self._challenge_cases.values()).items():
            if count > 1:
                raise InputError(f"--challenge needs distinct file names, but case {case} repeats.")
        if repeated := [patient for patient in patients if patient in self.patients]:
            raise InputError(
                f"{self.outputs.path} holds a prediction for patient {repeated[0]} from other "
                f"files, such as {self.patients[repeated[0]].sources[0]}. Pass all of that "
                "patient's files together, or choose another --out."
            )
        optional = {
            "embeddings.npy": self.has_embeddings,
            "challenge.csv": self._challenge_cases,
            "patients.csv": patients or self.patients,
        }
        names = [TABLE_FILE, INDEX_FILE, *filter(optional.get, optional)]
        self.outputs.check_writable(self.outputs.path / name for name in names)

    def get_scratch_directory(self, source: Path) -> Path:
        """Returns the directory for the intermediate results of `source`."""
        return self.outputs.path / ".slides" / compute_short_hash(str(source))

    def discard(self, source: Path) -> None:
        """Removes the result of `source` and its unedited output files."""
        self.results.pop(source, None)
        self.outputs.discard(source)
        if source not in self._sources:
            shutil.rmtree(self.get_scratch_directory(source), ignore_errors=True)

    def write_tables(self, classes: Sequence[str]) -> None:
        """Writes the tables and index.html, with the current command's inputs first."""
        order = [*self._sources, *self.results]
        self.results = {source: self.results[source] for source in order if source in self.results}
        entries = [result.entry for result in self.results.values()]
        keys = [entry.input_file.key for entry in entries if not entry.page]
        page_data = {key: self.page_data[key] for key in keys}
        self._save(page_data)
        index = IndexPage(entries, classes, page_data)
        with self.outputs.stage_files() as directory:
            write_csv(directory / TABLE_FILE, [entry.row for entry in entries])
            index.write_page(directory, self.outputs.path)
            if self.patients:
                write_csv(directory / "patients.csv", [row for row, _ in self.patients.values()])
            if self.has_embeddings:
                np.save(directory / "embeddings.npy", self._stack_embeddings())
            if self._challenge_cases:
                write_csv(directory / "challenge.csv", list(self._create_challenge_rows()))
        index.write_links(self.outputs.path)

    def _stack_embeddings(self) -> np.ndarray:
        """Returns float32 [inputs, features], with NaN for inputs without an embedding."""
        embeddings = [result.embedding for result in self.results.values()]
        stacked = np.full((len(embeddings), max(map(len, embeddings))), np.nan, np.float32)
        for row, embedding in zip(stacked, embeddings, strict=True):
            row[: len(embedding)] = embedding
        return stacked

    def _create_challenge_rows(self) -> Iterator[Row]:
        for source, result in self.results.items():
            if case := self._challenge_cases.get(source):
                label = normalize_label(str(result.entry.row["prediction"]))
                yield {"case": case, "class": CHALLENGE_CLASSES[label]}

    def _is_outdated(self, source: Path, stored_options: Mapping[str, Any]) -> bool:
        """Raises InputError if the result has other options and will not be recomputed."""
        # A file that was only moved away keeps its result.
        stamp = self.results[source].entry.input_file.stamp
        is_changed = source.exists() and get_file_stamp(source) != stamp
        if source in self._sources:
            return is_changed or stored_options != self._options
        if is_changed:
            logging.getLogger(__name__).warning(
                "%s has changed, so its results are removed. Predict it again.", source
            )
            return True
        for name, value in self._options.items():
            if stored_options[name] != value:
                raise InputError(
                    f"{self.outputs.path} holds the results of {source} with {name} "
                    f"{stored_options[name]}, which cannot share a table with those of {name} "
                    f"{value}. Choose another --out, or pass that file again too."
                )
        return False

    def _save(self, page_data: Mapping[str, Any]) -> None:
        record = {
            "options": self._options,
            "results": [
                [row, str(file.path), file.stamp, page and str(page), len(embedding), version]
                for (row, file, page), embedding, version in self.results.values()
            ],
            "page_data": page_data,
            "patients": self.patients,
            "challenge_cases": {str(path): case for path, case in self._challenge_cases.items()},
            "has_embeddings": self.has_embeddings,
        }
        embeddings = [result.embedding for result in self.results.values()]
        with replace_atomically(self._path) as temporary_path:
            encoded = np.frombuffer(json.dumps(record).encode(), np.uint8)
            np.savez(temporary_path, json=encoded, values=np.hstack(embeddings, dtype=np.float32))

    def _load(self) -> Mapping[str, Any]:
        """Returns the options of the stored results."""
        try:
            with np.load(self._path) as arrays:
                record, values = json.loads(arrays["json"].tobytes()), arrays["values"]
        except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            raise InputError(f"{self._path} is damaged. Choose another --out.") from error
        for row, path, stamp, page, embedding_size, version in record["results"]:
            entry = IndexEntry(row, LinkedFile(Path(path), stamp), page and Path(page))
            embedding, values = np.split(values, [embedding_size])
            self.results[Path(path)] = FileResult(entry, embedding, version)
        self.page_data, self.has_embeddings = record["page_data"], record["has_embeddings"]
        self.patients = {name: PatientResult(*value) for name, value in record["patients"].items()}
        self._challenge_cases = {Path(p): case for p, case in record["challenge_cases"].items()}
        return record["options"]
