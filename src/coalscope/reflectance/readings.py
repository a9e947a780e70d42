"""Statistics of a specimen's readings: their moments, the error of their mean, and histograms."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from coalscope._utils.errors import CoalscopeError
from coalscope.measure.interval import (
    Spread,
    compute_half_width,
    compute_jackknife_variance,
    has_multiple_units,
)
from coalscope.reflectance.practice import DEFAULT_PRACTICE, Practice

type Readings = pd.DataFrame | Iterable[pd.DataFrame]  # from `read_spots`, for one field or each

_MIN_BIN_WIDTH = 0.001  # per cent reflectance


def reflectogram(fields: Readings, width: float = 0.05, start: float = 0.0) -> pd.DataFrame:
    """Bin a specimen's readings.

    Parameters
    ----------
    fields : DataFrame or list of them
        The readings of each field, from `read_spots`.
    width : float, default=0.05
        The width of a bin, in per cent reflectance.
    start : float, default=0
        The lower edge of bin 0.

    Returns
    -------
    DataFrame
        Each bin `from` one reflectance to `below` the next, with its `percent` of the area and its
        number of `readings`. The index is the bin's number.

    Examples
    --------
    >>> reflectogram(pd.DataFrame({"reflectance": [0.85, 0.95, 0.97, 0.99]}))
        from  below  percent  readings
    17  0.85   0.90     25.0         1
    18  0.90   0.95      0.0         0
    19  0.95   1.00     75.0         3
    """
    if not _MIN_BIN_WIDTH <= width < np.inf:
        raise CoalscopeError(f"width must be {_MIN_BIN_WIDTH} or more, not {width}.")
    readings = pool_readings(fields)
    # Rounding first keeps a reading that lies on an edge out of the bin below.
    bin_indices = np.floor(((readings["reflectance"] - start) / width).round(6)).astype(int)
    bins = np.arange(bin_indices.min(), bin_indices.max() + 1) if len(readings) else np.arange(0)
    sums = readings.groupby(bin_indices)["weight"].agg(["sum", "size"]).reindex(bins, fill_value=0)
    columns = {
        "from": (start + width * bins).round(6),
        "below": (start + width * (bins + 1)).round(6),
        "percent": 100 * sums["sum"].to_numpy() / sums["sum"].sum(),
        "readings": sums["size"].to_numpy(),
    }
    return pd.DataFrame(columns, bins)


def v_types(fields: Readings, practice: Practice = DEFAULT_PRACTICE) -> pd.DataFrame:
    """Give the percentage of each V-type. By default V9 is 0.90 to 0.99% random reflectance.

    Parameters
    ----------
    fields : DataFrame or list of them
        The readings of each field, from `read_spots`.
    practice : Practice, optional
        It sets the width and the start of the V-types.

    Returns
    -------
    DataFrame
        The `v_type`, followed by the columns of `reflectogram`.

    Examples
    --------
    >>> table = v_types(pd.DataFrame({"reflectance": [0.85, 0.9, 0.97, 0.99]}))
    >>> table.set_index("v_type")["percent"].to_dict()
    {'V8': 25.0, 'V9': 75.0}
    """
    table = reflectogram(fields, practice.v_type_width, practice.v_type_start)
    return table.rename("V{}".format).reset_index(names="v_type")


def pool_readings(fields: Readings) -> pd.DataFrame:
    """Concatenate the fields' readings, with the index of each reading's `field`.

    Only `reflectance` is required. Readings with no `grain` are treated as independent.
    """
    tables = [fields] if isinstance(fields, pd.DataFrame) else list(fields)
    if not tables or any("reflectance" not in table for table in tables):
        raise CoalscopeError(
            "fields must hold one table or more with the column 'reflectance', as from read_spots."
        )
    pooled = pd.concat(
        [table.assign(field=table.get("field", 0), part=i) for i, table in enumerate(tables)],
        ignore_index=True,
    )
    pooled["field"] = pooled.groupby(["part", "field"]).ngroup()
    defaults = {"grain": pooled.index, "weight": 1.0, "outside_range": False, "saturated": False}
    missing = {name: value for name, value in defaults.items() if name not in pooled}
    return pooled.assign(**missing).dropna(subset="reflectance")


def compute_moments(readings: pd.DataFrame) -> tuple[float, float]:
    """Return the mean and the standard deviation, weighted by the area of each reading."""
    values = readings["reflectance"]
    if len(readings) < 2:
        return values.mean(), np.nan
    weights = readings["weight"]
    return np.average(values, weights=weights), float(np.sqrt(np.cov(values, aweights=weights)))


def compute_mean_variance(readings: pd.DataFrame, unit_columns: list[str]) -> Spread:
    """Return the jackknife variance of the mean, over the units that `unit_columns` identify."""
    weighted = readings.assign(total=readings["reflectance"] * readings["weight"])
    totals, weights = weighted.groupby(unit_columns)[["total", "weight"]].sum().to_numpy().T
    return compute_jackknife_variance(totals, weights)


def compute_mean_error(readings: pd.DataFrame, confidence: float) -> tuple[float, str]:
    """Return the half-width of the mean's interval, and the units that were resampled."""
    between_grains = compute_mean_variance(readings, ["field", "grain"])
    field_weights = readings.groupby("field")["weight"].sum().to_numpy()
    if len(field_weights) and has_multiple_units(field_weights):
        between_fields = compute_mean_variance(readings, ["field"])
        half_width = compute_half_width(between_fields, confidence, between_grains.variance)
        return half_width, f"{len(field_weights)} fields"
    grain_count = readings.groupby(["field", "grain"]).ngroups
    units = f"{grain_count} grain{'s' * (grain_count != 1)}"
    return compute_half_width(between_grains, confidence), units
