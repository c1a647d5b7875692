"""Label smoothing and class weights."""

import jax
import numpy as np
import pytest
from scipy.special import log_softmax
from sklearn.utils.class_weight import compute_class_weight
from support import generated_images, training_steps
from support.common import create_quick_config, get_probabilities, read_csv

from bach_jax.config.settings import Settings
from bach_jax.core.errors import InputError
from bach_jax.tasks import create_task
from bach_jax.workflows.train import train


def resolve_class_weights(setting, classes, fractions):
    task = create_task(Settings.from_flat({"train.class_weights": setting}), list(classes))
    return task.compute_target_weights(fractions)


def test_the_loss_is_smoothed_and_weighted():
    overrides = {"train.batch_size": "6", "train.label_smoothing": "0.2"}
    trainer = training_steps.FixedBatchTrainer("demo", overrides | {"model.batch_norm": "frozen"})
    pipeline, variables, batch = trainer.pipeline, trainer.variables, trainer.batch
    variables["params"]["head"]["logits"]["bias"] = np.array([2, 0, -1, 0], np.float32)
    weights = np.array([0.5, 1, 3, 1], np.float32)
    images = jax.jit(pipeline.recolor)(batch.crops, batch.color_maps)
    logits = jax.jit(pipeline.model.apply)(variables, images).logits
    log_losses = -log_softmax(np.asarray(logits), axis=1)
    losses = 0.8 * log_losses[np.arange(6), batch.labels] + 0.2 * log_losses.mean(axis=1)

    (loss,) = trainer.fit(class_weights=weights)[1].metrics["loss"]
    assert float(loss) == pytest.approx(np.mean(weights[batch.labels] * losses), rel=1e-5)


def test_balanced_weights_are_scikit_learns_and_listed_ones_average_one():
    labels = np.repeat([0, 1, 2], [10, 3, 7])
    fractions = np.bincount(labels) / len(labels)
    expected = compute_class_weight("balanced", classes=np.arange(3), y=labels)
    np.testing.assert_allclose(
        resolve_class_weights("balanced", "abc", fractions), expected, rtol=1e-6
    )
    listed = resolve_class_weights("B=4, c=2", "abc", fractions)
    np.testing.assert_allclose(listed / listed[0], [1, 4, 2], rtol=1e-6)
    assert listed[labels].mean() == pytest.approx(1)


@pytest.mark.parametrize("setting", ["d=2", "a=0", "a=nan", "a", "2,1,1"])
def test_other_weights_are_refused(setting):
    with pytest.raises(InputError, match="must be none, balanced"):
        resolve_class_weights(setting, "abc", np.ones(3) / 3)


def test_balancing_raises_the_probability_of_a_rare_class(tmp_path, without_page):
    names = [f"{'ab'[n % 8 == 0]}/{n}.png" for n in range(32)]  # the labels are arbitrary
    root, means = generated_images.write_images(tmp_path / "data", names, size=200), []
    short = {"split__by": "image", "split__fold": 0, "train__steps": 1, "train__probe": 64}
    short |= {"train__checks": 0, "stain__method": "none", "model__batch_norm": "frozen"}
    for weights in ("none", "balanced"):
        config = create_quick_config(root, train__class_weights=weights, **short)
        run = train(config, tmp_path / weights)
        means.append(get_probabilities(read_csv(run.path / "predictions.csv"))[:, 1].mean())
    assert means[1] > means[0] + 0.15
