"""Compiles a pipeline's kernels for the local devices, and chooses their batch sizes."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from bach_jax.features.batching import BatchedProgram, replicate_variables, shard_over_devices
from bach_jax.features.pipeline import Pipeline
from bach_jax.images.crops import Block
from bach_jax.io.resize import Shape
from bach_jax.models.classifier import Classifier
from bach_jax.models.folding import fold_batch_norm
from bach_jax.models.layers import WINOGRAD_KERNELS
from bach_jax.models.stage_split import LateStages
from bach_jax.models.tracing import TracedProgram
from bach_jax.models.variables import Variables, split_variables
from bach_jax.ops.precision import Precision, use_precision

# On a CPU, a batch is about one ROI, so that a single ROI is not mostly padding.
_CPU_DENSE_TILES, _CPU_WINDOWS, _CPU_CACHED_MAPS = 4, 15, 36
_CPU_UNBATCHED_SIZE = 448  # a batch of crops of this size or more misses a CPU's cache

_fold_batch_norm = jax.jit(fold_batch_norm, static_argnums=0)


def select_encoding_variables(variables: Variables) -> Variables:
    return split_variables(variables, lambda path: path[1] in ("encoder", "fusion"))[0]


def prepare_variables(model: Classifier, variables: Variables) -> Variables:
    """Return the encoding variables on the devices, with BatchNorm folded into the kernels."""
    variables = replicate_variables(select_encoding_variables(variables))
    if model.encoder.spec.batch_norm_epsilon is None:  # jit would copy every array
        return variables
    return _fold_batch_norm(model, variables)


def trace_model(pipeline: Pipeline, variables: Variables) -> TracedProgram:
    """Trace the model's part of the kernel, for a batch of one."""
    crops, variables = pipeline.crops, select_encoding_variables(variables)
    crop_shape = (crops.size, crops.size, 3)
    if crops.is_dense:
        return TracedProgram(pipeline.model, "feature_map", variables, (1, *crop_shape))
    input_shape = (1, len(crops.fields_of_view), *crop_shape)
    return TracedProgram(pipeline.model, "embed", variables, input_shape)


def create_program(
    pipeline: Pipeline, precision: Precision, variables: Sequence[Variables]
) -> BatchedProgram:
    """Create the program of `pipeline.embed`, or of `compute_tile_maps` for dense windows."""
    batch_size = pipeline.get_max_micro_batch_size() // pipeline.orientations
    if precision.cpu_kernels:
        if isinstance(pipeline.model, LateStages):
            batch_size = _CPU_CACHED_MAPS
        elif pipeline.crops.is_dense:
            batch_size = min(batch_size, _CPU_DENSE_TILES)
        elif pipeline.crops.size < _CPU_UNBATCHED_SIZE:
            batch_size = min(batch_size, _CPU_WINDOWS)
        else:
            batch_size = 1
            variables = [{**v, **_transform_kernels(pipeline, precision, v)} for v in variables]
    return BatchedProgram(_shard_kernel(pipeline, precision, None), variables, batch_size)


def create_sheet_program(
    pipeline: Pipeline, precision: Precision, variables: Sequence[Variables], block: Block
) -> BatchedProgram:
    """Create the program of `pipeline.embed_sheets`, for blocks with the shape of `block`."""
    batch_pixels = pipeline.get_max_micro_batch_size() * pipeline.crops.size**2
    batch_size = (
        1
        if precision.cpu_kernels
        else batch_pixels // math.prod(pipeline.crops.get_sheet_size(block))
    )
    return BatchedProgram(_shard_kernel(pipeline, precision, block.shape), variables, batch_size)


@functools.lru_cache(64)
def _shard_kernel(
    pipeline: Pipeline, precision: Precision, sheet_shape: Shape | None
) -> Callable[..., Array]:
    def encode(variables: Variables, *inputs: Array) -> Array:
        with use_precision(precision):
            if pipeline.crops.is_dense:
                tiles, nuclei_fits, color_maps = inputs
                return pipeline.compute_tile_maps(variables, tiles, color_maps, nuclei_fits)
            crops, color_maps = inputs
            if sheet_shape:
                return pipeline.embed_sheets(variables, crops, color_maps, sheet_shape)
            return pipeline.embed(variables, crops, color_maps)

    return shard_over_devices(
        encode, 3 if pipeline.crops.is_dense else 2, precision.compiler_options
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def _transform_kernels(pipeline: Pipeline, precision: Precision, variables: Variables) -> Variables:
    """Precompute the Winograd kernels, whose cost a batch of one cannot amortize."""
    crops = pipeline.crops
    images = jnp.zeros((1, len(crops.fields_of_view), crops.size, crops.size, 3))
    with use_precision(precision):
        _, kernels = pipeline.model.apply(
            variables, images, method="embed", mutable=WINOGRAD_KERNELS
        )
    return dict(kernels)
