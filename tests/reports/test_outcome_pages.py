"""The reports of survival, regression and grades, with their baselines."""

import dataclasses
import json
import shutil

import h5py
import numpy as np
import pandas as pd
import pytest
from support.fake_results import create_fake_evaluation
from support.pages import HTML_PAYLOAD, read_column, visit_report

import bach_jax
from bach_jax.reports.outcome_figures import plot_survival_curves
from bach_jax.reports.run_report import write_evaluation_report
from bach_jax.stats.survival import estimate_survival_curve
from bach_jax.tasks.class_map import ClassMap
from bach_jax.tasks.results import Failure

BASELINES = ["mean_feature", "clinical", "site", "tile_count"]
SETTINGS = {
    "task": "survival",
    "data.target": "months",
    "data.event": "died",
    "data.covariates": "age",
    "split.predefined": "part",
}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """The hazard depends on a feature and on the age, but not on the hospital or tile count."""
    directory, rng = tmp_path_factory.mktemp("survival"), np.random.default_rng(0)
    signals, ages = rng.normal(size=(2, 140))
    for index, signal in enumerate(signals):
        with h5py.File(directory / f"p{index}.h5", "w") as file:
            noise = rng.normal(size=(rng.integers(5, 16), 6))
            file["features"] = np.float32(noise + signal * np.eye(6)[0])
    times = rng.gamma(8, 1 / 8, 140) * 30 * np.exp(-signals - ages / 2)
    columns = {
        "path": [f"p{index}.h5" for index in range(140)],
        "patient": [f"p{index}" for index in range(140)],
        "hospital": rng.choice(["Northgate", "Southgate"], 140),
        "age": np.where(np.arange(140) % 10, 60 + 10 * ages, np.nan).round(),
        "months": np.minimum(times, 50).round(2),
        "died": (times <= 50).astype(int),
        "part": ["train"] * 70 + ["test"] * 70,
    }
    pd.DataFrame(columns).to_csv(directory / "table.csv", index=False)
    return directory / "table.csv"


def train_survival(table, workdir):
    return bach_jax.train(bach_jax.load_config("mil", SETTINGS | {"data.root": table}), workdir)


@pytest.fixture(scope="module")
def results(table):
    return train_survival(table, table.parent / "run")


def test_survival_report_starts_with_its_conclusion_and_lists_the_baselines(chromium, results):
    metrics = results.metrics
    with visit_report(chromium, results.path / "report.html") as page:
        assert list(metrics["baselines"]) == BASELINES
        mean_feature, clinical, site, _ = (x["c_index"] for x in metrics["baselines"].values())
        assert mean_feature > 0.8 > clinical > 0.6 > site
        statement = metrics["image_value"]["statement"]
        assert statement.startswith("The images add information: the model's C-index")
        assert f"{clinical:.3f} of the clinical columns alone" in statement
        assert page.get_text("#conclusion") == statement
        assert page.get_box("#conclusion")[1] < 300
        cells = read_column(page, "baseline-metrics", 2)
        expected = [f"{x['c_index']:.3f}" for x in (metrics, *metrics["baselines"].values())]
        assert [cell.split()[0] for cell in cells] == expected
        assert page.get_texts(".card strong")[:2] == [
            f"{metrics['c_index']:.3f}",
            f"{metrics['hazard_ratio']:.2f}",
        ]
        group_sizes = results.predictions.risk_group.value_counts()[["low risk", "high risk"]]
        assert read_column(page, "groups", 2) == list(map(str, group_sizes))
        assert (results.path / "figures/kaplan_meier.pdf").is_file()
        methods = (results.path / "methods.txt").read_text()
        assert all(word in methods for word in ("Harrell", "log-rank", "Nelson-Aalen", "baselines"))
        assert not any(word in methods for word in ("classif", "accuracy", "Northgate"))


def test_baselines_are_independent_of_the_test_patients(table, results, tmp_path, without_page):
    rows = pd.read_csv(table)
    is_test = rows.part == "test"
    rows.loc[is_test, ["months", "age", "hospital"]] = [1.0, 99.0, "Westgate"]
    rows.loc[is_test, "months"] += np.arange(70)
    rows.iloc[:-10].to_csv(path := table.with_name("changed.csv"), index=False)
    changed = train_survival(path, tmp_path)
    original_record, changed_record = (
        json.loads((x.path / "fold_0/baselines.json").read_text()) for x in (results, changed)
    )
    assert changed_record["models"] == original_record["models"]
    assert "site" not in changed.metrics["baselines"]


def test_evaluation_applies_the_stored_baselines_and_a_pack_has_none(
    table, results, tmp_path, without_page
):
    # Without its test patients, the run has not seen them, as it has not seen a new cohort.
    path = shutil.copytree(results.path, tmp_path / "run")
    manifest = json.loads((path / "run.json").read_text())
    for index in manifest["folds"][0]["test"]:
        manifest["samples"][index] |= {"file": "", "patient": "other", "digest": ""}
    (path / "run.json").write_text(json.dumps(manifest))
    pd.read_csv(table).iloc[70:].to_csv(new_table := table.with_name("new.csv"), index=False)
    evaluated = bach_jax.evaluate(path, new_table, tmp_path / "evaluated").metrics
    for name, expected in results.metrics["baselines"].items():
        assert evaluated["baselines"][name]["c_index"] == pytest.approx(expected["c_index"])

    bach_jax.pack(results.path, pack := tmp_path / "pack")
    assert not any(b"Northgate" in x.read_bytes() for x in pack.rglob("*") if x.is_file())
    card = (pack / "README.md").read_text()
    assert f"| C-index | {results.metrics['c_index']:.3f} (" in card
    assert f"| Hospital alone | {results.metrics['baselines']['site']['c_index']:.3f} (" in card
    assert "| Clinical inputs | age |" in card and "class" not in card.partition("## Settings")[0]
    assert bach_jax.evaluate(pack, new_table, tmp_path / "packed").metrics["baselines"] == {}


def test_report_shows_the_contribution_of_each_scale(table, results, tmp_path, monkeypatch):
    monkeypatch.setattr("bach_jax.reports.figures.export_figures", lambda plots, _: dict(plots))
    path = shutil.copytree(results.path, tmp_path / "run")
    record = {"names": ["112 µm", "448 µm"], "contributions": [0.7, 0.3]}
    (path / "fold_0/scales.json").write_text(json.dumps(record))
    assert train_survival(table, path).metrics["scales"] == record | {"folds": [[0.7, 0.3]]}
    page = (path / "report.html").read_text()
    assert "448 µm contributes <b>30.0%</b>" in page and "figures/scales.pdf" in page


def test_prediction_index_lists_risks_and_no_probability(chromium, table, results, tmp_path):
    files = [table.with_name(f"p{index}.h5") for index in range(1, 6)]
    rows = bach_jax.predict(results.path, files, tmp_path, clinical=table)
    with visit_report(chromium, tmp_path / "index.html") as page:
        risks = [float(text.replace("−", "-")) for text in read_column(page, "results", 3)]
        assert sorted(risks) == pytest.approx(sorted(rows.risk), abs=0.005)
        page.click("#results a")
        page.wait_for_text("#prediction", "Risk group: ")
        assert "probability" not in page.get_text("main").lower()


def test_numbers_at_risk_count_the_patients_who_are_still_followed():
    times, events = np.array([1, 2, 2, 4, 6.0]), np.array([1, 0, 1, 1, 0], bool)
    figure = plot_survival_curves({"low risk": estimate_survival_curve(times, events)}, "Time", [])
    counts = {text.get_position()[0]: int(text.get_text()) for text in figure.axes[1].texts}
    assert counts == {0: 5, 1: 5, 2: 4, 3: 2, 4: 2, 5: 1, 6: 1}


def create_evaluation(run, task, classes):
    evaluation, read_source = create_fake_evaluation(run, classes, 36, {"site": [*"aaabbb"] * 6})
    settings = evaluation.run.settings.replace({"task": task, "data.target": HTML_PAYLOAD})
    samples = [dataclasses.replace(x, label=str(i % 3)) for i, x in enumerate(run.samples)]
    run = dataclasses.replace(evaluation.run, settings=settings, classes=classes, samples=samples)
    class_map = ClassMap.parse(None, classes)
    return dataclasses.replace(evaluation, run=run, class_map=class_map), read_source


def test_regression_report_shows_the_images_with_the_largest_errors(chromium, run, tmp_path):
    evaluation, read_source = create_evaluation(run, "regression", ["low", "high"])
    results = [
        dataclasses.replace(result, label=0, observed=100.0 * index, value=90.0 * index)
        for index, result in enumerate(evaluation.results)
    ]
    failures = [Failure(0, "damaged.png", 0, "P0", "It is damaged.", observed=0.0)]
    evaluation = dataclasses.replace(evaluation, results=results[1:], failures=failures)
    write_evaluation_report(tmp_path, evaluation, read_source, read_source)
    with visit_report(chromium, tmp_path / "report.html") as page:
        assert page.get_texts(".card strong")[::2] == ["1.000", "180"]
        assert read_column(page, "images", 5)[:2] == ["−350", "−340"]
        page.click("#thumbnails button")
        page.wait_for_text("#prediction", "3500, predicted as 3150")
        assert "low" not in page.get_text("#setup").split()
        assert (tmp_path / "figures/scatter.pdf").is_file()


def test_ordinal_report_leads_with_kappa(chromium, run, tmp_path, monkeypatch):
    monkeypatch.setattr("bach_jax.reports.run_report._plot_figures", lambda *_: {})
    evaluation, read_source = create_evaluation(run, "ordinal", ["0", "1", "2"])
    metrics = write_evaluation_report(tmp_path, evaluation, read_source, read_source)
    with visit_report(chromium, tmp_path / "report.html") as page:
        assert page.get_text(".card strong") == f"{metrics['kappa']:.3f}"
        assert "the model's kappa of" in page.get_text("#conclusion")
        assert "ordered as 0 < 1 < 2" in page.get_text("#paragraph")
