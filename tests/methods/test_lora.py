"""LoRA agrees with peft, and a run stores only its adapters."""

import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict
from support import lora_parity, parity, vit_parity
from support.common import (
    compute_relative_error,
    create_quick_config,
    get_probabilities,
    read_csv,
)

import bach_jax
from bach_jax.core.errors import InputError
from bach_jax.inference.predictor import Predictor
from bach_jax.models import lora
from bach_jax.models.pretrained.convert import get_torch_name
from bach_jax.runs.weights import load_variables
from bach_jax.workflows.train import train

WEIGHTS = vit_parity.DIRECTORY / lora_parity.MODEL


def create_lora_config(root, weights=WEIGHTS, **overrides):
    model = {"model__backbone": "vit", "model__weights": weights, "model__lora_rank": 2}
    crops = {"crops__fields": "(256,)", "crops__size": lora_parity.SIZE, "model__fusion": "none"}
    return create_quick_config(root, **model | crops | overrides)


@pytest.mark.parametrize("remat", [False, True])
def test_outputs_gradients_and_merged_kernels_match_peft(remat):
    config, reference = create_lora_config("unused"), np.load(lora_parity.PATH)
    model, base = bach_jax.create_model(config, 2), bach_jax.initial_variables(config, 2)
    model = model.clone(encoder=model.encoder.clone(remat=remat))
    paths = flatten_dict(lora.create_adapters(base, lora_parity.RANK, jax.random.key(0)))
    assert len(paths) == sum(key.startswith("value") for key in reference) == 8
    adapters = {path: reference[f"value {get_torch_name(path)}"] for path in paths}
    assert all(paths[path].shape == adapters[path].shape for path in paths)
    images = np.float32(parity.create_image(lora_parity.SIZE))[:, None]

    def compute_loss(adapters):
        with lora.use_adapters():
            variables = unflatten_dict(flatten_dict(base) | adapters)
            embedding = model.apply(variables, images, method="embed")[0]
        return lora_parity.compute_loss(embedding), embedding

    gradients, embedding = jax.jit(jax.grad(compute_loss, has_aux=True))(adapters)
    assert compute_relative_error(embedding, reference["embedding"]) < 1e-4
    for path, gradient in gradients.items():
        expected = reference[f"gradient {get_torch_name(path)}"]
        assert compute_relative_error(gradient, expected) < 1e-4

    merged = flatten_dict(lora.merge_adapters(unflatten_dict(flatten_dict(base) | adapters)))
    assert merged.keys() == flatten_dict(base).keys()
    for path in [(*path[:-1], "kernel") for path in adapters]:
        expected = reference[f"merged {get_torch_name(path)}"]
        assert compute_relative_error(merged[path], expected) < 1e-6


def test_a_run_stores_only_adapters_and_its_pack_stands_alone(
    cohort, tmp_path, monkeypatch, caplog, without_page
):
    caplog.set_level("INFO", "bach_jax")
    monkeypatch.setattr("bach_jax.methods.rematerialization.get_device_memory_budget", lambda: 1)
    monkeypatch.chdir(tmp_path)
    weights = shutil.copytree(WEIGHTS, tmp_path / "weights") / "model.safetensors"
    config = create_lora_config(
        cohort, "weights", split__fold=0, train__steps=4, model__frozen="block1"
    )
    run = train(config, tmp_path / "run")
    monkeypatch.chdir(cohort.parent)
    assert "recomputes the encoder's blocks" in caplog.text

    (stored_path,) = run.path.rglob("*.safetensors")
    stored = flatten_dict(load_variables(stored_path)["params"]["encoder"], sep=".")
    layers = ("blocks.1.attn.qkv", "blocks.1.attn.proj")
    assert stored.keys() == {f"{layer}.lora_{factor}" for layer in layers for factor in "ab"}
    assert all(factor.any() for factor in stored.values())

    row = read_csv(run.path / "predictions.csv")[0]
    predictor, image = Predictor.from_run(run), cohort.parent / row["file"]
    assert not any(map(lora.is_adapter, flatten_dict(predictor.variables[0])))
    expected = predictor.predict(image).probabilities
    np.testing.assert_allclose(expected, get_probabilities([row])[0], atol=1e-5)

    bach_jax.pack(run.path, tmp_path / "pack")
    tensors = safetensors.numpy.load_file(weights)
    safetensors.numpy.save_file({name: 2 * array for name, array in tensors.items()}, weights)
    with pytest.raises(InputError, match="changed since it was trained"):
        bach_jax.load(run.path)
    weights.unlink()
    with pytest.raises(InputError, match=r"only LoRA adapters.*Restore those weights"):
        bach_jax.load(run.path)
    actual = bach_jax.load(tmp_path / "pack").predict(image).probabilities
    np.testing.assert_array_equal(actual, expected)
    assert str(tmp_path) not in (tmp_path / "pack/run.json").read_text()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model__backbone": "tiny", "model__weights": "none"}, "tiny has none"),
        ({"model__frozen": "encoder"}, "model.frozen=encoder"),
        ({"model__frozen": "block2"}, "leaves no block"),
    ],
)
def test_a_model_with_nothing_to_adapt_is_refused(cohort, tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        train(create_lora_config(cohort, **overrides), tmp_path)
