"""The baselines: their fits, their independence of the test data, and the conclusion."""

import dataclasses
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import KFold
from support.fake_results import create_fake_evaluation

from bach_jax.cohorts.cohort import Cohort
from bach_jax.config.settings import Settings
from bach_jax.evaluation import baseline_models
from bach_jax.evaluation.baselines import assess_image_value, compute_baseline_metrics
from bach_jax.methods.linear_model import fit_linear_model
from bach_jax.tasks import create_task
from bach_jax.tasks.class_map import ClassMap
from bach_jax.tasks.results import SampleResult

TASK = create_task(Settings.from_flat({}), ["a", "b"])


def create_splits(row_count):
    return list(KFold(5, shuffle=True, random_state=0).split(np.arange(row_count)))


@pytest.mark.parametrize("width", [10, 300])
def test_linear_model_agrees_with_scikit_learn_at_the_selected_penalty(width):
    rng = np.random.default_rng(0)
    labels, weights = rng.integers(2, size=120), rng.uniform(0.5, 2, 120)
    features = (rng.normal(size=(120, width)) + 0.3 * labels[:, None]) * np.logspace(-3, 3, width)
    padded = np.column_stack([features, np.full(120, 0.1)])  # a constant column has no effect
    model = fit_linear_model(TASK, [padded], labels, create_splits(120), weights)

    standardized = (features - features.mean(axis=0)) / features.std(axis=0)
    reference = LogisticRegression(alpha=model.penalty * width, tol=1e-9, max_iter=1000)
    expected = reference.fit(standardized, labels, weights).decision_function(standardized)
    np.testing.assert_allclose(model.fit.compute_logits(padded) @ [-1, 1], expected, atol=2e-3)


def test_one_clinical_column_is_not_lost_among_uninformative_features():
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=1200)
    blocks = [rng.normal(size=(1200, 400)), rng.normal(size=(1200, 1)) + labels[:, None]]
    training_blocks = [block[:200] for block in blocks]
    model = fit_linear_model(TASK, training_blocks, labels[:200], create_splits(200), np.ones(200))
    scores = model.fit.compute_logits(np.hstack(blocks))[200:, 1]
    assert roc_auc_score(labels[200:], scores) > roc_auc_score(labels, blocks[1]) - 0.03


def test_the_slides_of_a_patient_bag_share_one_input():
    samples = [SimpleNamespace(patient=name, label="a", site="", covariates={}) for name in "ppq"]
    run = SimpleNamespace(settings={"data.bag": "patient"})
    means = dict(enumerate(np.array([[0.0], [4.0], [9.0]])))
    cohort = Cohort(Path(), samples, ("a",), "features")
    inputs = baseline_models.create_inputs(run, cohort, means, {0: 1, 1: 3, 2: 2})
    actual = [(item.mean_feature.item(), item.tile_count) for item in inputs.values()]
    assert actual == [(3, 4), (3, 4), (9, 2)]


def assess_scores(labels, model_scores, **baseline_scores):
    """Each patient has one sample. The scores are log-odds."""
    windows = np.full((1, 2), 0.5)
    template = [SampleResult(i, "", x, str(i), str(i), windows, None) for i, x in enumerate(labels)]

    def create_results(scores):
        return TASK.replace_predictions(template, np.outer(scores, [0, 1]), [])

    test = create_results(model_scores)
    baselines = {name: create_results(scores) for name, scores in baseline_scores.items()}
    metrics = TASK.compute_summary(test)
    metrics["baselines"] = compute_baseline_metrics(TASK, test, baselines)
    for name, scores in baseline_scores.items():
        expected = roc_auc_score(labels, model_scores) - roc_auc_score(labels, scores)
        assert metrics["baselines"][name]["difference"]["auc"] == pytest.approx(expected)
    return assess_image_value(metrics, "auc")


def test_images_must_beat_chance_and_every_baseline_without_images():
    labels = np.arange(400) % 2
    noise = np.random.default_rng(0).normal(size=(4, 400))
    strong, weak = 2 * labels + noise[0], 0.5 * labels + noise[1]
    assert assess_scores(labels, strong, site=weak, tile_count=noise[2]) == (True, "site")
    assert assess_scores(labels, strong, mean_feature=strong + labels) == (True, None)
    recognizes_site = strong + 0.05 * noise[3]
    assert assess_scores(labels, recognizes_site, clinical=weak, site=strong) == (False, "site")
    # This model beats a baseline that is below chance, and has no signal itself.
    assert assess_scores(labels, noise[2], tile_count=-weak) == (False, None)


def test_a_new_cohort_gets_the_stored_baselines_with_merged_classes(run, tmp_path):
    evaluation, _ = create_fake_evaluation(run, ["x", "y"], 6)
    run = dataclasses.replace(evaluation.run, path=tmp_path)
    model = {"kernel": [[0, 0, 1, 2]], "bias": [0, 0, 0, 0]}
    record = {"sites": ["north"], "covariates": None, "encoder": ""}
    for fold in run.folds:
        run.write_record(
            fold, "baselines", record | {"models": {"site": model, "tile_count": model}}
        )
    samples = [
        dataclasses.replace(sample, site=site)
        for sample, site in zip(evaluation.cohort.samples, ["north", "unseen"] * 3, strict=True)
    ]
    first, second = ("+".join(run.classes[i : i + 2]) for i in (0, 2))
    evaluation = dataclasses.replace(
        evaluation,
        run=run,
        cohort=dataclasses.replace(evaluation.cohort, samples=samples),
        class_map=ClassMap.parse(f"x={first},y={second}", run.classes),
    )
    assert list(evaluation.baseline_results) == ["site"]  # all images have one tile count
    odds = (np.e + np.e**2) / 2
    actual = [result.probabilities[1] for result in evaluation.baseline_results["site"]]
    assert actual == pytest.approx([odds / (1 + odds), 0.5] * 3)
