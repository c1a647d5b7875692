"""`bach-jax refit`: corrects a model with the annotations beside slides, without its cohort.

`view` uses the same steps in memory: `select_training_windows`, `refit_predictor`, `save_refit`.
"""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from bach_jax import __version__
from bach_jax.cohorts.labels import LabelMapping, canonicalize_label, parse_label_pairs
from bach_jax.cohorts.patients import parse_public_patient
from bach_jax.cohorts.slide_labels import SlideLabels
from bach_jax.core import progress
from bach_jax.core.errors import InputError, format_list, format_names
from bach_jax.core.files import compute_short_hash
from bach_jax.images.hashing import compute_perceptual_hashes
from bach_jax.inference.predictor import Predictor
from bach_jax.inference.slides import EncodedSlide, gather_features, read_slide
from bach_jax.io.annotation_files import get_corrections_path
from bach_jax.io.annotations import Annotations
from bach_jax.io.listing import list_directory
from bach_jax.io.slide_files import check_single_scene, is_slide
from bach_jax.methods.refit import SampledFeatures, refit_heads
from bach_jax.methods.refit_windows import assign_polygons, sample_windows
from bach_jax.models.variables import Variables, hash_variables
from bach_jax.runs.refit_directory import check_output_directory, write_refitted_run
from bach_jax.runs.run import RefitRecord, Run, SampleRecord
from bach_jax.workflows.inputs import (
    InputFile,
    Inputs,
    PredictOptions,
    resolve_scales,
)
from bach_jax.workflows.refit_labels import LabelResolver, read_slide_annotations

__all__ = [
    "Refit",
    "SlideWindows",
    "read_slide_annotations",
    "refit",
    "refit_predictor",
    "save_refit",
    "select_training_windows",
]

_log = logging.getLogger(__name__)


class SlideWindows(NamedTuple):
    """All that a refit needs of one slide."""

    features: SampledFeatures
    records: list[SampleRecord]  # one for each class
    ignored_labels: list[str]  # the ambiguous labels, under `ignores_ambiguous`


class Refit(NamedTuple):
    predictor: Predictor
    run: Run  # as `save_refit` writes it. Its path is still the parent's.
    parent: Run
    heads: list[Variables]  # for each fold


def refit(
    run_path: Path,
    paths: Sequence[Path],
    out: Path,
    mpp: float | None = None,
    labels: str | None = None,
    unmarked: str | None = None,
    corrections: Path | None = None,
    options: PredictOptions | None = None,
) -> None:
    """`labels` and `unmarked` are as in the `data` settings.

    `corrections` is a directory of corrections files, which replace those beside the slides.
    """
    check_output_directory(out)
    run, predictor = (options or PredictOptions()).load_predictor(run_path, mpp)
    run.settings.require("refit")
    inputs = Inputs(_list_files(paths))
    layers = _read_inputs(inputs, predictor, labels, corrections)
    scales = resolve_scales(inputs, predictor, mpp)
    inputs.errors.raise_if_any("inputs cannot be used")

    slides = []
    with progress.track_task("Encoding slides", len(scales)) as update:
        for count, (file, scale) in enumerate(scales.items(), start=1):
            with inputs.errors:
                slide = EncodedSlide(*read_slide(predictor, file.path, scale), None)
                slides.append(
                    select_training_windows(predictor, slide, layers[file], labels, unmarked)
                )
            update(count, "")
    inputs.errors.raise_if_any("inputs cannot be used")  # a model of some slides would mislead
    result = refit_predictor(run, predictor, slides)
    save_refit(result, out)
    record = result.run.refits[-1]
    if record.added_classes:
        _log.warning(
            "Added the new %s %s. If a label means an existing class, refit again with "
            "--labels LABEL=CLASS.",
            "class" if len(record.added_classes) == 1 else "classes",
            ", ".join(record.added_classes),
        )
    counts = ", ".join(f"{name} {count:,}" for name, count in record.window_counts.items())
    _log.info("Annotated windows used: %s.", counts)
    _log.info("Refitted run: %s. It is untested: evaluate it on other patients.", out)


def _list_files(paths: Sequence[Path]) -> list[InputFile]:
    """Unlike `find_inputs`, do not report a directory's annotation files as skipped."""
    files = []
    for path in paths:
        if path.is_dir():
            files += [InputFile(path / x, Path(x), True) for x in list_directory(path)[0]]
        else:
            files.append(InputFile(path, Path(path.name)))
    return list({file.path.absolute(): file for file in files}.values())


def _read_inputs(
    inputs: Inputs[InputFile], predictor: Predictor, labels: str | None, corrections: Path | None
) -> dict[InputFile, list[Annotations]]:
    """Check every slide's annotations before any encoding, and keep the annotated slides."""
    resolver = LabelResolver(predictor.classes, predictor.settings.data.labels, labels)
    if corrections and not corrections.is_dir():
        raise InputError(f"--corrections {corrections} is not a directory. Give predict's --out.")
    layers, skipped = {}, []
    for file in inputs.items:
        with inputs.errors:
            if not file.path.exists():
                raise InputError(f"{file.path} does not exist. Check the path.")
            if not is_slide(file.path):
                if file.is_from_directory:
                    continue
                raise InputError(f"{file.path} is not a whole slide. `refit` takes only slides.")
            corrections_path = corrections and _find_corrections_file(corrections, file)
            slide_layers = read_slide_annotations(
                file.path, corrections_path, predictor.tissue_options.masks
            )
            if any(
                p.label for layer in slide_layers for p in resolver.resolve_layer(layer).polygons
            ):
                layers[file] = slide_layers
            elif file.is_from_directory:
                skipped.append(file.path.name)
            else:
                raise InputError(_describe_missing_annotations(file.path, slide_layers))
    if not (layers or inputs.errors):
        raise InputError(
            "None of the inputs is a slide with annotations. Save each slide's annotations "
            "beside it, under its name, as GeoJSON or XML."
        )
    files = [layer for slide_layers in layers.values() for layer in slide_layers]
    names = {polygon.label for layer in files for polygon in layer.polygons}
    mapping = LabelMapping(labels)
    if parse_label_pairs(labels) and not (inputs.errors or any(map(mapping.is_mapped, names))):
        raise InputError(
            f"--labels renames none of the annotations' labels, which are {format_names(names)}. "
            "Correct it, or leave it out."
        )
    resolver.check_new_classes(files)
    if skipped:
        _log.warning("Skipped the slides without annotations: %s.", format_names(skipped))
    if lines := [f"{file.path}: {file.skipped_summary}" for file in files if file.skipped_summary]:
        _log.warning("Skipped these objects, which are not labeled areas:%s", format_list(lines))
    inputs.items = list(layers)
    return layers


def _find_corrections_file(directory: Path, file: InputFile) -> Path | None:
    if (expected := directory / get_corrections_path(file.name)).is_file():
        return expected
    name = expected.name
    matches = [path for path in directory.rglob("*.geojson") if path.name == name]
    if file.is_from_directory:  # a namesake in another subdirectory belongs to another slide
        parts = get_corrections_path(file.name).parts
        matches = [path for path in matches if path.parts[-len(parts) :] == parts]
    if len(matches) > 1:
        raise InputError(
            f"Both {matches[0]} and {matches[1]} may belong to {file.path}. Give the directory "
            "of the right one as --corrections."
        )
    return matches[0] if matches else None


def _describe_missing_annotations(path: Path, layers: Sequence[Annotations]) -> str:
    if layers:
        skipped = f" It has {layers[0].skipped_summary}." if layers[0].skipped_summary else ""
        return f"{layers[0].path} marks no area with a class.{skipped} Annotate some regions."
    return (
        f"{path} has no annotations. Save them beside it as {path.stem}.geojson or "
        f"{path.stem}.xml, or draw them in `bach-jax view`. Predicted regions count only after "
        "you reclassify or reshape them."
    )


def select_training_windows(
    predictor: Predictor,
    slide: EncodedSlide,
    layers: Sequence[Annotations],
    labels: str | None = None,
    unmarked: str | None = None,
    ignores_ambiguous: bool = False,
) -> SlideWindows:
    """`layers` are as from `read_slide_annotations`. Where they overlap, the later one applies.

    With `ignores_ambiguous`, a label that needs `labels` is left out instead of raising an error.
    """
    tissue, image, crops = slide.tissue, slide.image, predictor.pipeline.crops
    path, ignored_labels = tissue.slide.path, list[str]()
    check_single_scene(path)
    resolver = LabelResolver(predictor.classes, predictor.settings.data.labels, labels)
    layers = [
        resolver.resolve_layer(layer, ignored_labels if ignores_ambiguous else None)
        for layer in layers
    ]
    assignment = assign_polygons(tissue.slide, image.centers, crops, layers)
    if not assignment.labels.any():
        raise InputError(
            f"{path} has no usable tissue inside its annotations. Check that they were drawn on "
            "this slide, at full resolution, and not on glass, pen, folds or blur."
        )
    if unmarked:
        name = resolver.resolve_label(unmarked, "--unmarked")
        assignment.labels[assignment.polygon_indices < 0] = name
    if assignment.unused_indices:
        _log.warning(
            "Ignored the annotations of %s that have no usable tissue, or that others cover (%d).",
            path,
            len(assignment.unused_indices),
        )
    window_size = crops.window * tissue.slide.downsample_factor
    sample = sample_windows(image.centers, assignment, window_size)
    digests = [SlideLabels(path, layer, unmarked or "").compute_digest() for layer in layers]
    width, height = map(int, tissue.slide.image_size)
    record = SampleRecord(
        path.name,
        "",
        parse_public_patient(path.name),
        f"slide {path.name}",
        image.scale.mpp,
        width,
        height,
        tissue.digest,
        compute_perceptual_hashes(tissue.slide.pixels)[0],
        on_slide=True,
        mpp_source=image.scale.source,
        annotation_hash=compute_short_hash((tissue.detail_hash, digests)),
    )
    return SlideWindows(
        SampledFeatures(sample, *gather_features(predictor, slide, sample.indices)),
        [dataclasses.replace(record, label=name) for name in sorted(set(sample.labels) - {""})],
        ignored_labels,
    )


def refit_predictor(run: Run, predictor: Predictor, slides: Sequence[SlideWindows]) -> Refit:
    """`predictor` is that of `run`. The order of `slides` does not affect the result."""
    run.settings.require("refit")
    unique = {(x.records[0].digest, x.records[0].annotation_hash): x for x in slides}
    slides = [unique[key] for key in sorted(unique)]
    if not slides:
        raise InputError("There are no annotations to learn from. Draw a region first.")
    records = [record for slide in slides for record in slide.records]
    refitted, heads = refit_heads(predictor, [slide.features for slide in slides])
    classes, packed = list(refitted.classes), run.packed
    spellings = {canonicalize_label(name): name for name in classes}
    names = {record.label: spellings[canonicalize_label(record.label)] for record in records}
    window_labels = [names[x] for slide in slides for x in slide.features.sample.labels if x]
    record = RefitRecord(
        slide_count=len(slides),
        window_counts={x: count for x in classes if (count := window_labels.count(x))},
        added_classes=classes[len(run.classes) :],
        version=__version__,
        samples=[dataclasses.replace(record, label=names[record.label]) for record in records],
        parent=run.compute_fingerprint(),
        head_hash=compute_short_hash(list(map(hash_variables, heads))),
    )
    if packed:
        counts = packed.summary["samples"] + [0] * len(record.added_classes)
        summary = packed.summary | {"samples": counts, "test": None}
        packed = dataclasses.replace(packed, summary=summary)
    new_run = dataclasses.replace(
        run,
        settings=refitted.settings,
        classes=classes,
        folds=[dataclasses.replace(fold, steps=run.step or fold.steps) for fold in run.folds],
        packed=packed,
        refits=[*run.refits, record],
    )
    return Refit(refitted, new_run, run, heads)


def save_refit(result: Refit, output_directory: Path) -> None:
    """Write a self-contained run. It keeps the vote and the threshold of `result.predictor`."""
    votes = [vars(fold.vote) for fold in result.predictor.folds]
    write_refitted_run(result.parent, result.run, result.heads, votes, output_directory)
