"""The command line's process settings when the cache is not writable."""

import os
import subprocess
import sys

import pytest
from support.common import read_csv

from bach_jax.cli.process import configure_process


@pytest.mark.parametrize("is_writable", [True, False])
def test_compiled_code_is_cached_only_in_a_writable_directory(tmp_path, monkeypatch, is_writable):
    monkeypatch.setenv("BACH_JAX_CACHE", str(tmp_path))
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    monkeypatch.setattr("os.access", lambda *_: is_writable)  # permissions do not apply to root
    configure_process()
    expected = str(tmp_path / "compiled") if is_writable else None
    assert os.environ.get("JAX_COMPILATION_CACHE_DIR") == expected


def test_predict_prints_no_warning_without_a_cache_directory(run, new_cohort, tmp_path):
    (tmp_path / "file").touch()
    unset = ("BACH_JAX_CACHE", "XDG_CACHE_HOME", "JAX_COMPILATION_CACHE_DIR")
    environment = {name: value for name, value in os.environ.items() if name not in unset}
    environment["HOME"] = str(tmp_path / "file" / "home")
    image_path = min(new_cohort.parent.glob("*/*.png"))
    arguments = ["predict", run.path, image_path, "--out", tmp_path / "o"]
    command = [sys.executable, "-m", "bach_jax", *arguments]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "Warning" not in process.stderr
    assert len(read_csv(tmp_path / "o" / "predictions.csv")) == 1
