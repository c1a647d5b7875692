"""The workloads of accelerator.py, each with its inputs and one job per tool."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import inputs, weights
from benchmarks.inputs import TiledSlide

_JAX_TRAINING, _JAX_INFERENCE = "benchmarks.jobs.jax_training", "benchmarks.jobs.jax_inference"
_TORCH_CNN, _TORCH_VIT = "benchmarks.jobs.torch_cnn", "benchmarks.jobs.torch_vit"
_SLIDE_MPP = 0.5  # a 20× scan, whose tiles `embed` does not resize
_EMBEDDING_TILE_SIZE, _DENSE_TILE_SIZE = 224, 860  # 112 µm and 430 µm
_CHECKED_GRID_SIZE = 17  # 17² tiles fill one accelerator micro-batch and part of another

# Of `accelerator.compute_relative_error`. Gradients have larger errors: a ReLU near zero may
# switch, and an accelerator interpolates its crops with different rounding.
_OUTPUT_TOLERANCES = {"float32": 0.01, "bfloat16": 0.3}
_GRADIENT_TOLERANCES = {"float32": 0.2, "bfloat16": 0.5}


class Job(NamedTuple):
    tool: str
    function: str
    arguments: tuple[Any, ...]
    tolerance: float = 0.0
    time_weight: float = 1.0  # relative to the other jobs, when the time limit is divided

    @property
    def is_peer(self) -> bool:
        return self.tool.startswith("PyTorch")


class Workload(NamedTuple):
    title: str
    reference: Job | None  # computes the expected outputs, and may write files for `jobs`
    jobs: list[Job]  # the first is bach-jax in its fastest precision


@dataclasses.dataclass
class Plan:
    workdir: Path
    has_accelerator: bool
    has_bfloat16: bool
    torch_modes: Sequence[str]
    batch_size: int | None = None

    @property
    def seconds(self) -> float:
        """The duration of each timed loop."""
        return 5 if self.has_accelerator else 2

    @property
    def precision(self) -> str:
        return "bfloat16" if self.has_bfloat16 else "float32"

    @functools.cached_property
    def cohort(self) -> Path:
        return inputs.write_synthetic_cohort(self.workdir / "cohort")

    @functools.cached_property
    def vit_path(self) -> Path:
        return weights.write_random_vit(self.workdir / "vit.safetensors")

    def get_batch_size(self, on_accelerator: int, on_cpu: int) -> int:
        return self.batch_size or (on_accelerator if self.has_accelerator else on_cpu)

    def write_slide(self, tile_size: int, grid_size: int) -> TiledSlide:
        path = self.workdir / f"{grid_size}_of_{tile_size}.svs"
        inputs.write_synthetic_slide(path, grid_size * tile_size, _SLIDE_MPP)
        return TiledSlide(path, tile_size, grid_size)

    def create_jax_jobs(
        self,
        function: str,
        *arguments: Any,
        tolerances: Mapping[str, float] = _OUTPUT_TOLERANCES,
        time_weight: float = 1.5,
        with_float32: bool = True,
    ) -> list[Job]:
        """An additional float32 job gives a strict check. On a CPU it would equal the reference."""
        precisions = [self.precision]
        if with_float32 and self.has_accelerator and self.has_bfloat16:
            precisions.append("float32")
        return [
            Job(
                f"bach-jax, {precision}",
                function,
                (*arguments, self.seconds, precision),
                tolerances[precision],
                time_weight,
            )
            for precision in precisions
        ]

    def create_torch_jobs(
        self, function: str, *arguments: Any, tolerances: Mapping[str, float] = _OUTPUT_TOLERANCES
    ) -> list[Job]:
        return [
            Job(
                f"PyTorch, {mode}, {'float32' if mode == 'plain' else self.precision}",
                function,
                (*arguments, self.seconds, mode),
                tolerances[self.precision],
                time_weight=3 if mode == "compiled" else 1,
            )
            for mode in self.torch_modes
        ]


def _create_reference(function: str, *arguments: Any) -> Job:
    return Job("bach-jax on the CPU, float32", function, arguments)


def create_training(config_name: str, plan: Plan) -> Workload:
    is_alexnet = "concat" in config_name  # the other networks compile slowly
    batch_size = plan.get_batch_size(60, 12) if is_alexnet else plan.get_batch_size(32, 2)
    arguments, step_directory = (config_name, plan.cohort, batch_size), plan.workdir / config_name
    jobs = plan.create_jax_jobs(
        f"{_JAX_TRAINING}.time_training",
        *arguments,
        tolerances=_GRADIENT_TOLERANCES,
        time_weight=2 if is_alexnet else 4,
        with_float32=is_alexnet,
    )
    jobs += plan.create_torch_jobs(
        f"{_TORCH_CNN}.time_training", *arguments, step_directory, tolerances=_GRADIENT_TOLERANCES
    )
    reference = _create_reference(f"{_JAX_TRAINING}.save_first_step", *arguments, step_directory)
    return Workload(f"Training {config_name}, samples in batches of {batch_size}", reference, jobs)


def create_training_step(config_name: str, plan: Plan) -> Workload:
    batch_size = plan.get_batch_size(60 if "concat" in config_name else 32, 2)
    jobs = plan.create_jax_jobs(
        f"{_JAX_TRAINING}.time_step", config_name, plan.cohort, batch_size, with_float32=False
    )
    jobs += plan.create_torch_jobs(f"{_TORCH_CNN}.time_step", config_name, batch_size)
    return Workload(f"Step of {config_name}, samples in batches of {batch_size}", None, jobs)


def create_encoder_step(width: int, plan: Plan) -> Workload:
    vit_path = weights.write_random_vit(plan.workdir / f"vit_{width}.safetensors", width)
    tiles = inputs.generate_tiles(plan.get_batch_size(256, 2))
    function = f"{_JAX_INFERENCE}.time_encoder"
    jobs = plan.create_jax_jobs(function, vit_path, tiles, with_float32=False)
    jobs += plan.create_torch_jobs(f"{_TORCH_VIT}.time_encoder", vit_path, tiles)
    reference = _create_reference(function, vit_path, tiles, 0, "float32")
    return Workload(f"DINOv2 of width {width}, tiles in batches of {len(tiles)}", reference, jobs)


def create_embedding(plan: Plan) -> Workload:
    grid_sizes = (_CHECKED_GRID_SIZE, 96) if plan.has_accelerator else (4, 8)
    checked, timed = (plan.write_slide(_EMBEDDING_TILE_SIZE, size) for size in grid_sizes)
    function = f"{_JAX_INFERENCE}.time_embedding"
    jobs = plan.create_jax_jobs(function, plan.vit_path, checked, timed)
    jobs += plan.create_torch_jobs(f"{_TORCH_VIT}.time_embedding", plan.vit_path, checked, timed)
    reference = _create_reference(function, plan.vit_path, checked, None, 0, "float32")
    return Workload(f"Embedding, tiles of a slide of {timed.grid_size**2:,}", reference, jobs)


def create_dense_map(plan: Plan) -> Workload:
    grid_sizes = (_CHECKED_GRID_SIZE, 32) if plan.has_accelerator else (2, 6)
    checked, timed = (plan.write_slide(_DENSE_TILE_SIZE, size) for size in grid_sizes)
    run_path, vit_path = plan.workdir / "best", plan.vit_path
    jobs = plan.create_jax_jobs(f"{_JAX_INFERENCE}.time_dense_map", run_path, checked, timed)
    jobs += plan.create_torch_jobs(f"{_TORCH_VIT}.time_classifier", vit_path, run_path, timed)
    reference = _create_reference(
        f"{_JAX_INFERENCE}.train_dense_probe", vit_path, plan.cohort, run_path, checked
    )
    return Workload(f"Dense map, tiles of a slide of {timed.grid_size**2:,}", reference, jobs)


WORKLOADS = {
    **{
        name: functools.partial(create_training, name)
        for name in ("conv3_concat", "z_concat", "resnet50", "inception_v3")
    },
    "embedding": create_embedding,
    "slide": create_dense_map,
    "conv3_concat_step": functools.partial(create_training_step, "conv3_concat"),
    "resnet50_step": functools.partial(create_training_step, "resnet50"),
    "dinov2_small_step": functools.partial(create_encoder_step, 384),
    "dinov2_base_step": functools.partial(create_encoder_step, 768),
}
# ResNet50 compiles slowest, so it comes last and gets all the remaining time.
DEFAULT_WORKLOADS = ("conv3_concat", "embedding", "slide", "resnet50")
