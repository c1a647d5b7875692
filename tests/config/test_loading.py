import re
from pathlib import Path

import pytest

from bach_jax.config.loading import (
    list_built_in_configs,
    load_config,
    resolve_settings,
)
from bach_jax.config.settings import DEFAULTS, NUCLEI_KEYS
from bach_jax.core.errors import InputError
from bach_jax.models.build import create_classifier
from bach_jax.workflows.sweep import CONFIG_LISTS


def resolve_flat_settings(name, **overrides):
    overrides = {key.replace("__", "."): value for key, value in overrides.items()}
    resolved = resolve_settings(load_config(name, overrides))
    create_classifier(resolved, class_count=2)
    return resolved.to_flat()


@pytest.mark.parametrize("name", list_built_in_configs())
def test_every_config_resolves_under_its_own_name(name):
    assert resolve_flat_settings(name)["name"] == name


def test_the_lists_name_real_configs():
    assert [len(CONFIG_LISTS[name]) for name in ("multi_scale", "papers", "ablation")] == [
        11,
        13,
        10,
    ]
    assert {name for names in CONFIG_LISTS.values() for name in names} <= set(
        list_built_in_configs()
    )


def test_the_learning_rate_and_batch_norm_follow_the_weights():
    def get_dependent_values(flat):
        return flat["train.learning_rate"], flat["model.batch_norm"]

    assert get_dependent_values(resolve_flat_settings("conv3_concat")) == (0.0002, "frozen")
    assert get_dependent_values(resolve_flat_settings("conv3_concat", model__weights="none")) == (
        0.01,
        "groups",
    )
    assert (
        resolve_flat_settings("single_256_scratch", train__learning_rate="1e-3")[
            "train.learning_rate"
        ]
        == 0.001
    )


def test_overrides_are_read_by_the_settings_type():
    changed = resolve_flat_settings(
        "z_concat", crops__fields="(100, 200)", data__root="007", data__mpp="1", split__fold="None"
    )
    assert [changed[k] for k in ("crops.fields", "data.root", "data.mpp", "split.fold")] == [
        [100, 200],
        "007",
        1.0,
        None,
    ]


def test_an_override_replaces_the_alternative_length():
    assert resolve_flat_settings("z_concat")["train.steps"] == 1000
    assert resolve_flat_settings("demo", train__epochs="3")["train.steps"] is None
    assert resolve_flat_settings("resnet50", train__steps="3")["train.steps"] == 3


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"train__step": "1"}, "nearest is train.steps"),
        ({"train__steps": "ten"}, "train.steps must be a whole number"),
        ({"train__steps": "0"}, "train.steps must be from 1"),
        ({"train__learning_rate": "nan"}, "train.learning_rate must be"),
        ({"data__root": ""}, "has no value"),
        ({"split__by": "slide"}, "one of patient, image"),
        ({"crops__fields": "256,wide"}, "crops.fields must be a list"),
        ({"crops__fields_um": "100,nan"}, "crops.fields_um must be positive"),
        ({"model__batch_norm": "none"}, "one of auto, frozen, groups, not"),
        ({"task": "segmentation"}, "task must be one of classification"),
        ({"split__fold": "4"}, "from 0 to 3"),
        ({"model__backbone": "vgg"}, "one of alexnet"),
        (
            {"model__backbone": "inception_v3", "model__fusion": "partial"},
            "z_mean for inception_v3",
        ),
        ({"crops__fields": "512"}, "model.fusion=none"),
        ({"crops__fields": "512,256"}, "narrowest first"),
        ({"crops__size": "32"}, "at least 63"),
    ],
)
def test_a_wrong_setting_is_named(overrides, message):
    with pytest.raises(InputError, match=message):
        resolve_flat_settings("z_concat", **overrides)


def test_a_typo_in_a_config_file_is_named(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from bach_jax.config.loading import base_config\n"
        "def get_config():\n    config = base_config()\n    config.train.stepz = 1\n"
    )
    with pytest.raises(InputError, match=r"(?s)mine\.py failed.*stepz"):
        load_config(str(tmp_path / "mine.py"))


CUSTOM_KEY_CONFIG = """
from bach_jax.config.loading import load_config

def get_config():
    config = load_config("demo")
    config.note = "pilot"
    config.study = {"blinded": True, "sites": ("Leeds", "Porto"), "cut": 0.5}
    return config
"""


def test_a_config_file_adds_keys_that_are_overridden_by_their_type(tmp_path):
    (tmp_path / "mine.py").write_text(CUSTOM_KEY_CONFIG)
    flat = resolve_flat_settings(
        str(tmp_path / "mine.py"), study__blinded="False", study__sites="Oslo,Bonn"
    )
    assert {key: value for key, value in flat.items() if key.startswith(("note", "study"))} == {
        "note": "pilot",
        "study.blinded": False,
        "study.sites": ["Oslo", "Bonn"],
        "study.cut": 0.5,
    }
    for overrides, message in [
        ({"study__blinded": "maybe"}, "True or False"),
        ({"study__blindd": "True"}, "nearest is study.blinded"),
    ]:
        with pytest.raises(InputError, match=message):
            resolve_flat_settings(str(tmp_path / "mine.py"), **overrides)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("learning_rate", 0.1, "nearest is train.learning_rate"),
        ("trian", {"steps": 5}, "nearest is train.steps"),
        ("sed", 1, "nearest is seed"),
        ("callback", print, "cannot record callback"),
    ],
)
def test_an_added_key_that_would_mislead_is_refused(key, value, message):
    config = load_config("demo")
    config[key] = value
    with pytest.raises(InputError, match=message):
        resolve_settings(config)


def test_the_docs_list_every_setting():
    keys = {key for key in DEFAULTS if key != "model.architecture" and key not in NUCLEI_KEYS}
    page = (Path(__file__).parents[2] / "docs/settings.md").read_text()
    assert set(re.findall(r"^\| `([\w.]+)` \|", page, re.MULTILINE)) >= keys
