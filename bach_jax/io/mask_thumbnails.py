"""The thumbnail of a slide's tissue and tiles that `embed` saves beside its features.

Its JPEG comment has the slide's tile counts, so that a slide without features has them too.
"""

import json
from pathlib import Path
from typing import NamedTuple

from PIL import Image

SUFFIX = ".mask.jpg"
_COMMENT = b"bach-jax tissue mask"  # stored in the JPEG, so that copies are recognized too


class TileCounts(NamedTuple):
    total: int
    kept: int
    artifacts: dict[str, int]  # whether or not those tiles are kept


def save_mask_thumbnail(path: Path, thumbnail: Image.Image, counts: TileCounts) -> None:
    thumbnail.save(path, "JPEG", quality=75, comment=_COMMENT + json.dumps(counts).encode())


def is_mask_thumbnail(path: Path) -> bool:
    return _read_comment(path).startswith(_COMMENT)


def read_tile_counts(path: Path) -> TileCounts | None:
    """Return None for any other file, and for a thumbnail of release 0.4.0."""
    try:
        return TileCounts(*json.loads(_read_comment(path).removeprefix(_COMMENT)))
    except ValueError, TypeError:
        return None


def _read_comment(path: Path) -> bytes:
    if not path.name.endswith(SUFFIX):
        return b""
    try:
        with Image.open(path, formats=["JPEG"]) as image:
            return image.info.get("comment", b"")
    except OSError, Image.DecompressionBombError:
        return b""
