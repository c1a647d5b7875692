"""CSV files that are safe to open in a spreadsheet."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from bach_jax.core.files import replace_atomically
from bach_jax.images.scale import Scale
from bach_jax.inference.prediction import Prediction
from bach_jax.tasks.results import Failure, SampleResult
from bach_jax.tasks.task import Row, Task


def is_formula(text: str) -> bool:
    """Whether a spreadsheet would evaluate `text` as a formula."""
    return text.lstrip().startswith(("=", "+", "-", "@"))


def write_csv(path: Path, rows: Sequence[Row], column_names: Sequence[str] = ()) -> None:
    """`column_names` are written even if no row has them."""
    columns = dict.fromkeys([*column_names, *(column for row in rows for column in row)])
    write_rows(path, list(columns), rows)


def write_rows(path: Path, columns: Sequence[str], rows: Iterable[Row]) -> None:
    """Streams `rows`, so that they need not all be in memory."""

    def escape_formula(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and is_formula(cell) else cell

    with (
        replace_atomically(path) as temporary_path,
        temporary_path.open("w", newline="", encoding="utf-8", errors="surrogateescape") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(map(escape_formula, columns))
        writer.writerows([escape_formula(row.get(column)) for column in columns] for row in rows)


def _create_scale_columns(scale: Scale) -> Row:
    return {"mpp": scale.mpp, "mpp_source": scale.source if scale.mpp else "unknown"}


def create_prediction_row(file: str, prediction: Prediction) -> Row:
    return {
        "file": file,
        **prediction.columns,
        "review": prediction.review,
        **_create_scale_columns(prediction.scale),
        "review_flags": "; ".join(prediction.review_flags),
    }


def create_result_row(result: SampleResult, task: Task) -> Row:
    return {
        "file": result.file,
        **task.format_prediction(result.probabilities, result.value),
        **task.format_label(result),
        "patient": result.patient,
        **({"seen": int(result.part == "seen")} if result.fold is None else {"fold": result.fold}),
        "review": result.review,
        **_create_scale_columns(result.scale),
    }


def get_result_columns(task: Task) -> list[str]:
    """Returns the columns of `create_result_row`, for a run that has no test results."""
    uniform = np.ones(task.output_count)
    placeholder = SampleResult(0, "", 0, "", "", uniform[None], uniform, fold=0)
    return list(create_result_row(placeholder, task))


def create_failure_row(failure: Failure, task: Task) -> Row:
    return {
        "file": failure.file,
        **task.format_label(failure),
        "patient": failure.patient,
        "reason": failure.reason,
    }
