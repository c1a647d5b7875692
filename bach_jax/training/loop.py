"""The training loop, for any Flax module, loss function and Optax optimizer."""

import collections
import math
import signal
import time
from collections.abc import Callable, Container, Iterable, Mapping, Sized
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from bach_jax.core import interrupts, progress
from bach_jax.core.errors import InputError
from bach_jax.ops.precision import Precision
from bach_jax.training import hosts, micro_batches
from bach_jax.training.checkpoints import Checkpoints
from bach_jax.training.history import History
from bach_jax.training.partition import BatchPartition
from bach_jax.training.state import TrainState, replicate
from bach_jax.training.step import LossFn, Metrics

_MAX_QUEUED_STEPS = 16  # on an accelerator, before the host waits for the oldest step's metrics
_LOG_INTERVAL_SECONDS = 10


class DivergedError(InputError):
    def __init__(self, step: int) -> None:
        super().__init__(f"Training diverged to NaN at step {step}. Lower the learning rate.")
        self.step = step


def fit(
    state: TrainState,
    loss_fn: LossFn,
    batches: Iterable,
    *,
    precision: str = "float32",
    partition: BatchPartition | None = None,
    history: History | None = None,
    checkpoints: Checkpoints | None = None,
    evaluate: Callable[[TrainState], Mapping[str, float]] | None = None,
    evaluate_at: Container[int] = (),
    keep: Callable[[TrainState, History], None] | None = None,
    keep_at: Container[int] = (),
    log: Callable[[], None] | None = None,
    title: str = "Training",
    steps: int | None = None,
) -> tuple[TrainState, History]:
    """Run `train_step` on each batch, which is a tree of arrays [examples, ...].

    The result does not depend on the device count or on `partition`. If `partition` is given, a
    batch holds only `partition.list_local_examples()`. The default is one micro-batch for each
    device. An accelerator uses smaller micro-batches if its memory requires them.

    `evaluate` and `keep` are called after the steps in `evaluate_at` and `keep_at`, counted from
    1, and `log` whenever `history` has been brought up to date. To resume, pass the result of
    `checkpoints.restore`, and the batches from `state.step` on. `steps` is the total step count.
    """
    history = history or History()
    first_step = int(state.step)
    steps = steps or (first_step + len(batches) if isinstance(batches, Sized) else 0)
    policy = Precision.for_hardware(precision)
    max_queued_steps = 1 if policy.cpu_kernels else _MAX_QUEUED_STEPS
    state = replicate(state)
    loss_fn = loss_fn if isinstance(loss_fn, Partial) else Partial(loss_fn)
    fitted_partitions: dict[BatchPartition, BatchPartition] = {}

    with (
        interrupts.defer_signals() as signals,
        progress.track_task(title, steps, first_step) as update_progress,
    ):
        queue = _MetricsQueue(history, update_progress)
        for step, batch in enumerate(batches, first_step + 1):
            requested = partition or _create_default_partition(state, batch)
            if requested not in fitted_partitions:
                fitted_partitions[requested] = micro_batches.fit_partition_to_memory(
                    requested, state, loss_fn, batch, policy
                )
            fitted = fitted_partitions[requested]
            state, metrics = micro_batches.run_train_step(state, loss_fn, batch, fitted, policy)
            queue.append(step, metrics, max_queued_steps)

            # The first step ends an interval, so that the throughput excludes its compilation.
            is_log_due = log and (step in (first_step + 1, steps) or queue.is_interval_over())
            if is_log_due or step in evaluate_at or step in keep_at:
                queue.synchronize(state)
                queue.record_throughput(fitted.batch_size)
                if evaluate and step in evaluate_at:
                    history.add_evaluation(evaluate(state))
                if log:
                    log()
                if keep and step in keep_at:
                    keep(state, history)
                queue.start_interval()

            # Polling the other hosts blocks the devices, so it is not done at every step.
            should_poll = jax.process_count() == 1 or step % max_queued_steps == 0
            should_stop = should_poll and hosts.reduce_any(bool(signals))
            if checkpoints and (should_stop or checkpoints.is_due()):
                queue.synchronize(state)
                checkpoints.save(state, history)
            if should_stop:
                interrupts.raise_interrupt(signals[0] if signals else signal.SIGTERM)
        queue.synchronize(state)
        if checkpoints and signals:  # it arrived after the last step, and is raised on exit
            checkpoints.save(state, history)
    return state, history


class _MetricsQueue:
    """Reads each step's metrics some steps later, so that the devices never wait for the host."""

    def __init__(self, history: History, update_progress: Callable[[int, str], None]) -> None:
        self._history, self._update_progress = history, update_progress
        self._pending: collections.deque[tuple[int, Metrics]] = collections.deque()
        self._start_time = time.monotonic() - history.seconds
        self._interval_step: int | None = None
        self._interval_time = time.monotonic()

    def append(self, step: int, metrics: Metrics, max_length: int) -> None:
        self._pending.append((step, metrics))
        if len(self._pending) > max_length:
            self._record_oldest()

    def synchronize(self, state: TrainState) -> None:
        """Record all pending metrics, and check that `state` is finite."""
        while self._pending:
            self._record_oldest()
        if not _is_finite(state.trainable):
            raise DivergedError(int(state.step))
        self._history.seconds = time.monotonic() - self._start_time

    def start_interval(self) -> None:
        self._interval_step, self._interval_time = self._history.step_count, time.monotonic()

    def is_interval_over(self) -> bool:
        return time.monotonic() - self._interval_time >= _LOG_INTERVAL_SECONDS

    def record_throughput(self, batch_size: int) -> None:
        if self._interval_step is not None:
            step, seconds = self._history.step_count, time.monotonic() - self._interval_time
            example_count = (step - self._interval_step) * batch_size
            self._history.throughput.append((step, example_count / seconds))

    def _record_oldest(self) -> None:
        step, arrays = self._pending.popleft()
        metrics = {name: float(value) for name, value in jax.device_get(arrays).items()}
        if not math.isfinite(metrics["loss"]):
            raise DivergedError(step)
        self._history.add_step(metrics)
        self._update_progress(step, f"loss {metrics['loss']:.3f}")


def _create_default_partition(state: TrainState, batch: Any) -> BatchPartition:
    size = len(jax.tree.leaves(batch)[0])  # padding to whole groups at most doubles it
    return BatchPartition.create(size, bool(state.batch_stats), jax.device_count(), 2 * size)


@jax.jit
def _is_finite(tree: Any) -> jax.Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()
