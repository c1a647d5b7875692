"""Each tool's stain normalization, as a function on uint8 [height, width, 3]."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import bach_jax
from bach_jax.cli.process import retain_freed_memory
from benchmarks.measurement import Timing, time_call

Normalizer = Callable[[np.ndarray], np.ndarray]


def create_bach_jax_normalizer(method: str, reference: np.ndarray) -> Normalizer:
    return bach_jax.stain_normaliser(reference, method)


def create_tiatoolbox_normalizer(method: str, reference: np.ndarray) -> Normalizer:
    from tiatoolbox.tools.stainnorm import get_normalizer

    normalizer = get_normalizer(method)
    normalizer.fit(reference)
    return normalizer.transform


def create_staintools_normalizer(method: str, reference: np.ndarray) -> Normalizer:
    from staintools import ReinhardColorNormalizer, StainNormalizer

    normalizer = ReinhardColorNormalizer() if method == "reinhard" else StainNormalizer(method)
    normalizer.fit(reference)
    return normalizer.transform


def create_torch_staintools_normalizer(method: str, reference: np.ndarray) -> Normalizer:
    from torch_staintools.constants import CONFIG
    from torch_staintools.normalizer import NormalizerBuilder

    CONFIG.ENABLE_COMPILE = False
    normalizer = NormalizerBuilder.build(method, concentration_solver="qr")
    normalizer.fit(_to_tensor(reference)[None] / 255)

    def normalize(image: np.ndarray) -> np.ndarray:
        normalized = 255 * normalizer(_to_tensor(image)[None] / 255)[0]
        return normalized.byte().permute(1, 2, 0).numpy()

    return normalize


def create_torchstain_normalizer(method: str, reference: np.ndarray) -> Normalizer:
    from torchstain import normalizers

    normalizer = getattr(normalizers, f"{method.capitalize()}Normalizer")(backend="torch")
    normalizer.fit(_to_tensor(reference))
    if method == "macenko":
        return lambda image: normalizer.normalize(_to_tensor(image), stains=False)[0].byte().numpy()
    return lambda image: normalizer.normalize(_to_tensor(image)).byte().numpy()


def _to_tensor(image: np.ndarray) -> Any:
    import torch

    return torch.from_numpy(image).permute(2, 0, 1).float()


NORMALIZER_FACTORIES = {
    "bach_jax": create_bach_jax_normalizer,
    "tiatoolbox": create_tiatoolbox_normalizer,
    "staintools": create_staintools_normalizer,
    "torch_staintools": create_torch_staintools_normalizer,
    "torchstain": create_torchstain_normalizer,
}


def time_normalizer(tool: str, method: str, reference: Path, paths: Sequence[Path]) -> Timing:
    """Return the median over the images, which excludes the first call's warmup."""
    retain_freed_memory()  # for every tool
    normalize = NORMALIZER_FACTORIES[tool](method, np.array(Image.open(reference)))
    timings = [time_call(functools.partial(normalize, np.array(Image.open(p)))) for p in paths]
    seconds = float(np.median([timing.seconds for timing in timings]))
    return Timing(seconds, np.stack([timing.output for timing in timings]))
