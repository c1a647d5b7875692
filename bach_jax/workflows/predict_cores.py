"""Turns a table of tissue microarray cores into inputs of `predict`."""

import re
from collections.abc import Sequence
from pathlib import Path

from bach_jax.cohorts.cohort import list_cores
from bach_jax.cohorts.samples import Sample
from bach_jax.core.errors import InputError
from bach_jax.io.table import TABLE_SUFFIXES
from bach_jax.workflows.inputs import InputFile


def find_cores(paths: Sequence[Path], masks: str | None) -> dict[InputFile, Sample]:
    """Return the cores that `paths` list if they are tables, and else nothing."""
    tables = [path for path in paths if path.is_file() and path.suffix.lower() in TABLE_SUFFIXES]
    if tables and len(tables) < len(paths):
        raise InputError(
            f"{tables[0]} is a table, and the other inputs are not. Pass only tables of cores, or "
            "only images and slides. A table of patients belongs after --clinical."
        )
    samples = [sample for table in tables for sample in list_cores(table, masks)]
    return {_create_input_file(sample): sample for sample in samples}


def _create_input_file(sample: Sample) -> InputFile:
    """The outputs of core A-1 on tma.svs are tma/A-1.html and so on."""
    path, name = sample.source.path, re.sub(r"[^\w-]", "_", sample.core)
    return InputFile(path, Path(path.stem, name + path.suffix), True, name)
