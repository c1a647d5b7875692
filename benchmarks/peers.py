"""Times bach-jax and other tools on real images, and checks that their outputs agree.

uv pip install '.[peers]' --overrides benchmarks/peer_overrides.txt
python -m benchmarks.peers DATA

DATA contains bach/<Class>/ images and, optionally, slides/. A tool that is not installed is
skipped. `embedding` needs slides/*region8.svs and slides/cmu-1-small-region.svs. For LazySlide,
install `lazyslide transformers "pandas<3"` in another environment, and pass --lazyslide.
`reading` needs slides/A03_region*.svs and 1 GB of disk. It also times wsidata and cucim.
"""

import subprocess
from argparse import Namespace
from pathlib import Path

import h5py
import numpy as np
from PIL import Image

from benchmarks import inputs
from benchmarks.jobs.stain import NORMALIZER_FACTORIES
from benchmarks.measurement import Timing, create_parser, print_timings, run_job
from benchmarks.reading import time_reading
from benchmarks.suite import run_suite

_JAX, _TORCH = "benchmarks.jobs.jax_inference", "benchmarks.jobs.torch_cnn"
_PROBABILITY_TOLERANCE = 0.03  # the peers resize with different filters
_FEATURE_TOLERANCE = 1e-3  # relative to the largest feature
_STAIN_METHODS = ("vahadane", "macenko", "reinhard")
# Each encoder's overrides, and its FLOPs per tile of 224 px without any shortcut.
_VIT_BLOCK_FLOPS = 24 * 257 * 384**2 + 4 * 257**2 * 384
_ENCODERS = {
    "dinov2-small": ({}, 12 * _VIT_BLOCK_FLOPS + 2 * 256 * 588 * 384),
    "resnet50": ({"model.backbone": "resnet50", "model.weights": "imagenet"}, 8.174e9),
}
_MIL_EPOCH_COUNT = 20


def _create_run(config_name: str, images: list[Path], workdir: Path) -> Path:
    run_path, cohort = workdir / "runs" / config_name, inputs.copy_small_cohort(images, workdir)
    run_job(f"{_JAX}.create_run", config_name, cohort, run_path)
    return run_path


def time_images(arguments: Namespace, workdir: Path) -> None:
    images = inputs.list_bach_images(arguments.data)
    for config_name, image_count in {"z_concat": 10, "resnet50": 2}.items():
        common = _create_run(config_name, images, workdir), images[5::3][:image_count]
        timings = {"bach-jax": run_job(f"{_JAX}.time_image_prediction", *common, "separate")}
        if config_name == "resnet50":
            timings["bach-jax, shared"] = run_job(
                f"{_JAX}.time_image_prediction", *common, "shared"
            )
            if arguments.run:
                timings["bach-jax, rescoring"] = run_job(f"{_JAX}.time_rescoring", arguments.run)
        peers = {
            f"PyTorch, {mode}": run_job(f"{_TORCH}.time_image_prediction", *common, mode)
            for mode in arguments.modes
        }
        tolerances = dict.fromkeys(peers, _PROBABILITY_TOLERANCE)
        print_timings(f"Prediction with {config_name}, per image", timings | peers, tolerances)


def time_slide(arguments: Namespace, workdir: Path) -> None:
    slide = next(arguments.data.glob("slides/*region8.svs"), None)
    slide = slide or inputs.write_sparse_slide(workdir / "small.svs", (5120, 5120), 5120)
    run_path = _create_run("resnet50", inputs.list_bach_images(arguments.data), workdir)
    centers_path = workdir / "centers.npy"
    timings = {
        f"bach-jax, {windows}": run_job(
            f"{_JAX}.time_slide_prediction", run_path, slide, windows, centers_path
        )
        for windows in ("separate", "shared")
    }
    centers = np.load(centers_path)
    peers = {
        "PyTorch, tuned": run_job(f"{_TORCH}.time_slide_prediction", run_path, slide, centers),
        "TIAToolbox": run_job(f"{_TORCH}.time_tiatoolbox", run_path, slide, centers, workdir),
    }
    title = f"resnet50 on {len(centers)} windows of {slide.name}"
    print_timings(title, timings | peers, dict.fromkeys(peers, _PROBABILITY_TOLERANCE))


def time_stain(arguments: Namespace, workdir: Path) -> None:
    images = inputs.list_bach_images(arguments.data)
    reference, paths = images[26], images[3 :: len(images) // 3][:3]
    for method in _STAIN_METHODS:
        # torchstain has no Vahadane, and that of torch-staintools takes minutes on a CPU.
        tools = [t for t in NORMALIZER_FACTORIES if method != "vahadane" or "torch" not in t]
        timings = {
            tool: run_job("benchmarks.jobs.stain.time_normalizer", tool, method, reference, paths)
            for tool in tools
        }
        print_timings(f"{method.capitalize()}, fit and transform, per image", timings)
        if arguments.montages:
            arguments.montages.mkdir(parents=True, exist_ok=True)
            columns = [np.vstack(t.output) for t in timings.values() if t.output is not None]
            Image.fromarray(np.hstack(columns)).reduce(6).save(arguments.montages / f"{method}.png")


def time_embedding(arguments: Namespace, workdir: Path) -> None:
    """The first slide is the warmup. Its tiles need no resizing, so the features must agree."""
    regions = list(arguments.data.glob("slides/*region8.svs"))
    mosaic = inputs.write_region_mosaic(workdir / "mosaic.svs", regions, 1, 1)
    slides = [arguments.data / "slides/cmu-1-small-region.svs", mosaic]
    overrides, tile_flops = _ENCODERS[arguments.encoder]
    timings, features = {}, {}
    for precision in ("float32", "bfloat16"):
        name, directory = f"bach-jax, {precision}", inputs.remove_directory(workdir / precision)
        timings[name] = run_job(
            f"{_JAX}.time_embed_command", overrides, slides, directory, precision
        )
        features[name] = [_read_features(directory / f"{slide.stem}.h5") for slide in slides]
    if arguments.lazyslide:
        directory = workdir / "float32"
        command = [arguments.lazyslide, "-m", "benchmarks.jobs.lazyslide_embedding"]
        output = subprocess.check_output([*command, arguments.encoder, directory, *slides])
        timings["LazySlide"] = Timing(float(output.splitlines()[-1]))
        features["LazySlide"] = [np.load(directory / f"{slide.stem}.npy") for slide in slides]

    references = features.pop("bach-jax, float32")
    tile_count, peak_flops = len(references[-1]), run_job(f"{_JAX}.measure_peak_flops").output
    title = (
        f"{arguments.encoder} on {tile_count} tiles. At this machine's {peak_flops / 1e9:.0f} "
        f"float32 GFLOP/s, its arithmetic takes {tile_count * tile_flops / peak_flops:.1f} s."
    )
    print_timings(title, timings)
    for name, arrays in features.items():
        for slide, actual, expected in zip(slides, arrays, references, strict=True):
            error = np.abs(actual - expected).max() / np.abs(expected).max()
            norms = np.linalg.norm(actual, axis=1) * np.linalg.norm(expected, axis=1)
            cosine = np.mean(np.vecdot(actual, expected) / norms)
            print(f"{name}, {slide.name}: relative error {error:.1g}, mean cosine {cosine:.4f}")
            if name == "LazySlide" and slide is slides[0] and error > _FEATURE_TOLERANCE:
                raise SystemExit(f"LazySlide's features of {slide.name} do not match bach-jax's.")


def _read_features(path: Path) -> np.ndarray:
    with h5py.File(path) as file:
        return file["features"][()]


def time_mil(arguments: Namespace, workdir: Path) -> None:
    table = inputs.write_bags(workdir / "bags", inputs.generate_bags(100, 4000, 1024, np.float32))
    overrides = {
        "model.aggregator": "gated_attention",
        "train.members": 1,
        "train.epochs": _MIL_EPOCH_COUNT,
        "split.scheme": "all",
    }
    peer_job = "benchmarks.jobs.torch_mil.time_training", table, _MIL_EPOCH_COUNT
    timings = {
        "bach-jax, from the files to the report": run_job(
            "benchmarks.jobs.jax_training.time_mil",
            table,
            inputs.remove_directory(workdir / "mil"),
            overrides,
        ),
        "torchmil, training only": run_job(*peer_job, False),
        "torchmil in bfloat16, training only": run_job(*peer_job, True),
    }
    title = f"Gated attention: {_MIL_EPOCH_COUNT} epochs on 100 bags of 4,000 × 1,024"
    print_timings(title, timings)


BENCHMARKS = {
    "images": time_images,
    "slide": time_slide,
    "stain": time_stain,
    "embedding": time_embedding,
    "reading": time_reading,
    "mil": time_mil,
}


def main() -> None:
    parser = create_parser(__doc__)
    modes = ("plain", "tuned", "compiled")
    parser.add_argument("--modes", nargs="+", choices=modes, default=modes[:2], help="of PyTorch")
    parser.add_argument("--run", type=Path, help="a trained resnet50 run, to time its rescoring")
    parser.add_argument("--encoder", choices=_ENCODERS, default="dinov2-small")
    parser.add_argument("--lazyslide", metavar="PYTHON", help="an interpreter that can import it")
    parser.add_argument("--montages", type=Path, help="a directory for the normalized images")
    parser.add_argument("--tiles", type=int, default=15_800, help="of a slide for `reading`")
    run_suite(parser, BENCHMARKS)


if __name__ == "__main__":
    main()
