"""Reading and validating the images of reflectance standards."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from coalscope._utils.errors import CoalscopeError
from coalscope.data import Micrograph
from coalscope.reflectance.saturation import find_clipping_level, has_noise
from coalscope.reflectance.surfaces import Surface, evaluate_surface, fit_surface

_MIN_STANDARD_RATIO = 1.1  # standards closer than this constrain the response no more than one
_MAX_SATURATED_FRACTION = 0.01  # of a standard's pixels; allows for glints
_GLINT_RATIO = 0.8  # of the clipping level; on a dimmer surface, clipped pixels are blemishes
_MAX_UNEVENNESS = 0.05  # of a standard's level
_UNEVENNESS_QUANTILE = 0.9  # of the residuals; allows for dust


class Standard(NamedTuple):
    """The summary of a standard's image."""

    name: str
    surface: Surface
    level: float  # the mean stored value
    unevenness: float  # a high quantile of the distance from the surface
    has_noise: bool


def extract_green_channel(pixels: np.ndarray, name: str) -> np.ndarray:
    """Return the channel nearest to 546 nm, the wavelength at which reflectance is defined."""
    if pixels.ndim == 3 and pixels.shape[2] not in (3, 4):
        raise CoalscopeError(
            f"{name} has {pixels.shape[2]} channels (required: 1, 3 or 4). "
            "Give the channel at 546 nm alone."
        )
    return np.asarray(pixels if pixels.ndim == 2 else pixels[..., 1])


def read_standard(image: Micrograph) -> Standard:
    """Fit a smooth surface to `image`, or raise an error if it is saturated."""
    stored = extract_green_channel(image[:], image.name)
    has_data = image.data_in()
    values = stored.astype(float) if has_data is None else np.where(has_data, stored, np.nan)
    surface, residuals = fit_surface(values)
    valid_pixels = stored if has_data is None else np.where(has_data, stored, 0)
    level = find_clipping_level(valid_pixels, image.white) or np.inf
    if evaluate_surface(surface).max() > _GLINT_RATIO * level:
        fraction = np.count_nonzero(valid_pixels >= level) / np.isfinite(values).sum()
        if fraction > _MAX_SATURATED_FRACTION:
            raise CoalscopeError(
                f"{image.name} is saturated: {fraction:.0%} of it is at {level:g}. Shorten the "
                "exposure, and take the images of every standard and specimen again."
            )
    unevenness = np.quantile(np.abs(residuals), _UNEVENNESS_QUANTILE)
    mean_level = evaluate_surface(surface).mean()
    return Standard(image.name, surface, mean_level, unevenness, has_noise(valid_pixels))


def validate_certified_values(y: ArrayLike, image_count: int) -> Float[np.ndarray, " standards"]:
    """Return `y` as one percentage for each of `image_count` images."""
    certified = np.asarray(y if y is not None else [], float)
    if certified.shape != (image_count,):
        raise CoalscopeError(
            f"X holds {image_count} images, but y holds {certified.size} reflectances. "
            "Give one for each image."
        )
    if not ((certified >= 0) & (certified <= 100)).all():
        raise CoalscopeError(f"Each reflectance must be a percentage, 0 to 100, not {certified}.")
    return certified


def check_standard_count(certified: np.ndarray, is_gamma_stated: bool) -> None:
    """Raise an error if the distinct `certified` values are too few to determine the response."""
    distinct = [certified.min()]
    for value in np.sort(certified):
        if value > _MIN_STANDARD_RATIO * distinct[-1]:
            distinct.append(value)
    if len(distinct) < (2 if is_gamma_stated else 3):
        raise CoalscopeError(
            f"Too few standards in {certified.tolist()}: the camera's response needs a dark frame "
            "(reflectance 0) and two standards that differ by a tenth or more. A dark frame and "
            "one standard are enough if you state the gamma, which is 1 for a linear camera."
        )


def check_standard_images(standards: list[Standard], certified: np.ndarray) -> None:
    """Raise an error if an image is uneven, or if brightness does not rise with `certified`."""
    max_level = max(standard.level for standard in standards)
    for standard in standards:
        if standard.unevenness > _MAX_UNEVENNESS * max(standard.level, max_level / 2):
            raise CoalscopeError(
                f"{standard.name} is too uneven to be a standard. A clean, polished surface must "
                "fill the frame."
            )
    ascending = sorted(zip(certified, standards, strict=True), key=lambda pair: pair[0])
    for (low, dim), (high, bright) in pairwise(ascending):
        if high > _MIN_STANDARD_RATIO * low and bright.level <= 1.01 * dim.level:
            raise CoalscopeError(
                f"{bright.name} ({high:g}%) is no brighter than {dim.name} ({low:g}%). Check "
                "which is which, and that the lamp and the exposure were not changed."
            )
