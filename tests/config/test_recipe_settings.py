"""The built-in recipes, and how they adapt when a user changes one setting."""

import pytest
from support import parity
from support.common import copy_run_with_changes

import bach_jax
from bach_jax.config.loading import resolve_settings
from bach_jax.features.pipeline import Pipeline
from bach_jax.methods.mil import Mil
from bach_jax.models.build import resolve_blocks
from bach_jax.models.fusions import ConvConcat
from bach_jax.runs.resume import restore_stored_settings
from bach_jax.runs.run import Run


def resolve_config(name, overrides=None):
    return resolve_settings(bach_jax.load_config(name, overrides))


@pytest.mark.parametrize(
    ("name", "weights", "blocks"),
    [
        ("quick", "facebook/dinov2-small", (5, 8, 12)),
        ("best", "facebook/dinov2-base", (4, 6, 8, 10)),
        ("mil", "facebook/dinov2-small", ()),
    ],
)
def test_each_recipe_has_its_encoder_and_blocks(name, weights, blocks):
    model = resolve_config(name).model
    assert (model.weights, model.blocks, model.windows) == (weights, blocks, "dense")


@pytest.mark.parametrize(
    ("overrides", "depth", "expected"),
    [
        ({"model.weights": "a/local/copy"}, 12, [4, 6, 8, 10]),
        ({"model.weights": "facebook/dinov2-large"}, 24, [8, 12, 16, 20]),
        ({"model.weights": "shallow.safetensors"}, 2, [1, 2]),
        ({"model.weights": "facebook/dinov2-large", "model.blocks": "3,5"}, 24, [3, 5]),
        ({"model.weights": "uni2-h"}, 24, []),
        ({"model.backbone": "resnet18", "model.weights": "imagenet"}, 4, []),
    ],
)
def test_blocks_follow_the_depth_of_another_encoder(overrides, depth, expected):
    assert resolve_blocks(resolve_config("best", overrides).model.blocks, depth) == expected


def test_an_existing_run_keeps_its_recipe(tmp_path):
    run, settings = Run.open(parity.REFERENCES / "run_format_4"), resolve_config("best")
    released = {"name": "best", "model.weights": "facebook/dinov2-small", "model.blocks": []}
    path = copy_run_with_changes(run, tmp_path / "run", settings=run.settings.to_flat() | released)
    kept = restore_stored_settings(path, settings, explicit_keys=()).model
    assert (kept.weights, kept.blocks) == ("facebook/dinov2-small", ())
    assert restore_stored_settings(path, settings, {"model.blocks"}) == settings.replace(
        {"data.exclude_tiles": ["pen"], "crops.exact_tiles": True, "model.smooth_maps": False}
        | {"model.lesion_gap_um": 0.0}
    )
    assert restore_stored_settings(tmp_path / "new", settings, explicit_keys=()) == settings


@pytest.mark.parametrize("fusion", ["conv3_concat", "registered_concat"])
def test_a_fusion_of_maps_falls_back_to_separate_windows(fusion):
    bach_jax.register("fusion", "registered_concat")(lambda: ConvConcat(after="conv3"))
    overrides = {"model.backbone": "tiny", "crops.fields_um": "215,430", "model.fusion": fusion}
    assert resolve_config("quick", overrides).model.windows == "separate"
    with pytest.raises(bach_jax.InputError, match="needs a fusion of vectors"):
        resolve_config("quick", overrides | {"model.windows": "dense"})


@pytest.mark.parametrize("frozen", ["block10", "encoder", "none"])
def test_mil_explains_why_its_encoder_stays_frozen(frozen):
    with pytest.raises(bach_jax.InputError, match=rf"Remove model\.frozen={frozen}"):
        resolve_config("mil", {"model.frozen": frozen})


def test_the_remedy_for_a_learned_fusion_under_mil_works():
    overrides = {"model.backbone": "tiny", "crops.fields_um": "215,430", "model.fusion": "partial"}
    settings = resolve_config("mil", overrides)
    with pytest.raises(bach_jax.InputError, match=r"Set model\.fusion=z_concat"):
        Mil.check_settings(settings, Pipeline.from_settings(settings, class_count=2))
    settings = settings.replace({"model.fusion": "z_concat"})
    Mil.check_settings(settings, Pipeline.from_settings(settings, class_count=2))
