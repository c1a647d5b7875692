"""Rescores uncertain windows under model.windows=shared.

A shared window's features depend on pixels beyond its edges, which can change a close decision.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax

from bach_jax.inference.prediction import DecisionRule
from bach_jax.inference.scores import Scores, WindowScores

# If an ROI's margin is below the first, its windows below the second are encoded separately.
# On a slide every window is reported, so only the second applies.
MIN_IMAGE_MARGIN, MIN_WINDOW_MARGIN = 0.3, 0.5
_ACCELERATOR_IMAGE_COUNT = 16  # rescored together, so that their few windows fill a batch


def compute_margin(probabilities: Any) -> Any:
    """[..., classes] -> the difference between the two largest probabilities."""
    ordered = probabilities.__array_namespace__().sort(probabilities)
    return ordered[..., -1] - ordered[..., -2]


def select_low_margin_windows(
    folds: Sequence[Scores], rule: DecisionRule, is_slide: bool = False
) -> Any:
    """Return a mask [windows]. It runs in NumPy, and in JAX when exported."""
    windows = sum(fold.windows for fold in folds) / len(folds)
    is_uncertain = is_slide or compute_margin(rule.pool(folds)) < MIN_IMAGE_MARGIN
    return is_uncertain & (compute_margin(windows) < MIN_WINDOW_MARGIN)


def rescore_low_margin_windows(
    scored_images: Iterable[tuple[Any, WindowScores]],
    score_separately: Callable[[list], Iterator[tuple[Any, WindowScores]]],
    rule: DecisionRule,
) -> Iterator[tuple[Any, WindowScores]]:
    image_count = 1 if jax.default_backend() == "cpu" else _ACCELERATOR_IMAGE_COUNT
    for batch in itertools.batched(scored_images, image_count, strict=False):
        images, targets = [], []
        for image, (folds, *_) in batch:
            if (mask := select_low_margin_windows(folds, rule, image.is_slide)).any():
                images.append(image._replace(centers=image.centers[mask]))
                targets.append((folds, mask))
        for (folds, mask), (_, rescored) in zip(targets, score_separately(images), strict=True):
            for fold, separate in zip(folds, rescored.folds, strict=True):
                fold.windows[mask] = separate.windows
                if fold.novelty is not None:
                    fold.novelty[mask] = separate.novelty
        yield from batch
