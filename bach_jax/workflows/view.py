"""`bach-jax view`: serves the pages of `predict` with the full-resolution input images.

A request never supplies a file path. It selects one of the files that `predict` recorded: an
output in its journal, a page asset, or an input.
"""

import contextlib
import dataclasses
import functools
import mimetypes
import os
from collections.abc import Iterator
from pathlib import Path

import flask

from bach_jax.core.errors import InputError
from bach_jax.io.journal import JournalEntry, get_journal_path, read_journal
from bach_jax.io.listing import list_files, select_feature_files
from bach_jax.reports import page_files
from bach_jax.reports.page_files import (
    ASSET_DIRECTORY,
    INDEX_FILE,
    INPUTS_FILE,
    LINKS_FILE,
    LinkedFile,
)
from bach_jax.workflows.correction_routes import LOADER_SCRIPT, create_correction_routes
from bach_jax.workflows.image_routes import add_image_routes
from bach_jax.workflows.local_server import LocalServer, serve_routes, serve_until_interrupted
from bach_jax.workflows.prediction_records import SlideRecord, get_record_path
from bach_jax.workflows.refit_session import RefitSession
from bach_jax.workflows.slide_corrections import SlideCorrections


def view(directory: Path, port: int = 0, run_path: Path | None = None) -> None:
    """Serves `directory` until interrupted. Port 0 selects any free port.

    `run_path` is the model that predicted `directory`, if it has moved since.
    """
    with open_routes(directory, run_path, prepares_first_slide=True) as routes:
        serve_until_interrupted(routes, port)


@contextlib.contextmanager
def serve_directory(
    directory: Path, port: int = 0, run_path: Path | None = None
) -> Iterator[LocalServer]:
    with open_routes(directory, run_path) as routes, serve_routes(routes, port) as server:
        yield server


@contextlib.contextmanager
def open_routes(
    directory: Path, run_path: Path | None = None, prepares_first_slide: bool = False
) -> Iterator[flask.Blueprint]:
    files, directory = _ServedFiles(directory), directory.resolve()
    corrections = SlideCorrections(directory, lambda: files.get_slides().values())
    with contextlib.closing(RefitSession(directory, corrections, run_path)) as session:
        if run_path:
            session.check_can_refit()
        routes = _create_file_routes(files)
        routes.register_blueprint(create_correction_routes(files.get_slides, corrections, session))
        if prepares_first_slide and (record := files.find_first_slide()):
            session.prepare(record)  # while the user opens the browser
        yield routes


def _create_file_routes(files: _ServedFiles) -> flask.Blueprint:
    routes = flask.Blueprint("view", __name__)
    add_image_routes(routes, lambda key: files.get_input(key).path)

    @routes.get("/")
    @routes.get("/<path:name>")
    def serve_file(name: str = INDEX_FILE) -> flask.Response:
        mime_type = mimetypes.guess_type(f"/{name}")[0] or "application/octet-stream"
        return flask.send_file(files.get_file(name).open("rb"), mimetype=mime_type)

    @routes.get(f"/{ASSET_DIRECTORY}/{LINKS_FILE}")
    def serve_links() -> flask.Response:
        script = files.get_file(f"{ASSET_DIRECTORY}/{LINKS_FILE}").read_bytes()
        script += f"window.isServed = true;\n{LOADER_SCRIPT}".encode()
        return flask.Response(script, mimetype="text/javascript")

    return routes


@dataclasses.dataclass
class _Catalog:
    directory: Path
    outputs: dict[str, JournalEntry]  # by the file name in a request
    inputs: dict[str, LinkedFile]  # by key

    @functools.cached_property
    def slides(self) -> dict[str, SlideRecord]:
        keys = [key for key in self.inputs if get_record_path(self.directory, key).exists()]
        return {key: SlideRecord.read(self.directory, key) for key in keys}


class _ServedFiles:
    """The allowlist of files. It is read again whenever `predict` adds to the directory."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory.resolve()
        if not directory.is_dir():
            raise InputError(f"{directory} is not a directory. Pass the --out of `predict`.")
        if INDEX_FILE not in self._get_catalog().outputs:
            if select_feature_files(list_files(directory, skip_unreadable=True)):
                raise InputError(
                    f"{directory} has feature files, and no results of `bach-jax predict`. "
                    "To look at the features, pass it to `bach-jax explore`."
                )
            raise InputError(
                f"{directory} has no {INDEX_FILE} from `bach-jax predict`, or lacks its hidden "
                "files. Pass that command's --out, or predict again into a new directory."
            )

    def get_file(self, name: str) -> Path:
        parent, _, file_name = name.partition("/")
        is_asset = file_name == LINKS_FILE or page_files.is_asset_name(file_name)
        if parent == ASSET_DIRECTORY and is_asset:
            path, size = self._directory / name, None
        else:
            entry = self._get_catalog().outputs.get(name) or flask.abort(404)
            path, size = self._directory / entry.file, entry.size
        # The user may have replaced an output with a symlink or with another file.
        if not path.is_file() or path.resolve() != path or size not in (None, path.stat().st_size):
            flask.abort(404)
        return path

    def get_input(self, key: str) -> LinkedFile:
        file = self._get_catalog().inputs.get(key) or flask.abort(404)
        file.check_unchanged()
        return file

    def get_slides(self) -> dict[str, SlideRecord]:
        return self._get_catalog().slides

    def find_first_slide(self) -> SlideRecord | None:
        for key in self._get_catalog().inputs:
            if get_record_path(self._directory, key).exists():
                with contextlib.suppress(InputError):  # the slide's page reports it
                    return SlideRecord.read(self._directory, key)
        return None

    def _get_catalog(self) -> _Catalog:
        directory = self._directory
        paths = get_journal_path(directory, "predict"), directory / ASSET_DIRECTORY / INPUTS_FILE
        if not all(path.is_file() for path in paths):
            return _Catalog(directory, {}, {})
        return _read_catalog(directory, repr([page_files.get_file_stamp(path) for path in paths]))


@functools.lru_cache(1)
def _read_catalog(directory: Path, version: str) -> _Catalog:
    entries = read_journal(directory, "predict")
    outputs = {os.fsencode(entry.file).decode(errors="replace"): entry for entry in entries}
    return _Catalog(directory, outputs, page_files.read_input_files(directory))
