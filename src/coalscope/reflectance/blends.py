"""Whether a specimen is a blend, and of which coals."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from coalscope.reflectance.readings import (
    Readings,
    compute_mean_variance,
    compute_moments,
    pool_readings,
    reflectogram,
)

_BLEND_DESCRIPTIONS = (
    "one seam",
    "simple blend",
    "complex blend with no gap",
    "blend with one gap",
    "blend with two gaps",
    "blend with more than two gaps",
)
HIGH_RANK_SEAM = "one seam of high rank"
_MAX_SEAM_STD = 0.1  # per cent reflectance: the limit of code 0
_MAX_SIMPLE_BLEND_STD = 0.2  # per cent reflectance: the limit of code 1
_MAX_SEAM_VARIATION = 0.1  # std / mean; anisotropy widens a seam in proportion to its rank
_MIN_BIN_PERCENT = 0.5  # a bin with less counts as a gap
_MAX_COMPONENT_COUNT = 5
_MIN_COMPONENT_STD = 0.04  # per cent reflectance; no coal's readings are narrower
_MIN_COMPONENT_WEIGHT = 0.02
_MIN_SEPARATION = 2.5  # standard deviations between components that can be resolved
_VARIANCE_PRIOR_COUNT = 30  # pseudo-observations that shrink each variance to the pooled one
_FIT_BIN_WIDTH = 0.01  # per cent reflectance
_MAX_EM_STEPS = 100
_MIN_EM_STEPS = 6
_EM_TOLERANCE = 2e-5  # per cent reflectance, on the change of each mean


class _Mixture(NamedTuple):
    means: np.ndarray
    stds: np.ndarray
    weights: np.ndarray
    bic: float


def blend_code(fields: Readings) -> int | None:
    """Code a coal by its reflectogram, after public summaries of GOST 30313.

    Parameters
    ----------
    fields : DataFrame or list of them
        The readings of each field, from `read_spots`.

    Returns
    -------
    int, or None for under two readings
        0 (one seam) for a standard deviation up to 0.1, and 1 up to 0.2. Above that, 2, 3, 4 or 5
        for no gap, one, two or more. A bin with under 0.5% of the readings counts as a gap. The
        code is at least 1 where `blend_components` finds two coals, and at most 2 for one seam of
        high rank.

    Examples
    --------
    >>> blend_code(pd.DataFrame({"reflectance": [0.71, 0.76, 1.31, 1.36]}))
    3
    """
    readings = pool_readings(fields)
    return classify_blend(readings, len(blend_components(readings)))[0]


def classify_blend(readings: pd.DataFrame, component_count: int) -> tuple[int | None, str]:
    """Return the blend code and its description, both consistent with `component_count`."""
    mean, std = compute_moments(readings)
    if np.isnan(std):
        return None, ""
    if round(std, 2) <= _MAX_SEAM_STD:
        code = int(component_count > 1)
    elif round(std, 2) <= _MAX_SIMPLE_BLEND_STD:
        code = 1
    else:
        occupied_bins = np.flatnonzero(reflectogram(readings)["percent"] >= _MIN_BIN_PERCENT)
        code = 2 + min(int((np.diff(occupied_bins) > 1).sum()), 3)
    if code and component_count == 1 and round(std / mean, 2) <= _MAX_SEAM_VARIATION:
        return min(code, 2), HIGH_RANK_SEAM
    return code, _BLEND_DESCRIPTIONS[code]


def blend_components(fields: Readings) -> pd.DataFrame:
    """Find the mean and the percentage of each coal in a blend, where they can be resolved.

    Gaussian mixtures of one to five components are fitted by expectation-maximization. Among those
    whose components lie 2.5 standard deviations apart and hold 2% or more each, the Bayesian
    information criterion chooses. Its sample size allows for the correlation within a grain.

    Parameters
    ----------
    fields : DataFrame or list of them
        The readings of each field, from `read_spots`.

    Returns
    -------
    DataFrame
        For each `coal` from the lowest: its `mean`, `std` and `percent` of the area read. That is
        its fraction of the vitrinite, not of the whole blend.

    Examples
    --------
    >>> values = np.random.default_rng(0).normal([0.8] * 700 + [1.1] * 300, 0.05)
    >>> blend_components(pd.DataFrame({"reflectance": values}))["percent"].round().tolist()
    [70.0, 30.0]
    """
    readings = pool_readings(fields)
    mean, std = compute_moments(readings)
    components = np.array([[mean, std, 100.0]])[: len(readings)]
    mean_variance = compute_mean_variance(readings, ["field", "grain"]).variance
    if mean_variance > 0:
        effective_count = min(std**2 / mean_variance, len(readings))
        bins = reflectogram(readings, _FIT_BIN_WIDTH).query("readings > 0")
        values = bins["from"].to_numpy() + _FIT_BIN_WIDTH / 2
        frequencies = bins["percent"].to_numpy() / 100
        mixtures = (
            _run_em(values, frequencies, effective_count, initial_means)
            for count in range(1, _MAX_COMPONENT_COUNT + 1)
            for initial_means in _list_initial_means(values, frequencies, count)
        )
        best = min(filter(_is_resolved, mixtures), key=lambda mixture: mixture.bic)
        if len(best.means) > 1:
            components = np.transpose([best.means, best.stds, 100 * best.weights])
    index = pd.RangeIndex(1, len(components) + 1, name="coal")
    return pd.DataFrame(components[components[:, 0].argsort()], index, ["mean", "std", "percent"])


def _list_initial_means(
    values: np.ndarray, frequencies: np.ndarray, count: int
) -> list[np.ndarray]:
    """Return means at equal quantiles, and at equal distances, which finds a distant minor coal."""
    cumulative = np.cumsum(frequencies)
    by_quantile = np.interp((np.arange(count) + 0.5) / count, cumulative, values)
    lowest, highest = np.interp([0.01, 0.99], cumulative, values)
    return [by_quantile, np.linspace(lowest, highest, count)]


def _run_em(
    values: np.ndarray, frequencies: np.ndarray, effective_count: float, means: np.ndarray
) -> _Mixture:
    """Fit a Gaussian mixture to a histogram. scikit-learn's takes no sample weights."""
    count = len(means)
    weights = np.full(count, 1 / count)
    stds = np.full(count, 2 * _MIN_COMPONENT_STD)
    for step in range(_MAX_EM_STEPS):
        log_densities = np.log(weights / stds) - ((values[:, None] - means) / stds) ** 2 / 2
        log_likelihood = np.logaddexp.reduce(log_densities, axis=1)
        responsibilities = np.exp(log_densities - log_likelihood[:, None])
        masses = frequencies[:, None] * responsibilities + 1e-12
        weights = masses.sum(axis=0)
        previous_means = means
        means = values @ masses / weights
        squares = (masses * (values[:, None] - means) ** 2).sum(axis=0)
        variances = (effective_count * squares + _VARIANCE_PRIOR_COUNT * squares.sum()) / (
            effective_count * weights + _VARIANCE_PRIOR_COUNT
        )
        stds = np.maximum(np.sqrt(variances), _MIN_COMPONENT_STD)
        if np.abs(means - previous_means).max() < _EM_TOLERANCE and step >= _MIN_EM_STEPS:
            break
    penalty = 2 * count * np.log(max(effective_count, 8))
    return _Mixture(
        means, stds, weights, penalty - 2 * effective_count * frequencies @ log_likelihood
    )


def _is_resolved(mixture: _Mixture) -> bool:
    order = np.argsort(mixture.means)
    variances = mixture.stds[order] ** 2
    separations = np.diff(mixture.means[order]) / np.sqrt((variances[1:] + variances[:-1]) / 2)
    is_separated = (separations >= _MIN_SEPARATION).all()
    return bool(is_separated and mixture.weights.min() >= _MIN_COMPONENT_WEIGHT)
