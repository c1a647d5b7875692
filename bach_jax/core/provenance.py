"""Hashes of source code, with which a run records what trained it."""

import ast
import dis
import functools
import hashlib
import inspect
import linecache
import sys
import types
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from bach_jax.core.files import compute_short_hash

_PACKAGE = Path(__file__).parents[1]


def hash_package() -> str:
    """Hash this package's source files. It identifies a fork's code, and is never a cache key."""
    return compute_short_hash([path.read_bytes() for path in sorted(_PACKAGE.rglob("*.py"))])


def hash_user_code(component: Callable[..., Any], registered_in: str) -> str:
    """Hash the files that define and register a component, and the files that they import.

    Comments and formatting do not count.
    """
    defined_in = getattr(inspect.getmodule(component), "__file__", None)
    hashes: set[str] = set()
    for name in {registered_in, defined_in or registered_in}:
        if (path := Path(name)).is_file():
            hashes.update(_hash_imported_files(path))
        else:  # a notebook cell. Code whose source is unavailable gets a unique hash.
            hashes.add("".join(linecache.getlines(name)) or uuid.uuid4().hex)
    return compute_short_hash(sorted(hashes))


def hash_notebook_helpers(component: Callable[..., Any]) -> str:
    """Hash the functions, classes and constants that a component reads from its notebook.

    Return "" if it is defined in a file, which `hash_user_code` covers with its imports.
    """
    if not _is_from_notebook(component):
        return ""
    return compute_short_hash(list(_describe_value(component, set())))


def _is_from_notebook(value: Any) -> bool:
    if isinstance(value, functools.partial):
        return _is_from_notebook(value.func)
    in_main = getattr(value, "__module__", None) == "__main__"
    return in_main and not hasattr(sys.modules["__main__"], "__file__")


def _describe_value(value: Any, visited: set[int]) -> Iterator[object]:
    """Yield what determines its behavior, in a form that is equal across processes."""
    children: list[Any] = []
    if isinstance(value, str | bytes | int | float | None):
        yield value
    elif isinstance(value, tuple):
        children = list(value)
    elif hasattr(type(value), "__array__") and hasattr(value, "dtype"):
        try:
            yield value.shape, hashlib.sha256(value.__array__().tobytes()).hexdigest()
        except TypeError:  # a JAX random key
            yield repr(value)
    elif id(value) in visited:
        return
    elif isinstance(value, list | dict):
        children = list(value.items() if isinstance(value, dict) else value)
    elif isinstance(value, functools.partial):
        children = [value.func, value.args, value.keywords]
    elif isinstance(value, property):
        children = [value.fget]
    elif callable(value) and (wrapped := getattr(value, "__wrapped__", None)):  # jit, or Flax
        children = [wrapped]
    elif not _is_from_notebook(value):
        if isinstance(value, type) or inspect.isroutine(value):
            yield value.__name__  # of a library
    elif isinstance(value, types.FunctionType):
        yield from _describe_code(value.__code__)
        names = _list_global_names(value.__code__)
        children = [value.__globals__[name] for name in names if name in value.__globals__]
        children += [value.__defaults__, value.__kwdefaults__]
        children += inspect.getclosurevars(value).nonlocals.values()
    elif isinstance(value, type):
        names = [n for n in vars(value) if not n.startswith("__") or n in ("__init__", "__call__")]
        children = [*value.__bases__, *(vars(value)[name] for name in names)]
    else:
        children = [type(value), getattr(value, "__dict__", None)]
    if children and not isinstance(value, tuple):
        visited.add(id(value))
    for child in children:
        yield from _describe_value(child, visited)


def _describe_code(code: types.CodeType) -> Iterator[object]:
    yield code.co_code, code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _describe_code(constant)
        else:
            yield sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant


def _list_global_names(code: types.CodeType) -> list[str]:
    """List the globals that the code and its nested functions read."""
    names = [i.argval for i in dis.get_instructions(code) if i.opname == "LOAD_GLOBAL"]
    nested = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return names + [name for child in nested for name in _list_global_names(child)]


def _hash_imported_files(first_path: Path) -> list[str]:
    """Hash a file and, recursively, those in its directory that it imports, except this package."""
    hashes: dict[Path, str] = {}
    pending_paths = [first_path]
    while pending_paths:
        path = pending_paths.pop()
        if path not in hashes and path.is_file():
            hashes[path], imported_names = _parse_source(path.read_bytes())
            pending_paths += [
                first_path.parent / f"{name.replace('.', '/')}.py"
                for name in imported_names
                if not name.startswith("bach_jax.")
            ]
    return list(hashes.values())


@functools.cache
def _parse_source(source: bytes) -> tuple[str, list[str]]:
    """Return a file's hash and the dotted names that it imports, some of which are modules."""
    tree = ast.parse(source)
    imported = []
    for node in tree.body:
        if isinstance(node, ast.Import):
            imported += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            imported += [str(node.module), *(f"{node.module}.{a.name}" for a in node.names)]
    return compute_short_hash(ast.unparse(tree)), imported
