"""`refit`, on runs and packs that release 0.4.0 wrote and whose cohorts are gone."""

import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest
from PIL import Image
from support import released_inputs, slides
from support.common import read_csv
from support.parity import REFERENCES

import bach_jax
from bach_jax.cli.main import main
from bach_jax.config.settings import Settings
from bach_jax.core.errors import InputError
from bach_jax.features.batching import BatchedProgram
from bach_jax.inference.export import export_predictor
from bach_jax.inference.slides import encode_slide, map_encoded_slide
from bach_jax.io.annotation_files import find_annotations, get_corrections_path
from bach_jax.runs import refit_directory
from bach_jax.runs.run import Run
from bach_jax.workflows import refit

RELEASE = REFERENCES / "release_0_4_0"
RUN, PACK = RELEASE / "dense_probe", RELEASE / "dense_probe_pack"
DENSE_BOX, SPARSE_BOX = (64, 64, 384, 320), (576, 384, 384, 320)


def write_slide(path, *regions, seed=900, writer=slides.write_qupath):
    """Each of `regions` is a label and a box."""
    path.parent.mkdir(exist_ok=True)
    released_inputs.write_slide(path, seed=seed)
    if regions:
        writer(path, [(label, slides.get_corners(*box), []) for label, box in regions])
    return path


def write_corrections(path, *regions):
    slides.write_qupath(path, [(label, slides.get_corners(*box), []) for label, box in regions])


def compute_fraction(run_path, slide, label, box=DENSE_BOX):
    prediction = bach_jax.load(run_path).predict(slide)
    offsets = prediction.centres - box[:2]
    is_inside = ((offsets > 0) & (offsets < box[2:])).all(axis=1)
    return np.mean(np.array(prediction.classes)[prediction.windows.argmax(1)][is_inside] == label)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def slide(tmp_path_factory):
    return write_slide(tmp_path_factory.mktemp("slides") / "secret7.svs", ("Crowded", DENSE_BOX))


@pytest.fixture(scope="module")
def refitted(slide, tmp_path_factory):
    """RUN with the new class Crowded. Its parent directory is deleted afterwards."""
    directory = tmp_path_factory.mktemp("refitted")
    parent = shutil.copytree(RUN, directory / "parent")
    bach_jax.refit(parent, slide, directory / "run")
    shutil.rmtree(parent)
    return directory / "run"


def test_a_new_class_is_predicted_and_other_tissue_keeps_its_class(slide, refitted):
    assert bach_jax.load(refitted).classes == ("dense", "normal", "sparse", "Crowded")
    assert compute_fraction(refitted, slide, "Crowded") > 2 / 3  # the encoder has random weights
    assert compute_fraction(refitted, slide, "Crowded", SPARSE_BOX) < 0.05


@pytest.mark.parametrize("name", ["fine_tune", "shared_windows", "linear_probe"])
def test_other_methods_are_corrected(name, tmp_path):
    slide = write_slide(tmp_path / "a.svs", ("Sparse", DENSE_BOX), writer=slides.write_imagescope)
    bach_jax.refit(RELEASE / name, slide, tmp_path / "out")
    before = compute_fraction(RELEASE / name, slide, "sparse")
    assert compute_fraction(tmp_path / "out", slide, "sparse") > before + 0.3


def test_a_pack_gives_the_same_model_as_its_run(slide, refitted, tmp_path):
    assert main(["refit", str(PACK), str(slide.parent), "--out", str(tmp_path / "out")]) == 0
    actual, expected = (bach_jax.load(x).predict(slide) for x in (tmp_path / "out", refitted))
    np.testing.assert_allclose(actual.windows, expected.windows, atol=1e-6)


def test_the_model_in_memory_gives_the_same_map_without_encoding(slide, refitted, monkeypatch):
    run, predictor = Run.open(RUN), bach_jax.load(RUN)
    expected = bach_jax.load(refitted).predict(slide)
    encoded = encode_slide(predictor, slide, predictor.resolve_scale(slide))
    monkeypatch.delattr(BatchedProgram, "run")
    monkeypatch.delattr("bach_jax.features.encoder.pool_maps")
    windows = refit.select_training_windows(predictor, encoded, refit.read_slide_annotations(slide))
    actual = map_encoded_slide(refit.refit_predictor(run, predictor, [windows]).predictor, encoded)
    np.testing.assert_allclose(actual.windows, expected.windows, atol=0.01)
    assert actual.prediction.label == expected.label


def test_a_second_refit_keeps_the_first(slide, refitted, tmp_path):
    other = write_slide(tmp_path / "b.svs", ("Empty", SPARSE_BOX), seed=950)
    bach_jax.refit(refitted, other, tmp_path / "out")
    assert compute_fraction(tmp_path / "out", other, "Empty", SPARSE_BOX) > 0.7
    expected = compute_fraction(refitted, slide, "Crowded")
    assert compute_fraction(tmp_path / "out", slide, "Crowded") == pytest.approx(expected, abs=0.02)
    assert [x.file for x in Run.open(tmp_path / "out").refit_samples] == [slide.name, "b.svs"]


@pytest.mark.parametrize("parent", [RUN, PACK])
def test_evaluate_treats_the_slide_and_its_patient_as_seen(parent, tmp_path, request):
    if parent == PACK:  # one page is enough
        request.getfixturevalue("without_page")
    source = write_slide(tmp_path / "a.svs", ("Crowded", DENSE_BOX))
    bach_jax.refit(parent, source, tmp_path / "run")
    for name, seed in {"renamed": 900, "sibling": 950, "unseen": 970}.items():
        write_slide(tmp_path / f"cohort/{name}.svs", ("sparse", SPARSE_BOX), seed=seed)
    table = "file,patient\nrenamed.svs,Ann-Lee\nsibling.svs,Ann-Lee\nunseen.svs,Bob-Ray\n"
    (tmp_path / "cohort/table.csv").write_text(table)
    bach_jax.evaluate(tmp_path / "run", tmp_path / "cohort/table.csv", tmp_path / "out")
    seen = [row["seen"] for row in read_csv(tmp_path / "out/predictions.csv")]
    assert seen == ["1", "1", "0" if parent == RUN else ""]
    assert json.loads((tmp_path / "out/metrics.json").read_text())["photos"] == 1


def test_it_claims_no_accuracy_and_its_pack_names_no_slide(slide, refitted, tmp_path):
    run = Run.open(refitted)
    assert run.samples == Run.open(RUN).samples
    assert not {"metrics.json", "report.html"} & {path.name for path in refitted.iterdir()}
    with pytest.raises(InputError, match="no test results of its own"):
        bach_jax.compare([RUN, refitted], tmp_path / "comparison")
    with pytest.raises(InputError, match="refitted run"):
        Run.read_manifest(refitted)

    bach_jax.pack(refitted, tmp_path / "pack")
    card = (tmp_path / "pack/README.md").read_text()
    assert "refitted on 1 slide with" in card and "No accuracy is reported" in card
    assert "sparse." in card and "0 Crowded" not in card
    (record,) = run.refit_samples
    contents = b"".join(read_files(tmp_path / "pack").values())
    for secret in ("secret7", record.digest, record.perceptual_hash, record.annotation_hash):
        assert secret.encode() not in contents
    actual, expected = (bach_jax.load(x).predict(slide) for x in (tmp_path / "pack", refitted))
    np.testing.assert_array_equal(actual.probabilities, expected.probabilities)


def test_the_new_class_exports_and_explains(refitted, tmp_path):
    predictor, pixels = bach_jax.load(refitted), released_inputs.generate_image("dense", 900)
    expected = predictor.predict(pixels)
    assert expected.label == "Crowded"
    exported = jax.export.deserialize(export_predictor(predictor, (192, 160), 1))
    np.testing.assert_allclose(exported.call(pixels[None])[0], expected.probabilities, atol=1e-3)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    bach_jax.explain(refitted, tmp_path / "a.png", tmp_path / "out", target="Crowded")
    assert np.load(next((tmp_path / "out").glob("*.npy"))).max() > 0


def test_corrections_override_the_users_file_and_training_ignores_them(tmp_path):
    slide = write_slide(tmp_path / "a.svs", ("dense", (64, 64, 200, 320)), ("sparse", SPARSE_BOX))
    write_corrections(get_corrections_path(slide), ("Dens", DENSE_BOX), ("", (600, 400, 300, 280)))
    bach_jax.refit(RUN, slide, tmp_path / "out")
    assert Run.open(tmp_path / "out").refits[0].window_counts == {"sparse": 256, "Dens": 256}
    files = sorted(tmp_path.glob("*.geojson"))
    assert find_annotations([slide], files, {}) == ({slide: tmp_path / "a.geojson"}, [])

    (directory := tmp_path / "predictions/sub").mkdir(parents=True)
    write_corrections(get_corrections_path(directory / "a.svs"), ("normal", (300, 200, 3, 3)))
    bach_jax.refit(RUN, slide, tmp_path / "other", corrections=directory.parent)
    expected = {"dense": 256, "normal": 1, "sparse": 256}
    assert Run.open(tmp_path / "other").refits[0].window_counts == expected


@pytest.mark.parametrize(
    ("labels", "option", "message"),
    [
        (["Spares"], None, "may mean sparse. If so, add --labels Spares=sparse"),
        (["healthy"], None, "may mean normal"),
        ([""], None, "no label"),
        (["Layer 1"], None, "--labels 'Layer 1=CLASS'"),
        (["Necrosis", "Necrosys"], None, "To merge them"),
        (["Ignore*"], None, "marks no area with a class"),
        (["dense"], "Fat=", "renames none"),
        ([], None, "has no annotations"),
    ],
)
def test_unclear_annotations_are_refused(labels, option, message, tmp_path):
    slide = write_slide(tmp_path / "a.svs", *((label, DENSE_BOX) for label in labels))
    with pytest.raises(InputError, match=message):
        bach_jax.refit(RUN, slide, tmp_path / "out", labels=option)
    assert not (tmp_path / "out").exists()


def test_labels_are_renamed_and_confirmed(tmp_path):
    regions = ("Spares", DENSE_BOX), ("", (576, 384, 100, 100)), ("Pen", (800, 384, 100, 100))
    slide = write_slide(tmp_path / "a.svs", *regions)
    labels = "Spares=Spares,=DENSE,Pen="
    bach_jax.refit(RUN, slide, tmp_path / "out", labels=labels, unmarked="Sparse")
    (record,) = Run.open(tmp_path / "out").refits
    assert [*record.window_counts] == ["dense", "sparse", "Spares"]
    assert record.added_classes == ["Spares"]


def test_glass_and_unchanged_predictions_are_not_labels(run, predicted_slide, tmp_path):
    slide = shutil.copy(predicted_slide[0], tmp_path)
    shutil.copy(predicted_slide[1] / "a.geojson", tmp_path)
    with pytest.raises(InputError, match="has no annotations"):
        bach_jax.refit(run.path, slide, tmp_path / "out")
    slide = write_slide(tmp_path / "b.svs", ("dense", (700, 20, 200, 200)))
    with pytest.raises(InputError, match="no usable tissue inside its annotations"):
        bach_jax.refit(RUN, slide, tmp_path / "out")


@pytest.mark.parametrize(
    "changes",
    [
        {"model.aggregator": "mil", "model.frozen": "all"},
        {"task": "survival"},
        {"model.head": "mlp"},
    ],
)
def test_unsupported_runs_name_the_remedy(changes):
    with pytest.raises(InputError, match="train again"):
        Settings.from_flat(changes).require("refit")


def test_nothing_is_overwritten(slide, refitted, tmp_path):
    before, other = read_files(refitted), write_slide(tmp_path / "b.svs", ("normal", DENSE_BOX))
    bach_jax.refit(RUN, slide, refitted)  # the same refit, which is already there
    for run_path, output_directory in [(RUN, refitted), (refitted, refitted)]:
        with pytest.raises(InputError, match="holds another run"):
            bach_jax.refit(run_path, other, output_directory)
    assert read_files(refitted) == before
    for output_directory, message in [(tmp_path, "contains b"), (other, "is a file")]:
        with pytest.raises(InputError, match=message):
            bach_jax.refit(RUN, slide, output_directory)


def test_an_interrupted_refit_is_no_run_and_can_be_repeated(slide, refitted, tmp_path, monkeypatch):
    rename = refit_directory.Path.rename

    def fail_on_manifest(path, target):
        if target.name == "run.json":
            raise KeyboardInterrupt
        return rename(path, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(refit_directory.Path, "rename", fail_on_manifest)
        bach_jax.refit(RUN, slide, tmp_path)
    with pytest.raises(InputError, match="not a run directory"):
        Run.open(tmp_path)
    bach_jax.refit(RUN, slide, tmp_path)
    assert dataclasses.replace(Run.open(tmp_path), path=refitted) == Run.open(refitted)
