"""Removes the statistics of the training tiles from a BagEnsemble's variables."""

from typing import Any

import jax
import numpy as np

from bach_jax.models.mil import (
    BIAS_GAIN,
    DETECTOR_GAIN,
    BagEnsemble,
    Member,
    TopKMember,
    get_member_path,
)
from bach_jax.models.variables import Variables
from bach_jax.models.whitening import quantize_moments


def fold_whitening(ensemble: BagEnsemble, variables: Variables) -> Variables:
    """Return variables with the same logits, in which each first layer includes the whitening.

    The principal components span the training tiles, and so would identify them. A registered
    module's first layer is unknown, so the constants that it reads are kept.
    """
    variables = jax.tree.map(np.asarray, variables)  # a copy of the tree
    params, constants = (variables[name]["aggregator"] for name in ("params", "constants"))
    members = {
        name: member for name, member in ensemble.members.items() if get_member_path(name) in params
    }
    old = {name: array.astype(float) for name, array in constants["whitening"].items()}
    new: dict[str, Any] = old | {"basis": np.zeros_like(old["basis"]), "gain": 1}

    if all(member.is_built_in and not member.fusion for member in members.values()):
        new["mean"], new["spread"] = quantize_moments(old["mean"], old["spread"])
        for name, member in members.items():
            _rewrite_first_layer(member, params[get_member_path(name)], old, new)
    elif any(member.reads_whitened for member in members.values()):
        return variables
    constants["whitening"] = {name: np.asarray(array, np.float32) for name, array in new.items()}
    return variables


def _rewrite_first_layer(member: Member, params: Variables, old: Variables, new: Variables) -> None:
    """Mutate `params` from the whitening constants `old` to `new`, which has no basis."""
    bias_scale = 1.0
    if isinstance(member, TopKMember):
        layer, bias_owner = params["aggregator"]["detect"], params
        bias_scale = DETECTOR_GAIN / BIAS_GAIN
    elif member.reads_whitened:
        layer = bias_owner = params["head"]["logits"]
    else:
        layer = bias_owner = params["aggregator"]["embed"]

    kernel = layer["kernel"].astype(float)
    if member.reads_whitened:
        kernel = old["gain"] * (kernel - old["basis"] @ (old["basis"].T @ kernel))
    kernel /= old["spread"][:, None]
    shift = bias_scale * (new["mean"] - old["mean"]) @ kernel
    layer["kernel"] = (kernel * new["spread"][:, None]).astype(np.float32)
    bias_owner["bias"] = (bias_owner["bias"] + shift).astype(np.float32)
