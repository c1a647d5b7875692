"""The linear fits of every task, against scikit-learn."""

import numpy as np
import pytest
from sklearn import linear_model
from sklearn.metrics import roc_auc_score
from support import outcomes
from support.classification import create_classification, create_results

from bach_jax.methods.linear_heads import fit_ridge_head

RNG = np.random.default_rng(0)
FEATURES = RNG.normal(size=(150, 6))
SIGNAL = FEATURES[:, 0] + RNG.normal(size=150)
WEIGHTS = RNG.uniform(0.5, 2, 150)


def get_coefficients(fit):
    return np.vstack(fit) @ [-1, 1]


@pytest.mark.parametrize("thresholds", [[0], [-1, 1]])
def test_classification_is_logistic_regression(thresholds):
    targets, task = (
        np.digitize(SIGNAL, thresholds),
        create_classification("abc"[: len(thresholds) + 1]),
    )
    logits = task.fit_linear(FEATURES, targets, 10, weights=WEIGHTS).compute_logits(FEATURES)
    model = linear_model.LogisticRegression(alpha=10, tol=1e-10).fit(FEATURES, targets, WEIGHTS)
    results = task.replace_predictions(create_results(targets, logits, range(150)), logits, [])
    expected = model.predict_proba(FEATURES)
    np.testing.assert_allclose([result.probabilities for result in results], expected, atol=1e-5)
    auc = roc_auc_score(np.eye(task.output_count)[targets], expected)
    assert task.compute_ranking_score(logits, targets) == pytest.approx(auc)
    difference = outcomes.compute_difference(
        task, results, create_results(targets, 0 * logits, range(150))
    )
    assert difference["auc"] == pytest.approx(auc - 0.5)


def test_regression_is_ridge_regression_of_what_the_offset_leaves():
    task, offset = outcomes.create_outcome_task("regression"), RNG.normal(size=(150, 2))
    initial = task.fit_linear(FEATURES, SIGNAL, 300)
    fit = task.fit_linear(FEATURES, SIGNAL, 30, weights=WEIGHTS, offset=offset, initial=initial)
    model = linear_model.Ridge(30).fit(FEATURES, SIGNAL - offset @ [-1, 1], WEIGHTS)
    np.testing.assert_allclose(get_coefficients(fit), [*model.coef_, model.intercept_], atol=1e-5)


def test_survival_is_poisson_regression_with_the_baseline_hazard_as_exposure():
    hazards, events = RNG.uniform(0.1, 1, 150), SIGNAL > 0.5
    task = outcomes.create_outcome_task("survival")
    fit = task.fit_linear(FEATURES, np.column_stack([hazards, events]), 30)
    model = linear_model.PoissonRegressor(alpha=30 / hazards.sum(), tol=1e-10)
    model.fit(FEATURES, events / hazards, hazards)
    np.testing.assert_allclose(get_coefficients(fit), [*model.coef_, model.intercept_], atol=1e-5)


def test_an_ordinal_fit_has_a_lower_test_loss_than_an_unordered_one():
    features = RNG.normal(size=(2080, 30))
    grades = np.digitize(features[:, :8].mean(axis=1) * 8**0.5, [-1, 0, 1])
    losses = [
        task.compute_negative_log_likelihood(
            task.fit_linear(features[:80], grades[:80], 1).compute_logits(features[80:]),
            grades[80:],
        ).mean()
        for task in (outcomes.create_outcome_task("ordinal", "0123"), create_classification("0123"))
    ]
    assert losses[0] < 0.8 * losses[1]


@pytest.mark.parametrize("width", [5, 400])
def test_the_closed_form_head_is_ridge_regression_on_windows(width):
    windows, weights = RNG.normal(3, 2, (70, 3, width)), RNG.random((70, 3))
    values = windows[:, 0, 0]
    head = fit_ridge_head(windows.__getitem__, weights.__getitem__, dict(enumerate(values)), 0.3)
    layer, rows, weights = (
        head["params"]["head"]["logits"],
        windows.reshape(210, -1),
        weights.ravel(),
    )
    standardized = rows / np.sqrt(np.cov(rows.T, aweights=weights, bias=True).diagonal())
    model = linear_model.Ridge(0.3).fit(standardized, values.repeat(3), weights / weights.sum())
    actual = (rows @ layer["kernel"] + layer["bias"]) @ [-1, 1]
    np.testing.assert_allclose(actual, model.predict(standardized), atol=1e-4)
