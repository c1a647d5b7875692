"""Parses a table's column of numbers, whichever decimal separator it uses."""

import math
import re
from collections.abc import Sequence

from bach_jax.core.errors import InputError
from bach_jax.io.table_cells import normalize_id

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_POINTS_AND_COMMA = re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+,\d+")  # as in 1.234,5
_GROUP_SPACE = re.compile(r"(?<=\d) (?=\d{3}\b)")  # as in 1 234
_MAX_MAGNITUDE = 1e15  # squares of larger values overflow float32


def parse_number(text: str) -> float | None:
    """Return None unless `text` is a number with a decimal point, of a usable magnitude."""
    value = float(text) if _NUMBER.fullmatch(text) else math.inf
    return value if abs(value) <= _MAX_MAGNITUDE else None


def format_number(value: float) -> str:
    """Return the shortest text that parses to `value`, so that 3, 3.0 and 3,0 are one label."""
    return repr(value + 0.0).removesuffix(".0")


def normalize_numbers(cells: Sequence[str], description: str) -> list[str]:
    """Rewrite the numbers among `cells` with `format_number`. Other cells are unchanged.

    `description` names the column in an error message.
    """
    texts = {cell: _GROUP_SPACE.sub("", normalize_id(cell)) for cell in cells if cell}
    if all(text.endswith("%") for text in texts.values()):
        texts = {cell: text.removesuffix("%").strip() for cell, text in texts.items()}
    if any(map(_POINTS_AND_COMMA.fullmatch, texts.values())):
        texts = {cell: re.sub(r"\.(?=\d{3}\b)", "", text) for cell, text in texts.items()}
    numeric = [text for text in texts.values() if parse_number(text.replace(",", "")) is not None]
    with_commas = [text for text in numeric if "," in text]
    has_points = any("." in text for text in numeric)
    are_thousands = all(map(_THOUSANDS.fullmatch, with_commas))
    if with_commas and are_thousands != has_points:
        raise InputError(
            f"{description} has the value '{with_commas[0]}', whose comma could separate decimals "
            "or thousands. Save its numbers with a decimal point and no thousands separator."
        )
    values = {
        cell: parse_number(text.replace(",", "" if are_thousands else "."))
        for cell, text in texts.items()
    }
    return [cell if (x := values.get(cell)) is None else format_number(x) for cell in cells]
