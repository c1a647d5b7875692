"""Refits the model of an output directory, and maps its slides from features kept in memory.

This module is slow to import, so `view` imports it only when a slide's page is opened.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely

from bach_jax.cohorts.slide_labels import SlideLabels
from bach_jax.images.scale import Scale
from bach_jax.images.tissue_options import TissueOptions
from bach_jax.inference.slides import EncodedSlide, encode_slide, map_encoded_slide, read_slide
from bach_jax.io.annotations import Annotations, LabeledPolygon
from bach_jax.reports.slide_page import create_slide_results
from bach_jax.workflows import refit
from bach_jax.workflows.inputs import PredictOptions
from bach_jax.workflows.prediction_records import ModelRecord, SlideRecord
from bach_jax.workflows.slide_corrections import CorrectedSlide

_MAX_ENCODED_SLIDES = 2  # each takes 0.9 GB for 100 mm² under `best`

type Reporter = Callable[[str], None]  # is given the current task, and raises to cancel it


class RefitResult(NamedTuple):
    model: refit.Refit
    annotation_files: list[str]  # the names of the user's own files that it learned from
    ignored_labels: list[str]  # in those files

    def save(self, directory: Path) -> None:
        refit.save_refit(self.model, directory)


class _TrainingSlide(NamedTuple):
    version: object  # of the record and the annotations
    windows: refit.SlideWindows
    annotation_files: list[str]


class SlideRefitter:
    """Every refit starts from the original model, so a removed region leaves no trace."""

    def __init__(self, record: ModelRecord, run_path: Path | None) -> None:
        self.record, path = record, record.open_run(run_path).path
        self._run, self._predictor = PredictOptions(**record.options).load_predictor(path, None)
        self._predictor.encoder.pooling_fraction = 1.0
        self._encoded_slides: list[tuple[SlideRecord, EncodedSlide]] = []  # most recently used last
        self._training_slides: dict[str, _TrainingSlide] = {}  # by page key

    def prepare(
        self, record: SlideRecord, slides: Sequence[CorrectedSlide], report: Reporter
    ) -> None:
        """Only dense maps are stored. Other models would encode each slide that is viewed."""
        if self._predictor.pipeline.crops.is_dense:
            self._encode_slide(record, report)
            for slide in slides:
                self._select_windows(slide, report)

    def refit(
        self, record: SlideRecord, slides: Sequence[CorrectedSlide], report: Reporter
    ) -> RefitResult:
        """`record` is the slide that will be mapped first."""
        self._encode_slide(record, report)
        selected = [self._select_windows(slide, report) for slide in slides]
        report("Updating the map…")
        windows = [slide.windows for slide in selected]
        return RefitResult(
            refit.refit_predictor(self._run, self._predictor, windows),
            [name for slide in selected for name in slide.annotation_files],
            sorted({label for slide in windows for label in slide.ignored_labels}),
        )

    def map_slide(
        self, result: RefitResult, record: SlideRecord, report: Reporter
    ) -> dict[str, Any]:
        slide = self._encode_slide(record, report)
        report("Updating the map…")
        return create_slide_results(map_encoded_slide(result.model.predictor, slide))

    def _encode_slide(self, record: SlideRecord, report: Reporter) -> EncodedSlide:
        slide = self._find_encoded_slide(record)
        self._encoded_slides = [item for item in self._encoded_slides if item[0] != record]
        del self._encoded_slides[: 1 - _MAX_ENCODED_SLIDES]  # before more features are read
        slide = slide or self._read_features(record, report)
        self._encoded_slides.append((record, slide))
        return slide

    def _find_encoded_slide(self, record: SlideRecord) -> EncodedSlide | None:
        return next((slide for other, slide in self._encoded_slides if other == record), None)

    def _read_features(self, record: SlideRecord, report: Reporter) -> EncodedSlide:
        path, predictor = self._open_slide(record, report), self._predictor
        initial_count = predictor.encoder.encoded_count

        def report_progress(completed: int, total: int) -> None:
            task = f"Reading the stored features of {path.name}"
            if not predictor.pipeline.crops.is_dense:
                task = f"This model stores no features, so it encodes {path.name} once"
            elif predictor.encoder.encoded_count > initial_count:
                task = f"The features of {path.name} are not in the cache. Encoding them again"
            report(f"{task}: {completed / total:.0%}")

        scale, core = Scale(*record.scale), _decode_core(record)
        return encode_slide(predictor, path, scale, core, report_progress)

    def _open_slide(self, record: SlideRecord, report: Reporter) -> Path:
        report(f"Preparing {record.file.path.name}…")
        record.file.check_unchanged()
        self._predictor.tissue_options = TissueOptions.parse(record.masks, record.exclude_tiles)
        return record.file.path

    def _select_windows(self, slide: CorrectedSlide, report: Reporter) -> _TrainingSlide:
        record, predictor = slide.record, self._predictor
        path = self._open_slide(record, report)
        if record.core:  # the annotation file of a microarray has its cores, and no labels
            layers = [_create_core_annotations(slide)]
        else:
            layers = refit.read_slide_annotations(path, slide.path, predictor.tissue_options.masks)
        labels = [polygon.label for layer in layers for polygon in layer.polygons]
        version = record, labels, [SlideLabels(path, x, "").compute_digest() for x in layers]
        if (cached := self._training_slides.get(record.key)) and cached.version == version:
            return cached
        encoded = self._find_encoded_slide(record) or EncodedSlide(
            *read_slide(predictor, path, Scale(*record.scale), _decode_core(record)), blocks=None
        )
        windows = refit.select_training_windows(predictor, encoded, layers, ignores_ambiguous=True)
        names = [layer.path.name for layer in layers if layer.path != slide.path]
        self._training_slides[record.key] = _TrainingSlide(version, windows, names)
        return self._training_slides[record.key]


def _decode_core(record: SlideRecord) -> Annotations | None:
    if not record.core:
        return None
    polygons, is_relative_to_bounds = record.core
    polygons = [
        LabeledPolygon(label, np.array(exterior), list(map(np.array, holes)))
        for label, exterior, holes in polygons
    ]
    return Annotations(polygons, is_relative_to_bounds)


def _create_core_annotations(slide: CorrectedSlide) -> Annotations:
    """Omits the regions of other cores, so that their edits do not invalidate this one's."""
    polygons = []
    for label, geometry in slide.regions.values():
        for part in shapely.get_parts(geometry):
            exterior, *holes = map(shapely.get_coordinates, shapely.get_rings(part))
            polygons.append(LabeledPolygon(label, exterior, holes))
    return Annotations(polygons, is_relative_to_bounds=True, path=slide.path)
