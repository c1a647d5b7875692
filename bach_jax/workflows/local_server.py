"""The loopback HTTP server of the commands that have a browser interface.

Every URL path starts with a random token, which the pages' relative links inherit. The token is not
stored in a cookie, because a browser sends cookies to every port of a host, and so to other users.
"""

import contextlib
import logging
import secrets
import threading
import time
from collections.abc import Iterator
from typing import Any

import flask
from waitress import wasyncore
from waitress.server import TcpWSGIServer
from werkzeug.exceptions import HTTPException, RequestEntityTooLarge

from bach_jax.core.errors import InputError

MAX_BODY_BYTES = 4 * 2**20
_HOST = "127.0.0.1"
_THREAD_COUNT = 6  # as many as a browser has connections to one host
_HEADERS = {
    "Cache-Control": "no-store",  # another directory may later be served on this port
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",  # pages of other sites cannot load resources
    "Referrer-Policy": "no-referrer",  # the URL contains the token
    "X-Content-Type-Options": "nosniff",
}


class LocalServer(TcpWSGIServer):
    def __init__(self, routes: flask.Blueprint, port: int) -> None:
        token = secrets.token_hex(24)
        # Waitress buffers a whole body before Flask can refuse it with a message.
        limits: Any = {"threads": _THREAD_COUNT, "max_request_body_size": 4 * MAX_BODY_BYTES}
        super().__init__(create_app(routes, token), host=_HOST, port=port, **limits)
        self.url = f"http://{_HOST}:{self.getsockname()[1]}/{token}/"

    def stop(self: Any) -> None:
        """Closes the sockets from the event loop, which then exits."""
        self.task_dispatcher.shutdown()
        self.trigger.pull_trigger(lambda: wasyncore.close_all(self._map))


def serve_until_interrupted(routes: flask.Blueprint, port: int = 0) -> None:
    with serve_routes(routes, port) as server, contextlib.suppress(KeyboardInterrupt):
        print(f"Open {server.url} and stop with Ctrl-C.", flush=True)
        while True:
            time.sleep(0.2)  # a signal that another thread receives does not end a longer sleep


@contextlib.contextmanager
def serve_routes(routes: flask.Blueprint, port: int = 0) -> Iterator[LocalServer]:
    """Runs the event loop on a thread, where KeyboardInterrupt cannot leave its locks held.

    Port 0 selects any free port.
    """
    if not 0 <= port < 2**16:
        raise InputError(f"--port {port} is not from 0 to 65535. Omit it to use any free port.")
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # tiles always queue
    try:
        server = LocalServer(routes, port)
    except OSError as error:
        raise InputError(
            f"--port {port} cannot be used ({error.strerror}). Omit it to use any free port."
        ) from error
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    try:
        yield server
    finally:
        server.stop()
        thread.join()


def create_app(routes: flask.Blueprint, token: str) -> flask.Flask:
    """Mounts `routes` under /`token`. An InputError becomes status 409, with its message."""
    app = flask.Flask(__name__, static_folder=None)
    app.url_map.merge_slashes = False  # respond with 404, not with a redirect
    # Prevents DNS rebinding, with which another site's scripts could read the responses.
    app.config["TRUSTED_HOSTS"] = [_HOST, "localhost"]
    app.config["MAX_CONTENT_LENGTH"] = MAX_BODY_BYTES
    app.register_blueprint(routes, url_prefix=f"/{token}")

    @app.before_request
    def authorize_request() -> flask.Response | None:
        request = flask.request
        if not secrets.compare_digest(request.path.split("/")[1].encode(), token.encode()):
            message = "Open the full URL that the command printed, including its token."
            return create_text_response(message, 403)
        if _is_cross_origin(request):
            return create_text_response("Requests from another origin are refused.", 403)
        return None

    @app.errorhandler(InputError)
    def handle_input_error(error: InputError) -> flask.Response:
        return create_text_response(str(error), 409)

    @app.errorhandler(RequestEntityTooLarge)
    def handle_large_body(error: RequestEntityTooLarge) -> flask.Response:
        return create_text_response(f"The request is over {MAX_BODY_BYTES >> 20} MiB.", 413)

    @app.errorhandler(HTTPException)
    def handle_http_error(error: HTTPException) -> flask.Response:
        return create_text_response(error.name, error.code or 500)

    @app.after_request
    def add_headers(response: flask.Response) -> flask.Response:
        response.headers.update(_HEADERS)
        return response

    return app


def _is_cross_origin(request: flask.Request) -> bool:
    """Another port of this host is another origin. Following a link to a page is allowed."""
    if request.origin not in (None, f"http://{request.host}"):
        return True
    is_link = request.method == "GET" and request.headers.get("Sec-Fetch-Dest") == "document"
    return not is_link and request.headers.get("Sec-Fetch-Site") in ("same-site", "cross-site")


def create_text_response(message: str, status: int) -> flask.Response:
    return flask.Response(message.encode(errors="replace"), status, mimetype="text/plain")
