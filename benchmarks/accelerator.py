"""Times training and encoding against PyTorch, and checks the outputs. It downloads nothing.

python -m benchmarks.accelerator
python -m benchmarks.accelerator --only conv3_concat_step dinov2_small_step --modes tuned compiled

All workloads use random weights and generated tissue. The CPU first computes reference outputs in
float32. Each tool then reproduces them and is timed, in a new process. The workloads that end in
_step read no files: their inputs are on the device. It uses one GPU, or small sizes on a CPU.

The exit status is 1 if an output differs from the reference, or if a process fails or times out.
"""

import importlib.metadata
import importlib.util
import json
import os
import platform
import sys
import time
import traceback
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

import bach_jax
from bach_jax.cli.process import configure_process
from bach_jax.core.prefetch import get_cpu_count
from benchmarks.measurement import (
    Timing,
    create_parser,
    open_workdir,
    print_header,
    print_row,
    run_job,
)
from benchmarks.workloads import DEFAULT_WORKLOADS, WORKLOADS, Job, Plan, Workload

_REFERENCE_TIME_FRACTION = 0.4
_TIMEOUT_FACTOR = 3  # a job may take this multiple of its fraction of the remaining time
_CLEANUP_SECONDS = 10
_PACKAGES = ("jax", "flax", "numpy", "openslide-python", "torch", "torchvision", "timm")
# For each numeric field of a Row, its column name and its format.
_COLUMNS = {
    "items_per_second": ("Items per second", "{:,.1f}"),
    "speedup": ("Speedup of bach-jax", "{:.2f}×"),
    "startup_seconds": ("Startup, s", "{:.0f}"),
    "compile_seconds": ("In XLA, s", "{:.0f}"),
    "peak_gigabytes": ("Peak host GB", "{:.1f}"),
    "relative_error": ("Relative error", "{:.2g}"),
    "tolerance": ("Tolerance", "{}"),
}


class Row(NamedTuple):
    workload: str
    tool: str
    items_per_second: float | None = None
    speedup: float | None = None
    startup_seconds: float | None = None
    compile_seconds: float | None = None
    peak_gigabytes: float | None = None
    relative_error: float | None = None
    tolerance: float | None = None
    note: str = ""
    error: str = ""


class Report:
    """Prints and saves each row immediately, so that an interrupted run keeps its results."""

    def __init__(self, path: Path, machine: Mapping[str, Any]) -> None:
        self._path, self._machine = path, machine
        self.rows: list[Row] = []
        for name, value in machine.items():
            print(f"{name}: {value}")
        print_header("Workload", "Tool", *(name for name, _ in _COLUMNS.values()), "")

    def add(self, row: Row) -> None:
        cells = [
            "" if (value := getattr(row, field)) is None else template.format(value)
            for field, (_, template) in _COLUMNS.items()
        ]
        print_row(row.workload, row.tool, *cells, f"FAILED: {row.error}" if row.error else row.note)
        self.rows.append(row)
        contents = {"machine": self._machine, "rows": [row._asdict() for row in self.rows]}
        self._path.write_text(json.dumps(contents, indent=2))


def compute_relative_error(
    outputs: Mapping[str, np.ndarray], references: Mapping[str, np.ndarray]
) -> float:
    """Return the arrays' largest error, relative to the deviation of the rows from their mean.

    An output that ignores its input thus has an error of at least 1, even if the rows are similar.
    """
    errors = []
    for name, actual in outputs.items():
        expected = np.float64(references[name])
        if actual.shape != expected.shape or not np.isfinite(actual).all():
            return np.inf
        deviation = np.linalg.norm(expected - expected.mean(axis=0))
        errors.append(np.linalg.norm(actual - expected) / deviation)
    return float(np.max(errors))


def try_job(job: Job, timeout: float, **environment: str) -> Timing | str:
    """Return the job's timing, or an error message."""
    if timeout < 1:
        return "no time was left"
    try:
        timing = run_job(job.function, *job.arguments, timeout=timeout, environment=environment)
    except TimeoutError as error:
        return str(error)
    except Exception as error:  # the remaining jobs still run
        traceback.print_exc()
        return f"{type(error).__name__}: {error}".splitlines()[0]
    return timing.note if np.isnan(timing.seconds) else timing


def create_row(
    title: str, job: Job, timing: Timing | str, reference: Timing | str | None, rate: float | None
) -> Row:
    """`rate` is bach-jax's items per second, if `job` is a peer's."""
    if isinstance(timing, str):
        return Row(title, job.tool, error=timing)
    row = Row(
        title,
        job.tool,
        items_per_second=1 / timing.seconds,
        speedup=rate and rate * timing.seconds,
        startup_seconds=timing.startup_seconds,
        compile_seconds=timing.compile_seconds,
        peak_gigabytes=timing.peak_gigabytes,
        note=timing.note,
    )
    if reference is None:
        return row
    if isinstance(reference, str):
        return row._replace(error="there is no reference output")
    relative_error = compute_relative_error(timing.output, reference.output)
    return row._replace(
        relative_error=relative_error if np.isfinite(relative_error) else None,
        tolerance=job.tolerance,
        error="" if relative_error <= job.tolerance else "it does not match the reference",
    )


def run_workloads(workloads: Sequence[Workload], report: Report, deadline: float) -> None:
    """`deadline` is a value of `time.monotonic`."""
    reference_deadline = time.monotonic() + _REFERENCE_TIME_FRACTION * (deadline - time.monotonic())

    def compute_reference(workload: Workload) -> Timing | str | None:
        timeout = reference_deadline - time.monotonic()
        return workload.reference and try_job(workload.reference, timeout, JAX_PLATFORMS="cpu")

    with ThreadPoolExecutor(get_cpu_count()) as pool:  # the references are not timed
        references = list(pool.map(compute_reference, workloads))

    remaining_weight = sum(job.time_weight for workload in workloads for job in workload.jobs)
    for workload, reference in zip(workloads, references, strict=True):
        if isinstance(reference, str):
            report.add(Row(workload.title, workload.reference.tool, error=reference))
        rate = None
        for job in workload.jobs:
            fraction = min(1, _TIMEOUT_FACTOR * job.time_weight / remaining_weight)
            remaining_weight -= job.time_weight
            timing = try_job(job, fraction * (deadline - time.monotonic()))
            row = create_row(workload.title, job, timing, reference, rate if job.is_peer else None)
            report.add(row)
            if job is workload.jobs[0]:
                rate = row.items_per_second


def describe_machine(hardware: Mapping[str, Any]) -> dict[str, Any]:
    versions = {"bach-jax": bach_jax.__version__, "python": platform.python_version()}
    for name in _PACKAGES:
        for distribution in importlib.metadata.distributions(name=name):
            versions.setdefault(name, distribution.version)
    cpu_info = Path("/proc/cpuinfo")
    lines = cpu_info.read_text().splitlines() if cpu_info.exists() else []
    cpu_names = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    return {
        **hardware,
        "cpu": next(cpu_names, platform.processor()),
        "cores": get_cpu_count(),
        "memory_gb": round(psutil.virtual_memory().total / 1e9),
        "versions": versions,
    }


def can_run_torch(jax_platform: str) -> bool:
    """Return whether PyTorch runs on the same platform as JAX, and print the reason if not."""
    packages = ("torch", "torchvision", "timm")
    if missing := [name for name in packages if not importlib.util.find_spec(name)]:
        print(f"Skipping PyTorch. To time it, install {' '.join(missing)}.")
        return False
    result = try_job(Job("", "benchmarks.jobs.torch_cnn.get_platform", ()), timeout=60)
    if isinstance(result, str):
        print(f"Skipping PyTorch: {result}.")
    elif result.output != jax_platform:
        print(f"Skipping PyTorch: it runs on a {result.output}, and JAX on a {jax_platform}.")
    return not isinstance(result, str) and result.output == jax_platform


def detect_hardware() -> dict[str, Any]:
    """Describe the device, and set the environment variables that the jobs inherit."""
    # JAX would use all GPUs, and PyTorch only one.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    configure_process()  # its variables must be set before a job imports NumPy
    result = try_job(Job("", "benchmarks.jobs.jax_training.describe_device", ()), timeout=60)
    if isinstance(result, str):
        sys.exit(f"JAX did not start: {result}")
    if result.output["platform"] == "cpu":
        print("JAX finds no accelerator. Using the CPU, with small sizes.")
        os.environ.update(JAX_PLATFORMS="cpu", CUDA_VISIBLE_DEVICES="")
    return result.output


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=DEFAULT_WORKLOADS)
    modes = ("plain", "tuned", "compiled")
    parser.add_argument("--modes", nargs="+", choices=modes, default=["tuned"], help="of PyTorch")
    parser.add_argument("--batch-size", type=int, help="of training and the _step workloads")
    parser.add_argument("--minutes", type=float, default=8, help="timeout of the whole command")
    parser.add_argument("--out", type=Path, default=Path("accelerator.json"))
    arguments = parser.parse_args()
    if not arguments.out.parent.is_dir() or arguments.out.is_dir():
        parser.error("--out must name a file in an existing directory.")
    deadline = time.monotonic() + 60 * arguments.minutes - _CLEANUP_SECONDS

    with open_workdir() as workdir:  # its cache is empty, so compilation is measured too
        hardware = detect_hardware()
        plan = Plan(
            workdir,
            has_accelerator=hardware["platform"] != "cpu",
            has_bfloat16=hardware["bfloat16"],
            torch_modes=arguments.modes if can_run_torch(hardware["platform"]) else (),
            batch_size=arguments.batch_size,
        )
        report = Report(arguments.out, describe_machine(hardware))
        workloads = [WORKLOADS[name](plan) for name in dict.fromkeys(arguments.only)]
        run_workloads(workloads, report, deadline)

    error_count = sum(bool(row.error) for row in report.rows)
    print(f"\n{error_count} of {len(report.rows)} rows failed. All rows are in {arguments.out}.")
    sys.exit(1 if error_count else 0)


if __name__ == "__main__":
    main()
