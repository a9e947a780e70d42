"""Converting a file's calibration to µm, and rejecting the resolutions of screens and printers."""

import re
import warnings
from math import isclose, isfinite
from unicodedata import normalize

from coalscope._utils.atomic_write import FilePath

INCH = 25_400.0  # µm
MAX_PRINT_DPI = 1200  # a bare resolution up to this describes a screen or a printer
MAX_PIXEL_SIZE = 10_000  # µm; a larger one is the placeholder "1 m" of an uncalibrated file
ASPECT_TOLERANCE = 0.01  # relative difference between the sides of a square pixel
# Converters turn these default resolutions into a length, which then looks like a calibration.
DEFAULT_DPI = (72, 96, 100, 120, 144, 150, 180, 200, 240, 300, 350, 360, 400, 600, 720, 1200)

_MICRONS_PER_UNIT = {
    **dict.fromkeys(["pm", "picometer"], 1e-6),
    **dict.fromkeys(["å", "angstrom"], 1e-4),
    **dict.fromkeys(["nm", "nanometer"], 1e-3),
    **dict.fromkeys(["\u03bcm", "um", "micron", "micrometer", "mikrometer"], 1.0),
    **dict.fromkeys(["mm", "millimeter"], 1e3),
    **dict.fromkeys(["cm", "centimeter"], 1e4),
    **dict.fromkeys(["m", "meter"], 1e6),
    **dict.fromkeys(["in", "inch", "inche"], INCH),
    **dict.fromkeys(["", "pixel", "px", "reference frame"], 0.0),  # uncalibrated
}


def convert_to_microns(length: float, unit: str) -> float:
    """Return `length` in µm: 0 if `unit` means uncalibrated, and NaN if it is unknown."""
    unit = re.sub(r"\\u([0-9a-fA-F]{4})", lambda match: chr(int(match[1], 16)), unit)  # ImageJ
    unit = normalize("NFKC", unit).strip().lower().removesuffix("s").replace("metre", "meter")
    return length * _MICRONS_PER_UNIT.get(unit, float("nan"))


def validate_pixel_size(
    path: FilePath, width: float, height: float, unit: str, height_unit: str | None = None
) -> float | None:
    """Return a stated pixel size in µm, or None. Warn if one is stated but cannot be used."""
    units = dict.fromkeys([unit, height_unit or unit])
    width = convert_to_microns(width, unit)
    height = convert_to_microns(height, height_unit or unit)
    if width <= 0 or width >= MAX_PIXEL_SIZE:
        return None
    if not isfinite(width + height):
        reason = f"states its pixel size in {' and '.join(map(repr, units))}, which is no length"
    elif any(isclose(INCH / width, dpi, rel_tol=2e-4) for dpi in DEFAULT_DPI):
        reason = f"states {width:g} µm a pixel, which is a default of {INCH / width:.0f} dpi"
    elif not isclose(width, height, rel_tol=ASPECT_TOLERANCE):
        reason = f"has pixels of {width:g} x {height:g} µm, which are not square"
    else:
        return width
    warnings.warn(f"{path} {reason}, so it is read without a pixel size.", stacklevel=2)
    return None


def convert_resolution(path: FilePath, x: float, y: float, unit: str) -> float | None:
    """Return the pixel size for `x` by `y` pixels per `unit`, if that exceeds `MAX_PRINT_DPI`."""
    unit_length = convert_to_microns(1, unit)
    if not unit_length or not min(x, y) * INCH / unit_length > MAX_PRINT_DPI + 1:
        return None
    return validate_pixel_size(path, 1 / x, 1 / y, unit)
