"""Tests of the GPU and TPU programs that need neither device."""

import dataclasses
import functools
import re
from types import SimpleNamespace

import jax
import numpy as np
import optax
import pytest
from support.accelerator import (
    create_images,
    create_random_variables,
    create_small_model,
    mock_accelerator,
)
from support.common import compute_relative_error

from bach_jax.config.loading import load_config, resolve_settings
from bach_jax.datasets import device_dataset
from bach_jax.datasets.sampler import Batch, CropRequest
from bach_jax.features import programs
from bach_jax.features.pipeline import Pipeline
from bach_jax.inference.predictor import Predictor
from bach_jax.methods.capacity import plan_batch_partition
from bach_jax.methods.fine_tune import compute_loss
from bach_jax.ops.matmul import attention
from bach_jax.ops.precision import Precision, resolve_encoding_precision
from bach_jax.stain.normalize import IDENTITY_COLOR_MAP
from bach_jax.tasks import create_task
from bach_jax.training import TrainState, memory, micro_batches
from bach_jax.training.micro_batches import run_train_step
from bach_jax.training.partition import BatchPartition

VIT = {
    "model__backbone": "vit",
    "model__architecture": {"size": 32, "patch": 8, "width": 32, "depth": 2, "heads": 2},
}
CUDNN_VERSION = "jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version"


def mock_device(monkeypatch, capability):
    """None is a TPU."""
    device = SimpleNamespace(compute_capability=capability) if capability else SimpleNamespace()
    monkeypatch.setattr("jax.local_devices", lambda: [device])


def resolve_precision(platform, resolve):
    with pytest.MonkeyPatch.context() as patches:
        mock_accelerator(patches)
        mock_device(patches, "9.0" if platform == "cuda" else None)
        return resolve("auto")


def create_loss_fn(settings, pipeline, dataset):
    task = create_task(settings, list("abcd")[: pipeline.model.head.class_count])
    return jax.tree_util.Partial(functools.partial(compute_loss, task, pipeline), dataset, None)


def lower_to_stablehlo(function, platform, *arguments):
    """Return the StableHLO, and assert that it multiplies in bfloat16 and never calls the host."""
    text = function.trace(*arguments).lower(lowering_platforms=(platform,)).as_text()
    assert re.search(r"stablehlo\.(convolution|dot_general).*xbf16>", text)
    assert not re.search(r"callback|stablehlo\.(send|recv|infeed|outfeed)", text)
    return text


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_step_lowers_with_cropping_and_stain_normalization(platform):
    settings, pipeline, (variables, *_) = create_small_model(stain__method="macenko")
    (image,) = create_images(pipeline.crops, 1)
    dataset = device_dataset.pack_rois(pipeline.crops, [image.image])
    request = CropRequest(np.zeros(8, np.int32), np.zeros((8, 50, 4), np.float32))
    batch = Batch(request, np.stack([IDENTITY_COLOR_MAP] * 8), np.zeros(8, np.int32))
    state = TrainState.create(pipeline.model.apply, variables, optax.sgd(0.1))
    loss_fn = create_loss_fn(settings, pipeline, dataset)
    partition = BatchPartition.create(8, True, 1, 8)
    precision = resolve_precision(platform, Precision.for_hardware)
    step = jax.jit(functools.partial(run_train_step, partition=partition, precision=precision))
    lower_to_stablehlo(step, platform, state, loss_fn, batch)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("windows", ["separate", "dense"])
@pytest.mark.parametrize("model", [{}, VIT], ids=["convolutions", "vit"])
def test_encoding_lowers_and_only_cuda_gets_cudnns_attention(monkeypatch, platform, windows, model):
    monkeypatch.setattr(CUDNN_VERSION, lambda: 91000)
    _, pipeline, (variables, *_) = create_small_model(model__windows=windows, **model)
    precision = resolve_precision(platform, Precision.for_encoding)
    color_maps = np.stack([IDENTITY_COLOR_MAP] * 2)
    if windows == "dense":
        inputs = np.zeros((2, 32, 32, 3), np.uint8), np.ones((2, 5), np.float32)
    else:
        inputs = (np.zeros((2, 1, 32, 32, 3), np.uint8),)
    function = programs._shard_kernel(pipeline, precision, None)
    text = lower_to_stablehlo(function, platform, variables, *inputs, color_maps)
    assert ("__cudnn$fmha" in text) == (platform == "cuda" and model is VIT)


@pytest.mark.parametrize(("has_cudnn", "width"), [(False, 16), (True, 12), (True, 264)])
def test_attention_falls_back_to_xla_if_cudnn_does_not_support_it(monkeypatch, has_cudnn, width):
    if has_cudnn:
        monkeypatch.setattr(CUDNN_VERSION, lambda: 91000)
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 3, 5, width), np.float32)
    attend = functools.partial(attention, precision=Precision(bfloat16=True, fused_attention=True))
    assert "dot_product_attention" not in str(jax.make_jaxpr(attend)(q, k, v))


def test_fused_attention_has_the_same_output_and_gradients(monkeypatch):
    """XLA's implementation of the same function replaces cuDNN's."""
    implementations, xla_attention = [], jax.nn.dot_product_attention

    def mock_attention(*arrays, implementation, **options):
        implementations.append(implementation)
        return xla_attention(*(array.astype(np.float32) for array in arrays), **options)

    def compute_with_gradients(precision):
        output, pullback = jax.vjp(functools.partial(attention, precision=precision), q, k, v)
        return attention(q, k, v, precision), output, *pullback(q)

    monkeypatch.setattr("jax.nn.dot_product_attention", mock_attention)
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 3, 7, 24), np.float32)
    fused, plain = (
        jax.jit(compute_with_gradients, static_argnums=0)(precision)
        for precision in (Precision(bfloat16=True, fused_attention=True), Precision())
    )
    assert set(implementations) == {"cudnn"}
    for actual, expected in zip(fused, plain, strict=True):
        assert 0 < compute_relative_error(actual, np.asarray(expected)) < 2**-6


def test_cudnns_attention_is_differentiable_for_an_odd_token_count(monkeypatch):
    monkeypatch.setattr(CUDNN_VERSION, lambda: 91000)
    precision = Precision(bfloat16=True, fused_attention=True)
    differentiate = jax.jit(jax.grad(lambda x: attention(x, x, x, precision).sum().astype("f")))
    traced = differentiate.trace(np.zeros((2, 3, 257, 64), np.float32))
    assert "__cudnn$fmhaSoftmaxBackward" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(
    ("capability", "name", "bfloat16", "fused"),
    [
        ("9.0", "auto", True, True),
        ("12.0", "auto", True, True),
        ("8.0", "float32", False, False),
        ("7.5", "auto", False, False),
        ("7.5", "bfloat16", True, False),
        ("gfx942", "auto", True, False),
        (None, "auto", True, False),
    ],
)
def test_precision_follows_the_setting_and_the_device(
    monkeypatch, capability, name, bfloat16, fused
):
    mock_accelerator(monkeypatch)
    mock_device(monkeypatch, capability)
    expected = Precision(bfloat16=bfloat16, fused_attention=fused)
    assert Precision.for_hardware(name) == expected
    assert Precision.for_encoding(name) == dataclasses.replace(expected, fused_epilogues=fused)


@pytest.mark.parametrize("has_bfloat16", [False, True])
def test_a_run_predicts_in_the_precision_that_it_was_tested_in(monkeypatch, run, has_bfloat16):
    monkeypatch.setattr("bach_jax.ops.precision.__cpu_features__", {"AVX512BF16": has_bfloat16})
    assert resolve_encoding_precision("auto") == run.environment["encoding"] == "float32"
    from_a_gpu = dataclasses.replace(run, environment={"encoding": "bfloat16"})
    assert Predictor.from_run(from_a_gpu).precision == ("bfloat16" if has_bfloat16 else "float32")
    assert Predictor.from_run(from_a_gpu, precision="float32").precision == "float32"
    mock_accelerator(monkeypatch)
    assert Predictor.from_run(dataclasses.replace(run, environment={})).precision == "float32"


def test_resnet50s_batch_is_one_micro_batch_on_an_80_gb_gpu(monkeypatch):
    settings = resolve_settings(load_config("resnet50", {"model.weights": "none"}))
    pipeline = Pipeline.from_settings(settings, 4)
    assert plan_batch_partition(settings, pipeline, True).micro_batch_count == 8
    mock_accelerator(monkeypatch, 80e9, windows=None)
    limit = 60e9 - 7e9  # beside BACH's images
    monkeypatch.setattr(memory, "get_device_memory_limit", lambda: limit)
    state = TrainState.create(
        pipeline.model.apply, create_random_variables(pipeline), optax.identity()
    )
    crops = np.zeros((32, 1, 512, 512, 3), np.uint8)
    batch = Batch(crops, np.stack([IDENTITY_COLOR_MAP] * 32), np.zeros(32, np.int32))
    loss_fn = create_loss_fn(settings, pipeline, None)
    requested = plan_batch_partition(settings, pipeline, True)
    precision = Precision.for_hardware("auto")
    partition = micro_batches.fit_partition_to_memory(requested, state, loss_fn, batch, precision)
    assert (partition.micro_batch_count, partition.micro_batch_size) == (1, 32)
