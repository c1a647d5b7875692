"""Checkpoints are named trees, and one that fails to restore is never deleted."""

import errno
from contextlib import closing

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

from bach_jax.core.errors import InputError
from bach_jax.training.checkpoints import Checkpoints
from bach_jax.training.history import History
from bach_jax.training.state import TrainState


def create_state(step, layer="layer1.0"):
    variables = {"params": {layer: {"kernel": np.full(3, step, np.float32)}}}
    state = TrainState.create(print, variables, optax.adamw(1.0), average_from=step)
    return state.replace(step=np.int32(step))


def save_steps(checkpoints, steps):
    for step in steps:
        history = History()
        for _ in range(step):
            history.add_step({"loss": 1.0})
        checkpoints.save(create_state(step), history)


@pytest.fixture
def directory(tmp_path):
    with closing(Checkpoints(tmp_path / "checkpoints", 0)) as checkpoints:
        save_steps(checkpoints, [1, 2, 3])
    assert sorted(path.name for path in tmp_path.glob("checkpoints/*")) == ["2", "3"]
    return tmp_path / "checkpoints"


def restore_step(directory):
    with closing(Checkpoints(directory, 0)) as checkpoints:
        return int(checkpoints.restore(create_state(0))[0].step)


def assert_restores(directory, expected):
    with closing(Checkpoints(directory, 0)) as checkpoints:
        actual, _ = checkpoints.restore(create_state(0).replace(tx=expected.tx))
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def test_orbax_alone_reads_the_arrays_by_name(directory):
    assert_restores(directory, create_state(3))
    tree = ocp.StandardCheckpointer().restore(directory / "3/state_tree")
    assert tree["params"]["layer1.0"]["kernel"].tolist() == [3, 3, 3]
    assert tree["opt_state"][0]["mu"]["layer1.0"]["kernel"].shape == (3,)


def test_a_checkpoint_does_not_restore_into_variables_with_other_names(directory):
    with (
        closing(Checkpoints(directory, 0)) as checkpoints,
        pytest.raises(InputError, match="Cannot restore"),
    ):
        checkpoints.restore(create_state(0, layer="renamed"))


def test_a_format_4_list_of_unnamed_arrays_restores(tmp_path):
    state = create_state(2)
    moments = [np.array(0, np.int32), np.zeros(3, np.float32), np.zeros(3, np.float32)]
    kernel, step = np.full(3, 2, np.float32), np.array(2, np.int32)
    items = ocp.args.Composite(
        train_state=ocp.args.StandardSave(
            [step, kernel, *moments, np.asarray(state.key), kernel, step]
        ),
        history=ocp.args.JsonSave(History({"loss": [2.0, 1.0]}).to_json()),
    )
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(2, args=items)
    assert_restores(tmp_path, state)


def fail_next_read(monkeypatch, error):
    def raise_once(*_):
        monkeypatch.undo()
        raise error

    monkeypatch.setattr(Checkpoints, "_read_item", raise_once)


@pytest.mark.parametrize("error", [MemoryError(), OSError(errno.ESTALE, "Stale file handle")])
def test_a_system_error_stops_the_run_and_a_retry_resumes(directory, monkeypatch, error):
    fail_next_read(monkeypatch, error)
    with pytest.raises(InputError, match=f"checkpoints/3 .{type(error).__name__}"):
        restore_step(directory)
    assert restore_step(directory) == 3


def test_an_error_in_every_checkpoint_stops_the_run(directory, monkeypatch):
    monkeypatch.setattr(History, "from_json", None)
    with pytest.raises(InputError, match=r"Cannot restore.*TypeError"):
        restore_step(directory)
    monkeypatch.undo()
    assert restore_step(directory) == 3


def test_any_other_error_moves_the_checkpoint_aside_intact(directory, tmp_path, monkeypatch):
    fail_next_read(monkeypatch, ValueError("unknown"))
    with closing(Checkpoints(directory, 0)) as checkpoints:
        assert checkpoints.restore(create_state(0))[0].step == 2
        save_steps(checkpoints, [3, 4, 5])
    assert restore_step(directory) == 5
    (moved,) = tmp_path.glob("unreadable_checkpoints/3-*")
    (tmp_path / "recovered").mkdir()
    moved.rename(tmp_path / "recovered/3")
    assert restore_step(tmp_path / "recovered") == 3
