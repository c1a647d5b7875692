"""Figures of the model's input: one window of a few images, and their stain normalization."""

import numpy as np
from matplotlib.figure import Figure

from bach_jax.images.crops import CropGeometry
from bach_jax.images.image import CropLocation
from bach_jax.images.prepared_image import PreparedImage
from bach_jax.reports.image_figures import OVERVIEW_SIZE, plot_image_grid
from bach_jax.reports.review_list import SourceReader
from bach_jax.reports.task_report import TaskReport
from bach_jax.reports.viewer import resize_to_fit
from bach_jax.stain.normalize import apply_color_map, get_color_map


def draw_gallery(report: TaskReport, read_source: SourceReader) -> dict[str, Figure]:
    run = report.evaluation.run
    geometry, stain_method = CropGeometry.from_settings(run.settings), run.settings.stain.method
    crop_columns, stain_columns = {}, {}
    for title, (result, output) in report.select_examples().items():
        source = read_source(result.index)
        assert isinstance(source, PreparedImage)
        location = CropLocation(*source.centers[result.windows[:, output].argmax()].tolist())
        crops = source.image.read_concentric_crops(location, geometry.fields_of_view, geometry.size)
        overview = resize_to_fit(source.image.pixels, OVERVIEW_SIZE)
        fold = next(fold for fold in run.folds if result.fold in (None, fold.index))
        color_map = get_color_map(source.stain, fold.get_reference_fit())
        crops, normalized = (
            apply_color_map(stain_method, pixels, color_map).round().astype(np.uint8)
            for pixels in (crops, overview)
        )
        crop_columns[title] = list(crops)
        stain_columns[title] = [overview, normalized]

    row_labels = [f"{size} px" for size in geometry.fields_of_view]
    figures = {"crops": plot_image_grid(crop_columns, row_labels)}
    if stain_method != "none":
        figures["stain"] = plot_image_grid(stain_columns, ["Before", "After"])
    return figures
