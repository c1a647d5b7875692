import functools
import json
import os
import subprocess
import sys

import flax.linen as nn
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import optimizer_parity, training_steps

from bach_jax.config.settings import Settings
from bach_jax.ops.convolution import convolve
from bach_jax.ops.precision import Precision
from bach_jax.runs.weights import load_variables
from bach_jax.training import TrainState, fit
from bach_jax.training.invariance import use_batch_invariant_layers
from bach_jax.training.micro_batches import run_train_step
from bach_jax.training.optimizers import create_optimizer, create_schedule
from bach_jax.training.partition import BatchPartition
from bach_jax.training.state import replicate

train_in_this_process = functools.cache(training_steps.train_three_steps)


def assert_trees_close(actual, reference):
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5), actual, reference
    )


@pytest.mark.parametrize(("devices", "batch_size"), [(2, 10), (4, 10), (8, 60)])
def test_the_device_count_does_not_change_the_result(tmp_path, devices, batch_size):
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    command = [sys.executable, training_steps.__file__, str(devices), str(batch_size), tmp_path]
    subprocess.run(command, env=environment, check=True)
    reference = load_variables(tmp_path / "demo")
    assert np.abs(reference["batch_stats"]["encoder"]["bn1"]["mean"]).max() > 0.01
    assert_trees_close(train_in_this_process(batch_size), reference)

    plain = flax.serialization.msgpack_restore((tmp_path / "plain").read_bytes())
    assert np.abs(plain["batch_stats"]["BatchNorm_1"]["mean"]).max() > 0.001
    assert_trees_close(training_steps.train_plain_net(batch_size), plain)


def test_the_micro_batch_does_not_change_the_result():
    assert_trees_close(
        training_steps.train_three_steps(10, **{"train.micro_batch": "4"}),
        train_in_this_process(10),
    )
    partition = BatchPartition.create(10, True, 1, max_micro_batch_size=4)
    assert_trees_close(
        training_steps.train_plain_net(10, partition), training_steps.train_plain_net(10)
    )


def test_bfloat16_steps_stay_close_to_float32():
    rounded = training_steps.train_three_steps(10, **{"train.precision": "bfloat16"})
    differences = jax.tree.map(lambda a, b: np.abs(a - b).max(), rounded, train_in_this_process(10))
    assert 0 < max(jax.tree.leaves(differences)) < 2**-8


@pytest.mark.parametrize(
    "tx",
    [
        optax.adam(optax.cosine_decay_schedule(0.03, 60)),
        optax.lion(0.01),
        optax.adafactor(0.05),
        optax.MultiSteps(optax.adam(0.05), 2),
        optax.chain(
            optax.adam(optax.linear_schedule(0.03, 0, 60)), optax.contrib.reduce_on_plateau()
        ),
    ],
)
def test_a_module_of_plain_flax_layers_learns_with_any_optimizer(tx):
    variables, batch = training_steps.create_plain_problem(12)
    state = TrainState.create(training_steps.PlainFlaxNet().apply, variables, tx)
    trained, history = fit(state, training_steps.compute_plain_loss, (batch for _ in range(60)))
    assert np.mean(history.metrics["loss"][-10:]) < history.metrics["loss"][0] / 2
    logits = training_steps.PlainFlaxNet().apply(trained.variables, batch["x"], train=False)
    assert (logits.argmax(axis=1) == batch["y"]).all()
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves(state.params))


class Linear(nn.Module):
    @nn.compact
    def __call__(self, x, *, train):
        return nn.Dense(3)(x.reshape(len(x), -1))


def test_fit_equals_a_plain_optax_loop():
    """The learning rate is applied once, and batches may differ in size."""
    _, full_batch = training_steps.create_plain_problem(12)
    batches = [jax.tree.map(lambda x, n=n: x[:n], full_batch) for n in (12, 5, 12)]
    variables = Linear().init(jax.random.key(0), full_batch["x"], train=False)
    tx = optax.adamw(optax.exponential_decay(0.1, 1, 0.5))

    def compute_mean_loss(params, batch):
        apply = functools.partial(Linear().apply, {"params": params}, train=True)
        return training_steps.compute_plain_loss(apply, batch)[0].mean()

    params, opt_state = variables["params"], tx.init(variables["params"])
    for batch in batches:
        with jax.default_matmul_precision("highest"):  # a GPU's default is TensorFloat-32
            gradients = jax.grad(compute_mean_loss)(params, batch)
        updates, opt_state = tx.update(gradients, opt_state, params)
        params = optax.apply_updates(params, updates)
    state, _ = fit(
        TrainState.create(Linear().apply, variables, tx), training_steps.compute_plain_loss, batches
    )
    assert_trees_close(state.params, params)


def test_a_loss_that_takes_the_mean_itself_is_refused():
    variables, batch = training_steps.create_plain_problem(4)
    state = TrainState.create(training_steps.PlainFlaxNet().apply, variables, optax.sgd(0.1))
    with pytest.raises(ValueError, match="one value for each example"):
        fit(state, lambda apply, batch: (apply(batch["x"]).mean(), {}), [batch])


def test_an_examples_dropout_depends_on_its_own_key_alone():
    class Twice(nn.Module):
        @nn.compact
        def __call__(self, x):
            dropout = nn.Dropout(0.5, deterministic=False)
            return dropout(x), dropout(x)

    def apply_dropout(keys):
        with use_batch_invariant_layers(keys, jnp.ones(len(keys)), ()):
            return Twice().apply({}, jnp.ones((3 * len(keys), 1000)))

    keys = jax.random.split(jax.random.key(0), 4)
    first, second = apply_dropout(keys)
    np.testing.assert_array_equal(first[6:], apply_dropout(keys[2:])[0])
    assert set(np.unique(first)) == {0, 2}
    assert abs(first.mean() - 1) < 0.05
    assert (first != second).any()


def test_each_group_is_normalized_like_a_separate_flax_batch():
    norm, x = nn.BatchNorm(False), np.random.default_rng(0).normal(2, 3, (8, 5, 3)).astype("f")
    variables = jax.tree.map(lambda a: a + np.arange(3), norm.init(jax.random.key(0), x))
    with use_batch_invariant_layers(jax.random.split(jax.random.key(0), 8), jnp.ones(2) / 2, ()):
        actual, _ = norm.apply(variables, x, mutable="batch_stats")
    reference = [norm.apply(variables, group, mutable="batch_stats")[0] for group in (x[:4], x[4:])]
    np.testing.assert_allclose(actual, np.concatenate(reference), atol=1e-5)


def test_batch_norm_updates_as_torch_does_and_the_state_is_donated():
    trainer = training_steps.FixedBatchTrainer(
        "demo", {"train.batch_size": "4", "train.optimizer": "sgd"}
    )
    spec, batch = trainer.pipeline.model.encoder.spec, trainer.batch
    x = (batch.crops.reshape(-1, 32, 32, 3).clip(1) / 255 - spec.mean) / spec.std
    kernel = trainer.variables["params"]["encoder"]["conv1"]["kernel"]
    maps = convolve(x.astype(np.float32), kernel, 2, (1, 1), Precision())
    maps = np.asarray(maps, float).reshape(-1, 16)

    state = replicate(trainer.create_state())
    loss_fn = jax.tree_util.Partial(trainer.loss, None, None)
    partition, precision = BatchPartition.create(4, True, 1, 4), Precision.for_hardware("float32")
    after, _ = run_train_step(state, loss_fn, batch, partition, precision)
    statistics = after.batch_stats["encoder"]["bn1"]
    np.testing.assert_allclose(statistics["mean"], 0.1 * maps.mean(axis=0), atol=1e-6)
    np.testing.assert_allclose(statistics["var"], 0.9 + 0.1 * maps.var(axis=0, ddof=1), rtol=2e-6)
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(state.params))


def test_frozen_statistics_are_used_and_kept():
    trainer = training_steps.FixedBatchTrainer(
        "demo", {"train.batch_size": "4", "model.batch_norm": "frozen"}
    )
    trainer.variables["batch_stats"]["encoder"]["bn2"]["mean"] += 0.1
    state, history = trainer.fit(2)
    assert_trees_close(state.variables["batch_stats"], trainer.variables["batch_stats"])
    images = trainer.pipeline.recolor(trainer.batch.crops, trainer.batch.color_maps)
    logits = trainer.pipeline.model.apply(trainer.variables, images).logits
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, trainer.batch.labels).mean()
    assert history.metrics["loss"][0] == pytest.approx(float(loss), rel=1e-5)


@pytest.mark.parametrize("name", optimizer_parity.NAMES)
def test_steps_with_weight_decay_equal_torchs(name):
    kernel, bias, inputs, labels = optimizer_parity.create_problem()
    train = {"optimizer": name, "weight_decay": optimizer_parity.DECAY}
    train["learning_rate"] = optimizer_parity.RATE
    settings = Settings.from_flat({f"train.{key}": value for key, value in train.items()})
    variables = {"params": {"Dense_0": {"kernel": np.float32(kernel), "bias": np.float32(bias)}}}
    state = TrainState.create(Linear().apply, variables, create_optimizer(settings, 1))
    batches = [{"x": inputs, "y": labels}] * optimizer_parity.STEPS
    params = fit(state, training_steps.compute_plain_loss, batches)[0].params["Dense_0"]
    for key, reference in json.loads(optimizer_parity.REFERENCE.read_text())[name].items():
        np.testing.assert_allclose(params[key], reference, atol=1e-5)


def test_the_cosine_schedule_warms_up_and_decays():
    rates = np.array(create_schedule("cosine", 2.0, 100)(np.arange(100)))
    assert rates[[0, 9, 55]] == pytest.approx((0.2, 2, 1))
    assert 0 < rates[-1] < 0.01
    assert [float(create_schedule("cosine", 2.0, steps)(0)) for steps in (1, 9, 10)] == [2, 2, 2]
