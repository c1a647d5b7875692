"""The comparison with torchmil's ABMIL. Run this file, with torchmil, to store its outputs."""

import json
from pathlib import Path

import numpy as np

REFERENCE = Path(__file__).parents[1] / "references" / "abmil.json"
WIDTH, EMBEDDING, HIDDEN = 20, 512, 384
# The layer's name here and in torchmil, and its kernel's shape.
LAYERS = (
    ("embed", "feat_ext.0", (WIDTH, EMBEDDING)),
    ("content", "pool.fc1.module", (EMBEDDING, HIDDEN)),
    ("gate", "pool.fc_gated.module", (EMBEDDING, HIDDEN)),
    ("score", "pool.fc2", (HIDDEN, 1)),
    ("logits", "classifier.module", (EMBEDDING, 1)),
)


def create_problem():
    """Each layer's weights, three padded bags and their mask."""
    rng, layers = np.random.RandomState(0), {}
    for name, _, shape in LAYERS:
        layers[name] = {
            "kernel": 3 * rng.randn(*shape) / shape[0] ** 0.5,
            "bias": rng.randn(shape[1]),
        }
    del layers["score"]["bias"]
    return layers, rng.randn(3, 40, WIDTH), np.arange(40) < np.array([[40], [17], [1]])


def compute_torchmil_logits():
    import torch
    from torchmil.models import ABMIL

    layers, bags, mask = create_problem()
    embed = torch.nn.Sequential(torch.nn.Linear(WIDTH, EMBEDDING), torch.nn.ReLU())
    model = ABMIL((WIDTH,), att_dim=HIDDEN, gated=True, feat_ext=embed).double()
    names = {"kernel": "weight", "bias": "bias"}
    model.load_state_dict(
        {
            f"{torch_name}.{names[part]}": torch.tensor(array.T)
            for name, torch_name, _ in LAYERS
            for part, array in layers[name].items()
        }
    )
    return model(torch.tensor(bags), torch.tensor(mask)).tolist()


if __name__ == "__main__":
    REFERENCE.write_text(json.dumps(compute_torchmil_logits()) + "\n")
