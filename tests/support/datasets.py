"""A dataset of in-memory ROIs, for tests of sampling that need no cohort."""

from bach_jax.config.settings import StainSettings
from bach_jax.datasets.dataset import Dataset
from bach_jax.datasets.sampler import CropSampler
from bach_jax.images.prepared_image import PreparedImage


class InMemoryDataset(Dataset):
    def __init__(self, rois, crops):
        self.crops, self.candidate_locations = crops, {}
        grids = [crops.compute_window_centers(x.image_size, x.downsample_factor) for x in rois]
        self.images = [PreparedImage(x, None, grid) for x, grid in zip(rois, grids, strict=True)]

    def get_prepared_image(self, index, stain_method):
        return self.images[index]


def create_sampler(rois, crops, **options):
    """Each of `rois` is a separate class."""
    labels = {index: index for index in range(len(rois))}
    return CropSampler(InMemoryDataset(rois, crops), labels, (0, 0), StainSettings(), **options)
