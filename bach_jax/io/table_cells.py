"""Normalizes a table's cells: markers of missing values, and invisible characters."""

import functools
import re
import unicodedata
from collections.abc import Sequence

BOOLEANS = dict.fromkeys(("1", "true", "yes"), True) | dict.fromkeys(("0", "false", "no"), False)
_MISSING_MARKER = re.compile(
    r"|n/?a|n\.a\.?|nan|nat|null|<na>|\\n|\.|\?+"  # R, pandas, SQL, SAS and Stata
    r"|#[a-z/\d]+[!?]|#n/a|err:\d+|\((blank|empty)\)"  # spreadsheets
    r"|'?--+|\[(completed|discrepancy|pending|redacted|unknown|not [a-z ]+)\]"  # GDC and TCGA
    r"|not[ _](available|applicable|evaluated|reported|assessed|allowed[ _]to[ _]collect)"
    r"|unknown|missing",
    re.IGNORECASE,
)
_PLUS_SCORE = re.compile(r"\d?\++|\+/-|±")
_MINUS_SIGN = "\N{MINUS SIGN}"
# Control characters but whitespace, and default-ignorable characters outside the category Cf.
_IGNORABLE = re.compile("[\x00-\x08\x0e-\x1f\x7f\u034f\u115f\u1160\u3164\ufe00-\ufe0f\uffa0]")
_QUOTES = "'\"`\u00b4\u2018\u2019\u201c\u201d\u02bc\u2032"


def remove_invisible_characters(text: str) -> str:
    """Remove zero-width spaces, soft hyphens, direction marks and the like."""
    text = _IGNORABLE.sub("", text)
    return text if text.isascii() else "".join(c for c in text if unicodedata.category(c) != "Cf")


@functools.lru_cache(2**16)
def parse_cell(cell: str) -> str:
    """Return the cell's text, or "" if it marks a missing value."""
    text = unicodedata.normalize("NFC", remove_invisible_characters(cell).strip())
    return "" if _MISSING_MARKER.fullmatch(text) else text


def parse_labels(cells: Sequence[str]) -> list[str]:
    """Parse a column of labels. A dash is a class beside `+` scores or a single other class."""
    labels = list(map(parse_cell, cells))
    dashes = {label for label in set(labels) if normalize_id(label) == "-"}
    classes = set(labels) - dashes - {""}
    if len(classes) < 2 or any(map(_PLUS_SCORE.fullmatch, classes)):
        return labels
    return ["" if label in dashes else label for label in labels]


def parse_patient(cell: str) -> str:
    """Like `parse_cell`, with further markers that could be a class but never an id."""
    patient = parse_cell(cell)
    return "" if normalize_id(patient).casefold() in ("", "none", "-") else patient


def normalize_id(text: str) -> str:
    """Return a key that ignores Unicode form, the type of dash, and quoting.

    Spreadsheets keep an id as text with a leading apostrophe, or as `="007"`.
    """
    text = remove_invisible_characters(text).strip().removeprefix('="').strip(_QUOTES)
    if not text.isascii():
        text = "".join(map(_normalize_character, unicodedata.normalize("NFKC", text)))
    return " ".join(text.split())


def _normalize_character(character: str) -> str:
    if character == _MINUS_SIGN or unicodedata.category(character) == "Pd":
        return "-"
    return str(unicodedata.decimal(character, character))
