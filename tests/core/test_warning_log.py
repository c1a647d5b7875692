import logging
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from bach_jax.core.warning_log import collect_warnings, get_warnings

log = logging.getLogger("bach_jax.some_module")


def test_a_scope_collects_distinct_warnings_from_any_thread_and_from_inner_scopes():
    with collect_warnings():
        log.warning("first %d", 1)
        log.info("a notice")
        with collect_warnings(), ThreadPoolExecutor() as pool:
            list(pool.map(log.warning, ["second", "second"]))
            assert get_warnings() == ["second"]
        assert get_warnings() == ["first 1", "second"]
    assert get_warnings() == []


def test_a_warning_for_each_of_many_files_does_not_bury_the_others():
    with collect_warnings():
        for index in range(100):
            log.warning("%d.png is odd.", index)
        log.warning("The site predicts the label.")
        per_file, other = get_warnings()
    assert per_file.splitlines()[::99] == ["0.png is odd. (99 more like it)", "99.png is odd."]
    assert other == "The site predicts the label."


@pytest.mark.parametrize(
    ("setup", "scope", "expected"),
    [
        ("", "collect_warnings", ["Warning: 5% odd"]),
        (
            "logging.basicConfig()",
            "collect_warnings",
            ["WARNING:bach_jax.some_module:5% odd"],
        ),
        (
            "show_progress()",
            "repeat_warnings",
            ["Warning: 5% odd", "result", "Repeated from above:", "Warning: 5% odd"],
        ),
    ],
)
def test_stderr_shows_a_warning_under_any_logging_setup(setup, scope, expected):
    script = f"""
import logging
from bach_jax.cli.display import repeat_warnings, show_progress
from bach_jax.core.warning_log import collect_warnings
{setup}
log = logging.getLogger("bach_jax.some_module")
with {scope}(), collect_warnings():
    log.warning("5% odd")
    log.info("result")
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.stderr.splitlines() == expected
