"""Reduced micrographs with their labels and reflectance spots, as JPEG data URLs."""

import base64
import math
from dataclasses import dataclass
from io import BytesIO

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw
from PIL.ImageColor import getrgb

from coalscope import io
from coalscope.data.micrograph import get_row_blocks
from coalscope.report.context import ReportContext
from coalscope.report.fields import Field

BODY_OVERLAY_COUNT = 2  # of one specimen; the others go in the appendix
_MAX_OVERLAY_COUNT = 12  # of one specimen: with the appendix's table, about two pages
_MAX_SIDE = 800  # pixels: 230 dpi at half the width of a page
_LABEL_OPACITY = 0.4
_JPEG_QUALITY = 85
_SPOT_COLOR = "#ffe600"
_MIN_SPOT_SIDE = 3  # pixels of the reduced image: the smallest square that shows in print
_MAX_SCALE_BAR_FRACTION = 0.25  # of the image's width


@dataclass
class Overlay:
    """A field's image, if it has one, and its labels over that image."""

    field: Field
    image_url: str | None
    labels_url: str
    spot_count: int

    @property
    def scale_bar(self) -> tuple[float, str]:
        """A round length as a percentage of the width, and its caption."""
        width = self.field.size[1] * (self.field.pixel_size or 1)
        limit = width * _MAX_SCALE_BAR_FRACTION
        power = 10 ** math.floor(math.log10(limit))
        length = max((step * power for step in (2, 5) if step * power <= limit), default=power)
        return 100 * length / width, f"{length:g} {'µm' if self.field.pixel_size else 'px'}"


def draw_overlays(context: ReportContext, readings: pd.DataFrame | None) -> list[Overlay]:
    """Draw evenly spaced fields of a lone specimen, or the first field of each of several."""
    if len(context.specimen_names) > 1:
        fields = [specimen_fields[0] for specimen_fields in context.specimens.values()]
    else:
        limit = _MAX_OVERLAY_COUNT if context.settings.appendix else BODY_OVERLAY_COUNT
        field_count = len(context.fields)
        indices = np.linspace(0, field_count - 1, min(field_count, limit)).round().astype(int)
        fields = [context.fields[index] for index in indices]
    return [_draw_overlay(context, field, readings) for field in fields]


def _draw_overlay(context: ReportContext, field: Field, readings: pd.DataFrame | None) -> Overlay:
    step = math.ceil(max(field.size) / _MAX_SIDE)
    labels = np.asarray(context.read_mask(field))[::step, ::step]
    image = None
    if field.image:
        with (
            context.batch.attempt(field.image),
            io.open_image(field.image, plane=field.plane) as raster,
        ):
            image = _convert_to_rgb(_subsample_raster(raster, step))
    tinted = np.zeros((*labels.shape, 3), np.uint8) if image is None else np.array(image)
    opacity = 1 if image is None else _LABEL_OPACITY
    for label, color in context.legend.palette.items():
        inside = labels == label
        tinted[inside] = (1 - opacity) * tinted[inside] + opacity * np.array(getrgb(color))
    labels_url = _encode_jpeg(Image.fromarray(tinted))
    if image is None:
        return Overlay(field, None, labels_url, 0)
    spots = pd.DataFrame() if readings is None else readings[readings["file"] == field.file_name]
    if len(spots):
        _draw_spots(image, spots, step, field.pixel_size)
    return Overlay(field, _encode_jpeg(image), labels_url, len(spots))


def _subsample_raster(raster: io.Raster, step: int) -> np.ndarray:
    """Read every `step`-th pixel in row blocks, so that a mosaic is never whole in memory."""
    blocks = get_row_blocks(raster.size)
    return np.concatenate(
        [raster[rows][-rows.start % step :: step, ::step].copy() for rows in blocks]
    )


def _convert_to_rgb(pixels: np.ndarray) -> Image.Image:
    """Stretch pixels of any bit depth to the range of 8-bit RGB."""
    values = np.nan_to_num(pixels.astype(np.float32), posinf=0, neginf=0)
    scaled = (values - values.min()) * (255 / (np.ptp(values) or 1))
    return Image.fromarray(scaled.round().astype(np.uint8)).convert("RGB")


def _draw_spots(
    image: Image.Image, spots: pd.DataFrame, step: int, pixel_size: float | None
) -> None:
    side = spots["spot_um"].iloc[0] / pixel_size / step if pixel_size else 0
    radius = (max(side, _MIN_SPOT_SIDE) - 1) / 2
    canvas = ImageDraw.Draw(image)
    for row, column in spots[["row", "column"]].to_numpy() / step:
        corners = column - radius, row - radius, column + radius, row + radius
        canvas.rectangle(corners, outline=_SPOT_COLOR)


def _encode_jpeg(image: Image.Image) -> str:
    buffer = BytesIO()
    image.save(buffer, "jpeg", quality=_JPEG_QUALITY, subsampling=0)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
