"""What `predict` records about its model and its slides, so that `view` can refit and map again."""

import io
import json
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from bach_jax.core.errors import InputError
from bach_jax.core.files import write_json
from bach_jax.reports.page_files import ASSET_DIRECTORY, RECORD_SUFFIX, LinkedFile, write_asset

if TYPE_CHECKING:
    from bach_jax.runs.run import Run

_MODEL_FILE = "model.json"


class ModelRecord(NamedTuple):
    path: str  # absolute, of the run or pack
    fingerprint: str
    classes: Sequence[str]
    options: dict[str, Any]  # the fields of PredictOptions that all slides share

    def write(self, output_directory: Path) -> None:
        write_json(output_directory / ASSET_DIRECTORY / _MODEL_FILE, self._asdict())

    @classmethod
    def read(cls, output_directory: Path) -> ModelRecord:
        path = output_directory / ASSET_DIRECTORY / _MODEL_FILE
        try:
            return cls(**json.loads(path.read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise _create_error(path) from error

    def open_run(self, path: Path | None = None) -> Run:
        """Raises InputError unless the run at `path`, or the recorded one, can be refitted."""
        from bach_jax.runs.run import Run  # imports Flax, which `view` does not need to start

        remedy = "Start `bach-jax view` again with --run and the path of that model."
        if not (path or Path(self.path).exists()):
            raise InputError(f"Its model, {self.path}, has been moved or deleted. {remedy}")
        run = Run.open(path or self.path, self.options["step"])
        if run.compute_fingerprint() != self.fingerprint:
            raise InputError(f"{run.path} is not the model that made these predictions. {remedy}")
        run.settings.require("refit")
        return run


class SlideRecord(NamedTuple):
    """The input of one page: a slide, or one core of it. Lengths are in level-0 pixels."""

    key: str  # of the page
    path: str  # absolute
    stamp: Sequence[int]
    page: str  # relative to the output directory
    scale: Sequence[Any]  # the fields of Scale
    masks: str | None  # absolute
    exclude_tiles: Sequence[str]
    box: Sequence[int]  # the page's left, top, width and height in the scanned area
    cell_size: float
    core: Sequence[Any] | None  # the first two fields of its Annotations

    @property
    def file(self) -> LinkedFile:
        return LinkedFile(Path(self.path), list(self.stamp))

    def write(self, output_directory: Path, centers: np.ndarray) -> None:
        """`centers` [windows, 2] are those of the map's cells, relative to `box`."""
        record = json.dumps(self._asdict(), default=np.ndarray.tolist).encode()
        np.savez(content := io.BytesIO(), json=np.frombuffer(record, np.uint8), centers=centers)
        write_asset(output_directory, self.key + RECORD_SUFFIX, content.getvalue())

    @classmethod
    def read(cls, output_directory: Path, key: str) -> SlideRecord:
        return cls(**json.loads(_read_array(output_directory, key, "json").tobytes()))

    def read_centers(self, output_directory: Path) -> np.ndarray:
        return _read_array(output_directory, self.key, "centers")


def get_record_path(output_directory: Path, key: str) -> Path:
    return output_directory / ASSET_DIRECTORY / (key + RECORD_SUFFIX)


def _read_array(output_directory: Path, key: str, name: str) -> np.ndarray:
    path = get_record_path(output_directory, key)
    try:
        with path.open("rb") as file, np.load(file) as arrays:
            return arrays[name]
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise _create_error(path) from error


def _create_error(path: Path) -> InputError:
    return InputError(f"{path} is missing or damaged. Delete it, and run `bach-jax predict` again.")
