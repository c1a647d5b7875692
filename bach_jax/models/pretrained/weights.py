"""Finds, fetches and reads pretrained weights."""

import json
import logging
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from bach_jax.config.known_weights import (
    GENERAL_WEIGHTS,
    IMAGENET_WEIGHTS,
    PATHOLOGY_ENCODERS,
    WEIGHT_FILES,
    WEIGHT_SUFFIXES,
    find_encoder_by_name,
    find_scaling,
)
from bach_jax.core.cache.entries import get_download_path
from bach_jax.core.download import download_file
from bach_jax.core.errors import InputError
from bach_jax.core.files import compute_file_hash
from bach_jax.models.pretrained.hub import Repository, UnreachableError, get_commit
from bach_jax.models.pretrained.pth import read_pth
from bach_jax.models.pretrained.vit_checkpoints import read_config_scaling

_log = logging.getLogger(__name__)

_REMEDY = "set model.weights to a .pth or .safetensors file, or to 'none' for a random start"


def read_weights(weights: str, backbone: str) -> dict[str, np.ndarray]:
    """Read the tensors that `model.weights` names, with torch's names and layout."""
    path = _locate_weights(weights, backbone)
    _check_known_hash(path, _find_repository(weights, backbone))
    try:
        if path.suffix.lower() == ".safetensors":
            tensors = safetensors.numpy.load_file(path, backend="pread")  # mmap would double RSS
        else:
            tensors = read_pth(path)
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise InputError(
            f"Cannot read the weights in {path}: {error}. "
            "Give a complete .safetensors file, or a .pth file saved from model.state_dict()."
        ) from error
    # DataParallel adds the prefix.
    return {name.removeprefix("module."): value for name, value in tensors.items()}


def get_weights_revision(weights: str, backbone: str) -> str:
    """Return `commit <hash>` for weights from the hub, `sha256 <hash>` for a file, or ""."""
    if weights == "none":
        return ""
    path = _locate_weights(weights, backbone)
    if _find_repository(weights, backbone):
        return f"commit {get_commit(path)}"
    return f"sha256 {compute_file_hash(path, 'sha256')}"


def read_config(weights: str, backbone: str) -> dict[str, Any]:
    """Read the checkpoint's JSON config files, from the hub or from its directory."""
    repository, local = _find_repository(weights, backbone), _find_local_file(weights)
    is_known = bool(find_scaling(weights))
    if repository:  # the branch may have moved since the weights were cached
        repository = repository._replace(revision=get_commit(_fetch_weights(repository)))

    def read_json(name: str) -> dict[str, Any]:
        path = local.parent / name if local else None
        if repository:
            path = _fetch_optional_file(repository, name, warn=not is_known)
        if not (path and path.exists()):
            return {}
        try:
            return dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise InputError(f"{path} is not a model's config ({error}). Replace it.") from error

    config = read_json("config.json")
    # timm has only one file. The second is needed only for the input scaling.
    if "pretrained_cfg" in config or is_known:
        return config
    return config | read_json("preprocessor_config.json")


def check_scaling(
    weights: str, backbone: str, mean: tuple[float, ...], std: tuple[float, ...]
) -> None:
    """Reject a checkpoint whose input scaling differs from the encoder's `mean` and `std`."""
    if weights == "imagenet" or weights in GENERAL_WEIGHTS:
        return
    config_scaling = read_config_scaling(read_config(weights, backbone), weights)
    if config_scaling and not np.allclose(config_scaling, (mean, std), atol=1e-3):
        raise InputError(
            f"The config of {weights} requires inputs with mean {config_scaling.mean} and std "
            f"{config_scaling.std}, but model.backbone={backbone} uses mean {mean} and std {std}. "
            "Choose weights that were trained with that scaling."
        )


def _find_local_file(weights: str) -> Path | None:
    """Return the file `weights`, or the weights file in a directory from `save_pretrained`."""
    path = Path(weights).expanduser()
    paths = filter(Path.is_file, [path, *(path / name for name in WEIGHT_FILES)])
    return None if weights == "imagenet" else next(paths, None)


def _find_repository(weights: str, backbone: str) -> Repository | None:
    """Return the hub repository of `weights`. A local file or directory takes precedence."""
    if weights == "imagenet":
        return (
            Repository.from_string(IMAGENET_WEIGHTS[backbone].source)
            if backbone in IMAGENET_WEIGHTS
            else None
        )
    if _find_local_file(weights) or Path(weights).suffix.lower() in WEIGHT_SUFFIXES:
        return None
    name, at, revision = weights.partition("@")
    # An id keeps its case, since the hub's cache distinguishes MahmoodLab/uni from MahmoodLab/UNI.
    if "/" not in name and (encoder := find_encoder_by_name(name)):
        name = encoder.source
    return Repository.from_string(name + at + revision)


def _locate_weights(weights: str, backbone: str) -> Path:
    if repository := _find_repository(weights, backbone):
        return _fetch_weights(repository)
    if local := _find_local_file(weights):
        return local
    if weights != "imagenet":
        raise InputError(
            f"model.weights={weights} is not a file. Give 'imagenet', 'none', a Hugging Face id, "
            f"a .pth or .safetensors file, or one of {', '.join(PATHOLOGY_ENCODERS)}."
        )
    if backbone not in IMAGENET_WEIGHTS:
        raise InputError(f"model.backbone={backbone} has no ImageNet weights: {_REMEDY}.")
    record = IMAGENET_WEIGHTS[backbone]
    path = get_download_path("weights", record.source)
    return download_file(record.source, path, "sha256", record.sha256, _REMEDY)


def _fetch_optional_file(repository: Repository, name: str, warn: bool) -> Path | None:
    try:
        return repository.fetch_file(name, _REMEDY)
    except UnreachableError:
        if warn:
            command = f"hf download {repository.id} {name} --revision {repository.revision}"
            _log.warning(
                "Hugging Face is out of reach, and its cache has no %s for %s. If the repository "
                "has one, run `%s` where it can be reached.",
                name,
                repository.id,
                command,
            )
        return None


def _fetch_weights(repository: Repository) -> Path:
    names = list(WEIGHT_FILES)
    record = GENERAL_WEIGHTS.get(str(repository))  # its hash is that of the first file
    if encoder := find_encoder_by_name(repository.id):
        names.sort(key=lambda name: name != encoder.file_name)
    if not record:  # offline, the hub cannot confirm that the first file is absent
        names.sort(key=lambda name: not repository.has_cached(name))
    path = next(filter(None, (repository.fetch_file(name, _REMEDY) for name in names)), None)
    if not path:
        raise InputError(f"{repository} has no {' or '.join(names)}. Check the id, or {_REMEDY}.")
    return path


def _check_known_hash(path: Path, repository: Repository | None) -> None:
    record = GENERAL_WEIGHTS.get(str(repository))
    if record and compute_file_hash(path, "sha256") != record.sha256:
        raise InputError(
            f"The weights of {repository} have the wrong checksum. "
            f"Delete {path.resolve()} and run the command again."
        )
