"""Loads a command's run, and lists and reads its inputs while collecting their errors."""

import dataclasses
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from bach_jax.cohorts.feature_files import find_images_without_features
from bach_jax.config.settings import Settings
from bach_jax.core import progress
from bach_jax.core.errors import ErrorCollector, InputError, format_list
from bach_jax.core.prefetch import prefetch_map
from bach_jax.images.scale import Scale, check_mpp, check_user_mpp_is_used, describe_scales
from bach_jax.images.tissue_options import TissueOptions
from bach_jax.io.image_files import get_natural_sort_key
from bach_jax.io.journal import read_journal
from bach_jax.io.listing import list_directory, log_skipped, select_feature_files
from bach_jax.io.slide_files import is_slide
from bach_jax.io.table import TABLE_SUFFIXES
from bach_jax.runs.run import Run
from bach_jax.workflows.outputs import get_source_path

if TYPE_CHECKING:
    from bach_jax.inference.predictor import Predictor


@dataclasses.dataclass(frozen=True)
class PredictOptions:
    """The options that change how a run predicts."""

    run_mpp: float | None = None  # of the training images, for a run that records none
    windows: str | None = None
    precision: str = "auto"
    vote: str | None = None
    review_below: float | None = None
    step: int | None = None  # a step that train.keep_every kept; by default the last
    masks: str | None = None
    exclude_tiles: str | None = None
    context: str | None = None  # the feature directories of the other magnifications

    def load_predictor(self, path: Path, mpp: float | None) -> tuple[Run, Predictor]:
        """Also validates `mpp`, so that an invalid value is one error and not one per input."""
        from bach_jax.inference.predictor import Predictor  # `stain` needs no model code

        run = Run.open(path, self.step).with_decision(self.vote, self.review_below)
        if self.run_mpp is not None:
            check_mpp(self.run_mpp)
            if run.mpp not in (None, self.run_mpp):
                raise InputError(f"{path} was trained at {run.mpp} µm/px. Omit --run-mpp.")
            run = dataclasses.replace(run, mpp=self.run_mpp)
        predictor = Predictor.from_run(
            run, windows=self.windows, precision=self.precision, context=self.context
        )
        predictor.tissue_options = TissueOptions.for_prediction(
            run.settings, self.masks, self.exclude_tiles
        )
        predictor.get_downsample_factor(mpp)
        return run, predictor


class InputFile(NamedTuple):
    path: Path
    name: Path  # relative to the directory that the user passed
    is_from_directory: bool = False
    core: str = ""  # if only this core of a tissue microarray is the input

    @property
    def display_path(self) -> Path:
        return Path(f"{self.path}#{self.core}") if self.core else self.path

    @property
    def source(self) -> Path:
        return get_source_path(self.display_path)


class Inputs[Item]:
    """Collects the errors of failed inputs, to raise them after the others are written."""

    def __init__(self, items: Sequence[Item], errors: Sequence[str] = ()) -> None:
        self.items = items
        self.succeeded: list[Item] = []
        self.errors = ErrorCollector(errors)

    def read[Read](self, title: str, read: Callable[[Item], Read]) -> Iterator[Read]:
        """Yields `read(item)` for each readable item, after appending the item to `succeeded`."""

        def try_read(item: Item) -> Read | InputError:
            try:
                return read(item)
            except InputError as error:
                return error

        with progress.track_task(title, len(self.items)) as update:
            results = zip(self.items, prefetch_map(try_read, self.items), strict=True)
            for count, (item, result) in enumerate(results, start=1):
                if isinstance(result, InputError):
                    self.errors.append(str(result))
                else:
                    self.succeeded.append(item)
                    yield result
                update(count, "")

    def raise_errors(self) -> None:
        if len(self.errors) == 1 and not self.succeeded:
            raise InputError(self.errors[0])
        if self.errors:
            raise InputError(
                f"{len(self.errors)} of the inputs failed, and {len(self.succeeded)} were written:"
                + format_list(self.errors)
            )


def find_inputs(
    paths: Sequence[Path], output_directory: Path, command: str, settings: Settings | None = None
) -> Inputs[InputFile]:
    """Expands the directories in `paths`, excluding the earlier outputs of `command`.

    Feature files are included if the run with these `settings` can read them.
    """
    output_directory = output_directory.resolve()
    journal = read_journal(output_directory, command)
    output_paths = {(output_directory / entry.file).resolve() for entry in journal}

    def exclude_outputs(directory: Path, names: Sequence[str]) -> list[str]:
        if directory in output_directory.parents:
            return [n for n in names if not (directory / n).is_relative_to(output_directory)]
        return [name for name in names if directory / name not in output_paths]

    files: dict[Path, InputFile] = {}
    errors = []
    for path in paths:
        if not path.is_dir():
            files.setdefault(path.absolute(), InputFile(path, Path(path.name)))
            continue
        names, skipped = (exclude_outputs(path.resolve(), group) for group in list_directory(path))
        features = select_feature_files(skipped)
        if features and settings and settings.supports("feature_files"):
            has_slides = any(is_slide(path / name) for name in names)
            if settings.reads_features or not has_slides:
                images = find_images_without_features(path, names, features)
                names, skipped = sorted([*features, *images], key=get_natural_sort_key), []
        # A cohort's table often lies beside its slides.
        log_skipped(path, [name for name in skipped if not name.lower().endswith(TABLE_SUFFIXES)])
        if not names:
            errors.append(f"{path} contains no images. Pass TIFF, PNG or JPEG files, or slides.")
        for name in names:
            file = InputFile(path / name, Path(name), is_from_directory=True)
            files.setdefault(file.path.absolute(), file)
    return Inputs(list(files.values()), errors)


def resolve_scales(
    inputs: Inputs[InputFile], predictor: Predictor, mpp: float | None
) -> dict[InputFile, Scale]:
    """Resolves and logs each input's scale, and moves inputs without one to `inputs.errors`.

    `mpp` overrides the scale of a file that was passed by name. For files in a directory, it
    applies only to those that state no scale.
    """
    scales = {}
    for file in inputs.items:
        with inputs.errors:
            scales[file] = predictor.resolve_scale(file.path, mpp, not file.is_from_directory)
    inputs.items = list(scales)
    check_user_mpp_is_used(mpp, list(scales.values()))
    log_scales(list(scales.values()), predictor)
    return scales


def log_scales(scales: Sequence[Scale], predictor: Predictor) -> None:
    sources = {scale.source for scale in scales}
    if sources <= {"features"}:
        return
    hint = " Give --mpp if that is wrong." if "assumed" in sources else ""
    if predictor.mpp is None:
        hint = " The run was trained without a µm/px: give that as --run-mpp to rescale images."
    logging.getLogger(__name__).info("Scale: %s.%s", describe_scales(scales), hint)


def assign_output_paths(
    files: Sequence[InputFile], output_directory: Path, suffix: str
) -> dict[InputFile, Path]:
    """Returns one output path per file. Raises if one equals an input or another output."""
    input_paths = {file.path.resolve() for file in files}
    owners: dict[str, InputFile] = {}
    paths = {file: output_directory / file.name.with_suffix(suffix) for file in files}
    for file, path in paths.items():
        if path.resolve() in input_paths:
            raise InputError(f"Writing {path} would replace an input. Choose another --out.")
        if (owner := owners.setdefault(str(path).casefold(), file)) != file:
            raise InputError(
                f"{owner.path} and {file.path} would both be written to {path}. "
                "Rename one, or pass the directory that contains both."
            )
    return paths
