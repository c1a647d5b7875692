"""The encoders that are known by name, from a loopback hub, against timm and transformers."""

import dataclasses
import hashlib
import re
from pathlib import Path

import jax
import numpy as np
import pytest
from flax.traverse_util import unflatten_dict
from support import parity
from support.common import compute_relative_error
from support.hub import MockHub, disable_network, log_in, use_hub
from support.pathology_parity import CARDS, DEPTH, EMBEDDINGS, WIDTH, create_repository_files

import bach_jax
from bach_jax.config.known_weights import PATHOLOGY_ENCODERS, find_weights_record, get_encoder_name
from bach_jax.config.loading import resolve_settings
from bach_jax.core.errors import InputError
from bach_jax.images.crops import CropGeometry
from bach_jax.models.build import create_classifier
from bach_jax.models.pretrained.load import load_pretrained
from bach_jax.models.pretrained.weights import get_weights_revision

STORED = np.load(EMBEDDINGS)


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with MockHub() as server:
        use_hub(monkeypatch, server.url, tmp_path / "hub")
        yield server


def create_settings(weights, config="best", **overrides):
    changes = {key.replace("__", "."): value for key, value in overrides.items()}
    return resolve_settings(bach_jax.load_config(config, {"model.weights": weights, **changes}))


def load_weights(weights, **overrides):
    return load_pretrained(create_settings(weights, **overrides))


def compute_embedding(settings, pretrained):
    model = create_classifier(settings, 2)
    embed = jax.jit(lambda variables, images: model.apply(variables, images, method="embed")[0])
    return embed(unflatten_dict(pretrained), parity.create_image(224)[:, None])


def assert_same(actual, expected):
    assert actual[0].model.architecture == expected[0].model.architecture
    assert actual[0].model.tokens == expected[0].model.tokens
    jax.tree.map(np.testing.assert_array_equal, actual[1], expected[1])


def write_copy(name, directory):
    Path(directory).mkdir(parents=True)
    file = CARDS[name].file_name
    Path(directory, file).write_bytes(create_repository_files(name)[file])
    return Path(directory, file)


@pytest.mark.parametrize("name", PATHOLOGY_ENCODERS)
def test_each_encoder_gives_its_authors_embedding_online_and_offline(name, hub, monkeypatch):
    card = CARDS[name]
    commit = hub.publish(card.id, create_repository_files(name))
    online = load_weights(name)
    assert compute_relative_error(compute_embedding(*online), STORED[name]) < 1e-4
    architecture = online[0].model.architecture
    assert (architecture["mean"], architecture["std"]) == card.scaling
    assert set(hub.requests) == {card.file_name, "config.json"}
    for weights, is_offline_mode in ((name, True), (card.id, False)):
        with disable_network(monkeypatch, is_offline_mode):
            assert_same(load_weights(weights), online)
            assert get_weights_revision(weights, "vit") == f"commit {commit}"


def test_a_gated_encoder_says_how_to_get_access(hub, monkeypatch):
    hub.publish("MahmoodLab/UNI2-h", create_repository_files("uni2-h"))
    hub.gated.add("MahmoodLab/UNI2-h")
    advice = r"access at https://huggingface\.co/MahmoodLab/UNI2-h.*hf auth login.*HF_TOKEN"
    with pytest.raises(InputError, match=advice):
        load_weights("uni2-h")
    log_in(monkeypatch)
    assert load_weights("uni2-h")[0].model.architecture["prefix"] == 9


def test_an_uncached_encoder_says_how_to_download_it(monkeypatch):
    with (
        disable_network(monkeypatch, True),
        pytest.raises(InputError, match="download owkin/phikon`"),
    ):
        load_weights("phikon")


def test_a_pinned_revision_is_used_and_either_file_format_loads(hub):
    first = hub.publish("MahmoodLab/UNI", create_repository_files("uni"))
    hub.publish("MahmoodLab/UNI", create_repository_files("kaiko-vits16"))
    assert not load_weights("uni")[0].model.architecture["layer_scale"]
    assert (
        compute_relative_error(compute_embedding(*load_weights(f"uni@{first}")), STORED["uni"])
        < 1e-4
    )
    assert get_weights_revision(f"uni@{first}", "vit") == f"commit {first}"


def test_a_copy_is_identified_by_its_directory_name_and_shape(hub, monkeypatch, tmp_path):
    hub.publish("bioptimus/H-optimus-0", create_repository_files("h-optimus-0"))
    fetched = load_weights("h-optimus-0")
    file = write_copy("h-optimus-0", "weights/H-optimus-0")
    with pytest.raises(InputError, match="named like a copy of bioptimus/H-optimus-0"):
        load_weights(file)

    real = PATHOLOGY_ENCODERS["h-optimus-0"]
    small = dataclasses.replace(real, shape=real.shape._replace(width=WIDTH, depth=DEPTH))
    monkeypatch.setitem(PATHOLOGY_ENCODERS, real.name, small)
    (snapshot,) = tmp_path.glob("hub/*/snapshots/*")
    Path("link").symlink_to(snapshot)
    for weights in (file, file.parent, file.absolute(), snapshot, snapshot / file.name, "link"):
        assert_same(load_weights(weights), fetched)
    digest = hashlib.sha256(file.read_bytes()).hexdigest()
    assert get_weights_revision(str(file.parent), "vit") == f"sha256 {digest}"


def test_a_copy_under_another_name_requires_model_scaling(hub):
    directory = write_copy("h-optimus-0", "mine").parent
    (directory / "config.json").write_text('{"num_attention_heads": 24}')
    with pytest.raises(InputError, match=r"set model\.scaling"):
        load_weights(directory, model__tokens="class")
    loaded = load_weights(
        directory, model__tokens="class", model__blocks="2", model__scaling="h-optimus-0"
    )
    assert compute_relative_error(compute_embedding(*loaded), STORED["h-optimus-0"]) < 1e-4


@pytest.mark.parametrize(
    ("weights", "name", "is_pathology"),
    [
        ("UNI2-h", "uni2-h", True),
        ("uni_v1", "uni", True),
        ("MahmoodLab/uni@main", "uni", True),
        ("/weights/prov-gigapath/pytorch_model.bin", "gigapath", True),
        ("facebook/dinov2-small", "dinov2-small", False),
        ("imagenet", "vit-imagenet", False),
        ("none", "vit-random", False),
        ("someone/uni", "someone/uni", False),
        ("/home/uni/vit.pth", "vit", False),
        ("/weights/mine/model.safetensors", "mine", False),
    ],
)
def test_names_resolve_without_a_request(hub, weights, name, is_pathology):
    settings = create_settings(weights)
    assert get_encoder_name(settings) == name
    assert (find_weights_record(settings) in PATHOLOGY_ENCODERS.values()) == is_pathology
    assert settings.model.windows == ("separate" if is_pathology else "dense")
    assert not hub.requests


def test_a_name_sets_the_default_backbone_and_tokens():
    model = create_settings("uni", "z_concat").model
    assert (model.backbone, model.tokens) == ("vit", "class")
    assert create_settings("uni", model__tokens="mean").model.tokens == "mean"
    assert create_settings("uni", model__windows="dense").model.tokens == "mean"
    with pytest.raises(InputError, match=r"Set model\.backbone=vit"):
        load_weights("uni", model__backbone="resnet18")
    with pytest.raises(InputError, match="one of midnight, uni, uni2-h"):
        load_weights("uni3")


def test_evas_config_takes_the_class_token_of_the_middle_square(hub):
    hub.publish("kaiko-ai/midnight", create_repository_files("midnight"))
    settings, pretrained = load_pretrained(resolve_settings(bach_jax.load_config("midnight_eva")))
    crops = CropGeometry.from_settings(settings)
    assert (crops.fields_of_view, crops.compute_window_centers((2048, 1536), 1).tolist()) == (
        (1536,),
        [[1024, 768]],
    )
    assert (
        compute_relative_error(compute_embedding(settings, pretrained), STORED["midnight"][:WIDTH])
        < 1e-4
    )


def test_the_docs_table_matches_the_records():
    page = (Path(__file__).parents[2] / "docs/encoders.md").read_text()
    rows = dict(re.findall(r"^\| `([\w-]+)` \|(.*)", page, re.MULTILINE))
    assert rows.keys() == PATHOLOGY_ENCODERS.keys()
    for name, encoder in PATHOLOGY_ENCODERS.items():
        cells = [cell.strip() for cell in rows[name].split("|")]
        assert f"(https://huggingface.co/{encoder.source})" in cells[0]
        assert cells[2] == f"{encoder.tile_size} px"
        assert cells[3] == f"`{encoder.tokens}`, {len(STORED[name]) // WIDTH * encoder.shape.width}"
        assert cells[5:7] == [encoder.license, "yes" if encoder.gated else "no"]
