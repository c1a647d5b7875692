"""Vision Transformers: ViT and DINOv2, with register tokens and SwiGLU. Names follow timm."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from bach_jax.models.encoders.base import IMAGENET_MEAN, IMAGENET_STD, Encoder, EncoderSpec
from bach_jax.models.layers import (
    Conv,
    LayerNorm,
    apply_split_dense,
    create_mixed_dense,
    gelu,
    standardize,
)
from bach_jax.ops.matmul import attention
from bach_jax.ops.precision import get_current_precision


@dataclasses.dataclass(frozen=True)
class ViTConfig:
    """An architecture, as read from a checkpoint. The defaults are ViT-S/16's."""

    size: int = 224
    patch: int = 16
    width: int = 384
    depth: int = 12
    heads: int = 6
    hidden: int = 1536
    prefix: int = 1  # the class token, and any registers
    swiglu: bool = False
    layer_scale: bool = False
    epsilon: float = 1e-6
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD

    @property
    def grid_size(self) -> int:
        return self.size // self.patch

    @property
    def token_count(self) -> int:
        return self.prefix + self.grid_size**2


class Attention(nn.Module):
    head_count: int

    @nn.compact
    def __call__(self, x: Array, queries: slice = slice(None)) -> Array:
        """Return outputs for the tokens in `queries`, each of which attends to all tokens."""
        n, tokens, width = x.shape
        q, k, v = (
            part.reshape(n, tokens, self.head_count, -1).swapaxes(1, 2)
            for part in apply_split_dense(x, 3 * width, 3, name="qkv")
        )
        output = attention(q[:, :, queries], k, v, get_current_precision())
        return create_mixed_dense(width, name="proj")(output.swapaxes(1, 2).reshape(n, -1, width))


class Mlp(nn.Module):
    hidden_size: int
    swiglu: bool

    @nn.compact
    def __call__(self, x: Array) -> Array:
        if self.swiglu:
            gate, value = jnp.split(
                create_mixed_dense(2 * self.hidden_size, name="fc1")(x), 2, axis=-1
            )
            y = nn.silu(gate) * value
        else:
            y = gelu(create_mixed_dense(self.hidden_size, name="fc1")(x))
        return create_mixed_dense(x.shape[-1], name="fc2")(y)


class LayerScale(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        return x * self.param("scale", nn.initializers.ones, x.shape[-1:])[None, None]


class Block(nn.Module):
    config: ViTConfig

    @nn.compact
    def __call__(self, x: Array, queries: slice = slice(None)) -> Array:
        config = self.config
        y = Attention(config.heads, name="attn")(
            LayerNorm(config.epsilon, name="norm1")(x), queries
        )
        x = x[:, queries] + (LayerScale(name="ls1")(y) if config.layer_scale else y)
        y = LayerNorm(config.epsilon, name="norm2")(x)
        y = Mlp(config.hidden, config.swiglu, name="mlp")(y)
        return x + (LayerScale(name="ls2")(y) if config.layer_scale else y)


class ViT(Encoder):
    """The embedding concatenates a summary of each block in `blocks`, starting with the last.

    Between stages, the summaries of earlier blocks are appended to the tokens as extra rows.
    """

    config: ViTConfig
    blocks: tuple[int, ...]  # counted from 1; blocks after the last of them are omitted
    # A summary is the class token, followed by nothing (`class`), by the mean patch token (`mean`),
    # or by each channel's mean, maximum and minimum over the patches (`extremes`).
    pooling: str = "mean"
    remat: bool = False  # the backward pass recomputes each block, and stores only its input

    @property
    def spec(self) -> EncoderSpec:
        depth = self.blocks[-1]
        return EncoderSpec(
            stages=("embed", *(f"block{number}" for number in range(1, depth + 1)), "pool"),
            mean=self.config.mean,
            std=self.config.std,
            min_size=self.config.size,
            pixels_per_pass=6 * 224**2,
            unused_layers=tuple(f"blocks.{i}" for i in range(depth, self.config.depth)),
            # The input of the first summarized block, since later patch tokens do not affect it.
            map_stage=self.blocks[0] - 1,
        )

    def stage(self, name: str, x: Array, train: bool) -> Array:
        if name == "embed":
            return self._embed_patches(x)
        x, summaries = x[:, : self.config.token_count], x[:, self.config.token_count :]
        if name == "pool":
            last = self._summarize_tokens(LayerNorm(self.config.epsilon, name="norm")(x))
            return jnp.concatenate([last, summaries], axis=1).reshape(len(x), -1)

        number = int(name.removeprefix("block"))
        block_type = nn.remat(Block, static_argnums=(2,)) if self.remat else Block
        block = block_type(self.config, name=f"blocks.{number - 1}")
        if self.pooling == "class" and number == self.blocks[-1]:
            # The patch tokens are not used again, so most of this block can be skipped.
            x = jnp.concatenate([block(x, slice(1)), x[:, 1:]], axis=1)
        else:
            x = block(x, slice(None))
        if number in self.blocks[:-1]:
            summary = self._summarize_tokens(standardize(x, self.config.epsilon))
            summaries = jnp.concatenate([summaries, summary], axis=1)
        return jnp.concatenate([x, summaries], axis=1)

    def _embed_patches(self, x: Array) -> Array:
        """[n, size, size, 3] -> tokens [n, prefix + side², width]."""
        config, init = self.config, nn.initializers.normal(0.02)
        patch = (config.patch, config.patch)
        x = Conv(config.width, patch, strides=patch, padding=0, name="patch_embed.proj")(x)
        x = x.reshape(len(x), -1, config.width)
        x = x + self.param("pos_embed", init, (config.grid_size**2, config.width))[None]
        prefix = self.param("prefix_tokens", init, (config.prefix, config.width))
        return jnp.concatenate([jnp.broadcast_to(prefix, (len(x), *prefix.shape)), x], axis=1)

    def _summarize_tokens(self, x: Array) -> Array:
        """The class token, and statistics of the patch tokens: [n, 1, 2 or 4, width]."""
        x = jax.lax.optimization_barrier(x)  # or XLA normalizes x again for each statistic
        patches = x[:, self.config.prefix :]
        rows = [x[:, 0]]
        if self.pooling != "class":
            rows.append(patches.mean(axis=1))
        if self.pooling == "extremes":
            rows += [patches.max(axis=1), patches.min(axis=1)]
        return jnp.stack(rows, axis=1)

    @nn.nowrap
    def to_feature_map(self, x: Array) -> Array:
        patches = x[..., self.config.prefix : self.config.token_count, :]
        return patches.reshape(*x.shape[:-2], self.config.grid_size, self.config.grid_size, -1)
