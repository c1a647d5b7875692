"""`bach-jax sweep`: trains a grid of configs, settings and seeds, and compares the runs."""

import collections
import gc
import itertools
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import jax
from ml_collections import ConfigDict

from bach_jax.config.loading import get_explicit_keys, load_config, resolve_settings
from bach_jax.core.errors import InputError, format_list, format_names
from bach_jax.evaluation.selection import Candidate, has_validation_results, have_same_folds
from bach_jax.runs.resume import check_workdir, list_pending_keys, restore_stored_settings
from bach_jax.runs.run import Run
from bach_jax.workflows.compare import compare
from bach_jax.workflows.outputs import open_output_directory
from bach_jax.workflows.train import load_model, train

_log = logging.getLogger(__name__)

_FUSIONS = ["z_concat", "z_mean", "conv3_concat", "conv4_concat", "partial_fusion"]
_SINGLES = ["single_256", "single_512", "single_1024"]
_MULTI_SCALE = [*_FUSIONS, *_SINGLES, *(f"{name}_scratch" for name in _SINGLES)]
_TRANSFER = ["resnet50", "inception_v3"]
CONFIG_LISTS = {
    "papers": _MULTI_SCALE + _TRANSFER,
    "multi_scale": _MULTI_SCALE,
    "transfer": _TRANSFER,
    "ablation": [f"resnet18_{name}" for name in (*_FUSIONS, *_SINGLES, "same_scale", "no_stain")],
}


class _Trial(NamedTuple):
    config: ConfigDict
    varied_values: str  # such as `train.steps=100, train.batch_size=8`


def sweep(
    names: Sequence[str],
    out: Path,
    seeds: Sequence[int] | None = None,
    overrides: Mapping[str, str] | None = None,
    varied: Mapping[str, Sequence[str]] | None = None,
) -> None:
    """Train each config with each seed and each combination of the `varied` settings' values.

    Each run is written to `out/<config>_<setting>=<value>_seed<N>`. Repeating the call resumes.
    Each config's best combination is selected on validation patients, for each fold and seed.
    """
    trials = _plan_runs(names, out, seeds, overrides or {}, varied or {})
    # Check the output directory before training. Each run then takes its own lock.
    with open_output_directory(out, "compare") as outputs:
        outputs.check_writable(out / f"comparison.{kind}" for kind in ("html", "csv", "json"))
    finished, errors = {}, []
    for number, (path, trial) in enumerate(trials.items(), start=1):
        _log.info("Run %d of %d: %s", number, len(trials), path.name)
        try:
            finished[path] = _train_and_release(trial.config, path)
        except InputError as error:  # a run that diverges must not stop the remaining runs
            errors.append((path.name, str(error)))
    if finished:
        candidates, warnings = _validate_candidates([(trials[p], r) for p, r in finished.items()])
        if errors:
            names = [name for name, _ in errors]
            warnings.append(f"These runs failed, and are in no figure: {format_names(names)}.")
        compare(list(finished), out, warnings, candidates)
    if not finished and len({message for _, message in errors}) == 1:
        raise InputError(errors[0][1])
    if errors:
        raise InputError(f"{len(errors)} of the runs failed:{format_list(map(': '.join, errors))}")


def _train_and_release(config: ConfigDict, path: Path, is_inner: bool = False) -> Run:
    try:
        return train(config, path, is_inner)
    finally:  # release this run's compiled code and images before the next run
        jax.clear_caches()
        gc.collect()


def _validate_candidates(
    finished: Sequence[tuple[_Trial, Run]],
) -> tuple[dict[str, list[Candidate]], list[str]]:
    """Train the inner runs. Return the candidates of each config, and warnings about the others."""
    by_config = collections.defaultdict(list)
    for trial, run in finished:
        by_config[run.settings.name].append((trial, run))
    candidates, warnings = {}, []
    for name, members in by_config.items():
        if len({trial.varied_values for trial, _ in members}) < 2:
            continue
        prefix = f"No setting is selected for {name}, and its best test figure is optimistic"
        if not have_same_folds([run for _, run in members]):
            warnings.append(f"{prefix}: the varied settings change the samples or the folds.")
            continue
        validated, errors = [], {}
        for trial, run in members:
            try:
                validated.append(Candidate(trial.varied_values, run, _train_inner_run(trial, run)))
            except InputError as error:
                errors[run.path.name] = str(error)
        if validated:
            candidates[name] = validated
            warnings += [f"{key} cannot be selected: {error}" for key, error in errors.items()]
        else:
            warnings.append(f"{prefix}. {next(iter(errors.values()))}")
    return candidates, warnings


def _train_inner_run(trial: _Trial, run: Run) -> Run | None:
    if has_validation_results(run):
        return None
    _log.info("Inner validation: %s", run.path.name)
    return _train_and_release(trial.config, run.path.parent / "inner" / run.path.name, True)


def _plan_runs(
    names: Sequence[str],
    out: Path,
    seeds: Sequence[int] | None,
    overrides: Mapping[str, str],
    varied: Mapping[str, Sequence[str]],
) -> dict[Path, _Trial]:
    """Return each run's trial by its directory, after validating all of them."""
    if "seed" in varied:
        raise InputError("Give the seeds with --seeds, not with --vary.")
    if conflicts := [key for key in overrides if key in varied or (key == "seed" and seeds)]:
        raise InputError(
            f"--config.{conflicts[0]} would have no effect, as it is swept. Leave it out."
        )
    configs = [member for name in names for member in CONFIG_LISTS.get(name, [name])]
    combinations = [
        dict(zip(varied, values, strict=True)) for values in itertools.product(*varied.values())
    ]

    trials: dict[Path, _Trial] = {}
    for seed in [{"seed": str(seed)} for seed in seeds] if seeds else [{}]:
        for name, values in itertools.product(configs, combinations):
            config = load_config(name, {**overrides, **values, **seed})
            parts = [f"{key}={quote(value, safe=',')}" for key, value in values.items()]
            path = out / "_".join([config.name, *parts, f"seed{config.seed}"])
            trial = _Trial(config, ", ".join(f"{key}={value}" for key, value in values.items()))
            if trials.setdefault(path, trial) != trial:
                raise InputError(
                    f"Two different configs are both called {config.name}. Rename one."
                )
            settings = restore_stored_settings(
                path, resolve_settings(config), get_explicit_keys(config)
            )
            check_workdir(path, settings, list_pending_keys(settings))
            is_first_seed = not seeds or config.seed == seeds[0]
            if is_first_seed and not (path / "report.html").exists():
                load_model(settings, get_explicit_keys(config))
    return trials
