"""Times bach-jax's prediction and embedding."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import jax
import numpy as np
from flax.traverse_util import unflatten_dict
from ml_collections import ConfigDict

import bach_jax
from bach_jax.core.cache.layout import get_cache_root
from bach_jax.features.pipeline import Pipeline
from bach_jax.inference import shared_windows
from bach_jax.inference.predictor import Predictor
from bach_jax.io.slide_files import open_slide
from bach_jax.models.pretrained.load import load_pretrained
from bach_jax.ops.precision import Precision, use_precision
from bach_jax.runs.run import Run
from bach_jax.workflows.embed_settings import EmbedOptions, resolve_embedding_settings
from benchmarks.inputs import MPP, TiledSlide
from benchmarks.jobs.jax_training import load_timing_config, record_compilations
from benchmarks.measurement import Timing, time_call, time_loop

# Warmup inputs, which compile the programs of separate and of shared windows.
_SMALL_IMAGE, _FULL_IMAGE = (np.full((*size, 3), 200, np.uint8) for size in ((8, 8), (1536, 2048)))


def create_run(config_name: str, cohort: Path, run_path: Path) -> Timing:
    """Fit only a head, to a few crops. The test uses one window per image, to save time."""
    if not (run_path / "report.html").exists():
        overrides = {
            "data.root": cohort,
            "data.mpp": MPP,
            "crops.stride": 4096,
            "model.weights": "imagenet" if config_name == "resnet50" else "none",
            "split.folds": 5,
            "train.steps": 1,
            "train.batch_size": 1,
            "train.probe": 36,
        }
        bach_jax.train(load_timing_config(config_name, overrides), run_path)
        manifest = json.loads((run_path / "run.json").read_text())
        manifest["settings"]["crops.stride"] = 256
        (run_path / "run.json").write_text(json.dumps(manifest))
    return Timing(0)


def _open_without_stain(run_path: Path) -> Run:
    """The tools' stain normalizations differ, so their outputs are compared without any."""
    run = Run.open(run_path)
    return dataclasses.replace(run, settings=run.settings.replace({"stain.method": "none"}))


def time_image_prediction(run_path: Path, paths: Sequence[Path], windows: str) -> Timing:
    """The output is the first image's window probabilities, without stain normalization."""
    shared_windows.MIN_IMAGE_MARGIN = 0  # an untrained run would rescore every image
    output = Predictor.from_run(_open_without_stain(run_path), windows=windows).predict(paths[0])
    predictor = bach_jax.load(run_path, windows)
    predictor.predict(_FULL_IMAGE if windows == "shared" else _SMALL_IMAGE)
    return time_call(lambda: predictor.predict(paths), len(paths))._replace(output=output.windows)


def time_rescoring(run_path: Path) -> Timing:
    """Time shared windows on a third of a trained run's test images, with their real margins."""
    run = Run.open(run_path)
    fold, root = run.folds[0], Path(run.settings.data.root)
    paths = [root / run.samples[index].file for index in fold.test[::3]]
    predictor = Predictor.from_run(run, [fold], "shared")
    predictor.predict([paths[0], _SMALL_IMAGE])
    timing = time_call(lambda: predictor.predict(paths), len(paths))
    return Timing(timing.seconds, note=f"{len(paths)} images")


def time_slide_prediction(run_path: Path, path: Path, windows: str, centers_path: Path) -> Timing:
    """Predict at the slide's own scale, so that every tool reads the same pixels."""
    shared_windows.MIN_WINDOW_MARGIN = 0
    run = dataclasses.replace(_open_without_stain(run_path), mpp=open_slide(path).mpp)
    predictor = Predictor.from_run(run, windows=windows)
    predictor.predict([_SMALL_IMAGE, _FULL_IMAGE] if windows == "shared" else _SMALL_IMAGE)
    timing = time_call(lambda: predictor.predict(path))
    np.save(centers_path, timing.output.centres)
    return timing._replace(output=timing.output.windows)


def time_embed_command(
    overrides: Mapping[str, str], slides: Sequence[Path], output_directory: Path, precision: str
) -> Timing:
    """Time the last of `slides`, including the loading of the weights."""
    config = bach_jax.load_config("embed", overrides)

    def embed(slide: Path) -> None:
        bach_jax.embed(slide, config, output_directory, precision=precision)

    for slide in slides[:-1]:
        embed(slide)
    return time_call(lambda: embed(slides[-1]))


def measure_peak_flops() -> Timing:
    """The output is the float32 FLOP/s of a large matrix product, in XLA or BLAS."""
    a, b = np.random.default_rng(0).standard_normal((2, 3072, 3072), np.float32)
    x, y, dot = jax.device_put(a), jax.device_put(b), jax.jit(jax.numpy.dot)
    with jax.default_matmul_precision("highest"):
        products = [lambda: dot(x, y).block_until_ready()] * 5 + [lambda: a @ b] * 4
        seconds = min(time_call(product).seconds for product in products)
    return Timing(seconds, 2 * len(a) ** 3 / seconds)


def _load_vit_config(name: str, vit_path: Path, **overrides: object) -> ConfigDict:
    vit_overrides = {"model.weights": vit_path, "model.scaling": "imagenet"}
    return bach_jax.load_config(name, vit_overrides | overrides)


def time_embedding(
    vit_path: Path, checked: TiledSlide, timed: TiledSlide | None, seconds: float, precision: str
) -> Timing:
    """Return the seconds per tile of `timed`, including weight loading and tissue detection.

    The output is the features of `checked`.
    """
    compilations, config = record_compilations(), _load_vit_config("embed", vit_path)

    def embed(slide: TiledSlide) -> np.ndarray:
        bag = bach_jax.embed(slide.path, config, precision=precision)
        if not np.array_equal(bag.coords, slide.corners):
            raise ValueError(f"The tiles of {slide.path.name} are not those that PyTorch reads.")
        return bag.features

    output = {"features": embed(checked)}
    if not timed:
        return Timing(0, output)
    timing = time_loop(lambda: embed(timed), len(timed.corners), seconds, output, warmup_count=1)
    return timing._replace(compile_seconds=sum(compilations))


def time_encoder(vit_path: Path, tiles: np.ndarray, seconds: float, precision: str) -> Timing:
    """Return the seconds per tile of uint8 `tiles` [batch, 224, 224, 3], with their features."""
    settings, _ = resolve_embedding_settings(_load_vit_config("embed", vit_path), EmbedOptions())
    settings, pretrained = load_pretrained(settings)
    pipeline, policy = Pipeline.from_settings(settings, 2), Precision.for_encoding(precision)
    embed = jax.jit(pipeline.embed, compiler_options=policy.compiler_options)
    color_maps = np.zeros((len(tiles), 5, 3), np.float32)  # unused without stain normalization
    arguments = jax.device_put((unflatten_dict(dict(pretrained)), tiles[:, None], color_maps))
    with use_precision(policy):
        features = embed(*arguments)

        def encode_batch() -> None:
            nonlocal features
            features = embed(*arguments)

        output = {"features": np.asarray(features)}
        return time_loop(
            encode_batch, len(tiles), seconds, output, lambda: features.block_until_ready()
        )


def train_dense_probe(vit_path: Path, cohort: Path, run_path: Path, checked: TiledSlide) -> Timing:
    """Create the run of `time_dense_map`. The output is its float32 probabilities.

    Also save some tiles beside the run, for `torch_vit.time_classifier`.
    """
    overrides = {
        "data.root": cohort,
        "data.mpp": MPP,
        "split.scheme": "all",
        "split.by": "image",
        "model.blocks": "()",  # torch_vit.TileClassifier reads only the last block
    }
    bach_jax.train(_load_vit_config("best", vit_path, **overrides), run_path)
    predictor, paths = bach_jax.load(run_path), sorted(cohort.glob("*/0.*"))
    tiles = np.concatenate([predictor.inputs(path).tiles[:2] for path in paths])
    np.save(run_path.with_suffix(".npy"), tiles)
    logits = jax.jit(predictor.model.apply)(predictor.variables[0], tiles).logits
    windows = _predict_uncached(predictor, checked)
    return Timing(0, {"tiles": np.asarray(jax.nn.softmax(logits)), "windows": windows})


def _list_stored_maps() -> list[Path]:
    return list((get_cache_root() / "maps").rglob("*.npy"))


def _predict_uncached(predictor: Predictor, slide: TiledSlide) -> np.ndarray:
    """Return probabilities [windows, classes], after encoding every tile."""
    for path in _list_stored_maps():
        path.unlink()
    windows = predictor.predict(slide.path).windows
    if (map_count := len(_list_stored_maps())) != len(slide.corners):
        raise ValueError(f"{map_count} maps were stored, for {len(slide.corners)} tiles.")
    return windows


def time_dense_map(
    run_path: Path, checked: TiledSlide, timed: TiledSlide, seconds: float, precision: str
) -> Timing:
    """Return the seconds per tile of `timed`. The output is the probabilities of `checked`."""
    compilations, predictor = record_compilations(), bach_jax.load(run_path, precision=precision)
    output, tile_count = {"windows": _predict_uncached(predictor, checked)}, len(timed.corners)
    timing = time_loop(
        lambda: _predict_uncached(predictor, timed), tile_count, seconds, output, warmup_count=1
    )
    return timing._replace(compile_seconds=sum(compilations))
