"""Measures what the number of tiles alone adds to a bag's logits, so that it can be subtracted.

The best of 1,000 tiles of noise outscores the best of 100. Random subsets of one bag differ in
nothing but their size, so they show this growth for any aggregator and any features.
"""

import numpy as np

_SIZE_COUNT = 12
_TOTAL_PERMUTATION_COUNT, _PERMUTATION_LIMITS = 1000, (2, 12)  # of all bags, and of each
_SMALLEST_SIZE = 10  # unless a training bag is smaller. Single tiles then keep a bag's threshold.
_OTHER_CLASS_WEIGHT, _MAX_SLOPE_RATIO = 0.02, 2


def choose_subset_sizes(bag_sizes: np.ndarray) -> np.ndarray:
    """Return [sizes], ascending from 1 to the largest of `bag_sizes`."""
    sizes = np.geomspace(1, max(bag_sizes.max(), 2), _SIZE_COUNT).round().astype(int)
    typical_sizes = np.quantile(bag_sizes, [0, 0.25, 0.5, 0.75], method="lower")
    return np.unique([*sizes, *typical_sizes, min(bag_sizes.min(), _SMALLEST_SIZE)])


def draw_subsets(
    tile_count: int, sizes: np.ndarray, bag_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return masks [sizes, permutations, tiles]. They are nested, so errors do not accumulate."""
    count = np.clip(_TOTAL_PERMUTATION_COUNT // bag_count, *_PERMUTATION_LIMITS)
    ranks = np.stack([rng.permutation(tile_count) for _ in range(count)])
    return ranks[None] < sizes[:, None, None]


def fit_size_bias(
    logits: np.ndarray, bag_sizes: np.ndarray, labels: np.ndarray, max_training_size: int
) -> dict[str, np.ndarray]:
    """Fit the table of `interpolate_size_bias` to the subsets' logits [bags, sizes, classes].

    `bag_sizes` and the strata `labels` are [bags]. `max_training_size` is train.bag_size.
    """
    sizes = choose_subset_sizes(bag_sizes)
    growth = np.diff(logits - logits.mean(axis=2, keepdims=True), axis=1)
    subset_sizes = np.minimum(sizes[None], bag_sizes[:, None])
    log_subset_sizes, log_sizes = np.log(subset_sizes), np.log(sizes)
    log_steps = np.diff(log_subset_sizes, axis=1)

    # A larger subset of a positive bag more often holds its lesion, which is evidence and not
    # bias. So the class that grows least decides, at the sizes that its bags reach.
    def compute_slope(label: int) -> float:
        total_growth = np.linalg.norm(growth[labels == label].sum(axis=(0, 1)))
        return float(total_growth / max(log_steps[labels == label].sum(), 1e-9))

    reference = min(np.unique(labels), key=compute_slope)
    weights = np.where(labels == reference, 1, _OTHER_CLASS_WEIGHT)
    slopes = np.tensordot(weights, growth, 1) / np.maximum(weights @ log_steps, 1e-9)[:, None]
    steps = slopes * np.diff(log_sizes)[:, None]
    # Larger sizes rely on the other classes. Growth far above the reference slope is a lesion.
    if (is_beyond := sizes[:-1] >= bag_sizes[labels == reference].max()).any():
        log_span = np.diff(log_sizes)[is_beyond].sum()
        limit = max(_MAX_SLOPE_RATIO * compute_slope(reference) * log_span, 1e-9)
        total_growth = float(np.linalg.norm(steps[is_beyond].sum(axis=0)))
        steps[is_beyond] /= max(total_growth / limit, 1)
    bias = np.cumulative_sum(steps, axis=0, include_initial=True)

    if sizes[-1] < max_training_size:  # beyond it, top-k pooling keeps a fixed fraction
        extrapolated = bias[-1] * np.log(max_training_size) / log_sizes[-1]
        bias = np.vstack([bias, extrapolated])
        sizes = np.append(sizes, max_training_size)
    bias -= bias[np.searchsorted(sizes, np.median(bag_sizes))]
    is_kept = sizes >= min(bag_sizes.min(), _SMALLEST_SIZE)
    return {"sizes": sizes[is_kept].astype(np.float32), "logits": bias[is_kept].astype(np.float32)}
