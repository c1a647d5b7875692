"""Writes a refitted run: its parent's model with new heads, and no test results."""

import contextlib
import dataclasses
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from bach_jax.core.errors import InputError
from bach_jax.core.files import compute_file_hash, lock_directory, replace_atomically
from bach_jax.models.variables import Variables, merge_variables
from bach_jax.runs.frozen import provide_frozen_file
from bach_jax.runs.packed import MANIFEST
from bach_jax.runs.run import RefitRecord, Run, is_run
from bach_jax.runs.weights import load_variables, save_variables

# It exists until the manifest does, and so marks the files that an interrupted command left.
_STAGING_NAME = ".draft-refit"
_MODEL_ENTRY = re.compile(r"fold_\d+|frozen\.safetensors")


def check_output_directory(directory: Path, record: RefitRecord | None = None) -> bool:
    """Raise InputError unless `directory` is free, or holds the refit with this `record`.

    Returns whether it holds that refit. Without `record`, any refit is accepted.
    """
    if is_run(directory):
        with contextlib.suppress(InputError):
            if (refits := Run.open(directory).refits) and record in (None, refits[-1]):
                return True
        raise InputError(f"{directory} holds another run. Give a new or empty directory.")
    if directory.exists() and not directory.is_dir():
        raise InputError(f"{directory} is a file. Give a new or empty directory.")
    was_interrupted = (directory / _STAGING_NAME).is_dir()
    for path in directory.glob("*"):
        is_leftover = was_interrupted and _MODEL_ENTRY.fullmatch(path.name)
        if not (is_leftover or path.name in (".lock", _STAGING_NAME)):
            raise InputError(f"{directory} contains {path.name}. Give a new or empty directory.")
    return False


def write_refitted_run(
    parent: Run,
    refitted: Run,
    heads: Sequence[Variables],
    votes: Sequence[Mapping[str, Any]],
    directory: Path,
) -> None:
    """`heads` has each fold's new head variables, and `votes` each fold's pooling.json."""
    record, staging_directory = refitted.refits[-1], directory / _STAGING_NAME
    if check_output_directory(directory, record):
        return
    with lock_directory(directory, "--out"):
        if check_output_directory(directory, record):
            return
        for path in [*directory.glob("fold_*"), *staging_directory.glob("*")]:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        (directory / refitted.frozen_path.name).unlink(missing_ok=True)
        staging_directory.mkdir(exist_ok=True)
        staged = dataclasses.replace(refitted, path=staging_directory, base_weights="", step=None)
        _write_model(parent, staged, heads, votes)
        for path in sorted(staging_directory.iterdir(), key=lambda path: path.name == MANIFEST):
            path.rename(directory / path.name)
        staging_directory.rmdir()


def _write_model(
    parent: Run, run: Run, heads: Sequence[Variables], votes: Sequence[Mapping[str, Any]]
) -> None:
    if (frozen_path := provide_frozen_file(parent, run.path)) not in (None, run.frozen_path):
        with replace_atomically(run.frozen_path) as temporary_path:
            shutil.copyfile(str(frozen_path), temporary_path)
    for source, fold, head, vote in zip(parent.folds, run.folds, heads, votes, strict=True):
        variables = merge_variables(load_variables(parent.get_weights_path(source)), head)
        save_variables(run.get_weights_path(fold), variables)
        if parent.has_record(source, "maps"):
            run.write_record(fold, "maps", parent.read_record(source, "maps"))
        if parent.has_record(source, "pooling"):
            run.write_record(fold, "pooling", vote)
        if not run.packed:  # the parent's test results do not describe this model
            run.write_record(fold, "scores", [])
    if run.packed:
        paths = sorted(path for path in run.path.rglob("*") if path.is_file())
        files = {p.relative_to(run.path).as_posix(): compute_file_hash(p, "sha256") for p in paths}
        run = dataclasses.replace(run, packed=dataclasses.replace(run.packed, files=files))
    run.write_manifest()
