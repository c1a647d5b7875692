"""Times a job in a new process, and prints the results as Markdown tables."""

import argparse
import importlib
import multiprocessing
import os
import resource
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

from bach_jax.cli.process import configure_process

_PROCESS_START = time.perf_counter()


class Timing(NamedTuple):
    seconds: float  # per item, where a job has several
    output: Any = None
    note: str = ""
    peak_gigabytes: float = 0.0
    startup_seconds: float | None = None  # from the process's start to its steady state
    compile_seconds: float | None = None  # in XLA


class Stopwatch:
    """Times equal iterations for about `seconds`, after `warmup_count` untimed ones."""

    def __init__(self, seconds: float, warmup_count: int = 1) -> None:
        self._seconds, self._warmup_count, self._count = seconds, warmup_count, 0
        self._stack = ExitStack()

    def is_done(self, synchronize: Callable[[], Any] = lambda: None) -> bool:
        """Call this after each iteration. `synchronize` blocks until the device is idle."""
        self._count += 1
        if self._count == self._warmup_count:
            synchronize()
            self._notes = self._stack.enter_context(_record_gpu_utilization())
            self._start = time.perf_counter()
        if self._count <= self._warmup_count or time.perf_counter() - self._start < self._seconds:
            return False
        synchronize()
        elapsed = time.perf_counter() - self._start
        self._iteration_seconds = elapsed / (self._count - self._warmup_count)
        self._stack.close()
        return True

    def get_timing(self, item_count: int, output: Any = None) -> Timing:
        """`item_count` is the number of items in one iteration."""
        startup = self._start - _PROCESS_START - self._warmup_count * self._iteration_seconds
        seconds = self._iteration_seconds / item_count
        return Timing(seconds, output, "".join(self._notes), startup_seconds=startup)


def time_call(function: Callable[[], Any], item_count: int = 1) -> Timing:
    start = time.perf_counter()
    output = function()
    return Timing((time.perf_counter() - start) / item_count, output)


def time_loop(
    function: Callable[[], Any],
    item_count: int,
    seconds: float,
    output: Any = None,
    synchronize: Callable[[], Any] = lambda: None,
    warmup_count: int = 3,
) -> Timing:
    """Call `function`, which processes `item_count` items, repeatedly for about `seconds`."""
    stopwatch = Stopwatch(seconds, warmup_count)
    while True:
        function()
        if stopwatch.is_done(synchronize):
            return stopwatch.get_timing(item_count, output)


def run_job(
    name: str,
    *arguments: Any,
    timeout: float | None = None,
    environment: Mapping[str, str] | None = None,
) -> Timing:
    """Call `name`, as in `package.module.function`, in a new process.

    The peak memory is that of the largest process, so it excludes a data loader's workers.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pid = pool.submit(os.getpid)
        future = pool.submit(_call_job, name, arguments, environment or {})
        try:
            return future.result(timeout)
        except TimeoutError:
            process = psutil.Process(pid.result())
            for member in (process, *process.children(recursive=True)):
                with suppress(psutil.NoSuchProcess):
                    member.kill()
            raise TimeoutError(f"timed out after {timeout:.0f} s") from None


def _call_job(name: str, arguments: Sequence[Any], environment: Mapping[str, str]) -> Timing:
    os.environ.update(environment)
    module_name, _, function_name = name.rpartition(".")
    if ".jax_" in module_name:
        configure_process()  # as the command does, before JAX is imported
    try:
        timing = getattr(importlib.import_module(module_name), function_name)(*arguments)
    except ModuleNotFoundError as error:
        return Timing(np.nan, note=f"{error.name} is not installed")
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return timing._replace(peak_gigabytes=max(usage.ru_maxrss for usage in usages) * 1024 / 1e9)


@contextmanager
def _record_gpu_utilization() -> Iterator[list[str]]:
    """On exit, append the mean utilization to the yielded list, if there is a GPU."""
    notes: list[str] = []
    if not shutil.which("nvidia-smi"):
        yield notes
        return
    command = [
        "nvidia-smi",
        f"--id={os.environ.get('CUDA_VISIBLE_DEVICES') or 0}",
        "--query-gpu=utilization.gpu",
        "--format=csv,noheader,nounits",
        "--loop-ms=200",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield notes
        finally:
            process.terminate()
            if values := [int(word) for word in process.communicate()[0].split() if word.isdigit()]:
                notes.append(f"GPU {np.mean(values):.0f}% busy")


def create_parser(description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )


@contextmanager
def open_workdir(path: Path | None = None) -> Iterator[Path]:
    """Yield `path`, or else a temporary directory, with bach-jax's cache set inside it."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        workdir = (path or Path(temporary_directory)).absolute()
        workdir.mkdir(parents=True, exist_ok=True)
        os.environ["BACH_JAX_CACHE"] = str(workdir / "cache")
        yield workdir


def print_header(*column_names: str) -> None:
    print()
    print_row(*column_names)
    print_row(*["---"] * len(column_names))


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_timings(
    title: str, timings: Mapping[str, Timing], tolerances: Mapping[str, float] | None = None
) -> None:
    """Compare each row with the first. Exit if an output differs by more than its tolerance."""
    print(f"\n{title}")
    print_header("", "Seconds", "Ratio", "Peak GB", "")
    reference, mismatches = next(iter(timings.values())), []
    for name, timing in timings.items():
        note = timing.note
        if timing is not reference and isinstance(timing.output, np.ndarray):
            errors = np.abs(timing.output.astype(np.float32) - reference.output)
            note += f"Outputs differ by {errors.mean():.2g} on average, at most {errors.max():.2g}"
            if errors.max() > (tolerances or {}).get(name, np.inf):
                mismatches.append(name)
        ratio, peak = timing.seconds / reference.seconds, timing.peak_gigabytes
        print_row(name, f"{timing.seconds:.3g}", f"{ratio:.2f}", f"{peak:.1f}", note)
    if mismatches:
        raise SystemExit(f"The outputs of {', '.join(mismatches)} do not match bach-jax's.")
