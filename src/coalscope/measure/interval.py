"""Confidence intervals for ratios of areas, from a jackknife over fields or over blocks.

References
----------
Kish (1965), Survey Sampling. Wolter (2007), Introduction to Variance Estimation, chapter 4.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import expit, logit, ndtri, stdtrit

from coalscope._utils.errors import CoalscopeError
from coalscope.measure.tally import GRID_SIZE

CellAreas = Float[np.ndarray, "field row column"]

_BLOCKS_PER_SIDE = 3
_MIN_EFFECTIVE_UNITS = 1.5  # two units, the smaller at least about a quarter of the larger
# The wider of two 95% intervals covers over 99% of the time. So only part of the within-field
# variance is used as a floor, and part of it is subtracted from the between-field variance.
_WITHIN_FLOOR = 0.64
_WITHIN_DISCOUNT = 0.25
_MAX_CORRELATION = 0.95  # between adjacent cells; the inflation factor diverges at 1


class Spread(NamedTuple):
    """The variance of an estimate, and its degrees of freedom."""

    variance: float
    freedom: float


def check_confidence(confidence: float) -> None:
    """Reject a confidence level that is not a probability."""
    if not 0 < confidence < 1:
        raise CoalscopeError(
            f"confidence must lie between 0 and 1, such as 0.95, not {confidence}."
        )


def compute_jackknife_variance(parts: np.ndarray, wholes: np.ndarray) -> Spread:
    """Return the leave-one-unit-out variance of ``sum(parts) / sum(wholes)``."""
    parts, wholes = parts[wholes > 0], wholes[wholes > 0]
    if len(wholes) < 2:
        return Spread(np.nan, 1)
    replicates = (parts.sum() - parts) / (wholes.sum() - wholes)
    freedom = max(compute_effective_count(wholes) - 1, 1)
    return Spread((len(wholes) - 1) * replicates.var(), freedom)


def compute_effective_count(sizes: np.ndarray) -> float:
    """Return Kish's effective number of units, to which a very small unit adds almost nothing."""
    return sizes.sum() ** 2 / (sizes**2).sum()


def has_multiple_units(sizes: np.ndarray) -> bool:
    """Return whether units of these `sizes` suffice to estimate the variance between them."""
    return compute_effective_count(sizes) >= _MIN_EFFECTIVE_UNITS


def compute_half_width(spread: Spread, confidence: float, within: float = 0.0) -> float:
    """Return Student's half-width, with a floor from the variance `within` the units.

    The floor matters when a few units agree by chance.
    """
    check_confidence(confidence)
    level = (1 + confidence) / 2
    between = np.maximum(spread.variance - _WITHIN_DISCOUNT * within / spread.freedom, 0)
    student = stdtrit(spread.freedom, level) * np.sqrt(between)
    return float(np.maximum(student, ndtri(level) * np.sqrt(_WITHIN_FLOOR * within)))


def estimate_ratio(
    part: CellAreas, whole: CellAreas, confidence: float
) -> tuple[float, float, str]:
    """Return ``sum(part) / sum(whole)``, its half-width, and the resampled units as text."""
    value = part.sum() / whole.sum()
    field_areas = whole.sum(axis=(1, 2))
    if has_multiple_units(field_areas):
        unit_name = "field"
        unit_count = np.count_nonzero(field_areas)
        spread = compute_jackknife_variance(part.sum(axis=(1, 2)), field_areas)
        within = _compute_within_variance(part, whole)
    else:
        unit_name = "block"
        unit_count = np.count_nonzero(_sum_blocks(whole))
        variance, freedom = compute_jackknife_variance(
            _sum_blocks(part).ravel(), _sum_blocks(whole).ravel()
        )
        spread = Spread(variance * _compute_inflation_factor(part - value * whole), freedom)
        within = 0.0
    resampled = f"{unit_count} {unit_name}{'s' * int(unit_count > 1)}"
    return value, compute_half_width(spread, confidence, within), resampled


def compute_logit_interval(fraction: float, half_width: float) -> np.ndarray:
    """Return the ends of an interval that is symmetric on the logit scale, or NaN at 0 and 1.

    It stays inside 0-1, and is skewed upward for a rare class.
    """
    if not 0 < fraction < 1:
        return np.full(2, np.nan)
    offsets = np.array([-half_width, half_width]) / (fraction * (1 - fraction))
    return expit(logit(fraction) + offsets)


def _compute_within_variance(part: CellAreas, whole: CellAreas) -> float:
    """Return the variance that the pooled ratio would have if the fields did not differ."""
    has_area = whole.any(axis=(1, 2))
    part, whole = part[has_area], whole[has_area]
    sizes = whole.sum(axis=(1, 2), keepdims=True)
    residuals = part - whole * part.sum(axis=(1, 2), keepdims=True) / sizes
    block_counts = np.count_nonzero(_sum_blocks(whole), axis=1)
    corrections = block_counts / np.maximum(block_counts - 1, 1)
    squares = (_sum_blocks(residuals) ** 2).sum(axis=1) * corrections
    return squares.sum() / sizes.sum() ** 2 * _compute_inflation_factor(residuals)


def _sum_blocks(areas: CellAreas) -> Float[np.ndarray, "field block"]:
    side = GRID_SIZE // _BLOCKS_PER_SIDE
    blocks = areas.reshape(-1, _BLOCKS_PER_SIDE, side, _BLOCKS_PER_SIDE, side)
    return blocks.sum(axis=(2, 4)).reshape(len(areas), -1)


def _compute_inflation_factor(residuals: CellAreas) -> float:
    """Return the factor by which a jackknife over adjacent blocks understates the variance.

    The cells are modelled as a separable AR(1) process, fitted to the lag-1 autocorrelation.
    """
    column_covariance = (residuals[:, :, 1:] * residuals[:, :, :-1]).mean()
    row_covariance = (residuals[:, 1:] * residuals[:, :-1]).mean()
    variance = (residuals**2).mean()
    correlation = (column_covariance + row_covariance) / (2 * variance) if variance else 0.0
    cells = np.arange(GRID_SIZE)
    correlations = np.clip(correlation, 0, _MAX_CORRELATION) ** np.abs(cells[:, None] - cells)
    side = GRID_SIZE // _BLOCKS_PER_SIDE
    field_variance = correlations.mean() ** 2
    block_variance = correlations[:side, :side].mean() ** 2
    return field_variance * (_BLOCKS_PER_SIDE**2 - 1) / (block_variance - field_variance)
