"""A packed model, which is a run directory without its cohort, and its download."""

import dataclasses
import difflib
import json
import logging
import re
from pathlib import Path
from typing import Any

from bach_jax.core.errors import InputError
from bach_jax.core.files import compute_file_hash
from bach_jax.models.pretrained.hub import Repository, get_commit

MANIFEST = "run.json"
# The only files that are read or downloaded beside the manifest. None is code or a pickle.
_DATA_FILE = re.compile(
    r"frozen\.safetensors|fold_\d{1,4}/(model\.safetensors|(pooling|maps|covariates)\.json)"
)
_REMEDY = "give the directory of a run or of a packed model"


@dataclasses.dataclass(frozen=True)
class PackRecord:
    """What a packed model stores instead of its cohort."""

    files: dict[str, str]  # the SHA-256 of each data file
    summary: dict[str, Any]  # the counts and metrics of its model card
    image_size: list[int] | None  # the most common width and height of the training ROIs

    def __post_init__(self) -> None:
        if not all(map(_DATA_FILE.fullmatch, self.files.keys())):
            raise TypeError(
                "a packed model holds only weights and pooling, maps and covariates.json"
            )

    def check_files(self, directory: Path) -> None:
        """A missing pooling.json, for example, would silently disable the calibration."""
        for name, digest in self.files.items():
            path = directory / name
            if not (path.is_file() and compute_file_hash(path, "sha256") == digest):
                raise InputError(
                    f"{path} is missing, or is not the file that was packed. Delete it, and copy "
                    "or download the model again. A git clone needs git-lfs."
                )


def resolve_run_path(path: Path) -> Path:
    """Return the existing directory that `path` names. A Hugging Face id is downloaded."""
    if path.exists():
        return path
    repository = Repository.from_string(path.as_posix())
    if not repository:
        raise InputError(_describe_missing_run(path))
    # Training writes to runs/, so a mistyped local path must not fetch a stranger's runs/best.
    is_local = path.parent.is_dir() or path.parent.name == "runs"
    if is_local and not repository.revision:
        raise InputError(
            f"{_describe_missing_run(path)} If you mean a model on Hugging Face, write {path}@main."
        )
    try:
        return _download_pack(repository)
    except InputError as error:
        raise InputError(f"There is no directory {path}. {error}") from error


def _describe_missing_run(path: Path) -> str:
    run_names = [manifest.parent.name for manifest in path.parent.glob(f"*/{MANIFEST}")]
    nearest = difflib.get_close_matches(path.name, run_names, n=1)
    hint = f"Did you mean {path.with_name(nearest[0])}?" if nearest else f"{_REMEDY.capitalize()}."
    return f"{path} is not a run directory: it does not exist. {hint}"


def _download_pack(repository: Repository) -> Path:
    manifest = repository.fetch_file(MANIFEST, _REMEDY, refresh=True)
    not_packed = InputError(f"{repository} on Hugging Face was not written by `bach-jax pack`.")
    if not manifest:
        raise not_packed
    try:
        names = PackRecord(json.loads(manifest.read_bytes())["packed"]["files"], {}, None).files
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise not_packed from error
    # The branch may move during the download, so the data files come from the manifest's commit.
    pinned = repository._replace(revision=get_commit(manifest))
    logging.getLogger(__name__).info("Model: %s, from Hugging Face.", pinned)
    for name in names:
        if not pinned.fetch_file(name, _REMEDY):
            raise InputError(f"{repository} on Hugging Face lacks {name}. Ask its owner for that.")
    return manifest.parent
