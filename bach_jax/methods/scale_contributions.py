"""Measures how much each magnification contributes to a bag model's outputs."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from bach_jax.config.settings import Settings
from bach_jax.features.types import FeatureRows
from bach_jax.inference.bag_reduction import ReducedBag, reduce_bag
from bach_jax.models.bag_ensembles import count_scales, get_column_scales
from bach_jax.models.mil import BagEnsemble
from bach_jax.models.variables import Variables, merge_variables
from bach_jax.ops.precision import Precision, use_precision


def compute_scale_contributions(
    settings: Settings,
    ensemble: BagEnsemble,
    variables: Variables,
    bags: Sequence[Sequence[FeatureRows]],
) -> list[float]:
    """Return each scale's fraction of the variance of the logits over `bags`, the finest first.

    A scale's term is the model's output with the other scales at their training mean. The fraction
    is that term's covariance with the sum of all terms, over the variance of the sum.
    """
    std = variables["constants"]["whitening"]["spread"]
    column_scales, terms = get_column_scales(settings, len(std)), []
    for scale in range(count_scales(settings)):
        # An infinite standard deviation standardizes every value to 0.
        whitening = {"spread": np.where(column_scales == scale, std, np.float32(np.inf))}
        masked = jax.device_put(merge_variables(variables, {"constants": {"whitening": whitening}}))
        logits = [_pool_bag(ensemble, masked, reduce_bag(ensemble, masked, bag)) for bag in bags]
        terms.append(np.concatenate(logits, dtype=float))
    centered = np.array(terms)  # [scales, bags, outputs]
    centered -= centered.mean(axis=1, keepdims=True)
    centered -= centered.mean(axis=2, keepdims=True)
    covariances = np.tensordot(centered, centered.sum(axis=0), 2) + 1e-12  # equal if all are 0
    return (covariances / covariances.sum()).tolist()


def list_scale_names(settings: Settings, mpp: float | None) -> list[str]:
    """Name each scale by the width of its tiles. `mpp` is the run's."""
    if not settings.reads_features:
        return [f"{x * mpp:.0f} µm" if mpp else f"{x} px" for x in settings.crops.fields]
    kind: Any = settings.model.architecture
    if all(kind["scale_microns"]):
        return [f"{microns:.0f} µm" for microns in kind["scale_microns"]]
    return ["finest tiles", *(f"{ratio:.3g}× wider tiles" for ratio in kind["scale_ratios"][1:])]


@functools.partial(jax.jit, static_argnums=0)
def _pool_bag(ensemble: BagEnsemble, variables: Variables, bag: ReducedBag) -> Array:
    with use_precision(Precision()):
        logits: Any = ensemble.apply(variables, bag.values, bag.mask, method="pool_tiles")
    return logits
