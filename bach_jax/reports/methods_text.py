"""A methods paragraph for a paper: the data, the model, the evaluation and the software."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bach_jax import __version__
from bach_jax.images.tile_quality import ARTIFACT_LIMITS
from bach_jax.inference import slide_regions
from bach_jax.inference.calibration import load_vote
from bach_jax.reports import evaluation_text
from bach_jax.reports.baseline_text import describe_baselines
from bach_jax.reports.citations import Bibliography
from bach_jax.reports.evaluation_results import EvaluationResults
from bach_jax.reports.formatting import format_count, join_words
from bach_jax.reports.model_text import describe_model, format_lengths
from bach_jax.reports.task_report import TaskReport
from bach_jax.reports.training_text import describe_training
from bach_jax.runs.run import Run
from bach_jax.tasks.class_order import has_bach_names

_TILE_DEFECTS = {  # by their names in data.exclude_tiles
    "pen": f"over {ARTIFACT_LIMITS['pen']:.0%} of it is covered by pen",
    "fold": f"over {ARTIFACT_LIMITS['fold']:.0%} of it is folded",
    "blur": "it is out of focus, by the ratio of its fine to its coarse detail",
}
_SOFTWARE = {"jax": "JAX", "flax": "Flax", "optax": "Optax", "python": "Python"}


class MethodsSection(NamedTuple):
    paragraph: str
    references: Sequence[str]

    def __str__(self) -> str:
        numbered = (f"[{n}] {reference}\n" for n, reference in enumerate(self.references, start=1))
        return f"{self.paragraph}\n\n{''.join(numbered)}"


def create_methods_section(report: TaskReport) -> MethodsSection:
    evaluation, bibliography = report.evaluation, Bibliography()
    run = evaluation.run
    sentences = [
        *describe_training_data(report, bibliography),
        *describe_split(run),
        *_describe_tissue(evaluation),
        *describe_model(run, bibliography),
        *describe_training(run, bibliography),
        *_describe_voting(evaluation),
        *describe_step(run),
    ]
    if evaluation.is_evaluation:
        sentences += describe_test_data(report, bibliography)
        if evaluation.test:
            sentences.append(evaluation_text.assess_overlap(evaluation).statement)
        if run.mpp and evaluation.has_pixels:
            sentences.append(
                f"The resolution of the evaluated images is {evaluation.scale_description}."
            )
    if evaluation.test:
        units = _describe_independent_units(evaluation)
        sentences += report.describe_statistics(units, bibliography)
        sentences += describe_baselines(evaluation)
    return MethodsSection(" ".join([*sentences, _describe_software(run)]), bibliography)


def describe_training_data(
    report: TaskReport, bibliography: Bibliography | None = None
) -> Iterator[str]:
    evaluation = report.evaluation
    run, unit = evaluation.run, evaluation.unit
    if evaluation.is_evaluation:  # evaluation.unit then describes the test cohort
        unit = "slides" if run.cohort_kind == "features" else "images"
    count = sum(run.packed.summary["samples"]) if run.packed else len(run.samples)
    origin = _format_origin(run.cohort_kind, run.patient_sources, bibliography)
    patients = [sample.patient_id for sample in run.samples]
    samples = format_count(count, unit) + origin
    cohort = _format_cohort(samples, report.describe_training_targets(), patients)
    yield f"The model is developed on {cohort}."
    if not evaluation.is_evaluation:
        yield from _describe_annotations(evaluation)


def describe_test_data(
    report: TaskReport, bibliography: Bibliography | None = None
) -> Iterator[str]:
    evaluation = report.evaluation
    fold_count, test = len(evaluation.run.folds), evaluation.test
    if test:
        origin = _format_origin(evaluation.cohort.kind, evaluation.patient_sources, bibliography)
        samples = format_count(len(test), evaluation.unit) + origin
        cohort = _format_cohort(samples, report.describe_test_targets(), [r.patient for r in test])
        model = f"The ensemble of the {fold_count} folds" if fold_count > 1 else "The model"
        yield f"{model} is evaluated on {cohort}."
        yield from _describe_annotations(evaluation)
    if seen_count := len(evaluation.results) - len(test):
        excluded = format_count(seen_count, evaluation.unit)
        yield f"The evaluation excludes {excluded} whose data or patient was used in training."
    yield from evaluation_text.describe_failures(evaluation)
    if evaluation.class_map.has_merged_classes:
        yield (
            f"The probabilities are summed into the cohort's classes ({evaluation.class_map}), "
            "and the class with the largest sum is predicted."
        )


def _format_cohort(samples: str, targets: str, patients: list[str]) -> str:
    """Returns, for example, `48 images (20 benign and 28 malignant) from 9 patients`."""
    text = f"{samples} ({targets})" if targets else samples
    if not all(patients):
        return f"{text}, {patients.count(''):,} of them with no known patient"
    return f"{text} from {format_count(len(set(patients)), 'patients')}" if patients else text


def _format_origin(
    cohort_kind: str, patient_sources: Sequence[str], bibliography: Bibliography | None
) -> str:
    if cohort_kind == "synthetic":
        return " of synthetic tissue"
    name = "BACH" if cohort_kind == "bach" else ""
    if list(patient_sources) == ["BreakHis's names"]:
        name = "BreakHis"
    citation = f" {bibliography.cite(name)}" if name and bibliography is not None else ""
    return f" of the {name} dataset{citation}" if name else ""


def _describe_annotations(evaluation: EvaluationResults) -> Iterator[str]:
    samples = evaluation.cohort.samples
    if evaluation.unit == "cores":
        yield "Each core of a tissue microarray is one sample, with the tissue outside it masked."
    elif any(sample.slide_labels and not sample.is_whole_slide for sample in samples):
        yield "All annotations of one class on a slide form one region, which counts as one image."


def _describe_tissue(evaluation: EvaluationResults) -> Iterator[str]:
    data, samples = evaluation.run.settings.data, evaluation.cohort.samples
    if not any(sample.is_whole_slide for sample in samples):
        return
    if data.masks:
        yield "Tissue is defined by masks that were supplied with the slides."
    else:
        yield "Tissue is detected by its color on a low-resolution overview."
    if conditions := [text for name, text in _TILE_DEFECTS.items() if name in data.exclude_tiles]:
        yield f"A tile is excluded if {join_words(conditions, 'or')}."


def describe_split(run: Run) -> Iterator[str]:
    if run.is_packed:
        if len(run.folds) > 1:
            yield f"It consists of the models of {len(run.folds)} cross-validation folds."
        return
    split, fold = run.settings.split, run.folds[0]
    unit = "slides" if run.settings.reads_features else "images"
    if split.scheme == "all":
        yield f"One final model is trained on {len(fold.train):,} {unit}, with no test set."
        if fold.validation:
            yield f"Another {len(fold.validation):,} are held out for calibration only."
    elif split.scheme == "folds":
        kind = "predefined" if split.predefined else "stratified"
        subset = f", of which only fold {fold.index} is run" if len(run.folds) == 1 else ""
        yield f"It is cross-validated in {split.folds} {kind} folds{subset}."
        if fold.validation:
            yield "Within each fold, part of the training data is held out for validation."
    else:
        name = "A predefined split" if split.predefined else "A stratified split"
        if split.scheme == "eva":
            name = "The eva/THUNDER benchmark split"
        parts = {"training": fold.train, "validation": fold.validation, "testing": fold.test}
        sizes = [f"{len(indices):,} {unit} to {part}" for part, indices in parts.items() if indices]
        yield f"{name} assigns {join_words(sizes)}."

    all_indices = set(range(len(run.samples)))
    unused = {i for f in run.folds for i in all_indices.difference(f.train, f.validation, f.test)}
    if unused:
        reason = "are too small for the field of view"
        if split.predefined:
            reason = "are not in the split" + f" or {reason}" * (not run.settings.reads_features)
        yield f"The run excludes {unit} that {reason} ({len(unused):,})."
    if split.scheme != "eva" and (fold.validation or fold.test):
        yield _describe_patient_separation(run)


def describe_step(run: Run) -> Iterator[str]:
    """For `--step`, unless it is the last one."""
    if run.step is not None and (steps := {fold.steps for fold in run.folds}) != {run.step}:
        total = join_words(sorted(steps), "or")
        yield f"This evaluation uses the intermediate weights of step {run.step} of {total}."


def _describe_patient_separation(run: Run) -> str:
    if run.settings.split.by == "image":
        return "The split is by image, so one patient can be on both sides of it."
    if run.settings.split.by == "site":
        return "No hospital, and so no patient, is on both sides of a split."
    if not run.patient_sources:
        return f"The split separates the groups that bach-jax {run.environment['bach-jax']} found."
    has_patients = all(sample.patient_id for sample in run.samples)
    if has_patients and "BRACS's names" not in run.patient_sources:
        return "No patient is on both sides of a split."
    if "BACH's table" in run.patient_sources:
        return (
            "No known patient is on both sides of a split. Images of unknown patients are grouped "
            "by consecutive file names, which only approximates a split by patient."
        )
    return "The split is by slide, so a patient with several slides can be on both sides of it."


def _describe_voting(evaluation: EvaluationResults) -> Iterator[str]:
    run, model, results = evaluation.run, evaluation.run.settings.model, evaluation.results
    if model.aggregator != "none":  # described with the training
        return
    if results and all(len(result.windows) == 1 for result in results):
        yield "Each image is scored as a single window."
        return
    is_fitted = any(load_vote(run, fold).sharpness for fold in run.folds)
    has_classes = evaluation.task.has_classes
    logit_mean = "the geometric mean" if has_classes else "the mean"
    vote = {
        "mean": "the mean",
        "majority": "a majority vote" if has_classes else "the median",
        "learned": "a learned, softmax-weighted mean" if is_fitted else logit_mean,
    }[model.vote]
    bound = "at most " if model.windows == "dense" else ""
    yield (
        f"The predictions for the windows of an image, at a stride of {bound}"
        f"{format_lengths(run, run.settings.crops.stride)}, are combined by {vote}."
    )
    if has_bach_names(run.classes) and any(r.is_bag for r in results):
        yield (
            "A whole slide is predicted from the largest region of the most severe class that has "
            f"a region of at least {slide_regions.MIN_LESION_MM2:g} mm² and "
            f"{slide_regions.MIN_LESION_FRACTION:.0%} of the tissue, or else from all windows."
        )
        if gap := model.lesion_gap_um:
            yield f"Nests of one class that are at most {gap:g} µm apart count as one region."


def _describe_independent_units(evaluation: EvaluationResults) -> str:
    units = "patients"
    if not all(result.patient for result in evaluation.test):
        is_grouped = "BACH's table" in evaluation.patient_sources and (
            evaluation.is_evaluation or evaluation.run.settings.split.by != "image"
        )
        fallback = "groups of consecutive file names" if is_grouped else evaluation.unit
        units = f"patients, or {fallback} where the patient is unknown,"
    return units


def _describe_software(run: Run) -> str:
    versions, version = run.environment, run.environment.get("bach-jax", "")
    libraries = [f"{name} {versions[key]}" for key, name in _SOFTWARE.items() if key in versions]
    return (
        f"The model is trained with bach-jax {version}"
        + (f" ({', '.join(libraries)})" if libraries else "")
        + f" and the random seed {run.settings.seed}"
        + (f", and analyzed with bach-jax {__version__}." if version != __version__ else ".")
    )
