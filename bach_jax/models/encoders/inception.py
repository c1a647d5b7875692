"""torchvision's Inception-V3, without the auxiliary head."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from bach_jax.models.encoders.base import Encoder, EncoderSpec
from bach_jax.models.layers import apply_conv_bn, global_average_pool
from bach_jax.ops.pooling import avg_pool, max_pool

_EPSILON = 1e-3


class BasicConv(nn.Module):
    features: int
    size: tuple[int, int]
    stride: int = 1
    padded: bool = True

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        x = apply_conv_bn(
            x,
            self.features,
            self.size,
            names=("conv", "bn"),
            train=train,
            stride=self.stride,
            padded=self.padded,
            epsilon=_EPSILON,
        )
        return nn.relu(x)


def _apply_branch(x: Array, train: bool, name: str, *layers: tuple[int, tuple[int, int]]) -> Array:
    """Apply a sequence of convolutions, each given as (features, kernel size)."""
    for number, (features, size) in enumerate(layers, start=1):
        x = BasicConv(features, size, name=f"{name}_{number}")(x, train)
    return x


def _apply_strided_conv(x: Array, train: bool, name: str, features: int) -> Array:
    return BasicConv(features, (3, 3), stride=2, padded=False, name=name)(x, train)


class InceptionA(nn.Module):
    pool_features: int

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        branches = [
            BasicConv(64, (1, 1), name="branch1x1")(x, train),
            _apply_branch(x, train, "branch5x5", (48, (1, 1)), (64, (5, 5))),
            _apply_branch(x, train, "branch3x3dbl", (64, (1, 1)), (96, (3, 3)), (96, (3, 3))),
            BasicConv(self.pool_features, (1, 1), name="branch_pool")(avg_pool(x), train),
        ]
        return jnp.concatenate(branches, axis=-1)


class InceptionB(nn.Module):
    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        double = _apply_branch(x, train, "branch3x3dbl", (64, (1, 1)), (96, (3, 3)))
        branches = [
            _apply_strided_conv(x, train, "branch3x3", 384),
            _apply_strided_conv(double, train, "branch3x3dbl_3", 96),
            max_pool(x),
        ]
        return jnp.concatenate(branches, axis=-1)


class InceptionC(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        point, row, column = [(self.width, size) for size in ((1, 1), (1, 7), (7, 1))]
        branches = [
            BasicConv(192, (1, 1), name="branch1x1")(x, train),
            _apply_branch(x, train, "branch7x7", point, row, (192, (7, 1))),
            _apply_branch(x, train, "branch7x7dbl", point, column, row, column, (192, (1, 7))),
            BasicConv(192, (1, 1), name="branch_pool")(avg_pool(x), train),
        ]
        return jnp.concatenate(branches, axis=-1)


class InceptionD(nn.Module):
    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        short = _apply_branch(x, train, "branch3x3", (192, (1, 1)))
        long = _apply_branch(x, train, "branch7x7x3", (192, (1, 1)), (192, (1, 7)), (192, (7, 1)))
        branches = [
            _apply_strided_conv(short, train, "branch3x3_2", 320),
            _apply_strided_conv(long, train, "branch7x7x3_4", 192),
            max_pool(x),
        ]
        return jnp.concatenate(branches, axis=-1)


class InceptionE(nn.Module):
    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        single = _apply_branch(x, train, "branch3x3", (384, (1, 1)))
        double = _apply_branch(x, train, "branch3x3dbl", (448, (1, 1)), (384, (3, 3)))
        branches = [
            BasicConv(320, (1, 1), name="branch1x1")(x, train),
            BasicConv(384, (1, 3), name="branch3x3_2a")(single, train),
            BasicConv(384, (3, 1), name="branch3x3_2b")(single, train),
            BasicConv(384, (1, 3), name="branch3x3dbl_3a")(double, train),
            BasicConv(384, (3, 1), name="branch3x3dbl_3b")(double, train),
            BasicConv(192, (1, 1), name="branch_pool")(avg_pool(x), train),
        ]
        return jnp.concatenate(branches, axis=-1)


class InceptionV3(Encoder):
    @property
    def spec(self) -> EncoderSpec:
        return EncoderSpec(
            stages=("stem", "mixed5", "mixed6", "mixed7", "pool"),
            # This equals ImageNet scaling followed by torchvision's `transform_input`.
            mean=(0.5, 0.5, 0.5),
            std=(0.5, 0.5, 0.5),
            min_size=75,
            unused_layers=("fc", "AuxLogits"),
            batch_norm_epsilon=_EPSILON,
        )

    def stage(self, name: str, x: Array, train: bool) -> Array:
        match name:
            case "stem":
                x = _apply_strided_conv(x, train, "Conv2d_1a_3x3", 32)
                x = BasicConv(32, (3, 3), padded=False, name="Conv2d_2a_3x3")(x, train)
                x = BasicConv(64, (3, 3), name="Conv2d_2b_3x3")(x, train)
                x = max_pool(x)
                x = BasicConv(80, (1, 1), name="Conv2d_3b_1x1")(x, train)
                x = BasicConv(192, (3, 3), padded=False, name="Conv2d_4a_3x3")(x, train)
                x = max_pool(x)
            case "mixed5":
                x = InceptionA(32, name="Mixed_5b")(x, train)
                x = InceptionA(64, name="Mixed_5c")(x, train)
                x = InceptionA(64, name="Mixed_5d")(x, train)
            case "mixed6":
                x = InceptionB(name="Mixed_6a")(x, train)
                x = InceptionC(128, name="Mixed_6b")(x, train)
                x = InceptionC(160, name="Mixed_6c")(x, train)
                x = InceptionC(160, name="Mixed_6d")(x, train)
                x = InceptionC(192, name="Mixed_6e")(x, train)
            case "mixed7":
                x = InceptionD(name="Mixed_7a")(x, train)
                x = InceptionE(name="Mixed_7b")(x, train)
                x = InceptionE(name="Mixed_7c")(x, train)
            case "pool":
                x = global_average_pool(x)
        return x
