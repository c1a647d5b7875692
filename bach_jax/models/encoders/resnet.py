"""torchvision's ResNet18 and ResNet50."""

import flax.linen as nn
from jax import Array

from bach_jax.models.encoders.base import Encoder, EncoderSpec
from bach_jax.models.layers import apply_conv_bn, global_average_pool
from bach_jax.ops.pooling import max_pool


class BasicBlock(nn.Module):
    width: int
    stride: int

    @nn.compact
    def __call__(self, x: Array, *, train: bool) -> Array:
        y = apply_conv_bn(
            x, self.width, (3, 3), stride=self.stride, names=("conv1", "bn1"), train=train
        )
        y = apply_conv_bn(nn.relu(y), self.width, (3, 3), names=("conv2", "bn2"), train=train)
        return nn.relu(y + _apply_shortcut(x, y, self.stride, train))


class Bottleneck(nn.Module):
    width: int
    stride: int

    @nn.compact
    def __call__(self, x: Array, *, train: bool) -> Array:
        y = apply_conv_bn(x, self.width, (1, 1), names=("conv1", "bn1"), train=train)
        y = nn.relu(y)
        y = apply_conv_bn(
            y, self.width, (3, 3), stride=self.stride, names=("conv2", "bn2"), train=train
        )
        y = nn.relu(y)
        y = apply_conv_bn(y, 4 * self.width, (1, 1), names=("conv3", "bn3"), train=train)
        return nn.relu(y + _apply_shortcut(x, y, self.stride, train))


def _apply_shortcut(x: Array, y: Array, stride: int, train: bool) -> Array:
    if stride == 1 and x.shape == y.shape:
        return x
    names = ("downsample.0", "downsample.1")
    return apply_conv_bn(x, y.shape[-1], (1, 1), stride=stride, names=names, train=train)


class ResNet(Encoder):
    block: type[BasicBlock | Bottleneck]
    depths: tuple[int, ...]

    @property
    def spec(self) -> EncoderSpec:
        return EncoderSpec(
            stages=("stem", "layer1", "layer2", "layer3", "layer4", "pool"),
            # The ResNet paper calls layer2 and layer3 conv3 and conv4.
            fusion_points={"conv1": "layer1", "conv3": "layer2", "conv4": "layer3"},
            min_size=32,
            pixels_per_pass=(16 if self.block is BasicBlock else 11) * 224**2,
            unused_layers=("fc",),
            batch_norm_epsilon=1e-5,
            shared_stride=32,
        )

    def stage(self, name: str, x: Array, train: bool) -> Array:
        if name == "stem":
            x = apply_conv_bn(x, 64, (7, 7), stride=2, names=("conv1", "bn1"), train=train)
            return nn.relu(max_pool(x, padding=1))
        if name == "pool":
            return global_average_pool(x)
        number = int(name.removeprefix("layer"))
        for index in range(self.depths[number - 1]):
            stride = 2 if index == 0 and number > 1 else 1
            x = self.block(32 * 2**number, stride, name=f"{name}.{index}")(x, train=train)
        return x


def resnet18() -> ResNet:
    return ResNet(BasicBlock, (2, 2, 2, 2))


def resnet50() -> ResNet:
    return ResNet(Bottleneck, (3, 4, 6, 3))
