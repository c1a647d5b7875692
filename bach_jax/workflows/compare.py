"""`bach-jax compare`: the papers' tables and bar plots, from finished runs."""

import collections
import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from bach_jax.core.errors import InputError, format_names
from bach_jax.core.warning_log import collect_warnings
from bach_jax.evaluation.comparison import compare_runs
from bach_jax.evaluation.selection import Candidate, select_settings
from bach_jax.reports.comparison_report import describe_selection, write_comparison
from bach_jax.runs.run import Run
from bach_jax.workflows.outputs import open_output_directory

_log = logging.getLogger(__name__)


@collect_warnings()
def compare(
    paths: Sequence[Path],
    out: Path,
    warnings: Sequence[str] = (),
    candidates: Mapping[str, Sequence[Candidate]] | None = None,
) -> None:
    """Compare the runs in `paths` with the first. A sweep adds its `candidates` by config."""
    runs = [Run.open(path) for path in dict.fromkeys(path.resolve() for path in paths)]
    if refitted := next((run for run in runs if run.refits), None):
        raise InputError(
            f"{refitted.path} is a refitted run, which has no test results of its own. Measure it "
            "and its parent with `bach-jax evaluate`, on other patients."
        )
    if packed := next((run for run in runs if run.is_packed), None):
        raise InputError(
            f"{packed.path} is a packed model, which holds no test results. Compare run "
            "directories, or use `bach-jax evaluate`."
        )
    for message in warnings:
        _log.warning(message)
    _repeat_run_warnings(runs)
    for run in runs:
        if run.settings.split.scheme == "all":
            _log.warning("%s is a final model with no test set, so it has no figures.", run.path)
    selections = [select_settings(*item) for item in (candidates or {}).items()]
    with (
        open_output_directory(out, "compare") as outputs,
        outputs.stage_files() as staging_directory,
    ):
        write_comparison(compare_runs(runs), selections, staging_directory)
    for selection in selections:
        _log.info("%s", describe_selection(selection))
    _log.info("Comparison: %s", out / "comparison.html")


def _repeat_run_warnings(runs: Sequence[Run]) -> None:
    """Log the warnings in the runs' metrics.json, naming the runs unless all have the warning."""
    run_names = collections.defaultdict(list)
    for run in runs:
        if (path := run.path / "metrics.json").exists():
            for message in json.loads(path.read_bytes()).get("warnings", []):
                run_names[message].append(run.path.name)
    for message, names in run_names.items():
        # Pass no arguments: `collect_warnings` merges the messages that share a format string.
        _log.warning(message if len(names) == len(runs) else f"In {format_names(names)}: {message}")
