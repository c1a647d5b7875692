"""Feature files of two magnifications are aligned by their coordinates."""

import h5py
import numpy as np
import pytest

from bach_jax import InputError
from bach_jax.features.bag_dataset import open_bags, read_feature_input

TOOLS = ("embed", "trident", "clam", "stamp")
MPP = 0.2521


def write_tiles(path, corners, size, tool="trident"):
    """Each tile's features are its center in level-0 pixels, and its size."""
    path.parent.mkdir(exist_ok=True)
    features = np.column_stack([corners + size / 2, np.full(len(corners), size)]).astype("f4")
    with h5py.File(path, "w") as file:
        if tool == "stamp":
            file.update(feats=features, coords=corners * MPP)
            file.attrs.update(unit="um", tile_size_um=size * MPP)
            return path
        file.update(features=features, coords=corners)
        if tool != "clam":
            file["coords"].attrs.update(patch_size_level0=size)
        if tool == "embed":
            file["coords"].attrs.update(level0_mpp=MPP)
    return path


def create_grid(count, size, origin=0):
    return np.stack(np.divmod(np.arange(count**2), count), axis=1) * size + origin


def write_pair(directory, name="s", tools=("trident", "trident"), ratio=4, shift=0):
    fine = write_tiles(directory / "20x" / f"{name}.h5", create_grid(16, 256), 256, tools[0])
    corners = create_grid(4, 256 * ratio, shift)
    return fine, write_tiles(directory / "5x" / f"{name}.h5", corners, 256 * ratio, tools[1])


@pytest.mark.parametrize("seed", range(15))
def test_each_tile_gets_the_coarse_tile_that_contains_it_or_else_the_nearest(tmp_path, seed):
    rng = np.random.default_rng(seed)
    tools = [*zip(TOOLS, TOOLS, strict=True), ("embed", "stamp")][seed % 5]
    size, ratio = int(rng.choice([224, 256, 512])), int(rng.integers(2, 5))
    origin = rng.integers(50_000, size=2)
    fine = rng.permutation(create_grid(6 * ratio, size, origin + rng.integers(size, size=2)))
    coarse = rng.permutation(create_grid(6, size * ratio, origin))[:30]
    fine = fine[: int(0.7 * len(fine))]
    paths = [
        write_tiles(tmp_path / "a.h5", fine, size, tools[0]),
        write_tiles(tmp_path / "b.h5", coarse, size * ratio, tools[1]),
    ][:: rng.choice([-1, 1])]

    (bag,), kind = open_bags(paths[:1], [paths[1:]])
    values = bag.read()
    assert (kind.scale_widths, kind.scale_ratios, kind.width) == ([3, 3], [1, ratio], 6)
    np.testing.assert_array_equal(values[:, :2], fine + size / 2)
    offsets = (fine + size / 2)[:, None] - (coarse + size * ratio / 2)
    expected = np.abs(offsets).max(axis=2).min(axis=1)
    np.testing.assert_array_equal(np.abs(values[:, :2] - values[:, 3:5]).max(axis=1), expected)
    assert np.mean(expected <= size * ratio / 2) > 0.6
    rows = rng.integers(len(fine), size=20)
    np.testing.assert_array_equal(bag.read(rows), values[rows])
    np.testing.assert_array_equal(read_feature_input(paths[::-1], kind).rows.read(), values)


def test_sparse_clam_tiles_take_their_size_from_the_other_slides(tmp_path):
    fine, coarse = write_pair(tmp_path, tools=("clam", "clam"))
    _, kind = open_bags([fine], [[coarse]])
    corners = np.array([[0, 0], [2048, 0]])  # the gap is twice the tile size
    write_tiles(coarse, corners, 1024, "clam")
    values = read_feature_input([fine, coarse], kind).rows.read()
    is_inside = (values[:, 1] < 1024) & (values[:, 0] // 1024 % 2 == 0)
    np.testing.assert_array_equal(values[is_inside, 3], values[is_inside, 0] // 1024 * 1024 + 512)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ratio": 1}, "tiles of the same size"),
        ({"shift": 20_000}, "Only 0% of the tiles"),
        ({"tools": ("trident", "stamp")}, "coords in µm.*one tool"),
    ],
)
def test_files_that_cannot_be_aligned_are_rejected(tmp_path, options, message):
    fine, coarse = write_pair(tmp_path, **options)
    with pytest.raises(InputError, match=message):
        open_bags([fine], [[coarse]])[0][0].read()


def test_missing_coords_and_tile_sizes_are_reported(tmp_path):
    fine, coarse = write_pair(tmp_path, tools=("clam", "clam"))
    write_tiles(coarse, np.zeros((1, 2), int), 1024, "clam")
    with pytest.raises(InputError, match="state no tile size"):
        open_bags([fine], [[coarse]])
    with h5py.File(coarse, "a") as file:
        del file["coords"]
    with pytest.raises(InputError, match=r"5x/s\.h5 has no coords"):
        open_bags([fine], [[coarse]])


def test_new_slide_needs_the_magnifications_of_the_run(tmp_path):
    fine, coarse = write_pair(tmp_path)
    _, kind = open_bags([fine], [[coarse]])
    with pytest.raises(InputError, match=r"2 magnifications.*--context"):
        read_feature_input([fine], kind)
    with pytest.raises(InputError, match=r"are as 1 : 8, and .* as 1 : 4"):
        read_feature_input(write_pair(tmp_path, "new", ratio=8), kind)
