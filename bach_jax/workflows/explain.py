"""`bach-jax explain`: Grad-CAM figures for images."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bach_jax.cohorts.labels import normalize_label
from bach_jax.core.errors import InputError
from bach_jax.images.prepared_image import PreparedImage
from bach_jax.inference import gradcam
from bach_jax.inference.predictor import Predictor
from bach_jax.reports import figures, image_figures
from bach_jax.reports.formatting import format_count
from bach_jax.workflows.inputs import (
    PredictOptions,
    assign_output_paths,
    find_inputs,
    resolve_scales,
)
from bach_jax.workflows.outputs import open_output_directory


def explain(
    run_path: Path,
    paths: Sequence[Path],
    output_directory: Path,
    mpp: float | None = None,
    target: str | None = None,
    options: PredictOptions | None = None,
) -> None:
    """`target` is the class to explain; by default, the predicted class or a high score."""
    run, predictor = (options or PredictOptions()).load_predictor(run_path, mpp)
    run.settings.require("explain")
    labels = [normalize_label(name) for name in predictor.classes]
    if target and normalize_label(target) not in labels:
        raise InputError(f"--class must be one of {', '.join(predictor.classes)}, not '{target}'.")
    class_index = labels.index(normalize_label(target)) if target else None
    inputs = find_inputs(paths, output_directory, "explain")
    scales = resolve_scales(inputs, predictor, mpp)
    output_paths = assign_output_paths(inputs.items, output_directory, ".gradcam.png")
    with open_output_directory(output_directory, "explain", run.compute_fingerprint()) as outputs:
        for file, path in output_paths.items():
            outputs.check_writable(map(path.with_suffix, (".png", ".pdf", ".npy")), file.path)
        for image in inputs.read("Explaining", lambda f: predictor.read(f.path, scales[f])):
            file = inputs.succeeded[-1]
            with outputs.stage_files(file.path) as directory:
                path = directory / output_paths[file].relative_to(output_directory)
                _write_explanation(predictor, image, class_index, str(file.name), path)
    inputs.raise_errors()
    figure_count = format_count(len(inputs.succeeded), "figures")
    logging.getLogger(__name__).info("Wrote %s to %s", figure_count, output_directory)


def _write_explanation(
    predictor: Predictor, image: PreparedImage, class_index: int | None, name: str, path: Path
) -> None:
    (prediction,) = predictor.predict_inputs([image])
    prediction.check_finite(name)
    if class_index is None:
        class_index = int(prediction.probabilities.argmax()) if predictor.task.has_classes else 1
    panels = gradcam.explain_top_window(predictor, image, prediction.windows, class_index)
    evidence = gradcam.stitch_evidence(predictor, image, class_index)
    mpp, source = image.scale
    scale = f", at {mpp:.3g} µm/px{' (assumed)' if source == 'assumed' else ''}" if mpp else ""
    flag = f" (review: {prediction.review})" if prediction.review else ""
    result = f"whose probability is {prediction.probabilities[class_index]:.2f}"
    if prediction.output is not None:
        result = f"where the {next(iter(prediction.columns))} is {prediction.output:.3g}"
    title = f"{name}{scale}\nEvidence for {predictor.classes[class_index]}, {result}{flag}"
    fields_of_view = predictor.pipeline.crops.fields_of_view
    figure = image_figures.plot_explanation(image.image, fields_of_view, panels, title, evidence)
    figures.save_figure(figure, path.with_suffix(""))
    np.save(path.with_suffix(".npy"), evidence)
