"""Reads the µm/px from a file's metadata, and rejects values such as a printer's dpi."""

import math
import re
from typing import NamedTuple

import tifffile

from bach_jax.io import ome

_MIN_MPP, _MAX_MPP = 0.02, 20.0
_MIN_MICROSCOPE_DPI = 2800  # a lower resolution tag is more likely a printer's
_MAX_SCREEN_DPI = 250  # resolution tags of 1, 72 and 96 dpi are defaults
_MICRONS_PER_INCH = 25_400
_MICRONS_PER_UNIT = {"nm": 1e-3, "mm": 1e3, "cm": 1e4, "m": 1e6} | dict.fromkeys(
    ("µm", "μm", "um", "\\u00B5m", "micron", "microns"), 1.0
)
_TIFF_UNITS = {2: _MICRONS_PER_INCH, 3: 1e4, 4: 1e3, 5: 1.0}
# Aperio's description format, which Motic and other vendors also use.
_APERIO_MPP = re.compile(r"\|\s*MPP\s*=\s*(\d+(?:[.,]\d+)?)")


class PixelSpacing(NamedTuple):
    """The µm/px as stated, plausible or not."""

    x: float
    y: float
    is_from_dpi: bool = False

    @property
    def is_printer_dpi(self) -> bool:
        dpi = _MICRONS_PER_INCH / self.x  # converters turn a printer's dpi into µm too
        is_round = any(abs(math.remainder(dpi, step)) < 0.1 for step in (100, 360))
        return (dpi < 9700 and is_round) or (self.is_from_dpi and dpi < _MAX_SCREEN_DPI)

    def describe_error(self) -> str:
        """Return why this spacing cannot be a microscope's, or "" if it is plausible."""
        if not math.isclose(self.x, self.y, rel_tol=0.05):
            return f"{self.x:g} × {self.y:g} µm/px, so its pixels are not square"
        if self.is_printer_dpi:
            return f"{self.x:g} µm/px, which is a printer's {_MICRONS_PER_INCH / self.x:.0f} dpi"
        if self.x > (_MICRONS_PER_INCH / _MIN_MICROSCOPE_DPI if self.is_from_dpi else _MAX_MPP):
            return f"{self.x:g} µm/px, which is too coarse for a microscope"
        if self.x < _MIN_MPP:
            return f"{self.x:g} µm/px, which is too fine for a light microscope"
        return ""


def parse_spacing(
    x: str | float | None, y: str | float | None, is_from_dpi: bool = False
) -> PixelSpacing | None:
    spacing = PixelSpacing(float(x or 0), float(y or x or 0), is_from_dpi)
    return spacing if 0 < spacing.x < math.inf else None


def get_plausible_mpp(spacing: PixelSpacing | None) -> float | None:
    return spacing.x if spacing and not spacing.describe_error() else None


def convert_dpi_to_mpp(x: float, y: float) -> float | None:
    return get_plausible_mpp(_convert_dpi(x, y))


def read_tiff_mpp(tiff: tifffile.TiffFile) -> float | None:
    return get_plausible_mpp(read_tiff_spacing(tiff))


def read_tiff_spacing(
    tiff: tifffile.TiffFile, series_index: int | None = None
) -> PixelSpacing | None:
    """Prefer a plausible value in the OME header to the page's, by default of the largest image."""
    if not tiff.ome_metadata:
        return read_page_spacing(tiff, tiff.pages.first)
    if series_index is None:
        series_index = max(range(len(tiff.series)), key=lambda index: tiff.series[index].size)
    if get_plausible_mpp(ome_spacing := _parse_ome_spacing(tiff.ome_metadata, series_index)):
        return ome_spacing
    page_spacing = read_page_spacing(tiff, tiff.series[series_index].keyframe)
    return page_spacing if get_plausible_mpp(page_spacing) else ome_spacing or page_spacing


def has_aperio_spacing(page: tifffile.TiffPage) -> bool:
    return bool(_APERIO_MPP.search(page.description))


def read_page_spacing(tiff: tifffile.TiffFile, page: tifffile.TiffPage) -> PixelSpacing | None:
    if mpp := _APERIO_MPP.findall(page.description):
        return parse_spacing(mpp[-1].replace(",", "."), None)
    x_resolution, y_resolution = page.resolution  # pixels per unit
    if not (x_resolution > 0 and y_resolution > 0):
        return None
    if unit := _MICRONS_PER_UNIT.get((tiff.imagej_metadata or {}).get("unit", "")):
        return parse_spacing(round(unit / x_resolution, 6), unit / y_resolution)
    if unit := _TIFF_UNITS.get(page.resolutionunit):
        return _convert_dpi(
            x_resolution * _MICRONS_PER_INCH / unit, y_resolution * _MICRONS_PER_INCH / unit
        )
    return None


def _convert_dpi(x: float, y: float) -> PixelSpacing | None:
    if not (x > 0 and y > 0):
        return None
    return parse_spacing(round(_MICRONS_PER_INCH / x, 6), _MICRONS_PER_INCH / y, is_from_dpi=True)


def _parse_ome_spacing(xml: str, series_index: int) -> PixelSpacing | None:
    if series_index >= len(images := ome.list_images(xml)):
        return None
    pixels, sizes = images[series_index].pixels, []
    for axis in "XY":
        unit = _MICRONS_PER_UNIT.get(pixels.get(f"PhysicalSize{axis}Unit", "µm"), 0)
        sizes.append(float(pixels.get(f"PhysicalSize{axis}", 0)) * unit)
    return parse_spacing(sizes[0], sizes[1])
