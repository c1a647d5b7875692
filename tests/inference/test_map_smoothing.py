"""Smoothing a dense map within connected epithelium."""

import numpy as np
import pytest

from bach_jax.inference.map_smoothing import smooth_map
from bach_jax.inference.scores import Scores
from bach_jax.inference.window_rule import WindowRule

CLASSES = ("Normal", "Benign", "Invasive")
INVASIVE, DOUBTFUL, BENIGN = (0.02, 0.03, 0.95), (0.1, 0.55, 0.35), (0.02, 0.93, 0.05)


def smooth_row(probabilities, cellularity, classes=CLASSES, background=0):
    """Return the probabilities before and after. The cells form a row."""
    windows, cellularity = np.array(probabilities, np.float32), np.array(cellularity, np.float32)
    if background is not None:
        windows *= cellularity[:, None]
        windows[:, background] += 1 - cellularity
    cells = np.column_stack([np.arange(len(windows)), np.zeros(len(windows), int)])
    (fold,) = smooth_map(
        [Scores(windows, cellularity + 0.01)], [WindowRule("nuclei", background)], cells, classes
    )
    np.testing.assert_allclose(fold.windows.sum(axis=1), 1, atol=1e-5)
    return windows, fold.windows


@pytest.mark.parametrize("background", [0, None])
def test_rim_follows_its_lesion_but_not_across_stroma(background):
    probabilities = [INVASIVE] * 20 + [DOUBTFUL] * 17
    before, after = smooth_row(probabilities, [1] * 28 + [0] + [1] * 8, background=background)
    assert (after[:28].argmax(axis=1) == 2).all()
    np.testing.assert_allclose(after[28:], before[28:], atol=1e-5)


def test_uniform_lesion_is_unchanged_whatever_its_cellularity():
    before, after = smooth_row([DOUBTFUL] * 30, np.random.default_rng(0).random(30))
    np.testing.assert_allclose(after, before, atol=1e-5)


@pytest.mark.parametrize(
    ("lesion", "focus", "classes"),
    [(BENIGN, (0.05, 0.4, 0.55), CLASSES), (INVASIVE, BENIGN, CLASSES), (INVASIVE, BENIGN, "abc")],
)
def test_more_severe_or_confident_focus_survives_in_a_large_lesion(lesion, focus, classes):
    before, after = smooth_row([lesion] * 30 + [focus] * 3 + [lesion] * 30, [1] * 63, classes)
    np.testing.assert_array_equal(after[30:33], before[30:33])
