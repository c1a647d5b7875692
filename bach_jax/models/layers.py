"""Flax's standard layers, with the platform's fastest kernels.

Outside `use_precision` they are XLA's operations in float32. A module may mix them freely with
`nn.Conv` and `nn.Dense`, whose parameters are the same.
"""

import functools
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from flax.linen.dtypes import promote_dtype
from jax import Array, lax

from bach_jax.ops import convolution, winograd
from bach_jax.ops.matmul import matmul
from bach_jax.ops.precision import Precision, get_current_precision

# An `apply` in which this collection is mutable stores the transformed kernels for later calls.
WINOGRAD_KERNELS = "winograd_kernels"


class FastConvolution(nn.Module):
    """A replacement for `lax.conv_general_dilated`."""

    @nn.compact
    def __call__(
        self, x: Array, kernel: Array, strides: Sequence[int], padding: Any, **options: Any
    ) -> Array:
        precision = get_current_precision()
        is_dilated = set(options["lhs_dilation"] + options["rhs_dilation"]) != {1}
        if isinstance(padding, str) and not is_dilated:
            padding = lax.padtype_to_pads(x.shape[1:-1], kernel.shape[:-2], strides, padding)
        is_supported = (
            x.ndim == 4
            and not is_dilated
            and strides[0] == strides[1]
            and all(before == after for before, after in padding)
        )
        if is_supported and precision != Precision():
            stride, pad = strides[0], (int(padding[0][0]), int(padding[1][0]))
            groups = options["feature_group_count"]
            if groups == 1:
                return self._convolve(x, kernel, stride, pad)
            if precision.cpu_kernels and stride == 1 and groups == x.shape[-1] == kernel.shape[-1]:
                return convolution.convolve_depthwise(x, kernel, pad)
        return lax.conv_general_dilated(x, kernel, strides, padding, **options)

    def _convolve(self, x: Array, kernel: Array, stride: int, pad: winograd.Pair) -> Array:
        precision = get_current_precision()
        can_store = self.is_mutable_collection(WINOGRAD_KERNELS) and not self.is_initializing()
        if can_store and convolution.uses_winograd(kernel, stride, precision):
            self.put_variable(WINOGRAD_KERNELS, "kernel", winograd.transform_kernel(kernel))
        if self.has_variable(WINOGRAD_KERNELS, "kernel"):
            return winograd.correlate(x, self.get_variable(WINOGRAD_KERNELS, "kernel"), pad)[0]
        return convolution.convolve(x, kernel, stride, pad, precision)


def _compute_dot_general(x: Array, kernel: Array, dimensions: Any, precision: Any) -> Array:
    if kernel.dtype == jnp.bfloat16:  # the layer's `dtype`, which the product then has too
        return (x.reshape(-1, len(kernel)) @ kernel).reshape(*x.shape[:-1], kernel.shape[1])
    if get_current_precision() == Precision():
        return lax.dot_general(x, kernel, dimensions, precision)
    return matmul(x, kernel, get_current_precision().bfloat16)


def _promote_conv_dtypes(*arrays: Array | None, **options: Any) -> list[Any]:
    x, kernel, bias = promote_dtype(*arrays, **options)
    if bias is not None and get_current_precision().bfloat16_activations:
        bias = bias.astype(jnp.bfloat16)  # or adding it would return float32
    return [x, kernel, bias]


Conv = functools.partial(
    nn.Conv,
    promote_dtype=_promote_conv_dtypes,
    conv_general_dilated_cls=FastConvolution,
    kernel_init=nn.initializers.lecun_uniform(),
    precision="highest",
)
Dense = functools.partial(
    nn.Dense,
    dot_general=_compute_dot_general,
    kernel_init=nn.initializers.lecun_uniform(),
    precision="highest",
)
LayerNorm = functools.partial(nn.LayerNorm, use_fast_variance=False)  # as torch computes it


def create_mixed_dense(features: int, name: str) -> nn.Dense:
    """A `Dense` with float32 parameters, whose output is bfloat16 under `bfloat16_activations`."""
    dtype = jnp.bfloat16 if get_current_precision().bfloat16_activations else None
    return Dense(features, dtype=dtype, name=name)


def apply_split_dense(x: Array, features: int, part_count: int, name: str) -> Sequence[Array]:
    """Apply `create_mixed_dense`, and split its `features` into `part_count` equal arrays."""
    dense = create_mixed_dense(features, name)
    if not get_current_precision().fused_epilogues or dense.is_initializing():
        return jnp.split(dense(x), part_count, axis=-1)
    # Separate products write each part once, whereas slicing one product would copy it.
    kernels, biases = (
        jnp.split(dense.get_variable("params", key).astype(jnp.bfloat16), part_count, axis=-1)
        for key in ("kernel", "bias")
    )
    rows = x.reshape(-1, x.shape[-1]).astype(jnp.bfloat16)
    return [
        (rows @ kernel + bias[None]).reshape(*x.shape[:-1], -1)
        for kernel, bias in zip(kernels, biases, strict=True)
    ]


def apply_conv_bn(
    x: Array,
    features: int,
    size: tuple[int, int],
    *,
    names: tuple[str, str],
    train: bool,
    stride: int = 1,
    padded: bool = True,
    epsilon: float = 1e-5,
) -> Array:
    """Apply a convolution and its BatchNorm in a compact method. Padding is half of `size`."""
    padding = [length // 2 for length in size] if padded else 0
    x = Conv(features, size, stride, padding, use_bias=False, name=names[0])(x)
    norm = nn.BatchNorm(not train, momentum=0.9, epsilon=epsilon, dtype=x.dtype, name=names[1])
    return norm(x)


def gelu(x: Array) -> Array:
    """The exact GELU. `jax.nn.gelu` computes it with erfc, which is slower."""
    if get_current_precision().fused_epilogues and x.dtype == jnp.bfloat16:
        return nn.gelu(x, approximate=True)  # cuBLAS's form, which differs by less than 5e-4
    # In bfloat16, 1 + erf would lose all of its digits for negative inputs.
    upcast = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    return (upcast * (1 + lax.erf(upcast * 0.5**0.5)) / 2).astype(x.dtype)


def global_average_pool(x: Array) -> Array:
    """[n, h, w, c] -> float32 [n, c]."""
    return x.astype(jnp.float32).mean(axis=(1, 2))


def standardize(x: Array, epsilon: float) -> Array:
    """LayerNorm with no scale or bias."""
    return nn.standardize(x, epsilon=epsilon, variance=x.var(axis=-1, keepdims=True))
