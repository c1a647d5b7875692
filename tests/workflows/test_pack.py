"""A packed model predicts as its run does, contains no cohort data, and opens from a hub."""

import json
import logging
import os
import re
import shutil
from pathlib import Path

import flax.linen as nn
import h5py
import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub import ModelCard
from PIL import Image
from support import parity, vit_parity
from support.common import copy_run_with_changes, create_quick_config, read_csv
from support.hub import MockHub, disable_network, log_in, use_hub

import bach_jax
from bach_jax.config import registry
from bach_jax.config.settings import Settings
from bach_jax.core.errors import InputError
from bach_jax.runs.run import Run
from bach_jax.workflows.train import train

IMAGE = (
    np.random.default_rng(0).integers(90, 220, (30, 34, 3), np.uint8).repeat(10, 0).repeat(10, 1)
)


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    monkeypatch.setattr(logging.getLogger("bach_jax"), "propagate", True)
    monkeypatch.chdir(tmp_path)
    with MockHub() as server:
        use_hub(monkeypatch, server.url, tmp_path / "hub")
        yield server


@pytest.fixture(scope="module")
def model(run, tmp_path_factory):
    return pack_run(run.path, tmp_path_factory.mktemp("model"))


def pack_run(run, output_directory):
    bach_jax.pack(run, output_directory)
    return Path(output_directory)


def read_files(directory):
    paths = sorted(path for path in Path(directory).rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def assert_same_predictions(run, model, image=IMAGE):
    reference, actual = (bach_jax.load(path).predict(image) for path in (run, model))
    np.testing.assert_array_equal(actual.probabilities, reference.probabilities)
    np.testing.assert_array_equal(actual.windows, reference.windows)
    assert (actual.review, actual.classes) == (reference.review, reference.classes)


def assert_contains_no_private_data(run, model, *others):
    run = Run.open(run)
    secrets = {str(run.path), run.settings.data.root, *run.inputs.values(), *others}
    for sample in run.samples:
        secrets |= {sample.file, Path(sample.file).name, sample.digest, sample.perceptual_hash}
        secrets |= {sample.group, sample.patient, sample.annotation_hash}
    for score in run.read_record(run.folds[0], "scores"):
        secrets |= {repr(p) for p in np.ravel(score["windows"]).tolist() if len(repr(p)) > 8}
    files = read_files(model)
    texts = [data for name, data in files.items() if not name.endswith(".safetensors")]
    for secret in filter(None, secrets):
        # A short string can occur in the weights by chance.
        searched = files.values() if len(secret) > 5 else texts
        assert not any(secret.encode() in data for data in searched), secret
    for name in files.keys() - {"README.md", "run.json", "frozen.safetensors"}:
        assert re.fullmatch(r"fold_\d/(model\.safetensors|pooling\.json|maps\.json)", name)


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_released_formats_can_be_packed(version):
    """A fine-tuned network, two linear probes, and dense maps."""
    run = parity.REFERENCES / f"run_format_{version}"
    model = pack_run(run, "model")
    assert_same_predictions(run, model)
    assert_contains_no_private_data(run, model)


def test_user_supplied_names_are_not_packed(cohort, tmp_path, without_page):
    private = tmp_path / "ward_seven"
    weights = shutil.copytree(vit_parity.DIRECTORY / "timm", private / "weights_of_smith")
    image_path = cohort.parent / read_csv(cohort)[0]["path"]
    Image.open(image_path).save(private / "biopsy_of_jones.png")
    changes = {
        "name": "study_of_miller",
        "data.patient": "patient",
        "model.backbone": "vit",
        "model.weights": weights,
        "model.frozen": "all",
        "model.calibration": "temperature",
        "crops.size": 20,
        "stain.method": "macenko",
        "stain.reference": private / "biopsy_of_jones.png",
    }
    config = create_quick_config(cohort, **changes)
    config.note = "the case of brown"
    run = bach_jax.train(config, private / "run").path
    revision = Run.open(run).weights_revision
    assert re.fullmatch("sha256 [0-9a-f]{64}", revision)
    model = pack_run(run, "model")
    names = (
        "ward_seven",
        "of_smith",
        "of_jones",
        "of_miller",
        "of brown",
        '"data.patient": "',
        revision[7:],
    )
    assert_contains_no_private_data(run, model, *names)
    assert_same_predictions(run, model)


def test_custom_aggregator_keeps_its_options_but_not_its_code(run):
    @bach_jax.register("aggregator", "scaled_max")
    class ScaledMax(nn.Module):
        scale: float = 1.0
        table: str = ""

        def __call__(self, windows, mask, *, train):
            return self.scale * windows.max(axis=1)

    settings = run.to_manifest()["settings"] | {"model.aggregator": "scaled_max"}
    settings["scaled_max.scale"] = 0.5
    code = run.code | registry.get_code_hashes(Settings.from_flat(settings))
    custom_run = copy_run_with_changes(run, Path("own"), settings=settings, code=code)
    model = pack_run(custom_run, "model")
    assert_same_predictions(custom_run, model)
    assert_contains_no_private_data(custom_run, model, "ScaledMax", Path(__file__).name)
    assert "--import" in (model / "README.md").read_text()

    settings["scaled_max.table"] = "/ward/cases.csv"
    with pytest.raises(InputError, match=r"scaled_max\.table=.* looks like a path"):
        pack_run(copy_run_with_changes(run, Path("with_path"), settings=settings), "other")


def test_a_final_model_on_feature_files_packs_and_claims_no_accuracy(monkeypatch):
    monkeypatch.setattr("bach_jax.workflows.train._write_report", lambda _: None)
    rng, rows = np.random.default_rng(0), ["path,label,patient"]
    for number in range(16):
        with h5py.File(f"biopsy_{number}.h5", "w") as file:
            file["features"] = rng.normal(number % 2, 1, (9, 8)).astype(np.float32)
            file["features"].attrs["encoder"] = "/ward_seven/encoder.pth"
        rows.append(f"biopsy_{number}.h5,{'ab'[number % 2]},person_{number}")
    Path("slides.csv").write_text("\n".join(rows))
    changes = {"data.root": "slides.csv", "data.bag": "patient", "split.scheme": "all"}
    changes |= {"model.aggregator": "mean", "train.members": 1, "train.steps": 2}
    run = train(bach_jax.load_config("mil", changes), "run").path
    model = pack_run(run, "model")
    assert_same_predictions(run, model, "biopsy_3.h5")
    assert_contains_no_private_data(run, model, "ward_seven")
    assert Run.open(model).settings.get("data.bag") == "patient"
    card = (model / "README.md").read_text()
    assert "8 features" in card
    assert "No accuracy is reported" in card
    assert "were measured on" not in card


def test_vote_changed_after_training_is_packed():
    run = Run.open(shutil.copytree(parity.REFERENCES / "run_format_4", "run"))
    run.with_decision(vote="majority").write_manifest()
    model = pack_run(run.path, "model")
    assert_same_predictions(run.path, model)
    with pytest.raises(InputError, match=r"packed model.*Leave out --vote"):
        bach_jax.load(model, vote="learned")


def test_card_reports_the_metrics_and_their_test_set(run, model):
    card = ModelCard.load(model / "README.md")
    assert (card.data.library_name, card.data.pipeline_tag) == ("bach-jax", "image-classification")
    metrics = json.loads((run.path / "metrics.json").read_text())
    low, high = metrics["accuracy_interval"]
    assert f"| {100 * metrics['accuracy']:.1f} ({100 * low:.1f} to {100 * high:.1f}) |" in card.text
    for fact in (
        "were measured on 16 of those images",
        "8 patients",
        "0.5 µm/px",
        "synthetic tissue",
    ):
        assert fact in card.text
    assert_contains_no_private_data(run.path, model)


def test_gated_encoder_is_named_with_its_revision_and_license(caplog):
    run = Run.open(parity.REFERENCES / "run_format_2")
    settings = run.to_manifest()["settings"] | {"model.weights": "uni"}
    revision = f"commit {'a' * 40}"
    copy = copy_run_with_changes(run, Path("copy"), settings=settings, weights_revision=revision)
    card = ModelCard.load(pack_run(copy, "model") / "README.md")
    assert card.data.base_model == "MahmoodLab/UNI"
    assert f"MahmoodLab/UNI, {revision}" in card.text
    assert "CC-BY-NC-ND-4.0" in card.text
    assert "(CC-BY-NC-ND-4.0, gated). Check that you may" in caplog.text


def test_a_class_name_stays_text_in_the_card(run):
    names = dict(zip(run.classes, ["<script>", "a|b", "[x](y)", "one\n---\ntwo"], strict=True))
    samples = [vars(sample) | {"label": names[sample.label]} for sample in run.samples]
    copy = copy_run_with_changes(run, Path("copy"), classes=list(names.values()), samples=samples)
    card = ModelCard.load(pack_run(copy, "model") / "README.md")
    assert r"# Histology classifier: \<script\>, a\|b, \[x\](y), one --- two" in card.text


def test_the_commands_take_a_packed_model(run, model, cohort, new_cohort, caplog):
    image_path = new_cohort.parent / read_csv(new_cohort)[0]["path"]
    tables = [bach_jax.predict(path, image_path, path.name) for path in (run.path, model)]
    assert tables[0].equals(tables[1])
    bach_jax.explain(model, image_path, "explained")
    assert list(Path("explained").glob("*.png"))
    bach_jax.export(model, "model.stablehlo")
    assert Path("model.stablehlo").stat().st_size
    assert read_files(pack_run(model, "again")) == read_files(model)

    with caplog.at_level(logging.INFO, "bach_jax"):
        caplog.clear()
        results = bach_jax.evaluate(model, new_cohort, "evaluated", mpp=0.5)
    assert results.metrics["photos"] == len(read_csv(new_cohort))
    assert results.metrics["seen_in_training"]["photos"] is None
    assert "packed model" in caplog.text
    assert "packed model" in Path("evaluated/report.html").read_text()

    with pytest.raises(InputError, match="is a packed model"):
        bach_jax.compare([run.path, model], "compared")
    with pytest.raises(InputError, match=r"is a packed model.*another --workdir"):
        bach_jax.train(create_quick_config(cohort), model)


def test_pack_neither_overwrites_nor_includes_other_files(run, model):
    before = read_files(run.path)
    Path("notes").mkdir()
    Path("notes/patients.csv").write_text("id")
    Path("edited").mkdir()
    Path("edited/README.md").write_text("mine")
    for output_directory in (run.path, "notes", "notes/patients.csv", "edited"):
        with pytest.raises(InputError, match="new or empty directory"):
            pack_run(run.path, output_directory)
    assert read_files(run.path) == before

    Path("clone/.git").mkdir(parents=True)
    Path("clone/.git/HEAD").write_text("main")
    (pack_run(run.path, "clone") / "run.json").unlink()  # as if it had been killed
    assert read_files(pack_run(run.path, "clone")) == read_files(model) | {".git/HEAD": b"main"}


def test_a_damaged_run_is_not_packed(run):
    os.truncate(shutil.copytree(run.path, Path("run")) / "fold_1/model.safetensors", 5000)
    with pytest.raises(InputError, match=r"fold_1/model\.safetensors is damaged"):
        pack_run("run", "model")
    assert not Path("model").exists()


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("{}")])
def test_a_model_without_its_calibration_is_refused(damage):
    damage(pack_run(parity.REFERENCES / "run_format_2", "model") / "fold_1/pooling.json")
    with pytest.raises(InputError, match=r"fold_1/pooling\.json is missing, or is not"):
        bach_jax.load("model")


@pytest.mark.parametrize("declared", [True, False])
def test_a_model_comes_from_the_hub_and_then_from_its_cache(run, model, hub, monkeypatch, declared):
    code = b"open('ran', 'w')"
    hub.publish("lab/model", read_files(model) | {"model.py": code, "pytorch_model.bin": code})
    assert_same_predictions(run.path, "lab/model")
    assert set(hub.requests) == read_files(model).keys() - {"README.md"}
    with disable_network(monkeypatch, declared):
        assert_same_predictions(run.path, "lab/model")
        with pytest.raises(InputError, match=r"no directory lab/other.*hf download lab/other"):
            bach_jax.load("lab/other")
    assert not Path("ran").exists()


def test_hub_id_resolves_to_the_latest_or_the_given_revision(model, hub):
    newer = pack_run(parity.REFERENCES / "run_format_2", "newer")
    first, second = (Run.open(path).compute_fingerprint() for path in (model, newer))
    commit = hub.publish("lab/model", read_files(model), tag="v1.0")
    assert Run.open("lab/model").compute_fingerprint() == first
    hub.publish("lab/model", read_files(newer))
    assert Run.open("lab/model").compute_fingerprint() == second != first
    for revision in ("v1.0", commit):
        assert Run.open(f"lab/model@{revision}").compute_fingerprint() == first
    with pytest.raises(InputError, match=r"Cannot fetch run\.json of lab/model@v2"):
        Run.open("lab/model@v2")


def test_a_gated_model_needs_a_token(model, hub, monkeypatch):
    hub.publish("lab/model", read_files(model))
    hub.gated.add("lab/model")
    with pytest.raises(InputError, match=r"Ask for access.*HF_TOKEN"):
        Run.open("lab/model")
    log_in(monkeypatch)
    assert Run.open("lab/model").is_packed


def test_incomplete_or_foreign_repository_is_refused(run, model, hub):
    files = read_files(model)
    manifest = json.loads(files["run.json"])
    manifest["packed"]["files"]["model.py"] = ""
    weights = safetensors.numpy.save({"w": np.zeros(1)})
    for contents in (
        {"model.safetensors": weights},
        {"run.json": b"[1]"},
        read_files(run.path),
        files | {"run.json": json.dumps(manifest).encode(), "model.py": b""},
    ):
        hub.publish("lab/model", contents)
        with pytest.raises(InputError, match="not written by `bach-jax pack`"):
            Run.open("lab/model")
    assert set(hub.requests) == {"run.json"}
    del files["fold_1/model.safetensors"]
    hub.publish("lab/model", files)
    with pytest.raises(InputError, match=r"lacks fold_1/model\.safetensors"):
        Run.open("lab/model")


def test_a_local_path_is_never_sent_to_the_hub(model, hub):
    with pytest.raises(InputError, match="runs/best is not a run directory"):
        Run.open("runs/best")
    shutil.copytree(model, "lab/best")
    assert Run.open("lab/best").path == Path("lab/best").absolute()
    for path in ("lab/bset", Path("lab/bset").absolute()):
        with pytest.raises(InputError, match=r"lab/bset is not a run.* Did you mean .*lab/best\?"):
            Run.open(path)
    assert not hub.requests
    hub.publish("lab/model", read_files(model))
    assert Run.open("lab/model@main").is_packed
