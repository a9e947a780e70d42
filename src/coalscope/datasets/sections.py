"""Synthetic polished sections of coal and coke, with their true masks."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator
from scipy import ndimage

from coalscope._utils.errors import CoalscopeError
from coalscope.data import Legend, tag_array
from coalscope.datasets._patterns import (
    Seed,
    sample_noise,
    sample_voronoi,
    scale_imaginary_axis,
    warp_points,
)
from coalscope.datasets.camera import Camera

_COAL_LEGEND = Legend(
    {1: "vitrinite", 2: "liptinite", 3: "inertinite", 4: "pyrite", 0: "resin"},
    roles={0: "excluded"},
)
_COKE_LEGEND = Legend(
    {0: "pore", 1: "isotropic", 2: "mosaic", 3: "flow", 4: "inert"}, roles={0: "pore"}
)
_COAL_PIXEL_SIZE = 0.5  # µm
_COKE_PIXEL_SIZE = 1.0  # µm
# Red, green and blue, by label. Green is 1, so that it shows the true reflectance.
_COAL_TINTS = np.array(
    [[1.3, 1, 0.7], [0.96, 1, 1.05], [1.25, 1, 0.8], [1.04, 1, 0.95], [1.1, 1, 0.4]]
)


def make_coal_section(
    shape: tuple[int, int] = (480, 640),
    reflectance: float | Sequence[float] = 0.9,
    shares: Sequence[float] | None = None,
    *,
    spread: float = 0.05,
    camera: Camera | None = None,
    random_state: Seed = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Draw a field of crushed coal in resin, as it looks in oil, at 0.5 µm a pixel.

    It is not coal: a model fitted on it says nothing about real samples.

    Parameters
    ----------
    shape : (int, int)
        The height and width in pixels.
    reflectance : float or list of float
        The vitrinite's mean reflectance in per cent, or that of each coal in a blend.
    shares : list of float, optional
        The relative frequency of each coal's grains. By default, equal.
    spread : float
        The standard deviation of reflectance among one coal's grains.
    camera : Camera, optional
        By default, ``Camera()``.
    random_state : int, Generator or None
        The seed.

    Returns
    -------
    image : array of shape (H, W, 3)
        The micrograph, tagged with its pixel size.
    mask : array of shape (H, W)
        Its legend has vitrinite, liptinite, inertinite, pyrite, and resin, which is excluded.

    Examples
    --------
    >>> image, mask = make_coal_section((96, 128), random_state=0)
    >>> image.shape, image.pixel_size, mask.legend.names[1]
    ((96, 128, 3), 0.5, 'vitrinite')
    """
    rng = np.random.default_rng(random_state)
    percent, mask = make_coal_reflectance(
        shape, reflectance, shares, spread=spread, random_state=rng
    )
    camera = camera or Camera()
    clipped = percent.clip(max=1.2 * camera.full_scale)  # limits the glare of pyrite
    image = camera.photograph(clipped[..., None] * _COAL_TINTS[mask], rng)
    return tag_array(image, pixel_size=_COAL_PIXEL_SIZE), mask


def make_coal_reflectance(
    shape: tuple[int, int] = (480, 640),
    reflectance: float | Sequence[float] = 0.9,
    shares: Sequence[float] | None = None,
    *,
    spread: float = 0.05,
    random_state: Seed = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Draw the true reflectance behind `make_coal_section`.

    Parameters
    ----------
    shape : (int, int)
        The height and width in pixels.
    reflectance : float or list of float
        The vitrinite's mean reflectance in per cent, or that of each coal in a blend.
    shares : list of float, optional
        The relative frequency of each coal's grains. By default, equal.
    spread : float
        The standard deviation of reflectance among one coal's grains.
    random_state : int, Generator or None
        The seed.

    Returns
    -------
    percent : array of shape (H, W)
        It is darker along cracks and in the relief at the grains' edges. The mask shows neither.
    mask : array of shape (H, W)
        As from `make_coal_section`.

    Examples
    --------
    >>> percent, mask = make_coal_reflectance((96, 128), 1.3, spread=0, random_state=0)
    >>> round(float(np.median(percent[mask == 1])), 1)
    1.3
    """
    means = np.atleast_1d(reflectance)
    weights = np.ones(len(means)) if shares is None else np.asarray(shares, float)
    if weights.shape != means.shape or not (np.append(weights, means) > 0).all():
        raise CoalscopeError(
            f"reflectance={reflectance} and shares={shares} must be positive for each coal."
        )
    rng = np.random.default_rng(random_state)
    z = _make_pixel_positions(shape, rng)
    to_center, to_wall, draw = sample_voronoi(
        warp_points(scale_imaginary_axis(z, 1.2), rng, 0.7), rng, spacing=135
    )
    draws, grain = np.unique(draw, return_inverse=True)
    gap, size, richness, orientation = rng.random((4, len(draws)))[:, grain]
    depth = np.minimum(to_wall - 2 - 9 * gap**2, 70 + 40 * size - to_center)
    bedded = (z + 3000 * draw) * np.exp(
        2j * np.pi * orientation
    )  # each grain has its own bedding direction
    mask = np.where(depth > 0, _assign_macerals(bedded, richness, rng), 0).astype(np.uint8)
    coals = rng.choice(means, len(draws), p=weights / weights.sum())
    vitrinite = rng.normal(coals, spread).clip(0.1)[grain]
    vitrinite = vitrinite * (1 + 0.008 * sample_noise(scale_imaginary_axis(bedded, 6), rng, 25))
    pitted = (
        sample_noise(scale_imaginary_axis(bedded, 2), rng, 4) > 1.1
    )  # the empty cells of fusinite
    inertinite = (vitrinite + 0.7 + 1.2 * size) * np.where(pitted, 0.25, 1)
    resin = 0.08 + 0.008 * sample_noise(z, rng, 20)
    percent = np.choose(mask, [resin, vitrinite, 0.3 * vitrinite, inertinite, 45.0])
    crack = (np.abs(sample_noise(bedded, rng, 70)) < 0.012) & (sample_noise(z, rng, 50) > 0.5)
    percent *= np.where(depth > 0, (1 - 0.5 * np.exp(-depth.clip(0) / 1.5)) * (1 - 0.7 * crack), 1)
    return percent, tag_array(mask, legend=_COAL_LEGEND, pixel_size=_COAL_PIXEL_SIZE)


def make_coke_section(
    shape: tuple[int, int] = (480, 640), porosity: float = 0.45, *, random_state: Seed = None
) -> tuple[np.ndarray, np.ndarray]:
    """Draw a field of coke, as it looks in polarised light, at 1 µm a pixel.

    It is not coke: a model fitted on it says nothing about real samples.

    Parameters
    ----------
    shape : (int, int)
        The height and width in pixels.
    porosity : float
        About what fraction is pore. Fields vary.
    random_state : int, Generator or None
        The seed.

    Returns
    -------
    image : array of shape (H, W, 3)
        The micrograph, tagged with its pixel size.
    mask : array of shape (H, W)
        Its legend has pore, and the textures isotropic, mosaic, flow and inert.

    Examples
    --------
    >>> image, mask = make_coke_section((96, 128), random_state=0)
    >>> image.shape, mask.pixel_size, mask.legend.having("pore")
    ((96, 128, 3), 1.0, [0])
    """
    if not 0 < porosity < 0.9:
        raise CoalscopeError(f"porosity must be a fraction below 0.9, not {porosity}.")
    rng = np.random.default_rng(random_state)
    z = _make_pixel_positions(shape, rng)
    bent = warp_points(scale_imaginary_axis(z, 1.25), rng, 1.0)
    to_center, to_wall, draw = sample_voronoi(bent, rng, spacing=95)
    # Bubbles are round until they press on their neighbours.
    closed = np.logaddexp((to_center - 25 - 45 * draw) / 8, (8 - to_wall) / 8)
    level = np.quantile(closed, np.clip(porosity + rng.normal(0, 0.025) - 0.015, 0.01, 0.95))
    to_small, _, small = sample_voronoi(bent, rng, spacing=24)
    is_pore = (closed < level) | ((to_small < 14 * small - 7) & (closed > level + 0.6))
    region = sample_voronoi(warp_points(z, rng, 7), rng, spacing=110)[2]
    mask = np.where(is_pore, 0, 1 + np.digitize(region, [0.15, 0.6, 0.85])).astype(np.uint8)
    streaks = sample_noise(
        scale_imaginary_axis(z + 14 * (sample_noise(z, rng, 45) * 1j), 9), rng, 16
    )
    # How each domain lies to the polariser sets its brightness and its hue.
    orientation = np.choose(
        mask, [0, 0, np.tanh(1.5 * sample_noise(z, rng, 1.6)), np.tanh(1.5 * streaks), 0]
    )
    pitted = np.where(sample_noise(z, rng, 2) > 1.5, 0.4, 1)
    gray = np.choose(mask, [0.05, 1.3, 1.7, 1.9, 2.6 * pitted]) * (
        1 + 0.03 * sample_noise(z, rng, 9)
    )
    gray *= 1 - 0.6 * ndimage.gaussian_filter(is_pore.astype(float), 1.5) * ~is_pore
    light = gray[..., None] * ([1.1, 0.9, 1.05] + orientation[..., None] * [0.55, 0.5, 0.1])
    image = Camera().photograph(light, rng)
    mask = tag_array(mask, legend=_COKE_LEGEND, pixel_size=_COKE_PIXEL_SIZE)
    return tag_array(image, pixel_size=_COKE_PIXEL_SIZE), mask


def _make_pixel_positions(shape: tuple[int, int], rng: Generator) -> np.ndarray:
    """Return each pixel's position on the section, which lies at a random angle and offset."""
    if len(shape) != 2 or min(shape) < 16:
        raise CoalscopeError(f"shape must be (H, W), each 16 or more, not {shape}.")
    rows, columns = (np.arange(side) - side / 2 for side in shape)
    offset = complex(*rng.uniform(-70, 70, 2))
    return (columns + 1j * rows[:, None]) * np.exp(2j * np.pi * rng.random()) + offset


def _assign_macerals(bedded: np.ndarray, richness: np.ndarray, rng: Generator) -> np.ndarray:
    """Vitrinite with bands, fragments and spores along the bedding: more in a richer grain."""
    is_band = sample_noise(scale_imaginary_axis(bedded, 5), rng, 75) > 2.0 - 2.0 * richness
    is_fragment = sample_noise(scale_imaginary_axis(bedded, 1.6), rng, 5) > 3.3 - 1.2 * richness
    is_spore = sample_noise(scale_imaginary_axis(bedded, 5), rng, 13) > 2.5 - 1.5 * richness
    is_pyrite = sample_noise(bedded, rng, 5) > 2.7
    return np.select([is_pyrite, is_band | is_fragment, is_spore], [4, 3, 2], 1)
