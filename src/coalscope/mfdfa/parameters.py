"""The paper's scales and orders, and validation of a user's."""

import numpy as np
from numpy.typing import ArrayLike

from coalscope._utils.errors import CoalscopeError

# It straddles 0 because f(0) is always 2, which would make f_max a constant.
PAPER_Q = np.arange(-5.75, 6, 0.5)
MAX_PIXELS = 2**26  # 8192x8192; bounds the index tables
_PAPER_MIN_SCALE = 6  # pixels
_MIN_SCALE = 3  # pixels; a smaller window has no residual after detrending


def get_paper_scales(shape: tuple[int, ...], name: str = "The image") -> np.ndarray:
    """Return every whole number from 6 to a quarter of the shorter side."""
    if min(shape) // 4 <= _PAPER_MIN_SCALE:
        raise CoalscopeError(
            f"{name} is {shape[0]}x{shape[1]}, too small for the default scales, which run from "
            f"{_PAPER_MIN_SCALE} to a quarter of the shorter side. Use images of at least 28x28, "
            f"or pass two or more scales from {_MIN_SCALE} up to the shorter side."
        )
    return np.arange(_PAPER_MIN_SCALE, min(shape) // 4 + 1)


def check_scales(scales: ArrayLike) -> np.ndarray:
    """Return two or more different window sizes as integers, in the order given."""
    values = np.atleast_1d(scales)
    if values.ndim != 1 or values.dtype.kind not in "iuf" or not np.all(values % 1 == 0):
        raise CoalscopeError(f"scales must be a list of whole numbers of pixels, not {scales!r}.")
    if len(np.unique(values)) < 2:
        raise CoalscopeError(
            f"A slope needs at least two different scales, such as [6, 12, 24], not {scales!r}."
        )
    if values.min() < _MIN_SCALE:
        raise CoalscopeError(
            f"Scale {values.min():g} leaves nothing once a trend is fitted. "
            f"Use scales of {_MIN_SCALE} or more."
        )
    return values.astype(int)


def check_q(q: ArrayLike) -> np.ndarray:
    """Return the orders as a vector of floats."""
    values = np.atleast_1d(q)
    if values.dtype.kind not in "iuf" or values.ndim != 1 or not np.isfinite(values).all():
        raise CoalscopeError(f"q must be a list of finite numbers, not {q!r}.")
    if not len(values):
        raise CoalscopeError("q must hold at least one value.")
    return values.astype(float)


def check_size(shape: tuple[int, ...], scales: np.ndarray, name: str = "The image") -> None:
    """Raise an error if `shape` is smaller than the largest scale, or over `MAX_PIXELS`."""
    if scales.max() > min(shape):
        raise CoalscopeError(
            f"{name} is {shape[0]}x{shape[1]}, smaller than scale {scales.max()}. Use scales of "
            f"at most {min(shape)}, or images of at least {scales.max()}x{scales.max()}."
        )
    if shape[0] * shape[1] > MAX_PIXELS:
        raise CoalscopeError(
            f"{name} is {shape[0]}x{shape[1]}, past MF-DFA's limit of {MAX_PIXELS:,} pixels "
            "(8192x8192). Cut it into fields, or map it with coalscope.texture.feature_map."
        )


def check_corners(corners: int) -> None:
    """Raise an error for any number of corners but 1 and 4."""
    if corners not in (1, 4):
        raise CoalscopeError(f"corners must be 1 or 4, not {corners!r}.")
