"""Kept steps, extending a run, and what training logs."""

import json
import shutil

import numpy as np
import pytest
from support.common import create_quick_config, read_csv, record_steps
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import bach_jax
from bach_jax.core import callbacks
from bach_jax.core.errors import InputError
from bach_jax.runs.run import Run
from bach_jax.workflows.train import train

MODEL_FILES = ("model.safetensors", "pooling.json", "calibration.json", "maps.json", "scores.json")


@pytest.fixture(scope="module")
def create_config(cohort):
    """Four folds leave each fold patients for calibration. The first alone is trained."""
    settings = {
        "split__by": "image",
        "split__folds": 4,
        "split__fold": 0,
        "stain__method": "none",
        "crops__fields": "(256,)",
        "crops__stride": 256,
        "model__fusion": "none",
        "train__batch_size": 4,
        "train__schedule": "constant",
        "model__calibration": "temperature",
    }
    return lambda steps, **changes: create_quick_config(
        cohort, **settings | {"train__steps": steps} | changes
    )


@pytest.fixture(scope="module")
def runs(create_config, tmp_path_factory):
    """A run of 3 steps, a run of 9 that keeps every third step, and the events of the latter."""
    directory, events = tmp_path_factory.mktemp("kept"), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("bach_jax.reports.run_report._write_page", lambda *_, **__: None)
        patch.setattr(callbacks, "_callbacks", {})
        short = train(create_config(3), directory / "short")
        callbacks.register_callback(lambda event: 1 / 0)
        callbacks.register_callback(events.append)
        long = train(create_config(9, train__keep_every=3), directory / "long")
    return short, long, events


def read_model_files(run):
    directory = run.get_fold_directory(run.folds[0])
    return {name: (directory / name).read_bytes() for name in MODEL_FILES}


def read_all_files(path):
    return {p: p.read_bytes() for p in path.rglob("*") if p.is_file() and p.name != ".lock"}


def test_a_kept_step_equals_a_run_of_that_length(runs, cohort):
    short, long, _ = runs
    assert long.list_kept_steps() == [3, 6, 9]
    assert read_model_files(Run.open(long.path, 3)) == read_model_files(short)
    assert read_model_files(Run.open(long.path, 9)) == read_model_files(long)
    assert all(read_model_files(long)[n] != read_model_files(short)[n] for n in MODEL_FILES)

    image = cohort.parent / short.samples[0].file
    actual = bach_jax.load(long.path, step=3).predict(image).probabilities
    np.testing.assert_array_equal(actual, bach_jax.load(short.path).predict(image).probabilities)

    rows = [row for row in read_csv(long.path / "steps.csv") if row["part"] == "test"]
    assert [row["step"] for row in rows] == ["3", "6", "9"]
    for row, run in ((rows[0], short), (rows[2], long)):
        expected = json.loads((run.path / "metrics.json").read_text())["accuracy"]
        assert float(row["accuracy"]) == pytest.approx(expected)


def test_the_results_of_two_steps_never_share_a_directory(runs, cohort, tmp_path):
    _, long, _ = runs
    image = cohort.parent / long.samples[0].file
    bach_jax.predict(long.path, image, tmp_path, step=3)
    for step in (6, None):
        with pytest.raises(InputError, match="another run"):
            bach_jax.predict(long.path, image, tmp_path, step=step)


@pytest.mark.parametrize("step", [4, 12, 0, -3])
def test_a_step_that_was_not_kept_is_refused(runs, step):
    with pytest.raises(InputError, match=f"no weights of step {step}. --step can be 3, 6, 9"):
        Run.open(runs[1].path, step)


def test_only_the_folds_that_reached_a_step_predict(run, tmp_path, caplog):
    path = shutil.copytree(run.path, tmp_path / "run")
    (path / "fold_1/scores.json").unlink()
    assert [fold.index for fold in Run.open(path, 30).folds] == [0]
    assert "Only 1 of the 2 folds" in caplog.text


def test_an_extended_run_equals_one_long_run(
    runs, create_config, tmp_path, monkeypatch, without_page
):
    """The finished run is extended, and then the unfinished one. Both can be read meanwhile."""
    short, long, _ = runs
    path = shutil.copytree(short.path, tmp_path / "run")

    def read_and_interrupt():
        if steps == [3, 4, 5, 6]:
            assert read_model_files(Run.open(path, 6)) == read_model_files(Run.open(long.path, 6))
            with pytest.raises(InputError, match=r"unfinished.*--step can be 3, 6"):
                Run.open(path)
            assert not (path / "metrics.json").exists()
            raise KeyboardInterrupt

    steps = record_steps(monkeypatch, read_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        train(create_config(7, train__keep_every=6, train__checkpoint_seconds=0), path)
    (path / "fold_0/step_3/scores.json").unlink()  # as if the first test had been interrupted
    extended = train(create_config(9), path)

    assert steps == [3, 4, 5, 6, 6, 7, 8]
    assert read_model_files(extended) == read_model_files(long)
    assert read_model_files(Run.open(path, 3)) == read_model_files(short)
    for directory, run in ((path, long), (path / "report_step_3", short)):
        assert read_csv(directory / "predictions.csv") == read_csv(run.path / "predictions.csv")
    assert [p.name for p in path.glob("fold_0/*checkpoint*/*")] == ["9"]


def test_other_changes_of_length_are_refused_and_lose_nothing(runs, run, create_config, tmp_path):
    path = shutil.copytree(runs[0].path, tmp_path / "run")
    before = read_all_files(path)
    for config, message in (
        (create_config(2), "3 there, 2 now.*only be lengthened"),
        (create_config(None, train__epochs=0.001), "only be lengthened"),
        (create_config(9, train__learning_rate=0.1), "other settings"),
    ):
        with pytest.raises(InputError, match=message):
            train(config, path)
    assert read_all_files(path) == before

    shutil.rmtree(path / "fold_0/final_checkpoint")
    with pytest.raises(InputError, match="optimizer's state"):
        train(create_config(9), path)
    manifest = json.loads((path / "run.json").read_text())
    manifest["settings"]["train.average"] = 0.5
    (path / "run.json").write_text(json.dumps(manifest))
    with pytest.raises(InputError, match=r"train\.average=0\.5"):
        train(create_config(9, train__average=0.5), path)


def test_tensorboard_the_log_file_and_callbacks_get_the_same_values(runs):
    _, long, events = runs
    fold = long.folds[0]
    centers = {record["sample"]: record["center"] for record in long.read_record(fold, "scores")}
    labels = {i: long.classes.index(long.samples[i].label) for i in fold.validation}
    loss = np.mean([-np.log(centers[index][label]) for index, label in labels.items()])

    assert {1, 3, 4, 6, 9} <= {event.step for event in events}
    last = events[-1]
    assert (last.run_path, last.fold, last.settings["train.steps"]) == (long.path, 0, 9)
    assert last.metrics["validation/loss"] == pytest.approx(loss, rel=1e-3)
    losses = long.read_record(fold, "history")["loss"]
    assert last.metrics["train/loss"] == pytest.approx(np.mean(losses[events[-2].step :]))

    board = EventAccumulator(str(long.path / "tensorboard/fold_0")).Reload()
    lines = (long.path / "training.log").read_text().splitlines()
    assert [scalar.step for scalar in board.Scalars("validation/loss")] == [4, 9]
    for tag in ("validation/loss", "validation/accuracy", "throughput/examples_per_second"):
        assert board.Scalars(tag)[-1].value == pytest.approx(last.metrics[tag])
        assert f"{tag}={last.metrics[tag]:.5g}" in lines[-1]
    assert board.Tensors("devices")[0].tensor_proto.string_val == [last.devices.encode()]
    assert lines[0].endswith(f"fold=0 step=0 devices={last.devices}")
