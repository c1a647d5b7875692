"""Sentences on the baselines, shared by the terminal, the page and the methods paragraph."""

from collections.abc import Iterator, Mapping

from bach_jax.config.settings import Settings
from bach_jax.evaluation.baseline_models import BASELINES
from bach_jax.evaluation.baselines import CHANCE_LEVELS, assess_image_value, has_baselines
from bach_jax.reports.evaluation_results import EvaluationResults
from bach_jax.reports.formatting import format_interval, format_metric, format_value
from bach_jax.tasks.task import Metrics

_METRIC_NAMES = {"auc": "AUC", "c_index": "C-index", "kappa": "kappa", "pearson_r": "correlation"}


def get_metric_name(evaluation: EvaluationResults) -> str:
    return _METRIC_NAMES[evaluation.task.ranking_metric]


def get_baseline_phrases(settings: Settings) -> dict[str, str]:
    """Returns noun phrases by baseline, such as `the hospital alone`."""
    return {
        "mean_feature": "a linear model on the mean feature"
        + (" and the clinical columns" if settings.data.covariates else ""),
        "clinical": "the clinical columns alone",
        "site": "the hospital alone",
        "tile_count": "the tile count alone",
    }


def get_baseline_titles(settings: Settings) -> dict[str, str]:
    return {
        name: phrase.partition(" ")[2].capitalize()
        for name, phrase in get_baseline_phrases(settings).items()
    }


def create_conclusion(evaluation: EvaluationResults, metrics: Metrics) -> Metrics:
    """Returns whether the images are shown to add information, and one sentence that says so."""
    key, name = evaluation.task.ranking_metric, get_metric_name(evaluation)
    if not (value := assess_image_value(metrics, key)):
        statement = f"Whether the images add anything is unknown: the {name} has no interval."
        return {"is_shown": None, "statement": statement}
    opening = "The images add information"
    if not value.is_shown:
        opening = "The images are not shown to add anything"
    if value.baseline:
        score = format_value(metrics[key], key)
        comparison = _compare(evaluation, metrics, value.baseline)
    else:
        score = f"{format_value(metrics[key], key)} (95% CI {format_interval(metrics, key)})"
        relation = "above" if value.is_shown else "not clearly above"
        comparison = f"{relation} the chance level of {CHANCE_LEVELS[key]:g}"
        if value.is_shown:
            comparison += ", and there is no baseline without images to compare with"
    statement = f"{opening}: the model's {name} of {score} is {comparison}."
    return {"is_shown": value.is_shown, "statement": statement}


def describe_linear_baseline(evaluation: EvaluationResults, metrics: Metrics) -> str:
    """Returns a sentence on whether the model improves on the mean feature, or "" if unknown."""
    key, baseline = evaluation.task.ranking_metric, metrics["baselines"].get("mean_feature")
    if not (baseline and baseline["difference"][f"{key}_interval"]):
        return ""
    comparison = _compare(evaluation, metrics, "mean_feature")
    return f"The model's {get_metric_name(evaluation)} is {comparison}."


def explain_omissions(evaluation: EvaluationResults, baselines: Mapping[str, object]) -> list[str]:
    """Returns one sentence for each baseline that `baselines` lacks."""
    run, unit = evaluation.run, evaluation.unit
    if run.is_packed:
        return ["A packed model has no baselines. Evaluate the run directory to get them."]
    if run.step is not None and not has_baselines(run):
        return ["The baselines are fitted when training finishes."]
    if not has_baselines(run):
        return ["This run has no baselines yet. Run its training command again to fit them."]
    site_reason = "the cohort has no column of hospitals"
    if evaluation.site_column:
        site_reason = f"the test {unit} come from one hospital, or from none of the training ones"
    reasons = {
        "mean_feature": "The encoder is trained, so there is no baseline on frozen features.",
        "clinical": "The clinical columns do not vary."
        if evaluation.has_covariates
        else "There is no clinical baseline, because data.covariates is not set.",
        "site": f"There is no hospital baseline, because {site_reason}.",
        "tile_count": "There is no baseline on the tile count, because it does not vary.",
    }
    return [reasons[name] for name in BASELINES if name not in baselines]


def format_baseline_lines(evaluation: EvaluationResults, metrics: Metrics) -> Iterator[str]:
    key, titles = evaluation.task.ranking_metric, get_baseline_titles(evaluation.run.settings)
    if baselines := metrics["baselines"]:
        yield f"Baselines, by {get_metric_name(evaluation)}:"
    for name, baseline in baselines.items():
        difference = baseline["difference"]
        yield (
            f"  {titles[name]}: {format_metric(baseline, key)}; model minus baseline "
            f"{format_value(difference[key], key, True)} ({format_interval(difference, key, True)})"
        )
    yield metrics["image_value"]["statement"]


def describe_baselines(evaluation: EvaluationResults) -> Iterator[str]:
    if not (names := list(evaluation.baseline_results)):
        return
    inputs = {
        "mean_feature": "the mean of the tile features"
        + (" with the clinical variables" if evaluation.has_covariates else ""),
        "clinical": "the clinical variables",
        "site": "the hospital",
        "tile_count": "the logarithm of the number of tiles",
    }
    balance = ", with classes weighted equally" if evaluation.task.has_classes else ""
    yield (
        "As baselines, a separate ridge-penalized linear model is fitted to each of these inputs: "
        f"{'; '.join(inputs[name] for name in names)}."
        if len(names) > 1
        else f"As a baseline, a ridge-penalized linear model is fitted to {inputs[names[0]]}."
    )
    yield (
        f"Baselines use the same training samples as the model{balance}, and their penalties are "
        "selected by cross-validation within those samples."
    )
    yield (
        f"Differences in the {get_metric_name(evaluation)} between the model and a baseline have "
        "t intervals that are paired by patient."
    )


def _compare(evaluation: EvaluationResults, metrics: Metrics, name: str) -> str:
    """Returns, for example, `above the 0.680 of the hospital alone (difference ...)`."""
    key, baseline = evaluation.task.ranking_metric, metrics["baselines"][name]
    difference = baseline["difference"]
    low, high = difference[f"{key}_interval"]
    relation = "above" if low > 0 else "below" if high < 0 else "not clearly different from"
    score = format_value(baseline[key], key)
    phrase = get_baseline_phrases(evaluation.run.settings)[name]
    value = format_value(difference[key], key, signed=True)
    interval = format_interval(difference, key, signed=True)
    return f"{relation} the {score} of {phrase} (difference {value}, 95% CI {interval})"
