"""Decodes the tiles of a TIFF page to RGB. The decoders release the GIL."""

import contextlib
import functools
import itertools
import math
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import cv2
import imagecodecs
import numpy as np
import simplejpeg
import tifffile
from tifffile import COMPRESSION, PHOTOMETRIC

from bach_jax.io import image_files
from bach_jax.io.stored_levels import REDUCTIONS, StoredLevel, store_reduced

_JPEG2000_CODECS = (33003, 33004, 33005, 34712)
_APERIO_YCBCR = 33003
_START_OF_IMAGE = b"\xff\xd8"
_END_OF_IMAGE = b"\xff\xd9" + bytes(3072)  # libjpeg decodes the last 3 KB of its input more slowly
# libjpeg only warns about corrupt data. These of its warnings are about harmless quirks of writers.
_HARMLESS_WARNING = re.compile(r"\b\d extraneous bytes|Invalid SOS|JFIF revision|Adobe color")
# Without this marker, libjpeg assumes that the RGB tiles of Aperio's files are YCbCr.
_ADOBE_RGB_MARKER = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"
_MAX_SKIPPED_BYTES = 2**16  # between two tiles that one system call reads
# Each codec has its own exception type, and all derive from these.
_DECODING_ERRORS = (RuntimeError, ValueError, KeyError)


class TiffLevel(StoredLevel):
    """Channels may be interleaved, in planes of one page, or in separate pages."""

    def __init__(self, pages: Sequence[tifffile.TiffPage | tifffile.TiffFrame]) -> None:
        page = pages[0].keyframe
        assert page is not None
        self.pages, self.keyframe = pages, page
        if page.compression not in tifffile.TIFF.DECOMPRESSORS:
            raise ValueError(f"its compression {page.compression} is not supported")
        self._file = page.parent.filehandle
        self._offsets = [list(page.dataoffsets) for page in pages]
        self._byte_counts = [list(page.databytecounts) for page in pages]
        if np.add(self._offsets, self._byte_counts).max(initial=0) > self._file.size:
            raise EOFError("it is truncated")
        # A segment is a stored tile or strip. Strips are joined until they can be reduced.
        segment_height, width = (
            page.tile[-2:] if page.tile else (page.rowsperstrip, page.imagewidth)
        )
        self._segment_size = (width, segment_height)
        self._segment_row_count = math.ceil(page.imagelength / segment_height)
        height = math.lcm(segment_height, REDUCTIONS[-1])
        tile_size = (width + -width % REDUCTIONS[-1], height)
        super().__init__((page.imagewidth, page.imagelength), tile_size)
        self._plane_count = page.shaped[0]
        if len(page.dataoffsets) < self._plane_count * self._segment_row_count * self.column_count:
            raise EOFError("it lists too few tiles")
        if self.column_count > 1 and tile_size[0] != width:
            raise ValueError(f"a tile width of {width} is not supported")
        # These read from the shared file position, which threads must not do.
        self._decode_segment = page.decode
        self._jpeg_prefix = self._find_jpeg_prefix()

    def get_tile_weights(self) -> np.ndarray:
        step = self.tile_size[1] // self._segment_size[1]
        byte_counts = self._byte_counts[0][: self._segment_row_count * self.column_count]
        return np.reshape(byte_counts, (-1, self.column_count))[::step].ravel().astype(float)

    def decode_tiles(
        self, row: int, columns: Sequence[int], reduction: int, tiles: np.ndarray
    ) -> Iterator[tuple[int, bool]]:
        is_direct = self._jpeg_prefix is not None and self._segment_size == self.tile_size
        height, width = tiles.shape[1:3]
        indices = [row * self.column_count + column for column in columns]
        segments = self._read_segments(0, indices) if is_direct else itertools.repeat(None)
        for column, data in zip(columns, segments, strict=False):
            tile = tiles[column - columns[0]]
            try:
                if data and not self._is_cropped(row, column, jpeg := self._complete_jpeg(data)):
                    decoded = _decode_jpeg(jpeg, min_height=height, min_width=width, buffer=tile)
                    if decoded.shape != tile.shape:
                        yield column, True
                elif (pixels := self._decode_samples(row, column)) is None:
                    yield column, False
                else:
                    store_reduced(self._convert_to_rgb(pixels), reduction, tile)
            except _DECODING_ERRORS:
                yield column, True

    def _read_segments(self, page_index: int, indices: Sequence[int]) -> list[memoryview]:
        """Segments that are close together in the file are read with one system call."""
        offsets, byte_counts = self._offsets[page_index], self._byte_counts[page_index]
        spans = [(offsets[i], offsets[i] + (offsets[i] and byte_counts[i])) for i in indices]
        start, stop = min(spans)[0], max(end for _, end in spans)
        if stop - start > sum(end - offset for offset, end in spans) + _MAX_SKIPPED_BYTES:
            return [self._read_segments(page_index, [index])[0] for index in indices]
        data = memoryview(os.pread(self._file.fileno(), stop - start, start))
        if len(data) < stop - start:
            raise EOFError("it is truncated")
        return [data[offset - start : end - start] for offset, end in spans]

    def _find_jpeg_prefix(self) -> bytes | None:
        """Return what makes a tile a complete JPEG file, or None unless tiles are color JPEG."""
        page = self.keyframe
        is_color = page.shaped[-1] == 3 and page.bitspersample == 8
        if page.compression != COMPRESSION.JPEG or not is_color:
            return None
        tables = (page.jpegtables or b"")[2:-2]
        for index in np.argsort(-np.array(self._byte_counts[0]))[:8].tolist():
            with contextlib.suppress(*_DECODING_ERRORS):  # a damaged tile, or a lossless one
                data = _START_OF_IMAGE + tables + self._read_segments(0, [index])[0][2:]
                simplejpeg.decode_jpeg(data, min_height=1, min_width=1, strict=False)
                # Only chroma is ever subsampled, whatever the tag says.
                is_subsampled = simplejpeg.decode_jpeg_header(data, strict=False)[3] != "444"
                is_rgb = page.photometric == PHOTOMETRIC.RGB and not is_subsampled
                return _START_OF_IMAGE + (_ADOBE_RGB_MARKER if is_rgb else b"") + tables
        return None

    def _is_cropped(self, row: int, column: int, jpeg: bytes) -> bool:
        """Some writers do not pad the tiles at a level's edges."""
        if row + 1 < self.row_count and column + 1 < self.column_count:
            return False
        return simplejpeg.decode_jpeg_header(jpeg, strict=False)[1::-1] != self.tile_size

    def _complete_jpeg(self, data: memoryview) -> bytes:
        assert self._jpeg_prefix
        if data[:2] != _START_OF_IMAGE:
            raise ValueError("the tile does not start with a JPEG marker")
        return b"".join([self._jpeg_prefix, data[2:], _END_OF_IMAGE])

    def _decode_samples(self, row: int, column: int) -> np.ndarray | None:
        """Return a tile [height, width, samples] as stored, or None if the file omits it."""
        step = self.tile_size[1] // self._segment_size[1]
        segment_rows = range(row * step, min((row + 1) * step, self._segment_row_count))
        channels = []
        for page_index, plane in np.ndindex(len(self.pages), self._plane_count):
            start = plane * self._segment_row_count
            indices = [(start + offset) * self.column_count + column for offset in segment_rows]
            segments = self._read_segments(page_index, indices)
            if not all(segments):
                return None
            pairs = zip(segments, indices, strict=True)
            channels.append(np.concatenate([self._decode(page_index, *pair) for pair in pairs]))
        return np.dstack(channels) if len(channels) > 1 else channels[0]

    def _decode(self, page_index: int, data: memoryview, index: int) -> np.ndarray:
        """Return one segment [height, width, samples], with YCbCr converted to RGB."""
        page = self.keyframe
        is_ycbcr = page.photometric == PHOTOMETRIC.YCBCR
        if self._jpeg_prefix:
            return _decode_jpeg(self._complete_jpeg(data))
        if page.compression in _JPEG2000_CODECS and page.shaped[-1] == 3:
            header = imagecodecs.jpeg2k_info(data)
            is_ycbcr |= page.compression == _APERIO_YCBCR
            # The decoder converts the colors if the stream itself shows that they are not RGB.
            is_stated = header["colorspace"] == imagecodecs.JPEG2K.CLRSPC.SYCC
            is_ycbcr &= not (is_stated or header["mct"] or header["subsampling"])
        elif page.compression in tifffile.TIFF.IMAGE_COMPRESSIONS:
            is_ycbcr = False
        tables = self.pages[page_index].jpegtables
        segment = self._decode_segment(bytes(data), index, jpegtables=tables)[0]
        assert segment is not None
        if is_ycbcr and segment.shape[-1] == 3:
            return cv2.cvtColor(segment[0][..., [0, 2, 1]], cv2.COLOR_YCrCb2RGB)
        return segment[0]

    def _convert_to_rgb(self, samples: np.ndarray) -> np.ndarray:
        page = self.keyframe
        if page.photometric == PHOTOMETRIC.PALETTE:
            assert page.colormap is not None
            return (page.colormap.T >> 8).astype(np.uint8)[samples[..., 0]]
        if samples.dtype != np.uint8:
            samples = np.minimum(samples >> self._excess_bit_count, 255).astype(np.uint8)
        if page.photometric == PHOTOMETRIC.YCBCR and self._plane_count == 3:
            return cv2.cvtColor(samples[..., [0, 2, 1]], cv2.COLOR_YCrCb2RGB)
        has_alpha = any(page.extrasamples)  # 0 is an unspecified sample, such as padding
        return image_files.convert_to_rgb(samples[..., : 4 if has_alpha else 3])

    @functools.cached_property
    def _excess_bit_count(self) -> int:
        """A 16-bit file may hold 10 to 14 bits. All tiles must be scaled alike."""
        weights, depths = self.get_tile_weights(), [8]
        shuffled = np.random.default_rng(0).permutation(len(weights))
        for index in shuffled[np.argsort(-weights[shuffled], kind="stable")[:8]].tolist():
            with contextlib.suppress(*_DECODING_ERRORS):
                if (samples := self._decode_samples(*divmod(index, self.column_count))) is not None:
                    depths.append(image_files.infer_bit_depth(samples[..., :3]))
        return max(depths) - 8


def _decode_jpeg(data: bytes, **options: Any) -> np.ndarray:
    """Raise ValueError if `data` is corrupt. imagecodecs and OpenCV would return wrong pixels."""
    try:
        return simplejpeg.decode_jpeg(data, **options)
    except ValueError as error:
        if not _HARMLESS_WARNING.search(str(error)):
            raise
    return simplejpeg.decode_jpeg(data, strict=False, **options)
