"""White levels: which stored value stands for white, in images of any bit depth.

A dtype does not determine it: most 16-bit files hold 10, 12 or 14 significant bits.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from math import gcd
from typing import NamedTuple, Self

import numpy as np

from coalscope._utils.errors import CoalscopeError
from coalscope._utils.validation import LUMINANCE_256THS, convert_to_gray
from coalscope.data.micrograph import Micrograph
from coalscope.data.tagged import tag_array

# The maximum of each image dtype. Floats and other integers have no inherent white level.
DTYPE_MAXIMA = {"bool": 1.0, "uint8": 255.0, "uint16": 65535.0}
_CAMERA_WHITES = (255.0, 1023.0, 4095.0, 16383.0, 65535.0)  # 8 to 16 bits
_CANDIDATE_WHITES = (1.0, *(2.0**bits - 1 for bits in (6, 8, 10, 12, 14, 16, 18, 20, 24, 32)))
_MAX_PEAK_RATIO = 4  # an image this much brighter than in training is on another scale
_MIN_PEAK_RATIO = 0.1  # and so is one this much darker
_MAX_OVERSHOOT = 2  # of a white level that was inferred: floats and brighter images can exceed it
_MIN_FILL = 1 / 40  # of a candidate white level, which an image's peak must reach
_STEP_SAMPLE_COUNT = 100  # values from which the quantization step is found


class IntensityStatistics(NamedTuple):
    """The value range of an image, which suffices to infer and check its white level."""

    dtype: str
    low: float
    high: float
    step: int  # the quantization step, such as 16 for 12 bits stored as 16; 0 if unknown
    white: float | None  # as the image states it

    @classmethod
    def from_image(cls, image: Image) -> IntensityStatistics:
        """Measure an array or a Micrograph. Statistics are returned unchanged."""
        if isinstance(image, IntensityStatistics):
            return image
        pixels = np.asarray(image.pixels[:] if isinstance(image, Micrograph) else image)
        low, high = pixels.min().item(), pixels.max().item()
        step = 0
        if pixels.dtype.kind in "iu" and pixels.itemsize > 1:
            step = gcd(low, high, *pixels.flat[:: pixels.size // _STEP_SAMPLE_COUNT + 1].tolist())
        return cls(pixels.dtype.name, low, high, step, getattr(image, "white", None))

    @property
    def peak(self) -> float:
        """The largest magnitude."""
        return float(max(self.high, -self.low))


type Image = np.ndarray | Micrograph | IntensityStatistics


def infer_white_level(images: Iterable[Image]) -> float:
    """Return the value that stands for white in images from one camera.

    Parameters
    ----------
    images : iterable of arrays or Micrographs
        Images of one dtype.

    Returns
    -------
    float
        The white level that the images state. Otherwise the maximum of the smallest bit depth
        that holds them all, out of 8, 10, 12, 14 and 16. Floats may also end at 1, and may
        overshoot 1 or 255.

    Examples
    --------
    >>> infer_white_level([np.uint16([[0, 3000]])]), infer_white_level([np.array([[0.2, 0.9]])])
    (4095.0, 1.0)
    """
    statistics = [IntensityStatistics.from_image(image) for image in images]
    if stated_whites := [image.white for image in statistics if image.white]:
        return float(max(stated_whites))
    dtype = statistics[0].dtype
    peak = max(image.peak for image in statistics)
    if dtype not in DTYPE_MAXIMA and peak <= 255 * _MAX_PEAK_RATIO:
        return 1.0 if peak <= _MAX_PEAK_RATIO else 255.0
    dtype_maximum = DTYPE_MAXIMA.get(dtype, _CAMERA_WHITES[-1])
    return min([white for white in _CAMERA_WHITES if peak <= white] + [dtype_maximum])


def infer_white_levels(statistics: Sequence[IntensityStatistics]) -> list[float]:
    """Return each image's stated white level, or else that of the brightest image of its dtype."""
    whites = {
        dtype: infer_white_level(
            image._replace(white=None) for image in statistics if image.dtype == dtype
        )
        for dtype in {image.dtype for image in statistics}
    }
    return [image.white or whites[image.dtype] for image in statistics]


def cast_values(values: np.ndarray, dtype: str) -> np.ndarray:
    """Cast floats to `dtype`, rounding and saturating if that is an integer type."""
    if np.dtype(dtype).kind in "iu":
        values = np.rint(values).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return values.astype(dtype)


def get_extreme_values(image: Image) -> np.ndarray:
    """Return an image's minimum and maximum, in its dtype and tagged with its stated white."""
    statistics = IntensityStatistics.from_image(image)
    extremes = np.array([statistics.low, statistics.high], statistics.dtype)
    return tag_array(extremes, white=statistics.white)


def to_integer_gray(image: Micrograph) -> tuple[np.ndarray, float]:
    """Return an image's luminance and its white level, as integers if it had 8 to 16 bits."""
    pixels = np.asarray(image.pixels)
    white = image.white or infer_white_level([image])
    if pixels.dtype == np.uint8 and pixels.shape[2:] in ((3,), (4,)):
        red, green, blue = (
            pixels[..., channel] * np.uint16(weight)
            for channel, weight in enumerate(LUMINANCE_256THS)
        )
        return red + green + blue, 256 * white
    pixels = convert_to_gray(pixels, image.name)

    def quantize_exactly(values: np.ndarray, maximum: float) -> np.ndarray | None:
        values = values * (maximum / white)
        rounded = np.rint(values)
        is_exact = np.abs(values - rounded) <= 2 * np.finfo(values.dtype).eps * rounded
        return rounded if is_exact.all() and rounded.max() <= maximum else None

    if pixels.dtype in (np.float32, np.float64):
        for maximum in 255, 255 * 256, int(white) if 255 < white < 65535 else 65535:
            if quantize_exactly(pixels[0], maximum) is None:  # one row rejects most, at no cost
                continue
            if (rounded := quantize_exactly(pixels, maximum)) is not None:
                return rounded.astype(np.min_scalar_type(maximum)), maximum
    return pixels, white


def to_unit_gray(image: Micrograph) -> np.ndarray:
    """Return an image's luminance as float32, where white is 1."""
    return np.divide(*to_integer_gray(image), dtype=np.float32)


@dataclass(frozen=True)
class IntensityRange:
    """The bit depth of a model's training images, and the range of values that it can accept.

    Attributes
    ----------
    default_white : float
        The white level of every dtype that is in neither `dtypes` nor `DTYPE_MAXIMA`.
    min_peak, max_peak : float
        The range of the training images' peaks, where white is 1.
    dtypes : tuple of str
        The training images' dtypes.
    whites : tuple of float
        The white level of each of `dtypes`.
    signed : bool
        Whether some training values are negative.
    step : int
        The training images' quantization step, or 0 if it is unknown.
    dtype_only : bool
        Whether the dtype alone determines an image's white level, whatever the image states.
    """

    default_white: float
    min_peak: float
    max_peak: float
    dtypes: tuple[str, ...]
    whites: tuple[float, ...]
    signed: bool = False
    step: int = 0
    dtype_only: bool = False

    @classmethod
    def from_images(cls, images: Iterable[Image]) -> Self:
        """Learn the range from training images."""
        statistics = [IntensityStatistics.from_image(image) for image in images]
        unbounded = [image for image in statistics if image.dtype not in DTYPE_MAXIMA]
        default_white = infer_white_level(unbounded) if unbounded else 1.0
        whites = dict.fromkeys(sorted({image.dtype for image in statistics}), default_white)
        for dtype in whites.keys() & DTYPE_MAXIMA:
            whites[dtype] = infer_white_level(image for image in statistics if image.dtype == dtype)
        peaks = [image.peak / (image.white or whites[image.dtype]) for image in statistics]
        return cls(
            default_white,
            min(peaks),
            max(peaks),
            dtypes=tuple(whites),
            whites=tuple(whites.values()),
            signed=any(image.low < 0 for image in statistics),
            step=gcd(*(image.step for image in statistics)),
        )

    @property
    def finest_dtype(self) -> str:
        """The one of `dtypes` that resolves the most levels."""
        return max(self.dtypes, key=lambda name: (name.startswith("float"), self.get_white(name)))

    def get_white(self, dtype: np.dtype | str) -> float:
        """Return the white level of images of `dtype`."""
        name = dtype if isinstance(dtype, str) else dtype.name
        if name in self.dtypes:
            return self.whites[self.dtypes.index(name)]
        return DTYPE_MAXIMA.get(name, self.default_white)

    def get_image_white(self, statistics: IntensityStatistics) -> float:
        """Return the white level that an image states, or else that of its dtype."""
        return (not self.dtype_only and statistics.white) or self.get_white(statistics.dtype)

    def get_span(self) -> tuple[float, float]:
        """Return (0, 1), or a power of two if the images overflow that or fill only a quarter."""
        peak = self.max_peak
        maximum = 1.0 if peak == 0 or 0.25 < peak <= 1 else float(2 ** np.ceil(np.log2(peak)))
        return -maximum if self.signed else 0.0, maximum

    def assign_white(self, image: Micrograph) -> Micrograph:
        """Return `image` with its white level set to that from `get_image_white`."""
        return replace(image, white=self.get_image_white(IntensityStatistics.from_image(image)))

    def convert_image(self, image: Micrograph) -> Micrograph:
        """Read `image` and rescale it to a training dtype, unless it already has one."""
        pixels = np.asarray(image.pixels[:])
        if pixels.dtype.name not in self.dtypes:
            factor = self.get_white(self.finest_dtype) / infer_white_level([image])
            pixels = cast_values(pixels * np.float32(factor), self.finest_dtype)
        return replace(image, pixels=pixels, white=self.get_white(pixels.dtype))

    def list_candidate_whites(
        self, statistics: IntensityStatistics, inferred_white: float
    ) -> list[float]:
        """List the white levels that an image might have, the most plausible first.

        `inferred_white` is the image's entry in `infer_white_levels`.
        """
        trained_white = self.get_white(self.finest_dtype)
        if statistics.dtype == self.finest_dtype == "uint8":
            return [trained_white]

        def can_hold(white: float) -> bool:
            return _MIN_FILL * white < statistics.peak <= _MAX_OVERSHOOT * white

        step_ratio = (statistics.step or 1) / (self.step or 1)
        shifted_white = (trained_white + 1) * step_ratio - 1  # the low bits show a bit shift
        preferred = [shifted_white] if shifted_white in _CANDIDATE_WHITES else []
        if statistics.dtype == self.finest_dtype:
            preferred.append(trained_white)
        elif step_ratio <= 1 or statistics.peak > shifted_white or statistics.dtype == "uint8":
            preferred = []
        if statistics.white is None:
            inferred_white = next(filter(can_hold, preferred), inferred_white)
        whites = dict.fromkeys([inferred_white, *filter(can_hold, _CANDIDATE_WHITES)])
        return [self._snap_to_bit_shift(white, statistics.step) for white in whites]

    def check_image(self, image: Image, name: str) -> None:
        """Raise if an image's values are clearly on another scale than the training images'."""
        statistics = IntensityStatistics.from_image(image)
        if statistics.dtype in DTYPE_MAXIMA and statistics.dtype in self.dtypes:
            return
        white = self.get_white(statistics.dtype)
        peak = statistics.peak / white
        is_too_bright = peak > _MAX_PEAK_RATIO * max(self.max_peak, 1)
        is_too_dark = white > 1 and 0 < peak < _MIN_PEAK_RATIO * self.min_peak
        if is_too_bright or is_too_dark:
            raise self._make_range_error(statistics, name)

    def check_images(
        self, statistics: Sequence[IntensityStatistics], get_name: Callable[[int], str]
    ) -> None:
        """Check each image, and raise if the images of a dtype together have another bit depth."""
        indices_by_dtype: dict[str, list[int]] = {}
        for index, image in enumerate(statistics):
            has_fixed_depth = image.dtype in ("uint8", "bool") and image.dtype in self.dtypes
            if not has_fixed_depth and (self.dtype_only or not image.white):
                self.check_image(image, get_name(index))
                indices_by_dtype.setdefault(image.dtype, []).append(index)
        for indices in indices_by_dtype.values():
            brightest_index = max(indices, key=lambda index: statistics[index].peak)
            step = gcd(*(statistics[index].step for index in indices))
            combined = statistics[brightest_index]._replace(step=step)
            if not self.dtype_only and self._has_other_depth(combined):
                raise self._make_range_error(combined, get_name(brightest_index))

    def _snap_to_bit_shift(self, white: float, step: int) -> float:
        """Prefer a bit shift, such as 16 x 4095 for 65535, where the low bits show one."""
        trained_white = self.get_white(self.finest_dtype)
        ratio = (white + 1) / (trained_white + 1)
        is_shift = step >= ratio if ratio > 1 else (self.step or 1) >= 1 / ratio
        return trained_white * ratio if is_shift and 1 not in (white, trained_white) else white

    def _has_other_depth(self, statistics: IntensityStatistics) -> bool:
        white = self.get_white(statistics.dtype)
        peak = statistics.peak / white
        is_training_dtype = statistics.dtype in self.dtypes
        has_fewer_bits = peak > 0 and infer_white_level([statistics]) < white
        if white > 1 and peak > max(1, _MAX_OVERSHOOT * self.max_peak):
            return True
        if not is_training_dtype and statistics.dtype == "uint16":
            return has_fewer_bits and statistics.step < 256  # 8 bits spread over 16 are only dark
        if is_training_dtype and self.step and statistics.step and statistics.low < statistics.high:
            shift = statistics.step / self.step  # a bit shift shows in the lowest bits
            is_shifted_up = shift >= 4 and white < 65535 and peak / shift >= self.min_peak / 2
            if is_shifted_up or (shift <= 1 / 4 and has_fewer_bits):
                return True
        return has_fewer_bits and peak < 0.75 * self.min_peak

    def _make_range_error(self, statistics: IntensityStatistics, name: str) -> CoalscopeError:
        dtype = statistics.dtype
        return CoalscopeError(
            f"{name} holds {dtype} values in the range {statistics.low:g} to {statistics.high:g}, "
            f"but this model was fitted on {', '.join(self.dtypes)} images and expects "
            f"{dtype} in the range 0 to {self.get_white(dtype):g}. Rescale it, or state "
            "its bit depth, as in Micrograph(image, white=4095)."
        )
