"""Multiple-instance learning: an ensemble of small models that each classify a bag of tiles."""

import collections
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bach_jax.models.aggregators import GatedAttention, MeanAggregator, TopK, pool_by_attention
from bach_jax.models.heads import LinearHead
from bach_jax.models.whitening import Whitening
from bach_jax.ops.matmul import matmul

# The members' per-tile values [batch, tiles, any features], keyed by `_get_summary_key`.
TileSummaries = dict[str, Array]
SHARED_SUMMARY = "tiles"

# Members share one learning rate. A single linear layer needs larger steps than a deeper network,
# and a single bias needs larger steps than each of a kernel's hundreds of weights.
DETECTOR_GAIN, BIAS_GAIN = 4, 100


class TileFusion(nn.Module):
    """Applies a fusion of vectors to each tile: [batch, tiles, width] -> [batch, tiles, any].

    A tile's features are laid out as [sections, scales, features]. A dense window has two sections,
    its means and its standard deviations.
    """

    fusion: nn.Module
    scale_count: int
    section_count: int

    def __call__(self, tiles: Array, *, train: bool) -> Array:
        row_count = tiles.shape[0] * tiles.shape[1]
        by_scale = tiles.reshape(row_count, self.section_count, self.scale_count, -1).swapaxes(1, 2)
        fused = self.fusion(by_scale.reshape(row_count, self.scale_count, -1), train=train)
        return fused.reshape(*tiles.shape[:2], -1)


class PooledMember(nn.Module):
    """Any aggregator and a head: [batch, tiles, width] -> logits [batch, classes]."""

    aggregator: nn.Module
    head: nn.Module
    fusion: TileFusion | None = None

    def __call__(self, tiles: Array, mask: Array, *, train: bool) -> Array:
        return self.pool_tiles(self.summarize_tiles(tiles, train=train), mask, train=train)

    @property
    def is_built_in(self) -> bool:
        """A weighted mean commutes with a linear head, so each tile reduces to its logits."""
        is_mean = type(self.aggregator) in (MeanAggregator, GatedAttention)
        return is_mean and type(self.head) is LinearHead

    @property
    def reads_whitened(self) -> bool:
        """A network learns its own projection, and whitening would mix the scales of a fusion."""
        return isinstance(self.aggregator, MeanAggregator) and self.fusion is None

    def summarize_tiles(self, tiles: Array, *, train: bool) -> Array:
        if not self.is_built_in:
            return tiles
        tiles = self.fusion(tiles, train=train) if self.fusion else tiles
        scores = jnp.zeros((*tiles.shape[:2], 1))
        if isinstance(self.aggregator, GatedAttention):
            tiles, scores = self.aggregator.score_windows(tiles, train=train)
        return jnp.concatenate([self.head(tiles, train=train), scores], axis=2)

    def pool_tiles(self, summaries: Array, mask: Array, *, train: bool) -> Array:
        if self.is_built_in:
            return pool_by_attention(summaries[..., :-1], summaries[..., -1:], mask)
        tiles = self.fusion(summaries, train=train) if self.fusion else summaries
        return self.head(self.aggregator(tiles, mask, train=train), train=train)


class LinearMember(PooledMember):
    """A linear model of the mean standardized tile. It is fitted without gradient steps."""

    @property
    def reads_whitened(self) -> bool:
        return False


class TopKMember(nn.Module):
    """Each class's logit is the mean of the top k scores of that class's detector.

    The `background` class, which is the absence of the others, has no detector. One would only add
    noise from the most normal-looking tiles.
    """

    class_count: int
    background: int | None
    bag_size: int  # the maximum tile count of a bag in training
    fusion: TileFusion | None = None

    is_built_in = True

    def setup(self) -> None:
        detectors = self.class_count - (self.background is not None)
        self.bias = self.param("bias", nn.initializers.zeros, (1, detectors))
        self.aggregator = TopK(detectors, reference_bag_size=self.bag_size)

    @property
    def reads_whitened(self) -> bool:
        return self.fusion is None

    def get_kernel(self) -> Array:
        """Return the detectors' weights [width, detectors]."""
        return self.variables["params"]["aggregator"]["detect"]["kernel"]

    def summarize_tiles(self, tiles: Array, *, train: bool) -> Array:
        tiles = self.fusion(tiles, train=train) if self.fusion else tiles
        return self.aggregator.score_windows(tiles)

    def compute_logits(self, pooled_scores: Array) -> Array:
        """[batch, detectors] -> [batch, classes]."""
        logits = DETECTOR_GAIN * pooled_scores + BIAS_GAIN * self.bias
        if self.background is None:
            return logits
        before, after = jnp.split(logits, [self.background], axis=1)
        return jnp.concatenate([before, jnp.zeros((len(logits), 1)), after], axis=1)


Member = PooledMember | TopKMember


class BagEnsemble(nn.Module):
    """Whitens a bag, and combines the logits of the members that the variables contain.

    All members train together, and a run then gives each kind a weight. Tiles are summarized
    independently before they are pooled, so a large bag can be read in chunks.
    """

    members: Mapping[str, Member]

    def setup(self) -> None:
        self.whitening = Whitening()
        self.calibration = Calibration()

    def __call__(self, tiles: Array, mask: Array, *, train: bool = False) -> Array:
        """[batch, tiles, width] -> logits [batch, classes]."""
        return self.pool_tiles(self.summarize_tiles(tiles, train=train), mask, train=train)

    def compute_member_logits(
        self, tiles: Array, mask: Array, *, train: bool = False
    ) -> dict[str, Array]:
        """Return each member's logits [batch, classes]."""
        return self.pool_by_member(self.summarize_tiles(tiles, train=train), mask, train=train)

    def compute_detector_norms(self, *, train: bool = False) -> dict[str, Array]:
        """Return the squared norm of each top-k member's coefficients."""
        return {
            name: jnp.square(DETECTOR_GAIN * member.get_kernel()).sum()
            for name, member in self._get_members().items()
            if isinstance(member, TopKMember)
        }

    def summarize_tiles(
        self, tiles: Array, *, train: bool = False, gates: Array | None = None
    ) -> TileSummaries:
        """`gates` [batch, tiles] scale the tiles, to attribute a prediction."""
        standardized, whitened = self.whitening(tiles)
        summaries = {} if self.is_initializing() else self._apply_detectors(standardized)
        if gates is not None:
            standardized, whitened, summaries = jax.tree.map(
                lambda x: x * gates[:, :, None], (standardized, whitened, summaries)
            )
        return summaries | {
            _get_summary_key(name, member): member.summarize_tiles(
                whitened if member.reads_whitened else standardized, train=train
            )
            for name, member in self._get_members().items()
            if name not in summaries
        }

    def _apply_detectors(self, standardized: Array) -> TileSummaries:
        """Whiten the top-k kernels in place of the tiles, and apply them all in one product."""
        kernels = {
            name: member.get_kernel()
            for name, member in self._get_members().items()
            if isinstance(member, TopKMember) and member.reads_whitened
        }
        return _apply_to_concatenation(
            lambda x: matmul(standardized, self.whitening.whiten_kernel(x), bfloat16=False), kernels
        )

    def pool_by_member(
        self, summaries: TileSummaries, mask: Array, *, train: bool = False
    ) -> dict[str, Array]:
        members = self._get_members()
        top_k = {name: x for name, x in members.items() if isinstance(x, TopKMember)}
        # All top-k members pool alike, and one operation compiles faster than one for each.
        pooled = _apply_to_concatenation(
            lambda x: next(iter(top_k.values())).aggregator.pool_scores(x, mask),
            {name: summaries[name] for name in top_k},
        )
        return {
            name: member.compute_logits(pooled[name])
            if isinstance(member, TopKMember)
            else member.pool_tiles(summaries[_get_summary_key(name, member)], mask, train=train)
            for name, member in members.items()
        }

    def pool_by_kind(
        self, summaries: TileSummaries, mask: Array, *, train: bool = False
    ) -> dict[str, Array]:
        """Average the logits [batch, classes] of each kind's members."""
        by_kind = collections.defaultdict(list)
        for name, logits in self.pool_by_member(summaries, mask, train=train).items():
            by_kind[get_member_kind(name)].append(logits)
        return {kind: jnp.stack(rows).mean(axis=0) for kind, rows in by_kind.items()}

    def pool_tiles(self, summaries: TileSummaries, mask: Array, *, train: bool = False) -> Array:
        """The calibrated logits [batch, classes]."""
        by_kind = self.pool_by_kind(summaries, mask, train=train)
        # The weights and the size bias are fitted after training.
        weights: Any = self.get_variable("constants", "weights", dict.fromkeys(by_kind, 1))
        logits = jnp.stack([weights[kind] * x for kind, x in by_kind.items()]).sum(axis=0)
        if self.has_variable("constants", "size_bias"):
            size_bias: Any = self.get_variable("constants", "size_bias")
            logits -= interpolate_size_bias(mask.sum(axis=1), size_bias)
        return self.calibration(logits)

    def _get_members(self) -> dict[str, Member]:
        return {
            name: member
            for name, member in self.members.items()
            if self.is_initializing() or self.has_variable("params", get_member_path(name))
        }


def _apply_to_concatenation(
    function: Callable[[Array], Array], arrays: Mapping[str, Array]
) -> dict[str, Array]:
    """Apply `function`, which treats each index of the last axis separately, to all `arrays`."""
    if not arrays:
        return {}
    boundaries = np.cumsum([array.shape[-1] for array in arrays.values()])[:-1]
    outputs = function(jnp.concatenate(list(arrays.values()), axis=-1))
    return dict(zip(arrays, jnp.split(outputs, boundaries, axis=-1), strict=True))


def _get_summary_key(name: str, member: Member) -> str:
    """Members with a registered aggregator or head all need the whole tiles, and share them."""
    return name if member.is_built_in else SHARED_SUMMARY


def interpolate_size_bias(tile_counts: Array | np.ndarray, size_bias: Mapping[str, Any]) -> Array:
    """Return the term [bags, classes] that the tile count alone adds to the logits.

    `size_bias` holds that term as `logits` [sizes, classes], measured at `sizes`.
    """
    interpolate = jax.vmap(jnp.interp, in_axes=(None, None, 1), out_axes=1)
    return interpolate(jnp.log(tile_counts), jnp.log(size_bias["sizes"]), size_bias["logits"])


class Calibration(nn.Module):
    @nn.compact
    def __call__(self, logits: Array) -> Array:
        scale = self.variable("constants", "scale", jnp.ones, ()).value
        bias = self.variable("constants", "bias", jnp.zeros, logits.shape[1]).value
        return logits * scale + bias[None]


class IdentityHead(nn.Module):
    """The head of a BagEnsemble, whose members already return logits."""

    class_count: int

    def __call__(self, logits: Array, *, train: bool) -> Array:
        return logits


def get_member_path(name: str) -> str:
    """Return the key under which Flax stores a member's variables."""
    return f"members_{name}"


def format_member_name(kind: str, seed: int) -> str:
    return f"{kind}_{seed}"


def get_member_kind(name: str) -> str:
    return name.rpartition("_")[0]


def get_member_seed(name: str) -> int:
    return int(name.rpartition("_")[2])
