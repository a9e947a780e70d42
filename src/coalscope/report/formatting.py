"""Numbers as text, for the page and the terminal. A missing value is None."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

MISSING = "\N{EN DASH}"
SHARE_KINDS = ("class", "group")  # the kinds of result that are percentages of the composition
_MAX_LISTED_NAMES = 10
_MAX_TICK_INTERVALS = 4
_MIN_AXIS_SPAN = 0.2  # so that specimens which agree do not look far apart


def format_fixed(value: float | None, digits: int = 1, sign: str = "") -> str:
    """Format `value` with `digits` decimals. A `sign` of "+" is shown on positive values."""
    return MISSING if value is None else f"{value:{sign}z.{digits}f}"


def format_percent(value: float | None) -> str:
    """Format a percentage, so that a trace does not read as zero."""
    return "<0.1" if value and 0 < value < 0.05 else format_fixed(value)


def format_length(value: float | None, sign: str = "") -> str:
    """Format a length with one decimal, or with none from 100."""
    return format_fixed(value, 0 if value and abs(value) >= 100 else 1, sign)


def format_area(value: float, unit: str) -> str:
    """Format an area whose `unit` is "px" or "mm2"."""
    if unit == "px":
        return f"{value:,.0f} pixels"
    return f"{value:,.0f} mm²" if value >= 100 else f"{value:.3g} mm²"


def format_count(count: float, noun: str) -> str:
    """Format as "1 field" or "2 fields"."""
    return f"{count:,.0f} {noun}{'' if count == 1 else 's'}"


def format_names(names: Sequence[str]) -> str:
    """Join `names`, and count those beyond `_MAX_LISTED_NAMES`."""
    listed = ", ".join(names[:_MAX_LISTED_NAMES])
    remaining_count = len(names) - _MAX_LISTED_NAMES
    return f"{listed} and {remaining_count} more" if remaining_count > 0 else listed


def format_value(row: Mapping[str, Any], key: str, sign: str = "") -> str:
    """Format ``row[key]`` with the precision of the row's `kind`, by default that of a fraction."""
    kind = row.get("kind")
    if kind == "reflectance" or (kind == "index" and "index" in row["quantity"]):
        return format_fixed(row[key], 2, sign)
    return format_length(row[key], sign) if kind == "size" or sign else format_percent(row[key])


def format_interval(row: Mapping[str, Any], prefix: str = "", sign: str = "") -> str:
    """Format the `low` and `high` of `row` that start with `prefix`, or "" if either is missing."""
    keys = [f"{prefix}low", f"{prefix}high"]
    if any(row.get(key) is None for key in keys):
        return ""
    return " to ".join(format_value(row, key, sign) for key in keys)


def get_axis_ticks(minimum: float, maximum: float) -> list[float]:
    """Return evenly spaced round values, the first and last of which enclose the range.

    Examples
    --------
    >>> get_axis_ticks(41.2, 58.0)
    [40.0, 45.0, 50.0, 55.0, 60.0]
    """
    min_step = max(maximum - minimum, _MIN_AXIS_SPAN) / _MAX_TICK_INTERVALS
    power = 10.0 ** math.floor(math.log10(min_step))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= min_step)
    first = math.floor(minimum / step)
    return [index * step for index in range(first, max(math.ceil(maximum / step), first + 1) + 1)]
