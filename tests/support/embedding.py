"""Runs `embed` with a tiny transformer."""

import functools

import bach_jax
from bach_jax.workflows.embed import EmbedOptions, embed_files
from support import slides, vit_parity

TINY = {"model.weights": str(vit_parity.DIRECTORY / "timm"), "crops.size": "20"}
OPTIONS = EmbedOptions(tile_mpp=0.5, tile_size=96)


@functools.cache
def draw_section(seed):
    return slides.draw_section(seed=seed)


def write_slide_directory(directory):
    for seed, name in enumerate(("a", "b", "tumor/c")):
        slides.write_svs(directory / f"{name}.svs", draw_section(seed))
    return directory


def load_tiny_config(name="embed", **changes):
    changes = {key.replace("__", "."): str(value) for key, value in changes.items()}
    return bach_jax.load_config(name, TINY | changes)


def run_embed(paths, output_directory, options=OPTIONS, shard=None, **changes):
    return embed_files(paths, load_tiny_config(**changes), output_directory, options, shard)


def get_modification_times(output_directory):
    return {path: path.stat().st_mtime_ns for path in output_directory.rglob("*") if path.is_file()}
