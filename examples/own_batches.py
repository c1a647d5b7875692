"""Uses a config's model and the training step on custom batches, without a run directory."""

from collections.abc import Callable, Iterator

import jax
import numpy as np
import optax
from jax import Array

import bach_jax
from bach_jax.cohorts import synthetic
from bach_jax.training import TrainState, fit

Batch = dict[str, np.ndarray]


def generate_batches(count: int, seed: int) -> Iterator[Batch]:
    """Yields tiles of synthetic tissue, whose nuclei are smooth (0) or speckled (1)."""
    rng = np.random.default_rng(seed)
    images = [synthetic.draw(name, rng) for name in ("nests_smooth", "nests_speckled") * 4]
    for _ in range(count):
        indices, corners = rng.integers(8, size=32), rng.integers(300, size=(32, 2))
        tiles = [
            images[i][y : y + 32, x : x + 32] for i, (y, x) in zip(indices, corners, strict=True)
        ]
        yield {"images": np.stack(tiles)[:, None], "labels": indices % 2}


def loss_fn(apply: Callable, batch: Batch) -> tuple[Array, dict[str, Array]]:
    """Returns the loss and other metrics, each with one value per example."""
    logits = apply(batch["images"]).logits
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"])
    return losses, {"accuracy": logits.argmax(axis=1) == batch["labels"]}


def main() -> None:
    config = bach_jax.load_config("demo", {"crops.fields": 32, "model.fusion": "none"})
    model = bach_jax.create_model(config, classes=2)
    variables = model.init(jax.random.key(0), np.zeros((1, 1, 32, 32, 3)))

    optimizer = optax.adamw(optax.cosine_decay_schedule(0.005, 200))
    state = TrainState.create(model.apply, variables, optimizer)
    state, history = fit(state, loss_fn, generate_batches(200, seed=0))
    print(
        f"The loss fell from {history.metrics['loss'][0]:.2f} to {history.metrics['loss'][-1]:.2f}"
    )

    test_batch = next(generate_batches(1, seed=1))
    predictions = model.apply(state.variables, test_batch["images"]).logits.argmax(axis=1)
    print(f"Accuracy {np.mean(predictions == test_batch['labels']):.2f}, on tiles of other images")


if __name__ == "__main__":
    main()
