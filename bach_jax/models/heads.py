"""Heads turn embeddings [batch, features] into logits [batch, classes]."""

import flax.linen as nn
import numpy as np
from jax import Array

from bach_jax.models.correction import PARAMETER_NAME, Correction
from bach_jax.models.variables import Variables


class LinearHead(nn.Module):
    class_count: int

    @nn.compact
    def __call__(self, x: Array, *, train: bool) -> Array:
        # Always float32: the layer is small, and rounding would change the probabilities directly.
        init = nn.initializers.lecun_uniform()
        logits = nn.Dense(self.class_count, kernel_init=init, precision="highest", name="logits")(x)
        parameters: dict[str, Array] | None = self.get_variable("params", PARAMETER_NAME)
        if parameters:  # only after a refit
            logits += Correction(**parameters).compute_offsets(x)[0]
        return logits


def clip_small_std(std: np.ndarray) -> np.ndarray:
    """Clip `std` from below, so that a nearly constant feature does not get a huge weight."""
    return np.maximum(std, max(float(np.median(std)) / 2, 1e-6))


def create_linear_head_variables(kernel: np.ndarray, bias: np.ndarray) -> Variables:
    """Return a LinearHead's variables from `kernel` [features, classes] and `bias` [classes]."""
    layer = {"kernel": kernel.astype(np.float32), "bias": bias.astype(np.float32)}
    return {"params": {"head": {"logits": layer}}}


HEADS = {"linear": LinearHead}
