"""The accuracies that the two papers report, in percent. None of them was measured here."""

from typing import Any

from bach_jax.config.settings import Settings

# Tong, Sha and Wang (2019), Table I: mean and standard deviation over four folds.
_MULTI_SCALE = {
    "single_256": (68.75, 3.20),
    "single_512": (78.75, 2.99),
    "single_1024": (74.50, 5.57),
    "single_256_scratch": (35.50, 4.04),
    "single_512_scratch": (29.00, 7.35),
    "single_1024_scratch": (30.75, 9.60),
    "z_concat": (81.50, 2.38),
    "z_mean": (79.75, 1.89),
    "conv3_concat": (80.50, 3.41),
    "conv4_concat": (79.25, 4.27),
    "partial": (72.00, 4.08),
}
# Vesal et al. (2018), Table 1: patch-wise validation and test, then image-wise.
_TRANSFER = {
    "resnet50": (90.68, 94.50, 89.58, 97.50),
    "inception_v3": (87.14, 86.57, 87.03, 91.25),
}


def find_published_results(settings: Settings, has_validation: bool) -> dict[str, Any]:
    """Returns, as fractions, a paper's results for the experiment that `settings` reproduce."""
    model, fields_of_view = settings.model, list(settings.crops.fields)
    sampling = settings.to_flat().get("crops.sampling")
    if has_validation and sampling == "grid" and model.backbone in _TRANSFER:
        table = [percentage / 100 for percentage in _TRANSFER[model.backbone]]
        return {"paper_accuracy": table[-1], "paper_table": table}
    name = model.fusion if fields_of_view == [256, 512, 1024] else ""
    if len(fields_of_view) == 1:
        name = f"single_{fields_of_view[0]}"
    result = _MULTI_SCALE.get(name + ("_scratch" if model.weights == "none" else ""))
    if result and not has_validation and sampling == "random" and settings.stain.method != "none":
        return {"paper_accuracy": result[0] / 100, "paper_deviation": result[1] / 100}
    return {}
