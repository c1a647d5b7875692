"""A four-layer ConvNet, for the demo and for quick tests."""

import flax.linen as nn
from jax import Array

from bach_jax.models.encoders.base import Encoder, EncoderSpec
from bach_jax.models.layers import apply_conv_bn, global_average_pool

_WIDTHS = {"conv1": 16, "conv2": 24, "conv3": 32, "conv4": 48}


class TinyNet(Encoder):
    @property
    def spec(self) -> EncoderSpec:
        return EncoderSpec(
            stages=(*_WIDTHS, "pool"),
            min_size=8,
            pixels_per_pass=96 * 32**2,
            batch_norm_epsilon=1e-5,
            shared_stride=16,
        )

    def stage(self, name: str, x: Array, train: bool) -> Array:
        if name == "pool":
            return global_average_pool(x)
        names = (name, name.replace("conv", "bn"))
        return nn.relu(apply_conv_bn(x, _WIDTHS[name], (3, 3), stride=2, names=names, train=train))
