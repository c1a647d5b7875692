"""Two real processes, joined over loopback."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import unittest.mock

import numpy as np
import pytest
from support.common import create_quick_config, create_train_command, get_probabilities, read_csv

from bach_jax.core.errors import InputError
from bach_jax.training import hosts
from bach_jax.training.hosts import VisibleGpus, assign_gpus, initialize_distributed
from bach_jax.workflows.train import train

# SGD, since Adam turns rounding in tiny gradients into whole steps. Float32, since `auto` is
# bfloat16 on some CPUs, whose rounding is coarser than the tolerance.
CHANGES = {
    "train__precision": "float32",
    "train__optimizer": "sgd",
    "train__steps": 12,
    "train__batch_size": 12,
    "train__checks": 1,
    "train__keep_every": 8,
}


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def start_processes(cohort, workdirs, **changes):
    address = f"127.0.0.1:{find_free_port()}"
    return [
        subprocess.Popen(
            [
                *create_train_command(cohort, workdir, **CHANGES, **changes),
                f"--coordinator={address}",
                "--processes=2",
                f"--process={index}",
            ],
            stderr=subprocess.PIPE,
            text=True,
        )
        for index, workdir in enumerate(workdirs)
    ]


def wait_for_processes(processes):
    try:
        messages = [process.communicate(timeout=240)[1] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert not any("Traceback" in message for message in messages), messages
    return [process.returncode for process in processes]


def test_two_processes_give_the_result_of_one_and_one_can_resume_their_run(
    cohort, tmp_path, without_page
):
    def read_result(name):
        return get_probabilities(read_csv(tmp_path / name / "predictions.csv"))

    train(create_quick_config(cohort, **CHANGES), tmp_path / "one")
    workdirs = [tmp_path / "two", tmp_path / "unused"]

    # A signal to the second process alone stops both, and the first saves.
    processes = start_processes(cohort, workdirs, train__checkpoint_seconds=0)
    while not list(workdirs[0].glob("fold_0/checkpoints/2")):
        assert processes[0].poll() is None, processes[0].stderr.read()
        time.sleep(0.005)
    processes[1].send_signal(signal.SIGTERM)
    assert wait_for_processes(processes) == [143, 143]
    assert not list(workdirs[0].glob("*/model.safetensors"))

    shutil.copytree(workdirs[0], tmp_path / "handed")
    train(create_quick_config(cohort, **CHANGES), tmp_path / "handed")
    assert wait_for_processes(start_processes(cohort, workdirs)) == [0, 0]
    assert not workdirs[1].exists()
    for name in ("two", "handed"):
        np.testing.assert_allclose(read_result(name), read_result("one"), atol=1e-4)


FOUR_GPUS = VisibleGpus("a", "0,1,2,3")


@pytest.mark.parametrize(
    ("visible_gpus", "expected"),
    [
        ([FOUR_GPUS, FOUR_GPUS._replace(host="b")], ["0,1,2,3", "0,1,2,3"]),
        ([FOUR_GPUS] * 4, ["0", "1", "2", "3"]),
        ([FOUR_GPUS, FOUR_GPUS._replace(host="b")] * 2, ["0,1", "0,1", "2,3", "2,3"]),
        ([FOUR_GPUS, FOUR_GPUS, FOUR_GPUS._replace(host="b")], ["0,1", "2,3", "0,1"]),
        ([VisibleGpus("a", "2,3")] * 2, ["0", "1"]),
        ([VisibleGpus("a", "0,1"), VisibleGpus("a", "2,3")], ["0,1", "0,1"]),
        ([VisibleGpus("a", "0,1", "0"), VisibleGpus("a", "0,1", "1")], ["0,1", "0,1"]),
        ([VisibleGpus("a", None), VisibleGpus("b", None)], ["all", "all"]),
        ([VisibleGpus("a", None)] * 2, ["0", "1"]),
    ],
)
def test_processes_that_see_the_same_gpus_divide_them(visible_gpus, expected):
    assert assign_gpus(visible_gpus) == expected


def test_more_processes_than_gpus_are_refused():
    with pytest.raises(InputError, match="5 processes on a see the same 4 GPU"):
        assign_gpus([FOUR_GPUS] * 5)


def test_a_coordinator_needs_a_port():
    with pytest.raises(InputError, match="HOST:PORT"):
        initialize_distributed("127.0.0.1", 2, 0)


INITIALIZE_SCRIPT = """
import json, sys, jax
from bach_jax.training import hosts
hosts.initialize_distributed(*json.loads(sys.argv[1]))
gpus = jax.config.values["jax_cuda_visible_devices"]
print(json.dumps([gpus, jax.config.jax_enable_compilation_cache, hosts.count_local_processes()]))
"""


def run_distributed(*processes):
    """Each process's GPUs, whether it caches compiled code, and the processes on its host."""
    node = {**os.environ, "JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": "0,1,2,3"}
    started = []
    for arguments, environment in processes:
        command = [sys.executable, "-c", INITIALIZE_SCRIPT, json.dumps(arguments)]
        started.append(subprocess.Popen(command, env=node | environment, stdout=subprocess.PIPE))
    try:
        outputs = [process.communicate(timeout=120)[0] for process in started]
    finally:
        for process in started:
            process.kill()
    return [json.loads(output.splitlines()[-1]) for output in outputs]


def test_one_slurm_task_takes_all_the_gpus_of_its_node():
    port = str(find_free_port())
    slurm = {
        "SLURM_JOB_ID": "1",
        "SLURM_STEP_NODELIST": "127.0.0.1",
        "SLURM_NTASKS": "1",
        "SLURM_PROCID": "0",
        "SLURM_LOCALID": "0",
        "JAX_COORDINATOR_PORT": port,
        "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}",
    }
    assert run_distributed(([None, None, None], slurm)) == [["0,1,2,3", True, 1]]


def test_two_processes_on_a_host_divide_its_gpus_and_cache_no_code():
    address = f"127.0.0.1:{find_free_port()}"
    first, second = run_distributed(([address, 2, 0], {}), ([address, 2, 1], {}))
    assert first == ["0,1", False, 2]
    assert second == ["2,3", False, 2]


@pytest.mark.parametrize(
    ("variables", "is_exclusive"),
    [
        ({"SLURM_GPUS_PER_TASK": "1"}, True),
        ({"SLURM_NTASKS_PER_GPU": "1"}, True),
        ({"SLURM_GPU_BIND": "verbose,single:1"}, True),
        ({"SLURM_GPU_BIND": "closest"}, True),
        ({"SLURM_TRES_BIND": "gres/gpu:map_gpu:0,1"}, True),
        ({"SLURM_NTASKS_PER_GPU": "2"}, False),
        ({"SLURM_GPUS_PER_TASK": "1", "SLURM_GPU_BIND": "none"}, False),
        ({}, False),
    ],
)
def test_slurm_tasks_that_each_see_gpu_0_are_refused_only_if_they_share_it(
    tmp_path, monkeypatch, variables, is_exclusive
):
    monkeypatch.setattr(hosts, "_DEVICE_DIRECTORY", tmp_path)
    tasks = []
    for task_id in "01":
        environment = variables | {"CUDA_VISIBLE_DEVICES": "0", "SLURM_PROCID": task_id}
        with unittest.mock.patch.dict(os.environ, environment, clear=True):
            tasks.append(hosts.detect_visible_gpus())
    if is_exclusive:
        assert assign_gpus(tasks) == ["0", "0"]
    else:
        with pytest.raises(InputError, match="same 1 GPU"):
            assign_gpus(tasks)


def test_device_files_show_which_tasks_share_their_closest_gpus(tmp_path, monkeypatch):
    tasks = []
    for task_id, device_name in enumerate(["nvidia0", "nvidia0", "nvidia2", "nvidia2"]):
        (directory := tmp_path / str(task_id)).mkdir()
        (directory / device_name).touch()
        monkeypatch.setattr(hosts, "_DEVICE_DIRECTORY", directory)
        environment = {"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_GPU_BIND": "closest"}
        with unittest.mock.patch.dict(os.environ, environment, SLURM_PROCID=str(task_id)):
            tasks.append(hosts.detect_visible_gpus())
    assert assign_gpus(tasks) == ["0", "1", "0", "1"]


def test_open_mpi_5_without_mpi4py_names_the_remedy(monkeypatch):
    def fail_to_initialize(*_, **__):
        raise RuntimeError("Open MPI 5 or newer requires mpi4py for distributed initialization.")

    monkeypatch.setattr("jax.distributed.initialize", fail_to_initialize)
    monkeypatch.setattr("jax.config.update", lambda *_: None)
    with pytest.raises(InputError, match="Install mpi4py"):
        initialize_distributed(None, None, None)
