"""Determines each sample's patient, and the groups of samples that a split keeps together."""

import collections
import dataclasses
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from scipy.cluster.hierarchy import DisjointSet

from bach_jax.cohorts import case_directories
from bach_jax.cohorts.samples import Sample
from bach_jax.core.errors import InputError
from bach_jax.io import bach
from bach_jax.io.table_cells import normalize_id

MAX_SEQUENCE_LENGTH = 10

# Patterns that capture the patient in the file names of public cohorts.
_PUBLIC_NAMES = {
    "BreakHis": r"SOB_[A-Z]_[A-Z]+[-_](\d+-\d+)",  # trailing letters identify the block
    "TCGA": r"TCGA[-_.]([A-Z\d]{2}[-_.][A-Z\d]{4})(?![A-Z\d])",
    "CAMELYON17": r"PATIENT_(\d{3})_NODE_\d",
    "BRACS": r"BRACS_(\d+)",
    "IDC": r"(\d+)_IDX5_X\d+_Y\d+_CLASS[01]",
}
_CAMELYON16 = r"(^|/)(normal|tumor|test)_\d{3}(\.tif|\.h5|\.pt)?$"  # one slide for each patient
# Cyrillic and Greek letters whose capitals look like these Latin ones.
_HOMOGLYPHS = str.maketrans(
    "\u0430\u0432\u0435\u043a\u043c\u043d\u043e\u0440\u0441\u0442\u0443\u0445\u0456\u0455"
    "\u03b1\u03b2\u03b5\u03b6\u03b7\u03b9\u03ba\u03bc\u03bd\u03bf\u03c1\u03c4\u03c5\u03c7",
    "abekmhopctyxis" + "abezhikmnoptyx",
)
# The values of `Sample.patient_source` that do not fully identify patients, with a caveat for each.
APPROXIMATE_SOURCES = {
    "BACH's table": "BACH names the patient of only some images. The others are grouped in runs "
    f"of up to {MAX_SEQUENCE_LENGTH} consecutive names, which reduces the leakage between training "
    "and testing but does not prevent it.",
    "BRACS's names": "BRACS's names give the slide, and a patient may have several slides. For "
    "whole patients, give a table with the ids from BRACS.xlsx.",
}


def normalize_patient(patient: str) -> str:
    """Return a key that ignores case, leading zeros, separators and homoglyphs."""
    key = normalize_id(patient).casefold().translate(_HOMOGLYPHS)
    key = re.sub(r"(?<!\d)0+(?=\d)|\.0$|\s", "", key)
    if is_public_patient(key):
        return key
    key = re.sub(r"[-_]+", "-", key)
    return re.sub(r"(?<!\d)-|-(?!\d)", "", key) or key  # 1-11 is not 11-1


def get_global_patient_key(file: str, patient: str) -> str:
    """Return a key for comparing cohorts, in which BACH's patient 11 differs from any other 11."""
    is_bach_patient = bach.load_patients().get(bach.get_stem(file)) == patient
    return normalize_patient(bach.PATIENT_PREFIX + patient if is_bach_patient else patient)


def parse_public_patient(path: str) -> str:
    """Return an id such as `TCGA-A2-A0T2` if `path` has a public cohort's naming, or else ""."""
    for cohort, pattern in _PUBLIC_NAMES.items():
        if matches := re.findall(pattern, path.upper()):
            return f"{cohort}-{re.sub('[_.]', '-', matches[-1])}"
    return ""


def is_public_patient(key: str) -> bool:
    """Whether the normalized id `key` identifies the same person in every cohort."""
    return key.partition("-")[0] in map(str.casefold, ("BACH", "CAMELYON16", *_PUBLIC_NAMES))


def attach_patients(samples: Sequence[Sample], root: Path) -> list[Sample]:
    """Infer from names the patients that neither a column nor `data.patient` gave."""
    is_bach = all(sample.is_bach for sample in samples)
    are_slides = all(s.slide_labels or s.header.is_features for s in samples)
    is_camelyon = are_slides and all(re.search(_CAMELYON16, s.path) for s in samples)
    identified = [_infer_patient(sample, is_bach, is_camelyon) for sample in samples]

    unknown = [i for i, sample in enumerate(identified) if not sample.patient_source]
    # A directory cannot show whether a row without a patient belongs to a listed patient.
    if unknown and not any(sample.patient for sample in samples):
        cases = case_directories.find_case_directories([identified[i] for i in unknown]).cases
        for i, case in zip(unknown, cases, strict=False):
            identified[i] = dataclasses.replace(
                identified[i], patient=case, patient_source=case_directories.SOURCE
            )
    identified = _unify_equivalent_ids(identified)
    _check_spellings(identified, root)
    return identified


def _infer_patient(sample: Sample, all_bach: bool, all_camelyon: bool) -> Sample:
    if sample.patient:
        return sample
    if sample.is_bach:
        patient, source = bach.load_patients().get(bach.get_stem(sample.file), ""), "BACH's table"
        if patient and not all_bach:  # BACH's numbers could equal other samples' ids
            patient = bach.PATIENT_PREFIX + patient
    elif patient := parse_public_patient(sample.path):
        source = f"{patient.partition('-')[0]}'s names"
    elif all_camelyon:
        patient, source = f"CAMELYON16-{bach.get_stem(sample.path)}", "CAMELYON16's names"
    else:
        source = ""
    return dataclasses.replace(sample, patient=patient, patient_source=source)


def _unify_equivalent_ids(samples: Sequence[Sample]) -> list[Sample]:
    """Give ids that are equal under `normalize_id` one spelling, preferably the normalized one."""
    spellings: dict[str, str] = {}
    for patient in dict.fromkeys(sample.patient for sample in samples):
        normalized = normalize_id(patient)
        if normalized == patient or normalized not in spellings:
            spellings[normalized] = patient
    return [
        dataclasses.replace(sample, patient=spellings[normalize_id(sample.patient)])
        for sample in samples
    ]


def _check_spellings(samples: Sequence[Sample], root: Path) -> None:
    seen: dict[str, str] = {}
    for sample in samples:
        other = seen.setdefault(normalize_patient(sample.patient), sample.patient)
        if other != sample.patient:
            # Escapes reveal the letters of another script that look like Latin ones.
            quote = ascii if other.isascii() or sample.patient.isascii() else repr
            raise InputError(
                f"{root} has the patients {quote(other)} and {quote(sample.patient)}. "
                "Use one spelling if they are one patient, and distinct ids if they are two."
            )


def check_patients_are_known(samples: Sequence[Sample], root: Path, columns: Sequence[str]) -> None:
    """Raise if a sample's patient is unknown. `columns` is `Cohort.extra_columns`."""
    unknown = [sample for sample in samples if not sample.patient_source]
    if not unknown:
        return
    remedies = [
        "List the images in a table whose patient column is filled in every row.",
        "Set data.patient to a pattern that finds the patient in a path, such as "
        r"'(P\d+)_' for P07_3.png, or '([^/]+)/[^/]+$' for the file's directory.",
        "Set split.by=image if no two images are from one person, or to accept figures that "
        "overstate the accuracy on new patients.",
    ]
    if columns:
        remedies.insert(0, f"Set data.patient to one of these columns: {', '.join(columns[:20])}.")
    ambiguity = case_directories.find_case_directories(unknown).ambiguity
    raise InputError(
        f"The patient of {len({sample.path for sample in unknown})} images in {root} is unknown, "
        f"such as {unknown[0].path}, so one person could be in both the training and test sets. "
        + f"{ambiguity} Do one of these:".lstrip()
        + "".join(f"\n  - {remedy}" for remedy in remedies)
    )


def assign_patient_groups(samples: Sequence[Sample], partition_count: int) -> list[str]:
    """Return each sample's group, which is its patient where that is known.

    BACH's other images are grouped by consecutive names, because one patient's images tend to be
    numbered together. These groups shrink until each class has `partition_count` groups.
    """
    # Runs store these names, and their sort order decides the folds.
    groups = [f"patient {s.patient}" if s.patient else f"image {s.file}" for s in samples]
    for label in {sample.label for sample in samples if sample.is_bach}:
        members = [i for i, sample in enumerate(samples) if sample.label == label]
        unknown = [i for i in members if samples[i].is_bach and not samples[i].patient]
        min_count = partition_count - len({groups[i] for i in set(members) - set(unknown)})
        lengths = range(MAX_SEQUENCE_LENGTH, 1, -1)
        length = next((n for n in lengths if math.ceil(len(unknown) / n) >= min_count), 1)
        for position, index in enumerate(unknown):
            groups[index] = f"run {position // length} of {label}"

    # A table may list BreakHis's 22549AB and 22549CD as two patients.
    first_indices: dict[str, int] = {}
    public_ids = enumerate(parse_public_patient(sample.path) for sample in samples)
    return merge_groups(groups, [(first_indices.setdefault(x, i), i) for i, x in public_ids if x])


def merge_groups(groups: Sequence[str], pairs: Iterable[tuple[int, int]]) -> list[str]:
    """Merge the groups of each pair of samples. A merged group has its first sample's name."""
    merged = DisjointSet(groups)
    for first, second in pairs:
        merged.merge(groups[first], groups[second])
    names: dict[str, str] = {}
    return [names.setdefault(merged[group], group) for group in groups]


def list_patient_sources(samples: Sequence[Sample]) -> list[str]:
    return list(dict.fromkeys(sample.patient_source for sample in samples if sample.patient_source))


def describe_patients(
    samples: Sequence[Sample], groups: Sequence[str], has_classes: bool = True
) -> str:
    """Return text such as `23 patients, from BreakHis's names: benign 9, malignant 14.`"""
    labels = [sample.label for sample in samples]
    if samples[0].event is not None:
        labels = ["events" if sample.event else "censored" for sample in samples]
    counts = collections.Counter(x for x, _ in dict.fromkeys(zip(labels, groups, strict=True)))
    details = ", ".join(f"{label} {count}" for label, count in counts.items())
    if not has_classes and samples[0].event is None:
        details = f"values from {min(labels, key=float)} to {max(labels, key=float)}"
    sources = list_patient_sources(samples)
    caveats = [APPROXIMATE_SOURCES[source] for source in sources if source in APPROXIMATE_SOURCES]
    summary = (
        f"{len(set(groups))} {'approximate patient groups' if caveats else 'patients'}, from "
        f"{' and '.join(sources)}: {details}."
    )
    return "\n".join([summary, *caveats])
