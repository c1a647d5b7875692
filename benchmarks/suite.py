"""The command line that the suites on real data share."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from benchmarks.measurement import open_workdir

type Benchmark = Callable[[Namespace, Path], None]  # it is given the arguments and a workdir


def run_suite(
    parser: ArgumentParser, benchmarks: Mapping[str, Benchmark], optional: Collection[str] = ()
) -> None:
    """Run the benchmarks that --only names, or else all but `optional`."""
    default = [name for name in benchmarks if name not in optional]
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=benchmarks, default=default)
    parser.add_argument("--workdir", type=Path, help="keeps the generated files and the cache")
    arguments = parser.parse_args()
    with open_workdir(arguments.workdir) as workdir:
        for name in arguments.only:
            benchmarks[name](arguments, workdir)
