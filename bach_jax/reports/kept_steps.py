"""steps.csv: the held-out metrics of each step that `train.keep_every` kept."""

from pathlib import Path

from bach_jax.evaluation.results import load_held_out_results
from bach_jax.reports.comparison_report import create_metric_columns
from bach_jax.reports.tables import Row, write_csv
from bach_jax.runs.run import Run
from bach_jax.tasks import create_task
from bach_jax.tasks.results import filter_by_part


def write_step_table(output_directory: Path, run: Run) -> None:
    """Lists only the steps that every fold kept, so that all rows describe the same samples."""
    if not any(map(run.list_step_directories, run.folds)):
        return
    task = create_task(run.settings, run.classes)
    rows: list[Row] = []
    for step in run.list_kept_steps():
        results = load_held_out_results(kept) if (kept := run.at_step(step)).is_complete else []
        for part in ("validation", "test"):
            if selected := filter_by_part(part, results):
                columns = create_metric_columns(task.compute_summary(selected), task.metric_names)
                rows.append({"step": step, "part": part, "samples": len(selected), **columns})
    if rows:
        write_csv(output_directory / "steps.csv", rows)
