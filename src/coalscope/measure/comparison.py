"""Differences between two specimens, each with an interval."""

import numpy as np
import pandas as pd

from coalscope._utils.errors import CoalscopeError

_SIZE_KEYS = ["quantity", "weighted_by", "unit"]
_SIZE_STATISTICS = ["mean", "p10", "median", "p90"]


def compare(first: pd.DataFrame | pd.Series, second: pd.DataFrame | pd.Series) -> pd.DataFrame:
    """Subtract one specimen's results from another's.

    The interval of a difference combines those of the two specimens, so it has their level and
    keeps their skew (Newcombe's method, or MOVER)::

        low  = difference - sqrt((second - second_low)² + (first_high - first)²)
        high = difference + sqrt((second_high - second)² + (first - first_low)²)

    Parameters
    ----------
    first, second : DataFrame or Series
        Two results of `composition`, `porosity`, `texture_index`, `size_statistics` or
        `coalscope.reflectance.summarize`. A class that one specimen lacks is at 0% there.

    Returns
    -------
    DataFrame
        A row for each class or statistic: `first`, `second`, their `difference` (second less
        first), its interval `low` to `high`, and whether it `differs`: the interval leaves out 0.

    References
    ----------
    Newcombe (1998), Interval estimation for the difference between independent proportions, Stat.
    Med. 17, 873.

    Examples
    --------
    >>> a = pd.Series({"percent": 40, "low": 37, "high": 43}, name="porosity")
    >>> b = pd.Series({"percent": 50, "low": 46, "high": 54}, name="porosity")
    >>> compare(a, b)
              first  second  difference  low  high  differs
    porosity   40.0    50.0        10.0  5.0  15.0     True
    """
    baseline, other = _extract_estimates(first), _extract_estimates(second)
    if baseline.index.names != other.index.names or baseline.index.intersection(other.index).empty:
        raise CoalscopeError(
            "The two results have no row in common. Compare the same measurement, in the same "
            "unit and with the same names for the classes."
        )
    rows = baseline.index.union(other.index, sort=False)
    absent = 0 if baseline.index.name == "class" else np.nan
    baseline, other = (table.reindex(rows, fill_value=absent) for table in (baseline, other))
    difference = other["value"] - baseline["value"]
    low = difference - np.hypot(other["value"] - other["low"], baseline["high"] - baseline["value"])
    high = difference + np.hypot(
        other["high"] - other["value"], baseline["value"] - baseline["low"]
    )
    columns = {"first": baseline["value"], "second": other["value"], "difference": difference}
    return pd.DataFrame(columns | {"low": low, "high": high, "differs": (low > 0) | (high < 0)})


def _extract_estimates(result: pd.DataFrame | pd.Series) -> pd.DataFrame:
    """Convert any result to the columns `value`, `low` and `high`."""
    table = pd.DataFrame([result]) if result.ndim == 1 else result
    columns = ["value", "low", "high"]
    if "median_low" in table:
        parts = {
            name: table.set_index(_SIZE_KEYS)[[name, f"{name}_low", f"{name}_high"]]
            for name in _SIZE_STATISTICS
        }
        named = {name: part.set_axis(columns, axis=1) for name, part in parts.items()}
        return pd.concat(named, names=["statistic"]).reorder_levels([*_SIZE_KEYS, "statistic"])
    value = [name for name in ("percent", "value", "mean") if name in table]
    if not value or "low" not in table:
        raise CoalscopeError(
            f"first and second must have a value, low and high, as composition's result does, "
            f"not {list(table.columns)}."
        )
    table = table[[value[0], "low", "high"]].astype(float).set_axis(columns, axis=1)
    # A class that is absent or fills all has no interval, and adds nothing to the other's.
    certain = table["value"].where(table["value"].isin([0, 100]))
    return table.fillna({"low": certain, "high": certain})
