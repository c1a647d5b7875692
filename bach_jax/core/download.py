"""Resumable, hash-checked downloads."""

import logging
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path

import requests
import urllib3
from requests.adapters import HTTPAdapter

from bach_jax import __version__
from bach_jax.core import progress
from bach_jax.core.errors import InputError
from bach_jax.core.files import compute_file_hash
from bach_jax.core.locks import hold_lock

_log = logging.getLogger(__name__)

_MEGABYTE = 2**20
_TIMEOUT = (10, 30)  # the connect and read timeouts, in seconds
_HEADERS = {
    "User-Agent": f"bach-jax/{__version__}",  # Zenodo rejects the libraries' default agents
    "Accept-Encoding": "identity",  # so that Range offsets refer to the file's bytes
}


class _LoggedRetry(urllib3.Retry):
    """Logs each retry, since a silent backoff of minutes would look like a hang."""

    def sleep(self, response: urllib3.BaseHTTPResponse | None = None) -> None:
        last = self.history[-1]
        reason = _get_root_cause(last.error) if last.error else f"status {last.status}"
        _log.info("The download was interrupted (%s). Retrying.", reason)
        super().sleep(response)


# The backoff doubles up to a minute and totals five. A server's Retry-After header overrides it.
_DEFAULT_RETRY = _LoggedRetry(
    total=10,
    backoff_factor=1,
    backoff_max=60,
    status_forcelist={408, 429, *range(500, 600)} - {HTTPStatus.NOT_IMPLEMENTED},
    raise_on_status=False,
)
# A machine that has not yet reached the server probably has no network.
_INITIAL_RETRY = _DEFAULT_RETRY.new(connect=2, other=2)
# These statuses report an overloaded server. Any other error may be a refusal of the Range header.
_BUSY_STATUSES = (408, 429, 502, 503, 504)


def download_file(url: str, path: Path, algorithm: str, digest: str, remedy: str) -> Path:
    """Download `url` unless `path` exists. The file's hash must start with `digest`."""
    if path.exists():  # checked before locking, which fails in a read-only cache
        return path
    partial_path = path.with_name(path.name + ".part")
    with hold_lock(path.with_name(path.name + ".lock")):
        if path.exists():  # another command fetched it while we waited
            return path

        def is_complete() -> bool:
            return compute_file_hash(partial_path, algorithm).startswith(digest)

        try:
            _fetch(url, partial_path, is_complete)
        except requests.HTTPError as error:
            raise InputError(
                f"Cannot download {url}: {error}. Try again later, or {remedy}."
            ) from error
        except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
            raise InputError(
                f"Cannot download {url}: {_get_root_cause(error)}. "
                f"Check the connection and run the command again to resume, or {remedy}."
            ) from error
        if not is_complete():
            partial_path.unlink()
            raise InputError(
                f"The file from {url} has the wrong {algorithm} checksum and was deleted. "
                f"Run the command again, or {remedy}."
            )
        return partial_path.replace(path)


def _fetch(url: str, partial_path: Path, is_complete: Callable[[], bool]) -> None:
    """urllib3 retries a request until the response begins. This resumes an interrupted body."""
    partial_path.touch()
    max_size = 0
    request_retry = _INITIAL_RETRY
    body_retry = _DEFAULT_RETRY
    while True:
        try:
            return _fetch_remainder(url, partial_path, request_retry, is_complete)
        except urllib3.exceptions.HTTPError as error:  # raised only while reading the body
            size = partial_path.stat().st_size
            if size > max_size:  # only consecutive failures without progress count
                max_size = size
                body_retry = _DEFAULT_RETRY
            body_retry = body_retry.increment("GET", url, error=error)  # raises when none are left
            body_retry.sleep()
            request_retry = _DEFAULT_RETRY


def _fetch_remainder(
    url: str, partial_path: Path, retry: urllib3.Retry, is_complete: Callable[[], bool]
) -> None:
    """Append to `partial_path`, or restart at byte 0 if the server refuses the range request."""
    start = partial_path.stat().st_size
    try:
        _fetch_from(url, partial_path, start, retry)
    except requests.HTTPError as error:
        assert error.response is not None
        status = error.response.status_code
        if not start or status in _BUSY_STATUSES:
            raise
        if status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE and is_complete():
            return
        _log.info("The range request failed (status %d). Requesting the whole file.", status)
        _fetch_from(url, partial_path, 0, retry)


def _fetch_from(url: str, partial_path: Path, start: int, retry: urllib3.Retry) -> None:
    """`partial_path` is modified only after a successful response."""
    headers = {**_HEADERS, "Range": f"bytes={start}-"} if start else _HEADERS
    with requests.Session() as session:
        session.mount("http://", HTTPAdapter(max_retries=retry))
        session.mount("https://", HTTPAdapter(max_retries=retry))
        with session.get(url, headers=headers, stream=True, timeout=_TIMEOUT) as response:
            if not response.ok:
                status = f"{response.status_code} {response.reason}"
                raise requests.HTTPError(f"the server answered {status}", response=response)
            is_resumed = response.status_code == HTTPStatus.PARTIAL_CONTENT
            _write_body(response, partial_path, start if is_resumed else 0)


def _write_body(response: requests.Response, partial_path: Path, offset: int) -> None:
    """Write the body after the first `offset` bytes of `partial_path`."""
    total = offset + int(response.headers.get("Content-Length", 0))
    title = f"Downloading {partial_path.stem} (MB)"
    task = progress.track_task(title, max(total // _MEGABYTE, 1), offset // _MEGABYTE)
    with partial_path.open("ab") as file, task as update:
        file.truncate(offset)
        # read1 returns the bytes received so far, which read would discard on a timeout.
        while chunk := response.raw.read1(_MEGABYTE):
            previous_megabytes = offset // _MEGABYTE
            offset += file.write(chunk)
            if offset // _MEGABYTE > previous_megabytes:  # at most one update per megabyte
                update(offset // _MEGABYTE, "")


def _get_root_cause(error: BaseException) -> BaseException:
    """Unwrap the libraries' nested exceptions, to reach one such as "Connection refused"."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    return error
