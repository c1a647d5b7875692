"""The fit of a correction, and the choice of its windows, on arrays."""

import jax
import numpy as np
import pytest
from scipy import special
from scipy.spatial.distance import cdist

from bach_jax.cohorts.labels import AddedClass, find_similar_class
from bach_jax.inference.map_smoothing import smooth_map
from bach_jax.inference.scores import Scores
from bach_jax.inference.slide_regions import SlideGrid
from bach_jax.inference.window_rule import WindowRule
from bach_jax.methods.correction_fit import UNLABELED, FoldWindows, fit_corrections
from bach_jax.methods.refit_windows import PolygonAssignment, sample_windows
from bach_jax.tasks.class_order import rank_by_severity

BACH = ["Normal", "Benign", "InSitu", "Invasive"]


def draw_cluster(rng, axis, count):
    return (rng.standard_normal((count, 64)) + 20 * np.eye(64)[[axis]]).astype(np.float32)


def fit_lesion(rng, logits, cellularity_logit):
    """The first 100 windows have class 2. The other 100 are unlabeled, and unlike them."""
    windows = FoldWindows(
        np.vstack([draw_cluster(rng, 0, 100), draw_cluster(rng, 1, 100)]),
        np.tile(logits, (200, 1)),
        np.full(200, cellularity_logit),
        np.repeat([2, UNLABELED], 100),
        np.ones(200),
        np.r_[1:100, 0, 100:200],
    )
    return fit_corrections([[windows]], [0])[0]


def test_new_windows_of_the_lesion_are_corrected_and_others_are_exactly_unchanged():
    rng, logits = np.random.default_rng(0), np.array([[0.0, 5, 0]])
    correction = fit_lesion(rng, logits, cellularity_logit=9.0)
    lesion = draw_cluster(rng, 0, 200)
    offsets = np.asarray(correction.compute_offsets(lesion)[0])
    assert np.mean((logits + offsets).argmax(axis=1) == 2) > 0.95
    kernel = np.maximum(1 - (cdist(lesion, correction.centers) / correction.radii[None]) ** 2, 0)
    np.testing.assert_allclose(offsets, kernel**2 @ correction.logits, atol=1e-3)
    assert (offsets[:, 2] >= 0).all() and (offsets[:, :2] <= 0).all()
    for axis in (1, 2):  # the unlabeled tissue, and tissue that is not on the slide
        assert not any(map(np.any, correction.compute_offsets(draw_cluster(rng, axis, 200))))


def test_an_annotation_overrides_the_background_class():
    rng, logits = np.random.default_rng(0), np.array([[0.0, 0, 5]])
    correction = fit_lesion(rng, logits, cellularity_logit=-9.0)
    offsets, cellularity = jax.device_get(correction.compute_offsets(draw_cluster(rng, 0, 200)))
    probabilities = special.softmax(logits + offsets, axis=1)[:, 2] * special.expit(cellularity - 9)
    assert np.mean(probabilities > 0.5) > 0.85


def test_windows_that_are_already_right_change_nothing():
    correction = fit_lesion(np.random.default_rng(0), np.array([[0.0, 0, 5]]), 9.0)
    assert not correction.logits.any() and not correction.cellularity.any()


@pytest.mark.parametrize("seed", range(5))
def test_a_small_polygon_is_sampled_whole_beside_a_large_one(seed):
    rng, centers = np.random.default_rng(seed), np.indices((80, 80)).reshape(2, -1).T * 1.0
    polygons = np.where(centers[:, 0] < 50, 0, -1)
    polygons[small := rng.choice(len(centers), 3, replace=False)] = 1
    polygons[ignored := np.setdiff1d(np.flatnonzero(centers[:, 0] > 75), small)] = 2
    labels = np.array(["a", "a", "", ""], object)[polygons]
    sample = sample_windows(centers, PolygonAssignment(polygons, labels, []), 8)

    is_labeled = sample.labels == "a"
    assert set(small) <= set(sample.indices[is_labeled]) and is_labeled.sum() == 256
    assert (polygons[sample.indices[(sample.weights > 0) & ~is_labeled]] == -1).all()
    assert not sample.weights[np.isin(sample.indices, ignored)].any()
    offsets = centers[sample.indices] - centers[sample.indices[sample.adjacent_indices]]
    assert (np.linalg.norm(offsets[is_labeled], axis=1) == 8).all()


def test_smoothing_keeps_probabilities_when_folds_differ_in_cellularity():
    rng, cells, folds = np.random.default_rng(0), np.indices((9, 9)).reshape(2, -1).T, []
    for cellularity in rng.uniform(0.1, 1, (2, 81)):
        windows = rng.dirichlet(np.ones(3) * 9, 81) * cellularity[:, None]
        windows[:, 0] += 1 - cellularity
        folds.append(Scores(windows, cellularity + 0.01))
    smoothed = smooth_map(folds, [WindowRule("nuclei", 0)] * 2, cells, "abc")
    for before, after in zip(folds, smoothed, strict=True):
        assert np.abs(after.windows - before.windows).max() > 0.05
        np.testing.assert_allclose(after.windows.sum(axis=1), 1, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Invasve", "Invasive"),
        ("BENGIN", "Benign"),
        ("Invasive carcinma", "Invasive"),
        ("Grade 3", None),
        ("Necrosis", None),
    ],
)
def test_misspellings_are_recognized(name, expected):
    assert find_similar_class(name, [*BACH, "Grade 2"]) == expected


@pytest.mark.parametrize(
    ("added", "expected"),
    [("Fat", [1, 2, 3, 4, 0]), ("ADH", [0, 1, 3, 4, 2]), ("Tumor", [1, 2, 3, 4, 0])],
)
def test_an_added_class_keeps_the_order_of_severity(added, expected):
    assert rank_by_severity([*BACH, AddedClass(added)]) == expected


def test_an_added_class_keeps_the_lesion_rule():
    cells, classes = np.indices((10, 10)).reshape(2, -1).T, [*BACH, AddedClass("Fat")]

    def create_grid(labels, counts):
        return SlideGrid(np.eye(5)[np.repeat(labels, counts)], cells, 100, classes)

    assert create_grid([3, 4, 0], [20, 50, 30]).find_deciding_region().name == "Invasive 1"
    without_lesion = create_grid([4, 0], [30, 70])
    assert without_lesion.find_deciding_region() is None and without_lesion.is_mixed(0)
    assert not create_grid([0], [100]).is_mixed(0)
