"""Trains a config: python launch.py --config configs/conv3_concat.py [--workdir RUN]."""

import sys

from bach_jax.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
