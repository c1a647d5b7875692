"""`evaluate --labels` and `--by`."""

import dataclasses
import logging
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics as sk
from support import slides
from support.common import copy_run_with_changes, read_csv

import bach_jax
from bach_jax.cohorts import synthetic
from bach_jax.core.errors import InputError
from bach_jax.evaluation.merging import merge_classes
from bach_jax.images.image import Roi
from bach_jax.images.prepared_image import PreparedImage
from bach_jax.images.scale import Scale
from bach_jax.inference.scores import Scores, WindowScores
from bach_jax.io import bach
from bach_jax.tasks.class_map import ClassMap

MERGED_LABELS = "cords=cords_smooth+cords_speckled,nests=Nests Smooth+nests_speckled"
CARCINOMA_LABELS = "benign=Normal+Benign,malignant=InSitu+Invasive"


@pytest.fixture(scope="module")
def table(new_cohort, tmp_path_factory):
    """Labeled only as cords or nests, and with a site."""
    rows = pd.read_csv(new_cohort)
    rows["path"] = [new_cohort.parent / path for path in rows["path"]]
    rows["label"] = rows["label"].str.partition("_")[0]
    rows["Site"], rows["note"] = ["north", "south"] * 4, list("abcdefgh")
    rows.to_csv(path := tmp_path_factory.mktemp("two") / "two.csv", index=False)
    return path


def test_merged_classes_are_the_same_in_every_output(run, table, tmp_path, caplog, monkeypatch):
    unmerged = bach_jax.load(run.path).predict(pd.read_csv(table).path.tolist())
    sums = (
        np.array([prediction.probabilities for prediction in unmerged])
        .reshape(-1, 2, 2)
        .sum(axis=2)
    )
    threshold = float(np.median(sums.max(axis=1)))
    monkeypatch.setattr(logging.getLogger("bach_jax"), "propagate", True)
    with caplog.at_level(logging.INFO, "bach_jax"):
        result = bach_jax.evaluate(
            run.path, table, tmp_path, mpp=0.5, labels=MERGED_LABELS, review_below=threshold
        )
    rows, metrics = result.predictions, result.metrics
    np.testing.assert_allclose(rows.filter(regex="^p_"), sums, atol=1e-5)
    truth, predicted = rows.label == "nests", sums.argmax(axis=1)
    assert rows.prediction.tolist() == [["cords", "nests"][n] for n in predicted]
    assert (rows.review == "uncertain").tolist() == (sums.max(axis=1) < threshold).tolist()
    assert (rows.review == "uncertain").sum() < sum(
        prediction.probabilities.max() < threshold for prediction in unmerged
    )

    assert metrics["confusion"] == sk.confusion_matrix(truth, predicted).tolist()
    assert metrics["auc"] == pytest.approx(sk.roc_auc_score(truth, sums[:, 1]))
    assert metrics["run_classes"]["nests"] == ["nests_smooth", "nests_speckled"]
    accuracy, page = (
        f"{100 * np.mean(truth == predicted):.1f}%",
        (tmp_path / "report.html").read_text(),
    )
    assert f"Accuracy {accuracy}" in caplog.text
    assert f"<strong>{accuracy}" in page
    assert "evaluated on 8 images (4 cords and 4 nests) from 4 patients" in page
    assert len(read_csv(tmp_path / "patient_predictions.csv")) == 4
    assert {column_name: list(parts) for column_name, parts in metrics["by"].items()} == {
        "Site": ["north", "south"]
    }


def test_images_are_renamed_left_out_or_merged_under_their_own_names(
    run, new_cohort, table, tmp_path, without_page
):
    def evaluate(data, labels, **options):
        output_directory = tmp_path / str(len(list(tmp_path.iterdir())))
        return bach_jax.evaluate(
            run.path, data, output_directory, mpp=0.5, labels=labels, **options
        ).metrics

    renamed = evaluate(table, "cords=cords_speckled,nests=", by=["NOTE", "patient"])
    assert np.sum(renamed["confusion"], axis=1).tolist() == [0, 4, 0, 0]
    value_counts = {column_name: len(parts) for column_name, parts in renamed["by"].items()}
    assert value_counts == {"Site": 2, "note": 4, "patient": 2}
    assert (
        evaluate(new_cohort, MERGED_LABELS)["confusion"]
        == evaluate(table, MERGED_LABELS)["confusion"]
    )
    for data, labels, options, message in [
        (new_cohort, "typo=cords_smooth", {}, "renames the labels, and these are cords_smooth"),
        (table, "cords=,nests=", {}, "leaves out every image"),
        (table, MERGED_LABELS, {"by": "scanner"}, "--by scanner is no column.*Site"),
    ]:
        with pytest.raises(InputError, match=message):
            evaluate(data, labels, **options)


@pytest.fixture(scope="module")
def bach_run(run, tmp_path_factory):
    """The run, with BACH's names for its classes."""
    names = dict(zip(run.classes, bach.CLASSES, strict=True))
    samples = [
        dataclasses.asdict(sample) | {"label": names[sample.label]} for sample in run.samples
    ]
    path = tmp_path_factory.mktemp("bach") / "run"
    return copy_run_with_changes(run, path, classes=bach.CLASSES, samples=samples)


def test_the_error_for_an_unknown_class_suggests_a_labels_option(bach_run, tmp_path):
    (tmp_path / "t.csv").write_text("path,label\na.png,benign\nb.png,malignant\n")
    with pytest.raises(InputError) as error:
        bach_jax.evaluate(bach_run, tmp_path / "t.csv", tmp_path / "out")
    assert f"--labels {CARCINOMA_LABELS}." in str(error.value)


@pytest.mark.parametrize(
    ("majority", "minority", "review"), [("InSitu", "Invasive", ""), ("Benign", "InSitu", "mixed")]
)
def test_a_slide_is_mixed_only_if_its_classes_are_not_merged(bach_run, majority, minority, review):
    predictor = bach_jax.load(bach_run)
    centers = 64.0 * np.argwhere(np.ones((30, 30)))
    windows = np.eye(4)[[bach.CLASSES.index(name) for name in [minority] * 60 + [majority] * 840]]
    slide = PreparedImage(
        Roi(slides.draw_section()), None, centers, scale=Scale(0.5), is_whole_slide=True
    )
    scores = WindowScores([Scores(windows)] * 2, np.zeros(1))
    (prediction,) = predictor.pool_scores([(slide, scores)])
    assert prediction.review == "mixed"
    merged = merge_classes(prediction, ClassMap.parse(CARCINOMA_LABELS, bach.CLASSES), predictor)
    assert merged.review == review


def test_slides_are_scored_in_merged_classes(bach_run, tmp_path):
    data = tmp_path / "data"
    annotated = slides.write_svs(data / "a.svs", slides.draw_section(synthetic.CLASSES[::3]))
    unannotated_slide = slides.write_svs(
        data / "b.svs", slides.draw_section(synthetic.CLASSES[2:], seed=1)
    )
    first, second = (
        slides.get_corners(x + 1, y + 1, w - 2, h - 2) for x, y, w, h in slides.TISSUE_BOXES
    )
    slides.write_qupath(annotated, [("benign", first, []), ("Carcinoma in situ", second, [])])
    (data / "t.csv").write_text("path,label,patient\na.svs,,Ann\nb.svs,malignant,Bea\n")
    with pytest.raises(InputError, match=CARCINOMA_LABELS.replace("+", r"\+")):
        bach_jax.evaluate(bach_run, data / "t.csv", tmp_path / "out")
    result = bach_jax.evaluate(bach_run, data / "t.csv", tmp_path / "out", labels=CARCINOMA_LABELS)
    assert result.predictions.label.tolist() == ["benign", "malignant", "malignant"]

    predictor = bach_jax.load(bach_run)
    whole_prediction, annotated_prediction = predictor.predict([unannotated_slide, annotated])
    assert result.predictions.p_malignant[2] == pytest.approx(
        whole_prediction.probabilities[2:].sum(), abs=1e-5
    )
    inside = [
        ((annotated_prediction.centres > box[0]) & (annotated_prediction.centres < box[2])).all(
            axis=1
        )
        for box in (first, second)
    ]
    is_annotated = inside[0] | inside[1]
    truth, predicted = (
        inside[1][is_annotated],
        annotated_prediction.windows[is_annotated, 2:].sum(axis=1) > 0.5,
    )
    # The whole slide's windows have no labels of their own, and count in neither.
    assert result.metrics["window_accuracy"] == result.metrics["patch_accuracy"]
    assert result.metrics["window_accuracy"] == pytest.approx(np.mean(truth == predicted))
    assert result.metrics["dice"]["malignant"] == pytest.approx(sk.f1_score(truth, predicted))

    shutil.move(annotated, tmp_path)
    (data / "a.geojson").unlink()
    (data / "u.csv").write_text("path,label\nb.svs,malignant\n")
    unannotated = bach_jax.evaluate(
        bach_run, data / "u.csv", tmp_path / "whole", labels=CARCINOMA_LABELS
    )
    assert unannotated.metrics["patch_accuracy"] is None
    assert "Dice" not in (unannotated.path / "report.html").read_text()
