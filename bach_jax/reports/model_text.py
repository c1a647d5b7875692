"""Sentences that describe a run's model: its stain normalization, encoder and windows."""

from collections.abc import Iterator

from bach_jax.config.known_weights import find_weights_record, get_encoder_name
from bach_jax.io import bach
from bach_jax.reports.citations import Bibliography
from bach_jax.reports.formatting import join_words
from bach_jax.runs.run import Run

_FUSIONS = {
    "z_concat": "Their feature vectors are concatenated",
    "z_mean": "Their feature vectors are averaged",
    "conv3_concat": "Their feature maps are concatenated after the third convolutional stage",
    "conv4_concat": "Their feature maps are concatenated after the fourth convolutional stage",
    "partial": "The feature map of each is inserted at the center of that of the next larger one",
}
_TOKENS = {
    "mean": " concatenated with the mean patch token",
    "extremes": " concatenated with the mean and the extremes of the patch tokens",
}


def describe_model(run: Run, bibliography: Bibliography) -> Iterator[str]:
    if not run.settings.reads_features:
        scale = f"{run.mpp:.3g} µm/px" if run.mpp else "an unknown resolution"
        yield f"Images are analyzed at {scale}."
        yield _describe_stain(run, bibliography)
        yield from _describe_encoder(run, bibliography)
        yield from _describe_windows(run, bibliography)


def format_lengths(run: Run, *lengths: int) -> str:
    """Formats `lengths` in pixels as, for example, `512 and 1024 px (215 and 430 µm)`."""
    if not (mpp := run.mpp):
        return f"{join_words(lengths)} px"
    return f"{join_words(lengths)} px ({join_words(round(length * mpp) for length in lengths)} µm)"


def _describe_stain(run: Run, bibliography: Bibliography) -> str:
    stain = run.settings.stain
    if stain.method == "none":
        return "The stain is not normalized."
    # A pack does not record the origin of its reference.
    reference = "a reference image" if stain.reference or run.is_packed else "a training image"
    is_bach_reference = bach.get_stem(run.folds[0].reference_name) == bach.STAIN_REFERENCE
    if is_bach_reference and run.cohort_kind == "bach" and not stain.reference:
        reference = f"the BACH image {bach.STAIN_REFERENCE}"
    method = f"{stain.method.capitalize()}'s method {bibliography.cite(stain.method)}"
    return f"The stain is normalized to {reference} with {method}."


def _describe_encoder(run: Run, bibliography: Bibliography) -> Iterator[str]:
    model = run.settings.model
    network = "a vision transformer" if model.backbone == "vit" else model.backbone
    if model.weights == "none":
        yield f"The encoder is {network}, with random initial weights."
    else:
        name = get_encoder_name(run.settings)  # no directories; empty if a pack withholds it
        if record := find_weights_record(run.settings):
            name = f"{record.source.removeprefix('https://')} {bibliography.cite(record.citation)}"
        elif run.weights_revision.startswith("commit"):
            name = model.weights
        revision = run.weights_revision or "revision not recorded"
        weights = f"the pretrained weights {name} ({revision})" if name else "pretrained weights"
        yield f"The encoder is {network}, with {weights}."
    if model.blocks:
        blocks = join_words(f"block {index}" for index in model.blocks)
        yield f"Features are taken from the output of {blocks}."
    if model.backbone == "vit" and model.windows != "dense":
        yield f"The embedding is the class token{_TOKENS.get(model.tokens, '')}."


def _describe_windows(run: Run, bibliography: Bibliography) -> Iterator[str]:
    model, crops = run.settings.model, run.settings.crops
    size = f"{format_lengths(run, *crops.fields)}, at an input size of {crops.size} px"
    if model.windows == "dense":
        yield f"Each image is encoded once into a feature map, in tiles of {size}."
        yield (
            f"Each window of {format_lengths(run, crops.window)} is represented by the mean and "
            f"standard deviation of the feature map, weighted by {_describe_weighting(run)}."
        )
    elif len(crops.fields) == 1:
        yield f"The encoder is applied to windows of {size}."
        if model.fusion != "none":
            yield f"Its features pass through the fusion module {model.fusion}."
    else:
        yield f"For each window, one shared encoder is applied to concentric crops of {size}."
        if model.fusion in _FUSIONS:
            yield f"{_FUSIONS[model.fusion]} {bibliography.cite('multi-scale')}."
        else:
            yield f"Their features are fused by the module {model.fusion}."
    if model.orientations > 1:
        yield f"At test time, features are averaged over {model.orientations} orientations."


def _describe_weighting(run: Run) -> str:
    records = [run.read_record(fold, "maps") for fold in run.folds if run.has_record(fold, "maps")]
    tissue_fold_count = sum(record["weighting"] != "nuclei" for record in records)
    if tissue_fold_count == len(run.folds):
        return "tissue content"
    if tissue_fold_count:
        return "nuclear or tissue content, as selected by cross-validation within each training set"
    return "nuclear content"
