"""Combines each slide's label with its annotations, giving one sample for each class on it."""

import collections
import dataclasses
import logging
import shlex
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from bach_jax.cohorts.labels import LabelMapping, canonicalize_label, find_bach_class
from bach_jax.cohorts.options import ReadOptions
from bach_jax.cohorts.samples import Sample
from bach_jax.cohorts.slide_labels import SlideLabels, find_enclosed_labels
from bach_jax.core.errors import InputError, format_list, format_names
from bach_jax.io.annotations import Annotations

_log = logging.getLogger(__name__)


def split_slides_by_class(samples: Sequence[Sample], mapping: LabelMapping) -> list[Sample]:
    """Replace each slide by one sample for each class that occurs on it.

    A slide's label is the class of its unlabeled polygons, or of all its tissue if it has no
    annotation file.
    """
    images = [sample for sample in samples if not sample.header.is_slide]
    slides = [_remove_frames(sample, mapping) for sample in samples if sample.header.is_slide]
    _log_annotations([slide for slide in slides if not slide.core], mapping)

    label_files: dict[str, Path] = {}
    parent_labels: dict[str, set[str]] = collections.defaultdict(set)
    for slide in slides:
        for label in _get_region_labels(slide, mapping):
            label_files[label] = (slide.annotations or slide.source).path
            parent_labels[label] |= {slide.label} - {""}
    mapping.check_is_used(label_files, any(slide.annotations for slide in slides))
    _check_slide_labels_are_used(parent_labels, mapping)
    if mapping.unmarked and slides:
        label_files[mapping.unmarked] = Path("data.unmarked")
    classes = mapping.resolve_classes(label_files, [image.label for image in images], parent_labels)

    regions = []
    for slide in slides:
        slide_labels = _create_slide_labels(slide, mapping, classes)
        regions += [
            dataclasses.replace(slide, label=name, slide_labels=slide_labels)
            for name in slide_labels.list_classes()
        ]
    return images + regions


def _remove_frames(slide: Sample, mapping: LabelMapping) -> Sample:
    """Remove frames: unlabeled polygons that only delimit the area that was annotated."""
    file = slide.annotations
    unlabeled = [index for index, label in enumerate(slide.annotation_labels) if not label]
    if not (file and slide.label and unlabeled) or mapping.is_mapped(""):
        return slide
    labeled = [p for p in file.polygons if p.label and not mapping.is_ignored(p.label)]
    enclosed = find_enclosed_labels([file.polygons[index] for index in unlabeled], labeled)

    frames = set()
    for index, labels in zip(unlabeled, enclosed, strict=True):
        # A polygon that contains a region of the slide's class is not itself of that class.
        has_slide_label = canonicalize_label(slide.label) in map(canonicalize_label, labels)
        if has_slide_label or any(map(mapping.uses_slide_label, labels)):
            frames.add(index)
        elif labels:
            raise InputError(
                f"{file.path} has a polygon with no label around {format_names(labels)}. Set "
                "data.labels (--labels for evaluate) to '=' if such polygons only frame the "
                f"others, or to '=*' if they have their slide's label, here {slide.label}."
            )
    if not frames:
        return slide
    polygons = [polygon for index, polygon in enumerate(file.polygons) if index not in frames]
    skipped = [file.skipped_summary, f"unlabeled frames around {slide.label} ({len(frames)})"]
    file = file._replace(polygons=polygons, skipped_summary=", ".join(filter(None, skipped)))
    return dataclasses.replace(slide, annotations=file)


def _get_region_labels(slide: Sample, mapping: LabelMapping) -> list[str]:
    """Return each polygon's label, or the slide's label if it has no annotation file."""
    if not slide.annotations or slide.core:
        return [slide.label] * max(len(slide.annotation_labels), 1)
    return [slide.label if mapping.uses_slide_label(x) else x for x in slide.annotation_labels]


def _create_slide_labels(
    slide: Sample, mapping: LabelMapping, classes: Mapping[str, str]
) -> SlideLabels:
    if not slide.annotations:
        return SlideLabels(slide.source.path, Annotations([], True), classes[slide.label])
    pairs = zip(slide.annotations.polygons, _get_region_labels(slide, mapping), strict=True)
    polygons = [polygon._replace(label=classes[label]) for polygon, label in pairs]
    unmarked = classes[mapping.unmarked] if mapping.unmarked and not slide.core else ""
    if not (unmarked or any(polygon.label for polygon in polygons)):
        raise InputError(
            f"{slide.annotations.path} marks no area with a class. Add annotations, or remove the "
            "slide. If all of its tissue has the slide's label, remove this file."
        )
    annotations = slide.annotations._replace(polygons=polygons)
    return SlideLabels(slide.source.path, annotations, unmarked, slide.core)


def _log_annotations(slides: Sequence[Sample], mapping: LabelMapping) -> None:
    files = [slide.annotations for slide in slides if slide.annotations]
    labels = [label for slide in slides for label in slide.annotation_labels]
    clauses = [f"{len(files)} with annotations ({len(labels)} polygons)"] if files else []
    if inheriting_count := sum(map(mapping.uses_slide_label, labels)):
        clauses[0] += f", of which {inheriting_count} take their slide's label"
    if ignored := set(filter(mapping.is_ignored, labels)) - {""}:
        clauses.append(f"tissue under {format_names(ignored)} is ignored")
    if unannotated_count := len(slides) - len(files):
        clauses.append(f"{unannotated_count} with a label and no annotations")
    if clauses:
        _log.info("Slides: %s.", "; ".join(clauses))
    if lines := [f"{file.path}: {file.skipped_summary}" for file in files if file.skipped_summary]:
        _log.warning("Skipped these objects, which are not labeled areas:%s", format_list(lines))


def _check_slide_labels_are_used(
    parent_labels: Mapping[str, Collection[str]], mapping: LabelMapping
) -> None:
    """`Tumor` polygons on both ductal and lobular slides could be one class or two."""
    region_keys = set(map(canonicalize_label, parent_labels))
    for label, parents in parent_labels.items():
        is_resolved = mapping.classes or mapping.is_mapped(label) or find_bach_class(label)
        if is_resolved or mapping.is_ignored(label):
            continue
        if len(parents) > 1 and region_keys.isdisjoint(map(canonicalize_label, parents)):
            raise InputError(
                f"'{label}' is drawn on slides of {format_names(parents)}. Set data.labels to "
                f"'{label}=*' to give it the label of its slide, or to '{label}={label}' to make "
                "it one class."
            )


def resolve_target_conflicts(samples: Sequence[Sample], options: ReadOptions) -> list[Sample]:
    """Prevent annotations from replacing the labels that `data.target` selects.

    On a conflict, a method that uses bags drops the annotations. Any other raises.
    """
    mapping, labels = options.label_mapping, {sample.label for sample in samples} - {""}
    is_inherited = "target" in options.inherited and options.has_classes
    if is_inherited and not all(map(mapping.get_image_class, labels)):
        return list(samples)  # the run's pattern finds no classes in this cohort
    class_keys = set(map(canonicalize_label, [*labels, *mapping.classes]))
    conflicts = sorted({x for s in samples for x in _find_conflicts(s, class_keys, mapping)})
    if not conflicts:
        return list(samples)

    if options.uses_bags and not (mapping.renames or mapping.unmarked):
        _log.warning(
            "The annotations of %d slides (%s) are not used, because data.target=%s gives each "
            "slide its label.",
            sum(bool(sample.annotations) for sample in samples),
            format_names(conflicts),
            options.target,
        )
        return [dataclasses.replace(sample, annotations=None) for sample in samples]
    inheriting = shlex.quote(",".join(f"{label}=*" for label in conflicts))
    retaining = shlex.quote(",".join(f"{label}={label}" for label in conflicts))
    raise InputError(
        f"data.target={options.target} gives the slides the labels {format_names(labels)}, but "
        f"their annotations are labeled {format_names(conflicts)}. Set data.labels (--labels for "
        f"evaluate) to {inheriting} to give those regions their slide's label, or to {retaining} "
        "to keep them as classes. A label with nothing after its = sign is ignored."
    )


def _find_conflicts(sample: Sample, class_keys: set[str], mapping: LabelMapping) -> set[str]:
    """Return the annotation labels that are no class, or that replace the sample's own label."""
    labels = {label for label in sample.annotation_labels if not mapping.is_ignored(label)}
    unmapped = {label for label in labels if label and not mapping.is_mapped(label)}
    has_slide_label = canonicalize_label(sample.label) in map(canonicalize_label, labels)
    if sample.label and labels == unmapped and not has_slide_label:
        return unmapped
    return {label for label in unmapped if canonicalize_label(label) not in class_keys}
