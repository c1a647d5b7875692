"""The user's callbacks, which receive what training logs. See docs/training.md."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple


class TrainingEvent(NamedTuple):
    run_path: Path
    settings: dict[str, Any]  # by key, as in run.json
    devices: str
    fold: int
    step: int
    metrics: dict[str, float]  # by TensorBoard tag; `train/*` are means since the previous event


type Callback = Callable[[TrainingEvent], object]

_callbacks: dict[str, Callback] = {}


def register_callback[Function: Callback](callback: Function) -> Function:
    """A decorator that passes every later `TrainingEvent` of this process to the function."""
    # Registering a name again replaces it: a config file or a notebook's cell may run many times.
    _callbacks[getattr(callback, "__qualname__", repr(callback))] = callback
    return callback


def run_callbacks(event: TrainingEvent) -> None:
    for name, callback in _callbacks.items():
        try:
            callback(event)
        except Exception as error:  # an unreachable tracking server must not stop training
            logging.getLogger(__name__).warning(
                "The callback %s failed, and training continues: %r", name, error
            )
