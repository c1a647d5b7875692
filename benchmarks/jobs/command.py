"""Times a whole `bach-jax` command."""

import subprocess
import sys

from benchmarks.measurement import Timing, time_call

COMMAND = (sys.executable, "-m", "bach_jax")


def run_command(*arguments: object) -> None:
    process = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(process.stderr)


def time_command(*arguments: object) -> Timing:
    return time_call(lambda: run_command(*arguments))
