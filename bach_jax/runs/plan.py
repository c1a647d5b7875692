"""Creates a run's manifest before training: its folds, step counts and stain references."""

import math
import platform
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import cast

import jax

from bach_jax import __version__
from bach_jax.cohorts import patients
from bach_jax.cohorts.bags import get_bag_names, group_into_bags
from bach_jax.cohorts.splits import Split
from bach_jax.config import registry
from bach_jax.config.method_settings import MilSettings, ProbeSettings
from bach_jax.config.settings import Settings
from bach_jax.core.errors import InputError
from bach_jax.core.files import compute_short_hash
from bach_jax.core.prefetch import get_cpu_count
from bach_jax.core.provenance import hash_package
from bach_jax.datasets.dataset import Dataset
from bach_jax.datasets.sampler import count_examples_per_epoch
from bach_jax.images.quality import compute_quality_range
from bach_jax.io import bach
from bach_jax.models.pretrained.weights import get_weights_revision
from bach_jax.ops.precision import Precision, resolve_encoding_precision
from bach_jax.runs.run import SLIDE_VERSION, Fold, Run, SampleRecord
from bach_jax.stain import normalize

StainReference = tuple[str, normalize.StainFit | None]  # the image's file name, and its fit

# Computed on import, because the files may be edited while the data is prepared.
_PACKAGE_HASH = hash_package()


def plan_run(
    path: Path,
    settings: Settings,
    classes: Sequence[str],
    dataset: Dataset,
    groups: list[str],
    splits: list[Split],
    reference: StainReference | None,
    input_hashes: dict[str, str],
) -> Run:
    """`reference` is from stain.reference, if that is set. `input_hashes` is `Run.inputs`."""
    cohort, model = dataset.cohort, settings.model
    folds = [
        _plan_fold(index, split, settings, dataset, reference)
        for index, split in enumerate(splits)
        if settings.split.fold in (None, index)
    ]
    is_pretrained = "model.weights" in input_hashes
    revision = get_weights_revision(model.weights, model.backbone) if is_pretrained else ""
    return Run(
        path,
        settings,
        list(classes),
        dataset.mpp,
        cohort.kind,
        [_create_sample_record(dataset, index, group) for index, group in enumerate(groups)],
        folds,
        _describe_environment(settings),
        patients.list_patient_sources(cohort.samples),
        input_hashes,
        registry.get_code_hashes(settings),
        revision,
        _pin_weights(model.weights, revision) if model.lora_rank and is_pretrained else "",
        SLIDE_VERSION,
    )


def _pin_weights(weights: str, revision: str) -> str:
    """Return a value of `model.weights` that is independent of the directory and the date."""
    kind, _, commit = revision.partition(" ")
    if kind == "commit":
        return f"{weights.partition('@')[0]}@{commit}"
    return str(Path(weights).expanduser().absolute())


def _create_sample_record(dataset: Dataset, index: int, group: str) -> SampleRecord:
    sample, fingerprint = dataset.cohort.samples[index], dataset.fingerprints[index]
    labels, quality = sample.slide_labels, dataset.get_quality(index)
    return SampleRecord(
        sample.file,
        sample.label,
        sample.patient,
        group,
        sample.mpp,
        *dataset.get_size(index),
        fingerprint.digest,
        "".join(fingerprint.perceptual_hashes[:1]),
        list(quality) if quality else None,
        on_slide=bool(labels),
        mpp_source=sample.scale.source,
        annotation_hash=(
            compute_short_hash((fingerprint.detail_hash, labels.compute_digest())) if labels else ""
        ),
        event=sample.event,
        site=sample.site,
        covariates=dict(sample.covariates),
    )


def _plan_fold(
    index: int, split: Split, settings: Settings, dataset: Dataset, reference: StainReference | None
) -> Fold:
    name, fit = reference or _select_stain_reference(settings.stain.method, dataset, split.train)
    qualities = [quality for i in split.train if (quality := dataset.get_quality(i))]
    return Fold(
        index,
        *split,
        _count_steps(settings, dataset, split.train),
        name,
        normalize.to_json(fit) if fit else None,
        compute_quality_range(qualities),
    )


def _select_stain_reference(method: str, dataset: Dataset, train: list[int]) -> StainReference:
    if method == "none":
        return "", None
    samples = dataset.cohort.samples
    images = (dataset.get_prepared_image(index, method) for index in range(len(samples)))
    fits = [cast(normalize.StainFit, image.stain) for image in images]
    stems = [bach.get_stem(sample.file) for sample in samples]
    # The papers' reference is fixed in advance, so it may be in any fold. Any other is selected
    # from the data, and so from the training images alone.
    if dataset.cohort.kind == "bach" and bach.STAIN_REFERENCE in stems:
        index = stems.index(bach.STAIN_REFERENCE)
    else:
        index = train[normalize.find_most_typical([fits[i] for i in train])]
    if not normalize.has_tissue(fits[index]):
        raise InputError(
            f"No tissue was found in {samples[index].file}, the stain reference. "
            "Set stain.reference to another image, or stain.method=none."
        )
    return samples[index].file, fits[index]


def _count_steps(settings: Settings, dataset: Dataset, train: list[int]) -> int:
    method = settings.method
    if isinstance(method, ProbeSettings):
        return 0
    if method.steps:
        return int(method.steps)
    assert method.epochs
    if isinstance(method, MilSettings):
        bag_names = get_bag_names(dataset.cohort.samples, method.bag)
        example_count = len(group_into_bags(bag_names, train))
    else:
        example_count = sum(
            count_examples_per_epoch(dataset.crops, dataset.images[i]) for i in train
        )
    return math.ceil(method.epochs * example_count / method.batch_size)


def _describe_environment(settings: Settings) -> dict[str, str]:
    packages = ("jax", "flax", "optax", "orbax-checkpoint", "numpy", "pillow", "scikit-learn")
    device = jax.devices()[0]
    cores, devices = f"{get_cpu_count()} CPU cores", f"{jax.device_count()} × {device.device_kind}"
    products = "bfloat16" if Precision.for_hardware(settings.precision).bfloat16 else "float32"
    return {
        "hardware": cores if device.platform == "cpu" else devices,
        **({} if isinstance(settings.method, ProbeSettings) else {"products": products}),
        "encoding": resolve_encoding_precision(settings.precision),
        "bach-jax": __version__,
        "code": _PACKAGE_HASH,
        "python": platform.python_version(),
        **{package: metadata.version(package) for package in packages},
    }
