"""Fits each fold's baselines to its training samples, and applies them to other samples.

A fold's record `baselines` has their coefficients, the names of the training hospitals and the
logits of the test samples. It describes the training cohort, so a pack does not contain it.
"""

import collections
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from bach_jax.cohorts.bags import get_bag_names, group_into_bags
from bach_jax.cohorts.cohort import Cohort
from bach_jax.cohorts.covariates import CovariateEncoder
from bach_jax.core import progress
from bach_jax.core.files import compute_short_hash
from bach_jax.inference.scoring import compute_mean_feature
from bach_jax.methods.linear_model import fit_linear_model
from bach_jax.methods.method import Method
from bach_jax.runs.run import Fold, Run
from bach_jax.stats.intervals import compute_class_weights

IMAGE_FREE_BASELINES = ("clinical", "site", "tile_count")
BASELINES = ("mean_feature", *IMAGE_FREE_BASELINES)

type Record = dict[str, Any]


class BaselineInput(NamedTuple):
    mean_feature: np.ndarray | None  # [width]; None if the encoder is trained
    tile_count: int
    site: str
    covariates: Mapping[str, str]


def fit_baselines(method: Method) -> None:
    """Write the record of every fold that lacks one for the cohort's current hospitals."""
    run, cohort = method.run, method.dataset.cohort
    site_hash = compute_short_hash([sample.site for sample in cohort.samples])
    pending = [
        fold
        for fold in run.folds
        if not run.has_record(fold, "baselines")
        or run.read_record(fold, "baselines")["site_hash"] != site_hash
    ]
    if not pending:
        return
    tile_counts = {index: _count_tiles(method, index) for index in range(len(run.samples))}
    means: dict[str, dict[int, np.ndarray]] = collections.defaultdict(dict)  # by encoder
    with progress.track_task("Fitting baselines", len(pending)) as update:
        for count, fold in enumerate(pending, start=1):
            indices, encoder = [*fold.train, *fold.test], _hash_encoder(method, fold)
            if encoder and (missing := [i for i in indices if i not in means[encoder]]):
                means[encoder] |= _compute_mean_features(method, fold, missing)
            counts = {index: tile_counts[index] for index in indices}
            inputs = create_inputs(run, cohort, means[encoder], counts)
            record = _fit_fold(method, fold, inputs)
            test_logits = _compute_logits(record, [inputs[index] for index in fold.test])
            record["test_logits"] = {name: logits.tolist() for name, logits in test_logits.items()}
            record |= {"site_hash": site_hash, "encoder": encoder}
            run.write_record(fold, "baselines", record)
            update(count, "")


def create_inputs(
    run: Run, cohort: Cohort, means: Mapping[int, np.ndarray], tile_counts: Mapping[int, int]
) -> dict[int, BaselineInput]:
    """Return the input of each sample in `tile_counts`. The samples of a bag share its tiles."""
    inputs: dict[int, BaselineInput] = {}
    for bag in _group_bags(run, cohort, list(tile_counts)):
        counts = [tile_counts[index] for index in bag]
        mean = np.average([means[i] for i in bag], axis=0, weights=counts) if means else None
        sample = cohort.samples[bag[0]]
        bag_input = BaselineInput(mean, sum(counts), sample.site, sample.covariates)
        inputs |= dict.fromkeys(bag, bag_input)
    return inputs


def load_test_logits(run: Run, fold: Fold) -> dict[str, np.ndarray]:
    """Return each baseline's logits [len(fold.test), outputs]."""
    stored = run.read_record(fold, "baselines")["test_logits"]
    return {name: np.array(logits) for name, logits in stored.items()}


def predict_baselines(run: Run, inputs: Sequence[BaselineInput]) -> dict[str, np.ndarray]:
    """Return each baseline's logits [n, outputs], averaged over the folds as the model's are."""
    records = [run.read_record(fold, "baselines") for fold in run.folds]
    by_name = collections.defaultdict(list)
    for record in records:
        # A prediction's embedding comes from the first fold's stain reference and cell weighting.
        if record["encoder"] != records[0]["encoder"]:
            del record["models"]["mean_feature"]
        for name, logits in _compute_logits(record, inputs).items():
            by_name[name].append(logits)
    return {name: np.mean(folds, axis=0) for name, folds in by_name.items()}


def _fit_fold(method: Method, fold: Fold, inputs: Mapping[int, BaselineInput]) -> Record:
    indices = [bag[0] for bag in _group_bags(method.run, method.dataset.cohort, fold.train)]
    training_inputs = [inputs[index] for index in indices]
    covariates = [item.covariates for item in training_inputs]
    record: Record = {
        "sites": sorted({item.site for item in training_inputs} - {""}),
        "covariates": CovariateEncoder.fit(covariates).to_json() if any(covariates) else None,
        "models": {},
    }
    splits = [
        (np.flatnonzero(np.isin(indices, train)), np.flatnonzero(np.isin(indices, held_out)))
        for train, held_out, _ in method.create_inner_splits(fold.train)
    ]
    weights = np.ones(len(indices))
    if method.task.has_classes:  # otherwise a weak baseline would only predict the largest class
        weights = compute_class_weights(method.strata[indices])
        weights /= weights.mean()
    targets = method.get_targets(fold)[indices]
    for name, blocks in _create_blocks(record, training_inputs).items():
        if any((block != block[:1]).any() for block in blocks):
            fit, penalty, _ = fit_linear_model(method.task, blocks, targets, splits, weights)
            coefficients = {"kernel": fit.kernel.tolist(), "bias": fit.bias.tolist()}
            record["models"][name] = coefficients | {"penalty": penalty}
    return record


def _create_blocks(record: Record, inputs: Sequence[BaselineInput]) -> dict[str, list[np.ndarray]]:
    """Return each baseline's features, as blocks [n, width]. An unknown hospital is all zeros."""
    sites = np.array([item.site for item in inputs], str)
    blocks = {
        "site": [sites[:, None] == np.array(record["sites"], str)],
        "tile_count": [np.log([[item.tile_count] for item in inputs])],
    }
    if record["covariates"]:
        encoder = CovariateEncoder.from_json(record["covariates"])
        blocks["clinical"] = [encoder.encode([item.covariates for item in inputs])]
    if inputs[0].mean_feature is not None:  # it reads what the model reads
        means = np.array([item.mean_feature for item in inputs])
        blocks["mean_feature"] = [means, *blocks.get("clinical", [])]
    return blocks


def _compute_logits(record: Record, inputs: Sequence[BaselineInput]) -> dict[str, np.ndarray]:
    blocks = _create_blocks(record, inputs) if inputs else {}
    return {
        name: np.concatenate(blocks[name], axis=1) @ np.array(model["kernel"]) + [model["bias"]]
        for name, model in record["models"].items()
        if name in blocks
    }


def _group_bags(run: Run, cohort: Cohort, indices: Sequence[int]) -> list[list[int]]:
    return group_into_bags(get_bag_names(cohort.samples, run.settings.get("data.bag")), indices)


def _count_tiles(method: Method, index: int) -> int:
    if method.settings.reads_features:
        return method.run.samples[index].height  # a feature file has one row for each tile
    return len(method.dataset.images[index].centers)


def _hash_encoder(method: Method, fold: Fold) -> str:
    """Return a hash that folds with identical frozen features share, or "" if there are none."""
    if method.settings.method.frozen != "all":
        return ""
    return compute_short_hash((fold.reference, method.load_model(fold).weights.weighting))


def _compute_mean_features(
    method: Method, fold: Fold, indices: Sequence[int]
) -> dict[int, np.ndarray]:
    features = method.load_frozen_features(fold, indices)
    return {index: compute_mean_feature([item.values]) for index, item in features.items()}
