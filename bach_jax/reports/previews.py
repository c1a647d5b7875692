"""Writes the thumbnails, previews and heat maps of images and feature files for index.html."""

import heapq
import json
import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from bach_jax.inference.prediction import Prediction
from bach_jax.reports import page_files, viewer
from bach_jax.reports.colors import EVIDENCE_COLOR
from bach_jax.reports.formatting import format_percent
from bach_jax.reports.page_files import PREVIEW_SUFFIX, THUMBNAIL_SUFFIX, LinkedFile, write_asset
from bach_jax.reports.priority import ReviewPriority
from bach_jax.reports.tables import Row
from bach_jax.reports.viewer import WindowGrid

MAX_PREVIEWS = 400  # about 100 MB, for the images with the highest review priority
_MAX_LISTED_CLASSES = 4
_BROWSER_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp")
_MAX_GRID_SIZE = 200  # cells along a side of a feature file's heat map


class PreviewWriter:
    def __init__(
        self, output_directory: Path, classes: tuple[str, ...], metadata: dict[str, dict[str, Any]]
    ) -> None:
        """`add` stores in `metadata`, by input key, the values that image_dialog.js reads."""
        self.metadata, self._directory = metadata, output_directory.resolve()
        self._priority = ReviewPriority(classes)
        self._preview_heap: list[tuple[Any, str]] = []  # the lowest priority is at the top

    def add(
        self, input_file: LinkedFile, row: Row, prediction: Prediction, pixels: np.ndarray | None
    ) -> None:
        """`pixels` is uint8 [h, w, 3], or None for a feature file."""
        key, probabilities = input_file.key, prediction.probabilities
        metadata: dict[str, Any] = {"mpp": prediction.scale.mpp}
        self.metadata[key] = metadata
        if prediction.task.has_classes:
            top_labels = np.argsort(-probabilities)[:_MAX_LISTED_CLASSES].tolist()
            metadata["topClasses"] = [[i, format_percent(probabilities[i])] for i in top_labels]
        if pixels is None:
            grid = self._write_evidence_thumbnail(key, prediction)
        else:
            grid = _create_image_grid(prediction.centres, pixels.shape[1::-1])
            metadata |= {"size": pixels.shape[1::-1], "hasPixels": 1}
            self._write_images(input_file, row, pixels)
        if grid:
            data = json.dumps(grid.encode(prediction.windows, prediction.evidence))
            script = f'setHeatMap("{key}", {data})'.encode()
            write_asset(self._directory, key + page_files.HEAT_MAP_SUFFIX, script)
            metadata["windowCount"] = len(prediction.centres)

    def _write_images(self, input_file: LinkedFile, row: Row, pixels: np.ndarray) -> None:
        key = input_file.key
        if max(pixels.shape[:2]) > viewer.THUMBNAIL_SIZE:
            if input_file.path.suffix.lower() in _BROWSER_SUFFIXES:
                relative_path = os.path.relpath(input_file.path.resolve(), self._directory)
                self.metadata[key]["originalUrl"] = viewer.create_relative_url(relative_path)
            if self._reserve_preview(key, row):
                pixels = viewer.resize_to_fit(pixels, viewer.PREVIEW_SIZE)
                write_asset(self._directory, key + PREVIEW_SUFFIX, viewer.encode_jpeg(pixels))
                self.metadata[key]["hasPreview"] = 1
        write_asset(self._directory, key + THUMBNAIL_SUFFIX, viewer.encode_thumbnail(pixels))

    def _reserve_preview(self, key: str, row: Row) -> bool:
        """Returns whether `row` is among the top MAX_PREVIEWS, and deletes an evicted preview."""
        heapq.heappush(self._preview_heap, ((self._priority(row), -len(self.metadata)), key))
        if len(self._preview_heap) <= MAX_PREVIEWS:
            return True
        _, evicted_key = heapq.heappop(self._preview_heap)
        if self.metadata[evicted_key].pop("hasPreview", None):
            (self._directory / page_files.ASSET_DIRECTORY / (evicted_key + PREVIEW_SUFFIX)).unlink()
        return evicted_key != key

    def _write_evidence_thumbnail(self, key: str, prediction: Prediction) -> WindowGrid | None:
        evidence = prediction.evidence
        # The tiles of a file without coordinates are placed in one row.
        if evidence is None or not np.ptp(prediction.centres[:, 1]):
            return None
        indices, origin, cell_size = _create_tile_grid(prediction.centres, evidence)
        size = np.multiply(cell_size, indices.shape[::-1]).tolist()
        self.metadata[key] |= {"size": size, "origin": origin}
        opacity = evidence[indices][..., None]
        pixels = (1 - opacity) * 215 + opacity * np.array([[EVIDENCE_COLOR]])
        pixels = np.where(indices[..., None] < 0, 255, pixels).astype(np.uint8)
        repeats = math.ceil(viewer.THUMBNAIL_SIZE / max(indices.shape))
        pixels = pixels.repeat(repeats, axis=0).repeat(repeats, axis=1)
        write_asset(self._directory, key + THUMBNAIL_SUFFIX, viewer.encode_thumbnail(pixels))
        return WindowGrid(indices, [0, 0], cell_size)


def _create_image_grid(centers: np.ndarray, image_size: tuple[int, ...]) -> WindowGrid | None:
    """Assigns each window the cell around its center. Outer windows also cover the margins."""
    if len(centers) == 1:
        return None
    cells, padding, origin, cell_size = [], [], [], []
    for coordinates, length in zip(centers.T, image_size, strict=True):
        positions, cell_indices = np.unique(coordinates, return_inverse=True)
        if len(positions) <= 2:  # two centers can be one pixel apart, which is too small a cell
            positions = (np.arange(len(positions)) + 0.5) * length / len(positions)
        stride = float(np.diff(positions).mean()) if len(positions) > 1 else length
        margin = max(0, math.ceil(positions[0] / stride - 0.5))
        cells.append(cell_indices)
        padding.append((margin, margin))
        origin.append(float(positions[0] - (margin + 0.5) * stride))
        cell_size.append(stride)
    columns, rows = cells
    indices = np.full((rows.max() + 1, columns.max() + 1), -1)
    indices[rows, columns] = np.arange(len(centers))
    return WindowGrid(np.pad(indices, padding[::-1], "edge"), origin, cell_size)


def _create_tile_grid(centers: np.ndarray, evidence: np.ndarray) -> WindowGrid:
    """Bins tiles that need not lie on a grid. A cell keeps the tile with the highest evidence."""
    offsets = centers[:20, None] - centers[None]
    distances = np.abs(offsets).max(axis=2).astype(float)
    nearest = np.where(distances > 0, distances, np.inf).min(axis=1)
    stride = float(max(np.median(nearest), np.ptp(centers, axis=0).max() / _MAX_GRID_SIZE))
    first_center = centers.min(axis=0)
    columns, rows = np.floor((centers - first_center[None]) / stride + 0.5).astype(int).T
    indices, order = np.full((rows.max() + 1, columns.max() + 1), -1), np.argsort(evidence)
    indices[rows[order], columns[order]] = order
    return WindowGrid(indices, (first_center - stride / 2).tolist(), [stride, stride])
