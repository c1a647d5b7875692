import jax
import pytest
from support.generated_images import draw_image

from bach_jax.config.nuclei import NucleiThresholds
from bach_jax.stain import nuclei


@pytest.mark.parametrize("change", [{"min_peak_hematoxylin": 9}, {"min_contrast_fraction": 9}])
def test_thresholds_decide_which_pixels_are_nuclei(change):
    pixels, fractions = draw_image(0), []
    compute_statistics = jax.jit(nuclei.compute_cell_statistics, static_argnums=(2, 3))
    for thresholds in (NucleiThresholds(), NucleiThresholds(**change)):
        statistics = compute_statistics(
            pixels, nuclei.fit_nuclei(pixels, thresholds), 4, thresholds
        )
        fractions.append(statistics.nuclei.mean())
    assert fractions[0] > 0.01
    assert fractions[1] == 0
