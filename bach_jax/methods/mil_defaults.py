"""Chooses the capacity of multiple-instance learning from the number and size of the bags."""

from collections.abc import Sequence

import numpy as np

from bach_jax.config.method_settings import MilSettings
from bach_jax.config.settings import FlatSettings, Settings
from bach_jax.models.aggregators import GatedAttention
from bach_jax.models.bag_ensembles import LINEAR_MEMBER
from bach_jax.models.mil import BagEnsemble, Member, TopKMember
from bach_jax.tasks.class_order import find_negative_class
from bach_jax.tasks.task import Task

# Under model.aggregator=auto. With less data, attention's half a million weights only overfit.
_MIN_BAGS_FOR_ATTENTION, _MIN_TILES_FOR_ATTENTION = 60, 256
_TILES_PER_BATCH, _MIN_STEPS_PER_EPOCH = 2048, 12


def choose_defaults(settings: Settings, bag_sizes: Sequence[int]) -> FlatSettings:
    """Return the settings for model.aggregator=auto, given each bag's tile count.

    A step on a few small bags is mostly overhead, so such bags get larger batches.
    """
    options, median_size = settings.method, int(np.median(bag_sizes))
    assert isinstance(options, MilSettings)
    if settings.model.aggregator != "auto":
        return {}
    batch_size = min(_TILES_PER_BATCH // median_size, len(bag_sizes) // _MIN_STEPS_PER_EPOCH)
    skipped = "gated_attention" if median_size < _MIN_TILES_FOR_ATTENTION else None
    return {
        "train.batch_size": max(options.batch_size, batch_size),
        "train.candidates": [kind for kind in options.candidates if kind != skipped],
    }


def select_members(ensemble: BagEnsemble, task: Task, bag_count: int) -> list[str]:
    """Return the members to train by gradient steps on `bag_count` bags.

    They are as few as possible, since each kind can gain weight by chance.
    """
    background = find_negative_class(task.classes) if task.has_classes else None
    members = {name: x for name, x in ensemble.members.items() if name != LINEAR_MEMBER}

    def is_attention(member: Member) -> bool:
        return not isinstance(member, TopKMember) and isinstance(member.aggregator, GatedAttention)

    has_alternative = not all(map(is_attention, members.values()))

    def is_selected(member: Member) -> bool:
        if isinstance(member, TopKMember):
            return background is None or member.background in (None, background)
        is_overfitted = is_attention(member) and bag_count < _MIN_BAGS_FOR_ATTENTION
        return not (is_overfitted and has_alternative)

    return [name for name, member in members.items() if is_selected(member)]
