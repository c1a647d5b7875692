"""Embeds slides with LazySlide, at the coordinates in bach-jax's feature files.

It runs as a script in another environment, and prints the last slide's seconds.
"""

import sys
import time
from pathlib import Path

import h5py
import lazyslide
import numpy as np
import timm
import torch
import transformers
from torchvision.transforms import v2
from wsidata import open_wsi
from wsidata.io import add_tiles

_MEAN_AND_STD = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
_BATCH_SIZE = 8  # close to bach-jax's on a CPU, where a large batch exceeds the cache


def main(encoder: str, directory: Path, slides: list[Path]) -> None:
    if encoder == "resnet50":
        model = timm.create_model("resnet50.tv_in1k", pretrained=True, num_classes=0).eval()
    else:
        network = transformers.AutoModel.from_pretrained("facebook/dinov2-small").eval()

        def model(images: torch.Tensor) -> torch.Tensor:
            return network(images).pooler_output

    transforms = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(*_MEAN_AND_STD)]
    for slide in slides:
        with h5py.File(directory / f"{slide.stem}.h5") as file:
            coords = file["coords"][()]
        start = time.perf_counter()
        wsi = open_wsi(slide, store=str(directory / f"{slide.stem}.zarr"))
        lazyslide.pp.find_tissues(wsi)
        lazyslide.pp.tile_tissues(wsi, 224, mpp=0.5)
        add_tiles(wsi, "same", coords, wsi.tile_spec("tiles"), np.zeros(len(coords), int))
        features = lazyslide.tl.feature_extraction(
            wsi,
            model,
            model_name="encoder",
            transform=v2.Compose(transforms),
            tile_key="same",
            batch_size=_BATCH_SIZE,
            amp=False,
            pbar=False,
            return_features=True,
        )
        wsi.write()
        seconds = time.perf_counter() - start
        np.save(directory / f"{slide.stem}.npy", features)
    print(seconds)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), [Path(name) for name in sys.argv[3:]])
