"""Runs one command, and reports invalid input as one message without a traceback."""

import argparse
import dataclasses
import importlib
import signal
import sys
from pathlib import Path

from bach_jax.api import load_config
from bach_jax.cli.arguments import parse_arguments
from bach_jax.cli.display import repeat_warnings, show_progress
from bach_jax.cli.process import configure_process, import_without_gc
from bach_jax.core import interrupts
from bach_jax.core.errors import InputError
from bach_jax.core.files import run_python_file

_EVALUATE_KEYWORDS = (
    "labels",
    "unmarked",
    "patient",
    "target",
    "same_patients",
    "by",
    "features",
    "clinical",
    "event",
    "censored",
)
_EXPLORE_KEYWORDS = ("table", "slides", "clinical", "patient", "target", "sample", "seed")
_PREDICT_KEYWORDS = ("embeddings", "challenge", "patient", "clinical")


def main(argv: list[str] | None = None) -> int:
    try:
        arguments = parse_arguments(sys.argv[1:] if argv is None else argv)
        if arguments.command != "cache":  # `cache --clear` must be able to delete compiled code
            configure_process()
        signal.signal(signal.SIGTERM, interrupts.raise_interrupt)
        show_progress()
        for name in arguments.imports:
            _import_user_module(name)
        with repeat_warnings():
            _run_command(arguments)
    except InputError as error:
        return _print_error(error)
    except OSError as error:
        return _print_error(f"{error}. Check the path, its permissions and the free space.")
    except KeyboardInterrupt as interrupt:
        print("Interrupted. Training and slides resume if you repeat the command.", file=sys.stderr)
        is_terminated = isinstance(interrupt, interrupts.Terminated)
        return 128 + (signal.SIGTERM if is_terminated else signal.SIGINT)
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return _print_error("out of memory. Lower train.micro_batch, or use a larger machine.")
    return 0


def _print_error(message: object) -> int:
    """Returns the exit status."""
    print(f"Error: {message}", file=sys.stderr)
    return 1


def _import_user_module(name: str) -> None:
    """Imports a module by name, or runs a .py file with its directory on `sys.path`."""
    path = Path(name)
    if path.suffix == ".py":
        if not path.is_file():
            raise InputError(f"--import {name} does not exist.")
        run_python_file(path)
        return
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise InputError(f"--import {name}: {error}. Give the path of a .py file.") from error


def _run_command(args: argparse.Namespace) -> None:
    """Imports only the modules that the command needs, since the libraries take seconds to load."""
    if "config" in args:
        config = load_config(args.config, args.overrides)
    if args.command == "train" and (args.distributed or args.coordinator):
        from bach_jax.training.hosts import initialize_distributed

        initialize_distributed(args.coordinator, args.processes, args.process)
    workflow = import_without_gc(f"bach_jax.workflows.{args.command}")
    if "run" in args:
        from bach_jax.workflows.inputs import PredictOptions

        names = [field.name for field in dataclasses.fields(PredictOptions)]
        options = PredictOptions(**{name: getattr(args, name) for name in names if name in args})
    match args.command:
        case "train":
            workflow.train(config, args.workdir)
        case "sweep":
            workflow.sweep(args.configs, args.out, args.seeds, args.overrides, args.varied)
        case "evaluate":
            args.same_patients = args.same_patients and args.same_patients == "yes"
            keywords = {name: getattr(args, name) for name in _EVALUATE_KEYWORDS}
            workflow.evaluate(args.run, args.data, args.out, args.mpp, options=options, **keywords)
        case "predict":
            keywords = {name: getattr(args, name) for name in _PREDICT_KEYWORDS}
            workflow.predict(args.run, args.inputs, args.out, args.mpp, options=options, **keywords)
        case "refit":
            keywords = {name: getattr(args, name) for name in ("labels", "unmarked", "corrections")}
            workflow.refit(args.run, args.inputs, args.out, args.mpp, options=options, **keywords)
        case "view":
            workflow.view(args.directory, args.port, args.run_path)
        case "explore":
            keywords = {name: getattr(args, name) for name in _EXPLORE_KEYWORDS}
            workflow.explore(args.features, args.port, **keywords)
        case "embed":
            tiling = workflow.EmbedOptions(args.mpp, args.tile_mpp, args.tile_size, args.precision)
            workflow.embed_files(args.inputs, config, args.out, tiling, args.shard)
        case "pack":
            workflow.pack(args.run_path, args.out)
        case "explain":
            workflow.explain(args.run, args.inputs, args.out, args.mpp, args.target, options)
        case "compare":
            workflow.compare(args.runs, args.out)
        case "stain":
            workflow.stain(args.inputs, args.method, args.reference, args.out)
        case "cache":
            workflow.manage_cache(args.clear)
        case "export":
            workflow.export(args.run, args.out, args.size, args.mpp, options)
