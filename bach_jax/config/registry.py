"""The registry of user-defined components, which a config names like the built-in ones.

A run stores only a component's name. Its code is never saved in a run, or loaded from one.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from bach_jax.config.settings import Settings
from bach_jax.core.errors import InputError
from bach_jax.core.provenance import hash_notebook_helpers, hash_user_code

ComponentKind = Literal[
    "encoder", "fusion", "aggregator", "head", "loss", "augmentation", "optimizer"
]

# The setting that names each kind.
MODEL_PARTS = {
    "encoder": "model.backbone",
    "fusion": "model.fusion",
    "aggregator": "model.aggregator",
    "head": "model.head",
}
SETTING_KEYS = {
    **MODEL_PARTS,
    "loss": "train.loss",
    "augmentation": "train.augmentation",
    "optimizer": "train.optimizer",
}
# The number of positional arguments that each kind receives before its options.
_ARGUMENT_COUNTS = {"head": 1, "loss": 2, "augmentation": 2, "optimizer": 1}


class _Component(NamedTuple):
    factory: Callable[..., Any]
    code_hash: str

    def get_current_hash(self) -> str:
        """A notebook can redefine a helper after the component is registered."""
        return self.code_hash + hash_notebook_helpers(self.factory)


_registered: dict[tuple[str, str], _Component] = {}
_last_used_hashes: dict[tuple[str, str], str] = {}


def register[Factory: Callable[..., Any]](
    kind: ComponentKind, name: str
) -> Callable[[Factory], Factory]:
    """A decorator that lets a config name a module or a function. See docs/extending.md."""
    if kind not in SETTING_KEYS:
        raise InputError(f"The kind must be one of {', '.join(SETTING_KEYS)}, not '{kind}'.")
    if not name.isidentifier():
        raise InputError(f"'{name}' cannot name a component. Use letters, digits and underscores.")
    caller_file = inspect.stack(0)[1].filename

    def add_component(factory: Factory) -> Factory:
        # Registering again replaces: a config file or a notebook's cell may run many times.
        _registered[kind, name] = _Component(factory, hash_user_code(factory, caller_file))
        return factory

    return add_component


def get_component(kind: ComponentKind, settings: Settings, built_in: Mapping[str, Any]) -> Any:
    """Return the component that the settings name, with its options from the config bound."""
    setting = SETTING_KEYS[kind]
    name = settings.get(setting)
    component = _registered.get((kind, name))
    if component and name in built_in:
        raise InputError(f"The {kind} '{name}' is built in. Register yours under another name.")
    if name in built_in:
        if settings.get_options(name):
            raise InputError(f"The built-in {kind} '{name}' takes no options. Leave out {name}.*")
        return built_in[name]
    if not component:
        names = [*built_in, *(other for other_kind, other in _registered if other_kind == kind)]
        raise InputError(
            f"{setting} must be one of {', '.join(names)}, not '{name}'. If that {kind} is your "
            "own, first import the module that registers it; the commands take --import FILE."
        )
    current_hash = component.get_current_hash()
    if _last_used_hashes.get((kind, name), current_hash) != current_hash:
        import jax  # not at the top, so that `--help` does not wait for it

        jax.clear_caches()  # compiled functions still contain the previous helpers
    _last_used_hashes[kind, name] = current_hash
    options = settings.get_options(name)
    signature = inspect.signature(component.factory)
    try:
        bound_arguments = signature.bind_partial(
            *[None] * _ARGUMENT_COUNTS.get(kind, 0), **options
        ).arguments
    except TypeError as error:
        raise InputError(f"The options {name}.* do not fit that {kind}: {error}.") from error
    for parameter in signature.parameters.values():
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if (
            parameter.default is parameter.empty
            and not is_variadic
            and parameter.name not in bound_arguments
        ):
            raise InputError(f"The {kind} '{name}' needs the option {name}.{parameter.name}.")
    return functools.partial(component.factory, **options)


def get_code_hashes(settings: Settings) -> dict[str, str]:
    """Hash each registered component that the settings name, by keys such as `fusion gated`."""
    return {
        f"{kind} {name}": component.get_current_hash()
        for (kind, name), component in _registered.items()
        if settings.get(SETTING_KEYS[kind]) == name
    }


def check_options_are_used(settings: Settings) -> None:
    used_names = {key.split()[1] for key in get_code_hashes(settings)}
    for kind, name in _registered:
        if settings.get_options(name) and name not in used_names:
            raise InputError(
                f"The options {name}.* would have no effect. Set {SETTING_KEYS[kind]}={name}, or "
                "leave them out."
            )
