"""How an image's values differ from the training images', and how to undo that."""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from jaxtyping import Float

from coalscope.data.intensity import cast_values
from coalscope.data.micrograph import Pixels, Region

# An aging lamp or a reset camera explains changes up to these, in logarithms.
_MAX_EXPOSURE = 1.0  # the mean gain
_MAX_TINT = 0.45  # the range of the gains
_MAX_GAMMA = 0.6
# No model should notice differences below these, in the logarithms of corrected values.
_BRIGHTNESS_TOLERANCE = 0.04
_TINT_TOLERANCE = 0.015


@dataclass(frozen=True)
class Light:
    """A change of exposure, white balance, gamma and bit depth.

    In each channel, ``image / white = gain * (trained / trained_white) ** gamma``.

    Parameters
    ----------
    gains : tuple of float
        The gain of each channel.
    gamma : float
        The exponent of the tone curve, relative to that of the training images.
    white, trained_white : float
        The white level of the image, and of the training images.
    trained_dtype : str
        The dtype of the training images.

    Examples
    --------
    >>> light = Light(gains=(0.5,), white=4080)
    >>> light.undo(np.array([[0, 800]], np.uint16)).tolist()
    [[0, 100]]
    >>> light.describe()
    '12 bits read as 8 bits, exposure x0.50'
    """

    gains: tuple[float, ...] = (1.0,)
    gamma: float = 1.0
    white: float = 255.0
    trained_white: float = 255.0
    trained_dtype: str = "uint8"

    @property
    def is_same(self) -> bool:
        """Whether the values need no change."""
        return set(self.gains) == {1} and self.gamma == 1 and self.white == self.trained_white

    @property
    def is_extreme(self) -> bool:
        """Whether the change is larger than an aging lamp or a reset camera would explain."""
        log_gains = np.log(self.gains)
        return bool(
            abs(log_gains.mean()) > _MAX_EXPOSURE
            or np.ptp(log_gains) > _MAX_TINT
            or abs(np.log(self.gamma)) > _MAX_GAMMA
        )

    def is_near(self, other: Light) -> bool:
        """Return whether `other` differs from this light by less than a model should notice."""
        grays = np.array([[0.2], [0.8]]) * self.white
        log_ratios = np.log(self.relative(grays) / other.relative(grays))
        return bool(
            np.abs(log_ratios).max() < _BRIGHTNESS_TOLERANCE
            and np.ptp(log_ratios, axis=1).max() < _TINT_TOLERANCE
        )

    def relative(self, values: np.ndarray) -> Float[np.ndarray, "... channels"]:
        """Undo the light in `values`, of shape (..., channels), on a scale where white is 1."""
        scaled = values / np.multiply(self.white, self.gains)
        return scaled if self.gamma == 1 else np.sign(scaled) * np.abs(scaled) ** (1 / self.gamma)

    def undo(self, pixels: np.ndarray) -> np.ndarray:
        """Return pixels as the camera of the training images would have stored them.

        Parameters
        ----------
        pixels : ndarray of shape (H, W) or (..., C)
            Stored values of the image.

        Returns
        -------
        ndarray
            Of the same shape, and of `trained_dtype`. It is `pixels` itself if nothing differs.
        """
        if self.is_same and pixels.dtype == self.trained_dtype:
            return pixels
        planes = np.moveaxis(np.atleast_3d(np.asarray(pixels)), -1, 0)
        corrected = [self._undo_channel(channel, plane) for channel, plane in enumerate(planes)]
        return np.stack(corrected, axis=-1).reshape(pixels.shape)

    def describe(self) -> str:
        """Return the differences in words, or "" if there are none."""
        parts = []
        if self.white != self.trained_white:
            parts.append(f"{_format_depth(self.white)} read as {_format_depth(self.trained_white)}")
        if len(set(self.gains)) > 1:
            names = [f"channel {index}" for index in range(len(self.gains))]
            names = ["red", "green", "blue"] if len(names) == 3 else names
            parts += [f"{name} x{gain:.2f}" for name, gain in zip(names, self.gains, strict=True)]
        elif self.gains[0] != 1:
            parts.append(f"exposure x{self.gains[0]:.2f}")
        if self.gamma != 1:
            parts.append(f"gamma {self.gamma:.2f}")
        return ", ".join(parts)

    def _undo_channel(self, channel: int, plane: np.ndarray) -> np.ndarray:
        gain = self.gains[min(channel, len(self.gains) - 1)]  # gray may be saved as RGB
        light = replace(self, gains=(gain,))
        if plane.dtype in (np.uint8, np.uint16):
            return _get_lookup_table(light, 256**plane.itemsize).take(plane)
        return _correct_values(light, plane)


@dataclass(frozen=True)
class CorrectedView:
    """Pixels whose light is undone as they are read."""

    source: Pixels
    light: Light

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape

    def __getitem__(self, region: Region) -> np.ndarray:
        return self.light.undo(np.asarray(self.source[region]))


@lru_cache(maxsize=32)
def _get_lookup_table(light: Light, size: int) -> np.ndarray:
    return _correct_values(light, np.arange(size))


def _correct_values(light: Light, values: np.ndarray) -> np.ndarray:
    corrected = light.relative(np.asarray(values, float)) * light.trained_white
    return cast_values(corrected, light.trained_dtype)


def _format_depth(white: float) -> str:
    return "0 to 1" if white == 1 else f"{round(np.log2(white + 1))} bits"
