"""The targets and metrics of survival, against lifelines, scikit-survival and statsmodels."""

import dataclasses
import json

import jax.numpy as jnp
import numpy as np
import pytest
from statsmodels.duration.hazard_regression import PHReg
from support import outcomes
from support.survival_parity import REFERENCE_PATH, draw_outcomes

from bach_jax.core.errors import InputError
from bach_jax.stats.survival import estimate_concordance

TASK = outcomes.create_outcome_task("survival")
REFERENCE = json.loads(REFERENCE_PATH.read_text())
TIMES, EVENTS, RISKS = draw_outcomes(120, seed=0)
RESULTS = outcomes.create_scalar_results(TIMES, RISKS, EVENTS)


def test_the_metrics_match_lifelines_and_scikit_survival():
    metrics = TASK.compute_metrics(RESULTS)
    assert [metrics["c_index"]] * 2 == pytest.approx(REFERENCE["c_index"], rel=1e-12)
    for key in ("hazard_ratio", "hazard_ratio_interval", "log_rank_statistic", "log_rank_p"):
        assert metrics[key] == pytest.approx(REFERENCE[key], rel=1e-6)
    high = metrics["risk_groups"]["high risk"]
    assert [high["median_time"], *high["median_time_interval"]] == REFERENCE["median_times"]
    curve = TASK.compute_survival_curves(RESULTS)["high risk"]
    np.testing.assert_allclose(np.column_stack(curve[:4]), REFERENCE["curve"], atol=1e-9)


def test_the_baseline_hazard_matches_lifelines_and_ignores_test_samples():
    training = outcomes.create_samples(TIMES, EVENTS)
    targets = TASK.encode_targets(training[:10] + outcomes.create_samples([1], [True]), training)
    np.testing.assert_allclose(targets[:10, 0], REFERENCE["cumulative_hazard"], rtol=1e-6)
    np.testing.assert_array_equal(targets[:10, 1], EVENTS[:10])


def test_a_linear_fit_has_the_direction_of_cox_regression():
    times, events, risks = draw_outcomes(600, seed=1, effect=0.5)
    noise = np.random.default_rng(0).normal(size=(600, 2))
    features, samples = (
        np.column_stack([risks + noise[:, 0], noise]),
        outcomes.create_samples(times, events),
    )
    kernel = TASK.fit_linear(features, TASK.encode_targets(samples, samples), 0).kernel
    actual, expected = kernel[:, 1] - kernel[:, 0], PHReg(times, features, events).fit().params
    assert actual @ expected / np.linalg.norm(actual) / np.linalg.norm(expected) > 0.999
    assert np.linalg.norm(actual) == pytest.approx(np.linalg.norm(expected), rel=0.2)


def test_the_ranking_score_of_targets_is_the_c_index():
    samples = outcomes.create_samples(TIMES, EVENTS)
    logits, targets = np.outer(RISKS, [0, 1]), TASK.encode_targets(samples, samples)
    assert TASK.compute_ranking_score(logits, targets) == pytest.approx(REFERENCE["c_index"][0])


def test_the_loss_is_finite_for_an_extreme_score():
    assert np.isfinite(TASK.loss(jnp.array([[0.0, 500.0]]), jnp.ones((1, 2)))).all()


def test_the_c_index_does_not_depend_on_the_scale_of_a_fold():
    folds = np.arange(120) % 3
    summaries = [
        TASK.compute_summary(outcomes.create_scalar_results(TIMES, x, EVENTS, folds=folds))
        for x in (RISKS, RISKS * (1 + folds) + 5 * folds)
    ]
    assert summaries[0] == summaries[1]


def test_a_patient_counts_once_with_the_mean_risk_of_the_slides():
    patients = np.r_[np.arange(120), np.arange(40), np.arange(40)]
    risks = np.r_[RISKS, RISKS[:40] + 4, RISKS[:40] - 4] + 1e-3 * np.sin(patients)
    slides = outcomes.create_scalar_results(TIMES[patients], risks, EVENTS[patients], patients)
    actual = TASK.compute_metrics(slides)
    expected = TASK.compute_metrics(outcomes.create_scalar_results(TIMES, risks[:120], EVENTS))
    for key in ("c_index", "c_index_interval", "hazard_ratio_interval", "cases", "events"):
        assert actual[key] == pytest.approx(expected[key])
    assert len(TASK.create_patient_rows(slides)) == 120


def test_the_seeds_of_an_experiment_are_not_compared_with_each_other():
    other_seed = [dataclasses.replace(x, seed=1, value=9 - x.value) for x in RESULTS]
    assert TASK.compute_summary(RESULTS + other_seed)["c_index"] == pytest.approx(0.5)


def test_a_patient_in_two_test_sets_does_not_narrow_the_intervals():
    twice = TASK.compute_metrics([dataclasses.replace(x, fold=i) for i in (0, 1) for x in RESULTS])
    once = TASK.compute_metrics(RESULTS)
    for key in ("c_index_interval", "hazard_ratio_interval", "log_rank_p", "cases"):
        assert twice[key] == pytest.approx(once[key])


def test_a_risk_that_only_encodes_the_site_is_at_chance_within_sites():
    results = outcomes.create_scalar_results(TIMES, RISKS > 0, EVENTS)
    metrics = TASK.compute_metrics(results, (), {"site": list(map(str, RISKS > 0))}, "site")
    assert metrics["c_index"] > 0.65
    assert metrics["within_sites"]["c_index"] == 0.5


def test_the_interval_of_the_c_index_has_nominal_coverage():
    def estimate(count, seed):
        return estimate_concordance(*draw_outcomes(count, seed), np.arange(count), np.zeros(count))

    estimates = [estimate(80, seed) for seed in range(500)]
    population = np.mean([x.value for x in estimates])
    intervals = [x.compute_interval() for x in estimates]
    assert 0.93 <= np.mean([low < population < high for low, high in intervals]) <= 0.98


def test_the_paired_difference_is_more_precise_than_either_c_index():
    noisy = RISKS + np.random.default_rng(0).normal(0, 0.2, 120)
    baseline = outcomes.create_scalar_results(TIMES, noisy, EVENTS)
    difference = outcomes.compute_difference(TASK, RESULTS, baseline)
    first, second = TASK.compute_summary(RESULTS), TASK.compute_summary(baseline)
    assert difference["c_index"] == pytest.approx(first["c_index"] - second["c_index"])
    assert 0 < np.ptp(difference["c_index_interval"]) < np.ptp(first["c_index_interval"]) / 2


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("times", "events", "risks", "c_index"),
    [
        ([1, 2, 3, 4], [0, 0, 0, 0], [1, -1, 1, -1], None),
        ([1, 2, 3, 4], [1, 1, 1, 1], [2, 1, -1, -2], 1.0),
        ([1, 2, 3, 4], [1, 0, 1, 0], [0, 0, 0, 0], 0.5),
        ([0], [1], [1], None),
    ],
)
def test_undefined_metrics_are_none(times, events, risks, c_index):
    metrics = TASK.compute_metrics(outcomes.create_scalar_results(times, risks, events))
    assert (metrics["c_index"], metrics["hazard_ratio"]) == (c_index, None)
    json.dumps(metrics, allow_nan=False)


@pytest.mark.parametrize(
    "setting",
    [{"data.positive": "a"}, {"train.label_smoothing": 0.1}, {"train.class_weights": "a=2"}],
)
def test_settings_for_classes_are_refused(setting):
    with pytest.raises(InputError, match="is for classes"):
        outcomes.create_outcome_task("survival", settings=setting).check_settings()
