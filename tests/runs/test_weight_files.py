"""Checksums of weight files, and the memory needed to load and save them."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import bach_jax
from bach_jax.core.errors import InputError
from bach_jax.runs.weights import check_variables, load_variables, save_variables

VARIABLES = {"params": {"head": {"kernel": np.ones((9, 4), np.float32), "scale": np.float32(2)}}}


def overwrite_tail_with_zeros(path, byte_count=None):
    """By default, overwrite everything after the header."""
    content = path.read_bytes()
    byte_count = byte_count or len(content) - 8 - int.from_bytes(content[:8], "little")
    path.write_bytes(content[:-byte_count] + bytes(byte_count))


@pytest.mark.parametrize("read", [load_variables, check_variables])
@pytest.mark.parametrize("byte_count", [None, 1, 50])
def test_changed_bytes_are_detected(tmp_path, read, byte_count):
    save_variables(path := tmp_path / "model.safetensors", VARIABLES)
    np.testing.assert_equal(load_variables(path), VARIABLES)
    overwrite_tail_with_zeros(path, byte_count)
    with pytest.raises(InputError, match=f"{path} is damaged.*checksum"):
        read(path)


def test_zeros_with_a_checksum_are_valid_and_the_file_has_the_default_mode(tmp_path):
    variables = {"params": {"head": {"bias": np.zeros(3)}}}
    (scratch_directory := tmp_path / ".draft-model.safetensors-parts").mkdir()
    (scratch_directory / ".tmpAbc123").touch()  # as a killed save leaves it
    save_variables(path := tmp_path / "model.safetensors", variables)
    np.testing.assert_equal(load_variables(path), variables)
    assert list(tmp_path.iterdir()) == [path]
    (tmp_path / "other").touch()
    assert path.stat().st_mode == (tmp_path / "other").stat().st_mode


@pytest.mark.parametrize("name", ["frozen.safetensors", "fold_0/model.safetensors"])
def test_a_released_run_with_a_zero_filled_file_is_refused(tmp_path, name):
    run_path = Path(__file__).parents[1] / "references/run_format_4"
    run_path = shutil.copytree(run_path, tmp_path / "run")
    overwrite_tail_with_zeros(run_path / name)
    with pytest.raises(InputError, match=f"{name} is damaged.*all its tensors are zero"):
        bach_jax.load(run_path)


MEMORY_SCRIPT = """
import sys
from pathlib import Path
from flax.traverse_util import unflatten_dict
import bach_jax, jax
from bach_jax.config.loading import resolve_settings
from bach_jax.features.batching import replicate_variables
from bach_jax.models.pretrained.load import load_pretrained
from bach_jax.models.variables import hash_variables
from bach_jax.runs.weights import contains_variables, save_variables

for directory in map(Path, sys.argv[1:]):
    overrides = {"model.weights": directory, "model.scaling": "imagenet", "crops.size": 16}
    settings = resolve_settings(bach_jax.load_config("embed", overrides))
    variables = unflatten_dict(load_pretrained(settings)[1])
    hash_variables(variables)
    save_variables(directory / "frozen.safetensors", variables)
    assert contains_variables(directory / "frozen.safetensors", variables)
    jax.block_until_ready(replicate_variables(variables))
    print(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""


def write_vit(directory, width, depth=12):
    """Return the file's size. It has transformers' names, whose q, k and v must be joined."""
    shapes = {"cls_token": (1, 1, width), "position_embeddings": (1, 2, width)}
    shapes = {f"embeddings.{name}": shape for name, shape in shapes.items()}
    layers = {"embeddings.patch_embeddings.projection": (width, 3, 16, 16), "layernorm": (width,)}
    for block in (f"encoder.layer.{index}" for index in range(depth)):
        for name in ("attention.query", "attention.key", "attention.value", "output.dense"):
            layers[f"{block}.attention.{name}"] = (width, width)
        layers |= {f"{block}.mlp.fc1": (4 * width, width), f"{block}.mlp.fc2": (width, 4 * width)}
        layers |= {f"{block}.norm1": (width,), f"{block}.norm2": (width,)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    directory.mkdir()
    tensors = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
    safetensors.numpy.save_file(tensors, directory / "model.safetensors")
    return (directory / "model.safetensors").stat().st_size


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_loading_hashing_saving_and_placing_an_encoder_needs_one_copy_of_it(tmp_path):
    write_vit(tmp_path / "warm_up", width=192, depth=1)
    byte_count = write_vit(tmp_path / "large", width=768, depth=6)
    command = [sys.executable, "-c", MEMORY_SCRIPT, tmp_path / "warm_up", tmp_path / "large"]
    baseline_kib, peak_kib = map(int, subprocess.check_output(command).split())
    assert 0.8 < (peak_kib - baseline_kib) * 1024 / byte_count < 1.5
