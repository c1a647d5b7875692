"""Runs a `bach-jax` command with an encoder that returns zeros, so that only the host works.

It imports nothing else from `benchmarks`, so it also runs with an earlier release on PYTHONPATH.
"""

import os
import sys
from typing import Any
from unittest import mock


class ZeroEncoder:
    """Replaces a `jax.stages.Compiled`."""

    def __init__(self, lowered: Any) -> None:
        import jax.numpy as jnp

        self.out_info = lowered.out_info
        self._zeros = jnp.zeros(self.out_info.shape, self.out_info.dtype)

    def memory_analysis(self) -> None:
        return None

    def __call__(self, *_: Any) -> Any:
        return self._zeros


def replace_encoder() -> Any:
    """Return a context manager in which every encoder is a `ZeroEncoder`."""
    return mock.patch("jax.stages.Lowered.compile", lambda lowered: ZeroEncoder(lowered))


if __name__ == "__main__":
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # the command sets it too late, after this import
    from bach_jax.cli.main import main

    with replace_encoder():
        sys.exit(main())
