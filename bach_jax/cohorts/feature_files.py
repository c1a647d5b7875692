"""Finds the feature files that replace a cohort's slides."""

import collections
import dataclasses
from collections.abc import Collection, Sequence
from pathlib import Path, PurePosixPath

from bach_jax.cohorts.samples import Sample
from bach_jax.cohorts.table_paths import normalize_file_name, strip_float_suffix
from bach_jax.core.errors import InputError, format_list
from bach_jax.io.derived_images import log_excluded_images, remove_derived_images
from bach_jax.io.directories import make_absolute
from bach_jax.io.image_files import SUFFIXES, is_feature_file
from bach_jax.io.listing import list_files, select_feature_files
from bach_jax.io.slide_files import is_slide

MIL_HINT = "Only --config mil learns from files of tile features."


def get_slide_key(name: str) -> str:
    """Return the stem of a slide or feature file. TCGA's stems contain a dot."""
    path = PurePosixPath(normalize_file_name(name))
    has_suffix = path.suffix in SUFFIXES or is_feature_file(path.name)
    return strip_float_suffix((path.stem if has_suffix else path.name).removesuffix(".ome"))


type Directories = tuple[str, ...]  # the names of the directories in a path, outermost first


def _list_directories(path: str) -> Directories:
    parts = PurePosixPath(normalize_file_name(path)).parent.parts
    return tuple(part for part in parts if part not in ("/", ".."))


def _count_common_suffix(first: Directories, second: Directories) -> int:
    pairs = enumerate(zip(reversed(first), reversed(second), strict=False))
    return next((count for count, (a, b) in pairs if a != b), min(len(first), len(second)))


def _are_compatible(slide: Directories, file: Directories, shared: Collection[str]) -> bool:
    """`shared` names occur among both the slides and the files, and so must agree.

    Other names, such as `slides` or `h5_files`, do not distinguish slides.
    """
    if not slide or 0 < _count_common_suffix(slide, file) == min(len(slide), len(file)):
        return True
    return [name for name in slide if name in shared] == [name for name in file if name in shared]


class FeatureFinder:
    """Matches slides to the feature files below a directory, by name and by directories."""

    def __init__(self, directory: Path, names: Sequence[str] | None = None) -> None:
        """`names` limits the search to those files in `directory`."""
        if not directory.is_dir():
            raise InputError(
                f"{directory} is not a directory. Set data.features (--features for evaluate, "
                "--context for predict) to the directory of feature files."
            )
        self.directory = directory
        self._by_name: dict[str, dict[Path, Directories]] = collections.defaultdict(dict)
        self._directory_names: set[str] = set()
        for name in names or select_feature_files(list_files(directory)):
            directories = _list_directories(name)
            self._by_name[get_slide_key(name)][directory / name] = directories
            self._directory_names.update(directories)

    def find_all(self, names: Sequence[str]) -> list[Path]:
        paths = self.match_all(names)
        if missing := [name for name, path in zip(names, paths, strict=True) if not path]:
            raise InputError(
                f"{len(missing)} slides have no feature file in {self.directory}. Extract their "
                f"features, or remove them:{format_list(map(self._describe_missing, missing), 20)}"
            )
        return list(filter(None, paths))

    def match_all(self, names: Sequence[str]) -> list[Path | None]:
        """Return each slide's file or None. Raise if two slides would share a file."""
        directories = list(map(_list_directories, names))
        shared = self._directory_names & set().union(*directories)
        paths = [self._match(name, shared) for name in names]
        first_index: dict[Path, int] = {}
        for index, path in enumerate(paths):
            other = first_index.setdefault(path, index) if path else index
            pair = directories[other], directories[index]
            if _count_common_suffix(*pair) < min(map(len, pair)):
                raise InputError(
                    f"{path} could be the features of '{names[other]}' or of '{names[index]}'. "
                    "Put each slide's feature file in a directory named as the slide's is."
                )
        return paths

    def _match(self, name: str, shared: Collection[str]) -> Path | None:
        slide = _list_directories(name)
        scores = {
            path: _count_common_suffix(slide, _list_directories(path.as_posix()))
            for path, directories in self._by_name.get(get_slide_key(name), {}).items()
            if _are_compatible(slide, directories, shared)
        }
        best = [path for path, score in scores.items() if score == max(scores.values())]
        if len(best) > 1:
            raise InputError(
                f"The features of '{name}' could be {best[0]} or {best[1]}. Set data.features "
                "(--features for evaluate) to the directory of one encoder's files. If these are "
                "two slides, write each one's directory in the table."
            )
        return best[0] if best else None

    def _describe_missing(self, name: str) -> str:
        other = next(iter(self._by_name.get(get_slide_key(name), ())), None)
        return f"{name} ({other} is in another directory)" if other else name


def create_feature_finders(directories: str | Path | None) -> list[FeatureFinder]:
    """`directories` is `data.features`: one directory, or one for each magnification, as in A,B."""
    if not directories:
        return []
    is_single = make_absolute(directories).is_dir()  # its name may contain a comma
    names = [directories] if is_single else [name.strip() for name in str(directories).split(",")]
    return [FeatureFinder(make_absolute(name)) for name in names if name]


def attach_context_files(
    samples: Sequence[Sample], finders: Sequence[FeatureFinder]
) -> list[Sample]:
    columns = [finder.find_all([sample.path for sample in samples]) for finder in finders]
    return [
        dataclasses.replace(sample, context_files=tuple(column[index] for column in columns))
        for index, sample in enumerate(samples)
    ]


def find_images_without_features(
    root: Path, images: Sequence[str], features: Sequence[str]
) -> list[str]:
    """Log the other images, such as the thumbnails of CLAM and TRIDENT, as excluded."""
    names = set(map(get_slide_key, features))
    replaced = {name for name in images if get_slide_key(name) in names}
    log_excluded_images(root, replaced, "feature files of the same names are used instead")
    images = [name for name in images if name not in replaced]
    if not images:
        return []
    kept = set(remove_derived_images(root, [*images, *features], {}))  # s1_mask.png beside s1.h5
    return [name for name in images if name in kept]


def check_all_images_have_features(
    root: Path, images: Sequence[str], features: Sequence[str]
) -> None:
    if slide := next((name for name in images if is_slide(root / name)), None):
        raise InputError(
            f"{root} contains both slides, such as {slide}, and feature files, such as "
            f"{features[0]}. To use the features, set data.features (--features for evaluate) to "
            "their directory. To use the slides, give a table of them."
        )
    if remaining := find_images_without_features(root, images, features):
        raise InputError(
            f"{root} contains feature files, such as {features[0]}, and {len(remaining)} images "
            "that have none. Extract their features, move them out, or give a table of the files "
            f"to use:{format_list(remaining, 20)}"
        )


def check_single_input_type(root: Path, samples: Sequence[Sample], uses_bags: bool) -> None:
    """Raise if feature files are mixed with images, or are used without bags."""
    features = [sample.file for sample in samples if sample.header.is_features]
    if features and not uses_bags:
        raise InputError(f"{root} lists {features[0]}, which is not an image. {MIL_HINT}")
    if features and (others := [s.file for s in samples if not s.header.is_features]):
        raise InputError(
            f"{root} has feature files, such as {features[0]}, and {len(others)} samples without "
            f"one. Extract their features, or remove them:{format_list(others, 20)}"
        )
