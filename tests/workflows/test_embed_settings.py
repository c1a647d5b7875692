"""How `embed` resolves its tiles from a config and its options."""

import pytest
from support import slides
from support.embedding import load_tiny_config

import bach_jax
from bach_jax.core.errors import InputError
from bach_jax.workflows.embed import EmbedOptions
from bach_jax.workflows.embed_settings import resolve_embedding_settings


@pytest.mark.parametrize(
    ("name", "changes", "options", "expected"),
    [
        ("embed", {}, {}, (0.5, 224, 224, "class")),
        ("embed", {"model.weights": "uni2-h"}, {}, (0.5, 256, 256, "class")),
        ("embed", {"model.weights": "virchow2"}, {"tile_mpp": 1}, (1, 224, 224, "mean")),
        ("embed", {"model.weights": "uni", "crops.fields_um": "224"}, {}, (1, 224, 224, "class")),
        ("embed", {"crops.stride_um": "64"}, {"tile_size": 256}, (0.5, 256, 128, "class")),
        ("embed", {"model.backbone": "resnet50", "model.weights": "imagenet"}, {}, (0.5, 224, 224)),
        ("quick", {}, {}, (430 / 224, 224, 224, "mean")),
        ("resnet50", {}, {}, (0.42, 512, 512)),
        ("z_concat", {}, {"tile_size": 512}, (0.42, 512, 512)),
    ],
)
def test_default_tiles_of_each_config(name, changes, options, expected):
    settings, mpp = resolve_embedding_settings(
        bach_jax.load_config(name, changes), EmbedOptions(**options)
    )
    crops = settings.crops
    assert (mpp, crops.window, crops.stride, settings.model.tokens)[: len(expected)] == expected
    assert (crops.fields[-1], settings.stain.method) == (crops.window, "none")
    assert settings.model.windows != "shared"


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {}, "does not state its µm/px"),
        ({}, {"mpp": 0.1}, "under half of one tile"),
        ({}, {"mpp": 50}, "under 8 pixels"),
        ({}, {"mpp": 0.5, "tile_mpp": float("nan")}, "above zero"),
        ({}, {"mpp": 0.5, "tile_size": 0}, "--tile-size"),
        ({}, {"mpp": 0.5, "precision": "half"}, "float32 or bfloat16"),
        ({"model__weights": "none"}, {"mpp": 0.5}, "random weights"),
        ({"split__folds": 3}, {"mpp": 0.5}, "split.folds would have no effect"),
    ],
)
def test_invalid_options_are_reported(changes, options, message):
    with pytest.raises(InputError, match=message):
        bach_jax.embed(slides.draw_tissue("cords_smooth"), load_tiny_config(**changes), **options)


@pytest.mark.parametrize(
    ("weights", "one_field", "two_fields"),
    [
        ("facebook/dinov2-small", "112", "112,224"),
        ("facebook/dinov2-small", "112", "56,112"),
        ("facebook/dinov2-small", "200", "200,400"),
        ("uni2-h", "128", "128,512"),
        ("uni2-h", "128", "64,128"),
    ],
)
def test_second_field_changes_neither_tokens_nor_tiles(weights, one_field, two_fields):
    def describe_tiles(fields):
        overrides = {"model.weights": weights, "crops.fields_um": fields}
        settings, mpp = resolve_embedding_settings(
            bach_jax.load_config("embed", overrides), EmbedOptions()
        )
        return settings.model.tokens, settings.crops.window * mpp, settings.crops.stride * mpp

    assert describe_tiles(two_fields) == pytest.approx(describe_tiles(one_field))
