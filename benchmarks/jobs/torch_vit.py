"""DINOv2 on the tiles of a slide, with timm's model and fused attention.

It is given the tiles' corners and timed in its steady state. Unlike bach-jax's, its timings
exclude loading weights, detecting tissue, pooling windows and storing features.
"""

import itertools
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
import openslide
import safetensors.numpy
import timm
import torch
from torch.utils.data import IterableDataset, get_worker_info

from benchmarks import weights
from benchmarks.inputs import TiledSlide
from benchmarks.jobs import torch_cnn
from benchmarks.jobs.torch_cnn import CLASS_COUNT, DEVICE, create_forward, load_weights
from benchmarks.measurement import Timing, time_loop

_INPUT_SIZE = 224
_BLOCK_SIZE = 8  # square blocks of tiles are read consecutively, to hit OpenSlide's cache


def load_encoder(vit_path: Path) -> torch.nn.Module:
    tensors = safetensors.numpy.load_file(vit_path)
    variant = {384: "small", 768: "base"}[tensors["cls_token"].shape[-1]]
    model = timm.create_model(f"vit_{variant}_patch14_dinov2", img_size=_INPUT_SIZE, num_classes=0)
    return load_weights(model, tensors).eval()


class TileClassifier(torch.nn.Module):
    """A dense probe's head, on the mean and standard deviation of the last block's tokens."""

    def __init__(self, vit_path: Path, run_path: Path) -> None:
        super().__init__()
        self.fc = torch.nn.Linear(2 * 384, CLASS_COUNT)
        load_weights(self, weights.read_run_weights(run_path))
        # Its last LayerNorm has unit scale, so it standardizes the tokens as bach-jax does.
        self.encoder = load_encoder(vit_path)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        tokens = self.encoder.forward_features(x)[:, 1:].float()
        std, mean = torch.std_mean(tokens, dim=1, correction=0)
        with torch.autocast(DEVICE, enabled=False):
            return self.fc(torch.cat([mean, std], dim=1))


def read_tile(slide: openslide.OpenSlide, corner: np.ndarray, tile_size: int) -> np.ndarray:
    """Return uint8 [224, 224, 3]. Both timed tile sizes need level 0."""
    rgba = np.asarray(slide.read_region(corner.tolist(), 0, (tile_size, tile_size)))
    rgba = cv2.resize(rgba, (_INPUT_SIZE, _INPUT_SIZE), interpolation=cv2.INTER_AREA)
    return cv2.cvtColor(rgba, cv2.COLOR_RGBA2RGB)


class RepeatedTiles(IterableDataset):
    """Each worker cycles through its shard of the slide."""

    def __init__(self, slide: TiledSlide) -> None:
        blocks = slide.corners // (_BLOCK_SIZE * slide.tile_size)
        self._slide, self._corners = slide, slide.corners[np.lexsort(blocks.T)]

    def __iter__(self) -> Iterator[np.ndarray]:
        corners, file = self._corners, openslide.OpenSlide(self._slide.path)
        if worker := get_worker_info():
            corners = np.array_split(corners, worker.num_workers)[worker.id]
        return (read_tile(file, xy, self._slide.tile_size) for xy in itertools.cycle(corners))


def _apply_model(model: torch.nn.Module, tiles: np.ndarray, mode: str) -> torch.Tensor:
    forward = torch.inference_mode()(create_forward(model, mode))
    return forward(torch.from_numpy(tiles)).cpu()


def _time_slide(
    model: torch.nn.Module,
    slide: TiledSlide,
    gpu_batch_size: int,
    seconds: float,
    mode: str,
    output: dict[str, np.ndarray],
) -> Timing:
    forward = torch.inference_mode()(create_forward(model, mode))
    if mode == "compiled":
        model.compile(dynamic=False)
    batch_size = gpu_batch_size if DEVICE == "cuda" else 8  # more would exceed a CPU's cache
    loader = torch_cnn.create_loader(RepeatedTiles(slide), batch_size, mode)
    return torch_cnn.time_batches(
        lambda tiles: forward(tiles).to("cpu", non_blocking=True), loader, seconds, output
    )


def time_embedding(
    vit_path: Path, checked: TiledSlide, timed: TiledSlide, seconds: float, mode: str
) -> Timing:
    """Return the seconds per tile of `timed`. The output is the features of `checked`."""
    model, file = load_encoder(vit_path), openslide.OpenSlide(checked.path)
    tiles = np.stack([read_tile(file, corner, checked.tile_size) for corner in checked.corners])
    output = {"features": _apply_model(model, tiles, mode).numpy()}
    return _time_slide(model, timed, 256, seconds, mode, output)


def time_classifier(
    vit_path: Path, run_path: Path, slide: TiledSlide, seconds: float, mode: str
) -> Timing:
    """The output is the probabilities of the tiles that `jax_inference.train_dense_probe` saved."""
    model = TileClassifier(vit_path, run_path)
    logits = _apply_model(model, np.load(run_path.with_suffix(".npy")), mode)
    # Reading dominates at this tile size, so a larger batch would only lengthen the iterations.
    return _time_slide(model, slide, 64, seconds, mode, {"tiles": logits.softmax(1).numpy()})


def time_encoder(vit_path: Path, tiles: np.ndarray, seconds: float, mode: str) -> Timing:
    """Return the seconds per tile of uint8 `tiles` [batch, 224, 224, 3], with their features."""
    forward = create_forward(load_encoder(vit_path), mode)
    if mode == "compiled":
        forward = torch.compile(forward, dynamic=False)
    batch = torch.from_numpy(tiles).to(DEVICE)
    with torch.inference_mode():
        output = {"features": forward(batch).cpu().numpy()}
        return time_loop(lambda: forward(batch), len(tiles), seconds, output, torch_cnn.synchronize)
