"""Cached features and compiled code follow an edit to a helper of a registered component."""

import linecache
import sys
import types

import flax.linen as nn
import jax
import numpy as np
import pytest
from support.common import create_quick_config

import bach_jax
from bach_jax.config import registry
from bach_jax.config.loading import resolve_settings
from bach_jax.features.batching import BatchedProgram

COMPONENT_CELL = """
import bach_jax, flax.linen as nn, jax, numpy as np
KEY, TABLE, OPTIONS = jax.random.key(0), np.arange(5000), {"gain": 1}

class Inner(nn.Module):
    def __call__(self, x):
        return helper(x) * OPTIONS["gain"]

@jax.jit
def helper(x):
    return [leaf(x) for _ in range(1)][0] + TABLE[2500] + jax.random.normal(KEY)

def leaf(x):
    return x + 1

@bach_jax.register("encoder", "notebook_encoder")
class Encoder(nn.Module):
    @nn.compact
    def __call__(self, x, *, train):
        return Inner()(x)
"""


@pytest.fixture(autouse=True)
def restore_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})


@pytest.mark.parametrize(
    ("cell", "is_edit"),
    [
        ("def leaf(x): return x + 2", True),
        ("TABLE[2500] = 0", True),
        ("OPTIONS['gain'] = 2", True),
        ("KEY = jax.random.key(1)", True),
        ("\n\ndef leaf(x): return x + 1  # a comment", False),
        ("unrelated = Encoder().init(KEY, np.ones(3), train=False)", False),
        (COMPONENT_CELL, False),
    ],
)
def test_a_components_hash_covers_what_it_reads_from_other_cells(monkeypatch, cell, is_edit):
    def run_cell(source):
        monkeypatch.setitem(linecache.cache, "cell", (0, None, source.splitlines(True), "cell"))
        exec(compile(source, "cell", "exec"), vars(notebook))
        return registry.get_code_hashes(settings)

    monkeypatch.setitem(sys.modules, "__main__", notebook := types.ModuleType("__main__"))
    settings = resolve_settings(bach_jax.load_config("demo")).replace(
        {"model.backbone": "notebook_encoder"}
    )
    assert (run_cell(COMPONENT_CELL) != run_cell(cell)) == is_edit


def test_features_are_encoded_again_only_when_the_traced_program_changes(
    cohort, tmp_path, monkeypatch, without_page
):
    def train_probabilities(name):
        changes = {"model__backbone": "masked", "model__frozen": "all", "split__fold": 0}
        results = bach_jax.train(create_quick_config(cohort, **changes), tmp_path / name)
        return results.predictions.filter(regex="^p_").to_numpy()

    helpers = {"mask": np.ones((64, 64, 3), np.float32)}

    @bach_jax.register("encoder", "masked")
    class Masked(nn.Module):
        def __call__(self, x, *, train):
            return jax.jit(lambda y: abs(y) * np.resize(helpers["mask"], (1, *y.shape[1:])))(x)

    original = train_probabilities("original")
    with monkeypatch.context() as patch:
        patch.delattr(BatchedProgram, "run")
        np.testing.assert_array_equal(train_probabilities("repeated"), original)
    helpers["mask"] = helpers["mask"] * np.float32([1, 0, 0])
    assert np.abs(train_probabilities("edited") - original).max() > 1e-3
