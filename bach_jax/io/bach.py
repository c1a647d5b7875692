"""Facts about BACH, the ICIAR 2018 challenge on breast cancer histology (Aresta et al. 2019)."""

import csv
import functools
import logging
import re
from importlib import resources
from pathlib import Path, PurePosixPath

from bach_jax.core.cache.entries import get_download_path
from bach_jax.core.download import download_file

URL = "https://zenodo.org/records/3632035/files/ICIAR2018_BACH_Challenge.zip"
MD5 = "8ae1801334aa943c44627c1eef3631b2"
IMAGE_DIRECTORY = "ICIAR2018_BACH_Challenge/Photos"  # within the archive
MPP = 0.42
IMAGE_SIZE = (2048, 1536)
CLASSES = ("Normal", "Benign", "InSitu", "Invasive")  # in the order of the challenge's numbers
CARCINOMAS = ("InSitu", "Invasive")
STAIN_REFERENCE = "b027"
PATIENT_PREFIX = "BACH-"

_PREFIXES = dict(zip(("n", "b", "is", "iv"), CLASSES, strict=True))
_EVA_RANGES = [
    ("b", 42, 59),
    ("b", 61, 90),
    ("is", 40, 69),
    ("iv", 41, 58),
    ("iv", 61, 73),
    ("n", 46, 68),
]
EVA_TEST = frozenset(
    f"{prefix}{number:03}"
    for prefix, first, last in _EVA_RANGES
    for number in range(first, last + 1)
)


def get_stem(file: str) -> str:
    return PurePosixPath(file).stem.lower()


def parse_class(file: str) -> str | None:
    """Return the class that a BACH file name implies, or None for any other name."""
    match = re.fullmatch(r"(n|b|is|iv)(0\d\d|100)", get_stem(file))
    return _PREFIXES[match[1]] if match else None


def is_release_path(path: str) -> bool:
    """Whether `path` is a microscopy image in the layout of the official release."""
    return bool(re.search(r"(^|/)Photos/\w+/[^/]+$", path) and parse_class(path))


@functools.cache
def load_patients() -> dict[str, str]:
    """Return the patient by file stem, for the 145 images whose patient is known.

    This is the organizers' table, as listed by MICS-Lab/thunder (CC BY 4.0).
    """
    lines = (resources.files("bach_jax.io") / "bach_patients.csv").read_text().splitlines()
    return {get_stem(row["file"]): row["patient"] for row in csv.DictReader(lines)}


def get_archive_path() -> Path:
    return get_download_path("downloads", URL)


def download_archive() -> Path:
    """Return the path of the official zip archive, which the first call downloads."""
    path = get_archive_path()
    if not path.exists():
        logging.getLogger(__name__).info(
            "data.root is unset, so BACH (10.4 GB) is downloaded to %s.\n"
            "Its license is CC BY-NC-ND 4.0: non-commercial use only, and no sharing of altered "
            "copies. Cite Aresta et al., Medical Image Analysis, 2019.",
            path.parent,
        )
    return download_file(URL, path, "md5", MD5, "set data.root to a local copy")
