"""The state that training carries from step to step. It is replicated on every device."""

from collections.abc import Callable
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from bach_jax.models.variables import Variables, merge_variables

DEVICE_AXIS = "devices"  # of every pmap, since arrays with another axis name recompile the step


class TrainState(flax.struct.PyTreeNode):
    step: Array | np.ndarray
    params: Any
    batch_stats: Any  # of the BatchNorm layers that train
    opt_state: optax.OptState
    frozen: Variables  # a BatchNorm whose statistics are here uses them and never updates them
    key: Array  # the key data for dropout
    average: Variables | None  # the running mean of `trainable` after the step `average_from`
    average_from: Array | np.ndarray | None
    apply_fn: Callable[..., Any] = flax.struct.field(pytree_node=False)
    tx: optax.GradientTransformation = flax.struct.field(pytree_node=False)

    @classmethod
    def create(
        cls,
        apply_fn: Callable[..., Any],
        variables: Variables,
        tx: optax.GradientTransformation,
        *,
        frozen: Variables | None = None,
        key: Array | None = None,
        average_from: int | None = None,
    ) -> TrainState:
        """`apply_fn` is a module's `apply` method, which must accept `train=True`.

        `variables` are trained and `frozen` are not. Together they are the module's variables.
        """
        trainable = {name: variables.get(name, {}) for name in ("params", "batch_stats")}
        constants = {name: tree for name, tree in variables.items() if name not in trainable}
        return cls(
            step=np.zeros((), np.int32),
            params=trainable["params"],
            batch_stats=trainable["batch_stats"],
            opt_state=jax.jit(tx.init)(trainable["params"]),
            frozen=merge_variables(constants, frozen or {}),
            key=jax.random.key_data(jax.random.key(0) if key is None else key),
            average=None if average_from is None else trainable,
            average_from=None if average_from is None else np.array(average_from, np.int32),
            apply_fn=apply_fn,
            tx=tx,
        )

    @property
    def trainable(self) -> Variables:
        return {"params": self.params, "batch_stats": self.batch_stats}

    @property
    def variables(self) -> Variables:
        """The frozen and the trainable variables, as `apply_fn` takes them."""
        return merge_variables(self.frozen, self.trainable)

    def update_average(self) -> TrainState:
        if self.average_from is None:
            return self
        weight = 1 / jnp.maximum(self.step - self.average_from, 1)
        return self.replace(average=optax.incremental_update(self.trainable, self.average, weight))


_replicate = jax.pmap(lambda tree, _: tree, DEVICE_AXIS, in_axes=(None, 0), out_axes=None)


def replicate(tree: Any) -> Any:
    """Copy the arrays of `tree` to every device."""
    if isinstance(tree, TrainState) and tree.frozen and jax.process_count() == 1:
        # Frozen arrays are never donated, so they can share memory with the caller's.
        state = replicate(tree.replace(frozen={}))
        return state.replace(frozen=jax.device_put(tree.frozen, state.step.sharding))
    return _replicate(tree, np.zeros(jax.local_device_count(), np.float32))
