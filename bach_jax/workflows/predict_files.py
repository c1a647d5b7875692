"""Predicts the input files of `predict`, and writes each file's outputs."""

import contextlib
import logging
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bach_jax.cohorts.covariates import Covariates
from bach_jax.cohorts.samples import Sample
from bach_jax.cohorts.slide_labels import SlideLabels
from bach_jax.core.errors import InputError
from bach_jax.core.files import compute_short_hash, replace_atomically
from bach_jax.core.prefetch import prefetch_map
from bach_jax.features.types import FeatureInput, Features
from bach_jax.images.prepared_image import PreparedImage
from bach_jax.images.scale import Scale
from bach_jax.images.tissue_mask import TissueMask
from bach_jax.inference.prediction import Prediction
from bach_jax.inference.predictor import Predictor
from bach_jax.inference.slides import SlideMap, map_slide, read_slide
from bach_jax.io.image_files import is_feature_file
from bach_jax.io.slide_files import is_slide, open_slide
from bach_jax.reports import page_files
from bach_jax.reports.index_page import IndexEntry
from bach_jax.reports.page_files import THUMBNAIL_SUFFIX, LinkedFile, get_file_stamp
from bach_jax.reports.previews import PreviewWriter
from bach_jax.reports.tables import create_prediction_row
from bach_jax.reports.viewer import encode_thumbnail
from bach_jax.workflows.inputs import InputFile, Inputs, assign_output_paths
from bach_jax.workflows.outputs import get_source_path
from bach_jax.workflows.prediction_records import SlideRecord, get_record_path
from bach_jax.workflows.result_store import FileResult, ResultStore

_log = logging.getLogger(__name__)

type _PreparedSlide = tuple[TissueMask, PreparedImage]


class FilePredictor:
    """Predicts the files in `scales`, and adds their results to `store`."""

    def __init__(
        self,
        predictor: Predictor,
        store: ResultStore,
        scales: Mapping[InputFile, Scale],
        covariates: Mapping[InputFile, Covariates],
        cores: Mapping[InputFile, Sample],
        model_key: str,
        saves_features: bool,
    ) -> None:
        """`model_key` identifies weights and options. `load_features` needs `saves_features`."""
        self._predictor, self._store, self._outputs = predictor, store, store.outputs
        self._scales, self._model_key, self._saves_features = scales, model_key, saves_features
        self._covariates, self._cores, directory = covariates, cores, store.outputs.path
        self._previews = PreviewWriter(directory, predictor.classes, store.page_data)
        slides = [file for file in scales if is_slide(file.path)]
        feature_files = [file for file in scales if is_feature_file(file.path)]
        self._tile_tables = assign_output_paths(slides + feature_files, directory, ".tiles.csv")
        self._regions = assign_output_paths(slides, directory, ".geojson")
        self._pages = _assign_page_paths(slides, directory)
        for file in self._tile_tables:
            self._outputs.check_writable(self._list_outputs(file), file.source)

    def predict_all(self, inputs: Inputs[InputFile]) -> None:
        """Writes the tables after each slide, so that the user can already review the results."""
        self._predict_in_batches(inputs)
        has_new_results, slides = bool(inputs.succeeded), list(self._pages)
        prefetched = prefetch_map(self._prefetch_slide, slides, thread_count=1)
        for number, file in enumerate(slides, start=1):
            # A microarray has hundreds of cores, which share one update of the tables.
            if has_new_results and not (file.core and file.path == slides[number - 2].path):
                self._store.write_tables(self._predictor.classes)
                has_new_results = False
            unit = "Core" if file.core else "Slide"
            _log.info("%s %d of %d: %s", unit, number, len(slides), file.display_path)
            with inputs.errors:
                has_new_results |= self._predict_slide(file, next(prefetched))
                inputs.succeeded.append(file)
        if inputs.succeeded:
            for file in self._scales.keys() - inputs.succeeded:
                self._store.discard(file.source)
            self._store.write_tables(self._predictor.classes)

    def load_features(self, file: InputFile) -> FeatureInput:
        """Returns the tile features of a predicted file, without encoding it again."""
        if is_feature_file(file.path):
            return self._read_input(file)
        values = np.load(self._get_features_path(file), mmap_mode="r")
        centers = np.zeros((len(values), 2))
        return FeatureInput(
            Features(values, centers), centers, "", self._scales[file], self._covariates.get(file)
        )

    def _read_input(self, file: InputFile) -> Any:
        model_input = self._predictor.read(file.path, self._scales[file])
        return model_input._replace(covariates=self._covariates.get(file))

    def _predict_in_batches(self, inputs: Inputs[InputFile]) -> None:
        """Predicts the images and feature files, which are small enough to share batches."""
        predictor = self._predictor
        batched = Inputs([file for file in inputs.items if file not in self._pages])
        batched.errors = inputs.errors
        model_inputs = batched.read("Predicting", self._read_input)
        for index, (model_input, scores) in enumerate(predictor.score_inputs(model_inputs)):
            file = batched.succeeded[index]
            (prediction,) = predictor.pool_scores([(model_input, scores)])
            with inputs.errors:
                prediction.check_finite(file.path)
                entry = self._write_outputs(file, prediction, scores.features)
                pixels = None if isinstance(model_input, FeatureInput) else model_input.image.pixels
                self._previews.add(entry.input_file, entry.row, prediction, pixels)
                embedding = prediction.embedding if self._store.has_embeddings else np.empty(0)
                self._store.results[file.source] = FileResult(entry, embedding)
                inputs.succeeded.append(file)

    def _prefetch_slide(self, file: InputFile) -> _PreparedSlide | None:
        """Detects an unfinished slide's tissue while the device encodes the previous slide."""
        with contextlib.suppress(InputError, OSError):  # `_predict_slide` raises it again
            if not self._is_finished(file):
                return self._read_slide(file)
        return None

    def _read_slide(self, file: InputFile) -> _PreparedSlide:
        annotations = self._cores[file].annotations if file.core else None
        tissue, image = read_slide(self._predictor, file.path, self._scales[file], annotations)
        # A core is decided by all its windows, as in training, and not by its largest region.
        return tissue, image._replace(
            is_whole_slide=not file.core, covariates=self._covariates.get(file)
        )

    def _get_name_columns(self, file: InputFile) -> dict[str, str]:
        columns = {"file": str(file.display_path)}
        if core := self._cores.get(file):
            columns |= {"core": core.core, "patient": core.patient}
        return columns

    def _predict_slide(self, file: InputFile, prepared: _PreparedSlide | None) -> bool:
        """Returns False if an earlier command had already finished the slide."""
        results, version = self._store.results, self._compute_version(file)
        if self._is_finished(file):
            entry, embedding, _ = results[file.source]
            entry = entry._replace(row={**entry.row, **self._get_name_columns(file)})
            results[file.source] = FileResult(entry, embedding, version)
            return False
        scratch_directory = self._store.get_scratch_directory(file.source)
        if not (scratch_directory / version).exists():  # any contents are of another version
            self._store.discard(file.source)
            shutil.rmtree(scratch_directory, ignore_errors=True)
        scale, prepared = self._scales[file], prepared or self._read_slide(file)
        slide = map_slide(self._predictor, file.path, scale, scratch_directory / version, prepared)
        entry = self._write_outputs(file, slide.prediction, slide.features, slide)
        results[file.source] = FileResult(entry, slide.prediction.embedding, version)
        return True

    def _write_outputs(
        self,
        file: InputFile,
        prediction: Prediction,
        features: np.ndarray | None,
        slide: SlideMap | None = None,
    ) -> IndexEntry:
        """`features` is [encoders, windows, width], if the model has an aggregator."""
        if self._saves_features and features is not None:
            with replace_atomically(self._get_features_path(file)) as temporary_path:
                np.save(temporary_path, features[0])
        names = self._get_name_columns(file)
        row = {**names, **create_prediction_row(names["file"], prediction)}
        original = LinkedFile(file.source, get_file_stamp(file.path))
        if file not in self._tile_tables:
            return IndexEntry(row, original)

        # Imported here, because images need neither Shapely nor Matplotlib.
        from bach_jax.reports.slide_page import write_slide_page
        from bach_jax.reports.slide_tables import create_area_columns, write_regions, write_windows

        table, *others = (path.relative_to(self._outputs.path) for path in self._list_outputs(file))
        with self._outputs.stage_files(file.source) as directory:
            write_windows(directory / table, prediction)
            if not slide:
                return IndexEntry(row, original)
            regions, page = others
            write_regions(directory / regions, slide)
            write_slide_page(directory, page, slide, original.key)
        thumbnail = encode_thumbnail(slide.tissue.slide.pixels)
        page_files.write_asset(self._outputs.path, original.key + THUMBNAIL_SUFFIX, thumbnail)
        self._create_record(file, slide, original, page).write(self._outputs.path, slide.centers)
        return IndexEntry({**row, **create_area_columns(slide)}, original, page)

    def _create_record(
        self, file: InputFile, slide_map: SlideMap, original: LinkedFile, page: Path
    ) -> SlideRecord:
        slide, options = slide_map.tissue.slide, self._predictor.tissue_options
        corner = np.subtract(slide.origin, open_slide(file.path).origin).tolist()
        core = self._cores[file].annotations if file.core else None
        return SlideRecord(
            key=original.key,
            path=str(get_source_path(file.path)),
            stamp=original.stamp,
            page=str(page),
            scale=self._scales[file],
            masks=str(options.masks.path.absolute()) if options.masks else None,
            exclude_tiles=options.exclude_tiles,
            box=[*corner, *slide.image_size],
            cell_size=slide_map.stride,
            core=core and (core.polygons, core.is_relative_to_bounds),
        )

    def _list_outputs(self, file: InputFile) -> list[Path]:
        groups = self._tile_tables, self._regions, self._pages
        return [paths[file] for paths in groups if file in paths]

    def _is_finished(self, file: InputFile) -> bool:
        result = self._store.results.get(file.source)
        if not result or result.version != self._compute_version(file):
            return False
        directory, key = self._outputs.path, result.entry.input_file.key
        thumbnail = directory / page_files.ASSET_DIRECTORY / (key + THUMBNAIL_SUFFIX)
        assets = thumbnail, get_record_path(directory, key)
        features = [self._get_features_path(file)] if self._saves_features else []
        return all(path.exists() for path in [*self._list_outputs(file), *assets, *features])

    def _compute_version(self, file: InputFile) -> str:
        change_time = file.path.stat().st_ctime_ns
        stamp = get_file_stamp(file.path), self._predictor.tissue_options.compute_hash(file.path)
        options = self._model_key, self._scales[file], self._covariates.get(file)
        core = self._cores[file].annotations if file.core else None
        core_digest = core and SlideLabels(file.path, core, "").compute_digest()
        return compute_short_hash((options, stamp, change_time, core_digest))

    def _get_features_path(self, file: InputFile) -> Path:
        directory = self._store.get_scratch_directory(file.source)
        return directory / self._compute_version(file) / "features.npy"


def _assign_page_paths(files: Sequence[InputFile], directory: Path) -> dict[InputFile, Path]:
    """The page of index.svs is index.svs.html, because index.html lists all inputs."""

    def rename(file: InputFile) -> InputFile:
        is_index = file.name.with_suffix(".html").as_posix().casefold() == page_files.INDEX_FILE
        return file._replace(name=Path(f"{file.name}.html")) if is_index else file

    paths = assign_output_paths([rename(file) for file in files], directory, ".html")
    return {file: paths[rename(file)] for file in files}
