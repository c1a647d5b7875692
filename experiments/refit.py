"""What a refit on one slide gains there, and what it costs on other patients' images.

    python -m experiments.refit RUN --images BACH --regions REGIONS

RUN is cross-validated on the images in BACH. REGIONS has slides on which one lesion is outlined,
and stroma is outlined as Normal. Each fold's head scores the images that it held out.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import shapely
from sklearn.metrics import pairwise_distances, roc_auc_score

from bach_jax.features.encoder import EncodedBlock
from bach_jax.images.image import Roi
from bach_jax.inference.predictor import Predictor
from bach_jax.inference.slides import EncodedSlide, encode_slide, map_encoded_slide
from bach_jax.io.annotations import Annotations, LabeledPolygon
from bach_jax.methods.refit_windows import assign_polygons
from bach_jax.models.correction import Correction
from bach_jax.runs.run import Run
from bach_jax.tasks.class_order import find_cancer_classes
from bach_jax.workflows.refit import Refit, refit_predictor, select_training_windows
from bach_jax.workflows.refit_labels import LabelResolver, read_slide_annotations


def clip_to_left_third(polygon: LabeledPolygon) -> list[LabeledPolygon]:
    shape = shapely.make_valid(shapely.Polygon(polygon.exterior))
    left, top, right, bottom = shape.bounds
    parts = shapely.get_parts(
        shapely.clip_by_rect(shape, left, top, (2 * left + right) / 3, bottom)
    )
    return [LabeledPolygon(polygon.label, np.array(part.exterior.coords)) for part in parts]


# Each maps one polygon of a slide's annotations to the polygons on which the model is refitted.
SCENARIOS: dict[str, Callable[[LabeledPolygon], list[LabeledPolygon]]] = {
    "lesion and stroma": lambda p: [p],
    "lesion": lambda p: [] if p.label == "Normal" else [p],
    "third of the lesion": lambda p: [] if p.label == "Normal" else clip_to_left_third(p),
    "lesion as Benign": lambda p: [] if p.label == "Normal" else [p._replace(label="Benign")],
    "lesion as a new class": lambda p: [] if p.label == "Normal" else [p._replace(label="New")],
    "stroma as a new class": lambda p: [p._replace(label="New")] if p.label == "Normal" else [],
}


class Experiment:
    def __init__(self, run: Run, image_directory: Path, region_directory: Path) -> None:
        self.run, self.predictor = run, (predictor := Predictor.from_run(run))
        self.slides: list[EncodedSlide] = []
        self.layers: list[Annotations] = []
        for path in sorted(region_directory.glob("*.svs")):
            self.slides.append(encode_slide(predictor, path, predictor.resolve_scale(path)))
            (layer,) = read_slide_annotations(path)
            self.layers.append(LabelResolver(run.classes).resolve_layer(layer))
        # With the digest as the key, the maps that training stored are not encoded again.
        images = (
            predictor.read(image_directory / sample.file)._replace(key=sample.digest)
            for sample in run.samples
        )
        self.images = list(map(_discard_pixels, predictor.encoder.encode_blocks(images)))
        assert len(self.images) == len(run.samples), "Each image must be one block of windows."

    def refit(self, parent: Refit | None, index: int, polygons: list[LabeledPolygon]) -> Refit:
        run, predictor = (parent.run, parent.predictor) if parent else (self.run, self.predictor)
        layers = [self.layers[index]._replace(polygons=polygons)]
        windows = select_training_windows(predictor, self.slides[index], layers)
        return refit_predictor(run, predictor, [windows])

    def label_cells(self, index: int, polygons: list[LabeledPolygon]) -> np.ndarray:
        slide, crops = self.slides[index], self.predictor.pipeline.crops
        layers = [self.layers[index]._replace(polygons=polygons)]
        return assign_polygons(slide.tissue.slide, slide.image.centers, crops, layers).labels

    def predict_cells(self, predictor: Predictor) -> list[np.ndarray]:
        maps = (map_encoded_slide(predictor, slide) for slide in self.slides)
        return [np.array(predictor.classes)[x.windows.argmax(axis=1)] for x in maps]

    def predict_held_out(self, predictor: Predictor) -> np.ndarray:
        labels = np.full(len(self.images), "", object)
        for position, (fold, model) in enumerate(zip(self.run.folds, predictor.folds, strict=True)):
            single = Predictor(predictor.settings, [model], predictor.classes, predictor.mpp)
            blocks = [self.images[index] for index in fold.test]
            blocks = [block._replace(features=[block.features[position]]) for block in blocks]
            scored = single.score_encoded_blocks(blocks)
            labels[fold.test] = [single.pool_scores([item])[0].label for item in scored]
        return labels

    def measure_membership(self, predictor: Predictor) -> float:
        """Return the AUC with which the distance to the stored centers finds training images."""
        aucs = []
        for position, (fold, model) in enumerate(zip(self.run.folds, predictor.folds, strict=True)):
            correction = Correction.from_variables(model.weights.variables)
            assert correction
            centers = np.asarray(correction.centers)
            rows = [block.features[position].read() for block in self.images]
            scores = [-pairwise_distances(x, centers).min() for x in rows]
            aucs.append(roc_auc_score(np.isin(range(len(rows)), fold.train), scores))
        return float(np.mean(aucs))


def _discard_pixels(block: EncodedBlock) -> EncodedBlock:
    image = block.input.image
    placeholder = Roi(np.broadcast_to(np.uint8(0), image.pixels.shape), image.downsample_factor)
    return block._replace(input=block.input._replace(image=placeholder))


def compute_recall_percent(predicted: Sequence[np.ndarray], labels: Sequence[np.ndarray]) -> float:
    """Of the cells that have a label other than Normal."""
    actual, expected = np.concatenate(predicted), np.concatenate(labels)
    is_target = ~np.isin(expected, ["", "Normal"])
    return 100 * float(np.mean(actual[is_target] == expected[is_target]))


def run_scenarios(experiment: Experiment) -> None:
    run, count = experiment.run, len(experiment.slides)
    truth = np.array([sample.label for sample in run.samples])
    annotated = [experiment.label_cells(i, x.polygons) for i, x in enumerate(experiment.layers)]
    cells_before = experiment.predict_cells(experiment.predictor)
    images_before = experiment.predict_held_out(experiment.predictor)
    cancers = [run.classes[index] for index in find_cancer_classes(run.classes)]
    is_stroma = np.concatenate(annotated) == "Normal"

    def count_stroma_errors(cells: list[np.ndarray]) -> int:
        return int(np.isin(np.concatenate(cells)[is_stroma], cancers).sum())

    def measure(predictor: Predictor, labels: list[np.ndarray], own: list[int]) -> dict:
        cells, images = experiment.predict_cells(predictor), experiment.predict_held_out(predictor)
        row = {}
        for name, indices in {"own": own, "other": sorted({*range(count)} - {*own})}.items():
            for stage, maps in {"before": cells_before, "after": cells}.items():
                if indices:
                    selected = [maps[i] for i in indices], [labels[i] for i in indices]
                    row[f"{name} {stage}"] = compute_recall_percent(*selected)
        return row | {
            "stroma as carcinoma": count_stroma_errors(cells),
            "images changed": int((images != images_before).sum()),
            "accuracy change": 100 * (np.mean(images == truth) - np.mean(images_before == truth)),
        }

    rows: list[dict] = []
    for name, convert in SCENARIOS.items():
        drawn = [[x for p in layer.polygons for x in convert(p)] for layer in experiment.layers]
        # Where only a third is drawn, the whole lesion is still what should be found.
        labels = annotated
        if "as" in name.split():
            labels = [experiment.label_cells(i, polygons) for i, polygons in enumerate(drawn)]
        for index, polygons in enumerate(drawn):
            if polygons:
                start = time.process_time()
                result = experiment.refit(None, index, polygons)
                row = {"scenario": name, "slide": index, "CPU s": time.process_time() - start}
                rows.append(row | measure(result.predictor, labels, [index]))
    chain = None
    for repetition in range(1, 4):
        for index, layer in enumerate(experiment.layers):
            chain = experiment.refit(chain, index, layer.polygons)
        assert chain
        row = {"scenario": f"{repetition * count} successive refits"}
        rows.append(row | measure(chain.predictor, annotated, list(range(count))))

    print(f"Held-out accuracy before: {np.mean(images_before == truth):.1%} of {len(truth)}")
    print(f"Stroma as carcinoma before: {count_stroma_errors(cells_before)} of {is_stroma.sum()}")
    print("The percentage of the outlined cells that are found, on the same and on other slides:")
    print(pd.DataFrame(rows).round(1).to_string(index=False))
    assert chain
    print(f"Membership AUC: {experiment.measure_membership(chain.predictor):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--images", type=Path, required=True)
    parser.add_argument("--regions", type=Path, required=True)
    arguments = parser.parse_args()
    run_scenarios(Experiment(Run.open(arguments.run), arguments.images, arguments.regions))


if __name__ == "__main__":
    main()
