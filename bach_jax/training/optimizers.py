"""The built-in optimizers and learning rate schedules."""

from functools import partial
from typing import Any

import jax
import optax

from bach_jax.config import registry
from bach_jax.config.method_settings import OptimizationSettings
from bach_jax.config.settings import Settings

_MOMENTUM = 0.9


def create_schedule(kind: str, peak_rate: float, steps: int) -> optax.Schedule:
    """`cosine` warms up for a tenth of the steps, and then decays to zero."""
    if kind == "constant":
        return optax.constant_schedule(peak_rate)
    warm_up_steps = steps // 10
    initial_rate = peak_rate / max(warm_up_steps, 1)
    warm_up_schedule = optax.linear_schedule(initial_rate, peak_rate, max(warm_up_steps - 1, 1))
    decay_schedule = optax.cosine_decay_schedule(peak_rate, steps - warm_up_steps)
    return optax.join_schedules([warm_up_schedule, decay_schedule], [warm_up_steps])


def _mask_kernels(params: Any) -> Any:
    return jax.tree.map(lambda array: array.ndim > 1, params)


def create_optimizer(settings: Settings, steps: int) -> optax.GradientTransformation:
    """Create the optimizer that `train.optimizer` names, with a schedule of `steps` steps."""
    method = settings.method
    assert isinstance(method, OptimizationSettings) and method.learning_rate
    decay = optax.add_decayed_weights(method.weight_decay, mask=_mask_kernels)
    built_in = {
        "sgd": lambda rate: optax.chain(decay, optax.sgd(rate, _MOMENTUM)),
        "nesterov": lambda rate: optax.chain(decay, optax.sgd(rate, _MOMENTUM, nesterov=True)),
        "adamw": partial(optax.adamw, weight_decay=method.weight_decay, mask=_mask_kernels),
    }
    schedule = create_schedule(method.schedule, method.learning_rate, steps)
    return registry.get_component("optimizer", settings, built_in)(schedule)
