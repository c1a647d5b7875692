"""torchvision's AlexNet. ReLU follows each pool, which gives the same result with less work."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from bach_jax.models.encoders.base import Encoder, EncoderSpec
from bach_jax.models.layers import Conv, create_mixed_dense
from bach_jax.ops.pooling import max_pool

_POOLED_SIZE = 6


class AlexNet(Encoder):
    @property
    def spec(self) -> EncoderSpec:
        return EncoderSpec(
            stages=("conv1", "conv2", "conv3", "conv4", "conv5", "classifier"),
            min_size=63,
            pixels_per_pass=60 * 224**2,
            unused_layers=("classifier.6",),
        )

    def stage(self, name: str, x: Array, train: bool) -> Array:
        match name:
            case "conv1":
                x = max_pool(Conv(64, (11, 11), strides=4, padding=2, name="features.0")(x))
            case "conv2":
                x = max_pool(Conv(192, (5, 5), padding=2, name="features.3")(x))
            case "conv3":
                x = Conv(384, (3, 3), padding=1, name="features.6")(x)
            case "conv4":
                x = Conv(256, (3, 3), padding=1, name="features.8")(x)
            case "conv5":
                x = Conv(256, (3, 3), padding=1, name="features.10")(x)
            case "classifier":
                x = _apply_adaptive_pool(max_pool(x))
                x = x.transpose(0, 3, 1, 2).reshape(len(x), -1)  # torch flattens channel first
                x = nn.Dropout(0.5, deterministic=not train, name="classifier.0")(x)
                x = nn.relu(create_mixed_dense(4096, name="classifier.1")(x))
                x = nn.Dropout(0.5, deterministic=not train, name="classifier.3")(x)
                x = create_mixed_dense(4096, name="classifier.4")(x).astype(jnp.float32)
        return nn.relu(x)


def _apply_adaptive_pool(x: Array) -> Array:
    """[n, h, w, c] -> [n, 6, 6, c]."""
    if x.shape[1:3] == (_POOLED_SIZE, _POOLED_SIZE):
        return x
    rows, columns = _compute_adaptive_bins(x.shape[1]), _compute_adaptive_bins(x.shape[2])
    return jnp.einsum("nhwc,ih,jw->nijc", x, rows, columns, precision="highest")


def _compute_adaptive_bins(size: int) -> np.ndarray:
    """Return the weights [6, size] of torch's adaptive average pool along one axis."""
    bins, positions = np.arange(_POOLED_SIZE)[:, None], np.arange(size)[None]
    starts = bins * size // _POOLED_SIZE
    is_in_bin = (positions >= starts) & (positions * _POOLED_SIZE < (bins + 1) * size)
    return (is_in_bin / is_in_bin.sum(axis=1, keepdims=True)).astype(np.float32)
