"""Extends a run to more steps, where the result equals that of one uninterrupted run."""

import dataclasses
import logging
from pathlib import Path

from bach_jax.config.settings import Settings
from bach_jax.core.errors import InputError
from bach_jax.io.journal import read_journal
from bach_jax.runs.run import Fold, Run

LENGTH_KEYS = ("train.steps", "train.epochs")


def find_extension_obstacle(settings: Settings) -> str:
    """Return the setting that makes early steps depend on the total number of steps, or ""."""
    if (schedule := settings.get("train.schedule")) != "constant":
        return f"train.schedule={schedule} sets every step's learning rate from that total"
    if average := settings.get("train.average"):
        return f"train.average={average} sets the first averaged step from that total"
    return ""


def get_final_checkpoint_directory(run: Run, fold: Fold) -> Path:
    """It holds the optimizer's state at the last step, from which an extension starts."""
    return run.get_fold_directory(fold) / "final_checkpoint"


def check_extension(stored: Run, settings: Settings) -> None:
    """Raise InputError if `settings` change the length of a run that cannot be extended."""
    lengths = [(key, stored.settings.get(key), settings.get(key)) for key in LENGTH_KEYS]
    if all(old == new for _, old, new in lengths):
        return
    if obstacle := find_extension_obstacle(stored.settings):
        raise _create_error(stored, settings, f"{obstacle}. Choose another --workdir")
    if any(old and new and new < old for _, old, new in lengths):
        raise _create_shortening_error(stored, settings)
    for fold in stored.folds:
        checkpoint = get_final_checkpoint_directory(stored, fold) / str(fold.steps)
        if stored.get_weights_path(fold).exists() and not checkpoint.exists():
            reason = f"{checkpoint}, with the optimizer's state, was deleted or never written"
            raise _create_error(stored, settings, f"{reason}. Choose another --workdir")


def plan_extension(stored: Run, plan: Run) -> Run:
    """Return `stored` with the length of `plan`. No file is changed."""
    lengths = {key: plan.settings.get(key) for key in LENGTH_KEYS}
    if all(stored.settings.get(key) == length for key, length in lengths.items()):
        return stored
    pairs = list(zip(stored.folds, plan.folds, strict=True))
    if any(new.steps < old.steps for old, new in pairs):  # after a switch of steps and epochs
        raise _create_shortening_error(stored, plan.settings)
    folds = [dataclasses.replace(old, steps=new.steps) for old, new in pairs]
    return dataclasses.replace(stored, settings=stored.settings.replace(lengths), folds=folds)


def archive_last_step(stored: Run, extended: Run) -> None:
    """Move the report and each fold's model aside. Call this before the manifest changes."""
    report_directory = stored.path / f"report_step_{stored.folds[0].steps}"
    for name in {entry.file for entry in read_journal(stored.path, "train")}:
        (report_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (stored.path / name).replace(report_directory / name)
    for old, new in zip(stored.folds, extended.folds, strict=True):
        if new.steps == old.steps:
            continue
        logging.getLogger(__name__).info(
            "Extending fold %d from %d to %d steps.", old.index, old.steps, new.steps
        )
        destination = extended.at_step(old.steps).get_fold_directory(new)
        weights_path = stored.get_weights_path(old)
        records = sorted(weights_path.parent.glob("[!.]*.json"), key=lambda p: p.stem == "scores")
        # The weights mark a fold as fitted and its scores as tested, so neither directory appears
        # finished while it lacks a file.
        for path in filter(Path.exists, [weights_path, *records]):
            destination.mkdir(exist_ok=True)
            path.replace(destination / path.name)


def _create_shortening_error(stored: Run, settings: Settings) -> InputError:
    return _create_error(
        stored,
        settings,
        "a run can only be lengthened. Evaluate a kept step with --step, or choose another "
        "--workdir",
    )


def _create_error(stored: Run, settings: Settings, reason: str) -> InputError:
    changes = "; ".join(
        f"{key}: {stored.settings.get(key)} there, {settings.get(key)} now"
        for key in LENGTH_KEYS
        if stored.settings.get(key) != settings.get(key)
    )
    return InputError(f"Cannot change the total steps of {stored.path} ({changes}): {reason}.")
