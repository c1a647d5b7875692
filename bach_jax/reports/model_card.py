"""A packed model's README.md, with the front matter that Hugging Face reads."""

from bach_jax.config.known_weights import find_weights_record
from bach_jax.config.setting_rules import get_used_settings
from bach_jax.reports.baseline_text import get_baseline_titles
from bach_jax.reports.citations import Bibliography
from bach_jax.reports.page import TEMPLATES
from bach_jax.reports.training_text import describe_training
from bach_jax.runs.run import Run
from bach_jax.tasks import create_task

_OMITTED_SETTINGS = ("name", "model.architecture", "model.batch_norm")
_MODEL_TYPES = {  # by task
    "classification": "classifier",
    "ordinal": "grading model",
    "regression": "regression model",
    "survival": "survival model",
}


def render_model_card(run: Run) -> str:
    """`run` is already packed, so the card discloses nothing that the pack does not contain."""
    assert run.packed
    bibliography = Bibliography()
    return TEMPLATES.get_template("model_card.md").render(
        run=run,
        task=create_task(run.settings, run.classes),
        baseline_titles=get_baseline_titles(run.settings),
        model_type=_MODEL_TYPES[run.settings.task],
        settings=run.settings,
        summary=run.packed.summary,
        record=find_weights_record(run.settings),
        training=" ".join(describe_training(run, bibliography)),
        references=bibliography,
        used_settings={
            key: value
            for key, value in get_used_settings(run.settings).items()
            if key not in _OMITTED_SETTINGS and value != []
        },
    )
