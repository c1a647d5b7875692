"""Reference outputs of torchvision and timm. Run this file with [BACKBONE...] to store them."""

import functools
import json
import sys
import zlib
from pathlib import Path
from unittest import mock

import numpy as np

REFERENCES = Path(__file__).parents[1] / "references"
# Weights (None: seeded random ones, under torchvision's names) and input size.
CASES = {
    "alexnet": (None, 224),
    "resnet18": ("timm/resnet18.a1_in1k", 64),
    "resnet50": ("timm/resnet50.tv_in1k", 64),
    "inception_v3": ("timm/inception_v3.tv_in1k", 107),
    "convnext_tiny": ("timm/convnext_tiny.fb_in22k", 64),
}
MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
LABEL = 3


def create_image(size, seed=0):
    """RGB [1, size, size, 3], from 0 to 255."""
    return np.random.RandomState(seed).uniform(0, 255, (1, size, size, 3)).astype(np.float32)


@functools.cache
def create_random_alexnet():
    layers = {
        "features.0": (64, 3, 11, 11),
        "features.3": (192, 64, 5, 5),
        "features.6": (384, 192, 3, 3),
        "features.8": (256, 384, 3, 3),
        "features.10": (256, 256, 3, 3),
        "classifier.1": (4096, 9216),
        "classifier.4": (4096, 4096),
        "classifier.6": (1000, 4096),
    }
    rng, tensors = np.random.RandomState(0), {}
    for name, shape in layers.items():
        limit = np.sqrt(6 / np.prod(shape[1:]))
        tensors[f"{name}.weight"] = rng.uniform(-limit, limit, shape).astype(np.float32)
        tensors[f"{name}.bias"] = rng.uniform(-0.1, 0.1, shape[0]).astype(np.float32)
    return tensors


def load_state_dict(backbone):
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    source = CASES[backbone][0]
    if not source:
        return create_random_alexnet()
    tensors = load_file(hf_hub_download(source, "model.safetensors"))
    # ImageNet-22k's 21,841 logits would only make the stored outputs large.
    return {name: t[:1000] if name.startswith("head.fc") else t for name, t in tensors.items()}


def load_tensors_or_skip(backbone):
    """The checkpoint, as the package reads it."""
    import pytest

    from bach_jax.core.errors import InputError
    from bach_jax.models.pretrained.weights import read_weights

    source = CASES[backbone][0]
    try:
        return read_weights(source, backbone) if source else create_random_alexnet()
    except InputError as error:
        if "Cannot fetch" not in str(error):
            raise
        pytest.skip("Hugging Face is out of reach")


def summarize_gradient(name, gradient):
    """The largest magnitude of a gradient in torch's layout, and a few of its values."""
    indices = np.random.RandomState(zlib.crc32(name.encode())).randint(gradient.size, size=8)
    return np.append(np.abs(gradient).max(), gradient.ravel()[indices])


@functools.cache
def load_torchvision_model(backbone):
    """Load the model in float64, so that its rounding error is negligible."""
    import torch
    import torchvision

    if backbone == "convnext_tiny":
        import timm

        model = timm.create_model(backbone)
    else:
        options = {"transform_input": True, "init_weights": False, "aux_logits": False}
        model = getattr(torchvision.models, backbone)(
            **(options if "inception" in backbone else {})
        )
    tensors = load_state_dict(backbone)
    model.load_state_dict({k: torch.tensor(v) for k, v in tensors.items() if "AuxLogits" not in k})
    return model.double().eval()


def create_torch_input(rgb):
    import torch

    return torch.tensor((rgb / 255 - MEAN) / STD).permute(0, 3, 1, 2)


def compute_torchvision_outputs(backbone, rgb):
    """Logits, and the loss's gradients by name."""
    import torch

    model = load_torchvision_model(backbone)
    model.zero_grad()
    logits = model(create_torch_input(rgb))
    torch.nn.functional.cross_entropy(logits, torch.tensor([LABEL])).backward()
    return logits.detach().numpy(), {k: p.grad.numpy() for k, p in model.named_parameters()}


def compute_relu_margin(backbone, rgb):
    """How near to zero any ReLU's input comes, relative to its layer.

    The gradient jumps there, so float32 gradients cannot be compared within rounding of zero.
    """
    import torch

    margins = []

    def relu(x, inplace=False):
        margins.append(float(x[x != 0].abs().min() / x.std()))
        return x.clamp(min=0)

    with torch.no_grad(), mock.patch("torch.nn.functional.relu", relu):
        load_torchvision_model(backbone)(create_torch_input(rgb))
    return min(margins, default=1)


def compute_torch_grad_cam(rgb, head):
    """ResNet18 with its three vectors joined before `head` [classes, 1536]: [scales, h, w]."""
    import torch

    body = torch.nn.Sequential(*list(load_torchvision_model("resnet18").children())[:-2])
    maps = body(create_torch_input(rgb))
    logits = torch.tensor(head).double() @ maps.mean(dim=(2, 3)).flatten()
    (gradients,) = torch.autograd.grad(logits[LABEL], maps)
    return torch.relu((gradients.mean(dim=(2, 3), keepdim=True) * maps).sum(dim=1)).detach().numpy()


def create_grad_cam_inputs():
    rng = np.random.RandomState(1)
    return rng.randint(0, 256, (3, 96, 96, 3), np.uint8), rng.randn(4, 1536).astype(np.float32)


def create_small_state_dict():
    """Arrays that the stored .pth files hold."""
    values = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    return {
        "whole": values,
        "view": values.transpose(2, 0, 1)[1:],
        "count": np.array(7),
        "half": values.astype(np.float16),
    }


def store_networks(backbones):
    for backbone in backbones:
        size = CASES[backbone][1]
        seed = np.argmax(
            [compute_relu_margin(backbone, create_image(size, seed)) for seed in range(60)]
        )
        logits, gradients = compute_torchvision_outputs(backbone, create_image(size, seed))
        np.savez_compressed(
            REFERENCES / f"{backbone}.npz",
            seed=seed,
            logits=logits.astype(np.float32),
            names=list(gradients),
            gradients=np.array(
                [summarize_gradient(*item) for item in gradients.items()], np.float32
            ),
        )


def store_other_references():
    import torch

    (REFERENCES / "grad_cam.json").write_text(
        json.dumps(compute_torch_grad_cam(*create_grad_cam_inputs()).tolist())
    )

    tensor = torch.tensor(create_small_state_dict()["whole"])
    tensors = {
        "whole": torch.nn.Parameter(tensor),
        "view": tensor.permute(2, 0, 1)[1:],
        "count": torch.tensor(7),
        "half": tensor.half(),
    }
    torch.save(tensors, REFERENCES / "zip.pth")
    torch.save(tensors, REFERENCES / "legacy.pth", _use_new_zipfile_serialization=False)


if __name__ == "__main__":
    store_networks(sys.argv[1:] or CASES)
    if not sys.argv[1:]:
        store_other_references()
