"""`bach-jax pack`: writes a run's model and its card, without any data about patients or files.

This module is an allowlist: data that is later added to runs is not packed until it is listed here.
"""

import dataclasses
import hashlib
import json
import logging
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from bach_jax.config import registry
from bach_jax.config.known_weights import (
    GENERAL_WEIGHTS,
    PATHOLOGY_ENCODERS,
    WEIGHT_SUFFIXES,
    WITHHELD,
    PathologyEncoder,
    find_weights_record,
)
from bach_jax.config.loading import list_built_in_configs
from bach_jax.config.settings import DEFAULTS, FlatSettings, Settings
from bach_jax.core.errors import InputError
from bach_jax.core.files import compute_file_hash, replace_atomically
from bach_jax.evaluation.baselines import (
    compute_baseline_metrics,
    has_baselines,
    load_baseline_results,
)
from bach_jax.evaluation.results import load_held_out_results
from bach_jax.features.bag_dataset import FeatureKind
from bach_jax.inference.calibration import load_vote
from bach_jax.models.build import create_bag_ensemble
from bach_jax.models.whitening_folding import fold_whitening
from bach_jax.reports.model_card import render_model_card
from bach_jax.runs.frozen import provide_frozen_file
from bach_jax.runs.packed import MANIFEST, PackRecord
from bach_jax.runs.run import Fold, RefitRecord, Run
from bach_jax.runs.weights import load_variables, save_variables
from bach_jax.tasks import create_task
from bach_jax.tasks.results import filter_by_part

_log = logging.getLogger(__name__)

PackContents = dict[str, Path | bytes]  # by relative path in the packed model

_OUTCOME_KEYS = ("data.target", "data.event", "data.censored")
_COLUMN_NAME = re.compile(r"[\w %.-]+(\([\w %]+\))?")  # unlike a path or a pattern


def pack(run_path: Path, output_directory: Path) -> None:
    run = Run.open(run_path)
    with tempfile.TemporaryDirectory() as name:
        _write_pack(run, Path(name), output_directory)


def _write_pack(run: Run, scratch_directory: Path, output_directory: Path) -> None:
    contents = _collect_data_files(run, scratch_directory)
    digests = {name: _compute_sha256(content) for name, content in contents.items()}
    packed = _remove_cohort(run, scratch_directory, digests)  # the card reads its records
    contents["README.md"] = render_model_card(packed).encode(errors="replace")
    contents[MANIFEST] = _encode_json(packed.to_manifest())  # last, since it marks completion
    _check_output_directory(output_directory, contents)
    for name, content in contents.items():
        with replace_atomically(output_directory / name) as temporary_path:
            if isinstance(content, Path):
                shutil.copyfile(content, temporary_path)
            else:
                temporary_path.write_bytes(content)

    megabytes = sum((output_directory / name).stat().st_size for name in contents) / 1e6
    _log.info(
        "Packed the model in %s (%.1f MB). Read its card, README.md.", output_directory, megabytes
    )
    if run.refits:
        _log.warning(
            "The pack does not name the slides of its refit. But whoever has one of them can "
            "tell that it was used, because its corrections apply to that tissue."
        )
    record = find_weights_record(run.settings)
    if isinstance(record, PathologyEncoder) and (record.gated or record.license != "MIT"):
        _log.warning(
            "It contains the weights of %s (%s%s). Check that you may redistribute them.",
            record.source,
            record.license,
            ", gated" if record.gated else "",
        )


def _collect_data_files(run: Run, scratch_directory: Path) -> PackContents:
    contents: PackContents = {}
    if path := provide_frozen_file(run, scratch_directory):
        contents[run.frozen_path.name] = path
    for fold in run.folds:
        directory = scratch_directory / f"fold_{fold.index}"
        directory.mkdir()
        contents[f"{directory.name}/model.safetensors"] = _remove_whitening_basis(
            run, fold, directory
        )
        names = [name for name in ("maps", "covariates") if run.has_record(fold, name)]
        records = {name: run.read_record(fold, name) for name in names}
        # pooling.json is not copied, because `load_vote` refits it if model.vote was changed.
        if run.has_record(fold, "pooling"):
            records["pooling"] = dataclasses.asdict(load_vote(run, fold))
        for name, record in records.items():
            (path := directory / f"{name}.json").write_bytes(_encode_json(record))
            contents[f"{directory.name}/{path.name}"] = path
    return contents


def _remove_whitening_basis(run: Run, fold: Fold, scratch_directory: Path) -> Path:
    """Returns the fold's weights. In format 4, a whitening basis identifies training images."""
    variables = load_variables(path := run.get_weights_path(fold))
    whitening = variables.get("constants", {}).get("aggregator", {}).get("whitening")
    if not (whitening and whitening["basis"].any()):
        return path
    variables = fold_whitening(create_bag_ensemble(run.settings, len(run.classes)), variables)
    save_variables(path := scratch_directory / path.name, variables)
    return path


def _remove_cohort(run: Run, directory: Path, digests: dict[str, str]) -> Run:
    folds = [
        Fold(fold.index, [], [], [], fold.steps, "", fold.reference, fold.quality_range)
        for fold in run.folds
    ]
    prefixes = tuple(f"{kind} " for kind in registry.MODEL_PARTS)
    is_from_hub = run.weights_revision.startswith("commit")
    return Run(
        directory,
        _redact_settings(run.settings, is_from_hub),
        run.classes,
        run.mpp,
        run.cohort_kind,
        samples=[],
        folds=folds,
        environment=run.environment,
        code={name: digest for name, digest in run.code.items() if name.startswith(prefixes)},
        weights_revision=run.weights_revision if is_from_hub else "",
        packed=PackRecord(digests, _summarize_cohort(run), _get_majority_image_size(run)),
        refits=[
            RefitRecord(refit.slide_count, refit.window_counts, refit.added_classes, refit.version)
            for refit in run.refits
        ],
    )


def _redact_settings(settings: Settings, is_from_hub: bool) -> Settings:
    """Removes the settings that may contain a path, a column name or a pattern of ids."""
    flat = settings.to_flat()
    # A string without a default is free text. Every other setting is a number or a choice.
    public = {
        key: value
        for key, value in flat.items()
        if key in DEFAULTS and not (DEFAULTS[key] is None and isinstance(value, str))
    }
    # These are class names, like those in `classes`.
    public |= {"data.positive": settings.data.positive, "data.grades": settings.data.grades}
    if settings.task != "classification":  # a value or a grade means nothing without its name
        public |= {x: flat[x] for x in _OUTCOME_KEYS if _COLUMN_NAME.fullmatch(flat[x] or "")}
    public["name"] = settings.name if settings.name in list_built_in_configs() else ""
    if not (is_from_hub or settings.model.weights in ("imagenet", "none")):
        record = find_weights_record(settings)
        public["model.weights"] = record.source if record else WITHHELD
    if settings.reads_features:
        feature_kind = FeatureKind(**flat["model.architecture"])
        public["model.architecture"] = _redact_feature_kind(feature_kind)
    return Settings.from_flat(public | _get_component_options(settings))


def _redact_feature_kind(kind: FeatureKind) -> dict[str, Any]:
    """Keeps the encoder name from the feature files only if it cannot be a file name."""
    general_names = [record.name for record in GENERAL_WEIGHTS.values()]
    is_known = kind.encoder in PATHOLOGY_ENCODERS or kind.encoder in general_names
    is_name = re.fullmatch(r"[\w.-]+", kind.encoder) and not kind.encoder.endswith(WEIGHT_SUFFIXES)
    is_from_embed = bool(kind.recipe)  # `embed` names an unknown encoder after its file
    is_hash = re.fullmatch("[0-9a-f]+", kind.recipe)
    return kind._replace(
        encoder=kind.encoder if is_known or (is_name and not is_from_embed) else "",
        recipe=kind.recipe if is_hash else "",
        scales=[_redact_feature_kind(FeatureKind(**scale)) for scale in kind.scales] or (),
    ).to_json()


def _get_component_options(settings: Settings) -> FlatSettings:
    """Returns the options of registered modules, which are needed to build the model."""
    sections = tuple(f"{settings.to_flat()[key]}." for key in registry.MODEL_PARTS.values())
    options = {key: value for key, value in settings.custom.items() if key.startswith(sections)}
    for key, value in options.items():
        if "/" in str(value):
            raise InputError(
                f"The option {key}={value} looks like a path, and a packed model contains none. If "
                "the module can be built without it, blank it in the run.json of a copy of the "
                "run, and pack that."
            )
    return options


def _summarize_cohort(run: Run) -> dict[str, Any]:
    """Returns counts and metrics that are aggregated over the whole cohort."""
    if run.packed:
        return run.packed.summary
    task = create_task(run.settings, run.classes)
    test = None
    if results := filter_by_part("test", load_held_out_results(run)):
        test = {
            "samples": len(results),
            **task.select_public_metrics(task.compute_metrics(results)),
        }
        if has_baselines(run):
            baselines = load_baseline_results(run, task, results)
            test["baselines"] = compute_baseline_metrics(task, results, baselines)
    return {
        **task.count_labels(run.samples),
        "on_slides": sum(sample.on_slide for sample in run.samples),
        "patients": len({sample.patient_id for sample in run.samples} - {""}),
        "without_patient": sum(not sample.patient_id for sample in run.samples),
        "test": test,
    }


def _get_majority_image_size(run: Run) -> list[int] | None:
    """Returns the size of most images, if any. A rarer size could identify a file."""
    if not run.settings.supports("export"):  # nothing else reads the size
        return None
    count = sum((sample.width, sample.height) == run.image_size for sample in run.samples)
    is_majority = run.is_packed or count > len(run.samples) / 2
    return list(run.image_size) if run.image_size and is_majority else None


def _check_output_directory(output_directory: Path, contents: PackContents) -> None:
    """Refuses other files, which could be overwritten or accidentally shared with the model."""
    if output_directory.exists() and not output_directory.is_dir():
        raise InputError(f"--out {output_directory} is a file. Pass a new or empty directory.")
    for path in output_directory.rglob("*"):
        name = path.relative_to(output_directory).as_posix()
        # These are left by git, by `hf upload` and by a killed `pack`, respectively.
        is_ignored = name.startswith((".git", ".cache/")) or path.name.startswith(".draft-")
        if is_ignored or (path.is_dir() and not path.is_symlink()):
            continue
        if name not in contents or _compute_sha256(path) != _compute_sha256(contents[name]):
            raise InputError(
                f"--out {output_directory} contains {name}, which is not part of this packed "
                "model. Pass a new or empty directory."
            )


def _compute_sha256(content: Path | bytes) -> str:
    if isinstance(content, Path):
        return compute_file_hash(content, "sha256")
    return hashlib.sha256(content).hexdigest()


def _encode_json(value: Any) -> bytes:
    return (json.dumps(value, indent=1, allow_nan=False) + "\n").encode()
