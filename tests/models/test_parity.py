"""Float32 logits and gradients against torchvision's and timm's, which parity.py stored."""

import jax
import numpy as np
import optax
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict
from support import parity
from support.common import compute_relative_error
from support.detector import create_test_model

from bach_jax.models.folding import fold_batch_norm
from bach_jax.models.heads import create_linear_head_variables
from bach_jax.models.pretrained.convert import convert_tensors, get_torch_name
from bach_jax.models.variables import merge_variables
from bach_jax.ops.precision import Precision, use_precision

TOLERANCE = 1e-4


def compute_outputs(backbone, rgb, precision):
    model = create_test_model(backbone, "none", classes=1000)
    head = model.encoder.spec.unused_layers[0]
    pretrained = convert_tensors(
        dict(parity.load_tensors_or_skip(backbone)), model, 1, rgb.shape[1], "test"
    )
    state_dict = parity.load_state_dict(backbone)
    head_variables = create_linear_head_variables(
        state_dict[f"{head}.weight"].T, state_dict[f"{head}.bias"]
    )
    variables = merge_variables(unflatten_dict(pretrained), head_variables)

    def compute_loss(params, variables):
        variables = {**variables, "params": params}
        if precision != Precision():  # as in fine-tuning
            variables = fold_batch_norm(model, variables)
        with use_precision(precision):
            logits = model.apply(variables, rgb[:, None]).logits
        return optax.softmax_cross_entropy_with_integer_labels(logits[0], parity.LABEL), logits

    gradients, logits = jax.jit(jax.grad(compute_loss, has_aux=True))(
        variables["params"], variables
    )
    by_name = {}
    for path, value in flatten_dict({"params": jax.device_get(gradients)}).items():
        name = get_torch_name(path).replace("logits", head)
        by_name[name] = value.transpose(3, 2, 0, 1) if value.ndim == 4 else value.T
    return logits, by_name


@pytest.mark.parametrize(
    ("backbone", "precision"),
    [
        *(pytest.param(name, Precision.for_hardware("float32"), id=name) for name in parity.CASES),
        pytest.param("resnet18", Precision(), id="resnet18-as-on-accelerators"),
    ],
)
def test_logits_and_gradients_match_torchvision(backbone, precision):
    stored = np.load(parity.REFERENCES / f"{backbone}.npz")
    logits, gradients = compute_outputs(
        backbone, parity.create_image(parity.CASES[backbone][1], stored["seed"]), precision
    )

    assert compute_relative_error(logits, stored["logits"]) < TOLERANCE
    assert set(gradients) == set(stored["names"])
    errors = {
        name: compute_relative_error(parity.summarize_gradient(name, gradients[name]), reference)
        for name, reference in zip(stored["names"], stored["gradients"], strict=True)
    }
    assert max(errors.values()) < TOLERANCE, max(errors, key=errors.get)


@pytest.mark.parametrize("backbone", parity.CASES)
def test_the_stored_outputs_are_torchvisions(backbone):
    pytest.importorskip("torchvision")
    stored = np.load(parity.REFERENCES / f"{backbone}.npz")
    logits, gradients = parity.compute_torchvision_outputs(
        backbone, parity.create_image(parity.CASES[backbone][1], stored["seed"])
    )
    assert compute_relative_error(logits, stored["logits"]) < 1e-6
    for name, reference in zip(stored["names"], stored["gradients"], strict=True):
        assert (
            compute_relative_error(parity.summarize_gradient(name, gradients[name]), reference)
            < 1e-6
        )
