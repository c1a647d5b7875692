"""`bach-jax train`: from a config to a finished run directory with its report."""

import logging
from collections.abc import Collection, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import jax
from flax.traverse_util import unflatten_dict
from ml_collections import ConfigDict

from bach_jax.cohorts import patients
from bach_jax.cohorts.bags import check_slides_have_annotations
from bach_jax.cohorts.cohort import Cohort
from bach_jax.cohorts.sites import check_sites
from bach_jax.cohorts.splits import Split, check_duplicates_are_together, make_inner_folds
from bach_jax.config.loading import get_explicit_keys, resolve_settings
from bach_jax.config.setting_rules import (
    check_combinations,
    check_settings_are_used,
)
from bach_jax.config.settings import Settings
from bach_jax.core.errors import InputError
from bach_jax.core.files import compute_short_hash, lock_directory
from bach_jax.core.warning_log import collect_warnings
from bach_jax.datasets.dataset import Dataset
from bach_jax.datasets.duplicates import find_duplicates
from bach_jax.datasets.fields_of_view import (
    exclude_small_images,
    fit_fields_of_view,
    has_explicit_fields_of_view,
)
from bach_jax.features.bag_dataset import BagDataset, FeatureBag
from bach_jax.features.pipeline import Pipeline
from bach_jax.images import hashing
from bach_jax.images.crops import CropGeometry
from bach_jax.images.stain_reference import fit_reference
from bach_jax.images.tissue_options import TissueOptions
from bach_jax.io import bach
from bach_jax.io.image_files import load_pixels
from bach_jax.methods import get_method_class
from bach_jax.methods.gradient_training import copy_at_step
from bach_jax.methods.method import Method
from bach_jax.models.initialization import Pretrained, compute_variable_shapes, get_frozen_stages
from bach_jax.models.pretrained.load import load_pretrained
from bach_jax.models.variables import hash_variables
from bach_jax.runs.plan import StainReference, plan_run
from bach_jax.runs.resume import (
    check_workdir,
    list_pending_keys,
    restore_stored_settings,
    start_or_resume,
)
from bach_jax.runs.run import MUTABLE_SETTING_KEYS, SLIDE_VERSION, Run, is_run
from bach_jax.tasks import create_task
from bach_jax.training import hosts
from bach_jax.workflows.training_cohort import log_cohort, open_feature_files, read_training_cohort
from bach_jax.workflows.training_splits import (
    create_groups,
    create_splits,
    resolve_predefined_split,
)

_log = logging.getLogger(__name__)


@collect_warnings()
def train(config: ConfigDict, workdir: str | Path | None = None, is_inner: bool = False) -> Run:
    """Train, test and report. If `workdir` already holds this run, resume or extend it.

    A sweep's inner run tests each fold on some of its training patients, and has no report.
    """
    settings, explicit_keys = resolve_settings(config), get_explicit_keys(config)
    if is_inner:
        settings = settings.replace({"train.keep_every": None})
    path = Path(workdir or Path("runs") / (settings.name or "run")).expanduser().absolute()
    with ExitStack() as stack:
        with hosts.propagate_errors():
            settings = restore_stored_settings(path, settings, explicit_keys)
            method = _prepare_run(settings, explicit_keys, path, stack, is_inner)
        run = method.run
        hosts.check_same_fingerprint(_compute_fingerprint(run))
        if method.uses_all_hosts:
            method.fit_folds()
        is_leader = hosts.is_leader()
        hosts.shutdown_distributed()
        if is_leader:
            if not method.uses_all_hosts:
                method.fit_folds()
            _test_pending_steps(method)
            if not is_inner and run.slide_version == SLIDE_VERSION:
                _write_report(method)
    return run


def _test_pending_steps(method: Method) -> None:
    """An earlier step is untested if the run was extended after an interruption of its test."""
    for fold in method.run.folds:
        steps = method.run.list_step_directories(fold)
        for pending in (*(copy_at_step(method, step) for step in steps), method):
            run = pending.run
            if run.get_weights_path(fold).exists() and not run.is_fold_finished(fold):
                pending.test_fold(fold)


def _write_report(method: Method) -> None:
    # Imported late: the plotting libraries would delay the first step.
    from bach_jax.evaluation.baseline_models import fit_baselines
    from bach_jax.reports import kept_steps, run_report
    from bach_jax.workflows.outputs import OutputDirectory

    run = method.run
    fit_baselines(method)
    with closing(OutputDirectory(run.path, "train", job="")) as outputs:
        outputs.adopt(run_report.UNJOURNALED_FILES)  # formats 1 to 3 have no journal
        with outputs.stage_files() as directory:
            run_report.write_run_report(directory, run, method.get_source, method.dataset.cohort)
            kept_steps.write_step_table(directory, run)
    _log.info("Report: %s", run.path / "report.html")


def _prepare_run(
    settings: Settings, explicit_keys: set[str], path: Path, stack: ExitStack, is_inner: bool
) -> Method:
    """Checks that can fail quickly come before the download and the preparation of images."""
    has_slide_labels = settings.supports("slide_labels")
    if jax.process_count() > 1:
        settings.require("multiple_hosts")
    if hosts.is_leader():
        check_workdir(path, settings, list_pending_keys(settings))
    reference = _fit_custom_reference(settings)
    if not (settings.data.root or bach.get_archive_path().exists()):
        load_model(settings, explicit_keys)  # report its errors before downloading 10 GB
    cohort = read_training_cohort(settings)
    settings, predefined = resolve_predefined_split(settings, cohort, explicit_keys)
    groups = create_groups(settings, cohort)
    task = create_task(settings, cohort.classes)
    task.check_settings()
    check_sites(cohort, settings.data.site)
    get_method_class(settings).check_cohort(settings, cohort)
    # A complete run only gets its report again.
    if not has_slide_labels and not (is_run(path) and Run.read_manifest(path).is_complete):
        check_slides_have_annotations(cohort.samples, settings.data.unmarked)
    files: Sequence[FeatureBag] = []
    pretrained: Pretrained = {}
    if cohort.kind == "features":
        settings, files = open_feature_files(settings, cohort, explicit_keys)
    else:
        settings = fit_fields_of_view(settings, cohort, explicit_keys)
        check_combinations(settings)
        settings, pretrained = load_model(settings, explicit_keys)
    log_cohort(settings, cohort, groups)  # first, since it explains a split that fails
    splits = create_splits(settings, cohort, groups, predefined)

    if hosts.is_leader():
        check_workdir(path, settings)
        stack.enter_context(lock_directory(path, "--workdir"))
        check_workdir(path, settings)  # another command may have started before the lock
    crops = CropGeometry.from_settings(settings)
    tissue_options = TissueOptions.from_settings(settings)
    dataset = (
        BagDataset(cohort, crops, files, tissue_options)
        if files
        else Dataset(cohort, crops, settings.nuclei, tissue_options)
    )
    if duplicates := find_duplicates(dataset):
        if predefined:
            check_duplicates_are_together(cohort, predefined.splits, duplicates)
        groups = patients.merge_groups(groups, duplicates)
        splits = create_splits(settings, cohort, groups, predefined)
        check_duplicates_are_together(cohort, splits, duplicates)
    if not has_explicit_fields_of_view(explicit_keys):
        splits = exclude_small_images(splits, cohort, settings.crops.fields[-1])
    if is_inner:
        splits = [_create_inner_split(settings, cohort, groups, split) for split in splits]
    inputs = _hash_inputs(settings, pretrained, dataset)
    if predefined:
        inputs["split.predefined"] = compute_short_hash(predefined.assignments)
    if not is_run(path):
        settings = get_method_class(settings).adapt_settings(settings, dataset, explicit_keys)
    run = plan_run(path, settings, task.classes, dataset, groups, splits, reference, inputs)
    if hosts.is_leader():
        run = start_or_resume(run)
    method = get_method_class(settings)(run, dataset, pretrained)
    if hosts.is_leader() and not run.is_complete:
        method.save_frozen()
    return method


def _create_inner_split(
    settings: Settings, cohort: Cohort, groups: list[str], split: Split
) -> Split:
    """Test on some of the training patients. The outer test set is in no subset."""
    inner = make_inner_folds(cohort, groups, split.train, settings.seed, settings.split.by)
    if not inner:
        raise InputError("There are too few patients to hold some out for validation.")
    return Split(inner[0].train, split.validation, inner[0].validation)


def _hash_inputs(settings: Settings, pretrained: Pretrained, dataset: Dataset) -> dict[str, str]:
    """Hash the contents of the files that the settings name, since a file can be replaced."""
    hashes = {}
    if pretrained:
        hashes["model.weights"] = hash_variables(unflatten_dict(pretrained))
    if settings.stain.reference:
        hashes["stain.reference"] = hashing.compute_digest(load_pixels(settings.stain.reference))
    for key in filter(settings.get, ("data.masks", "data.exclude_tiles")):
        hashes[key] = compute_short_hash([image.centers.tobytes() for image in dataset.images])
    return hashes


def _compute_fingerprint(run: Run) -> str:
    settings = {
        key: value
        for key, value in run.settings.to_flat().items()
        if key not in MUTABLE_SETTING_KEYS
    }
    samples = [(sample.digest, sample.label) for sample in run.samples]
    return compute_short_hash((settings, samples, [fold.train for fold in run.folds]))


def _fit_custom_reference(settings: Settings) -> StainReference | None:
    if not settings.stain.reference:
        return None
    path = Path(settings.stain.reference)
    return path.name, fit_reference(settings.stain.method, path)


def load_model(
    settings: Settings, explicit_keys: Collection[str] = ()
) -> tuple[Settings, Pretrained]:
    """Fetch and convert `model.weights`, and check the settings that depend on the network."""
    settings, pretrained = load_pretrained(settings)
    pipeline = Pipeline.from_settings(settings, class_count=2)
    get_frozen_stages(pipeline.model.encoder, settings.method.frozen)
    shapes = compute_variable_shapes(
        pipeline.model, len(settings.crops.fields), settings.crops.size
    )
    if not any(path[:2] == ("batch_stats", "encoder") for path in shapes):
        settings = settings.replace({"model.batch_norm": "none"})
        check_settings_are_used(settings, set(explicit_keys) & {"model.batch_norm"})
    get_method_class(settings).check_settings(settings, pipeline)
    return settings, pretrained
