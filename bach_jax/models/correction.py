"""The term that `refit` adds to a linear head: radial basis functions with compact support.

Each is exactly 0 beyond its radius, so tissue unlike the annotated regions keeps its prediction. A
change to the linear weights would affect every input, by an amount that depends on the training
cohort's features, which a pack must not contain.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from bach_jax.models.variables import Variables

type AnyArray = Any  # of NumPy or JAX

PARAMETER_NAME = "correction"  # in the head's parameters


class Correction(NamedTuple):
    centers: AnyArray  # [units, width]
    radii: AnyArray  # [units]
    logits: AnyArray  # [units, classes]: added to the head's logits
    cellularity: AnyArray  # [units]: added to the logit of a slide window's cellularity

    @classmethod
    def from_variables(cls, variables: Variables) -> Correction | None:
        """Return None for a model that was never refitted."""
        parameters = variables.get("params", {}).get("head", {}).get(PARAMETER_NAME)
        return cls(**parameters) if parameters else None

    def compute_offsets(self, features: AnyArray) -> tuple[Array, Array]:
        """Features [windows, width] -> the logits [windows, classes] and cellularity [windows]."""
        x = jnp.asarray(features, jnp.float32)
        squared_distances = (
            jnp.square(x).sum(axis=1, keepdims=True)
            - 2 * jnp.inner(x, self.centers, precision="highest")
            + jnp.square(self.centers).sum(axis=1)[None]
        )
        activations = compute_activations(squared_distances, self.radii)
        logits = jnp.dot(activations, self.logits, precision="highest")
        return logits, jnp.dot(activations, self.cellularity, precision="highest")


def compute_activations(squared_distances: AnyArray, radii: AnyArray) -> AnyArray:
    """Return [windows, units]: the biweight kernel, which is 1 at a center and 0 at its radius."""
    return (1 - squared_distances / radii[None] ** 2).clip(min=0) ** 2
