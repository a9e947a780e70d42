"""Surfaces whose scaling is known from theory."""

from collections.abc import Sequence
from numbers import Integral, Real

import numpy as np
from numpy.typing import ArrayLike
from scipy import fft
from sklearn.utils import check_scalar

from coalscope._utils.errors import CoalscopeError
from coalscope.datasets._patterns import Seed

_DEFAULT_WEIGHTS = (0.1, 0.2, 0.3, 0.4)


def make_cascade(
    levels: int = 8, weights: Sequence[float] = _DEFAULT_WEIGHTS, random_state: Seed = None
) -> np.ndarray:
    """Return a multiplicative cascade of side 2**levels, whose pixels add up to 1.

    At each level, every square shares its mass among its quarters by the four weights, in an
    order of its own. `cascade_hurst` gives the h(q) that theory expects.

    Parameters
    ----------
    levels : int, default=8
        The number of subdivisions, from 1 to 13.
    weights : four positive numbers
        The relative masses of the quarters.
    random_state : int, Generator or None
        The seed.

    Returns
    -------
    array of shape (2**levels, 2**levels)
        The mass of each pixel.

    Examples
    --------
    >>> np.sort(make_cascade(1), axis=None)
    array([0.1, 0.2, 0.3, 0.4])
    """
    check_scalar(levels, "levels", Integral, min_val=1, max_val=13)
    rng = np.random.default_rng(random_state)
    fractions = _normalize_weights(weights)
    mass = np.ones((1, 1))
    for _ in range(levels):
        side = len(mass)
        quarters = mass[..., None] * rng.permuted(np.tile(fractions, (side, side, 1)), axis=2)
        mass = quarters.reshape(side, side, 2, 2).swapaxes(1, 2).reshape(2 * side, 2 * side)
    return mass


def cascade_hurst(q: ArrayLike, weights: Sequence[float] = _DEFAULT_WEIGHTS) -> np.ndarray:
    """Return a cascade's h(q) = (2 - log2 of the sum of weights**q) / q.

    Parameters
    ----------
    q : array-like
        The orders.
    weights : four positive numbers
        The relative masses of the quarters.

    Returns
    -------
    array of the shape of q
        The generalized Hurst exponents.

    Examples
    --------
    >>> cascade_hurst([0, 1, 5], weights=[1, 1, 1, 1])
    array([2., 2., 2.])
    """
    orders = np.asarray(q, float)
    logs = np.log(_normalize_weights(weights))
    limit = np.full(orders.shape, logs.mean())
    log_moments = np.log1p(np.expm1(orders[..., None] * logs).mean(axis=-1))
    return -np.divide(log_moments, orders, limit, where=orders != 0) / np.log(2)


def make_brownian_relief(
    size: int = 256, hurst: float = 0.5, random_state: Seed = None
) -> np.ndarray:
    """Return a square fractional Brownian surface, whose h(q) is hurst + 2 under a bilinear trend.

    The difference between pixels a distance d apart has variance d**(2 * hurst) exactly, by the
    circulant embedding of Stein (2002).

    Parameters
    ----------
    size : int, default=256
        The side in pixels, up to 2048.
    hurst : float
        Between 0 and 1.
    random_state : int, Generator or None
        The seed.

    Returns
    -------
    array of shape (size, size)
        The height of each pixel.

    Examples
    --------
    >>> make_brownian_relief(16, random_state=0).shape
    (16, 16)
    """
    check_scalar(size, "size", Integral, min_val=2, max_val=2048)
    check_scalar(hurst, "hurst", Real, min_val=0, max_val=1, include_boundaries="neither")
    rng = np.random.default_rng(random_state)
    power = 2 * hurst
    pixel = 1 / (size * np.sqrt(2))  # the embedding is exact up to a distance of 1
    support = 1 if power <= 1.5 else 2
    side = fft.next_fast_len(int(np.ceil(2 * support / pixel)), real=True)
    steps = np.minimum(np.arange(side), side - np.arange(side)) * pixel
    covariance, quadratic = _compute_embedding_covariance(
        np.hypot(steps[:, None], steps), power, support
    )
    amplitude = np.sqrt(fft.rfft2(covariance).real.clip(min=0))
    field = fft.irfft2(amplitude * fft.rfft2(rng.normal(size=(side, side))), (side, side))
    tilt = (
        np.tensordot(rng.normal(size=2), np.indices((size, size)), 1)
        * pixel
        * np.sqrt(2 * quadratic)
    )
    return (field[:size, :size] - field[0, 0] + tilt) / np.sqrt(2 * pixel**power)


def _compute_embedding_covariance(
    r: np.ndarray, power: float, support: int
) -> tuple[np.ndarray, float]:
    """Return a covariance with compact `support`, and the r² term that a random tilt restores."""
    tail = 0 if support == 1 else power * (2 - power) / 18
    quadratic = (power - 4 * tail) / 2
    near = 1 + tail - quadratic - r**power + quadratic * r**2
    return np.where(r <= 1, near, tail * (support - r).clip(min=0) ** 3 / r.clip(min=1)), quadratic


def _normalize_weights(weights: Sequence[float]) -> np.ndarray:
    values = np.asarray(weights, float)
    if values.shape != (4,) or not np.all((values > 0) & np.isfinite(values)):
        raise CoalscopeError(f"weights must be four positive numbers, not {weights!r}.")
    return values / values.sum()
