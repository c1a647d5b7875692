"""The benchmarks of slide reading: `peers --only reading` and `scaling --only cores`."""

import math
import os
import resource
import time
from argparse import Namespace
from pathlib import Path

import h5py
import numpy as np
from safetensors.numpy import save_file

from bach_jax.core.prefetch import get_cpu_count
from benchmarks import inputs
from benchmarks.jobs.command import run_command
from benchmarks.jobs.slide_readers import READERS
from benchmarks.measurement import Timing, print_header, print_row, run_job

_TILE_MICRONS = 112
# The last scale needs every tile resized, which the other readers are not asked to do.
_SCANS = {"40×": 0.25, "20×": 0.5, "20× at 0.467 µm/px": 0.4667}
_PEER_ROW_COUNT = 12  # of tiles; every row costs a peer the same


def time_embedding(slide: Path, workdir: Path, core_count: int | None = None) -> Timing:
    """Run the whole command with a free encoder. The output is its tile count and CPU seconds."""
    if core_count:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:core_count])
    weights, directory = workdir / "free.safetensors", inputs.remove_directory(workdir / "features")
    save_file({"fc.weight": np.ones((384, 3), np.float32)}, weights)
    config, start = Path(__file__).parent / "jobs/free_encoder.py", time.perf_counter()
    run_command(
        "embed", slide, "--config", config, f"--config.model.weights={weights}", "--out", directory
    )
    seconds, usage = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    with h5py.File(directory / f"{slide.stem}.h5") as file:
        return Timing(seconds, (len(file["coords"]), usage.ru_utime + usage.ru_stime))


def time_reading(arguments: Namespace, workdir: Path) -> None:
    regions = sorted(arguments.data.glob("slides/A03_region*.svs"))
    grid_size = math.ceil(math.sqrt(arguments.tiles))
    print_header("Scan", "Reader", "Tiles", "Per CPU second", "Against OpenSlide", "Peak GB")
    for scan, mpp in _SCANS.items():
        tile_size = round(_TILE_MICRONS / mpp)
        count = grid_size * tile_size / inputs.REGION_SIZE
        slide = inputs.write_region_mosaic(workdir / "mosaic.svs", regions, count, count, mpp)
        shape, rows = (min(_PEER_ROW_COUNT, grid_size), grid_size), {}
        for name in READERS:
            job = "benchmarks.jobs.slide_readers.time_reader"
            rows[f"{name}, bare reads"] = (
                run_job(job, name, slide, tile_size, shape),
                np.prod(shape),
            )
        timing = run_job(f"{__name__}.time_embedding", slide, workdir)
        tile_count, cpu_seconds = timing.output
        rows["bach-jax, all of `embed`"] = (
            timing._replace(seconds=cpu_seconds / tile_count),
            tile_count,
        )
        reference = next(iter(rows.values()))[0].seconds
        for name, (timing, tile_count) in rows.items():
            figures = (
                f"{tile_count:,}",
                f"{1 / timing.seconds:,.0f}",
                f"{reference / timing.seconds:.2f}×",
            )
            print_row(
                scan,
                name,
                *([timing.note] if timing.note else [*figures, f"{timing.peak_gigabytes:.1f}"]),
            )
        slide.unlink()


def time_cores(workdir: Path, size: int = 60_000, min_core_count: int = 1) -> None:
    """Time `embed` on a synthetic 40× slide of `size` px, with each power of two of cores."""
    slides = [inputs.write_synthetic_slide(workdir / f"{n}.svs", n, 0.25) for n in (1024, size)]
    time_embedding(slides[0], workdir)  # compiles the encoder
    startup_seconds = time_embedding(slides[0], workdir).seconds
    print(f"\n`embed` with a free encoder. Its start takes {startup_seconds:.1f} s.")
    print_header("Cores", "Seconds", "CPU seconds", "Tiles per second after the start", "Peak GB")
    for exponent in reversed(range(min_core_count.bit_length() - 1, get_cpu_count().bit_length())):
        timing = run_job(f"{__name__}.time_embedding", slides[1], workdir, 2**exponent)
        (tile_count, cpu_seconds), seconds = timing.output, timing.seconds
        rate, peak = tile_count / (seconds - startup_seconds), timing.peak_gigabytes
        print_row(
            2**exponent, f"{seconds:.1f}", f"{cpu_seconds:.1f}", f"{rate:,.0f}", f"{peak:.1f}"
        )
