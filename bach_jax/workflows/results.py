"""Reads the output files of commands for the Python API."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import pandas as pd

from bach_jax.reports.tables import is_formula

_TEXT_COLUMNS = (
    "file",
    "prediction",
    "label",
    "patient",
    "review",
    "mpp_source",
    "deciding_region",
    "name",
    "baseline",
    "differs_in",
)


@dataclasses.dataclass(frozen=True)
class Results:
    path: Path  # the directory that contains the report
    metrics: dict[str, Any]  # as in metrics.json
    predictions: pd.DataFrame  # as in predictions.csv

    @classmethod
    def read(cls, path: Path) -> Results:
        metrics = json.loads((path / "metrics.json").read_bytes())
        return cls(path, metrics, read_table(path / "predictions.csv"))


def read_table(path: Path) -> pd.DataFrame:
    """Reads an output CSV file. Values such as patient 007 or class NA remain strings."""
    # Arrow's strings cannot hold a file name that is not UTF-8.
    with pd.option_context("mode.string_storage", "python"):
        columns = pd.read_csv(path, nrows=0, encoding_errors="surrogateescape").columns
        return pd.read_csv(
            path,
            engine="python",  # the C engine decodes cells strictly before it calls the converters
            converters=dict.fromkeys(_TEXT_COLUMNS, _unescape_formula),
            keep_default_na=False,
            na_values={name: [""] for name in columns if name not in _TEXT_COLUMNS},
            encoding_errors="surrogateescape",
        )


def _unescape_formula(cell: str) -> str:
    """Removes the apostrophe that stops a spreadsheet from evaluating `cell`."""
    return cell[1:] if cell.startswith("'") and is_formula(cell[1:]) else cell
