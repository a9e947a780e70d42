"""Synthetic textures that resemble the eight inertinite macerals."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from scipy import ndimage

from coalscope._utils.errors import CoalscopeError
from coalscope.datasets._patterns import (
    Seed,
    sample_noise,
    sample_voronoi,
    scale_imaginary_axis,
    warp_points,
)


def make_inertinite(
    n_per_class: int = 60, size: int = 227, random_state: Seed = None
) -> tuple[np.ndarray, np.ndarray]:
    """Draw synthetic grey images of eight inertinite-like classes, for tutorials and tests.

    The shapes follow the macerals' textbook descriptions. They are not coal: a model fitted on
    them says nothing about real samples.

    Parameters
    ----------
    n_per_class : int, default=60
        The number of images of each class.
    size : int, default=227
        Side of an image in pixels. Small images show fewer structures, not only smaller ones.
    random_state : int, Generator or None
        The seed.

    Returns
    -------
    X : ndarray of uint8, shape (8 * n_per_class, size, size)
        The images.
    y : ndarray of str, shape (8 * n_per_class,)
        Pyrofusinite, oxyfusinite, semifusinite, secretinite, funginite, macrinite,
        inertodetrinite and micrinite, in that order and in lower case.

    Examples
    --------
    >>> X, y = make_inertinite(n_per_class=1, size=32, random_state=0)
    >>> X.shape, str(y[0])
    ((8, 32, 32), 'pyrofusinite')
    """
    if n_per_class < 1 or size < 16:
        raise CoalscopeError(
            f"n_per_class must be 1 or more and size 16 or more, not {n_per_class} and {size}."
        )
    rng = np.random.default_rng(random_state)
    y = np.repeat(list(_MACERALS), n_per_class)
    return np.stack(
        [
            _simulate_camera(_MACERALS[name](_make_pixel_positions(size, rng), rng), rng)
            for name in y
        ]
    ), y


# Each maceral maps points of a plane (complex numbers, about 227 across) to reflectance in 0-1.


def _draw_pyrofusinite(z: np.ndarray, rng: Generator) -> np.ndarray:
    """Thin cell walls, crushed into arcs and stars."""
    _, to_wall, _ = sample_voronoi(
        warp_points(scale_imaginary_axis(z, 1.5), rng, 4), rng, spacing=30
    )
    return np.where(
        (to_wall < rng.uniform(2.2, 3.2)) & (sample_noise(z, rng, 7) > -0.4), 0.88, 0.16
    )


def _draw_oxyfusinite(z: np.ndarray, rng: Generator) -> np.ndarray:
    """Whole cells in rows, like a sieve."""
    to_center, _, draw = sample_voronoi(warp_points(z, rng, 1), rng, spacing=22, jitter=0.15)
    return np.where(to_center < 6 + 2.5 * draw, 0.14, 0.82)


def _draw_semifusinite(z: np.ndarray, rng: Generator) -> np.ndarray:
    """Irregular strips, with the cells closed to slits."""
    strips = sample_noise(scale_imaginary_axis(warp_points(z, rng, 2), 8), rng, 20)
    return np.where(strips < -1, 0.25, 0.58 + 0.06 * strips)


def _draw_secretinite(z: np.ndarray, rng: Generator) -> np.ndarray:
    """A smooth oval body with a rim and a few vesicles."""
    radius = np.abs(scale_imaginary_axis(warp_points(z, rng, 2), 1.35)) / rng.uniform(85, 105)
    body = np.where(sample_noise(z, rng, 5) > 2.2, 0.25, 0.76)
    return np.select([radius < 0.92, radius < 1, radius < 1.05], [body, 0.88, 0.15], 0.35)


def _draw_funginite(z: np.ndarray, rng: Generator) -> np.ndarray:
    """A flattened ring around a honeycomb."""
    z = scale_imaginary_axis(warp_points(z, rng, 1), 1.25)
    radius = np.abs(z) / rng.uniform(90, 110)
    honeycomb = np.where(sample_voronoi(z, rng, spacing=16, jitter=0.3)[1] < 1.8, 0.78, 0.15)
    return np.select([radius < 0.88, radius < 1], [honeycomb, 0.78], 0.35)


def _draw_macrinite(z: np.ndarray, rng: Generator) -> np.ndarray:
    """An irregular mass without cells, in high relief."""
    height = sample_noise(z, rng, 22) + 2.2 - np.abs(z) / 55
    return np.select(
        [height > 0, height > -0.15], [0.72 + 0.02 * sample_noise(z, rng, 6), 0.15], 0.38
    )


def _draw_inertodetrinite(z: np.ndarray, rng: Generator) -> np.ndarray:
    """Angular fragments in a darker matrix."""
    _, to_wall, draw = sample_voronoi(scale_imaginary_axis(z, 1.4), rng, spacing=24)
    return np.where((draw > 0.55) & (to_wall > 2), 0.4 + 0.5 * draw, 0.32)


def _draw_micrinite(z: np.ndarray, rng: Generator) -> np.ndarray:
    """Clouds of tiny round grains."""
    to_center, _, draw = sample_voronoi(z, rng, spacing=6)
    return np.where((to_center < 1.9) & (draw < 0.5 + 0.25 * sample_noise(z, rng, 18)), 0.8, 0.34)


_MACERALS: dict[str, Callable[[np.ndarray, Generator], np.ndarray]] = {
    "pyrofusinite": _draw_pyrofusinite,
    "oxyfusinite": _draw_oxyfusinite,
    "semifusinite": _draw_semifusinite,
    "secretinite": _draw_secretinite,
    "funginite": _draw_funginite,
    "macrinite": _draw_macrinite,
    "inertodetrinite": _draw_inertodetrinite,
    "micrinite": _draw_micrinite,
}


def _make_pixel_positions(size: int, rng: Generator) -> np.ndarray:
    """Return each pixel's position on the sample, at a random angle, magnification and offset."""
    steps = np.linspace(-0.5, 0.5, size) * np.sqrt(227 * size)
    pose = rng.uniform(0.85, 1.2) * np.exp(2j * np.pi * rng.random())
    return (steps[None, :] + 1j * steps[:, None]) * pose + complex(*rng.uniform(-12, 12, 2))


def _simulate_camera(reflectance: np.ndarray, rng: Generator) -> np.ndarray:
    """Add the grain of the polish, the blur of the lens, the exposure and the sensor's noise."""
    grain = 1 + rng.normal(0, 0.08, reflectance.shape)
    light = ndimage.gaussian_filter(reflectance * grain, rng.uniform(0.7, 1.1))
    signal = light * rng.uniform(0.88, 1.08) + rng.normal(0, 0.008, light.shape)
    return (255 * signal).round().clip(0, 255).astype(np.uint8)
