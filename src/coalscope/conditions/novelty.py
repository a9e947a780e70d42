"""Novelty detection: each window's distance from its nearest neighbors among the training windows.

Noise, focus and compression change an image's finest detail. Another material changes its coarser
structure and its colors as well. So the distance over all features can only make an image doubtful,
and only the distance in structure can make it unfamiliar.

References
----------
Sun, Ming, Zhu and Li (2022), Out-of-distribution detection with deep nearest neighbors, ICML.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int

from coalscope.conditions.light import Light
from coalscope.conditions.sample import match_channel_count
from coalscope.conditions.texture_features import TextureFeatures

# In units where a distance of 1 is an obvious difference to the eye.
type Features = Float[np.ndarray, "windows features"]

_MAX_STORED_WINDOWS = 1024
_MAX_VALIDATION_IMAGES = 256  # that are held out in turn to set the thresholds
_WINDOWS_PER_NEIGHBOR = 64  # one more neighbor is averaged for each so many training windows
_STRUCTURE_START = 12  # the columns before it describe the finest detail
_NOISE_COLUMNS = (0, 1, 4)  # the amplitude at two levels, and the falloff between them
_MEDIAN_COLUMN = 27
_TINT_START = 30
_MAX_FEATURE_DIFFERENCE = 0.8  # no single feature can make a window novel
_MAX_UNIFORM_DISTANCE = 0.4  # between two windows of one untextured phase
_MIN_CONTRAST = 0.006  # over the mean brightness; fainter detail is lost in rounding
_MIN_UNIFORM_FRACTION = 0.05  # of the training windows, for uniform ones to be represented
_REFUSAL_MARGIN = 0.3  # beyond the baseline distance: the variation between a material's specimens
_SINGLE_IMAGE_MARGIN = 0.5  # a further margin, divided by the number of training images
_MIN_REFUSAL_DISTANCE = 0.68  # however alike the training images are


class WindowDistances(NamedTuple):
    """Each window's distance from the training windows: in all features, and in structure."""

    overall: Float[np.ndarray, " windows"]
    structure: Float[np.ndarray, " windows"]


@dataclass(frozen=True, eq=False)
class NoveltyDetector:
    """Windows of the training images, and the distances at which new images become novel.

    Attributes
    ----------
    features : ndarray of shape (windows, features)
    image_indices : ndarray of shape (windows,)
        The training image of each window.
    mean_brightness : float
        Of the training images, where white is 1.
    has_uniform_windows : bool
        Whether some windows lie within one untextured phase.
    doubt_distance : float
        The mean overall distance above which an image is doubtful.
    region_distance, window_distance : float
        The distance in structure above which adjacent windows, and a single one, are novel.
    baseline_distance : float
        The median distance in structure of a training window from the others.
    refusal_distance : float
        The mean distance in structure above which an image shows another material.
    """

    features: Features
    image_indices: Int[np.ndarray, " windows"]
    mean_brightness: float
    has_uniform_windows: bool
    doubt_distance: float
    region_distance: float
    window_distance: float
    baseline_distance: float
    refusal_distance: float

    @classmethod
    def from_textures(
        cls,
        textures: Sequence[TextureFeatures],
        lights: Sequence[Light],
        initial: Self | None = None,
    ) -> Self:
        """Store training windows, and set the thresholds by leaving out one image at a time."""
        pairs = list(zip(textures, lights, strict=True))
        levels = [np.abs(texture.quantiles).mean() / light.white for texture, light in pairs]
        brightness = initial.mean_brightness if initial else float(np.mean(levels)) or 1.0
        images = [_compute_features(texture, light, brightness) for texture, light in pairs]
        is_uniform = np.concatenate([texture.find_uniform() for texture in textures])
        has_uniform_windows = bool(is_uniform.mean() > _MIN_UNIFORM_FRACTION)
        if initial:
            indices = initial.image_indices
            images += [initial.features[indices == index] for index in np.unique(indices)]
            has_uniform_windows |= initial.has_uniform_windows
        features = np.concatenate(images)
        image_indices = np.repeat(np.arange(len(images)), [len(image) for image in images])
        stored = np.random.default_rng(0).permutation(len(features))[:_MAX_STORED_WINDOWS]
        # The quarters of a single image stand in for other images.
        folds = image_indices if len(images) > 1 else np.arange(len(features)) * 4 // len(features)
        held_out = [
            _compute_distances(features[folds == fold], features[stored[folds[stored] != fold]])
            for fold in np.unique(folds)[:: 1 + len(images) // _MAX_VALIDATION_IMAGES]
            if (folds[stored] != fold).any()
        ] or [WindowDistances(np.zeros(1), np.zeros(1))]
        return cls(
            features[stored],
            image_indices[stored],
            brightness,
            has_uniform_windows,
            *_compute_doubt_thresholds(held_out, len(images), len(features)),
            *compute_refusal_thresholds(features[stored], image_indices[stored]),
        )

    def compute_distances(self, textures: TextureFeatures, light: Light) -> WindowDistances:
        """Compare an image's windows, with `light` undone, with the training windows."""
        features = _compute_features(textures, light, self.mean_brightness)
        return _compute_distances(features, self.features)

    def compute_mean_distance(self, textures: TextureFeatures, light: Light) -> float:
        """Return the mean of the overall distances alone, which takes half the time."""
        features = _compute_features(textures, light, self.mean_brightness)
        return float(_compute_neighbor_distances(features, self.features).mean())

    def is_known_uniform_phase(self, textures: TextureFeatures, light: Light) -> bool:
        """Return whether a featureless image could be an untextured training phase."""
        features = _compute_features(textures, light, self.mean_brightness)
        noise, coarser_noise = self.features[:, :2].T
        if textures.rms_gradient.max() == 0:  # only drawings are perfectly flat
            return bool(np.quantile(noise, 0.9) < features[0, 0] + 1e-3)
        columns = np.r_[*_NOISE_COLUMNS, _MEDIAN_COLUMN, _TINT_START : features.shape[1] - 1]
        distances = _compute_neighbor_distances(features[:, columns], self.features[:, columns], 1)
        if np.median(distances) < _MAX_UNIFORM_DISTANCE:
            return True
        # A phase that never fills a training window can be recognized only by its noise.
        is_white_noise = np.quantile(coarser_noise - noise, 0.75) < 0.7 * np.log(0.9)
        is_equally_noisy = abs(np.median(noise) - np.median(features[:, 0])) < 0.5
        return bool(is_equally_noisy and (is_white_noise or not self.has_uniform_windows))


def compute_refusal_thresholds(
    features: Features, image_indices: Int[np.ndarray, " windows"]
) -> tuple[float, float]:
    """Return `baseline_distance` and `refusal_distance` for the stored training windows."""
    structure = features[:, _STRUCTURE_START:]
    if len(structure) < 2:
        return 0.0, float("inf")
    is_same_window = np.eye(len(structure), dtype=bool)[::4]
    baseline = np.median(
        _compute_neighbor_distances(structure[::4], structure, None, is_same_window)
    )
    indices = np.unique(image_indices)
    margin = (_REFUSAL_MARGIN + _SINGLE_IMAGE_MARGIN / len(indices)) * (1 + 16 / len(structure))
    threshold = max(baseline + margin, _MIN_REFUSAL_DISTANCE)
    if len(indices) > 2:
        is_same_image = image_indices[:, None] == image_indices
        distances = _compute_neighbor_distances(structure, structure, None, is_same_image)
        means = [distances[image_indices == index].mean() for index in indices]
        # The method rounds down, so that one atypical image does not admit every material.
        threshold = max(threshold, 1.1 * np.quantile(means, 0.95, method="lower"))
    return float(baseline), float(threshold)


def _compute_doubt_thresholds(
    held_out: list[WindowDistances], image_count: int, window_count: int
) -> tuple[float, float, float]:
    """Set thresholds a little beyond the held-out distances, and wider for little training data."""
    overall = np.quantile([image.overall.mean() for image in held_out], 0.9)
    structure = max(image.structure.mean() for image in held_out)
    extreme_window = np.quantile(np.concatenate([image.structure for image in held_out]), 0.995)
    widening = 1 + 16 / window_count
    doubt_distance = np.clip(1.15 * overall, 0.75 + 0.35 / image_count, 1.2) * widening**0.5
    region_distance = 1.1 * max(structure, 1.0) * widening
    window_distance = max(1.1 * extreme_window, 1.2 * region_distance)
    return float(doubt_distance), float(region_distance), float(window_distance)


def _compute_features(textures: TextureFeatures, light: Light, brightness: float) -> Features:
    """Undo `light` in texture features, and scale them. Stored models depend on these columns."""
    min_contrast = _MIN_CONTRAST * brightness
    stored_color = np.abs(match_channel_count(textures.mean_color, len(light.gains)))
    stored_color = stored_color + 1e-6 * light.white
    color = light.relative(stored_color)
    slope = (color.mean(axis=1) / stored_color.mean(axis=1) / light.gamma)[:, None]

    def get_log_contrast(contrast: np.ndarray) -> np.ndarray:
        return np.log(np.hypot(slope * contrast, min_contrast))

    gradient = get_log_contrast(textures.mean_gradient)
    roughness = get_log_contrast(textures.low_gradient)
    edginess = get_log_contrast(textures.rms_gradient) - gradient
    visibility = 1 - min_contrast / np.exp(gradient)
    coherence = textures.coherence * visibility
    skewness = textures.skewness * visibility
    ratios = np.abs(textures.quantiles) / stored_color.mean(axis=1, keepdims=True)
    quantiles = color.mean(axis=1, keepdims=True) * ratios ** (1 / light.gamma)
    log_color = np.log(color + 0.1 * brightness)
    falloff = np.diff(gradient)
    fine = [0.7 * roughness, 0.7 * gradient, 1.5 * falloff, 2 * edginess, coherence, skewness]
    coarse = [0.7 * roughness, falloff, 1.5 * edginess, 0.7 * coherence, 0.7 * skewness]
    return np.column_stack(
        [
            *(feature[:, :2] for feature in fine),
            *(feature[:, 2:4] for feature in coarse),
            0.5 * gradient[:, 2:],
            1.5 * np.log(quantiles + 0.1 * brightness),
            10 * (log_color - log_color.mean(axis=1, keepdims=True)),
            get_log_contrast(textures.hue_deviation[:, None]) * (len(light.gains) > 1),
        ]
    ).astype(np.float32)


def _compute_distances(features: Features, reference: Features) -> WindowDistances:
    return WindowDistances(
        _compute_neighbor_distances(features, reference),
        _compute_neighbor_distances(
            features[:, _STRUCTURE_START:], reference[:, _STRUCTURE_START:]
        ),
    )


def _compute_neighbor_distances(
    features: Features,
    reference: Features,
    neighbor_count: int | None = None,
    is_excluded: np.ndarray | None = None,
) -> np.ndarray:
    """Return the distance to the mean of the nearest neighbors, which is robust to one outlier."""
    neighbor_count = neighbor_count or 1 + len(reference) // _WINDOWS_PER_NEIGHBOR
    ranking = (reference**2).sum(axis=1) - 2 * features @ reference.T
    if is_excluded is not None:
        ranking[is_excluded] = np.inf
    neighbors = np.argpartition(ranking, neighbor_count - 1, axis=1)[:, :neighbor_count]
    differences = np.abs(features - reference[neighbors].mean(axis=1))
    return np.linalg.norm(differences.clip(max=_MAX_FEATURE_DIFFERENCE), axis=1)
