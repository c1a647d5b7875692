"""Reads the headers of DICOM files. A slide has one file for each level, in one directory."""

import collections
import functools
from pathlib import Path
from typing import NamedTuple

from bach_jax.core.errors import InputError
from bach_jax.io.image_files import create_fluorescence_error
from bach_jax.io.resize import Shape

_SIGNATURE_OFFSET, _SIGNATURE = 128, b"DICM"
_SLIDE_CLASS = "1.2.840.10008.5.1.4.1.1.77.1.6"
_ANNOTATION_MODALITIES = ("ANN", "SEG", "SR", "PR", "KO")
_PER_FRAME_GROUPS_TAG = 0x5200_9230  # this and the pixels that follow can be huge


class DicomHeader(NamedTuple):
    series: str
    is_slide: bool  # of the class for whole slides, which includes their labels and overviews
    is_annotation: bool
    flavor: str  # VOLUME for a level; empty if the file has no ImageType
    size: Shape
    mpp: float | None
    is_gray: bool
    container: str  # identifies the glass slide
    instance: str  # the parts of a concatenation share it


def is_dicom(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(_SIGNATURE_OFFSET)
        return file.read(len(_SIGNATURE)) == _SIGNATURE


def read_header(path: Path) -> DicomHeader | None:
    """Return None if `path` is not a readable DICOM file."""
    try:
        return _parse_header(path) if path.is_file() and is_dicom(path) else None
    except Exception:  # pydicom has many exception types; opening the slide reports the error
        return None


def _parse_header(path: Path) -> DicomHeader:
    from pydicom.filereader import read_partial  # it imports slowly

    with path.open("rb") as file:
        dataset = read_partial(file, lambda tag, *_: tag >= _PER_FRAME_GROUPS_TAG)
    get_value = dataset.get
    try:
        measures = dataset.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0]
        mpp = 1000 * float(measures.PixelSpacing[1])  # the spacing of columns, in mm
    except AttributeError, IndexError, TypeError:
        mpp = None
    image_type = get_value("ImageType") or ""
    return DicomHeader(
        series=str(get_value("SeriesInstanceUID", "")),
        is_slide=get_value("SOPClassUID") == _SLIDE_CLASS,
        is_annotation=get_value("Modality") in _ANNOTATION_MODALITIES,
        flavor="" if isinstance(image_type, str) or len(image_type) < 3 else image_type[2],
        size=(get_value("TotalPixelMatrixColumns", 0), get_value("TotalPixelMatrixRows", 0)),
        mpp=mpp,
        is_gray=str(get_value("PhotometricInterpretation")).startswith("MONOCHROME"),
        container=str(get_value("ContainerIdentifier") or ""),
        instance=str(get_value("ConcatenationUID") or get_value("SOPInstanceUID")),
    )


def list_series(path: Path, header: DicomHeader) -> dict[Path, DicomHeader]:
    """Return the files of the slide that `path`, which has `header`, is a part of."""
    index = _index_directory(path.parent, path.parent.stat().st_mtime_ns)
    return index.get(header.series, {}) | {path: header}


@functools.lru_cache(16)
def _index_directory(directory: Path, mtime_ns: int) -> dict[str, dict[Path, DicomHeader]]:
    index: dict[str, dict[Path, DicomHeader]] = collections.defaultdict(dict)
    for path in sorted(directory.iterdir()):
        if (header := read_header(path)) and header.is_slide:
            index[header.series][path] = header
    return index


def list_levels(path: Path, header: DicomHeader) -> dict[Shape, tuple[Path, DicomHeader]]:
    """Return a file of each level of the slide. Raise InputError if they are not one pyramid."""
    if header.is_annotation:
        raise InputError(
            f"{path} holds DICOM annotations, which are not read. Give its slide, and export the "
            "annotations as GeoJSON."
        )
    if not header.is_slide:
        raise InputError(f"{path} is a DICOM file, but not a whole slide. Remove it.")
    levels: dict[Shape, tuple[Path, DicomHeader]] = {}
    for file, level in list_series(path, header).items():
        if not level.flavor:
            raise InputError(
                f"{file} has no ImageType, so OpenSlide cannot tell its levels from its label. "
                "Convert the slide to a tiled OME-TIFF, with QuPath or with bioformats2raw and "
                "raw2ometiff."
            )
        if level.flavor != "VOLUME":
            continue
        if level.is_gray:
            raise create_fluorescence_error(file)
        other_file, other = levels.setdefault(level.size, (file, level))
        first_file, first = next(iter(levels.values()))
        if other.instance != level.instance:
            raise create_mixed_series_error(other_file, file)
        if first.container != level.container:
            raise create_mixed_series_error(first_file, file)
    if not levels:
        raise InputError(
            f"{path} is a DICOM label, overview or thumbnail image, and no scanned level of its "
            "series is beside it. Copy the slide's other files to that directory, or remove it."
        )
    return levels


def create_mixed_series_error(first_file: Path, second_file: Path) -> InputError:
    return InputError(
        f"{first_file} and {second_file.name} have one SeriesInstanceUID, but are different "
        "slides, scenes or focal planes. Move each one's files to a directory of its own."
    )
