"""A config resolves into one method's settings. A setting takes effect or is refused."""

import pytest
from support.common import create_quick_config

from bach_jax.config.loading import load_config, resolve_settings
from bach_jax.config.method_settings import FineTuneSettings, MilSettings, ProbeSettings
from bach_jax.config.settings import Settings
from bach_jax.core.errors import InputError
from bach_jax.workflows.train import train


def resolve_config(name, overrides=None):
    return resolve_settings(load_config(name, overrides))


@pytest.mark.parametrize(
    ("name", "overrides", "method_class", "foreign_key"),
    [
        ("demo", {}, FineTuneSettings, "train.penalty"),
        ("demo", {"model.frozen": "all"}, ProbeSettings, "train.steps"),
        ("quick", {"model.frozen": "block9"}, FineTuneSettings, "train.penalty"),
        ("mil", {"data.bag": "patient"}, MilSettings, "crops.sampling"),
    ],
)
def test_settings_hold_one_method_and_survive_flattening(
    name, overrides, method_class, foreign_key
):
    settings = resolve_config(name, overrides)
    assert type(settings.method) is method_class
    assert overrides.items() <= settings.to_flat().items()
    assert foreign_key not in settings.to_flat()
    assert Settings.from_flat(settings.to_flat()) == settings


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("best", {"train.steps": "100"}, "it is for fine-tuning.* uses a closed-form linear probe"),
        ("best", {"train.batch_size": "60"}, ""),  # although that is the default
        ("best", {"stain.augment": "2"}, ""),
        ("best", {"stain.reference": "a.png"}, ""),
        ("mil", {"train.average": "0.5"}, ""),
        ("demo", {"data.bag": "patient"}, "it is for multiple-instance learning"),
        ("demo", {"train.bag_size": "4"}, ""),
        ("demo", {"model.aggregator": "mean", "model.vote": "majority"}, ""),
        ("resnet50", {"split.folds": "3"}, ""),
        ("resnet50", {"crops.max_white": "0.5"}, ""),
    ],
)
def test_a_setting_with_no_effect_is_refused(name, overrides, message):
    with pytest.raises(InputError, match=f"{list(overrides)[-1]} would have no effect: {message}"):
        resolve_config(name, overrides)


def test_the_removed_views_setting_gives_its_upgrade_step(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from bach_jax import load_config\n"
        "def get_config():\n    load_config('quick').train.views = 4\n"
    )
    for name, overrides in [("quick", {"train.views": "4"}), (str(tmp_path / "mine.py"), {})]:
        with pytest.raises(InputError, match=r"train\.views was removed.*Leave it out"):
            load_config(name, overrides)


@pytest.mark.parametrize(
    ("name", "capability", "is_supported"),
    [
        ("demo", "window_modes", True),
        ("quick", "window_modes", False),
        ("quick", "feature_files", False),
        ("mil", "feature_files", True),
        ("mil", "multiple_hosts", False),
    ],
)
def test_an_unsupported_capability_is_refused(name, capability, is_supported):
    settings = resolve_config(name)
    assert settings.supports(capability) == is_supported
    if is_supported:
        settings.require(capability)
    else:
        with pytest.raises(InputError, match=r"--windows|--config mil|one host"):
            settings.require(capability)


def test_fields_of_view_added_to_a_single_scale_recipe_are_fused():
    overrides = {"crops.fields": "512,1024"}
    assert resolve_config("best", overrides).model.fusion == "z_concat"
    assert resolve_config("best", overrides | {"model.fusion": "none"}).model.fusion == "none"


def test_batch_norm_is_refused_for_an_encoder_that_has_none(cohort, tmp_path):
    changes = {"model__backbone": "alexnet", "crops__size": 64, "model__batch_norm": "frozen"}
    with pytest.raises(InputError, match="no effect: alexnet has no BatchNorm"):
        train(create_quick_config(cohort, **changes), tmp_path)


def test_an_assigned_setting_replaces_the_recipes_alternative_or_is_refused():
    config = load_config("demo")
    config.train.epochs = 3.0
    method = resolve_settings(config).method
    assert (method.steps, method.epochs) == (None, 3)
    config.train.steps = 7
    with pytest.raises(InputError, match="both set"):
        resolve_settings(config)

    config = load_config("best")
    config.crops.stride = 256
    crops = resolve_settings(config).crops
    assert (crops.stride, crops.stride_um) == (256, None)
    config.train.learning_rate = 0.1
    with pytest.raises(InputError, match="no effect"):
        resolve_settings(config)
