"""The methods paragraph states only what is true of its run."""

import dataclasses
import re

import pytest
from support.fake_results import create_fake_evaluation

from bach_jax.reports.methods_text import create_methods_section
from bach_jax.reports.run_report import create_task_report


def create_section(run, overrides, **fields):
    evaluation, _ = create_fake_evaluation(run, run.classes, 12)
    run = dataclasses.replace(run, settings=run.settings.replace(overrides), **fields)
    return create_methods_section(create_task_report(dataclasses.replace(evaluation, run=run)))


@pytest.mark.parametrize(
    ("overrides", "expected", "unexpected"),
    [
        ({}, "30 steps on batches of 32 crops", "temperature"),
        ({"stain.augment": 1.0}, "Stain augmentation", "frozen"),
        (
            {"stain.augment": 1.0, "model.frozen": "all"},
            "linear discriminant",
            "augmentation|AdamW",
        ),
        ({"model.calibration": "temperature"}, "not calibrated", "temperature"),  # none was fitted
        ({"model.vote": "learned"}, "single window", "learned"),
        ({"split.by": "image"}, "one patient can be on both sides", "No patient"),
        ({"stain.method": "none"}, "not normalized", "Vahadane"),
    ],
)
def test_paragraph_matches_the_settings(run, overrides, expected, unexpected):
    text = str(create_section(run, overrides))
    assert expected in text
    assert not re.search(unexpected, text)


def test_paragraph_has_the_revision_versions_and_a_reference_for_each_citation(run):
    overrides = {"model.backbone": "vit", "model.weights": "facebook/dinov2-small"}
    paragraph, references = create_section(
        run, overrides | {"model.tokens": "mean"}, weights_revision="commit 1a"
    )
    number = re.search(r"facebook/dinov2-small \[(\d)\] \(commit 1a\)", paragraph)[1]
    assert "DINOv2" in references[int(number) - 1]
    assert list(map(int, re.findall(r"\[(\d+)\]", paragraph))) == list(
        range(1, len(references) + 1)
    )
    assert f"JAX {run.environment['jax']}" in paragraph


def test_paragraph_contains_no_path_or_file_name(run):
    text = str(
        create_section(run, {"model.weights": "/home/ann/custom.pth"}, weights_revision="sha256 2b")
    )
    assert "custom (sha256 2b)" in text
    assert not any(name in text for name in ("/home", run.folds[0].reference_name))
