"""Metrics per patient."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics as sk
from support.classification import compute_metrics, create_results

from bach_jax.io import bach
from bach_jax.tasks.patients import pool_patients
from bach_jax.tasks.results import Failure


def draw_cohort(seed, class_count=4):
    """Most of its 20 patients have images of several classes."""
    rng = np.random.default_rng(seed)
    labels, patients = rng.integers(class_count, size=60), rng.integers(20, size=60)
    return labels, rng.dirichlet(np.ones(class_count), 60), patients


@pytest.mark.parametrize("seed", range(3))
def test_the_most_severe_prediction_is_scored_against_the_most_severe_label(seed):
    labels, probabilities, patients = draw_cohort(seed)
    actual = compute_metrics(create_results(labels, probabilities, patients), bach.CLASSES)[
        "patients"
    ]
    images = pd.DataFrame({"label": labels, "predicted": probabilities.argmax(axis=1)})
    most_severe = images.groupby(patients).max()
    assert actual["patients"] == actual["cases"] == len(most_severe)
    expected = sk.confusion_matrix(most_severe.label, most_severe.predicted, labels=range(4))
    assert actual["confusion"] == expected.tolist()
    assert actual["by_mean_probability"] is None


@pytest.mark.parametrize("ranks", [None, [0, 1, 2, 3], [2, 0, 3, 1]])
def test_a_patients_prediction_does_not_depend_on_any_label(ranks):
    labels, probabilities, patients = draw_cohort(0)

    def predict_patients(labels):
        pooled = pool_patients(create_results(labels, probabilities, patients), ranks)
        return {patient.name: patient.probabilities.tolist() for patient in pooled}

    assert predict_patients(labels) == predict_patients(patients % 4)


def test_a_classifier_with_no_errors_finds_one_carcinoma_among_normal_images():
    labels, patients = np.array([1] * 9 + [0] + [1] * 10), np.arange(20) // 10
    actual = compute_metrics(
        create_results(labels, np.eye(2)[labels], patients), ["cancer", "normal"]
    )
    assert actual["patients"]["confusion"] == [[1, 0], [0, 1]]


def test_patients_with_one_label_are_also_scored_by_their_mean():
    _, probabilities, patients = draw_cohort(1, class_count=2)
    results = create_results(patients % 2, probabilities, patients)
    scores = pd.Series(probabilities[:, 1]).groupby(patients).agg(["max", "mean"])
    expected = [sk.roc_auc_score(scores.index % 2, scores[rule]) for rule in scores]
    ordered = compute_metrics(results, ["benign", "malignant"])["patients"]
    assert [ordered["auc"], ordered["by_mean_probability"]["auc"]] == pytest.approx(expected)
    assert compute_metrics(results, ["LUAD", "LUSC"])["patients"]["auc"] == pytest.approx(
        expected[1]
    )


def test_several_classes_with_no_order_give_no_patient_metrics():
    actual = compute_metrics(create_results(*draw_cohort(0)), ["fat", "mucus", "muscle", "stroma"])
    assert actual["patients"] is None


def test_a_column_that_sorts_a_patients_images_by_label_gives_no_patient_metrics():
    labels, probabilities, patients = draw_cohort(0)
    results = create_results(labels, probabilities, patients)
    by_subtype = compute_metrics(results, bach.CLASSES, {"subtype": list(map(str, labels))})["by"]
    assert [part["patients"] for part in by_subtype["subtype"].values()] == [None] * 4


def test_a_failed_image_counts_towards_the_most_severe_label():
    results = create_results([0], np.array([[0.9, 0.1]]), [1])
    (patient,) = pool_patients(results, [0, 1], [Failure(1, "1.png", 1, "P1", "damaged")])
    assert (patient.label, patient.is_incorrect, patient.failure_count) == (1, True, 1)


def test_patients_are_sorted_by_error_rate():
    results = create_results([0, 0, 0, 1, 0, 0], np.eye(2)[[0, 0, 0, 0, 1, 0]], [1, 1, 1, 1, 2, 2])
    results.append(dataclasses.replace(results[3], patient=""))
    ranked = [(patient.name, patient.error_count) for patient in pool_patients(results, [0, 1])]
    assert ranked == [("P2", 1), ("P1", 1)]
