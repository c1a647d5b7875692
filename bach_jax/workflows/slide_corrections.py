"""The regions that are drawn on the slides of one output directory of `predict`."""

import functools
import os
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely

from bach_jax.cohorts.labels import canonicalize_label, find_similar_class
from bach_jax.core.errors import InputError
from bach_jax.core.files import compute_short_hash
from bach_jax.io import correction_files, slide_files
from bach_jax.io.annotation_files import find_annotations, get_corrections_path
from bach_jax.io.annotations import read_annotations
from bach_jax.io.correction_files import Correction, RejectedEditError
from bach_jax.reports.colors import get_class_colors
from bach_jax.workflows.prediction_records import ModelRecord, SlideRecord

MAX_CLASS_NAME_LENGTH = 60
_MAX_DISPLAYED_ANNOTATIONS = 2000


class CorrectedSlide(NamedTuple):
    record: SlideRecord
    path: Path  # of its corrections
    regions: Mapping[str, Correction]
    digest: str  # of the regions that have a class


class SlideCorrections:
    """The geometry that its methods take and return is in the coordinates of a slide's page."""

    def __init__(self, directory: Path, list_records: Callable[[], Iterable[SlideRecord]]) -> None:
        self._directory, self._list_records = directory, list_records
        self._core_regions: dict[str, tuple[str, CorrectedSlide]] = {}  # with the file's digest

    def list_corrected_slides(self) -> list[CorrectedSlide]:
        """Returns the slides and cores that have a classified region."""
        slides = [slide for slide in map(self.read, self._list_records()) if slide.digest]
        slides = [self._limit_to_core(slide) if slide.record.core else slide for slide in slides]
        return [slide for slide in slides if slide.digest]

    def read(self, record: SlideRecord) -> CorrectedSlide:
        beside_slide, beside_page = self._list_paths(record)
        for path in (beside_page, beside_slide):
            try:
                stat = path.stat()
            except FileNotFoundError:
                continue
            stamp = stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
            return CorrectedSlide(record, path, *_read_regions(path, stamp))
        return CorrectedSlide(record, beside_slide, {}, "")

    def select_writable_path(self, record: SlideRecord) -> Path:
        """Prefers the slide's directory, where `refit` finds the file without an option."""
        slide_files.check_single_scene(record.file.path)
        beside_slide, beside_page = self._list_paths(record)
        for path in [beside_page] if beside_page.exists() else [beside_slide, beside_page]:
            if os.access(path.parent, os.W_OK):
                return path
        raise InputError(
            f"Regions cannot be saved, because {beside_page.parent} is read-only. Copy the results "
            "to a writable directory, with their hidden files, and view the copy."
        )

    def list_classes(self) -> list[str]:
        """Returns the model's classes, and then the new ones in the order of a refit."""
        classes = ModelRecord.read(self._directory).classes
        slides = self.list_corrected_slides()
        labels = {region.label for slide in slides for region in slide.regions.values()} - {""}
        names: dict[str, str] = {}
        for name in [*classes, *sorted(labels)]:
            names.setdefault(canonicalize_label(name), name)
        return list(names.values())

    def resolve_class(self, name: Any) -> str:
        """Returns the class that `name` spells, or else `name` as a new class."""
        name = " ".join(name.split()) if isinstance(name, str) else ""
        key = canonicalize_label(name)
        if matches := [other for other in self.list_classes() if canonicalize_label(other) == key]:
            return matches[0]
        has_control = any(unicodedata.category(character) in ("Cc", "Cs") for character in name)
        if not key or has_control or len(name) > MAX_CLASS_NAME_LENGTH:
            raise RejectedEditError(
                f"A class name must have 1 to {MAX_CLASS_NAME_LENGTH} printable characters."
            )
        if name.endswith("*"):
            raise RejectedEditError("A class name cannot end in *, which QuPath uses for ignored.")
        return name

    def find_similar_class(self, name: str) -> str | None:
        """Returns the class of which a new `name` may be a misspelling or a synonym."""
        from bach_jax.tasks.class_order import find_synonym_class  # slow to import

        if name in (classes := self.list_classes()):
            return None
        return find_similar_class(name, classes) or find_synonym_class(name, classes)

    def encode_regions(self, record: SlideRecord) -> dict[str, dict[str, Any]]:
        return {
            region_id: {"label": label, "geometry": geometry}
            for region_id, (label, shape) in self.read(record).regions.items()
            if (geometry := _encode_geometry(record, shape))
        }

    def encode_annotations(self, record: SlideRecord) -> dict[str, Any] | None:
        """Returns the outlines in the user's own annotation file, if the slide has one."""
        slide = record.file.path
        if record.core or not (
            path := find_annotations([slide], [], {}, record.masks)[0].get(slide)
        ):
            return None
        annotations = read_annotations(path)
        is_relative = annotations.is_relative_to_bounds
        origin = np.array((0, 0) if is_relative else slide_files.open_slide(slide).origin)
        polygons = annotations.polygons[:_MAX_DISPLAYED_ANNOTATIONS]
        shapes = [shapely.polygons(polygon.exterior - origin).simplify(1) for polygon in polygons]
        geometries = [_encode_geometry(record, shape) for shape in shapes]
        return {"name": path.name, "geometries": list(filter(None, geometries))}

    def replace_region(
        self, record: SlideRecord, region_id: str, expected: Any, replacement: Any
    ) -> None:
        """`expected` and `replacement` are values of `encode_regions`, or None."""
        path, size = (
            self.select_writable_path(record),
            slide_files.open_slide(record.file.path).image_size,
        )
        old, new = _decode_region(record, expected), _decode_region(record, replacement)
        color: list[int] = []
        if new:
            label = self.resolve_class(new.label) if new.label else ""
            new = Correction(label, correction_files.repair_geometry(new.geometry, size))
            self._check_has_cells(record, new.geometry)
            classes = list(dict.fromkeys([*self.list_classes(), label]))
            color = get_class_colors(classes)[classes.index(label)]
        initial_path = get_corrections_path(record.file.path)
        correction_files.replace_correction(path, region_id, old, new, size, color, initial_path)

    def _limit_to_core(self, slide: CorrectedSlide) -> CorrectedSlide:
        """The cores of a microarray share one file."""
        record = slide.record
        digest, limited = self._core_regions.get(record.key, ("", slide))
        if digest != slide.digest:
            centers = record.read_centers(self._directory) + record.box[:2]
            regions = {
                region_id: region
                for region_id, region in slide.regions.items()
                if _has_cells(region.geometry, centers, record.cell_size)
            }
            limited = slide._replace(regions=regions, digest=_compute_digest(regions))
            self._core_regions[record.key] = slide.digest, limited
        return limited._replace(record=record, path=slide.path)

    def _check_has_cells(self, record: SlideRecord, shape: shapely.Geometry) -> None:
        centers = record.read_centers(self._directory) + record.box[:2]
        if shape.is_empty:
            raise RejectedEditError("The region is outside the slide, or has no area.")
        if _has_cells(shape, centers, record.cell_size):
            return
        if shapely.dwithin(shape, shapely.points(centers), record.cell_size / 2**0.5).any():
            raise RejectedEditError(
                "The region contains the center of no cell of the heat map. Draw it at least "
                f"{record.cell_size * record.scale[0]:.0f} µm wide and high, on scored tissue."
            )
        raise RejectedEditError("The region is on glass, or on tissue that is not scored.")

    def _list_paths(self, record: SlideRecord) -> tuple[Path, Path]:
        beside_slide, parent = get_corrections_path(record.file.path), Path(record.page).parent
        # The pages of a microarray's cores are in a directory of their own.
        directory = self._directory / (parent.parent if record.core else parent)
        return beside_slide, directory / beside_slide.name


@functools.lru_cache(1024)
def _read_regions(path: Path, stamp: object) -> tuple[dict[str, Correction], str]:
    regions = correction_files.read_corrections(path)
    return regions, _compute_digest(regions)


def _has_cells(shape: shapely.Geometry, centers: np.ndarray, cell_size: float) -> bool:
    """As in a refit, a polygon has the centers inside it, or else its own cell if it is small."""
    if shapely.contains_xy(shape, centers).any():
        return True
    return any(
        np.abs(centers - shapely.get_coordinates(part.exterior).mean(axis=0)).max(axis=1).min()
        <= cell_size / 2
        for part in shapely.get_parts(shape)
        if part.area < (2 * cell_size) ** 2
    )


def _compute_digest(regions: Mapping[str, Correction]) -> str:
    classified = [(label, shape.wkb) for label, shape in regions.values() if label]
    return compute_short_hash(classified) if classified else ""


def _encode_geometry(record: SlideRecord, shape: shapely.Geometry) -> Any:
    """Returns None if `shape` is not on the page."""
    shape = shapely.transform(shape, lambda points: points - record.box[:2])
    is_on_page = shapely.box(0, 0, *record.box[2:]).intersects(shape.envelope)
    return shapely.geometry.mapping(shape) if is_on_page else None


def _decode_region(record: SlideRecord, region: Any) -> Correction | None:
    if region is None:
        return None
    if not (isinstance(region, dict) and isinstance(region.get("label"), str)):
        raise RejectedEditError("A region must have a label and a geometry.")
    shape = correction_files.parse_geometry(region.get("geometry"))
    shape = shapely.transform(shape, lambda points: points + record.box[:2])
    return Correction(region["label"], shape)
