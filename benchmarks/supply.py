"""Measures how many tiles per second the host can supply to an infinitely fast accelerator.

python -m benchmarks.supply DATA

DATA contains bach/<Class>/ images and slides/A03_region*.svs. Each row runs the real input
pipeline, with an accelerator's batch sizes. Only the compiled encoder is replaced, by one that
returns zeros. The rows for slides include tissue detection.
"""

import gc
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
from flax.traverse_util import unflatten_dict
from threadpoolctl import threadpool_limits

from bach_jax.cli.process import retain_freed_memory
from bach_jax.cohorts.cohort import Cohort, read_cohort
from bach_jax.config.loading import load_config, resolve_settings
from bach_jax.config.setting_rules import convert_lengths_to_pixels
from bach_jax.config.settings import Settings
from bach_jax.core.prefetch import get_cpu_count
from bach_jax.datasets.dataset import Dataset
from bach_jax.datasets.sampler import CropSampler
from bach_jax.features.batching import BatchedProgram
from bach_jax.features.encoder import FeatureEncoder
from bach_jax.features.pipeline import Pipeline
from bach_jax.features.types import FoldWeights
from bach_jax.images.scale import Scale
from bach_jax.images.tissue_mask import detect_tissue
from bach_jax.inference.ensemble import Ensemble
from bach_jax.inference.fold_model import FoldModel
from bach_jax.inference.slides import map_slide
from bach_jax.inference.voting import Vote
from bach_jax.io import bach
from bach_jax.io.slide_files import open_slide
from bach_jax.models.initialization import compute_variable_shapes
from benchmarks import inputs
from benchmarks.jobs.host_command import replace_encoder
from benchmarks.measurement import create_parser, open_workdir, print_header, print_row

Workload = Callable[[], int]  # returns the number of tiles

# One block of DINOv2-small has the same output shape as twelve, and traces faster.
_ENCODER = {
    "model.architecture": {"patch": 14, "depth": 1},
    "model.weights": "none",
    "model.blocks": (),
}


def count_encoded_tiles(function: Callable[[], object]) -> int:
    """Call `function` with a `ZeroEncoder`, and count the encoder's inputs without padding."""
    counts, run = [], BatchedProgram.run

    def count_and_run(program: BatchedProgram, batch: Sequence, size: int) -> list[np.ndarray]:
        counts.append(len(batch))
        return run(program, batch, size)

    with (
        mock.patch.object(BatchedProgram, "run", count_and_run),
        replace_encoder(),
    ):
        function()
    return sum(counts)


def load_settings(config_name: str, changes: dict[str, Any], tile_size: int = 0) -> Settings:
    """Lengths are in BACH's pixels. `tile_size` selects windows that do not overlap."""
    settings = convert_lengths_to_pixels(resolve_settings(load_config(config_name)), bach.MPP)
    tiling = {"crops.fields": [tile_size], "crops.stride": tile_size, "crops.window": tile_size}
    return settings.replace(changes | tiling if tile_size else changes)


def create_zero_model(settings: Settings) -> tuple[Pipeline, FoldWeights]:
    pipeline, crops = Pipeline.from_settings(settings, len(bach.CLASSES)), settings.crops
    shapes = compute_variable_shapes(pipeline.model, len(crops.fields), crops.size)
    zeros = {path: np.zeros(shape, np.float32) for path, shape in shapes.items()}
    return pipeline, FoldWeights(unflatten_dict(zeros), None)


def create_ensemble(settings: Settings) -> Ensemble:
    """Its four folds share a frozen encoder."""
    fold = FoldModel(create_zero_model(settings)[1], Vote("mean"), None)
    return Ensemble(settings, [fold] * 4, bach.CLASSES, bach.MPP)


def create_training(cohort: Cohort, step_count: int = 10) -> Workload:
    settings = load_settings("conv3_concat", {})
    crops = Pipeline.from_settings(settings, len(bach.CLASSES)).crops
    batch_size, labels = (
        settings.get("train.batch_size"),
        dict.fromkeys(range(len(cohort.samples)), 0),
    )

    def draw_batches() -> int:
        sampler = CropSampler(Dataset(cohort, crops, settings.nuclei), labels, [0], settings.stain)
        for step in range(step_count):
            sampler.create_batch(range(step * batch_size, (step + 1) * batch_size))
        return step_count * batch_size * len(settings.crops.fields)

    return draw_batches


def create_testing(cohort: Cohort, ensemble: Ensemble) -> Workload:
    def predict() -> None:
        dataset = Dataset(cohort, ensemble.pipeline.crops, ensemble.settings.nuclei)
        images = (dataset.get_prepared_image(i, "none") for i in range(len(cohort.samples)))
        list(ensemble.predict_inputs(images))

    return lambda: count_encoded_tiles(predict)


def create_embedding(slide: Path, mpp: float) -> Workload:
    changes = {"model.aggregator": "mean", "model.tokens": "class", "model.windows": "separate"}
    settings = load_settings("mil", _ENCODER | changes, tile_size=224)
    pipeline, weights = create_zero_model(settings)
    encoder = FeatureEncoder(pipeline, [weights], "auto", is_frozen=True)

    def embed() -> None:
        mask = detect_tissue(slide, mpp, 0.5)
        centers = mask.compute_window_centers(pipeline.crops)
        list(encoder.encode([mask.create_prepared_image(None, centers, settings.nuclei)]))

    return lambda: count_encoded_tiles(embed)


def create_prediction(slide: Path, mpp: float, ensemble: Ensemble) -> Workload:
    return lambda: count_encoded_tiles(lambda: map_slide(ensemble, slide, Scale(mpp)))


def iterate_workloads(cohort: Cohort, slide: Path) -> Iterator[tuple[str, Workload]]:
    separate = create_ensemble(load_settings("embed", _ENCODER, tile_size=256))
    dense, mpp = create_ensemble(load_settings("best", _ENCODER)), open_slide(slide).mpp
    yield "Cached images: training crops of `conv3_concat`", create_training(cohort)
    yield "Cached images: testing on windows of 256 px", create_testing(cohort, separate)
    yield "Cached images: testing `best`", create_testing(cohort, dense)
    yield "Slide: `embed`, scanned at 20×", create_embedding(slide, mpp)
    yield "Slide: `embed`, scanned at 40×", create_embedding(slide, 0.25)
    yield "Slide: predicting on windows of 256 px", create_prediction(slide, mpp, separate)
    yield "Slide: predicting with `best`", create_prediction(slide, mpp, dense)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--images", type=int, default=12, help="per class")
    parser.add_argument("--regions", type=int, default=3, help="of 4,096 px, along each axis")
    arguments = parser.parse_args()
    retain_freed_memory()  # as the command does
    threadpool_limits(1, "blas")

    # A temporary cache, since all the stored maps are zero.
    with open_workdir() as workdir, mock.patch("jax.default_backend", lambda: "gpu"):
        images = inputs.list_bach_images(arguments.data)
        cohort = read_cohort(inputs.copy_small_cohort(images, workdir, arguments.images), bach.MPP)
        regions, count = sorted(arguments.data.glob("slides/A03_region*.svs")), arguments.regions
        slide = inputs.write_region_mosaic(workdir / "slide.svs", regions, count, count)
        print(f"Cores: {get_cpu_count()}. Devices: {jax.local_device_count()}.")
        print_header("Tiles of 224 px", "Tiles", "Per CPU second", "Per second")
        for title, run_workload in iterate_workloads(cohort, slide):
            run_workload()  # prepares the images, and traces the encoder
            slide.touch()  # so that it is reopened with an empty tile cache
            for path in workdir.glob("cache/maps/*/*.npy"):
                path.unlink()
            gc.collect()  # so that the images' memory is reused, as in a long job
            wall_start, cpu_start = time.perf_counter(), time.process_time()
            tile_count = run_workload()
            durations = time.process_time() - cpu_start, time.perf_counter() - wall_start
            print_row(title, f"{tile_count:,}", *(f"{tile_count / s:,.0f}" for s in durations))


if __name__ == "__main__":
    main()
