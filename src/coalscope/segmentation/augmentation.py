"""Data augmentation: changes to a crop that leave its labels true."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int, Shaped
from PIL import Image
from scipy import ndimage

type ColorSample = tuple[Float[np.ndarray, "n C"], Int[np.ndarray, " n"]]  # values and classes

_WARP_PROBABILITY = 0.5  # the other crops stay as sharp as the images at prediction
_MAX_GAIN_CHANGE = 0.1  # of the exposure
_MAX_TINT_CHANGE = 0.02  # of each channel; more would confuse phases of similar color
_MAX_OFFSET = 1.0  # standard deviations of the training images
_CONTRAST_PROBABILITY = 0.5
_MAX_CONTRAST_FACTOR = 2.5
_BLUR_PROBABILITY = 0.2
_MAX_BLUR_SIGMA = 1.5  # pixels
_NOISE_PROBABILITY = 0.3
_MAX_NOISE_SIGMA = 0.6  # standard deviations of the crop
_MIX_CELL_COUNTS = (3, 12)  # the range of the number of shapes across a mixed crop
_MAX_SEAM_SIGMA = 3.0  # pixels
_MIN_SEPARABILITY = 0.86  # reflected-light sets measure over 0.9, electron images 0.8 or less
_COVARIANCE_RIDGE = 1e-4  # in standardized units; keeps a flat class's covariance invertible


def sample_axes(max_zoom: float, rng: np.random.Generator) -> Float[np.ndarray, "2 2"]:
    """Sample a flip with a quarter turn or, for some crops, with any rotation and a zoom."""
    is_warped = rng.random() < _WARP_PROBABILITY
    angle = np.pi / 2 * (rng.uniform(0, 4) if is_warped else rng.integers(4))
    rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]]).round(9)
    return rotation * [1, rng.choice([1, -1])] * max_zoom ** (is_warped * rng.uniform(-1, 1))


def sample_gains(channel_count: int, rng: np.random.Generator) -> Float[np.ndarray, " C"]:
    """Sample a small change of exposure and white balance."""
    exposure = 1 + rng.uniform(-_MAX_GAIN_CHANGE, _MAX_GAIN_CHANGE)
    return exposure + rng.uniform(-_MAX_TINT_CHANGE, _MAX_TINT_CHANGE, channel_count)


def degrade_crop(
    crop: Float[np.ndarray, "S S C"], rng: np.random.Generator
) -> Float[np.ndarray, "S S C"]:
    """Randomly change a standardized crop's contrast, sharpness, noise and brightness."""
    if rng.random() < _CONTRAST_PROBABILITY:
        crop = crop.mean() + (crop - crop.mean()) * _MAX_CONTRAST_FACTOR ** rng.uniform(-0.5, 1)
    if rng.random() < _BLUR_PROBABILITY:
        sigma = rng.uniform(0, _MAX_BLUR_SIGMA)
        crop = ndimage.gaussian_filter(crop, sigma, truncate=2, axes=(0, 1))
    if rng.random() < _NOISE_PROBABILITY:
        sigma = crop.std() * rng.uniform(0, _MAX_NOISE_SIGMA)
        crop = crop + sigma * rng.standard_normal(crop.shape, np.float32)
    return crop + rng.uniform(-_MAX_OFFSET, _MAX_OFFSET)


def mix_crops(
    images: Float[np.ndarray, "2 S S C"],
    labels: Int[np.ndarray, "2 S S"],
    blur_seams: bool,
    rng: np.random.Generator,
) -> tuple[Float[np.ndarray, "2 S S C"], Int[np.ndarray, "2 S S"]]:
    """Swap smooth random shapes between two crops, so that strokes meet class boundaries.

    `blur_seams` teaches that a mixture of two colors is no third class, but loses some thin walls.
    The method resembles FMix (Harris and others, 2020).
    """
    noise = rng.standard_normal((rng.integers(*_MIX_CELL_COUNTS),) * 2, np.float32)
    field = Image.fromarray(noise).resize(labels.shape[1:], Image.Resampling.BICUBIC)
    is_swapped = np.asarray(field) > 0
    sigma = blur_seams * max(0, rng.uniform(-_MAX_SEAM_SIGMA / 2, _MAX_SEAM_SIGMA))
    weights = ndimage.gaussian_filter(is_swapped.astype(np.float32), sigma)
    mixed_images = images + weights[..., None] * (images[::-1] - images)
    return mixed_images, np.where(is_swapped, labels[::-1], labels)


def tile_crops(crops: Shaped[np.ndarray, "4*n S S ..."]) -> Shaped[np.ndarray, "n 2*S 2*S ..."]:
    """Join `crops` in 2x2 grids (mosaic augmentation).

    A network that sees only small crops relies on their zero padding, which a whole image lacks.
    """
    count, size, _, *channels = crops.shape
    grids = crops.reshape(count // 4, 2, 2, size, size, *channels).swapaxes(2, 3)
    return grids.reshape(count // 4, 2 * size, 2 * size, *channels)


def is_color_separable(samples: Sequence[ColorSample]) -> bool:
    """Return whether a pixel's color identifies a class within the typical image of `samples`.

    Pooling the images would mistake a difference in their exposure for an overlap of the classes.
    They are pooled only if none holds two classes.
    """
    scores = [compute_separability(*sample) for sample in samples if np.ptp(sample[1])]
    if not scores:
        scores = [compute_separability(*map(np.concatenate, zip(*samples, strict=True)))]
    return bool(np.median(scores) >= _MIN_SEPARABILITY)


def compute_separability(colors: Float[np.ndarray, "n C"], labels: Int[np.ndarray, " n"]) -> float:
    """Return the best class's F1 score under quadratic discriminant analysis with equal priors."""
    classes = np.unique(labels)
    ridge = _COVARIANCE_RIDGE * np.eye(colors.shape[1])
    costs = []
    for label in classes:
        offsets = colors - colors[labels == label].mean(axis=0)
        covariance = np.cov(offsets[labels == label].T, bias=True) + ridge
        distances = (offsets @ np.linalg.inv(covariance) * offsets).sum(axis=1)
        costs.append(distances + np.linalg.slogdet(covariance)[1])
    predicted = classes[np.argmin(costs, axis=0)]
    rates = np.array([(predicted[labels == label, None] == classes).mean(0) for label in classes])
    return float((2 * rates.diagonal() / (1 + rates.sum(axis=0))).max())
