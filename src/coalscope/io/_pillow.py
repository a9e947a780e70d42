"""PNG, JPEG, BMP and WebP, which are decoded whole."""

from collections.abc import Callable
from functools import cached_property
from math import prod
from pathlib import Path

import numpy as np
from PIL import BmpImagePlugin, ExifTags, Image, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from coalscope.data.micrograph import get_row_blocks
from coalscope.io._pixel_sizes import convert_resolution
from coalscope.io.raster import Raster, check_allocation, check_sides
from coalscope.io.record import Record

# Opening through a format's own class skips Pillow's global pixel limit, and ours applies instead.
_IMAGE_CLASSES: dict[str, Callable[[Path], Image.Image]] = {
    "PNG": PngImagePlugin.PngImageFile,
    "JPEG": JpegImagePlugin.JpegImageFile,
    "BMP": BmpImagePlugin.BmpImageFile,
    "WebP": WebPImagePlugin.WebPImageFile,
}
PNG_BIT_DEPTH_OFFSET = 24
PNG_COLOR_TYPE_OFFSET = 25
# The samples of each PNG color type of which Pillow would keep only the high byte.
_SAMPLE_COUNTS_16_BIT = {2: 3, 4: 2, 6: 4}
MAX_SINGLE_COPY_PIXELS = 2**23  # Pillow copies its output twice, so more are converted in blocks


class PillowRaster(Raster):
    """A PNG, JPEG, BMP or WebP file that starts with the bytes `header`."""

    def __init__(self, path: Path, file_format: str, header: bytes) -> None:
        super().__init__(path)
        self._image = _IMAGE_CLASSES[file_format](path)
        self.is_lossy = file_format == "JPEG" or (file_format == "WebP" and b"VP8L" not in header)
        self._sample_count_16_bit = None
        if file_format == "PNG" and header[PNG_BIT_DEPTH_OFFSET] == 16:
            self._sample_count_16_bit = _SAMPLE_COUNTS_16_BIT.get(header[PNG_COLOR_TYPE_OFFSET])

    def _open_plane(self, plane: int | None) -> None:
        image = self._image
        size = image.size[::-1]
        check_sides(self.path, size)
        image.seek(self._select_plane(range(getattr(image, "n_frames", 1)), plane, "frames"))
        self.record = Record.parse(str(image.info.get("Description", "")))
        self._has_alpha = image.mode in ("LA", "RGBA")
        key = image.info.get("transparency")
        self._no_data_value = key.find(0) if isinstance(key, bytes) else key
        probe = Image.new(image.mode, (1, 1))  # querying the image itself would decode it
        if image.mode == "P" and image.palette:
            probe.putpalette(image.palette)
            self.palette = np.resize(np.array(probe.getpalette(), np.uint8), (256, 3))
        pixel = _to_array(probe).ravel()
        if self._sample_count_16_bit:
            pixel = np.zeros(self._sample_count_16_bit, np.uint16)
        check_allocation(self.path, size, pixel.nbytes)
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
        self._set_layout(size, len(pixel), pixel.dtype, orientation)

    @cached_property
    def _pixels_16_bit(self) -> np.ndarray:
        from imagecodecs import png_decode

        return png_decode(self.path.read_bytes())

    def _read_region(self, rows: slice, columns: slice) -> np.ndarray:
        if self._sample_count_16_bit:
            return self._pixels_16_bit[rows, columns]
        size = rows.stop - rows.start, columns.stop - columns.start
        if size[::-1] == self._image.size and prod(size) <= MAX_SINGLE_COPY_PIXELS:
            return _to_array(self._image).copy()
        pixels = np.empty((*size, self._prototype.size), self._prototype.dtype)
        for block in get_row_blocks(size):
            box = columns.start, rows.start + block.start, columns.stop, rows.start + block.stop
            pixels[block] = _to_array(self._image.crop(box))
        return pixels

    def _read_pixel_size(self) -> float | None:
        x, y = self._image.info.get("dpi", (0, 0))
        return convert_resolution(self.path, float(x), float(y), "inch")

    def close(self) -> None:
        self._image.close()


def _to_array(image: Image.Image) -> np.ndarray:
    if image.mode == "1":  # Pillow's True is the byte 255, which NumPy's is not
        return np.asarray(image.convert("L"))[..., None] > 0
    return np.atleast_3d(np.asarray(image.convert("RGB") if image.mode == "CMYK" else image))
