"""The data behind `bach-jax explore`: maps, separation scores, nearest neighbors and exports."""

import functools
import io
import logging
import operator
import re
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from bach_jax.cohorts.feature_table import Column, read_feature_table
from bach_jax.cohorts.patients import assign_patient_groups, merge_groups
from bach_jax.core import progress
from bach_jax.core.cache.entries import explain_write_errors
from bach_jax.core.errors import ErrorCollector, InputError, format_list, format_names
from bach_jax.core.files import compute_short_hash, replace_atomically
from bach_jax.core.locks import hold_lock
from bach_jax.core.prefetch import prefetch_map
from bach_jax.features import projection
from bach_jax.features.bag_dataset import FeatureKind
from bach_jax.features.bag_files import BagFile, open_bag
from bach_jax.features.neighbor_index import NeighborIndex, normalize_rows
from bach_jax.io.directories import make_absolute
from bach_jax.io.listing import list_files, select_feature_files
from bach_jax.reports.separation_text import describe_separation
from bach_jax.reports.tables import write_csv
from bach_jax.stats.separation import Separation, measure_separation
from bach_jax.workflows.tile_images import TileImages, find_images, open_tile_images

_log = logging.getLogger(__name__)

SCOPES = ("other_slides", "other_patients", "all")
MAX_SAMPLE_SIZE, MAX_EXPORTED_IMAGES = 50_000, 2000
MAX_SCORED_SLIDES, _MAX_SCORED_COLUMNS = 2000, 200
_EXPORTED_IMAGE_SIZE = 1024
_MEASURES = ("map_x", "map_y", "similarity")
_RESERVED_NAMES = ("slide", "patient", "tile", "x", "y", "image", "image_error", *_MEASURES)


class Explorer:
    """A directory of feature files. Each table has the columns `slide` and the user's."""

    def __init__(
        self,
        features: str | Path,
        table: Path | None = None,
        slides: Path | None = None,
        clinical: Path | None = None,
        patient: str | None = None,
        target: str | None = None,
        sample: int = 5000,
        seed: int = 0,
    ) -> None:
        if not 1 <= sample <= MAX_SAMPLE_SIZE:
            raise InputError(f"--sample must be from 1 to {MAX_SAMPLE_SIZE:,}, not {sample}.")
        if not 0 <= seed < 2**32:
            raise InputError(f"--seed must be from 0 to {2**32 - 1}, not {seed}.")
        self.directory, self.sample_size, self.seed = make_absolute(features), sample, seed
        self.errors = ErrorCollector()
        files = _open_files(self.directory, self.errors)
        self.kind = FeatureKind.from_majority(files)

        table, slides, clinical = (
            make_absolute(x) if x else None for x in (table, slides, clinical)
        )

        def read_inputs() -> None:
            names = [file.path.relative_to(self.directory).as_posix() for file in files]
            self._table = read_feature_table(
                self.directory, names, table, clinical, patient, target
            )
            self.image_paths = find_images(self.directory, files, self._table, slides)

        read_inputs()  # before indexing, so that a mistake in an option is reported at once
        self.index = NeighborIndex(self.directory, files)
        self.errors += self.index.errors
        _check_any_usable(self.directory, self.index.files, self.errors)
        if self.index.errors:
            files = self.index.files
            read_inputs()
        if self.errors:
            _log.warning("Left out %d feature files:%s", len(self.errors), format_list(self.errors))

        samples = self._table.samples
        stems = [PurePosixPath(sample.file).stem for sample in samples]
        self.names = stems if len(set(stems)) == len(stems) else [s.file for s in samples]
        self.label_name = self._table.label_name
        self.has_patients = all(sample.patient_source for sample in samples)
        self.columns = [
            Column(f"{c.name} (table)", c.cells) if c.name in _RESERVED_NAMES else c
            for c in self._table.columns
        ]
        self.columns += [
            Column("patient", [sample.patient for sample in samples], is_id=True),
            Column("slide", self.names, is_id=True),
        ]
        self.columns = [column for column in self.columns if any(column.cells)]
        # Copies of one file count as one patient.
        first_indices: dict[bytes, int] = {}
        pairs = [
            (first_indices.setdefault(x.tobytes(), i), i) for i, x in enumerate(self.index.means)
        ]
        groups = merge_groups(assign_patient_groups(samples, 1), pairs)
        self._patients = np.unique(groups, return_inverse=True)[1]
        self._map_locks = {"slides": threading.Lock(), "tiles": threading.Lock()}

    def compute_slide_map(self) -> pd.DataFrame:
        """Return one row for each slide, with `map_x` and `map_y` from its mean feature."""
        map_x, map_y = self.project_slides().T
        return self.create_table(np.arange(len(self.names)), map_x=map_x, map_y=map_y)

    def compute_tile_map(self) -> pd.DataFrame:
        """Return one row for each sampled tile, with `map_x` and `map_y`."""
        map_x, map_y = self.project_tiles().T
        locations = self.index.locate_tiles(self.sampled_tile_ids)
        return self.create_table(*locations, map_x=map_x, map_y=map_y)

    def compute_separation(self) -> pd.DataFrame:
        """Return each column's `score`, `standard_error` and `patient_count`, highest first."""
        scores = self.separation_scores
        return pd.DataFrame(list(scores.values()), list(scores), list(Separation._fields))

    def describe_separation(self) -> str:
        batch_names = [column.name for column in self.columns if column.is_batch]
        sentence = describe_separation(self.separation_scores, self.label_name, batch_names)
        if self.separation_scores and not self.has_patients:
            sentence += " Some patients are unknown: any with several slides inflate the scores."
        return sentence

    def find_neighbors(
        self, slide: str, tile: int, count: int = 24, scope: str = "other_slides"
    ) -> pd.DataFrame:
        """Return the tiles nearest to row `tile` of a slide's file, by cosine `similarity`."""
        tile_ids, similarities = self.search(self._get_index(slide, tile), tile, count, scope)
        return self.create_table(*self.index.locate_tiles(tile_ids), similarity=similarities)

    def read_tile(self, slide: str, tile: int) -> np.ndarray:
        """Return uint8 RGB [size, size, 3], at full resolution up to 1,024 px."""
        return self.open_images(self._get_index(slide, tile)).read_tile(tile, _EXPORTED_IMAGE_SIZE)

    def export(self, selection: pd.DataFrame, output_directory: str | Path) -> None:
        """Write the rows of a map or of `find_neighbors` as images and selection.csv."""
        path = make_absolute(output_directory)
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise InputError(f"{path} exists and is not an empty directory. Choose another.")
        if "slide" not in selection:
            raise InputError("`selection` has no column slide. Pass rows of a map or of neighbors.")
        rows = selection["tile"].to_numpy() if "tile" in selection else None
        tiles = [0] * len(selection) if rows is None else rows
        indices = np.array(list(map(self._get_index, selection["slide"], tiles, strict=True)), int)
        measures = {name: selection[name].to_numpy() for name in _MEASURES if name in selection}
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".draft-", dir=path.parent) as temporary:
            temporary_path = Path(temporary, "export")
            (temporary_path / "images").mkdir(parents=True)
            for name, content in self.generate_export(indices, rows, **measures):
                (temporary_path / name).write_bytes(content)
            temporary_path.rename(path)  # it replaces only an empty directory

    def _get_index(self, slide: str, tile: int) -> int:
        if (index := self._indices.get(slide)) is None:
            raise InputError(f"slide={slide!r} is not one of {format_names(self.names, 3)}.")
        if not 0 <= operator.index(tile) < (count := self.index.files[index].tile_count):
            raise InputError(f"tile must be from 0 to {count - 1} for {slide}, not {tile}.")
        return index

    @functools.cached_property
    def _indices(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.names)}

    @functools.cached_property
    def sampled_tile_ids(self) -> np.ndarray:
        return projection.sample_tiles(np.diff(self.index.offsets), self.sample_size, self.seed)

    def project_slides(self) -> np.ndarray:
        return self._project("slides", lambda: normalize_rows(self.index.means))

    def project_tiles(self) -> np.ndarray:
        return self._project("tiles", lambda: self.index.read_vectors(self.sampled_tile_ids))

    def _project(self, level: str, read_vectors: Callable[[], np.ndarray]) -> np.ndarray:
        sample_size = self.sample_size if level == "tiles" else None
        key = compute_short_hash((projection.VERSION, self.index.key, sample_size, self.seed))
        path = self.index.cache.path / f"{key}.npy"
        with self._map_locks[level], explain_write_errors():
            if not path.exists():
                points = projection.project_vectors(read_vectors(), self.seed)
                path.parent.mkdir(parents=True, exist_ok=True)
                with hold_lock(path.with_name(".lock")), replace_atomically(path) as temporary:
                    np.save(temporary, points)
            return np.load(path)

    @functools.cached_property
    def separation_scores(self) -> dict[str, Separation]:
        indices = np.random.default_rng(self.seed).permutation(len(self.names))[:MAX_SCORED_SLIDES]
        vectors = normalize_rows(self.index.means[indices].astype(np.float64))
        similarities, scores = vectors @ vectors.T, {}
        columns = [column for column in self.columns if not column.is_id]
        columns.sort(key=lambda column: not (column.name == self.label_name or column.is_batch))
        for column in columns[:_MAX_SCORED_COLUMNS]:
            numbers, categories = column.values
            if score := measure_separation(
                similarities, self._patients[indices], numbers[indices], categories is None
            ):
                scores[column.name] = score
        return dict(sorted(scores.items(), key=lambda item: -item[1].score))

    def search(self, index: int, row: int, count: int, scope: str) -> tuple[np.ndarray, np.ndarray]:
        """Return tile ids and similarities, for the tile in `row` of the file at `index`."""
        if scope not in SCOPES:
            raise InputError(f"scope must be one of {', '.join(SCOPES)}, not {scope!r}.")
        if count < 1:
            raise InputError(f"count must be at least 1, not {count}.")
        if scope == "other_patients" and not self.has_patients:
            raise InputError(
                "The patient of some slides is unknown. Give each a patient in --table, or pass a "
                "pattern that finds it in the file names as --patient."
            )
        groups = self._patients if scope == "other_patients" else np.arange(len(self.names))
        candidates = np.flatnonzero((groups != groups[index]) | (scope == "all")).tolist()
        return self.index.search(self.index.offsets[index] + row, count, candidates)

    def open_images(self, index: int) -> TileImages:
        if not (path := self.image_paths[index]):
            raise InputError(f"{self.names[index]} has no slide. Pass its directory as --slides.")
        if not path.is_file():
            raise InputError(f"{path} has been moved or deleted. Restore it.")
        mpp = self._table.samples[index].mpp
        return open_tile_images(self.index.files[index], path, path.stat().st_mtime_ns, mpp)

    def create_table(
        self, indices: np.ndarray, rows: np.ndarray | None = None, **measures: np.ndarray
    ) -> pd.DataFrame:
        """Describe the slides at `indices`, or with `rows`, one tile of each."""
        data: dict[str, Any] = {"slide": [self.names[index] for index in indices]}
        if rows is not None:
            corners = np.full((len(rows), 2), np.nan)
            for index in np.unique(indices):
                if (coords := self.index.files[index].coords()) is not None:
                    corners[indices == index] = coords[rows[indices == index]]
            data |= {"tile": rows, "x": corners[:, 0], "y": corners[:, 1]}
        data |= measures
        data |= {column.name: list(map(column.get_value, indices)) for column in self.columns}
        return pd.DataFrame(data)

    def generate_export(
        self, indices: np.ndarray, rows: np.ndarray | None = None, **measures: np.ndarray
    ) -> Iterator[tuple[str, bytes]]:
        """Yield each file's name and content. A row without an image has an `image_error`."""
        if (count := sum(bool(self.image_paths[i]) for i in indices)) > MAX_EXPORTED_IMAGES:
            raise InputError(
                f"The selection has {count:,} images, and the limit is {MAX_EXPORTED_IMAGES:,}. "
                "Export it in parts."
            )

        def encode_image(position: int) -> bytes | InputError:
            try:
                images = self.open_images(indices[position])
                if rows is None:
                    pixels = images.read_overview(_EXPORTED_IMAGE_SIZE)
                else:
                    pixels = images.read_tile(rows[position], _EXPORTED_IMAGE_SIZE)
            except InputError as error:
                return error
            Image.fromarray(pixels).save(stream := io.BytesIO(), "PNG", compress_level=1)
            return stream.getvalue()

        table = self.create_table(indices, rows, **measures)
        records = [
            {name: _format_cell(value) for name, value in record.items()}
            for record in table.to_dict("records")
        ]
        images = prefetch_map(encode_image, range(len(records) if count else 0))
        for number, (record, image) in enumerate(zip(records, images, strict=False), start=1):
            if isinstance(image, InputError):
                record["image_error"] = str(image)
                continue
            stem = re.sub(r"[^\w-]+", "_", record["slide"])[-60:]
            suffix = "" if rows is None else f"_tile{record['tile']}"
            record["image"] = f"images/{number:04}_{stem}{suffix}.png"
            yield record["image"], image
        with tempfile.TemporaryDirectory() as temporary:
            write_csv(path := Path(temporary, "selection.csv"), records, list(table.columns))
            yield path.name, path.read_bytes()


def _format_cell(value: Any) -> Any:
    if pd.isna(value):
        return None
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _open_files(directory: Path, errors: ErrorCollector) -> list[BagFile]:
    """Return the files that open and have the majority's kind of features."""
    if not directory.is_dir():
        raise InputError(f"{directory} is not a directory. Pass a directory of feature files.")
    names = select_feature_files(list_files(directory, skip_unreadable=True))
    opened, files = [], []
    with progress.track_task("Opening feature files", len(names)) as update:
        for count, name in enumerate(names, start=1):
            with errors:
                opened.append(open_bag(directory / name))
            update(count, "")
    _check_any_usable(directory, opened, errors)
    kind = FeatureKind.from_majority(opened)
    for file in opened:
        with errors:
            kind.check_file(file, "most of the others")
            files.append(file)
    _check_any_usable(directory, files, errors)
    return files


def _check_any_usable(directory: Path, files: list[BagFile], errors: list[str]) -> None:
    if not files:
        raise InputError(
            f"{directory} has no usable .h5 or .pt file of tile features. Pass the --out of "
            f"`bach-jax embed`, or the features of TRIDENT, CLAM or STAMP.{format_list(errors, 10)}"
        )
