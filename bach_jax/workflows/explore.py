"""`bach-jax explore`: serves an `Explorer` to templates/explore.html.

A request never supplies a path. It selects a feature file by its index, and a tile by its row.
"""

import contextlib
import logging
import tempfile
import threading
import zipfile
from collections.abc import Callable
from importlib import resources
from pathlib import Path
from typing import Any

import flask
import numpy as np
from PIL import Image

from bach_jax.core.errors import InputError
from bach_jax.features.projection import get_projection_name
from bach_jax.reports.colors import CHART_COLORS
from bach_jax.reports.formatting import format_count
from bach_jax.reports.page import TEMPLATES
from bach_jax.reports.page_files import ASSET_DIRECTORY
from bach_jax.stats.separation import NEIGHBOR_COUNT
from bach_jax.workflows.explorer import MAX_SCORED_SLIDES, Explorer
from bach_jax.workflows.image_routes import add_image_routes, create_jpeg_response
from bach_jax.workflows.local_server import serve_until_interrupted

_THUMBNAIL_SIZE = 224
_LISTED_NEIGHBOR_COUNT = 24
_POLL_SECONDS = 0.5


def explore(features: Path, port: int = 0, **options: Any) -> None:
    """Serves until interrupted. `options` are those of `Explorer`."""
    explorer = Explorer(features, **options)
    logging.getLogger(__name__).info(
        "Opened %s with %s, and found the slides of %d.",
        format_count(len(explorer.names), "feature files"),
        format_count(explorer.index.offsets[-1], "tiles"),
        sum(map(bool, explorer.image_paths)),
    )
    serve_until_interrupted(create_routes(explorer), port)


def create_routes(explorer: Explorer) -> flask.Blueprint:
    routes, files = flask.Blueprint("explore", __name__), explorer.index.files
    map_threads: dict[str, threading.Thread] = {}
    map_lock = threading.Lock()

    def check_tile(index: int, row: int = 0) -> int:
        if not (0 <= index < len(files) and 0 <= row < files[index].tile_count):
            flask.abort(404)
        return index

    def get_image_path(key: str) -> Path:
        index = key.partition("-")[0]
        return explorer.open_images(check_tile(int(index) if index.isdecimal() else -1)).path

    def format_tiles(tile_ids: np.ndarray) -> dict[str, list[int]]:
        indices, rows = explorer.index.locate_tiles(tile_ids)
        return {"slides": indices.tolist(), "rows": rows.tolist()}

    add_image_routes(routes, get_image_path)

    @routes.get("/")
    def serve_page() -> bytes:
        page = TEMPLATES.get_template("explore.html").render(_get_page_context(explorer))
        return page.encode(errors="replace")

    @routes.get("/maps/<any(slides, tiles):level>")
    def serve_map(level: str) -> dict[str, Any]:
        """Respond with {} until it is ready, so that it blocks neither requests nor Ctrl-C."""
        project = explorer.project_tiles if level == "tiles" else explorer.project_slides
        with map_lock:
            if level not in map_threads:
                map_threads[level] = threading.Thread(
                    target=_precompute, args=[project], daemon=True
                )
                map_threads[level].start()
        map_threads[level].join(_POLL_SECONDS)
        if map_threads[level].is_alive():
            return {}
        points = project()  # from the cache
        items = {"slides": list(range(len(files)))}
        return {
            "points": points.astype(float).round(5).tolist(),
            "method": get_projection_name(len(points)),
            **(format_tiles(explorer.sampled_tile_ids) if level == "tiles" else items),
        }

    @routes.get("/columns/<int:index>")
    def serve_column(index: int) -> dict[str, Any]:
        column = explorer.columns[index] if index < len(explorer.columns) else flask.abort(404)
        numbers, categories = column.values
        values = [None if np.isnan(number) else number for number in numbers.tolist()]
        return {"values": values, "categories": categories}

    @routes.get("/separation")
    def serve_separation() -> dict[str, Any]:
        scores = [[name, *score] for name, score in explorer.separation_scores.items()]
        return {"scores": scores, "sentence": explorer.describe_separation()}

    @routes.get("/slides/<int:index>/cells")
    def serve_cells(index: int) -> list[list[str]]:
        check_tile(index)
        return [[c.name, c.cells[index]] for c in explorer.columns[:-1] if c.cells[index]]

    @routes.get("/slides/<int:index>/geometry")
    def serve_geometry(index: int) -> dict[str, Any]:
        images = explorer.open_images(check_tile(index))
        return {
            "url": f"{ASSET_DIRECTORY}/{index}-{images.path.stat().st_mtime_ns}",
            "isSlide": images.is_slide,
            "size": images.image_size,
            "corners": images.corners.tolist(),
            "tileSize": images.tile_size,
        }

    @routes.get("/slides/<int:index>/overview.jpg")
    def serve_overview(index: int) -> flask.Response:
        pixels = explorer.open_images(check_tile(index)).read_overview(_THUMBNAIL_SIZE)
        return create_jpeg_response(Image.fromarray(pixels))

    @routes.get("/slides/<int:index>/<int:row>.jpg")
    def serve_thumbnail(index: int, row: int) -> flask.Response:
        pixels = explorer.open_images(check_tile(index, row)).read_tile(row, _THUMBNAIL_SIZE)
        return create_jpeg_response(Image.fromarray(pixels))

    @routes.get("/slides/<int:index>/<int:row>/neighbors/<scope>")
    def serve_neighbors(index: int, row: int, scope: str) -> dict[str, Any]:
        check_tile(index, row)
        tile_ids, similarities = explorer.search(index, row, _LISTED_NEIGHBOR_COUNT, scope)
        return {
            **format_tiles(tile_ids),
            "similarity": similarities.astype(float).round(4).tolist(),
        }

    @routes.post("/export")
    def serve_export() -> flask.Response:
        """The body has equally long lists: `slides`, and optionally `rows` and the measures."""
        try:
            body = dict(flask.request.get_json())
            indices = np.array(body["slides"], int)
            rows = np.array(body["rows"], int) if "rows" in body else None
            names = [name for name in ("map_x", "map_y", "similarity") if name in body]
            measures = {name: np.array(body[name], float) for name in names}
            tiles = np.zeros_like(indices) if rows is None else rows
            for index, row, *_ in zip(indices, tiles, *measures.values(), strict=True):
                check_tile(index.item(), row.item())
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise InputError(f"The selection is invalid ({error!r}). Reload the page.") from error
        stream = tempfile.TemporaryFile()  # noqa: SIM115 - the response closes it
        with zipfile.ZipFile(stream, "w") as archive:
            for name, content in explorer.generate_export(indices, rows, **measures):
                archive.writestr(name, content)
        stream.seek(0)
        return flask.send_file(stream, "application/zip")

    return routes


def _precompute(project: Callable[[], np.ndarray]) -> None:
    with contextlib.suppress(InputError):  # the request repeats the call, and reports the error
        project()


def _get_page_context(explorer: Explorer) -> dict[str, Any]:
    leaflet = resources.files("bach_jax.reports") / "leaflet"
    names = [column.name for column in explorer.columns]
    return {
        "leaflet_js": (leaflet / "leaflet.js").read_text("utf-8"),
        "leaflet_css": (leaflet / "leaflet.css").read_text("utf-8"),
        "explorer": explorer,
        "neighbor_count": NEIGHBOR_COUNT,
        "max_scored_slides": MAX_SCORED_SLIDES,
        "config": {
            "names": explorer.names,
            "tileCounts": np.diff(explorer.index.offsets).tolist(),
            "hasImage": list(map(bool, explorer.image_paths)),
            "hasCoords": [file.has_coords for file in explorer.index.files],
            "columns": names,
            "initialColumn": names.index(explorer.label_name)
            if explorer.label_name in names
            else 0,
            "seed": explorer.seed,
            "colors": CHART_COLORS,
        },
    }
