"""Each stage's output is stored with its version, so that a change cannot leave stale features.

After a deliberate change, increment the stage in `STAGE_VERSIONS`, and then record its output with
`PYTHONPATH=tests python tests/features/test_stage_versions.py`.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
from support import slides
from support.accelerator import create_small_model

from bach_jax.config.nuclei import NucleiThresholds
from bach_jax.features.dense_pooling import Channels, TileGrid, pool_maps
from bach_jax.features.store import STAGE_VERSIONS
from bach_jax.features.types import WEIGHTINGS
from bach_jax.images.image import CropLocation, Roi
from bach_jax.images.prepared_image import PreparedImage
from bach_jax.images.slide import Slide
from bach_jax.images.tiles import read_tiles
from bach_jax.stain import normalize, nuclei

OUTPUTS_PATH = Path(__file__).with_name("stage_outputs.json")
PIXELS = slides.draw_tissue("cords_smooth")


def compute_crops():
    centers = np.array([[20.3, 30.6], [200.0, 150.5]])
    locations = [CropLocation(*center) for center in centers]
    with tempfile.TemporaryDirectory() as directory:
        path = slides.write_svs(
            Path(directory, "a.svs"), PIXELS, compression=None, compressionargs=None
        )
        for image in (Roi(PIXELS, 1.3), Slide(path, PIXELS, 0.5, 1.3)):
            yield image.read_crops(locations, (32, 128), 32)
            yield image.read_crops(locations, (32, 128), 32, sharp=True)
            yield read_tiles(image, centers, 48, 32)


def compute_stain():
    color_map = np.float32([[240, 235, 245], *(0.8 * np.eye(3) + 0.05), [0.02, 0.01, 0.03]])
    for method in normalize.METHODS:
        yield normalize.apply_color_map(method, PIXELS[:32, :32], color_map)


def compute_orientations():
    tiles, color_maps = PIXELS[None, :32, :32], np.zeros((1, 5, 3), np.float32)
    _, pipeline, weights = create_small_model(model__orientations=2)
    yield pipeline.embed(weights.variables, tiles[:, None], color_maps)
    _, pipeline, weights = create_small_model(model__orientations=2, model__windows="dense")
    fits = nuclei.fit_nuclei(PIXELS, pipeline.nuclei)[None]
    yield pipeline.compute_tile_maps(weights.variables, tiles, color_maps, fits)


def compute_statistics():
    thresholds = NucleiThresholds()
    fit = nuclei.fit_nuclei(PIXELS, thresholds)
    yield np.stack(
        nuclei.compute_cell_statistics(np.float32(PIXELS[:224, :224]), fit, 16, thresholds)
    )
    glass, rows = np.full((224, 224, 3), 255, np.uint8), np.arange(224)[:, None, None]
    yield [
        nuclei.is_glass(np.where(rows < count, PIXELS[:224, :224], glass), fit)
        for count in (0, 1, 9)
    ]


def compute_pooling():
    _, pipeline, _ = create_small_model(model__windows="dense")
    image = PreparedImage(Roi(PIXELS[:70, :90]), None, np.array([[20.0, 25.0], [60.0, 41.0]]))
    grid = TileGrid.from_image(image, pipeline.crops)
    maps = np.random.default_rng(0).random((grid.tile_mask.sum(), 4, 4, 9), np.float32) / 4
    channels = Channels(slice(0, 4), slice(4, 6), slice(6, 9))
    for features in pool_maps(pipeline, grid, list(maps), channels, WEIGHTINGS).values():
        yield features.values


STAGES = {
    "crops": compute_crops,
    "stain": compute_stain,
    "orientations": compute_orientations,
    "statistics": compute_statistics,
    "pooling": compute_pooling,
}


def summarize_stage(stage):
    """Return random projections of each output, in units of its standard deviation, and that."""
    summaries = []
    for output in STAGES[stage]():
        values = np.asarray(output, float).ravel()
        directions = np.random.default_rng(0).standard_normal((4, len(values)))
        projections = directions @ (values - values.mean()) / np.sqrt(len(values)) / values.std()
        summaries.append([*projections, values.mean() / values.std(), np.log(values.std())])
    return np.round(summaries, 4).tolist()


@pytest.mark.parametrize("stage", STAGE_VERSIONS)
def test_stage_output_matches_its_version(stage):
    key, stored = f"{stage} {STAGE_VERSIONS[stage]}", json.loads(OUTPUTS_PATH.read_text())
    assert key in stored, __doc__
    np.testing.assert_allclose(summarize_stage(stage), stored[key], atol=0.01, err_msg=__doc__)


if __name__ == "__main__":  # the output of an existing version is never replaced
    stored = json.loads(OUTPUTS_PATH.read_text()) if OUTPUTS_PATH.exists() else {}
    keys = {stage: f"{stage} {version}" for stage, version in STAGE_VERSIONS.items()}
    lines = [
        f' "{key}": {json.dumps(stored.get(key) or summarize_stage(stage))}'
        for stage, key in keys.items()
    ]
    OUTPUTS_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")
