import numpy as np
import pytest
from sklearn.metrics import cohen_kappa_score
from sklearn.metrics.pairwise import euclidean_distances
from sklearn.neighbors import NearestNeighbors

from bach_jax.reports.separation_text import describe_separation
from bach_jax.stats.separation import Separation, measure_separation


def measure(vectors, values, patients=None, is_numeric=False):
    patients = np.arange(len(vectors)) if patients is None else patients
    similarities = -euclidean_distances(vectors)
    return measure_separation(similarities, patients, np.asarray(values, float), is_numeric)


def test_the_score_of_large_categories_is_cohens_kappa():
    rng = np.random.default_rng(0)
    values = rng.choice(3, 600, p=[0.6, 0.3, 0.1])
    vectors = rng.standard_normal((600, 3)) + 1.5 * np.eye(3)[values]
    neighbors = NearestNeighbors().fit(vectors).kneighbors(n_neighbors=5)[1]
    reference = cohen_kappa_score(values.repeat(5), values[neighbors].ravel())
    assert measure(vectors, values).score == pytest.approx(reference, abs=0.002)


@pytest.mark.parametrize("category_count", [2, 5, 20])
def test_separate_clusters_score_one_however_small(category_count):
    values = np.arange(60) % category_count
    vectors = np.random.default_rng(0).standard_normal((60, 20)) + 50 * np.eye(20)[values]
    assert measure(vectors, values).score == pytest.approx(1)


@pytest.mark.parametrize("category_count", [2, 10, None])
def test_a_random_value_of_each_patient_scores_zero(category_count):
    """A patient's slides are nearly identical, and would agree with each other."""
    rng, patients, results = np.random.default_rng(0), np.arange(120) // 3, []
    for _ in range(100):
        vectors = rng.standard_normal((40, 8))[patients] + rng.normal(0, 0.01, (120, 8))
        values = rng.integers(category_count or 1000, size=40)[patients]
        results.append(measure(vectors, values, patients, category_count is None))
    assert abs(np.mean([result.score for result in results])) < 0.04
    assert sum(result.exceeds() for result in results) <= 5


def test_a_numeric_gradient_scores_high_despite_missing_values_and_an_outlier():
    values = np.arange(100.0)
    vectors = values[:, None] + np.random.default_rng(0).standard_normal((100, 2))
    values[::10], values[-1] = np.nan, 1e9
    result = measure(vectors, values, is_numeric=True)
    assert result.score > 0.98 and result.patient_count == 90


def test_identical_features_do_not_separate_sorted_values():
    assert not measure(np.ones((200, 2)), np.arange(200) // 20).exceeds()


@pytest.mark.parametrize(
    "values", [[0, 1] * 3, [0] * 20, range(20), [0] * 19 + [1], [np.nan] * 20], ids=str
)
def test_an_uninformative_column_has_no_score(values):
    assert measure(np.random.default_rng(0).standard_normal((len(values), 2)), values) is None


@pytest.mark.parametrize(
    ("scores", "label", "expected"),
    [
        ({"site": 0.8, "label": 0.3}, "label", "more by site (0.80) than by label (0.30), so"),
        ({"label": 0.8, "site": 0.3}, "label", "more by label (0.80) than by site (0.30)."),
        ({"site": 0.35, "label": 0.3}, "label", "no clear difference"),
        ({"site": 0.05, "label": 0.0}, "label", "more than chance"),
        ({"Klinik": 0.8, "label": 0.3}, "label", "more by Klinik (0.80) than by label"),
        ({"label": 0.8, "age": 0.3}, "label", "none is named as a site"),
        ({"site": 0.8}, None, "most by site (0.80). To compare"),
        ({}, None, "give a --table"),
    ],
)
def test_the_sentence(scores, label, expected):
    scores = {name: Separation(score, 0.05, 100) for name, score in scores.items()}
    assert expected in describe_separation(scores, label, ["site"])
