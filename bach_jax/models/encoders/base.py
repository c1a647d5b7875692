"""The base class of encoders: a Flax module that runs a sequence of named stages."""

import dataclasses
from collections.abc import Mapping, Sequence

import flax.linen as nn
from jax import Array

from bach_jax.models.layers import global_average_pool

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclasses.dataclass(frozen=True)
class EncoderSpec:
    stages: tuple[str, ...]  # the last turns a map [n, h, w, c] into vectors [n, features]
    # The paper fuses after AlexNet's conv1, conv3 or conv4. These stages correspond to them.
    fusion_points: Mapping[str, str] = dataclasses.field(default_factory=dict)
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    min_size: int = 1
    # Input pixels per micro-batch on a CPU. It bounds memory, but amortizes reading the weights.
    pixels_per_pass: int = 16 * 224**2
    unused_layers: tuple[str, ...] = ()  # checkpoint layers to skip, such as the ImageNet head
    # Set this if each BatchNorm follows the convolution of the same name, to enable folding.
    batch_norm_epsilon: float | None = None
    # Input pixels per cell of the last map, if overlapping windows can share that map.
    shared_stride: int | None = None
    map_stage: int = -2  # the index of the stage whose output Grad-CAM reads


class Encoder(nn.Module):
    """Name the layers as in torch, and torch's weights load without a mapping of names."""

    @property
    def spec(self) -> EncoderSpec:
        raise NotImplementedError

    def stage(self, name: str, x: Array, train: bool) -> Array:
        """Create and apply the layers of the stage `name`, as a compact method does."""
        raise NotImplementedError

    @nn.compact
    def __call__(
        self, x: Array, *, train: bool = False, stages: Sequence[str] | None = None
    ) -> Array:
        """Standardized images [n, h, w, 3] -> [n, features]. `stages` selects a subsequence."""
        for name in self.spec.stages if stages is None else stages:
            x = self.stage(name, x, train)
        return x

    @nn.nowrap
    def to_feature_map(self, x: Array) -> Array:
        """Reshape the output of `spec.map_stage` to [..., h, w, c]."""
        return x


class PlainEncoder(Encoder):
    """Wraps a module from [n, h, w, 3] to a map or to vectors as an encoder of two stages."""

    network: nn.Module

    def setup(self) -> None:
        nn.share_scope(self, self.network)  # its variables keep their own paths

    @property
    def spec(self) -> EncoderSpec:
        return EncoderSpec(("network", "pool"))

    def stage(self, name: str, x: Array, train: bool) -> Array:
        if name == "pool":
            return global_average_pool(x)
        x = self.network(x, train=train)
        return x if x.ndim == 4 else x.reshape(len(x), 1, 1, -1)
