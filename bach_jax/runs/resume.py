"""Checks that a directory holds the requested run, so that training can resume in it."""

import dataclasses
import logging
from collections.abc import Collection
from pathlib import Path

from bach_jax.config.setting_rules import IMAGE_KEYS, MICRON_KEYS, find_unused_settings
from bach_jax.config.settings import NUCLEI_KEYS, Settings
from bach_jax.core.errors import InputError, format_list, format_names
from bach_jax.images.hashing import PerceptualHashIndex
from bach_jax.runs.extension import LENGTH_KEYS, archive_last_step, check_extension, plan_extension
from bach_jax.runs.migrations import upgrade_recipe
from bach_jax.runs.run import MUTABLE_SETTING_KEYS, SLIDE_VERSION, Run, SampleRecord, is_run

_log = logging.getLogger(__name__)

# These are final only once the cohort's scale, the size of its images and the encoder are known.
_FITTED_KEYS = (
    *MICRON_KEYS,
    *MICRON_KEYS.values(),
    "crops.size",
    "model.blocks",
    "model.windows",
    "model.batch_norm",
    "model.architecture",
)
_MIL_DEFAULT_KEYS = {"train.batch_size", "train.candidates"}  # their defaults depend on the cohort
_DECISION_KEYS = ("model.vote", "model.review_below")  # a finished run may change these
_REPORT_KEYS = ("data.positive", "data.site")
# Other files in --workdir are allowed, since a scheduler or a shell may have written logs there.
_OUTPUT_PATTERNS = (
    "fold_*",
    "frozen.safetensors",
    "figures",
    "tensorboard",
    "metrics.json",
    "predictions.csv",
    "patient_predictions.csv",
    "validation.csv",
    "methods.txt",
    "report.html",
)


def restore_stored_settings(
    path: Path, settings: Settings, explicit_keys: Collection[str]
) -> Settings:
    """Return `settings` with the values that a run in `path` keeps across upgrades and edits."""
    if not is_run(path):
        return settings
    stored = Run.read_manifest(path).settings
    kept_keys = set(NUCLEI_KEYS)
    if stored.method.name == settings.method.name == "mil":
        kept_keys |= _MIL_DEFAULT_KEYS.difference(explicit_keys)
    kept = {key: value for key, value in stored.to_flat().items() if key in kept_keys}
    return settings.replace(kept | upgrade_recipe(stored, settings, explicit_keys))


def list_pending_keys(settings: Settings) -> list[str]:
    """List the settings whose values may change when the cohort and the weights are read."""
    keys = list(_FITTED_KEYS)
    if settings.supports("feature_files"):
        keys += IMAGE_KEYS
    if settings.split.by == "site":  # a cohort with few sites gets fewer folds
        keys.append("split.folds")
    if settings.split.predefined:
        keys += ["split.predefined", "split.scheme", "split.folds"]
    return keys


def check_workdir(path: Path, settings: Settings, pending: Collection[str] = ()) -> None:
    """Raise InputError if training would overwrite other results. `pending` keys may differ."""
    if not is_run(path):
        if clash := next((p for pattern in _OUTPUT_PATTERNS for p in path.glob(pattern)), None):
            raise InputError(
                f"--workdir={path} contains {clash.name} but no run.json. Choose another --workdir."
            )
        return
    run = Run.read_manifest(path)
    stored, requested = run.settings.to_flat(), settings.to_flat()
    ignored_keys = {*MUTABLE_SETTING_KEYS, *LENGTH_KEYS, *pending, *find_unused_settings(settings)}
    if settings.reads_features and run.settings.reads_features:  # the files' digests are compared
        ignored_keys |= {"model.architecture", *IMAGE_KEYS}
        if (settings.model.architecture or {}).get("scales"):
            ignored_keys.remove("model.fusion")
    if run.is_complete:
        ignored_keys |= set(_DECISION_KEYS)
    differences = [
        f"{key}: {stored.get(key)} there, {requested.get(key)} now"
        for key in requested | stored
        if key not in ignored_keys and stored.get(key) != requested.get(key)
    ]
    if differences:
        raise InputError(
            f"{path} holds a run with other settings. Choose another --workdir."
            + format_list(differences)
        )
    check_extension(run, settings)


def start_or_resume(plan: Run) -> Run:
    """Write the manifest of `plan`, or return the stored run, extended to the length of `plan`."""
    if not (is_run(plan.path) and any(plan.path.glob("fold_*"))):
        plan.write_manifest()
        return plan
    stored = Run.read_manifest(plan.path)
    samples = _update_slide_hashes(stored, plan)
    _check_same_data(dataclasses.replace(stored, samples=samples), plan)
    updated = stored.with_decision(plan.settings.model.vote, plan.settings.model.review_below)
    updated = plan_extension(updated, plan)
    is_finished = stored.is_complete and updated.folds == stored.folds
    _check_same_code(stored, plan, is_finished)
    keys = _REPORT_KEYS if is_finished else (*_REPORT_KEYS, "train.keep_every")
    settings = updated.settings.replace({key: plan.settings.get(key) for key in keys})
    updated = dataclasses.replace(updated, settings=settings, base_weights=plan.base_weights)
    if updated.folds != stored.folds:
        archive_last_step(stored, updated)
    if samples != stored.samples:
        updated = _adopt_current_slides(updated, samples, is_finished)
    # The remaining folds are written in the current format, which the manifest must then state.
    if updated != stored or not is_finished:
        updated.write_manifest()
    if samples == stored.samples:
        updated = dataclasses.replace(updated, slide_version=SLIDE_VERSION)
    return dataclasses.replace(
        updated, settings=plan.settings, patient_sources=plan.patient_sources
    )


def _update_slide_hashes(stored: Run, plan: Run) -> list[SampleRecord]:
    """Return `stored.samples`, with current hashes for the slides that an earlier release read."""
    samples = list(stored.samples)
    for index, (old, new) in enumerate(zip(stored.samples, plan.samples, strict=False)):
        if stored.slide_version < SLIDE_VERSION and old.on_slide and _is_same_slide(old, new):
            samples[index] = dataclasses.replace(
                old, digest=new.digest, annotation_hash=new.annotation_hash
            )
    return samples


def _is_same_slide(old: SampleRecord, new: SampleRecord) -> bool:
    index = PerceptualHashIndex()
    index.add(0, old.perceptual_hash)
    is_similar = old.perceptual_hash == new.perceptual_hash or index.find_neighbors(
        [new.perceptual_hash]
    )
    return (old.width, old.height) == (new.width, new.height) and bool(is_similar)


def _adopt_current_slides(run: Run, samples: list[SampleRecord], is_finished: bool) -> Run:
    """Stored scores belong to the earlier release's windows, so no report can mix them with new."""
    problem = "An earlier release read this run's slides differently, so"
    if is_finished:
        _log.warning("%s its report is left as it is. `evaluate` writes a new one.", problem)
        return run
    _log.warning("%s edits to annotations cannot be detected. All folds are tested again.", problem)
    for fold in run.folds:
        (run.get_fold_directory(fold) / "scores.json").unlink(missing_ok=True)
    return dataclasses.replace(run, samples=samples, slide_version=SLIDE_VERSION)


def _check_same_data(stored: Run, plan: Run) -> None:
    def list_contents(run: Run) -> list[tuple]:
        group_ids: dict[str, int] = {}  # groups are compared by their members, not by name
        uses_sites = run.settings.split.by == "site"
        return [
            (
                (s.digest, s.annotation_hash, s.mpp),
                (s.label, s.event, s.covariates),
                (group_ids.setdefault(s.group, index), uses_sites and s.site),
            )
            for index, s in enumerate(run.samples)
        ]

    pairs = zip(stored.samples, plan.samples, strict=False)
    has_same_patients = all(old.patient in ("", new.patient) for old, new in pairs)
    if list_contents(stored) != list_contents(plan) or not has_same_patients:
        raise InputError(
            f"{plan.path} holds a run on other images, annotations, labels, covariates, scales or "
            "patients than data.root has now. Choose another --workdir."
        )
    for key, stored_hash in stored.inputs.items():
        if plan.inputs.get(key) != stored_hash:
            raise InputError(
                f"{key}={plan.settings.to_flat()[key]} has changed since the run in {plan.path} "
                "began. Put back the file that it began with, or choose another --workdir."
            )


def _check_same_code(stored: Run, plan: Run, is_finished: bool) -> None:
    """An edited component stops an unfinished run. An edited or upgraded package only warns."""
    edited = [name for name, digest in stored.code.items() if plan.code.get(name) != digest]
    if edited and not is_finished:
        raise InputError(
            f"{plan.path} was begun by other code: the file of your {format_names(edited)} has "
            "been edited. Restore that file to resume it, or choose another --workdir."
        )
    if is_finished:
        _log.info("This run is finished, so nothing is trained.")
    if edited or stored.environment.get("code") != plan.environment["code"]:
        _log.warning(
            "This run's existing weights were trained by other code (bach-jax %s%s). To train "
            "entirely with the current code, choose another --workdir.",
            stored.environment["bach-jax"],
            f", before the edit of your {format_names(edited)}" if edited else "",
        )
