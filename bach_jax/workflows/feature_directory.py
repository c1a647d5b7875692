"""The output directory of `embed`, to which jobs on many hosts may write at once.

It has no lock and no journal. Each file records its recipe and source, and is written atomically.
"""

import contextlib
import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import imagecodecs
from PIL import Image

from bach_jax.core.errors import InputError
from bach_jax.core.files import compute_file_hash, compute_short_hash
from bach_jax.features.bag_files import BagFile, open_bag
from bach_jax.features.bags import Bag, write_bag
from bach_jax.features.recipe import read_recipe
from bach_jax.images.tissue_options import DEFAULT_TISSUE_OPTIONS, TissueOptions
from bach_jax.io import mask_thumbnails
from bach_jax.io.image_files import is_feature_file
from bach_jax.io.listing import list_files
from bach_jax.io.shared_directory import (
    check_is_writable,
    remove_abandoned_directories,
    write_atomically,
)
from bach_jax.io.slide_files import get_modification_time, list_slide_files
from bach_jax.reports.quality_page import QUALITY_PAGE, QUALITY_PAGE_MARK, render_quality_page
from bach_jax.runs.run import is_run

_SAMPLED_CHUNK_COUNT, _SAMPLED_CHUNK_BYTES = 64, 2**14


class MixedFeaturesError(InputError):
    """The directory has features of another recipe. It ends the command, not just one input."""


class SourceIdentity(NamedTuple):
    """Identifies the image file from which a feature file is computed."""

    path: Path
    is_slide: bool
    attributes: dict[str, str]  # to store in the feature file

    @classmethod
    def from_path(
        cls, path: Path, is_slide: bool, mpp: float, options: TissueOptions
    ) -> SourceIdentity:
        with _convert_read_errors(path):
            attributes = {
                "source_content": hash_source_content(path, is_slide),
                "source_path": compute_short_hash(str(path.resolve())),  # a path may name a patient
                "source_mpp": f"{mpp:.6g}",
                "source_mtime": str(get_modification_time(path)),
            }
            if is_slide and options != DEFAULT_TISSUE_OPTIONS:
                attributes["tissue_options"] = options.compute_hash(path)
        return cls(path, is_slide, attributes)

    def compute_full_hash(self) -> str:
        if not self.is_slide:
            return self.attributes["source_content"]
        with _convert_read_errors(self.path):
            paths = list_slide_files(self.path)
            return compute_short_hash(list(map(_compute_checksum, paths)))

    def matches(self, file: BagFile, attribute: str) -> bool:
        return file.attributes.get(attribute) == self.attributes.get(attribute)

    def is_unchanged(self, file: BagFile) -> bool:
        """A whole slide is read only if its modification time differs from the recorded one."""
        if not all(
            self.matches(file, x) for x in ("source_content", "source_mpp", "tissue_options")
        ):
            return False
        if not self.is_slide or self.matches(file, "source_mtime"):
            return True
        if full_hash := file.attributes.get("source_full_hash"):
            return full_hash == self.compute_full_hash()
        return int(self.attributes["source_mtime"]) <= file.size_and_mtime[1]


@contextlib.contextmanager
def _convert_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}). Check the path.") from error


def _compute_checksum(path: Path) -> tuple[int, int]:
    """Return the size and the CRC, which detect edits at a tenth of the cost of SHA-256."""
    checksum, buffer = 0, memoryview(bytearray(2**20))
    with path.open("rb") as file:
        while count := file.readinto(buffer):
            checksum = imagecodecs.deflate_crc32(buffer[:count], checksum)
        return file.tell(), checksum


def hash_source_content(path: Path, is_slide: bool) -> str:
    """Return the `source_content` attribute of the feature file of the image at `path`."""
    with _convert_read_errors(path):
        return _hash_sampled_chunks(path) if is_slide else compute_file_hash(path, "sha256")


def _hash_sampled_chunks(path: Path) -> str:
    """Identify a slide at any path, without reading all of it."""
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for index in range(_SAMPLED_CHUNK_COUNT):
            file.seek(max(size - _SAMPLED_CHUNK_BYTES, 0) * index // (_SAMPLED_CHUNK_COUNT - 1))
            digest.update(file.read(_SAMPLED_CHUNK_BYTES))
    return digest.hexdigest()


class FeatureDirectory:
    def __init__(self, path: Path, recipe: Mapping[str, Any], code_hash: str) -> None:
        """Raise if `path` is not writable, or contains features of another `recipe`."""
        if is_run(path):
            raise InputError(f"--out {path} is a run directory. Choose another.")
        self.path, self._recipe, self._code_hash = path, recipe, code_hash
        self._checked_paths: set[Path] = set()
        self._has_written = False
        self.outdated_paths: list[Path] = []  # finished files with another `code_hash`
        check_is_writable(path)
        self._check_recipes()
        remove_abandoned_directories(path)

    def is_finished(self, path: Path, source: SourceIdentity) -> bool:
        """Raise InputError if writing to `path` would destroy an unrelated file."""
        file = self._open_replaceable(path, source)
        if not (file and source.is_unchanged(file)):
            return False
        if file.attributes.get("code") != self._code_hash:
            self.outdated_paths.append(path)
        return True

    def _open_replaceable(self, path: Path, source: SourceIdentity) -> BagFile | None:
        """Return the file at `path`, if any. Refuse all but earlier features of `source`."""
        if not path.exists(follow_symlinks=False):
            return None
        try:
            file = open_bag(path)
        except InputError as error:
            raise InputError(f"{path} would be lost, and cannot be kept: {error}") from error
        self._check_recipe(file)
        if not (source.matches(file, "source_content") or source.matches(file, "source_path")):
            raise InputError(
                f"{path} holds the features of another image of that name. Rename the image, "
                "choose another --out, or delete that file."
            )
        return file

    def write_bag(
        self, path: Path, bag: Bag, source: SourceIdentity, attributes: Mapping[str, str]
    ) -> None:
        # Another job may have written since the first check. After this write, it sees this recipe.
        if not self._has_written:
            self._check_recipes()
        self._open_replaceable(path, source)
        provenance = {"recipe": json.dumps(self._recipe), "code": self._code_hash}
        attributes = {**provenance, **source.attributes, **attributes}
        write_atomically(path, lambda temporary: write_bag(temporary, bag, path.stem, attributes))
        self._has_written = True

    def write_mask(
        self, bag_path: Path, thumbnail: Image.Image, counts: mask_thumbnails.TileCounts
    ) -> None:
        path = bag_path.with_name(bag_path.stem + mask_thumbnails.SUFFIX)
        if path.exists(follow_symlinks=False) and not mask_thumbnails.is_mask_thumbnail(path):
            raise InputError(f"{path} would be lost: `embed` did not write it. Move it.")
        write_atomically(
            path,
            lambda temporary: mask_thumbnails.save_mask_thumbnail(temporary, thumbnail, counts),
        )

    def write_quality_page(self) -> Path | None:
        """List every slide in the directory, including other jobs'. Without any, return None."""
        path = self.path / QUALITY_PAGE
        thumbnails = filter(
            mask_thumbnails.is_mask_thumbnail, self.path.rglob(f"*{mask_thumbnails.SUFFIX}")
        )
        counts = {
            x.relative_to(self.path).as_posix(): mask_thumbnails.read_tile_counts(x)
            for x in thumbnails
        }
        if not counts:
            return None
        page = render_quality_page(counts).encode(errors="replace")
        existing = path.read_bytes() if path.exists() else QUALITY_PAGE_MARK
        if QUALITY_PAGE_MARK not in existing:
            raise InputError(f"{path} would be lost: `embed` did not write it. Move it.")

        def write_page(temporary_path: Path) -> None:
            temporary_path.write_bytes(page)

        if existing != page:
            write_atomically(path, write_page)
        return path

    def _check_recipes(self) -> None:
        paths = (self.path / name for name in list_files(self.path, skip_unreadable=True))
        for path in sorted(set(filter(is_feature_file, paths)) - self._checked_paths):
            self._checked_paths.add(path)
            try:
                file = open_bag(path)
            except InputError:  # it is not a feature file, and is left unchanged
                continue
            self._check_recipe(file)

    def _check_recipe(self, file: BagFile) -> None:
        remedy = "One directory holds one kind of features. Choose another --out."
        if (recipe := read_recipe(file)) is None:
            raise MixedFeaturesError(f"{file.path} holds another tool's features. {remedy}")
        for key, expected in self._recipe.items():
            if recipe.get(key) != expected:
                raise MixedFeaturesError(
                    f"{file.path} was made with {key} {recipe.get(key)}, and this command has "
                    f"{expected}. {remedy}"
                )
