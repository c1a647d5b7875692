"""The inputs of the runs in tests/references/release_*.

A run resumes only on identical pixels, so these use integer arithmetic and NumPy's frozen
`RandomState`. Do not change them.
"""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import tifffile
from PIL import Image

CLASSES = ("dense", "normal", "sparse")
_NUCLEUS_COUNTS = {"dense": 150, "normal": 80, "sparse": 30}
_IMAGE_SHAPE = (160, 192)
_REGION_CORNERS = ((64, 64), (576, 384))


def generate_image(label, seed):
    """uint8 [160, 192, 3]: purple discs on pink stripes."""
    rng = np.random.RandomState(seed)
    y, x = np.indices(_IMAGE_SHAPE)
    stripes = np.abs((x * rng.randint(1, 4) + y * rng.randint(1, 4)) % 64 - 32)
    pixels = np.array([232, 170, 205]) + rng.randint(-10, 10, 3) - stripes[..., None] * [1, 2, 1]
    for _ in range(_NUCLEUS_COUNTS[label]):
        row, column, radius = rng.randint(160), rng.randint(192), rng.randint(3, 6)
        is_nucleus = (y - row) ** 2 + (x - column) ** 2 <= radius**2
        pixels[is_nucleus] = np.array([85, 55, 140]) + rng.randint(-25, 25)
    return np.clip(pixels + rng.randint(-6, 7, pixels.shape), 0, 255).astype(np.uint8)


def write_slide(path, labels=("dense", "sparse"), seed=900):
    """Write an SVS file at 0.5 µm/px with one tissue region for each label."""
    pixels = np.full((768, 1024, 3), (243, 241, 244), np.uint8)
    for (x, y), label in zip(_REGION_CORNERS, labels, strict=True):
        images = [generate_image(label, seed + index) for index in range(4)]
        pixels[y : y + 320, x : x + 384] = np.vstack([np.hstack(images[:2]), np.hstack(images[2:])])
    description = "Aperio Image Library v12\r\ngenerated|MPP = 0.5"
    with tifffile.TiffWriter(path) as tiff:
        for level in (pixels, pixels[::4, ::4]):
            tiff.write(level, tile=(240, 240), description=description, metadata=None)


def write_annotations(path, labels=("dense", "sparse")):
    features = []
    for (x, y), label in zip(_REGION_CORNERS, labels, strict=True):
        ring = [(x, y), (x + 384, y), (x + 384, y + 320), (x, y + 320), (x, y)]
        geometry = {"type": "Polygon", "coordinates": [ring]}
        properties = {"objectType": "annotation", "classification": {"name": label}}
        features.append({"type": "Feature", "geometry": geometry, "properties": properties})
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))


def write_slide_cohorts(directory):
    """Write slides with annotations, and slides with one label each."""
    for name in ("annotated", "slides/dense", "slides/sparse"):
        (directory / name).mkdir(parents=True)
    for index in range(4):
        write_slide(directory / f"annotated/{index}.svs", seed=1000 + 4 * index)
        write_annotations(directory / f"annotated/{index}.geojson")
    for index in range(8):
        label = ("dense", "sparse")[index % 2]
        write_slide(directory / f"slides/{label}/{index}.svs", (label, label), 1100 + 4 * index)


def write_feature_file(path, label, seed):
    rng = np.random.RandomState(seed)
    features = rng.randint(-16, 17, (rng.randint(20, 30), 12)) / 8
    features[:5, CLASSES.index(label)] += 4
    with h5py.File(path, "w") as file:
        file.create_dataset("features", data=features, dtype="f4").attrs["encoder"] = "generated"
        file["coords"] = 256 * np.column_stack(np.divmod(np.arange(len(features)), 5))


def write_inputs(directory, weights_directory):
    """Write the cohorts, the encoder's weights and the prediction inputs."""
    directory = Path(directory)
    shutil.copytree(weights_directory, directory / "dinov2")
    tables = {"images": ["path,label,patient"], "features": ["path,label,patient"]}
    for name in tables:
        (directory / name).mkdir()
    for index in range(24):
        label = CLASSES[index % 3]
        Image.fromarray(generate_image(label, index)).save(directory / f"images/{index}.png")
        write_feature_file(directory / f"features/{index}.h5", label, index)
        tables["images"].append(f"{index}.png,{label},patient{index}x")
        tables["features"].append(f"{index}.h5,{label},patient{index}x")
    for name, rows in tables.items():
        (directory / name / "table.csv").write_text("\n".join(rows) + "\n")
    for index, label in enumerate(("dense", "sparse")):
        Image.fromarray(generate_image(label, 100 + index)).save(directory / f"{label}.png")
        write_feature_file(directory / f"{label}.h5", label, 100 + index)
    write_slide(directory / "slide.svs")
    write_slide_cohorts(directory)
