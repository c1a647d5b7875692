"""The operations that some runs do not support, each with the reason and the remedy."""

from typing import Literal

from bach_jax.config.method_settings import MethodSettings, MilSettings

type Capability = Literal[
    "explain",
    "export",
    "multiple_hosts",
    "feature_files",
    "slide_labels",
    "patient_bags",
    "window_modes",
    "covariates",
    "refit",
]

_SINGLE_WINDOW_MODE = "This run has only one kind of window. Leave out --windows."
_UNSUPPORTED_BY_MIL: dict[Capability, str] = {
    "explain": (
        "`explain` is for runs that classify single windows, and this one learned from bags. "
        "`predict` draws each tile's evidence for such a run."
    ),
    "export": (
        "`export` is for runs that classify single windows, and this one learned from bags, "
        "whose size varies. Use `pack` to share it, and `predict` to classify with it."
    ),
    "multiple_hosts": (
        "Multiple-instance learning runs on one host. Shard the slides across hosts with "
        "`bach-jax embed`, and train on the files that it writes."
    ),
    "window_modes": _SINGLE_WINDOW_MODE,
    "refit": (
        "`refit` is for runs that classify single windows, and this one learned from bags. Add "
        "the slides to its cohort, and train again."
    ),
}
_UNSUPPORTED_BY_WINDOW_METHODS: dict[Capability, str] = {
    "feature_files": "Only a run of --config mil takes files of tile features. Give the images.",
    "slide_labels": "Only --config mil learns from the label of a slide without annotations.",
    "covariates": "Only --config mil reads clinical columns. Leave out data.covariates.",
    "patient_bags": (
        "Only a run of --config mil pools several slides into a bag, as --patient does. "
        "Predict each slide separately."
    ),
}


def list_unsupported(
    method: MethodSettings, task: str, window_mode: str, head: str, aggregator: str
) -> dict[Capability, str]:
    """Return the error message for each unsupported capability. `window_mode` is model.windows."""
    if isinstance(method, MilSettings):
        return _UNSUPPORTED_BY_MIL
    messages = dict(_UNSUPPORTED_BY_WINDOW_METHODS)
    if window_mode == "dense":
        messages["window_modes"] = _SINGLE_WINDOW_MODE
    if task not in ("classification", "ordinal"):
        messages["refit"] = (
            f"`refit` learns classes from annotations, and this run has task={task}. Add the "
            "slides to its cohort, and train again."
        )
    elif (head, aggregator) != ("linear", "none"):
        messages["refit"] = (
            "`refit` needs model.head=linear and model.aggregator=none, and this run has "
            f"{head} and {aggregator}. Add the slides to its cohort, and train again."
        )
    return messages
