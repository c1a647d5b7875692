"""Defers SIGINT and SIGTERM until the current work is saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Terminated(KeyboardInterrupt):
    """Raised for SIGTERM, which a scheduler sends when a job reaches its time limit."""


def raise_interrupt(signal_number: int, frame: object = None) -> None:
    raise Terminated if signal_number == signal.SIGTERM else KeyboardInterrupt


@contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Yield the signals received so far, and raise on exit. A second SIGINT raises at once."""
    received: list[int] = []

    def record_signal(signal_number: int, frame: object) -> None:
        if signal_number == signal.SIGINT and signal_number in received:
            raise_interrupt(signal_number)
        received.append(signal_number)

    is_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    previous_handlers = {number: signal.signal(number, record_signal) for number in signal_numbers}
    try:
        yield received
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
    if received:
        raise_interrupt(received[0])
