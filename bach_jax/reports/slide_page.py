"""The page of a slide: its prediction, a zoomable heat map, its regions and its hotspots."""

import string
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import shapely

from bach_jax.images.image import CropLocation
from bach_jax.images.tile_quality import ARTIFACT_DESCRIPTIONS
from bach_jax.inference.slide_regions import get_grid_indices
from bach_jax.inference.slides import SlideMap
from bach_jax.reports import hotspots, viewer
from bach_jax.reports.page import TEMPLATES, create_data_url, render_page
from bach_jax.reports.priority import FLAG_DESCRIPTIONS
from bach_jax.reports.slide_tables import create_polygon_tracer
from bach_jax.reports.slide_tiles import render_slide_tiles
from bach_jax.reports.tissue_thumbnail import ARTIFACT_COLORS
from bach_jax.tasks.class_order import has_bach_names

_HOTSPOT_IMAGE_SIZE = 256


def write_slide_page(output_directory: Path, page: Path, slide_map: SlideMap, key: str) -> None:
    """`page` is relative to `output_directory`. `key` identifies the slide to `bach-jax view`."""
    slide, prediction = slide_map.tissue.slide, slide_map.prediction
    results = create_slide_results(slide_map)
    centers = np.array([target["center"] for target in results["targets"]])
    tiles, is_partial = render_slide_tiles(slide_map, centers)
    render_page(
        output_directory / page,
        "slide.html",
        **viewer.get_viewer_context(prediction.classes, page, prediction.task.has_classes),
        url=viewer.create_relative_url(page),
        name=f"{slide.path.name}, {page.stem}" if slide_map.is_core else slide.path.name,
        is_core=slide_map.is_core,
        is_partial=is_partial,
        results=results,
        slide={
            "key": key,
            "size": slide.image_size,
            "origin": slide.origin,
            "mpp": slide.mpp,
            "tiles": tiles,
        },
    )


def create_slide_results(slide_map: SlideMap) -> dict[str, Any]:
    """Returns everything on the page that depends on the model, as JSON for slide_results.js."""
    prediction = slide_map.prediction
    criterion, selected = hotspots.select_hotspots(slide_map)
    hotspot_items = [
        _create_hotspot_item(slide_map, hotspot, label)
        for hotspot, label in zip(selected, string.ascii_uppercase, strict=False)
    ]
    region_items = _create_region_items(slide_map) if slide_map.has_class_areas else []
    indices = np.full(slide_map.grid.shape, -1)
    indices[slide_map.cells] = np.arange(len(slide_map.centers))
    grid = viewer.WindowGrid(indices, slide_map.grid_origin.tolist(), [slide_map.stride] * 2)
    class_config = viewer.get_class_config(prediction.classes, prediction.task.has_classes)
    flagged = _create_flagged_layer(slide_map)
    fragments: Any = TEMPLATES.get_template("slide_results.html").make_module(
        {
            "slide_map": slide_map,
            "prediction": prediction,
            "colors": class_config["colors"],
            "has_lesion_rule": has_bach_names(prediction.classes),
            "flag_descriptions": FLAG_DESCRIPTIONS,
            "flagged": flagged,
            "regions": region_items,
            "hotspots": hotspot_items,
            "criterion": criterion,
            "min_cancer_probability": hotspots.MIN_CANCER_PROBABILITY,
        }
    )
    return {
        "html": fragments.html,
        "classConfig": class_config,
        "grid": grid.encode(slide_map.windows, slide_map.evidence),
        "targets": [item["target"] for item in (*region_items, *hotspot_items)],
        "decidingIndex": 0 if slide_map.deciding_region else None,
        "flagged": flagged,
    }


def _create_flagged_layer(slide_map: SlideMap) -> dict[str, Any] | None:
    """Return an image with one pixel for each cell, its bounds and its legend."""
    centers, artifacts = slide_map.flagged
    if not len(centers):
        return None
    columns, rows = get_grid_indices(centers, slide_map.stride).T
    pixels, legend = np.zeros((rows.max() + 1, columns.max() + 1, 4), np.uint8), []
    for name, color in ARTIFACT_COLORS.items():
        if (is_flagged := artifacts == name).any():
            pixels[rows[is_flagged], columns[is_flagged]] = (*color[::-1], 255)
            description, area = ARTIFACT_DESCRIPTIONS[name], slide_map.flagged_areas[name]
            legend.append({"name": description.capitalize(), "color": color, "area": area})
    corner, size = centers.min(axis=0) - slide_map.stride / 2, np.ptp(centers, axis=0)
    return {
        "url": create_data_url(cv2.imencode(".png", pixels)[1].tobytes(), "png"),
        "box": [*corner.tolist(), *(size + slide_map.stride).tolist()],
        "legend": legend,
    }


def _create_hotspot_item(
    slide_map: SlideMap, hotspot: hotspots.Hotspot, label: str
) -> dict[str, Any]:
    slide, center = slide_map.tissue.slide, slide_map.centers[hotspot.window]
    # Keep the crop inside the slide, because pixels outside it are mirrored.
    margin = np.minimum(hotspots.FIELD_OF_VIEW * slide.downsample_factor, slide.image_size) / 2
    location = CropLocation(*np.clip(center, margin, slide.image_size - margin).tolist())
    (crop,) = slide.read_concentric_crops(location, [hotspots.FIELD_OF_VIEW], _HOTSPOT_IMAGE_SIZE)
    url = create_data_url(viewer.encode_jpeg(crop), "jpeg")
    target = {"center": center.tolist(), "label": label}
    return {**hotspot._asdict(), "url": url, "target": target}


def _create_region_items(slide_map: SlideMap) -> list[dict[str, Any]]:
    trace_region, items = create_polygon_tracer(slide_map), []
    for region in hotspots.select_regions(slide_map):
        polygons = shapely.get_parts(trace_region(region.windows))
        rings = [shapely.get_coordinates(ring).round() for ring in shapely.get_rings(polygons)]
        # Use the window farthest from the border, since the centroid can be outside the region.
        centers = slide_map.centers[region.windows]
        center = centers[_find_innermost_cell(slide_map.slide_grid.cells[region.windows])]
        target = {
            "center": center.tolist(),
            "label": region.name,
            "rings": [ring.astype(int).tolist() for ring in rings],
        }
        items.append({**region._asdict(), "target": target})
    return items


def _find_innermost_cell(cells: np.ndarray) -> int:
    """Returns an index into `cells` [n, 2]."""
    indices = (cells - cells.min(axis=0) + 1).T
    mask = np.zeros(indices.max(axis=1) + 2, np.uint8)
    mask[*indices] = 1
    return int(cv2.distanceTransform(mask, cv2.DIST_L2, 5)[*indices].argmax())
