"""Whether a spectrum's width is real, and how well it is known."""

from numbers import Integral, Real
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike
from scipy import special
from sklearn.utils import check_scalar

from coalscope._utils.errors import CoalscopeError
from coalscope.mfdfa.analysis import Spectrum, spectrum
from coalscope.mfdfa.cells import pool_cells
from coalscope.mfdfa.exponents import fit_slope
from coalscope.mfdfa.fluctuations import Fluctuations, compute_fluctuations
from coalscope.mfdfa.layout import Scale, build_layout

_MIN_BLOCK_COUNT = 9  # for a bootstrap
_MAX_BLOCK_COUNT = 1024  # bounds the time and memory
_OVERLAP_CORRECTION = 1.1  # windows overlap the next block, which lowers the spread by a tenth


class SurrogateTest(NamedTuple):
    """An image's spectrum width, those of its shuffled copies, and the one-sided p-value."""

    width: float
    surrogate_widths: np.ndarray
    p_value: float


class WidthInterval(NamedTuple):
    """A spectrum's width, and the ends of its confidence interval."""

    width: float
    low: float
    high: float


def surrogate_test(
    image: ArrayLike,
    scales: ArrayLike | None = None,
    q: ArrayLike | None = None,
    detrend: str = "plane",
    *,
    mask: ArrayLike | None = None,
    n_surrogates: int = 99,
    random_state: int | np.random.Generator | None = 0,
) -> SurrogateTest:
    """Test whether the spectrum is wider than those of the same pixels shuffled.

    Shuffling keeps the histogram and the finite size, both of which widen a spectrum, and destroys
    the arrangement. A small p-value therefore says that the width comes from the arrangement. The
    width is alpha_max - alpha_min.

    Parameters
    ----------
    image : (H, W) array
        One gray image.
    scales : sequence of int, optional
        Window sizes in pixels, as in `spectrum`.
    q : sequence of float, optional
        Orders, as in `spectrum`.
    detrend : str, default="plane"
        The trend, as in `spectrum`.
    mask : (H, W) array of bool, optional
        The pixels to analyze.
    n_surrogates : int
        How many shuffled copies to measure. The p-value is at least 1 / (n_surrogates + 1).
    random_state : int, Generator or None
        The seed.

    Returns
    -------
    SurrogateTest
        The `width`, the `surrogate_widths` and the `p_value`.

    Examples
    --------
    >>> from coalscope.datasets import make_cascade
    >>> surrogate_test(make_cascade(7, random_state=0), [4, 8, 16], [-3, 0, 3], n_surrogates=9)[2]
    0.1
    """
    check_scalar(n_surrogates, "n_surrogates", Integral, min_val=1)
    pixels, rng = np.asarray(image), np.random.default_rng(random_state)
    is_selected = np.ones(pixels.shape, bool) if mask is None else np.asarray(mask, bool)

    def compute_image_width(pixels: np.ndarray) -> float:
        return _compute_width(
            spectrum(pixels, scales, q, detrend, mask=None if mask is None else is_selected)
        )

    def shuffle_pixels() -> np.ndarray:
        copy = pixels.copy()
        copy[is_selected] = rng.permutation(pixels[is_selected])
        return copy

    width = compute_image_width(pixels)
    surrogates = np.array([compute_image_width(shuffle_pixels()) for _ in range(n_surrogates)])
    return SurrogateTest(
        width, surrogates, float(1 + (surrogates >= width).sum()) / (n_surrogates + 1)
    )


def width_interval(
    image: ArrayLike,
    scales: ArrayLike | None = None,
    q: ArrayLike | None = None,
    detrend: str = "plane",
    *,
    mask: ArrayLike | None = None,
    confidence: float = 0.95,
    n_resamples: int = 500,
    random_state: int | np.random.Generator | None = 0,
) -> WidthInterval:
    """Return an interval for alpha_max - alpha_min, by a block bootstrap.

    The image is cut into square blocks no smaller than the largest scale. Each keeps all its
    windows at all scales, and so their correlation. The standard error is the larger of the
    bootstrap's and the jackknife's. A few extreme windows often decide a width, so Student's
    degrees of freedom are the number of blocks that matter, (sum d²)² / sum d⁴, where d is the
    change on leaving a block out. The interval says how the width varies between fields of this
    size, so it includes no finite-size bias.

    Parameters
    ----------
    image : (H, W) array
        One gray image.
    scales : sequence of int, optional
        Window sizes in pixels, as in `spectrum`.
    q : sequence of float, optional
        Orders, as in `spectrum`.
    detrend : str, default="plane"
        The trend, as in `spectrum`.
    mask : (H, W) array of bool, optional
        The pixels to analyze.
    confidence : float, default=0.95
        The confidence level.
    n_resamples : int, default=500
        The number of bootstrap resamples.
    random_state : int, Generator or None
        The seed.

    Returns
    -------
    WidthInterval
        The `width`, and the interval from `low` to `high`.

    Examples
    --------
    >>> from coalscope.datasets import make_cascade
    >>> width, low, high = width_interval(make_cascade(7, random_state=0), [4, 8, 16], [-3, 0, 3])
    >>> low < width < high
    True
    """
    check_scalar(confidence, "confidence", Real, min_val=0, max_val=1, include_boundaries="neither")
    check_scalar(n_resamples, "n_resamples", Integral, min_val=2)
    pixels, region = np.asarray(image), None if mask is None else np.asarray(mask, bool)
    result = spectrum(pixels, scales, q, detrend, mask=region)
    width, sizes, orders = (
        _compute_width(result),
        np.asarray(result.scales),
        np.asarray(result.q, float),
    )
    blocks = _compute_block_statistics(pixels, region, sizes, orders, detrend)
    count = len(blocks.used_windows)
    if count < _MIN_BLOCK_COUNT:
        raise CoalscopeError(
            f"The image holds {count} blocks of its largest scale, {sizes.max()}, and a bootstrap "
            f"needs {_MIN_BLOCK_COUNT}. Use smaller scales or a larger region."
        )
    draws = np.random.default_rng(random_state).multinomial(count, [1 / count] * count, n_resamples)
    counts = np.vstack([1 - np.eye(count), draws])
    _, weighted_logs = pool_cells(blocks, orders, lambda table: np.tensordot(counts, table, 1))
    widths = np.ptp(fit_slope(weighted_logs, sizes)[0], axis=1)
    half_width = _compute_half_width(widths[:count], widths[count:], confidence)
    return WidthInterval(width, max(width - half_width, 0.0), width + half_width)


def _compute_half_width(
    jackknife_widths: np.ndarray, bootstrap_widths: np.ndarray, confidence: float
) -> float:
    squares, count = (jackknife_widths - np.nanmean(jackknife_widths)) ** 2, len(jackknife_widths)
    variance = max((count - 1) * np.nanmean(squares), np.nanvar(bootstrap_widths, ddof=1))
    degrees_of_freedom = np.clip(
        np.nansum(squares) ** 2 / (np.nansum(squares**2) or 1), 1, count - 1
    )
    return float(
        _OVERLAP_CORRECTION
        * special.stdtrit(degrees_of_freedom, (1 + confidence) / 2)
        * np.sqrt(variance)
    )


def _compute_width(result: Spectrum) -> float:
    if np.isnan(width := np.ptp(np.asarray(result.alpha))):
        raise CoalscopeError(
            "The image has no spectrum: it is flat or not finite, or the mask is too small."
        )
    return float(width)


def _compute_block_statistics(
    image: np.ndarray, mask: np.ndarray | None, scales: np.ndarray, q: np.ndarray, detrend: str
) -> Fluctuations:
    """Return the statistics of the blocks that hold any window, on one first axis."""
    side = max(scales.max(), np.sqrt(image.size / _MAX_BLOCK_COUNT))
    side = -(-min(image.shape) // max(min(image.shape) // int(side), 1))  # equal blocks
    layout = build_layout(image.shape, tuple(Scale(s, 4) for s in scales.tolist()), cell=side)
    with jax.enable_x64(True):
        cells = jax.device_get(compute_fluctuations(image, mask, layout, q, (detrend,)))
    has_windows = cells.used_windows.any(axis=(2, 3))
    return Fluctuations(*(table[has_windows][:, 0] for table in cells))
