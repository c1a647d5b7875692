"""The `Sample` type, and the steps that read each sample's header and annotations."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from bach_jax.cohorts.labels import normalize_label
from bach_jax.cohorts.slide_labels import SlideLabels
from bach_jax.core.errors import ErrorCollector, InputError
from bach_jax.images.scale import ImageHeader, Scale, read_header
from bach_jax.io import bach
from bach_jax.io.annotations import Annotations, read_annotations
from bach_jax.io.image_files import ImageFile


@dataclasses.dataclass(frozen=True)
class Sample:
    """One labeled input: an ROI, a feature file, a core, or one class's regions on a slide."""

    file: str  # the value of the `file` column in outputs
    source: ImageFile
    label: str  # a class, or a number: the value for regression, or the time for survival
    path: str = ""  # relative to the root, or as written in the table; patterns match this
    patient: str = ""  # empty if unknown
    patient_source: str = ""  # how `patient` was determined, such as "the column case_id"
    header: ImageHeader = dataclasses.field(default_factory=ImageHeader)
    scale: Scale = dataclasses.field(default_factory=Scale)
    annotations: Annotations | None = None  # as read from the slide's annotation file
    slide_labels: SlideLabels | None = None  # shared by a slide's samples; None for other inputs
    # The values in `Cohort.extra_columns`, such as the site or the scanner.
    columns: Mapping[str, str] = dataclasses.field(default_factory=dict, compare=False)
    core: str = ""  # on a tissue microarray, the name of the only polygons in `annotations`
    context_files: tuple[Path, ...] = ()  # the slide's features at other magnifications
    event: bool | None = None  # for survival: whether `label` is the time of an event
    site: str = ""  # the hospital; empty if unknown
    # The cells of `data.covariates`, by the names in that setting. A missing value is empty.
    covariates: Mapping[str, str] = dataclasses.field(default_factory=dict, compare=False)

    @property
    def feature_paths(self) -> list[Path]:
        """One path for each magnification, if the sample is a feature file."""
        return [self.source.path, *self.context_files]

    @property
    def mpp(self) -> float | None:
        return self.scale.mpp

    @property
    def is_bach(self) -> bool:
        """Whether it has a BACH file name and the label that this name implies."""
        label = bach.parse_class(self.file)
        return label is not None and normalize_label(label) == normalize_label(self.label)

    @property
    def is_whole_slide(self) -> bool:
        """Whether it is a slide with one label and no annotations."""
        return self.header.is_slide and self.annotations is None

    @property
    def annotation_labels(self) -> list[str]:
        return [polygon.label for polygon in self.annotations.polygons] if self.annotations else []


def map_samples(
    function: Callable[..., Sample], *arguments: Iterable[object], error_summary: str
) -> list[Sample]:
    """Like `map`, but report the `InputError` of every sample in one message."""
    samples, errors = [], ErrorCollector()
    for values in zip(*arguments, strict=True):
        with errors:
            samples.append(function(*values))
    errors.raise_if_any(error_summary)
    return samples


def attach_headers(samples: Iterable[Sample]) -> list[Sample]:
    def attach_header(sample: Sample) -> Sample:
        return dataclasses.replace(sample, header=read_header(sample.source))

    return map_samples(attach_header, samples, error_summary="of the slides cannot be opened")


def attach_annotations(samples: Sequence[Sample], files: Sequence[Path | None]) -> list[Sample]:
    def attach_file(sample: Sample, file: Path | None) -> Sample:
        if file and not sample.header.is_slide:
            raise InputError(
                f"{sample.source} is missing or is not a slide, and annotations apply only to "
                f"slides. Save it as a tiled TIFF, or remove {file.name} from the table."
            )
        return dataclasses.replace(sample, annotations=read_annotations(file)) if file else sample

    summary = "of the annotation files cannot be used"
    return map_samples(attach_file, samples, files, error_summary=summary)
