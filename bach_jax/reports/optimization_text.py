"""Sentences that describe the steps, the optimizer and the loss of gradient training."""

from collections.abc import Iterator

from bach_jax.config.method_settings import (
    OptimizationSettings,
)
from bach_jax.config.setting_rules import get_used_settings
from bach_jax.reports.formatting import join_words
from bach_jax.runs.run import Run
from bach_jax.tasks import create_task

_OPTIMIZERS = {
    "sgd": "SGD with momentum",
    "nesterov": "SGD with Nesterov momentum",
    "adamw": "AdamW",
}
_LOSSES = {  # the built-in loss of each task
    "classification": "cross-entropy",
    "ordinal": "the sum of the log losses of exceeding each grade",
    "regression": "the squared error of the standardized value",
    "survival": "the negative log-likelihood of a proportional hazards model, whose baseline "
    "cumulative hazard is the Nelson-Aalen estimate of the training samples",
}


def describe_optimization(run: Run, method: OptimizationSettings, examples: str) -> Iterator[str]:
    used_settings = get_used_settings(run.settings)
    steps = join_words(sorted({fold.steps for fold in run.folds}), "or")
    yield f"The model is trained for {steps} steps on batches of {method.batch_size} {examples}."

    optimizer = _OPTIMIZERS.get(method.optimizer, f"the optimizer {method.optimizer}")
    rate = f"a constant learning rate of {method.learning_rate:g}"
    if method.schedule == "cosine":
        rate = f"a peak learning rate of {method.learning_rate:g} (warmup, then cosine decay)"
    if weight_decay := used_settings.get("train.weight_decay"):
        rate += f" and a weight decay of {weight_decay:g}"
    yield f"Training uses {optimizer}, with {rate}."

    task = create_task(run.settings, run.classes)
    loss = _LOSSES[run.settings.task] if method.loss == "cross_entropy" else method.loss
    if smoothing := used_settings.get("train.label_smoothing"):
        loss += f", with label smoothing of {smoothing:g}"
    class_weights = method.class_weights if task.has_classes else "none"
    if class_weights == "balanced":
        loss += ", with classes weighted by their inverse frequency"
    elif class_weights != "none":
        loss += f", with the class weights {method.class_weights}"
    yield f"The loss is {loss}."
