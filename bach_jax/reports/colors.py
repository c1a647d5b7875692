"""The colors of charts and of overlays on tissue."""

import colorsys
import itertools
from collections.abc import Sequence

from bach_jax.cohorts.labels import find_bach_class

# The Okabe-Ito palette, which is distinguishable on white with color vision deficiencies.
CHART_COLORS = ("#0072B2", "#009E73", "#E69F00", "#D55E00", "#CC79A7", "#56B4E9", "#000000")

# That palette is not distinguishable at 50% opacity on H&E. These colors differ in lightness as
# well as in hue, so they remain distinct under protanopia, deuteranopia and tritanopia.
_BLUE, _YELLOW, _GREEN, _CYAN = [0, 0, 200], [255, 230, 0], [0, 100, 0], [0, 255, 255]
_OVERLAY_COLORS = (_BLUE, _YELLOW, _GREEN, _CYAN, [0, 0, 0], [255, 100, 100], [0, 100, 255])
_BACH_COLORS = {"Normal": _CYAN, "Benign": _GREEN, "InSitu": _YELLOW, "Invasive": _BLUE}
_GOLDEN_ANGLE = 0.382  # as a fraction of the hue circle; its multiples are spread evenly

EVIDENCE_COLOR = [0, 200, 0]  # differs from all class colors, as evidence can be for any class
SCORE_COLORS = [_BLUE, _YELLOW]  # of a negative and of a positive risk or standardized value


def get_class_colors(classes: Sequence[str]) -> list[list[int]]:
    """Returns RGB colors for the pages and QuPath. BACH's classes have fixed colors.

    Appending a class, as a refit does, keeps the colors of the others.
    """
    names = list(itertools.takewhile(bool, (find_bach_class(name) or "" for name in classes)))
    has_fixed_colors = len(set(names)) == len(names) >= min(2, len(classes))
    fixed = [_BACH_COLORS[name] for name in names] if has_fixed_colors else []
    others = (color for color in map(_get_overlay_color, itertools.count()) if color not in fixed)
    return [*fixed, *itertools.islice(others, len(classes) - len(fixed))]


def is_normal_class(name: str) -> bool:
    """Whether the class is normal tissue, which a slide page neither colors nor lists."""
    return find_bach_class(name) == "Normal"


def _get_overlay_color(index: int) -> list[int]:
    if index < len(_OVERLAY_COLORS):
        return _OVERLAY_COLORS[index]
    rgb = colorsys.hsv_to_rgb(index * _GOLDEN_ANGLE % 1, 1, (0.9, 0.6)[index % 2])
    return [round(255 * value) for value in rgb]
