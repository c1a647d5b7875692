"""`bach-jax export`: writes a run as one StableHLO file."""

import logging
from pathlib import Path

import jax
import numpy as np

from bach_jax.core.errors import InputError
from bach_jax.core.files import replace_atomically
from bach_jax.images.crops import is_mostly_padding
from bach_jax.inference.export import export_predictor
from bach_jax.io.image_files import MAX_PIXELS
from bach_jax.workflows.inputs import PredictOptions


def export(
    run_path: Path,
    output_path: Path,
    size: tuple[int, int] | None = None,
    mpp: float | None = None,
    options: PredictOptions | None = None,
) -> None:
    """`size` is the input images' (width, height); by default, the most common in training."""
    run, predictor = (options or PredictOptions()).load_predictor(run_path, mpp)
    run.settings.require("export")
    if output_path.is_dir():
        raise InputError(f"--out {output_path} is a directory. Pass a file name.")
    name = f"bach_jax_{run.compute_fingerprint()}"
    if output_path.exists() and _read_function_name(output_path) != name:
        raise InputError(
            f"{output_path} would be lost: it is not an export of this run that JAX "
            f"{jax.__version__} can read. Delete it, or choose another --out."
        )
    if not (size := size or run.image_size):
        raise InputError("This run records no image size. Pass it as --size WxH.")
    width, height = size
    if width * height > MAX_PIXELS:
        raise InputError(f"--size is over {MAX_PIXELS:,} pixels. Pass the size of one image.")
    downsample_factor, log = predictor.get_downsample_factor(mpp), logging.getLogger(__name__)
    widest_field = predictor.pipeline.crops.fields_of_view[-1]
    if is_mostly_padding(np.array(size) / downsample_factor, widest_field):
        log.warning("--size is too small for the run: its field of view would be mostly padding.")
    exported = export_predictor(predictor, size, downsample_factor, name)
    with replace_atomically(output_path) as temporary_path:
        temporary_path.write_bytes(exported)
    log.info(
        "Wrote %s. It takes uint8 RGB [batch, %d, %d, 3] at %s, "
        "and returns %s.\n"
        "JAX releases more than 6 months newer than %s may not load it, so keep the run.",
        output_path,
        height,
        width,
        f"{mpp or run.mpp:g} µm/px" if run.mpp else "the training images' scale",
        predictor.task.describe_output(),
        jax.__version__,
    )


def _read_function_name(path: Path) -> str | None:
    """Returns the name of the exported function in `path`, or None if it is not an export."""
    try:
        return jax.export.deserialize(bytearray(path.read_bytes())).fun_name
    except Exception:  # deserializing another kind of file can raise any exception
        return None
