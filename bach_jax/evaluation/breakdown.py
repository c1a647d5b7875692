"""Selects the columns of a cohort's table that define subgroups for the metrics."""

from collections.abc import Sequence

from bach_jax.cohorts.cohort import Cohort
from bach_jax.cohorts.samples import Sample
from bach_jax.cohorts.sites import find_site_column, get_column_values
from bach_jax.config.settings import Settings
from bach_jax.core.errors import InputError, format_names
from bach_jax.io.table_columns import matches_column_name
from bach_jax.tasks.results import Columns

_MAX_DEFAULT_VALUE_COUNT, _MAX_DEFAULT_COLUMN_COUNT = 10, 6  # without --by
_MAX_VALUE_COUNT = 200


def select_breakdown_columns(
    cohort: Cohort,
    settings: Settings,
    requested_columns: Sequence[str] = (),
    target: str | None = None,
) -> Columns:
    """Return the site column and `requested_columns`, which default to those with few values.

    `target` is the name of the label column, if the user chose one.
    """
    extra_columns = {name: get_column_values(cohort, name) for name in cohort.extra_columns}
    site_column = find_site_column(cohort, settings.data.site)
    selected_columns = {site_column: extra_columns[site_column]} if site_column else {}
    if not requested_columns:
        max_value_count = min(_MAX_DEFAULT_VALUE_COUNT, len(cohort.samples) // 2)
        names = [
            name
            for name, values in extra_columns.items()
            if 2 <= len(set(values) - {""}) <= max_value_count
            and not matches_column_name(settings.split.predefined, name)
        ][:_MAX_DEFAULT_COLUMN_COUNT]
        return selected_columns | {name: extra_columns[name] for name in names}

    available_columns = _get_standard_columns(cohort.samples, target) | extra_columns
    for name in requested_columns:
        if not (matches := [key for key in available_columns if matches_column_name(name, key)]):
            raise InputError(
                f"--by {name} is no column of {cohort.root}. Give one of "
                + format_names(available_columns, 20)
                + ("." if extra_columns else ", or list the images in a table with that column.")
            )
        column_name = matches[-1]  # a table's column overrides a standard one
        if (value_count := len(set(available_columns[column_name]))) > _MAX_VALUE_COUNT:
            raise InputError(
                f"--by {name} has {value_count:,} values, and the limit is {_MAX_VALUE_COUNT}. "
                "Add a column that groups them into bins."
            )
        selected_columns[column_name] = available_columns[column_name]
    return selected_columns


def _get_standard_columns(samples: Sequence[Sample], target: str | None) -> dict[str, list[str]]:
    """Return the columns that every cohort has, under their standard names and the table's."""
    columns = {
        "label": [sample.label for sample in samples],
        "patient": [sample.patient for sample in samples],
        "mpp": [f"{sample.mpp:.3g}" if sample.mpp else "" for sample in samples],
    }
    for source in {sample.patient_source for sample in samples}:
        if source.startswith("the column "):
            columns[source.removeprefix("the column ")] = columns["patient"]
    return columns | ({target: columns["label"]} if target else {})
