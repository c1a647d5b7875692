"""One `Task` for each type of target."""

from collections.abc import Sequence

from bach_jax.config.settings import Settings
from bach_jax.core.errors import InputError
from bach_jax.tasks.class_map import ClassMap
from bach_jax.tasks.classification import Classification
from bach_jax.tasks.ordinal import Ordinal
from bach_jax.tasks.regression import Regression
from bach_jax.tasks.survival import Survival
from bach_jax.tasks.task import Task

# By the value of the `task` setting.
_TASK_CLASSES: dict[str, type[Task]] = {
    "classification": Classification,
    "ordinal": Ordinal,
    "regression": Regression,
    "survival": Survival,
}


def create_task(
    settings: Settings, classes: Sequence[str], class_map: ClassMap | None = None
) -> Task:
    """Return the task that `settings` selects.

    `classes` are those of a cohort or a run, and `class_map` may merge them for an evaluation.
    """
    task_class = _TASK_CLASSES[settings.task]
    classes = task_class.order_classes(settings, classes)
    return task_class(settings, class_map or ClassMap.parse(None, classes))


def create_evaluation_task(settings: Settings, classes: Sequence[str], labels: str | None) -> Task:
    """Return a run's task, with the classes that `labels`, the value of `--labels`, merges."""
    if labels and not _TASK_CLASSES[settings.task].has_classes:
        raise InputError(f"--labels is for classes, and task={settings.task} has none. Omit it.")
    task = create_task(settings, classes, ClassMap.parse(labels, classes))
    task.check_class_map()
    return task
