"""The features and tiles that `embed` computes, with a tiny transformer."""

import h5py
import numpy as np
import openslide
import pytest
import tifffile
from flax.traverse_util import unflatten_dict
from PIL import Image
from support import parity, slides
from support.accelerator import record_micro_batches
from support.embedding import TINY, draw_section, load_tiny_config, run_embed, write_slide_directory

import bach_jax
from bach_jax.cli.main import main
from bach_jax.config.loading import resolve_settings
from bach_jax.config.setting_rules import convert_lengths_to_pixels
from bach_jax.core.errors import InputError
from bach_jax.features.bag_files import open_bag
from bach_jax.features.encoder import FeatureEncoder
from bach_jax.features.pipeline import Pipeline
from bach_jax.features.types import FoldWeights
from bach_jax.images.tissue_mask import detect_tissue
from bach_jax.models.build import create_classifier
from bach_jax.models.pretrained.load import load_pretrained
from bach_jax.workflows.embed import EmbedOptions


@pytest.fixture
def slide_directory(tmp_path):
    return write_slide_directory(tmp_path / "slides")


def test_features_are_the_class_token_of_the_unchanged_pixels():
    """test_vit compares this model's class token and mean patch token with timm's."""
    settings, pretrained = load_pretrained(resolve_settings(load_tiny_config()))
    pixels, model = parity.create_image(20).astype(np.uint8), create_classifier(settings, 2)
    tokens = model.apply(unflatten_dict(pretrained), np.float32(pixels[:, None]), method="embed")
    bag = bach_jax.embed(pixels[0], load_tiny_config(), mpp=0.5, tile_mpp=0.5)
    np.testing.assert_allclose(bag.features, np.split(tokens, 2, axis=1)[0], atol=1e-5)
    assert bag.coords.tolist() == [[0, 0]]


def test_the_command_writes_the_tiles_that_its_coords_name(slide_directory, tmp_path, monkeypatch):
    monkeypatch.setattr("bach_jax.cli.main.show_progress", lambda: None)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    output_directory, flags = (
        tmp_path / "out",
        [f"--config.{key}={value}" for key, value in TINY.items()],
    )
    tiles = ["--tile-mpp", "0.76", "--tile-size", "48", "--config.crops.exact_tiles=True"]
    assert (
        main(
            [
                "embed",
                str(slide_directory),
                "--config",
                "embed",
                "--out",
                str(output_directory),
                *tiles,
                *flags,
            ]
        )
        == 0
    )
    names = {
        path.relative_to(output_directory).as_posix() for path in output_directory.rglob("*.*")
    }
    assert names == {
        stem + end for stem in ("a", "b", "tumor/c") for end in (".h5", ".mask.jpg")
    } | {"quality.html"}

    with h5py.File(output_directory / "b.h5") as file:
        features, coords, attributes = (
            file["features"][:],
            file["coords"][:],
            {**file["coords"].attrs},
        )
    assert (attributes["patch_size"], attributes["patch_size_level0"], attributes["overlap"]) == (
        48,
        73,
        0,
    )
    with openslide.OpenSlide(slide_directory / "b.svs") as slide:
        regions = [
            slide.read_region(corner, 0, (73, 73)).convert("RGB") for corner in coords.tolist()
        ]
    separate_bags = bach_jax.embed(
        regions, load_tiny_config(), mpp=0.5, tile_mpp=0.76, tile_size=48
    )
    np.testing.assert_allclose(features, [bag.features[0] for bag in separate_bags], atol=1e-5)

    # Tiles do not overlap. They cover the tissue, and each of them holds some.
    covered, is_tissue = np.zeros((1024, 1536), int), (draw_section(1) != slides.GLASS).any(axis=2)
    for x, y in coords:
        covered[y : y + 73, x : x + 73] += 1
        assert is_tissue[y : y + 73, x : x + 73].mean() > 0.1
    assert covered.max() == 1
    assert covered[is_tissue].mean() > 0.9

    in_memory = bach_jax.embed(
        slide_directory / "b.svs",
        load_tiny_config(crops__exact_tiles=True),
        tile_mpp=0.76,
        tile_size=48,
    )
    np.testing.assert_allclose(in_memory.features, features, atol=1e-5)


@pytest.mark.parametrize("windows", ["separate", "dense"])
def test_a_slide_level_config_gives_the_bag_that_training_would(tmp_path, windows):
    lengths = {"crops__fields_um": 43, "crops__window_um": 43, "crops__stride_um": 21.5}
    mil = load_tiny_config("mil", model__windows=windows, **lengths)
    path = slides.write_svs(tmp_path / "a.svs", draw_section(0), mpp="0.4667")
    bag = bach_jax.embed(path, mil)

    settings, pretrained = load_pretrained(convert_lengths_to_pixels(resolve_settings(mil), 0.4667))
    pipeline, mask = Pipeline.from_settings(settings, 2), detect_tissue(path, 0.4667, 0.4667)
    centers = mask.compute_window_centers(pipeline.crops)
    image = mask.create_prepared_image(None, centers, settings.nuclei)._replace(key="")  # unstored
    weights = FoldWeights(unflatten_dict(pretrained), None)
    ((features,),) = FeatureEncoder(pipeline, [weights], is_frozen=True).encode([image])
    np.testing.assert_array_equal(bag.coords + bag.level0_tile_size / 2, centers)
    np.testing.assert_allclose(bag.features, features.values, atol=1e-5)


@pytest.mark.parametrize("windows", ["separate", "dense"])
def test_bad_inputs_are_reported_and_the_others_written(
    slide_directory, tmp_path, windows, monkeypatch
):
    options, changes = EmbedOptions(None, 0.5, 60), {"model__windows": windows}
    expected = [
        open_bag(path).read()
        for path in run_embed([slide_directory], tmp_path / "good", options, **changes)
    ]

    # Corrupt tiles of level 0, most of which are first read during encoding.
    monkeypatch.setattr("bach_jax.images.tissue_mask._STAIN_TILE_COUNT", 1)
    corrupt_path = slides.write_svs(slide_directory / "a2.svs", draw_section(3))
    with tifffile.TiffFile(corrupt_path) as tiff:
        starts = tiff.pages[0].dataoffsets
    with corrupt_path.open("r+b") as file:
        for start in starts:
            file.seek(start)
            file.write(bytes(50))
    slides.write_svs(slide_directory / "glass.svs", np.full((512, 512, 3), slides.GLASS, np.uint8))
    slides.write_svs(slide_directory / "no_scale.svs", draw_section(0), mpp="")
    (slide_directory / "cut.svs").write_bytes((slide_directory / "a.svs").read_bytes()[:9000])
    Image.fromarray(draw_section(0)).save(slide_directory / "roi.png")

    with pytest.raises(InputError, match="6 of the inputs failed, and 3 were") as raised:
        run_embed([slide_directory, tmp_path / "missing.png"], tmp_path / "out", options, **changes)
    for name in ("a2.svs is damaged", "glass.svs", "no_scale", "cut.svs", "roi.png", "missing"):
        assert name in str(raised.value)
    assert (tmp_path / "out/a2.mask.jpg").exists()
    written = sorted((tmp_path / "out").rglob("*.h5"))
    assert [path.stem for path in written] == ["a", "b", "c"]
    for path, features in zip(written, expected, strict=True):
        assert open_bag(path).read().shape == features.shape
        if windows == "separate":  # dense ones depend on the sample of nuclei
            np.testing.assert_allclose(open_bag(path).read(), features, atol=1e-5)


def test_small_images_share_batches(monkeypatch):
    sizes = record_micro_batches(monkeypatch)
    images = np.random.default_rng(0).integers(256, size=(40, 20, 45, 3), dtype=np.uint8)
    bags = bach_jax.embed(images, load_tiny_config(), mpp=0.5, tile_mpp=0.5)
    assert [bag.coords.tolist() for bag in bags] == [[[2, 0], [22, 0]]] * 40
    assert sum(count for count, _ in sizes) == 80
    assert sum(count < size for count, size in sizes) <= 1


def test_stain_is_normalized_only_to_an_explicit_reference(tmp_path):
    image = slides.draw_tissue("cords_smooth")
    faded = (255 * (image / 255) ** 0.6).astype(np.uint8)
    Image.fromarray(image).save(tmp_path / "target.png")

    def measure_difference(**changes):
        bags = bach_jax.embed([image, faded], load_tiny_config(**changes), mpp=0.5, tile_mpp=0.5)
        return np.abs(bags[0].features - bags[1].features).mean()

    assert (
        measure_difference(stain__method="macenko", stain__reference=tmp_path / "target.png")
        < measure_difference() / 2
    )
    with pytest.raises(InputError, match=r"stain\.reference=IMAGE"):
        measure_difference(stain__method="macenko")


def test_second_field_appends_its_features():
    single, double = (
        bach_jax.embed(draw_section(0), load_tiny_config(crops__fields_um=fields), mpp=0.5)
        for fields in ("112", "112,224")
    )
    np.testing.assert_array_equal(double.coords, single.coords)
    np.testing.assert_allclose(np.split(double.features, 2, axis=1)[0], single.features, atol=1e-5)
