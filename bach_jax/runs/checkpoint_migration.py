"""Resumes a fold from a checkpoint of formats 1 to 3, which is a list of unnamed arrays."""

from collections.abc import Sequence

import numpy as np
import optax
from flax.traverse_util import flatten_dict, unflatten_dict

from bach_jax.config.method_settings import FineTuneSettings
from bach_jax.config.settings import Settings
from bach_jax.models import initialization
from bach_jax.models.encoders.base import Encoder
from bach_jax.models.variables import VariablePath, Variables, split_variables
from bach_jax.runs.migrations import downgrade_variable_path
from bach_jax.training.state import TrainState


def upgrade_state(
    settings: Settings,
    encoder: Encoder,
    initial_state: TrainState,
    arrays: Sequence[np.ndarray],
    step: int,
) -> TrainState:
    """`arrays` are the unfrozen variables, the optimizer state, and the weight average if any."""
    method, size, remaining_arrays = settings.method, settings.crops.size, iter(arrays)
    assert isinstance(method, FineTuneSettings)  # no other method had checkpoints
    stages = initialization.map_layers_to_stages(encoder, size)
    trainable = flatten_dict(initial_state.trainable)

    def get_stored_path(path: VariablePath) -> VariablePath:
        return downgrade_variable_path(path, stages[path[2]]) if path[1] == "encoder" else path

    def read_tree(template: Variables) -> Variables:
        paths = sorted(flatten_dict(template), key=get_stored_path)
        tree = {path: next(remaining_arrays) for path in paths}
        return unflatten_dict({path: array for path, array in tree.items() if path in trainable})

    _, unfrozen = split_variables(
        initial_state.variables,
        lambda path: initialization.is_frozen(encoder, size, method.frozen, path),
    )
    variables, moment_names = read_tree(unfrozen), ["trace"]
    if method.optimizer == "adamw":
        next(remaining_arrays)  # Adam's step count
        moment_names = ["mu", "nu"]
    moments = {name: read_tree({"params": initial_state.params})["params"] for name in moment_names}
    count = np.array(step, np.int32)
    return initial_state.replace(
        step=count,
        params=variables["params"],
        batch_stats=variables.get("batch_stats", {}),
        opt_state=optax.tree.set(initial_state.opt_state, count=count, **moments),
        average=initial_state.average and {"batch_stats": {}, **read_tree(unfrozen)},
    )
