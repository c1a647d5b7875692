"""The targets, votes and metrics of regression, against SciPy and scikit-learn."""

import json

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics as reference
from support import outcomes

from bach_jax.inference.voting import ScalarVote, convert_to_probabilities
from bach_jax.stats.agreement import estimate_correlation

TASK = outcomes.create_outcome_task("regression")
RNG = np.random.default_rng(0)
OBSERVED = RNG.normal(60, 12, 400)
PREDICTED = 30 + OBSERVED / 2 + RNG.normal(0, 8, 400)


def test_the_metrics_and_their_intervals_match_scipy_and_scikit_learn():
    actual = TASK.compute_metrics(outcomes.create_scalar_results(OBSERVED, PREDICTED))
    functions = {
        "pearson_r": lambda x, y: stats.pearsonr(x, y).statistic,
        "spearman_r": lambda x, y: stats.spearmanr(x, y).statistic,
        "r_squared": reference.r2_score,
        "mean_absolute_error": reference.mean_absolute_error,
        "root_mean_squared_error": reference.root_mean_squared_error,
    }
    for key, function in functions.items():
        assert actual[key] == pytest.approx(function(OBSERVED, PREDICTED), rel=1e-10)
        standard_error = stats.bootstrap(
            (OBSERVED, PREDICTED), function, paired=True, n_resamples=200, method="basic", rng=0
        ).standard_error
        assert np.ptp(actual[f"{key}_interval"]) == pytest.approx(3.92 * standard_error, rel=0.15)
    fisher = stats.pearsonr(OBSERVED, PREDICTED).confidence_interval()
    assert actual["pearson_r_interval"] == pytest.approx(list(fisher), abs=0.01)


def test_copies_of_a_patient_do_not_narrow_the_interval():
    patients = np.arange(50)
    once, repeated = (
        estimate_correlation(OBSERVED[rows], PREDICTED[rows], rows).compute_interval()
        for rows in (patients, patients.repeat(6))
    )
    assert repeated == pytest.approx(once)


def test_a_value_that_only_encodes_the_site_has_no_correlation_within_sites():
    sites = OBSERVED > 60
    results = outcomes.create_scalar_results(OBSERVED, sites + RNG.normal(0, 0.01, 400))
    metrics = TASK.compute_metrics(results, (), {"site": list(map(str, sites))}, "site")
    low, high = metrics["within_sites"]["pearson_r_interval"]
    assert low < 0 < high < 0.2 < 0.7 < metrics["pearson_r"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("observed", "predicted", "correlation"),
    [
        ([1, 2, 3], [0.1] * 3, None),
        ([5] * 3, [1, 2, 3], None),
        ([1], [2], None),
        ([1, 2], [1, 2], 1),
    ],
)
def test_undefined_metrics_are_none(observed, predicted, correlation):
    metrics = TASK.compute_metrics(outcomes.create_scalar_results(observed, predicted))
    assert metrics["pearson_r"] == pytest.approx(correlation)
    json.dumps(metrics, allow_nan=False)


def test_targets_are_standardized_on_the_training_samples_and_converted_back():
    training, test = outcomes.create_samples([1e9, 1e9 + 2]), outcomes.create_samples([1e9 + 9])
    targets = TASK.encode_targets(test, training)
    assert targets.tolist() == [8]
    results = outcomes.create_scalar_results([0], [0])
    (result,) = TASK.replace_predictions(results, np.outer(targets, [-0.5, 0.5]), training)
    assert result.value == 1e9 + 9


@pytest.mark.parametrize("count", [1, 4, 7])
def test_the_votes_are_the_mean_and_the_median_of_the_scores(count):
    scores, weights = RNG.normal(0, 4, count).astype(np.float32), RNG.random(count)
    windows = convert_to_probabilities(scores)
    assert ScalarVote("majority").compute_score(windows) == pytest.approx(np.median(scores), 1e-5)
    actual = ScalarVote("mean", temperature=2, cut=1).compute_score(windows, weights)
    assert actual == pytest.approx((np.average(scores, weights=weights) - 1) / 2, abs=1e-5)
