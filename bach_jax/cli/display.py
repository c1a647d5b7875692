"""Shows messages and progress: as bars on a terminal, or as plain lines in a log file."""

import datetime
import logging
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from bach_jax.core import progress, warning_log

_LOG_INTERVAL_SECONDS = 15


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        prefix = warning_log.PREFIX if record.levelno == logging.WARNING else ""
        return prefix + super().format(record)


def show_progress() -> None:
    log = logging.getLogger("bach_jax")
    log.handlers = [logging.StreamHandler()]
    log.handlers[0].setFormatter(_Formatter())
    log.setLevel(logging.INFO)
    log.propagate = False
    logging.getLogger("absl").setLevel(logging.CRITICAL)  # TFDS and Orbax log internal details
    logging.getLogger("tifffile").setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", module="PIL")  # a damaged image raises InputError instead
    progress.set_display(_show_progress_bar if sys.stderr.isatty() else _log_progress_lines)


@contextmanager
def repeat_warnings() -> Iterator[None]:
    """Logs a command's warnings again at its end, since progress lines scroll them away."""
    log = logging.getLogger("bach_jax")
    with warning_log.collect_warnings():
        try:
            yield
        finally:
            if messages := warning_log.get_warnings():
                log.info("Repeated from above:")
            for message in messages:
                summary, _, details = message.partition("\n")
                log.warning("%s%s", summary, " …" if details else "")


@contextmanager
def _show_progress_bar(
    title: str, total: int, completed: int
) -> Iterator[progress.ProgressCallback]:
    from rich import progress as rich
    from rich.console import Console

    columns = (
        rich.TextColumn("{task.description}", markup=False),
        rich.BarColumn(),
        rich.MofNCompleteColumn(),
        rich.TimeRemainingColumn(elapsed_when_finished=True),
        rich.TextColumn("{task.fields[status]}", markup=False),
    )
    with rich.Progress(*columns, console=Console(stderr=True), speed_estimate_period=600) as bar:
        task = bar.add_task(title, total=total or None, completed=completed, status="")
        yield lambda completed, status: bar.update(task, completed=completed, status=status)


@contextmanager
def _log_progress_lines(
    title: str, total: int, completed: int
) -> Iterator[progress.ProgressCallback]:
    last_print_time = time.monotonic()
    # The time and count of the first update. The rate is measured from there, after compilation.
    start: tuple[float, int] | None = None

    def update(completed: int, status: str) -> None:
        nonlocal last_print_time, start
        now = time.monotonic()
        start = start or (now, completed)
        if now - last_print_time < _LOG_INTERVAL_SECONDS and completed != total:
            return
        parts = [f"{title}: {completed}/{total}", status]
        if start[1] < completed < total:
            seconds_left = (total - completed) * (now - start[0]) / (completed - start[1])
            parts.append(f"{datetime.timedelta(seconds=round(seconds_left))} left")
        print(", ".join(filter(None, parts)), file=sys.stderr)
        last_print_time = now

    yield update
