import numpy as np
import pytest
from scipy import stats
from sklearn import metrics as sk
from support.classification import compute_metrics, create_results
from support.common import read_csv

from bach_jax.io import bach
from bach_jax.reports.tables import write_csv
from bach_jax.stats.differences import estimate_paired_difference


@pytest.mark.parametrize("seed", range(5))
def test_metrics_agree_with_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    labels = rng.choice(4, 90, p=[0.4, 0.3, 0.2, 0.1])
    probabilities = np.array([rng.dirichlet(1 + np.eye(4)[label]) for label in labels])
    predicted = probabilities.argmax(axis=1)
    actual = compute_metrics(
        create_results(labels, probabilities, rng.integers(20, size=90)), bach.CLASSES
    )

    assert actual["accuracy"] == pytest.approx(sk.accuracy_score(labels, predicted))
    assert actual["balanced_accuracy"] == pytest.approx(
        sk.balanced_accuracy_score(labels, predicted)
    )
    assert actual["confusion"] == sk.confusion_matrix(labels, predicted).tolist()
    assert actual["carcinoma"]["accuracy"] == pytest.approx(
        sk.accuracy_score(labels > 1, predicted > 1)
    )
    assert actual["auc"] == pytest.approx(
        sk.roc_auc_score(labels, probabilities, multi_class="ovr")
    )
    cases = [(actual["per_class"][name], [i]) for i, name in enumerate(bach.CLASSES)]
    for scores, members in [*cases, (actual["carcinoma"], [2, 3])]:
        truth, positive = np.isin(labels, members), np.isin(predicted, members)
        assert scores["sensitivity"] == pytest.approx(sk.recall_score(truth, positive))
        assert scores["specificity"] == pytest.approx(sk.recall_score(~truth, ~positive))
        assert scores["auc"] == pytest.approx(
            sk.roc_auc_score(truth, probabilities[:, members].sum(axis=1))
        )


def test_undefined_metrics_are_none():
    actual = compute_metrics(create_results([0, 0], np.eye(3)[:2], "pp"), "abc")
    assert (actual["balanced_accuracy"], actual["accuracy_interval"]) == (0.5, None)
    absent = actual["per_class"]["b"]
    assert (absent["photos"], absent["specificity"]) == (0, 0.5)
    assert absent["sensitivity"] is absent["auc"] is absent["auc_interval"] is None
    assert "carcinoma" not in actual


def draw_cohort(seed):
    """Most of its 20 patients have images of several classes."""
    rng = np.random.default_rng(seed)
    labels, patients = rng.integers(4, size=120), rng.integers(20, size=120)
    probabilities = np.array([rng.dirichlet(1 + np.eye(4)[label]) for label in labels])
    return labels, probabilities, patients


def test_metrics_are_computed_per_column_value():
    labels, probabilities, patients = draw_cohort(1)
    sites = np.array(["A10", "A2", ""])[patients % 3]
    results = create_results(labels, probabilities, patients)
    by_site = compute_metrics(results, bach.CLASSES, {"site": sites.tolist()})["by"]["site"]
    assert list(by_site) == ["", "A2", "A10"]
    for site, actual in by_site.items():
        truth, site_probabilities = labels[sites == site], probabilities[sites == site]
        assert actual["accuracy"] == pytest.approx(
            sk.accuracy_score(truth, site_probabilities.argmax(axis=1))
        )
        assert actual["auc"] == pytest.approx(
            sk.roc_auc_score(truth, site_probabilities, multi_class="ovr")
        )
        assert actual["patients"]["patients"] == len(set(patients[sites == site]))


def test_every_metric_lies_inside_its_interval():
    def check_intervals(metrics):
        for key, value in metrics.items():
            if isinstance(value, dict) and key != "review":
                check_intervals(value)
            elif isinstance(value, float):
                low, high = metrics[f"{key}_interval"]
                assert 0 <= low < value or low == value == 0, key
                assert value < high <= 1 or high == value == 1, key

    check_intervals(compute_metrics(create_results(*draw_cohort(2)), bach.CLASSES))


def test_a_paired_difference_counts_patients_and_not_their_images():
    gain, labels = (np.arange(100) < 70) * 1.0, np.arange(100) % 2
    independent = estimate_paired_difference(gain, labels, list(map(str, range(100))))
    # With many wins and no losses, Tango's interval is Wilson's.
    low, high = stats.binomtest(70, 100).proportion_ci(method="wilson")
    assert independent["accuracy_interval"] == pytest.approx([low, high], abs=1e-6)
    groups = list(map(str, np.arange(100).repeat(10)))
    repeated = estimate_paired_difference(gain.repeat(10), labels.repeat(10), groups)
    # The degrees-of-freedom adjustment widens it slightly.
    assert 1 < np.ptp(repeated["accuracy_interval"]) / (high - low) < 1.02


def test_names_do_not_become_formulas(tmp_path):
    write_csv(tmp_path / "t.csv", [{"a": "=1+1", "b": "@x", "c": 'a,"b"', "d": -0.5}])
    assert read_csv(tmp_path / "t.csv") == [{"a": "'=1+1", "b": "'@x", "c": 'a,"b"', "d": "-0.5"}]
