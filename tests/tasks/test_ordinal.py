"""The order, the loss and the metrics of grades."""

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.metrics import cohen_kappa_score, log_loss
from statsmodels.stats.inter_rater import cohens_kappa
from support.classification import create_results
from support.outcomes import create_outcome_task

from bach_jax.config.settings import Settings
from bach_jax.core.errors import InputError
from bach_jax.tasks import create_evaluation_task

TASK = create_outcome_task("ordinal", ["0", "1", "2", "3"])


def test_kappa_matches_scikit_learn_and_its_interval_statsmodels():
    rng = np.random.default_rng(0)
    observed = rng.integers(4, size=300)
    predicted = np.clip(observed + rng.integers(-2, 2, 300), 0, 3)
    metrics = TASK.compute_metrics(create_results(observed, np.eye(4)[predicted], range(300)))
    for key, weights in {"kappa": "quadratic", "linear_kappa": "linear"}.items():
        assert metrics[key] == pytest.approx(
            cohen_kappa_score(observed, predicted, weights=weights)
        )
        expected = cohens_kappa(np.array(metrics["confusion"]), wt=weights)
        interval = [expected.kappa_low, expected.kappa_upp]
        assert metrics[f"{key}_interval"] == pytest.approx(interval, abs=0.01)


def test_perfect_agreement_of_few_patients_has_a_wide_interval():
    summary = TASK.compute_summary(create_results(range(4), np.eye(4), range(4)))
    assert summary["kappa"] == summary["kappa_interval"][1] == 1
    assert summary["kappa_interval"][0] < 0.5


def test_the_error_interval_stays_within_the_range_of_grades():
    summary = TASK.compute_summary(create_results([0, 3], np.eye(4)[[0, 0]], range(2)))
    assert summary["mean_absolute_error_interval"][1] == 3


def test_the_loss_sums_the_log_losses_of_exceeding_each_grade():
    logits, grades = np.random.default_rng(0).normal(size=(8, 4)), np.arange(8) % 4
    exceeds = 1 - softmax(logits, axis=1).cumsum(axis=1)
    expected = sum(log_loss(grades > k, exceeds[:, k]) for k in range(3))
    assert TASK.loss(logits, grades).mean() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "grades",
    [
        ["-1", "2", "2.5", "10"],
        ["benign", "G1", "G2", "G10"],
        ["0", "1+", "2+", "3+"],
        ["normal", "benign", "3+3", "3+4", "4+3", "3+5"],
        ["Stage I", "Stage IIA", "stage IIB", "Stage III", "Stage IV"],
        ["I", "II", "IV", "V"],
        ["pT1a", "pT1b", "pT2"],
        ["Low", "Intermediate", "High"],
        ["none", "mild", "moderate", "severe"],
        ["well differentiated", "moderately differentiated", "poorly differentiated"],
        ["Normal", "Benign", "InSitu", "Invasive"],
    ],
)
def test_unambiguous_names_give_the_order(grades):
    for classes in (sorted(grades), grades[::-1]):
        task = create_outcome_task("ordinal", classes)
        task.check_settings()
        assert task.classes == grades


@pytest.mark.parametrize(
    "grades",
    [
        ["G1", "G2", "GX"],
        ["I", "II", "X"],
        ["A", "B", "C"],
        ["1", "2", "unknown"],
        ["T1", "N2", "M3"],
        ["low", "high", "severe"],
        ["1-2", "2", "3"],
        ["-1", "normal", "1"],
        ["low", "normal", "high"],
    ],
)
def test_ambiguous_names_are_refused(grades):
    with pytest.raises(InputError, match=r"Set data\.grades"):
        create_outcome_task("ordinal", grades).check_settings()


def test_data_grades_overrides_the_names_and_must_list_every_grade():
    assert create_outcome_task("ordinal", "123", {"data.grades": "3, 1,2"}).classes == list("312")
    for grades in ("1,2", "1,2,3,1"):
        with pytest.raises(InputError, match="does not list each"):
            create_outcome_task("ordinal", "123", {"data.grades": grades}).check_settings()


def test_only_adjacent_grades_can_be_merged():
    settings = Settings.from_flat({"task": "ordinal"})
    assert create_evaluation_task(settings, "123", "high=2+3").classes == ["1", "high"]
    with pytest.raises(InputError, match="not adjacent"):
        create_evaluation_task(settings, "123", "odd=1+3")
