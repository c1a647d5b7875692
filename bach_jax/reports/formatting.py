"""Formats numbers, metrics and lists for the pages, the terminal and the methods paragraph."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

# The decimal places of the metrics that are not percentages. None is for those in the target's
# unit, which get three significant digits.
_DECIMAL_PLACES = {
    **dict.fromkeys(("auc", "c_index", "kappa", "linear_kappa"), 3),
    **dict.fromkeys(("pearson_r", "spearman_r", "r_squared"), 3),
    **dict.fromkeys(("mean_absolute_error", "root_mean_squared_error", "median_time")),
    "hazard_ratio": 2,
}


def format_count(count: int, plural: str) -> str:
    """Returns, for example, `1 image` or `1,200 images`."""
    return f"{count:,} {plural.removesuffix('s') if count == 1 else plural}"


def format_class_count(count: int, name: str) -> str:
    """Returns `20 benign`, or `20 of class 3` where two numbers would be adjacent."""
    return f"{count:,} of class {name}" if name[:1].isdigit() else f"{count:,} {name}"


def join_words(items: Iterable[object], conjunction: str = "and") -> str:
    """Returns, for example, `a, b and c`."""
    *first, last = map(str, items)
    return f"{', '.join(first)} {conjunction} {last}" if first else last


def format_percent(value: float | None, signed: bool = False) -> str:
    return "–" if value is None else format_number(100 * value, 1, signed)


def format_number(value: float, decimal_places: int | None = None, signed: bool = False) -> str:
    """By default, shows at least three significant digits."""
    if decimal_places is None:
        decimal_places = max(0, 2 - math.floor(math.log10(abs(value)))) if value else 0
    rounded = round(value, decimal_places) + 0.0  # the addition turns -0.0 into 0.0
    return f"{rounded:{'+' if signed else ''}.{decimal_places}f}".replace("-", "−")


def format_risk(value: float) -> str:
    """Keeps the sign of a risk that rounds to 0, since the sign is the risk group."""
    return f"{value:+.2f}".replace("-", "−")


def format_p_value(value: float) -> str:
    return "p < 0.001" if value < 0.001 else f"p = {value:.3f}"


def get_unit_symbol(key: str) -> str:
    return "" if key in _DECIMAL_PLACES else "%"


def format_value(value: float | None, key: str, signed: bool = False) -> str:
    """Formats a value of the metric `key`: a proportion as a percentage, without the symbol."""
    if value is None or key not in _DECIMAL_PLACES:
        return format_percent(value, signed)
    return format_number(value, _DECIMAL_PLACES[key], signed)


def format_interval(metrics: Mapping[str, Any], key: str, signed: bool = False) -> str:
    bounds = metrics[f"{key}_interval"] or ()
    return " to ".join(format_value(bound, key, signed) for bound in bounds) or "no interval"


def format_metric(metrics: Mapping[str, Any], key: str, percent_sign: str = "%") -> str:
    """Returns, for example, `81.5% (75.0 to 86.2)`."""
    if metrics[key] is None:
        return "undefined"
    unit = get_unit_symbol(key) and percent_sign
    return f"{format_value(metrics[key], key)}{unit} ({format_interval(metrics, key)})"
