"""Weights that bach-jax and PyTorch share. This imports neither JAX nor torch."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy

Tensors = dict[str, np.ndarray]

_TORCH_NAMES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
_SAMPLE_SIZE = 4096  # values of each kernel's gradient


def convert_to_torch(arrays: Mapping[str, np.ndarray]) -> Tensors:
    """Convert paths such as params/encoder/layer1.0/conv1/kernel to torch's names."""
    tensors = {}
    for path, array in arrays.items():
        _, part, *layers, leaf = path.split("/")
        layer = "fc" if part == "head" else ".".join(layers)
        array = array.transpose(3, 2, 0, 1) if array.ndim == 4 else array.T
        tensors[f"{layer}.{_TORCH_NAMES.get(leaf, leaf)}"] = array
    return tensors


def read_run_weights(run_path: Path) -> Tensors:
    """Return the weights that the first fold trained."""
    return convert_to_torch(safetensors.numpy.load_file(run_path / "fold_0/model.safetensors"))


def sample_kernels(tensors: Mapping[str, np.ndarray]) -> Tensors:
    """Select the same random elements of each kernel, for any tool's `tensors`."""
    samples = {}
    for name, tensor in tensors.items():
        if tensor.ndim > 1:
            indices = np.random.default_rng(0).integers(tensor.size, size=_SAMPLE_SIZE)
            samples[name] = tensor[np.unravel_index(indices, tensor.shape)]
    return samples


def write_random_vit(path: Path, width: int = 384) -> Path:
    """Write DINOv2 for 224 px, with timm's names. `width` is 384 (small) or 768 (base)."""
    rng = np.random.default_rng(0)

    def draw_normal(std: float, *shape: int) -> np.ndarray:
        return np.float32(std) * rng.standard_normal(shape, np.float32)

    def create_linear(name: str, *shape: int) -> Tensors:
        kernel = draw_normal(np.prod(shape[1:]) ** -0.5, *shape)
        return {f"{name}.weight": kernel, f"{name}.bias": draw_normal(0.02, shape[0])}

    def create_norm(name: str) -> Tensors:
        ones = np.ones(width, np.float32)
        return {f"{name}.weight": ones, f"{name}.bias": np.zeros_like(ones)}

    tensors = {
        "cls_token": draw_normal(0.02, 1, 1, width),
        "pos_embed": draw_normal(0.02, 1, 257, width),
    }
    tensors |= create_linear("patch_embed.proj", width, 3, 14, 14) | create_norm("norm")
    for block in (f"blocks.{index}" for index in range(12)):
        tensors |= create_norm(f"{block}.norm1") | create_norm(f"{block}.norm2")
        tensors |= create_linear(f"{block}.attn.qkv", 3 * width, width)
        tensors |= create_linear(f"{block}.attn.proj", width, width)
        tensors |= create_linear(f"{block}.mlp.fc1", 4 * width, width)
        tensors |= create_linear(f"{block}.mlp.fc2", width, 4 * width)
        tensors |= {f"{block}.ls{number}.gamma": draw_normal(0.3, width) for number in (1, 2)}
    safetensors.numpy.save_file(tensors, path)
    return path
