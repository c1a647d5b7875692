"""Data-parallel training of any Flax module. Read step.py first, and then loop.py."""

from bach_jax.training.loop import fit
from bach_jax.training.state import TrainState

__all__ = ["TrainState", "fit"]
