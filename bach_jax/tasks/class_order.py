"""What class names imply: the negative class, the cancer classes and the order of severity.

All patterns match the result of `canonicalize_label`, which is lowercase and has no spaces.
"""

import re
from collections.abc import Sequence

from bach_jax.cohorts.labels import AddedClass, canonicalize_label, find_bach_class

Ranks = Sequence[int] | None  # each class's rank of severity; None if the classes have no order

_NORMAL = "normal(tissue)?|healthy|clear|control"
_MALIGNANT = "malignant|cancer(ous)?|carcinoma|tumor|metasta(sis|tic)"
_IN_SITU, _INVASIVE = "insitu|dcis", f"invasive|idc|{_MALIGNANT}"
# Common names of a negative class, by priority: `benign` is a lesion if there is a `normal` class.
_NEGATIVES = (
    _NORMAL,
    "(?!triple).*neg(ative)?|.+[-−–]",
    f"no(ne)?|false|0|absent|no[nt]?({_MALIGNANT})",
    "(.*[^a-z])?wt|.*wild(type)?|(braf|egfr|idh|[khn]?ras|alk|pten|pole)wt|mss|pmmr|mmrp",
    "benign",
)
# These names denote the negative class only if there are two classes.
_NEGATIVES_OF_TWO = (
    "no[nt].+|un(mutated|methylated|amplified)|others?|rest",
    "low.*|.*low|msil|hrp",
)
_POSITIVE = f"{_MALIGNANT}|invasive|.*pos(itive)?|.+\\+|yes|true|.*mut(ant|ated|ation)?|msih?|dmmr"
# Each scale lists its levels from the least severe. A negative class ranks below them all.
_SEVERITY_SCALES = (
    ("benign", "atypi(a|cal)|adh", _IN_SITU, _INVASIVE),
    ("low(grade)?", "intermediate(grade)?", "high(grade)?"),
    tuple(f"(g|grade|gleason|isup)-?{number}" for number in range(11)),
)


def _find_matches(pattern: str, classes: Sequence[str]) -> list[int]:
    names = map(canonicalize_label, classes)
    return [index for index, name in enumerate(names) if re.fullmatch(pattern, name)]


def _find_only_match(pattern: str, classes: Sequence[str]) -> int | None:
    indices = _find_matches(pattern, _list_trained(classes)) or _find_matches(pattern, classes)
    return indices[0] if len(indices) == 1 else None


def _list_trained(classes: Sequence[str]) -> list[str]:
    """Leave out the classes that `refit` added, which come last."""
    return [name for name in classes if not isinstance(name, AddedClass)]


def find_negative_class(classes: Sequence[str]) -> int | None:
    """Return the index of the class with a name such as normal, WT or MSS."""
    for pattern in _NEGATIVES + (_NEGATIVES_OF_TWO if len(_list_trained(classes)) == 2 else ()):
        if (index := _find_only_match(pattern, classes)) is not None:
            return index
    return None


def rank_by_severity(classes: Sequence[str]) -> list[int] | None:
    """Return each class's rank, 0 for the least severe, or None if the names imply no order."""
    if not (order := sort_by_severity(classes)):
        return None
    order = [index for index in range(len(classes)) if index not in order] + order
    return [order.index(index) for index in range(len(classes))]


def sort_by_severity(classes: Sequence[str]) -> list[int]:
    """Return the indices from the least severe class, or [] if the names imply no order.

    An added class is left out unless its name is on the scale of the others.
    """
    negative, trained = find_negative_class(classes), _list_trained(classes)
    for scale in _SEVERITY_SCALES:
        matches = [negative, *(_find_only_match(pattern, classes) for pattern in scale)]
        order = list(dict.fromkeys(index for index in matches if index is not None))
        if set(order).issuperset(range(len(trained))):
            return order
    if len(trained) != 2:
        return []
    negative = find_negative_class(trained)
    positive = _find_only_match(_POSITIVE, trained) if negative is None else 1 - negative
    return [] if positive is None else [1 - positive, positive]


def find_synonym_class(name: str, classes: Sequence[str]) -> str | None:
    """Return the class at the same level of severity as `name`, such as InSitu for DCIS."""
    for pattern in (_NORMAL, *(level for scale in _SEVERITY_SCALES for level in scale)):
        if _find_matches(pattern, [name]) and (indices := _find_matches(pattern, classes)):
            return classes[indices[0]]
    return None


def find_class(name: str | None, classes: Sequence[str]) -> int | None:
    """Return the index of the class that `name` denotes, in any spelling."""
    return _find_only_match(re.escape(canonicalize_label(name)), classes) if name else None


def find_cancer_classes(classes: Sequence[str]) -> list[int]:
    """Return the indices of the classes whose names denote cancer, or [] if all of them do."""
    indices = _find_matches(f"{_IN_SITU}|{_INVASIVE}", classes)
    return indices if len(indices) < len(classes) else []


def has_bach_names(classes: Sequence[str]) -> bool:
    """Return whether every trained class is one of BACH's four, in any spelling."""
    return all(map(find_bach_class, _list_trained(classes)))
