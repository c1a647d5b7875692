"""Makes the README's screenshot, with `python docs/slide_map.py`. It needs chromium.

It draws tissue that imitates a breast section, trains `best` on 36 images of such tissue, and takes
a screenshot of the page that `predict` writes for a new slide. None of it is histology.
"""

import os
import subprocess
import tempfile
from pathlib import Path

import cv2
import numpy as np
import tifffile
from PIL import Image

import bach_jax

NORMAL, IN_SITU, INVASIVE = range(3)
CLASSES = ("Normal", "InSitu", "Invasive")
MPP = 1.0  # so all lengths here are in µm
STAINS = np.float32([[0.75, 0.95, 0.38], [0.07, 0.72, 0.3]])  # hematoxylin and eosin
RNG = np.random.default_rng(1)


def draw_noise(shape, size):
    """Return noise of unit variance, with features about `size` across."""
    coarse = RNG.standard_normal((shape[0] // size + 3, shape[1] // size + 3), np.float32)
    fine = cv2.resize(coarse, None, fx=size, fy=size, interpolation=cv2.INTER_CUBIC)
    return fine[size : size + shape[0], size : size + shape[1]]


def draw_discs(mask, spacing, radii):
    """The depth below the rim of discs that lie apart, with their centers in `mask`."""
    canvas, discs = np.zeros(mask.shape, np.uint8), np.empty((0, 3))
    for _ in range(mask.size // spacing**2):
        y, x, radius = *RNG.integers(mask.shape).tolist(), int(RNG.integers(*radii))
        gaps = np.hypot(discs[:, 0] - x, discs[:, 1] - y) - discs[:, 2] - radius
        if mask[y, x] and (gaps > radii[0] / 4).all():
            axes = (radius, int(radius * RNG.uniform(0.7, 1)))
            cv2.ellipse(canvas, (x, y), axes, RNG.uniform(0, 180), 0, 360, 1, -1)
            discs = np.vstack([discs, (x, y, radius)])
    return cv2.distanceTransform(canvas, cv2.DIST_L2, 5)


def draw_nuclei(density, size):
    centers = np.uint8(RNG.random(density.shape, np.float32) < density)
    return cv2.dilate(centers, cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (size, size)))


def draw_fat_walls(shape):
    """The borders between the cells around random points."""
    seeds = np.uint8(RNG.random(shape, np.float32) > 1 / 70**2)
    cells = np.float32(cv2.distanceTransformWithLabels(seeds, cv2.DIST_L2, 5)[1])
    return cv2.morphologyEx(cells, cv2.MORPH_GRADIENT, np.ones((4, 4))) > 0


def draw_tissue(labels, fat, tissue):
    """uint8 [h, w, 3], from the class at each pixel and two masks."""
    shape = labels.shape
    lobules = (labels == NORMAL) & ~fat & (draw_noise(shape, 260) > 1.15)
    acini, ducts = draw_discs(lobules, 14, (16, 27)), draw_discs(labels == IN_SITU, 22, (70, 190))
    ducts += (ducts > 0) * 5 * draw_noise(shape, 25)
    nests = (labels == INVASIVE) & (draw_noise(shape, 22) + 0.5 * draw_noise(shape, 60) > -0.15)
    lumen = (acini > 12) | ((ducts > 20) & (draw_noise(shape, 24) > 1.15))
    necrosis = ducts > 105
    tumor = (nests | (ducts > 0)) & ~lumen & ~necrosis
    lining = (acini > 0) & ~lumen

    fibers = np.sin(22 * draw_noise(shape, 420) + 1.6 * draw_noise(shape, 28))
    eosin = 0.5 + 0.14 * fibers + 0.09 * draw_noise(shape, 5) + 0.06 * draw_noise(shape, 350)
    eosin[tumor | lining], eosin[necrosis] = 0.33, 0.75
    small_nuclei = draw_nuclei(np.where(lining, 0.03, 0.0005 + 0.006 * (labels == INVASIVE)), 5)
    large_nuclei = draw_nuclei(0.0105 * tumor, 7)
    hematoxylin = (
        0.07 + 0.25 * (tumor | lining) + np.maximum(0.95 * small_nuclei, 0.7 * large_nuclei)
    )

    is_empty = ~tissue | lumen | (fat & (ducts == 0) & ~draw_fat_walls(shape))
    amounts = np.stack([hematoxylin, eosin], axis=-1, dtype=np.float32) * ~is_empty[..., None]
    rgb = 244 * np.exp(-cv2.GaussianBlur(amounts, (0, 0), 0.9) @ STAINS)
    return rgb.clip(0, 255).astype(np.uint8)


def write_images(directory, shape=(648, 864)):
    for index in range(36):
        label = index % 3
        fat = (label == NORMAL) & (draw_noise(shape, 500) > 0.5)
        path = directory / CLASSES[label] / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(draw_tissue(np.full(shape, label), fat, np.ones(shape, bool))).save(path)


def write_slide(path, shape=(4000, 6000)):
    y, x = np.ogrid[: shape[0], : shape[1]]
    edge_noise = 0.1 * draw_noise(shape, 700) + 0.025 * draw_noise(shape, 180)

    def compute_distance(left, top, width, height):
        return np.hypot(np.float32(x - left) / width, np.float32(y - top) / height)

    edge = compute_distance(3000, 2000, 2750, 1750) + 0.5 * edge_noise
    labels = np.full(shape, NORMAL, np.uint8)
    labels[compute_distance(1750, 1650, 560, 470) + edge_noise < 1] = IN_SITU
    labels[compute_distance(2450, 2850, 330, 240) + edge_noise < 1] = IN_SITU
    labels[compute_distance(3850, 1950, 900, 760) + 2 * edge_noise < 1] = INVASIVE
    fat = (labels == NORMAL) & (edge + 0.16 * draw_noise(shape, 520) > 0.88) & (edge < 0.985)
    description = f"Aperio Image Library v12\r\ndrawn|MPP = {MPP}"
    pixels = draw_tissue(labels, fat, edge < 1)
    tifffile.imwrite(path, pixels, tile=(256, 256), description=description, metadata=None)


def save_screenshot(page, output_path):
    screenshot = page.with_suffix(".png")
    command = ["chromium", "--headless", "--hide-scrollbars", "--disable-background-networking"]
    command += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={page.parent}/profile"]
    command += [
        "--window-size=1366,760",
        "--virtual-time-budget=3000",
        f"--screenshot={screenshot}",
    ]
    if os.geteuid() == 0:
        command.append("--no-sandbox")  # Chromium has no sandbox for root
    subprocess.run([*command, page.as_uri()], check=True)
    Image.open(screenshot).convert("RGB").save(output_path, quality=80)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        workdir = Path(name)
        write_slide(workdir / "synthetic.svs")
        write_images(workdir / "images")
        data = {"data.root": workdir / "images", "data.mpp": MPP}
        split = {"split.by": "image", "split.scheme": "all"}
        bach_jax.train(bach_jax.load_config("best", data | split), workdir / "run")
        bach_jax.predict(workdir / "run", workdir / "synthetic.svs", workdir / "out")
        save_screenshot(workdir / "out/synthetic.html", Path(__file__).with_suffix(".jpg"))
