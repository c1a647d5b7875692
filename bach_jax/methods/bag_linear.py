"""Fits the candidates that need no gradient steps: the mean feature and the clinical covariates.

They are the two parts of one linear model, which is also the report's baseline.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bach_jax.cohorts.covariates import CovariateEncoder, Covariates
from bach_jax.inference.covariate_term import CovariateTerm, encode_bag_covariates
from bach_jax.inference.scoring import compute_mean_feature
from bach_jax.methods.bag_sampler import TrainingBag
from bach_jax.methods.bag_stacking import COVARIATES, Candidate, StackingTargets
from bach_jax.methods.linear_model import fit_linear_model
from bach_jax.models.bag_ensembles import LINEAR_MEMBER
from bach_jax.models.heads import create_linear_head_variables
from bach_jax.models.mil import get_member_kind, get_member_path
from bach_jax.models.variables import Variables
from bach_jax.tasks.task import LinearFit, Task

_MEAN_FEATURE = get_member_kind(LINEAR_MEMBER)


class BagLinearModel(NamedTuple):
    candidates: dict[str, Candidate]
    mean_feature_fit: LinearFit | None = None
    covariate_term: CovariateTerm | None = None

    def create_params(self, whitening: Variables) -> Variables:
        """Return the params of the `LinearMember`, which reads standardized tiles."""
        if not (fit := self.mean_feature_fit):
            return {}
        kernel, bias = (
            fit.kernel * whitening["spread"][:, None],
            fit.compute_logits(whitening["mean"]),
        )
        return {
            get_member_path(LINEAR_MEMBER): create_linear_head_variables(kernel, bias)["params"]
        }


def fit_bag_linear_model(
    task: Task,
    bags: Sequence[TrainingBag],
    covariates: Sequence[Sequence[Covariates]],
    targets: StackingTargets,
    training_masks: Sequence[np.ndarray],
) -> BagLinearModel:
    """`covariates` is [bags][slides], and `training_masks` is [inner splits][bags].

    With no `bags`, only the covariates are fitted.
    """
    means = [compute_mean_feature(bag.slides) for bag in bags]
    blocks = {_MEAN_FEATURE: np.array(means)} if bags else {}
    # A patient with several slides in one bag counts once toward a category's minimum size.
    encoder = CovariateEncoder.fit([rows[0] for rows in covariates])
    if encoder.width:
        blocks[COVARIATES] = np.array([encode_bag_covariates(encoder, x) for x in covariates])
    # All columns may be missing or constant, and the run then stores a term with no coefficient.
    term = CovariateTerm(encoder, np.zeros((0, task.output_count))) if encoder.columns else None
    if not blocks:
        return BagLinearModel({}, None, term)
    splits = [(np.flatnonzero(mask), np.flatnonzero(~mask)) for mask in training_masks]
    model = fit_linear_model(task, list(blocks.values()), targets.targets, splits, targets.weights)

    held_out_splits = np.argmin(training_masks, axis=0)  # the first that holds each bag out
    candidates, fits, start = {}, {}, 0
    for kind, block in blocks.items():
        rows, start = slice(start, start + block.shape[1]), start + block.shape[1]
        # The covariates are centered, so the intercept belongs to the mean feature.
        fits[kind], *split_fits = (
            LinearFit(fit.kernel[rows], fit.bias * (kind == _MEAN_FEATURE))
            for fit in (model.fit, *model.split_fits)
        )
        by_split = np.array([fit.compute_logits(block) for fit in split_fits])
        held_out_logits = by_split[held_out_splits, np.arange(len(block))][targets.is_held_out]
        candidates[kind] = Candidate(held_out_logits, fits[kind].compute_logits(block))
    term = CovariateTerm(encoder, fits[COVARIATES].kernel) if encoder.width else term
    return BagLinearModel(candidates, fits.get(_MEAN_FEATURE), term)
