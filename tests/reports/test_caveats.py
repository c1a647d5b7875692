"""Metrics are reported with their caveats: warnings, sites, failures and training overlap."""

import dataclasses
import itertools
import json
import logging
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.common import create_quick_config, read_csv
from support.fake_results import create_fake_evaluation

import bach_jax
from bach_jax.cohorts.sites import check_sites, find_site_column
from bach_jax.core.errors import InputError
from bach_jax.core.warning_log import collect_warnings, get_warnings
from bach_jax.evaluation.breakdown import select_breakdown_columns
from bach_jax.inference.ensemble import Ensemble
from bach_jax.reports.evaluation_text import assess_overlap
from bach_jax.reports.methods_text import create_methods_section
from bach_jax.reports.run_report import create_task_report, write_evaluation_report
from bach_jax.tasks.class_map import ClassMap


@pytest.fixture(autouse=True)
def capture_info(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("bach_jax"), "propagate", True)
    caplog.set_level(logging.INFO, "bach_jax")


def create_evaluation(run, classes=("normal", "tumor"), columns=None, settings=None):
    """120 images of 40 patients, whose classes alternate. `columns` has one value per patient."""
    evaluation, _ = create_fake_evaluation(run, classes, 120)
    columns = columns or {}
    samples = [
        dataclasses.replace(
            sample, columns={name: cells[i // 3] for name, cells in columns.items()}
        )
        for i, sample in enumerate(evaluation.cohort.samples)
    ]
    cohort = dataclasses.replace(evaluation.cohort, samples=samples, extra_columns=list(columns))
    run = dataclasses.replace(run, settings=run.settings.replace(settings or {}))
    return dataclasses.replace(
        evaluation, run=run, cohort=cohort, columns=select_breakdown_columns(cohort, run.settings)
    )


def write_table(source, path, **columns):
    """A copy of a synthetic cohort's table, with more `columns`."""
    rows = pd.read_csv(source)
    rows.assign(path=[source.parent / name for name in rows["path"]], **columns).to_csv(
        path, index=False
    )
    return path


@pytest.mark.parametrize(("column_name", "setting"), [("Hospital ID", None), ("origin", "ORIGIN")])
def test_a_model_that_predicts_only_the_site_is_at_chance_within_sites(
    run, column_name, setting, tmp_path, caplog, without_page
):
    sites = [(patient + (patient < 4)) % 2 for patient in range(40)]
    columns = {column_name: [("south", "north")[site] for site in sites], "sex": [*"ffmm"] * 10}
    evaluation = create_evaluation(run, columns=columns, settings={"data.site": setting})
    results = [
        dataclasses.replace(result, probabilities=np.eye(2)[sites[result.index // 3]])
        for result in evaluation.results
    ]
    with collect_warnings():
        check_sites(evaluation.cohort, setting)
        evaluation = dataclasses.replace(evaluation, results=results)
        metrics = write_evaluation_report(tmp_path, evaluation, None, None)
    assert metrics["balanced_accuracy"] == pytest.approx(0.9)
    assert metrics["within_sites"]["balanced_accuracy"] == pytest.approx(0.5)
    assert f"{column_name} alone gives a balanced accuracy of 90%" in metrics["warnings"][0]
    assert "  north: balanced accuracy 50.0%" in caplog.text
    assert "By sex" not in caplog.text


def test_a_site_with_one_class_gets_no_metric_in_the_summary(run, tmp_path, caplog, without_page):
    evaluation = create_evaluation(run, columns={"site": ["a", "b"] * 20})
    assert write_evaluation_report(tmp_path, evaluation, None, None)["within_sites"]["photos"] == 0
    assert "  a: one class only, so no balanced accuracy" in caplog.text


@pytest.mark.parametrize("site_count", [2, 5, 20])
def test_sites_that_are_independent_of_the_label_give_no_warning(run, site_count):
    sites = np.random.default_rng(0).integers(site_count, size=40).astype(str)
    with collect_warnings():
        check_sites(create_evaluation(run, columns={"center": sites}).cohort, None)
        assert get_warnings() == []


def test_anatomy_and_record_numbers_are_not_sites(run):
    columns = {"tumor_site": ["a", "b"] * 20, "hospital_id": list(map(str, range(40)))}
    cohort = create_evaluation(run, columns=columns).cohort
    assert find_site_column(cohort, None) is None
    with pytest.raises(InputError, match=r"data\.site=town .* one of tumor_site, hospital_id"):
        check_sites(cohort, "town")


@pytest.mark.parametrize(
    ("classes", "setting", "expected"),
    [(("MUT", "WT"), None, "MUT"), (("LUAD", "LUSC"), "luad", "LUAD"), (("MUT", "WT"), "WT", "WT")],
)
def test_sensitivity_is_reported_for_the_positive_class(
    run, classes, setting, expected, tmp_path, caplog, without_page
):
    evaluation = create_evaluation(run, classes, settings={"data.positive": setting})
    assert write_evaluation_report(tmp_path, evaluation, None, None)["positive"] == expected
    assert f"For {expected}: sensitivity" in caplog.text
    assert (
        f"The positive class is {expected}."
        in create_methods_section(create_task_report(evaluation)).paragraph
    )


def test_merged_classes_inherit_the_order_of_their_members(run):
    run_classes = ["Invasive", "InSitu", "Benign", "Normal"]
    for labels, expected in [
        ("treat=InSitu+Invasive,watch=Normal+Benign", [1, 0]),
        ("a=Normal+InSitu,b=Benign+Invasive", None),
    ]:
        evaluation = dataclasses.replace(
            create_evaluation(run), class_map=ClassMap.parse(labels, run_classes)
        )
        assert evaluation.task.severity_ranks == expected


def test_training_overlap_is_one_statement_with_its_reason(run):
    with_patients = create_evaluation(run)
    anonymous = [dataclasses.replace(result, patient="") for result in with_patients.results]
    samples = [dataclasses.replace(sample, patient="") for sample in run.samples]
    unknown_training = dataclasses.replace(
        with_patients, run=dataclasses.replace(run, samples=samples)
    )
    for evaluation, is_possible, reason in [
        (with_patients, False, "none has the ID of a training patient"),
        (
            dataclasses.replace(with_patients, results=anonymous),
            True,
            "unknown for 120 of the evaluated",
        ),
        (unknown_training, True, "unknown for 16 of its training images"),
        (dataclasses.replace(unknown_training, same_patients=False), False, "declared disjoint"),
    ]:
        paragraph = create_methods_section(create_task_report(evaluation)).paragraph
        assert assess_overlap(evaluation).is_possible == is_possible
        assert reason in paragraph
        assert ("may have been trained" in paragraph) == is_possible
        assert ("was not trained" in paragraph) != is_possible


def test_failures_are_counted_in_every_output(run, new_cohort, tmp_path, caplog):
    data = shutil.copytree(new_cohort.parent, tmp_path / "data") / new_cohort.name
    table = write_table(data, tmp_path / "table.csv", site=["<b>east"] * 2 + ["west"] * 6)
    damaged_paths = pd.read_csv(table).path[:3]
    for path in damaged_paths:
        Path(path).write_bytes(b"damaged")
    with pytest.raises(InputError, match="3 of the inputs failed, and 5 were written"):
        bach_jax.evaluate(run.path, table, output_directory := tmp_path / "out", mpp=0.5)

    metrics = json.loads((output_directory / "metrics.json").read_text())
    assert (metrics["photos"], metrics["failed"], metrics["patients"]["failed"]) == (5, 3, 3)
    assert sorted(scores["failed"] for scores in metrics["per_class"].values()) == [0, 0, 1, 2]
    by_site = [(part["photos"], part["failed"]) for part in metrics["by"]["site"].values()]
    assert by_site == [(0, 2), (5, 1)]
    failures = read_csv(output_directory / "failures.csv")
    assert [row["file"] for row in failures] == damaged_paths.tolist()
    assert all(row["file"] in row["reason"] for row in failures)
    assert (
        sum(int(row["failed"]) for row in read_csv(output_directory / "patient_predictions.csv"))
        == 1
    )
    metric_lines = [line for line in caplog.messages if "% (" in line]
    assert len(metric_lines) >= 3
    assert all(" failed" in line for line in metric_lines)

    statement = "Of the cohort's 8 images, 3 failed to give a prediction"
    assert statement in (output_directory / "methods.txt").read_text()
    page = (output_directory / "report.html").read_text().replace("&#39;", "'")
    assert f"<b>Warning:</b> {statement}" in page
    assert page.count('<span class="failed">3 images failed') == page.count('<div class="card">')
    assert "<b>east" not in page
    assert "may have been trained" not in page


def test_an_input_with_non_finite_probabilities_fails_by_name(
    run, new_cohort, tmp_path, monkeypatch, without_page
):
    pool_scores, call_counter = Ensemble.pool_scores, itertools.count()

    def pool_with_nan(self, bag):
        (prediction,) = pool_scores(self, bag)
        factor = np.nan if next(call_counter) == 2 else 1
        return [dataclasses.replace(prediction, probabilities=factor * prediction.probabilities)]

    monkeypatch.setattr(Ensemble, "pool_scores", pool_with_nan)
    with pytest.raises(InputError, match=r"(?s)1 of the inputs failed, and 7 .* not finite"):
        bach_jax.evaluate(run.path, new_cohort, tmp_path, mpp=0.5)
    (failure,) = read_csv(tmp_path / "failures.csv")
    assert failure["file"] in failure["reason"]
    assert failure["file"] not in [row["file"] for row in read_csv(tmp_path / "predictions.csv")]


def test_a_finished_run_takes_data_site_and_its_warning_stays_out_of_the_pack(
    run, cohort, tmp_path, without_page
):
    labels = pd.read_csv(cohort).label
    table = write_table(cohort, tmp_path / "table.csv", town=labels.str.upper())
    copy = shutil.copytree(run.path, tmp_path / "run")
    with pytest.raises(InputError, match=r"data\.positive=x is for two classes"):
        bach_jax.train(create_quick_config(table, data__positive="x"), copy)
    metrics = bach_jax.train(create_quick_config(table, data__site="town"), copy).metrics
    (warning,) = metrics["warnings"]
    assert "the column town alone" in warning

    bach_jax.compare([run.path, copy], tmp_path / "compared")
    assert f"In run: {warning[:40]}" in (tmp_path / "compared/comparison.html").read_text()
    bach_jax.pack(copy, tmp_path / "pack")
    files = [path for path in (tmp_path / "pack").rglob("*") if path.is_file()]
    assert not any(b"town" in path.read_bytes() for path in files)


def copy_run(run, path, settings, **fields):
    shutil.copytree(run.path, path)
    dataclasses.replace(
        run, path=path, settings=run.settings.replace(settings), **fields
    ).write_manifest()
    return path


def test_only_runs_that_differ_in_seed_alone_are_pooled(run, tmp_path):
    # Each image is its own patient, and each fold has one image of every true patient.
    samples = [dataclasses.replace(p, patient=p.file, group=p.file) for p in run.samples]
    folds = [dataclasses.replace(fold, train=list(range(fold.index, 16, 2))) for fold in run.folds]
    paths = [
        run.path,
        copy_run(run, tmp_path / "seed", {"seed": 5}),
        copy_run(run, tmp_path / "leaky", {"data.patient": "path"}, samples=samples, folds=folds),
        copy_run(run, tmp_path / "edited", {}, code={**run.code, "encoder custom": "0"}),
    ]
    rows = bach_jax.compare(paths, tmp_path / "out")
    assert rows.seeds.tolist() == [2, 1, 1]
    assert rows.differs_in.tolist()[1:] == ["data.patient=path; patients", "code"]
    page = (tmp_path / "out/comparison.html").read_text()
    assert page.count("images of its training patients") == 1
    assert "leaky&#39; tests on 16 images" in page


def test_runs_from_one_weights_file_do_not_differ_in_weights(run, tmp_path):
    """A fusion of maps widens a pretrained kernel, which changes the hash of the variables."""
    paths = [
        copy_run(
            run,
            tmp_path / name,
            {"name": name},
            inputs=run.inputs | {"model.weights": name},
            weights_revision=f"sha256 {digest}",
        )
        for name, digest in {"late": "1a", "early": "1a", "other": "2b"}.items()
    ]
    rows = bach_jax.compare(paths, tmp_path / "out")
    assert ["weights" in str(text) for text in rows.differs_in] == [False, False, True]
