"""Each example runs as `__main__` and reaches a minimum accuracy."""

import re
import runpy
from pathlib import Path

import pytest

from bach_jax.config import registry

EXAMPLES = sorted((Path(__file__).parents[1] / "examples").glob("*.py"))


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_example_is_short_and_reaches_minimum_accuracy(
    path, tmp_path, monkeypatch, capsys, without_page
):
    assert len(path.read_text().splitlines()) <= 60
    monkeypatch.setattr(registry, "_registered", {})
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    runpy.run_path(str(path), run_name="__main__")
    assert float(re.search(r"ccuracy (\d\.\d+)", capsys.readouterr().out)[1]) >= 0.75
