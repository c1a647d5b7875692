"""Runs and packs that releases 0.4.0 and later wrote. Never regenerate them.

expected.json has each run's config and overrides, and the probabilities that its release predicted.
"""

import json
import shutil

import numpy as np
import pytest
from support import released_inputs
from support.common import record_steps
from support.parity import REFERENCES

import bach_jax

pytestmark = pytest.mark.slow

EXPECTED = {
    f"{path.parent.name}/{name}": record
    for path in sorted(REFERENCES.glob("release_*/expected.json"))
    for name, record in json.loads(path.read_text()).items()
}
CHECKPOINT_STEP = 10


def list_runs(suffix):
    return [name for name in EXPECTED if (REFERENCES / f"{name}{suffix}").exists()]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("inputs")
    released_inputs.write_inputs(directory, REFERENCES / "vit/dinov2")
    return directory


def read_losses(run_path):
    return json.loads((run_path / "fold_0/history.json").read_text()).get("loss", [])


def check_probabilities(run_path, name, inputs):
    predictor = bach_jax.load(run_path)
    for file_name, expected in EXPECTED[name]["probabilities"].items():
        mpp = 0.5 if file_name.endswith(".png") else None
        actual = predictor.predict(inputs / file_name, mpp=mpp).probabilities
        np.testing.assert_allclose(actual, expected, atol=1e-3, err_msg=file_name)


@pytest.mark.parametrize("name", EXPECTED)
def test_run_predicts_as_released(name, inputs):
    check_probabilities(REFERENCES / name, name, inputs)


@pytest.mark.parametrize("name", list_runs("_pack"))
def test_pack_predicts_as_released(name, inputs):
    check_probabilities(REFERENCES / f"{name}_pack", name, inputs)


@pytest.mark.parametrize("name", list_runs("_unfinished"))
def test_unfinished_run_resumes(name, inputs, tmp_path, monkeypatch, caplog, without_page):
    monkeypatch.chdir(inputs)  # the settings hold relative paths
    path = shutil.copytree(REFERENCES / f"{name}_unfinished", tmp_path / "run")
    config = bach_jax.load_config(EXPECTED[name]["config"], EXPECTED[name]["overrides"])
    steps = record_steps(monkeypatch)
    bach_jax.train(config, path)

    assert "trained by other code (bach-jax 0.4.0)" in caplog.text
    actual, expected = (read_losses(run_path) for run_path in (path, REFERENCES / name))
    assert steps == list(range(CHECKPOINT_STEP, len(expected)))
    if EXPECTED[name]["config"] == "mil":
        # The whitening is not in a checkpoint. It is fitted again, and its moments are now rounded.
        np.testing.assert_allclose(actual, expected, rtol=0.05)
    else:
        np.testing.assert_allclose(actual, expected, atol=1e-3)
        check_probabilities(path, name, inputs)
