"""Decodes, checks and measures each ROI once, and keeps the results in the cache.

A shard is one ArrayRecord file: the raw chunks of some images, and then their metadata as JSON.
A changed cohort adds shards for its new images only.
"""

import contextlib
import functools
import itertools
import json
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from array_record.python.array_record_module import ArrayRecordReader, ArrayRecordWriter

from bach_jax.config.nuclei import NucleiThresholds
from bach_jax.core import progress
from bach_jax.core.cache.entries import CacheEntry, explain_write_errors
from bach_jax.core.errors import InputError, format_list
from bach_jax.core.files import compute_short_hash
from bach_jax.core.locks import hold_lock
from bach_jax.core.prefetch import prefetch_map
from bach_jax.images import hashing
from bach_jax.images.chunked_roi import ChunkedRoi, split_into_chunks
from bach_jax.images.quality import QualityMetrics, measure_quality
from bach_jax.io.image_files import ImageFile, read_image
from bach_jax.io.resize import Shape
from bach_jax.stain import normalize
from bach_jax.stain.nuclei import fit_nuclei

# Increment this when the layout or any cached value changes. A test compares the values with
# stored ones.
CACHE_VERSION = 1
_IMAGES_PER_SHARD = 64
_MAX_OPEN_SHARDS = 64  # macOS allows a process 256 open files by default
_MAX_MEMORY_BYTES = 2**30  # of RGBA pixels in memory; their downsampled levels add a third
_SHAPE_BYTES = 12  # a chunk's record starts with its shape, as three uint32
_DEFAULT_THRESHOLDS = NucleiThresholds()

type _Metadata = dict[str, Any]  # of one image, as JSON


class CachedRoi(NamedTuple):
    image_size: Shape
    fingerprint: hashing.Fingerprint
    quality: QualityMetrics  # at the image's own scale
    nuclei: np.ndarray
    stains: dict[str, normalize.StainFit]  # by method
    shard: Path
    first_chunk: int  # the index of its first record in `shard`


class RoiCache:
    """The pixels and measurements of `sources`, by index. Missing entries are computed first."""

    def __init__(
        self,
        sources: Sequence[ImageFile],
        root: Path,
        thresholds: NucleiThresholds = _DEFAULT_THRESHOLDS,
    ) -> None:
        """`root` is the cohort's directory, zip file or table."""
        directory = root if root.is_dir() or root.suffix.lower() == ".zip" else root.parent
        key = compute_short_hash((str(directory), CACHE_VERSION, thresholds))
        versions = {source: _get_file_version(source) for source in sources}
        errors: list[str] = []
        with explain_write_errors():
            self._entry = CacheEntry(f"prepared/{key}")
            with hold_lock(self._entry.path / ".lock"):
                cached = _load_shards(self._entry.path)
                missing = {s: version for s, version in versions.items() if version not in cached}
                images = _process_images(missing, thresholds, errors.append)
                for first in images:
                    shard = self._entry.path / f"{time.time_ns():x}.array_record"
                    others = itertools.islice(images, _IMAGES_PER_SHARD - 1)
                    cached |= _write_shard(shard, itertools.chain([first], others))
                    self._entry.record_write(shard.stat().st_size)
        if errors:
            raise InputError(
                f"{len(errors)} of the images in {root} do not exist or cannot be read:"
                + format_list(errors)
            )
        self.rois = [cached[versions[source]] for source in sources]
        mean_bytes = np.mean([4 * math.prod(roi.image_size) for roi in self.rois])
        max_image_count = int(_MAX_MEMORY_BYTES / mean_bytes)
        self._get_buffers = functools.lru_cache(max_image_count)(lambda index: dict[Any, Any]())
        self._get_reader = functools.lru_cache(_MAX_OPEN_SHARDS)(_open_shard)
        self._read_lock = threading.Lock()

    def open_roi(self, index: int, downsample_factor: float, mpp: float | None) -> ChunkedRoi:
        """Return a lazy image. Only the most recently used images keep pixels in memory."""
        read_chunk = functools.partial(self._read_chunk, self.rois[index])
        get_buffers = functools.partial(self._get_buffers, index)
        image_size = self.rois[index].image_size
        return ChunkedRoi(read_chunk, get_buffers, image_size, downsample_factor, mpp)

    def _read_chunk(self, roi: CachedRoi, chunk_index: int) -> np.ndarray:
        try:
            with self._read_lock:
                (record,) = self._get_reader(roi.shard).read([roi.first_chunk + int(chunk_index)])
        except RuntimeError as error:
            roi.shard.unlink(missing_ok=True)
            raise InputError(
                f"The cached images in {roi.shard} were damaged or removed. "
                "Repeat the command to prepare them again and resume."
            ) from error
        shape = np.frombuffer(record, "<u4", 3).tolist()
        return np.frombuffer(record, np.uint8, offset=_SHAPE_BYTES).reshape(shape)


def _get_file_version(source: ImageFile) -> str:
    """Return a key that changes when `source` is renamed or rewritten, or "" if it is missing."""
    try:
        stat = source.path.stat()
    except OSError:
        return ""
    return compute_short_hash((str(source), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))


def _process_images(
    versions: dict[ImageFile, str], thresholds: NucleiThresholds, on_error: Callable[[str], None]
) -> Iterator[tuple[list[np.ndarray], _Metadata]]:
    """Yield the chunks and metadata of each readable image."""

    def process_image(source: ImageFile) -> tuple[list[np.ndarray], _Metadata] | InputError:
        try:
            pixels = read_image(source)
        except InputError as error:
            return error
        stains = {method: normalize.fit_stain(method, pixels) for method in normalize.METHODS}
        return (
            split_into_chunks(pixels),
            {
                "path": str(source.path),
                "member": source.member,
                "version": versions[
                    source
                ],  # from before the read, so a concurrent edit is detected
                "image_size": pixels.shape[1::-1],
                "digest": hashing.compute_digest(pixels),
                "perceptual_hashes": hashing.compute_perceptual_hashes(pixels),
                "quality": measure_quality(pixels),
                "nuclei": fit_nuclei(pixels, thresholds).tolist(),
                "stains": {method: normalize.to_json(stain) for method, stain in stains.items()},
            },
        )

    with progress.track_task("Preparing images", len(versions)) as update:
        for done_count, result in enumerate(prefetch_map(process_image, versions), start=1):
            if isinstance(result, InputError):
                on_error(str(result))
            else:
                yield result
            update(done_count, "")


def _write_shard(
    path: Path, images: Iterable[tuple[list[np.ndarray], _Metadata]]
) -> dict[str, CachedRoi]:
    """Return the written images by version. An interrupted shard has no valid metadata."""
    entries: list[_Metadata] = []
    chunk_count = 0
    try:
        # Compression would take longer than all other steps together, and saves little.
        with contextlib.closing(ArrayRecordWriter(str(path), "group_size:1,uncompressed")) as file:
            for chunks, metadata in images:
                entries.append(metadata | {"first_chunk": chunk_count})
                chunk_count += len(chunks)
                for chunk in chunks:
                    file.write(np.array(chunk.shape, "<u4").tobytes() + chunk.tobytes())
            file.write(json.dumps(entries).encode())
    except RuntimeError as error:  # how ArrayRecord reports a full disk
        raise OSError(str(error)) from error
    return {entry["version"]: _parse_metadata(entry, path) for entry in entries}


def _open_shard(path: Path) -> ArrayRecordReader:
    """Disable read-ahead, since access is random."""
    return ArrayRecordReader(str(path), "readahead_buffer_size:0", file_reader_buffer_size=2**15)


def _load_shards(directory: Path) -> dict[str, CachedRoi]:
    """Return the up-to-date images by version, and delete the shards that have none."""
    cached: dict[str, CachedRoi] = {}
    for shard in sorted(directory.glob("*.array_record")):
        try:
            with contextlib.closing(_open_shard(shard)) as reader:
                entries = json.loads(reader.read([max(reader.num_records() - 1, 0)])[0])
        except RuntimeError, ValueError, IndexError:  # truncated or interrupted
            entries = []
        current = {x["version"]: _parse_metadata(x, shard) for x in entries if _is_current(x)}
        if not current:
            shard.unlink(missing_ok=True)
        cached |= current
    return cached


def _is_current(entry: _Metadata) -> bool:
    return _get_file_version(ImageFile(Path(entry["path"]), entry["member"])) == entry["version"]


def _parse_metadata(entry: _Metadata, shard: Path) -> CachedRoi:
    return CachedRoi(
        tuple(entry["image_size"]),
        hashing.Fingerprint(entry["digest"], entry["perceptual_hashes"]),
        QualityMetrics(*entry["quality"]),
        np.array(entry["nuclei"], np.float32),
        {method: normalize.from_json(stain) for method, stain in entry["stains"].items()},
        shard,
        entry["first_chunk"],
    )
