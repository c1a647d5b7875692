"""Fits a vote's temperature and sharpness, on images that the weights did not train on."""

import collections
import dataclasses
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from bach_jax.config.settings import Settings
from bach_jax.inference.scores import Scores
from bach_jax.inference.voting import ScalarVote, Vote
from bach_jax.runs.run import Fold, Run
from bach_jax.tasks import create_task
from bach_jax.tasks.scalar import ScalarTask
from bach_jax.tasks.task import Task

_LOG_TEMPERATURE_PRIOR_STD, _SHARPNESS_PRIOR_STD = 0.7, 0.1


def needs_calibration(settings: Settings) -> bool:
    return settings.model.vote == "learned" or settings.model.calibration != "none"


def calibrate_fold(run: Run, fold: Fold, images: Sequence[Scores], targets: np.ndarray) -> None:
    """Save the fold's vote. For classes, also save its inputs, so that --vote can fit another."""
    images = [Scores(*scores.get_vote_inputs()) for scores in images]
    if create_task(run.settings, run.classes).has_classes:
        samples = [scores.to_json() for scores in images]
        run.write_record(fold, "calibration", {"samples": samples, "labels": targets.tolist()})
    vote = fit_vote(run.settings, run.classes, images, targets)
    save_vote(run, fold, dataclasses.replace(create_default_vote(run, fold), **vars(vote)))


def create_default_vote(run: Run, fold: Fold) -> Vote:
    """Return the vote before calibration, with the units of the fold's training targets."""
    task, name = create_task(run.settings, run.classes), run.settings.model.vote
    if not isinstance(task, ScalarTask):
        return Vote(name)
    mean, std = task.fit_units([run.samples[index] for index in fold.train])
    return ScalarVote(name, mean=mean, std=std)


def save_vote(run: Run, fold: Fold, vote: Vote) -> None:
    run.write_record(fold, "pooling", vars(vote))


def load_vote(run: Run, fold: Fold) -> Vote:
    if not run.has_record(fold, "pooling"):
        return create_default_vote(run, fold)
    name, record = run.settings.model.vote, run.read_record(fold, "pooling")
    if record.pop("vote", name) == name:
        return _get_vote_class(create_task(run.settings, run.classes))(name, **record)
    held_out = run.read_record(fold, "calibration")
    images = list(map(Scores.from_json, held_out["samples"]))
    return fit_vote(run.settings, run.classes, images, held_out["labels"])


def _get_vote_class(task: Task) -> type[Vote]:
    return Vote if task.has_classes else ScalarVote


def fit_vote(
    settings: Settings, classes: Sequence[str], images: Sequence[Scores], targets: ArrayLike
) -> Vote:
    """Return the temperature and the sharpness that fit `images` best."""
    name, task = settings.model.vote, create_task(settings, classes)
    by_window_count = collections.defaultdict(list)  # images of one size vote in one call
    for index, scores in enumerate(images):
        by_window_count[len(scores.windows)].append(index)
    batches = [
        (
            np.array([images[index].windows for index in indices], float),
            None if images[0].weights is None else np.array([images[i].weights for i in indices]),
        )
        for indices in by_window_count.values()
    ]

    def compute_logits(parameters: np.ndarray) -> np.ndarray:
        vote = _get_vote_class(task)(name, sharpness=(_SHARPNESS_PRIOR_STD * parameters).tolist())
        return np.log(np.concatenate([vote(*batch) for batch in batches]) + 1e-30)

    calibration = task.fit_calibration(
        compute_logits,
        np.array(targets)[np.concatenate(list(by_window_count.values()))],
        parameter_count=len(classes) * (name == "learned"),
        log_scale_std=_LOG_TEMPERATURE_PRIOR_STD,
    )
    # The temperature is always fitted, or the sharpness would have to compensate for it.
    temperature = 1 / calibration.scale if settings.model.calibration == "temperature" else 1.0
    return Vote(name, temperature, (_SHARPNESS_PRIOR_STD * calibration.parameters).tolist())
