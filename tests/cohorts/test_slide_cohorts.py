import json
import shutil

import numpy as np
import pytest
from sklearn.metrics import f1_score
from support import slides
from support.common import create_quick_config, read_csv

import bach_jax
from bach_jax.cohorts.cohort import read_cohort
from bach_jax.cohorts.labels import LabelMapping
from bach_jax.core.errors import InputError
from bach_jax.datasets.dataset import Dataset
from bach_jax.datasets.duplicates import find_duplicates
from bach_jax.datasets.sampler import CropSampler
from bach_jax.workflows.evaluate import evaluate
from bach_jax.workflows.train import train

LABELS = ("cords_smooth", "nests_speckled")
HOLE = (256, 200, 200, 200)
SMALL = (1000, 600, 200, 150)  # a much smaller area than the first class has


def write_annotated_slide(path, seed, write):
    slides.write_svs(path, slides.draw_section(LABELS, seed))
    first = (LABELS[0], slides.get_corners(*slides.TISSUE_BOXES[0]), [slides.get_corners(*HOLE)])
    write(path, [first, ("Nests Speckled", slides.get_corners(*SMALL), [])])


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("annotated")
    for seed in range(4):
        write_annotated_slide(root / f"{seed}.svs", seed, slides.ANNOTATION_WRITERS[seed % 3])
    return root


@pytest.fixture(scope="module")
def slide_run(directory, tmp_path_factory):
    config = create_quick_config(directory, data__mpp=None, train__steps=60, split__by="image")
    return train(config, tmp_path_factory.mktemp("runs") / "slides")


def is_inside(points, box):
    return ((points >= box[:2]) & (points <= np.add(box[:2], box[2:]))).all(axis=-1)


def test_slide_cohort_trains_with_each_slide_in_one_fold(slide_run):
    assert (slide_run.classes, slide_run.mpp) == (["cords_smooth", "Nests Speckled"], 0.5)
    rows = read_csv(slide_run.path / "predictions.csv")
    assert (len(rows), len({(row["file"], row["fold"]) for row in rows})) == (8, 4)
    metrics = json.loads((slide_run.path / "metrics.json").read_text())
    assert metrics["window_accuracy"] > 0.8
    assert "Dice" in (slide_run.path / "report.html").read_text()


def test_samples_lie_inside_the_regions_and_classes_are_balanced(slide_run, directory):
    dataset = Dataset(read_cohort(directory), bach_jax.load(slide_run.path).pipeline.crops)
    samples = dataset.cohort.samples
    classes = {i: slide_run.classes.index(samples[i].label) for i in slide_run.folds[0].train}
    sampler = CropSampler(dataset, classes, (0, 0), slide_run.settings.stain)
    labels = sampler.create_batch(range(600), crop_on_host=False).labels
    assert abs(labels.mean() - 0.5) < 0.06
    locations = np.array(
        [sampler.create_example(number).candidates[0, :, :2] for number in range(600)]
    )
    first, second = (np.vstack(locations[labels == label]) for label in (0, 1))
    assert is_inside(first, slides.TISSUE_BOXES[0]).all()
    assert not is_inside(first, HOLE).any()
    assert is_inside(second, SMALL).all()


def test_evaluate_reports_window_accuracy_and_dice(run, directory, tmp_path, without_page):
    shutil.copy(directory / "0.svs", tmp_path), shutil.copy(directory / "0.xml", tmp_path)
    actual = bach_jax.load(run.path).predict(tmp_path / "0.svs")
    # Windows exactly on a polygon's edge belong to neither side.
    x, y, width, height = slides.TISSUE_BOXES[0]
    first = is_inside(actual.centres, (x + 1, y + 1, width - 2, height - 2))
    first &= ~is_inside(actual.centres, (HOLE[0] + 1, *HOLE[1:]))
    predicted = actual.windows.argmax(axis=1)
    for unmarked, default_class in ((None, -1), ("cords speckled", 1)):
        expected = np.select([first, is_inside(actual.centres, SMALL)], [0, 3], default_class)
        metrics = evaluate(run.path, tmp_path, tmp_path / "out", unmarked=unmarked)
        pair = expected[expected >= 0], predicted[expected >= 0]
        assert metrics["window_accuracy"] == pytest.approx(np.mean(pair[0] == pair[1]))
        dice = [metrics["dice"][name] for name in LABELS]
        assert dice == pytest.approx(f1_score(*pair, labels=[0, 3], average=None).tolist())
        assert metrics["dice"]["nests_smooth"] is None


def test_training_slide_is_excluded_from_evaluation(slide_run, directory, tmp_path):
    (
        shutil.copy(directory / "0.svs", tmp_path / "x.svs"),
        shutil.copy(directory / "0.xml", tmp_path / "x.xml"),
    )
    assert evaluate(slide_run.path, tmp_path, tmp_path / "out")["seen_in_training"]["photos"] == 2


def test_slides_mixed_with_rois_keep_patients_and_must_match_classes(
    cohort, directory, tmp_path, without_page
):
    image_rows = read_csv(cohort)
    lines = [f"{cohort.parent / r['path']},{r['label']},{r['patient']}," for r in image_rows]
    lines.append(f"{directory / '0.svs'},,{image_rows[0]['patient']},")
    unannotated_slide = slides.write_svs(
        tmp_path / "w.svs", slides.draw_section(["nests_smooth"], 9)
    )
    lines.append(f"{unannotated_slide},nests_smooth,W,")
    table = tmp_path / "t.csv"
    table.write_text("\n".join(["path,label,patient,annotations", *lines]))
    with pytest.raises(InputError, match=r"w\.svs, have a label and no annotations"):
        train(create_quick_config(table), tmp_path / "run")
    slides.write_qupath(unannotated_slide, [("", slides.get_corners(*slides.TISSUE_BOXES[0]), [])])
    run = train(create_quick_config(table, train__steps=2, train__checks=0), tmp_path / "run")
    rows = read_csv(run.path / "predictions.csv")
    assert len(rows) == 16 + 2 + 1
    assert len({row["fold"] for row in rows if row["patient"] == image_rows[0]["patient"]}) == 1

    slides.write_qupath(
        tmp_path / "w.svs",
        [("Necrosis", slides.get_corners(*SMALL), []), ("", slides.get_corners(*HOLE), [])],
    )
    with pytest.raises(
        InputError, match=r"(?s)'Necrosis' in w.geojson: NO CLASS.*'Nests Speckled'"
    ):
        read_cohort(table, 0.5)
    assert len(read_cohort(table, 0.5, LabelMapping("necrosis=")).samples) == 19


def test_annotations_off_tissue_and_duplicate_slides_are_reported(run, directory, tmp_path):
    crops = bach_jax.load(run.path).pipeline.crops
    for name in "ab":
        write_annotated_slide(tmp_path / f"{name}.svs", 0, slides.write_qupath)
    assert find_duplicates(Dataset(read_cohort(tmp_path), crops)) == [(0, 2)]
    slides.write_qupath(
        tmp_path / "b.svs", [("cords_smooth", slides.get_corners(9000, 0, 99, 99), [])]
    )
    with pytest.raises(InputError, match=r"b\.svs has no tissue where its annotations put"):
        Dataset(read_cohort(tmp_path), crops)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["scans/1.svs", "scans/2.svs"], ["", ""]),
        (["x/P1/HE/1.svs", "x/P1/old/2.svs", "x/P2/HE/3.svs"], ["P1", "P1", "P2"]),
        (["Benign/P1/1.svs", "Benign/P1/2.png", "Normal/P2/3.png"], ["P1", "P1", "P2"]),
    ],
)
def test_case_directory_gives_its_slides_and_rois_one_patient(tmp_path, names, expected):
    pixels = slides.draw_tissue("nests_smooth")[:64, :64]
    for name in names:
        slides.write_svs(tmp_path / name, pixels)
        slides.write_qupath(tmp_path / name, [("Benign", slides.get_corners(0, 0, 9, 9), [])])
    assert [sample.patient for sample in read_cohort(tmp_path).samples] == expected
