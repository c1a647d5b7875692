"""Groups samples into bags, each of which has one label."""

import collections
from collections.abc import Iterable, Sequence

from bach_jax.cohorts.labels import canonicalize_label
from bach_jax.cohorts.samples import Sample
from bach_jax.core.errors import InputError, format_list, format_names


def get_bag_names(samples: Sequence[Sample], bag: str) -> list[str]:
    """Return each sample's bag name, or "" for a bag of its own. `bag` is `data.bag`."""
    if bag != "patient":
        return [""] * len(samples)
    if files := [sample.file for sample in samples if not sample.patient]:
        raise InputError(
            f"data.bag=patient needs the patient of each slide, and {files[0]} has none. Give a "
            "patient column, or set data.patient (--patient for evaluate) to a column or a pattern."
        )
    labels = collections.defaultdict(set)
    for sample in samples:
        labels[sample.patient].add(sample.label)
    if lines := [f"{patient}: {format_names(x)}" for patient, x in labels.items() if len(x) > 1]:
        raise InputError(
            "data.bag=patient needs one label for each patient, and these have several. Give all "
            f"their slides the patient's label, or train with data.bag=slide:{format_list(lines)}"
        )
    return [sample.patient for sample in samples]


def group_into_bags(names: Sequence[str], indices: Iterable[int]) -> list[list[int]]:
    """Group the sample `indices` by `names`, the result of `get_bag_names`."""
    bags: dict[str | int, list[int]] = {}
    for index in indices:
        bags.setdefault(names[index] or index, []).append(index)
    return list(bags.values())


def check_slides_have_annotations(samples: Sequence[Sample], unmarked: str | None) -> None:
    """For methods without bags, which give each window the label of the tissue under it."""
    unmarked_key = canonicalize_label(unmarked or "")
    slides = [sample for sample in samples if sample.is_whole_slide]
    if slides := [slide for slide in slides if canonicalize_label(slide.label) != unmarked_key]:
        raise InputError(
            f"{len(slides)} slides, such as {slides[0].file}, have a label and no annotations. "
            "This config would train on all their tissue with that label. Use --config mil, which "
            "learns from slide labels, or annotate regions on each slide. If all unannotated "
            "tissue is of one class, set data.unmarked to it."
        )
