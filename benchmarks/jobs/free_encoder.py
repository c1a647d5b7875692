"""A config for `embed` whose encoder costs almost nothing, and gives DINOv2-small's 384 values."""

import flax.linen as nn
from jax import Array
from ml_collections import ConfigDict

import bach_jax


@bach_jax.register("encoder", "free")
class FreeEncoder(nn.Module):
    @nn.compact
    def __call__(self, images: Array, *, train: bool) -> Array:
        return nn.Dense(384, use_bias=False, name="fc")(images[:, ::32, ::32].mean(axis=(1, 2)))


def get_config() -> ConfigDict:
    config = bach_jax.load_config("embed")
    config.model.backbone = "free"
    return config
