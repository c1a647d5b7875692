"""The memory that a job may use, on mock nodes and GPUs."""

import os
from types import SimpleNamespace

import pytest
from support.common import create_quick_config

from bach_jax.config.loading import resolve_settings
from bach_jax.config.settings import Settings
from bach_jax.core.errors import InputError
from bach_jax.images.crops import CropGeometry
from bach_jax.methods import capacity
from bach_jax.training import memory
from bach_jax.workflows.train import load_model

GIB = 2**30
NO_LIMIT = 9223372036854771712  # as version 1 writes it


@pytest.fixture(autouse=True)
def node(tmp_path, monkeypatch):
    """512 GiB, and no job."""
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=512 * GIB))
    monkeypatch.setattr(memory, "_PROCESS_CGROUPS", tmp_path / "cgroups")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize(
    ("cgroups", "files", "gib"),
    [
        ("0::/job/task", {"job/memory.max": 16 * GIB, "job/task/memory.max": "max"}, 16),
        ("0::/job/task", {"job/task/memory.max": "max", "other/memory.max": GIB}, 512),
        ("0::/", {"memory.max": 8 * GIB}, 8),
        ("4:memory:/job/task\n0::/", {"memory/job/memory.limit_in_bytes": 16 * GIB}, 16),
        ("4:memory:/docker/abc", {"memory/memory.limit_in_bytes": 8 * GIB}, 8),
        ("4:memory:/\n3:cpu:/job", {"memory/memory.limit_in_bytes": NO_LIMIT}, 512),
    ],
)
def test_the_smallest_cgroup_limit_applies(tmp_path, cgroups, files, gib):
    (tmp_path / "cgroups").write_text(f"{cgroups}\n")
    for name, limit in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{limit}\n")
    assert memory.get_host_memory_limit() == gib * GIB


@pytest.mark.parametrize(
    ("variables", "gib"),
    [
        ({"MEM_PER_NODE": "16384"}, 16),
        ({"MEM_PER_NODE": "0"}, 512),
        ({"MEM_PER_CPU": "2048", "CPUS_ON_NODE": "6"}, 12),
        ({"MEM_PER_GPU": "8192", "GPUS_ON_NODE": "4", "CPUS_ON_NODE": "6"}, 32),
    ],
)
def test_slurms_limit_applies(monkeypatch, variables, gib):
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert memory.get_host_memory_limit() == gib * GIB


def test_a_batch_that_fits_the_node_but_not_the_job_is_refused(monkeypatch):
    settings = resolve_settings(create_quick_config("unused", train__batch_size=60_000))
    load_model(settings)
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "1024")
    with pytest.raises(InputError, match=r"1 GB are available\. Lower train\.batch_size"):
        load_model(settings)


@pytest.mark.parametrize(
    ("device_gb", "job_gb", "processes", "others_fit", "is_on_device"),
    [
        (24, 64, 1, True, True),
        (23, 14, 1, True, True),  # error correction takes some of a GPU's memory
        (16, 64, 1, True, False),
        (80, 12, 1, True, False),
        (80, 32, 4, True, False),
        (80, 64, 1, False, False),
    ],
)
def test_bach_stays_on_a_24_gb_gpu_if_every_host_has_enough_memory(
    monkeypatch, device_gb, job_gb, processes, others_fit, is_on_device
):
    device = SimpleNamespace(memory_stats=lambda: {"bytes_limit": 0.75 * device_gb * 1e9})
    monkeypatch.setattr("jax.local_devices", lambda: [device])
    monkeypatch.setattr("jax.default_backend", lambda: "gpu")
    monkeypatch.setenv("SLURM_MEM_PER_NODE", str(job_gb * 10**9 // 2**20))
    monkeypatch.setattr(capacity.hosts, "count_local_processes", lambda: processes)
    monkeypatch.setattr(capacity.hosts, "reduce_any", lambda flag: flag or not others_fit)
    monkeypatch.setattr(capacity.device_dataset, "pack_rois", lambda *_: "packed")
    monkeypatch.setattr(capacity, "replicate", lambda images: images)
    image = SimpleNamespace(image_size=(2048, 1536), downsample_factor=1.0)
    bach = SimpleNamespace(
        images=[SimpleNamespace(image=image, is_slide=False)] * 400,
        cohort=SimpleNamespace(samples=[]),
        crops=CropGeometry((224, 448, 896), 224, "random", 8, 8, 0.3),
    )
    needed = capacity.device_dataset.compute_packed_bytes(bach.crops, [image] * 400)
    assert needed == pytest.approx(6.7e9, abs=0.05e9)
    images = capacity.create_device_dataset(Settings.from_flat({}), bach)
    assert images == ("packed" if is_on_device else None)
