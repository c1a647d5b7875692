"""Runs `train_step` on all devices, with gradient accumulation if a batch exceeds their memory.

A batch that fits needs no accumulator, and takes one program on an accelerator. A CPU updates in a
second program at no extra cost, so that it compiles the gradients once for all folds' schedules.
The loop over micro-batches is in Python, because a CPU's gradients in `scan` are far slower.
"""

import functools
from typing import Any

import jax
import numpy as np
import optax
from jax.tree_util import Partial

from bach_jax.models.variables import Variables
from bach_jax.ops.precision import Precision, use_precision
from bach_jax.training import hosts, memory
from bach_jax.training.partition import BatchPartition, MicroBatch
from bach_jax.training.state import DEVICE_AXIS, TrainState
from bach_jax.training.step import LossFn, Metrics, compute_loss, train_step

_pmap = functools.partial(jax.pmap, axis_name=DEVICE_AXIS)
_Accumulator = tuple[Any, Any]  # each device's sums of grads and of batch_stats


def run_train_step(
    state: TrainState, loss_fn: Partial, batch: Any, partition: BatchPartition, precision: Precision
) -> tuple[TrainState, Metrics]:
    """Update `state`, whose buffers are donated, from `partition.list_local_examples`."""
    # Frozen variables are not donated, since they can share memory with the caller's.
    donated_state, frozen = state.replace(frozen={}), state.frozen
    with use_precision(precision):
        if _has_separate_update(partition, precision):
            accumulator, all_metrics = _create_accumulator(state, partition), []
            for micro_batch in partition.split_batch(batch):
                accumulator, metrics = _accumulate_gradients(
                    accumulator, _remove_optimizer(state), loss_fn, micro_batch
                )
                all_metrics.append(metrics)
                if precision.cpu_kernels:
                    # A CPU allocates a call's working memory when it is queued, not when it runs.
                    jax.block_until_ready(accumulator)
            state, metrics = _apply_accumulated_gradients(donated_state, accumulator, all_metrics)
        else:
            (micro_batch,) = partition.split_batch(batch)
            state, metrics = _parallel_train_step(donated_state, frozen, loss_fn, micro_batch)
    return state.replace(frozen=frozen), metrics


@functools.partial(_pmap, in_axes=(None, None, None, 0), out_axes=None, donate_argnums=0)
def _parallel_train_step(
    state: TrainState, frozen: Variables, loss_fn: LossFn, batch: MicroBatch
) -> tuple[TrainState, Metrics]:
    state, metrics = train_step(state.replace(frozen=frozen), loss_fn, batch)
    return state.replace(frozen={}), metrics


@functools.partial(_pmap, in_axes=(0, None, None, 0), donate_argnums=0)
def _accumulate_gradients(
    accumulator: _Accumulator | None, state: TrainState, loss_fn: LossFn, batch: MicroBatch
) -> tuple[_Accumulator, Metrics]:
    grad_fn = jax.grad(compute_loss, has_aux=True)
    grads, (batch_stats, metrics) = grad_fn(state.params, state, loss_fn, batch)
    terms = grads, batch_stats
    return terms if accumulator is None else optax.tree.add(accumulator, terms), metrics


@functools.partial(_pmap, in_axes=(None, 0, 0), out_axes=None, donate_argnums=0)
def _apply_accumulated_gradients(
    state: TrainState, accumulator: _Accumulator, all_metrics: list[Metrics]
) -> tuple[TrainState, Metrics]:
    grads, batch_stats = accumulator
    accumulated = grads, (batch_stats, functools.reduce(optax.tree.add, all_metrics))
    unused: Any = None
    return train_step(state, loss_fn=unused, batch=unused, accumulated=accumulated)


_create_zeros = _pmap(lambda tree, _: optax.tree.zeros_like(tree), in_axes=(None, 0))


def _create_accumulator(state: TrainState, partition: BatchPartition) -> _Accumulator | None:
    if partition.micro_batch_count == 1:
        return None
    device_axis = np.zeros(jax.local_device_count(), np.float32)
    return _create_zeros((state.params, state.batch_stats), device_axis)


def _has_separate_update(partition: BatchPartition, precision: Precision) -> bool:
    return partition.micro_batch_count > 1 or precision.cpu_kernels


def _remove_optimizer(state: TrainState) -> TrainState:
    return state.replace(tx=None, opt_state=None, average=None, average_from=None)


def lower_micro_batch(
    state: TrainState, loss_fn: Partial, batch: Any, partition: BatchPartition, precision: Precision
) -> jax.stages.Lowered:
    """Lower the program that `run_train_step` runs on each micro-batch. They share its cache."""
    arguments = loss_fn, next(partition.split_batch(batch))
    with use_precision(precision):
        if _has_separate_update(partition, precision):
            accumulator = _create_accumulator(state, partition)
            return _accumulate_gradients.lower(accumulator, _remove_optimizer(state), *arguments)
        return _parallel_train_step.lower(state.replace(frozen={}), state.frozen, *arguments)


def fit_partition_to_memory(
    partition: BatchPartition, state: TrainState, loss_fn: Partial, batch: Any, precision: Precision
) -> BatchPartition:
    """Shrink the micro-batches until the compiled step fits in an accelerator's memory.

    Every process must call this, and all get the same result.
    """
    while not precision.cpu_kernels and partition.micro_batch_size > partition.group_size:
        try:
            compiled = lower_micro_batch(state, loss_fn, batch, partition, precision).compile()
            ratio = memory.get_device_memory_budget() / max(memory.get_working_memory(compiled), 1)
        except jax.errors.JaxRuntimeError as error:
            # A TPU's compiler rejects a program that is too large, and a GPU's runs its kernels.
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            ratio = 0.5
        max_size = hosts.reduce_min(int(min(ratio, 1) * partition.micro_batch_size))
        if max_size == partition.micro_batch_size:
            break
        partition = partition.limit_micro_batch_size(max_size)
    return partition
