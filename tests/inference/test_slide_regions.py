"""The regions of a slide's map, and the lesion that decides its prediction."""

import numpy as np
import pytest
from scipy import ndimage
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist

from bach_jax.inference.slide_regions import SlideGrid
from bach_jax.io import bach

MAX_GAP_MICRONS = 250


def create_grid(mask, cell_microns=54, max_gap_microns=MAX_GAP_MICRONS, classes=bach.CLASSES):
    """The cells of `mask` have the last class, and the others have the first."""
    windows, cells = np.eye(4)[3 * mask.ravel()], np.argwhere(np.ones_like(mask))
    return SlideGrid(windows, cells, cell_microns, classes, max_gap_microns)


def create_nests(gap_cells):
    """Sixteen nests of 0.026 mm² each, on 29 mm²."""
    mask, period = np.zeros((100, 100), bool), 3 + gap_cells
    mask[: 4 * period, : 4 * period] = np.tile(np.pad(np.ones((3, 3)), (0, gap_cells)), (4, 4))
    return mask


def test_nearby_nests_form_one_lesion_without_the_stroma_between_them():
    mask = create_nests(gap_cells=4)
    region = create_grid(mask).find_deciding_region()
    assert (region.name, region.windows.tolist()) == ("Invasive 1", np.flatnonzero(mask).tolist())
    assert create_grid(create_nests(gap_cells=5)).find_deciding_region() is None
    assert create_grid(mask, max_gap_microns=0).find_deciding_region() is None
    assert len(create_grid(mask, classes="abcd").regions[3]) == 16


@pytest.mark.parametrize("cell_microns", [27, 54, 108, 215])
def test_single_cells_never_join(cell_microns):
    mask = np.indices((40, 40)).sum(axis=0) % 2 == 0
    assert {len(region.windows) for region in create_grid(mask, cell_microns).regions[3]} == {1}


@pytest.mark.parametrize(("cell_count", "cell_microns"), [(60, 54), (185, 54), (47, 215)])
def test_independent_errors_in_a_twentieth_of_the_cells_form_no_lesion(cell_count, cell_microns):
    for seed in range(20):
        mask = np.random.default_rng(seed).random((cell_count, cell_count)) < 0.05
        assert create_grid(mask, cell_microns).find_deciding_region() is None


@pytest.mark.parametrize("seed", range(20))
def test_regions_equal_a_single_linkage_clustering_of_the_nests(seed):
    rng = np.random.default_rng(seed)
    mask, cell_microns = rng.random((20, 30)) < rng.uniform(0.1, 0.3), rng.uniform(40, 300)
    cells, component_ids = np.argwhere(mask), ndimage.label(mask)[0][mask]
    sizes = np.bincount(component_ids)[component_ids]
    is_nest = (sizes > 1) & (sizes * cell_microns**2 >= 10_000)
    is_near = (cdist(cells, cells, "chebyshev") - 1) * cell_microns <= MAX_GAP_MICRONS
    is_linked = (is_near & np.outer(is_nest, is_nest)) | (component_ids == component_ids[:, None])
    count, ids = connected_components(is_linked)
    expected = {tuple(np.flatnonzero(mask)[ids == index]) for index in range(count)}
    assert {tuple(r.windows) for r in create_grid(mask, cell_microns).regions[3]} == expected
