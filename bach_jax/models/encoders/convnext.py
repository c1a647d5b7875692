"""timm's ConvNeXt (Liu et al. 2022), without stochastic depth."""

import flax.linen as nn
from jax import Array

from bach_jax.models.encoders.base import Encoder, EncoderSpec
from bach_jax.models.layers import Conv, LayerNorm, create_mixed_dense, gelu, global_average_pool


class Block(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        width = x.shape[-1]
        y = Conv(width, (7, 7), padding=3, feature_group_count=width, name="conv_dw")(x)
        y = LayerNorm(name="norm")(y)
        y = gelu(create_mixed_dense(4 * width, name="mlp.fc1")(y))
        y = create_mixed_dense(width, name="mlp.fc2")(y)
        gamma = self.param("gamma", nn.initializers.constant(1e-6), (width,))
        return x + y * gamma[None, None, None]


class ConvNeXt(Encoder):
    """The defaults are ConvNeXt-T's."""

    depths: tuple[int, ...] = (3, 3, 9, 3)
    widths: tuple[int, ...] = (96, 192, 384, 768)

    @property
    def spec(self) -> EncoderSpec:
        return EncoderSpec(
            stages=("stem", "stage1", "stage2", "stage3", "stage4", "pool"),
            fusion_points={"conv1": "stage1", "conv3": "stage2", "conv4": "stage3"},
            min_size=32,
            pixels_per_pass=6 * 224**2,
            unused_layers=("head.fc",),
        )

    def stage(self, name: str, x: Array, train: bool) -> Array:
        if name == "stem":
            x = Conv(self.widths[0], (4, 4), strides=4, padding=0, name="stem.0")(x)
            return LayerNorm(name="stem.1")(x)
        if name == "pool":
            return LayerNorm(name="head.norm")(global_average_pool(x))
        i = int(name.removeprefix("stage")) - 1
        if i > 0:
            x = LayerNorm(name=f"stages.{i}.downsample.0")(x)
            x = Conv(self.widths[i], (2, 2), 2, padding=0, name=f"stages.{i}.downsample.1")(x)
        for j in range(self.depths[i]):
            x = Block(name=f"stages.{i}.blocks.{j}")(x)
        return x
