"""Writes the cohorts, slides and feature files that are timed."""

import itertools
import math
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import h5py
import imagecodecs
import numpy as np
import openslide
import tifffile
from PIL import Image

from bach_jax.cohorts import synthetic

MPP = 0.42
_TIFF_TILE_SIZE, REGION_SIZE = 256, 4096
_GLASS_VALUE = 243

Bag = tuple[np.ndarray, object]  # features [tiles, width], and a label


class TiledSlide(NamedTuple):
    """A square slide that a grid of tiles covers exactly."""

    path: Path
    tile_size: int  # in level-0 pixels
    grid_size: int  # tiles along each axis

    @property
    def corners(self) -> np.ndarray:
        """[tiles, 2]: x and y, in row-major order."""
        return self.tile_size * np.indices((self.grid_size,) * 2)[::-1].reshape(2, -1).T


def list_bach_images(data: Path) -> list[Path]:
    if not (paths := sorted(data.glob("bach/*/*.*"))):
        raise SystemExit(f"{data} has no images in bach/<Class>/.")
    return paths


def remove_directory(path: Path) -> Path:
    """Remove an earlier output, which a command would resume instead of repeating."""
    shutil.rmtree(path, ignore_errors=True)
    return path


def _draw_tissue(label: str, rng: np.random.Generator) -> np.ndarray:
    """Vary the stain intensity, so that even a random encoder distinguishes the images."""
    return np.uint8(255 * (synthetic.draw(label, rng) / 255) ** rng.uniform(0.6, 1.6))


def generate_tiles(count: int) -> np.ndarray:
    """Return uint8 [count, 224, 224, 3], cropped from synthetic tissue of every class."""
    rng = np.random.default_rng(0)
    images = [_draw_tissue(label, rng) for label in 2 * synthetic.CLASSES]
    corners = rng.integers(np.subtract(images[0].shape[:2], 224), size=(count, 2))
    crops = zip(itertools.cycle(images), corners, strict=False)
    return np.stack([image[y : y + 224, x : x + 224] for image, (y, x) in crops])


def write_synthetic_cohort(directory: Path) -> Path:
    """Write four images of BACH's size for each class."""
    rng = np.random.default_rng(0)
    for label, index in itertools.product(synthetic.CLASSES, range(4)):
        (directory / label).mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(np.tile(_draw_tissue(label, rng), (4, 4, 1)))
        image.save(directory / label / f"{index}.jpg")
    return directory


def copy_small_cohort(images: Sequence[Path], workdir: Path, count_per_class: int = 5) -> Path:
    cohort = workdir / "cohort"
    for label, paths in itertools.groupby(images, lambda path: path.parent.name):
        if not (cohort / label).exists():
            (cohort / label).mkdir(parents=True)
            for path in list(paths)[::3][:count_per_class]:
                shutil.copy(path, cohort / label)
    return cohort


def write_shifted_cohort(images: Sequence[Path], directory: Path, count: int, suffix: str) -> Path:
    """Write `count` distinct images, as cyclic shifts of `images`. TIFFs have 16 bits."""
    if directory.exists():
        return directory
    for offset, source in enumerate(images):
        pixels, class_directory = cv2.imread(source), directory / source.parent.name
        class_directory.mkdir(parents=True, exist_ok=True)
        for repeat, index in enumerate(range(offset, count, len(images))):
            shifted = np.roll(pixels, (97 * repeat, 131 * repeat), (0, 1))
            path = class_directory / f"{index}{suffix}"
            if suffix == ".tif":
                tifffile.imwrite(path, shifted[..., ::-1] * np.uint16(257), photometric="rgb")
            else:
                cv2.imwrite(path, shifted, [cv2.IMWRITE_JPEG_QUALITY, 75])
    return directory


def write_tile_cohort(images: Sequence[Path], directory: Path, count: int) -> Path:
    """Write `count` tiles of 96 px, with one case per image. Every 40th tile is blank."""
    if directory.exists():
        return directory
    for offset, source in enumerate(images):
        pixels, case = cv2.imread(source), directory / source.parent.name / f"case{offset}"
        case.mkdir(parents=True)
        corners = itertools.product(*(range(0, length - 95, 96) for length in pixels.shape[:2]))
        for index, (y, x) in zip(range(offset, count, len(images)), corners, strict=False):
            tile = pixels[y : y + 96, x : x + 96]
            cv2.imwrite(
                case / f"{index}.png", tile if index % 40 else np.full_like(tile, _GLASS_VALUE)
            )
    return directory


def generate_bags(count: int, tile_count: int, width: int, dtype: type) -> Iterator[Bag]:
    """In every second bag, 5% of the tiles have shifted features."""
    rng = np.random.default_rng(0)
    for index in range(count):
        features = rng.standard_normal((tile_count, width), np.float32)
        features[: index % 2 * tile_count // 20, :32] += 2
        yield features.astype(dtype), ("negative", "positive")[index % 2]


def write_bags(directory: Path, bags: Iterable[Bag]) -> Path:
    """Write feature files, and return their table in CLAM's format."""
    table = directory / "table.csv"
    if not table.exists():
        directory.mkdir(parents=True, exist_ok=True)
        rows = ["case_id,slide_id,label"]
        for index, (features, label) in enumerate(bags):
            with h5py.File(directory / f"bag{index}.h5", "w") as file:
                file["features"] = features
            rows.append(f"{index},bag{index},{label}")
        table.write_text("\n".join(rows))
    return table


def write_slide(path: Path, pixels: np.ndarray) -> Path:
    height, width = pixels.shape[:2]

    def encode_level(factor: int) -> Iterator[bytes]:
        level = cv2.resize(
            pixels, (width // factor, height // factor), interpolation=cv2.INTER_AREA
        )
        padding = [(0, -length % _TIFF_TILE_SIZE) for length in level.shape[:2]]
        level = np.pad(level, [*padding, (0, 0)], constant_values=_GLASS_VALUE)
        for y, x in itertools.product(*(range(0, n, _TIFF_TILE_SIZE) for n in level.shape[:2])):
            yield _encode_tile(level, y, x)

    return _write_svs(path, (width, height), MPP, encode_level)


def write_sparse_slide(path: Path, image_size: tuple[int, int], tissue_size: int) -> Path:
    """Write a slide of glass, with a square of tissue in its top left corner."""
    size = _TIFF_TILE_SIZE
    tissue = synthetic.draw("nests_smooth", np.random.default_rng(0))[:size, :size]

    def encode_level(factor: int) -> Iterator[bytes]:
        reduced = cv2.resize(tissue, (size // factor,) * 2, interpolation=cv2.INTER_AREA)
        pattern, encoded = np.tile(reduced, (factor, factor, 1)), {}
        for corner in itertools.product(*(range(0, n // factor, size) for n in image_size[::-1])):
            height, width = (min(max(tissue_size // factor - n, 0), size) for n in corner)
            if (height, width) not in encoded:
                tile = np.full((size, size, 3), _GLASS_VALUE, np.uint8)
                tile[:height, :width] = pattern[:height, :width]
                encoded[height, width] = _encode_tile(tile, quality=75)
            yield encoded[height, width]

    return _write_svs(path, image_size, MPP, encode_level)


def write_region_mosaic(
    path: Path, regions: Sequence[Path], column_count: float, row_count: float, mpp: float = 0.4667
) -> Path:
    """Write a grid of squares from the slides in `regions`. Each has 4,096 px, or 3.65 mm²."""
    squares = []
    for region in regions:
        with openslide.OpenSlide(region) as slide:
            square = slide.read_region((450, 450), 0, (REGION_SIZE, REGION_SIZE))
            squares.append(np.asarray(square.convert("RGB")))
    image_size = round(REGION_SIZE * column_count), round(REGION_SIZE * row_count)
    return _write_mosaic(path, squares, image_size, mpp)


def write_synthetic_slide(path: Path, size: int, mpp: float) -> Path:
    """Write a square slide that synthetic tissue of every class covers."""
    rng = np.random.default_rng(1)
    patches = np.array([_draw_tissue(label, rng) for label in 2 * synthetic.CLASSES])
    grids = patches[rng.integers(len(patches), size=(3, 11, 8))]  # [squares, rows, columns, ...]
    squares = grids.swapaxes(2, 3).reshape(3, -1, REGION_SIZE, 3)[:, :REGION_SIZE]
    return _write_mosaic(path, list(squares), (size, size), mpp)


def _write_mosaic(
    path: Path, squares: Sequence[np.ndarray], image_size: tuple[int, int], mpp: float
) -> Path:
    """Repeat `squares` in turn, and encode each of their tiles only once."""

    def encode_level(factor: int) -> Iterator[bytes]:
        size, encoded = REGION_SIZE // factor, {}
        levels = [cv2.resize(x, (size, size), interpolation=cv2.INTER_AREA) for x in squares]
        tile_counts = (math.ceil(n // factor / _TIFF_TILE_SIZE) for n in image_size[::-1])
        for position in np.ndindex(*tile_counts):
            (row, y), (column, x) = (divmod(n * _TIFF_TILE_SIZE, size) for n in position)
            index = (row + column) % len(levels)
            if (index, y, x) not in encoded:
                encoded[index, y, x] = _encode_tile(levels[index], y, x)
            yield encoded[index, y, x]

    return _write_svs(path, image_size, mpp, encode_level)


def _encode_tile(level: np.ndarray, y: int = 0, x: int = 0, quality: int = 85) -> bytes:
    tile = np.ascontiguousarray(level[y : y + _TIFF_TILE_SIZE, x : x + _TIFF_TILE_SIZE])
    return bytes(imagecodecs.jpeg8_encode(tile, level=quality))


def _write_svs(
    path: Path,
    image_size: tuple[int, int],
    mpp: float,
    encode_level: Callable[[int], Iterator[bytes]],
) -> Path:
    """`encode_level` yields the JPEG tiles of the level with the given downsample factor."""
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        for factor in (1, 4, 16):
            tiff.write(
                encode_level(factor),
                shape=(image_size[1] // factor, image_size[0] // factor, 3),
                dtype=np.uint8,
                tile=(_TIFF_TILE_SIZE, _TIFF_TILE_SIZE),
                compression="jpeg",
                description=f"Aperio Image Library v12\r\ngenerated|MPP = {mpp}",
                metadata=None,
            )
    return path
