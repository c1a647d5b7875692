"""Maps a run's classes to those of an evaluation, in which `--labels` may merge several."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from bach_jax.cohorts.labels import SLIDE_LABEL, canonicalize_label, parse_label_pairs
from bach_jax.core.errors import InputError
from bach_jax.tasks.class_order import Ranks, rank_by_severity


@dataclasses.dataclass(frozen=True)
class ClassMap:
    members: Mapping[str, Sequence[str]]  # evaluated class -> the run's classes that it contains
    run_classes: Sequence[str]
    renames: str = ""  # --labels in the syntax of data.labels: one run class per label

    @classmethod
    def parse(cls, labels: str | None, run_classes: Sequence[str]) -> ClassMap:
        """Parse `benign=Normal+Benign,DCIS=InSitu`. A class that is not named is unchanged."""
        renames = []
        labels_by_group: dict[tuple[str, ...], list[str]] = {}
        for label, target in parse_label_pairs(labels):
            if target not in ("", SLIDE_LABEL):
                targets = _parse_class_names(target, run_classes)
                if not targets:
                    raise InputError(
                        f"--labels has '{label}={target}', and the run's classes are "
                        f"{', '.join(run_classes)}. Write those after the = sign, joined by +."
                    )
                group = tuple(name for name in run_classes if name in targets)
                labels_by_group.setdefault(group, []).append(label)
                target = group[0]
            renames.append(f"{label}={target}")
        return cls(_resolve_members(labels_by_group, run_classes), run_classes, ",".join(renames))

    @property
    def classes(self) -> list[str]:
        return list(self.members)

    @property
    def has_merged_classes(self) -> bool:
        return len(self.members) < len(self.run_classes)

    @property
    def merged_names(self) -> dict[str, str]:
        """The evaluated class that contains each of the run's classes."""
        return {run_class: name for name, members in self.members.items() for run_class in members}

    def merge_probabilities(self, probabilities: np.ndarray) -> np.ndarray:
        """Sum [..., run classes] to [..., evaluated classes]."""
        if not self.has_merged_classes:
            return probabilities
        matrix = [
            [run_class in members for members in self.members.values()]
            for run_class in self.run_classes
        ]
        return (probabilities @ np.array(matrix, probabilities.dtype)).clip(max=1)

    def rank_merged_classes(self) -> Ranks:
        """Return None unless the run's classes have an order, and only adjacent ones are merged."""
        if not (run_ranks := rank_by_severity(self.run_classes)):
            return None
        by_severity = sorted(zip(run_ranks, self.run_classes, strict=True))
        names = [self.merged_names[run_class] for _, run_class in by_severity]
        order = [name for name, _ in itertools.groupby(names)]
        return list(map(order.index, self.classes)) if len(order) == len(self.classes) else None

    def __str__(self) -> str:
        """Format as `benign = Normal + Benign; malignant = InSitu + Invasive`."""
        merged = {name: members for name, members in self.members.items() if len(members) > 1}
        return "; ".join(f"{name} = {' + '.join(members)}" for name, members in merged.items())


def _parse_class_names(text: str, classes: Sequence[str]) -> list[str]:
    """Return the classes in `A+B`, or [] if one is unknown. A name may contain +, as HER2+ does."""
    classes_by_key = {canonicalize_label(name): name for name in classes}
    if canonicalize_label(text) in classes_by_key:
        return [classes_by_key[canonicalize_label(text)]]
    for end in (i for i, character in enumerate(text) if character == "+"):
        first = classes_by_key.get(canonicalize_label(text[:end]))
        if first and (others := _parse_class_names(text[end + 1 :], classes)):
            return [first, *others]
    return []


def _resolve_members(
    labels_by_group: Mapping[tuple[str, ...], list[str]], run_classes: Sequence[str]
) -> dict[str, Sequence[str]]:
    merged = [group for group in labels_by_group if len(group) > 1]
    if not merged:
        return {name: [name] for name in run_classes}
    groups: dict[str, tuple[str, ...]] = {}
    for group, labels in labels_by_group.items():
        for run_class in group:
            if (other := groups.setdefault(run_class, group)) != group:
                raise InputError(
                    f"--labels puts {run_class} in both '{labels_by_group[other][0]}' and "
                    f"'{labels[0]}'. Give the two labels the same classes, or none in common."
                )

    members: dict[str, Sequence[str]] = {}
    for group in dict.fromkeys(groups.get(run_class, (run_class,)) for run_class in run_classes):
        labels = labels_by_group.get(group, [])
        name = labels[0] if len(labels) == 1 and labels[0] else "+".join(group)
        if canonicalize_label(name) in map(canonicalize_label, members):
            raise InputError(
                f"--labels makes two classes called {name}, since one of the run's has that name. "
                "Write that one after an = sign too."
            )
        members[name] = list(group)
    if len(members) < 2:
        raise InputError("--labels merges all of the run's classes into one. Leave two or more.")
    return members
