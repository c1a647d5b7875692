"""Divides the inputs between the tasks of a job array."""

import logging
import os
from collections.abc import Sequence

from bach_jax.core.errors import InputError

Shard = tuple[int, int]  # the zero-based shard index, and the shard count


def get_slurm_shard() -> Shard | None:
    """Return this task's shard of a SLURM array, whatever the array's first task ID."""
    if "SLURM_ARRAY_TASK_ID" not in os.environ:
        return None
    try:
        task, first, last, count = (
            int(os.environ[f"SLURM_ARRAY_TASK_{name}"]) for name in ("ID", "MIN", "MAX", "COUNT")
        )
        tasks = range(first, last + 1, int(os.environ.get("SLURM_ARRAY_TASK_STEP") or 1))
        if len(tasks) == count:
            return tasks.index(task), count
    except KeyError, ValueError:
        pass
    raise InputError(
        "This SLURM array is not one evenly spaced range, so the shard is unknown. "
        "Give it, as in --shard $SLURM_ARRAY_TASK_ID/8."
    )


def select_shard[Item](
    items: Sequence[Item], shard: Shard | None, use_slurm: bool = True
) -> list[Item]:
    """All tasks must list the same `items`. `use_slurm` takes a missing `shard` from SLURM."""
    index, count = shard or (use_slurm and get_slurm_shard()) or (0, 1)
    selected = list(items[index::count])
    if count > 1:
        hint = "" if shard else " If each task has inputs of its own, give --shard 0/1."
        logging.getLogger(__name__).log(
            logging.INFO if shard else logging.WARNING,
            "Shard %d/%d takes %d of the %d inputs.%s",
            index,
            count,
            len(selected),
            len(items),
            hint,
        )
    return selected
