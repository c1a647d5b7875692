"""Where crops are taken: at random locations for training, and on a grid for testing."""

import dataclasses
import math

import numpy as np

from bach_jax.config.setting_rules import compute_map_scales
from bach_jax.config.settings import Settings
from bach_jax.images.grid import EdgeMode, compute_grid_axis, group_by_block
from bach_jax.images.image import CropLocation, Image
from bach_jax.io.resize import Shape

# (angle, mirrored): the identity, two flips and three rotations.
ORIENTATIONS = ((0, False), (0, True), (180, True), (90, False), (180, False), (270, False))
_CANDIDATE_COUNT = 50
_CELLS_PER_WINDOW = 8
# These bound a block's memory. The shape, longer side first, is that of a BACH image's windows.
_MAX_BLOCK_SHAPE, _MAX_BLOCK_PIXELS = (7, 5), 1792


def is_mostly_padding(image_size: np.ndarray, field_of_view: float) -> bool:
    """Whether an image of `image_size` [2] fills less than half of `field_of_view`."""
    return bool(np.minimum(image_size / field_of_view, 1).prod() < 0.5)


@dataclasses.dataclass(frozen=True)
class Block:
    """A rectangle of the window grid, whose windows are read together."""

    window_indices: np.ndarray  # [windows]: indices into the centers that were split
    positions: np.ndarray  # [windows]: row-major positions in the block
    shape: Shape  # in windows
    corners: tuple[CropLocation, CropLocation]  # the centers of the first and last positions
    is_shareable: bool  # whether encoding one sheet of the block is cheaper than separate windows

    @property
    def center(self) -> CropLocation:
        first, last = self.corners
        return CropLocation((first.x + last.x) / 2, (first.y + last.y) / 2)


@dataclasses.dataclass(frozen=True)
class CropGeometry:
    """The sizes and locations of a run's crops. Lengths are in run pixels."""

    fields_of_view: tuple[int, ...]
    size: int
    sampling: str
    stride: int
    window: int
    max_white: float
    is_dense: bool = False  # windows are pooled from feature maps; the one field of view is a tile
    is_bag: bool = False  # windows are the tiles of a bag, on ROIs and slides alike
    has_exact_tiles: bool = True  # see `read_tiles`

    @classmethod
    def from_settings(cls, settings: Settings) -> CropGeometry:
        crops, dense = settings.crops, settings.model.windows == "dense"
        fields, size = crops.fields, crops.size
        if dense:  # a tile is read at the finest scale, and the model downsamples it
            fields, size = fields[-1:], size * compute_map_scales(fields)[0]
        bags = settings.model.aggregator != "none"
        sampling, max_white = settings.get("crops.sampling"), settings.get("crops.max_white")
        lengths = (crops.stride, crops.window)
        return cls(fields, size, sampling, *lengths, max_white, dense, bags, crops.exact_tiles)

    @property
    def slide_stride(self) -> float:
        """The stride of a slide's map. It is smaller for dense maps, where a window is cheap."""
        if self.is_dense and not self.is_bag:
            return min(self.stride, self.window / _CELLS_PER_WINDOW)
        return self.stride

    def compute_window_axes(
        self, image_size: Shape, downsample_factor: float, is_slide: bool = False
    ) -> list[np.ndarray]:
        """Return the x coordinates and the y coordinates of the windows' centers."""
        size, stride = self.window * downsample_factor, self.stride * downsample_factor
        if self.is_bag:  # integer corners make a feature file's `coords` exact and evenly spaced
            size, stride = max(1, round(size)), max(1, round(stride))
            axes = [compute_grid_axis(length, size, stride, "drop") for length in image_size]
            # A slide's tiles also start at whole pixels of the level that they are read from.
            pixel_spacing = self.fields_of_view[0] * downsample_factor / self.size
            level_downsample = 2 ** max(0, round(math.log2(pixel_spacing)))
            is_aligned = is_slide and not self.has_exact_tiles
            step = math.gcd(size, stride, level_downsample) if is_aligned else 1
            return [(axis - size / 2) // step * step + size / 2 for axis in axes]
        edge_mode: EdgeMode = "overlap" if self.is_dense else "drop"
        if self.is_dense and is_slide:  # the cells of the map cover the slide
            size = stride = self.slide_stride * downsample_factor
            edge_mode = "pad"
        tolerance = max(downsample_factor, 1) - 1e-6  # so that a resized image keeps its windows
        return [compute_grid_axis(n, size, stride, edge_mode, tolerance) for n in image_size]

    def compute_window_centers(
        self, image_size: Shape, downsample_factor: float, is_slide: bool = False
    ) -> np.ndarray:
        """Return the centers [windows, 2] in row-major order."""
        axes = self.compute_window_axes(image_size, downsample_factor, is_slide)
        return np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, 2)

    def split_into_blocks(
        self, centers: np.ndarray, image_size: Shape, downsample_factor: float
    ) -> list[Block]:
        """Group `centers` [windows, 2]. The blocks' bounds do not depend on which are given."""
        axes = self.compute_window_axes(image_size, downsample_factor)
        origin, stride = np.array([axis[0] for axis in axes]), self.stride * downsample_factor
        max_shape = _MAX_BLOCK_SHAPE[:: 1 if image_size[0] >= image_size[1] else -1]
        shape = np.minimum([len(axis) for axis in axes], max_shape)
        shape = shape.clip(1, max(_MAX_BLOCK_PIXELS // self.stride, 1))
        exact_positions = (centers - origin) / stride
        positions = exact_positions.round().astype(int)
        is_on_grid = (np.abs(exact_positions - positions) < 1e-6).all(axis=1)
        sheet_cost = np.prod(1 + (shape - 1) * self.stride / self.fields_of_view[-1])  # in windows

        def create_block(indices: np.ndarray) -> Block:
            first = origin + positions[indices[0]] // shape * shape * stride
            return Block(
                indices,
                positions[indices] % shape @ [1, shape[0]],
                (int(shape[0]), int(shape[1])),
                (CropLocation(*first), CropLocation(*(first + (shape - 1) * stride))),
                bool(is_on_grid[indices].all() and len(indices) > sheet_cost),
            )

        return [create_block(indices) for indices in group_by_block(positions, shape)]

    def get_sheet_size(self, block: Block) -> Shape:
        """Return the size of the single crop that contains all windows of `block`."""
        stride = self.stride * self.size // self.fields_of_view[0]
        return self.size + (block.shape[0] - 1) * stride, self.size + (block.shape[1] - 1) * stride

    def sample_candidates(
        self, image_size: Shape, rng: np.random.Generator, centers: np.ndarray | None = None
    ) -> np.ndarray:
        """Return random locations [candidates, 4]: at `centers` [points, 2], or else anywhere."""
        candidates = np.zeros((_CANDIDATE_COUNT, 4))
        candidates[:, :3] = rng.random((_CANDIDATE_COUNT, 3)) * (*image_size, 360)
        if centers is not None:
            candidates[:, :2] = centers[rng.integers(len(centers), size=_CANDIDATE_COUNT)]
        return candidates

    def select_location(self, image: Image, candidates: np.ndarray) -> CropLocation:
        """Return the first candidate whose crops meet `max_white`, or else the least white one."""
        best_location, min_fraction = CropLocation(*candidates[0].tolist()), np.inf
        for candidate in candidates if len(candidates) > 1 else ():
            location, fraction = CropLocation(*candidate.tolist()), 0.0
            for field_of_view in reversed(self.fields_of_view):
                fraction = max(fraction, image.measure_white_fraction(location, field_of_view))
                if fraction >= min_fraction:
                    break
            if fraction <= self.max_white:
                return location
            if fraction < min_fraction:
                best_location, min_fraction = location, fraction
        return best_location
