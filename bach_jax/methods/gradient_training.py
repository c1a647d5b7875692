"""Trains one fold by gradient steps, with the run's checkpoints and logs."""

import copy
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from typing import Any

import numpy as np

from bach_jax.config.method_settings import OptimizationSettings
from bach_jax.config.settings import Settings
from bach_jax.core.errors import InputError
from bach_jax.core.prefetch import prefetch_map
from bach_jax.methods.method import Method
from bach_jax.runs.extension import find_extension_obstacle, get_final_checkpoint_directory
from bach_jax.runs.run import Fold, Run
from bach_jax.tasks import create_task
from bach_jax.training import hosts
from bach_jax.training.checkpoints import Checkpoints
from bach_jax.training.history import History
from bach_jax.training.logs import TrainingLog
from bach_jax.training.loop import DivergedError, fit
from bach_jax.training.optimizers import create_optimizer
from bach_jax.training.partition import BatchPartition
from bach_jax.training.state import TrainState


def check_optimization_settings(settings: Settings) -> None:
    """Raise InputError for an unknown loss or optimizer, or for options that they do not take."""
    _ = create_task(settings, classes=("0", "1")).loss
    create_optimizer(settings, steps=1)


def copy_at_step(method: Method, step: int) -> Method:
    """Return a copy of `method` that saves and tests in the directory of the kept `step`."""
    method = copy.copy(method)
    method.run = method.run.at_step(step)
    return method


def train_fold(
    run: Run,
    fold: Fold,
    state: TrainState,
    loss_fn: Callable[..., Any],
    create_batch: Callable[[int], Any],
    partition: BatchPartition,
    *,
    warm_start: Callable[[TrainState], TrainState] = lambda state: state,
    upgrade_checkpoint: Any = None,
    evaluate: Callable[[TrainState], Mapping[str, float]] | None = None,
    evaluation_count: int = 0,
    keep: Callable[[TrainState, History], None] | None = None,
) -> tuple[TrainState, History]:
    """Resume from the newest checkpoint, or else start from `warm_start(state)`.

    `create_batch` returns this process's part of a step's batch, given the step's index.
    `evaluate` returns metrics of the fold's validation samples, or else of its test samples.
    """
    options, directory, history = run.settings.method, run.get_fold_directory(fold), History()
    assert isinstance(options, OptimizationSettings)
    keep_every = run.settings.get("train.keep_every") or fold.steps
    with ExitStack() as stack:
        checkpoints = final_checkpoint = log = None
        if hosts.is_leader():
            checkpoints = Checkpoints(directory / "checkpoints", options.checkpoint_seconds)
            final_checkpoint = Checkpoints(get_final_checkpoint_directory(run, fold), 0, 1)
            stack.enter_context(closing(checkpoints))
            stack.enter_context(closing(final_checkpoint))
            state, history = checkpoints.restore(state, upgrade_checkpoint)
            if not history.step_count:  # the run may have been extended
                state, history = final_checkpoint.restore(state)
        is_resumed = hosts.broadcast_from_leader(np.int32(history.step_count))
        state = hosts.broadcast_from_leader(state) if is_resumed else warm_start(state)
        if hosts.is_leader():
            part = "validation" if fold.validation else "test"
            log = stack.enter_context(
                TrainingLog.open(run.path, run.settings.to_flat(), fold.index, history, part)
            )
        try:
            state, history = fit(
                state,
                loss_fn,
                prefetch_map(create_batch, range(int(state.step), fold.steps), thread_count=1),
                precision=run.settings.precision,
                partition=partition,
                history=history,
                checkpoints=checkpoints,
                evaluate=evaluate,
                evaluate_at={
                    fold.steps * (i + 1) // evaluation_count for i in range(evaluation_count)
                },
                keep=keep,
                keep_at=range(keep_every, fold.steps, keep_every),
                log=log.write if log else None,
                title=f"Training fold {fold.index}",
                steps=fold.steps,
            )
        except DivergedError as error:
            raise InputError(
                f"Training diverged to NaN at step {error.step} of fold {fold.index}. Lower "
                f"train.learning_rate from {options.learning_rate}, in a new --workdir."
            ) from error
        if final_checkpoint and not find_extension_obstacle(run.settings):
            final_checkpoint.save(state, history)
    return state, history
