"""Scores the training bags with each kind of trained member, for `bag_stacking`."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from bach_jax.core import progress
from bach_jax.inference.bag_reduction import reduce_bag
from bach_jax.methods.bag_sampler import TrainingBag
from bach_jax.methods.bag_size import choose_subset_sizes, draw_subsets, fit_size_bias
from bach_jax.methods.bag_stacking import Candidate
from bach_jax.models.mil import (
    SHARED_SUMMARY,
    BagEnsemble,
    TileSummaries,
    format_member_name,
    get_member_kind,
    get_member_seed,
    interpolate_size_bias,
)
from bach_jax.models.variables import Variables
from bach_jax.ops.precision import Precision, use_precision


def evaluate_members(
    ensemble: BagEnsemble,
    variables: Variables,
    bags: Sequence[TrainingBag],
    strata: np.ndarray,
    max_training_size: int,
    title: str,
) -> tuple[dict[str, Candidate], np.ndarray]:
    """Return the logits of each kind of member on whole `bags`, less the size bias.

    `strata` is [bags]. Also returns the bags' `ReducedBag.distances` [bags, 2].
    """
    is_held_out = np.array([not bag.training_mask.all() for bag in bags])
    bag_sizes = np.array([bag.tile_count for bag in bags])
    subset_sizes, variables = choose_subset_sizes(bag_sizes[is_held_out]), jax.device_put(variables)
    whole, subsets, distances, rng = [], [], [], np.random.default_rng(0)
    with progress.track_task(title, len(bags)) as update:
        for bag in bags:
            summary = reduce_bag(ensemble, variables, bag.slides)
            whole.append(_pool_subsets(ensemble, variables, summary.values, summary.mask[None]))
            if not bag.training_mask.all():
                seed = int(bag.training_mask.argmin())
                masks = draw_subsets(bag.tile_count, subset_sizes, int(is_held_out.sum()), rng)
                masks = np.pad(masks, ((0, 0), (0, 0), (0, summary.mask.size - bag.tile_count)))
                seed_variables = variables | {"params": _select_seed(variables["params"], seed)}
                seed_values = _select_seed(summary.values, seed)
                subsets.append(_pool_subsets(ensemble, seed_variables, seed_values, masks))
            distances.append(summary.distances)
            update(len(distances), "")

    candidates = {}
    for kind in whole[0]:
        by_size = np.array([row[kind] for row in subsets], float)
        size_bias = fit_size_bias(
            by_size, bag_sizes[is_held_out], strata[is_held_out], max_training_size
        )
        bias = np.asarray(interpolate_size_bias(bag_sizes, size_bias))
        candidates[kind] = Candidate(
            by_size[:, -1] - bias[is_held_out],  # the largest subset is the whole bag
            np.concatenate([row[kind] for row in whole], dtype=float) - bias,
            size_bias,
        )
    return candidates, np.array(distances)


def _select_seed(members: Mapping[str, Any], seed: int) -> dict[str, Any]:
    """Give the entries of `seed` the first seed's names, so that all seeds share one compilation.

    `members` are params or summaries, whose keys end with the seed unless all seeds share them.
    """
    return {
        key if key == SHARED_SUMMARY else format_member_name(get_member_kind(key), 0): value
        for key, value in members.items()
        if key == SHARED_SUMMARY or get_member_seed(key) == seed
    }


@functools.partial(jax.jit, static_argnums=0)
def _pool_subsets(
    ensemble: BagEnsemble, variables: Variables, summaries: TileSummaries, masks: Array
) -> dict[str, Array]:
    """`masks` [sizes, permutations, tiles] -> each kind's mean logits [sizes, classes]."""

    def pool(mask: Array) -> Any:
        return ensemble.apply(variables, summaries, mask[None], method="pool_by_kind")

    with use_precision(Precision()):
        logits = jax.lax.map(pool, masks.reshape(-1, masks.shape[2]))
    return {kind: x.reshape(*masks.shape[:2], -1).mean(axis=1) for kind, x in logits.items()}
