"""The routes that serve an input at full resolution: a slide as Deep Zoom tiles, an ROI whole."""

import functools
import io
from collections.abc import Callable
from pathlib import Path

import flask
from PIL import Image

from bach_jax.core.errors import InputError
from bach_jax.io import image_files, slide_files
from bach_jax.reports.deep_zoom import TILE_SIZE, DeepZoom
from bach_jax.reports.page_files import ASSET_DIRECTORY


def add_image_routes(routes: flask.Blueprint, get_path: Callable[[str], Path]) -> None:
    """`get_path` returns the file of a key. A key must change whenever its file does."""

    def open_slide(key: str) -> DeepZoom:
        return _open_deep_zoom(get_path(key), key) or flask.abort(404)

    @routes.get(f"/{ASSET_DIRECTORY}/<key>/slide.json")
    def serve_slide_info(key: str) -> dict[str, int]:
        return {"levels": open_slide(key).level_count, "tileSize": TILE_SIZE}

    @routes.get(f"/{ASSET_DIRECTORY}/<key>/<int:level>/<int:column>_<int:row>.jpg")
    def serve_tile(key: str, level: int, column: int, row: int) -> flask.Response:
        tiles = open_slide(key)
        try:
            return create_jpeg_response(tiles.get_tile(level, column, row))
        except InputError:
            raise
        except ValueError:
            flask.abort(404)

    @routes.get(f"/{ASSET_DIRECTORY}/<key>/image.jpg")
    def serve_image(key: str) -> flask.Response:
        path = get_path(key)
        if slide_files.is_slide(path):
            flask.abort(404)
        return create_jpeg_response(Image.fromarray(image_files.load_pixels(path)))


def create_jpeg_response(image: Image.Image) -> flask.Response:
    encoded = io.BytesIO()
    image.save(encoded, "JPEG", quality=90, subsampling=0)
    return flask.Response(encoded.getvalue(), mimetype="image/jpeg")


@functools.lru_cache(16)
def _open_deep_zoom(path: Path, version: str) -> DeepZoom | None:
    return DeepZoom(path) if slide_files.is_slide(path) else None
