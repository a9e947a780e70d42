"""Microscope vendors' additions to TIFF: pixel sizes, stage positions and data bars."""

import re
import struct

import numpy as np
from tifffile import TiffPage

KEYENCE_XML_BYTES = 2**16  # Keyence's XML block lies within this distance of the end of the file
ZEISS_REFERENCE_WIDTH = 1024  # pixels; older files state the pixel size at this width
MIN_PANEL_PURITY = 0.8  # the fraction of Zeiss's panel that is pure black or white


def read_pixel_sides(page: TiffPage) -> tuple[float, float, str] | None:
    """Return a pixel's width, height and unit from an FEI, Olympus, Zeiss or Keyence tag."""
    if scan := _get_fei_tag(page).get("Scan"):
        return scan.get("PixelWidth") or 0, scan.get("PixelHeight") or 0, "m"
    if "pixelsizex" in (olympus := page.tags.valueof("OlympusSIS") or {}):
        return olympus["pixelsizex"], olympus["pixelsizey"], "m"
    if zeiss := page.tags.valueof("CZ_SEM"):
        if "ap_image_pixel_size" in zeiss:
            _, side, unit = zeiss["ap_image_pixel_size"]
            return side, side, unit
        side = zeiss[""][3] * ZEISS_REFERENCE_WIDTH / page.imagewidth
        return side, side, "m"
    if "Calibration" in (keyence := _read_keyence_integers(page)):
        # The bits of a double, written as an int64. It applies before any resizing on export.
        (side,) = struct.unpack("d", struct.pack("q", keyence["Calibration"]))
        side *= keyence.get("Width", page.imagewidth) / page.imagewidth
        return side, side, "nm"
    return None


def read_stage_position(page: TiffPage) -> tuple[float, float] | None:
    """Return the stage's (y, x) in µm from an FEI or Keyence tag."""
    if {"StageY", "StageX"} <= (stage := _get_fei_tag(page).get("Stage", {})).keys():
        return 1e6 * stage["StageY"], 1e6 * stage["StageX"]
    if "StageLocationX" in (keyence := _read_keyence_integers(page)):
        return keyence["StageLocationY"] / 1e3, keyence["StageLocationX"] / 1e3
    return None


def get_data_bar_height(page: TiffPage) -> int:
    """Return the number of rows of the data bar that FEI adds below the image."""
    image = _get_fei_tag(page).get("Image", {})
    is_unresized = image.get("ResolutionX") == page.imagewidth and image.get("ResolutionY")
    return max(page.imagelength - image["ResolutionY"], 0) if is_unresized else 0


def find_panel_top(pixels: np.ndarray) -> int:
    """Return the first row of the black and white panel that Zeiss may draw over the image."""
    start = 3 * len(pixels) // 4
    margin = pixels.shape[1] // 100 + 1
    for top in start + np.flatnonzero(np.ptp(pixels[start:, margin:-margin], axis=1) == 0)[:1]:
        panel = pixels[top:]
        if np.ptp(panel) and np.isin(panel, (panel.min(), panel.max())).mean() > MIN_PANEL_PURITY:
            return int(top)
    return len(pixels)


def _get_fei_tag(page: TiffPage) -> dict[str, dict]:
    return page.tags.valueof("FEI_HELIOS") or page.tags.valueof("FEI_SFEG") or {}


def _read_keyence_integers(page: TiffPage) -> dict[str, int]:
    """Return the first value of each integer element in the XML of a Keyence BZ file."""
    maker_note = (page.tags.valueof("ExifTag") or {}).get("MakerNote")
    if not (isinstance(maker_note, bytes) and maker_note.startswith(b"KmsFile")):
        return {}
    file = page.parent.filehandle
    file.seek(max(0, file.size - KEYENCE_XML_BYTES))
    elements = re.findall(rb'<(\w+) Type="System\.\w+">(-?\d+)</', file.read(KEYENCE_XML_BYTES))
    return {name.decode(): int(value) for name, value in reversed(elements)}
