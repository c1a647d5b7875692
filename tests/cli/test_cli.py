import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from bach_jax.cli import display
from bach_jax.cli.main import main
from bach_jax.core import progress
from bach_jax.stain import normalize

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("bach_jax.cli.main.show_progress", lambda: None)


def test_help_imports_no_large_library_and_keeps_the_environment():
    script = (
        "import os, sys; before = dict(os.environ)\n"
        "from bach_jax.cli.main import main\n"
        "try: main(['predict', '--help'])\n"
        "except SystemExit: pass\n"
        "print(sorted({'jax', 'numpy', 'rich'} & set(sys.modules)), before == os.environ)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).endswith("[] True\n")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train --config absent", "neither a file nor a built-in"),
        ("train --config demo --config.train.stepz=3", "nearest is train.steps"),
        ("train --config demo --config.train.steps", "has no value"),
        ("train --config demo --config.train.steps many", "whole number"),
        ("train --config demo --config.data.root=absent", "absent does not exist"),
        (
            "train --config z_concat --config.model.weights=absent.pth --config.data.root={cohort}",
            "is not a file",
        ),
        (
            "train --config demo --config.stain.reference=absent.png --config.data.root={cohort}",
            "does not exist",
        ),
        ("train --config demo --config.data.root={cohort}", "lower split.folds"),
        (
            "train --config demo --config.train.batch_size=60000 --config.crops.size=4096",
            "Lower train.batch_size",
        ),
        (
            "train --config demo --config.train.batch_size=100 --config.train.micro_batch=100"
            " --config.crops.size=1024 --config.model.backbone=resnet50",
            "Lower train.micro_batch",
        ),
        ("train --config demo --config.model.frozen=conv9", "one of none, conv1"),
        ("train --config demo --processes 2", "Pass all of --coordinator"),
        ("train --config best --config.train.steps=9", "would have no effect"),
        ("predict . a.png --out out", "is not a run directory"),
        ("predict {run} . --out out", "contains no images"),
        ("predict {run} a.png --out out --mpp 0", "above zero"),
        ("predict {run} a.png --out {cohort}", "Check the path"),
        ("evaluate {run} --data absent --out out", "does not exist"),
        ("export {run} --out .", "is a directory"),
        ("compare {run} absent --out out", "is not a run directory"),
    ],
)
def test_invalid_input_prints_one_message_and_starts_no_run(command, message, run, cohort, capsys):
    capsys.readouterr()
    assert main(command.format(run=run.path, cohort=cohort).split()) == 1
    (error_line,) = capsys.readouterr().err.splitlines()
    assert message in error_line
    assert not Path("runs").exists()


def test_launch_reports_unreachable_weights_without_a_traceback(server, cohort, tmp_path):
    environment = {**os.environ, "HF_ENDPOINT": server.url, "HF_HUB_CACHE": str(tmp_path)}
    command = [
        sys.executable,
        ROOT / "launch.py",
        "--config",
        ROOT / "configs/resnet18_z_concat.py",
        f"--config.data.root={cohort}",
        "--config.crops.fields=64,128,256",
    ]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 1
    (error_line,) = process.stderr.splitlines()
    assert "timm/resnet18.a1_in1k" in error_line
    assert "model.weights" in error_line


@pytest.mark.parametrize("method", normalize.METHODS)
def test_stain_writes_each_image_and_continues_after_a_damaged_file(method, new_cohort, capsys):
    reference, image_path = sorted(new_cohort.parent.glob("*/*.png"))[::4]
    Path("in/deep").mkdir(parents=True)
    Image.open(image_path).crop((0, 0, 333, 301)).save("in/deep/a.b.tif")
    Path("in/bad.png").write_bytes(b"junk")
    for _ in range(2):  # the second command must not treat the outputs as inputs
        assert main(f"stain in --method {method} --reference {reference} --out in/out".split()) == 1
        assert "bad.png is damaged" in capsys.readouterr().err
    assert list(Path("in/out").rglob("*.png")) == [Path("in/out/deep/a.b.png")]

    pixels = np.asarray(Image.open("in/deep/a.b.tif"))
    color_map = normalize.compute_color_map(
        normalize.fit_stain(method, pixels),
        normalize.fit_stain(method, np.asarray(Image.open(reference))),
    )
    np.testing.assert_allclose(
        Image.open("in/out/deep/a.b.png"),
        normalize.apply_color_map(method, pixels, color_map),
        atol=0.51,
    )


def test_stain_replaces_no_input_and_no_other_output(new_cohort, capsys):
    image_path = shutil.copy(next(new_cohort.parent.glob("*/*.png")), "a.png")
    Image.open(image_path).save("a.jpg")
    assert main(["stain", "a.png", "--reference", "a.jpg", "--out", "."]) == 1
    assert main(["stain", "a.jpg", "--reference", "a.png", "--out", "."]) == 1
    assert main(["stain", ".", "--reference", "a.png", "--out", "out"]) == 1
    errors = capsys.readouterr().err
    assert all(
        part in errors for part in ("replace an input", "replace the reference", "both be written")
    )


def test_progress_lines_include_the_remaining_time(monkeypatch, capsys):
    clock = iter(range(0, 1000, 10))
    monkeypatch.setattr(display, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    monkeypatch.setattr(progress, "_display", display._log_progress_lines)
    with progress.track_task("Training", 10, 4) as update:
        update(5, "loss 2")
        update(6, "loss 1")
    assert capsys.readouterr().err == "Training: 6/10, loss 1, 0:00:40 left\n"
