"""Color arithmetic on three separate planes, which XLA vectorizes better than interleaved RGB."""

import functools
from collections.abc import Sequence

import jax
import numpy as np

from bach_jax.stain.tissue import Array

Planes = Sequence[Array]

_DEGREE = 9


def mix_planes(planes: Planes, matrix: Array) -> Planes:
    """Return the planes of `pixels @ matrix`, for `matrix` [3, 3]."""
    a, b, c = planes
    return [a * matrix[0, j] + b * matrix[1, j] + c * matrix[2, j] for j in range(3)]


@functools.cache
def _fit_polynomial(exponent: float, low: float) -> list[float]:
    polynomial = np.polynomial.Chebyshev.interpolate(lambda x: x**exponent, _DEGREE, (low, 1))
    return polynomial.convert(kind=np.polynomial.Polynomial).coef[::-1].tolist()


def approximate_power(plane: Array, exponent: float, low: float) -> Array:
    """Return `plane ** exponent` to within 1e-6, for values from `low` to 1.

    XLA vectorizes polynomials and square roots, but not `pow`, and `exp` with `log` costs more.
    """
    if exponent < 1:  # too steep near zero for a polynomial
        xp = plane.__array_namespace__()
        return approximate_power(xp.sqrt(xp.sqrt(xp.maximum(plane, low))), 4 * exponent, low**0.25)
    return functools.reduce(lambda total, c: total * plane + c, _fit_polynomial(exponent, low))


def materialize_planes(planes: Planes) -> Planes:
    """Prevent XLA from recomputing `planes` in each consumer. An accelerator does that faster."""
    if isinstance(planes[0], np.ndarray):
        return planes
    return jax.lax.platform_dependent(planes, cpu=jax.lax.optimization_barrier, default=lambda x: x)
