"""Helpers that several test files share."""

import csv
import http.server
import json
import shutil
import sys
import threading

import numpy as np

from bach_jax.config.loading import load_config
from bach_jax.config.setting_rules import find_unused_settings
from bach_jax.config.settings import Settings

QUICK_OVERRIDES = {"split.folds": "2", "train.steps": "30", "train.checks": "2", "data.mpp": "0.5"}


def get_quick_overrides(root, overrides):
    """Merges `overrides` into QUICK_OVERRIDES, omitting those that would have no effect."""
    overrides = {key.replace("__", "."): str(value) for key, value in overrides.items()}
    unused = find_unused_settings(Settings.from_flat(overrides))
    defaults = {key: value for key, value in QUICK_OVERRIDES.items() if key not in unused}
    return {**defaults, "data.root": str(root), **overrides}


def create_quick_config(root, **overrides):
    """Each keyword is the key of a setting, with `__` for the dot."""
    return load_config("demo", get_quick_overrides(root, overrides))


def record_steps(monkeypatch, before_each=lambda: None):
    """Returns a list to which each training step's index is appended before the step runs."""
    from bach_jax.training import micro_batches

    steps, train_step = [], micro_batches.run_train_step

    def record_step(state, *arguments):
        steps.append(int(state.step))
        before_each()
        return train_step(state, *arguments)

    monkeypatch.setattr(micro_batches, "run_train_step", record_step)
    return steps


def copy_run_with_changes(run, path, **changes):
    manifest = shutil.copytree(run.path, path) / "run.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), **changes}))
    return path


def format_config_flags(settings):
    return [f"--config.{key}={value}" for key, value in settings.items()]


def create_train_command(root, workdir, **overrides):
    """Returns the command line that trains the config of `create_quick_config`."""
    settings = format_config_flags(get_quick_overrides(root, overrides))
    command = [sys.executable, "-m", "bach_jax", "train", "--config", "demo"]
    return [*command, "--workdir", workdir, *settings]


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def get_probabilities(rows):
    return np.array([[float(v) for k, v in row.items() if k.startswith("p_")] for row in rows])


def compute_relative_error(actual, reference):
    return float(np.abs(np.asarray(actual) - reference).max() / np.abs(reference).max())


class FileServer(http.server.ThreadingHTTPServer):
    """Serves `files` on loopback, and simulates the failures of a real server.

    It sends `max_response_bytes` of each body, and then disconnects or, if `stalls`, stays idle.
    Each of `error_responses` is used for one request: (status, headers), or None to disconnect.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files, self.range_starts, self.user_agents, self.error_responses = {}, [], [], []
        self.range_error_status = None  # if set, the response to every range request
        self.supports_ranges, self.max_response_bytes, self.stalls = True, None, False
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        agent = self.headers.get("User-Agent", "")
        self.server.user_agents.append(agent)
        if not agent or agent.lower().startswith("python"):  # as Zenodo does
            return self.send_error(403)
        if self.server.error_responses:
            response = self.server.error_responses.pop(0)
            return self.send_headers(*response) if response else None
        if self.path not in self.server.files:
            return self.send_error(404)
        if self.headers["Range"] and self.server.range_error_status:
            return self.send_error(self.server.range_error_status)
        byte_range = self.headers["Range"] if self.server.supports_ranges else None
        start = int(byte_range.removeprefix("bytes=").rstrip("-")) if byte_range else 0
        body = self.server.files[self.path][start:]
        if byte_range and not body:
            return self.send_error(416)
        self.server.range_starts.append(start)
        self.send_headers(206 if byte_range else 200, {"Content-Length": len(body)})
        self.wfile.write(body[: self.server.max_response_bytes])
        if self.server.stalls:
            self.rfile.read()  # until the client disconnects

    def send_headers(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    do_HEAD = do_GET

    def log_message(self, *_):
        pass
