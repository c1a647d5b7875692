"""Small transformers with random weights. Run this file, with the torch extra, to store them."""

import json
import shutil

import numpy as np
import safetensors.numpy

from support import parity

DIRECTORY = parity.REFERENCES / "vit"
SHAPE = {
    "hidden_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 20,
    "patch_size": 4,
}
TIMM = {"img_size": 20, "patch_size": 4, "embed_dim": 8, "depth": 2, "num_heads": 2}
SIZES = (20, 12, 28)  # as trained, smaller and larger
MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.25]
SMALL = (
    "vit",
    "dinov2",
    "dinov2_swiglu",
    "dinov2_registers",
    "timm",
    "timm_layer_scale",
    "timm_swiglu_registers",
    "timm_embedded_registers",
)
REAL = ("facebook/dinov2-small", "google/vit-base-patch16-224")


def standardize_pixels(rgb, mean, std):
    import torch

    return torch.tensor((rgb / 255 - mean) / std).permute(0, 3, 1, 2)


def summarize_tokens(tokens, prefix):
    return np.concatenate([tokens[0, 0].detach(), tokens[0, prefix:].mean(0).detach()])


def compute_transformers_embedding(model, rgb, mean, std):
    options = {"interpolate_pos_encoding": True} if model.config.model_type == "vit" else {}
    tokens = model.double().eval()(standardize_pixels(rgb, mean, std), **options).last_hidden_state
    return summarize_tokens(tokens, 1 + getattr(model.config, "num_register_tokens", 0))


def build_model(name):
    import timm
    import torch
    import transformers as t

    swiglu = {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": torch.nn.SiLU}

    def from_timm(**options):
        return timm.create_model(
            "vit_small_patch16_224", dynamic_img_size=True, num_classes=3, **TIMM, **options
        )

    model = {
        "vit": lambda: t.ViTModel(t.ViTConfig(intermediate_size=16, **SHAPE)),
        "dinov2": lambda: t.Dinov2Model(t.Dinov2Config(**SHAPE)),
        "dinov2_swiglu": lambda: t.Dinov2Model(t.Dinov2Config(use_swiglu_ffn=True, **SHAPE)),
        "dinov2_registers": lambda: t.Dinov2WithRegistersModel(
            t.Dinov2WithRegistersConfig(**SHAPE)
        ),
        "timm": from_timm,
        "timm_layer_scale": lambda: from_timm(init_values=1e-5),
        "timm_swiglu_registers": lambda: from_timm(
            init_values=1e-5, reg_tokens=8, no_embed_class=True, **swiglu
        ),
        "timm_embedded_registers": lambda: from_timm(reg_tokens=4, qkv_bias=False, **swiglu),
    }[name]()
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.4)
    return model


def main():
    import transformers

    shutil.rmtree(DIRECTORY, ignore_errors=True)
    outputs = {}
    for name in SMALL:
        model, directory = build_model(name), DIRECTORY / name
        directory.mkdir(parents=True)
        if name.startswith("timm"):
            tensors = {key: value.numpy() for key, value in model.state_dict().items()}
            safetensors.numpy.save_file(tensors, directory / "model.safetensors")
            config = {"model_args": TIMM, "pretrained_cfg": {"mean": MEAN, "std": STD}}
            (directory / "config.json").write_text(json.dumps(config))
            tokens = [
                model.double()
                .eval()
                .forward_features(standardize_pixels(parity.create_image(s), MEAN, STD))
                for s in SIZES
            ]
            outputs[name] = [summarize_tokens(t, model.num_prefix_tokens) for t in tokens]
        else:
            model.save_pretrained(directory)
            (directory / "preprocessor_config.json").write_text(
                json.dumps({"image_mean": MEAN, "image_std": STD})
            )
            outputs[name] = [
                compute_transformers_embedding(model, parity.create_image(s), MEAN, STD)
                for s in SIZES
            ]
    for name in REAL:
        scaling = transformers.AutoImageProcessor.from_pretrained(name)
        model = transformers.AutoModel.from_pretrained(name)
        outputs[name.split("/")[1]] = compute_transformers_embedding(
            model, parity.create_image(224), scaling.image_mean, scaling.image_std
        )
    np.savez_compressed(
        DIRECTORY / "embeddings.npz", **{k: np.float32(v) for k, v in outputs.items()}
    )


if __name__ == "__main__":
    main()
