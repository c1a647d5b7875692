"""3×3 pools on [n, h, w, c], padded as torch pads them."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bach_jax.ops.precision import get_current_precision

Padding = tuple[tuple[int, int], ...]  # before and after each axis


def slice_windows(x: Array, axis: int, size: int, stride: int) -> list[Array]:
    """Return one strided slice of `axis` for each offset in a sliding window of `size`."""
    last = (x.shape[axis] - size) // stride * stride
    return [lax.slice_in_dim(x, i, i + last + 1, stride, axis) for i in range(size)]


def max_pool(x: Array, padding: int = 0) -> Array:
    """Take the maximum of 3×3 windows at stride 2."""
    pads = ((0, 0), (padding, padding), (padding, padding), (0, 0))
    if get_current_precision().bfloat16_activations:
        return _pool_with_argmax(x.astype(jnp.bfloat16), pads, x.shape).astype(x.dtype)
    if not get_current_precision().cpu_kernels:
        return _reduce_windows(x, pads)
    # Tied maxima share the gradient, whereas torch assigns it to the first.
    x = jnp.pad(x, pads, constant_values=-jnp.inf)
    for axis in (1, 2):
        x = functools.reduce(jnp.maximum, slice_windows(x, axis, 3, 2))
        x = lax.optimization_barrier(x)
    return x


def _reduce_windows(x: Array, pads: Padding) -> Array:
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), pads)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _pool_with_argmax(x: Array, pads: Padding, input_shape: tuple[int, ...]) -> Array:
    """A max pool whose gradient is elementwise. On a GPU, XLA's is a slower, atomic scatter."""
    return _reduce_windows(x, pads)


def _pool_forward(x: Array, pads: Padding, input_shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Return each window's maximum, and the row-major index of its first occurrence (0 to 8)."""
    x = jnp.pad(x, pads, constant_values=-jnp.inf)
    taps = [tap for rows in slice_windows(x, 1, 3, 2) for tap in slice_windows(rows, 2, 3, 2)]
    maximum = functools.reduce(jnp.maximum, taps)
    argmax = jnp.zeros(maximum.shape, jnp.int8)
    for index in reversed(range(len(taps))):
        argmax = jnp.where(taps[index] == maximum, index, argmax)
    return lax.optimization_barrier((maximum, argmax))


def _pool_backward(
    pads: Padding, input_shape: tuple[int, ...], argmax: Array, dy: Array
) -> tuple[Array]:
    """Each 2×2 block of the padded input takes gradients from the four windows that overlap it."""
    batch_size, height, width, channel_count = input_shape
    top, left = pads[1][0], pads[2][0]
    row_count, column_count = dy.shape[1] + 1, dy.shape[2] + 1  # of blocks
    # The barriers stop XLA from fusing this into adjacent operations, which would recompute it.
    dy = lax.optimization_barrier(dy)
    tap_indices = np.pad(np.arange(9, dtype=np.int8).reshape(3, 3), (0, 1), constant_values=-1)
    terms = []
    for row, column in itertools.product((0, 1), repeat=2):  # the block's offset in the window
        shift = ((0, 0), (row, 1 - row), (column, 1 - column), (0, 0))
        shifted_argmax, shifted_dy = (jnp.pad(a, shift)[:, :, None, :, None] for a in (argmax, dy))
        block = tap_indices[2 * row : 2 * row + 2, 2 * column : 2 * column + 2]
        terms.append(jnp.where(shifted_argmax == block.reshape(1, 1, 2, 1, 2, 1), shifted_dy, 0))
    dx = functools.reduce(jnp.add, terms)
    dx = dx.reshape(batch_size, 2 * row_count, 2 * column_count, channel_count)
    return (lax.optimization_barrier(dx[:, top : top + height, left : left + width]),)


_pool_with_argmax.defvjp(_pool_forward, _pool_backward)


def avg_pool(x: Array) -> Array:
    """Average 3×3 windows at stride 1, including the zero padding."""
    x = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    for axis in (1, 2):
        x = functools.reduce(jnp.add, slice_windows(x, axis, 3, 1))
    return x / 9
