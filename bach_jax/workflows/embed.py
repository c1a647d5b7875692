"""`bach-jax embed`: writes a file of tile features for each slide or ROI."""

import collections
import contextlib
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
from jax import Array
from ml_collections import ConfigDict
from PIL import Image

from bach_jax.config.loading import resolve_settings
from bach_jax.core import progress
from bach_jax.core.errors import InputError
from bach_jax.core.prefetch import get_cpu_count, prefetch_map
from bach_jax.features.bags import Bag
from bach_jax.features.recipe import create_recipe, describe_weights
from bach_jax.images.hashing import Fingerprint
from bach_jax.images.scale import (
    Scale,
    check_user_mpp_is_used,
    describe_scales,
    get_name_and_header,
    read_header,
)
from bach_jax.images.tile_quality import (
    ARTIFACT_LIMITS,
    ScoredTiles,
    count_artifacts,
    describe_counts,
)
from bach_jax.images.tissue_mask import NoTissueError, TissueMask
from bach_jax.images.tissue_options import TissueOptions
from bach_jax.io.image_files import ImageFile, ImageLike, is_feature_file
from bach_jax.io.mask_files import exclude_masks
from bach_jax.io.mask_thumbnails import TileCounts
from bach_jax.reports.tissue_thumbnail import draw_tissue
from bach_jax.workflows.embed_settings import EmbedOptions
from bach_jax.workflows.embedder import Embedder, TiledImage
from bach_jax.workflows.feature_directory import (
    FeatureDirectory,
    MixedFeaturesError,
    SourceIdentity,
)
from bach_jax.workflows.inputs import InputFile, Inputs, assign_output_paths, find_inputs
from bach_jax.workflows.shards import Shard, select_shard

__all__ = ["EmbedOptions", "embed_files", "embed_images"]

_log = logging.getLogger(__name__)
_PREFETCH_THREADS = min(get_cpu_count(), 8)  # each holds a slide's overview, about 100 MB


class _Job(NamedTuple):
    file: InputFile
    output_path: Path
    scale: Scale
    source: SourceIdentity
    is_finished: bool


def embed_images(
    inputs: ImageLike | Sequence[ImageLike], config: ConfigDict, options: EmbedOptions
) -> Bag | list[Bag]:
    """Return a bag for one image, and a list for a list or an array [batch, h, w, 3]."""
    if isinstance(inputs, np.ndarray | Array) and inputs.ndim == 4:
        inputs = list(np.asarray(inputs))
    is_batch = isinstance(inputs, list | tuple)
    images = cast("Sequence[ImageLike]", inputs if is_batch else [inputs])
    embedder = Embedder(config, options)
    paths = [Path(image).expanduser() for image in images if isinstance(image, str | os.PathLike)]
    embedder.tissue_options.check_slides(paths)

    def tile_input(image: ImageLike) -> TiledImage:
        name, header = get_name_and_header(image)
        mpp = embedder.resolve_scale(name, header).mpp
        assert mpp
        if header.is_slide and isinstance(image, str | os.PathLike):
            return embedder.tile_slide(Path(image).expanduser(), mpp)
        return embedder.tile_roi(name, image, mpp)

    bags = []
    for image in embedder.encode_images(prefetch_map(tile_input, images, _PREFETCH_THREADS)):
        if image.error:
            raise image.error
        if image.is_finished:
            bags.append(image.bag)
    return bags if is_batch else bags[0]


def embed_files(
    paths: Sequence[Path],
    config: ConfigDict,
    output_directory: Path,
    options: EmbedOptions,
    shard: Shard | None = None,
) -> list[Path]:
    """Return the feature files of this job's shard, including those that already existed."""
    all_inputs = find_inputs(paths, output_directory, "embed")
    tissue_options = TissueOptions.from_settings(resolve_settings(config))
    not_masks = set(exclude_masks([file.path for file in all_inputs.items], tissue_options.masks))
    all_inputs.items = [file for file in all_inputs.items if file.path in not_masks]
    tissue_options.check_slides(file.path for file in all_inputs.items)
    output_paths = assign_output_paths(all_inputs.items, output_directory, ".h5")
    # If each task of a SLURM array names one slide, the inputs are already sharded.
    use_slurm = len(paths) != 1 or paths[0].is_dir()
    inputs = Inputs(select_shard(all_inputs.items, shard, use_slurm), all_inputs.errors)
    if inputs.items:
        embedder = Embedder(config, options)
        recipe = create_recipe(
            embedder.settings, embedder.weights, embedder.tile_mpp, options.precision
        )
        directory = FeatureDirectory(output_directory, recipe, embedder.encoder.code_hash)
        jobs = _plan_jobs(inputs, output_paths, embedder, directory)
        if len(inputs.items) == len(all_inputs.items):  # otherwise another shard may use --mpp
            check_user_mpp_is_used(options.mpp, [job.scale for job in jobs])
        if jobs:
            _log_plan(jobs, embedder, directory)
        _run_jobs([job for job in jobs if not job.is_finished], embedder, directory, inputs)
        with inputs.errors:
            if page := directory.write_quality_page():
                _log.info("Check the tissue masks in %s", page)
    inputs.raise_errors()
    return [output_paths[file] for file in inputs.items]


def _plan_jobs(
    inputs: Inputs[InputFile],
    output_paths: dict[InputFile, Path],
    embedder: Embedder,
    directory: FeatureDirectory,
) -> list[_Job]:
    """Resolve each input's scale, and find those whose features are up to date."""

    def create_job(file: InputFile) -> _Job:
        if not file.path.exists():
            raise InputError(f"{file.path} does not exist. Check the path.")
        if is_feature_file(file.path):
            raise InputError(f"{file.path} holds features already. Give its slide.")
        header = read_header(ImageFile(file.path))
        scale = embedder.resolve_scale(str(file.path), header, is_named=not file.is_from_directory)
        assert scale.mpp
        source = SourceIdentity.from_path(
            file.path, header.is_slide, scale.mpp, embedder.tissue_options
        )
        is_finished = directory.is_finished(output_paths[file], source)
        return _Job(file, output_paths[file], scale, source, is_finished)

    jobs = list(inputs.read("Checking", create_job))
    inputs.succeeded = [job.file for job in jobs if job.is_finished]
    return jobs


def _log_plan(jobs: Sequence[_Job], embedder: Embedder, directory: FeatureDirectory) -> None:
    size, mpp, stride = embedder.crops.window, embedder.tile_mpp, embedder.crops.stride
    spacing = "" if stride == size else f", every {stride} px"
    tiles = f"{size} px at {mpp:.3g} µm/px ({size * mpp:.0f} µm){spacing}"
    _log.info("Encoder: %s, on tiles of %s.", embedder.name, tiles)
    _log.info("Scale: %s.", describe_scales([job.scale for job in jobs]))
    if finished_count := sum(job.is_finished for job in jobs):
        _log.info("Already finished: %d of %d.", finished_count, len(jobs))
    if directory.outdated_paths:
        _log.warning(
            "Another version of the code wrote %d of the finished files, such as %s. Delete them "
            "if you have changed how features are computed.",
            len(directory.outdated_paths),
            directory.outdated_paths[0],
        )


def _run_jobs(
    jobs: Sequence[_Job], embedder: Embedder, directory: FeatureDirectory, inputs: Inputs[InputFile]
) -> None:
    weight_attributes = describe_weights(embedder.weights) if jobs else {}
    pending = collections.deque[tuple[_Job, dict[str, str]]]()  # with the file's attributes
    thumbnails: dict[Path, Image.Image] = {}  # of the pending slides
    excluded_counts = collections.Counter[str]()

    def tile_input(job: _Job) -> tuple[TiledImage, dict[str, str]] | InputError:
        def write_mask(mask: TissueMask, tiles: ScoredTiles, tile_size: float) -> None:
            thumbnail = draw_tissue(mask, tiles, tile_size)
            directory.write_mask(job.output_path, thumbnail, _count_tiles(tiles))
            if tiles.is_kept.any():
                thumbnails[job.output_path] = thumbnail

        path, mpp = job.file.path, job.scale.mpp
        assert mpp
        try:
            attributes = {"source_full_hash": job.source.compute_full_hash(), **weight_attributes}
            if job.source.is_slide:
                image = embedder.tile_slide(path, mpp, write_mask)
            else:
                image = embedder.tile_roi(str(path), path, mpp)
        except InputError as error:
            return error
        fingerprint = Fingerprint.from_pixels(image.prepared.image.pixels)
        return image, attributes | fingerprint.to_metadata()

    def write_outputs(job: _Job, image: TiledImage, attributes: dict[str, str]) -> None:
        if tiles := image.tiles:
            thumbnail, attributes = (
                thumbnails.pop(job.output_path),
                attributes | _describe_quality(tiles),
            )
            excluded_counts.update(count_artifacts(tiles.exclusions))
            if "damaged" in tiles.exclusions:
                directory.write_mask(job.output_path, thumbnail, _count_tiles(tiles))
        directory.write_bag(job.output_path, image.bag, job.source, attributes)

    def iterate_images() -> Iterator[TiledImage]:
        results = prefetch_map(tile_input, jobs, _PREFETCH_THREADS)
        for job, result in zip(jobs, results, strict=True):
            if isinstance(result, InputError):
                inputs.errors.append(str(result))
                if isinstance(result, NoTissueError):  # so that the page shows this slide
                    thumbnail = Image.fromarray(result.thumbnail)
                    with contextlib.suppress(InputError):
                        directory.write_mask(job.output_path, thumbnail, TileCounts(0, 0, {}))
            else:
                pending.append((job, result[1]))
                yield result[0]

    earlier_error_count, file_count, tile_count = len(inputs.errors), 0, 0
    with progress.track_task("Embedding", len(jobs)) as update:
        for image in embedder.encode_images(iterate_images()):
            job, attributes = pending.popleft() if image.is_finished else pending[0]
            try:
                if image.error:
                    raise image.error
                if image.is_finished:
                    write_outputs(job, image, attributes)
                    inputs.succeeded.append(job.file)
                    file_count, tile_count = file_count + 1, tile_count + len(image.bag.coords)
            except MixedFeaturesError:
                raise
            except InputError as error:
                inputs.errors.append(str(error))
            status = (
                f"{job.file.path.name}: {image.encoded_count}/{len(image.prepared.centers)} tiles"
            )
            update(file_count + len(inputs.errors) - earlier_error_count, status)
    if file_count:
        summary = f"{file_count} of {len(jobs)} files, with {tile_count:,} tiles"
        _log.info("Wrote %s, to %s", summary, directory.path)
    if file_count > 1 and excluded_counts.total():
        _log.info("Tiles left out of those files: %s.", describe_counts(excluded_counts))


def _count_tiles(tiles: ScoredTiles) -> TileCounts:
    artifacts = np.where(tiles.is_kept, tiles.scores.find_artifacts(), tiles.exclusions)
    return TileCounts(len(artifacts), int(tiles.is_kept.sum()), count_artifacts(artifacts))


def _describe_quality(tiles: ScoredTiles) -> dict[str, str]:
    """Return the file attributes that `usable_tiles` reads."""
    kept = tiles.scores.select(tiles.is_kept)
    return {
        "blurred_fraction": f"{tiles.scores.compute_blurred_fraction():.4f}",
        "kept_artifacts": ",".join(x for x in ARTIFACT_LIMITS if x in kept.find_artifacts([x])),
    }
