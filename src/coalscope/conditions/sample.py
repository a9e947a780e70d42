"""A small summary of an image of any size: the colors and textures of a grid of windows."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped
from numpy.typing import ArrayLike

from coalscope._utils.hashing import hash_parts
from coalscope.conditions.light import Light
from coalscope.conditions.resampling import (
    compute_resampling_weights,
    get_resampled_size,
    resample_image,
)
from coalscope.conditions.texture_features import WINDOW_SIZE, TextureFeatures
from coalscope.data import BoundingBox, Micrograph
from coalscope.data.intensity import IntensityStatistics

_MIN_WINDOW_COUNT = 100  # for a field
_MAX_WINDOW_COUNT = 576  # for a mosaic
_COLOR_COUNT = 2048  # in one sample
_BLOCK_SIZE = 4  # pixels; a color is the mean of such a square, which suppresses noise and JPEG
_DITHER = 0.4 / 255  # of white: rounding and JPEG decide the last half level
_MIN_COLOR_LEVEL = 1 / 200  # of the peak; a darker color is mostly rounding
_FINGERPRINT_LENGTH = 16  # hexadecimal digits


@dataclass(frozen=True, eq=False)
class Sample:
    """What `Conditions` needs to know of an image, in about 100 kB.

    Attributes
    ----------
    image_size : (int, int)
        Before any resampling.
    scale : float
        The factor by which the image is resampled.
    statistics : IntensityStatistics
        Of the windows, and of zero. Its step is a power of two.
    boxes : ndarray of shape (windows, 4)
        The `BoundingBox` of the part of the image that each window represents.
    textures : TextureFeatures
    colors : ndarray of shape (windows, points, channels)
        In stored values, and NaN where too dark to have a color.
    is_saturated : ndarray of bool, of shape (windows, points)
        Whether each color reaches the camera's white level.
    """

    image_size: tuple[int, int]
    scale: float
    statistics: IntensityStatistics
    boxes: Int[np.ndarray, "windows 4"]
    textures: TextureFeatures
    colors: Float[np.ndarray, "windows points channels"]
    is_saturated: Bool[np.ndarray, "windows points"]

    @classmethod
    def from_image(cls, image: Micrograph | ArrayLike, pixel_size: float | None = None) -> Self:
        """Sample an image, reading a few bands of rows and skipping pixels with no data.

        Parameters
        ----------
        image : Micrograph or array-like of shape (H, W) or (H, W, C)
            A field or a mosaic.
        pixel_size : float, optional
            The model's, in µm. An image that states another is resampled first.

        Returns
        -------
        Sample

        Examples
        --------
        >>> Sample.from_image(np.full((128, 192, 3), 90, np.uint8)).boxes[-1].tolist()
        [64, 128, 128, 192]
        """
        image = Micrograph.of(image)
        resampled = resample_image(image, pixel_size)
        windows, boxes = _read_windows(resampled)
        windows = windows[..., : count_informative_channels(windows)]
        statistics = _measure_intensity(windows, image.white)
        blocks = _sample_blocks(windows)
        colors = blocks.mean(axis=2, dtype=np.float32)
        colors[colors.min(axis=2) <= _MIN_COLOR_LEVEL * statistics.peak] = np.nan
        return cls(
            image.size,
            round(max(resampled.size) / max(image.size), 3),
            statistics,
            np.rint(boxes * np.tile(np.divide(image.size, resampled.size), 2)).astype(int),
            TextureFeatures.from_windows(windows),
            colors,
            _find_saturated(blocks, statistics),
        )

    @property
    def channels(self) -> int:
        """The number of informative channels."""
        return self.colors.shape[2]

    @cached_property
    def is_featureless(self) -> bool:
        """Whether the image shows almost nothing but noise and shading."""
        levels = np.abs(self.textures.mean_color).mean(axis=1)
        if not len(levels):
            return True
        is_one_level = levels.min() >= levels.max() / 2
        return bool(is_one_level and self.textures.find_featureless().mean() > 0.98)

    @property
    def fingerprint(self) -> str:
        """A hash that identifies the image. Stored models hold those of their training images."""
        return hash_parts([self.colors, self.textures.mean_gradient])[:_FINGERPRINT_LENGTH]

    def get_log_colors(
        self, light: Light, include_saturated: bool = False
    ) -> Float[np.ndarray, "points channels"]:
        """Return the dithered logarithms of the colors, window by window, with `light` undone."""
        is_usable = ~np.isnan(self.colors[..., 0]) & (include_saturated | ~self.is_saturated)
        colors = light.relative(match_channel_count(self.colors[is_usable], len(light.gains)))
        noise = np.random.default_rng(0).normal(size=colors.shape)
        return np.log(colors) + noise * (_DITHER / colors).clip(max=0.1)


def get_sampled_rows(image: Micrograph, pixel_size: float | None = None) -> list[slice]:
    """Return the bands of rows that `Sample.from_image` reads."""
    size = get_resampled_size(image, pixel_size)
    row_spans, _ = _build_grid(*size)
    bands = (_get_central_span(top, bottom, size[0]) for top, bottom in row_spans)
    return [compute_resampling_weights(band, image.size[0], size[0])[1] for band in bands]


def count_informative_channels(pixels: Shaped[np.ndarray, "... channels"]) -> int:
    """Count the channels, leaving out an opaque alpha and the copies of gray in RGB."""
    channel_count = pixels.shape[-1]
    if channel_count == 4 and pixels.size and pixels[..., 3].min() == pixels[..., 3].max() > 0:
        channel_count = 3
    if channel_count == 3 and all(np.array_equal(pixels[..., 0], pixels[..., c]) for c in (1, 2)):
        channel_count = 1
    return channel_count


def match_channel_count(colors: np.ndarray, channel_count: int) -> np.ndarray:
    """Return `colors` if they have `channel_count` channels, or else their gray in each."""
    if colors.shape[-1] == channel_count:
        return colors
    return np.repeat(colors.mean(axis=-1, keepdims=True), channel_count, axis=-1)


def _measure_intensity(windows: np.ndarray, white: float | None) -> IntensityStatistics:
    used_bits = int(np.bitwise_or.reduce(windows, None)) if windows.dtype.kind in "iu" else 0
    low, high = float(windows.min(initial=0)), float(windows.max(initial=0))
    return IntensityStatistics(windows.dtype.name, low, high, used_bits & -used_bits or 1, white)


def _find_saturated(blocks: np.ndarray, statistics: IntensityStatistics) -> np.ndarray:
    peak = statistics.peak
    fills_bit_depth = peak >= 255 and np.log2(peak + statistics.step) % 1 == 0
    if not (fills_bit_depth or peak in (1, statistics.white)):
        return np.zeros(blocks.shape[:2], bool)
    return ((blocks >= 0.99 * peak).mean(axis=2) > 0.25).any(axis=2)


def _read_windows(image: Micrograph) -> tuple[np.ndarray, np.ndarray]:
    """Return the window at the center of each cell of a grid, and the cells' boxes."""
    row_spans, column_spans = _build_grid(*image.size)
    windows, boxes = [], []
    for top, bottom in row_spans:
        rows = _get_central_span(top, bottom, image.size[0])
        band = np.atleast_3d(np.asarray(image[rows]))
        has_data = image.data_in(rows)
        for left, right in column_spans:
            region = (slice(None), _get_central_span(left, right, image.size[1]))
            if has_data is not None and not has_data[region].all():
                region = _find_valid_rectangle(has_data[:, left:right], left)
            if band[region].size:
                windows.append(_pad_window(band[region]))
                boxes.append(BoundingBox(top, left, bottom, right))
    shape = -1, WINDOW_SIZE, WINDOW_SIZE, band.shape[2]
    return np.array(windows, band.dtype).reshape(shape), np.array(boxes, int).reshape(-1, 4)


def _build_grid(height: int, width: int) -> list[list[tuple[int, int]]]:
    """Return the (start, stop) of each row and of each column of cells."""
    area = height * width
    cell_count = np.clip(area / (3 * WINDOW_SIZE) ** 2, _MIN_WINDOW_COUNT, _MAX_WINDOW_COUNT)
    cell_size = max(WINDOW_SIZE, (area / cell_count) ** 0.5, max(height, width) / cell_count)
    return [
        list(pairwise(map(int, np.linspace(0, side, max(1, round(side / cell_size)) + 1))))
        for side in (height, width)
    ]


def _get_central_span(start: int, stop: int, limit: int) -> slice:
    first = max(0, min((start + stop - WINDOW_SIZE) // 2, limit - WINDOW_SIZE))
    return slice(first, min(first + WINDOW_SIZE, limit))


def _find_valid_rectangle(has_data: np.ndarray, left: int) -> tuple[slice, slice]:
    """Find a rectangle of at most a window's size that holds data throughout."""
    columns = _find_first_run(has_data[has_data.sum(axis=1).argmax()])
    rows = _find_first_run(has_data[:, columns].min(axis=1, initial=True))
    return rows, slice(left + columns.start, left + columns.stop)


def _find_first_run(flags: np.ndarray) -> slice:
    start = int(flags.argmax())
    return slice(start, start + int(np.cumprod(flags[start : start + WINDOW_SIZE]).sum()))


def _pad_window(window: np.ndarray) -> np.ndarray:
    """Pad a small window to `WINDOW_SIZE` by reflection, which keeps its colors and texture."""
    if window.shape[:2] == (WINDOW_SIZE, WINDOW_SIZE):
        return window
    padding = (0, WINDOW_SIZE - window.shape[0]), (0, WINDOW_SIZE - window.shape[1]), (0, 0)
    return np.pad(window, padding, "symmetric")


def _sample_blocks(windows: np.ndarray) -> Shaped[np.ndarray, "windows points pixels channels"]:
    """Cut the same few small squares from each window."""
    window_count, channel_count = len(windows), windows.shape[3]
    side = WINDOW_SIZE // _BLOCK_SIZE
    indices = np.random.default_rng(0).permutation(side**2)[: _COLOR_COUNT // max(1, window_count)]
    blocks = windows.reshape(window_count, side, _BLOCK_SIZE, side, _BLOCK_SIZE, channel_count)
    blocks = blocks.swapaxes(2, 3)[:, indices // side, indices % side]
    return blocks.reshape(window_count, len(indices), _BLOCK_SIZE**2, channel_count)
