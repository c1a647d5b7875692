"""The comparison with torch.optim. Run this file, with torch, to store its outputs."""

import json
from pathlib import Path

import numpy as np

REFERENCE = Path(__file__).parents[1] / "references" / "optimizers.json"
NAMES = ("sgd", "nesterov", "adamw")
RATE, DECAY, STEPS = 0.05, 0.2, 6


def create_problem():
    """A linear classifier's first kernel and bias, its inputs and their labels."""
    rng = np.random.RandomState(0)
    return rng.randn(5, 3), rng.randn(3), rng.randn(8, 5), np.arange(8) % 3


def run_torch_steps(name):
    """Return the final kernel and bias. Only the kernel has weight decay."""
    import torch

    kernel, bias, inputs, labels = map(torch.tensor, create_problem())
    groups = [
        {"params": [kernel.requires_grad_()], "weight_decay": DECAY},
        {"params": [bias.requires_grad_()], "weight_decay": 0},
    ]
    if name == "adamw":
        optimizer = torch.optim.AdamW(groups, RATE)
    else:
        optimizer = torch.optim.SGD(groups, RATE, momentum=0.9, nesterov=name == "nesterov")
    for _ in range(STEPS):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(inputs @ kernel + bias, labels).backward()
        optimizer.step()
    return {"kernel": kernel.tolist(), "bias": bias.tolist()}


if __name__ == "__main__":
    REFERENCE.write_text(json.dumps({name: run_torch_steps(name) for name in NAMES}) + "\n")
