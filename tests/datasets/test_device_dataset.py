"""Compares crop extraction on the device, run here on a CPU, with that on the host."""

import functools

import jax
import numpy as np
import pytest
from support import slides
from support.common import create_quick_config, get_probabilities, read_csv
from support.datasets import create_sampler

from bach_jax.datasets import device_dataset
from bach_jax.images.crops import CropGeometry
from bach_jax.images.image import Roi
from bach_jax.workflows.train import train


@pytest.mark.parametrize("sampling", ["random", "grid"])
def test_device_selects_and_extracts_the_same_crops_as_the_host(sampling):
    crops = CropGeometry((24, 70, 70, 200), 32, sampling, 50, 100, 0.3)
    images = [
        slides.draw_tissue("nests_speckled"),
        slides.draw_section()[:701, :903],
        slides.draw_tissue("cords_smooth")[:90, :60],
    ]
    rois = list(map(Roi, map(np.ascontiguousarray, images), (1, 1.3, 0.7), strict=True))
    sampler = create_sampler(rois, crops)

    @jax.jit
    def extract_batch(dataset, request):
        return jax.vmap(functools.partial(device_dataset.extract_crops, dataset, crops))(*request)

    request = sampler.create_batch(range(60), crop_on_host=False).crops
    actual = extract_batch(device_dataset.pack_rois(crops, rois), request)
    errors = np.abs(np.asarray(actual, int) - sampler.create_batch(range(60)).crops)
    assert errors.max() <= 1  # one gray level, where the two round differently
    assert errors.mean() < 0.05


def test_training_with_device_crops_matches_the_host_and_compiles_once(
    cohort, tmp_path, monkeypatch, without_page
):
    traces, extract_crops = [], device_dataset.extract_crops
    monkeypatch.setattr(
        device_dataset, "extract_crops", lambda *args: traces.append(1) or extract_crops(*args)
    )
    results = []
    for crops_on in ("host", "device"):
        config = create_quick_config(
            cohort,
            train__crops_on=crops_on,
            train__steps=4,
            train__optimizer="sgd",
            stain__augment=0.5,
        )
        results.append(
            get_probabilities(read_csv(train(config, tmp_path / crops_on).path / "predictions.csv"))
        )
    assert len(traces) == 1
    np.testing.assert_allclose(*results, atol=1e-3)
