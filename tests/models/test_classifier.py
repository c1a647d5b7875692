import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import unflatten_dict
from support import parity
from support.common import compute_relative_error
from support.detector import ALL_MODELS, create_test_model

import bach_jax
from bach_jax.models.encoders import alexnet
from bach_jax.models.folding import fold_batch_norm
from bach_jax.models.fusions import PartialFusion
from bach_jax.models.initialization import compute_variable_shapes, initialize_variables
from bach_jax.models.layers import WINOGRAD_KERNELS
from bach_jax.models.pretrained.convert import convert_tensors
from bach_jax.ops.precision import Precision, use_precision


def compute_shapes(backbone, fusion):
    return compute_variable_shapes(
        create_test_model(backbone, fusion), 1 if fusion == "none" else 3, 224
    )


def test_a_configs_model_takes_plain_init_and_apply():
    model = bach_jax.create_model(bach_jax.load_config("demo"), classes=4)
    images = np.random.default_rng(0).integers(0, 256, (2, 3, 32, 32, 3), np.uint8)
    variables = jax.jit(model.init)(jax.random.key(0), images)
    assert isinstance(model, nn.Module)
    assert jax.jit(model.apply)(variables, images).logits.shape == (2, 4)

    @jax.jit
    def apply_in_training_mode(variables):
        return model.apply(variables, images, train=True, mutable=["batch_stats"])[1]

    assert apply_in_training_mode(variables)["batch_stats"]["encoder"]["bn1"]["mean"].any()
    jax.eval_shape(jax.jacfwd(lambda x: model.apply(variables, x).logits), np.float32(images))
    with pytest.raises(ValueError, match=r"\[batch, scales, h, w, 3\]"):
        model.apply(variables, images[0])


@pytest.mark.parametrize(("backbone", "fusion"), [m for m in ALL_MODELS if m[1] != "none"])
def test_scales_share_all_weights(backbone, fusion):
    fused, single = compute_shapes(backbone, fusion), compute_shapes(backbone, "none")
    assert {path for path in fused if path[1] != "fusion"} == set(single)
    widened = {path[:-1] for path in single if single[path] != fused[path]}
    assert len(widened) <= 2  # one layer, and a shortcut or a norm beside it


@pytest.mark.parametrize(
    ("backbone", "fusion", "layer", "shape"),
    [
        ("alexnet", "conv3_concat", "encoder/features.8", (3, 3, 3 * 384, 256)),
        ("alexnet", "conv4_concat", "encoder/features.10", (3, 3, 3 * 256, 256)),
        ("alexnet", "z_concat", "head/logits", (3 * 4096, 4)),
        ("alexnet", "z_mean", "head/logits", (4096, 4)),
        ("alexnet", "partial", "fusion/squeeze", (1, 1, 192, 64)),
        ("resnet18", "conv3_concat", "encoder/layer3.0/conv1", (3, 3, 3 * 128, 256)),
        ("resnet50", "conv4_concat", "encoder/layer4.0/conv1", (1, 1, 3 * 1024, 512)),
        ("resnet18", "partial", "fusion/squeeze", (1, 1, 128, 64)),
    ],
)
def test_fusions_are_at_the_papers_layers(backbone, fusion, layer, shape):
    assert compute_shapes(backbone, fusion)["params", *layer.split("/"), "kernel"] == shape


@pytest.mark.parametrize(
    ("backbone", "fusions"),
    [("alexnet", ["conv3_concat", "conv4_concat", "z_mean"]), ("convnext_tiny", ["conv3_concat"])],
)
def test_three_equal_inputs_give_the_single_scale_output(backbone, fusions):
    tensors, images = parity.load_tensors_or_skip(backbone), parity.create_image(67)[:, None]

    def compute_embedding(fusion, scales):
        model = create_test_model(backbone, fusion)
        variables = unflatten_dict(convert_tensors(dict(tensors), model, scales, 67, "test"))
        return jax.jit(lambda v: model.apply(v, images.repeat(scales, 1), method="embed"))(
            variables
        )

    single = np.asarray(compute_embedding("none", 1))
    for fusion in fusions:
        assert compute_relative_error(compute_embedding(fusion, 3), single) < 1e-5


def test_batch_norm_folding_and_stored_winograd_kernels_preserve_the_output():
    model = create_test_model("resnet18", "partial")
    images = parity.create_image(32)[:, None].repeat(3, 1)
    rng = np.random.default_rng(0)
    variables = unflatten_dict(
        {
            path: rng.uniform(*(0.5, 1.5) if len(shape) == 1 else (-0.05, 0.05), shape).astype("f")
            for path, shape in compute_variable_shapes(model, 3, 32).items()
        }
    )
    expected = jax.jit(model.apply)(variables, images).embedding
    folded = jax.jit(fold_batch_norm, static_argnums=0)(model, variables)
    with use_precision(Precision(cpu_kernels=True, winograd=True)):
        stored = jax.jit(lambda v: model.apply(v, images, mutable=WINOGRAD_KERNELS)[1])(folded)
        folded["params"]["encoder"]["layer1.0"]["conv1"]["kernel"] *= np.nan
        actual = jax.jit(model.apply)({**folded, **stored}, images).embedding
    assert compute_relative_error(actual, np.asarray(expected)) < 1e-5


def test_partial_fusion_averages_each_map_into_the_middle_of_the_next():
    maps = jnp.array([8.0, 4.0, 0.0])[None, :, None, None, None] * jnp.ones((1, 3, 27, 27, 1))
    identity_variables = {
        "params": {"squeeze": {"kernel": jnp.ones((1, 1, 1, 1)), "bias": jnp.zeros(1)}}
    }
    nested = PartialFusion("conv1").apply(
        identity_variables, maps, lambda x: x[:, 1::2, 1::2], train=False
    )
    expected = [0] * 7 + [2] * 3 + [3] * 7 + [2] * 3 + [0] * 7
    np.testing.assert_array_equal(nested[0, 13, :, 0], expected)


def test_adaptive_pool_takes_torchs_bins():
    # torch: bin i covers floor(i × side / 6) up to ceil((i + 1) × side / 6).
    np.testing.assert_allclose(
        alexnet._compute_adaptive_bins(8) @ np.arange(8), [0.5, 1.5, 2.5, 4.5, 5.5, 6.5]
    )


@pytest.mark.parametrize(
    ("backbone", "fusion"),
    [("alexnet", "partial"), ("resnet18", "conv3_concat"), ("convnext_tiny", "z_mean")],
)
def test_mixed_precision_keeps_logits_and_gradients_in_float32(backbone, fusion):
    model, images, key = (
        create_test_model(backbone, fusion),
        jnp.zeros((4, 3, 64, 64, 3)),
        jax.random.key(0),
    )

    def compute_loss(variables):
        with use_precision(Precision(bfloat16=True)):
            outputs, _ = model.apply(variables, images, train=True, rngs=key, mutable="batch_stats")
        return outputs.logits.sum()

    variables = jax.eval_shape(lambda: initialize_variables(model, 3, 64, key, {}))
    results = jax.eval_shape(jax.value_and_grad(compute_loss), variables)
    assert {leaf.dtype for leaf in jax.tree.leaves(results)} == {np.dtype("float32")}
