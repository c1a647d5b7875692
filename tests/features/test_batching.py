"""Batching for an accelerator, which CPU devices simulate."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import jax
import numpy as np
import pytest
from support import accelerator
from support.accelerator import (
    create_images,
    create_small_model,
    mock_accelerator,
    record_micro_batches,
)
from support.detector import create_darkness_detector

from bach_jax.features import batching
from bach_jax.features.batching import BatchedProgram, Job, run_jobs, shard_over_devices
from bach_jax.training import memory


def compute_largest_product(weight, x, colors):
    """It needs 1 MB of working memory per input. XLA would fuse a plain maximum."""
    products = (x[:, :, None] * x[:, None]).reshape(len(x), -1)
    return jax.lax.top_k(products, 1)[0] * weight + colors


LARGEST_PRODUCT = shard_over_devices(compute_largest_product, batched_argument_count=2)


def create_jobs(program, count):
    """Jobs for LARGEST_PRODUCT, whose outputs are the squares of their tags, times each weight."""
    for index in range(count):
        yield Job(program, (np.full(512, index, "f"), np.zeros((2, 1), "f")), tag=index)


def create_program(max_batch_size):
    return BatchedProgram(LARGEST_PRODUCT, [np.float32(1), np.float32(2)], max_batch_size)


def test_eight_devices_get_full_batches_across_images_and_match_one_device(tmp_path):
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "8"}
    command = [sys.executable, "-m", "support.accelerator", tmp_path / "sharded.npz"]
    subprocess.run(command, env=environment, cwd=Path(__file__).parents[1], check=True)
    with np.load(tmp_path / "sharded.npz") as sharded:
        assert sorted(sharded["batches"].tolist()) == [[44, 16]] * 2 + [[128, 128]] * 4
        expected = accelerator.encode_images()
        assert len(np.unique(expected["windows"], axis=0)) == 300
        np.testing.assert_allclose(sharded["windows"], expected["windows"], atol=1e-5)
        np.testing.assert_allclose(
            sharded["dense"], expected["dense"], atol=2e-3
        )  # maps are float16


@pytest.mark.parametrize(
    ("device_mb", "batch_size"), [(80_000, 64), (400, 64), (250, 32), (60, 8), (15, 2), (1, 1)]
)
def test_large_batch_size_fits_the_device_memory(monkeypatch, device_mb, batch_size):
    mock_accelerator(monkeypatch, device_mb * 1e6)
    batches, program = record_micro_batches(monkeypatch), create_program(max_batch_size=64)
    results = list(run_jobs(create_jobs(program, 133)))
    assert [outputs[:, 0].tolist() for _, outputs in results] == [
        [n**2, 2 * n**2] for n in range(133)
    ]
    assert batches.count((batch_size, batch_size)) == 133 // batch_size
    working_bytes = memory.get_working_memory(
        program.compile_batch(batch_size, results[0][0].inputs)
    )
    assert working_bytes >= batch_size * 2**20
    assert 2 * working_bytes <= memory.get_device_memory_budget() or batch_size == 1


def test_few_inputs_use_the_small_batch_size(monkeypatch):
    mock_accelerator(monkeypatch)
    batches, program = record_micro_batches(monkeypatch), create_program(max_batch_size=256)
    assert len(list(run_jobs(create_jobs(program, 35)))) == 35
    assert batches == [(35, 32)]


def test_two_batches_run_concurrently(monkeypatch):
    barrier, run = threading.Barrier(2, timeout=20), BatchedProgram.run

    def run_in_pairs(*arguments):
        barrier.wait()
        return run(*arguments)

    monkeypatch.setattr(BatchedProgram, "run", run_in_pairs)
    assert [
        job.tag for job, _ in run_jobs(create_jobs(create_program(max_batch_size=4), 24))
    ] == list(range(24))


def test_read_ahead_is_bounded_by_bytes(monkeypatch):
    mock_accelerator(monkeypatch)
    monkeypatch.setattr(batching, "_MAX_BATCH_BYTES", 20 * 2048)  # 2,048 for an input
    jobs = create_jobs(create_program(max_batch_size=64), 1000)
    next(run_jobs(jobs))
    assert next(jobs).tag <= 64

    monkeypatch.setattr(batching, "_MAX_PENDING_IMAGE_BYTES", 4 * 96 * 64 * 3)
    sources = create_images(create_small_model()[1].crops, 30)
    jobs = (
        job._replace(source=sources[job.tag])
        for job in create_jobs(create_program(max_batch_size=64), 30)
    )
    next(run_jobs(jobs))
    assert next(jobs).tag <= 24


@pytest.mark.parametrize("seed", range(5))
def test_jobs_keep_their_order_among_other_programs_and_skipped_ones(monkeypatch, seed):
    mock_accelerator(monkeypatch)
    rng, programs = (
        np.random.default_rng(seed),
        [create_program(max_batch_size=16), create_program(max_batch_size=2)],
    )
    choices = np.repeat(rng.integers(2, size=10), rng.integers(1, 60, 10))
    jobs = [
        job._replace(program=programs[choice], inputs=job.inputs if rng.random() < 0.7 else None)
        for job, choice in zip(create_jobs(None, len(choices)), choices, strict=True)
    ]
    results = [(job.tag, outputs.ravel()[:1].tolist()) for job, outputs in run_jobs(jobs)]
    assert results == [(job.tag, [job.tag**2] if job.inputs else []) for job in jobs]


def test_sheets_and_ambiguous_windows_of_successive_images_share_batches(monkeypatch):
    monkeypatch.setattr("bach_jax.inference.shared_windows.MIN_WINDOW_MARGIN", 1.1)
    images = np.full((4, 256, 512, 3), 230, np.uint8)
    for image, edge in zip(images, (168, 24, 164, 30), strict=True):
        image[:, :edge] = 60
    on_cpu = create_darkness_detector(windows="shared").predict(images)
    mock_accelerator(monkeypatch, windows=1000)
    monkeypatch.setattr("bach_jax.ops.precision._is_bfloat16_faster", lambda: False)
    batches = record_micro_batches(monkeypatch)
    actual = create_darkness_detector(windows="shared").predict(images)
    assert [count for count, _ in batches] == [4, 2 * len(actual[0].windows)]
    for prediction, expected in zip(actual, on_cpu, strict=True):
        np.testing.assert_allclose(prediction.windows, expected.windows, atol=1e-5)
