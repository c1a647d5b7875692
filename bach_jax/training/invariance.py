"""Makes Flax's Dropout and BatchNorm independent of the device count and the micro-batch size.

Dropout draws each example's mask from that example's key. BatchNorm computes its statistics over
fixed groups of examples, as in ghost batch normalization. Both need each example's rows to be
consecutive along the first axis, as they are after a batch is reshaped.
"""

import collections
import zlib
from collections.abc import Callable, Container
from contextlib import AbstractContextManager
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import flatten_dict
from jax import Array
from jax.lax import broadcast_to_rank

from bach_jax.models.variables import merge_variables, split_variables
from bach_jax.training.partition import MicroBatch
from bach_jax.training.state import TrainState

LayerPath = tuple[str, ...]


class BatchInvariantApply:
    """The `apply` argument of a loss function. It keeps the updated BatchNorm statistics."""

    def __init__(self, state: TrainState, batch: MicroBatch) -> None:
        self._state, self._batch, self._call_count = state, batch, 0
        frozen_stats = flatten_dict(state.frozen.get("batch_stats", {}))
        self._frozen_norms = {path[:-1] for path in frozen_stats}

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        state, batch = self._state, self._batch
        self._call_count += 1  # a loss that applies the module twice gets two dropout masks
        step_key = jax.random.fold_in(jax.random.wrap_key_data(state.key), state.step)
        call_key = jax.random.fold_in(step_key, self._call_count)
        keys = jax.vmap(jax.random.fold_in, (None, 0))(call_key, batch.indices)
        group_mask = batch.group_weights > 0
        group_weights = group_mask / jnp.maximum(group_mask.sum(), 1)
        with use_batch_invariant_layers(keys, group_weights, self._frozen_norms):
            outputs, mutated = state.apply_fn(
                state.variables,
                *inputs,
                **options,
                train=True,
                rngs={"dropout": keys[0]},
                mutable=["batch_stats"],
            )
        _, batch_stats = split_variables(
            mutated.get("batch_stats", {}), lambda path: path[:-1] in self._frozen_norms
        )
        self._state = state.replace(batch_stats=merge_variables(state.batch_stats, batch_stats))
        return outputs

    def get_weighted_batch_stats(self) -> Any:
        """Return this micro-batch's term in the mean of the statistics over the global batch."""
        return optax.tree.scale(self._batch.group_weights.sum(), self._state.batch_stats)


def use_batch_invariant_layers(
    keys: Array, group_weights: Array, frozen_norms: Container[LayerPath]
) -> AbstractContextManager[None]:
    """Intercept the layers in one `apply`. `keys` [examples] determine the dropout masks.

    `group_weights` [groups] weight the groups in the update of the running statistics. The layers
    in `frozen_norms` use their running statistics, and do not update them.
    """
    call_counts: collections.Counter[LayerPath] = collections.Counter()

    def intercept(method: Callable[..., Any], args: tuple, kwargs: dict, context: Any) -> Any:
        layer = context.module
        is_call = context.method_name == "__call__" and args
        if not (is_call and isinstance(layer, nn.Dropout | nn.BatchNorm)):
            return method(*args, **kwargs)

        x, *other_args = args
        is_batched = x.ndim > 1 and len(x) % len(keys) == 0
        if isinstance(layer, nn.BatchNorm):
            if layer.path in frozen_norms:
                moments: Any = (layer.get_variable("batch_stats", key) for key in ("mean", "var"))
                return _normalize(layer, x, *moments)
            if is_batched and _uses_batch_statistics(layer, *other_args, **kwargs):
                return _apply_grouped_batch_norm(layer, x, group_weights)
        elif is_batched and "rng" not in kwargs:
            call_counts[layer.path] += 1
            salt = zlib.crc32(repr((layer.path, call_counts[layer.path])).encode())

            def apply_dropout(rows: Array, key: Array) -> Array:
                return method(rows, *other_args, **kwargs, rng=jax.random.fold_in(key, salt))

            examples = x.reshape(len(keys), -1, *x.shape[1:])
            return jax.vmap(apply_dropout)(examples, keys).reshape(x.shape)
        return method(*args, **kwargs)

    return nn.intercept_methods(intercept)


def _uses_batch_statistics(
    layer: nn.BatchNorm, use_running_average: bool | None = None, mask: Array | None = None
) -> bool:
    """Return whether `layer` computes unmasked statistics for each channel of the last axis."""
    uses_running_average = layer.use_running_average or use_running_average
    return not uses_running_average and layer.axis == -1 and mask is None


def _apply_grouped_batch_norm(layer: nn.BatchNorm, x: Array, group_weights: Array) -> Array:
    values = x.reshape(len(group_weights), -1, x.shape[-1]).astype(jnp.float32)
    mean = values.mean(axis=1, keepdims=True)
    var = jnp.square(values - mean).mean(axis=1, keepdims=True)

    # The running variance is unbiased, as in torch. The correction matters for groups this small.
    count = values.shape[1]
    for name, moment in (("mean", mean), ("var", var * count / max(count - 1, 1))):
        new = jnp.sum(group_weights[:, None] * moment[:, 0], axis=0)
        old: Array = layer.get_variable("batch_stats", name)
        layer.put_variable("batch_stats", name, layer.momentum * old + (1 - layer.momentum) * new)

    return _normalize(layer, values, mean, var).reshape(x.shape)


def _normalize(layer: nn.BatchNorm, x: Array, mean: Array, var: Array) -> Array:
    gain = broadcast_to_rank(jax.lax.rsqrt(var + layer.epsilon), x.ndim)
    if layer.use_scale:
        gain *= broadcast_to_rank(layer.get_variable("params", "scale"), x.ndim)
    y = (x - broadcast_to_rank(mean, x.ndim)) * gain
    if layer.use_bias:
        y += broadcast_to_rank(layer.get_variable("params", "bias"), x.ndim)
    return y.astype(layer.dtype or jnp.float32)
