"""The routes with which a slide's page in `view` edits regions, refits the model and saves it."""

from collections.abc import Callable, Mapping
from importlib import resources
from typing import Any

import flask

from bach_jax.core.errors import InputError
from bach_jax.io.correction_files import RejectedEditError
from bach_jax.reports.colors import get_class_colors
from bach_jax.workflows.local_server import create_text_response
from bach_jax.workflows.prediction_records import SlideRecord
from bach_jax.workflows.refit_session import RefitSession
from bach_jax.workflows.slide_corrections import SlideCorrections

# Appended to links.js, which every page loads, so that saved pages contain none of this code.
LOADER_SCRIPT = """\
addEventListener("DOMContentLoaded", () => {
  if (window.slidePage) import(new URL(`${config.rootUrl}.corrections/corrections.js`, location));
});
"""
_STATIC_FILES = {
    "leaflet-geoman.js": ("leaflet", "text/javascript"),
    "leaflet-geoman.css": ("leaflet", "text/css"),
    "corrections.js": ("static", "text/javascript"),
    "correction_store.js": ("static", "text/javascript"),
    "region_layers.js": ("static", "text/javascript"),
    "corrections.html": ("static", "text/html"),
}


def create_correction_routes(
    get_records: Callable[[], Mapping[str, SlideRecord]],
    corrections: SlideCorrections,
    session: RefitSession,
) -> flask.Blueprint:
    """Status 422 rejects an edit. After any other failure, the page keeps it and retries."""
    routes = flask.Blueprint("corrections", __name__, url_prefix="/.corrections")

    def get_record(key: str) -> SlideRecord:
        if not (record := get_records().get(key)):
            raise InputError("This page is out of date. Run `bach-jax predict` again, and reload.")
        record.file.check_unchanged()
        return record

    @routes.get("/<name>")
    def serve_static_file(name: str) -> flask.Response:
        directory, mime_type = _STATIC_FILES.get(name) or flask.abort(404)
        content = (resources.files("bach_jax.reports") / directory / name).read_bytes()
        return flask.Response(content, mimetype=mime_type)

    @routes.post("/<key>/open")
    def open_slide(key: str) -> dict[str, Any]:
        try:
            record = get_record(key)
            session.check_can_refit()
            path = corrections.select_writable_path(record)
        except InputError as error:
            return {"refusal": str(error)}
        session.prepare(record)
        try:
            annotations = corrections.encode_annotations(record)
        except InputError:  # the session reports it
            annotations = None
        return {"path": str(path), "annotations": annotations}

    @routes.get("/<key>/status")
    def get_status(key: str) -> dict[str, Any]:
        record, classes = get_record(key), corrections.list_classes()
        return {
            "regions": corrections.encode_regions(record),
            "classes": list(zip(classes, get_class_colors(classes), strict=True)),
            **session.get_status(record, flask.request.args.get("version", "")),
        }

    @routes.post("/<key>/regions")
    def replace_region(key: str) -> dict[str, Any]:
        body = _get_body()
        if not (isinstance(region_id := body.get("id"), str) and 0 < len(region_id) <= 100):
            raise RejectedEditError("A region needs an ID of 1 to 100 characters.")
        expected, replacement = body.get("expected"), body.get("replacement")
        corrections.replace_region(get_record(key), region_id, expected, replacement)
        return {}

    @routes.post("/<key>/class")
    def resolve_class(key: str) -> dict[str, Any]:
        name = corrections.resolve_class(_get_body().get("name"))
        return {"name": name, "similar": corrections.find_similar_class(name)}

    @routes.post("/<key>/update")
    def update_map(key: str) -> dict[str, Any]:
        session.request_refit(get_record(key))
        return {}

    @routes.post("/<key>/save")
    def save_model(key: str) -> dict[str, Any]:
        return {"path": str(session.save_model(_get_body().get("version")))}

    @routes.errorhandler(RejectedEditError)
    def handle_rejected_edit(error: RejectedEditError) -> flask.Response:
        return create_text_response(str(error), 422)

    @routes.errorhandler(OSError)
    def handle_os_error(error: OSError) -> flask.Response:
        return create_text_response(f"{error}. Check the permissions and the free space.", 507)

    return routes


def _get_body() -> dict[str, Any]:
    try:
        body = flask.request.get_json()
    except RecursionError:
        flask.abort(400)
    return body if isinstance(body, dict) else flask.abort(400)
