"""Reads a setting's key, type, default and allowed values from its dataclass field.

`Literal[...]` gives the choices, and `Annotated[..., Range(...), Key(...)]` the limits and key.
"""

import dataclasses
import math
import types
import typing
from typing import Annotated, Any, Literal, NamedTuple

from bach_jax.core.errors import InputError


class Key(NamedTuple):
    """The documented name of a setting, if it is not `<section>.<field>`."""

    name: str


class Range(NamedTuple):
    """Inclusive limits."""

    minimum: float
    maximum: float = math.inf


class SettingSpec(NamedTuple):
    key: str
    field_name: str
    value_type: Any  # such as `int` or `tuple[float, ...]`
    default: Any
    choices: tuple[str, ...]
    limits: Range | None

    def check_value(self, value: Any) -> None:
        """Raise InputError if `value`, which is not None, is outside the choices or the limits."""
        if self.choices and value not in self.choices:
            raise InputError(f"{self.key} must be one of {', '.join(self.choices)}, not '{value}'.")
        if self.limits:
            low, high = self.limits
            if not (low <= value <= high and math.isfinite(value)):
                limits = f"from {low:,} to {high:,}" if high < math.inf else f"at least {low}"
                raise InputError(f"{self.key} must be {limits}, not {value}.")


def list_specs(settings_class: type, prefix: str) -> list[SettingSpec]:
    """List the fields that have a plain default. The others are nested sections."""
    fields = dataclasses.fields(settings_class)
    return [_create_spec(f, prefix) for f in fields if f.default is not dataclasses.MISSING]


def _create_spec(field: dataclasses.Field, prefix: str) -> SettingSpec:
    value_type: Any = field.type
    key, choices, limits = prefix + field.name, (), None
    if typing.get_origin(value_type) is Annotated:
        value_type, *annotations = typing.get_args(value_type)
        key = next((item.name for item in annotations if isinstance(item, Key)), key)
        limits = next((item for item in annotations if isinstance(item, Range)), None)
    if isinstance(value_type, types.UnionType):  # `X | None`
        value_type = typing.get_args(value_type)[0]
    if typing.get_origin(value_type) is Literal:
        value_type, choices = str, typing.get_args(value_type)
    return SettingSpec(key, field.name, value_type, field.default, choices, limits)
