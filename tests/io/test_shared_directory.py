import pytest

from bach_jax.io.shared_directory import remove_abandoned_directories, write_atomically


@pytest.mark.parametrize(("has_locks", "expected_attempts"), [(True, 1), (False, 2)])
def test_cleanup_does_not_fail_a_live_writer(tmp_path, monkeypatch, has_locks, expected_attempts):
    if not has_locks:  # as between hosts on Lustre with localflock
        monkeypatch.setattr("fcntl.flock", lambda *_: None)
    attempts = []

    def write(path):
        path.write_text("complete")
        if not attempts:
            remove_abandoned_directories(tmp_path)
        attempts.append(path)

    write_atomically(tmp_path / "a.h5", write)
    assert len(attempts) == expected_attempts
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a.h5", "complete")]
