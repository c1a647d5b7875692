"""The report's list of samples to review, with their images and heat maps."""

import dataclasses
import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from bach_jax.core import progress
from bach_jax.core.prefetch import prefetch_map
from bach_jax.features.types import ModelInput
from bach_jax.images.crops import CropGeometry
from bach_jax.images.prepared_image import PreparedImage
from bach_jax.reports.heat_maps import (
    COLOR_MAP,
    View,
    get_legend_title,
    normalize_scores,
    render_views,
)
from bach_jax.reports.page import create_data_url
from bach_jax.reports.priority import FLAG_DESCRIPTIONS
from bach_jax.reports.task_report import TaskReport
from bach_jax.tasks.results import SampleResult

_IMAGE_DIRECTORY = "figures/images"  # for the images that exceed _MAX_EMBEDDED_BYTES
_MAX_EMBEDDED_BYTES = 7_000_000  # keeps the page small enough for email
# Limits on the samples that are listed after those to review. Reading a slide takes seconds.
_MAX_OTHER_ROWS, _MAX_OTHER_IMAGES, _MAX_OTHER_SLIDES = 5000, 500, 50

type SourceReader = Callable[[int], ModelInput]  # reads a cohort's sample by its index


def create_review_context(
    output_directory: Path, report: TaskReport, read_pixels: SourceReader
) -> dict[str, Any]:
    """Returns the variables of report_review.html."""
    evaluation = report.evaluation
    test = [dataclasses.replace(r, patient=_format_patient(r)) for r in evaluation.test]
    review = report.create_review_list(test)
    others = _list_other_results(test, review.results)[:_MAX_OTHER_ROWS]
    other_count = _MAX_OTHER_SLIDES if any(r.on_slide for r in others) else _MAX_OTHER_IMAGES
    has_images = test and evaluation.has_pixels
    flags = {flag for result in test for flag in result.review_flags}
    return {
        "named_results": test,
        "review_list": review,
        "listed_results": review.results + others,
        "review_images": (
            _render_images(
                output_directory, report, review.results, others[:other_count], read_pixels
            )
            if has_images
            else []
        ),
        "legend_title": has_images and get_legend_title(test[0]),
        "flag_descriptions": {k: text for k, text in FLAG_DESCRIPTIONS.items() if k in flags},
        "image_directory": _IMAGE_DIRECTORY,
        "heat_map_colors": COLOR_MAP(np.linspace(0, 1, 9), bytes=True)[:, :3].tolist(),
    }


def _list_other_results(
    results: list[SampleResult], review_results: list[SampleResult]
) -> list[SampleResult]:
    """Those of a patient with a sample to review come first, since the list can be truncated."""
    indices, groups = {r.index for r in review_results}, {r.group for r in review_results}
    others = [result for result in results if result.index not in indices]
    return sorted(others, key=lambda result: result.group not in groups)


def _format_patient(result: SampleResult) -> str:
    """Where BACH names no patient, the group of consecutive file names is listed instead."""
    is_name_group = not result.patient and result.group.startswith("run ")
    return f"({result.group})" if is_name_group else result.patient


def _render_images(
    output_directory: Path,
    report: TaskReport,
    review_results: list[SampleResult],
    other_results: list[SampleResult],
    read_pixels: SourceReader,
) -> list[dict[str, Any]]:
    crops = CropGeometry.from_settings(report.evaluation.run.settings)
    results, items, byte_count = review_results + other_results, [], 0
    # WebP is a third smaller, so that more images are embedded. JPEG encodes ten times as fast.
    formats = {r.index: "webp" for r in review_results} | {r.index: "jpeg" for r in other_results}

    def render(result: SampleResult) -> list[tuple[View, bytes]]:
        source = read_pixels(result.index)
        assert isinstance(source, PreparedImage)
        views = render_views(source, result, crops)
        return [(view, _encode_image(view.image, formats[result.index])) for view in views]

    def create_url(content: bytes, stem: str, image_format: str) -> str:
        if byte_count <= _MAX_EMBEDDED_BYTES:
            return create_data_url(content, image_format)
        (output_directory / _IMAGE_DIRECTORY).mkdir(parents=True, exist_ok=True)
        url = f"{_IMAGE_DIRECTORY}/{stem}.{image_format}"
        (output_directory / url).write_bytes(content)
        return url

    with progress.track_task("Rendering images to review", len(results)) as update:
        for result, views in zip(results, prefetch_map(render, results), strict=True):
            byte_count += sum(len(content) + len(view.heat_map) for view, content in views)
            caption, detail = report.describe_result(result)
            urls = [
                {
                    "imageUrl": create_url(
                        content, f"{result.index}_{index}", formats[result.index]
                    ),
                    "heatMapUrl": create_url(view.heat_map, f"{result.index}_{index}_heat", "png"),
                    "caption": view.caption,
                }
                for index, (view, content) in enumerate(views)
            ]
            _, legend = normalize_scores(result)
            items.append({"caption": caption, "detail": detail, "legend": legend, "views": urls})
            update(len(items), "")
    return items


def _encode_image(pixels: np.ndarray, image_format: str) -> bytes:
    quality = 85 if max(pixels.shape) <= 512 else 60  # a small image is displayed enlarged
    Image.fromarray(pixels).save(buffer := io.BytesIO(), image_format, quality=quality, method=2)
    return buffer.getvalue()
