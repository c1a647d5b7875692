"""Reads the annotations that `refit` learns from, and maps their labels to classes."""

import dataclasses
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from bach_jax.cohorts.labels import (
    LabelMapping,
    canonicalize_label,
    find_similar_class,
    parse_label_pairs,
)
from bach_jax.core.errors import InputError
from bach_jax.io.annotation_files import (
    find_annotations,
    get_corrections_path,
    is_corrections_file,
)
from bach_jax.io.annotations import Annotations, read_annotations
from bach_jax.io.mask_files import MaskFiles
from bach_jax.tasks.class_order import find_synonym_class

# The names that annotation programs give by default.
_SERIAL_NAME = re.compile(r"(layer|region|annotation(group)?|group|roi|#)?\d+")


def read_slide_annotations(
    path: Path, corrections: Path | None = None, masks: MaskFiles | None = None
) -> list[Annotations]:
    """Return the user's annotation file and then the corrections file, whichever exist.

    `corrections` replaces the corrections file beside the slide. `masks` are not annotations.
    """
    own_path = find_annotations([path], [], {}, masks)[0].get(path)
    layers = [read_annotations(own_path)] if own_path else []
    if (corrections := corrections or get_corrections_path(path)).exists():
        layers.append(read_annotations(corrections))
    return [layer for layer in layers if not layer.is_tissue_mask]


@dataclasses.dataclass(frozen=True)
class LabelResolver:
    """Gives each label its class. One that is neither a class nor close to one is a new class."""

    classes: Sequence[str]
    run_renames: str | None = None  # the run's data.labels
    renames: str | None = None  # --labels, which takes precedence

    def resolve_layer(self, layer: Annotations, ignored: list[str] | None = None) -> Annotations:
        """Return `layer` with a class as each label, or "" where tissue is ignored.

        If `ignored` is a list, an ambiguous label is appended to it instead of raising an error.
        """
        polygons, is_correction = layer.polygons, is_corrections_file(layer.path)
        if is_correction:  # `view` saves a region before the user selects its class
            polygons = [polygon for polygon in polygons if polygon.label]
        names = {}
        for label in dict.fromkeys(polygon.label for polygon in polygons):
            try:
                names[label] = self.resolve_label(label, layer.path, is_correction)
            except InputError:
                if ignored is None:
                    raise
                names[label] = ""
                ignored.append(label)
        return layer._replace(polygons=[p._replace(label=names[p.label]) for p in polygons])

    def resolve_label(self, label: str, source: object, is_correction: bool = False) -> str:
        """`view` has the user confirm a new class, so a correction's label is never ambiguous."""
        mapping = LabelMapping(self.renames, classes=self.classes)
        if not (is_correction or mapping.is_mapped(label)):
            mapping = LabelMapping(self.run_renames, classes=self.classes)
        if mapping.is_ignored(label):
            return ""
        name = mapping.rename(label)
        spellings = {canonicalize_label(x): x for x in self.classes}
        if (key := canonicalize_label(name)) in spellings:
            return spellings[key]
        is_confirmed = is_correction or (label, label) in parse_label_pairs(self.renames)
        if key and name == label and is_confirmed:
            return label

        def format_option(target: str) -> str:
            return f"--labels {shlex.quote(f'{label}={target}')}"

        is_slide_label = mapping.is_mapped(label) and mapping.uses_slide_label(label)
        if not key or is_slide_label or _SERIAL_NAME.fullmatch(key):
            raise InputError(
                f"{source} has polygons with {f"the label '{label}'" if label else 'no label'}, "
                f"and the run's classes are {', '.join(self.classes)}. Add "
                f"{format_option('CLASS')}, or {format_option('')} to ignore them."
            )
        similar = find_similar_class(name, self.classes) or find_synonym_class(name, self.classes)
        if similar:
            raise InputError(
                f"'{name}' in {source} is not one of the run's classes, and may mean {similar}. "
                f"If so, add {format_option(similar)}. To add it as a new class, add "
                f"{format_option(label)}."
            )
        return name

    def check_new_classes(self, layers: Sequence[Annotations]) -> None:
        """Raise InputError if two new classes in the user's own files may be spellings of one."""
        resolved = (self.resolve_layer(x) for x in layers if not is_corrections_file(x.path))
        names = sorted({p.label for x in resolved for p in x.polygons} - {"", *self.classes})
        confirmed = {label for label, name in parse_label_pairs(self.renames) if label == name}
        distinct = {canonicalize_label(name): name for name in names if name not in confirmed}
        for name in distinct.values():
            others = [other for other in distinct.values() if other != name]
            if similar := find_similar_class(name, others):
                raise InputError(
                    f"The annotations have the new classes '{name}' and '{similar}'. To merge "
                    f"them, add --labels {shlex.quote(f'{name}={similar}')}. To keep both, add "
                    f"--labels {shlex.quote(f'{name}={name}')}."
                )
