"""Pools a bag with each fold's aggregator, and attributes the result to the bag's tiles."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bach_jax.inference.bag_reduction import ReducedBag, reduce_bag
from bach_jax.inference.scores import Scores
from bach_jax.inference.scoring import compute_probabilities, pad_bag
from bach_jax.models.classifier import Classifier
from bach_jax.models.mil import BagEnsemble
from bach_jax.models.variables import Variables
from bach_jax.ops.precision import Precision, use_precision


def pool_bag(
    model: Classifier,
    heads: Sequence[Variables],
    values: Sequence[Any],
    scores: Sequence[Sequence[Scores]],
    offsets: Sequence[np.ndarray] = (),
) -> list[list[Scores]]:
    """Add `bag`, and any `evidence` and `novelty`, to `scores` [slides][folds].

    `values` [slides][encoders] are features [windows, width], in memory or on disk. There is one
    encoder for each fold, or one that all folds share. `offsets` [folds][classes] are the logits of
    the bag's covariates.
    """
    outputs = [
        _pool_fold(
            model,
            head,
            [slide[index % len(slide)] for slide in values],
            offsets[index] if offsets else 0.0,
        )
        for index, head in enumerate(heads)
    ]
    predicted = np.mean([probabilities for probabilities, _, _ in outputs], axis=0).argmax()
    boundaries = np.cumsum([len(folds[0].windows) for folds in scores])[:-1]

    pooled = [list(folds) for folds in scores]
    for index, (probabilities, attributions, novelty) in enumerate(outputs):
        evidence: Sequence = [None] * len(pooled)
        if attributions is not None:
            evidence = np.split(_normalize_attributions(attributions[predicted]), boundaries)
        for folds, slide_evidence in zip(pooled, evidence, strict=True):
            fold = folds[index]._replace(bag=probabilities, evidence=slide_evidence, weights=None)
            if novelty is not None:
                fold = fold._replace(novelty=np.full(len(fold.windows), novelty, np.float32))
            folds[index] = fold
    return pooled


def _pool_fold(
    model: Classifier, head: Variables, slides: Sequence[Any], offset: np.ndarray | float
) -> tuple[np.ndarray, np.ndarray | None, float | None]:
    """Return probabilities [classes], attributions [classes, tiles] and the bag's novelty."""
    if not isinstance(model.aggregator, BagEnsemble):
        probabilities = compute_probabilities(model, head, *pad_bag(np.concatenate(slides)))
        return np.asarray(probabilities)[0], None, None
    variables = {name: head[name]["aggregator"] for name in ("params", "constants")}
    bag = reduce_bag(model.aggregator, variables, slides, with_tangents=True)
    probabilities, attributions = jax.device_get(
        _attribute_bag(model.aggregator, variables, bag, offset)
    )
    limits = variables["constants"].get("distance_limits")  # formats 1 to 4 have none
    novelty = None if limits is None else float(np.max(bag.distances / np.asarray(limits)))
    return probabilities, attributions[:, bag.mask[0]], novelty


def _normalize_attributions(attributions: np.ndarray) -> np.ndarray:
    """If none is positive, the prediction is negative: return the tiles that oppose it most."""
    evidence = np.maximum(attributions, 0) if (attributions > 0).any() else -attributions
    return evidence / max(evidence.sum(), 1e-30)


@functools.partial(jax.jit, static_argnums=0)
def _attribute_bag(
    ensemble: BagEnsemble, variables: Variables, bag: ReducedBag, offset: Array | float
) -> tuple[Array, Array]:
    """Return probabilities [classes], and gradient × input [classes, tiles] of centered logits.

    Under mean and top-k pooling, the latter sum exactly to the logits.
    """

    def compute_logits(gates: Array) -> Array:
        summaries = jax.tree.map(
            lambda value, tangent: value + gates[None, :, None] * tangent, bag.values, bag.tangents
        )
        with use_precision(Precision()):
            outputs = ensemble.apply(variables, summaries, bag.mask, method="pool_tiles")
        logits = jnp.asarray(outputs)[0]
        return logits - logits.mean()

    logits, pull_back = jax.vjp(compute_logits, jnp.zeros(bag.mask.shape[1]))
    return jax.nn.softmax(logits + offset), jax.vmap(pull_back)(jnp.eye(len(logits)))[0]
