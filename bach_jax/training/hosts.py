"""Coordinates the processes of a multi-host run. With one process, nothing is communicated."""

import json
import os
import re
import socket
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax._src.distributed import global_state
from jax.experimental import multihost_utils

from bach_jax.core.errors import InputError

_DEVICE_DIRECTORY = Path("/dev")
_TIMEOUT_MILLISECONDS = 300_000  # equal to JAX's timeout for the processes to start


class VisibleGpus(NamedTuple):
    """The GPUs that one process sees. Processes with equal values see the same GPUs."""

    host: str
    ids: str | None  # CUDA_VISIBLE_DEVICES
    binding: str | None = None  # distinguishes SLURM tasks that each number their GPUs from 0


def initialize_distributed(
    coordinator: str | None, process_count: int | None, process_index: int | None
) -> None:
    """Connect the processes. JAX reads omitted arguments from SLURM, Open MPI or a TPU pod."""
    if coordinator and not re.fullmatch(r".+:\d+", coordinator):
        raise InputError(f"--coordinator={coordinator} has no port. Write it as HOST:PORT.")
    # JAX would otherwise handle SIGTERM itself, and the run could not save a checkpoint.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(
            coordinator,
            process_count,
            process_index,
            cluster_detection_method="deactivate" if coordinator else None,
            coordinator_bind_address=coordinator,  # or it would listen on every interface
        )
    except (ValueError, RuntimeError) as error:
        reason = str(error).splitlines()[0]
        remedy = "Install mpi4py" if "mpi4py" in reason else "Start the command with srun or mpirun"
        raise InputError(
            f"Cannot connect to the other processes ({reason}). {remedy}, or give --coordinator, "
            "--processes and --process."
        ) from error
    if global_state.num_processes > 1:
        # Only process 0 writes the cache. If it alone had a cache hit, the others would wait
        # indefinitely for it to autotune its part of the GPU kernels.
        jax.config.update("jax_enable_compilation_cache", False)
    # JAX's default is one GPU for each task of a cluster, and otherwise all GPUs for each process.
    visible_gpus = _gather_visible_gpus(detect_visible_gpus())
    if not os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        jax.config.update(
            "jax_cuda_visible_devices", assign_gpus(visible_gpus)[global_state.process_id]
        )
    # Connect now, because the first collective has a shorter timeout than later ones.
    broadcast_from_leader(np.int32(0))


def detect_visible_gpus() -> VisibleGpus:
    return VisibleGpus(socket.gethostname(), os.environ.get("CUDA_VISIBLE_DEVICES"), _get_binding())


def _get_binding() -> str | None:
    """Return a value that differs between tasks which SLURM has bound to different GPUs."""
    environment = os.environ
    tasks_per_gpu = environment.get("SLURM_NTASKS_PER_GPU")
    tres_binding = re.search(r"gpu:([^+]+)", environment.get("SLURM_TRES_BIND", ""))
    option = environment.get("SLURM_GPU_BIND") or (tres_binding[1] if tres_binding else "")
    if not option and tasks_per_gpu:
        option = f"single:{tasks_per_gpu}"  # the bindings that SLURM implies
    elif not option and "SLURM_GPUS_PER_TASK" in environment:
        option = "per_task"
    kind, _, argument = option.removeprefix("verbose,").partition(":")

    # A task's cgroup denies access to the other tasks' device files.
    device_paths = sorted(_DEVICE_DIRECTORY.glob("nvidia[0-9]*"))
    devices = ",".join(path.name for path in device_paths if os.access(path, os.R_OK))
    can_share = kind == "closest" and bool(devices)
    if kind in ("", "none") or (kind == "single" and argument != "1") or can_share:
        return devices or None
    return environment.get("SLURM_PROCID")


def _gather_visible_gpus(local_gpus: VisibleGpus) -> list[VisibleGpus]:
    """Use the coordinator's key-value store, since a collective would initialize all GPUs."""
    client: Any = global_state.client
    client.key_value_set(f"bach_jax/gpus/{global_state.process_id}", json.dumps(local_gpus))
    visible_gpus = []
    for process in range(global_state.num_processes):
        value = client.blocking_key_value_get(f"bach_jax/gpus/{process}", _TIMEOUT_MILLISECONDS)
        visible_gpus.append(VisibleGpus(*json.loads(value)))
    return visible_gpus


def assign_gpus(visible_gpus: Sequence[VisibleGpus]) -> list[str]:
    """Return each process's `jax_cuda_visible_devices`: indices into its GPUs, or "all"."""
    gpu_counts = []
    for gpus in visible_gpus:
        process_count = visible_gpus.count(gpus)
        if gpus.ids:
            count = len(gpus.ids.split(","))
            if count < process_count:
                raise InputError(
                    f"{process_count} processes on {gpus.host} see the same {count} GPU(s). Start "
                    "fewer, or assign GPUs with CUDA_VISIBLE_DEVICES or SLURM's --gpus-per-task."
                )
            gpu_counts.append(count // process_count)
        elif process_count > 1:
            gpu_counts.append(1)  # the GPUs cannot be counted before they are initialized
    if not gpu_counts:
        return ["all"] * len(visible_gpus)

    gpu_count = min(gpu_counts)  # pmap needs the same number of devices in every process
    assignments = []
    for process, gpus in enumerate(visible_gpus):
        first = gpu_count * visible_gpus[:process].count(gpus)
        assignments.append(",".join(str(index) for index in range(first, first + gpu_count)))
    return assignments


def is_leader() -> bool:
    """Return whether this is process 0, which alone reads and writes the run directory."""
    return jax.process_index() == 0


def broadcast_from_leader(tree: Any) -> Any:
    if jax.process_count() == 1:
        return tree
    return multihost_utils.broadcast_one_to_all(jax.device_get(tree))


def reduce_any(flag: bool) -> bool:
    if jax.process_count() == 1:
        return flag
    return bool(multihost_utils.process_allgather(np.int32(flag)).any())


def reduce_min(number: int) -> int:
    if jax.process_count() == 1:
        return number
    return int(multihost_utils.process_allgather(np.int32(number)).min())


def count_local_processes() -> int:
    """Count the processes that share this host's memory. Every process must call this."""
    if jax.process_count() == 1:
        return 1
    host = np.uint32(zlib.crc32(socket.gethostname().encode()))
    return int((multihost_utils.process_allgather(host) == host).sum())


@contextmanager
def propagate_errors() -> Iterator[None]:
    """Raise in every process if one has an input error. The others would otherwise wait for it."""
    try:
        yield
    except InputError, OSError:
        reduce_any(True)
        raise
    if reduce_any(False):
        raise InputError("Another process of this run reported an error. See its message.")


def check_same_fingerprint(fingerprint: str) -> None:
    """Raise InputError unless all processes have the same hexadecimal `fingerprint`."""
    local_value = np.frombuffer(bytes.fromhex(fingerprint), np.uint8)
    if reduce_any(not np.array_equal(broadcast_from_leader(local_value), local_value)):
        raise InputError("The processes have different settings or data. Give all the same.")


def shutdown_distributed() -> None:
    """Release the worker processes before process 0 evaluates."""
    if jax.process_count() > 1:
        jax.distributed.shutdown()
