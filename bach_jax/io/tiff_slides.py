"""Sorts the pages of a TIFF slide into scenes, focal planes and pyramid levels."""

import dataclasses
import logging
import math
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from tifffile import PHOTOMETRIC

from bach_jax.core.errors import InputError
from bach_jax.io import image_files, ome, pixel_spacing
from bach_jax.io.pixel_spacing import PixelSpacing, get_plausible_mpp
from bach_jax.io.pyramid import (
    MIN_SIMILARITY,
    Pyramid,
    find_detailed_box,
    find_sharpest,
    read_probe,
)
from bach_jax.io.tiff_files import is_associated_image, is_reduced_size, open_tiff
from bach_jax.io.tiff_levels import TiffLevel

_log = logging.getLogger(__name__)

_COLOR_MODES = (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR)
_MIN_BRIGHT_FIELD_MEDIAN = 60  # in gray levels; a fluorescence image is mostly black
_MIN_OVERVIEW_FACTOR = 3.9  # an image that is this much coarser than the scan is an overview


@dataclasses.dataclass
class _Scene:
    name: str
    planes: list[Pyramid]
    spacing: PixelSpacing | None

    @property
    def area(self) -> int:
        return math.prod(self.planes[0].image_size)


def open_tiff_scenes(path: Path) -> tuple[dict[str, Pyramid], PixelSpacing | None]:
    """Return the scenes by name, each at its sharpest focal plane, and their µm/px."""
    tiff = open_tiff(path)
    scenes = _list_ome_scenes(path, tiff) or _list_page_scenes(path, tiff)
    # An overview can have more pixels than a small scan.
    main = max(scenes, key=lambda scene: (bool(get_plausible_mpp(scene.spacing)), scene.area))
    finest = min(scenes, key=lambda scene: get_plausible_mpp(scene.spacing) or math.inf)
    main = finest if _is_overview(main, finest) else main
    pyramids: dict[str, Pyramid] = {}
    for scene in scenes:
        if scene is main or _is_scan(path, scene, main):
            name = f"{scene.name} ({len(pyramids) + 1})" if scene.name in pyramids else scene.name
            pyramids[name] = _select_plane(path, scene.planes)
    return pyramids, main.spacing


def _is_overview(scene: _Scene, main: _Scene) -> bool:
    mpp, main_mpp = get_plausible_mpp(scene.spacing), get_plausible_mpp(main.spacing)
    return bool(mpp and main_mpp and mpp >= max(_MIN_OVERVIEW_FACTOR * main_mpp, 1.5))


def _is_scan(path: Path, scene: _Scene, main: _Scene) -> bool:
    """Whether `scene` is read beside `main`. Raise if it is a scan at another or unknown scale."""
    mpp, main_mpp = get_plausible_mpp(scene.spacing), get_plausible_mpp(main.spacing)
    if math.isclose(mpp or 0, main_mpp or 0, rel_tol=0.01):
        return True
    if _is_overview(scene, main) or (not mpp and scene.area < main.area / 4):
        message = "%s: %s is not read. Its scale is that of a label or an overview."
        _log.warning(message, path, scene.name)
        return False
    scale = f"at {mpp:g} µm/px" if mpp else "that states no µm/px"
    raise InputError(
        f"{path} has {main.name} at {main_mpp:g} µm/px, and {scene.name} {scale}. One slide has "
        "one scale. Export each scene to its own file, as with QuPath or `bfconvert -series`."
    )


def _select_plane(path: Path, planes: list[Pyramid]) -> Pyramid:
    if len(planes) == 1:
        return planes[0]
    index = find_sharpest([plane.stored_levels[0] for plane in planes])
    message = "%s has %d focal planes. Only the sharpest is read, which is number %d."
    _log.warning(message, path, len(planes), index + 1)
    return planes[index]


def _list_page_scenes(path: Path, tiff: tifffile.TiffFile) -> list[_Scene]:
    """Most files do not say which page is what, so sizes and then pixels decide."""
    pages = [page.aspage() for page in tiff.pages]
    pages = [page for page in pages if not is_associated_image(page.description)] or pages
    pages.sort(key=lambda page: -page.imagewidth * page.imagelength)
    _check_is_color(path, base := pages[0])
    if not base.is_tiled:
        raise InputError(
            f"{path} is stored in strips, and a slide is read in tiles. "
            f"Convert it to a tiled TIFF, as with `{image_files.TILED_TIFF_COMMAND}`."
        )
    # These formats flag no page as reduced.
    has_one_pyramid = pixel_spacing.has_aperio_spacing(base) or tiff.is_svs or tiff.is_qpi

    scenes: dict[int, _Scene] = {}  # by page number
    for page in (x for x in pages if x is base or (x.is_tiled and _is_color(x) and not x.is_mask)):
        level, spacing = TiffLevel([page]), pixel_spacing.read_page_spacing(tiff, page)
        is_reduced = page.is_reduced or (has_one_pyramid and is_reduced_size(page, base))
        is_trusted = page is not base and (is_reduced or "OffsetZ" in page.description)
        if not _attach(list(scenes.values()), level, spacing, is_trusted) and not is_trusted:
            pyramid, number = Pyramid(level), page.index + 1
            subpages = [subpage.aspage() for subpage in page.pages or ()]
            _append_levels(pyramid, [[x] for x in subpages if _is_color(x) and not x.is_mask])
            scenes[number] = _Scene(f"page {number}", [pyramid], spacing)
    return [scenes[number] for number in sorted(scenes)]


def _attach(
    scenes: list[_Scene], level: TiffLevel, spacing: PixelSpacing | None, is_trusted: bool
) -> bool:
    """Add `level` to the scene that it shows, as a level or a focal plane, if there is one.

    If `is_trusted`, the file says that it is no new scene.
    """
    options: list[tuple[_Scene, Pyramid, float]] = []
    for scene in scenes:
        if level.size == scene.planes[0].image_size:
            options.append((scene, scene.planes[0], 1))
            continue
        stated_factor = spacing.x / scene.spacing.x if spacing and scene.spacing else None
        # Levels of one size are in the order of their planes.
        plane = min(scene.planes, key=lambda plane: len(plane.stored_levels))
        if factor := plane.find_factor(level, stated_factor):
            options.append((scene, plane, factor))
    if not (is_trusted and len(scenes) == 1):
        scores = [plane.measure_similarity(level, factor) for _, plane, factor in options]
        options = [options[np.argmax(scores)]] if max(scores, default=0) >= MIN_SIMILARITY else []
    for scene, plane, factor in options:
        if factor == 1:
            scene.planes.append(Pyramid(level))
        else:
            plane.append_level(level, factor)
    return bool(options) or any(_is_preview(level, scene.planes[0]) for scene in scenes)


def _is_preview(level: TiffLevel, pyramid: Pyramid) -> bool:
    """Whether `level` shows `pyramid`, such as a thumbnail of the same size as its last level."""
    factor = pyramid.image_size[0] / level.size[0]
    return factor > 1 and pyramid.measure_similarity(level, factor) >= MIN_SIMILARITY


def _append_levels(pyramid: Pyramid, levels: list[list[Any]]) -> None:
    """`levels` has the pages of each level that the file declares for `pyramid`."""
    base = pyramid.stored_levels[0]
    assert isinstance(base, TiffLevel)
    resolution = base.keyframe.resolution[0]
    for pages in sorted(levels, key=lambda pages: -pages[0].keyframe.size):
        level, level_resolution = TiffLevel(pages), pages[0].keyframe.resolution[0]
        stated_factor = resolution / level_resolution if level_resolution else None
        if factor := pyramid.find_factor(level, stated_factor):
            pyramid.append_level(level, factor)


def _list_ome_scenes(path: Path, tiff: tifffile.TiffFile) -> list[_Scene]:
    if not tiff.ome_metadata or tiff.series[0].kind != "ome":
        return []
    images = ome.list_images(tiff.ome_metadata)
    if len(images) != len(tiff.series):
        raise ValueError("its pages do not match the images in its OME header")
    order = sorted(range(len(images)), key=lambda index: -tiff.series[index].keyframe.size)
    scenes: dict[int, _Scene] = {}
    for index in [i for i in order if not is_associated_image(images[i].name)] or order:
        planes = _open_ome_planes(path, tiff.series[index], images[index])
        base, spacing = planes[0].stored_levels[0], pixel_spacing.read_tiff_spacing(tiff, index)
        assert isinstance(base, TiffLevel)
        # Bio-Formats may write each level of a pyramid as an image of its own.
        if len(planes) > 1 or not _attach(list(scenes.values()), base, spacing, is_trusted=False):
            name = repr(images[index].name) if images[index].name else f"image {index + 1}"
            scenes[index] = _Scene(name, planes, spacing)
    return [scenes[index] for index in sorted(scenes)]


def _open_ome_planes(
    path: Path, series: tifffile.TiffPageSeries, image: ome.OmeImage
) -> list[Pyramid]:
    keyframe = series.keyframe
    sizes = dict(zip(series.axes, series.shape, strict=True))
    page_axes = [axis for axis in sizes if axis not in "YXS"]
    shape = [sizes[axis] for axis in page_axes]
    channel_count = sizes.get("C", 1)
    has_channel_pages = channel_count == 3 and keyframe.samplesperpixel == 1
    if image.is_fluorescence and not _is_color(keyframe):
        raise image_files.create_fluorescence_error(path)
    _check_is_color(path, keyframe, channel_count)
    if set(page_axes) - set("CZ") or not (has_channel_pages or channel_count == 1):
        raise InputError(
            f"{path} is not one 8-bit RGB image: it has the axes {series.axes}, such as time "
            "points. Export one bright-field plane as RGB."
        )
    if any(page is None for page in series):
        raise EOFError("it lacks some of the pages in its OME header")

    indices = np.arange(math.prod(shape)).reshape(shape)
    indices = np.moveaxis(indices, page_axes.index("C"), -1) if has_channel_pages else indices
    indices = indices.reshape(-1, channel_count)  # [planes, channels]
    if has_channel_pages and image.rgb_order:
        indices = indices[:, image.rgb_order]
    planes = []
    for channels in indices.tolist():
        levels: list[list[Any]] = [[level[i] for i in channels] for level in series.levels]
        planes.append(Pyramid(base := TiffLevel(levels[0])))
        _append_levels(planes[-1], [pages for pages in levels[1:] if all(pages)])
    if has_channel_pages and _is_dark(base):
        raise image_files.create_fluorescence_error(path)
    return planes


def _is_dark(level: TiffLevel) -> bool:
    return bool(np.median(read_probe(level, find_detailed_box(level))) < _MIN_BRIGHT_FIELD_MEDIAN)


def _is_color(page: tifffile.TiffPage) -> bool:
    # Some converters tag interleaved RGB as gray with two extra samples.
    is_rgb = page.samplesperpixel in (3, 4) and page.photometric in _COLOR_MODES
    is_untagged = page.shaped[-1] == 3 and page.photometric == PHOTOMETRIC.MINISBLACK
    return is_rgb or is_untagged or page.photometric == PHOTOMETRIC.PALETTE


def _check_is_color(path: Path, page: tifffile.TiffPage, page_count: int = 1) -> None:
    """`page_count` pages like `page` hold the channels."""
    is_gray = page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
    is_color = _is_color(page) or page_count * page.samplesperpixel == 3
    if is_gray and not is_color:
        raise image_files.create_fluorescence_error(path)
    if not is_color or page.dtype not in (np.uint8, np.uint16):
        raise InputError(
            f"{path} is not one 8-bit RGB image: it has {page.dtype} values in the color mode "
            f"{PHOTOMETRIC(page.photometric).name}. Export one bright-field plane as RGB."
        )
