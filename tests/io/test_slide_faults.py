"""Files that a reader can misread in silence: several scenes, shared headers, damaged tiles."""

import cv2
import imagecodecs
import numpy as np
import openslide
import pydicom
import pytest
import tifffile
from PIL import Image
from support import slides

from bach_jax.core.errors import InputError
from bach_jax.core.prefetch import prefetch_map
from bach_jax.images.scale import get_name_and_header
from bach_jax.images.slide import Slide
from bach_jax.io import dicom_files, slide_files, tiff_levels
from bach_jax.io.image_files import load_pixels
from bach_jax.io.listing import list_directory
from bach_jax.io.slide_files import Box, open_slide

FIRST, SECOND = (slides.draw_tissue("nests_smooth", seed) for seed in range(2))
TILED = {"tile": (128, 128), "photometric": "rgb"}
PLAIN = {**TILED, "metadata": None, "resolution": (2e4, 2e4), "resolutionunit": "CENTIMETER"}


def read_level(path, factor=1):
    file = open_slide(path)
    size = (int(length / factor) for length in file.image_size)
    return slide_files.read_region(path, file.downsamples.index(factor), Box(0, 0, *size))


def reduce(pixels, factor):
    return np.asarray(Image.fromarray(pixels).reduce(factor))


def write_ome_images(path, images, **options):
    """`images` are (name, pixels, µm/px)."""
    with tifffile.TiffWriter(path, ome=True) as tiff:
        for name, pixels, mpp in images:
            scale = {"PhysicalSizeX": mpp, "PhysicalSizeY": mpp} if mpp else {}
            tiff.write(pixels, metadata={"Name": name, **scale}, **TILED | options)
    return path


@pytest.mark.parametrize("tile", [None, (128, 128)])
@pytest.mark.parametrize("variant", ["own_uuid", "one_uuid", "no_uuid", "renamed", "planes"])
def test_file_with_a_shared_ome_header_gives_its_own_pixels_and_scale(tmp_path, tile, variant):
    def format_image(indices, mpp):
        planes = "".join(
            f'<TiffData FirstZ="{z}" IFD="0" PlaneCount="1">'
            f'<UUID FileName="{index}.ome.tif">urn:uuid:{index}</UUID></TiffData>'
            for z, index in enumerate(indices)
        )
        return (
            '<Image><Pixels DimensionOrder="XYCZT" Type="uint8" SizeX="512" SizeY="384" SizeC="3" '
            f'SizeZ="{len(indices)}" SizeT="1" PhysicalSizeX="{mpp}" PhysicalSizeY="{mpp}">'
            f'<Channel SamplesPerPixel="3"/>{planes}</Pixels></Image>'
        )

    mpps, images = (0.5, 0.25), format_image([0], 0.5) + format_image([1], 0.25)
    if variant == "planes":
        mpps, images = (0.5, 0.5), format_image([0, 1], 0.5)
    paths = [tmp_path / f"{'new' * (variant == 'renamed')}{index}.ome.tif" for index in range(2)]
    for index, pixels in enumerate((FIRST, SECOND)):
        uuid = "" if variant == "no_uuid" else f'UUID="urn:uuid:{index * (variant != "one_uuid")}"'
        header = f'<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" {uuid}>'
        options = {"description": f"{header}{images}</OME>", "tile": tile, "metadata": None}
        tifffile.imwrite(paths[index], pixels, **options)
    for path, pixels, mpp in zip(paths, (FIRST, SECOND), mpps, strict=True):
        np.testing.assert_array_equal(read_level(path) if tile else load_pixels(path), pixels)
        assert get_name_and_header(path)[1].mpp == mpp


@pytest.mark.parametrize("container", ["ome", "pages"])
@pytest.mark.parametrize("shape", [(384, 512), (192, 256), (300, 200)])
def test_every_scene_is_read(tmp_path, container, shape, caplog):
    """A scene of half the size could be a level, and one of the same size a focal plane."""
    second, label = SECOND[: shape[0], : shape[1]], FIRST[:200, :100]
    images = [("left", FIRST, 0.5), *[("", reduce(FIRST, 4), 0.5)] * 2, ("right", second, 0.5)]
    images.append(("label image", label, 0.5))
    if container == "ome":
        path = write_ome_images(tmp_path / "a.ome.tif", images)
    else:
        with tifffile.TiffWriter(path := tmp_path / "a.tif") as tiff:
            for name, pixels, _ in images:
                tiff.write(pixels, description=name, **PLAIN)
    expected = np.full((384, 512 + shape[1], 3), 255, np.uint8)
    expected[:, :512], expected[: shape[0], 512:] = FIRST, second
    np.testing.assert_array_equal(read_level(path), expected)
    np.testing.assert_allclose(read_level(path, 4), reduce(expected, 4), atol=1)
    assert "has 2 scenes" in caplog.text
    with pytest.raises(InputError, match="could belong to any of them"):
        slide_files.check_single_scene(path)


def test_aperio_description_does_not_hide_a_scene(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "a.svs") as tiff:
        for level in (reduce(pixels, factor) for pixels in (FIRST, SECOND) for factor in (1, 2)):
            tiff.write(level, description="Aperio Image Library\n|MPP = 0.5", **PLAIN)
    assert open_slide(path).stored_downsamples == [1, 2]
    np.testing.assert_array_equal(read_level(path, 2), reduce(np.hstack([FIRST, SECOND]), 2))


def test_scene_that_cannot_be_read_is_named(tmp_path, caplog):
    images = [("20x", FIRST, 0.5), ("40x", SECOND, 0.25)]
    with pytest.raises(InputError, match=r"'20x' at 0\.5 µm/px, and '40x' at 0\.25"):
        open_slide(write_ome_images(tmp_path / "a.ome.tif", images))
    with pytest.raises(InputError, match="'40x' would not be read"):
        load_pixels(write_ome_images(tmp_path / "b.ome.tif", images, tile=None))
    images = [("map", FIRST, 8), ("scan", SECOND[:256], 0.5), ("photo", FIRST[:99, :80], None)]
    path = write_ome_images(tmp_path / "c.ome.tif", images)
    np.testing.assert_array_equal(read_level(path), SECOND[:256])
    assert "'map' is not read" in caplog.text
    assert "'photo' is not read" in caplog.text


@pytest.mark.parametrize("container", ["svs", "pages", "ome"])
def test_sharpest_focal_plane_is_read(tmp_path, container, caplog):
    planes = [cv2.GaussianBlur(FIRST, (0, 0), 4), FIRST, cv2.GaussianBlur(FIRST, (0, 0), 2)]
    path = tmp_path / "a.tif"
    if container == "ome":
        tifffile.imwrite(path, np.stack(planes), ome=True, metadata={"axes": "ZYXS"}, **TILED)
    else:
        description = "Aperio Image Library\n|MPP = 0.5" if container == "svs" else None
        with tifffile.TiffWriter(path) as tiff:
            for level in (reduce(plane, factor) for plane in planes for factor in (1, 2)):
                tiff.write(level, description=description, **PLAIN)
    np.testing.assert_array_equal(read_level(path), FIRST)
    np.testing.assert_array_equal(read_level(path, 2), reduce(FIRST, 2))
    assert "has 3 focal planes" in caplog.text


@pytest.mark.parametrize("kind", ["qptiff_strips", "qptiff_tiles", "dark", "named", "dicom"])
def test_fluorescence_is_named(tmp_path, kind):
    path, channels = tmp_path / "a.qptiff", np.moveaxis(FIRST, 2, 0)
    options = {"photometric": "minisblack", "tile": None if "strips" in kind else (128, 128)}
    if kind == "dicom":
        path = slides.write_dicom(tmp_path, FIRST, PhotometricInterpretation="MONOCHROME2")
    elif kind.startswith("qptiff"):
        tifffile.imwrite(path, channels, software="PerkinElmer-QPI", metadata=None, **options)
    else:
        names = {"Channel": {"Name": ["DAPI", "CD3", "CD8"]}} if kind == "named" else {}
        values = channels if names else (255 - channels) // 4
        tifffile.imwrite(path, values, ome=True, metadata={"axes": "CYX", **names}, **options)
    with pytest.raises(InputError, match="fluorescence") as raised:
        open_slide(path)
    assert "onvert" not in str(raised.value)


@pytest.mark.parametrize("kind", ["bgr", "12_bits", "16_bits", "alpha", "palette", "strips"])
def test_unusual_samples_give_the_same_colors(tmp_path, kind):
    path, expected = tmp_path / "a.btf", FIRST[:380, :500]
    if kind == "bgr":
        metadata = {"axes": "CYX", "Channel": {"Name": ["Blue", "Green", "Red"]}}
        options = {**TILED, "ome": True, "photometric": "minisblack", "metadata": metadata}
        tifffile.imwrite(path, np.moveaxis(expected, 2, 0)[::-1], **options)
    elif kind == "alpha":
        tifffile.imwrite(path, cv2.cvtColor(expected, cv2.COLOR_RGB2RGBA), **TILED)
    elif kind == "palette":
        image = Image.fromarray(expected).quantize()
        colormap, expected = np.reshape(image.getpalette(), (-1, 3)).T * 257, image.convert("RGB")
        tifffile.imwrite(path, np.asarray(image), tile=(128, 128), colormap=np.uint16(colormap))
    elif kind == "strips":
        tifffile.imwrite(path, expected, ome=True, rowsperstrip=7, compression="zlib")
    else:
        tifffile.imwrite(path, expected.astype(np.uint16) << int(kind[:2]) - 8, **TILED)
    np.testing.assert_array_equal(read_level(path), expected)
    np.testing.assert_array_equal(read_level(path, 2), reduce(np.asarray(expected), 2))


def damage_tiles(path, page_index, tile_indices, position=0.0):
    with tifffile.TiffFile(path) as tiff:
        page = tiff.pages[page_index]
        spans = [(page.dataoffsets[i], page.databytecounts[i]) for i in tile_indices]
    with path.open("r+b") as file:
        for offset, byte_count in spans:
            file.seek(offset + int(position * byte_count))
            file.write(bytes(byte_count // 4 if position else 2))


@pytest.mark.parametrize(
    ("reader", "codec", "position"),
    [("tiff", "jpeg", 0), ("tiff", "jpeg", 0.5), ("tiff", "zlib", 0.5), ("openslide", "jpeg", 0)],
)
def test_damaged_tile_is_white_and_recorded(tmp_path, reader, codec, position, caplog, monkeypatch):
    """Zeros inside JPEG data only make libjpeg warn, and most decoders then return wrong pixels."""
    if reader == "openslide":
        monkeypatch.setattr(slide_files, "_TIFFFILE_VENDORS", ())
    pixels, path = np.tile(FIRST, (2, 2, 1)), tmp_path / "a.svs"
    slides.write_svs(path, pixels, compression=codec, compressionargs=None)
    with openslide.OpenSlide(path) as file:
        expected = np.array(file.read_region((0, 0), 0, file.dimensions).convert("RGB"))
    damage_tiles(path, 0, [6], position)
    damage_tiles(path, 1, [0], position)
    expected[240:480, 240:480] = 255

    boxes = [Box(0, top, 1024, 96) for top in range(0, 768, 96)]
    rows = prefetch_map(lambda box: slide_files.read_region(path, 0, box), boxes, 4)
    np.testing.assert_array_equal(np.vstack(list(rows)), expected)
    errors = np.abs(read_level(path, 4)[:240, :240] - reduce(expected, 4)[:, :240].astype(int))
    assert errors.mean() < 1  # it is read from level 0
    assert open_slide(path).damaged_boxes == [(240, 240, 240, 240)]
    assert "a.svs has damaged tiles" in caplog.text
    centers = np.array([[208, 300], [209, 300], [500, 500], [600, 300]])
    is_damaged = Slide(path, FIRST, 0.5, 1).find_damaged(centers, 64)
    assert is_damaged.tolist() == [False, True, True, False]


def test_slide_with_many_damaged_tiles_is_refused(tmp_path):
    damage_tiles(path := slides.write_svs(tmp_path / "a.svs", FIRST), 0, range(3), 0.5)
    with pytest.raises(InputError, match=r"is damaged \(at least 3 of its 6 tiles"):
        read_level(path)


def test_adjacent_reads_decode_each_stored_tile_once(tmp_path, monkeypatch):
    options = {"compression": "jpeg", "compressionargs": None, "factors": (1,)}
    open_slide(path := slides.write_svs(tmp_path / "a.svs", np.tile(FIRST, (3, 3, 1)), **options))
    decoded, decode = [], tiff_levels.simplejpeg.decode_jpeg

    def count_and_decode(*arguments, **keywords):
        decoded.append(keywords["min_width"])
        return decode(*arguments, **keywords)

    monkeypatch.setattr(tiff_levels.simplejpeg, "decode_jpeg", count_and_decode)
    for row, column in np.ndindex(2, 3):
        slide_files.read_region(path, 1, Box(256 * column, 288 * row, 256, 288))
    assert decoded == [120] * 7 * 5


@pytest.mark.parametrize("ending", [b"\xff\xd9", b"", bytes(9) + b"\xff\xd9", b"\xff\xd9\0\0"])
def test_jpeg_tiles_may_be_cropped_at_the_edges_and_end_irregularly(tmp_path, ending):
    pixels = FIRST[:300, :200]
    tiles = [pixels[y : y + 128, x : x + 128].copy() for y in (0, 128, 256) for x in (0, 128)]
    encoded = (
        imagecodecs.jpeg8_encode(tile, level=100, subsampling="444")[:-2] + ending for tile in tiles
    )
    options = {"shape": pixels.shape, "dtype": np.uint8, "compression": "jpeg", **PLAIN}
    tifffile.imwrite(tmp_path / "a.tif", encoded, **options)
    for factor in (1, 2):
        np.testing.assert_allclose(
            read_level(tmp_path / "a.tif", factor), reduce(pixels, factor), atol=4
        )


def test_dicom_slides_with_one_series_are_kept_apart(tmp_path):
    series = {"SeriesInstanceUID": "2.25.1"}
    for name, pixels in {"a": FIRST, "b": SECOND}.items():
        slides.write_dicom(tmp_path / name, pixels, **series)
    assert list_directory(tmp_path).images == ["a/IM0000", "b/IM0000"]
    np.testing.assert_array_equal(read_level(tmp_path / "b/IM0000"), SECOND)
    for index, second in enumerate((SECOND, SECOND[:192, :256], SECOND[:256, :256])):
        slides.write_dicom(tmp_path / str(index), FIRST, factors=(1,), **series)
        path = slides.write_dicom(tmp_path / str(index), second, factors=(1,), **series)
        with pytest.raises(InputError, match="are different slides, scenes or focal planes"):
            open_slide(path)


def test_dicom_listing_reads_each_header_once_and_opens_no_slide(tmp_path, monkeypatch):
    for _ in range(5):
        slides.write_dicom(tmp_path, FIRST[:32, :32], 16)
    paths, read_header = [], dicom_files.read_header
    monkeypatch.setattr(dicom_files, "read_header", lambda x: paths.append(x) or read_header(x))
    monkeypatch.delattr(openslide, "OpenSlide")  # it reads the whole directory for each file
    assert list_directory(tmp_path).images == [f"IM{index:04}" for index in range(0, 10, 2)]
    assert sorted(paths) == sorted(tmp_path.iterdir())


def test_unreadable_dicom_files_get_their_true_cause(tmp_path, caplog):
    slides.write_dicom(tmp_path, FIRST, factors=(1,))
    annotation_class = pydicom.uid.MicroscopyBulkSimpleAnnotationsStorage
    tags = {"SOPClassUID": annotation_class, "Modality": "ANN"}
    path = slides.write_dicom(tmp_path, FIRST, factors=(1,), **tags).rename(tmp_path / "b.dcm")
    assert list_directory(tmp_path) == (["IM0000"], [])
    assert "DICOM annotations, which are not read" in caplog.text
    with pytest.raises(InputError, match="holds DICOM annotations"):
        open_slide(path)
    with pytest.raises(InputError, match=r"has no ImageType.* Convert"):
        open_slide(slides.write_dicom(tmp_path / "bare", FIRST, ImageType=None))


@pytest.mark.parametrize(
    ("original", "conversion"),
    [("a.vsi", "a.ome.tif"), ("a.1.czi", "a.1.tiff"), ("a.VSI", "a.vsi - 20x_01.ome.tif")],
)
def test_conversion_replaces_its_unreadable_original(tmp_path, original, conversion):
    slides.write_ome(tmp_path / conversion, FIRST)
    for name in (original, "other.vsi"):
        Image.fromarray(FIRST).save(tmp_path / name, "JPEG")
    assert list_directory(tmp_path).images == [conversion, "other.vsi"]
