"""A cohort of feature files, validated and prepared for training."""

import collections
import math
import statistics
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bach_jax.cohorts.cohort import Cohort
from bach_jax.config.known_weights import find_encoder_by_name
from bach_jax.core import progress
from bach_jax.core.errors import ErrorCollector, InputError
from bach_jax.core.files import compute_short_hash
from bach_jax.core.prefetch import prefetch_map
from bach_jax.datasets.dataset import Dataset
from bach_jax.features.bag_files import (
    BagFile,
    BagSummary,
    is_rms_outlier,
    open_bag,
    remove_code_hash,
    summarize_bag,
)
from bach_jax.features.multi_scale import MultiScaleBag, estimate_size_ratios, sort_by_magnification
from bach_jax.features.types import FeatureInput, ModelInput
from bach_jax.features.usable_tiles import select_usable_tiles
from bach_jax.images.crops import CropGeometry
from bach_jax.images.hashing import Fingerprint
from bach_jax.images.tissue_options import DEFAULT_TISSUE_OPTIONS, TissueOptions
from bach_jax.io.resize import Shape

_TILE_SIZE_TOLERANCE = 0.1  # accepts 0.46 for a nominal 0.5 µm/px, and refuses 224 px for 256
_SMALL_BAG_SIZE = 2**18  # in values
# Spacings of coords that imply a tile size. Others may come from a scanner's µm/px.
_STANDARD_SPACINGS = (224, 448, 896, 256, 512, 1024)

type FeatureBag = BagFile | MultiScaleBag


class FeatureKind(NamedTuple):
    """How a file's features were computed, as far as it states. Only `width` is always known."""

    width: int
    encoder: str = ""
    tile_microns: float | None = None
    recipe: str = ""  # of `embed`: a hash of the weights, the pooling and the stain
    tile_pixels: int | None = None
    # Several magnifications have one entry each below, the finest first. `width` is then the sum of
    # `scale_widths`, and the other fields above describe the finest.
    scale_widths: Sequence[int] = ()
    scale_microns: Sequence[float | None] = ()  # the tiles' widths
    scale_ratios: Sequence[float] = ()  # the tiles' widths over that of the finest
    scales: Sequence[dict[str, Any]] = ()  # the fields of each magnification's own kind

    @classmethod
    def from_scales(cls, kinds: Sequence[FeatureKind], size_ratios: Sequence[float]) -> FeatureKind:
        return kinds[0]._replace(
            width=sum(kind.width for kind in kinds),
            scale_widths=[kind.width for kind in kinds],
            scale_microns=[kind.tile_microns for kind in kinds],
            scale_ratios=size_ratios,
            scales=[kind.to_json() for kind in kinds],
        )

    def to_json(self) -> dict[str, Any]:
        """Return the value of `model.architecture`."""
        return {name: value for name, value in self._asdict().items() if value != ()}

    def list_scales(self) -> list[FeatureKind]:
        return [FeatureKind(**fields) for fields in self.scales] or [self]

    @classmethod
    def from_file(cls, file: BagFile) -> FeatureKind:
        recipe = file.attributes.get("recipe", "")
        recipe_hash, encoder = (
            recipe and compute_short_hash(recipe),
            _normalize_encoder_name(file.encoder),
        )
        return cls(file.width, encoder, file.tile_microns, recipe_hash, _find_tile_pixels(file))

    @classmethod
    def from_majority(cls, files: Sequence[BagFile]) -> FeatureKind:
        return cls(*map(_find_most_common, zip(*map(cls.from_file, files), strict=True)))

    def describe(self) -> str:
        if self.scales:
            finest, *others = (kind.describe() for kind in self.list_scales())
            pairs = zip(self.scale_ratios[1:], others, strict=True)
            return "; ".join([finest, *(f"context {x:.3g} times as wide: {y}" for x, y in pairs)])
        encoder = f", from {self.encoder}" if self.encoder else ""
        tiles = f" of {self.tile_microns:.0f} µm" if self.tile_microns else ""
        return f"{self.width} for each tile{tiles}{encoder}"

    def check_file(self, file: BagFile, reference_name: str) -> None:
        """Refuse a file of another kind. `reference_name` names the features of this kind."""
        actual, others = FeatureKind.from_file(file), f"and {reference_name}"
        if actual.width != self.width:
            error = f"has {actual.width} features for each tile, {others} {self.width}"
        elif not _is_same_encoder(actual.encoder, self.encoder):
            error = f"is from the encoder {actual.encoder}, {others} from {self.encoder}"
        elif _is_different_size(actual.tile_microns, self.tile_microns):
            error = f"has tiles of {actual.tile_microns:.0f} µm, {others} {self.tile_microns:.0f}"
        elif not _is_power_of_two_ratio(actual.tile_pixels, self.tile_pixels):
            error = f"has tiles of {actual.tile_pixels} px, {others} {self.tile_pixels}"
        elif actual.recipe and self.recipe and actual.recipe != self.recipe:
            error = f"was embedded with other weights or settings than {reference_name}"
        else:
            return
        raise InputError(f"{file.path} {error}. Extract its features the same way, or remove it.")


def _normalize_encoder_name(name: str) -> str:
    record = find_encoder_by_name(name)  # each tool has its own name for it
    return record.name if record else name


def _is_same_encoder(actual: str, expected: str) -> bool:
    """Also true if either is unknown. A run may have recorded `expected` with STAMP's hash."""
    names = (expected, _normalize_encoder_name(remove_code_hash(expected)))
    return not (actual and expected) or actual.casefold() in map(str.casefold, names)


def _find_tile_pixels(file: BagFile) -> int | None:
    """Return the stated tile size, or else the spacing of the coords, as CLAM has no other."""
    spacing = file.coords_spacing
    return file.tile_pixels or (int(spacing) if spacing in _STANDARD_SPACINGS else None)


def _is_power_of_two_ratio(actual: int | None, expected: int | None) -> bool:
    """Also true if either is unknown. 256 px at 20× and 512 px at 40× are the same tile."""
    return not (actual and expected) or math.log2(actual / expected).is_integer()


def _is_different_size(actual: float | None, expected: float | None) -> bool:
    return bool(
        actual and expected and not math.isclose(actual, expected, rel_tol=_TILE_SIZE_TOLERANCE)
    )


def open_bags(
    paths: Sequence[Path], context_files: Sequence[Sequence[Path]] = ()
) -> tuple[list[FeatureBag], FeatureKind]:
    """Return the bags and their kind. Raise for all files that are corrupt or unlike the majority.

    `context_files` has each slide's files at other magnifications.
    """
    opened, errors = [], ErrorCollector()
    for path, others in zip(paths, context_files or [()] * len(paths), strict=True):
        with errors:
            opened.append(open_slide_files([path, *others]))
    kinds = []
    for files in zip(*opened, strict=True):
        kinds.append(FeatureKind.from_majority(files))
        for file in files:
            with errors:
                kinds[-1].check_file(file, "most of the others")
    errors.raise_if_any("of the feature files cannot be used")
    if len(kinds) == 1:
        return [file for (file,) in opened], kinds[0]
    size_ratios = estimate_size_ratios(opened)
    bags: list[FeatureBag] = [MultiScaleBag(files, size_ratios) for files in opened]
    return bags, FeatureKind.from_scales(kinds, size_ratios)


def open_slide_files(paths: Sequence[Path]) -> list[BagFile]:
    """Open one slide's file of each magnification, and return the finest first."""
    files = list(map(open_bag, paths))
    return sort_by_magnification(files) if len(files) > 1 else files


def read_feature_input(
    paths: Sequence[Path], kind: FeatureKind, exclude_tiles: Collection[str] = ()
) -> FeatureInput:
    """Read and validate one slide's files, for a run whose features are of `kind`."""
    if len(paths) != len(kinds := kind.list_scales()):
        raise InputError(
            f"This run reads one feature file for each of {len(kinds)} magnifications "
            f"({kind.describe()}), and {paths[0].name} is given at {len(paths)}. Give evaluate one "
            "directory for each, as in --features 20x,5x. Give predict the files of one "
            "magnification, and the other directories as --context."
        )
    files = open_slide_files(paths)
    for file, scale_kind in zip(files, kinds, strict=True):
        scale_kind.check_file(file, "the run's")
    bag = MultiScaleBag(files, kind.scale_ratios) if kind.scales else files[0]
    return create_feature_input(bag, _combine_digests(_summarize_scales(bag)), exclude_tiles)


def _list_files(bag: FeatureBag) -> Sequence[BagFile]:
    return bag.files if isinstance(bag, MultiScaleBag) else [bag]


def _summarize_scales(bag: FeatureBag) -> list[BagSummary]:
    """Validate each of the bag's files, and their alignment."""
    summaries = list(map(summarize_bag, _list_files(bag)))
    if isinstance(bag, MultiScaleBag):
        _ = bag.context_indices
    return summaries


def _combine_digests(summaries: Sequence[BagSummary]) -> str:
    return "+".join(summary.digest for summary in summaries)


def _find_most_common(values: Sequence) -> Any:
    """Ignore empty values, unless all are empty."""
    counts = collections.Counter(filter(None, values))
    return counts.most_common(1)[0][0] if counts else values[0]


def create_feature_input(
    bag: FeatureBag, digest: str, exclude_tiles: Collection[str] = (), is_required: bool = False
) -> FeatureInput:
    """The centers are in the units of the file's coords. Without coords, the tiles form a row."""
    file = _list_files(bag)[0]
    corners = file.coords()
    if corners is None:
        corners = np.column_stack([np.arange(file.tile_count), np.zeros(file.tile_count)])
    model_input = FeatureInput(bag, corners + (file.tile_size or 1) / 2, digest)
    return select_usable_tiles(model_input, file, exclude_tiles, is_required)


def get_model_input(dataset: Dataset, index: int, stain_method: str) -> ModelInput:
    if isinstance(dataset, BagDataset):
        return dataset.get_feature_input(index)
    return dataset.get_prepared_image(index, stain_method)


class BagDataset(Dataset):
    def __init__(
        self,
        cohort: Cohort,
        crops: CropGeometry,
        files: Sequence[FeatureBag],
        tissue_options: TissueOptions = DEFAULT_TISSUE_OPTIONS,
    ) -> None:
        self._exclude_tiles = tissue_options.exclude_tiles
        self._inputs: dict[int, FeatureInput] = {}
        self.cohort, self.mpp, self.crops, self.files = cohort, None, crops, files
        summaries: list[list[tuple[BagFile, BagSummary]]] = []  # by bag and magnification
        errors = ErrorCollector()

        def try_summarize(bag: FeatureBag) -> list[BagSummary] | InputError:
            try:
                return _summarize_scales(bag)
            except InputError as error:
                return error

        # For small files, threads only contend for the interpreter.
        is_small = statistics.fmean(bag.tile_count * bag.width for bag in files) < _SMALL_BAG_SIZE
        results = map(try_summarize, files) if is_small else prefetch_map(try_summarize, files)
        with progress.track_task("Checking feature files", len(files)) as update:
            for bag, result in zip(files, results, strict=True):
                if isinstance(result, InputError):
                    errors.append(str(result))
                else:
                    summaries.append(list(zip(_list_files(bag), result, strict=True)))
                update(len(summaries) + len(errors), "")
        for scale_summaries in zip(*summaries, strict=True):
            errors += _describe_scale_outliers(scale_summaries)
        errors.raise_if_any("of the feature files cannot be used")
        self.fingerprints = list(map(_create_fingerprint, summaries))

    def get_feature_input(self, index: int) -> FeatureInput:
        if index not in self._inputs:
            bag, digest = self.files[index], self.fingerprints[index].digest
            self._inputs[index] = create_feature_input(bag, digest, self._exclude_tiles, True)
        return self._inputs[index]

    def get_size(self, index: int) -> Shape:
        return self.files[index].width, self.files[index].tile_count


def _describe_scale_outliers(summaries: Sequence[tuple[BagFile, BagSummary]]) -> list[str]:
    """Compare the files, since one whose tiles are mostly corrupt contains no outlier."""
    median_rms = statistics.median_low([summary.median_rms for _, summary in summaries] or [0])
    return [
        f"{file.path} has features with a root mean square of {summary.median_rms:.3g}, and the "
        f"median file has {median_rms:.3g}. Extract them as the others were, or remove it."
        for file, summary in summaries
        if is_rms_outlier(summary.median_rms, median_rms)
    ]


def _create_fingerprint(scales: Sequence[tuple[BagFile, BagSummary]]) -> Fingerprint:
    """Duplicates are found by the source image's hashes, or else by the rounded features."""
    file, summary = scales[0]
    source = Fingerprint.from_metadata(file.attributes) or Fingerprint("", [summary.rounded_hash])
    return source._replace(digest=_combine_digests([summary for _, summary in scales]))
