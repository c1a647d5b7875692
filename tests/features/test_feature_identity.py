"""Which feature files may be mixed, and which are duplicates of each other."""

import dataclasses
import json

import h5py
import numpy as np
import pytest
from PIL import Image
from support import generated_images, slides, vit_parity

import bach_jax
from bach_jax import InputError
from bach_jax.cohorts.cohort import read_cohort
from bach_jax.datasets.duplicates import find_duplicates
from bach_jax.features.bag_dataset import BagDataset, open_bags
from bach_jax.features.bag_files import open_bag
from bach_jax.features.recipe import RunRecipe
from bach_jax.images.crops import CropGeometry

pytestmark = pytest.mark.usefixtures("without_page")

ENCODER = {"model.weights": vit_parity.DIRECTORY / "timm", "crops.size": 20}
LENGTHS = {"crops.fields_um": 64, "crops.window_um": 64, "crops.stride_um": 64}
GRID = np.stack(np.divmod(np.arange(24), 6), axis=1)


def draw_features(seed):
    return np.random.default_rng(seed).standard_normal((24, 16), np.float32)


def write_features(path, features, spacing=256, tiling=None, **attributes):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.update(features=features, coords=GRID * spacing)
        file["coords"].attrs.update(tiling or {})
        file.attrs.update(attributes)
    return path


def embed_images(inputs, output_directory, overrides=None):
    config = bach_jax.load_config("mil", ENCODER | LENGTHS | (overrides or {}))
    return bach_jax.embed(inputs, config, output_directory, mpp=0.5)


def train_run(root, workdir, overrides=None):
    quick = {"model.aggregator": "mean", "train.members": 1, "train.epochs": 1}
    split = {"split.by": "image", "split.scheme": "all", "data.root": root}
    return bach_jax.train(bach_jax.load_config("mil", quick | split | (overrides or {})), workdir)


def load_dataset(root):
    cohort = read_cohort(root, uses_bags=True)
    files, _ = open_bags([sample.source.path for sample in cohort.samples])
    return BagDataset(cohort, CropGeometry((8,), 8, "random", 8, 8, 0.3), files)


def find_duplicate_names(root):
    dataset = load_dataset(root)
    names = [sample.source.path.stem for sample in dataset.cohort.samples]
    return {(names[first], names[second]) for first, second in find_duplicates(dataset)}


def test_embedded_copies_are_found_and_blank_images_are_not_copies(tmp_path):
    for seed, transpose in enumerate(Image.Transpose):
        path = generated_images.save_image(
            tmp_path / f"images/a/{seed}.png", generated_images.draw_image(seed, 200, 260)
        )
        copy = Image.open(path).resize((234, 180)).transpose(transpose)
        copy.save(path.with_name(f"{seed}_copy.jpg"), quality=85)
    for name in ("a/blank1.png", "b/blank2.png"):
        generated_images.save_image(
            tmp_path / "images" / name, np.full((200, 200, 3), 244, np.uint8)
        )
    paths = embed_images(tmp_path / "images", tmp_path / "features")
    expected = {(f"{seed}", f"{seed}_copy") for seed in range(7)}
    assert find_duplicate_names(tmp_path / "features") == expected

    for path in paths:  # 0.4.0 wrote no detail hash
        with h5py.File(path, "r+") as file:
            del file.attrs["image_detail"]
    (tmp_path / "features/b/blank2.h5").unlink()
    assert find_duplicate_names(tmp_path / "features") == expected


def test_slides_with_the_same_shape_and_other_tissue_are_not_copies(tmp_path):
    for seed in range(4):
        slides.write_svs(
            tmp_path / f"slides/{'ab'[seed % 2]}/{seed}.svs", slides.draw_section(seed=seed)
        )
    embed_images(tmp_path / "slides", tmp_path / "features")
    assert find_duplicate_names(tmp_path / "features") == set()


def test_other_tools_copies_are_grouped_in_training_and_seen_in_evaluation(tmp_path):
    for seed in range(8):
        write_features(tmp_path / f"old/{'ab'[seed % 2]}/s{seed}.h5", draw_features(seed))
    write_features(tmp_path / "old/a/same.h5", draw_features(0))
    write_features(tmp_path / "old/b/rounded.h5", draw_features(1)[::-1].astype("f2"))
    assert find_duplicate_names(tmp_path / "old") == {("s0", "same"), ("rounded", "s1")}

    run = train_run(tmp_path / "old", tmp_path / "run")
    write_features(tmp_path / "new/a/x.h5", draw_features(2)[::-1].astype("f2"))
    write_features(tmp_path / "new/b/y.h5", draw_features(100))
    table = bach_jax.evaluate(run.path, tmp_path / "new", tmp_path / "out").predictions
    assert list(map(bool, table.seen)) == [True, False]


def test_file_on_another_scale_than_the_cohort_is_reported(tmp_path):
    for seed in range(4):
        write_features(tmp_path / f"a/{seed}.h5", draw_features(seed) * (1 if seed else 3000))
    with pytest.raises(InputError, match=r"0\.h5 has features with a root mean square"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    ("describe", "other_size", "is_accepted"),
    [
        (lambda size: {"tiling": {"patch_size": size, "target_magnification": 20}}, 224, False),
        (lambda size: {"tiling": {"patch_size": size}}, 224, False),
        (lambda size: {"tile_size_um": 256.0, "tile_size_px": size}, 224, False),
        (lambda size: {"spacing": size}, 224, False),
        (lambda size: {"spacing": size}, 448, False),
        (lambda size: {"spacing": size}, 512, True),  # a 40× scan
        (lambda size: {"spacing": size}, 550, True),  # 128 µm at 0.2325 µm/px
    ],
)
def test_tile_sizes_do_not_mix(tmp_path, describe, other_size, is_accepted):
    paths = [
        write_features(tmp_path / f"{index}.h5", draw_features(index), **describe(size))
        for index, size in enumerate((256, 256, other_size))
    ]
    if is_accepted:
        assert len(open_bags(paths)[0]) == 3
    else:
        with pytest.raises(InputError, match=r"2\.h5 has tiles of"):
            open_bags(paths)


def test_stamp_extractor_is_one_encoder_with_and_without_its_hash(tmp_path):
    def write_with_extractor(name):
        return write_features(tmp_path / f"{name}.h5", draw_features(0), extractor=name)

    names = ("ctranspath", "ctranspath-0a1b2c3d", "ctranspath-ffee0011")
    files, kind = open_bags(list(map(write_with_extractor, names)))
    assert kind.encoder == "ctranspath"
    kind._replace(encoder=names[1]).check_file(files[1], "the run's")  # as 0.4.0 recorded it
    with pytest.raises(InputError, match="from the encoder chief-ctranspath"):
        kind.check_file(open_bag(write_with_extractor("chief-ctranspath-0a1b2c3d")), "the run's")


@pytest.fixture(scope="module")
def image_run(tmp_path_factory):
    """The recipe of a run that normalizes stain, its settings, and one of its images."""
    directory = tmp_path_factory.mktemp("recipe")
    generated_images.write_images(
        directory / "images", [f"{'ab'[i % 2]}/{i}.png" for i in range(8)], size=200
    )
    image = directory / "images/a/0.png"
    stain = {"stain.method": "reinhard", "stain.reference": image}
    overrides = ENCODER | LENGTHS | stain | {"data.mpp": 0.47}
    predictor = bach_jax.load(train_run(directory / "images", directory / "run", overrides).path)
    recipe = RunRecipe.from_weights(predictor.settings, predictor.mpp, predictor.folds[0].weights)
    return recipe, stain, image


def test_run_on_images_accepts_its_own_recipe(image_run, tmp_path):
    recipe, stain, image = image_run
    file = open_bag(embed_images(image, tmp_path, stain)[0])
    recipe.check_file(file)
    released_attributes = {"recipe": file.attributes["recipe"]}  # 0.4.0 wrote no weights hash
    recipe.check_file(dataclasses.replace(file, attributes=released_attributes))
    recipe.check_file(open_bag(write_features(tmp_path / "other_tool.h5", draw_features(0))))
    with pytest.raises(InputError, match=r"crops\.fields is 128 px, and the run's is 136"):
        dataclasses.replace(recipe, mpp=None).check_file(file)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.windows": "separate"}, "model.windows is separate, and the run's is dense"),
        ({"model.blocks": "1"}, r"model.blocks is \[1\]"),
        (
            {"model.weights": vit_parity.DIRECTORY / "dinov2"},
            r"model.weights \(dinov2\) has other values",
        ),
        ({"crops.stride_um": 32}, "crops.stride is 32 µm, and the run's is 64"),
        ({"crops.fields_um": 60, "crops.window_um": 60}, "crops.fields is 60 µm"),
        ({"stain.method": "macenko"}, "stain.method is macenko"),
        ({"stain.reference": None}, "stain.reference is another image"),
    ],
)
def test_run_on_images_refuses_another_recipe(image_run, tmp_path, overrides, message):
    recipe, stain, image = image_run
    if "stain.reference" in overrides:
        overrides = {
            "stain.reference": generated_images.save_image(
                tmp_path / "r.png", slides.draw_section()
            )
        }
    (path,) = embed_images(image, tmp_path / "features", stain | overrides)
    with pytest.raises(InputError, match=message):
        recipe.check_file(open_bag(path))


def test_recipe_has_the_text_that_released_runs_hashed(tmp_path):
    (path,) = embed_images(
        generated_images.save_image(tmp_path / "a.png", generated_images.draw_image(0, 200, 200)),
        tmp_path / "out",
    )
    recipe = json.loads(open_bag(path).attributes["recipe"])
    assert list(recipe) == [
        *("encoder", "--tile-mpp", "--tile-size", "--precision", "crops.stride", "crops.fields"),
        *("model.backbone", "model.fusion", "model.blocks", "model.tokens", "model.windows"),
        *("model.orientations", "crops.size", "stain.method", "stain.reference"),
        *("weights", "architecture"),
    ]
    assert recipe["architecture"] == "29a3532db018e615"  # as 0.4.0 wrote it
