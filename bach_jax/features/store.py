"""The one store of encoded features: arrays in the disk cache, under keys that identify them.

A key covers the model's traced program and weights, the image, and `STAGE_VERSIONS`. It covers no
source text, so an edit that changes no number keeps the stored features.
"""

import contextlib
import dataclasses
import logging
import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bach_jax.core import progress
from bach_jax.core.cache.entries import CacheEntry, explain_write_errors
from bach_jax.core.errors import InputError
from bach_jax.core.files import compute_short_hash
from bach_jax.core.locks import hold_lock
from bach_jax.features.pipeline import Pipeline
from bach_jax.images.prepared_image import PreparedImage
from bach_jax.images.slide import Slide
from bach_jax.io.slide_files import get_modification_time
from bach_jax.models.tracing import TracedProgram

# The stages around the model. Increment a version when an edit changes that stage's output:
# tests/features/test_stage_versions.py compares each with stored outputs, and fails until you do.
STAGE_VERSIONS = {"crops": 2, "stain": 1, "orientations": 1, "statistics": 1, "pooling": 1}


def hash_computation(pipeline: Pipeline, traced: TracedProgram) -> str:
    """Identify what `pipeline` computes from a crop. `traced` is its model."""
    settings = (pipeline.stain_method, pipeline.augments_stain, pipeline.orientations)
    thresholds = dataclasses.astuple(pipeline.nuclei) if pipeline.crops.is_dense else None
    return compute_short_hash((STAGE_VERSIONS, traced.compute_hash(), settings, thresholds))


def hash_image(image: PreparedImage, color_map: np.ndarray) -> str:
    """Identify the pixels of `image`, with their scale, their color map and their nuclei fit."""
    modification_time = None
    # A slide's key covers only samples of its pixels, and could miss an edit.
    if isinstance(image.image, Slide) and image.image.path.exists():
        modification_time = get_modification_time(image.image.path)
    fits = [np.asarray(x, np.float32).tobytes() for x in (color_map, image.nuclei) if x is not None]
    downsample_factor = float(image.image.downsample_factor)
    return compute_short_hash((image.key, modification_time, downsample_factor, fits))


class FeatureStore:
    """One encoder's arrays. Its cache entry is pinned for as long as this object is referenced."""

    def __init__(self, name: str, is_optional: bool) -> None:
        """An optional store only saves time: it may lose any array, and tolerates write errors."""
        self._is_optional, self._is_writable = is_optional, True
        self._entry: CacheEntry | None = None
        # RuntimeError is raised if the user has no home directory.
        with contextlib.suppress(OSError, RuntimeError) if is_optional else explain_write_errors():
            self._entry = CacheEntry(f"{'maps' if is_optional else 'features'}/{name}")

    def load(self, key: str) -> np.ndarray | None:
        """Return None if the array is absent, was evicted, or was truncated by a crash."""
        if self._entry:
            with contextlib.suppress(OSError, ValueError, EOFError):
                array = np.load(path := self.get_path(key))
                os.utime(path)  # for least-recently-used eviction
                return array
        return None

    def save(self, key: str, array: np.ndarray) -> None:
        if not (self._entry and self._is_writable):
            return
        temporary_path = self.get_path(f"{key}.{uuid.uuid4().hex}")
        try:
            with temporary_path.open("wb") as file:
                np.save(file, array)
                if not self._is_optional:
                    file.flush()
                    os.fsync(file.fileno())
            temporary_path.replace(self.get_path(key))
            self._entry.record_write(array.nbytes)
        except OSError as error:
            if not self._is_optional:
                raise
            self._is_writable = False
            logging.getLogger(__name__).info(
                "Cannot write the cache in %s (%s). Continuing without it.",
                temporary_path.parents[2],
                error,
            )
        finally:
            with contextlib.suppress(OSError):
                temporary_path.unlink()

    def fill(
        self,
        arrays: Mapping[int, StoredRows],
        compute_arrays: Callable[[list[int]], Iterator[np.ndarray]],
        title: str,
    ) -> None:
        """Save those of `arrays` that are missing. `compute_arrays` is given their indices."""
        with hold_lock(self._directory / ".lock"):  # two commands share the work
            missing = [i for i, rows in arrays.items() if not self.get_path(rows.key).exists()]
            if not missing:
                return
            stored_count = len(arrays) - len(missing)
            with progress.track_task(title, len(arrays), stored_count) as update:
                for index, array in zip(missing, compute_arrays(missing), strict=True):
                    if index == missing[0]:  # the first array gives the size of a row
                        row_count = sum(arrays[i].tile_count for i in missing)
                        self._check_free_space(row_count * array[0].nbytes)
                    with explain_write_errors():
                        self.save(arrays[index].key, array)
                    stored_count += 1
                    update(stored_count, "")

    def get_path(self, key: str) -> Path:
        return self._directory / f"{key}.npy"

    @property
    def _directory(self) -> Path:
        assert self._entry
        return self._entry.path

    def _check_free_space(self, required_bytes: int) -> None:
        directory = self._directory
        if required_bytes > (free_bytes := shutil.disk_usage(directory).free):
            raise InputError(
                f"The encoded features need {required_bytes / 1e9:,.1f} GB, and {directory.parent} "
                f"has {free_bytes / 1e9:,.1f}. Point BACH_JAX_CACHE at a larger disk. To fine-tune "
                "without stored maps, set train.cache=False in a new --workdir."
            )


class StoredRows(NamedTuple):
    """One image's array. It is mapped for each read, so a cohort need not fit in memory."""

    store: FeatureStore
    key: str
    tile_count: int

    def read(self, rows: np.ndarray | None = None) -> np.ndarray:
        path = self.store.get_path(self.key)
        return np.load(path) if rows is None else np.load(path, mmap_mode="r")[rows]
