"""Trains `conv3_concat` from random weights, and PyTorch's AlexNet on the same batches.

python -m experiments.loss_curve DATA    # DATA contains bach/<Class>/ images

PyTorch gets the initial weights of `bach_jax.train`, and each step's recolored crops, labels and
dropout masks. Training amplifies rounding errors, so the losses diverge. --control shows how much,
with a second PyTorch run whose initial weights are perturbed.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

import bach_jax
from benchmarks import inputs
from benchmarks.jobs.jax_training import copy_torch_tensors, create_input_recorder, train_until
from benchmarks.measurement import (
    Timing,
    create_parser,
    open_workdir,
    print_header,
    print_row,
    run_job,
)

_PERTURBATION = 1e-6  # relative to each weight: about the float32 rounding error of one layer


def record_jax_losses(overrides: Mapping[str, Any]) -> Timing:
    losses = []

    def is_done(_: Any, metrics: dict[str, Any]) -> bool:
        losses.append(float(metrics["loss"]))
        return len(losses) == overrides["train.steps"]

    train_until(bach_jax.load_config("conv3_concat", overrides), is_done)
    return Timing(0, np.array(losses))


def record_torch_losses(overrides: Mapping[str, Any], perturbation: float) -> Timing:
    import torch  # only in this job's process

    from benchmarks.jobs import torch_cnn

    config, rng, losses = (
        bach_jax.load_config("conv3_concat", overrides),
        np.random.default_rng(0),
        [],
    )
    record_inputs, model = create_input_recorder(config), torch_cnn.create_model("conv3_concat")
    forward = torch_cnn.create_forward(model, "tuned", overrides["train.precision"] == "bfloat16")
    learning_rate = overrides["train.learning_rate"]
    optimizer = torch.optim.SGD(model.parameters(), learning_rate, momentum=0.9, fused=True)

    def run_step(state: Any, batch: Any) -> None:
        if not losses:
            tensors = copy_torch_tensors(state.variables)
            for tensor in tensors.values():
                tensor *= 1 + perturbation * rng.standard_normal(tensor.shape, np.float32)
            torch_cnn.load_weights(model, tensors)
        losses.append(torch_cnn.backpropagate(model, forward, *record_inputs(state, batch)))
        optimizer.step()

    step_count = overrides["train.steps"]
    train_until(config, lambda *_: len(losses) == step_count, run_step, skips_updates=True)
    return Timing(0, np.array(losses))


def print_curves(reference: np.ndarray, curves: Mapping[str, np.ndarray], interval: int) -> None:
    print(f"\nMean losses, and mean absolute differences from PyTorch. Chance is {np.log(4):.4f}.")
    print_header("Steps", "PyTorch", *(cell for name in curves for cell in (name, "Difference")))
    step_count = len(reference)
    ranges = [
        (start, min(start + interval, step_count)) for start in range(0, step_count, interval)
    ]
    for start, stop in dict.fromkeys([(0, 1), *ranges]):
        cells = [f"{start + 1} to {stop}", f"{reference[start:stop].mean():.4f}"]
        for curve in curves.values():
            difference = np.abs(curve - reference)[start:stop].mean()
            cells += [f"{curve[start:stop].mean():.4f}", f"{difference:.2g}"]
        print_row(*cells)
    for name, curve in curves.items():
        print(f"\nCorrelation of {name} with PyTorch: {np.corrcoef(curve, reference)[0, 1]:.3f}")


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--images", type=int, default=15, help="per class")
    parser.add_argument("--batch-size", type=int, default=60)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--interval", type=int, default=25, help="steps per row of the table")
    parser.add_argument("--precision", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--control", action="store_true")
    arguments = parser.parse_args()
    images = inputs.list_bach_images(arguments.data)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU
    with open_workdir() as workdir:
        overrides = {
            "data.root": inputs.copy_small_cohort(images, workdir, arguments.images),
            "split.scheme": "all",
            "split.by": "image",
            "model.weights": "none",
            "train.learning_rate": 0.01,  # the paper's, for random initial weights
            "train.batch_size": arguments.batch_size,
            "train.steps": arguments.steps,
            "train.precision": arguments.precision,
            "train.crops_on": "host",
        }
        torch_job = "experiments.loss_curve.record_torch_losses", overrides
        if (reference := run_job(*torch_job, 0.0)).output is None:
            raise SystemExit(reference.note)
        curves = {"bach-jax": run_job("experiments.loss_curve.record_jax_losses", overrides).output}
        if arguments.control:
            curves["perturbed PyTorch"] = run_job(*torch_job, _PERTURBATION).output
    print_curves(reference.output, curves, arguments.interval)


if __name__ == "__main__":
    main()
