"""A sweep selects on validation patients, and a comparison states what its runs show."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
from support.common import read_csv

import bach_jax
from bach_jax.evaluation.selection import Candidate, have_same_folds, select_settings
from bach_jax.reports.comparison_report import describe_difference
from bach_jax.runs.run import Run
from bach_jax.tasks import create_task


def copy_with_accuracy(run, path, correct_folds):
    """Returns a copy of `run` that is right in `correct_folds`, and wrong elsewhere."""
    copy = dataclasses.replace(run, path=shutil.copytree(run.path, path))
    for fold in run.folds:
        records = run.read_record(fold, "scores")
        for record in records:
            label = run.classes.index(run.samples[record["sample"]].label)
            predicted = (label + (fold.index not in correct_folds)) % len(run.classes)
            record["windows"] = [np.eye(4)[predicted].tolist()] * len(record["windows"])
        copy.write_record(fold, "scores", records)
    return copy


def test_each_fold_selects_by_validation_whatever_the_test_set_says(run, tmp_path):
    def create_candidate(name, test_folds, validation_folds):
        outer = copy_with_accuracy(run, tmp_path / name, test_folds)
        inner = copy_with_accuracy(run, tmp_path / f"inner_{name}", validation_folds)
        return Candidate(name, outer, inner)

    candidates = [
        create_candidate("best_on_test", (0, 1), ()),
        create_candidate("a", (0,), (0,)),
        create_candidate("b", (0,), (1,)),
    ]
    selection = select_settings("demo", candidates)
    selected = [(row["fold"], row["settings"]) for row in selection["trials"] if row["selected"]]
    assert selected == [(0, "a"), (1, "b")]
    assert selection["folds_selected"] == {"best_on_test": 0, "a": 1, "b": 1}
    assert selection["test"]["accuracy"] == len(run.folds[0].test) / len(run.samples)


def test_runs_with_other_test_sets_cannot_compete(run):
    swapped = [dataclasses.replace(f, test=f.train, train=f.test) for f in run.folds]
    other = dataclasses.replace(run, folds=swapped)
    assert not have_same_folds([run, other])
    other_seed = dataclasses.replace(other, settings=run.settings.replace({"seed": 1}))
    assert have_same_folds([run, run, other_seed])


def test_a_sweep_validates_on_training_patients_alone(
    tmp_path, without_page, keep_compiled_functions, monkeypatch
):
    monkeypatch.setattr("bach_jax.reports.comparison_report.export_figures", lambda *_: {})
    overrides = {"split.fold": 0, "model.frozen": "all", "crops.stride": 256}
    bach_jax.sweep("demo", tmp_path, overrides=overrides, vary={"train.penalty": [0.1, 1000]})

    trials = read_csv(tmp_path / "selection.csv")
    assert [row["settings"] for row in trials] == ["train.penalty=0.1", "train.penalty=1000"]
    for row in trials:
        outer = Run.open(tmp_path / row["run"])
        (fold,), (inner,) = outer.folds, Run.open(tmp_path / "inner" / outer.path.name).folds
        assert sorted(inner.train + inner.test) == fold.train
        patients = [{outer.samples[i].patient for i in x} for x in (inner.train, inner.test)]
        assert patients[0].isdisjoint(patients[1])
        assert int(row["validation_samples"]) == len(inner.test)

    (selected,) = (row for row in trials if row["selected"] == "1")
    assert float(selected["validation_accuracy"]) == max(
        float(row["validation_accuracy"]) for row in trials
    )
    expected = json.loads((tmp_path / selected["run"] / "metrics.json").read_text())["accuracy"]
    assert json.loads((tmp_path / "selection.json").read_text())[0]["test"]["accuracy"] == expected
    page = (tmp_path / "comparison.html").read_text()
    assert f"validation selected {selected['settings']} in 1 of 1 fold" in page


def test_the_comparison_labels_the_best_on_test_and_shows_other_seeds(run, tmp_path):
    other = copy_with_accuracy(run, tmp_path / "other", ())
    settings = run.settings.replace({"name": "<other>", "seed": 3})
    dataclasses.replace(other, settings=settings).write_manifest()
    for fold, curve in zip(run.folds, ([0.75, 0.5], [0.0, 0.25]), strict=True):
        history = run.read_record(fold, "history") | {"check_accuracy": curve}
        other.write_record(fold, "history", history)
    rows = bach_jax.compare([run.path, other.path], tmp_path / "out")

    expected = json.loads((run.path / "metrics.json").read_text())["best_on_test_centre_accuracy"]
    assert rows.best_on_test_centre_accuracy.tolist() == pytest.approx([expected, 0.5])
    assert rows.split_differs_in[1] == "seed 3"
    page = (tmp_path / "out/comparison.html").read_text()
    assert "<td>&lt;other&gt;</td><td>2</td><td>37.5</td><td>50.0</td>" in page
    assert "during training (optimistic)" in page and "differ in their seeds or folds" in page
    assert "Scales and fusions" not in page
    assert (tmp_path / "out/figures/roc.pdf").exists()


@pytest.mark.parametrize(
    ("interval", "expected"),
    [
        ([0.01, 0.2], "“b” is better than “a”"),
        ([-0.2, -0.01], "“b” is worse than “a”"),
        ([-0.01, 0.2], "cannot tell “b” from “a”"),
        (None, "cannot tell"),
    ],
)
def test_a_run_is_better_only_if_the_interval_excludes_zero(run, interval, expected):
    difference = {"baseline": "a", "photos": 16, "accuracy": 0.1, "accuracy_interval": interval}
    row = {"name": "b", "task": create_task(run.settings, run.classes), "difference": difference}
    assert expected in describe_difference(row)
