import hashlib
import socket

import numpy as np
import pytest

from bach_jax import __version__
from bach_jax.core.download import download_file
from bach_jax.core.errors import InputError

BODY = np.random.default_rng(0).bytes(50_000)


def download_body(server, tmp_path):
    server.files["/file"] = BODY
    return download_file(
        f"{server.url}/file",
        tmp_path / "file",
        "md5",
        hashlib.md5(BODY).hexdigest(),
        "use a mirror",
    )


@pytest.fixture
def sleep_durations(monkeypatch):
    """Record the seconds of each backoff instead of sleeping."""
    seconds = []
    monkeypatch.setattr("time.sleep", seconds.append)
    return seconds


def test_the_request_names_the_project(server, tmp_path):
    assert download_body(server, tmp_path).read_bytes() == BODY
    assert server.user_agents == [f"bach-jax/{__version__}"]


@pytest.mark.parametrize("stalls", [False, True])
def test_a_download_survives_repeated_interruptions(
    server, tmp_path, monkeypatch, sleep_durations, stalls
):
    monkeypatch.setattr("bach_jax.core.download._TIMEOUT", (10, 0.1 if stalls else 10))
    server.max_response_bytes, server.stalls = 4_000, stalls
    assert download_body(server, tmp_path).read_bytes() == BODY
    # There are more interruptions than the limit of 10 consecutive retries.
    assert sorted(set(server.range_starts)) == list(range(0, 50_000, 4_000))


def test_retry_after_overrides_the_backoff(server, tmp_path, sleep_durations):
    server.error_responses = [(429, {"Retry-After": 77}), (500, {}), None, (504, {})]
    assert download_body(server, tmp_path).read_bytes() == BODY
    assert sleep_durations == [77, 2, 4, 8]


def test_a_server_that_stays_down_is_named(server, tmp_path, sleep_durations):
    server.error_responses = [(503, {})] * 20
    with pytest.raises(InputError, match=r"answered 503 Service Unavailable.*use a mirror"):
        download_body(server, tmp_path)
    assert 240 < sum(sleep_durations) < 360


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_a_download_without_progress_fails_and_can_be_repeated(
    server, tmp_path, sleep_durations, supports_ranges
):
    (tmp_path / "file.part").write_bytes(BODY[:20_000])
    server.supports_ranges = supports_ranges
    server.max_response_bytes = 0 if supports_ranges else 30_000
    with pytest.raises(InputError, match="again to resume"):
        download_body(server, tmp_path)
    assert not (tmp_path / "file").exists()
    server.max_response_bytes = None
    assert download_body(server, tmp_path).read_bytes() == BODY
    assert set(server.range_starts) == {20_000 if supports_ranges else 0}


@pytest.mark.parametrize("status", [400, 403, 405, 416, 500, 501])
def test_a_refused_range_request_restarts_the_download(server, tmp_path, sleep_durations, status):
    (tmp_path / "file.part").write_bytes(BODY[:20_000])
    server.range_error_status = status
    assert download_body(server, tmp_path).read_bytes() == BODY
    assert server.range_starts == [0]


@pytest.mark.parametrize("statuses", [[403] * 2, [503] * 11])
def test_a_failing_server_does_not_discard_the_partial_file(
    server, tmp_path, sleep_durations, statuses
):
    (tmp_path / "file.part").write_bytes(BODY[:20_000])
    server.error_responses = [(status, {}) for status in statuses]
    with pytest.raises(InputError, match=f"answered {statuses[0]}"):
        download_body(server, tmp_path)
    assert download_body(server, tmp_path).read_bytes() == BODY
    assert server.range_starts == [20_000]


def test_a_missing_file_ends_the_download_at_once(server, tmp_path):
    with pytest.raises(InputError, match=r"answered 404 Not Found.*use a mirror"):
        download_file(f"{server.url}/absent", tmp_path / "file", "md5", "0", "use a mirror")
    assert len(server.user_agents) == 1


def test_a_refused_connection_fails_quickly(tmp_path, sleep_durations):
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unlistening_socket.getsockname()[1]}/file"
        with pytest.raises(InputError, match=r"Connection refused\. Check the connection"):
            download_file(url, tmp_path / "file", "md5", "0", "use a mirror")
    assert sum(sleep_durations) < 5


def test_a_download_survives_a_network_outage(server, tmp_path, monkeypatch, sleep_durations):
    connect = socket.socket.connect

    def connect_after_outage(self, address):
        if server.range_starts and sum(sleep_durations) < 120:
            raise OSError("Network is unreachable")
        connect(self, address)

    monkeypatch.setattr(socket.socket, "connect", connect_after_outage)
    server.max_response_bytes = 30_000
    assert download_body(server, tmp_path).read_bytes() == BODY
    assert server.range_starts == [0, 30_000]


def test_a_finished_download_needs_no_lock_and_no_request(server, tmp_path):
    (tmp_path / "file").write_bytes(BODY)
    (tmp_path / "file.lock").mkdir()  # a directory cannot be locked, even by root
    assert download_body(server, tmp_path).read_bytes() == BODY
    assert not server.user_agents


def test_a_download_killed_after_its_last_byte_finishes(server, tmp_path):
    (tmp_path / "file.part").write_bytes(BODY)
    assert download_body(server, tmp_path).read_bytes() == BODY


def test_a_corrupt_download_is_deleted_and_downloaded_again(server, tmp_path):
    (tmp_path / "file.part").write_bytes(b"not the start of it")
    with pytest.raises(InputError, match="checksum"):
        download_body(server, tmp_path)
    assert download_body(server, tmp_path).read_bytes() == BODY
