"""Checks the benchmark's own logic. Run it with `python -m pytest benchmarks`."""

import json
import operator
import time
from functools import partial

import numpy as np
import pytest

from benchmarks import accelerator, kernels
from benchmarks.measurement import Stopwatch
from benchmarks.workloads import Job, Workload

# Nearly equal rows, like the outputs of a random encoder.
FEATURES = 100 + np.random.default_rng(0).normal(size=(20, 8))


def create_job(tool, function, time_weight=1.0):
    return Job(tool, "benchmarks.measurement.time_call", (function,), 0.1, time_weight)


def create_constant_job(tool, features):
    return create_job(tool, partial(dict, features=features))


def run_workloads(workloads, path):
    accelerator.run_workloads(workloads, accelerator.Report(path, {}), time.monotonic() + 600)
    return {row["tool"]: row for row in json.loads(path.read_text())["rows"]}


@pytest.mark.parametrize(
    "incorrect",
    [FEATURES[::-1], np.tile(FEATURES.mean(axis=0), (20, 1)), FEATURES[1:], FEATURES * np.nan],
    ids=["reordered", "constant", "short", "nan"],
)
def test_an_incorrect_output_has_a_large_error_despite_similar_rows(incorrect):
    expected = {"a": FEATURES, "b": FEATURES}
    assert accelerator.compute_relative_error({"a": FEATURES, "b": incorrect}, expected) > 0.99


def test_failed_rows_are_marked_and_the_others_still_run(tmp_path):
    jobs = [
        create_constant_job("bach-jax", FEATURES + 0.001),
        create_job("crashing", partial(operator.truediv, 1, 0)),
        create_constant_job("PyTorch", FEATURES[::-1]),
    ]
    failing_reference = create_job("CPU", partial(int, "x"))
    workloads = [
        Workload("a", create_constant_job("", FEATURES), jobs),
        Workload("b", failing_reference, [create_constant_job("unchecked", FEATURES)]),
    ]
    rows = run_workloads(workloads, tmp_path / "rows.json")

    assert [tool for tool, row in rows.items() if not row["error"]] == ["bach-jax"]
    assert "ZeroDivisionError" in rows["crashing"]["error"]
    assert "does not match" in rows["PyTorch"]["error"]
    assert "no reference" in rows["unchecked"]["error"]
    expected = rows["bach-jax"]["items_per_second"] / rows["PyTorch"]["items_per_second"]
    assert rows["PyTorch"]["speedup"] == pytest.approx(expected)


def test_a_hanging_job_times_out_before_the_next(tmp_path):
    hanging = create_job("hanging", partial(time.sleep, 500), time_weight=0.001)
    workload = Workload("a", None, [hanging, create_constant_job("next", FEATURES)])
    rows = run_workloads([workload], tmp_path / "rows.json")
    assert rows["hanging"]["error"].startswith("timed out")
    assert not rows["next"]["error"]


def test_the_stopwatch_excludes_compilation_and_includes_queued_work(monkeypatch):
    clock = {"host": 0.0, "device": 30.0}  # the device starts after compilation
    monkeypatch.setattr(time, "perf_counter", lambda: clock["host"])
    stopwatch = Stopwatch(seconds=5, warmup_count=2)
    while True:
        clock["host"] += 1  # dispatching an iteration is faster than running it
        clock["device"] += 4
        if stopwatch.is_done(synchronize=lambda: clock.update(host=clock["device"])):
            break
    assert stopwatch.get_timing(item_count=8).seconds == 0.5


def test_written_bytes_exclude_fused_operations_views_and_workspaces():
    text = """%fused (p: f32[8]) -> f32[8] {
  ROOT %inner = f32[8]{0} copy(%p)
}
ENTRY %main (x: f32[4,2]) -> f32[] {
  %view = f32[8]{0} bitcast(%x)
  %pool = (bf16[3,5]{1,0}, s8[3,5]{1,0}, pred[2]{0}) fusion(%view), calls=%fused
  %gemm = (f32[4,4]{1,0}, s8[4194304]{0}) custom-call(%x, %x)
  ROOT %loss = f32[] fusion(%gemm), calls=%fused
}"""
    actual = {kernel.name: kernel.written_bytes for kernel in kernels.list_kernels(text)}
    assert actual == {"pool": 30 + 15 + 2, "gemm": 64, "loss": 4}
