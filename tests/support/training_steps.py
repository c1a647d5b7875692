"""Runs training steps on a fixed batch. As a script, it saves the final variables."""

import functools
import sys
from pathlib import Path
from types import SimpleNamespace

import flax.linen as nn
import flax.serialization
import jax
import numpy as np
import optax

from bach_jax.config.loading import load_config, resolve_settings
from bach_jax.datasets.sampler import Batch
from bach_jax.methods.capacity import plan_batch_partition
from bach_jax.methods.fine_tune import FineTune, compute_loss
from bach_jax.runs.weights import save_variables
from bach_jax.stain.normalize import IDENTITY_COLOR_MAP
from bach_jax.training import TrainState, fit
from bach_jax.workflows.train import load_model


class FixedBatchTrainer:
    """Fine-tunes a config on one batch, whose classes differ in color."""

    def __init__(self, name, overrides, steps=1, class_count=4):
        config = load_config(name, {"train.precision": "float32", **overrides})
        self.settings, pretrained = load_model(resolve_settings(config))
        classes = list(map(str, range(class_count)))
        run = SimpleNamespace(settings=self.settings, classes=classes, samples=[])
        self.method = FineTune(run, None, pretrained)
        self.pipeline = self.method.pipeline
        self.fold = SimpleNamespace(index=0, steps=steps)
        self.variables = self.method.initialize_variables(self.fold)

        count, crops = self.settings.method.batch_size, self.settings.crops
        labels = np.arange(count, dtype=np.int32) % class_count
        shape = (count, len(crops.fields), crops.size, crops.size, 3)
        noise = np.random.default_rng(0).integers(0, 100, shape)
        pixels = (noise + 150 * np.eye(4, 3)[labels][:, None, None, None]).astype(np.uint8)
        self.batch = Batch(pixels, np.stack([IDENTITY_COLOR_MAP] * count), labels)
        self.loss = functools.partial(compute_loss, self.method.task, self.pipeline)

    def create_state(self):
        return self.method.create_state(self.fold, self.variables)

    def fit(self, steps=None, state=None, class_weights=None):
        state = state or self.create_state()
        return fit(
            state,
            jax.tree_util.Partial(self.loss, None, class_weights),
            [self.batch] * (steps or self.fold.steps),
            precision=self.settings.precision,
            partition=plan_batch_partition(self.settings, self.pipeline, bool(state.batch_stats)),
        )


def train_three_steps(batch_size, **overrides):
    sgd = {"train.optimizer": "sgd", "train.learning_rate": "0.01", "train.schedule": "constant"}
    trainer = FixedBatchTrainer(
        "demo", {"train.batch_size": str(batch_size), **sgd, **overrides}, steps=3
    )
    return jax.device_get(trainer.fit()[0].variables)


class PlainFlaxNet(nn.Module):
    """A module of plain Flax layers, which is unaware of the training step."""

    @nn.compact
    def __call__(self, x, *, train):
        x = nn.Conv(8, (3, 3))(x)
        x = nn.relu(nn.BatchNorm(use_running_average=not train, momentum=0.8)(x))
        x = nn.Dropout(0.2, deterministic=not train, broadcast_dims=(1, 2))(x)
        x = nn.Dense(16)(x.mean(axis=(1, 2)))
        x = nn.BatchNorm()(x, use_running_average=not train)
        x = nn.Dropout(0.1)(nn.relu(x), deterministic=not train)
        return nn.Dense(3)(x)


def create_plain_problem(batch_size):
    labels = np.arange(batch_size) % 3
    images = (
        np.random.default_rng(0).normal(size=(batch_size, 6, 6, 3)) + np.eye(3)[labels, None, None]
    )
    images = images.astype(np.float32)
    return PlainFlaxNet().init(jax.random.key(0), images, train=False), {"x": images, "y": labels}


def compute_plain_loss(apply, batch):
    logits = apply(batch["x"])
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"])
    return losses, {"accuracy": logits.argmax(axis=1) == batch["y"]}


def train_plain_net(batch_size, partition=None):
    variables, batch = create_plain_problem(batch_size)
    tx = optax.chain(optax.clip_by_global_norm(1), optax.sgd(optax.linear_schedule(0.1, 0, 8), 0.9))
    state = TrainState.create(PlainFlaxNet().apply, variables, tx)
    return jax.device_get(
        fit(state, compute_plain_loss, [batch] * 5, partition=partition)[0].variables
    )


if __name__ == "__main__":
    device_count, batch_size, output_directory = (
        int(sys.argv[1]),
        int(sys.argv[2]),
        Path(sys.argv[3]),
    )
    assert jax.device_count() == device_count
    save_variables(output_directory / "demo", train_three_steps(batch_size))
    (output_directory / "plain").write_bytes(
        flax.serialization.to_bytes(train_plain_net(batch_size))
    )
