"""The directory of assets that the pages of `predict` load: thumbnails, heat maps and links.

It is hidden, so that searches for input images skip it. An asset is named by the key of its input.
"""

import json
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from bach_jax.core.errors import InputError
from bach_jax.core.files import compute_short_hash, replace_atomically

ASSET_DIRECTORY = ".pages"
INDEX_FILE = "index.html"
LINKS_FILE = "links.js"
INPUTS_FILE = "originals.json"
THUMBNAIL_SUFFIX, PREVIEW_SUFFIX, HEAT_MAP_SUFFIX = ".small.jpg", ".large.jpg", ".js"
RECORD_SUFFIX = ".npz"  # read by `view`, and not served

_ASSET_NAME = re.compile(r"([0-9a-f]{16})(\.small\.jpg|\.large\.jpg|\.js|\.npz)")


def get_file_stamp(path: Path) -> list[int]:
    """Returns the size and mtime. It omits the ctime, which chown and hard links also change."""
    stat = path.stat()
    return [stat.st_size, stat.st_mtime_ns]


class LinkedFile(NamedTuple):
    """An input file, with its stamp at the time of prediction."""

    path: Path  # absolute
    stamp: list[int]

    @property
    def key(self) -> str:
        return compute_short_hash((str(self.path), self.stamp))

    def check_unchanged(self) -> None:
        if not self.path.is_file():
            raise InputError(f"{self.path} has been moved or deleted. Restore it.")
        if get_file_stamp(self.path) != self.stamp:
            raise InputError(f"{self.path} has changed since its prediction. Predict it again.")


def is_asset_name(name: str) -> bool:
    return bool(_ASSET_NAME.fullmatch(name)) and not name.endswith(RECORD_SUFFIX)


def write_asset(output_directory: Path, name: str, content: bytes) -> None:
    """Skips fsync, because there can be tens of thousands of assets."""
    (output_directory / ASSET_DIRECTORY).mkdir(exist_ok=True)
    (output_directory / ASSET_DIRECTORY / name).write_bytes(content)


def delete_unused_assets(
    output_directory: Path, keys: Collection[str], preview_keys: Collection[str]
) -> None:
    """Keeps the previews of `preview_keys`, and the other assets of `keys`."""
    for path in (output_directory / ASSET_DIRECTORY).iterdir():
        match = _ASSET_NAME.fullmatch(path.name)
        if match and match[1] not in (preview_keys if match[2] == PREVIEW_SUFFIX else keys):
            path.unlink()


def write_input_files(output_directory: Path, input_files: Iterable[LinkedFile]) -> None:
    """Records the only files outside `output_directory` that `bach-jax view` may open."""
    with replace_atomically(output_directory / ASSET_DIRECTORY / INPUTS_FILE) as temporary_path:
        temporary_path.write_text(json.dumps([[str(path), stamp] for path, stamp in input_files]))


def read_input_files(output_directory: Path) -> dict[str, LinkedFile]:
    path = output_directory / ASSET_DIRECTORY / INPUTS_FILE
    try:
        files = [LinkedFile(Path(name), stamp) for name, stamp in json.loads(path.read_bytes())]
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged. Run `bach-jax predict` again.") from error
    return {file.key: file for file in files}
