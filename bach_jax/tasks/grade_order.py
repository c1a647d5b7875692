"""Finds the order of an ordinal task's grades, where their names leave no doubt.

All patterns match the result of `canonicalize_label`, which is lowercase and has no spaces.
"""

import re
from collections.abc import Sequence

from bach_jax.cohorts.labels import canonicalize_label
from bach_jax.tasks.class_order import rank_by_severity

type _Position = tuple[str, tuple]  # the name of a scale, and a sort key on that scale

_BELOW_ALL_SCALES = ("normal|none|absent|negative", "benign")
_WORD_SCALES = (
    ("verylow", "low(grade)?", "(intermediate|medium|mid|moderate)(grade)?", "high(grade)?"),
    ("minimal", "mild|weak", "moderate", "severe|marked|strong"),
    tuple(f"{word}(differentiated)?" for word in ("well", "moderate(ly)?", "poor(ly)?", "un")),
)
_ROMAN_NUMERALS = ("0", "i", "ii", "iii", "iv", "v")  # X marks an unknown grade


def order_grades(grades: Sequence[str]) -> list[str] | None:
    """Return `grades` from the lowest to the highest, or None if their names imply no order."""
    names = list(map(canonicalize_label, grades))
    positions = [dict(_list_positions(name)) for name in names]
    has_word = any("below" in by_scale for by_scale in positions)
    # The word may be the middle grade, as in low, normal, high.
    if {"low", "normal"} <= {*names} or (has_word and any(x.startswith("-") for x in names)):
        return None
    scales = {scale for by_scale in positions for scale in by_scale} - {"below"}
    for scale in sorted(scales):
        keys = [by_scale.get(scale) or by_scale.get("below") for by_scale in positions]
        if None not in keys and len(set(keys)) == len(keys):
            return [grade for _, grade in sorted(zip(keys, grades, strict=True))]
    ranks = rank_by_severity(grades)
    return [grade for _, grade in sorted(zip(ranks, grades, strict=True))] if ranks else None


def _list_positions(name: str) -> list[_Position]:
    positions: list[_Position] = [
        ("below", (float("-inf"), index))
        for index, pattern in enumerate(_BELOW_ALL_SCALES)
        if re.fullmatch(pattern, name)
    ]
    for scale_index, scale in enumerate(_WORD_SCALES):
        levels = (level for level, pattern in enumerate(scale) if re.fullmatch(pattern, name))
        positions += [(f"words {scale_index}", (level,)) for level in levels]
    if match := re.fullmatch(r"(\D*)(\d)\+(\d)(=\d+)?", name):  # Gleason's 4+3 is above 3+4
        positions.append((f"sum {match[1]}", (int(match[2]) + int(match[3]), int(match[2]))))
    if match := re.fullmatch(r"([a-z]+-?|)(-?\d+(?:\.\d+)?)([a-d+]?)", name):  # G2, pT1a, 3+
        positions.append((f"number {match[1]}", (float(match[2]), match[3])))
    if match := re.fullmatch(
        f"(stage|grade|g|who|cin|)-?({'|'.join(_ROMAN_NUMERALS)})([a-c]?)", name
    ):
        positions.append((f"roman {match[1]}", (_ROMAN_NUMERALS.index(match[2]), match[3])))
    return positions
