"""The standardization of pixel values, with statistics that are fixed at `fit`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Float32, Real
from numpy.typing import DTypeLike

from coalscope._utils.errors import CoalscopeError
from coalscope.conditions.sample import count_informative_channels
from coalscope.data.intensity import IntensityRange

_MIN_SPREAD = 1e-9  # of white; a channel with a smaller deviation is constant, and is not scaled


@dataclass(frozen=True)
class Preprocessing:
    """The training images' intensity range, channel statistics and pixel size in µm.

    `mean` and `spread`, the standard deviation, are on a scale where white is 1.
    """

    intensity: IntensityRange
    mean: tuple[float, ...]
    spread: tuple[float, ...]
    pixel_size: float | None = None

    @classmethod
    def from_samples(
        cls,
        samples: Sequence[Real[np.ndarray, "pixels channels"]],
        intensity: IntensityRange,
        pixel_size: float | None = None,
    ) -> Self:
        """Estimate the statistics from `samples` of each training image's pixels."""
        pixels = np.concatenate([x / np.float64(intensity.get_white(x.dtype)) for x in samples])
        spread = pixels.std(axis=0)
        spread[spread < _MIN_SPREAD] = 1
        return cls(intensity, tuple(pixels.mean(0).tolist()), tuple(spread.tolist()), pixel_size)

    @property
    def channels(self) -> int:
        """The number of channels in an image."""
        return len(self.mean)

    def resolve_dtype(self, dtype: DTypeLike | None) -> np.dtype:
        """Return `dtype`, or if it is None, the dtype of the training images."""
        if dtype is not None:
            return np.dtype(dtype)
        dtypes = self.intensity.dtypes
        if len(set(map(self.intensity.get_white, dtypes))) > 1:
            raise CoalscopeError(
                f"The model was fitted on {dtypes} images, whose white levels differ. "
                "Pass one of them as dtype."
            )
        return np.dtype(dtypes[0])

    def standardize(
        self, values: Float32[np.ndarray, "*n H W C"], dtype: np.dtype
    ) -> Float32[np.ndarray, "*n H W C"]:
        """Standardize `values` that were stored as `dtype`, on the host."""
        # NumPy broadcasts slowly over an axis as short as the channels, so these are tiled.
        statistics = np.array([self.mean, self.spread], np.float32)
        mean, spread = np.repeat(statistics[:, None], values.shape[-2], axis=1)
        return (values / np.float32(self.intensity.get_white(dtype)) - mean) / spread


def select_channels(image: np.ndarray, channels: int, name: str) -> np.ndarray:
    """Return `image` as (H, W, channels). Only redundant channels may be dropped."""
    image = np.atleast_3d(image)
    channel_count = image.shape[2]
    if channel_count != channels and not (
        count_informative_channels(image) <= channels < channel_count
    ):
        raise CoalscopeError(
            f"{name} has {channel_count} channel(s), but the model's images have {channels}. "
            "Use one kind of image, grey or colour, with the channels on the last axis."
        )
    return image[..., :channels]
