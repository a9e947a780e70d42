"""The colors of the training images, as a Gaussian mixture over their logarithms."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float

type LogColors = Float[np.ndarray, "points channels"]


class ColorSpread(NamedTuple):
    """Standard deviations of a log color: common to all channels, and between them."""

    brightness: float
    tint: float

    def get_covariance(self, channel_count: int) -> Float[np.ndarray, "channels channels"]:
        """Return the covariance matrix of log colors with this spread."""
        ones = np.ones((channel_count, channel_count))
        tint_projection = np.eye(channel_count) - ones / channel_count
        return self.brightness**2 * ones + self.tint**2 * tint_projection

    def get_cholesky_factor(self, channel_count: int) -> Float[np.ndarray, "channels channels"]:
        """Return the matrix that maps standard normal vectors to log colors with this spread."""
        return np.linalg.cholesky(self.get_covariance(channel_count))

    def standardize_colors(self, log_colors: LogColors) -> LogColors:
        """Express log colors in units of this spread."""
        return log_colors @ np.linalg.inv(self.get_cholesky_factor(log_colors.shape[1])).T


_DISTINCT_SPREAD = ColorSpread(0.1, 0.025)  # colors this far apart are different colors
_PHASE_SPREAD = ColorSpread(0.08, 0.012)  # colors this close are shades of one phase
_JITTER_SPREAD = ColorSpread(0.02, 0.005)  # a change of light that no model should notice
_OUTLIER_SPREAD = ColorSpread(1.0, 0.2)  # dirt, scale bars and whatever else matches no phase
_OUTLIER_FRACTION = 0.02
_NOISE_PROBABILITIES = {0.0: 0.9, 3.0: 0.1}  # by the noise's standard deviation, in 8-bit levels
_MIN_FULL_WEIGHT_AREA = 0.03  # a color that covers a smaller fraction of an image weighs less
_COMPONENT_COUNT = 16
_COLORS_PER_FIELD = 320
_MAX_POOLED_FIELDS = 5  # further fields add no colors to a pooled sample
_FITTED_POINT_COUNT = 4000
_FIT_TOLERANCE = 3e-3  # of the mean log likelihood, in nats


class WeightedColors(NamedTuple):
    """A sample of colors, weighted by inverse density so that each distinct color counts once.

    A phase says as much about the light in a tenth of a field as in all of it, and a million
    pixels of one phase say no more than a thousand.

    Attributes
    ----------
    log_colors : ndarray of shape (points, channels)
    weights : ndarray of shape (points,)
    diversity : float
        The effective number of distinct colors (the inverse Simpson index).
    """

    log_colors: LogColors
    weights: Float[np.ndarray, " points"]
    diversity: float

    @classmethod
    def from_log_colors(cls, log_colors: LogColors, field_count: int = 1) -> Self:
        """Subsample and weight the colors of `field_count` fields, independently of their order."""
        count = min(len(log_colors), _COLORS_PER_FIELD * min(field_count, _MAX_POOLED_FIELDS))
        order = np.argsort(log_colors @ np.sqrt(np.arange(2, 2 + log_colors.shape[1])))
        log_colors = log_colors[order[((np.arange(count) + 0.5) * len(order) / count).astype(int)]]
        points = _DISTINCT_SPREAD.standardize_colors(log_colors - log_colors[0]).astype(np.float32)
        half_norms = (points**2).sum(axis=1) / 2
        kernel = np.exp((points @ points.T - half_norms - half_norms[:, None]).clip(-30))
        densities = kernel.mean(axis=1, dtype=float)
        weights = 1 / (count * (densities + _MIN_FULL_WEIGHT_AREA))
        return cls(log_colors, weights, 1 / densities.mean())


@dataclass(frozen=True, eq=False)
class ColorMixture:
    """A Gaussian mixture over the logarithms of colors, where white is 1."""

    means: Float[np.ndarray, "components channels"]
    precisions: Float[np.ndarray, "components channels channels"]
    weights: Float[np.ndarray, " components"]

    @classmethod
    def from_colors(cls, images: Sequence[WeightedColors]) -> Self:
        """Fit the mixture to the weighted colors of the training images."""
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.mixture import GaussianMixture  # imported here: prediction does not need it

        log_colors = np.concatenate([image.log_colors for image in images])
        weights = np.concatenate([image.weights for image in images])
        channel_count = log_colors.shape[1]
        rng = np.random.default_rng(0)
        points = rng.choice(log_colors, _FITTED_POINT_COUNT, p=weights / weights.sum())
        jitter = _JITTER_SPREAD.get_cholesky_factor(channel_count)
        points += rng.normal(size=points.shape) @ jitter.T
        # Whitened, so that the k-means initialization resolves tints as well as brightness.
        whitened = GaussianMixture(_COMPONENT_COUNT, tol=_FIT_TOLERANCE, random_state=0)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            whitened.fit(_DISTINCT_SPREAD.standardize_colors(points))
        factor = _DISTINCT_SPREAD.get_cholesky_factor(channel_count)
        means = whitened.means_ @ factor.T
        covariances = factor @ whitened.covariances_ @ factor.T
        # Each component gets a noisy copy. Without it, another gamma would explain away noise.
        noisy_covariances = [
            covariances
            + np.eye(channel_count) * ((level / 255 / np.exp(means)).clip(max=0.5) ** 2)[:, None]
            for level in _NOISE_PROBABILITIES
        ]
        return cls(
            np.concatenate([means] * len(_NOISE_PROBABILITIES)),
            np.linalg.inv(np.concatenate(noisy_covariances)),
            np.outer([*_NOISE_PROBABILITIES.values()], whitened.weights_).ravel(),
        )

    @property
    def information_vectors(self) -> Float[np.ndarray, "components channels"]:
        """Each component's precision times its mean."""
        return (self.precisions @ self.means[..., None])[..., 0]

    @property
    def outlier_density(self) -> float:
        """The density that any color has at least, so that a few outliers decide nothing."""
        covariance = _OUTLIER_SPREAD.get_covariance(self.means.shape[1])
        return _OUTLIER_FRACTION / np.linalg.det(2 * np.pi * covariance) ** 0.5

    @property
    def component_similarity(self) -> Float[np.ndarray, "components components"]:
        """How far each two components are shades of one phase, at one level of noise."""
        means = _PHASE_SPREAD.standardize_colors(self.means[:_COMPONENT_COUNT])
        similarity = np.exp(-((means - means[:, None]) ** 2).sum(axis=2) / 2)
        return np.kron(np.eye(len(_NOISE_PROBABILITIES)), similarity)

    def compute_densities(
        self, log_colors: np.ndarray
    ) -> Float[np.ndarray, "... points components"]:
        """Return each component's density at each color."""
        vectors = self.information_vectors
        log_determinants = np.linalg.slogdet(self.precisions / (2 * np.pi))[1]
        products = log_colors[..., None] * log_colors[..., None, :]
        products = products.reshape(*log_colors.shape[:-1], log_colors.shape[-1] ** 2)
        exponents = products @ (self.precisions.reshape(len(vectors), -1).T / -2)
        exponents += log_colors @ vectors.T
        exponents += (log_determinants - (vectors * self.means).sum(axis=1)) / 2
        return np.exp(exponents.astype(np.float32).clip(-30, 60))

    def find_inliers(self, log_colors: np.ndarray) -> np.ndarray:
        """Return whether each color is more likely a training color than an outlier."""
        return self.compute_densities(log_colors) @ self.weights > self.outlier_density
