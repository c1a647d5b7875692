"""Encodes slides and ROIs into bags with a pretrained encoder, without a run."""

import collections
import dataclasses
import logging
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
from flax.traverse_util import unflatten_dict
from ml_collections import ConfigDict

from bach_jax.config.known_weights import get_encoder_name
from bach_jax.core.errors import InputError
from bach_jax.features.bags import Bag
from bach_jax.features.encoder import EncodedBlock, FeatureEncoder
from bach_jax.features.pipeline import Pipeline
from bach_jax.features.types import FoldWeights
from bach_jax.images.crops import is_mostly_padding
from bach_jax.images.image import Roi
from bach_jax.images.prepared_image import PreparedImage, prepare_roi
from bach_jax.images.scale import ImageHeader, Scale, resolve_scale
from bach_jax.images.stain_reference import fit_reference
from bach_jax.images.tile_quality import ScoredTiles
from bach_jax.images.tiles import compute_tile_corners
from bach_jax.images.tissue_mask import TissueMask, detect_tissue
from bach_jax.images.tissue_options import TissueOptions
from bach_jax.io.image_files import ImageLike, load_pixels
from bach_jax.models.initialization import compute_variable_shapes
from bach_jax.models.pretrained.load import load_pretrained
from bach_jax.workflows.embed_settings import EmbedOptions, resolve_embedding_settings

_MIN_TILE_SIZE = 8  # in the image's own pixels
_MAX_UPSAMPLING_FACTOR = 1.5

# It is given the mask, its tiles and their size in level-0 pixels, even if no tile is usable.
type MaskCallback = Callable[[TissueMask, ScoredTiles, float], None]


@dataclasses.dataclass(eq=False)
class TiledImage:
    """An image with its tiles, to which `Embedder.encode_images` adds features or an error."""

    name: str
    prepared: PreparedImage
    bag: Bag
    tiles: ScoredTiles | None = None  # of a slide, including those that are left out
    encoded_count: int = 0  # tiles
    error: InputError | None = None

    @property
    def is_finished(self) -> bool:
        return self.error is not None or self.encoded_count == len(self.prepared.centers)

    def add_block(self, block: EncodedBlock) -> None:
        values = block.features[0].read()
        if not np.isfinite(values).all():
            raise InputError(f"The features of {self.name} are NaN. Check model.weights.")
        if not self.encoded_count:
            features = np.empty((len(self.bag.coords), values.shape[1]), np.float32)
            self.bag = self.bag._replace(features=features)
        self.bag.features[block.window_indices] = values
        self.encoded_count += len(values)
        if self.tiles and self.is_finished:
            self._exclude_damaged_tiles(self.tiles)

    def _exclude_damaged_tiles(self, tiles: ScoredTiles) -> None:
        """Damage is known only once a tile has been read."""
        bag, exclusions = self.bag, tiles.exclusions.copy()
        is_damaged = self.prepared.image.find_damaged(self.prepared.centers, bag.level0_tile_size)
        exclusions[np.flatnonzero(tiles.is_kept)[is_damaged]] = "damaged"
        self.tiles = tiles = tiles._replace(exclusions=exclusions)
        tiles.check_any_kept(self.name)
        tiles.log_artifacts(self.name)
        rows = ~is_damaged if is_damaged.any() else slice(None)
        quality = tiles.scores.select(tiles.is_kept)
        self.bag = bag._replace(
            features=bag.features[rows], coords=bag.coords[rows], quality=quality
        )


class Embedder:
    def __init__(self, config: ConfigDict, options: EmbedOptions) -> None:
        settings, self.tile_mpp = resolve_embedding_settings(config, options)
        self.tissue_options, stain = TissueOptions.from_settings(settings), settings.stain
        reference = fit_reference(stain.method, Path(stain.reference)) if stain.reference else None
        settings, pretrained = load_pretrained(settings)
        pipeline = Pipeline.from_settings(settings, class_count=2)  # the head is never used
        crops = settings.crops
        shapes = compute_variable_shapes(pipeline.model, len(crops.fields), crops.size)
        if any(path[1] == "fusion" for path in shapes):
            raise InputError(
                f"model.fusion={settings.model.fusion} has weights that only training gives. "
                "Set model.fusion=z_concat."
            )
        self.settings, self.options, self.name = settings, options, get_encoder_name(settings)
        self.crops = dataclasses.replace(pipeline.crops, is_bag=True)
        self.weights = FoldWeights(unflatten_dict(dict(pretrained)), reference)
        pipeline = dataclasses.replace(pipeline, crops=self.crops, augments_stain=False)
        self.encoder = FeatureEncoder(pipeline, [self.weights], options.precision, is_frozen=True)

    def resolve_scale(self, name: str, header: ImageHeader, is_named: bool = True) -> Scale:
        """--mpp overrides the header of a file that `is_named`, and is a default for the others."""
        user_mpp = self.options.mpp or self.settings.data.mpp
        overrides_header = is_named and bool(self.options.mpp)
        scale = resolve_scale(name, header, user_mpp=user_mpp, overrides_header=overrides_header)
        if not scale.mpp:
            raise InputError(
                f"{name} does not state its µm/px. Give it with --mpp (mpp= in Python): about 0.5 "
                "for a 20× objective, 0.25 for 40×."
            )
        upsampling_factor = scale.mpp / self.tile_mpp
        if self.crops.window / upsampling_factor < _MIN_TILE_SIZE:
            raise InputError(
                f"At {scale.mpp:g} µm/px, a tile of {name} is under {_MIN_TILE_SIZE} pixels wide. "
                "Check its µm/px and --tile-mpp."
            )
        if upsampling_factor > _MAX_UPSAMPLING_FACTOR:
            logging.getLogger(__name__).warning(
                "%s is enlarged %.1f times, so its tiles are blurred.", name, upsampling_factor
            )
        return scale

    def tile_roi(self, name: str, image: ImageLike, mpp: float) -> TiledImage:
        """Keep every tile that fits, including those of glass."""
        roi = Roi(load_pixels(image), self.tile_mpp / mpp, mpp)
        if is_mostly_padding(np.array(roi.image_size), self.crops.window * roi.downsample_factor):
            raise InputError(
                f"{name} fills under half of one tile. Check its µm/px, or give "
                f"--tile-size {int(min(roi.image_size) / roi.downsample_factor)}."
            )
        stain = self.encoder.pipeline.fit_stain(roi.pixels)
        prepared = prepare_roi(roi, self.crops, stain, self.settings.nuclei, Scale())
        return self._create_tiled_image(name, prepared, mpp, (0, 0))

    def tile_slide(self, path: Path, mpp: float, on_mask: MaskCallback | None = None) -> TiledImage:
        """Keep the usable tiles that lie on tissue."""
        # The stain is fitted at full resolution.
        mask = detect_tissue(path, mpp, mpp, self.tissue_options)
        mask.slide.downsample_factor = self.tile_mpp / mpp
        tiles = mask.score_grid(self.crops)
        if on_mask:
            on_mask(mask, tiles, self.crops.window * mask.slide.downsample_factor)
        if not len(tiles.centers):
            raise InputError(f"No tile of {path} has enough tissue. Check its µm/px and its mask.")
        tiles.check_any_kept(path)
        stain, centers = (
            self.encoder.pipeline.fit_stain(mask.stain_sample),
            tiles.centers[tiles.is_kept],
        )
        prepared = mask.create_prepared_image(stain, centers, self.settings.nuclei)
        image = self._create_tiled_image(str(path), prepared, mpp, mask.slide.origin)
        return dataclasses.replace(image, tiles=tiles)

    def _create_tiled_image(
        self, name: str, prepared: PreparedImage, mpp: float, origin: tuple[int, int]
    ) -> TiledImage:
        image, window = prepared.image, self.crops.window
        corners, size = compute_tile_corners(prepared.centers, window * image.downsample_factor)
        # Tiles span whole image pixels, as in training, so both use the same stored maps.
        image.downsample_factor = size / window
        bag = Bag(
            features=np.empty((0, 0), np.float32),
            coords=corners + origin,
            level0_tile_size=size,
            mpp=mpp,
            tile_size=window,
            tile_mpp=self.tile_mpp,
            overlap=window - self.crops.stride,
            image_size=(image.image_size[0] + origin[0], image.image_size[1] + origin[1]),
            encoder=self.name,
        )
        return TiledImage(name, prepared, bag)

    def encode_images(self, images: Iterable[TiledImage]) -> Iterator[TiledImage]:
        """Yield an image after each of its blocks, until it `is_finished`.

        Successive images share batches. If one is corrupt, encoding restarts with the next.
        """
        remaining, pending = iter(images), collections.deque[TiledImage]()

        def iterate_inputs() -> Iterator[PreparedImage]:
            yield from [image.prepared for image in pending]
            for image in remaining:
                pending.append(image)
                yield image.prepared

        while True:
            try:
                for block in self.encoder.encode_blocks(iterate_inputs()):
                    pending[0].add_block(block)
                    yield pending.popleft() if pending[0].is_finished else pending[0]
                return
            except InputError as error:
                if not pending:
                    raise
                pending[0].error = error
                yield pending.popleft()
