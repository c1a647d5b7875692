import json

import jax
import numpy as np
import pytest
from sklearn.preprocessing import StandardScaler
from support import mil_parity
from support.common import compute_relative_error

from bach_jax.inference.scoring import get_bucket_size
from bach_jax.models.aggregators import ByteDropout, GatedAttention, MeanAggregator, TopK
from bach_jax.models.heads import LinearHead
from bach_jax.models.mil import PooledMember
from bach_jax.models.whitening import Whitening, fit_whitening


def test_gated_attention_gives_torchmils_logits():
    layers, bags, mask = mil_parity.create_problem()
    params = {"head": {"logits": layers.pop("logits")}, "aggregator": layers}
    model = PooledMember(GatedAttention(), LinearHead(1))
    logits = model.apply({"params": params}, bags, mask, train=False)[:, 0]
    assert (
        compute_relative_error(logits, np.array(json.loads(mil_parity.REFERENCE.read_text())))
        < 1e-5
    )


@pytest.mark.parametrize(
    "aggregator", [MeanAggregator(), GatedAttention(16, 8), TopK(3, reference_bag_size=64)]
)
def test_output_is_invariant_to_padding_and_order(aggregator):
    rng = np.random.default_rng(0)
    counts = np.array([1, 7, 30, 64, 200])
    bags = rng.normal(size=(5, 200, 6)).astype(np.float32)
    mask = np.arange(200) < counts[:, None]
    variables = aggregator.init(jax.random.key(0), bags, mask, train=False)
    apply = jax.jit(lambda *inputs: aggregator.apply(variables, *inputs, train=False))

    padded = np.pad(np.where(mask[:, :, None], bags, 1e6), ((0, 0), (0, 312), (0, 0)))
    order = rng.permutation(512)
    shuffled = apply(padded[:, order], np.pad(mask, ((0, 0), (0, 312)))[:, order])
    assert compute_relative_error(shuffled, np.asarray(apply(bags, mask))) < 1e-5


@pytest.mark.parametrize(("tiles", "k"), [(1, 1), (19, 1), (50, 5), (100, 8), (256, 8), (1024, 32)])
def test_top_k_averages_the_highest_scores(tiles, k):
    bag = np.random.default_rng(tiles).normal(size=(1, tiles, 2)).astype(np.float32)
    variables = {"params": {"detect": {"kernel": np.eye(2, dtype=np.float32)}}}
    pooled = TopK(2, reference_bag_size=256).apply(
        variables, bag, np.ones((1, tiles), bool), train=False
    )
    np.testing.assert_allclose(pooled, np.sort(bag, axis=1)[:, -k:].mean(axis=1), rtol=1e-5)


def test_dropout_zeroes_independent_values_at_its_rate_and_keeps_the_mean():
    dropout, ones = ByteDropout(0.25, deterministic=False), np.ones((4000, 7), np.float32)
    outputs = np.asarray(dropout.apply({}, ones, rngs={"dropout": jax.random.key(0)}))
    np.testing.assert_allclose(np.unique(outputs), [0, 4 / 3])
    np.testing.assert_allclose((outputs == 0).mean(axis=0), 0.25, atol=0.03)
    np.testing.assert_allclose(np.corrcoef(outputs.T), np.eye(7), atol=0.06)


def test_a_whitened_kernel_equals_whitening_the_tiles():
    rng = np.random.default_rng(0)
    tiles, kernel = rng.normal(size=(1, 200, 12)).cumsum(axis=2), rng.normal(size=(12, 3))
    whitening = Whitening().bind({"constants": fit_whitening(tiles[0], 10)})
    standardized, whitened = whitening(tiles)
    actual = standardized @ whitening.whiten_kernel(kernel)
    assert compute_relative_error(actual, np.asarray(whitened @ kernel)) < 1e-5


def test_bags_have_few_lengths_and_long_ones_little_padding():
    counts = np.arange(1, 100_000)
    lengths = np.array([get_bucket_size(int(count)) for count in counts])
    assert len(set(lengths)) <= 30
    assert (lengths >= counts).all()
    assert (lengths / counts)[2048:].max() <= 1.25


def test_whitening_attenuates_the_leading_component():
    rng = np.random.default_rng(0)
    tiles = 100 + 5 * (rng.normal(size=(2000, 300)) + 3 * rng.normal(size=(2000, 1)))
    constants, scaler = fit_whitening(tiles, 10), StandardScaler().fit(tiles)
    standardized, whitened = np.asarray(Whitening().apply({"constants": constants}, tiles[None]))[
        :, 0
    ]
    # The constants are rounded, by at most half a step.
    assert np.abs(np.log2(constants["spread"] / scaler.scale_)).max() <= 1 / 8
    assert (np.abs(constants["mean"] - scaler.mean_) <= constants["spread"] / 4).all()
    scaler.mean_, scaler.scale_ = constants["mean"], constants["spread"]
    np.testing.assert_allclose(standardized, scaler.transform(tiles), atol=1e-4)
    assert whitened.var(axis=0).mean() == pytest.approx(1, abs=1e-3)
    variances = np.linalg.eigvalsh(np.cov(whitened.T))
    # A variance of 270, beside others that sum to 30, shrinks to 270 × 10.1 / 280.
    assert variances[-1] / variances.sum() == pytest.approx(9.74 / (9.74 + 30), abs=0.01)
