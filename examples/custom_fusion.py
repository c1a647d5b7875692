"""Fuses the scales through a learned gate on each of their features.

To use the run later: bach-jax predict RUN image.png --out out --import examples/custom_fusion.py
"""

import tempfile

import flax.linen as nn
from jax import Array
from ml_collections import ConfigDict

import bach_jax


@bach_jax.register("fusion", "gated")
class GatedFusion(nn.Module):
    dropout: float

    @nn.compact
    def __call__(self, z: Array, *, train: bool) -> Array:
        """[batch, scales, features] -> [batch, scales × features]."""
        concatenated = z.reshape(len(z), -1)
        gates = nn.sigmoid(nn.Dense(concatenated.shape[-1])(concatenated))
        return nn.Dropout(self.dropout, deterministic=not train)(gates * concatenated)


def get_config() -> ConfigDict:
    config = bach_jax.load_config("demo", {"split.folds": 2, "split.fold": 0})
    config.model.fusion = "gated"
    config.gated = {"dropout": 0.1}
    return config


if __name__ == "__main__":
    result = bach_jax.train(get_config(), tempfile.mkdtemp(prefix="bach-jax-"))
    print(f"Balanced accuracy {result.metrics['balanced_accuracy']:.2f}, in {result.path}")
    (variables,) = bach_jax.load(result.path).variables
    print("The gate's kernel:", variables["params"]["fusion"]["Dense_0"]["kernel"].shape)
