import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.common import compute_relative_error

from bach_jax.models.layers import Conv
from bach_jax.ops.convolution import convolve
from bach_jax.ops.pooling import avg_pool, max_pool
from bach_jax.ops.precision import Precision, use_precision

XLA = Precision()
DIRECT = Precision(cpu_kernels=True)
WINOGRAD = Precision(cpu_kernels=True, winograd=True)
BFLOAT16 = Precision(cpu_kernels=True, winograd=True, bfloat16=True)


def compute_with_gradients(function, *arguments):
    def compute(*arguments):
        y, backward = jax.vjp(function, *arguments)
        return y, *backward(jnp.cos(jnp.arange(y.size)).reshape(y.shape).astype(y.dtype))

    return [np.asarray(a, np.float32) for a in jax.jit(compute)(*arguments)]


@pytest.mark.parametrize(
    ("precision", "size", "channels", "kernel", "stride", "pad"),
    [
        (WINOGRAD, (13, 10), 32, (3, 3), 1, (1, 1)),
        (WINOGRAD, (9, 12), 32, (3, 3), 1, (0, 0)),
        (WINOGRAD, (1, 2), 32, (3, 3), 1, (1, 1)),
        (WINOGRAD, (11, 7), 32, (5, 5), 1, (2, 2)),
        (WINOGRAD, (6, 13), 32, (1, 7), 1, (0, 3)),
        (WINOGRAD, (9, 5), 32, (7, 1), 1, (3, 0)),
        (WINOGRAD, (7, 6), 32, (1, 3), 1, (0, 1)),
        (WINOGRAD, (34, 37), 3, (11, 11), 4, (2, 2)),
        (DIRECT, (16, 19), 3, (7, 7), 2, (3, 3)),
        (DIRECT, (16, 19), 3, (3, 3), 2, (0, 0)),
        (DIRECT, (10, 9), 8, (3, 3), 2, (1, 1)),
        (DIRECT, (10, 9), 8, (1, 1), 2, (0, 0)),
        (DIRECT, (6, 9), 8, (1, 7), 1, (0, 3)),
        (BFLOAT16, (10, 9), 8, (3, 3), 2, (1, 1)),
        (BFLOAT16, (10, 9), 8, (1, 1), 1, (0, 0)),
        (BFLOAT16, (23, 26), 3, (11, 11), 4, (2, 2)),
        (Precision(bfloat16=True), (10, 9), 8, (3, 3), 1, (1, 1)),
    ],
)
def test_every_convolution_kernel_agrees_with_xla(precision, size, channels, kernel, stride, pad):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2, *size, channels), np.float32)
    weights = rng.standard_normal((*kernel, channels, 5), np.float32)
    actual, reference = (
        compute_with_gradients(lambda x, w, a=a: convolve(x, w, stride, pad, a), x, weights)
        for a in (precision, XLA)
    )
    for a, b in zip(actual, reference, strict=True):
        assert a.shape == b.shape
        tolerance = 2**-6 if precision.bfloat16 else 2e-5  # bfloat16 has 8 bits
        assert compute_relative_error(a, b) < tolerance


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": (7, 7), "padding": 3, "feature_group_count": 4},
        {"kernel_size": (4, 4), "strides": 4, "padding": "VALID"},
        {"kernel_size": (3, 3)},
        {"kernel_size": (1, 1), "padding": 1},
        {"kernel_size": (3, 3), "strides": 2},
        {"kernel_size": (3, 3), "kernel_dilation": 2},
        {"kernel_size": (3, 3), "feature_group_count": 2},
        {"kernel_size": (3, 3), "padding": "CIRCULAR"},
        {"kernel_size": (3,)},
    ],
)
def test_conv_equals_flaxs_with_any_options(options):
    x = np.random.default_rng(0).standard_normal((2, 10, 13, 4), np.float32)
    variables = nn.Conv(4, **options).init(jax.random.key(0), x)

    def run_layer(layer):
        def apply(x, kernel):
            return layer.apply({"params": {**variables["params"], "kernel": kernel}}, x)

        with use_precision(WINOGRAD):
            return compute_with_gradients(apply, x, variables["params"]["kernel"])

    for actual, reference in zip(
        run_layer(Conv(4, **options)), run_layer(nn.Conv(4, **options)), strict=True
    ):
        assert compute_relative_error(actual, reference) < 2e-5


@pytest.mark.parametrize("precision", [XLA, DIRECT])
def test_the_impulse_response_at_stride_two_equals_torchs(precision):
    impulse = jnp.zeros((1, 4, 4, 1)).at[0, 0, 0].set(1)
    y = convolve(impulse, jnp.arange(9.0).reshape(3, 3, 1, 1), 2, (1, 1), precision)
    np.testing.assert_array_equal(y[0, :, :, 0], [[4, 0], [0, 0]])  # SAME padding would give tap 0


@pytest.mark.parametrize("pad", [0, 1])
def test_max_pool_agrees_with_xla(pad):
    x = np.random.default_rng(0).standard_normal((2, 10, 13, 3), np.float32) - 2
    actual, reference = (
        compute_with_gradients(lambda x, a=a: use_precision(a)(max_pool)(x, pad), x)
        for a in (DIRECT, XLA)
    )
    for a, b in zip(actual, reference, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-6)


def test_ties_in_max_pool_share_one_gradient():
    gradient = jax.grad(lambda x: use_precision(DIRECT)(max_pool)(x).sum())(jnp.ones((1, 5, 5, 1)))
    assert gradient.sum() == 4


def test_average_pool_counts_its_padding():
    pooled = avg_pool(jnp.ones((1, 3, 3, 1)))[0, :, :, 0]
    np.testing.assert_allclose(pooled[:2, :2], [[4 / 9, 6 / 9], [6 / 9, 1]], rtol=1e-6)


@pytest.mark.parametrize("has_bfloat16", [False, True])
def test_bfloat16_is_chosen_only_where_the_cpu_has_it(monkeypatch, has_bfloat16):
    if jax.default_backend() != "cpu":
        pytest.skip("this is about CPUs")
    monkeypatch.setattr("bach_jax.ops.precision.__cpu_features__", {"AVX512BF16": has_bfloat16})
    assert Precision.for_hardware("auto").bfloat16 == has_bfloat16
    assert not Precision.for_hardware("float32").bfloat16
