"""TIFF: which pages form an image, what their samples mean, and the pixel size."""

from collections.abc import Sequence
from functools import cache
from math import isfinite, prod
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from tifffile import (
    COMPRESSION,
    EXTRASAMPLE,
    PHOTOMETRIC,
    TiffFile,
    TiffFrame,
    TiffPage,
    TiffPageSeries,
)

from coalscope.io import _vendor_tags
from coalscope.io._pixel_sizes import convert_resolution, convert_to_microns, validate_pixel_size
from coalscope.io._tiff_page import PageReader
from coalscope.io.raster import Raster, UnusableFileError, check_sides
from coalscope.io.record import Record

_JPEG = (COMPRESSION.JPEG, COMPRESSION.OJPEG, COMPRESSION.JPEG_LOSSY)
_GRAY = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
_SUPPORTED = (*_GRAY, PHOTOMETRIC.RGB, PHOTOMETRIC.PALETTE, PHOTOMETRIC.SEPARATED)
_RESOLUTION_UNITS = {2: "inch", 3: "cm", 4: "mm", 5: "µm"}
_PREVIEW_NAMES = ("thumbnail", "label", "macro", "overview", "preview")
_BIT_DEPTHS = {1023: 10, 4095: 12, 16383: 14}  # by MaxSampleValue
MAX_OME_THUMBNAIL_PIXELS = 512 * 512


class TiffRaster(Raster):
    """One image of a TIFF file, at full resolution."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        # Companion files of an OME set stay closed: a file stands for its own pixels.
        self._file = TiffFile(path, _multifile=False)

    def _open_plane(self, plane: int | None) -> None:
        all_series = self._file.series
        if not all_series:
            raise EOFError("it ends before its first image")
        images = {n: s for n, s in enumerate(all_series) if not _is_preview(s, all_series)}
        planes = [(n, *part) for n, series in images.items() for part in _list_planes(series)]
        axes = "; ".join(f"axes {s.axes}, shape {s.shape}" for s in images.values())
        series_index, page_indices, self._samples = self._select_plane(planes, plane, axes)
        series = all_series[series_index]
        keyframe = self._keyframe = series.keyframe
        check_sides(self.path, (keyframe.imagelength, keyframe.imagewidth))
        self._pages = [PageReader(self.path, _get_page(series, index)) for index in page_indices]
        self._ome = ElementTree.Element("Image")
        if series.kind == "ome" and (text := self._file.ome_metadata):
            self._ome = ElementTree.fromstring(text).findall("{*}Image")[series_index]
        self._page_index = page_indices[0]
        self.description = self._ome.findtext("{*}Description", "")
        self.record = Record.parse(self.description)
        self._read_photometric_tags(keyframe, series.dtype)
        self._read_gap_tags(keyframe)
        sample_count = len(range(keyframe.samplesperpixel)[self._samples]) * len(page_indices)
        size = keyframe.imagelength - self.data_bar_height, keyframe.imagewidth
        orientation = keyframe.tags.valueof("Orientation", 1)
        self._set_layout(size, min(sample_count, 4), series.dtype, orientation)

    def _read_photometric_tags(self, page: TiffPage, dtype: np.dtype) -> None:
        self.is_lossy = page.compression in _JPEG
        decodes_to_rgb = self.is_lossy and page.photometric == PHOTOMETRIC.YCBCR
        if not (page.photometric in _SUPPORTED or decodes_to_rgb) or page.imagedepth > 1:
            raise UnusableFileError(
                f"{self.path} is a {PHOTOMETRIC(page.photometric).name} TIFF of shape "
                f"{page.shape}. Export it as one grey or RGB image."
            )
        # A file without this tag reads as min-is-white, which is not what its writer meant.
        is_inverted = page.tags.valueof("PhotometricInterpretation") == PHOTOMETRIC.MINISWHITE
        bit_depth = int(np.max(page.bitspersample))
        if page.photometric == PHOTOMETRIC.PALETTE:
            table = page.tags["ColorMap"].value.T
            if bit_depth > 8 and (table == table[:, :1]).all():  # only a display contrast
                is_inverted = table[0, 0] > table.max() / 2
            else:
                self.palette = (table >> (8 if table.max() > 255 else 0)).astype(np.uint8)
        if is_inverted and dtype.kind in "bu":
            self._inversion_level = 2**bit_depth - 1
        elif self.palette is None:
            if (pixels := self._ome.find("{*}Pixels[@SignificantBits]")) is not None:
                bit_depth = int(pixels.attrib["SignificantBits"])
            # Some programs put the brightest pixel in this tag, so only a camera's limit counts.
            max_value = np.max(page.tags.valueof("MaxSampleValue", 0))
            self._set_bit_depth(_BIT_DEPTHS.get(max_value, bit_depth), dtype)

    def _read_gap_tags(self, page: TiffPage) -> None:
        self.data_bar_height = _vendor_tags.get_data_bar_height(page)
        is_gray_or_rgb = self._samples == slice(0, 4) and page.photometric != PHOTOMETRIC.SEPARATED
        self._has_alpha = is_gray_or_rgb and _has_alpha(page) and page.samplesperpixel in (2, 4)
        if no_data := page.tags.valueof("GDAL_NODATA"):
            self._no_data_value = float(no_data)
        if self._pages[0].is_sparse:
            self._gap_readers.append(self._pages[0].find_missing_pixels)
        if page.is_sem:
            get_top = cache(lambda: _vendor_tags.find_panel_top(self._pages[0].read_all()[..., 0]))
            self._gap_readers.append(lambda rows, columns: np.mgrid[rows, columns][0] >= get_top())

    def _read_region(self, rows: slice, columns: slice) -> np.ndarray:
        pages = [page.read(rows, columns) for page in self._pages]
        pixels = pages[0] if len(pages) == 1 else np.concatenate(pages, axis=-1)
        if self._keyframe.photometric == PHOTOMETRIC.SEPARATED:
            white = np.iinfo(pixels.dtype).max
            reflectance = 1 - pixels / np.float32(white)
            return np.rint(white * reflectance[..., :3] * reflectance[..., 3:4]).astype(
                pixels.dtype
            )
        return pixels[..., self._samples]

    def _read_pixel_size(self) -> float | None:
        if (pixels := self._ome.find("{*}Pixels[@PhysicalSizeX]")) is not None:
            width = float(pixels.attrib["PhysicalSizeX"])
            height = float(pixels.get("PhysicalSizeY", width))
            unit = pixels.get("PhysicalSizeXUnit", "µm")
            height_unit = pixels.get("PhysicalSizeYUnit", unit if height == width else "µm")
            return validate_pixel_size(self.path, width, height, unit, height_unit)
        if sides := _vendor_tags.read_pixel_sides(self._keyframe):
            return validate_pixel_size(self.path, *sides)
        x, y = self._keyframe.resolution
        imagej = self._file.imagej_metadata or {}
        if "unit" not in imagej:
            return convert_resolution(self.path, x, y, self._resolution_unit)
        unit = str(imagej["unit"])
        height_unit = str(imagej.get("yunit", unit))
        if not (x and y) or unit == height_unit in ("inch", "cm"):  # ImageJ keeps a dpi in these
            return convert_resolution(self.path, x, y, unit)
        return validate_pixel_size(self.path, 1 / x, 1 / y, unit, height_unit)

    @property
    def _resolution_unit(self) -> str:
        return _RESOLUTION_UNITS.get(self._keyframe.resolutionunit, "")

    def _read_stage_position(self) -> tuple[float, float] | None:
        planes = self._ome.findall("{*}Pixels/{*}Plane[@PositionX][@PositionY]")
        labels = self._ome.findall("{*}StageLabel[@X][@Y]")
        if planes or labels:
            element = planes[min(self._page_index, len(planes) - 1)] if planes else labels[0]
            names = ("PositionY", "PositionX") if planes else ("Y", "X")
            # The default unit, "reference frame", is µm in the files that stages write.
            y, x = (
                convert_to_microns(float(element.attrib[name]), element.get(f"{name}Unit", "µm"))
                or float(element.attrib[name])
                for name in names
            )
            return (y, x) if isfinite(y + x) else None
        fractions = [self._keyframe.tags.valueof(name) for name in ("YPosition", "XPosition")]
        if all(fractions) and self._resolution_unit:
            y, x = (convert_to_microns(a / b, self._resolution_unit) for a, b in fractions)
            return y, x
        return _vendor_tags.read_stage_position(self._keyframe)

    def close(self) -> None:
        self._file.close()


def _get_page(series: TiffPageSeries, index: int) -> TiffPage | TiffFrame | None:
    """Return a page. ImageJ may write one header only, with every page's pixels after it."""
    if not (series.is_truncated and index):
        return series[index]
    keyframe = series.keyframe
    return TiffFrame(
        keyframe.parent,
        index,
        keyframe=keyframe,
        dataoffsets=tuple(start + index * keyframe.nbytes for start in keyframe.dataoffsets),
        databytecounts=keyframe.databytecounts,
    )


def _count_pixels(series: TiffPageSeries) -> int:
    return series.keyframe.imagelength * series.keyframe.imagewidth


def _is_preview(series: TiffPageSeries, all_series: Sequence[TiffPageSeries]) -> bool:
    """Return whether `series` is a thumbnail, a slide label or a pyramid level."""
    pixel_count = _count_pixels(series)
    max_pixel_count = max(map(_count_pixels, all_series))
    if not series.keyframe.is_sis and any(other.keyframe.is_sis for other in all_series):
        return True  # Olympus puts a screen copy before the image
    if pixel_count == max_pixel_count:
        return False
    if series.keyframe.is_reduced or any(word in series.name.lower() for word in _PREVIEW_NAMES):
        return True
    may_be_thumbnail = series.kind != "ome" or pixel_count <= MAX_OME_THUMBNAIL_PIXELS
    return may_be_thumbnail and 3 * pixel_count < max_pixel_count


def _list_planes(series: TiffPageSeries) -> list[tuple[range, slice]]:
    """Return the pages and samples of each image. Three pages of channels are one RGB image."""
    keyframe = series.keyframe
    page_count = series.size // prod(keyframe.shaped)
    if page_count == 3 and keyframe.samplesperpixel == 1 and series.axes == "CYX":
        return [(range(3), slice(None))]
    groups = _group_samples(keyframe)
    return [(range(index, index + 1), group) for index in range(page_count) for group in groups]


def _group_samples(page: TiffPage) -> list[slice]:
    """Return all samples as one image, unless they are channels with no color meaning."""
    channel_count = page.samplesperpixel - _has_alpha(page)
    if page.photometric in _GRAY and channel_count not in (1, 3):
        return [slice(channel, channel + 1) for channel in range(channel_count)]
    return [slice(0, 4)]


def _has_alpha(page: TiffPage) -> bool:
    return bool(page.extrasamples) and page.extrasamples[-1] != EXTRASAMPLE.UNSPECIFIED
