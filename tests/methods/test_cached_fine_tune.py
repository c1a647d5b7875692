"""Fine-tuning on the cached maps of frozen stages."""

import shutil
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from support import slides, vit_parity
from support.common import create_quick_config

from bach_jax.config.loading import load_config, resolve_settings
from bach_jax.core.errors import InputError
from bach_jax.features.store import FeatureStore
from bach_jax.inference.predictor import Predictor
from bach_jax.models import stage_split
from bach_jax.models.build import create_classifier
from bach_jax.workflows.train import train

pytestmark = pytest.mark.usefixtures("without_page")


def create_config(root, **changes):
    recipe = {
        "crops__sampling": "grid",
        "model__frozen": "conv2",
        "split__fold": 0,
        "train__cache": True,
        "train__steps": 8,
        "train__checks": 0,
        "train__probe": 80,
        "train__optimizer": "sgd",
        "train__learning_rate": 0.0005,  # a step that overshoots would magnify rounding
        "train__precision": "float32",
    }
    return create_quick_config(root, **recipe | changes)


@pytest.fixture(scope="module")
def cached(cohort, tmp_path_factory):
    return train(create_config(cohort), tmp_path_factory.mktemp("runs") / "cached")


def test_the_run_trains_as_on_the_unrotated_crops(cached, cohort, tmp_path, monkeypatch):
    monkeypatch.setattr("bach_jax.datasets.sampler.ORIENTATIONS", ((0, False),) * 6)
    plain = train(create_config(cohort, train__cache=False), tmp_path / "plain")
    actual, reference = (
        np.array(run.read_record(run.folds[0], "history")["loss"]) for run in (cached, plain)
    )
    assert np.ptp(reference) > 0.02
    assert np.abs(actual - reference).max() < 1e-3  # the maps are float16


def test_a_vit_trains_on_cached_tokens_and_predicts_the_same_from_pixels(cohort, tmp_path):
    vit = {"model__backbone": "vit", "model__weights": vit_parity.DIRECTORY / "dinov2"}
    changes = {"model__blocks": "1,2", "model__frozen": "block1", "crops__size": 20}
    run = train(create_config(cohort, **vit, **changes, train__probe=0, train__steps=2), tmp_path)
    record = run.read_record(run.folds[0], "scores")[0]
    image_path = cohort.parent / run.samples[record["sample"]].file
    prediction = Predictor.from_run(run).predict(image_path, mpp=0.5)
    assert np.ptp(record["windows"]) > 0.02
    assert np.abs(prediction.windows - record["windows"]).max() < 1e-3


def test_predict_gives_the_scores_of_the_test(cached, cohort):
    record = cached.read_record(cached.folds[0], "scores")[0]
    image_path = cohort.parent / cached.samples[record["sample"]].file
    prediction = Predictor.from_run(cached).predict(image_path, mpp=0.5)
    assert np.abs(prediction.windows - record["windows"]).max() < 1e-3


def test_another_schedule_reuses_the_stored_maps(cached, cohort, tmp_path, monkeypatch):
    monkeypatch.setattr(FeatureStore, "save", None)
    again = train(create_config(cohort, train__steps=3), tmp_path / "again")
    assert len(again.read_record(again.folds[0], "history")["loss"]) == 3


@pytest.mark.parametrize(
    ("name", "stages"),
    [("resnet18_conv3_concat", 4), ("resnet18_partial_fusion", 1), ("inception_v3_cpu", 3)],
)
def test_split_stages_equal_the_whole_model(name, stages):
    settings = resolve_settings(load_config(name))
    model = create_classifier(settings, class_count=4)
    early, late = stage_split.split_classifier(model, stages)
    images = jax.ShapeDtypeStruct((2, len(settings.crops.fields), 96, 96, 3), np.float32)
    variables = jax.eval_shape(model.init, jax.random.key(0), images)

    def list_operations(function):
        traced = jax.make_jaxpr(function)(variables, images)
        kept = [item for item in traced.eqns if item.primitive.name != "reshape"]
        return [(item.primitive.name, item.outvars[0].aval) for item in kept]

    def apply_both_parts(variables, images):
        return late.apply(variables, early.apply(variables, images, method="encode"))

    assert list_operations(apply_both_parts) == list_operations(model.apply)


@pytest.mark.parametrize(
    ("key", "value"),
    [("crops.sampling", "random"), ("stain.augment", "1"), ("model.orientations", "2")],
)
def test_what_the_cache_cannot_hold_is_refused(key, value):
    with pytest.raises(InputError, match=f"train.cache needs {key}="):
        resolve_settings(load_config("resnet50_cpu", {key: value}))


def test_the_cache_needs_a_frozen_stage():
    with pytest.raises(InputError, match="freezes no stage"):
        resolve_settings(load_config("resnet50", {"train.cache": "True"}))
    assert not resolve_settings(load_config("resnet50_cpu", {"model.frozen": "none"})).method.cache


def test_a_small_disk_is_refused_before_any_map_is_stored(cohort, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    monkeypatch.setattr(FeatureStore, "save", None)
    with pytest.raises(InputError, match="BACH_JAX_CACHE"):
        train(create_config(cohort, model__frozen="conv1"), tmp_path / "run")


def test_slides_are_refused_before_a_run_is_begun(tmp_path):
    for name, label in (("a", "cords"), ("b", "nests")):
        slides.write_svs(tmp_path / f"{name}.svs", slides.draw_section())
        slides.write_asap(
            tmp_path / f"{name}.xml", [(label, slides.get_corners(100, 100, 300, 300), [])]
        )
    with pytest.raises(InputError, match="too many windows"):
        train(create_config(tmp_path, split__by="image"), tmp_path / "run")
    assert not (tmp_path / "run").exists()
