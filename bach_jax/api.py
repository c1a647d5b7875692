"""The Python API. See docs/python.md for examples.

Each command wraps the function in `workflows` that the command line also calls. Imports are inside
the functions, so that `bach-jax --help` does not wait for JAX.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, Unpack, cast

from bach_jax.core.warning_log import collect_warnings

if TYPE_CHECKING:
    from ml_collections import ConfigDict
    from pandas import DataFrame

    from bach_jax.features.bags import Bag
    from bach_jax.inference.predictor import Predictor
    from bach_jax.io.image_files import ImageLike
    from bach_jax.models.classifier import Classifier
    from bach_jax.models.variables import Variables
    from bach_jax.workflows.explorer import Explorer
    from bach_jax.workflows.inputs import PredictOptions
    from bach_jax.workflows.results import Results
    from bach_jax.workflows.stain import StainNormalizer

PathLike = str | os.PathLike[str]


class RunOptions(TypedDict, total=False):
    """Overrides of how a run predicts. Each equals the command-line option of the same name."""

    run_mpp: float | None
    windows: str | None
    precision: str
    vote: str | None
    review_below: float | None
    step: int | None
    masks: PathLike | None
    exclude_tiles: str | None
    context: PathLike | None


def load_config(name: PathLike, overrides: Mapping[str, object] | None = None) -> ConfigDict:
    """Loads a built-in config or a config file, with overrides such as `{"train.steps": 100}`."""
    from bach_jax.config import loading

    return loading.load_config(str(name), _format_overrides(overrides))


def create_model(config: ConfigDict, classes: int) -> Classifier:
    """Returns the config's Flax module, which takes RGB [batch, scales, h, w, 3], from 0 to 255."""
    from bach_jax.config.loading import resolve_settings
    from bach_jax.models.build import create_classifier
    from bach_jax.models.pretrained.load import resolve_architecture

    return create_classifier(resolve_architecture(resolve_settings(config)), classes)


def initial_variables(config: ConfigDict, classes: int) -> Variables:
    """Returns variables for `create_model`: the encoder's from `model.weights`, the rest random."""
    import jax

    from bach_jax.config.loading import resolve_settings
    from bach_jax.models import initialization
    from bach_jax.models.build import create_classifier
    from bach_jax.models.pretrained.load import load_pretrained

    settings, pretrained = load_pretrained(resolve_settings(config))
    model, crops = create_classifier(settings, classes), settings.crops
    key = jax.random.key(settings.seed)
    return initialization.initialize_variables(
        model, len(crops.fields), crops.size, key, pretrained
    )


def train(config: ConfigDict, workdir: PathLike | None = None) -> Results:
    """Trains, tests and reports in `workdir`, by default `runs/<name>`; or resumes there."""
    from bach_jax.workflows.results import Results
    from bach_jax.workflows.train import train

    return Results.read(train(config, _to_path(workdir) if workdir else None).path)


def evaluate(
    run: PathLike,
    data: PathLike,
    out: PathLike,
    *,
    mpp: float | None = None,
    patient: str | None = None,
    target: str | None = None,
    same_patients: bool | None = None,
    labels: str | None = None,
    unmarked: str | None = None,
    by: str | Sequence[str] = (),
    features: PathLike | None = None,
    clinical: PathLike | None = None,
    event: str | None = None,
    censored: str | None = None,
    **options: Unpack[RunOptions],
) -> Results:
    """Evaluates a run on a labeled cohort. The keywords are the command's options."""
    from bach_jax.workflows.evaluate import evaluate
    from bach_jax.workflows.results import Results

    evaluate(
        _to_path(run),
        str(data),
        _to_path(out),
        mpp=mpp,
        labels=labels,
        unmarked=unmarked,
        options=_create_options(options),
        patient=patient,
        target=target,
        same_patients=same_patients,
        by=[by] if isinstance(by, str) else by,
        features=os.fspath(features) if features else None,
        clinical=os.fspath(clinical) if clinical else None,
        event=event,
        censored=censored,
    )
    return Results.read(_to_path(out))


@collect_warnings()
def load(
    run: PathLike,
    windows: str | None = None,
    precision: str = "auto",
    vote: str | None = None,
    review_below: float | None = None,
    run_mpp: float | None = None,
    *,
    step: int | None = None,
    masks: PathLike | None = None,
    exclude_tiles: str | None = None,
    context: PathLike | None = None,
) -> Predictor:
    """Opens a finished run directory. A run of several folds predicts as their ensemble.

    `windows`, `vote` and `review_below` override the run's `model` settings of those names.
    `precision` is `float32` or `bfloat16`; by default, the one that the run was tested in.
    `step` selects weights that `train.keep_every` kept, and then the run may be unfinished.
    `masks`, `exclude_tiles` and `context` are the options of `bach-jax predict`.
    """
    options = _create_options(
        RunOptions(
            run_mpp=run_mpp,
            windows=windows,
            precision=precision,
            vote=vote,
            review_below=review_below,
            step=step,
            masks=masks,
            exclude_tiles=exclude_tiles,
            context=context,
        )
    )
    return options.load_predictor(_to_path(run), None)[1]


@collect_warnings()
def predict(
    run: PathLike,
    inputs: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    mpp: float | None = None,
    embeddings: bool = False,
    challenge: bool = False,
    patient: str | None = None,
    clinical: PathLike | None = None,
    **options: Unpack[RunOptions],
) -> DataFrame:
    """Runs `bach-jax predict` on files and directories, and returns predictions.csv."""
    from bach_jax.workflows.predict import predict
    from bach_jax.workflows.results import read_table

    directory = _to_path(out)
    predict(
        _to_path(run),
        _to_paths(inputs),
        directory,
        mpp=mpp,
        embeddings=embeddings,
        challenge=challenge,
        options=_create_options(options),
        patient=patient,
        clinical=os.fspath(clinical) if clinical else None,
    )
    return read_table(directory / "predictions.csv")


@collect_warnings()
def refit(
    run: PathLike,
    slides: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    mpp: float | None = None,
    labels: str | None = None,
    unmarked: str | None = None,
    corrections: PathLike | None = None,
    **options: Unpack[RunOptions],
) -> None:
    """Corrects a run or a pack with the annotations beside `slides`, and writes a new run."""
    from bach_jax.workflows.refit import refit

    refit(
        _to_path(run),
        _to_paths(slides),
        _to_path(out),
        mpp=mpp,
        labels=labels,
        unmarked=unmarked,
        corrections=_to_path(corrections) if corrections else None,
        options=_create_options(options),
    )


@collect_warnings()
def embed(
    inputs: ImageLike | Sequence[ImageLike],
    config: ConfigDict | PathLike,
    out: PathLike | None = None,
    *,
    mpp: float | None = None,
    tile_mpp: float | None = None,
    tile_size: int | None = None,
    precision: str = "auto",
) -> Bag | list[Bag] | list[Path]:
    """Returns the tile `features` and `coords` of a slide, an image file or an RGB array [h, w, 3].

    A list, or an array [batch, h, w, 3], gives a list. With `out`, it takes files and
    directories, runs `bach-jax embed` on them, and returns the paths of the feature files.
    """
    from bach_jax.workflows.embed import EmbedOptions, embed_files, embed_images

    config = load_config(config) if isinstance(config, str | os.PathLike) else config
    options = EmbedOptions(mpp, tile_mpp, tile_size, precision)
    if out is None:
        return embed_images(inputs, config, options)
    paths = _to_paths(cast("Sequence[PathLike]", inputs))
    return embed_files(paths, config, _to_path(out), options)


@collect_warnings()
def pack(run: PathLike, out: PathLike) -> None:
    """Writes the run's model and a model card, without any data about patients or files."""
    from bach_jax.workflows.pack import pack

    pack(_to_path(run), _to_path(out))


def view(folder: PathLike, port: int = 0, run: PathLike | None = None) -> None:
    """Serves the pages of `predict` with the original slides, on loopback, until interrupted.

    `run` is the model that predicted `folder`, if it has moved since.
    """
    from bach_jax.workflows.view import view

    view(_to_path(folder), port, _to_path(run) if run else None)


def explore(features: PathLike, port: int = 0, **options: Any) -> None:
    """Serves maps of feature files until interrupted. `options` are those of `open_features`."""
    from bach_jax.workflows.explore import explore

    explore(_to_path(features), port, **options)


@collect_warnings()
def open_features(features: PathLike, **options: Any) -> Explorer:
    """Opens a directory of feature files, for maps, nearest neighbors and export.

    `options` are `explore`'s flags: table, slides, clinical, patient, target, sample, seed.
    """
    from bach_jax.workflows.explorer import Explorer

    return Explorer(_to_path(features), **options)


@collect_warnings()
def explain(
    run: PathLike,
    inputs: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    mpp: float | None = None,
    target: str | None = None,
    **options: Unpack[RunOptions],
) -> None:
    """Draws Grad-CAM for each image. `target` is the class; by default, the predicted one."""
    from bach_jax.workflows.explain import explain

    explain(_to_path(run), _to_paths(inputs), _to_path(out), mpp, target, _create_options(options))


@collect_warnings()
def export(
    run: PathLike,
    out: PathLike,
    *,
    size: tuple[int, int] | None = None,
    mpp: float | None = None,
    **options: Unpack[RunOptions],
) -> None:
    """Writes the run as one StableHLO file, for images whose (width, height) is `size`."""
    from bach_jax.workflows.export import export

    export(_to_path(run), _to_path(out), size, mpp, _create_options(options))


def compare(runs: Sequence[PathLike], out: PathLike) -> DataFrame:
    """Returns one row per experiment, with its paired difference from the first."""
    from bach_jax.workflows.compare import compare
    from bach_jax.workflows.results import read_table

    compare(_to_paths(runs), _to_path(out))
    return read_table(_to_path(out) / "comparison.csv")


@collect_warnings()
def sweep(
    configs: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    seeds: Sequence[int] | None = None,
    overrides: Mapping[str, object] | None = None,
    vary: Mapping[str, Sequence[object]] | None = None,
) -> DataFrame:
    """Trains each config with each seed and each combination in `vary`, and compares them."""
    from bach_jax.workflows.results import read_table
    from bach_jax.workflows.sweep import sweep

    varied = {key: [str(value) for value in values] for key, values in (vary or {}).items()}
    names = list(map(str, _to_paths(configs)))
    sweep(names, _to_path(out), seeds, _format_overrides(overrides), varied)
    return read_table(_to_path(out) / "comparison.csv")


def stain_normaliser(reference: ImageLike, method: str = "vahadane") -> StainNormalizer:
    """Returns a function that normalizes the stain of an image to that of `reference`."""
    from bach_jax.workflows.stain import StainNormalizer

    return StainNormalizer(reference, method)


def _create_options(options: RunOptions) -> PredictOptions:
    from bach_jax.workflows.inputs import PredictOptions

    values: dict[str, Any] = {
        name: os.fspath(value) if isinstance(value, os.PathLike) else value
        for name, value in options.items()
    }
    return PredictOptions(**values)


def _format_overrides(overrides: Mapping[str, object] | None) -> dict[str, str]:
    return {key: str(value) for key, value in (overrides or {}).items()}


def _to_path(path: PathLike) -> Path:
    return Path(path).expanduser()


def _to_paths(paths: PathLike | Sequence[PathLike]) -> list[Path]:
    return [_to_path(paths)] if isinstance(paths, str | os.PathLike) else list(map(_to_path, paths))
