"""Writes tests/references/survival.json, with lifelines and scikit-survival installed.

Their latest releases need an older pandas and scikit-learn than the package, so the tests compare
with stored outputs. Run this file in an environment of its own.
"""

import json
from importlib import metadata
from pathlib import Path

import numpy as np

REFERENCE_PATH = Path(__file__).parents[1] / "references" / "survival.json"


def draw_outcomes(count, seed, effect=1.0):
    """Return times, events and risks, with many ties in both the times and the risks."""
    rng = np.random.default_rng(seed)
    risks = rng.normal(size=count).round(1)
    event_times = np.ceil(rng.exponential(10 * np.exp(-effect * risks)))
    censoring_times = np.ceil(rng.uniform(0, 25, count))
    return np.minimum(event_times, censoring_times), event_times <= censoring_times, risks


def compute_references(times, events, risks):
    import lifelines
    import pandas as pd
    from sksurv.metrics import concordance_index_censored

    is_high = risks > 0
    table = pd.DataFrame({"time": times, "event": events, "high": is_high})
    cox = lifelines.CoxPHFitter().fit(table, "time", "event", fit_options={"precision": 1e-12})
    test = lifelines.statistics.logrank_test(
        times[is_high], times[~is_high], events[is_high], events[~is_high]
    )
    curve = lifelines.KaplanMeierFitter().fit(times[is_high], events[is_high])
    hazard = lifelines.NelsonAalenFitter(nelson_aalen_smoothing=False).fit(times, events)
    median_limits = lifelines.utils.median_survival_times(curve.confidence_interval_)
    return {
        "versions": {name: metadata.version(name) for name in ("lifelines", "scikit-survival")},
        "c_index": [
            lifelines.utils.concordance_index(times, -risks, events),
            concordance_index_censored(events, times, risks)[0],
        ],
        "hazard_ratio": cox.hazard_ratios_["high"],
        "hazard_ratio_interval": np.exp(cox.confidence_intervals_.loc["high"]).tolist(),
        "log_rank_statistic": test.test_statistic,
        "log_rank_p": test.p_value,
        "median_times": [curve.median_survival_time_, *median_limits.to_numpy()[0]],
        "curve": np.column_stack(
            [curve.timeline, curve.survival_function_, curve.confidence_interval_]
        ).tolist(),
        "cumulative_hazard": hazard.predict(times[:10]).tolist(),
    }


if __name__ == "__main__":
    REFERENCE_PATH.write_text(json.dumps(compute_references(*draw_outcomes(120, seed=0))) + "\n")
