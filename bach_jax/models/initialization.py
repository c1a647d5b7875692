"""Initializes a classifier's variables, and selects the frozen ones."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from bach_jax.core.errors import InputError
from bach_jax.models.classifier import Classifier
from bach_jax.models.dense import DenseClassifier
from bach_jax.models.encoders.base import Encoder
from bach_jax.models.variables import VariablePath, Variables

Pretrained = Mapping[VariablePath, np.ndarray]
Shapes = dict[VariablePath, tuple[int, ...]]


def _init_variables(model: Classifier, scale_count: int, size: int, key: jax.Array) -> dict:
    if isinstance(model, DenseClassifier):
        scale_count, size = 1, size * model.downsample_factors[-1]
    return flatten_dict(model.init(key, jnp.zeros((1, scale_count, size, size, 3))))


@functools.lru_cache(8)
def compute_variable_shapes(model: Classifier, scale_count: int, size: int) -> Shapes:
    arrays = jax.eval_shape(lambda: _init_variables(model, scale_count, size, jax.random.key(0)))
    return {path: array.shape for path, array in arrays.items()}


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _init_random_variables(
    model: Classifier,
    scale_count: int,
    size: int,
    excluded_paths: frozenset[VariablePath],
    key: jax.Array,
) -> dict:
    # Under jit, the excluded arrays are never computed.
    variables = _init_variables(model, scale_count, size, key)
    return {path: array for path, array in variables.items() if path not in excluded_paths}


def initialize_variables(
    model: Classifier, scale_count: int, size: int, key: jax.Array, pretrained: Pretrained
) -> Variables:
    """Return the `pretrained` variables, and random values for all others."""
    initialized = _init_random_variables(model, scale_count, size, frozenset(pretrained), key)
    return unflatten_dict({**initialized, **pretrained})


@functools.lru_cache(8)
def map_layers_to_stages(encoder: Encoder, size: int) -> dict[str, str]:
    """Map each name directly under `encoder` in the variables to its stage."""
    stages: dict[str, str] = {}
    x = jax.ShapeDtypeStruct((1, size, size, 3), jnp.float32)
    for stage in encoder.spec.stages:
        init = functools.partial(encoder.init_with_output, stages=[stage])
        x, variables = jax.eval_shape(init, jax.random.key(0), x)
        stages |= {path[1]: stage for path in flatten_dict(variables)}
    return stages


def get_frozen_stages(encoder: Encoder, setting: str) -> tuple[str, ...]:
    """Return the stages that `model.frozen=setting` excludes from training."""
    stages = encoder.spec.stages
    counts = {name: count for count, name in enumerate(("none", *stages[:-1]))}
    counts |= {"encoder": len(stages), "all": len(stages)}
    if setting not in counts:
        raise InputError(f"model.frozen must be one of {', '.join(counts)}, not '{setting}'.")
    return stages[: counts[setting]]


def is_frozen(encoder: Encoder, size: int, setting: str, path: VariablePath) -> bool:
    stages = get_frozen_stages(encoder, setting)
    if path[1] != "encoder" or not stages:
        return False
    return stages == encoder.spec.stages or map_layers_to_stages(encoder, size)[path[2]] in stages
