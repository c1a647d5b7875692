"""The paired difference between two runs' accuracies, with a 95% confidence interval.

The interval is Tango's (1998) score interval. Clustering in patients enters as it does for a single
proportion, through Korn and Graubard's effective sample size.
"""

from collections.abc import Sequence

import numpy as np

from bach_jax.stats.intervals import (
    EPSILON,
    NORMAL_QUANTILE,
    compute_class_weights,
    estimate_proportion,
    find_root,
)


def estimate_paired_difference(
    gain: np.ndarray, labels: np.ndarray, groups: Sequence[str]
) -> dict[str, float | list[float] | None]:
    """In accuracy and balanced accuracy. `gain` [images] is one run's hits minus the other's.

    Hits that are averaged over seeds give a `gain` anywhere from -1 to 1.
    """
    names, patients = np.unique(groups, return_inverse=True)
    totals = np.ones(len(gain))
    figures: dict[str, float | list[float] | None] = {}
    weightings = {"accuracy": totals, "balanced_accuracy": compute_class_weights(labels)}
    for name, weights in weightings.items():
        wins = estimate_proportion(gain.clip(min=0), totals, patients, weights)
        losses = estimate_proportion((-gain).clip(min=0), totals, patients, weights)
        assert wins and losses
        figures[name] = difference = wins.value - losses.value
        size = wins.compute_effective_size(
            wins.value + losses.value - difference**2, wins.influences - losses.influences
        )
        limits = [_find_score_limit(wins.value, losses.value, size, bound) for bound in (-1, 1)]
        figures[f"{name}_interval"] = limits if len(names) > 1 else None
    return figures


def _find_score_limit(win_rate: float, loss_rate: float, size: float, bound: int) -> float:
    """Tango's limit between the observed difference and `bound`, for `size` independent pairs."""
    observed = win_rate - loss_rate
    if abs(observed - bound) < 2 * EPSILON:
        return float(bound)

    def compute_excess(difference: float) -> float:
        # The maximum-likelihood loss rate, given `difference`, is the root of a quadratic.
        linear = (2 - observed) * difference - win_rate - loss_rate
        discriminant = linear**2 + 8 * loss_rate * difference * (1 - difference)
        fitted_loss_rate = (np.sqrt(max(discriminant, 0)) - linear) / 4
        variance = max(2 * fitted_loss_rate + difference * (1 - difference), 0) / size
        return abs(difference - observed) - NORMAL_QUANTILE * np.sqrt(variance)

    # With no discordant pair the variance is 0 at `observed`, which is then a spurious root.
    return find_root(compute_excess, observed + bound * EPSILON, bound)
