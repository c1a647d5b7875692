"""Writes a fold's `History` to TensorBoard, to the run's log file and to the user's callbacks."""

import collections
import datetime
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any

import jax
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from bach_jax.core.callbacks import TrainingEvent, run_callbacks
from bach_jax.core.prefetch import get_cpu_count
from bach_jax.training.history import History

LOG_FILE = "training.log"


def describe_devices() -> str:
    """For example, `8 × NVIDIA H100 (gpu) on 2 hosts`."""
    device, count = jax.devices()[0], jax.device_count()
    hosts = f" on {jax.process_count()} hosts" if jax.process_count() > 1 else ""
    detail = f"{get_cpu_count()} cores" if device.platform == "cpu" else device.platform
    return f"{count} × {device.device_kind} ({detail}){hosts}"


class TrainingLog:
    def __init__(self, history: History, part: str, event: TrainingEvent, writer: RecordWriter):
        self._history, self._part, self._event, self._writer = history, part, event, writer
        self._written_step = 0

    @classmethod
    @contextmanager
    def open(
        cls, run_path: Path, settings: dict[str, Any], fold: int, history: History, part: str
    ) -> Iterator[TrainingLog]:
        """`part` names the samples of the evaluations: `validation` or `test`."""
        directory = run_path / "tensorboard" / f"fold_{fold}"
        directory.mkdir(parents=True, exist_ok=True)
        # A killed run may have written events for steps after its last checkpoint.
        for stale_path in directory.glob("events.out.tfevents.*"):
            stale_path.unlink()
        path = directory / f"events.out.tfevents.{int(time.time())}"
        event = TrainingEvent(run_path, settings, describe_devices(), fold, history.step_count, {})
        # TensorBoard's SummaryWriter writes on a thread, which would not report a full disk.
        with closing(RecordWriter(path.open("wb"))) as writer:
            log = cls(history, part, event, writer)
            log._write_new_events()
            log._write_devices()
            try:
                yield log
            finally:  # the steps before a divergence or an interruption
                log._write_new_events()

    def write(self) -> None:
        """Log the steps that the history has gained since the previous call."""
        step, curves = self._history.step_count, self._history.metrics
        metrics = {f"train/{name}": fmean(c[self._written_step :]) for name, c in curves.items()}
        metrics |= self._write_new_events()
        self._write_line(step, " ".join(f"{tag}={value:.5g}" for tag, value in metrics.items()))
        run_callbacks(self._event._replace(step=step, metrics=metrics))

    def _write_new_events(self) -> dict[str, float]:
        """Return the held-out metrics and the throughput of the last step."""
        history = self._history
        periodic = collections.defaultdict[int, dict[str, float]](dict)
        for name, curve in history.evaluations.items():
            for step, value in zip(history.evaluation_steps, curve, strict=True):
                periodic[step] |= {} if value is None else {f"{self._part}/{name}": value}
        for step, rate in history.throughput:
            periodic[step]["throughput/examples_per_second"] = rate
        for step in range(self._written_step + 1, history.step_count + 1):
            scalars = {f"train/{name}": curve[step - 1] for name, curve in history.metrics.items()}
            self._write_scalars(step, scalars | periodic.get(step, {}))
        self._written_step = history.step_count
        self._writer.flush()
        return periodic[history.step_count]

    def _write_devices(self) -> None:
        step, devices = self._event.step, self._event.devices
        self._write_line(step, f"devices={devices}")
        self._write_scalars(step, {"devices/count": jax.device_count()})
        text = Summary.Value(
            tag="devices",
            metadata={"plugin_data": {"plugin_name": "text"}},
            tensor={"dtype": "DT_STRING", "string_val": [devices.encode()]},
        )
        self._write_event(step, [text])

    def _write_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        self._write_event(step, [Summary.Value(tag=t, simple_value=v) for t, v in scalars.items()])

    def _write_event(self, step: int, values: list[Summary.Value]) -> None:
        event = Event(wall_time=time.time(), step=step, summary=Summary(value=values))
        self._writer.write(event.SerializeToString())

    def _write_line(self, step: int, text: str) -> None:
        timestamp = datetime.datetime.now().astimezone().isoformat(timespec="seconds")
        with (self._event.run_path / LOG_FILE).open("a", encoding="utf-8") as file:
            file.write(f"{timestamp} fold={self._event.fold} step={step} {text}\n")
