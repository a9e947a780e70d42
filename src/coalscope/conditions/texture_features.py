"""Texture features of square windows, chosen so that a change of light can be undone in them."""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Shaped

WINDOW_SIZE = 64  # pixels
_LEVEL_COUNT = 5  # of the Haar pyramid: details of 1, 2, 4, 8 and 16 pixels
_QUANTILES = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
_MAX_UNIFORM_RANGE = 0.03  # the interquartile range within one phase, over its brightness
_MAX_SHADING_RANGE = 0.15  # the range that shading can cause in a window, over its brightness
_MAX_FEATURELESS_EDGE = 0.008  # over the brightness

type LevelFeatures = Float[np.ndarray, "windows levels"]
type Planes = Float[np.ndarray, "windows side side"]


class TextureFeatures(NamedTuple):
    """The features of some windows. All but `coherence` and `skewness` are in stored values.

    Attributes
    ----------
    mean_color : ndarray of shape (windows, channels)
    quantiles : ndarray of shape (windows, 5)
        Of the brightness, at 5, 25, 50, 75 and 95%.
    hue_deviation : ndarray of shape (windows,)
        The standard deviation of color, apart from brightness.
    mean_gradient, rms_gradient, low_gradient : ndarray of shape (windows, levels)
        At each level of a Haar pyramid: the mean gradient magnitude; its root mean square, which
        edges dominate; and the mean of its lower half, which edges do not affect.
    coherence : ndarray of shape (windows, levels)
        Of the structure tensor: 0 if the gradients are isotropic, and 1 if they are parallel.
    skewness : ndarray of shape (windows, levels)
        Of the Laplacian: from -1 for dark specks and lines to 1 for bright ones.
    """

    mean_color: Float[np.ndarray, "windows channels"]
    quantiles: Float[np.ndarray, "windows 5"]
    hue_deviation: Float[np.ndarray, " windows"]
    mean_gradient: LevelFeatures
    rms_gradient: LevelFeatures
    low_gradient: LevelFeatures
    coherence: LevelFeatures
    skewness: LevelFeatures

    @classmethod
    def from_windows(cls, windows: Shaped[np.ndarray, "windows 64 64 channels"]) -> Self:
        """Measure square windows of `WINDOW_SIZE`."""
        planes = np.ascontiguousarray(np.moveaxis(windows, 3, 0), np.float32)
        pyramid = [planes.mean(axis=0)]
        for _ in range(_LEVEL_COUNT - 1):
            pyramid.append(_downsample_planes(pyramid[-1]))
        level_features = np.transpose([_measure_level(level) for level in pyramid], (1, 2, 0))
        sorted_values = np.sort(_flatten_planes(pyramid[2]))
        quantiles = sorted_values[:, (_QUANTILES * sorted_values.shape[1]).astype(int)]
        planes = _downsample_planes(_downsample_planes(_downsample_planes(planes)))
        noise = level_features[0][:, 0] / 10  # what remains of pixel noise in means of 8 x 8
        hue_deviation = np.sqrt((_compute_hue_variance(planes) - noise**2).clip(0))
        return cls(_compute_plane_means(planes).T, quantiles, hue_deviation, *level_features)

    def find_uniform(self) -> Bool[np.ndarray, " windows"]:
        """Return whether each window lies mostly within one untextured phase."""
        _, lower, median, upper, _ = self.quantiles.T
        return upper - lower <= _MAX_UNIFORM_RANGE * np.abs(median) + self.low_gradient[:, 0]

    def find_featureless(self) -> Bool[np.ndarray, " windows"]:
        """Return whether each window shows nothing but pixel noise and a little shading."""
        noise = self.mean_gradient[:, 0] / 8  # means of 8 x 8 pixels keep an eighth of white noise
        # Shading is a parallel gradient, so only the incoherent part counts as an edge.
        edge = self.rms_gradient[:, 3] * np.sqrt((1 - self.coherence[:, 3]).clip(0.1))
        lowest, _, median, _, highest = self.quantiles.T
        is_flat = highest - lowest <= 6 * noise + _MAX_SHADING_RANGE * np.abs(median)
        return is_flat & (edge <= 1.6 * noise + _MAX_FEATURELESS_EDGE * np.abs(median))


def _measure_level(gray: Planes) -> list[np.ndarray]:
    diagonal = gray[:, ::2, ::2] - gray[:, 1::2, 1::2]  # the Roberts cross operator
    antidiagonal = gray[:, ::2, 1::2] - gray[:, 1::2, ::2]
    energy = diagonal**2 + antidiagonal**2
    gradients = np.sort(_flatten_planes(np.sqrt(energy)))
    anisotropy = np.hypot(
        _compute_plane_means(diagonal**2 - antidiagonal**2),
        2 * _compute_plane_means(diagonal * antidiagonal),
    )
    neighbors = gray[:, 2:, 1:-1] + gray[:, :-2, 1:-1] + gray[:, 1:-1, 2:] + gray[:, 1:-1, :-2]
    laplacian = gray[:, 1:-1, 1:-1] - neighbors / 4
    signed_energy = _compute_plane_means(laplacian * np.abs(laplacian))
    return [
        gradients.mean(axis=1),
        np.sqrt(_compute_plane_means(energy)),
        gradients[:, : gradients.shape[1] // 2].mean(axis=1),
        _divide_safely(anisotropy, _compute_plane_means(energy)),
        _divide_safely(signed_energy, _compute_plane_means(laplacian**2)),
    ]


def _compute_hue_variance(planes: Float[np.ndarray, "channels windows side side"]) -> np.ndarray:
    means = _compute_plane_means(planes)
    white_balanced = planes * _divide_safely(means.mean(axis=0), means)[..., None, None]
    return _compute_plane_means(white_balanced.var(axis=0))


def _downsample_planes(planes: np.ndarray) -> np.ndarray:
    rows = planes[..., ::2, :] + planes[..., 1::2, :]
    return (rows[..., ::2] + rows[..., 1::2]) / 4


def _flatten_planes(planes: Planes) -> np.ndarray:
    return planes.reshape(len(planes), planes.shape[1] * planes.shape[2])


def _compute_plane_means(planes: np.ndarray) -> np.ndarray:
    return planes.mean(axis=(-2, -1))


def _divide_safely(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return numerator / np.where(denominator == 0, 1, denominator)
