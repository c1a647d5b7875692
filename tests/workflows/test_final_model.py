"""`split.scheme=all`: one model on all the data, with no metrics of its own."""

import logging
import re

import pytest
from support import vit_parity
from support.common import create_quick_config

import bach_jax
from bach_jax.runs.run import Run

FITTED = {"split.scheme": "all", "model.vote": "learned", "model.calibration": "temperature"}
PROBE = {"model.frozen": "all", "crops.stride": 256}
DENSE = {
    **{"model.backbone": "vit", "model.weights": vit_parity.DIRECTORY / "dinov2"},
    **{"model.frozen": "all", "model.windows": "dense", "stain.method": "none"},
    **{"crops.fields": "64,128", "crops.window": 128},
}


@pytest.mark.parametrize(
    ("changes", "trained"), [({}, 8), (PROBE, 16), (DENSE, 16)], ids=["tuned", "probe", "dense"]
)
def test_the_run_is_calibrated_and_claims_no_accuracy(
    run, cohort, changes, trained, tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr(logging.getLogger("bach_jax"), "propagate", True)
    with caplog.at_level(logging.INFO, "bach_jax"):
        result = bach_jax.train(
            create_quick_config(cohort, **FITTED, **changes), tmp_path / "final"
        )
    final = Run.open(result.path)
    (fold,) = final.folds
    assert (len(fold.train), sorted(fold.train + fold.validation)) == (trained, list(range(16)))
    assert final.read_record(fold, "pooling")["temperature"] != 1
    assert final.read_record(fold, "history")["check_accuracy"] == []

    assert not any(value for key, value in result.metrics.items() if key != "classes")
    assert result.predictions.empty
    assert "prediction" in result.predictions
    assert not (result.path / "validation.csv").exists()
    page = (result.path / "report.html").read_text()
    assert "no metrics of its own" in page
    assert "and so no metrics" in caplog.text
    assert not re.search(r"\d\.\d%", page.partition("<body>")[2] + caplog.text)

    rows = bach_jax.compare([result.path, run.path], tmp_path / "compared")
    assert rows.accuracy.isna().tolist() == [True, False]
    assert "has no figures" in (tmp_path / "compared/comparison.html").read_text()


def test_the_run_is_swept_and_then_measured_on_other_patients(
    cohort, new_cohort, tmp_path, without_page, keep_compiled_functions
):
    overrides = {**FITTED, **PROBE, "data.root": cohort, "data.mpp": 0.5}
    assert bach_jax.sweep("demo", tmp_path / "swept", overrides=overrides).accuracy.isna().all()
    final = tmp_path / "swept/demo_seed0"
    assert bach_jax.evaluate(final, cohort, tmp_path / "own").metrics["photos"] == 0
    assert bach_jax.evaluate(final, new_cohort, tmp_path / "new", mpp=0.5).metrics["photos"] == 8
