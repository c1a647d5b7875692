"""Times every command and public Python function, on a small and a large input.

    python -m benchmarks.commands

The networks are tiny, so the time is that of starting, reading, scoring and writing. The inputs are
generated, in arbitrary sizes. Each command runs in a new process. The functions share one process,
so only the first includes the imports. Both begin with empty caches.
"""

import contextlib
import functools
import logging
import os
import shutil
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import h5py
import numpy as np
from PIL import Image

import bach_jax
from benchmarks import inputs
from benchmarks.jobs.command import COMMAND, run_command
from benchmarks.measurement import create_parser, open_workdir, print_header, print_row

SIZES = ("small", "large")
TINY_VIT = Path(__file__).parents[1] / "tests/references/vit/timm"
ENCODER = {"model.weights": TINY_VIT, "crops.size": 32}
STAINS = np.float32([[0.65, 0.8, 0.33], [0.1, 0.8, 0.3]])


class Inputs(NamedTuple):
    """The inputs of one size, with their descriptions in `names`."""

    cohort: Path
    new_cohort: Path
    bags: Path
    image: Path
    slide: Path
    names: Mapping[str, str]


class Workload(NamedTuple):
    """`command` and `function` do the same work, and take the output path."""

    input: str
    command: Callable[[Path], Any] | None
    function: Callable[[Path], Any] | None


def generate_tissue(
    rng: np.random.Generator, width: int, height: int, nuclei_density: float
) -> np.ndarray:
    """uint8 [height, width, 3]. `nuclei_density`, from 0 to 1, sets how many nuclei it has."""
    centers = np.float32(rng.random((height, width), np.float32) < 0.001 + 0.01 * nuclei_density)
    eosin = cv2.resize(rng.random((height // 9, width // 9), np.float32), (width, height))
    amounts = cv2.blur(np.dstack([cv2.dilate(centers, np.ones((6, 6))), 0.3 + eosin / 2]), (2, 2))
    return np.uint8(245 * np.exp(-amounts @ STAINS))


def write_cohort(
    directory: Path, seed: int, count: int, class_count: int, size: tuple[int, int]
) -> None:
    """PNG files in class and case directories. Each patient has two to four files."""
    rng = np.random.default_rng(seed)
    for index in range(count):
        label, patient = index % class_count, index // class_count // (2 + index % class_count % 3)
        path = directory / f"type_{label:02}/case{seed}{label:02}{patient:03}/{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(generate_tissue(rng, *size, label / class_count)).save(
            path, compress_level=1
        )


def write_bags(directory: Path, count: int) -> None:
    rng = np.random.default_rng(0)
    for index in range(count):
        features = rng.standard_normal((rng.integers(37, 701), 93), np.float32)
        features[: 9 * (index % 3), :5] += 2
        path = directory / f"type_{index % 3}/case{index}/{index}.h5"
        path.parent.mkdir(parents=True)
        with h5py.File(path, "w") as file:
            file["features"] = features
            file["coords"] = 251 * np.column_stack(np.divmod(np.arange(len(features)), 29))


def write_inputs(directory: Path, is_large: bool) -> Inputs:
    count, class_count, size = (409, 23, (131, 97)) if is_large else (49, 3, (331, 257))
    bags, image, tiles = (151, (4099, 3001), 7) if is_large else (15, (701, 463), 1)
    slide = (1021 * tiles, 787 * tiles)
    names = {
        "cohort": f"{count:,} PNGs of {size[0]}×{size[1]}, {class_count} classes",
        "bags": f"{bags} feature files",
        "image": f"A PNG of {image[0]:,}×{image[1]:,}",
        "slide": f"A slide of {slide[0]:,}×{slide[1]:,}",
        "run": f"A run on {count:,} PNGs",
    }
    files = ("cohort", "new_cohort", "bags", "image.png", "slide.svs")
    data = Inputs(*(directory / name for name in files), names)
    if not directory.exists():
        rng = np.random.default_rng(0)
        write_cohort(data.cohort, 1, count, class_count, size)
        write_cohort(data.new_cohort, 2, count, class_count, size)
        write_bags(data.bags, bags)
        Image.fromarray(generate_tissue(rng, *image, 0.5)).save(data.image, compress_level=1)
        patches = [
            generate_tissue(rng, 1021, 787, nuclei_density) for nuclei_density in rng.random(tiles)
        ]
        rows = [np.hstack(rng.permutation(patches)) for _ in range(tiles)]
        inputs.write_slide(data.slide, np.vstack(rows))
    return data


def format_flags(settings: Mapping[str, object]) -> list[str]:
    return [f"--config.{key}={value}" for key, value in settings.items()]


def create_training(name: str, config: str, settings: Mapping[str, object]) -> Workload:
    return Workload(
        name,
        functools.partial(
            run_command, "train", "--config", config, *format_flags(settings), "--workdir"
        ),
        lambda output_path: bach_jax.train(bach_jax.load_config(config, settings), output_path),
    )


def create_workload(name: str, command: str, *arguments: Path) -> Workload:
    """Time a command, and the API function that takes the same arguments."""
    function = functools.partial(getattr(bach_jax, command), *arguments)
    return Workload(name, functools.partial(run_command, command, *arguments, "--out"), function)


def create_embedding(name: str, path: Path) -> Workload:
    settings = {**ENCODER, "data.mpp": inputs.MPP}
    arguments = ("embed", path, "--config", "embed", *format_flags(settings))

    def embed(output_path: Path) -> None:
        config = bach_jax.load_config("embed", settings)
        bach_jax.embed(path, config, output_path, tile_mpp=0.5, tile_size=96)

    tiles = ("--tile-mpp", 0.5, "--tile-size", 96)
    return Workload(name, functools.partial(run_command, *arguments, *tiles, "--out"), embed)


def create_sweep(cohort: Path, seeds: Sequence[int]) -> Workload:
    settings = {"data.root": cohort, "data.mpp": inputs.MPP, "split.fold": 0, **ENCODER}
    return Workload(
        f"{len(seeds)} × one fold of the small `best`",
        functools.partial(
            run_command, "sweep", "best", *format_flags(settings), "--seeds", *seeds, "--out"
        ),
        functools.partial(bach_jax.sweep, "best", seeds=seeds, overrides=settings),
    )


def create_view(name: str, directory: Path) -> Workload:
    """Time `view` until its server accepts a connection."""

    def wait_for_server(start: Callable[[int], Any]) -> Any:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        server = start(port)
        for _ in range(3000):
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                return server
            time.sleep(0.02)
        raise SystemExit("`view` did not answer.")

    def start_process(port: int) -> subprocess.Popen:
        arguments = [*COMMAND, "view", directory, "--port", str(port)]
        return subprocess.Popen(arguments, stdout=subprocess.DEVNULL)

    def start_thread(port: int) -> None:
        threading.Thread(target=bach_jax.view, args=(directory, port), daemon=True).start()

    def start_and_stop(_: Path) -> None:
        with wait_for_server(start_process) as process:
            process.terminate()

    return Workload(name, start_and_stop, lambda _: wait_for_server(start_thread))


def get_output_path(workdir: Path, interface: str, size: str, row: str) -> Path:
    return workdir / interface / size / "".join(filter(str.isalnum, row)) / "out"


def create_workloads(workdir: Path, size: str) -> dict[str, Workload]:
    """Later workloads read the outputs of earlier commands."""
    data = write_inputs(workdir / "data" / size, size == "large")
    get_output = functools.partial(get_output_path, workdir, "command", size)
    names, best_run = data.names, get_output("train best")
    # Both sizes of image and slide use the same run, so that their windows have equal sizes.
    dense_run, fine_tuned_run = (
        get_output_path(workdir, "command", "small", f"train {c}") for c in ("best", "demo")
    )
    image_settings = {"data.root": data.cohort, "data.mpp": inputs.MPP}
    best, demo = image_settings | ENCODER, image_settings | {"train.steps": 20, "split.fold": 0}
    fine_tuning = create_training(names["cohort"], "demo", demo)  # compiling takes most of its time
    bag_settings = {"data.root": data.bags, "split.fold": 0, "train.epochs": 1, "train.members": 1}
    evaluate = ("evaluate", best_run, "--data", data.new_cohort, "--mpp", inputs.MPP, "--out")
    config = "resnet50" if size == "large" else "demo"
    reference = min(data.cohort.rglob("*.png"))
    bag_files = sorted(data.bags.rglob("*.h5"))

    def normalize(_: Path) -> None:
        normalizer = bach_jax.stain_normaliser(reference)
        for path in data.cohort.rglob("*.png"):
            normalizer(path)

    def create_function_only(name: str, function: Callable[[], Any]) -> Workload:
        return Workload(name, None, lambda _: function())

    def load_untrained_config() -> Any:
        return bach_jax.load_config(config, {"model.weights": "none"})

    return {
        "--help": Workload("", lambda _: run_command("--help"), None),
        "train best": create_training(names["cohort"], "best", best),
        "train demo": fine_tuning if size == "small" else Workload("", None, None),
        "train mil": create_training(names["bags"], "mil", bag_settings),
        "sweep": create_sweep(
            workdir / "data/small/cohort", seeds=[0, 1] if size == "large" else [0]
        ),
        "compare": create_workload(names["run"], "compare", best_run),
        "evaluate": Workload(
            names["cohort"],
            functools.partial(run_command, *evaluate),
            functools.partial(bach_jax.evaluate, best_run, data.new_cohort, mpp=inputs.MPP),
        ),
        "predict images": create_workload(names["cohort"], "predict", best_run, data.new_cohort),
        "predict a slide": create_workload(names["slide"], "predict", dense_run, data.slide),
        "predict bags": create_workload(
            names["bags"], "predict", get_output("train mil"), data.bags
        ),
        "view": create_view(names["cohort"], get_output("predict images")),
        "embed images": create_embedding(names["cohort"], data.cohort),
        "embed a slide": create_embedding(names["slide"], data.slide),
        "explain": create_workload(names["image"], "explain", fine_tuned_run, data.image),
        "export": create_workload(names["run"], "export", best_run),
        "pack": create_workload(names["run"], "pack", best_run),
        "stain, stain_normaliser": Workload(
            names["cohort"],
            functools.partial(run_command, "stain", data.cohort, "--reference", reference, "--out"),
            normalize,
        ),
        "load": create_function_only(names["run"], lambda: bach_jax.load(best_run)),
        "load().predict": create_function_only(
            names["image"], lambda: bach_jax.load(dense_run).predict(data.image)
        ),
        "load().inputs": create_function_only(
            names["image"], lambda: bach_jax.load(fine_tuned_run).inputs(data.image)
        ),
        "load().predict_bag": create_function_only(
            names["bags"], lambda: bach_jax.load(get_output("train mil")).predict_bag(bag_files)
        ),
        "load_config": create_function_only(config, load_untrained_config),
        "create_model": create_function_only(
            config, lambda: bach_jax.create_model(load_untrained_config(), 23)
        ),
        "initial_variables": create_function_only(
            config, lambda: bach_jax.initial_variables(load_untrained_config(), 23)
        ),
        "register": create_function_only(
            "", lambda: bach_jax.register("loss", f"of_{config}")(np.subtract)
        ),
    }


def get_cpu_seconds() -> float:
    """Return the CPU time of this process and of its terminated children."""
    return sum(os.times()[:4])


def iterate_rows(
    workdir: Path, only: Sequence[str], clock: Callable[[], float]
) -> Iterator[list[str]]:
    def time_workload(
        job: Callable[[Path], Any] | None, interface: str, size: str, name: str
    ) -> str:
        if not job:
            return ""
        path = get_output_path(workdir, interface, size, name)
        shutil.rmtree(path.parent, ignore_errors=True)  # a command would resume an earlier output
        path.parent.mkdir(parents=True)
        os.environ["BACH_JAX_CACHE"] = str(workdir / "caches" / interface)
        start = clock()
        with contextlib.redirect_stdout(None):
            job(path)
        return f"{clock() - start:.1f}"

    workloads = {size: create_workloads(workdir, size) for size in SIZES}
    shutil.rmtree(workdir / "caches", ignore_errors=True)
    for name in workloads["small"]:
        if not only or name.startswith(tuple(only)):
            row = [f"`{name}`"]
            for size in SIZES:
                workload = workloads[size][name]
                row += [workload.input, time_workload(workload.command, "command", size, name)]
                row += [time_workload(workload.function, "function", size, name)]
            yield row


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--workdir", type=Path, help="keeps the inputs and outputs")
    parser.add_argument("--only", nargs="+", default=(), help="rows; needs a full run in --workdir")
    parser.add_argument("--cpu", action="store_true", help="measure CPU time, on a busy machine")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)  # log messages would interrupt the table
    timing_columns = ("Command, s", "Function, s")
    print_header("Workload", "Small input", *timing_columns, "Large input", *timing_columns)
    clock = get_cpu_seconds if arguments.cpu else time.perf_counter
    with open_workdir(arguments.workdir) as workdir:
        for row in iterate_rows(workdir, arguments.only, clock):
            print_row(*row)


if __name__ == "__main__":
    main()
