"""Validates the targets of regression and survival, whose labels are numbers."""

import collections
from collections.abc import Sequence

from bach_jax.cohorts.events import read_events
from bach_jax.cohorts.options import ReadOptions
from bach_jax.cohorts.samples import Sample
from bach_jax.core.errors import InputError, format_list, format_names
from bach_jax.io.table import Row, Table
from bach_jax.io.table_columns import find_column
from bach_jax.io.table_numbers import normalize_numbers, parse_number

_MIN_MISSING_COUNT = 3  # fewer rows without a time show no pattern


def attach_events(table: Table, options: ReadOptions) -> Table:
    """Move the status from its column to `Row.event`.

    `data.target` may name two columns, as GDC needs: the time of the event and that of censoring.
    """
    event_column, events = read_events(table, options.clinical)
    rows = [row._replace(event=event) for row, event in zip(table.rows, events, strict=True)]
    time_columns = [find_column(x, table.extra_columns) for x in (options.target or "").split(",")]
    match time_columns:
        case [str(event_time), str(censoring_time)]:
            rows = [
                row._replace(label=row.extra_cells[event_time if row.event else censoring_time])
                for row in rows
            ]
            table = table._replace(column_names=table.column_names | {"label": str(options.target)})
    names = [name for name in table.extra_columns if name not in (event_column, *time_columns)]
    rows = [row._replace(extra_cells={x: row.extra_cells[x] for x in names}) for row in rows]
    return table._replace(rows=rows, extra_columns=names)


def normalize_outcomes(table: Table, options: ReadOptions) -> list[Row]:
    """Return the rows with their labels as numbers. A row without a status has no label."""
    task, column_name = options.clinical.task, options.target or table.column_names.get("label")
    description = f"The column {column_name} of {table.description}"
    labels = [row.label if row.label != "-" else "" for row in table.rows]
    labels = normalize_numbers(labels, description)
    rows = [row._replace(label=label) for row, label in zip(table.rows, labels, strict=True)]
    if invalid := [row for row in rows if row.label and parse_number(row.label) is None]:
        raise InputError(
            f"{description} must have numbers for task={task}. Set data.target (--target for "
            f"evaluate) to the column of {'times' if task == 'survival' else 'values'}, or correct "
            f"or empty these cells:{_format_rows(invalid)}"
        )
    if task != "survival":
        return rows
    if negative := [row for row in rows if row.label.startswith("-")]:
        raise InputError(
            f"{description} has negative survival times. Correct them, or empty these cells to "
            f"leave the patients out:{_format_rows(negative)}"
        )
    _check_missing_times(rows, description)
    return [row._replace(label="") if row.event is None else row for row in rows]


def _format_rows(rows: Sequence[Row]) -> str:
    return format_list((f"{row.path}: {row.label}" for row in rows), 10)


def _check_missing_times(rows: Sequence[Row], description: str) -> None:
    """Raise if leaving out the rows without a time would remove most of one status."""
    counts = collections.Counter((row.event, bool(row.label)) for row in rows)
    for event in (True, False):
        missing_count, present_count = counts[event, False], counts[event, True]
        is_mostly_missing = missing_count >= _MIN_MISSING_COUNT and missing_count > present_count
        if is_mostly_missing and counts[not event, True] > counts[not event, False]:
            raise InputError(
                f"{description} is empty in {missing_count} of the {missing_count + present_count} "
                f"rows {'with' if event else 'without'} an event, so leaving them out would bias "
                "every figure. Set data.target to the time of the event and the time of the last "
                "follow-up, in this order, as in days_to_death,days_to_last_follow_up."
            )


def check_outcomes(samples: Sequence[Sample], task: str, description: str) -> None:
    """Raise if annotations gave a label that is no number, or a patient has two outcomes."""
    if labels := {sample.label for sample in samples if parse_number(sample.label) is None}:
        raise InputError(
            f"The annotations in {description} are labeled {format_names(labels)}, and task={task} "
            f"needs numbers. Set data.labels (--labels for evaluate) to '{min(labels)}=*' to give "
            "those regions their slide's value."
        )
    outcomes = collections.defaultdict(set)
    for sample in samples if task == "survival" else ():
        status = "an event" if sample.event else "censored"
        outcomes[sample.patient or sample.file].add(f"{status} at {sample.label}")
    if lines := [f"{patient}: {format_names(x)}" for patient, x in outcomes.items() if len(x) > 1]:
        raise InputError(
            f"These patients of {description} have two survival outcomes. Give all the slides of "
            f"a patient one time and one status:{format_list(lines, 20)}"
        )
