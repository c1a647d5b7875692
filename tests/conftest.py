import contextlib
import gc
import os
import re
import shutil
import tempfile
from pathlib import Path

import pytest

from bach_jax.cli.process import configure_process

# Workers and the commands that tests start all inherit one temporary cache.
_OWNS_CACHE = "PYTEST_XDIST_WORKER" not in os.environ
if _OWNS_CACHE:
    os.environ["BACH_JAX_CACHE"] = tempfile.mkdtemp(prefix="bach-jax-tests-")
os.environ["JAX_NUMPY_RANK_PROMOTION"] = "raise"
# The hub client passes this to its socket, which overflows on a very large inherited value.
os.environ["HF_HUB_ETAG_TIMEOUT"] = "300"
# Compiling takes most of the tests' time. LLVM's optimization level changes speed, not results.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=1")
# Cache every executable, since each worker and subprocess compiles the same small ones. With a
# size limit, JAX would list the whole cache for each write.
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
os.environ["JAX_COMPILATION_CACHE_MAX_SIZE"] = "-1"
gc.set_threshold(20_000)  # tracing allocates many short-lived objects
configure_process()


def pytest_unconfigure():
    if _OWNS_CACHE:
        shutil.rmtree(os.environ["BACH_JAX_CACHE"], ignore_errors=True)


# Slow test files, besides those that use a browser. `make quick` skips them, and `make test` starts
# them first, since they would otherwise leave a worker idle at the end.
_SLOW_FILES = re.compile(
    "test_(examples|real_maps|step|parity|table_one|pages|gradcam|training|hosts|fusion_wins|dense"
    "|recipes|classifier|extending|vit|convolution|device_dataset|mil|pack"
    "|pathology_encoders|cached_fine_tune|accelerators|released_runs|outcome_commands)"
)


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    browser_files = {item.path for item in items if "get_browser" in item.fixturenames}
    for item in items:
        if item.path in browser_files or _SLOW_FILES.fullmatch(item.path.stem):
            item.add_marker(pytest.mark.slow)
    items.sort(key=lambda item: not item.get_closest_marker("slow"))


def pytest_collection_finish():
    gc.freeze()  # the imported modules need no scanning


@pytest.fixture
def keep_compiled_functions(monkeypatch):
    """`sweep` clears JAX's caches after each run, so all later tests would trace again."""
    monkeypatch.setattr("jax.clear_caches", lambda: None)


@pytest.fixture
def without_page(monkeypatch):
    """Skips the figures, which take longer than a quick run. Tables and metrics are written."""
    monkeypatch.setattr("bach_jax.reports.run_report.draw_gallery", lambda *_: {})
    monkeypatch.setattr("bach_jax.reports.run_report._write_page", lambda *_, **__: None)


@pytest.fixture(scope="session")
def real_data():
    directory = Path(os.environ.get("BACH_JAX_TEST_DATA", "/nonexistent"))
    if not (directory / "bach").is_dir():
        pytest.skip("BACH_JAX_TEST_DATA does not name a directory with bach/<Class>/ images")
    return directory


@pytest.fixture(scope="session")
def cohort(tmp_path_factory):
    """The table of 16 synthetic images from 8 patients."""
    from bach_jax.cohorts import synthetic

    return synthetic.write_cohort(tmp_path_factory.mktemp("cohort"), patients_per_class=2, seed=1)


@pytest.fixture(scope="session")
def new_cohort(tmp_path_factory):
    from bach_jax.cohorts import synthetic

    return synthetic.write_cohort(tmp_path_factory.mktemp("new"), patients_per_class=1, seed=2)


@pytest.fixture(scope="session")
def run(cohort, tmp_path_factory):
    """A finished run of two folds. Tests must not change it."""
    from support.common import create_quick_config

    from bach_jax.workflows.train import train

    return train(create_quick_config(cohort), tmp_path_factory.mktemp("runs") / "quick")


@pytest.fixture(scope="session")
def predicted_slide(run, tmp_path_factory):
    """A slide, and the output directory of its prediction by `run`."""
    from support import slides

    from bach_jax.workflows.predict import predict

    directory = tmp_path_factory.mktemp("slide")
    path = slides.write_svs(directory / "a.svs", slides.draw_section())
    predict(run.path, [path], directory / "out")
    return path, directory / "out"


@pytest.fixture(scope="session")
def get_browser():
    """Returns a function that launches each browser once, and skips the test without it."""
    from support.browser_session import find_executables, launch_browser

    browsers = {}
    with contextlib.ExitStack() as stack:

        def get_browser(name):
            if not all(find_executables(name)):
                pytest.skip(f"{name} or its WebDriver server is not installed")
            if name not in browsers:
                browsers[name] = stack.enter_context(launch_browser(name))
            return browsers[name]

        yield get_browser


@pytest.fixture(params=["chromium", "firefox"])
def browser(request, get_browser):
    return get_browser(request.param)


@pytest.fixture
def chromium(get_browser):
    """For tests of a page's content, which does not depend on the browser."""
    return get_browser("chromium")


@pytest.fixture
def server():
    from support.common import FileServer

    with FileServer() as file_server:
        yield file_server
