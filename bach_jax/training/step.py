"""The training step: loss, gradient, mean over the devices, and update."""

from collections.abc import Callable
from typing import Any

import jax
import optax
from jax import Array

from bach_jax.training.invariance import BatchInvariantApply
from bach_jax.training.partition import MicroBatch
from bach_jax.training.state import DEVICE_AXIS, TrainState

Metrics = dict[str, Array]
# loss_fn(apply, batch) returns the loss of each example [n], and other metrics that are also [n].
# `apply(*inputs)` runs the module in training mode. To pass the function arrays that are the same
# in every step, wrap it in `jax.tree_util.Partial`.
LossFn = Callable[[Callable[..., Any], Any], tuple[Array, Metrics]]
Gradients = tuple[Any, tuple[Any, Metrics]]  # grads, (batch_stats, metrics)


def train_step(
    state: TrainState, loss_fn: LossFn, batch: MicroBatch, accumulated: Gradients | None = None
) -> tuple[TrainState, Metrics]:
    """Update `state` from each device's `batch`. This runs under `jax.pmap`.

    micro_batches.py passes `accumulated` if it has already summed the gradients of `compute_loss`.
    """
    grad_fn = jax.grad(compute_loss, has_aux=True)
    gradients = accumulated or grad_fn(state.params, state, loss_fn, batch)
    if jax.lax.axis_size(DEVICE_AXIS) > 1:  # a single CPU device would copy every gradient
        gradients = jax.lax.pmean(gradients, DEVICE_AXIS)
    grads, (batch_stats, metrics) = gradients

    tx = optax.with_extra_args_support(state.tx)
    updates, opt_state = tx.update(grads, state.opt_state, state.params, value=metrics["loss"])
    params = optax.apply_updates(state.params, updates)
    state = state.replace(
        step=state.step + 1, params=params, batch_stats=batch_stats, opt_state=opt_state
    )
    return state.update_average(), metrics


def compute_loss(
    params: Any, state: TrainState, loss_fn: LossFn, batch: MicroBatch
) -> tuple[Array, tuple[Any, Metrics]]:
    """Return the mean loss of `batch`, the updated BatchNorm statistics and the mean metrics."""
    apply = BatchInvariantApply(state.replace(params=params), batch)
    losses, metrics = loss_fn(apply, batch.data)
    metrics = batch.average_metrics({"loss": losses, **metrics})
    return metrics["loss"], (apply.get_weighted_batch_stats(), metrics)
