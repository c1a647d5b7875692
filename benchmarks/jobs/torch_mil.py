"""Gated attention in torchmil, with bach-jax's network, optimizer, batches and files."""

from pathlib import Path

import h5py
import numpy as np
import pandas as pd

from benchmarks.measurement import Timing, time_call

_BATCH_SIZE, _MAX_BAG_SIZE = 4, 2048


def time_training(table: Path, epoch_count: int, is_tuned: bool) -> Timing:
    """`is_tuned` adds bfloat16 and a fused optimizer. The time includes imports, as bach-jax's."""
    return time_call(lambda: _train(table, epoch_count, is_tuned))


def _train(table: Path, epoch_count: int, is_tuned: bool) -> None:
    import torch
    from torchmil.models import ABMIL

    rows, rng = pd.read_csv(table), np.random.default_rng(0)

    def read_bag(index: int) -> torch.Tensor:
        with h5py.File(table.parent / f"{rows.slide_id[index]}.h5") as file:
            features = file["features"][()]
        return torch.from_numpy(features[rng.permutation(len(features))[:_MAX_BAG_SIZE]])

    width = read_bag(0).shape[1]
    layers = torch.nn.Linear(width, 512), torch.nn.ReLU(), torch.nn.Dropout(0.25)
    model = ABMIL((width,), att_dim=384, gated=True, feat_ext=torch.nn.Sequential(*layers))
    optimizer = torch.optim.AdamW(model.parameters(), 5e-4, fused=is_tuned)
    for _ in range(epoch_count):
        for indices in rng.permutation(len(rows)).reshape(-1, _BATCH_SIZE):
            labels = torch.tensor((rows.label[indices] == "positive").to_numpy())
            with torch.autocast("cpu", torch.bfloat16, enabled=is_tuned):
                _, losses = model.compute_loss(labels, torch.stack(list(map(read_bag, indices))))
            optimizer.zero_grad()
            sum(losses.values()).backward()
            optimizer.step()
