"""The bfloat16 operations of accelerators, against XLA's in float32. They run on any backend."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.common import compute_relative_error

from bach_jax.models.encoders.vit import ViT, ViTConfig
from bach_jax.models.layers import gelu
from bach_jax.ops.convolution import convolve
from bach_jax.ops.pooling import max_pool
from bach_jax.ops.precision import Precision, use_precision

ACCELERATOR = Precision(bfloat16=True)
TOLERANCE = 2**-6


def compute_with_gradients(function, precision, *arguments):
    """The float32 output, then each argument's gradient for a fixed cotangent of small integers."""

    @jax.jit
    def compute(*arguments):
        with use_precision(precision):
            output, pullback = jax.vjp(lambda *a: function(*a).astype(jnp.float32), *arguments)
        cotangent = np.random.default_rng(1).integers(-4, 5, output.shape).astype(np.float32)
        return output, *pullback(cotangent)

    return jax.device_get(compute(*arguments))


@pytest.mark.parametrize(("size", "stride", "padding"), [(11, 4, 2), (7, 2, 3), (3, 2, 0)])
def test_strided_rgb_convolution_matches_float32(size, stride, padding):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2, 23, 26, 3), np.float32)
    kernel = rng.standard_normal((size, size, 3, 8), np.float32)
    actual, expected = (
        compute_with_gradients(
            functools.partial(convolve, stride=stride, pad=(padding, padding), precision=precision),
            precision,
            x,
            kernel,
        )
        for precision in (ACCELERATOR, Precision())
    )
    for actual_array, expected_array in zip(actual, expected, strict=True):
        assert compute_relative_error(actual_array, expected_array) < TOLERANCE


@pytest.mark.parametrize("padding", [0, 1])
@pytest.mark.parametrize("shape", [(7, 10), (8, 3)])
def test_max_pool_gives_the_gradient_to_the_first_of_tied_maxima(shape, padding):
    x = np.random.default_rng(0).integers(-3, 3, (2, *shape, 5)).astype(np.float32)
    actual, expected = (
        compute_with_gradients(functools.partial(max_pool, padding=padding), precision, x)
        for precision in (ACCELERATOR, Precision())
    )
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def test_gelu_keeps_the_negative_tail_in_bfloat16():
    x = jnp.array([-4.0, -3.0, -2.0], jnp.bfloat16)
    expected = jax.nn.gelu(x.astype(jnp.float32), approximate=False)
    np.testing.assert_allclose(gelu(x).astype(jnp.float32), expected, rtol=TOLERANCE)


@pytest.mark.parametrize("swiglu", [False, True])
def test_vit_has_bfloat16_dense_outputs_and_a_float32_residual_stream(swiglu):
    config = ViTConfig(size=16, patch=8, width=32, depth=1, heads=2, hidden=64, swiglu=swiglu)
    model = ViT(config, blocks=(1,))
    images = np.random.default_rng(0).standard_normal((2, 16, 16, 3), np.float32)
    variables = jax.jit(model.init)(jax.random.key(0), images)
    encode = jax.jit(functools.partial(model.apply, capture_intermediates=True))
    expected, _ = encode(variables, images)
    with use_precision(ACCELERATOR):
        actual, captured = encode(variables, images)
    block = captured["intermediates"]["blocks.0"]
    assert block["attn"]["qkv"]["__call__"][0].dtype == jnp.bfloat16
    assert block["mlp"]["fc1"]["__call__"][0].dtype == jnp.bfloat16
    assert block["__call__"][0].dtype == actual.dtype == jnp.float32
    assert compute_relative_error(actual, np.asarray(expected)) < TOLERANCE


def test_vit_with_fused_epilogues_matches_float32():
    model = ViT(ViTConfig(size=16, patch=8, width=32, depth=2, heads=2, hidden=64), (2,), "class")
    rng = np.random.default_rng(0)
    images = rng.standard_normal((2, 16, 16, 3), np.float32)
    shapes = jax.eval_shape(model.init, jax.random.key(0), images)
    variables = jax.tree.map(lambda x: 0.2 * rng.standard_normal(x.shape, np.float32), shapes)
    expected = jax.jit(model.apply)(variables, images)
    with use_precision(precision := Precision(bfloat16=True, fused_epilogues=True)):
        actual = jax.jit(model.apply, compiler_options=precision.compiler_options)(
            variables, images
        )
    assert 0 < compute_relative_error(actual, np.asarray(expected)) < TOLERANCE


def test_rematerialization_stores_less_and_gives_the_same_gradients():
    config = ViTConfig(size=16, patch=4, width=16, depth=2, heads=2, hidden=64)
    model, images = ViT(config, (2,), "class"), np.ones((2, 16, 16, 3), np.float32)
    variables = jax.jit(model.init)(jax.random.key(0), images)
    gradients, stored_sizes = [], []
    for variant in (model, model.clone(remat=True)):
        encode = functools.partial(variant.apply, x=images)
        gradients.append(compute_with_gradients(encode, Precision(), variables))
        _, pullback = jax.eval_shape(functools.partial(jax.vjp, encode), variables)
        stored_sizes.append(sum(array.size for array in jax.tree.leaves(pullback)))
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4), *gradients)
    assert stored_sizes[1] < stored_sizes[0] / 2
