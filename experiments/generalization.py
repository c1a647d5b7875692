"""Scores a config on data that is increasingly different from its training set.

python -m experiments.generalization DATA --config quick [--config.NAME=VALUE ...]

DATA contains bach/<Class>/ images, breakhis/<class>/ images at 100X, and annotated slides in
regions/.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import cv2
import numpy as np
import openslide
from ml_collections import ConfigDict
from PIL import Image
from sklearn.metrics import roc_auc_score

import bach_jax
from bach_jax.cohorts.cohort import Cohort, read_cohort
from bach_jax.cohorts.slide_labels import SlideLabels, get_point_labels
from bach_jax.cohorts.splits import Split
from bach_jax.inference.predictor import Predictor
from bach_jax.workflows import training_splits
from benchmarks.inputs import write_slide
from benchmarks.measurement import create_parser, print_header, print_row
from experiments.common import assign_halves, assign_stain_clusters, parse_arguments

BREAKHIS_MPP = 0.9  # estimated from the size of its nuclei relative to BACH's
CARCINOMAS = [2, 3]  # the indices of InSitu and Invasive
_DISC_SIZE, _CANVAS_SIZE = 334, 1024  # 140 µm and 430 µm

Row = tuple[str, str]


def train_on_folds(
    config: ConfigDict, workdir: Path, assign_folds: Callable[[Cohort], np.ndarray]
) -> dict[str, Any]:
    """Return the metrics. `split.predefined` would reject folds that divide a patient group."""

    def make_splits(cohort: Cohort, *_: Any) -> list[Split]:
        folds = assign_folds(cohort)
        return [
            Split(np.flatnonzero(folds != k).tolist(), [], np.flatnonzero(folds == k).tolist())
            for k in np.unique(folds)
        ]

    with mock.patch.object(training_splits, "make_splits", make_splits):
        return bach_jax.train(config, workdir).metrics


def format_bach_metrics(name: str, metrics: Mapping[str, Any]) -> Iterator[Row]:
    (low, high), review = metrics["balanced_accuracy_interval"], metrics["review"]
    accuracy = f"{metrics['balanced_accuracy']:.1%} ({low:.0%} to {high:.0%})"
    yield f"{name}: balanced accuracy", accuracy
    fractions = f"{review['accuracy_of_rest'] or 0:.0%}, {review['share']:.0%}"
    yield f"{name}: accuracy of unflagged images, and fraction flagged", fractions


def score_breakhis(predictor: Predictor, directory: Path) -> Iterator[Row]:
    paths = sorted(directory.glob("*/*.jpg"))
    predictions = predictor.predict(paths, mpp=BREAKHIS_MPP)
    is_malignant = np.array([path.parent.name == "malignant" for path in paths])
    scores = np.array([prediction.probabilities[CARCINOMAS].sum() for prediction in predictions])
    is_flagged = np.array([bool(prediction.review) for prediction in predictions])
    is_error = (scores > 0.5) != is_malignant
    yield "BACH → BreakHis: AUC", f"{roc_auc_score(is_malignant, scores):.2f}"
    fractions = f"{is_flagged.mean():.0%}, {(is_error & ~is_flagged).mean():.0%}"
    yield "BACH → BreakHis: flagged, and incorrect without a flag", fractions
    subtypes = np.array([path.name.split("_")[2].split("-")[0] for path in paths])
    rates = [f"{name} {is_error[subtypes == name].mean():.0%}" for name in np.unique(subtypes)]
    yield "BACH → BreakHis: error rate by subtype", ", ".join(rates)


def score_regions(predictor: Predictor, slides: Sequence[SlideLabels]) -> Iterator[Row]:
    false_positives, carcinoma_recalls, class_recalls = [], [], []
    for slide in slides:
        prediction = predictor.predict(slide.path)
        labels = get_point_labels(prediction.centres, slide)
        predicted = prediction.windows.argmax(axis=1)
        false_positives.extend(np.isin(predicted[labels == "Normal"], CARCINOMAS))
        (lesion,) = set(slide.list_classes()) - {"Normal"}
        in_lesion = predicted[labels == lesion]
        carcinoma_recalls.append(f"{np.isin(in_lesion, CARCINOMAS).mean():.0%}")
        class_recalls.append(f"{np.mean(in_lesion == predictor.classes.index(lesion)):.0%}")
    yield "Regions: stroma and fat predicted as carcinoma", f"{np.mean(false_positives):.1%}"
    yield "Regions: each lesion predicted as carcinoma", ", ".join(carcinoma_recalls)
    yield "Regions: each lesion predicted as its own class", ", ".join(class_recalls)


def crop_lesions(slides: Sequence[SlideLabels], count_per_slide: int) -> list[np.ndarray]:
    """Return random squares of 300 µm from each slide's lesion, at 0.42 µm/px."""
    rng, crops = np.random.default_rng(0), []
    for slide in slides:
        points = rng.integers(320, 4680, (5000, 2))
        centers = points[np.isin(get_point_labels(points, slide), ("InSitu", "Invasive"))]
        with openslide.OpenSlide(slide.path) as file:
            for center in centers[:count_per_slide]:
                crop = file.read_region(tuple(center - 320), 0, (640, 640))
                crops.append(np.asarray(crop.convert("RGB").resize((711, 711))))
    return crops


def write_discs_in_fat(path: Path, fat_slide: Path, images: Iterable[np.ndarray]) -> np.ndarray:
    """Paste each image's darkest disc into fat, and return the discs' centers [images, 2]."""
    with openslide.OpenSlide(fat_slide) as file:
        fat = np.asarray(file.read_region((3600, 0), 0, (1400, 1000)).convert("RGB"))
    fat = cv2.resize(fat, (1536, 1152))[:_CANVAS_SIZE, :_CANVAS_SIZE]  # about 0.42 µm/px
    size, radius, middle, canvases = _DISC_SIZE, _DISC_SIZE // 2, _CANVAS_SIZE // 2, []
    mask = np.hypot(*(np.indices((size, size)) - radius)) < radius
    target = slice(middle - radius, middle + radius)
    for pixels in images:
        darkness = cv2.blur(255 - pixels[..., 0], (size, size))[radius:-radius, radius:-radius]
        y, x = np.unravel_index(darkness.argmax(), darkness.shape)
        canvases.append(fat.copy())
        canvases[-1][target, target][mask] = pixels[y : y + size, x : x + size][mask]
    write_slide(path, np.vstack(canvases))
    return np.array([(middle, middle + _CANVAS_SIZE * index) for index in range(len(canvases))])


def score_small_lesions(
    predictor: Predictor, result: Any, slides: Sequence[SlideLabels], data: Path, workdir: Path
) -> Iterator[Row]:
    """A disc from a BACH image is scored by the fold that held that image out."""

    def score_discs(name: str, images: Iterable[np.ndarray], folds: Sequence[int]) -> Row:
        path = workdir / f"discs of {name}.svs"
        centers = write_discs_in_fat(path, data / "regions/A03_region3.svs", images)
        prediction, count = predictor.predict(path), 0
        for center, fold in zip(centers, folds, strict=True):
            is_near = np.linalg.norm(prediction.centres - center, axis=1) < 150
            scores = prediction.fold_scores[fold].select(is_near)
            count += np.average(scores.windows, 0, scores.weights).argmax() in CARCINOMAS
        return f"Discs of {name} in fat: predicted as carcinoma", f"{count} of {len(folds)}"

    crops = crop_lesions(slides, count_per_slide=8)
    yield score_discs("A03's lesions", crops, np.arange(len(crops)) % len(predictor.folds))
    for name, labels in {"carcinoma": ["InSitu", "Invasive"], "normal": ["Normal"]}.items():
        rows = result.predictions[result.predictions.label.isin(labels)]
        images = (np.asarray(Image.open(data / "bach" / file)) for file in rows.file)
        yield score_discs(f"{name} images", images, rows.fold)


def iterate_rows(
    data: Path, config_name: str, overrides: Mapping[str, str], workdir: Path
) -> Iterator[Row]:
    config = bach_jax.load_config(config_name, {**overrides, "data.root": data / "bach"})
    result = bach_jax.train(config, workdir / "folds")
    yield from format_bach_metrics("Default folds", result.metrics)
    yield from format_bach_metrics(
        "Halves", train_on_folds(config, workdir / "halves", assign_halves)
    )
    metrics = train_on_folds(config, workdir / "stains", assign_stain_clusters)
    yield from format_bach_metrics("Stain clusters", metrics)

    predictor = bach_jax.load(result.path)
    slides = list(dict.fromkeys(s.slide_labels for s in read_cohort(data / "regions").samples))
    yield from score_regions(predictor, slides)
    yield from score_small_lesions(predictor, result, slides, data, workdir)
    yield from score_breakhis(predictor, data / "breakhis")
    overrides = {**overrides, "data.root": data / "breakhis", "data.mpp": BREAKHIS_MPP}
    result = bach_jax.train(bach_jax.load_config(config_name, overrides), workdir / "breakhis")
    yield "Within BreakHis, by patient: AUC", f"{result.metrics['auc']:.2f}"


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--config", required=True)
    parser.add_argument("--workdir", type=Path, help="default: runs/generalization/<config>")
    arguments, overrides = parse_arguments(parser)
    workdir = arguments.workdir or Path("runs/generalization") / Path(arguments.config).stem
    print_header("", f"{arguments.config} {json.dumps(overrides) if overrides else ''}")
    for row in iterate_rows(arguments.data, arguments.config, overrides, workdir):
        print_row(*row)


if __name__ == "__main__":
    main()
