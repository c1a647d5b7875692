"""Thresholds of nuclei detection. They affect predictions, so each run stores its own."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class NucleiThresholds:
    """Densities are optical densities. Sizes suit tiles of about 2 µm/px."""

    # Hematoxylin is measured as the red density beyond what the image's own eosin explains.
    min_glass_intensity: float = 200
    min_green_blue_ratio: float = 1.15  # of the densities of a pixel that has the hue of H&E
    max_eosin_ratio: float = 0.5  # red over green density; an image may contain no pure eosin
    min_peak_hematoxylin: float = 0.35  # the lower bound of an image's peak hematoxylin density

    # A nucleus pixel. The two fractions are relative to the image's peak hematoxylin density.
    min_hematoxylin_ratio: float = 0.15  # over green density; folds and blood are below it
    min_darkness_fraction: float = 0.36
    min_contrast_fraction: float = 0.2
    background_kernel_size: int = 9  # pixels; a wider dark patch is a fold, blur or smear

    # Artifacts, for each cell of a feature map.
    fold_density: float = 1.2  # a green density that fills a cell only where tissue is folded
    thick_stroma_density: float = 1.0  # the mean green density of a cell
    thick_stroma_hematoxylin_ratio: float = 0.22
    ink_kernel_size: int = 5  # cells; tissue this close to ink may be cauterized

    # Fractions of a cell's pixels that are nuclei. Cell-rich stroma lies between the two.
    half_weight_fraction: float = 0.1  # where the cell's pooling weight is 0.5
    cellular_fraction: float = 0.15  # where the cell is as likely as not to be epithelium
