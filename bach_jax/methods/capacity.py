"""Decides before fine-tuning how much of a batch, and of a cohort, fits in memory."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from bach_jax.config.method_settings import FineTuneSettings
from bach_jax.config.settings import Settings
from bach_jax.core.errors import InputError
from bach_jax.datasets import device_dataset
from bach_jax.datasets.dataset import Dataset
from bach_jax.datasets.device_dataset import DeviceDataset
from bach_jax.features.pipeline import Pipeline
from bach_jax.training import hosts
from bach_jax.training.memory import get_device_memory_limit, get_host_memory_limit
from bach_jax.training.partition import BatchPartition
from bach_jax.training.state import replicate

_HOST_BATCH_COUNT = 8  # being prefetched, and each held twice while it is stacked
_DEVICE_MEMORY_FRACTION = 0.4  # for the images, which are held twice while they are copied


def plan_batch_partition(
    settings: Settings, pipeline: Pipeline, has_batch_norm: bool
) -> BatchPartition:
    """Plan the largest useful micro-batches. `fit` splits those that a device cannot hold."""
    options = _get_options(settings)
    max_size = options.micro_batch or pipeline.get_max_micro_batch_size() // _get_bag_size(settings)
    return BatchPartition.create(options.batch_size, has_batch_norm, jax.device_count(), max_size)


def check_batch_memory(settings: Settings, pipeline: Pipeline) -> None:
    """Raise InputError for a batch that certainly does not fit."""
    partition = plan_batch_partition(settings, pipeline, settings.model.batch_norm == "groups")
    model, scale_count, size = pipeline.model, len(settings.crops.fields), settings.crops.size
    example_pixels = _get_bag_size(settings) * scale_count * size**2
    host_bytes = _HOST_BATCH_COUNT * partition.batch_size * example_pixels * 3
    remedy = "Lower train.batch_size or crops.size."
    _check_memory(host_bytes // jax.process_count(), get_host_memory_limit(), remedy)
    if jax.default_backend() != "cpu":
        partition = partition.limit_micro_batch_size(1)  # the smallest that `fit` tries
    if partition.micro_batch_size * example_pixels <= 4 * model.encoder.spec.pixels_per_pass:
        return  # an ordinary size, which is not worth the seconds that tracing takes

    def compute_residuals() -> object:
        window_count = partition.micro_batch_size * _get_bag_size(settings)
        images = jnp.zeros((window_count, scale_count, size, size, 3))
        variables = model.init(jax.random.key(0), images)
        return jax.vjp(lambda variables: model.apply(variables, images), variables)[1]

    leaves = jax.tree.leaves(jax.eval_shape(compute_residuals))
    # XLA recomputes some residuals, and bfloat16 halves the rest.
    device_bytes = sum(math.prod(x.shape) * np.dtype(x.dtype).itemsize for x in leaves) // 3
    can_split = partition.micro_batch_size > partition.group_size
    remedy = f"Lower {'train.micro_batch or ' if can_split else ''}crops.size."
    _check_memory(device_bytes, get_device_memory_limit(), remedy)


def create_device_dataset(settings: Settings, dataset: Dataset) -> DeviceDataset | None:
    """Copy the cohort to every device, if train.crops_on lets the devices extract the crops."""
    options = _get_options(settings)
    is_cpu_default = options.crops_on == "auto" and jax.default_backend() == "cpu"
    if options.cache or options.crops_on == "host" or is_cpu_default:
        return None
    images = [prepared.image for prepared in dataset.images]
    max_bytes = min(
        device_dataset.MAX_BYTES,
        int(_DEVICE_MEMORY_FRACTION * get_device_memory_limit()),
        get_host_memory_limit() // (2 * hosts.count_local_processes()),  # each packs its own copy
    )
    needs_host = (
        any(sample.slide_labels for sample in dataset.cohort.samples)
        or settings.model.aggregator != "none"
        or options.augmentation != "none"
        or device_dataset.compute_packed_bytes(dataset.crops, images) > max_bytes
    )
    # Hosts may differ in memory, and all must compile the same step.
    if not hosts.reduce_any(needs_host):
        return replicate(device_dataset.pack_rois(dataset.crops, images))
    if options.crops_on == "device":
        raise InputError(
            f"train.crops_on=device takes up to {max_bytes / 1e9:.1f} GB of images here, and no "
            "slides, aggregator or train.augmentation. Set it to auto."
        )
    return None


def _get_options(settings: Settings) -> FineTuneSettings:
    assert isinstance(settings.method, FineTuneSettings)
    return settings.method


def _get_bag_size(settings: Settings) -> int:
    return 1 if settings.model.aggregator == "none" else _get_options(settings).bag_size


def _check_memory(required_bytes: int, available_bytes: int, remedy: str) -> None:
    if required_bytes > available_bytes:
        raise InputError(
            f"A batch needs at least {required_bytes / 1e9:,.0f} GB of memory, and "
            f"{available_bytes / 1e9:.0f} GB are available. {remedy}"
        )
