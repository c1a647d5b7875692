"""Winograd's convolution (Lavin and Gray 2016), at stride 1.

Each 4×4 output tile takes 36 multiplications instead of 144 (64 instead of 400 for 5×5, and 10
instead of 28 for a 1×4 tile of 1×7), all in one batched matrix product. The rounding error is a few
times that of a direct convolution.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Pair = tuple[int, int]

# Interpolation points by kernel size. Magnitudes near 1 keep the transforms well conditioned.
_POINTS = {
    1: (),
    3: (0, 0.625, -0.625, 1.5, -1.5),
    5: (0, 1, -1, 2, -2, 0.5, -0.5),
    7: (0, 0.375, -0.375, 0.75, -0.75, 1.25, -1.25, 2, -2),
}
KERNEL_SHAPES = ((3, 3), (5, 5), (1, 3), (3, 1), (1, 7), (7, 1))


class TransformedKernel(NamedTuple):
    """A kernel at the interpolation points."""

    values: Array  # [points down, points across, in, out]


def _get_tile_size(taps: int) -> int:
    return 1 if taps == 1 else 4


def _create_evaluation_matrix(taps: int, terms: int) -> np.ndarray:
    """[points, terms]: evaluates a polynomial at the points and at infinity."""
    return np.vstack([np.vander(_POINTS[taps], terms, increasing=True), np.eye(terms)[-1]])


def _combine_linearly(matrix: np.ndarray, parts: Sequence[Array], axis: int = 0) -> Array:
    """Compute `matrix @ parts` elementwise, so that XLA fuses the slicing and skips the zeros."""
    if matrix.size == 1:
        return jnp.expand_dims(parts[0], axis)
    rows = [
        functools.reduce(
            jnp.add, [float(m) * part for m, part in zip(row, parts, strict=True) if abs(m) > 1e-9]
        )
        for row in matrix
    ]
    # Without the barrier, XLA recomputes this transform for every row of the next one.
    return lax.optimization_barrier(jnp.stack(rows, axis))


def _transform_input(
    x: Array, matrices: Sequence[np.ndarray], tiles: Sequence[int], pad: Pair, size: Sequence[int]
) -> Array:
    """[n, h, w, c] -> [points, n × tiles, c], for the tiles that cover a map of `size`."""
    last_starts = [(length - 1) // tile * tile for length, tile in zip(size, tiles, strict=True)]
    spans = [matrix.shape[1] for matrix in matrices]
    margins = [(pad[i], last_starts[i] + spans[i] - pad[i] - x.shape[1 + i]) for i in (0, 1)]
    x = lax.optimization_barrier(jnp.pad(x, ((0, 0), *margins, (0, 0))))
    for i in (1, 0):  # the first transform adds a leading axis, so both slice axis 2
        parts = [
            lax.slice_in_dim(x, j, j + last_starts[i] + 1, tiles[i], 2) for j in range(spans[i])
        ]
        x = _combine_linearly(matrices[i], parts)
    return x.reshape(x.shape[0] * x.shape[1], -1, x.shape[-1])


def _create_kernel_matrix(shape: Sequence[int]) -> np.ndarray:
    """[points, taps], over both axes."""
    return np.kron(*(_create_evaluation_matrix(taps, taps) for taps in shape)).astype(np.float32)


def transform_kernel(kernel: Array) -> TransformedKernel:
    *shape, inputs, outputs = kernel.shape
    values = _create_kernel_matrix(shape) @ kernel.reshape(-1, inputs * outputs)
    return TransformedKernel(values.reshape(*(len(_POINTS[n]) + 1 for n in shape), inputs, outputs))


def correlate(x: Array, kernel: TransformedKernel, pad: Pair) -> tuple[Array, Array]:
    """Return the output [n, h', w', out], and the transformed input [points, n × tiles, in]."""
    *points, inputs, outputs = kernel.values.shape
    tiles = [_get_tile_size(count) for count in points]
    shape = [count - tile + 1 for count, tile in zip(points, tiles, strict=True)]
    height, width = (x.shape[1 + i] + 2 * pad[i] - shape[i] + 1 for i in (0, 1))
    rows, columns = -(-height // tiles[0]), -(-width // tiles[1])

    matrices = [np.linalg.inv(_create_evaluation_matrix(shape[i], points[i])).T for i in (0, 1)]
    x = _transform_input(x, matrices, tiles, pad, (height, width))
    y = (x @ kernel.values.reshape(-1, inputs, outputs)).reshape(*points, -1, columns, outputs)

    for i in (0, 1):  # to [n × rows, tile, columns, tile, out]
        y = _combine_linearly(_create_evaluation_matrix(shape[i], tiles[i]).T, list(y), axis=2 + i)
    return y.reshape(-1, rows * tiles[0], columns * tiles[1], outputs)[:, :height, :width], x


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def convolve(x: Array, kernel: Array, pad: Pair) -> Array:
    """[n, h, w, in] with [kh, kw, in, out] -> [n, h', w', out], in float32."""
    return correlate(x, transform_kernel(kernel), pad)[0]


def _forward(x: Array, kernel: Array, pad: Pair) -> tuple[Array, tuple[Array, Array]]:
    return convolve(x, kernel, pad), (x, kernel)


def _backward(pad: Pair, residuals: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    # dx is itself a convolution, of dy with the reversed kernel. Taking the kernel's gradient
    # from that same convolution lets both share one transform of dy.
    x, kernel = residuals
    shape, reversed_kernel = kernel.shape[:2], transform_kernel(kernel[::-1, ::-1].swapaxes(2, 3))
    dx, dy_points = correlate(dy, reversed_kernel, (shape[0] - 1 - pad[0], shape[1] - 1 - pad[1]))
    matrices = [_create_evaluation_matrix(taps, _get_tile_size(taps)) for taps in shape]
    x_points = _transform_input(x, matrices, list(map(_get_tile_size, shape)), (0, 0), x.shape[1:3])
    at_points = jnp.einsum("pti,pto->pio", x_points, dy_points)
    dkernel = _create_kernel_matrix(shape).T[::-1] @ at_points.reshape(len(at_points), -1)
    return dx, dkernel.reshape(kernel.shape)


convolve.defvjp(_forward, _backward)
