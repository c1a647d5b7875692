"""A run directory that a release wrote must open in every later one. Never regenerate these."""

import functools
import json
from contextlib import closing

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
from support import parity, training_steps
from support.detector import create_test_model

import bach_jax
from bach_jax.config.settings import DEFAULTS
from bach_jax.evaluation.folds import compute_run_metrics
from bach_jax.inference.predictor import Predictor
from bach_jax.models.initialization import compute_variable_shapes, map_layers_to_stages
from bach_jax.runs.checkpoint_migration import upgrade_state
from bach_jax.runs.migrations import (
    IMPLICIT_SETTINGS,
    downgrade_variable_path,
    upgrade_variable_path,
)
from bach_jax.runs.run import Run
from bach_jax.runs.weights import load_variables
from bach_jax.training.checkpoints import Checkpoints

FORMAT_1 = parity.REFERENCES / "run_format_1"
RELEASED_BACKBONES = ("alexnet", "resnet18", "resnet50", "inception_v3", "vit", "tiny")


def generate_image():
    """Stripes of two stains, from arithmetic that no release can change."""
    y, x = np.indices((300, 340))
    amounts = np.dstack([1 + np.sin(x / 11) * np.cos(y / 17), 1 + np.cos(x / 7 + y / 5)]) / 2
    return np.rint(255 * np.exp(-amounts @ [[0.6, 0.73, 0.33], [0.13, 0.93, 0.34]])).astype(
        np.uint8
    )


def test_format_1_predicts_as_it_did():
    actual = bach_jax.load(FORMAT_1).predict(generate_image()).probabilities
    np.testing.assert_allclose(actual, [0.43271, 0.00335, 0.55519, 0.00876], atol=1e-3)


def test_format_1_gives_the_metrics_that_it_stored():
    stored, actual = (
        json.loads((FORMAT_1 / "metrics.json").read_text()),
        compute_run_metrics(Run.open(FORMAT_1)),
    )
    for key in ("accuracy", "balanced_accuracy", "patch_accuracy", "centre_accuracy"):
        assert actual[key] == pytest.approx(stored[key])


@pytest.mark.parametrize(
    ("version", "expected"),
    [
        (2, [[0.31200, 0.09373, 0.20643, 0.38784], [0.42214, 0.06996, 0.38033, 0.12757]]),
        (3, [[0.14269, 0.01743, 0.10709, 0.73279]]),
        (4, [[0.70527, 0.11577, 0.04324, 0.13573]]),
    ],
)
def test_later_formats_predict_and_score_as_they_did(version, expected):
    """A frozen transformer, with learned pooling. Format 3 reads extremes, and 4 dense maps.

    `expected` is what each fold gave in its release. The run predicts their mean.
    """
    directory = parity.REFERENCES / f"run_format_{version}"
    run = Run.open(directory)
    fold_probabilities = [
        Predictor.from_run(run, [fold]).predict(generate_image()).probabilities
        for fold in run.folds
    ]
    np.testing.assert_allclose(fold_probabilities, expected, atol=1e-3)
    prediction = bach_jax.load(directory).predict(generate_image())
    np.testing.assert_allclose(prediction.probabilities, np.mean(expected, axis=0), atol=1e-3)
    stored, actual = (
        json.loads((directory / "metrics.json").read_text()),
        compute_run_metrics(Run.open(directory)),
    )
    for key in ("accuracy", "balanced_accuracy", "calibration_error"):
        assert actual[key] == pytest.approx(stored[key], abs=1e-5)
    assert actual["review"] == stored["review"]


@pytest.mark.parametrize("backbone", RELEASED_BACKBONES)
def test_every_released_encoders_variables_have_a_format_3_path_that_upgrades_back(backbone):
    model = create_test_model(backbone, "z_concat")
    stages = map_layers_to_stages(model.encoder, 224)
    for path in (path for path in compute_variable_shapes(model, 3, 224) if path[1] == "encoder"):
        stored_path = downgrade_variable_path(path, stages[path[2]])
        assert len(stored_path) == 4
        assert upgrade_variable_path(stored_path) == path


def test_a_checkpoint_of_an_earlier_format_resumes(tmp_path):
    """It lists the variables, Adam's state and the weight average, each sorted by name."""
    stored = safetensors.numpy.load_file(FORMAT_1 / "fold_0/model.safetensors")
    variables = [stored[name] for name in sorted(stored)]
    params = [stored[name] for name in sorted(stored) if name.startswith("params")]
    adam = [np.array(2, np.int32), *(2 * p for p in params), *(p * p for p in params)]
    history = {"loss": [2, 1], "accuracy": [0, 1], "check_steps": [], "check_accuracy": []}
    items = ocp.args.Composite(
        state=ocp.args.StandardSave([*variables, *adam, *(3 * v for v in variables)]),
        history=ocp.args.JsonSave({**history, "seconds": 1.0}),
    )
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(2, args=items)

    stepper = training_steps.FixedBatchTrainer("demo", {"train.average": "1"}, steps=10)
    upgrade = functools.partial(upgrade_state, stepper.settings, stepper.pipeline.model.encoder)
    with closing(Checkpoints(tmp_path, 1)) as checkpoints:
        state, restored_history = checkpoints.restore(stepper.create_state(), upgrade)
    expected = load_variables(FORMAT_1 / "fold_0/model.safetensors")
    assert (int(state.step), restored_history.step_count) == (2, 2)
    jax.tree.map(np.testing.assert_array_equal, state.trainable, expected)
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, 3 * b), state.average, expected)
    moments = optax.tree.get(state.opt_state, "mu")
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, 2 * b), moments, expected["params"])
    assert int(stepper.fit(1, state)[0].step) == 3


def test_no_released_run_depends_on_a_current_default():
    stored_keys = json.loads((FORMAT_1 / "run.json").read_text())["settings"].keys()
    keys_with_defaults = {key for key, default in DEFAULTS.items() if default is not None}
    assert keys_with_defaults - stored_keys <= IMPLICIT_SETTINGS.keys()
    assert IMPLICIT_SETTINGS.keys() <= DEFAULTS.keys()
