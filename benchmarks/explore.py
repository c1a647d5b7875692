"""Times the index, the maps and the neighbor search of `bach-jax explore`.

    python -m benchmarks.explore --tiles 1000000 --width 1536

The files are hard links to ten generated ones, and each has its own index. This needs about 2 GB of
temporary space, which is freed. The time of a map depends on the values, so maps are timed only on
real files, with --features DIRECTORY.
"""

import resource
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from bach_jax.cli.process import configure_process
from benchmarks.measurement import create_parser, open_workdir, print_header, print_row

_DISTINCT_FILE_COUNT, _QUERY_COUNT = 10, 10


@contextmanager
def _print_time(name: str, count: int = 1) -> Iterator[None]:
    start, cpu_start = time.perf_counter(), time.process_time()
    yield
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print_row(name, f"{seconds / count:.2f}", f"{cpu_seconds / count:.2f}", f"{peak:.1f}")


def _write_features(directory: Path, arguments: Namespace) -> Path:
    from benchmarks import inputs

    shape = arguments.tiles // arguments.slides, arguments.width
    inputs.write_bags(directory, inputs.generate_bags(_DISTINCT_FILE_COUNT, *shape, np.float32))
    for index in range(_DISTINCT_FILE_COUNT, arguments.slides):
        source = directory / f"bag{index % _DISTINCT_FILE_COUNT}.h5"
        (directory / f"bag{index}.h5").hardlink_to(source)
    return directory


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--tiles", type=int, default=1_000_000)
    parser.add_argument("--width", type=int, default=1536)
    parser.add_argument("--slides", type=int, default=200)
    parser.add_argument("--features", type=Path)
    arguments = parser.parse_args()
    with open_workdir() as workdir:
        configure_process()  # as the command does
        from bach_jax.workflows.explorer import Explorer

        directory = arguments.features or _write_features(workdir / "features", arguments)
        print_header("Step", "Seconds", "CPU seconds", "Peak GB so far")
        for name in ("First start, with indexing", "Later start"):
            with _print_time(name):
                explorer = Explorer(directory)
        with _print_time("One search", _QUERY_COUNT):
            for row in range(_QUERY_COUNT):
                explorer.find_neighbors(explorer.names[row % len(explorer.names)], 0)
        if arguments.features:
            with _print_time("Map of slides"):
                explorer.project_slides()
            with _print_time("Map of tiles"):
                explorer.project_tiles()


if __name__ == "__main__":
    main()
