import numpy as np
import pytest

from bach_jax.images.grid import compute_grid_axis


@pytest.mark.parametrize(
    ("edge_mode", "length", "tolerance", "expected"),
    [
        ("drop", 250, 0, [75, 175]),
        ("pad", 250, 0, [25, 125, 225]),
        ("overlap", 250, 0, [50, 125, 200]),
        ("drop", 199, 1, [49.5, 149.5]),
        ("pad", 201, 1, [50.5, 150.5]),
        ("overlap", 202, 2, [50.5, 151.5]),
        *[(edge_mode, 30, 0, [15]) for edge_mode in ("drop", "pad", "overlap")],
    ],
)
def test_edge_mode_decides_how_the_remainder_is_tiled(edge_mode, length, tolerance, expected):
    np.testing.assert_allclose(compute_grid_axis(length, 100, 100, edge_mode, tolerance), expected)
