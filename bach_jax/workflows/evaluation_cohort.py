"""Reads the cohort of `evaluate`, in the classes and at the scale of a run."""

import dataclasses
import functools
import logging
import shlex
import threading
from collections.abc import Mapping
from pathlib import Path

from bach_jax.cohorts.cohort import Cohort, read_cohort
from bach_jax.cohorts.labels import (
    LabelMapping,
    canonicalize_label,
    normalize_label,
    suggest_label_mapping,
)
from bach_jax.cohorts.options import ClinicalOptions
from bach_jax.cohorts.samples import Sample
from bach_jax.cohorts.slide_labels import SlideLabels
from bach_jax.core.errors import InputError
from bach_jax.core.prefetch import prefetch_map
from bach_jax.datasets.regions import locate_regions
from bach_jax.features.bag_dataset import FeatureKind, read_feature_input
from bach_jax.features.types import ModelInput
from bach_jax.images import hashing
from bach_jax.images.image import Roi
from bach_jax.images.prepared_image import PreparedImage
from bach_jax.images.scale import Scale
from bach_jax.inference.predictor import Predictor
from bach_jax.io.image_files import read_image
from bach_jax.runs.run import Run
from bach_jax.tasks.class_map import ClassMap


def read_evaluation_cohort(
    run: Run,
    data: str | Path,
    class_map: ClassMap | None,
    mpp: float | None,
    features: str | None,
    overrides: Mapping[str, str | None],
) -> tuple[Cohort, list[int]]:
    """Return the samples that `--labels` keeps, and their indices into `class_map.classes`.

    `overrides` has values of `data` settings. The run's value replaces a missing one, except of
    `clinical` and `masks`, which describe the training slides. A task without classes has no
    `class_map` and no indices.
    """
    defaults, unmarked = run.settings.data, overrides["unmarked"]
    renames = class_map.renames if class_map else None
    inherited = [name for name, value in {"renames": renames, **overrides}.items() if not value]
    label_mapping = LabelMapping(
        renames or defaults.labels,
        defaults.unmarked if unmarked is None else unmarked,
        run.classes if class_map else (),
        inherited,
        class_map.merged_names if class_map else {},
    )
    cohort = read_cohort(
        data,
        mpp,
        label_mapping,
        overrides["patient"] or defaults.patient,
        overrides["target"] or defaults.target,
        run.settings.supports("feature_files"),
        features,
        inherited,
        _get_clinical_options(run, overrides),
        overrides.get("masks"),
    )
    return _match_classes(cohort, label_mapping, class_map) if class_map else (cohort, [])


def _get_clinical_options(run: Run, overrides: Mapping[str, str | None]) -> ClinicalOptions:
    options = ClinicalOptions.from_settings(run.settings)
    options = dataclasses.replace(options, table=overrides.get("clinical"), split=None)
    event, censored = overrides.get("event"), overrides.get("censored")
    if not (event or censored):
        return options
    if options.task != "survival" or (event and censored):
        raise InputError("Give one of --event and --censored, and only for a run of task=survival.")
    return dataclasses.replace(options, event=event, censored=censored)


def _match_classes(
    cohort: Cohort, label_mapping: LabelMapping, class_map: ClassMap
) -> tuple[Cohort, list[int]]:
    indices = {canonicalize_label(name): index for index, name in enumerate(class_map.classes)}
    samples, targets, unknown_labels = [], [], []
    for sample in cohort.samples:
        # A slide's labels were mapped when its annotations were read.
        name = sample.label if sample.slide_labels else label_mapping.get_image_class(sample.label)
        if name is None or (name and canonicalize_label(name) not in indices):
            unknown_labels.append(sample.label)
        elif name:
            samples.append(sample)
            targets.append(indices[canonicalize_label(name)])
    if unknown_labels:
        label, run_classes = unknown_labels[0], class_map.run_classes
        raise InputError(
            f"{cohort.root} has classes that the run does not know: "
            f"{', '.join(dict.fromkeys(unknown_labels))}. The run's are {', '.join(run_classes)}. "
            "Map each label to the run's classes, as in "
            f"--labels {shlex.quote(suggest_label_mapping(label, run_classes))}. "
            f"To exclude a label, map it to nothing: {shlex.quote(label + '=')}."
        )
    if not samples:
        raise InputError(f"--labels leaves out every image of {cohort.root}. Keep some class.")
    if excluded_count := len(cohort.samples) - len(samples):
        logging.getLogger(__name__).info("--labels leaves out %d images.", excluded_count)
    return dataclasses.replace(cohort, samples=samples), targets


def resolve_cohort_scales(cohort: Cohort, run: Run, predictor: Predictor) -> Cohort:
    """Require a µm/px for each image, except those whose µm/px the run has recorded."""
    # These two calls raise one error for the whole cohort, instead of one per sample.
    if run.settings.reads_features:
        predictor.resolve_scale(cohort.samples[0].source)
    if any(sample.slide_labels for sample in cohort.samples):
        predictor.get_downsample_factor(1.0)
    if cohort.samples[0].context_files and not run.settings.reads_features:
        raise InputError("This run was not trained on feature directories. Give --features one.")
    mpp_by_digest = {record.digest: record.mpp or run.mpp for record in run.samples}

    def resolve_scale(sample: Sample) -> Sample:
        if sample.header.is_features or (run.mpp and sample.mpp):
            return sample
        if not run.mpp:
            return dataclasses.replace(sample, scale=Scale())
        try:
            mpp = mpp_by_digest.get(hashing.compute_digest(read_image(sample.source)))
        except InputError:  # prediction reads the file again, and reports it as a failure
            mpp = run.mpp
        if not mpp:
            raise InputError(
                f"{sample.source} is not one of the run's own images, and states no µm/px. Give it "
                f"with --mpp, or in an mpp column. The run was trained at {run.mpp:g}."
            )
        return dataclasses.replace(sample, scale=Scale(mpp, "run"))

    return dataclasses.replace(cohort, samples=list(prefetch_map(resolve_scale, cohort.samples)))


class SampleReader:
    """Reads a cohort's samples by index. It is thread-safe."""

    def __init__(self, cohort: Cohort, predictor: Predictor) -> None:
        self._samples, self._predictor = cohort.samples, predictor
        slides = {sample.source.path for sample in cohort.samples if sample.slide_labels}
        predictor.tissue_options.check_slides(list(slides))
        # The samples of one slide are consecutive, and share its tissue detection.
        self._slide_lock = threading.Lock()
        self._get_regions = functools.lru_cache(4)(self._locate_regions)

    def read_input(self, index: int) -> ModelInput:
        sample = self._samples[index]
        if (settings := self._predictor.settings).reads_features and sample.header.is_features:
            kind = FeatureKind(**settings.model.architecture or {})
            exclude_tiles = self._predictor.tissue_options.exclude_tiles
            return read_feature_input(sample.feature_paths, kind, exclude_tiles)
        if not sample.slide_labels:
            return self._predictor.read(sample.source, sample.scale)
        with self._slide_lock:
            regions = self._get_regions(sample.slide_labels, sample.mpp)
        image = regions[normalize_label(sample.label)]
        return image._replace(scale=sample.scale, is_whole_slide=sample.is_whole_slide)

    def read_pixels(self, index: int) -> ModelInput:
        """Like `read_input`, but skip an ROI's stain fit and quality, which take most time."""
        sample = self._samples[index]
        if sample.slide_labels:
            return self.read_input(index)
        roi = Roi(read_image(sample.source), self._predictor.get_downsample_factor(sample.mpp))
        crops = self._predictor.pipeline.crops
        centers = crops.compute_window_centers(roi.image_size, roi.downsample_factor)
        return PreparedImage(roi, None, centers, scale=sample.scale)

    def _locate_regions(self, slide_labels: SlideLabels, mpp: float) -> dict[str, PreparedImage]:
        pipeline, thresholds = self._predictor.pipeline, self._predictor.settings.nuclei
        run_mpp = self._predictor.get_downsample_factor(mpp) * mpp
        options = self._predictor.tissue_options
        mask, regions = locate_regions(slide_labels, mpp, run_mpp, pipeline.crops, options)
        stain = pipeline.fit_stain(mask.stain_sample)
        return {
            label: mask.create_prepared_image(stain, region.centers, thresholds)._replace(
                blurred_fraction=region.blurred_fraction
            )
            for label, region in regions.items()
        }
