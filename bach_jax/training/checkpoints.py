"""Orbax checkpoints of the training state, as named trees. No other module imports Orbax.

Every process holds the whole state, so process 0 alone saves it, as NumPy arrays. A checkpoint
therefore restores on any number of devices.
"""

import functools
import logging
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from bach_jax.core.errors import InputError
from bach_jax.training.history import History
from bach_jax.training.state import TrainState

# Builds a state from the initial state, the arrays of a checkpoint of formats 1 to 3, and its step.
Upgrade = Callable[[TrainState, Sequence[np.ndarray], int], TrainState]

_ITEM = "state_tree"
_FORMAT_3_ITEM, _FORMAT_4_ITEM = "state", "train_state"  # lists of unnamed arrays


class Checkpoints:
    def __init__(self, directory: Path, interval_seconds: float, kept_count: int = 2) -> None:
        """By default, an older checkpoint is kept in case the newest one is damaged."""
        self._kept_count = kept_count
        self._directory, self._interval_seconds = directory.absolute(), interval_seconds
        self._last_save_time = time.monotonic()
        self._unreadable_steps: list[int] = []
        self._unreadable_directory = self._directory.with_name(f"unreadable_{self._directory.name}")

    @functools.cached_property
    def _manager(self) -> Any:
        import orbax.checkpoint as ocp  # lazily, since the import would delay the first step

        options = ocp.CheckpointManagerOptions(
            preservation_policy=ocp.checkpoint_managers.LatestN(self._kept_count),
            cleanup_tmp_directories=True,
            enable_async_checkpointing=False,  # the next step donates the arrays being saved
            create=False,
            multiprocessing_options=ocp.options.MultiprocessingOptions(active_processes={0}),
        )
        return ocp.CheckpointManager(self._directory, options=options)

    def is_due(self) -> bool:
        return time.monotonic() - self._last_save_time >= self._interval_seconds

    def save(self, state: TrainState, history: History) -> None:
        import orbax.checkpoint as ocp

        self._move_unreadable_steps()
        if (self._directory / str(history.step_count)).exists():
            return
        state = jax.device_get(state.replace(frozen={}))
        items = {
            _ITEM: ocp.args.StandardSave(state),
            "history": ocp.args.JsonSave(history.to_json()),
        }
        try:
            self._check_disk_space(sum(leaf.nbytes for leaf in jax.tree.leaves(state)))
            self._manager.save(history.step_count, args=ocp.args.Composite(**items), force=True)
        except (OSError, ValueError) as error:  # TensorStore reports I/O errors as ValueError
            raise OSError(f"Cannot write a checkpoint in {self._directory}") from error
        self._last_save_time = time.monotonic()

    def _move_unreadable_steps(self) -> None:
        """Free their step numbers. Until the next save, a restarted run can still retry them."""
        while self._unreadable_steps:
            step = self._unreadable_steps.pop()
            self._unreadable_directory.mkdir(exist_ok=True)
            destination = self._unreadable_directory / f"{step}-{time.time_ns()}"
            (self._directory / str(step)).rename(destination)
            self._manager.reload()

    def _check_disk_space(self, byte_count: int) -> None:
        """Fail early, since a write that fails inside Orbax makes its threads print tracebacks."""
        self._directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=self._directory) as file:
            file.truncate(byte_count)
        if shutil.disk_usage(self._directory).free < byte_count:
            raise OSError("the disk is full")

    def restore(
        self, initial_state: TrainState, upgrade: Upgrade | None = None
    ) -> tuple[TrainState, History]:
        """Return the newest readable checkpoint, on the host, or else `initial_state`.

        A checkpoint that fails to restore is never deleted. If the cause is unlikely to be damage
        to that checkpoint, this raises InputError, so that its steps are not repeated needlessly.
        """
        steps = sorted(self._manager.all_steps(), reverse=True) if self._directory.exists() else []
        for step in steps:
            try:
                return self._read_step(step, initial_state, upgrade)
            except Exception as error:  # Orbax propagates whatever its storage layers raise
                reason = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
                have_all_failed = len(steps) > 1 and step == steps[-1]
                if have_all_failed or _is_system_error(error):
                    raise InputError(
                        f"Cannot restore {self._directory / str(step)} ({reason}). Fix the cause "
                        f"and repeat the command, or delete {self._directory} to restart this fold."
                    ) from error
                logging.getLogger(__name__).warning(
                    "The checkpoint of step %d cannot be read (%s). It will be moved to %s.",
                    step,
                    reason,
                    self._unreadable_directory,
                )
                self._unreadable_steps.append(step)
        return initial_state, History()

    def _read_step(
        self, step: int, initial_state: TrainState, upgrade: Upgrade | None
    ) -> tuple[TrainState, History]:
        path = self._directory / str(step)
        if upgrade and (path / _FORMAT_3_ITEM).exists():
            arrays, history = self._read_item(step, _FORMAT_3_ITEM, None)
            return upgrade(initial_state, arrays, step), history
        target = jax.tree.map(_allocate_like, initial_state.replace(frozen={}))
        if (path / _FORMAT_4_ITEM).exists():
            arrays, history = self._read_item(step, _FORMAT_4_ITEM, jax.tree.leaves(target))
            state = jax.tree.unflatten(jax.tree.structure(target), arrays)
        else:
            state, history = self._read_item(step, _ITEM, target)
        return state.replace(frozen=initial_state.frozen), history

    def _read_item(self, step: int, name: str, target: Any) -> tuple[Any, History]:
        import orbax.checkpoint as ocp

        items = {name: ocp.args.StandardRestore(target), "history": ocp.args.JsonRestore()}
        restored = self._manager.restore(step, args=ocp.args.Composite(**items))
        return restored[name], History.from_json(restored["history"])

    def close(self) -> None:
        if "_manager" in vars(self):
            self._manager.close()


def _allocate_like(array: Any) -> np.ndarray:
    return np.empty(array.shape, array.dtype)


def _is_system_error(error: BaseException | None) -> bool:
    """Return whether memory, permissions or the storage failed, as opposed to a file's content."""
    while error:
        if isinstance(error, MemoryError | OSError) and not isinstance(error, FileNotFoundError):
            return True
        error = error.__cause__
    return False
