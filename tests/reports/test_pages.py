"""The report and the comparison, in a real browser."""

import dataclasses
import json
import re
import shutil
import warnings

import numpy as np
import pytest
from support.common import QUICK_OVERRIDES, create_quick_config, read_csv, record_steps
from support.fake_results import create_fake_evaluation
from support.pages import HTML_PAYLOAD, read_column, visit_report

from bach_jax.core.errors import InputError
from bach_jax.core.warning_log import collect_warnings
from bach_jax.reports import figures
from bach_jax.reports.heat_maps import rasterize_windows
from bach_jax.reports.run_report import write_evaluation_report
from bach_jax.tasks.results import Failure
from bach_jax.workflows.compare import compare
from bach_jax.workflows.sweep import sweep
from bach_jax.workflows.train import train


def test_report_is_self_contained_and_shows_the_metrics(chromium, run, tmp_path):
    with visit_report(chromium, run.path / "report.html", tmp_path) as page:
        metrics = json.loads((run.path / "metrics.json").read_text())
        assert page.get_texts(".card strong") == [
            *(f"{100 * metrics[k]:.1f}%" for k in ("accuracy", "balanced_accuracy")),
            f"{metrics['auc']:.3f}",
        ]
        low, high = (100 * end for end in metrics["accuracy_interval"])
        assert f"95% CI {low:.1f} to {high:.1f}" in page.get_text(".card")
        assert read_column(page, "accuracy", 1) == [
            "Fold 0",
            "Fold 1",
            "All test images",
            "By patient",
        ]
        assert read_column(page, "classes", 1) == run.classes
        assert "Synthetic tissue" in page.get_text(".notice")
        assert len(page.find_all("figure img")) == len(list(run.path.glob("figures/*.pdf"))) == 7
        links = [link.get_dom_attribute("href") for link in page.find_all("a:not([href^='#'])")]
        assert {"figures/roc.pdf", "predictions.csv"} <= set(links)
        assert all((run.path / link).is_file() for link in links)
        assert page.get_text("#conclusion") == metrics["image_value"]["statement"]
        assert page.get_text("#paragraph").split() == (
            (run.path / "methods.txt").read_text().split()
        )


def test_report_handles_thirty_arbitrary_class_names_and_external_images(
    chromium, run, tmp_path, monkeypatch
):
    monkeypatch.setattr("bach_jax.reports.review_list._MAX_EMBEDDED_BYTES", 400_000)
    names = ["浸潤癌", "\U00013000", HTML_PAYLOAD, "long" * 20, *(f"grade {n}" for n in range(26))]
    evaluation, read_source = create_fake_evaluation(
        run, names, 150, {HTML_PAYLOAD: ["東京", HTML_PAYLOAD] * 75}
    )
    misclassified = sum(not result.is_correct for result in evaluation.results)
    monkeypatch.setattr("bach_jax.reports.review_list._MAX_OTHER_ROWS", 148 - misclassified)
    monkeypatch.setattr("bach_jax.reports.review_list._MAX_OTHER_IMAGES", 2)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Glyph")  # Matplotlib warns of a missing glyph
        write_evaluation_report(tmp_path, evaluation, read_source, read_source)
    with visit_report(chromium, tmp_path / "report.html", missing="figures/images") as page:
        assert read_column(page, "classes", 1) == names
        assert "Class 2 is \U00013000" in page.get_text("#chart-key")
        assert page.get_texts(".breakdown td:first-child") == [HTML_PAYLOAD, "東京"]

        assert len(read_column(page, "images", 1)) == 20 < misclassified
        assert page.read_printed_text().count(" error ") >= misclassified
        page.click(".scroll:has(#images) + .show-more")
        assert len(read_column(page, "images", 1)) == 148
        assert "Only 148 of 150 are listed here" in page.get_text("#review-caption")
        buttons = page.find_all("#images tbody button")
        assert len(buttons) == misclassified + 2
        page.click(buttons[-1])
        assert page.find("#views .tissue").get_dom_attribute("src").startswith("figures/images/")
        page.wait_until("document.querySelector('#views .tissue').naturalWidth == 256")

        shutil.rmtree(tmp_path / "figures")
        page.press("ARROW_LEFT")
        page.wait_for_text("#views", "Keep figures/images beside the page")


def test_widest_table_fits_on_a4(chromium, run, tmp_path):
    evaluation, read_source = create_fake_evaluation(
        run, ["benign", "malignant"], 24, {"site": [*"aaabbb"] * 4}
    )
    write_evaluation_report(tmp_path, evaluation, read_source, read_source)
    with visit_report(chromium, tmp_path / "report.html") as page:
        assert len(page.get_texts(".breakdown th")) == 9


def test_patients_with_several_unordered_labels_are_listed_without_metrics(chromium, run, tmp_path):
    evaluation, read_source = create_fake_evaluation(run, ["fat", "stroma", HTML_PAYLOAD], 18)
    results = [dataclasses.replace(r, patient=f"P{r.index // 6}") for r in evaluation.results[1:]]
    failures = [Failure(0, HTML_PAYLOAD, 2, "P0", HTML_PAYLOAD)]
    evaluation = dataclasses.replace(evaluation, results=results, failures=failures)
    with collect_warnings():
        write_evaluation_report(tmp_path, evaluation, read_source, read_source)
    with visit_report(chromium, tmp_path / "report.html") as page:
        assert read_column(page, "accuracy", 1) == ["Evaluated images"]
        assert "There are no patient-level metrics" in page.get_text("#patient-rule")
        assert sorted(read_column(page, "patients", 1)) == ["P0", "P1", "P2"]
        assert read_column(page, "failed", 4) == [HTML_PAYLOAD]
        assert f"(1 {HTML_PAYLOAD})" in page.get_text(".warning")


def test_roc_plot_keeps_its_size_with_thirty_classes(run):
    evaluation, _ = create_fake_evaluation(
        run, [f"a long name for class {n}" for n in range(30)], 150
    )
    figure = figures.plot_roc_curves(
        evaluation.results, evaluation.task.compute_metrics(evaluation.results)
    )
    figure.draw_without_rendering()
    assert figure.axes[0].get_position().height > 0.8
    assert len(figure.axes[0].get_legend().get_texts()) == 6


@pytest.mark.parametrize("seed", range(10))
def test_heat_map_is_the_mean_of_the_windows_over_each_cell(seed):
    rng = np.random.default_rng(seed)
    centers, values = 10.0 * rng.integers(-2, 18, (12, 2)), rng.random(12)
    heat_map = rasterize_windows(centers, values, 40, np.array([160.0, 120.0]), 16)
    assert heat_map.shape == (12, 16)
    for (y, x), value in np.ndenumerate(heat_map):
        covering_values = values[(np.abs(centers - (10 * x + 5, 10 * y + 5)) < 20).all(axis=1)]
        assert value == pytest.approx(
            covering_values.mean() if len(covering_values) else np.nan, nan_ok=True
        )


def test_class_names_are_escaped_and_a_split_by_image_is_declared(chromium, cohort, tmp_path):
    name = "=<img src=x> $\\bad{ $"
    data = shutil.copytree(cohort.parent, tmp_path / "data")
    (data / "cords_smooth").rename(data / name)
    run = train(create_quick_config(data, split__by="image", split__fold=0), tmp_path / "run")
    with visit_report(chromium, run.path / "report.html", tmp_path) as page:
        assert name in page.get_text("#classes")
        assert "Split by image" in page.get_text(".notice")
        assert f"'{name}" in {row["label"] for row in read_csv(run.path / "predictions.csv")}


def test_sweep_resumes_and_writes_a_comparison(
    chromium, cohort, tmp_path, monkeypatch, without_page, keep_compiled_functions
):
    (tmp_path / "slow.py").write_text(
        "from bach_jax.config.loading import load_config\n"
        "def get_config():\n    return load_config('demo', {'train.learning_rate': '1e-6'})\n"
    )
    names, overrides = (
        ["demo", str(tmp_path / "slow.py")],
        {**QUICK_OVERRIDES, "data.root": str(cohort)},
    )

    def interrupt_once():
        if len(steps) == 61:
            raise KeyboardInterrupt

    steps = record_steps(monkeypatch, interrupt_once)
    with pytest.raises(InputError, match="neither a file"):
        sweep([*names, "typo"], tmp_path / "out", [0, 1], overrides)
    with pytest.raises(KeyboardInterrupt):
        sweep(names, tmp_path / "out", [0, 1], overrides)
    sweep(names, tmp_path / "out", [0, 1], overrides)
    assert len(steps) == 4 * 60 + 1

    demo, slow = json.loads((tmp_path / "out/comparison.json").read_text())
    assert (demo["name"], slow["name"], slow["seeds"], slow["photos"]) == ("demo", "slow", 2, 16)
    assert slow["difference"]["accuracy"] == pytest.approx(slow["accuracy"] - demo["accuracy"])
    low, high = slow["difference"]["accuracy_interval"]
    assert low <= slow["difference"]["accuracy"] <= high
    with visit_report(chromium, tmp_path / "out/comparison.html", tmp_path) as page:
        assert page.get_text("#differences td") == "slow"
        assert re.search(r"slow.*demo.*95%", page.get_text(".conclusions"))
        assert read_column(page, "runs + .scroll", 7) == ["0, 1"] * 2
        assert "Scales and fusions" not in page.get_texts("h2")


def test_published_results_are_shown_for_runs_on_bach(chromium, run, tmp_path):
    for fusion in ("z_concat", "z_mean"):
        manifest = shutil.copytree(run.path, tmp_path / fusion) / "run.json"
        stored = json.loads(manifest.read_text())
        stored["settings"] |= {
            "model.fusion": fusion,
            "model.weights": "imagenet",
            "crops.fields": [256, 512, 1024],
        }
        manifest.write_text(json.dumps({**stored, "cohort_kind": "bach"}))
    compare([tmp_path / "z_concat", tmp_path / "z_mean"], tmp_path / "out")

    with visit_report(chromium, tmp_path / "out/comparison.html", tmp_path) as page:
        assert page.get_texts("#multi-scale td:last-child") == [
            "81.50 ± 2.38",
            "79.75 ± 1.89",
        ]
        # The runs have identical errors, but with 8 patients the interval must not have zero width.
        row = read_csv(tmp_path / "out/comparison.csv")[1]
        assert float(row["accuracy_low"]) < float(row["accuracy_high"])
        limits = [float(row[f"accuracy_difference_{end}"]) for end in ("low", "high")]
        assert limits == pytest.approx(np.array([-1, 1]) * 3.8415 / (8 + 3.8415), abs=1e-4)


def test_sweep_over_values_names_the_varied_setting(
    cohort, tmp_path, without_page, keep_compiled_functions
):
    overrides = {
        **QUICK_OVERRIDES,
        "data.root": str(cohort),
        "split.fold": "0",
        "train.checks": "0",
    }
    with pytest.raises(InputError, match=r"train\.steps would have no effect"):
        sweep(["demo"], tmp_path, None, overrides, {"train.steps": ["1", "2"]})
    del overrides["train.steps"]
    sweep(["demo"], tmp_path, None, overrides, {"train.steps": ["1", "2"]})
    rows = read_csv(tmp_path / "comparison.csv")
    assert [(row["name"], row["steps"]) for row in rows] == [
        ("demo, train.steps=1", "1"),
        ("demo, train.steps=2", "2"),
    ]
