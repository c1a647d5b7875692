import hashlib
import os
import pickle
import random
import tracemalloc
import zipfile

import numpy as np
import pytest
import safetensors.numpy
from support import parity
from support.detector import create_test_model
from support.hub import MockHub, use_hub

from bach_jax.config.known_weights import WeightsRecord
from bach_jax.core.errors import InputError
from bach_jax.models.initialization import compute_variable_shapes
from bach_jax.models.pretrained import weights
from bach_jax.models.pretrained.convert import convert_tensors, get_torch_name
from bach_jax.models.pretrained.pth import read_pth

PTH = parity.REFERENCES / "zip.pth"


@pytest.mark.parametrize("name", ["zip.pth", "legacy.pth"])
def test_files_that_torch_wrote_are_read(name):
    tensors = read_pth(parity.REFERENCES / name)
    assert tensors.keys() == parity.create_small_state_dict().keys()
    for key, array in parity.create_small_state_dict().items():
        np.testing.assert_array_equal(tensors[key], array, strict=True)


@pytest.mark.parametrize("is_zip", [False, True])
def test_a_pickle_runs_no_code(tmp_path, is_zip):
    class CreatesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path = tmp_path / "weights.pth"
    if is_zip:
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("weights/data.pkl", pickle.dumps(CreatesDirectory()))
    else:
        path.write_bytes(pickle.dumps(CreatesDirectory()))
    with pytest.raises(InputError, match="only tensors are loaded"):
        weights.read_weights(str(path), "alexnet")
    assert not (tmp_path / "ran").exists()


def test_a_view_cannot_leave_its_storage(tmp_path):
    with (
        zipfile.ZipFile(PTH) as original,
        zipfile.ZipFile(tmp_path / "truncated.pth", "w") as truncated,
    ):
        for name in original.namelist():
            truncated.writestr(name, original.read(name)[: 40 if name.endswith("data/0") else None])
    with pytest.raises(InputError, match="Cannot read the weights"):
        weights.read_weights(str(tmp_path / "truncated.pth"), "alexnet")


@pytest.mark.parametrize("name", ["zip.pth", "legacy.pth"])
def test_a_truncated_file_is_named(tmp_path, name):
    original = (parity.REFERENCES / name).read_bytes()
    for length in range(0, len(original), 37):
        (tmp_path / name).write_bytes(original[:length])
        with pytest.raises(InputError, match=name):
            weights.read_weights(str(tmp_path / name), "alexnet")


def test_only_heads_and_counters_are_dropped(tmp_path):
    names = ["fc.weight", "bn1.num_batches_tracked", "fc2.weight", "module.bn1.bias"]
    safetensors.numpy.save_file({name: np.zeros(1) for name in names}, tmp_path / "w.safetensors")
    tensors = weights.read_weights(str(tmp_path / "w.safetensors"), "resnet18")
    assert "bn1.bias" in tensors
    model = create_test_model("resnet18", "none")
    original = {
        get_torch_name(path): np.zeros(shape).T
        for path, shape in compute_variable_shapes(model, 1, 32).items()
    }
    original = {name: t.swapaxes(-1, -2) if t.ndim == 4 else t for name, t in original.items()}
    encoder_tensors = {
        name: tensor for name, tensor in original.items() if not name.startswith("logits")
    }
    with pytest.raises(InputError, match=r"together\.\n  unexpected: fc2.weight$"):
        convert_tensors(tensors | encoder_tensors, model, 1, 32, "file")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop("features.3.bias"), "missing: features.3.bias"),
        (lambda t: t.update(extra=np.zeros(1)), "unexpected: extra"),
        (lambda t: t.update({"features.0.bias": np.zeros(5)}), "wrong shape: features.0.bias"),
    ],
)
def test_weights_that_do_not_fit_are_an_error(change, message):
    tensors = {k: v for k, v in parity.create_random_alexnet().items() if "classifier.6" not in k}
    change(tensors)
    with pytest.raises(InputError, match=message):
        convert_tensors(tensors, create_test_model("alexnet", "z_concat"), 3, 224, "file")


def test_imagenet_weights_are_fetched_once_and_checked(server, monkeypatch, tmp_path):
    monkeypatch.setenv("BACH_JAX_CACHE", str(tmp_path))
    prefix = hashlib.sha256(PTH.read_bytes()).hexdigest()[:8]
    monkeypatch.setitem(
        weights.IMAGENET_WEIGHTS,
        "alexnet",
        WeightsRecord("a", f"{server.url}/a.pth", "", "", prefix),
    )

    with pytest.raises(InputError, match=r"Cannot download.*model\.weights"):
        weights.read_weights("imagenet", "alexnet")
    server.files["/a.pth"] = b"something else"
    with pytest.raises(InputError, match="wrong sha256 checksum"):
        weights.read_weights("imagenet", "alexnet")
    server.files["/a.pth"] = PTH.read_bytes()
    assert "whole" in weights.read_weights("imagenet", "alexnet")
    server.files.clear()
    assert "whole" in weights.read_weights("imagenet", "alexnet")


def test_hub_weights_are_checked(monkeypatch, tmp_path):
    with MockHub() as hub:
        use_hub(monkeypatch, hub.url, tmp_path)
        hub.publish("timm/resnet50.tv_in1k", {"model.safetensors": b"something else"})
        with pytest.raises(InputError, match="wrong checksum"):
            weights.read_weights("imagenet", "resnet50")


@pytest.mark.parametrize(
    ("name", "backbone", "message"),
    [
        ("weights/absent.pth", "alexnet", "is not a file"),
        ("imagenet", "tiny", "has no ImageNet weights"),
    ],
)
def test_there_is_no_fallback_to_random_weights(name, backbone, message):
    with pytest.raises(InputError, match=message):
        weights.read_weights(name, backbone)


def create_doubling_pickle(levels):
    """Return a pickle with a key that takes 2**levels steps to hash."""
    return b"})" + b"q\x00h\x00\x86" * levels + b"K\x01s."


@pytest.mark.parametrize(
    "pickled",
    [
        create_doubling_pickle(60),
        b"})" + b"\x85" * 500_000 + b"K\x01s.",  # nested deeply enough to overflow C's stack
        b"Nr\xff\xff\xff\x7f.",  # a memo of 16 GB
        b"\x80\x04\x8e" + (2**40).to_bytes(8, "little") + b".",  # a terabyte of bytes
        b"]q\x00\x85h\x00K\x01a.",  # a list that grows after it was counted
    ],
    ids=["doubling", "depth", "memo", "length", "growth"],
)
def test_a_small_pickle_cannot_exhaust_memory(tmp_path, pickled):
    with zipfile.ZipFile(tmp_path / "w.pth", "w") as archive:
        archive.writestr("w/data.pkl", pickled)
    with pytest.raises(ValueError, match=r"too many objects|cyclic or mutated|expected \d+ bytes"):
        read_pth(tmp_path / "w.pth")


@pytest.mark.parametrize("name", ["zip.pth", "legacy.pth"])
def test_a_mutated_file_is_read_or_rejected_in_little_memory(tmp_path, name):
    rng, rejected_count = random.Random(0), 0

    def mutate(original):
        data = bytearray(original)
        for _ in range(rng.randrange(1, 4)):
            data[rng.randrange(len(data))] = rng.choice([rng.randrange(256), *b"rjXB\xffR(t"])
        return data

    tracemalloc.start()
    for _ in range(500):
        if name == "legacy.pth":
            (tmp_path / name).write_bytes(mutate((parity.REFERENCES / name).read_bytes()))
        else:
            with zipfile.ZipFile(PTH) as original, zipfile.ZipFile(tmp_path / name, "w") as copy:
                for member in original.namelist():
                    change = mutate if member.endswith("data.pkl") else bytes
                    copy.writestr(member, change(original.read(member)))
        try:
            weights.read_weights(str(tmp_path / name), "alexnet")
        except InputError:
            rejected_count += 1
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 0 < rejected_count < 500
    assert peak < 20e6
