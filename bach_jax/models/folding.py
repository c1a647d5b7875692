"""Folds BatchNorm into the preceding convolution, whose kernel is smaller than its output."""

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

from bach_jax.models.classifier import Classifier
from bach_jax.models.variables import Variables


def fold_batch_norm(model: Classifier, variables: Variables) -> Variables:
    """Return variables that give the same outputs while the encoder uses its running statistics.

    Each BatchNorm then only adds a bias. This function is differentiable.
    """
    epsilon = model.encoder.spec.batch_norm_epsilon
    if epsilon is None:
        return variables
    flat = flatten_dict(variables)
    norms = [path[:-1] for path in flatten_dict(variables["batch_stats"]) if path[-1] == "var"]
    for norm in (path for path in norms if path[0] == "encoder"):
        conv = (*norm[:-1], norm[-1].replace("bn", "conv").replace("downsample.1", "downsample.0"))
        scale, bias = ("params", *norm, "scale"), ("params", *norm, "bias")
        mean, var = ("batch_stats", *norm, "mean"), ("batch_stats", *norm, "var")
        kernel = ("params", *conv, "kernel")

        gain = flat[scale] * jax.lax.rsqrt(flat[var] + epsilon)
        flat[kernel] = flat[kernel] * gain[None, None, None]
        flat[bias] = flat[bias] - flat[mean] * gain
        flat[scale] = jnp.ones_like(gain)
        flat[mean] = jnp.zeros_like(gain)
        flat[var] = jnp.full_like(gain, 1 - epsilon)
    return unflatten_dict(flat)
