import numpy as np
import pytest
from scipy import special, stats
from sklearn.metrics import roc_auc_score
from support.interval_simulation import measure_scenarios

from bach_jax.stats.differences import estimate_paired_difference
from bach_jax.stats.intervals import estimate_auc, estimate_proportion
from bach_jax.stats.jackknife import subtract_estimates


def compute_interval(hits, patients):
    return estimate_proportion(hits, np.ones(len(hits)), patients).compute_interval()


@pytest.mark.parametrize(
    ("hit_count", "total"), [(8, 8), (0, 5), (1, 2), (7, 9), (70, 100), (999, 1000)]
)
def test_one_image_per_patient_gives_the_exact_binomial_interval(hit_count, total):
    expected = stats.binomtest(hit_count, total).proportion_ci(method="exact")
    hits, patients = np.arange(total) < hit_count, np.arange(total)
    assert compute_interval(hits, patients) == pytest.approx(expected)
    # Copies of a patient's image never narrow the interval.
    low, high = compute_interval(hits.repeat(10), patients.repeat(10))
    assert low <= expected.low + 1e-9
    assert high >= expected.high - 1e-9


def test_a_clustered_proportion_follows_korn_and_graubard():
    patient_means = np.array([1.0, 0.9, 0.3, 1.0, 0.7, 0.8, 1.0, 0.5])
    hits = (np.arange(10) < 10 * patient_means[:, None]).ravel()
    mean = patient_means.mean()
    design_effect = stats.sem(patient_means) ** 2 / stats.sem(hits) ** 2
    size = 80 / design_effect * (stats.t.ppf(0.975, 79) / stats.t.ppf(0.975, 7)) ** 2
    expected = [
        stats.beta.ppf(0.025, size * mean, size * (1 - mean) + 1),
        stats.beta.ppf(0.975, size * mean + 1, size * (1 - mean)),
    ]
    assert compute_interval(hits, np.arange(8).repeat(10)) == pytest.approx(expected)


def test_a_perfect_result_counts_patients_and_not_their_images():
    truth, patients = np.arange(80) < 40, np.arange(80) // 10
    assert compute_interval(np.ones(80), patients) == pytest.approx([0.6306, 1], abs=1e-4)
    low, high = estimate_auc(truth, truth, patients).compute_interval()
    # Newcombe's closed form of the variance, for four patients in each class.
    variance = low * (1 - low) / 16 * (7 - 9 / ((2 - low) * (1 + low)))
    assert (1 - low, high) == pytest.approx((stats.norm.ppf(0.975) * np.sqrt(variance), 1))
    inverted = estimate_auc(truth, ~truth, patients).compute_interval()
    assert inverted == pytest.approx([0, 1 - low])


def test_the_auc_has_obuchowskis_variance_on_the_logit_scale():
    rng = np.random.default_rng(0)
    patients = np.arange(12).repeat(rng.integers(6, 12, 12))
    truth = np.concatenate([np.arange(count) % 3 == 0 for count in np.bincount(patients)])
    scores = (truth + rng.normal(size=12)[patients] + rng.normal(size=len(truth))).round(1)
    kernel = np.heaviside(scores[truth, None] - scores[None, ~truth], 0.5)
    area = kernel.mean()
    assert area == pytest.approx(roc_auc_score(truth, scores))
    positive = np.bincount(patients[truth], kernel.mean(axis=1) - area) / truth.sum()
    negative = np.bincount(patients[~truth], kernel.mean(axis=0) - area) / (~truth).sum()
    variance = 12 / 11 * (positive @ positive + negative @ negative + 2 * positive @ negative)
    expected = stats.t.interval(0.95, 11, special.logit(area), variance**0.5 / area / (1 - area))
    actual = estimate_auc(truth, scores, patients).compute_interval()
    assert actual == pytest.approx(special.expit(expected))


def test_with_many_patients_the_auc_interval_agrees_with_a_bootstrap():
    rng = np.random.default_rng(0)
    truth = np.repeat(rng.random((600, 1)) < 0.4, 3, axis=1)
    scores = (truth + rng.normal(size=(600, 1)) + rng.normal(0, 0.5, truth.shape)).round(1)

    def compute_area(indices):
        sample, positive = scores[indices].ravel(), truth[indices].ravel()
        pair_count = positive.sum() * (~positive).sum()
        return stats.mannwhitneyu(sample[positive], sample[~positive]).statistic / pair_count

    expected = stats.bootstrap(
        [np.arange(600)], compute_area, n_resamples=600, method="percentile", random_state=0
    )
    actual = estimate_auc(truth.ravel(), scores.ravel(), np.arange(600).repeat(3))
    assert actual.compute_interval() == pytest.approx(expected.confidence_interval, abs=0.008)


@pytest.mark.parametrize(
    ("win_count", "loss_count", "expected"),
    [
        (1, 7, [-0.517, -0.026]),  # Tango's interval for these 21 pairs
        (0, 0, [-3.8415 / 24.8415, 3.8415 / 24.8415]),  # z² / (n + z²)
        (21, 0, [(21 - 3.8415) / 24.8415, 1]),
    ],
)
def test_a_paired_difference_has_tangos_interval(win_count, loss_count, expected):
    gain = np.repeat([1.0, -1.0, 0.0], [win_count, loss_count, 21 - win_count - loss_count])
    actual = estimate_paired_difference(gain, np.arange(21) % 3, list(map(str, range(21))))
    assert actual["accuracy_interval"] == pytest.approx(expected, abs=5e-4)
    assert actual["balanced_accuracy_interval"] == pytest.approx(expected, abs=5e-4)


def test_mean_coverage_is_nominal_at_30_patients():
    cohort_count = 100
    sampling_error = 2 * np.sqrt(0.95 * 0.05 / (12 * cohort_count))
    for metric, results in measure_scenarios(30, cohort_count).items():
        coverage = results[:, 0].mean()
        assert coverage >= 0.93, metric
        if metric != "calibration error":  # a conservative bound by construction
            assert coverage <= 0.97 + sampling_error, metric


def test_the_interval_of_an_auc_difference_stays_between_minus_one_and_one():
    patients = np.arange(4)
    first, second = (
        estimate_auc(patients > 1, np.array(scores), patients)
        for scores in ([0, 1, 2, 3], [1, 3, 0, 2])
    )
    assert subtract_estimates(first, second).compute_interval() == [-1, 1]
