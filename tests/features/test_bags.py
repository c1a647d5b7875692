"""Feature files, written here as each tool writes them."""

import os
import pickle
import tracemalloc
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest

from bach_jax.core.errors import InputError
from bach_jax.features.bag_files import check_bag, open_bag, summarize_bag
from bach_jax.features.bags import Bag, write_bag

LEGACY_MAGIC = 0x1950A86A20F9469CFC6C  # starts a file in torch's legacy format
REFERENCES = Path(__file__).parents[1] / "references"
FEATURES = np.random.default_rng(0).normal(size=(300, 24)).astype(np.float16).astype(np.float32)
COORDS = np.stack(np.divmod(np.arange(300), 20), axis=1) * 512


def write_hdf5(path, attributes=None, **arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)
        file.attrs.update(attributes or {})
    return path


def write_in_batches(path, features=FEATURES, coords=COORDS):
    """As CLAM and TRIDENT do: a chunk for each row, with those of the two arrays interleaved."""
    with h5py.File(path, "w") as file:
        for name, array in (("features", features), ("coords", coords)):
            row = array.shape[1]
            file.create_dataset(name, (0, row), array.dtype, maxshape=(None, row), chunks=(1, row))
        for start in range(0, len(features), 64):
            for name, array in (("features", features), ("coords", coords)):
                batch = array[start : start + 64]
                file[name].resize(start + len(batch), axis=0)
                file[name][start:] = batch
    return path


def test_written_bag_has_the_trident_layout(tmp_path):
    bag = Bag(FEATURES, COORDS, 512, 0.25, 256, 0.5, 0, (9000, 12000), "uni")
    write_bag(tmp_path / "a.h5", bag, "a", {"note": "text"})
    with h5py.File(tmp_path / "a.h5") as file:
        assert (file["features"].dtype, file["coords"].dtype) == (np.float32, np.int64)
        assert dict(file["features"].attrs) == {"name": "a", "encoder": "uni"}
        assert dict(file["coords"].attrs).items() >= {
            *{"patch_size": 256, "patch_size_level0": 512, "overlap": 0, "name": "a"}.items(),
            *{"level0_magnification": 40, "target_magnification": 20}.items(),
            *{"level0_width": 9000, "level0_height": 12000}.items(),
        }
    bag = pickle.loads(pickle.dumps(open_bag(tmp_path / "a.h5")))
    assert (bag.tiles, bag.width, bag.encoder) == (300, 24, "uni")
    assert (bag.tile_microns, bag.tile_size, bag.attributes) == (128, 512, {"note": "text"})
    np.testing.assert_array_equal(bag.read(), FEATURES)
    np.testing.assert_array_equal(bag.coords(), COORDS)


def test_metadata_of_each_tool_is_read(tmp_path):
    # Two pieces of tissue, on misaligned grids.
    pieces = np.where(np.arange(300)[:, None] < 140, COORDS, np.add(COORDS, (37, 0)))
    clam = open_bag(write_in_batches(tmp_path / "clam.h5", coords=pieces))
    assert (clam.encoder, clam.tile_microns, clam.tile_size) == ("", None, 512)

    with h5py.File(write_in_batches(tmp_path / "trident.h5"), "a") as file:
        file["features"].attrs["encoder"] = "uni_v1"
        file["coords"].attrs.update(patch_size=256, patch_size_level0=1024, target_magnification=10)
    trident = open_bag(tmp_path / "trident.h5")
    assert (trident.encoder, trident.tile_microns, trident.tile_size) == ("uni_v1", 256, 1024)
    assert not trident.coords_in_microns

    for size in ("tile_size_um", "tile_size"):
        attributes = {"extractor": np.bytes_("ctranspath"), "unit": "um", size: 256.0}
        stamp = open_bag(
            write_hdf5(tmp_path / "stamp.h5", attributes, feats=FEATURES, coords=COORDS / 2)
        )
        assert (stamp.encoder, stamp.tile_microns, stamp.tile_size) == ("ctranspath", 256, 256)
        assert stamp.coords_in_microns

    bare = open_bag(write_hdf5(tmp_path / "bare.h5", features=FEATURES))
    assert (bare.coords(), bare.tile_size) == (None, None)


STORAGES = [
    {},
    {"dtype": "f2"},
    {"dtype": ">f8"},
    {"chunks": (1, 24)},
    {"chunks": (7, 24), "dtype": "f2"},
    {"chunks": (16, 5)},
    {"chunks": (1, 24), "compression": "gzip"},
    {"chunks": (64, 8), "compression": "lzf", "shuffle": True, "fletcher32": True},
]


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("options", [{}, {"libver": "latest"}, {"userblock_size": 512}])
def test_any_rows_are_read_from_any_storage(tmp_path, storage, options):
    with h5py.File(tmp_path / "a.h5", "w", **options) as file:
        file.create_dataset("features", data=FEATURES, **storage)
    bag, rng = open_bag(tmp_path / "a.h5"), np.random.default_rng(0)
    for count in (0, 1, 40, 400):
        rows = rng.integers(300, size=count)
        values = bag.read(rows)
        assert values.dtype == np.float32
        np.testing.assert_array_equal(values, FEATURES[rows])
    assert check_bag(bag) == check_bag(open_bag(write_in_batches(tmp_path / "b.h5")))
    assert check_bag(bag) != check_bag(
        open_bag(write_hdf5(tmp_path / "c.h5", features=FEATURES[::-1]))
    )


@pytest.mark.parametrize("name", ["zip", "legacy", "bfloat16", "half_view"])
def test_tensor_saved_by_torch_is_read(name):
    bag = open_bag(REFERENCES / "bags" / f"{name}.pt")
    expected = (np.arange(40).reshape(8, 5) - 7) / 4
    np.testing.assert_array_equal(bag.read(), expected)
    np.testing.assert_array_equal(bag.read(np.array([1, 7])), expected[[1, 7]])
    assert bag.coords() is None
    assert check_bag(bag) == check_bag(open_bag(REFERENCES / "bags" / "zip.pt"))


def get_error_message(path):
    with pytest.raises(InputError, match=path.name) as raised:
        check_bag(open_bag(path))
    return str(raised.value)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"coords": COORDS}, "no features"),
        ({"weights": FEATURES}, "no array called features or feats"),
        ({"features": FEATURES[0]}, "slide encoder"),
        ({"features": FEATURES.reshape(2, 150, 24)}, "[2, 150, 24]"),
        ({"features": np.empty(0, "f4"), "coords": COORDS[:0]}, "no tiles"),
        ({"features": FEATURES[None, :0]}, "no tiles"),
        ({"features": FEATURES[:0], "coords": COORDS[:0]}, "no tiles"),
        ({"features": FEATURES, "coords": COORDS[1:]}, "300 tiles"),
        ({"features": FEATURES, "coords": COORDS * np.nan}, "coords"),
        ({"features": COORDS}, "int64"),
        ({"features": FEATURES * 0}, "only zeros"),
        ({"features": np.where(np.arange(300)[:, None] == 17, np.nan, FEATURES)}, "tile 17"),
        ({"features": FEATURES.astype(float) * 1e300}, "infinite"),
        ({"features/inner": FEATURES}, "not an array"),
    ],
)
def test_invalid_contents_are_reported(tmp_path, arrays, message):
    assert message in get_error_message(write_hdf5(tmp_path / "bad.h5", **arrays))


def test_corrupt_file_is_reported(tmp_path):
    assert "does not exist" in get_error_message(tmp_path / "missing.h5")
    assert "not one tensor" in get_error_message(
        copy_prefix(REFERENCES / "zip.pth", tmp_path / "weights.pt")
    )
    tensors = [REFERENCES / "bags" / name for name in ("zip.pt", "legacy.pt")]
    for complete_path in [write_in_batches(tmp_path / "complete.h5"), *tensors]:
        for size in np.linspace(0, complete_path.stat().st_size - 1, 12).astype(int):
            get_error_message(
                copy_prefix(complete_path, tmp_path / f"truncated{complete_path.suffix}", size)
            )

    flipped = tmp_path / "flipped.pt"
    flipped.write_bytes(tensors[0].read_bytes().replace(np.float32(8).tobytes(), b"\1\0\0A"))
    assert "checksum" in get_error_message(flipped)

    for chunks in (None, (1, 24)):
        with h5py.File(tmp_path / "unfinished.h5", "w") as file:
            features = file.create_dataset("features", (10**7, 24), "f4", chunks=chunks)
            if chunks:
                features[:300] = FEATURES
        assert "never written" in get_error_message(tmp_path / "unfinished.h5")


def copy_prefix(source, path, size=None):
    path.write_bytes(source.read_bytes()[:size])
    return path


def test_replaced_file_is_not_read_at_its_old_offsets(tmp_path):
    bag = open_bag(write_in_batches(tmp_path / "a.h5"))
    bag.read()
    write_hdf5(tmp_path / "a.h5", features=FEATURES)
    with pytest.raises(InputError, match="changed"):
        bag.read()


@pytest.mark.parametrize("name", ["features", "coords"])
@pytest.mark.parametrize("kind", ["external link", "soft link", "storage", "virtual"])
def test_no_other_file_is_read(tmp_path, name, kind):
    arrays = {"features": FEATURES, "coords": COORDS}
    other, array = write_hdf5(tmp_path / "other.h5", **arrays), arrays.pop(name)
    with h5py.File(write_hdf5(tmp_path / "a.h5", **arrays), "a") as file:
        if kind == "external link":
            file[name] = h5py.ExternalLink(other, name)
        elif kind == "soft link":
            file["away"] = h5py.ExternalLink(other, "/")
            file[name] = h5py.SoftLink(f"/away/{name}")
        elif kind == "storage":
            file.create_dataset(name, data=array, external=tmp_path / "raw")
        else:
            layout = h5py.VirtualLayout(array.shape, array.dtype)
            layout[:] = h5py.VirtualSource(other, name, array.shape)
            file.create_virtual_dataset(name, layout)
    assert "links are not followed" in get_error_message(tmp_path / "a.h5")


@pytest.mark.parametrize("shape", [(1, 300, 24), (300, 1, 24), (300, 24, 1, 1), (1, 1, 300, 24)])
@pytest.mark.parametrize("storage", ["contiguous", "rows", "gzip"])
def test_axes_of_length_one_are_ignored(tmp_path, shape, storage):
    options = {
        "contiguous": {},
        "rows": {"chunks": tuple(7 if length == 300 else length for length in shape)},
        "gzip": {"compression": "gzip"},
    }
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("features", data=FEATURES.reshape(shape), **options[storage])
        file["coords"] = COORDS[None]
    bag, rows = open_bag(tmp_path / "a.h5"), np.array([299, 0, 8, 8])
    np.testing.assert_array_equal(bag.read(rows), FEATURES[rows])
    np.testing.assert_array_equal(bag.coords(), COORDS)
    assert check_bag(bag) == check_bag(open_bag(write_hdf5(tmp_path / "b.h5", features=FEATURES)))


def save_like_torch(path, value, protocol=2, is_zip=True):
    """`torch.save` writes an object that holds no tensor as a plain pickle."""
    if is_zip:
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("bag/data.pkl", pickle.dumps(value, protocol))
    else:
        objects = (LEGACY_MAGIC, 1001, {"little_endian": True}, value, [])
        path.write_bytes(b"".join(pickle.dumps(item, protocol) for item in objects))
    return path


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("is_zip", [True, False])
def test_numpy_array_in_a_pt_file_is_read(tmp_path, protocol, is_zip, monkeypatch):
    monkeypatch.setattr("bach_jax.io.stored_arrays.MAX_BLOCK_VALUES", 1001)
    monkeypatch.setattr("bach_jax.features.bag_files.MAX_BLOCK_VALUES", 1001)
    arrays = [FEATURES, FEATURES[None], FEATURES[:1], np.asfortranarray(FEATURES)]
    for array in [*arrays, FEATURES.astype("f2"), FEATURES.astype(">f8")]:
        bag = open_bag(save_like_torch(tmp_path / "a.pt", array, protocol, is_zip))
        expected = array.reshape(-1, 24)
        rows = np.random.default_rng(0).integers(len(expected), size=9)
        np.testing.assert_array_equal(bag.read(), expected)
        np.testing.assert_array_equal(bag.read(rows), expected[rows])
    for array, message in ((FEATURES[:0], "no tiles"), (COORDS, "int64")):
        assert message in get_error_message(
            save_like_torch(tmp_path / "b.pt", array, protocol, is_zip)
        )


def test_code_in_a_pickled_array_is_not_run(tmp_path):
    class MakeDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    get_error_message(save_like_torch(tmp_path / "a.pt", np.array([[MakeDirectory()]])))
    assert not (tmp_path / "created").exists()


def test_truncated_pickled_array_is_reported(tmp_path):
    complete_path = save_like_torch(tmp_path / "complete.pt", FEATURES, is_zip=False)
    for size in np.linspace(1, complete_path.stat().st_size - 20, 20).astype(int):
        assert "damaged" in get_error_message(
            copy_prefix(complete_path, tmp_path / "truncated.pt", size)
        )


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_file_that_the_process_holds_open_is_read(tmp_path, mode):
    with h5py.File(write_in_batches(tmp_path / "a.h5"), mode) as open_file:
        np.testing.assert_array_equal(open_bag(tmp_path / "a.h5").read(), open_file["features"])


@pytest.mark.parametrize(
    ("index", "value"),
    [
        (17, 65504),
        (17, -1000),
        (17, np.finfo("f4").max),
        ((17, 3), -65504),
        ((17, 3), 1e6),
        (slice(17, 100), 5000),
        (slice(17, None), 65504),
        (slice(17, None), 1e30),
    ],
)
def test_overflowed_tile_is_reported(tmp_path, index, value):
    features = FEATURES.copy()
    features[index] = value
    assert "tile 17 " in get_error_message(write_hdf5(tmp_path / "a.h5", features=features))


def test_heavy_tailed_features_are_accepted(tmp_path):
    rng = np.random.default_rng(0)
    dense = rng.normal(size=(400, 384))
    sparse = np.maximum(dense - 3, 0) * 50  # most tiles are all zeros
    mostly_background = np.abs(dense) * np.where(np.arange(400) < 390, 1e-4, 5)[:, None]
    outlier_channel, outlier_tokens = dense.copy(), dense.copy()
    outlier_channel[:, 7] += 8000
    outlier_tokens[::50] *= 10
    outlier_tokens[::50, 7] = 1000
    for features in (sparse, mostly_background, outlier_channel, outlier_tokens, dense * 1e5):
        assert check_bag(open_bag(write_hdf5(tmp_path / "a.h5", features=features)))


def test_rounded_hash_ignores_tile_order_and_float16_rounding(tmp_path):
    def compute_hash(features):
        return summarize_bag(
            open_bag(write_hdf5(tmp_path / "a.h5", features=features))
        ).rounded_hash

    rng = np.random.default_rng(0)
    features = rng.normal(size=(300, 64)).astype("f4")
    assert compute_hash(features) == compute_hash(rng.permutation(features).astype("f2"))
    assert compute_hash(features) != compute_hash(features[1:])
    assert compute_hash(features[:150] * 1e-9) != compute_hash(features[150:] * 1e-9)


@pytest.mark.parametrize("storage", ["float16", "one_chunk", "pickle"])
def test_reading_needs_no_temporary_of_the_file_size(tmp_path, storage, monkeypatch):
    for module in ("io.stored_arrays", "features.bag_files"):
        monkeypatch.setattr(f"bach_jax.{module}.MAX_BLOCK_VALUES", 2**16)
    features = np.random.default_rng(0).standard_normal((8000, 512), np.float32)
    if storage == "pickle":
        path = save_like_torch(tmp_path / "a.pt", features)
    else:
        options = {"dtype": "f2"} if storage == "float16" else {"chunks": (8000, 256)}
        with h5py.File(path := tmp_path / "a.h5", "w") as file:
            file.create_dataset("features", data=features, **options)
    tracemalloc.start()
    try:
        check_bag(bag := open_bag(path))
        check_peak = tracemalloc.get_traced_memory()[1]
        bag.read()
        read_peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert check_peak < 0.25 * features.nbytes
    assert read_peak < 1.25 * features.nbytes
