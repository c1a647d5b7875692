import json

import jax
import numpy as np
import pytest
from PIL import Image
from support import parity
from support.common import compute_relative_error
from support.detector import (
    ALL_MODELS,
    create_averaging_predictor,
    create_settings,
    get_supported_fusions,
)

from bach_jax.core.errors import InputError
from bach_jax.features.pipeline import Pipeline
from bach_jax.images.image import CropLocation
from bach_jax.inference import gradcam
from bach_jax.models.initialization import initialize_variables
from bach_jax.models.pretrained.convert import convert_tensors
from bach_jax.ops.precision import Precision
from bach_jax.reports.image_figures import overlay_evidence
from bach_jax.stain.normalize import IDENTITY_COLOR_MAP
from bach_jax.workflows.explain import explain


def create_pipeline(backbone, fusion, size):
    return Pipeline.from_settings(create_settings(backbone, fusion, size), 4)


def test_grad_cam_matches_pytorch():
    pipeline, (crops, head) = (
        create_pipeline("resnet18", "z_concat", 96),
        parity.create_grad_cam_inputs(),
    )
    pretrained = convert_tensors(
        dict(parity.load_tensors_or_skip("resnet18")), pipeline.model, 3, 96, "test"
    )
    variables = initialize_variables(pipeline.model, 3, 96, jax.random.key(0), pretrained)
    variables["params"]["head"]["logits"]["kernel"] = head.T
    reference = np.array(json.loads((parity.REFERENCES / "grad_cam.json").read_text()))
    assert (reference > 0).sum() >= 5
    assert (
        compute_relative_error(
            gradcam.compute_grad_cam(
                pipeline, variables, crops[None], IDENTITY_COLOR_MAP[None], parity.LABEL
            )[0],
            reference,
        )
        < 1e-4
    )


@pytest.mark.parametrize(("backbone", "fusion"), ALL_MODELS)
def test_every_backbone_and_fusion_has_a_map_for_each_scale(backbone, fusion, monkeypatch):
    # Shapes are the same in every arithmetic, and the plain one is far quicker to trace.
    monkeypatch.setattr(Precision, "for_hardware", lambda _: Precision())
    pipeline = create_pipeline(backbone, fusion, 224)
    scales = len(pipeline.crops.fields_of_view)
    variables = jax.eval_shape(
        lambda: initialize_variables(pipeline.model, scales, 224, jax.random.key(0), {})
    )
    crops = np.zeros((1, scales, 224, 224, 3), np.uint8)
    maps = jax.eval_shape(
        lambda v: gradcam.compute_grad_cam(pipeline, v, crops, IDENTITY_COLOR_MAP[None], 0),
        variables,
    )
    assert maps.shape[:2] == (1, scales)
    assert maps.shape[2] == maps.shape[3] >= 5


def create_brightness_detector(fusion, bias=0.0):
    """A tiny network whose class 0 responds to bright pixels, and whose class 1 is its negative."""
    return create_averaging_predictor(
        create_settings("tiny", fusion, 128), 1, [1, -1, 0, 0], [bias, 0, 0, 0]
    )


def create_image_with_target(predictor):
    pixels = np.zeros((512, 640, 3), np.uint8)
    pixels[200:240, 330:370] = 255
    return predictor.read(pixels)


@pytest.mark.parametrize("fusion", get_supported_fusions("tiny"))
def test_a_planted_feature_is_found_at_its_location_in_every_scale(fusion):
    predictor = create_brightness_detector(fusion)
    stitched = gradcam.stitch_evidence(predictor, create_image_with_target(predictor), 0)
    assert stitched.shape[1:] == (410, 512)
    for field, evidence in zip(predictor.pipeline.crops.fields_of_view, stitched, strict=True):
        y, x = (
            (np.average(axis, weights=evidence) + 0.5) * 640 / 512
            for axis in np.indices(evidence.shape)
        )
        assert np.hypot(x - 350, y - 220) < field / 8  # one cell of the coarsest map


def test_a_confident_network_still_has_a_map_and_a_negative_one_is_blank():
    confident, location = create_brightness_detector("none", bias=100), [CropLocation(340, 230)]
    assert (
        next(confident.predict_inputs([create_image_with_target(confident)])).probabilities[0] == 1
    )
    assert (
        gradcam.compute_evidence(confident, create_image_with_target(confident), location, 0).max()
        > 0
    )

    (negative,) = gradcam.compute_evidence(
        confident, create_image_with_target(confident), location, 1
    )[0]
    assert not negative.any()
    gray = np.full((8, 8, 3), 90, np.uint8)
    np.testing.assert_array_equal(overlay_evidence(gray, negative, negative.max()), gray)


def test_explain_writes_a_figure_and_its_maps(run, new_cohort, tmp_path):
    image_path = next(new_cohort.parent.glob("*/*.png"))
    explain(run.path, [image_path], tmp_path, target="Nests smooth")
    assert Image.open(tmp_path / f"{image_path.stem}.gradcam.png").width > 1000
    maps = np.load(tmp_path / f"{image_path.stem}.gradcam.npy")
    assert maps.shape == (3, 384, 512)
    assert maps.max() > 0
    with pytest.raises(InputError, match="--class must be one of"):
        explain(run.path, [image_path], tmp_path, target="lobular")
