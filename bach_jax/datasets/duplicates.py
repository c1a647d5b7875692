"""Finds samples that are the same image, even if re-encoded, resized, rotated or restained."""

import collections
import logging
from collections.abc import Iterator

import numpy as np

from bach_jax.core.errors import InputError, format_list
from bach_jax.datasets.dataset import Dataset
from bach_jax.images import hashing

_MAX_CANDIDATES = 3  # the nearest few are enough to connect a set of duplicates of any size


def find_duplicates(dataset: Dataset) -> list[tuple[int, int]]:
    """Return pairs of sample indices. Raise InputError if a pair has no label in common."""
    samples = dataset.cohort.samples
    # A slide has one sample for each of its classes.
    keys = [sample.slide_labels or index for index, sample in enumerate(samples)]
    labels = collections.defaultdict(set)
    for key, sample in zip(keys, samples, strict=True):
        labels[key].add((sample.label, sample.event))

    def format_pairs(pairs: list[tuple[int, int]], limit: int) -> str:
        lines = (f"{samples[a].file} and {samples[b].file}" for a, b in pairs)
        return format_list(dict.fromkeys(lines), limit)

    pairs = list(_iterate_duplicate_pairs(dataset))
    if conflicts := [(a, b) for a, b in pairs if labels[keys[a]].isdisjoint(labels[keys[b]])]:
        raise InputError(
            "Some images appear twice, under different labels. "
            f"Remove the wrong one of each pair:{format_pairs(conflicts, 50)}"
        )
    if pairs:
        logging.getLogger(__name__).warning(
            "Some images are copies, so each pair stays on one side of every split:%s",
            format_pairs(pairs, 10),
        )
    return pairs


def _iterate_duplicate_pairs(dataset: Dataset) -> Iterator[tuple[int, int]]:
    index_by_digest: dict[str, int] = {}
    hash_index, visited_slides = hashing.PerceptualHashIndex(), set()
    for index, (digest, hashes, detail_hash) in enumerate(dataset.fingerprints):
        slide_labels = dataset.cohort.samples[index].slide_labels
        quality = dataset.get_quality(index)
        is_blank = quality.is_blank if quality else hashing.is_blank_detail(detail_hash)
        if is_blank or slide_labels in visited_slides:
            continue
        if slide_labels:
            visited_slides.add(slide_labels)
        if (original := index_by_digest.setdefault(digest, index)) != index:
            yield original, index
            continue
        neighbors = hash_index.find_neighbors(hashes, hashing.MAX_RESTAINED_DISTANCE)
        for original, orientation in neighbors[:_MAX_CANDIDATES]:
            if _confirm_duplicate(dataset, original, index, orientation):
                yield original, index
        hash_index.add(index, hashes[0])


def _confirm_duplicate(dataset: Dataset, original: int, index: int, orientation: int) -> bool:
    """Compare fine detail in the pixels, or else in the hashes that feature files record."""
    if dataset.images:
        pixels = [dataset.get_image(i).pixels for i in (original, index)]
        if dataset.cohort.samples[index].core:  # all cores have the same contour
            pixels = list(map(_crop_center, pixels))
        return hashing.is_duplicate(pixels[0], hashing.apply_orientation(pixels[1], orientation))
    first, second = dataset.fingerprints[original], dataset.fingerprints[index]
    if first.detail_hash and second.detail_hash:
        return hashing.has_same_detail(first.detail_hash, second.detail_hash, orientation)
    return hashing.are_close(first.perceptual_hashes[0], second.perceptual_hashes[orientation])


def _crop_center(pixels: np.ndarray) -> np.ndarray:
    """Return the part of `pixels` [h, w, 3] that lies well inside its inscribed circle."""
    top, left = (size // 5 for size in pixels.shape[:2])
    return np.ascontiguousarray(pixels[top : len(pixels) - top, left : pixels.shape[1] - left])
