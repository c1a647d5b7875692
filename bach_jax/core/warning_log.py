"""Collects the warnings that a command logs, so that they can be shown again beside its result.

Any `log.warning(...)` below the `bach_jax` logger counts, from any thread. The messages may hold
file names and patient ids, so they must stay out of anything that is meant to be published.
"""

import collections
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

PREFIX = "Warning: "
_MAX_SIMILAR = 3  # more messages of one format string are joined into one
_logger = logging.getLogger("bach_jax")


class _Collector(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        # For each format string, an ordered set of messages.
        self.messages: dict[str, dict[str, None]] = collections.defaultdict(dict)

    def emit(self, record: logging.LogRecord) -> None:
        self.messages[str(record.msg)][record.getMessage()] = None
        # Any handler disables logging's own fallback to stderr, so the first one replaces it.
        handlers = _logger.handlers + (logging.root.handlers if _logger.propagate else [])
        if handlers == _list_collectors() and self is handlers[0]:
            print(PREFIX + record.getMessage(), file=sys.stderr)


def _list_collectors() -> list[_Collector]:
    return [handler for handler in _logger.handlers if isinstance(handler, _Collector)]


@contextmanager
def collect_warnings() -> Iterator[None]:
    """A scope for `get_warnings`, also usable as a decorator. Outer scopes collect too."""
    _logger.addHandler(collector := _Collector())
    try:
        yield
    finally:
        _logger.removeHandler(collector)


def get_warnings() -> list[str]:
    """The distinct messages so far in the innermost scope; none outside any scope.

    The first line of a message is its summary. A warning that is logged for each of many files
    becomes one message, so that it cannot bury the others.
    """
    if not (collectors := _list_collectors()):
        return []
    messages = []
    for first, *others in list(collectors[-1].messages.values()):
        if len(others) < _MAX_SIMILAR:
            messages += [first, *others]
        else:
            summary, newline, details = first.partition("\n")
            lines = [f"{summary} ({len(others):,} more like it){newline}{details}", *others]
            messages.append("\n".join(lines))
    return list(dict.fromkeys(messages))
