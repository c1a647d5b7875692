"""Scores all the tissue of a slide, and measures the area of each class."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bach_jax.core import progress
from bach_jax.core.files import replace_atomically
from bach_jax.features.encoder import EncodedBlock
from bach_jax.images.core_slide import CoreSlide
from bach_jax.images.prepared_image import PreparedImage
from bach_jax.images.scale import Scale
from bach_jax.images.tile_quality import ARTIFACT_DESCRIPTIONS
from bach_jax.images.tissue_mask import NoTissueError, TissueMask, detect_tissue
from bach_jax.inference.ensemble import Ensemble
from bach_jax.inference.prediction import Prediction
from bach_jax.inference.review import REVIEW_FLAGS
from bach_jax.inference.scores import Scores, WindowScores, concatenate_scores
from bach_jax.inference.slide_regions import Region, SlideGrid, get_grid_indices
from bach_jax.io.annotations import Annotations

_BLOCKS_PER_PART = 16  # saved together, so that an interruption loses little


class FlaggedCells(NamedTuple):
    """The cells of a map that have an artifact, whether or not they were scored."""

    centers: np.ndarray  # [cells, 2]
    artifacts: np.ndarray  # [cells]: keys of ARTIFACT_DESCRIPTIONS


class EncodedSlide(NamedTuple):
    """A slide whose map can be computed again with other heads."""

    tissue: TissueMask
    image: PreparedImage
    blocks: list[EncodedBlock] | None  # None if nothing is encoded yet


@dataclasses.dataclass(frozen=True)
class SlideMap:
    ensemble: Ensemble
    tissue: TissueMask
    centers: np.ndarray  # [windows, 2], relative to the scanned area
    windows: np.ndarray  # probabilities [windows, classes]
    prediction: Prediction  # its window centers are relative to the file's level 0
    features: np.ndarray | None = None  # [encoders, windows, width], kept for an aggregator

    @property
    def stride(self) -> float:
        """Level-0 pixels between windows. Each window represents a square cell of this size."""
        return self.ensemble.pipeline.crops.slide_stride * self.tissue.slide.downsample_factor

    @property
    def grid_origin(self) -> np.ndarray:
        """The top left corner of the cell in row 0 and column 0."""
        return self.centers.min(axis=0) - self.stride / 2

    @functools.cached_property
    def cells(self) -> tuple[np.ndarray, np.ndarray]:
        """Each window's row and column."""
        columns, rows = get_grid_indices(self.centers, self.stride).T
        return rows, columns

    @functools.cached_property
    def grid(self) -> np.ndarray:
        """The class [rows, columns] of each cell, or -1 outside the tissue."""
        grid = np.full([axis.max() + 1 for axis in self.cells], -1)
        grid[self.cells] = self.windows.argmax(axis=1)
        return grid

    @functools.cached_property
    def slide_grid(self) -> SlideGrid:
        cells = get_grid_indices(self.centers, self.stride)
        return self.ensemble.rule.create_grid(self.prediction.fold_scores, cells)

    @property
    def is_core(self) -> bool:
        return isinstance(self.tissue.slide, CoreSlide)

    @property
    def has_regions(self) -> bool:
        """False under an aggregator, which pools all windows whatever their classes."""
        return self.prediction.fold_scores[0].bag is None

    @property
    def has_class_areas(self) -> bool:
        """False for a model that was trained on bags, which does not classify single windows."""
        return self.evidence is None and self.ensemble.task.has_classes

    @property
    def deciding_region(self) -> Region | None:
        """None if all the tissue decides the prediction."""
        return (
            self.slide_grid.find_deciding_region()
            if self.has_regions and not self.is_core
            else None
        )

    @property
    def evidence(self) -> np.ndarray | None:
        return self.prediction.evidence

    @functools.cached_property
    def flagged(self) -> FlaggedCells:
        tiles = self.tissue.score_grid(self.ensemble.pipeline.crops)
        artifacts = tiles.scores.find_artifacts()
        artifacts[self.tissue.slide.find_damaged(tiles.centers, self.stride)] = "damaged"
        return FlaggedCells(tiles.centers[artifacts != ""], artifacts[artifacts != ""])

    @functools.cached_property
    def window_areas(self) -> np.ndarray:
        """The tissue in each window's cell [windows], in mm². It is 0 where the cell is flagged."""
        is_flagged = np.isin(self.centers @ [1, 1j], self.flagged.centers @ [1, 1j])
        return self.tissue.measure_areas(self.centers, self.ensemble.pipeline.crops) * ~is_flagged

    @functools.cached_property
    def flagged_areas(self) -> dict[str, float]:
        """The tissue in the cells that have each artifact, in mm²."""
        centers, artifacts = self.flagged
        areas = self.tissue.measure_areas(centers, self.ensemble.pipeline.crops)
        return {name: float(areas[artifacts == name].sum()) for name in ARTIFACT_DESCRIPTIONS}

    def compute_class_areas(self) -> np.ndarray:
        """Return [classes], in mm²."""
        return np.bincount(self.grid[self.cells], self.window_areas, self.windows.shape[1])


def read_slide(
    ensemble: Ensemble, path: Path, scale: Scale, core: Annotations | None = None
) -> tuple[TissueMask, PreparedImage]:
    """Detect the tissue of a slide or of one `core`, and prepare the usable windows on it.

    If all tissue is blurred or folded, its windows are kept, and the prediction is flagged.
    """
    assert scale.mpp  # resolve_scale never assumes a slide's scale
    run_mpp = ensemble.get_downsample_factor(scale.mpp) * scale.mpp
    tissue = detect_tissue(path, scale.mpp, run_mpp, ensemble.tissue_options, core)
    tiles = tissue.score_grid(ensemble.pipeline.crops)
    if not tiles.is_kept.any():
        tiles = tiles._replace(exclusions=tiles.scores.find_artifacts(["pen"]))
    if not tiles.is_kept.any():
        raise NoTissueError(path, tissue.slide.pixels, has_pen=bool(len(tiles.centers)))
    tiles.log_artifacts(path)
    stain, centers = ensemble.pipeline.fit_stain(tissue.stain_sample), tiles.centers[tiles.is_kept]
    image = tissue.create_prepared_image(stain, centers, ensemble.settings.nuclei)
    blurred_fraction = tiles.scores.compute_blurred_fraction()
    return tissue, image._replace(
        scale=scale, is_whole_slide=True, blurred_fraction=blurred_fraction
    )


def map_slide(
    ensemble: Ensemble,
    path: Path,
    scale: Scale,
    resume_directory: Path | None = None,
    preloaded: tuple[TissueMask, PreparedImage] | None = None,
) -> SlideMap:
    """Predict a slide in parts, which are saved to and restored from `resume_directory`.

    `preloaded` is the result of `read_slide`, if it was prefetched.
    """
    tissue, image = preloaded or read_slide(ensemble, path, scale)
    parts = ensemble.encoder.group_windows(image)
    if ensemble.pipeline.crops.is_dense:  # the feature store already holds each finished tile
        resume_directory = None
    else:
        batches = itertools.batched(parts, _BLOCKS_PER_PART, strict=False)
        parts = [np.concatenate(blocks) for blocks in batches]
    files = [resume_directory and resume_directory / f"part_{i}.npz" for i in range(len(parts))]
    results = {i: _load_part(file) for i, file in enumerate(files) if file and file.exists()}
    pending = [index for index in range(len(parts)) if index not in results]
    scored = ensemble.score_inputs(image._replace(centers=image.centers[parts[i]]) for i in pending)

    completed = sum(len(parts[index]) for index in results)
    with progress.track_task(f"Windows of {path.name}", len(image.centers), completed) as update:
        for index, (_, scores) in zip(pending, scored, strict=True):
            results[index] = scores
            if file := files[index]:
                _save_part(file, scores)
            completed += len(parts[index])
            update(completed, "")
    scores = concatenate_scores([results[index] for index in range(len(parts))], parts)
    return _create_map(ensemble, tissue, image, scores)


def encode_slide(
    ensemble: Ensemble,
    path: Path,
    scale: Scale,
    core: Annotations | None = None,
    report: Callable[[int, int], None] | None = None,
) -> EncodedSlide:
    """Keep all features in memory. `report` is given the completed and the total window count."""
    tissue, image = read_slide(ensemble, path, scale, core)
    image, blocks, completed = image._replace(is_whole_slide=core is None), [], 0
    for block in ensemble.encoder.encode_blocks([image], shared=False):
        blocks.append(block)
        completed += len(block.window_indices)
        if report:
            report(completed, len(image.centers))
    return EncodedSlide(tissue, image, blocks)


def map_encoded_slide(ensemble: Ensemble, slide: EncodedSlide) -> SlideMap:
    """Like `map_slide`. `ensemble` may be a refit of the one that encoded `slide`."""
    assert slide.blocks
    ((_, scores),) = ensemble.score_encoded_blocks(slide.blocks)
    return _create_map(ensemble, slide.tissue, slide.image, scores)


def gather_features(
    ensemble: Ensemble, slide: EncodedSlide, indices: np.ndarray
) -> tuple[list[np.ndarray], list[np.ndarray | None]]:
    """Return each fold's float16 features and nuclei fractions, of the windows at `indices`.

    If `slide` has no blocks, only those windows are encoded.
    """
    positions = np.full(len(slide.image.centers), -1)
    positions[indices] = np.arange(len(indices))
    blocks: Iterable[EncodedBlock] = slide.blocks or ()
    if not slide.blocks:
        image = slide.image._replace(centers=slide.image.centers[indices])
        blocks, positions = ensemble.encoder.encode_blocks([image], False), np.arange(len(indices))
    values: dict[int, np.ndarray] = {}  # by the first fold that has these features
    nuclei: dict[int, np.ndarray] = {}
    for block in blocks:
        rows = np.flatnonzero(positions[block.window_indices] >= 0)
        targets = positions[block.window_indices[rows]]
        identities = list(map(id, block.features))
        first_folds = list(map(identities.index, identities))
        for index in set(first_folds):
            features = block.features[index]
            if index not in values:
                values[index] = np.empty((len(indices), features.read().shape[1]), np.float16)
            values[index][targets] = features.read(rows)
            if features.center_statistics:
                fractions = nuclei.setdefault(index, np.empty(len(indices), np.float32))
                fractions[targets] = features.center_statistics.nuclei[rows]
    return [values[index] for index in first_folds], list(map(nuclei.get, first_folds))


def _create_map(
    ensemble: Ensemble, tissue: TissueMask, image: PreparedImage, scores: WindowScores
) -> SlideMap:
    path = tissue.slide.path
    (prediction,) = ensemble.pool_scores([(image, scores)])
    prediction = dataclasses.replace(prediction, centres=image.centers + tissue.slide.origin)
    prediction.check_finite(path)
    stride = ensemble.pipeline.crops.slide_stride * tissue.slide.downsample_factor
    if damaged_count := tissue.slide.find_damaged(image.centers, stride).sum():
        logging.getLogger(__name__).warning("%d windows of %s are damaged.", damaged_count, path)
        flags = (name for name in REVIEW_FLAGS if name in (*prediction.review_flags, "damaged"))
        prediction = dataclasses.replace(prediction, review_flags=tuple(flags))
    return SlideMap(
        ensemble, tissue, image.centers, prediction.windows, prediction, scores.features
    )


def _save_part(path: Path, scores: WindowScores) -> None:
    arrays = {
        f"{index}/{name}": array
        for index, fold in enumerate(scores.folds)
        for name, array in fold._asdict().items()
    } | {"mean_features": scores.mean_features, "features": scores.features}
    stored: Any = {name: array for name, array in arrays.items() if array is not None}
    with replace_atomically(path) as temporary_path:
        np.savez(temporary_path, **stored)


def _load_part(path: Path) -> WindowScores:
    with np.load(path) as arrays:
        fold_count = sum(name.endswith("/windows") for name in arrays)
        folds = [
            Scores(*(arrays.get(f"{index}/{name}") for name in Scores._fields))
            for index in range(fold_count)
        ]
        return WindowScores(folds, arrays["mean_features"], arrays.get("features"))
