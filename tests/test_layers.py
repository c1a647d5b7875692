"""Imports point down the list of packages, and form no cycle."""

import ast
import functools
import graphlib
import re
from pathlib import Path

import bach_jax

PACKAGE = Path(bach_jax.__file__).parent
ORDER = [
    *("__main__", "cli", "__init__", "api", "workflows", "reports", "evaluation", "methods"),
    *("inference", "tasks", "stats", "features", "runs", "training", "models", "ops", "datasets"),
    *("cohorts", "images", "io", "stain", "config", "core"),
]


@functools.cache
def build_import_graph():
    """Map each module to the package's modules that it imports, also inside functions."""
    files = {
        ".".join(p.relative_to(PACKAGE).with_suffix("").parts): p for p in PACKAGE.rglob("*.py")
    }
    graph = {}
    for module, path in files.items():
        names = set()
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom):
                names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
            elif isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
        internal = {
            name.removeprefix("bach_jax.") for name in names if name.startswith("bach_jax.")
        }
        graph[module] = internal & files.keys()
    return graph


def get_package(module):
    return module.partition(".")[0]


def test_imports_point_down():
    upward = [
        f"{module} imports {dependency}"
        for module, dependencies in build_import_graph().items()
        for dependency in dependencies
        if ORDER.index(get_package(dependency)) < ORDER.index(get_package(module))
    ]
    assert upward == []


def test_there_are_no_cycles():
    graph = build_import_graph()
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)


def test_training_and_models_know_nothing_of_histology():
    used = {
        get_package(dependency)
        for module, dependencies in build_import_graph().items()
        if get_package(module) in ("training", "models", "ops")
        for dependency in dependencies
    }
    assert used.isdisjoint({"runs", "datasets", "images", "cohorts", "io", "stain"})


def test_flax_modules_and_the_step_read_no_settings():
    factories = (
        "models.build",
        "models.bag_ensembles",
        "models.pretrained.",
        "training.optimizers",
    )
    readers = [
        module
        for module, dependencies in build_import_graph().items()
        if get_package(module) in ("training", "models", "ops", "stain")
        and not module.startswith(factories)
        and "config.settings" in dependencies
    ]
    assert readers == []


def test_tests_import_neither_benchmarks_nor_experiments():
    pattern = re.compile(r"^\s*(from|import) (benchmarks|experiments)\b", re.MULTILINE)
    paths = Path(__file__).parent.rglob("*.py")
    assert [path.name for path in paths if pattern.search(path.read_text("utf-8"))] == []
