"""Identifies an image by its pixels, regardless of its file name and orientation."""

import collections
import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from bach_jax.io.resize import compute_level_size, downsample_image

ORIENTATIONS = range(8)
_MAX_HAMMING_DISTANCE = 24  # of 256 bits. Unrelated images differ in about 128.
MAX_RESTAINED_DISTANCE = 64  # after stain normalization. Fine detail must confirm such a match.
_MIN_DETAIL_CORRELATION = 0.65  # restained copies reach 0.7
_MIN_SIGN_CORRELATION = 0.5  # unrelated images reach 0.15, or 0.4 with the same tissue contour
_MIN_SET_BITS = 8  # the hash of a more uniform image is not distinctive
_DETAIL_SIZE, _MIN_LAPLACIAN = 64, 2  # in pixels, and in gray levels
_DETAIL_HASH = re.compile(f"[0-9a-f]{{{_DETAIL_SIZE**2 // 2}}}")  # two bit planes, in hexadecimal
_MAX_BUCKET_SIZE = 32  # images under one key, which bounds the cost of a search


def compute_digest(pixels: np.ndarray) -> str:
    """Return an exact hash of the shape and the pixels."""
    hasher = hashlib.sha256(repr(pixels.shape).encode())
    hasher.update(np.ascontiguousarray(pixels).data)
    return hasher.hexdigest()[:32]


def apply_orientation(image: np.ndarray, orientation: int) -> np.ndarray:
    """Apply one of the eight rotations and flips. Orientation 0 is the identity."""
    image = image.swapaxes(0, 1) if orientation & 4 else image
    image = image[::-1] if orientation & 2 else image
    return image[:, ::-1] if orientation & 1 else image


def compute_perceptual_hashes(pixels: np.ndarray) -> list[str]:
    """Return 256 bits for each orientation, robust to resizing, compression and recoloring."""
    gray = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY).astype(np.float32)
    upright, sideways = downsample_image(gray, (17, 16)), downsample_image(gray, (16, 17))
    views = [apply_orientation(sideways if index & 4 else upright, index) for index in ORIENTATIONS]
    return [np.packbits(np.diff(view, axis=1) > 0).tobytes().hex() for view in views]


def compute_detail_hash(pixels: np.ndarray) -> str:
    """Return the signs of a thumbnail's Laplacian as two bit planes. Flat areas set neither."""
    gray = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY).astype(np.float32)
    size = max(1, min(_DETAIL_SIZE, min(gray.shape) // 3))  # JPEG removes finer detail
    thumbnail = downsample_image(gray, (size, size))
    thumbnail = cv2.resize(thumbnail, (_DETAIL_SIZE,) * 2, interpolation=cv2.INTER_LANCZOS4)
    laplacian = cv2.Laplacian(thumbnail, cv2.CV_32F) * (_DETAIL_SIZE / size) ** 2
    return np.packbits([laplacian > _MIN_LAPLACIAN, laplacian < -_MIN_LAPLACIAN]).tobytes().hex()


def is_blank_detail(detail_hash: str) -> bool:
    return set(detail_hash) == {"0"}


def has_same_detail(first: str, second: str, orientation: int) -> bool:
    """Like `is_duplicate`, for two detail hashes. `orientation` is applied to `second`."""
    bits = np.unpackbits(np.frombuffer(bytes.fromhex(first + second), np.uint8))
    planes = bits.reshape(2, 2, _DETAIL_SIZE, _DETAIL_SIZE).astype(np.float32)
    first_signs, second_signs = planes[:, 0] - planes[:, 1]
    second_signs = apply_orientation(second_signs, orientation)
    return _are_correlated(first_signs, second_signs, _MIN_SIGN_CORRELATION)


class Fingerprint(NamedTuple):
    """The hashes that identify an image without its pixels. Its feature file stores them."""

    digest: str
    perceptual_hashes: list[str]
    detail_hash: str = ""

    @classmethod
    def from_pixels(cls, pixels: np.ndarray) -> Fingerprint:
        hashes = compute_perceptual_hashes(pixels)
        return cls(compute_digest(pixels), hashes, compute_detail_hash(pixels))

    def to_metadata(self) -> dict[str, str]:
        return {
            "image_digest": self.digest,
            "image_hashes": " ".join(self.perceptual_hashes),
            "image_detail": self.detail_hash,
        }

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str]) -> Fingerprint | None:
        """Return None for another tool's file."""
        hashes = re.findall("[0-9a-f]{64}", metadata.get("image_hashes", ""))[: len(ORIENTATIONS)]
        detail = _DETAIL_HASH.fullmatch(metadata.get("image_detail", ""))
        digest = metadata.get("image_digest", "")
        return cls(digest, hashes, detail[0] if detail else "") if hashes else None


class PerceptualHashIndex:
    """Finds similar perceptual hashes without comparing all pairs.

    Two hashes within `_MAX_HAMMING_DISTANCE` have an equal row or column in their 16×16 bits.
    Most pairs at a slightly larger distance do too.
    """

    def __init__(self) -> None:
        self._buckets: dict[int, list[tuple[int, int]]] = collections.defaultdict(list)

    def add(self, index: int, perceptual_hash: str) -> None:
        item = index, int(perceptual_hash, 16)
        for key in _compute_bucket_keys([perceptual_hash])[0]:
            if len(self._buckets[key]) < _MAX_BUCKET_SIZE:
                self._buckets[key].append(item)

    def find_neighbors(
        self, perceptual_hashes: Sequence[str], max_distance: int = _MAX_HAMMING_DISTANCE
    ) -> list[tuple[int, int]]:
        """Return (index, orientation) of the entries near one image's hashes, nearest first."""
        matches = set()
        for orientation, keys in enumerate(_compute_bucket_keys(perceptual_hashes)):
            bits = int(perceptual_hashes[orientation], 16)
            if (ones := bits.bit_count()) < _MIN_SET_BITS:
                continue
            limit = min(max_distance, ones // 2) if ones >= 2 * _MAX_HAMMING_DISTANCE else ones // 4
            for key in keys:
                for index, other_bits in self._buckets.get(key, ()):
                    if (distance := (bits ^ other_bits).bit_count()) <= limit:
                        matches.add((distance, index, orientation))
        return [(index, orientation) for _, index, orientation in sorted(matches)]


def _compute_bucket_keys(hashes: Sequence[str]) -> list[list[int]]:
    """Return each hash's keys: one for each row and column, and one for the whole hash."""
    packed = np.frombuffer(bytes.fromhex("".join(hashes)), np.uint8)
    bits = np.unpackbits(packed).reshape(-1, 16, 16)
    lines = np.concatenate([bits, bits.swapaxes(1, 2)], axis=1) @ (1 << np.arange(16))
    line_keys = (lines + (np.arange(32) << 16)).tolist()
    return [[*keys, -int(text, 16)] for keys, text in zip(line_keys, hashes, strict=True)]


def is_duplicate(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two images [h, w, 3] have the same fine detail, which separate captures never do."""
    size = compute_level_size(min(first.shape[1::-1], second.shape[1::-1]), 2)
    grays = (cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) for image in (first, second))
    details = [cv2.Laplacian(downsample_image(gray, size), cv2.CV_32F).ravel() for gray in grays]
    return _are_correlated(details[0], details[1], _MIN_DETAIL_CORRELATION)


def _are_correlated(first: np.ndarray, second: np.ndarray, threshold: float) -> bool:
    return bool(np.vdot(first, second) > threshold * np.linalg.norm(first) * np.linalg.norm(second))


def are_close(first: str, second: str) -> bool:
    """Whether two perceptual hashes are similar enough to show one image without confirmation."""
    index = PerceptualHashIndex()
    index.add(0, first)
    return bool(index.find_neighbors([second]))
