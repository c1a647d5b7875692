"""The papers' networks in PyTorch, in three modes.

plain     torchvision in float32, with a Pillow DataLoader
tuned     channels-last, OpenCV crops from cached pyramids, a fused optimizer, BatchNorm folded for
          inference, bach-jax's allocator settings, and bfloat16 if the hardware supports it
compiled  tuned, with torch.compile

Training does not normalize stain, as if that had been done beforehand.
"""

import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest import mock

import cv2
import numpy as np
import openslide
import torch
import torchvision
from PIL import Image
from torch.fx.experimental.optimization import fuse
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from bach_jax.cli.process import retain_freed_memory
from bach_jax.core.prefetch import get_cpu_count
from benchmarks import weights
from benchmarks.jobs import stain
from benchmarks.measurement import Timing, time_call, time_loop

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cuda":
    HAS_BFLOAT16 = torch.cuda.is_bf16_supported(including_emulation=False)
else:
    HAS_BFLOAT16 = torch.cpu._is_avx512_bf16_supported()
WORKER_COUNT = min(get_cpu_count(), 32)  # each worker holds two batches in shared memory
FIELDS_OF_VIEW, CLASS_COUNT = (256, 512, 1024), 4
MEAN, STD = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])

Forward = Callable[[torch.Tensor], torch.Tensor]
synchronize = getattr(torch, DEVICE).synchronize


class MultiScaleAlexNet(torch.nn.Module):
    """AlexNet on [batch × 3, 3, 224, 224], with the scales fused after conv3 or at the end."""

    def __init__(self, fuses_early: bool) -> None:
        super().__init__()
        self.fuses_early, alexnet = fuses_early, torchvision.models.alexnet()
        self.features, self.classifier = alexnet.features, alexnet.classifier[:6]
        self.fc = torch.nn.Linear(4096 * (1 if fuses_early else 3), CLASS_COUNT)
        if fuses_early:
            self.features[8] = torch.nn.Conv2d(3 * 384, 256, 3, padding=1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.features[:8](x)
        if self.fuses_early:
            x = torch.cat(x.unflatten(0, (-1, 3)).unbind(1), dim=1)
        z = self.classifier(self.features[8:](x).flatten(1))
        return self.fc(z.reshape(-1, self.fc.in_features))


def get_platform() -> Timing:
    """The output is JAX's name for the platform."""
    return Timing(0, "gpu" if DEVICE == "cuda" else "cpu")


def create_model(config_name: str) -> torch.nn.Module:
    if "concat" in config_name:
        return MultiScaleAlexNet(fuses_early=config_name == "conv3_concat")
    options = {"aux_logits": False, "init_weights": False} if config_name == "inception_v3" else {}
    return getattr(torchvision.models, config_name)(num_classes=CLASS_COUNT, **options).eval()


def load_weights(model: torch.nn.Module, tensors: Mapping[str, np.ndarray]) -> torch.nn.Module:
    model.load_state_dict({name: torch.tensor(array) for name, array in tensors.items()})
    return model


def load_run(run_path: Path) -> tuple[torch.nn.Module, dict[str, Any]]:
    """Return the first fold's model, and the run's settings."""
    settings = json.loads((run_path / "run.json").read_text())["settings"]
    model = create_model(settings["name"]).eval()
    return load_weights(model, weights.read_run_weights(run_path)), settings


def create_forward(model: torch.nn.Module, mode: str, bfloat16: bool = HAS_BFLOAT16) -> Forward:
    """Move `model` to the device. The result maps RGB [..., h, w, 3] in [0, 255] to its output."""
    is_tuned = mode != "plain"
    if is_tuned:
        retain_freed_memory()
    torch.backends.cudnn.benchmark = is_tuned
    memory_format = torch.channels_last if is_tuned else torch.contiguous_format
    model.to(DEVICE, memory_format=memory_format)
    mean, std = (torch.tensor(255 * values, device=DEVICE).view(3, 1, 1) for values in (MEAN, STD))

    def forward(crops: torch.Tensor) -> torch.Tensor:
        x = crops.flatten(0, -4).to(DEVICE, non_blocking=True).permute(0, 3, 1, 2)
        x = (x - mean).div_(std).contiguous(memory_format=memory_format)
        with torch.autocast(DEVICE, torch.bfloat16, enabled=is_tuned and bfloat16):
            return model(x).float()

    return forward


class PillowImage:
    def __init__(self, pixels: np.ndarray, is_multi_scale: bool) -> None:
        self._image, self._is_multi_scale = Image.fromarray(pixels), is_multi_scale

    def extract_crops(self, x: float, y: float, angle: float) -> np.ndarray:
        """Return uint8 [scales, size, size, 3]."""

        def crop(image: Image.Image, x: float, y: float, size: int) -> Image.Image:
            return image.crop((x - size / 2, y - size / 2, x + size / 2, y + size / 2))

        image = self._image
        if not self._is_multi_scale:
            return np.array(crop(image, x, y, 512).rotate(angle))[None]
        if angle:
            image, x, y = crop(image, x, y, 1450).rotate(angle, Image.Resampling.BILINEAR), 725, 725
        crops = [crop(image, x, y, size) for size in FIELDS_OF_VIEW]
        return np.stack([crop.resize((224, 224), Image.Resampling.BILINEAR) for crop in crops])


class OpenCvImage:
    def __init__(self, pixels: np.ndarray, is_multi_scale: bool) -> None:
        self._levels = [pixels] + [
            cv2.resize(pixels, None, fx=factor, fy=factor, interpolation=cv2.INTER_AREA)
            for factor in ((0.5, 0.25) if is_multi_scale else ())
        ]
        self._size, self._scale = (224, 224 / 256) if is_multi_scale else (512, 1)

    def extract_crops(self, x: float, y: float, angle: float) -> np.ndarray:
        """Return uint8 [scales, size, size, 3]."""
        size, crops = self._size, []
        for index, level in enumerate(self._levels):
            center = np.array([x, y]) / 2**index - 0.5
            matrix = cv2.getRotationMatrix2D(center.tolist(), angle, self._scale)
            matrix[:, 2] += (size - 1) / 2 - center
            crops.append(cv2.warpAffine(level, matrix, (size, size), borderMode=cv2.BORDER_REFLECT))
        return np.stack(crops)


def read_pixels(path: Path) -> np.ndarray:
    return np.array(Image.open(path).convert("RGB"))


class TrainingCrops(IterableDataset):
    """Random crops of images that are decoded beforehand, also in plain mode."""

    def __init__(self, cohort: Path, is_multi_scale: bool, mode: str) -> None:
        image_type = PillowImage if mode == "plain" else OpenCvImage
        paths = sorted(cohort.glob("*/*"))
        self._images = [image_type(read_pixels(path), is_multi_scale) for path in paths]
        self._is_multi_scale = is_multi_scale

    def __iter__(self) -> Iterator[tuple[np.ndarray, int]]:
        rng = np.random.default_rng(getattr(get_worker_info(), "id", 0))
        while True:
            index = rng.integers(len(self._images))
            x, y = rng.integers(512, (1536, 1024)).tolist()
            angle = rng.uniform(0, 360) if self._is_multi_scale else 90.0 * rng.integers(4)
            yield self._images[index].extract_crops(x, y, angle), index % CLASS_COUNT


class ImageWindows(Dataset):
    """Each item has all the windows [windows, scales, size, size, 3] of one image."""

    def __init__(
        self, paths: Sequence[Path], is_multi_scale: bool, mode: str, normalize: stain.Normalizer
    ) -> None:
        self._paths, self._is_multi_scale, self._normalize = paths, is_multi_scale, normalize
        self._image_type = PillowImage if mode == "plain" else OpenCvImage

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> np.ndarray:
        pixels = self._normalize(read_pixels(self._paths[index]))
        image = self._image_type(pixels, self._is_multi_scale)
        margin = 512 if self._is_multi_scale else 256
        ys, xs = (range(margin, length - margin + 1, 256) for length in pixels.shape[:2])
        return np.stack([image.extract_crops(x, y, 0) for y in ys for x in xs])


def create_loader(dataset: Dataset, batch_size: int | None, mode: str) -> DataLoader:
    # On a CPU, extracting tuned crops costs less than transferring them between processes.
    if mode != "plain" and DEVICE == "cpu":
        return DataLoader(dataset, batch_size)
    cv2.setNumThreads(0)  # its threads do not survive a fork
    return DataLoader(
        dataset,
        batch_size,
        num_workers=WORKER_COUNT,
        pin_memory=DEVICE == "cuda",
        multiprocessing_context="fork",
        prefetch_factor=2 if DEVICE == "cuda" else 1,
    )


def time_batches(
    process_batch: Callable[[Any], Any], loader: DataLoader, seconds: float, output: Any
) -> Timing:
    """Return the seconds per item of an infinite `loader`."""
    # Workers deliver in bursts, so an iteration takes one batch from each. The warmup iterations
    # drain the prefetched batches.
    batch_count, batches = loader.num_workers or 1, iter(loader)

    def process_batches() -> None:
        for batch in itertools.islice(batches, batch_count):
            process_batch(batch)

    item_count, warmup_count = batch_count * loader.batch_size, 3 if loader.num_workers else 6
    return time_loop(process_batches, item_count, seconds, output, synchronize, warmup_count)


def backpropagate(
    model: torch.nn.Module,
    forward: Forward,
    images: np.ndarray,
    labels: np.ndarray,
    dropout_masks: Sequence[np.ndarray],
) -> float:
    """Set the gradients of `model` and return the loss, with the given `dropout_masks`."""
    dropouts = [layer for layer in model.modules() if isinstance(layer, torch.nn.Dropout)]
    with ExitStack() as hooks:
        for layer, mask in zip(dropouts, map(torch.tensor, dropout_masks), strict=True):
            hook = layer.register_forward_hook(lambda _, x, __, mask=mask: x[0] * mask.to(x[0]))
            hooks.callback(hook.remove)
        targets = torch.tensor(labels, dtype=torch.long, device=DEVICE)
        loss = torch.nn.functional.cross_entropy(forward(torch.from_numpy(images)), targets)
    model.zero_grad()
    loss.backward()
    return loss.item()


def create_train_step(model: torch.nn.Module, forward: Forward, mode: str) -> Callable[..., None]:
    optimizer = torch.optim.SGD(model.parameters(), 1e-7, momentum=0.9, fused=mode != "plain")

    def train_step(crops: torch.Tensor, labels: torch.Tensor) -> None:
        optimizer.zero_grad()
        labels = labels.to(DEVICE, non_blocking=True)
        torch.nn.functional.cross_entropy(forward(crops), labels).backward()
        optimizer.step()

    return train_step


def time_training(
    config_name: str, cohort: Path, batch_size: int, step_directory: Path, seconds: float, mode: str
) -> Timing:
    """The output is the gradients of the step that `jax_training.save_first_step` wrote."""
    model, gradients = create_model(config_name), None
    forward = create_forward(model, mode)
    if step_directory.exists():
        load_weights(model, np.load(step_directory / "weights.npz"))
        images, labels, *dropout_masks = np.load(step_directory / "inputs.npz").values()
        backpropagate(model, forward, images, labels, dropout_masks)
        gradients = weights.sample_kernels(
            {name: array.grad.cpu().numpy() for name, array in model.named_parameters()}
        )
    if mode == "compiled":
        model.compile()
    train_step = create_train_step(model, forward, mode)
    loader = create_loader(TrainingCrops(cohort, "concat" in config_name, mode), batch_size, mode)
    return time_batches(lambda batch: train_step(*batch), loader, seconds, gradients)


def time_step(config_name: str, batch_size: int, seconds: float, mode: str) -> Timing:
    """Return the seconds per sample of the training step, on uint8 crops on the device."""
    model = create_model(config_name)
    forward = create_forward(model, mode)
    if mode == "compiled":
        forward = torch.compile(forward, dynamic=False)
    shape = (len(FIELDS_OF_VIEW), 224, 224, 3) if "concat" in config_name else (1, 512, 512, 3)
    crops = torch.randint(256, (batch_size, *shape), dtype=torch.uint8, device=DEVICE)
    labels = torch.randint(CLASS_COUNT, (batch_size,), device=DEVICE)
    train_step = create_train_step(model, forward, mode)
    return time_loop(lambda: train_step(crops, labels), batch_size, seconds, None, synchronize)


def create_predictor(model: torch.nn.Module, mode: str) -> Callable[[torch.Tensor], np.ndarray]:
    """The result maps windows [windows, ..., 3] to probabilities [windows, classes]."""
    if isinstance(model, MultiScaleAlexNet):
        cpu_batch_size = 15
    elif mode == "plain":
        cpu_batch_size = 8
    else:
        model, cpu_batch_size = fuse(model), 1  # one window of 512 px has the best cache locality
    forward, batch_size = create_forward(model, mode), 64 if DEVICE == "cuda" else cpu_batch_size
    if mode == "compiled":
        model.compile(options={"freezing": True})

    @torch.inference_mode()
    def predict(windows: torch.Tensor) -> np.ndarray:
        probabilities = [forward(batch).softmax(1) for batch in windows.split(batch_size)]
        return torch.cat(probabilities).cpu().numpy()

    return predict


def time_image_prediction(run_path: Path, paths: Sequence[Path], mode: str) -> Timing:
    """The output is the first image's window probabilities, without stain normalization."""
    model, settings = load_run(run_path)
    is_multi_scale, predict = isinstance(model, MultiScaleAlexNet), create_predictor(model, mode)
    normalize = stain.create_tiatoolbox_normalizer(settings["stain.method"], read_pixels(paths[-1]))
    output = predict(torch.tensor(ImageWindows(paths, is_multi_scale, mode, np.asarray)[0]))
    loader = create_loader(ImageWindows(paths, is_multi_scale, mode, normalize), None, mode)
    return time_call(lambda: list(map(predict, loader)), len(paths))._replace(output=output)


def time_slide_prediction(run_path: Path, path: Path, centers: np.ndarray) -> Timing:
    predict = create_predictor(load_run(run_path)[0], "tuned")
    predict(torch.zeros(2, 512, 512, 3, dtype=torch.uint8))

    def predict_slide() -> np.ndarray:
        slide, corners = openslide.OpenSlide(path), (centers - 256).astype(int).tolist()
        windows = (np.asarray(slide.read_region(xy, 0, (512, 512)))[..., :3] for xy in corners)
        batches = itertools.batched(windows, 64, strict=False)
        return np.concatenate([predict(torch.from_numpy(np.stack(batch))) for batch in batches])

    return time_call(predict_slide)


def time_tiatoolbox(run_path: Path, path: Path, centers: np.ndarray, workdir: Path) -> Timing:
    """Time its slide mode, on the windows at `centers` instead of its own grid."""
    import zarr
    from tiatoolbox.models.architecture.vanilla import CNNModel
    from tiatoolbox.models.engine.patch_predictor import PatchPredictor
    from tiatoolbox.tools.patchextraction import PatchExtractor

    resnet, model = load_run(run_path)[0], CNNModel("resnet50", CLASS_COUNT)
    model.feat_extract = torch.nn.Sequential(*list(resnet.children())[:-2])
    model.classifier = resnet.fc
    model.preproc_func = lambda patch: (np.float32(patch) / 255 - MEAN) / STD
    batch_size, worker_count = (64, WORKER_COUNT) if DEVICE == "cuda" else (1, 0)
    predictor = PatchPredictor(
        model, batch_size=batch_size, num_workers=worker_count, device=DEVICE, verbose=False
    )
    options = {
        "patch_mode": False,
        "auto_get_mask": False,
        "patch_input_shape": (512, 512),
        "stride_shape": (256, 256),
        "input_resolutions": [{"units": "baseline", "resolution": 1.0}],
        "return_probabilities": True,
        "output_type": "zarr",
        "save_dir": workdir / "tiatoolbox",
        "overwrite": True,
        "device": DEVICE,
    }
    boxes = np.hstack([centers - 256, centers + 256]).astype(int)
    with mock.patch.object(PatchExtractor, "get_coordinates", return_value=boxes):
        timing = time_call(lambda: predictor.run([path], **options))
    probabilities = zarr.open(str(timing.output[path]), mode="r")["probabilities"]
    return timing._replace(output=np.asarray(probabilities))
