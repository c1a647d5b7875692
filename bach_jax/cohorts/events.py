"""Reads which patients of a survival cohort had the event, and never guesses the coding."""

import re
from collections.abc import Sequence

from bach_jax.cohorts.labels import normalize_label
from bach_jax.cohorts.options import ClinicalOptions
from bach_jax.core.errors import InputError, format_names
from bach_jax.io.table import Table
from bach_jax.io.table_cells import BOOLEANS
from bach_jax.io.table_columns import get_column_key, require_column

# The patterns match the result of `get_column_key`. A column may use only one kind of event, since
# a recurrence is an event for one endpoint and not for another.
_EVENT_WORDS = (
    "dead|deceased|died|death|expired",
    "recurred(progressed)?|recurrence|relapsed?|progressed|progression",
    "event",
)
_CENSORED_WORDS = (
    "alive|living|censor(ed)?|(disease|event|progression|recurrence|relapse)free"
    "|no(event|progression|recurrence|relapse)|notrecurred"
)
_NUMBERED_WORD = re.compile(r"([01])\s*:\s*(\D.*)")  # cBioPortal's 1:DECEASED. Its 1 is the event.
# The names of columns whose 1 means no event, and of those whose 1 means an event.
_CENSORED_NAME = re.compile(r"(?<!un)(?<!not)censor|^cnsr$|^(is)?(alive|living|survived|survivor)")
_EVENT_NAME = re.compile(
    r"^(is|has|had)?(dead|died|deceased|death|recurrence|recurred|relapsed?|progress(ed|ion))$"
    r"|(?<!no)event(observed|occurred|indicator|flag|status)?$|^(os|dss|dfs|dfi|pfs|pfi|rfs)(status)?$"
)
_STATUS_NAME = re.compile(r"status|event|censor|dead|died|death|alive|^(os|dss|dfi|pfi)$")


def read_events(table: Table, options: ClinicalOptions) -> tuple[str, list[bool | None]]:
    """Return the column's name, and whether each row had the event. None is a missing value."""
    if not (requested := options.event or options.censored):
        names = [x for x in table.extra_columns if _STATUS_NAME.search(get_column_key(x))]
        raise InputError(
            "task=survival needs each patient's status. Set data.event to the column that is 1 "
            "for an event, or data.censored to the one that is 1 for none. The unused "
            f"columns are: {format_names(names or table.extra_columns, 12) or 'none'}."
        )
    setting = "data.event" if options.event else "data.censored"
    name = require_column(setting, requested, table.extra_columns, table.description)
    cells = [row.extra_cells[name] for row in table.rows]
    values = list(dict.fromkeys(filter(None, cells)))
    events = {value: _parse_event(value, bool(options.event)) for value in values}
    prefix = f"{setting}={requested}, and this column of {table.description} has the values"
    if None in events.values() or _count_event_kinds(values) > 1:
        raise InputError(
            f"{prefix} {format_names(values, 10)}, which do not state unambiguously who had the "
            "event. Recode it as 1 for an event and 0 for none, and set data.event to it."
        )
    if any(normalize_label(value) in BOOLEANS for value in values):
        _check_name(name, bool(options.event))
    if options.censored and any(map(_NUMBERED_WORD.fullmatch, values)):
        raise InputError(
            f"{prefix} {format_names(values)}, whose 1 is an event. Set data.event to it instead."
        )
    return name, [events.get(cell) for cell in cells]


def _parse_event(value: str, is_event_column: bool) -> bool | None:
    if (flag := BOOLEANS.get(normalize_label(value))) is not None:
        return flag == is_event_column
    if match := _NUMBERED_WORD.fullmatch(value):
        is_event = match[1] == "1"
        return is_event if _parse_word(match[2]) in (None, is_event) else None
    return _parse_word(value)


def _parse_word(value: str) -> bool | None:
    key = get_column_key(value)
    if re.fullmatch(_CENSORED_WORDS, key):
        return False
    return True if re.fullmatch("|".join(_EVENT_WORDS), key) else None


def _count_event_kinds(values: Sequence[str]) -> int:
    keys = list(map(get_column_key, values))
    return sum(any(re.fullmatch(pattern, key) for key in keys) for pattern in _EVENT_WORDS)


def _check_name(name: str, is_event_column: bool) -> None:
    """Raise if the column's name contradicts the setting, which would invert every figure."""
    key = get_column_key(name)
    implies_censoring = bool(_CENSORED_NAME.search(key))
    if is_event_column and implies_censoring:
        raise InputError(
            f"data.event={name} says that 1 is an event, but a column of this name is usually 1 "
            f"for no event. Set data.censored={name} instead. If its 1 is an event, rename it."
        )
    if not is_event_column and not implies_censoring and _EVENT_NAME.search(key):
        raise InputError(
            f"data.censored={name} says that 1 is no event, but a column of this name is usually "
            f"1 for an event. Set data.event={name} instead. If its 1 is no event, rename it."
        )
