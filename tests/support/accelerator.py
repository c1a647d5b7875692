"""Mocks an accelerator with CPU devices. As a script, it saves the features that they encode."""

import sys

import jax
import numpy as np
import pytest
from flax.traverse_util import unflatten_dict

from bach_jax.config.nuclei import NucleiThresholds
from bach_jax.config.settings import Settings
from bach_jax.features.batching import BatchedProgram
from bach_jax.features.encoder import FeatureEncoder
from bach_jax.features.pipeline import Pipeline
from bach_jax.features.types import FoldWeights
from bach_jax.images.image import Roi
from bach_jax.images.prepared_image import PreparedImage
from bach_jax.models.initialization import compute_variable_shapes
from bach_jax.stain.nuclei import fit_nuclei
from bach_jax.training import memory
from support import slides


def mock_accelerator(monkeypatch, device_bytes=80e9, windows=16):
    """Limit a micro-batch to `windows` windows of 32 px, or keep the default if it is None."""
    monkeypatch.setattr("jax.default_backend", lambda: "gpu")
    limit = int(0.75 * device_bytes)  # the fraction that JAX preallocates
    monkeypatch.setattr(memory, "get_device_memory_limit", lambda: limit)
    if windows:
        monkeypatch.setattr("bach_jax.features.pipeline._ACCELERATOR_BATCH_PIXELS", windows * 32**2)


def record_micro_batches(monkeypatch):
    """Return a list that records each batch's input count and micro-batch size."""
    batches, run = [], BatchedProgram.run

    def record_run(self, inputs, size):
        batches.append((len(inputs), size))
        return run(self, inputs, size)

    monkeypatch.setattr(BatchedProgram, "run", record_run)
    return batches


def create_small_model(**changes):
    """Return settings, pipeline and weights for windows of 32 px. `__` in a keyword is a dot."""
    flat = {f"crops.{key}": 32 for key in ("size", "stride", "window")} | {"crops.fields": [32]}
    flat |= {"model.backbone": "tiny", "model.fusion": "none", "stain.method": "none"}
    settings = Settings.from_flat(flat | {k.replace("__", "."): v for k, v in changes.items()})
    pipeline = Pipeline.from_settings(settings, 2)
    return settings, pipeline, FoldWeights(create_random_variables(pipeline), None)


def create_random_variables(pipeline):
    """Draw the variables with NumPy, which avoids a compilation."""
    rng, crops, variables = np.random.default_rng(0), pipeline.crops, {}
    for path, shape in compute_variable_shapes(
        pipeline.model, len(crops.fields_of_view), crops.size
    ).items():
        values = rng.standard_normal(shape, np.float32) / np.float32(np.prod(shape[:-1]) ** 0.5)
        variables[path] = np.ones(shape, np.float32) if path[-1] in ("var", "scale") else values
    return unflatten_dict(variables)


def create_images(crops, count, width=96, height=64):
    """Return `count` different regions of one tissue image."""
    images, tissue = [], slides.draw_tissue("cords_smooth")
    for index in range(count):
        pixels = np.ascontiguousarray(tissue[3 * index :, 5 * index :][:height, :width])
        centers = crops.compute_window_centers((width, height), 1)
        nuclei = fit_nuclei(pixels, NucleiThresholds()) if crops.is_dense else None
        images.append(PreparedImage(Roi(pixels), None, centers, (1, 1, 1), nuclei=nuclei))
    return images


def encode_images():
    """Encode 6 windows in each of 50 images, both separately and from dense maps."""
    features = {}
    for name, mode in (("windows", "separate"), ("dense", "dense")):
        _, pipeline, weights = create_small_model(model__windows=mode)
        encoder = FeatureEncoder(pipeline, [weights], "float32", is_frozen=True)
        results = encoder.encode(create_images(pipeline.crops, 50))
        features[name] = np.concatenate([result.values for (result,) in results])
    return features


if __name__ == "__main__":
    assert jax.device_count() == 8
    patches = pytest.MonkeyPatch()
    mock_accelerator(patches)
    batches = record_micro_batches(patches)
    np.savez(sys.argv[1], **encode_images(), batches=batches)
