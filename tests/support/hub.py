"""A Hugging Face hub on loopback, for the library's own client."""

import hashlib
import http.server
import socket
import threading
from contextlib import contextmanager

import huggingface_hub.constants

TOKEN = "hf_of_the_tests"


def use_hub(monkeypatch, url, cache=None):
    """Send this process's requests to `url`, with no token. `cache` is an empty directory."""
    constants = {
        "ENDPOINT": url,
        "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }
    for name, value in (constants | ({"HF_HUB_CACHE": str(cache)} if cache else {})).items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    monkeypatch.setenv("HF_ENDPOINT", url)
    assert huggingface_hub.hf_hub_url("lab/net", "config.json").startswith(url)


def log_in(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    monkeypatch.setenv("HF_TOKEN", TOKEN)


@contextmanager
def disable_network(monkeypatch, is_offline_mode):
    """Set HF_HUB_OFFLINE if `is_offline_mode`, and otherwise use a port that is closed."""
    monkeypatch.setattr("time.sleep", lambda _: None)
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        use_hub(monkeypatch, f"http://127.0.0.1:{unlistening_socket.getsockname()[1]}")
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", is_offline_mode)
        yield


class MockHub(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.revisions, self.gated, self.requests = {}, set(), []
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def publish(self, repository, files, tag="main"):
        """Publish `files`, as {name: bytes}. Return the commit, which becomes the head of main."""
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        for revision in ("main", tag, commit):
            self.revisions.setdefault(repository, {})[revision] = commit, files
        return commit


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        repository, _, file_path = self.path[1:].partition("/resolve/")
        revision, _, name = file_path.partition("/")
        hub.requests.append(name or self.path)
        if repository not in hub.revisions:
            return self.send_reply(401, {"X-Error-Code": "RepoNotFound"})
        if repository in hub.gated and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.send_reply(401, {"X-Error-Code": "GatedRepo"})
        if revision not in hub.revisions[repository]:
            return self.send_reply(404, {"X-Error-Code": "RevisionNotFound"})
        commit, files = hub.revisions[repository][revision]
        if name not in files:
            return self.send_reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        etag = f'"{hashlib.sha256(files[name]).hexdigest()}"'
        self.send_reply(200, {"X-Repo-Commit": commit, "ETag": etag}, files[name])

    do_HEAD = do_GET

    def send_reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
