"""Weights from a mock Hugging Face cache and hub, and their input scaling."""

import dataclasses
import json
import logging
import shutil

import numpy as np
import pytest
import safetensors.numpy
from support import parity, vit_parity
from support.hub import MockHub, disable_network, use_hub

from bach_jax.core.errors import InputError
from bach_jax.models.build import ENCODERS
from bach_jax.models.encoders.base import IMAGENET_MEAN, IMAGENET_STD
from bach_jax.models.pretrained import weights
from bach_jax.models.pretrained.vit_checkpoints import adapt_vit_checkpoint, parse_scaling
from bach_jax.models.pretrained.weights import read_config, read_weights

SYMMETRIC = ((0.5,) * 3,) * 2
IMAGENET = (IMAGENET_MEAN, IMAGENET_STD)
COMMIT = "a" * 40
DINO = vit_parity.DIRECTORY / "dinov2_swiglu"


@pytest.fixture(autouse=True)
def hub(server, tmp_path, monkeypatch):
    """The library's own client, with an empty cache and the loopback server as its hub."""
    monkeypatch.setattr(logging.getLogger("bach_jax"), "propagate", True)
    use_hub(monkeypatch, server.url, tmp_path / "hub")


@pytest.fixture(params=["HF_HUB_OFFLINE", "no connection"])
def offline(request, monkeypatch, hub):
    with disable_network(monkeypatch, is_offline_mode=request.param == "HF_HUB_OFFLINE"):
        yield


def create_snapshot_directory(tmp_path, repository):
    """Create the empty directory in which the library caches the repository's files."""
    root = tmp_path / "hub" / f"models--{repository.replace('/', '--')}"
    (root / "refs").mkdir(parents=True)
    (root / "refs" / "main").write_text(COMMIT)
    (root / "snapshots" / COMMIT).mkdir(parents=True)
    return root / "snapshots" / COMMIT


def write_dino(directory):
    """A DINOv2 with SwiGLU and no preprocessor file."""
    directory.mkdir(exist_ok=True)
    for name in ("model.safetensors", "config.json"):
        shutil.copy(DINO / name, directory)
    return directory


def write_convnet(directory, config):
    safetensors.numpy.save_file({"conv1.weight": np.zeros(1)}, directory / "model.safetensors")
    (directory / "config.json").write_text(json.dumps(config))
    return directory


def check_backbone_scaling(source, backbone):
    spec = ENCODERS[backbone]().spec
    weights.check_scaling(source, backbone, spec.mean, spec.std)


def read_scaling(source, user_scaling=None):
    source = str(source)
    vit, _ = adapt_vit_checkpoint(
        read_weights(source, "vit"), read_config(source, "vit"), 20, source, user_scaling
    )
    return vit.mean, vit.std


def test_offline_an_uncached_config_is_named_and_model_scaling_is_required(
    offline, tmp_path, caplog
):
    write_dino(create_snapshot_directory(tmp_path, "lab/encoder"))
    with pytest.raises(InputError, match=r"set model\.scaling"):
        read_scaling("lab/encoder")
    assert f"hf download lab/encoder preprocessor_config.json --revision {COMMIT}" in caplog.text


def test_offline_a_cached_scaling_is_kept(offline, tmp_path, caplog):
    directory = write_dino(create_snapshot_directory(tmp_path, "lab/encoder"))
    config_scaling = {"image_mean": [0.7, 0.6, 0.7], "image_std": 0.2}
    (directory / "preprocessor_config.json").write_text(json.dumps(config_scaling))
    assert read_scaling("lab/encoder") == ((0.7, 0.6, 0.7), (0.2, 0.2, 0.2))
    assert not caplog.text


def test_offline_a_repository_with_only_a_bin_file_is_read(offline, tmp_path, caplog):
    directory = create_snapshot_directory(tmp_path, "lab/net")
    shutil.copy(parity.REFERENCES / "zip.pth", directory / "pytorch_model.bin")
    assert "whole" in read_weights("lab/net", "resnet18")
    check_backbone_scaling("lab/net", "resnet18")
    assert "hf download lab/net config.json" in caplog.text


def test_offline_weights_that_were_never_fetched_are_an_error(offline):
    with pytest.raises(InputError, match=r"Cannot fetch model.* lab/net .*(offline|refused)"):
        read_weights("lab/net", "resnet18")


@pytest.mark.parametrize(
    ("status", "code", "advice"),
    [(401, "GatedRepo", "Ask for access"), (403, "GatedRepo", "Ask"), (403, "", "your access")],
)
def test_the_hubs_reason_for_refusing_is_given_on_one_line(server, status, code, advice):
    reason = "Your request is awaiting a review."
    server.error_responses = [(status, {"X-Error-Code": code, "X-Error-Message": reason})]
    with pytest.raises(InputError, match=f"^Cannot fetch.*{reason}.*{advice}.*$"):
        read_weights("lab/gated", "vit")


def test_a_forbidden_config_is_not_treated_as_absent(server, tmp_path):
    write_dino(create_snapshot_directory(tmp_path, "lab/gated"))
    server.error_responses = [(401, {"X-Error-Code": "GatedRepo"})]
    with pytest.raises(InputError, match="gated repo"):
        read_scaling("lab/gated")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("imagenet", IMAGENET),
        ("midnight", SYMMETRIC),
        ("0.5,0.25", ((0.5,) * 3, (0.25,) * 3)),
        ("(0.485, 0.456, 0.406, 0.229, 0.224, 0.225)", IMAGENET),
    ],
)
def test_model_scaling_overrides_the_config(tmp_path, text, expected):
    for directory in (write_dino(tmp_path / "before_midnight"), DINO):
        assert read_scaling(directory, parse_scaling(text)) == expected


@pytest.mark.parametrize("text", ["clip", "0.5", "0.5,0", "128,64", "nan,1", "1,1,1,1", "1,1,1"])
def test_an_invalid_scaling_is_rejected(text):
    with pytest.raises(InputError, match=r"model\.scaling must be imagenet"):
        parse_scaling(text)


@pytest.mark.parametrize(
    ("config_scaling", "compatible_backbone", "incompatible_backbone"),
    [(SYMMETRIC, "inception_v3", "resnet50"), (IMAGENET, "resnet50", "inception_v3")],
)
def test_a_convnet_that_states_another_scaling_is_refused(
    tmp_path, config_scaling, compatible_backbone, incompatible_backbone
):
    config = {"pretrained_cfg": {"mean": config_scaling[0], "std": config_scaling[1]}}
    directory = write_convnet(create_snapshot_directory(tmp_path, "lab/net"), config)
    for source in ("lab/net", str(directory), str(directory / "model.safetensors")):
        check_backbone_scaling(source, compatible_backbone)
        with pytest.raises(
            InputError,
            match=rf"mean \({config_scaling[0][0]}.*backbone={incompatible_backbone} uses",
        ):
            check_backbone_scaling(source, incompatible_backbone)


def test_a_scaling_that_is_not_three_numbers_is_named(tmp_path):
    write_convnet(tmp_path, {"pretrained_cfg": {"mean": [0.5, 0.5], "std": "half"}})
    with pytest.raises(InputError, match="no usable mean and std"):
        check_backbone_scaling(str(tmp_path), "resnet18")


@pytest.mark.parametrize(
    ("source", "repository"),
    [("imagenet", "timm/resnet50.tv_in1k"), ("timm/resnet18.a1_in1k",) * 2],
)
def test_known_weights_need_no_config(server, tmp_path, monkeypatch, source, repository):
    directory = write_convnet(create_snapshot_directory(tmp_path, repository), {})
    (directory / "config.json").unlink()
    digest = weights.compute_file_hash(directory / "model.safetensors", "sha256")
    record = dataclasses.replace(weights.GENERAL_WEIGHTS[repository], sha256=digest)
    monkeypatch.setitem(weights.GENERAL_WEIGHTS, repository, record)
    assert "conv1.weight" in read_weights(source, "resnet50")
    check_backbone_scaling(source, "resnet50")
    assert not server.user_agents


@pytest.mark.parametrize("repository", ["facebook/dinov2-small", "facebook/dinov2-base"])
def test_offline_the_built_in_dinov2_needs_no_preprocessor_config(
    offline, tmp_path, monkeypatch, caplog, repository
):
    directory = write_dino(create_snapshot_directory(tmp_path, repository))
    digest = weights.compute_file_hash(directory / "model.safetensors", "sha256")
    record = dataclasses.replace(weights.GENERAL_WEIGHTS[repository], sha256=digest)
    monkeypatch.setitem(weights.GENERAL_WEIGHTS, repository, record)
    assert read_scaling(repository) == read_scaling(f"{repository}@{COMMIT}") == IMAGENET
    assert not caplog.text


def test_the_config_comes_from_the_commit_of_the_cached_weights(monkeypatch):
    def publish_with_mean(mean):
        config = json.dumps({"image_mean": mean, "image_std": 0.5}).encode()
        files = {name: (DINO / name).read_bytes() for name in ("model.safetensors", "config.json")}
        return server.publish("lab/encoder", files | {"preprocessor_config.json": config})

    with MockHub() as server:
        use_hub(monkeypatch, server.url)
        commit = publish_with_mean(0.5)
        read_weights("lab/encoder", "vit")
        publish_with_mean(0.25)
        assert read_scaling("lab/encoder") == SYMMETRIC
        assert weights.get_weights_revision("lab/encoder", "vit") == f"commit {commit}"
