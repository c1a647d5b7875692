"""The variables that a run's folds share: stored in the run, or for LoRA in `model.weights`."""

from pathlib import Path

from flax.traverse_util import unflatten_dict

from bach_jax.core.errors import InputError
from bach_jax.models.pretrained.load import load_pretrained
from bach_jax.models.variables import Variables, hash_variables
from bach_jax.runs.run import Run
from bach_jax.runs.weights import check_variables, load_variables, save_variables


def load_frozen_variables(run: Run) -> Variables:
    if run.base_weights:
        return _load_base_weights(run)
    return load_variables(run.frozen_path) if _has_frozen_variables(run) else {}


def provide_frozen_file(run: Run, scratch_directory: Path) -> Path | None:
    """Return an intact file of the frozen variables, or None if the run has none."""
    if run.base_weights:
        save_variables(path := scratch_directory / run.frozen_path.name, _load_base_weights(run))
        return path
    if not _has_frozen_variables(run):
        return None
    check_variables(run.frozen_path)
    return run.frozen_path


def _has_frozen_variables(run: Run) -> bool:
    settings = run.settings
    is_frozen = settings.method.frozen != "none" or bool(settings.model.lora_rank)
    return is_frozen and not settings.reads_features


def _load_base_weights(run: Run) -> Variables:
    architecture = run.settings.model.architecture or {}
    # The run records the input scaling, so the checkpoint's preprocessor config is not needed.
    scaling = ",".join(map(str, [*architecture["mean"], *architecture["std"]]))
    settings = run.settings.replace({"model.weights": run.base_weights, "model.scaling": scaling})
    problem = f"{run.path} stores only LoRA adapters, for the weights {run.base_weights}"
    remedy = "Restore those weights, or use a copy of the run that `bach-jax pack` wrote."
    try:
        variables = unflatten_dict(load_pretrained(settings)[1])
    except InputError as error:
        raise InputError(f"{problem}, which cannot be loaded. {remedy}\n{error}") from error
    if hash_variables(variables) != run.inputs["model.weights"]:
        raise InputError(f"{problem}, which have changed since it was trained. {remedy}")
    return variables
