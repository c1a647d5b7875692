"""Each config of the multi-scale paper learns, on small crops and without a download."""

import pytest
from support import training_steps

from bach_jax.config.loading import load_config, resolve_settings
from bach_jax.workflows.sweep import CONFIG_LISTS

SMALL = {
    "crops.size": "67",
    "train.batch_size": "4",
    "model.weights": "none",
    "train.precision": "direct",  # Winograd's gradients compile slowly, and have tests of their own
    "train.learning_rate": "0.004",  # the configs' own rates are for batches of 60
}
_fitted = {}


@pytest.mark.parametrize("name", CONFIG_LISTS["multi_scale"])
def test_the_config_fits_a_small_batch(name):
    settings = resolve_settings(load_config(name, SMALL))
    # Given random weights and a fixed batch, the six single scales are one computation.
    key = repr(settings.replace({"name": "", "crops.fields": len(settings.crops.fields)}))
    if key not in _fitted:
        trainer = training_steps.FixedBatchTrainer(name, SMALL)
        state, history = trainer.create_state(), []
        while len(history) < 60 and not (history and history[-1][0] < 0.5 and history[-1][1] == 1):
            state, curves = trainer.fit(2, state)
            history += zip(curves.metrics["loss"], curves.metrics["accuracy"], strict=True)
        _fitted[key] = history

    (first_loss, _), *_, (last_loss, accuracy) = _fitted[key]
    assert first_loss > 1.2
    assert last_loss < 0.5
    assert accuracy == 1


# The papers' protocols, written out apart from the configs.
TONG = {
    "crops.size": 224,
    "crops.sampling": "random",
    "crops.max_white": 0.3,
    "model.backbone": "alexnet",
    "model.frozen": "none",
    "split.scheme": "folds",
    "split.folds": 4,
    "stain.method": "vahadane",
    "stain.augment": 0,
    "train.batch_size": 60,
    "train.optimizer": "sgd",
    "train.probe": 0,
    "train.schedule": "constant",
    "train.steps": 1000,
    "train.weight_decay": 0,
}
PRETRAINED = {"model.weights": "imagenet", "train.learning_rate": 0.0002}
SCRATCH = {"model.weights": "none", "train.learning_rate": 0.01}
VESAL = {
    "crops.fields": [512],
    "crops.size": 512,
    "crops.stride": 256,
    "crops.window": 512,
    "crops.sampling": "grid",
    "model.frozen": "none",
    "model.vote": "majority",
    "model.weights": "imagenet",
    "split.scheme": "holdout",
    "stain.method": "reinhard",
    "train.batch_size": 32,
    "train.epochs": 100,
    "train.learning_rate": 0.0001,
    "train.optimizer": "nesterov",
    "train.steps": None,
}
PROTOCOLS = {name: VESAL | {"model.backbone": name} for name in ("resnet50", "inception_v3")}
for fusion in ("z_concat", "z_mean", "conv3_concat", "conv4_concat", "partial_fusion"):
    fused = {"crops.fields": [256, 512, 1024], "model.fusion": fusion.removesuffix("_fusion")}
    PROTOCOLS[fusion] = TONG | PRETRAINED | fused
for field in (256, 512, 1024):
    single = {"crops.fields": [field], "model.fusion": "none"}
    PROTOCOLS[f"single_{field}"] = TONG | PRETRAINED | single
    PROTOCOLS[f"single_{field}_scratch"] = TONG | SCRATCH | single


@pytest.mark.parametrize("name", CONFIG_LISTS["papers"])
def test_the_config_has_its_papers_hyperparameters(name):
    settings = resolve_settings(load_config(name)).to_flat()
    assert {key: settings[key] for key in PROTOCOLS[name]} == PROTOCOLS[name]
