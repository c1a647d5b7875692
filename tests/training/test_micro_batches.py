"""Batch partitions and gradient accumulation, on CPU devices that mock an accelerator."""

import functools
from types import SimpleNamespace

import jax
import numpy as np
import optax
import pytest
from jax._src.array import ArrayImpl
from support import training_steps
from support.accelerator import mock_accelerator

from bach_jax.ops.precision import Precision
from bach_jax.training import TrainState, fit, hosts, memory, micro_batches
from bach_jax.training.partition import MAX_PADDING_FRACTION, BatchPartition
from bach_jax.training.state import replicate

LOSS_FN = jax.tree_util.Partial(training_steps.compute_plain_loss)
assert_close = functools.partial(np.testing.assert_allclose, atol=1e-6)


def create_state_and_batch(batch_size):
    variables, batch = training_steps.create_plain_problem(batch_size)
    return TrainState.create(training_steps.PlainFlaxNet().apply, variables, optax.sgd(0.1)), batch


def generate_partition_arguments():
    """Return rows of batch_size, has_batch_norm, device_count and max_micro_batch_size."""
    return np.random.default_rng(0).integers([1, 0, 1, 1], [130, 2, 10, 40], (300, 4)).tolist()


def test_partitions_count_each_example_once_and_never_split_a_group():
    for batch_size, has_batch_norm, device_count, max_size in generate_partition_arguments():
        partition = BatchPartition.create(batch_size, has_batch_norm, device_count, max_size)
        indices, mask = partition.assign_examples()
        assert sorted(indices[mask]) == list(range(batch_size))
        assert partition.micro_batch_size % partition.group_size == 0
        assert partition.micro_batch_size <= max(max_size, partition.group_size)
        if device_count == 1 and not has_batch_norm:
            assert indices.size <= (1 + MAX_PADDING_FRACTION) * batch_size


def test_a_devices_examples_do_not_depend_on_the_micro_batch_size():
    for arguments in generate_partition_arguments():
        partition = BatchPartition.create(*arguments)
        actual, _ = partition.assign_examples()
        expected, _ = partition.limit_micro_batch_size(200).assign_examples()
        for device in range(partition.device_count):
            assert set(actual[:, device].flat) == set(expected[:, device].flat)


def test_a_batch_that_fits_needs_no_accumulator_and_gives_the_accumulated_result(monkeypatch):
    state, batch = create_state_and_batch(12)
    expected, _ = fit(state, LOSS_FN, [batch] * 3, partition=BatchPartition.create(12, True, 1, 4))
    monkeypatch.delattr(micro_batches, "_create_zeros")
    on_cpu, _ = fit(state, LOSS_FN, [batch] * 3)
    mock_accelerator(monkeypatch)
    monkeypatch.delattr(micro_batches, "_accumulate_gradients")
    in_one_program, _ = fit(state, LOSS_FN, [batch] * 3)
    for actual in (on_cpu, in_one_program):
        jax.tree.map(assert_close, actual.variables, expected.variables)


def test_less_device_memory_gives_more_micro_batches_and_the_same_result(monkeypatch):
    mock_accelerator(monkeypatch)
    state, batch = create_state_and_batch(48)
    requested = BatchPartition.create(48, True, 1, 48)

    def get_working_memory(partition):
        arguments = replicate(state), LOSS_FN, batch, partition, Precision()
        return memory.get_working_memory(micro_batches.lower_micro_batch(*arguments).compile())

    def fit_partition():
        arguments = replicate(state), LOSS_FN, batch, Precision()
        return micro_batches.fit_partition_to_memory(requested, *arguments)

    assert fit_partition() == requested
    expected, _ = fit(state, LOSS_FN, [batch])
    budget = 0.4 * get_working_memory(requested)
    monkeypatch.setattr(memory, "get_device_memory_budget", lambda: budget)
    partition = fit_partition()
    assert partition.micro_batch_count == 3
    assert get_working_memory(partition) <= budget

    partitions, run_train_step = [], micro_batches.run_train_step

    def record_partition(state, loss_fn, batch, partition, precision):
        partitions.append(partition)
        return run_train_step(state, loss_fn, batch, partition, precision)

    monkeypatch.setattr(micro_batches, "run_train_step", record_partition)
    actual, _ = fit(state, LOSS_FN, [batch])
    assert partitions == [partition]
    jax.tree.map(assert_close, actual.params, expected.params)


@pytest.mark.parametrize(
    ("compiler_limit", "other_host_limit", "expected_count"), [(12, 48, 4), (48, 16, 3)]
)
def test_a_compiler_or_another_host_that_lacks_memory_shrinks_the_micro_batches(
    monkeypatch, compiler_limit, other_host_limit, expected_count
):
    def mock_lower(state, loss_fn, batch, partition, precision):
        if partition.micro_batch_size > compiler_limit:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Ran out of memory in hbm")
        return SimpleNamespace(compile=lambda: SimpleNamespace(memory_analysis=lambda: None))

    monkeypatch.setattr(micro_batches, "lower_micro_batch", mock_lower)
    monkeypatch.setattr(hosts, "reduce_min", lambda value: min(value, other_host_limit))
    requested = BatchPartition.create(48, True, 1, 48)
    partition = micro_batches.fit_partition_to_memory(requested, None, None, None, Precision())
    assert partition.micro_batch_count == expected_count


def test_the_loop_queues_several_steps_before_it_waits_for_an_accelerator(monkeypatch):
    """A CPU ignores `jax.transfer_guard`, so this records the reads of the arrays themselves."""
    mock_accelerator(monkeypatch)
    (state, batch), events = create_state_and_batch(48), []
    value_property = ArrayImpl._value

    def record_read(array):
        events.append("wait")
        return value_property.fget(array)

    def generate_batches():
        events.clear()
        yield from [batch] * 8
        assert not events

    monkeypatch.setattr(ArrayImpl, "_value", property(record_read))
    monkeypatch.setattr("jax.block_until_ready", lambda _: events.append("wait"))
    _, history = fit(state, LOSS_FN, generate_batches())
    assert events and history.step_count == 8
