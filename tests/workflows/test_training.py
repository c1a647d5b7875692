import json
import shutil
import signal
import subprocess
import time

import numpy as np
import pytest
from support.common import (
    create_quick_config,
    create_train_command,
    get_probabilities,
    read_csv,
    record_steps,
)
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

from bach_jax.cli.main import main
from bach_jax.cohorts.cohort import read_cohort
from bach_jax.core.errors import InputError
from bach_jax.core.files import lock_directory
from bach_jax.runs.run import Run
from bach_jax.training import micro_batches
from bach_jax.workflows.train import train


def test_a_run_writes_one_held_out_row_for_each_image(run, cohort):
    rows = read_csv(run.path / "predictions.csv")
    assert list(rows[0]) == [
        "file",
        "prediction",
        *(f"p_{c}" for c in run.classes),
        "label",
        "patient",
        "fold",
        "review",
        "mpp",
        "mpp_source",
    ]
    assert sorted(row["file"] for row in rows) == sorted(row["path"] for row in read_csv(cohort))
    assert len({(row["patient"], row["fold"]) for row in rows}) == 8
    np.testing.assert_allclose(get_probabilities(rows).sum(axis=1), 1, atol=1e-5)
    metrics = json.loads((run.path / "metrics.json").read_text())
    assert metrics["accuracy"] == np.mean([row["label"] == row["prediction"] for row in rows])
    assert json.loads((run.path / "run.json").read_text())["format"] == 5
    assert not list(run.path.glob("*/*checkpoint*"))  # a cosine schedule cannot be extended


def test_the_stain_reference_comes_from_the_training_images(run):
    for fold in run.folds:
        assert fold.reference_name in {run.samples[i].file for i in fold.train}


def read_logged_steps(path):
    (events,) = (path / "tensorboard/fold_0").iterdir()
    return [
        e.step
        for e in EventFileLoader(str(events)).Load()
        for v in e.summary.value
        if v.tag == "train/loss"
    ]


def test_killed_runs_resume_to_the_same_predictions(run, cohort, tmp_path, without_page):
    command = create_train_command(cohort, tmp_path, train__checkpoint_seconds=0)
    # Within a checkpoint's write, and between one fold and the next.
    for pattern in ("fold_0/checkpoints/7*", "fold_0/model.safetensors"):
        process = subprocess.Popen(command)
        while not list(tmp_path.glob(pattern)):
            assert process.poll() is None
            time.sleep(0.005)
        process.kill()
        process.wait()
        assert len(list(tmp_path.glob("*/checkpoints/*"))) <= 4
        with pytest.raises(InputError, match=r"unfinished.*again to resume"):
            Run.open(tmp_path)
    train(create_quick_config(cohort), tmp_path)

    assert (tmp_path / "predictions.csv").read_bytes() == (
        run.path / "predictions.csv"
    ).read_bytes()
    assert read_logged_steps(tmp_path) == list(range(1, 31))


def test_a_signal_saves_the_step_in_progress(
    run, cohort, tmp_path, monkeypatch, capsys, without_page
):
    signals_by_step = {7: signal.SIGINT, 14: signal.SIGTERM}

    def raise_signal():
        if number := signals_by_step.get(len(steps)):
            signal.raise_signal(number)

    steps = record_steps(monkeypatch, raise_signal)
    monkeypatch.setattr("bach_jax.cli.main.show_progress", lambda: None)
    arguments = list(map(str, create_train_command(cohort, tmp_path, split__fold=0)[3:]))
    for number in signals_by_step.values():
        assert main(arguments) == 128 + number
        assert "resume" in capsys.readouterr().err
    assert main(arguments) == 0
    assert steps == list(range(30))
    assert (tmp_path / "fold_0/scores.json").read_text() == (
        run.path / "fold_0/scores.json"
    ).read_text()


def test_a_full_disk_gives_a_message_and_loses_nothing(run, cohort, tmp_path, without_page):
    # A limit on the size of files fails writes as a full disk does. This one stops a checkpoint.
    command = create_train_command(cohort, tmp_path, split__fold=0, train__checkpoint_seconds=0)
    limited = ["sh", "-c", 'ulimit -f 100 && exec "$@"', "sh", *command]
    process = subprocess.run(limited, capture_output=True, text=True)
    assert process.returncode == 1
    assert "Cannot write a checkpoint" in process.stderr
    assert "free space" in process.stderr
    assert "Traceback" not in process.stderr
    again = train(create_quick_config(cohort, split__fold=0), tmp_path)
    assert again.read_record(again.folds[0], "scores") == run.read_record(run.folds[0], "scores")


def test_a_damaged_newest_checkpoint_costs_only_its_steps(
    run, cohort, tmp_path, monkeypatch, without_page
):
    config = create_quick_config(cohort, split__fold=0, train__checkpoint_seconds=0)

    def interrupt_once():
        if steps == list(range(5)):
            raise KeyboardInterrupt

    steps = record_steps(monkeypatch, interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        train(config, tmp_path)
    for path in (tmp_path / "fold_0/checkpoints/4/state_tree").rglob("*"):
        if path.is_file():
            path.write_bytes(b"junk")
    train(config, tmp_path)

    assert steps[5:] == list(range(3, 30))
    assert list(tmp_path.glob("fold_0/unreadable_checkpoints/4-*/state_tree"))
    assert read_csv(tmp_path / "predictions.csv") == [
        r for r in read_csv(run.path / "predictions.csv") if r["fold"] == "0"
    ]


def test_another_config_or_other_data_is_refused_and_nothing_changes(run, cohort, tmp_path):
    def read_files():
        return {
            path: path.read_bytes()
            for path in run.path.rglob("*")
            if path.is_file() and path.name != ".lock"
        }

    before = read_files()
    with pytest.raises(InputError, match=r"train\.steps: 30 there, 31 now.*schedule=cosine"):
        train(create_quick_config(cohort, train__steps=31), run.path)
    other = shutil.copytree(cohort.parent, tmp_path / "other") / cohort.name
    other.write_text("\n".join(other.read_text().splitlines()[:-1]))
    with pytest.raises(InputError, match="other images"):
        train(create_quick_config(other), run.path)
    assert read_files() == before


def test_a_finished_run_with_its_data_moved_trains_nothing(run, cohort, tmp_path, monkeypatch):
    monkeypatch.setattr("bach_jax.reports.run_report._plot_figures", lambda *_: {})
    monkeypatch.delattr(micro_batches, "run_train_step")
    moved = shutil.copytree(cohort.parent, tmp_path / "moved") / cohort.name
    copy = shutil.copytree(run.path, tmp_path / "run")
    (copy / "report.html").unlink()
    assert train(create_quick_config(moved), copy).folds == run.folds
    assert (copy / "report.html").exists()


def test_other_results_and_other_commands_are_not_overwritten(cohort, tmp_path):
    with lock_directory(tmp_path, ""), pytest.raises(InputError, match="Another command"):
        train(create_quick_config(cohort), tmp_path)
    (tmp_path / "predictions.csv").write_text("mine")
    with pytest.raises(InputError, match=r"contains predictions\.csv"):
        train(create_quick_config(cohort), tmp_path)


def test_nan_stops_the_run(cohort, tmp_path):
    with pytest.raises(InputError, match=r"NaN at step \d+ of fold 0. Lower train.learning_rate"):
        train(create_quick_config(cohort, train__learning_rate=1e30), tmp_path)
    assert not list(tmp_path.glob("*/model.safetensors"))


def test_a_run_from_a_newer_release_is_refused(run, tmp_path):
    (tmp_path / "run.json").write_text('{"format": 99}')
    with pytest.raises(InputError, match="Upgrade"):
        Run.open(tmp_path)


def test_the_transfer_protocol_on_real_images(real_data, tmp_path, without_page):
    from bach_jax.config.loading import load_config

    samples = read_cohort(real_data / "bach").samples
    selected = [e for e in samples if e.file.endswith(tuple(f"02{i}.jpg" for i in range(3, 8)))]
    (tmp_path / "t.csv").write_text(
        "path,label\n" + "".join(f"{e.source},{e.label}\n" for e in selected)
    )
    small = {
        "model.backbone": "tiny",
        "model.weights": "none",
        "crops.size": "32",
        "train.epochs": "0.1",
    }
    run = train(
        load_config("resnet50", {"data.root": str(tmp_path / "t.csv"), **small}), tmp_path / "run"
    )

    (fold,) = run.folds
    assert [len(part) for part in (fold.train, fold.validation, fold.test)] == [12, 4, 4]
    assert fold.steps == 8  # a tenth of 12 images × 35 patches × 6 orientations, in batches of 32
    assert (fold.reference_name[-8:], run.mpp) == ("b027.jpg", 0.42)
    metrics = json.loads((run.path / "metrics.json").read_text())
    assert {"accuracy", "patch_accuracy"} <= metrics.keys() & metrics["validation"].keys()
    assert "carcinoma" in metrics
    predicted = {
        row["file"]: row["prediction"]
        for name in ("predictions", "validation")
        for row in read_csv(run.path / f"{name}.csv")
    }
    for score in run.read_record(fold, "scores"):
        votes = np.bincount(np.argmax(score["windows"], axis=1), minlength=4)
        assert votes.sum() == 35
        assert votes[run.classes.index(predicted[run.samples[score["sample"]].file])] == votes.max()
