"""The predictor behind `evaluate`, `predict` and `bach_jax.load`."""

import functools
import itertools
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, overload

import jax
import numpy as np
from jax import Array

from bach_jax.cohorts.covariates import Covariates, format_covariates
from bach_jax.cohorts.feature_files import FeatureFinder, create_feature_finders
from bach_jax.config import registry
from bach_jax.config.known_weights import get_encoder_name
from bach_jax.core.errors import InputError
from bach_jax.core.prefetch import prefetch_map
from bach_jax.features.bag_dataset import FeatureKind, create_feature_input, read_feature_input
from bach_jax.features.bag_files import check_bag, open_bag
from bach_jax.features.batching import replicate_variables
from bach_jax.features.dense_pooling import TileGrid, compute_pooling_weights
from bach_jax.features.recipe import RunRecipe
from bach_jax.features.types import FeatureInput, ModelInput
from bach_jax.images.image import CropLocation, Roi
from bach_jax.images.prepared_image import prepare_roi
from bach_jax.images.scale import ImageHeader, Scale, get_name_and_header, resolve_scale
from bach_jax.inference.ensemble import Ensemble
from bach_jax.inference.fold_model import FoldModel
from bach_jax.inference.prediction import Prediction
from bach_jax.inference.slides import map_slide, read_slide
from bach_jax.io import image_files
from bach_jax.io.image_files import ImageFile, ImageLike
from bach_jax.io.slide_files import is_slide
from bach_jax.models.classifier import Classifier
from bach_jax.models.dense import WeightedTiles
from bach_jax.models.variables import Variables
from bach_jax.ops.precision import ENCODING_PRECISIONS, Precision
from bach_jax.runs.frozen import load_frozen_variables
from bach_jax.runs.run import Fold, Run
from bach_jax.stain.normalize import get_color_map

type ClinicalValues = Mapping[str, object] | Sequence[Mapping[str, object]] | None

_MAX_WINDOWS = 100_000


class Predictor(Ensemble):
    """An ensemble that reads files and arrays at the right scale."""

    context: Sequence[FeatureFinder] = ()  # the feature directories of the other magnifications

    @classmethod
    def from_run(
        cls,
        run: Run,
        folds: Sequence[Fold] | None = None,
        windows: str | None = None,
        precision: str = "auto",
        context: str | Path | None = None,
    ) -> Predictor:
        """`precision="auto"` is the run's test precision, if this hardware supports it."""
        if windows not in (None, "separate", "shared") or precision not in ENCODING_PRECISIONS:
            raise InputError(
                "windows must be separate or shared, and precision auto, float32 or bfloat16."
            )
        if precision == "auto":
            has_bfloat16 = Precision.for_hardware("auto").bfloat16
            precision = run.environment.get("encoding", "float32") if has_bfloat16 else "float32"
        settings = run.settings
        if context and not (settings.model.architecture or {}).get("scales"):
            raise InputError(
                "--context is for a run on feature directories of several magnifications. "
                "Leave it out."
            )
        if windows:
            settings.require("window_modes")
            settings = settings.replace({"model.windows": windows})
        frozen = replicate_variables(load_frozen_variables(run))
        models = [FoldModel.load(run, fold, frozen) for fold in folds or run.folds]
        _warn_about_modified_components(run)
        predictor = cls(settings, models, run.classes, run.mpp, precision)
        predictor.context = create_feature_finders(context)
        return predictor

    @property
    def model(self) -> Classifier:
        """The run's Flax module."""
        return self.pipeline.model

    @property
    def variables(self) -> list[Variables]:
        """Each fold's variables for `model`, on the host."""
        return [jax.device_get(fold.weights.variables) for fold in self.folds]

    @overload
    def predict(
        self, image: list | tuple, mpp: float | None = None, covariates: ClinicalValues = None
    ) -> list[Prediction]: ...
    @overload
    def predict(
        self, image: np.ndarray | Array, mpp: float | None = None, covariates: ClinicalValues = None
    ) -> Any: ...
    @overload
    def predict(
        self, image: ImageLike, mpp: float | None = None, covariates: ClinicalValues = None
    ) -> Prediction: ...
    def predict(
        self,
        image: ImageLike | list | tuple,
        mpp: float | None = None,
        covariates: ClinicalValues = None,
    ) -> Prediction | list[Prediction]:
        """Predict a path, a Pillow image or an RGB array [h, w, 3].

        A list of those, or an array [batch, h, w, 3], returns a list. `mpp` is their µm/px. It
        defaults to the value in each file's header or, for an ROI without one, to the run's. For
        a slide, the window centers are in level-0 pixels. A run with `data.covariates` also needs
        `covariates`, such as `{"age": 61}`: for a list of inputs, a list of those.
        """
        if isinstance(image, np.ndarray | Array) and image.ndim == 4:
            image = list(np.asarray(image))
        if not isinstance(image, list | tuple):
            return self.predict([image], mpp, covariates)[0]
        predictions: list[Prediction] = []
        items = zip(image, self._format_covariates(covariates, len(image)), strict=True)
        for are_slides, group in itertools.groupby(items, lambda item: _is_slide_path(item[0])):
            if are_slides:
                predictions += self._predict_slides(list(group), mpp)
            else:
                inputs = prefetch_map(lambda item: self._read_input(*item, mpp), group)
                predictions += self.predict_inputs(inputs)
        for index, (item, prediction) in enumerate(zip(image, predictions, strict=True)):
            prediction.check_finite(
                item if isinstance(item, str | os.PathLike) else f"Image {index}"
            )
        return predictions

    def _predict_slides(
        self, items: Sequence[tuple[Any, Covariates]], mpp: float | None
    ) -> list[Prediction]:
        """Detect each slide's tissue while the previous slide is encoded."""
        paths = [Path(path).expanduser() for path, _ in items]
        slides = prefetch_map(lambda x: read_slide(self, x, self.resolve_scale(x, mpp)), paths, 1)
        predictions = []
        for path, (_, covariates), (tissue, image) in zip(paths, items, slides, strict=True):
            preloaded = tissue, image._replace(covariates=covariates)
            predictions.append(map_slide(self, path, image.scale, preloaded=preloaded).prediction)
        return predictions

    def _format_covariates(self, covariates: ClinicalValues, count: int) -> list[Covariates]:
        names = self.settings.data.covariates
        if not names:
            if covariates is not None:
                raise InputError("This run was trained without data.covariates. Omit `covariates`.")
            return [{}] * count
        if covariates is None:
            return [format_covariates(None, names)]  # raises, with the missing names
        rows = covariates if isinstance(covariates, Sequence) else [covariates]
        if len(rows) != count:
            raise InputError(
                f"There are {count} inputs, and `covariates` has the values of {len(rows)}. Give a "
                "list with one mapping for each input."
            )
        cells: list[Covariates] = [format_covariates(dict(row), names) for row in rows]
        self.warn_about_covariates(cells)
        return cells

    def inputs(
        self, image: ImageLike, mpp: float | None = None, fold: int = 0
    ) -> Array | WeightedTiles:
        """Return an image's windows as `model` takes them: [windows, scales, size, size, 3].

        Under dense maps, return its tiles with their pooling weights. `fold` indexes `variables`,
        since each fold may have its own stain reference and weighting.
        """
        source = self.read(image, self.resolve_scale(image, mpp))
        if isinstance(source, FeatureInput):
            raise InputError(
                f"{image} holds tile features, and `inputs` extracts crops from an image. "
                "Give it to `predict`."
            )
        crops, weights = self.pipeline.crops, self.folds[fold].weights
        grid = TileGrid.from_image(source, crops) if crops.is_dense else None
        centers = source.centers.tolist()
        locations = grid.list_locations() if grid else [CropLocation(x, y) for x, y in centers]
        pixels = source.image.read_crops(
            locations, crops.fields_of_view, crops.size, crops.is_dense
        )
        color_maps = [get_color_map(source.stain, weights.reference)] * len(pixels)
        images = self.pipeline.recolor(pixels, np.stack(color_maps))
        if not grid:
            return images
        encoder = self.encoder
        maps = (x[encoder.distinct_indices[fold]] for x in encoder.encode_tiles(source, locations))
        return WeightedTiles(
            images,
            compute_pooling_weights(self.pipeline, grid, maps, encoder.channels, weights.weighting),
        )

    def resolve_scale(
        self, image: ImageLike, mpp: float | None = None, overrides: bool = True
    ) -> Scale:
        """If `overrides` is False, `mpp` applies only to an image whose header has no scale."""
        self.get_downsample_factor(mpp)
        name, header = get_name_and_header(image)
        self._check_can_read(name, header)
        scale = resolve_scale(
            name, header, user_mpp=mpp, overrides_header=overrides, default_mpp=self.mpp
        )
        return scale if self.mpp or header.is_slide or header.is_features else Scale()

    def read(self, image: ImageLike, scale: Scale | None = None) -> Any:
        """Return the `ModelInput` of an ROI or a feature file."""
        if _is_feature_path(image):
            return self._read_features(image)
        if _is_slide_path(image):
            raise InputError(f"{image} is a whole slide. This takes ROIs: export regions of it.")
        scale = scale or self.resolve_scale(image)
        factor, crops = self.get_downsample_factor(scale.mpp), self.pipeline.crops
        pixels = image_files.load_pixels(image)
        if pixels[..., 0].size / (crops.stride * factor) ** 2 > _MAX_WINDOWS:
            raise InputError(f"An image would have over {_MAX_WINDOWS:,} windows. Check its µm/px.")
        roi, stain = Roi(pixels, factor, scale.mpp), self.pipeline.fit_stain(pixels)
        return prepare_roi(roi, crops, stain, self.settings.nuclei, scale)

    def predict_bag(
        self,
        slides: Sequence[ImageLike],
        mpp: float | None = None,
        covariates: Mapping[str, object] | None = None,
    ) -> list[Prediction]:
        """Predict one patient's slides or feature files as one bag.

        Each prediction has the bag's result, and its own slide's tiles and evidence.
        """
        self.settings.require("patient_bags")
        (cells,) = self._format_covariates(covariates, 1)
        inputs = (self._read_input(slide, cells, mpp) for slide in slides)
        predictions = self.pool_scores(list(self.score_inputs(inputs)))
        for slide, prediction in zip(slides, predictions, strict=True):
            prediction.check_finite(f"The bag of {get_name_and_header(slide)[0]}")
        return predictions

    def _read_input(self, image: Any, covariates: Covariates, mpp: float | None) -> ModelInput:
        scale = self.resolve_scale(image, mpp)
        if _is_slide_path(image):
            model_input = read_slide(self, Path(image).expanduser(), scale)[1]
        else:
            model_input = self.read(image, scale)
        return model_input._replace(covariates=covariates)

    def _check_can_read(self, name: str, header: ImageHeader) -> None:
        if header.is_features and not self.settings.supports("feature_files"):
            raise InputError(f"{name} holds tile features, which only a run of --config mil takes.")
        if self.settings.reads_features and not header.is_features:
            raise InputError(
                f"{name} is not a feature file, and this run was trained on features "
                f"({self._feature_kind.describe()}). Extract them as for training, and give those."
            )

    def _read_features(self, image: Any) -> FeatureInput:
        self._check_can_read(*get_name_and_header(image))
        path = image.path if isinstance(image, ImageFile) else Path(image).expanduser()
        exclude_tiles = self.tissue_options.exclude_tiles
        if self.settings.reads_features:
            others = [finder.find_all([path.as_posix()])[0] for finder in self.context]
            return read_feature_input([path, *others], self._feature_kind, exclude_tiles)
        file = open_bag(path)
        if "recipe" in file.attributes:
            self._recipe.check_file(file)
        else:
            self._feature_kind.check_file(file, "the run's")
        return create_feature_input(file, check_bag(file), exclude_tiles)

    @functools.cached_property
    def _recipe(self) -> RunRecipe:
        return RunRecipe.from_weights(self.settings, self.mpp, self.folds[0].weights)

    @functools.cached_property
    def _feature_kind(self) -> FeatureKind:
        if self.settings.reads_features:
            return FeatureKind(**self.settings.model.architecture or {})
        constants = self.folds[0].weights.variables["constants"]["aggregator"]
        microns = self.pipeline.crops.window * self.mpp if self.mpp else None
        width = len(constants["whitening"]["mean"])
        return FeatureKind(width, get_encoder_name(self.settings), microns)


def _warn_about_modified_components(run: Run) -> None:
    for name, code in registry.get_code_hashes(run.settings).items():
        if name.split()[0] in registry.MODEL_PARTS and run.code.get(name) != code:
            logging.getLogger(__name__).warning(
                "The file that defines the %s has changed since %s was trained. If that module "
                "now computes something else, so does the run.",
                name,
                run.path,
            )


def _is_feature_path(image: Any) -> bool:
    path = image.path if isinstance(image, ImageFile) else image
    return isinstance(path, str | os.PathLike) and image_files.is_feature_file(path)


def _is_slide_path(image: Any) -> bool:
    return isinstance(image, str | os.PathLike) and is_slide(Path(image).expanduser())
