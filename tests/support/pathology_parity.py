"""The pathology encoders' repositories, narrow and shallow, with random weights.

Run this file, with the torch extra, to store them. Each is built and pooled as its model card says,
and nothing here comes from `bach_jax`. The files are stored as the libraries wrote them, but with
zeros for weights, which compress well. `create_repository_files` fills those in.
"""

import functools
import io
import json
import tempfile
import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from support import parity, vit_parity

ARCHIVE = parity.REFERENCES / "pathology.zip"
EMBEDDINGS = parity.REFERENCES / "pathology.npz"
WIDTH, DEPTH = 48, 2  # each of them keeps its real number of heads

BIN, SAFETENSORS = "pytorch_model.bin", "model.safetensors"
IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
SYMMETRIC = [0.5] * 3, [0.5] * 3
HIBOU = [0.7068, 0.5755, 0.722], [0.195, 0.2316, 0.1816]
OPTIMUS = [0.707223, 0.578729, 0.703617], [0.211883, 0.230117, 0.177517]


class ModelCard(NamedTuple):
    id: str
    file_name: str
    architecture: str  # timm's, or a class of transformers'
    options: dict
    scaling: tuple = IMAGENET
    with_mean: bool = False
    swiglu: bool = False  # which timm takes as arguments, and not from a config


def create_size_options(width, depth, heads, patch, **others):
    shape = {"hidden_size": width, "num_hidden_layers": depth, "num_attention_heads": heads}
    return shape | {"patch_size": patch, "image_size": 224} | others


def create_kaiko_card(architecture):
    repository = f"1aurent/{architecture}.kaiko_ai_towards_large_pathology_fms"
    return ModelCard(repository, SAFETENSORS, architecture, {}, SYMMETRIC)


VIRCHOW = {"init_values": 1e-5, "mlp_ratio": 5.3375, "global_pool": ""}
UNI2 = {"depth": 24, "num_heads": 24, "embed_dim": 1536, "mlp_ratio": 2.66667 * 2}
UNI2 |= {"init_values": 1e-5, "no_embed_class": True, "reg_tokens": 8}
# Hibou's own class is code in its repository. transformers has since taken up that architecture.
REGISTERS = {"use_swiglu_ffn": True, "hidden_act": "silu", "num_register_tokens": 4}
CARDS = {
    "midnight": ModelCard(
        "kaiko-ai/midnight",
        SAFETENSORS,
        "Dinov2Model",
        create_size_options(1536, 40, 24, 14, image_size=518, use_swiglu_ffn=True),
        SYMMETRIC,
        with_mean=True,
    ),
    "uni": ModelCard("MahmoodLab/UNI", BIN, "vit_large_patch16_224", {"init_values": 1e-5}),
    "uni2-h": ModelCard("MahmoodLab/UNI2-h", BIN, "vit_giant_patch14_224", UNI2, swiglu=True),
    "virchow": ModelCard(
        "paige-ai/Virchow", BIN, "vit_huge_patch14_224", VIRCHOW, with_mean=True, swiglu=True
    ),
    "virchow2": ModelCard(
        "paige-ai/Virchow2",
        BIN,
        "vit_huge_patch14_224",
        VIRCHOW | {"reg_tokens": 4},
        with_mean=True,
        swiglu=True,
    ),
    "h-optimus-0": ModelCard(
        "bioptimus/H-optimus-0", BIN, "vit_giant_patch14_reg4_dinov2", {"img_size": 224}, OPTIMUS
    ),
    "gigapath": ModelCard(
        "prov-gigapath/prov-gigapath",
        BIN,
        "vit_giant_patch14_dinov2",
        {"img_size": 224, "patch_size": 16, "mlp_ratio": 5.33334},
    ),
    "phikon": ModelCard("owkin/phikon", BIN, "ViTModel", create_size_options(768, 12, 12, 16)),
    "phikon-v2": ModelCard(
        "owkin/phikon-v2", SAFETENSORS, "Dinov2Model", create_size_options(1024, 24, 16, 16)
    ),
    "hibou-b": ModelCard(
        "histai/hibou-b",
        SAFETENSORS,
        "Dinov2WithRegistersModel",
        create_size_options(768, 12, 12, 14, **REGISTERS),
        HIBOU,
    ),
    "hibou-l": ModelCard(
        "histai/hibou-L",
        SAFETENSORS,
        "Dinov2WithRegistersModel",
        create_size_options(1024, 24, 16, 14, **REGISTERS),
        HIBOU,
    ),
    "kaiko-vits16": create_kaiko_card("vit_small_patch16_224"),
    "kaiko-vits8": create_kaiko_card("vit_small_patch8_224"),
    "kaiko-vitb16": create_kaiko_card("vit_base_patch16_224"),
    "kaiko-vitb8": create_kaiko_card("vit_base_patch8_224"),
    "kaiko-vitl14": create_kaiko_card("vit_large_patch14_reg4_dinov2"),
}


@functools.cache
def create_repository_files(name):
    """Its files, as {name: bytes}."""
    with zipfile.ZipFile(ARCHIVE) as archive:
        paths = [Path(path) for path in archive.namelist() if path.startswith(f"{name}/")]
        files = {path.name: archive.read(path.as_posix()) for path in paths}
    file, random = CARDS[name].file_name, np.random.RandomState(0)

    def draw_noise(shape):
        return random.normal(0, 0.2, shape).astype("<f4")

    if file == SAFETENSORS:
        zeros = sorted(safetensors.numpy.load(files[file]).items())
        tensors = {key: draw_noise(zero.shape) for key, zero in zeros}
        return files | {file: safetensors.numpy.save(tensors, {"format": "pt"})}
    filled = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(files[file])) as old, zipfile.ZipFile(filled, "w") as new:
        for member in old.infolist():
            is_tensor = "/data/" in member.filename
            data = draw_noise(member.file_size // 4).tobytes() if is_tensor else old.read(member)
            new.writestr(zipfile.ZipInfo(member.filename), data)
    return files | {file: filled.getvalue()}


def is_timm(card):
    return card.architecture.startswith("vit_")


def create_timm_model(card, source, **options):
    import timm
    import torch

    if card.swiglu:
        options |= {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": torch.nn.SiLU}
    return timm.create_model(source, num_classes=0, dynamic_img_size=True, **options)


def build_model(card, is_small=True):
    import transformers

    if is_timm(card):
        small = {"embed_dim": WIDTH, "depth": DEPTH} if is_small else {}
        return create_timm_model(card, card.architecture, **card.options | small)
    small = {"hidden_size": WIDTH, "num_hidden_layers": DEPTH} if is_small else {}
    kind, options = getattr(transformers, card.architecture), card.options | small
    if card.architecture == "ViTModel":
        options["intermediate_size"] = 4 * options["hidden_size"]
    return kind(kind.config_class(**options))


def save_model(card, directory):
    import safetensors.torch
    import torch

    model = build_model(card)
    for parameter in model.parameters():
        parameter.data.zero_()
    if is_timm(card):
        # As in the real repositories, the config may have the scaling of the parent architecture.
        config = {
            "architecture": card.architecture,
            "model_args": card.options | {"embed_dim": WIDTH, "depth": DEPTH},
            "pretrained_cfg": {key: model.pretrained_cfg[key] for key in ("mean", "std")},
        }
        (directory / "config.json").write_text(json.dumps(config))
        safetensors.torch.save_file(model.state_dict(), directory / SAFETENSORS)
    else:
        model.save_pretrained(directory)
    if card.file_name == BIN:
        tensors = safetensors.torch.load_file(directory / SAFETENSORS)
        torch.save({key: tensor.clone() for key, tensor in tensors.items()}, directory / BIN)
        (directory / SAFETENSORS).unlink()


def compute_embedding(card, directory):
    import transformers

    images = vit_parity.standardize_pixels(parity.create_image(224), *card.scaling)
    if is_timm(card):
        model = create_timm_model(card, f"local-dir:{directory}", pretrained=True).double().eval()
        if not card.with_mean:
            return model(images)[0].detach().numpy()
        return vit_parity.summarize_tokens(model(images), 1 + card.options.get("reg_tokens", 0))
    model = getattr(transformers, card.architecture).from_pretrained(directory)
    tokens = model.double().eval()(images).last_hidden_state
    return (
        vit_parity.summarize_tokens(tokens, 1) if card.with_mean else tokens[0, 0].detach().numpy()
    )


def main():
    with tempfile.TemporaryDirectory() as scratch:
        directories = {name: Path(scratch, name) for name in CARDS}
        with zipfile.ZipFile(ARCHIVE, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, directory in directories.items():
                directory.mkdir()
                save_model(CARDS[name], directory)
                for path in sorted(directory.iterdir()):
                    archive.write(path, f"{name}/{path.name}")
        embeddings = {}
        for name, directory in directories.items():
            for file, data in create_repository_files(name).items():
                (directory / file).write_bytes(data)
            embeddings[name] = np.float32(compute_embedding(CARDS[name], directory))
    np.savez_compressed(EMBEDDINGS, **embeddings)


if __name__ == "__main__":
    main()
