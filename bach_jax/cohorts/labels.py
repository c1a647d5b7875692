"""Normalizes labels, and maps the labels of annotations to classes."""

import dataclasses
import difflib
import functools
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from bach_jax.core.errors import InputError, format_list, format_names
from bach_jax.io import bach
from bach_jax.io.table_cells import remove_invisible_characters

SLIDE_LABEL = "*"
_SETTING = "data.labels (--labels for evaluate)"
_BACH_SPELLINGS = {name.casefold(): name for name in bach.CLASSES} | {
    template.format(name.casefold()): name
    for name in bach.CARCINOMAS
    for template in ("carcinoma{}", "{}carcinoma")
}
_MIN_SIMILARITY = 0.8  # two swapped letters of five
_MALIGNANT = ("malignant", "cancer", "carcinoma", "tumor")


class AddedClass(str):
    """The name of a class that `refit` added. The rules for the other classes still apply."""

    __slots__ = ()


def normalize_label(name: str) -> str:
    """Return a key that is equal for `In Situ` and `in-situ`, but not for `HER2+` and `HER2-`."""
    name = unicodedata.normalize("NFKC", remove_invisible_characters(name)).casefold()
    name = re.sub(r"^(-?\d+)\.0+$", r"\1", name)  # a spreadsheet writes 1 as 1.0
    return re.sub(r"[\s_]|(?<=[^\W\d])-(?=[^\W\d])", "", name)


def find_bach_class(name: str) -> str | None:
    """Return the BACH class that `name` means, as its images or its annotations spell it."""
    return _BACH_SPELLINGS.get(normalize_label(name))


def canonicalize_label(name: str) -> str:
    """Like `normalize_label`, and also equal for synonyms such as `tumour` and `tumor`."""
    return normalize_label(find_bach_class(name) or name).replace("tumour", "tumor")


def find_similar_class(name: str, classes: Sequence[str]) -> str | None:
    """Return the one of `classes` of which `name` may be another spelling, or a misspelling."""

    def get_qualifiers(key: str) -> list[str]:
        """`Grade 3` is no misspelling of `Grade 4`, nor `HER2+` of `HER2-`."""
        return re.findall(r"[\d+−–-]", key)

    key = canonicalize_label(name)
    spellings = {canonicalize_label(x): x for x in classes}
    # A misspelling of `Invasive carcinoma` is far from `Invasive`.
    spellings = {
        spelling: spellings[target.casefold()]
        for spelling, target in _BACH_SPELLINGS.items()
        if target.casefold() in spellings
    } | spellings
    candidates = [x for x in spellings if get_qualifiers(x) == get_qualifiers(key)]
    matches = difflib.get_close_matches(key, candidates, 1, _MIN_SIMILARITY)
    return spellings[matches[0]] if matches else None


def parse_label_pairs(text: str | None) -> list[tuple[str, str]]:
    """Parse text such as `DCIS=InSitu,Fat=` into (label, class) pairs."""
    pairs = [part.rpartition("=") for part in (text or "").split(",") if part.strip()]
    if not all(equals for _, equals, _ in pairs):
        raise InputError(f"{_SETTING} must read like DCIS=InSitu,Fat=, not '{text}'.")
    return [(label.strip(), name.strip()) for label, _, name in pairs]


@dataclasses.dataclass(frozen=True)
class LabelMapping:
    """The rules by which labels become classes."""

    # `data.labels`, such as "DCIS=InSitu,Fat=,ROI=*": rename, ignore, and use the slide's label.
    renames: str | None = None
    unmarked: str | None = None  # `data.unmarked`, the class of tissue outside all annotations
    classes: Sequence[str] = ()  # a trained run's classes; no others are allowed
    inherited: Collection[str] = ()  # "renames" or "unmarked" if a run's, so it may be unused
    merged: Mapping[str, str] = dataclasses.field(default_factory=dict)  # class -> merged class

    @functools.cached_property
    def _rules(self) -> dict[str, str]:
        return {normalize_label(label): name for label, name in parse_label_pairs(self.renames)}

    def is_mapped(self, label: str) -> bool:
        return normalize_label(label) in self._rules

    def uses_slide_label(self, label: str) -> bool:
        """Whether a polygon with this label takes its slide's label."""
        rule = self._rules.get(normalize_label(label))
        return rule == SLIDE_LABEL if label else rule != ""

    def has_slide_label_rule(self) -> bool:
        return SLIDE_LABEL in self._rules.values()

    def is_ignored(self, label: str) -> bool:
        """QuPath marks ignored classes with a trailing asterisk, as in `Ignore*`."""
        if self.is_mapped(label):
            return not self._rules[normalize_label(label)]
        is_class = canonicalize_label(label) in map(canonicalize_label, self.classes)
        return not is_class and (label.endswith("*") or normalize_label(label) == "ignore")

    def get_image_class(self, label: str) -> str | None:
        """Return the matching entry of `classes`, "" to exclude the image, or None if unknown."""
        name = label if "renames" in self.inherited else self.rename(label)
        classes = {canonicalize_label(x): self.merged.get(x, x) for x in self.classes}
        return classes.get(canonicalize_label(name)) if name else ""

    def rename(self, label: str) -> str:
        name = self._rules.get(normalize_label(label), label)
        return label if name == SLIDE_LABEL else name

    def check_is_used(self, labels: Collection[str], has_annotations: bool) -> None:
        """Raise if `unmarked` or `renames` has no effect on slides with these `labels`."""
        if self.unmarked and not has_annotations and "unmarked" not in self.inherited:
            raise InputError(
                "data.unmarked (--unmarked for evaluate) is the class of the tissue outside "
                "annotations, and no slide here has any. Leave it out."
            )
        if not self.classes:  # with `classes`, `resolve_classes` also checks the images' labels
            self._check_renames_apply(labels, has_annotations)

    def _check_renames_apply(self, labels: Collection[str], has_annotations: bool) -> None:
        is_used = any(map(self.is_mapped, labels))
        is_used |= has_annotations and self.has_slide_label_rule()
        is_used |= len(set(self.merged.values())) < len(self.merged)
        if self._rules and not is_used and "renames" not in self.inherited:
            actual = f"these are {format_names(labels)}" if labels else "there are no slides here"
            raise InputError(
                f"{_SETTING} renames the labels{'' if self.classes else ' on slides'}, and "
                f"{actual}. Correct it, or leave it out."
            )

    def resolve_classes(
        self,
        label_files: Mapping[str, Path],
        image_labels: Sequence[str],
        parent_labels: Mapping[str, Collection[str]],
    ) -> dict[str, str]:
        """Return the class of each label on slides, or "" if it is ignored.

        For each such label, `label_files` has one file that contains it, and `parent_labels` has
        the labels of the slides that contain it. `image_labels` are those of all other samples.
        """
        slide_labels = [label for label in label_files if label in parent_labels.get(label, ())]
        # A slide's own label is a class even if it looks like one of QuPath's ignored classes.
        ignored = {
            label
            for label in label_files
            if self.is_ignored(label) and (self.is_mapped(label) or label not in slide_labels)
        }
        names = {label: "" if label in ignored else self.rename(label) for label in label_files}
        explicit = [name for name in self._rules.values() if name != SLIDE_LABEL]
        explicit += [names[label] for label in slide_labels]
        if self.classes:
            self._check_renames_apply({*label_files, *image_labels}, bool(label_files))
            classes = list(self.classes)
        elif image_labels:
            classes = [*image_labels, *explicit]
        elif any(find_bach_class(name) in bach.CARCINOMAS for name in names.values()):
            classes = [*bach.CLASSES, *explicit]
        else:
            classes = [*explicit, *names.values()]
        spellings = {canonicalize_label(x): x for x in reversed([*classes, self.unmarked]) if x}
        matches = {x: spellings.get(canonicalize_label(name), "") for x, name in names.items()}

        if unknown := [label for label in names if not matches[label] and label not in ignored]:
            results = dict.fromkeys(unknown, "NO CLASS")
            results |= {x: name or "ignored" for x, name in matches.items() if x not in unknown}
            lines = (f"'{x}' in {label_files[x].name}: {result}" for x, result in results.items())
            raise InputError(
                f"{len(unknown)} labels of annotations match none of the classes "
                f"({', '.join(sorted(spellings.values())) or 'there are none yet'}). "
                f"{self._suggest_remedy(unknown[0], parent_labels.get(unknown[0], ()))} The labels "
                f"are:{format_list(lines)}"
            )
        return {label: self.merged.get(name, name) for label, name in matches.items()}

    def _suggest_remedy(self, label: str, parent_labels: Collection[str]) -> str:
        """Suggest a single class only if `label` does not occur on slides of several classes."""
        if not label:
            remedy = (
                "Polygons with no label take their slide's, so put each slide in a class directory "
                f"or label it in a table. Or label them, or set {_SETTING} to '=' to ignore them."
            )
        elif len(parent_labels) > 1:
            remedy = (
                f"'{label}' is drawn on slides of {format_names(parent_labels)}. Set {_SETTING} to "
                f"'{label}=*' to give it the label of its slide, or to '{label}=' to ignore it."
            )
        else:
            remedy = f"Set {_SETTING} to '{label}=CLASS', or to '{label}=' to ignore it."
        if len(self.classes) > 2:
            example = suggest_label_mapping(label, self.classes)
            remedy += f" It may stand for several: --labels {example}."
        return remedy


def suggest_label_mapping(label: str, run_classes: Sequence[str]) -> str:
    """Return an example of --labels for `label`, which is not one of `run_classes`."""
    carcinomas = [name for name in run_classes if find_bach_class(name) in bach.CARCINOMAS]
    others = [name for name in run_classes if name not in carcinomas]
    is_bach_run = all(map(find_bach_class, run_classes)) and carcinomas and others
    if is_bach_run and canonicalize_label(label) in _MALIGNANT:
        return f"benign={'+'.join(others)},{label}={'+'.join(carcinomas)}"
    return f"{label}={'+'.join(run_classes[-2:] if len(run_classes) > 2 else run_classes[-1:])}"
