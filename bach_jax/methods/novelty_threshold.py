"""Fits a fold's novelty model, with a threshold set on patients that it was not fitted to."""

from collections.abc import Callable, Mapping

import numpy as np

from bach_jax.features.types import Features
from bach_jax.inference.novelty import NoveltyModel

_SPLIT_COUNT = 5
NOVELTY_QUANTILE = 0.98  # the fraction of held-out training samples below the threshold
# The threshold is optimistic where the training samples also fitted the features or their scale.
IN_SAMPLE_MARGIN = 1.25


def fit_novelty_model(
    groups: Mapping[int, str],
    get_features: Callable[[int], Features],
    get_weights: Callable[[int], np.ndarray | None] = lambda _: None,
    margin: float = 1.0,
) -> NoveltyModel | None:
    """Return None for fewer than two groups.

    `groups` maps each sample's index to its patient. `get_weights` returns [windows].
    """
    names, group_indices = np.unique(list(groups.values()), return_inverse=True)
    if len(names) < 2:
        return None
    indices, splits, held_out = np.array(list(groups)), group_indices % _SPLIT_COUNT, []
    for split in np.unique(splits):
        model = NoveltyModel.fit(map(get_features, indices[splits != split]))
        for index in indices[splits == split]:
            held_out.append(np.average(model(get_features(index)), weights=get_weights(index)))
    threshold = margin * float(np.quantile(held_out, NOVELTY_QUANTILE))
    # The threshold is 0 if all features are constant, as in a network with dead units.
    return NoveltyModel.fit(map(get_features, groups)).normalize_by(max(threshold, 1e-6))
