"""Replicates a run of `resnet50_cpu` in PyTorch, to check that its accuracy is the recipe's.

python -m experiments.transfer RUN

Only the run's split and settings are used. The network is torchvision's, TIAToolbox normalizes the
stain, and Pillow extracts the patches. The frozen stages' maps take 5 GB of memory for BACH.
"""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn

from bach_jax.cli.process import retain_freed_memory
from bach_jax.runs.run import Run
from benchmarks.jobs.stain import create_tiatoolbox_normalizer
from benchmarks.measurement import create_parser

MEAN, STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


def extract_patches(pixels: np.ndarray, settings: dict[str, Any]) -> Tensor:
    """Return standardized patches [windows, 3, size, size]."""
    (field_of_view,), stride, size = (
        settings[f"crops.{key}"] for key in ("fields", "stride", "size")
    )
    image = Image.fromarray(pixels)
    crops = [
        image.resize(
            (size, size),
            Image.Resampling.BOX,
            (left, top, left + field_of_view, top + field_of_view),
        )
        for top in range(0, image.height - field_of_view + 1, stride)
        for left in range(0, image.width - field_of_view + 1, stride)
    ]
    return ((torch.from_numpy(np.stack(crops)) / 255 - MEAN) / STD).permute(0, 3, 1, 2)


def apply_in_bfloat16(module: nn.Module, x: Tensor) -> Tensor:
    with torch.autocast("cpu", torch.bfloat16):
        return module(x.contiguous(memory_format=torch.channels_last))


def fit_probe(embeddings: Tensor, labels: Tensor) -> nn.Linear:
    """Fit the logistic regression of `train.probe`."""
    mean, std = embeddings.mean(dim=0), embeddings.std(dim=0)
    scale = 10 * std.clamp(min=std.median() / 2)
    regression = LogisticRegression(max_iter=1000).fit((embeddings - mean) / scale, labels)
    head = nn.Linear(len(mean), len(regression.classes_))
    head.weight.data = torch.tensor(regression.coef_).float() / scale
    head.bias.data = torch.tensor(regression.intercept_).float() - head.weight.data @ mean
    return head


def fine_tune(
    stage: nn.Module, maps: Sequence[Tensor], labels: Tensor, settings: dict[str, Any]
) -> Callable[[Tensor], Tensor]:
    """Return the function from maps [n, channels, h, w] to logits."""
    rng = np.random.default_rng(settings["seed"])
    windows = [
        (index, window)
        for index, image_maps in enumerate(maps)
        for window in range(len(image_maps))
    ]
    step_count, batch_size = settings["train.steps"], settings["train.batch_size"]

    def iterate_batches(example_count: int) -> Iterator[tuple[Tensor, Tensor]]:
        order = rng.permutation(np.tile(windows, (6, 1)))[:example_count]
        for start in range(0, example_count, batch_size):
            rows = order[start : start + batch_size]
            yield torch.stack([maps[index][window] for index, window in rows]), labels[rows[:, 0]]

    def embed(x: Tensor) -> Tensor:
        return apply_in_bfloat16(stage, x).float().mean(dim=(2, 3))

    with torch.no_grad():
        embedded = [(embed(x), y) for x, y in iterate_batches(settings["train.probe"])]
    head = fit_probe(*map(torch.cat, zip(*embedded, strict=True)))

    parameters = [*stage.parameters(), *head.parameters()]
    learning_rate = settings["train.learning_rate"]
    optimizer = torch.optim.AdamW(parameters, learning_rate, weight_decay=0, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, learning_rate, step_count, pct_start=0.1, cycle_momentum=False
    )
    for x, y in iterate_batches(step_count * batch_size):
        optimizer.zero_grad()
        nn.functional.cross_entropy(head(embed(x)), y).backward()
        optimizer.step()
        schedule.step()
    return lambda x: head(embed(x))


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("run", type=Path)
    run = Run.open(parser.parse_args().run).to_manifest()
    settings, fold = run["settings"], run["folds"][0]
    root = Path(settings["data.root"])
    labels = torch.tensor([run["classes"].index(sample["label"]) for sample in run["samples"]])
    retain_freed_memory()

    # In evaluation mode throughout, since BatchNorm keeps ImageNet's statistics.
    network = torchvision.models.resnet50().eval().to(memory_format=torch.channels_last)
    network.load_state_dict(
        load_file(hf_hub_download("timm/resnet50.tv_in1k", "model.safetensors"))
    )
    *frozen_stages, layer4, _, _ = network.children()
    reference = np.array(Image.open(root / fold["reference_name"]))
    normalize = create_tiatoolbox_normalizer("reinhard", reference)
    maps = []
    with torch.no_grad():
        for sample in run["samples"]:
            crops = extract_patches(
                normalize(np.array(Image.open(root / sample["file"]))), settings
            )
            parts = [
                apply_in_bfloat16(nn.Sequential(*frozen_stages), batch) for batch in crops.split(7)
            ]
            maps.append(torch.cat(parts))

    train = fold["train"]
    compute_logits = fine_tune(layer4, [maps[index] for index in train], labels[train], settings)
    for part in ("validation", "test"):
        patch_accuracies, image_hits = [], []
        for index in fold[part]:
            with torch.no_grad():
                probabilities = compute_logits(maps[index]).softmax(dim=1)
            predicted = probabilities.argmax(dim=1)
            # The mean probability is under 1, so it only breaks ties.
            votes = predicted.bincount(minlength=len(run["classes"])) + probabilities.mean(dim=0)
            patch_accuracies.append(float((predicted == labels[index]).float().mean()))
            image_hits.append(bool(votes.argmax() == labels[index]))
        patch_wise, image_wise = np.mean(patch_accuracies), np.mean(image_hits)
        print(f"{part}: patch-wise {patch_wise:.1%}, image-wise {image_wise:.1%}")


if __name__ == "__main__":
    main()
