"""BACH's microscopy images as a TensorFlow Datasets (TFDS) dataset. TensorFlow is not needed.

    import bach_jax.cohorts.bach_dataset  # registers "bach"

    builder = tfds.builder("bach")
    builder.download_and_prepare()
    example = builder.as_data_source("train")[0]  # image, label, patient, file_name

`read_cohort` reads this dataset when `data.root` is unset or is the builder's `data_dir`.
"""

import contextlib
import dataclasses
import functools
import io
import itertools
import shutil
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import IO, Any

import cv2
import tensorflow_datasets as tfds

from bach_jax.core.cache.entries import explain_write_errors, pin_directory
from bach_jax.core.errors import InputError
from bach_jax.core.locks import hold_lock
from bach_jax.core.prefetch import prefetch_map
from bach_jax.core.progress import track_task
from bach_jax.io import bach, listing
from bach_jax.io.directories import make_absolute
from bach_jax.io.image_files import ImageFile, read_image

_IMAGES_PER_SHARD = 50  # TFDS keeps one shard in memory while writing it


# GeneratorBasedBuilder needs TensorFlow to shuffle more than a gigabyte.
class Bach(tfds.core.ShardBasedBuilder):
    """The 400 labeled images of BACH's Part A, in the split of the eva/THUNDER benchmark."""

    VERSION = tfds.core.Version("1.0.0")

    def __init__(self, *, source: str | Path | None = None, **options: Any) -> None:
        """`source` is a local zip archive or directory of the images. None downloads them."""
        self._source = source
        super().__init__(**{"file_format": "array_record", **options})

    def _info(self) -> tfds.core.DatasetInfo:
        width, height = bach.IMAGE_SIZE
        features = {
            "image": tfds.features.Image(shape=(height, width, 3), encoding_format="png"),
            "label": tfds.features.ClassLabel(names=bach.CLASSES),
            "patient": tfds.features.Text(doc="Empty if the organizers do not list it."),
            "file_name": tfds.features.Text(),
        }
        return tfds.core.DatasetInfo(
            builder=self,
            description=f"H&E breast histology at {bach.MPP} µm/px, in four classes.",
            features=tfds.features.FeaturesDict(features),
            supervised_keys=("image", "label"),
            disable_shuffling=True,
            homepage="https://zenodo.org/records/3632035",
            citation="Aresta et al., Medical Image Analysis, 2019.",
            license="CC BY-NC-ND 4.0",
            metadata=tfds.core.MetadataDict(),
        )

    def _shard_iterators_per_split(self, dl_manager: Any) -> dict[str, list[Any]]:
        # Unlike `dl_manager`, `download_archive` resumes, and Zenodo accepts its User-Agent.
        root = make_absolute(self._source) if self._source else bach.download_archive()
        sources = _list_source_images(root)
        file_names: dict[str, list[str]] = {}
        for name in sources:
            split = "test" if bach.get_stem(name) in bach.EVA_TEST else "train"
            file_names.setdefault(split, []).append(name)
        self.info.metadata["file_names"] = file_names  # lists the records without reading them
        return {
            split: [
                functools.partial(_generate_examples, [(name, sources[name]) for name in shard])
                for shard in itertools.batched(names, _IMAGES_PER_SHARD, strict=False)
            ]
            for split, names in file_names.items()
        }


def _list_source_images(root: Path) -> dict[str, ImageFile]:
    """Return the images that have BACH's file names, by file name."""
    if not (root.is_dir() or zipfile.is_zipfile(root)):
        raise InputError(f"source={root} must be a directory or a zip archive.")
    names, _ = listing.list_directory(root) if root.is_dir() else listing.list_zip(root)
    sources = listing.get_image_files(root, filter(bach.parse_class, names))
    if not sources or len(set(map(bach.get_stem, sources))) < len(sources):
        raise InputError(
            f"{root} must contain one copy of BACH's images, with names such as b001.tif."
        )
    return {PurePosixPath(name).name: source for name, source in sources.items()}


def _generate_examples(
    sources: Sequence[tuple[str, ImageFile]],
) -> Iterator[tuple[int, dict[str, Any]]]:
    with track_task(f"Converting BACH, from {sources[0][0]}", len(sources)) as update:
        for index, example in enumerate(prefetch_map(_create_example, sources)):
            yield index, example
            update(index + 1, "")


def _create_example(item: tuple[str, ImageFile]) -> dict[str, Any]:
    file_name, source = item
    pixels = read_image(source)
    if (size := pixels.shape[1::-1]) != bach.IMAGE_SIZE:
        raise InputError(
            f"{source} has the size {size}, but BACH's images have {bach.IMAGE_SIZE}. Give the "
            "original images: resized ones have another µm/px."
        )
    # TFDS needs TensorFlow to encode an array, but accepts encoded bytes.
    _, png = cv2.imencode(".png", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))
    return {
        "image": png.tobytes(),
        "label": bach.parse_class(file_name),
        "patient": bach.load_patients().get(bach.get_stem(file_name), ""),
        "file_name": file_name,
    }


@explain_write_errors()
def prepare_cached_dataset() -> Path:
    """Return the dataset's directory in the cache. The first call downloads and converts BACH."""
    entry = pin_directory(f"bach-{bach.MD5[:16]}")
    directory = entry / Bach.name / str(Bach.VERSION)
    with hold_lock(entry / ".lock"):
        if not (directory / "dataset_info.json").exists():
            # An interrupted conversion or an eviction leaves directories, which TFDS would reuse.
            shutil.rmtree(directory.parent, ignore_errors=True)
            builder = Bach(source=bach.download_archive(), data_dir=entry)
            try:
                with contextlib.redirect_stdout(None):  # TFDS prints a download of unknown size
                    builder.download_and_prepare()
            except RuntimeError as error:  # ArrayRecord reports a full disk with this type
                raise OSError(str(error)) from error
    return directory


@dataclasses.dataclass(frozen=True, kw_only=True)
class _DatasetImage(ImageFile):
    """An image in the dataset at `path`. `member` is its path in BACH's release."""

    examples: Sequence[dict[str, Any]] = dataclasses.field(compare=False, repr=False)
    index: int

    def open(self) -> IO[bytes]:
        return io.BytesIO(self.examples[self.index]["image"])


def list_dataset_images(directory: Path) -> dict[str, ImageFile]:
    """Return the images of a prepared dataset, by their paths in BACH's release."""
    try:
        builder = tfds.builder_from_directory(directory)
        file_names = builder.info.metadata["file_names"]
        splits = builder.as_data_source(decoders={"image": tfds.decode.SkipDecoding()})
    except Exception as error:  # TFDS, protobuf and json each have their own
        raise InputError(
            f"The dataset in {directory} is damaged ({error}). Delete that directory, and build "
            "the dataset again."
        ) from error
    images: dict[str, ImageFile] = {}
    for split, names in file_names.items():
        for index, name in enumerate(names):
            member = f"{bach.IMAGE_DIRECTORY}/{bach.parse_class(name)}/{name}"
            images[member] = _DatasetImage(directory, member, examples=splits[split], index=index)
    return images
