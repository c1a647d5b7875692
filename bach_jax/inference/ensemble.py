"""The one scorer: applies the folds of a run to images, slides and feature files."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from bach_jax.cohorts.covariates import Covariates
from bach_jax.config.settings import Settings
from bach_jax.core.errors import InputError
from bach_jax.features.encoder import EncodedBlock, FeatureEncoder
from bach_jax.features.pipeline import Pipeline
from bach_jax.features.types import FeatureInput, ModelInput
from bach_jax.images.scale import check_mpp
from bach_jax.images.tissue_options import TissueOptions
from bach_jax.inference import scoring
from bach_jax.inference.bag_pooling import pool_bag
from bach_jax.inference.fold_model import FoldModel
from bach_jax.inference.map_smoothing import smooth_map
from bach_jax.inference.prediction import DecisionRule, Prediction
from bach_jax.inference.review import merge_quality_ranges
from bach_jax.inference.scores import Scores, WindowScores, concatenate_scores
from bach_jax.inference.shared_windows import rescore_low_margin_windows
from bach_jax.inference.slide_regions import get_grid_indices
from bach_jax.models.correction import Correction
from bach_jax.models.mil import BagEnsemble
from bach_jax.ops.precision import resolve_encoding_precision
from bach_jax.stain.nuclei import NUCLEI_PER_LOGIT
from bach_jax.tasks import create_task

ScoredInput = tuple[ModelInput, WindowScores]


class Ensemble:
    def __init__(
        self,
        settings: Settings,
        folds: Sequence[FoldModel],
        classes: Sequence[str],
        mpp: float | None,
        precision: str | None = None,
    ) -> None:
        """`precision` defaults to train.precision."""
        self.settings, self.folds, self.classes, self.mpp = settings, folds, tuple(classes), mpp
        self.precision = resolve_encoding_precision(precision or settings.precision)
        self.pipeline = Pipeline.from_settings(settings, len(classes))
        self.tissue_options = TissueOptions.parse(None, settings.data.exclude_tiles)
        self.is_frozen = settings.method.frozen == "all"
        quality_range = merge_quality_ranges([fold.quality_range for fold in folds])
        self.task = create_task(settings, classes)
        has_dense_map = self.pipeline.crops.is_dense and not self.pipeline.crops.is_bag
        self._smooths_maps = settings.model.smooth_maps and has_dense_map and self.task.has_classes
        self.rule = DecisionRule(settings, self.task, mpp, [f.vote for f in folds], quality_range)

        self._heads = [scoring.select_head_variables(fold.weights.variables) for fold in folds]
        self._chunk_size = scoring.TILE_CHUNK_SIZE
        if not isinstance(self.pipeline.model.aggregator, BagEnsemble):
            self._heads = list(map(scoring.copy_to_cpu, self._heads))
            self._chunk_size = scoring.WINDOW_CHUNK_SIZE

    @functools.cached_property
    def encoder(self) -> FeatureEncoder:
        weights = [fold.weights for fold in self.folds]
        return FeatureEncoder(self.pipeline, weights, self.precision, self.is_frozen)

    def get_downsample_factor(self, mpp: float | None) -> float:
        """Return how many pixels of an image at `mpp` span one pixel of the run."""
        if mpp is None:
            return 1.0
        check_mpp(mpp)
        if self.mpp is None:
            raise InputError(
                "This run was trained without a µm/px, so it cannot rescale images or read slides. "
                "Give the µm/px of its training images as --run-mpp (run_mpp= in Python)."
            )
        return self.mpp / mpp

    def warn_about_covariates(self, rows: Sequence[Covariates]) -> None:
        """Warn if a new cohort's covariates suggest another unit or spelling than the run's."""
        if term := self.folds[0].covariates:
            term.encoder.warn_about_unfamiliar(rows)

    def predict_inputs(self, inputs: Iterable[ModelInput]) -> Iterator[Prediction]:
        """Yield one prediction for each input, in order. Successive inputs share batches."""
        return (self.pool_scores([scored])[0] for scored in self.score_inputs(inputs))

    def predict_bags(self, bags: Iterable[Sequence[ModelInput]]) -> Iterator[list[Prediction]]:
        """Pool the inputs of each bag together, so that they get the same probabilities."""
        bags, queued_bags = itertools.tee(bags)
        scored = self.score_inputs(itertools.chain.from_iterable(queued_bags))
        return (self.pool_scores(list(itertools.islice(scored, len(bag)))) for bag in bags)

    def score_inputs(self, inputs: Iterable[ModelInput]) -> Iterator[ScoredInput]:
        """Score every window of each input, without pooling them."""
        if self.settings.model.windows != "shared":
            return self._score_blocks(inputs)
        score_separately = functools.partial(self._score_blocks, shared=False)
        return rescore_low_margin_windows(self._score_blocks(inputs), score_separately, self.rule)

    def pool_scores(self, bag: Sequence[ScoredInput]) -> list[Prediction]:
        """Return a prediction for each input. An aggregator pools all their windows together."""
        scores = [window_scores.folds for _, window_scores in bag]
        if self.pipeline.model.aggregator:
            values = [
                [model_input.rows] if isinstance(model_input, FeatureInput) else scored.features
                for model_input, scored in bag
            ]
            rows = [model_input.covariates or {} for model_input, _ in bag]
            offsets = [x.covariates.compute_logits(rows) for x in self.folds if x.covariates]
            scores = pool_bag(self.pipeline.model, self._heads, values, scores, offsets)
        return [
            self._create_prediction(model_input, folds, window_scores.mean_features)
            for (model_input, window_scores), folds in zip(bag, scores, strict=True)
        ]

    def _score_blocks(
        self, inputs: Iterable[ModelInput], shared: bool | None = None
    ) -> Iterator[ScoredInput]:
        return self.score_encoded_blocks(self.encoder.encode_blocks(inputs, shared))

    def score_encoded_blocks(self, blocks: Iterable[EncodedBlock]) -> Iterator[ScoredInput]:
        """Yield the scores of each input, after its last block."""
        parts, window_indices, window_count = [], [], 0
        for block in blocks:
            parts.append(self._score_block(block))
            window_indices.append(block.window_indices)
            window_count += len(block.window_indices)
            if window_count == len(block.input.centers):
                yield block.input, concatenate_scores(parts, window_indices)
                parts, window_indices, window_count = [], [], 0

    def _score_block(self, block: EncodedBlock) -> WindowScores:
        model, folds, sums = self.pipeline.model, [], list[np.ndarray]()
        is_slide = not isinstance(block.input, FeatureInput) and block.input.is_slide
        for fold, head, features in zip(self.folds, self._heads, block.features, strict=True):
            chunks, offsets, total = [], [], np.zeros(1)
            corrects_cellularity = is_slide and Correction.from_variables(head) is not None
            for chunk in scoring.iterate_chunks(features.values):
                if corrects_cellularity:
                    probabilities, offset = scoring.score_corrected_windows(model, head, chunk)
                    offsets.append(offset)
                else:
                    probabilities = scoring.score_windows(model, head, chunk, self._chunk_size)
                chunks.append(probabilities)
                if not (sums and self.is_frozen):  # a frozen encoder's mean is the first fold's
                    total = total + chunk.sum(axis=0, dtype=float)
            probabilities = np.concatenate(chunks)
            if offsets and (centers := features.center_statistics):
                nuclei = centers.nuclei + NUCLEI_PER_LOGIT * np.concatenate(offsets)
                features = features._replace(center_statistics=centers._replace(nuclei=nuclei))
            folds.append(
                fold.window_rule.create_scores(
                    probabilities, features, is_slide, self.settings.nuclei
                )
            )
            sums.append(total)

        encoders = slice(1 if self.is_frozen else None)
        mean = np.concatenate(sums[encoders], dtype=np.float32) / len(block.window_indices)
        if not model.aggregator or isinstance(block.input, FeatureInput):
            return WindowScores(folds, mean)
        return WindowScores(folds, mean, np.stack([x.read() for x in block.features[encoders]]))

    def _create_prediction(
        self, model_input: ModelInput, folds: Sequence[Scores], mean_features: np.ndarray
    ) -> Prediction:
        image_size = quality = cells = None
        folds = add_blurred_fraction(folds, model_input)
        if not isinstance(model_input, FeatureInput):
            image, quality = model_input.image, model_input.quality
            image_size = np.array(image.image_size) / image.downsample_factor
            if model_input.is_whole_slide:
                stride = self.pipeline.crops.slide_stride * image.downsample_factor
                cells = get_grid_indices(model_input.centers, stride)
                if self._smooths_maps:
                    rules = [fold.window_rule for fold in self.folds]
                    folds = smooth_map(folds, rules, cells, self.classes)
        probabilities, output, review_flags = self.rule.decide(folds, image_size, quality, cells)
        return Prediction(
            label=self.classes[probabilities.argmax()],
            probabilities=probabilities,
            classes=self.classes,
            embedding=mean_features,
            fold_scores=folds,
            centres=model_input.centers,
            review_flags=review_flags,
            scale=model_input.scale,
            task=self.task,
            output=output,
            window_outputs=self.rule.compute_window_outputs(folds),
        )


def add_blurred_fraction(folds: Sequence[Scores], model_input: ModelInput) -> list[Scores]:
    """Record the blur of a slide. An ROI's sharpness is part of its quality metrics."""
    if (fraction := model_input.blurred_fraction) is None:
        return list(folds)
    return [fold._replace(blurred_fraction=np.array(fraction, np.float32)) for fold in folds]
