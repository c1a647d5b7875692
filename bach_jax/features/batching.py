"""Groups inputs into batches of fixed size, and keeps two in flight on the local devices."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from bach_jax.core.prefetch import prefetch_map
from bach_jax.images.prepared_image import PreparedImage
from bach_jax.models.variables import Variables
from bach_jax.training import memory

# One window's arguments. The last is its color maps [weights, 5, 3], one for each set of weights.
type Inputs = tuple[np.ndarray, ...]

_AXIS = "windows"
_CONCURRENT_BATCHES = 2  # one is stacked and copied while the other runs
_LARGE_TO_SMALL_RATIO = 8
# The host memory that one batch may hold, for each device.
_MAX_BATCH_BYTES = 2**27  # in inputs and outputs
_MAX_PENDING_IMAGE_BYTES = 2**28  # in the ROIs that wait for it
_MAX_JOBS_PER_SLOT = 16  # including jobs without inputs, for each slot of a small batch


@functools.cache
def _get_mesh() -> Mesh:
    return Mesh(np.array(jax.local_devices()), (_AXIS,))


def replicate_variables(variables: Variables) -> Variables:
    return jax.device_put(variables, NamedSharding(_get_mesh(), PartitionSpec()))


def shard_over_devices(
    function: Callable[..., Array],
    batched_argument_count: int,
    compiler_options: dict[str, Any] | None = None,
) -> Callable[..., Array]:
    """Jit `function`, with its first argument replicated and the others sharded on axis 0."""
    spec = PartitionSpec(_AXIS)
    specs = (PartitionSpec(), *[spec] * batched_argument_count)
    return jax.jit(
        jax.shard_map(function, mesh=_get_mesh(), in_specs=specs, out_specs=spec, check_vma=False),
        compiler_options=compiler_options,
    )


class BatchedProgram:
    """A function from `shard_over_devices`, with its weights and its batch sizes.

    A CPU has one batch size. An accelerator has a large one, and a small one for the remainder, so
    that a single ROI neither compiles the large batch nor is padded to it.
    """

    def __init__(self, function: Any, weights: Sequence[Variables], max_batch_size: int) -> None:
        """`max_batch_size` is for each device, and applies if memory allows."""
        self._function, self._weights = function, list(map(replicate_variables, weights))
        self._batch_sharding = NamedSharding(_get_mesh(), PartitionSpec(_AXIS))
        self._on_cpu = jax.default_backend() == "cpu"
        self.device_count, self.max_batch_size = _get_mesh().size, max(1, max_batch_size)
        ratio = 1 if self._on_cpu else _LARGE_TO_SMALL_RATIO
        self.small_batch_size = self.device_count * max(1, self.max_batch_size // ratio)
        self._large_batch_size = self.small_batch_size if self._on_cpu else None
        self._executables: dict[int, Any] = {}

    def get_large_batch_size(self, example: Inputs) -> int:
        """The first call compiles the small batch, to measure its memory."""
        if self._large_batch_size is None:
            self._large_batch_size = self.device_count * self._fit_batch_size(example)
            self.small_batch_size = min(self.small_batch_size, self._large_batch_size)
        return self._large_batch_size

    def _fit_batch_size(self, example: Inputs) -> int:
        """Return the large batch size for one device."""
        compiled = self.compile_batch(self.small_batch_size, example)
        measured_size, output = self.small_batch_size // self.device_count, compiled.out_info
        output_bytes = len(self._weights) * math.prod(output.shape[1:]) * output.dtype.itemsize
        host_bytes = sum(array.nbytes for array in example) + output_bytes
        # This treats all working memory as proportional to the batch size, which overestimates it.
        device_bytes = host_bytes + memory.get_working_memory(compiled) / measured_size
        device_budget = memory.get_device_memory_budget() / _CONCURRENT_BATCHES
        limit = min(_MAX_BATCH_BYTES / host_bytes, device_budget / device_bytes)
        # Halving gives few distinct sizes, so that later commands hit the compilation cache.
        size = min(self.max_batch_size, _LARGE_TO_SMALL_RATIO * measured_size)
        while size > max(limit, 1):
            size //= 2
        return size

    def compile_batch(self, size: int, example: Inputs) -> Any:
        if size not in self._executables:
            shapes = [
                jax.ShapeDtypeStruct((size, *x.shape), x.dtype, sharding=self._batch_sharding)
                for x in (*example[:-1], example[-1][0])
            ]
            self._executables[size] = self._function.lower(self._weights[0], *shapes).compile()
        return self._executables[size]

    def run(self, inputs: Sequence[Inputs], size: int) -> list[np.ndarray]:
        """Return [weights, ...] for each of `inputs`. All batches are dispatched before waiting."""
        compiled, batches = self.compile_batch(size, inputs[0]), []
        padded = [*inputs, *[inputs[-1]] * (-len(inputs) % size)]
        for batch in itertools.batched(padded, size, strict=True):
            *arrays, color_maps = map(np.stack, zip(*batch, strict=True))
            arrays = jax.device_put(arrays, self._batch_sharding)  # once, for all the weights
            outputs = []
            for index, variables in enumerate(self._weights):
                outputs.append(compiled(variables, *arrays, color_maps[:, index]))
                if self._on_cpu:  # a CPU allocates a call's working memory when it is dispatched
                    outputs[-1].block_until_ready()
            batches.append(outputs)
        rows = [row for outputs in jax.device_get(batches) for row in np.stack(outputs, axis=1)]
        return rows[: len(inputs)]


class Job(NamedTuple):
    program: BatchedProgram
    inputs: Inputs | None  # None if the job only marks a position in the output order
    source: PreparedImage | None = None
    tag: Any = None  # for the caller


def run_jobs(jobs: Iterable[Job], is_sequential: bool = False) -> Iterator[tuple[Job, np.ndarray]]:
    """Yield each job in order, with its outputs [weights, ...], which are empty without inputs.

    Batches run on threads, while the caller's thread fills the next and consumes the previous.
    """
    thread_count = 1 if is_sequential else _CONCURRENT_BATCHES
    for batch, rows in prefetch_map(_run_batch, _iterate_batches(jobs), thread_count):
        outputs = iter(rows)
        yield from ((job, next(outputs) if job.inputs else np.empty(0)) for job in batch)


def _run_batch(batch_and_size: tuple[list[Job], int]) -> tuple[list[Job], list[np.ndarray]]:
    batch, size = batch_and_size
    inputs = [job.inputs for job in batch if job.inputs]
    return batch, batch[0].program.run(inputs, size) if inputs else []


def _iterate_batches(jobs: Iterable[Job]) -> Iterator[tuple[list[Job], int]]:
    """Yield jobs with their batch size. It is compiled here, or both threads would compile it."""
    for program, program_jobs in itertools.groupby(jobs, lambda job: job.program):
        while batch := _take_batch(program, program_jobs):
            inputs, size = [job.inputs for job in batch if job.inputs], 0
            if inputs:
                is_full = len(inputs) == program.get_large_batch_size(inputs[0])
                size = len(inputs) if is_full else program.small_batch_size
                program.compile_batch(size, inputs[0])
            yield batch, size


def _take_batch(program: BatchedProgram, jobs: Iterator[Job]) -> list[Job]:
    """Take the jobs that fill a large batch, or fewer if they would hold too much memory."""
    batch: list[Job] = []
    input_count = roi_bytes = 0
    for job in itertools.islice(jobs, _MAX_JOBS_PER_SLOT * program.small_batch_size):
        source, previous = job.source, batch[-1].source if batch else None
        if source and previous and not source.is_slide and source.image is not previous.image:
            roi_bytes += 3 * math.prod(source.image.image_size)
        batch.append(job)
        input_count += bool(job.inputs)
        is_full = job.inputs and input_count == program.get_large_batch_size(job.inputs)
        if is_full or roi_bytes > program.device_count * _MAX_PENDING_IMAGE_BYTES:
            break
    return batch
