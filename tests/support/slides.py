"""Writes small slides and annotation files in the real formats."""

import functools
import json

import cv2
import numpy as np
import tifffile

from bach_jax.cohorts import synthetic

GLASS = (243, 241, 244)


@functools.cache
def draw_tissue(label, seed=0):
    """Return uint8 [384, 512, 3]."""
    return synthetic.draw(label, np.random.default_rng([seed, synthetic.CLASSES.index(label)]))


def draw_section(labels=("cords_smooth", "nests_speckled"), seed=0):
    """Return uint8 [1024, 1536, 3] of glass, with tissue in each of TISSUE_BOXES."""
    pixels = np.full((1024, 1536, 3), GLASS, np.uint8)
    for (x, y, width, height), label in zip(TISSUE_BOXES, labels, strict=False):
        pixels[y : y + height, x : x + width] = draw_tissue(label, seed)
    return pixels


TISSUE_BOXES = [(128, 128, 512, 384), (896, 512, 512, 384)]


def get_corners(x, y, width, height):
    return [(x, y), (x + width, y), (x + width, y + height), (x, y + height)]


def _create_levels(pixels, factors):
    height, width = pixels.shape[:2]
    return [
        cv2.resize(pixels, (width // f, height // f), interpolation=cv2.INTER_AREA) for f in factors
    ]


def write_svs(path, pixels, mpp="0.5", factors=(1, 4), **options):
    options = {"compression": "zlib", "compressionargs": {"level": 1}, **options}
    description = "Aperio Image Library v12\r\nmade up" + (f"|MPP = {mpp}" if mpp else "")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tifffile.TiffWriter(path) as tiff:
        for level in _create_levels(pixels, factors):
            tiff.write(level, tile=(240, 240), description=description, metadata=None, **options)
    return path


def write_generic_tiff(path, pixels, pixels_per_centimeter=20_000, compression="packbits"):
    with tifffile.TiffWriter(path) as tiff:
        for index, level in enumerate(_create_levels(pixels, (1, 4))):
            tiff.write(
                level,
                tile=(256, 256),
                compression=compression,
                photometric="rgb",
                subfiletype=min(index, 1),
                resolution=(pixels_per_centimeter, pixels_per_centimeter),
                resolutionunit="CENTIMETER",
                metadata=None,
            )
    return path


def write_ome(path, pixels, planar=False, size=0.5, unit="µm", **options):
    scale = {f"PhysicalSize{a}{key}": v for a in "XY" for key, v in (("", size), ("Unit", unit))}
    options |= {"tile": (128, 256), "photometric": "rgb"}
    full_level, small_level = (
        np.moveaxis(v, 2, 0) if planar else v for v in _create_levels(pixels, (1, 4))
    )
    with tifffile.TiffWriter(path, ome=True, bigtiff=True) as tiff:
        tiff.write(full_level, subifds=1, metadata=scale, **options)
        tiff.write(small_level, subfiletype=1, **options)
    return path


def pad_to_tiles(pixels, tile_size):
    padded = np.full((*(n + -n % tile_size for n in pixels.shape[:2]), 3), GLASS, np.uint8)
    padded[: pixels.shape[0], : pixels.shape[1]] = pixels
    return padded


def split_into_tiles(pixels, tile_size):
    """Return uint8 [tiles, tile_size, tile_size, 3] in row-major order."""
    padded = pad_to_tiles(pixels, tile_size)
    rows = padded.reshape(len(padded) // tile_size, tile_size, -1, tile_size, 3)
    return rows.swapaxes(1, 2).reshape(-1, tile_size, tile_size, 3)


def write_dicom(directory, pixels, tile_size=128, factors=(1, 2), mpp=0.5, is_padded=False, **tags):
    """Write uncompressed levels, named as a scanner's export names them, and return level 0."""
    from pydicom import Dataset, FileMetaDataset, uid

    def create_item(**values):
        dataset = Dataset()
        dataset.update(values)
        return dataset

    directory.mkdir(parents=True, exist_ok=True)
    series, start = uid.generate_uid(), len(list(directory.iterdir()))
    for index, level in enumerate(_create_levels(pixels, factors)):
        height, width = (pad_to_tiles(level, tile_size) if is_padded and index else level).shape[:2]
        tiles = split_into_tiles(level, tile_size)
        spacing = create_item(PixelSpacing=[mpp / 1000 * factors[index]] * 2)
        file = create_item(
            SOPClassUID=uid.VLWholeSlideMicroscopyImageStorage,
            SOPInstanceUID=uid.generate_uid(),
            SeriesInstanceUID=series,
            ImageType=["ORIGINAL", "PRIMARY", "VOLUME", "NONE"],
            DimensionOrganizationType="TILED_FULL",
            TotalPixelMatrixColumns=width,
            TotalPixelMatrixRows=height,
            TotalPixelMatrixFocalPlanes=1,
            NumberOfFrames=len(tiles),
            Rows=tile_size,
            Columns=tile_size,
            SamplesPerPixel=3,
            PhotometricInterpretation="RGB",
            PlanarConfiguration=0,
            BitsAllocated=8,
            BitsStored=8,
            HighBit=7,
            PixelRepresentation=0,
            SharedFunctionalGroupsSequence=[create_item(PixelMeasuresSequence=[spacing])],
            PixelData=tiles.tobytes(),
        )
        file.update(tags)
        file.file_meta = FileMetaDataset()
        file.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        file.save_as(directory / f"IM{start + index:04}", enforce_file_format=True)
    return directory / f"IM{start:04}"


def write_imagescope(path, polygons):
    """`polygons` are (label, ring, holes)."""

    def format_region(label, ring, negative):
        vertices = "".join(f'<Vertex X="{x}" Y="{y}" Z="0"/>' for x, y in ring)
        return f'<Region Type="0" Text="{label}" NegativeROA="{negative}"><Vertices>{vertices}</Vertices></Region>'  # noqa: E501

    layers = "".join(
        f"<Annotation><Regions>{format_region(label, ring, 0)}"
        + "".join(format_region("", hole, 1) for hole in holes)
        + "</Regions></Annotation>"
        for label, ring, holes in polygons
    )
    path.with_suffix(".xml").write_text(f"<Annotations>{layers}</Annotations>", "utf-8")
    return path.with_suffix(".xml")


def write_asap(path, polygons):
    rings = [(label, ring) for label, ring, _ in polygons]
    rings += [("Exclusion", hole) for *_, holes in polygons for hole in holes]
    body = "".join(
        f'<Annotation Type="Polygon" PartOfGroup="{group}"><Coordinates>'
        + "".join(f'<Coordinate Order="{i}" X="{x}" Y="{y}"/>' for i, (x, y) in enumerate(ring))
        + "</Coordinates></Annotation>"
        for group, ring in rings
    )
    text = f"<ASAP_Annotations><Annotations>{body}</Annotations></ASAP_Annotations>"
    path.with_suffix(".xml").write_text(text, "utf-8")
    return path.with_suffix(".xml")


def write_qupath(path, polygons):
    features = [
        {
            "type": "Feature",
            "geometry": {"type": "Polygon", "coordinates": [[*r, r[0]] for r in (ring, *holes)]},
            "properties": {"objectType": "annotation", "classification": {"name": label}},
        }
        for label, ring, holes in polygons
    ]
    text = json.dumps({"type": "FeatureCollection", "features": features})
    path.with_suffix(".geojson").write_text(text)
    return path.with_suffix(".geojson")


ANNOTATION_WRITERS = (write_imagescope, write_asap, write_qupath)
