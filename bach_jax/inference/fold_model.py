"""One fold's fitted model, as every method stores it in a run."""

from typing import NamedTuple

from bach_jax.features.batching import replicate_variables
from bach_jax.features.types import FoldWeights
from bach_jax.images.quality import QualityRange
from bach_jax.inference.calibration import load_vote
from bach_jax.inference.covariate_term import CovariateTerm
from bach_jax.inference.voting import Vote
from bach_jax.inference.window_rule import WindowRule
from bach_jax.models.lora import merge_adapters
from bach_jax.models.variables import Variables, merge_variables
from bach_jax.runs.run import Fold, Run
from bach_jax.runs.weights import load_variables


class FoldModel(NamedTuple):
    weights: FoldWeights
    vote: Vote
    quality_range: QualityRange | None
    window_rule: WindowRule = WindowRule()
    covariates: CovariateTerm | None = None

    @classmethod
    def load(cls, run: Run, fold: Fold, frozen: Variables) -> FoldModel:
        """`frozen` are the variables that all folds share."""
        variables = merge_variables(frozen, load_variables(run.get_weights_path(fold)))
        # A dense probe's weighting changes its predictions, so its record must not be missing.
        is_required = run.settings.model.windows == "dense" and run.settings.method.name == "probe"
        rule = WindowRule()
        if is_required or run.has_record(fold, "maps"):
            rule = WindowRule.from_json(run.read_record(fold, "maps"))
        weights = FoldWeights(
            replicate_variables(merge_adapters(variables)), fold.get_reference_fit(), rule.weighting
        )
        covariates = None
        if run.settings.data.covariates:
            covariates = CovariateTerm.from_json(run.read_record(fold, "covariates"))
        return cls(weights, load_vote(run, fold), fold.quality_range, rule, covariates)
