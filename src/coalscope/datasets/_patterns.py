"""Random patterns over a plane, whose points are complex numbers."""

import numpy as np
from numpy.random import Generator
from scipy import ndimage
from scipy.spatial import KDTree

Seed = int | Generator | None


def scale_imaginary_axis(z: np.ndarray, factor: float) -> np.ndarray:
    return z.real + 1j * factor * z.imag


def warp_points(z: np.ndarray, rng: Generator, amount: float) -> np.ndarray:
    return z + amount * (sample_noise(z, rng, 12) + 1j * sample_noise(z, rng, 12))


def sample_noise(z: np.ndarray, rng: Generator, length: float) -> np.ndarray:
    """Return smooth noise of unit variance that changes over about `length`."""
    noise = ndimage.gaussian_filter(rng.normal(size=(192, 192)), 3, mode="wrap")
    coordinates = np.array([z.real, z.imag]) * 3 / length
    return ndimage.map_coordinates(noise / noise.std(), coordinates, order=1, mode="grid-wrap")


def sample_voronoi(
    z: np.ndarray, rng: Generator, spacing: float, jitter: float = 0.5
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the distances to a Voronoi cell's centre and wall, and a random number a cell."""
    extent = np.abs(z).max() + spacing
    centers = np.mgrid[-extent:extent:spacing, -extent:extent:spacing].reshape(2, -1).T
    centers = centers + spacing * rng.uniform(-jitter, jitter, centers.shape)
    distance, cell = KDTree(centers).query(np.stack([z.real, z.imag], axis=-1), k=2)
    nearest, next_nearest = distance[..., 0], distance[..., 1]
    return nearest, (next_nearest - nearest) / 2, rng.random(len(centers))[cell[..., 0]]
