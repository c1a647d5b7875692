"""Parses the command line. It imports no large library, so that `--help` is fast."""

import argparse
from collections.abc import Callable
from pathlib import Path

from bach_jax.core.errors import InputError

type _AddArgument = Callable[..., argparse.Action]

_COMMANDS_WITH_OVERRIDES = ("train", "sweep", "embed")
_MASKS_HELP = "your tissue masks: a file, a directory named by slide, or TRIDENT's job directory"
_MPP_HELP = "the µm/px of files passed by name, and of other files that state none"
_OVERRIDE_PREFIX = "--config."
_OVERRIDE_HELP = "Change any setting with --config.NAME=VALUE, as in --config.train.steps=100."
_PRECISIONS = ("auto", "float32", "bfloat16")
_RUN_HELP = "a run directory, a packed model, or a packed model's Hugging Face id"


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    overrides: dict[str, str] = {}
    remaining = []
    tokens = iter(argv)
    for token in tokens:
        if token.startswith(_OVERRIDE_PREFIX):
            key, equals, value = token.removeprefix(_OVERRIDE_PREFIX).partition("=")
            overrides[key] = value if equals else next(tokens, "")
            if not equals and overrides[key].startswith("--"):
                raise InputError(f"{token} has no value. Write {token}=VALUE.")
        else:
            remaining.append(token)
    arguments = _create_parser().parse_args(remaining)
    if overrides and arguments.command not in _COMMANDS_WITH_OVERRIDES:
        raise InputError(f"`{arguments.command}` takes no --config settings. Omit them.")
    if arguments.command == "train":
        host_options = (arguments.coordinator, arguments.processes, arguments.process)
        if host_options.count(None) in (1, 2):
            raise InputError("Pass all of --coordinator, --processes and --process, or none.")
    if arguments.command == "sweep":
        arguments.varied = {setting: values for setting, *values in arguments.vary}
        if len(arguments.varied) < len(arguments.vary) or not all(arguments.varied.values()):
            raise InputError("Give each setting one --vary, as in --vary train.steps 100 300.")
    arguments.overrides = overrides
    return arguments


def _parse_size(text: str) -> tuple[int, int]:
    width, _, height = text.lower().replace("×", "x").partition("x")
    if not (width.isdecimal() and height.isdecimal() and int(width) and int(height)):
        raise argparse.ArgumentTypeError("write it as 2048x1536")
    return int(width), int(height)


def _parse_shard(text: str) -> tuple[int, int]:
    index, _, count = text.partition("/")
    if not (index.isdecimal() and count.isdecimal() and int(index) < int(count)):
        raise argparse.ArgumentTypeError("write it as 0/4, 1/4, 2/4 or 3/4")
    return int(index), int(count)


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="bach-jax", description="Classify H&E breast histology. For research, not diagnosis."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(
        name: str, summary: str, *shared: Callable[[_AddArgument], None]
    ) -> _AddArgument:
        """Returns the command's `add_argument`. `shared` are groups of common arguments."""
        epilog = _OVERRIDE_HELP if name in _COMMANDS_WITH_OVERRIDES else ""
        command = commands.add_parser(
            name, help=summary, description=summary, epilog=epilog, allow_abbrev=False
        )
        command.set_defaults(imports=[], precision="auto")
        for add_arguments in shared:
            add_arguments(command.add_argument)
        return command.add_argument

    add = add_command("train", "Train, test and report; or resume.", _add_import, _add_config)
    add("--workdir", type=Path, metavar="RUN", help="default: runs/<config name>")
    hosts = commands.choices["train"].add_argument_group(
        "multiple hosts", "Run the same command once on each host."
    )
    add = hosts.add_argument
    add("--distributed", action="store_true", help="under srun or mpirun, or on a TPU pod")
    add("--coordinator", metavar="HOST:PORT", help="otherwise: the address of process 0")
    add("--processes", type=int, metavar="N", help="the number of processes")
    add("--process", type=int, metavar="I", help="the index of this process, from 0")

    summary = "Evaluate a run on labeled images, slides or feature files."
    add = add_command("evaluate", summary, _add_run, _add_prediction_options, _add_output)
    add("--data", required=True, metavar="PATH", help="a directory, a zip file or a table")
    add("--labels", metavar="A=B+C,D=", help="map each label to the run's classes, or to none")
    by_help = "also report metrics by this column of the table; repeatable"
    add("--by", action="append", default=[], metavar="COLUMN", help=by_help)
    add("--features", metavar="DIR", help="the directory of the slides' feature files")
    add("--unmarked", metavar="CLASS", help="the class of tissue outside all annotations")
    add("--patient", metavar="COLUMN", help="the patient column, or a pattern that matches paths")
    add("--target", metavar="COLUMN", help="the label column, or a pattern that matches paths")
    add("--clinical", metavar="TABLE", help="a table of patients to join, as in data.clinical")
    add("--event", metavar="COLUMN", help="the column that is 1 for an event; default: the run's")
    add("--censored", metavar="COLUMN", help="the column that is 1 for no event")
    add("--same-patients", choices=("yes", "no"), help="whether equal ids are the run's patients")

    summary = "Classify images, whole slides and feature files."
    add = add_command("predict", summary, _add_run, _add_prediction_options, _add_paths)
    add("--patient", metavar="PATTERN", help="for a mil run: also pool each patient's slides")
    add("--clinical", metavar="TABLE", help="a table of patients, with the run's data.covariates")
    add("--context", metavar="DIR,...", help="the feature files of the run's other magnifications")
    add("--embeddings", action="store_true", help="also write embeddings.npy")
    add("--challenge", action="store_true", help="also write BACH's case,class file")

    add = add_command(
        "view", "Serve predictions at full resolution, and correct them.", _add_import
    )
    add("directory", type=Path, metavar="DIR", help="the --out of `bach-jax predict`")
    run_help = "the run or pack that predicted DIR, if it has moved"
    add("--run", dest="run_path", type=Path, metavar="RUN", help=run_help)
    add("--port", type=int, default=0, help="on 127.0.0.1; default: any free port")

    summary = "Correct a run or a pack with the annotations beside slides."
    add = add_command("refit", summary, _add_run, _add_prediction_options)
    add("inputs", type=Path, nargs="+", metavar="SLIDE", help="slides, or directories of slides")
    add("--out", type=Path, required=True, metavar="NEW_RUN", help="a new or empty directory")
    add("--labels", metavar="A=B,C=", help="rename the annotations' labels, or ignore them")
    add("--unmarked", metavar="CLASS", help="the class of tissue outside all annotations")
    corrections_help = "predict's --out, if `view` could not save corrections beside the slides"
    add("--corrections", type=Path, metavar="DIR", help=corrections_help)

    add = add_command("explore", "Serve maps of tile features, with a search for similar tiles.")
    add("features", type=Path, metavar="FEATURES", help="from embed, TRIDENT, CLAM or STAMP")
    add("--table", type=Path, help="a table of slides or of patients, whose columns color the maps")
    add("--slides", type=Path, metavar="DIR", help="the slides or images, for thumbnails")
    add("--clinical", type=Path, metavar="TABLE", help="a table of patients to join to --table")
    add("--patient", metavar="COLUMN", help="the patient column, or a pattern that matches paths")
    add("--target", metavar="COLUMN", help="the label column, to compare with sites and scanners")
    add("--sample", type=int, default=5000, metavar="N", help="tiles on the map; default: 5000")
    add("--seed", type=int, default=0, help="of the sample and the maps; default: 0")
    add("--port", type=int, default=0, help="on 127.0.0.1; default: any free port")

    summary = "Write the tile features of slides and images as HDF5."
    add = add_command("embed", summary, _add_import, _add_config, _add_paths)
    add("--tile-mpp", type=float, help="the tiles' µm/px; default: the config's")
    add("--tile-size", type=int, metavar="PX", help="the tile size in pixels, at that µm/px")
    add("--mpp", type=float, help=_MPP_HELP)
    add("--precision", choices=_PRECISIONS, help="default: bfloat16 on a GPU or TPU that has it")
    shard_help = "process shard I of N; default: this task's shard, in a SLURM array"
    add("--shard", type=_parse_shard, metavar="I/N", help=shard_help)

    summary = "Write a run's model and its card, without any patient data."
    add = add_command("pack", summary, _add_import, _add_output)
    add("run_path", type=Path, metavar="RUN", help="a finished run directory")

    summary = "Draw Grad-CAM for each scale, and over the whole image."
    add = add_command("explain", summary, _add_run, _add_paths)
    add("--class", dest="target", metavar="NAME", help="default: the predicted class, or high")

    add = add_command("compare", "Tabulate and plot runs, with the papers' results.", _add_output)
    add("runs", type=Path, nargs="+", metavar="RUN", help="the first is the baseline")

    summary = "Train a list of configs and seeds, then compare; or resume."
    add = add_command("sweep", summary, _add_import, _add_output)
    configs_help = "configs, or the lists papers, multi_scale, transfer, ablation"
    add("configs", nargs="+", metavar="CONFIG", help=configs_help)
    add("--seeds", type=int, nargs="+", metavar="N", help="default: each config's seed")
    vary_help = "select a value on inner validation, as in --vary train.steps 100 300; repeatable"
    metavar = ("SETTING", "VALUE")
    add("--vary", nargs="+", action="append", default=[], metavar=metavar, help=vary_help)

    add = add_command("stain", "Normalize the stain of images to a reference.", _add_paths)
    add("--method", choices=("vahadane", "macenko", "reinhard"), default="vahadane")
    add("--reference", type=Path, required=True, metavar="IMAGE")

    add = add_command("export", "Write a run and its preprocessing as a StableHLO file.", _add_run)
    add("--out", type=Path, required=True, metavar="FILE")
    add("--size", type=_parse_size, metavar="WxH", help="the image size; default: as in training")

    add = add_command("cache", "Show the location and size of the cache, or clear it.")
    add("--clear", action="store_true", help="delete everything that no running command uses")
    return parser


def _add_import(add: _AddArgument) -> None:
    import_help = "first import this file or module, which registers custom components"
    add("--import", dest="imports", action="append", metavar="FILE", help=import_help)


def _add_config(add: _AddArgument) -> None:
    add("--config", required=True, help="a config file, or a built-in name such as demo")


def _add_run(add: _AddArgument) -> None:
    _add_import(add)
    add("run", type=Path, metavar="RUN", help=_RUN_HELP)
    add("--step", type=int, metavar="N", help="a step that train.keep_every kept; default: last")
    add("--mpp", type=float, help=_MPP_HELP)
    add("--run-mpp", type=float, help="the training images' µm/px, for a run that records none")
    add("--windows", choices=("separate", "shared"), help="default: the run's model.windows")
    add("--vote", choices=("mean", "majority", "learned"), help="default: the run's model.vote")


def _add_prediction_options(add: _AddArgument) -> None:
    add("--review-below", type=float, metavar="P", help="default: the run's model.review_below")
    add("--precision", choices=_PRECISIONS, help="default: the precision of the run's test")
    add("--masks", metavar="PATH", help=_MASKS_HELP)
    exclude_help = "any of pen,fold,blur, or none; default: the run's data.exclude_tiles"
    add("--exclude-tiles", metavar="LIST", help=exclude_help)


def _add_paths(add: _AddArgument) -> None:
    add("inputs", type=Path, nargs="+", metavar="INPUT", help="images, or directories of images")
    _add_output(add)


def _add_output(add: _AddArgument) -> None:
    add("--out", type=Path, required=True, metavar="DIR", help="the output directory")
