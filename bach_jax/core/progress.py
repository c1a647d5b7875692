"""Progress reporting. As with logging, nothing is shown until a program sets a display."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

ProgressCallback = Callable[[int, str], None]  # the completed count, and a status text
ProgressDisplay = Callable[[str, int, int], AbstractContextManager[ProgressCallback]]


@contextmanager
def _show_nothing(title: str, total: int, completed: int) -> Iterator[ProgressCallback]:
    yield lambda completed, status: None


_display: ProgressDisplay = _show_nothing


def set_display(display: ProgressDisplay) -> None:
    global _display
    _display = display


def track_task(
    title: str, total: int, completed: int = 0
) -> AbstractContextManager[ProgressCallback]:
    return (_display if total else _show_nothing)(title, total, completed)
