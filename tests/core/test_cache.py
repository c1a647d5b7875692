"""Permissions, eviction and clearing of the disk cache, and locks without flock."""

import errno
import gc
import logging
import os
import stat
import subprocess
import sys
import time
from pathlib import Path

import filelock
import numpy as np
import pytest
from support import generated_images, slides

import bach_jax
from bach_jax.cohorts import synthetic
from bach_jax.core import locks
from bach_jax.core.cache.compiled import remove_truncated_executables
from bach_jax.core.cache.entries import CacheEntry, get_download_path
from bach_jax.core.cache.eviction import evict_items, get_size_limit
from bach_jax.core.download import download_file
from bach_jax.core.errors import InputError
from bach_jax.core.files import compute_short_hash, lock_directory
from bach_jax.datasets.roi_cache import RoiCache
from bach_jax.io.image_files import ImageFile
from bach_jax.workflows.cache import manage_cache

DENSE_RUN = Path(__file__).parents[1] / "references/run_format_4"
HASH = compute_short_hash("any")
EXECUTABLE = f"jit_step-{HASH * 4}-cache"


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("BACH_JAX_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def write_file(path, size=100, age_days=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(bytes(size))
    for modified_path in (path, path.parent):
        os.utime(modified_path, (0, time.time() - age_days * 24 * 3600))
    return path


def write_cached_array(root, section, key, **options):
    return write_file(root / section / compute_short_hash(key) / f"{HASH}.npy", **options)


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def list_data_files(root):
    return {p for p in root.rglob("*") if p.is_file() and ".bach-jax-pins" not in p.parts}


def test_a_new_cache_is_private(root):
    entry = CacheEntry(f"features/{HASH}")
    assert [get_mode(path) for path in (root, entry.path.parent, entry.path)] == [0o700] * 3


def test_a_world_readable_cache_becomes_private_when_any_entry_is_opened(root):
    shard = write_file(root / f"prepared/{HASH}/{HASH}/18a2/photos/3.0.0/metadata.json")
    write_file(root / f"prepared/{HASH}.lock")
    write_file(root / "compiled" / EXECUTABLE)
    for path in (root, *root.rglob("*/")):
        path.chmod(0o755)
    CacheEntry(f"maps/{HASH}")
    assert {get_mode(path) for path in (root, root / "compiled", *shard.parents[4:6])} == {0o700}
    manage_cache(clear=True)
    assert not list_data_files(root)


def test_clear_deletes_everything_that_the_package_wrote(root, tmp_path, server, monkeypatch):
    image_path = generated_images.save_image(
        tmp_path / "images/a.png", generated_images.draw_image(0)
    )
    RoiCache([ImageFile(image_path)], image_path.parent)
    synthetic.write_cohort(CacheEntry(f"synthetic-{HASH}").path, patients_per_class=1)
    server.files["/net-0123abcd.pth"] = b"weights"
    url = f"{server.url}/net-0123abcd.pth"
    monkeypatch.setattr("bach_jax.core.cache.entries._process_entries", process_entries := {})
    download_file(url, get_download_path("weights", url), "md5", "", "")
    process_entries.clear()
    gc.collect()
    manage_cache(clear=True)
    assert not list_data_files(root)


def test_the_users_files_in_the_cache_directory_are_never_touched(root, tmp_path):
    names = ["notes.txt", "features/slide.h5", "features/uni/a.npy", "maps/a.png", "compiled/a.out"]
    names += ["weights/resnet18-f37072fd.pth", "downloads/ICIAR2018_BACH_Challenge.zip"]
    names += [f"features/{HASH}/notes.txt", "prepared/a/1.png", "synthetic-data/synthetic.csv"]
    user_files = {write_file(root / name, age_days=100) for name in names}
    outside_file = write_file(tmp_path / f"outside/whole-{HASH}")
    (root / f"prepared/{HASH}").mkdir()
    (root / f"prepared/{HASH}/18a2").symlink_to(outside_file.parent)
    directories = [root / name for name in ("", "features", "maps", "compiled", "weights")]
    for directory in directories:
        directory.chmod(0o755)
    cached_file = write_cached_array(root, "features", 1)

    manage_cache(clear=False)
    assert get_mode(cached_file.parent) == 0o700
    manage_cache(clear=True)
    assert list_data_files(root) == user_files and outside_file.exists()
    assert {get_mode(directory) for directory in directories} == {0o755}


def test_eviction_is_least_recently_used_across_sections_with_downloads_last(root):
    write_file(root / "weights/net-0123abcd.pth.lock", size=0)
    paths = [
        write_cached_array(root, "features", 1, age_days=4),
        write_cached_array(root, "maps", 1, age_days=3),
        write_file(root / "compiled" / EXECUTABLE, age_days=2),
        write_file(
            root / "maps" / compute_short_hash(1) / f"{compute_short_hash(2)}.npy", age_days=1
        ),
        write_file(root / "weights/net-0123abcd.pth", age_days=400),
    ]
    for evicted_count in range(6):
        evict_items(root, 500 - 100 * evicted_count)
        assert [path for path in paths if path.exists()] == paths[evicted_count:]


def test_an_entry_expires_unless_it_is_opened(root):
    unused, used = (write_cached_array(root, "features", key, age_days=31) for key in (1, 2))
    CacheEntry(f"features/{compute_short_hash(2)}")
    evict_items(root, get_size_limit())
    assert not unused.parent.exists() and used.exists()


def test_the_limit_holds_during_writes_but_spares_pinned_entries(root, monkeypatch):
    monkeypatch.setenv("BACH_JAX_CACHE_GB", "1e-7")
    pinned, unpinned = (write_cached_array(root, "features", key, size=200) for key in (1, 2))
    entry = CacheEntry(f"features/{compute_short_hash(1)}")
    entry.record_write(200)
    assert pinned.exists() and not unpinned.exists()


def test_pinned_maps_are_evicted_only_when_they_alone_exceed_the_limit(root):
    write_cached_array(root, "features", 1, size=1000)
    directory = root / "maps" / compute_short_hash(1)
    paths = [
        write_file(directory / f"{compute_short_hash(age)}.npy", age_days=age) for age in range(3)
    ]
    _entries = [
        CacheEntry(f"{section}/{compute_short_hash(1)}") for section in ("features", "maps")
    ]
    for kept_count in (3, 2):
        evict_items(root, 100 * kept_count)
        assert [path for path in paths if path.exists()] == paths[:kept_count]


def start_process(code):
    """Return once `code` has run. The process exits when its stdin is closed."""
    command = [sys.executable, "-c", f"{code}\nprint(flush=True)\nimport sys; sys.stdin.read()"]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert process.stdout.readline()
    return process


PIN_CODE = f"""
from bach_jax.core.cache.entries import CacheEntry
entry = CacheEntry("features/{compute_short_hash(1)}")
"""


def test_the_command_keeps_what_another_process_uses_until_that_is_killed(root):
    def run_command(*options):
        command = [sys.executable, "-m", "bach_jax", "cache", *options]
        return " ".join(subprocess.check_output(command, text=True).split())

    pinned = write_cached_array(root, "features", 1, size=2_000_000)
    write_file(root / "compiled" / EXECUTABLE, size=1_000_000)
    with start_process(PIN_CODE) as process:
        assert f"{root} features 2.0 MB compiled code 1.0 MB total 3.0 MB" in run_command()
        assert "Deleted 1.0 MB. Kept, because a running command uses it" in run_command("--clear")
        assert pinned.exists()
        process.kill()
    manage_cache(clear=True)
    assert not pinned.exists()


def test_a_process_restores_the_limit_when_it_exits(root, monkeypatch):
    monkeypatch.setenv("BACH_JAX_CACHE_GB", "1e-7")
    with start_process(PIN_CODE):
        path = write_cached_array(root, "features", 1, size=200)
    assert not path.exists()


@pytest.mark.parametrize("text", ["50GB", "-1", "nan"])
def test_an_invalid_limit_is_named(monkeypatch, text):
    monkeypatch.setenv("BACH_JAX_CACHE_GB", text)
    with pytest.raises(InputError, match=f"BACH_JAX_CACHE_GB .* not '{text}'"):
        get_size_limit()


def test_prediction_continues_when_the_cache_is_full(root, tmp_path, monkeypatch, caplog):
    def write_until_full(file, _):
        file.write(b"\x93NUMPY")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def predict_slide():
        return bach_jax.load(DENSE_RUN, run_mpp=0.5).predict(slide).windows

    monkeypatch.setattr(logging.getLogger("bach_jax"), "propagate", True)
    slide = slides.write_svs(tmp_path / "a.svs", slides.draw_section()[:512, :768])
    with monkeypatch.context() as patch, caplog.at_level("INFO", "bach_jax"):
        patch.setattr(np, "save", write_until_full)
        actual = predict_slide()
    assert caplog.text.count(f"Cannot write the cache in {root}") == 1
    assert not list_data_files(root)
    np.testing.assert_array_equal(actual, predict_slide())
    assert list_data_files(root)
    manage_cache(clear=True)
    assert not list_data_files(root)


def test_truncated_executables_are_removed(tmp_path):
    from jax._src.compilation_cache import compress_executable

    frame = compress_executable(np.random.default_rng(0).bytes(999))
    remove_truncated_executables(tmp_path)
    for name, content in {"a": frame, "b": frame[:500], "c": b"", "d": bytes(99)}.items():
        (tmp_path / (name + EXECUTABLE)).write_bytes(content)
    remove_truncated_executables(tmp_path)
    assert [path.name for path in tmp_path.glob("*-cache")] == ["a" + EXECUTABLE]


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK])
def without_flock(request, monkeypatch):
    def fail_flock(*_):
        raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr("fcntl.flock", fail_flock)
    monkeypatch.setattr(locks, "_LEASE_SECONDS", 1.0)


def test_without_flock_a_live_holder_excludes_others_and_a_dead_node_does_not(
    tmp_path, without_flock
):
    lease_path = tmp_path / ".lock.lease"
    with lock_directory(tmp_path, "--workdir"):
        record = lease_path.read_text()
        with pytest.raises(filelock.Timeout):
            locks.acquire_lock(tmp_path / ".lock", blocking=False)
    assert os.uname().nodename in record
    lease_path.write_text(record.replace(os.uname().nodename, "another-node"))
    with lock_directory(tmp_path, "--workdir"):
        assert "another-node" not in lease_path.read_text()


def test_without_flock_a_pin_still_protects_its_entry(root, without_flock):
    path = write_cached_array(root, "features", 1)
    entry = CacheEntry(f"features/{compute_short_hash(1)}")
    evict_items(root, 0)
    assert path.exists()
    del entry
    evict_items(root, 0)
    assert not path.exists()
