"""Which changes stop a run from resuming, and which do not."""

import json
import shutil

import pytest
import safetensors.numpy
from support import generated_images, slides, vit_parity
from support.common import copy_run_with_changes, create_quick_config, read_csv

import bach_jax
from bach_jax.core.errors import InputError
from bach_jax.runs.resume import restore_stored_settings
from bach_jax.workflows.train import train


def test_edited_annotations_are_refused_but_outdated_hashes_resume(tmp_path, caplog, without_page):
    def write_annotations(seed, width):
        boxes = (128, 128, width, 300), slides.TISSUE_BOXES[1]
        annotations = [
            (label, slides.get_corners(*box), []) for label, box in zip("ab", boxes, strict=True)
        ]
        slides.write_qupath(tmp_path / f"data/{seed}.svs", annotations)

    for seed in range(2):
        slides.write_svs(tmp_path / f"data/{seed}.svs", slides.draw_section(seed=seed))
        write_annotations(seed, 400)
    config = create_quick_config(tmp_path / "data", split__by="image", train__steps=1)
    run = train(config, tmp_path / "run")

    # An earlier release computed other hashes of the same slides.
    samples = [vars(sample) | {"digest": "0", "annotation_hash": "0"} for sample in run.samples]
    old_path = copy_run_with_changes(run, tmp_path / "old", samples=samples, slide_version=0)
    (old_path / "predictions.csv").unlink()
    train(config, old_path)
    assert "report is left as it is" in caplog.text and not (old_path / "predictions.csv").exists()
    (old_path / "fold_1/scores.json").unlink()
    (old_path / "fold_0/scores.json").write_text("[]")
    assert train(config, old_path).samples == run.samples
    assert read_csv(old_path / "predictions.csv") == read_csv(run.path / "predictions.csv")

    write_annotations(0, 400)  # saved again, unchanged
    train(config, tmp_path / "run")
    write_annotations(0, 401)
    with pytest.raises(InputError, match="other images, annotations"):
        train(config, tmp_path / "run")


def test_replaced_weights_are_refused(cohort, tmp_path, without_page):
    """Formats 1 to 3 did not store the weights' hash."""
    weights = shutil.copytree(vit_parity.DIRECTORY / "timm", tmp_path / "w") / "model.safetensors"
    model = {"model__backbone": "vit", "model__weights": weights, "model__frozen": "all"}
    config = create_quick_config(cohort, crops__stride=256, **model)
    run = train(config, tmp_path / "first")
    tensors = safetensors.numpy.load_file(weights)
    safetensors.numpy.save_file({name: 2 * array for name, array in tensors.items()}, weights)
    for name, inputs in (("recorded", run.inputs), ("unrecorded", {})):
        path = copy_run_with_changes(run, tmp_path / name, inputs=inputs)
        shutil.rmtree(path / "fold_1")
        with pytest.raises(InputError, match=r"model\.weights.*Put back"):
            train(config, path)
        assert (path / "frozen.safetensors").read_bytes() == run.frozen_path.read_bytes()


def test_a_replaced_stain_reference_is_refused(cohort, tmp_path, without_page):
    reference = generated_images.save_image(
        tmp_path / "reference.png", generated_images.draw_image(0)
    )
    config = create_quick_config(cohort, stain__reference=reference, train__steps=1, split__fold=0)
    train(config, tmp_path / "run")
    generated_images.save_image(reference, generated_images.draw_image(1))
    with pytest.raises(InputError, match=r"stain\.reference.* has changed"):
        train(config, tmp_path / "run")


def test_another_version_of_the_package_warns_and_resumes(
    run, cohort, tmp_path, caplog, without_page
):
    caplog.set_level("INFO", "bach_jax")
    train(create_quick_config(cohort), shutil.copytree(run.path, tmp_path / "same"))
    assert "nothing is trained" in caplog.text and "other code" not in caplog.text

    environment = run.environment | {"bach-jax": "0.1", "code": "other"}
    path = copy_run_with_changes(run, tmp_path / "run", environment=environment)
    shutil.rmtree(path / "fold_1")
    resumed = train(create_quick_config(cohort), path)
    assert "trained by other code (bach-jax 0.1)" in caplog.text
    assert resumed.read_record(run.folds[1], "scores") == run.read_record(run.folds[1], "scores")


def test_a_run_keeps_its_nuclei_thresholds(run, tmp_path):
    stored = run.settings.replace({"nuclei.cellular_fraction": 0.4})
    path = copy_run_with_changes(run, tmp_path / "run", settings=stored.to_flat())
    assert bach_jax.load(path).settings.nuclei.cellular_fraction == 0.4
    assert restore_stored_settings(path, run.settings, explicit_keys=()) == stored


def test_a_run_stores_its_methods_settings_and_lists_the_used_ones(cohort, tmp_path, monkeypatch):
    monkeypatch.setattr("bach_jax.reports.run_report._plot_figures", lambda *_: {})
    run = train(create_quick_config(cohort, model__frozen="all", crops__stride=256), tmp_path)
    page = (run.path / "report.html").read_text()
    stored = json.loads((run.path / "run.json").read_text())["settings"]
    keys = {"train.optimizer", "train.steps", "train.penalty", "nuclei.cellular_fraction"}
    assert keys & stored.keys() == {"train.penalty", "nuclei.cellular_fraction"}
    assert {key for key in keys if key in page} == {"train.penalty"}
