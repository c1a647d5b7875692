"""Splits a global batch into one shard for each device, and each shard into micro-batches."""

import dataclasses
import functools
import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

BATCH_NORM_GROUP_SIZE = 4  # examples that share BatchNorm statistics
MAX_PADDING_FRACTION = 0.12  # of the examples in a shard


class MicroBatch(NamedTuple):
    """The examples that one device processes at once.

    Weights are 0 for padding. A sum with them, added over the micro-batches and averaged over the
    devices, is the mean over the global batch.
    """

    data: Any  # a tree of arrays [examples, ...]
    indices: Any  # [examples], in the global batch
    weights: Any  # [examples]
    group_weights: Any  # [BatchNorm groups]

    def average_metrics(self, metrics: dict[str, Array]) -> dict[str, Array]:
        for name, values in metrics.items():
            if jnp.shape(values) != self.weights.shape:
                raise ValueError(
                    f"The {name} has the shape {jnp.shape(values)}, but must have one value for "
                    f"each example, {self.weights.shape}. The training step computes the mean, so "
                    "that it can exclude padding."
                )
        return {name: jnp.sum(self.weights * values) for name, values in metrics.items()}


@dataclasses.dataclass(frozen=True)
class BatchPartition:
    batch_size: int
    group_size: int  # consecutive examples that must be in the same micro-batch
    micro_batch_count: int  # on each device
    device_count: int
    micro_batch_size: int

    @classmethod
    def create(
        cls, batch_size: int, has_batch_norm: bool, device_count: int, max_micro_batch_size: int
    ) -> BatchPartition:
        group_size = min(BATCH_NORM_GROUP_SIZE, batch_size) if has_batch_norm else 1
        groups_per_device = math.ceil(math.ceil(batch_size / group_size) / device_count)
        count = math.ceil(groups_per_device / max(1, max_micro_batch_size // group_size))
        # Add micro-batches until padding is at most MAX_PADDING_FRACTION.
        while -groups_per_device % count > MAX_PADDING_FRACTION * groups_per_device:
            count += 1
        micro_batch_size = math.ceil(groups_per_device / count) * group_size
        return cls(batch_size, group_size, count, device_count, micro_batch_size)

    @property
    def group_count(self) -> int:
        return math.ceil(self.batch_size / self.group_size)

    def limit_micro_batch_size(self, max_size: int) -> BatchPartition:
        """Return a partition with the same shards, and micro-batches of at most `max_size`."""
        return self.create(self.batch_size, self.group_size > 1, self.device_count, max_size)

    def assign_examples(self) -> tuple[np.ndarray, np.ndarray]:
        """Return example indices, and a mask that is False for padding.

        Both are [micro-batches, devices, micro_batch_size]. Indices wrap around at the end of the
        batch, so that an incomplete BatchNorm group is padded identically on any device count.
        They also wrap around at the end of a shard, so that a device reads no other shard.
        """
        shard_size = math.ceil(self.group_count / self.device_count) * self.group_size
        shape = (self.micro_batch_count, 1, self.micro_batch_size)
        offsets = np.arange(math.prod(shape)).reshape(shape)
        indices = np.arange(self.device_count)[None, :, None] * shard_size + offsets % shard_size
        return indices % self.batch_size, (indices < self.batch_size) & (offsets < shard_size)

    def list_local_examples(self) -> np.ndarray:
        """Return the sorted indices of the examples that this process's devices need."""
        return np.unique(self.assign_examples()[0][:, _get_local_devices()])

    def split_batch(self, batch: Any) -> Iterator[MicroBatch]:
        """Split a batch of `list_local_examples`. Every array gains a leading device axis."""
        for rows, *constants in self._local_micro_batches:
            yield MicroBatch(jax.tree.map(operator.itemgetter(rows), batch), *constants)

    @functools.cached_property
    def _local_micro_batches(self) -> list[MicroBatch]:
        """The `data` of each is its rows in a batch of `list_local_examples`."""
        all_indices, masks = (array[:, _get_local_devices()] for array in self.assign_examples())
        local_examples = np.unique(all_indices)
        return [
            MicroBatch(
                np.searchsorted(local_examples, indices),
                indices.astype(np.int32),
                mask * np.float32(self.device_count / self.batch_size),
                mask[:, :: self.group_size] * np.float32(self.device_count / self.group_count),
            )
            for indices, mask in zip(all_indices, masks, strict=True)
        ]


def _get_local_devices() -> slice:
    start = jax.process_index() * jax.local_device_count()
    return slice(start, start + jax.local_device_count())
