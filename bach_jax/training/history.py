"""Training curves, which are stored with the checkpoints and with a fold's weights."""

import dataclasses
from collections.abc import Mapping
from typing import Any

_CHECK_PREFIX = "check_"


@dataclasses.dataclass
class History:
    metrics: dict[str, list[float]] = dataclasses.field(default_factory=dict)  # for each step
    evaluation_steps: list[int] = dataclasses.field(default_factory=list)
    # Held-out metrics at `evaluation_steps`. They select no model. None is a value that an
    # earlier release did not compute.
    evaluations: dict[str, list[float | None]] = dataclasses.field(default_factory=dict)
    # (step, examples per second since the previous entry)
    throughput: list[tuple[int, float]] = dataclasses.field(default_factory=list)
    seconds: float = 0.0

    @property
    def step_count(self) -> int:
        return len(self.metrics.get("loss", ()))

    def add_step(self, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self.metrics.setdefault(name, []).append(value)

    def add_evaluation(self, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self.evaluations.setdefault(name, [None] * len(self.evaluation_steps)).append(value)
        self.evaluation_steps.append(self.step_count)

    def to_json(self) -> dict[str, Any]:
        checks = {"steps": self.evaluation_steps, "accuracy": [], **self.evaluations}
        return {
            **self.metrics,
            **{_CHECK_PREFIX + name: curve for name, curve in checks.items()},
            "throughput": self.throughput,
            "seconds": self.seconds,
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> History:
        curves = dict(stored)
        steps, seconds = curves.pop("check_steps"), curves.pop("seconds")
        throughput = [(step, rate) for step, rate in curves.pop("throughput", [])]
        evaluations = {
            name.removeprefix(_CHECK_PREFIX): curve
            for name, curve in curves.items()
            if name.startswith(_CHECK_PREFIX) and curve
        }
        metrics = {name: c for name, c in curves.items() if not name.startswith(_CHECK_PREFIX)}
        return cls(metrics, steps, evaluations, throughput, seconds)
