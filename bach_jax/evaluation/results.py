"""Reads a run's stored window scores, and pools them as prediction does."""

from collections.abc import Iterator

import numpy as np

from bach_jax.images.quality import QualityMetrics
from bach_jax.images.scale import Scale
from bach_jax.inference.calibration import load_vote
from bach_jax.inference.prediction import DecisionRule
from bach_jax.inference.review import merge_quality_ranges
from bach_jax.inference.scores import Scores
from bach_jax.runs.run import Fold, Run
from bach_jax.tasks import create_task
from bach_jax.tasks.results import SampleResult


def load_held_out_results(run: Run) -> list[SampleResult]:
    """Return each test and validation sample, as scored by the fold that held it out."""
    # A final model has no test set, and its validation samples only calibrate it.
    results = (result for fold in run.folds if fold.test for result in _load_fold(run, fold))
    return sorted(results, key=lambda result: result.index)


def _load_fold(run: Run, fold: Fold) -> Iterator[SampleResult]:
    task, validation = create_task(run.settings, run.classes), set(fold.validation)
    quality_range = merge_quality_ranges([fold.quality_range])
    rule = DecisionRule(run.settings, task, run.mpp, [load_vote(run, fold)], quality_range)
    for record in run.read_record(fold, "scores"):
        index, scores = record["sample"], Scores.from_json(record)
        sample = run.samples[index]
        downsample_factor = run.mpp / sample.mpp if run.mpp and sample.mpp else 1
        probabilities, output, review_flags = rule.decide(
            [scores],
            np.array([sample.width, sample.height]) / downsample_factor,
            QualityMetrics(*sample.quality) if sample.quality else None,
            np.array(record["cells"]) if "cells" in record else None,
        )
        # Under split.by=image each image has its own group, but a patient's images are correlated.
        overrides_group = run.settings.split.by == "image" and sample.patient
        yield SampleResult(
            index=index,
            file=sample.file,
            **task.get_label_fields(sample),
            patient=sample.patient,
            group=f"patient {sample.patient}" if overrides_group else sample.group,
            windows=scores.windows,
            probabilities=probabilities,
            review_flags=review_flags,
            on_slide=sample.on_slide,
            fold=fold.index,
            part="validation" if index in validation else "test",
            center=np.array(record["center"]) if record.get("center") else None,
            scale=Scale(sample.mpp, sample.mpp_source),
            is_bag="cells" in record or scores.evidence is not None,
            evidence=scores.evidence,
            seed=run.settings.seed,
            value=output,
        )
