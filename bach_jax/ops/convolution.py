"""Convolutions of inputs [n, h, w, in] with kernels [kh, kw, in, out]."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from bach_jax.ops import winograd
from bach_jax.ops.matmul import get_lax_precision, matmul
from bach_jax.ops.pooling import slice_windows
from bach_jax.ops.precision import Precision
from bach_jax.ops.winograd import Pair


def convolve(x: Array, kernel: Array, stride: int, pad: Pair, precision: Precision) -> Array:
    """Select the fastest implementation. `pad` is added at both ends of the height and width."""
    size = kernel.shape[:2]
    if stride > 1 and size == (stride, stride) and pad == (0, 0):
        return _convolve_patches(x, kernel, precision.bfloat16)
    is_strided_stem = stride > 1 and x.shape[-1] <= 4
    if not precision.cpu_kernels:
        if is_strided_stem and precision.bfloat16:
            x, kernel = _align_channels(*_space_to_depth(x, kernel, stride, pad))
            stride, pad = 1, (0, 0)
        dtype = jnp.bfloat16 if precision.bfloat16 else jnp.float32
        return _convolve_direct(x.astype(dtype), kernel.astype(dtype), stride, pad)
    if size == (1, 1) and pad == (0, 0):
        for axis in (1, 2):
            x = lax.slice_in_dim(x, 0, None, stride, axis)
        return matmul(x, kernel[0, 0], precision.bfloat16)
    if is_strided_stem:
        x, kernel = _space_to_depth(x, kernel, stride, pad)
        stride, pad = 1, (0, 0)
    if precision.bfloat16 and (stride > 1 or is_strided_stem):
        return _convolve_im2col(x.astype(jnp.bfloat16), kernel, stride, pad, bfloat16=True)
    if uses_winograd(kernel, stride, precision):
        return winograd.convolve(x, kernel, pad)
    return _convolve_with_matmul_gradients(x, kernel, stride, pad, precision.bfloat16)


def uses_winograd(kernel: Array, stride: int, precision: Precision) -> bool:
    # With few channels, the transforms cost more than the multiplications that they save.
    is_supported = stride == 1 and kernel.shape[:2] in winograd.KERNEL_SHAPES
    return precision.winograd and is_supported and kernel.shape[2] >= 32


def convolve_depthwise(x: Array, kernel: Array, pad: Pair) -> Array:
    """Convolve with [kh, kw, 1, channels] at stride 1, faster than XLA does on a CPU."""
    x = lax.optimization_barrier(_pad_spatial(x, pad))
    terms = [
        window * jnp.broadcast_to(kernel[i, j, 0], window.shape)
        for i, rows in enumerate(slice_windows(x, 1, kernel.shape[0], 1))
        for j, window in enumerate(slice_windows(rows, 2, kernel.shape[1], 1))
    ]
    return lax.optimization_barrier(functools.reduce(jnp.add, terms))


def _pad_spatial(x: Array, pad: Pair) -> Array:
    return jnp.pad(x, ((0, 0), (pad[0], pad[0]), (pad[1], pad[1]), (0, 0)))


def _convolve_direct(x: Array, kernel: Array, stride: int, pad: Pair) -> Array:
    return lax.conv_general_dilated(
        x,
        kernel,
        (stride, stride),
        [(p, p) for p in pad],
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        precision=get_lax_precision(x.dtype),
    )


def _convolve_patches(x: Array, kernel: Array, bfloat16: bool) -> Array:
    """Compute a convolution whose stride equals its kernel size as one matrix product."""
    size, features = kernel.shape[0], kernel.shape[-1]
    rows, columns = x.shape[1] // size, x.shape[2] // size
    x = x[:, : rows * size, : columns * size]
    x = x.reshape(len(x), rows, size, columns, -1).swapaxes(2, 3)
    x = x.reshape(len(x), rows, columns, -1)
    return matmul(x, kernel.reshape(-1, features), bfloat16)


def _convolve_im2col(x: Array, kernel: Array, stride: int, pad: Pair, bfloat16: bool) -> Array:
    x = _pad_spatial(x, pad)
    for axis in (2, 1):
        x = lax.optimization_barrier(x)
        x = jnp.concatenate(slice_windows(x, axis, kernel.shape[axis - 1], stride), axis=-1)
    return matmul(x, kernel.reshape(x.shape[-1], -1), bfloat16)


def _space_to_depth(x: Array, kernel: Array, stride: int, pad: Pair) -> tuple[Array, Array]:
    """Rewrite a convolution at stride 1 on blocks of pixels. Three channels underuse SIMD."""

    def fold_blocks(a: Array, offset: Pair, blocks: list[int]) -> Array:
        pads = [(offset[i], blocks[i] * stride - offset[i] - a.shape[1 + i], 0) for i in (0, 1)]
        a = lax.pad(a, jnp.zeros((), a.dtype), [(0, 0, 0), *pads, (0, 0, 0)])
        a = a.reshape(-1, blocks[0], stride, blocks[1], stride * a.shape[-1]).swapaxes(2, 3)
        return a.reshape(*a.shape[:3], -1)

    taps = [-(-k // stride) for k in kernel.shape[:2]]
    blocks = [(x.shape[1 + i] + 2 * pad[i] - kernel.shape[i]) // stride + taps[i] for i in (0, 1)]
    folded_kernel = fold_blocks(jnp.moveaxis(kernel, 3, 0), (0, 0), taps)
    return fold_blocks(x, pad, blocks), jnp.moveaxis(folded_kernel, 0, 3)


def _align_channels(x: Array, kernel: Array) -> tuple[Array, Array]:
    """Pad the input channels with zeros to a multiple of 8, as tensor cores require."""
    padding, unpadded = (0, -x.shape[-1] % 8), (0, 0)
    return (
        jnp.pad(x, (unpadded, unpadded, unpadded, padding)),
        jnp.pad(kernel, (unpadded, unpadded, padding, unpadded)),
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3, 4))
def _convolve_with_matmul_gradients(
    x: Array, kernel: Array, stride: int, pad: Pair, bfloat16: bool
) -> Array:
    """XLA's convolution, with the gradients of im2col and a matrix product."""
    return _convolve_direct(x, kernel, stride, pad)


def _forward(
    x: Array, kernel: Array, stride: int, pad: Pair, bfloat16: bool
) -> tuple[Array, tuple[Array, Array]]:
    return _convolve_direct(x, kernel, stride, pad), (x, kernel)


def _backward(
    stride: int, pad: Pair, bfloat16: bool, residuals: tuple[Array, Array], dy: Array
) -> tuple[Array, Array]:
    convolve_im2col = functools.partial(_convolve_im2col, stride=stride, pad=pad, bfloat16=bfloat16)
    dx, dkernel = jax.vjp(convolve_im2col, *residuals)[1](dy)
    return dx, dkernel


_convolve_with_matmul_gradients.defvjp(_forward, _backward)
