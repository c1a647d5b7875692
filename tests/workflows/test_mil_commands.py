"""Commands on a multiple-instance run, with a mix of slides, images and feature files."""

import shutil

import h5py
import numpy as np
import pytest
from PIL import Image
from support import slides, vit_parity
from support.common import read_csv

import bach_jax
from bach_jax import InputError
from bach_jax.cohorts.cohort import read_cohort
from bach_jax.features.encoder import FeatureEncoder
from bach_jax.features.types import FeatureInput

pytestmark = pytest.mark.usefixtures("without_page")

TILES = {
    "model.weights": vit_parity.DIRECTORY / "timm",
    "model.windows": "separate",
    "crops.size": 20,
    "crops.fields_um": 64,
    "crops.window_um": 64,
    "crops.stride_um": 64,
}


def write_slide(path, seed):
    return slides.write_svs(path, slides.draw_tissue("nests_smooth", seed))


def embed(inputs, output_directory):
    return bach_jax.embed(inputs, bach_jax.load_config("mil", TILES), output_directory, mpp=0.5)


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory):
    """A run on 8 slides with no patient ids, and their directory."""
    directory = tmp_path_factory.mktemp("bags")
    for seed in range(8):
        write_slide(directory / f"slides/{('clear', 'tumour')[seed % 2]}/s{seed}.svs", seed)
    return train(directory / "slides", directory / "run", TILES), directory / "slides"


def train(root, workdir, overrides):
    quick = {"model.aggregator": "mean", "train.members": 1, "train.epochs": 1}
    split = {"split.by": "image", "split.scheme": "all", "data.root": root}
    return bach_jax.train(bach_jax.load_config("mil", quick | split | overrides), workdir).path


def evaluate_seen_flags(run, data, output_directory, **options):
    table = bach_jax.evaluate(run, data, output_directory, **options).predictions
    return dict(zip(table.file, table.seen, strict=True))


def test_features_of_a_training_slide_count_as_seen(trained_run, tmp_path, caplog):
    run, directory = trained_run
    shutil.copytree(directory, tmp_path / "slides")
    (tmp_path / "slides/clear/s0.svs").rename(tmp_path / "slides/clear/renamed.svs")
    write_slide(tmp_path / "slides/tumour/s1.svs", 100)  # a new slide under an old name
    write_slide(tmp_path / "slides/clear/new.svs", 101)
    paths = embed(tmp_path / "slides", tmp_path / "features")
    is_seen = evaluate_seen_flags(run, tmp_path / "features", tmp_path / "with_source")
    assert [name for name in is_seen if not is_seen[name]] == ["clear/new.h5", "tumour/s1.h5"]

    for path in paths:  # other tools record no source, which leaves only the names
        with h5py.File(path, "r+") as file:
            file.attrs.clear()
    is_seen = evaluate_seen_flags(run, tmp_path / "features", tmp_path / "without_source")
    assert [name for name in is_seen if not is_seen[name]] == ["clear/new.h5", "clear/renamed.h5"]
    assert "7 feature files have the names of training slides" in caplog.text
    is_seen = evaluate_seen_flags(
        run, tmp_path / "features", tmp_path / "new_patients", same_patients=False
    )
    assert not any(is_seen.values())


def test_features_that_were_extracted_again_count_as_seen(trained_run, tmp_path):
    paths = embed(trained_run[1], tmp_path / "features")
    run = train(tmp_path / "features", tmp_path / "run", {})
    for path in paths:
        with h5py.File(path, "r+") as file:
            file["features"][:] *= np.float32(1 + 1e-6)  # as another machine would round them
    paths[0].rename(paths[0].with_stem("renamed"))
    embed(write_slide(tmp_path / "new.svs", 100), tmp_path / "features/clear")
    is_seen = evaluate_seen_flags(run, tmp_path / "features", tmp_path / "out")
    assert [name for name in is_seen if not is_seen[name]] == ["clear/new.h5"]


def test_images_beside_feature_files_are_included(trained_run, tmp_path, caplog):
    directory = tmp_path / "mixed"
    embed(trained_run[1], directory)
    for name in ("s0.jpg", "s2_mask.png", "image.png"):
        Image.fromarray(slides.draw_tissue("cords_smooth")).save(directory / "clear" / name)
    with pytest.raises(InputError, match=r"1 images that have none.*\n  clear/image.png$"):
        read_cohort(directory, uses_bags=True)

    caplog.clear()
    table = bach_jax.predict(trained_run[0], directory, tmp_path / "out")
    assert [name.rpartition("/")[2] for name in table.file[:2]] == ["image.png", "s0.h5"]
    assert len(table) == 9
    assert "clear/s0.jpg" in caplog.text
    assert "clear/s2_mask.png" in caplog.text


def test_pooling_a_patient_encodes_nothing_twice(trained_run, tmp_path, monkeypatch):
    files = [write_slide(tmp_path / f"new/P{i // 2}_{i}.svs", 20 + i) for i in range(3)]
    files.append(tmp_path / "new/P1_3.png")
    Image.fromarray(slides.draw_tissue("cords_smooth")).save(files[-1])
    predictor = bach_jax.load(trained_run[0])
    expected = [predictor.predict_bag(bag)[0].probabilities for bag in (files[:2], files[2:])]
    tiles = [len(prediction.centres) for prediction in predictor.predict(files)]

    encoded, encode_blocks = [], FeatureEncoder.encode_blocks

    def count_tiles(*arguments):
        for block in encode_blocks(*arguments):
            if not isinstance(block.input, FeatureInput):
                encoded.append(len(block.window_indices))
            yield block

    monkeypatch.setattr(FeatureEncoder, "encode_blocks", count_tiles)
    for count in (sum(tiles), tiles[-1]):  # the second command finds its slides finished
        encoded.clear()
        bach_jax.predict(trained_run[0], tmp_path / "new", tmp_path / "out", patient=r"(P\d)_")
        assert sum(encoded) == count
        pooled = [float(row["p_tumour"]) for row in read_csv(tmp_path / "out/patients.csv")]
        assert pooled == pytest.approx([probabilities[1] for probabilities in expected], abs=1e-6)


def test_run_on_slides_refuses_features_of_another_recipe(trained_run, tmp_path):
    run, directory = trained_run
    slide = directory / "clear/s0.svs"
    (matching,) = embed(slide, tmp_path / "matching")
    expected, actual = bach_jax.load(run).predict([slide, matching])
    np.testing.assert_allclose(actual.probabilities, expected.probabilities, atol=1e-4)

    config = bach_jax.load_config("mil", TILES | {"model.windows": "dense"})
    bach_jax.embed(slide, config, tmp_path / "dense/clear")
    for command in (bach_jax.predict, bach_jax.evaluate):
        with pytest.raises(InputError, match=r"s0\.h5 .*model\.windows is dense"):
            command(run, tmp_path / "dense", tmp_path / command.__name__)
