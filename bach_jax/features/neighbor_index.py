"""Searches all tiles of a cohort by cosine similarity, in a cached 8-bit copy of their features.

Each feature file has its own index file, so a changed file or a killed process costs only that one.
It has one record for each tile, and then two float32 vectors: the center and the mean feature.
A record stores `unit vector - center` as `scale * codes`, and the exact `unit vector @ center`.
Centering keeps the rounding error small even if all tiles have a similarity near 1.
"""

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bach_jax.core import progress
from bach_jax.core.cache.entries import CacheEntry, explain_write_errors
from bach_jax.core.errors import InputError
from bach_jax.core.files import compute_short_hash, replace_atomically
from bach_jax.core.locks import hold_lock
from bach_jax.core.prefetch import get_cpu_count, prefetch_map
from bach_jax.features.bag_files import BagFile, check_bag

_VERSION = 1
_BLOCK_VALUES = 2**23  # bytes of an index that a thread maps at once
_CAST_VALUES = 2**17  # converted to float32 at once, so that they stay in the L2 cache
MAX_TILE_COUNT = 50_000_000


def normalize_rows(values: np.ndarray) -> np.ndarray:
    """Return unit vectors [rows, width]. A row of zeros stays zero."""
    norms = np.sqrt(np.einsum("ij,ij->i", values, values))
    return values / np.where(norms, norms, 1)[:, None]


def _get_index_name(file: BagFile) -> str:
    """The ctime reveals a replacement that has the same size and mtime, as from an archive."""
    identity = str(file.path), file.size_and_mtime, file.path.stat().st_ctime_ns
    return f"{compute_short_hash((_VERSION, *identity))}.index"


class NeighborIndex:
    """Tiles are numbered consecutively: those of `files[i]` start at `offsets[i]`."""

    def __init__(self, directory: Path, files: Sequence[BagFile]) -> None:
        """Index `files`, which have one width. An invalid one is left out, and is in `errors`."""
        if (tile_count := sum(file.tile_count for file in files)) > MAX_TILE_COUNT:
            raise InputError(
                f"{directory} has {tile_count:,} tiles, and the limit is {MAX_TILE_COUNT:,}. "
                "Pass a directory with links to some of its files."
            )
        self._width = width = files[0].width
        self._record_type = np.dtype([("scale", "f4"), ("product", "f4"), ("codes", "i1", width)])
        self._block_size = _BLOCK_VALUES // width
        names = list(map(_get_index_name, files))
        with explain_write_errors():
            self.cache = CacheEntry(f"explorer/{compute_short_hash(str(directory))}")
            paths = {self.cache.path / name: file for name, file in zip(names, files, strict=True)}
            with hold_lock(self.cache.path / ".lock"):
                errors = self._write_missing(paths)
        self.errors = list(errors.values())
        self._paths = [path for path in paths if path not in errors]
        self.files = [paths[path] for path in self._paths]
        self.key = compute_short_hash([path.name for path in self._paths])
        self.offsets = np.cumsum([0, *(file.tile_count for file in self.files)])
        vectors = np.empty((2, len(self.files), width), np.float32)
        for index, (file, path) in enumerate(zip(self.files, self._paths, strict=True)):
            offset = file.tile_count * self._record_type.itemsize
            vectors[:, index] = np.fromfile(path, np.float32, offset=offset).reshape(2, width)
        self._centers, self.means = vectors

    def _write_missing(self, paths: dict[Path, BagFile]) -> dict[Path, str]:
        """Also delete the index files of earlier contents. Return the errors by index path."""
        for path in set(self.cache.path.glob("*.index")) - paths.keys():
            path.unlink()

        def is_missing(path: Path) -> bool:
            size = paths[path].tile_count * self._record_type.itemsize + 8 * self._width
            return not path.is_file() or path.stat().st_size != size

        def try_write(path: Path) -> str:
            try:
                self._write_file(paths[path], path)
            except InputError as error:
                return str(error)
            return ""

        missing, errors = list(filter(is_missing, paths)), {}
        with progress.track_task("Indexing", len(missing)) as update:
            for index, error in enumerate(prefetch_map(try_write, missing)):
                if error:
                    errors[missing[index]] = error
                else:
                    self.cache.record_write(missing[index].stat().st_size)
                update(index + 1, "")
        return errors

    def _write_file(self, file: BagFile, path: Path) -> None:
        check_bag(file)
        total, step = np.zeros(self._width), _BLOCK_VALUES // 8 // self._width
        with replace_atomically(path) as temporary_path, temporary_path.open("wb") as stream:
            for start in range(0, file.tile_count, step):
                values = file.read(np.arange(start, min(start + step, file.tile_count)))
                total += values.sum(axis=0)
                values = normalize_rows(values)
                if not start:
                    center = values.mean(axis=0)
                records = np.empty(len(values), self._record_type)
                records["product"] = values @ center
                values -= center
                records["scale"] = np.maximum(np.abs(values).max(axis=1), 1e-20) / 127
                values /= records["scale"][:, None]
                records["codes"] = np.rint(values, out=values)
                stream.write(records.tobytes())
            stream.write(np.array([center, total / file.tile_count], np.float32).tobytes())

    def _map_records(self, file_index: int, start: int, count: int) -> np.ndarray:
        path, offset = self._paths[file_index], start * self._record_type.itemsize
        try:
            return np.asarray(np.memmap(path, self._record_type, "r", offset, count))
        except FileNotFoundError as error:
            raise InputError(
                f"{self.files[file_index].path} has changed, or its index was deleted from the "
                "cache. Repeat the command."
            ) from error

    def locate_tiles(self, tile_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the index of each tile's file, and its row in that file."""
        file_indices = np.searchsorted(self.offsets, tile_ids, side="right") - 1
        return file_indices, tile_ids - self.offsets[file_indices]

    def read_vectors(self, tile_ids: np.ndarray) -> np.ndarray:
        """Return the tiles' unit vectors, float32 [tiles, width], as rounded in the index."""
        vectors = np.empty((len(tile_ids), self._width), np.float32)
        for vector, file_index, row in zip(vectors, *self.locate_tiles(tile_ids), strict=True):
            (record,) = self._map_records(file_index, row, 1)
            vector[:] = self._centers[file_index] + record["scale"] * record["codes"]
        return vectors

    def search(
        self, tile_id: int, count: int, file_indices: Sequence[int]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the ids and similarities of the nearest other tiles in `file_indices`."""
        file_index, row = self.locate_tiles(np.array([tile_id]))
        (query,) = normalize_rows(self.files[file_index[0]].read(row))
        similarities = np.full(self.offsets[-1], -np.inf, np.float32)

        def scan_blocks(blocks: Sequence[tuple[int, int]]) -> None:
            for index, start in blocks:
                size = min(self._block_size, self.files[index].tile_count - start)
                records, center = self._map_records(index, start, size), self._centers[index]
                residual, first = query - center, self.offsets[index] + start
                parts = np.array_split(records["codes"], size * self._width // _CAST_VALUES + 1)
                products = np.concatenate([x.astype(np.float32).dot(residual) for x in parts])
                similarities[first : first + size] = (
                    records["scale"] * products + records["product"] + center @ residual
                )

        blocks = [
            (index, start)
            for index in file_indices
            for start in range(0, self.files[index].tile_count, self._block_size)
        ]
        batch_size = len(blocks) // (4 * get_cpu_count()) + 1
        list(prefetch_map(scan_blocks, itertools.batched(blocks, batch_size, strict=False)))
        similarities[tile_id] = -np.inf
        count = min(count, len(similarities))
        nearest = np.sort(np.argpartition(similarities, -count)[-count:])
        nearest = nearest[np.argsort(-similarities[nearest], kind="stable")]
        nearest = nearest[np.isfinite(similarities[nearest])]
        return nearest, np.clip(similarities[nearest], -1, 1)
