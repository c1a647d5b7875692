"""Reads the OME-XML header of an OME-TIFF, which may also describe the images of other files."""

from collections.abc import Callable
from typing import NamedTuple
from xml.etree.ElementTree import Element, tostring

from defusedxml import ElementTree

_FLUORESCENCE_ATTRIBUTES = ("Fluor", "ExcitationWavelength", "EmissionWavelength")
_CHANNEL_INITIALS = {"r": 0, "red": 0, "g": 1, "green": 1, "b": 2, "blue": 2}


class OmeImage(NamedTuple):
    name: str
    pixels: Element

    @property
    def is_fluorescence(self) -> bool:
        return any(
            "fluorescence" in f"{x.get('IlluminationType')} {x.get('ContrastMethod')}".lower()
            or any(map(x.get, _FLUORESCENCE_ATTRIBUTES))
            or "dapi" in x.get("Name", "").lower()
            for x in self.pixels.findall("{*}Channel")
        )

    @property
    def rgb_order(self) -> list[int] | None:
        """The indices of the channels that are named red, green and blue, if there are those."""
        names = [x.get("Name", "").strip().lower() for x in self.pixels.findall("{*}Channel")]
        colors = [_CHANNEL_INITIALS.get(name, -1) for name in names]
        return list(map(colors.index, range(3))) if sorted(colors) == [0, 1, 2] else None


def list_images(xml: str) -> list[OmeImage]:
    """Return the images in the order of tifffile's series, which omits those with no TiffData."""
    images = [
        OmeImage(image.get("Name", ""), pixels)
        for image in ElementTree.fromstring(xml).findall("{*}Image")
        for pixels in image.findall("{*}Pixels")
    ]
    return [image for image in images if image.pixels.find("{*}TiffData") is not None] or images


def remove_other_files(xml: str, file_name: str, first_page_size: tuple[int, int]) -> str:
    """Return a header for only the planes in this file, or `xml` if it refers to no file."""
    if "UUID>" not in xml:  # tifffile tolerates a header that cannot be parsed
        return xml
    root = ElementTree.fromstring(xml)
    if not (references := root.findall(".//{*}TiffData/{*}UUID")):
        return xml
    # The file may have been renamed, and its header may be a copy of a sibling's, UUID included.
    matching_size = [
        reference
        for pixels in root.findall(".//{*}Pixels")
        if (pixels.get("SizeX"), pixels.get("SizeY")) == tuple(map(str, first_page_size))
        for reference in pixels.findall("{*}TiffData/{*}UUID")
    ]
    rules: list[Callable[[Element], bool]] = [
        lambda reference: reference.get("FileName") == file_name,
        lambda reference: (reference.text or "").strip() == root.get("UUID"),
        lambda reference: True,
    ]
    own = next(x for rule in rules for x in matching_size or references if rule(x))

    for image in root.findall("{*}Image"):
        for pixels in image.findall("{*}Pixels"):
            _remove_other_planes(pixels, _get_file_key(own))
        if image.find("{*}Pixels/{*}TiffData") is None:
            root.remove(image)
    return tostring(root, "unicode")


def _get_file_key(reference: Element) -> tuple[str | None, str]:
    return reference.get("FileName"), (reference.text or "").strip()


def _remove_other_planes(pixels: Element, file_key: tuple[str | None, str]) -> None:
    planes, own_planes = pixels.findall("{*}TiffData"), []
    for plane in planes:
        reference = plane.find("{*}UUID")
        if reference is None or _get_file_key(reference) == file_key:
            del plane[:]
            own_planes.append(plane)
        else:
            pixels.remove(plane)
    if len(own_planes) in (0, len(planes)):
        return
    channel = pixels.find("{*}Channel")
    sample_count = 1 if channel is None else int(channel.get("SamplesPerPixel", 1))
    for axis in "ZTC":
        key = f"First{axis}"
        indices = sorted({int(plane.get(key, 0)) for plane in own_planes})
        pixels.set(f"Size{axis}", str(len(indices) * (sample_count if axis == "C" else 1)))
        for plane in own_planes:
            plane.set(key, str(indices.index(int(plane.get(key, 0)))))
