"""A cohort that is prepared for training: each sample's image and fingerprint, by index."""

from collections.abc import Sequence

import numpy as np

from bach_jax.cohorts.cohort import Cohort
from bach_jax.cohorts.labels import normalize_label
from bach_jax.cohorts.slide_labels import SlideLabels
from bach_jax.config.nuclei import NucleiThresholds
from bach_jax.core import progress
from bach_jax.core.errors import ErrorCollector
from bach_jax.datasets.regions import locate_regions
from bach_jax.datasets.roi_cache import RoiCache
from bach_jax.images.crops import CropGeometry
from bach_jax.images.hashing import Fingerprint, compute_perceptual_hashes
from bach_jax.images.image import Image
from bach_jax.images.prepared_image import PreparedImage
from bach_jax.images.quality import QualityMetrics, is_rescaled, measure_quality
from bach_jax.images.tissue_options import DEFAULT_TISSUE_OPTIONS, TissueOptions
from bach_jax.io.resize import Shape
from bach_jax.stain import normalize

_DEFAULT_THRESHOLDS = NucleiThresholds()


class Dataset:
    images: Sequence[PreparedImage] = ()  # without stain fits; empty for a cohort of feature files

    def __init__(
        self,
        cohort: Cohort,
        crops: CropGeometry,
        thresholds: NucleiThresholds = _DEFAULT_THRESHOLDS,
        tissue_options: TissueOptions = DEFAULT_TISSUE_OPTIONS,
    ) -> None:
        self.cohort, self.mpp, self.crops = cohort, cohort.compute_median_mpp(), crops
        # For each sample on a slide, the points [points, 2] at which training crops are centered.
        self.candidate_locations: dict[int, np.ndarray] = {}
        self._stains: dict[int, dict[str, normalize.StainFit]] = {}
        groups: dict[SlideLabels | None, list[int]] = {}
        for index, sample in enumerate(cohort.samples):
            groups.setdefault(sample.slide_labels, []).append(index)

        prepared: dict[int, tuple[PreparedImage, Fingerprint]] = {}
        errors = ErrorCollector()
        if roi_indices := groups.pop(None, []):
            with errors:
                prepared |= self._prepare_rois(roi_indices, thresholds)
        tissue_options.check_slides(list({labels.path for labels in groups if labels}))
        with progress.track_task("Detecting tissue", len(groups)) as update:
            for done_count, indices in enumerate(groups.values(), start=1):
                with errors:
                    prepared |= self._prepare_slide(indices, thresholds, tissue_options)
                update(done_count, "")
        errors.raise_if_any("errors were found")
        self.images = [prepared[index][0] for index in range(len(prepared))]
        self.fingerprints = [prepared[index][1] for index in range(len(prepared))]

    def get_image(self, index: int) -> Image:
        return self.images[index].image

    def get_prepared_image(self, index: int, stain_method: str) -> PreparedImage:
        return self.images[index]._replace(stain=self._stains[index].get(stain_method))

    def get_size(self, index: int) -> Shape:
        return self.get_image(index).image_size

    def get_quality(self, index: int) -> QualityMetrics | None:
        """Return None for a slide or a feature file."""
        return self.images[index].quality if self.images else None

    def _prepare_rois(
        self, indices: list[int], thresholds: NucleiThresholds
    ) -> dict[int, tuple[PreparedImage, Fingerprint]]:
        samples = [self.cohort.samples[index] for index in indices]
        cache = RoiCache([sample.source for sample in samples], self.cohort.root, thresholds)
        prepared = {}
        for row, index in enumerate(indices):
            sample, cached = samples[row], cache.rois[row]
            if self.mpp and not sample.mpp:
                raise self.cohort.create_missing_scale_error(sample)
            factor = self.mpp / sample.mpp if self.mpp and sample.mpp else 1.0
            roi = cache.open_roi(row, factor, sample.mpp)
            centers = self.crops.compute_window_centers(roi.image_size, factor)
            quality = measure_quality(roi.pixels, factor) if is_rescaled(factor) else cached.quality
            image = PreparedImage(roi, None, centers, quality, sample.scale, nuclei=cached.nuclei)
            image = image._replace(key=cached.fingerprint.digest)
            prepared[index], self._stains[index] = (image, cached.fingerprint), cached.stains
        return prepared

    def _prepare_slide(
        self, indices: list[int], thresholds: NucleiThresholds, options: TissueOptions
    ) -> dict[int, tuple[PreparedImage, Fingerprint]]:
        """`indices` are the samples of one slide, one for each class."""
        first = self.cohort.samples[indices[0]]
        assert first.slide_labels and first.mpp and self.mpp
        mask, regions = locate_regions(first.slide_labels, first.mpp, self.mpp, self.crops, options)
        image = mask.create_prepared_image(None, np.empty((0, 2)), thresholds)
        image = image._replace(scale=first.scale, is_whole_slide=first.is_whole_slide)
        hashes = compute_perceptual_hashes(mask.slide.pixels)
        fingerprint = Fingerprint(mask.digest, hashes, mask.detail_hash)
        stains = {name: normalize.fit_stain(name, mask.stain_sample) for name in normalize.METHODS}
        prepared = {}
        for index in indices:
            region = regions[normalize_label(self.cohort.samples[index].label)]
            image = image._replace(centers=region.centers, blurred_fraction=region.blurred_fraction)
            prepared[index] = image, fingerprint
            self.candidate_locations[index] = region.candidate_locations
            self._stains[index] = stains
        return prepared
