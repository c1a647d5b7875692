"""Classify H&E breast histology with JAX. For research, not diagnosis."""

__version__ = "0.5.0"

from bach_jax.api import (
    compare,
    create_model,
    embed,
    evaluate,
    explain,
    explore,
    export,
    initial_variables,
    load,
    load_config,
    open_features,
    pack,
    predict,
    refit,
    stain_normaliser,
    sweep,
    train,
    view,
)
from bach_jax.config.registry import register
from bach_jax.core.callbacks import register_callback
from bach_jax.core.errors import InputError

__all__ = [
    "InputError",
    "compare",
    "create_model",
    "embed",
    "evaluate",
    "explain",
    "explore",
    "export",
    "initial_variables",
    "load",
    "load_config",
    "open_features",
    "pack",
    "predict",
    "refit",
    "register",
    "register_callback",
    "stain_normaliser",
    "sweep",
    "train",
    "view",
]
