"""The one encoding loop: read crops on threads, batch them on the devices, and pool the outputs.

Windows are encoded in blocks of neighbors, in one of four ways:
- Separate windows are crops that each pass through the encoder.
- Shared windows are averaged from the feature map of one large crop, the block's sheet.
- The tiles of a frozen encoder's bag are whole pixels resized by Pillow, as in other tools.
- Dense windows are pooled from the maps of the tiles that they overlap, which the store keeps.
"""

import dataclasses
import functools
import hashlib
import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, cast

import jax
import numpy as np

from bach_jax.core.errors import InputError
from bach_jax.core.files import compute_short_hash
from bach_jax.core.prefetch import get_cpu_count, prefetch_map
from bach_jax.features.batching import BatchedProgram, Inputs, Job, run_jobs
from bach_jax.features.dense_pooling import Channels, TileGrid, pool_maps
from bach_jax.features.pipeline import Pipeline
from bach_jax.features.programs import (
    create_program,
    create_sheet_program,
    prepare_variables,
    select_encoding_variables,
    trace_model,
)
from bach_jax.features.store import FeatureStore, StoredRows, hash_computation, hash_image
from bach_jax.features.types import FeatureInput, Features, FoldWeights, ModelInput
from bach_jax.images.crops import Block, CropGeometry
from bach_jax.images.grid import group_by_block
from bach_jax.images.image import CropLocation
from bach_jax.images.prepared_image import PreparedImage
from bach_jax.images.tiles import read_tiles
from bach_jax.io.resize import Shape
from bach_jax.models.tracing import TracedProgram
from bach_jax.models.variables import Variables, hash_variables
from bach_jax.ops.precision import Precision
from bach_jax.stain import nuclei
from bach_jax.stain.normalize import get_color_map

_DENSE_BLOCK_TILES = 8  # tiles along each side of a block of dense windows, which bounds memory
_BAG_BLOCK_SIZE = 1792  # the run's pixels along each side of a block of bag tiles
_MAX_POOLING_THREADS = 8


class EncodedBlock(NamedTuple):
    input: ModelInput
    window_indices: np.ndarray  # [windows]: indices into `input.centers`
    features: list[Features]  # for each of the encoder's weights


@dataclasses.dataclass(eq=False)
class _Request:
    """Crops that are read together, and their outputs once they are known."""

    program: BatchedProgram
    image: PreparedImage
    read_inputs: Callable[[], list[Inputs]]  # empty for a dense tile of glass
    store_keys: tuple[str, ...] = ()  # of a dense tile's maps, for each of the distinct weights
    location: CropLocation | None = None  # of a dense tile
    outputs: list[np.ndarray] = dataclasses.field(default_factory=list)  # [distinct weights, ...]
    error: InputError | None = None

    def try_read_inputs(self) -> list[Inputs]:
        try:
            return self.read_inputs()
        except InputError as error:
            self.error = error
            return []


class _BlockPlan(NamedTuple):
    image: PreparedImage
    window_indices: np.ndarray
    requests: list[_Request]
    grid: TileGrid | None = None  # of dense windows
    sheet_indices: np.ndarray | None = None  # of shared windows: their positions in the sheet

    def collect_outputs(self) -> list[np.ndarray]:
        for request in self.requests:
            if request.error:
                raise request.error
        return [output for request in self.requests for output in request.outputs]


class FeatureEncoder:
    """Encodes inputs with the weights of each fold. Nothing is compiled before it is needed."""

    def __init__(
        self,
        pipeline: Pipeline,
        weights: Sequence[FoldWeights],
        precision: str = "float32",
        is_frozen: bool = False,
    ) -> None:
        """`is_frozen` states that all of `weights` have the same encoder and fusion variables."""
        self.pipeline, self.weights, self._is_frozen = pipeline, weights, is_frozen
        self._precision = Precision.for_encoding(precision)
        identities = [repr(w.reference) if is_frozen else i for i, w in enumerate(weights)]
        distinct = list(dict.fromkeys(identities))
        # Crops pass through the encoder once for each of these.
        self.distinct_weights = [weights[identities.index(identity)] for identity in distinct]
        self.distinct_indices = [distinct.index(identity) for identity in identities]
        self._sheet_programs: dict[Shape, BatchedProgram] = {}
        self.pooling_fraction = 0.25  # of the host's work, unless the store has all tiles
        self.encoded_count = 0  # of the crops and tiles that were not in the store

    def encode_blocks(
        self, inputs: Iterable[ModelInput], shared: bool | None = None
    ) -> Iterator[EncodedBlock]:
        """Yield each input's blocks in turn. `shared` overrides `pipeline.shares_windows`.

        An unreadable block raises its InputError only after all earlier blocks are yielded.
        """
        shared = self.pipeline.shares_windows if shared is None else shared
        thread_count = min(math.ceil(get_cpu_count() * self.pooling_fraction), _MAX_POOLING_THREADS)
        for has_features, group in itertools.groupby(inputs, lambda x: isinstance(x, FeatureInput)):
            if has_features:
                for file in cast("Iterator[FeatureInput]", group):
                    features = [Features(file.rows, file.centers)] * len(self.weights)
                    yield EncodedBlock(file, np.arange(len(file.centers)), features)
            else:
                images = cast("Iterator[PreparedImage]", group)
                plans = (plan for image in images for plan in self._plan_blocks(image, shared))
                yield from prefetch_map(self._pool_block, self._run(plans, shared), thread_count)

    def encode(self, inputs: Iterable[ModelInput]) -> Iterator[list[Features]]:
        """Yield each input's features for each of the weights, in the order of its centers."""
        blocks: list[EncodedBlock] = []
        for block in self.encode_blocks(inputs):
            blocks.append(block)
            if sum(len(part.window_indices) for part in blocks) == len(block.input.centers):
                yield _join_blocks(blocks)
                blocks = []

    def encode_stored(
        self, inputs: Sequence[ModelInput], title: str = "Encoding images"
    ) -> list[Features]:
        """Return each input's values as rows on disk. The encoder must have one set of weights."""
        crops, features, stored = self.pipeline.crops, [], {}
        pooling = (
            crops.fields_of_view,
            crops.window,
            crops.stride,
            self._reads_bag_tiles,
            crops.has_exact_tiles,
        )
        for index, item in enumerate(inputs):
            if isinstance(item, FeatureInput):
                features.append(Features(item.rows, item.centers))
                continue
            assert item.key
            (color_map,) = self._get_color_maps(item)
            windows = (hashlib.sha256(item.centers.tobytes()).digest(), self.weights[0].weighting)
            key = compute_short_hash((hash_image(item, color_map), windows, pooling))
            stored[index] = StoredRows(self._image_store, key, len(item.centers))
            features.append(Features(stored[index], item.centers))

        def encode_values(indices: list[int]) -> Iterator[np.ndarray]:
            encoded = self.encode(inputs[index] for index in indices)
            return (fold_features[0].read() for fold_features in encoded)

        if stored:
            self._image_store.fill(stored, encode_values, title)
        return features

    def encode_crops(self, pairs: Iterable[tuple[np.ndarray, np.ndarray]]) -> Iterator[np.ndarray]:
        """Yield [width] for each pair of crops and color map [5, 3], with one set of weights."""
        jobs = (Job(self.program, (crops, color_map[None])) for crops, color_map in pairs)
        return (outputs[0] for _, outputs in run_jobs(jobs))

    def encode_tiles(
        self, image: PreparedImage, locations: Sequence[CropLocation]
    ) -> list[np.ndarray]:
        """Return the dense maps, float16 [distinct weights, cells, cells, channels] each."""
        requests = self._request_tiles(image, locations)
        (plan,) = self._run([_BlockPlan(image, np.empty(0, int), requests)])
        return plan.collect_outputs()

    def group_windows(self, image: PreparedImage) -> list[np.ndarray]:
        """Return the indices of `image.centers`, grouped into the blocks of `encode_blocks`."""
        crops = self.pipeline.crops
        if not (crops.is_dense or self._reads_bag_tiles):
            return [block.window_indices for block in self._list_window_blocks(image)]
        size = _DENSE_BLOCK_TILES * crops.fields_of_view[0] if crops.is_dense else _BAG_BLOCK_SIZE
        return group_by_block(image.centers, size * image.image.downsample_factor)

    def _run(self, plans: Iterable[_BlockPlan], shared: bool = False) -> Iterator[_BlockPlan]:
        """Yield each plan once all its requests have outputs. Successive images share batches."""

        def iterate_steps() -> Iterator[_Request | _BlockPlan]:
            # Neighboring blocks overlap the same tiles, which are encoded once.
            submitted = weakref.WeakValueDictionary[tuple[str, ...], _Request]()
            for plan in plans:
                for index, request in enumerate(plan.requests):
                    if request.store_keys:
                        plan.requests[index] = submitted.setdefault(request.store_keys, request)
                    if plan.requests[index] is request:
                        yield request
                yield plan

        # A dense request is one tile, and any other is a whole block followed by its plan.
        buffer_size = self.program.max_batch_size if self.pipeline.crops.is_dense else 0
        buffer_size = max(buffer_size, 2 * get_cpu_count())
        job_lists = prefetch_map(self._create_jobs, iterate_steps(), get_cpu_count(), buffer_size)
        is_sequential = shared and self._precision.cpu_kernels  # a sheet takes gigabytes on a CPU
        for job, outputs in run_jobs(itertools.chain.from_iterable(job_lists), is_sequential):
            if isinstance(job.tag, _BlockPlan):
                yield job.tag
            elif job.inputs:
                job.tag.outputs.append(outputs)
                self.encoded_count += 1
                self._store_maps(job.tag, outputs)

    def _store_maps(self, request: _Request, maps: np.ndarray) -> None:
        """A damaged tile is not stored, because only reading it again reveals the damage."""
        if not (request.store_keys and request.location):
            return
        image, center = request.image.image, np.array([request.location[:2]])
        size = self.pipeline.crops.fields_of_view[0] * image.downsample_factor
        if not image.find_damaged(center, size).any():
            for key, tile_map in zip(request.store_keys, maps, strict=True):
                self._tile_store.save(key, tile_map)

    def _create_jobs(self, step: _Request | _BlockPlan) -> list[Job]:
        """Read a request's crops, unless the store has its outputs. This runs on many threads."""
        if isinstance(step, _BlockPlan):
            return [Job(step.requests[-1].program, None, step.image, step)]
        stored = [self._tile_store.load(key) for key in step.store_keys]
        if stored and all(tile_map is not None for tile_map in stored):
            step.outputs.append(np.stack(cast("list[np.ndarray]", stored)))
        elif inputs := step.try_read_inputs():
            return [Job(step.program, crop_inputs, step.image, step) for crop_inputs in inputs]
        elif not step.error:  # a dense tile of glass has a map of zeros
            cells = self._traced.output_shapes[0].shape[1:3]
            shape = (len(self.distinct_weights), *cells, self.channels.statistics.stop)
            step.outputs.append(np.broadcast_to(np.float16(0), shape))
        return [Job(step.program, None, step.image, step)]  # it counts toward the batch's limits

    def _plan_blocks(self, image: PreparedImage, shared: bool) -> Iterator[_BlockPlan]:
        crops, color_maps = self.pipeline.crops, self._get_color_maps(image)

        def request_crops(read: Callable, block: object, program: BatchedProgram) -> list[_Request]:
            def read_inputs() -> list[Inputs]:
                return [(pixels, color_maps) for pixels in read(image, crops, block)]

            return [_Request(program, image, read_inputs)]

        if crops.is_dense:
            for indices in self.group_windows(image):
                grid = TileGrid.from_image(image._replace(centers=image.centers[indices]), crops)
                tile_requests = self._request_tiles(image, grid.list_locations())
                yield _BlockPlan(image, indices, tile_requests, grid)
        elif self._reads_bag_tiles:
            for indices in self.group_windows(image):
                requests = request_crops(_read_bag_tiles, indices, self.program)
                yield _BlockPlan(image, indices, requests)
        else:
            blocks = self._list_window_blocks(image)
            # A batch has one program, so all of an image's sheets come first.
            for block in sorted(blocks, key=lambda block: not (shared and block.is_shareable)):
                if shared and block.is_shareable:
                    requests = request_crops(_read_sheet, block, self._get_sheet_program(block))
                    yield _BlockPlan(
                        image, block.window_indices, requests, sheet_indices=block.positions
                    )
                else:
                    requests = request_crops(_read_windows, block, self.program)
                    yield _BlockPlan(image, block.window_indices, requests)

    def _request_tiles(
        self, image: PreparedImage, locations: Sequence[CropLocation]
    ) -> list[_Request]:
        crops, color_maps = self.pipeline.crops, self._get_color_maps(image)
        # This also creates the cached properties, before several worker threads need them.
        is_stored = self._traced and image.key and self._is_frozen and self._tile_store
        image_hashes = [hash_image(image, color_map) for color_map in color_maps if is_stored]

        def read_inputs(location: CropLocation) -> list[Inputs]:
            assert image.nuclei is not None
            (tile,) = image.image.read_concentric_crops(
                location, crops.fields_of_view, crops.size, sharp=True
            )
            is_glass = image.is_slide and nuclei.is_glass(tile, image.nuclei)
            return [] if is_glass else [(tile, image.nuclei, color_maps)]

        def request_tile(location: CropLocation) -> _Request:
            tile = (location.x, location.y, crops.fields_of_view)
            keys = tuple(compute_short_hash((image_hash, tile)) for image_hash in image_hashes)
            return _Request(
                self.program, image, functools.partial(read_inputs, location), keys, location
            )

        return list(map(request_tile, locations))

    def _pool_block(self, plan: _BlockPlan) -> EncodedBlock:
        outputs = plan.collect_outputs()
        folds = list(zip(self.distinct_indices, self.weights, strict=True))
        if plan.grid:
            pooled = []
            for index in range(len(self.distinct_weights)):
                weightings = {weights.weighting for i, weights in folds if i == index}
                maps = [output[index] for output in outputs]
                pooled.append(pool_maps(self.pipeline, plan.grid, maps, self.channels, weightings))
            features = [pooled[index][weights.weighting] for index, weights in folds]
        else:
            is_sheet = plan.sheet_indices is not None
            values = outputs[0][:, plan.sheet_indices] if is_sheet else np.stack(outputs, axis=1)
            distinct = [Features(rows, plan.image.centers[plan.window_indices]) for rows in values]
            features = [distinct[index] for index in self.distinct_indices]
        return EncodedBlock(plan.image, plan.window_indices, features)

    def _get_color_maps(self, image: PreparedImage) -> np.ndarray:
        """Return [distinct weights, 5, 3]."""
        return np.stack([get_color_map(image.stain, w.reference) for w in self.distinct_weights])

    def _list_window_blocks(self, image: PreparedImage) -> list[Block]:
        size, factor = image.image.image_size, image.image.downsample_factor
        return self.pipeline.crops.split_into_blocks(image.centers, size, factor)

    @property
    def _reads_bag_tiles(self) -> bool:
        """A fine-tuned encoder's bags are ordinary crops, as they are in its training."""
        return self.pipeline.crops.is_bag and self._is_frozen

    @functools.cached_property
    def program(self) -> BatchedProgram:
        """The program for one window's crops, or for one dense tile."""
        return create_program(self.pipeline, self._precision, self._variables)

    def _get_sheet_program(self, block: Block) -> BatchedProgram:
        if block.shape not in self._sheet_programs:
            program = create_sheet_program(self.pipeline, self._precision, self._variables, block)
            self._sheet_programs[block.shape] = program
        return self._sheet_programs[block.shape]

    @functools.cached_property
    def _variables(self) -> list[Variables]:
        model = self.pipeline.model
        return [prepare_variables(model, weights.variables) for weights in self.distinct_weights]

    @functools.cached_property
    def _traced(self) -> TracedProgram:
        return trace_model(self.pipeline, self.weights[0].variables)

    @property
    def channels(self) -> Channels:
        """The sections of a dense map."""
        features, style = (output.shape[-1] for output in self._traced.output_shapes)
        end = features + style
        statistics = slice(end, end + len(nuclei.CellStatistics._fields))
        return Channels(slice(0, features), slice(features, end), statistics)

    @functools.cached_property
    def code_hash(self) -> str:
        """Identifies the computation, whatever its weights and precision."""
        return hash_computation(self.pipeline, self._traced)

    @functools.cached_property
    def _store_name(self) -> str:
        weights_hash = hash_variables(select_encoding_variables(self.weights[0].variables))
        return compute_short_hash((self.code_hash, weights_hash, self._precision.bfloat16))

    @functools.cached_property
    def _tile_store(self) -> FeatureStore:
        return FeatureStore(self._store_name, is_optional=True)

    @functools.cached_property
    def _image_store(self) -> FeatureStore:
        return FeatureStore(self._store_name, is_optional=False)


def _join_blocks(blocks: Sequence[EncodedBlock]) -> list[Features]:
    """Join all the blocks of one input, in the order of its centers."""
    if isinstance(blocks[0].input, FeatureInput):
        return blocks[0].features
    positions = [block.window_indices for block in blocks]

    def join_arrays(*arrays: np.ndarray) -> np.ndarray:
        joined = np.empty((sum(map(len, arrays)), *arrays[0].shape[1:]), arrays[0].dtype)
        for indices, array in zip(positions, arrays, strict=True):
            joined[indices] = array
        return joined

    return jax.tree.map(join_arrays, *(block.features for block in blocks))


def _read_windows(image: PreparedImage, crops: CropGeometry, block: Block) -> np.ndarray:
    """Return uint8 [windows, scales, size, size, 3]."""
    locations = [CropLocation(*center) for center in image.centers[block.window_indices].tolist()]
    return image.image.read_crops(locations, crops.fields_of_view, crops.size, bounds=block.corners)


def _read_sheet(image: PreparedImage, crops: CropGeometry, block: Block) -> np.ndarray:
    """Return one crop, uint8 [1, 1, height, width, 3], that contains all windows of `block`."""
    field_of_view, shape = crops.fields_of_view[0], crops.get_sheet_size(block)
    return image.image.read_sheet(block.corners, field_of_view, crops.size, shape)[None, None]


def _read_bag_tiles(
    image: PreparedImage, crops: CropGeometry, indices: np.ndarray
) -> list[np.ndarray]:
    """Return uint8 [scales, size, size, 3] for each tile. One scale is not copied."""
    centers = image.centers[indices]
    scales = [
        read_tiles(image.image, centers, fov, crops.size, crops.has_exact_tiles)
        for fov in crops.fields_of_view
    ]
    return [
        np.stack(tile) if len(tile) > 1 else tile[0][None] for tile in zip(*scales, strict=True)
    ]
