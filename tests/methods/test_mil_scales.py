"""Fusions of magnifications, and covariates, on bags of feature files."""

import json

import flax.linen as nn
import h5py
import numpy as np
import pytest

import bach_jax
from bach_jax.config.loading import resolve_settings
from bach_jax.models.bag_ensembles import get_column_scales
from bach_jax.models.fusions import ZMean
from bach_jax.models.mil import TileFusion
from bach_jax.runs.weights import load_variables

pytestmark = pytest.mark.usefixtures("without_page")


@bach_jax.register("fusion", "scale_gains")
class ScaleGains(nn.Module):
    @nn.compact
    def __call__(self, z, *, train):
        return (z * self.param("gains", nn.initializers.ones, (1, z.shape[1], 1))).sum(axis=1)


def write_grid(path, features, tile_size):
    path.parent.mkdir(exist_ok=True)
    corners = np.column_stack(np.divmod(np.arange(len(features)), round(len(features) ** 0.5)))
    with h5py.File(path, "w") as file:
        file.update(features=features.astype("f4"), coords=tile_size * corners)
        file["coords"].attrs.update(patch_size_level0=tile_size)


def test_a_learned_fusion_finds_the_informative_scale_beside_a_covariate(tmp_path):
    """The value depends on the coarse tiles and on age. The fine tiles are noise."""
    rng, rows = np.random.default_rng(0), ["case_id,slide_id,value,age"]
    for index in range(80):
        signal, age = rng.normal(), rng.normal(60, 10)
        write_grid(
            tmp_path / f"20x/s{index}.h5", rng.normal(size=(64, 8)) + rng.normal(size=8), 256
        )
        write_grid(tmp_path / f"5x/s{index}.h5", rng.normal(size=(4, 8)) + 2 * signal, 1024)
        rows.append(f"person{index}x,s{index},{signal + age / 10},{age if index else ''}")
    (tmp_path / "table.csv").write_text("\n".join(rows))
    features = f"{tmp_path / '5x'},{tmp_path / '20x'}"
    settings = {"data.root": tmp_path / "table.csv", "data.features": features, "split.fold": 0}
    settings |= {"task": "regression", "data.target": "value", "data.covariates": "age"}
    settings |= {"model.fusion": "scale_gains", "train.members": 2, "train.learning_rate": 0.005}
    result = bach_jax.train(bach_jax.load_config("mil", settings), tmp_path / "run")

    assert result.metrics["pearson_r"] > 0.9  # either input alone gives 0.71
    fine, coarse = json.loads((result.path / "fold_0/scales.json").read_text())["contributions"]
    assert coarse > 0.9
    assert fine + coarse == pytest.approx(1)
    variables = load_variables(result.path / "fold_0/model.safetensors")
    assert not variables["constants"]["aggregator"]["whitening"]["basis"].any()
    members = variables["params"]["aggregator"].values()
    gains = np.array([x["fusion"]["fusion"]["gains"].ravel() for x in members if "fusion" in x])
    assert len(gains)
    assert (gains[:, 1] > gains[:, 0]).all()

    bach_jax.pack(result.path, tmp_path / "pack")
    evaluated = bach_jax.evaluate(
        tmp_path / "pack", tmp_path / "table.csv", tmp_path / "evaluated", features=features
    )
    tested = result.predictions.set_index("file").value
    actual = evaluated.predictions.set_index("file").value[tested.index]
    np.testing.assert_allclose(actual, tested, atol=1e-3)


@pytest.mark.parametrize(
    ("windows", "expected"), [("separate", [0, 0, 0, 0, 1, 1, 1, 1]), ("dense", [0, 0, 1, 1] * 2)]
)
def test_a_fusion_receives_the_columns_of_each_scale(windows, expected):
    overrides = {"model.windows": windows, "crops.fields_um": (215, 430)}
    scales = get_column_scales(resolve_settings(bach_jax.load_config("mil", overrides)), 8)
    assert scales.tolist() == expected
    fusion = TileFusion(ZMean(), scale_count=2, section_count=1 + (windows == "dense"))
    tiles = np.arange(8.0).reshape(1, 1, 8)
    means = (tiles[..., scales == 0] + tiles[..., scales == 1]) / 2
    np.testing.assert_array_equal(fusion.apply({}, tiles, train=False), means)
