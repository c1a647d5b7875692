"""The memory limits of the host and of the devices."""

import os
from pathlib import Path

import jax
import psutil

_PROCESS_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def get_host_memory_limit() -> int:
    """Return the bytes that this job may use. psutil reports only the whole machine's memory."""
    return min([psutil.virtual_memory().total, *_read_cgroup_limits(), *_read_slurm_limits()])


def _read_cgroup_limits() -> list[int]:
    """Include the limits of ancestor cgroups, since SLURM sets a job's limit on one of them."""
    if not _PROCESS_CGROUPS.exists():  # not Linux
        return []
    files = []
    for line in _PROCESS_CGROUPS.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        process_group = Path(name.lstrip("/"))
        for group in (process_group, *process_group.parents):
            if not controllers:  # version 2
                files.append(_CGROUP_ROOT / group / "memory.max")
            elif "memory" in controllers.split(","):
                files.append(_CGROUP_ROOT / "memory" / group / "memory.limit_in_bytes")
    # A container sees only some of these groups.
    limits = [file.read_text().strip() for file in files if os.access(file, os.R_OK)]
    return [int(limit) for limit in limits if limit != "max"]


def _read_slurm_limits() -> list[int]:
    """Return SLURM's limits, which some clusters enforce by polling, without a cgroup."""

    def read_int(name: str) -> int:
        return int(os.environ.get(name) or 0)

    megabytes = [
        read_int("SLURM_MEM_PER_NODE"),
        read_int("SLURM_MEM_PER_CPU") * read_int("SLURM_CPUS_ON_NODE"),
        read_int("SLURM_MEM_PER_GPU") * read_int("SLURM_GPUS_ON_NODE"),
    ]
    return [limit * 2**20 for limit in megabytes if limit]  # --mem=0 asks for the whole node


def get_device_memory_limit() -> int:
    stats = jax.local_devices()[0].memory_stats() or {}
    return int(stats.get("bytes_limit") or get_host_memory_limit() // jax.local_device_count())


def get_device_memory_budget() -> int:
    """Return the bytes that a program may allocate on each device.

    This is half of the free memory, since the program's working memory must be contiguous, and GPU
    autotuning needs memory too.
    """
    stats = [device.memory_stats() or {} for device in jax.local_devices()]
    return (
        get_device_memory_limit()
        - max(device_stats.get("bytes_in_use", 0) for device_stats in stats)
    ) // 2


def get_working_memory(compiled: jax.stages.Compiled) -> int:
    """Return the bytes that a call allocates on one device, or 0 if that is not reported."""
    stats = compiled.memory_analysis()
    if stats is None:
        return 0
    return int(stats.temp_size_in_bytes + stats.output_size_in_bytes - stats.alias_size_in_bytes)
