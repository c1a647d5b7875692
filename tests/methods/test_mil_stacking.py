"""How `mil` weights its candidates, and which ones it trains."""

import numpy as np
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

import bach_jax
from bach_jax.config.loading import resolve_settings
from bach_jax.methods.bag_stacking import COVARIATES, Candidate, StackingTargets, stack_candidates
from bach_jax.methods.mil_defaults import choose_defaults
from bach_jax.tasks import create_task

SETTINGS = resolve_settings(bach_jax.load_config("mil"))


def test_stacking_agrees_with_logistic_regression_and_drops_noise():
    rng, bag_count = np.random.default_rng(0), 3000
    scores = rng.normal(size=(bag_count, 4))
    labels = np.int32(rng.random(bag_count) < expit(scores @ [2, 0.5, 0, 1] - 1))
    kinds = ("strong", "weak", "noise", COVARIATES)
    candidates = {
        kind: Candidate(*[np.outer(column, [0, 1])] * 2)
        for kind, column in zip(kinds, scores.T, strict=True)
    }
    targets = StackingTargets(labels, np.ones(bag_count, np.float32), np.ones(bag_count, bool))
    stack = stack_candidates(create_task(SETTINGS, ("a", "b")), candidates, targets, True)

    reference = LogisticRegression().fit(scores, labels)
    actual = [stack.coefficients.get(kind, 0) for kind in kinds]
    np.testing.assert_allclose(actual, reference.coef_[0], atol=0.06)
    assert np.diff(stack.bias) == pytest.approx(reference.intercept_, abs=0.06)
    assert sum(metrics["weight"] for metrics in stack.metrics.values()) == pytest.approx(1)


@pytest.mark.parametrize(
    ("bag_count", "tile_count", "batch_size", "has_attention"),
    [(900, 32, 64, False), (120, 32, 10, False), (24, 32, 4, False), (900, 5000, 4, True)],
)
def test_small_bags_get_large_batches_and_no_attention(
    bag_count, tile_count, batch_size, has_attention
):
    defaults = choose_defaults(SETTINGS, [tile_count] * bag_count)
    assert defaults["train.batch_size"] == batch_size
    assert ("gated_attention" in defaults["train.candidates"]) == has_attention
