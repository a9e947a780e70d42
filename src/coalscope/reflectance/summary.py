"""A specimen's reflectance in one row, with its caveats."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from coalscope.data.roles import infer_role
from coalscope.reflectance.blends import HIGH_RANK_SEAM, blend_components, classify_blend
from coalscope.reflectance.practice import DEFAULT_PRACTICE, Practice
from coalscope.reflectance.readings import (
    Readings,
    compute_mean_error,
    compute_moments,
    pool_readings,
)

_MAX_SATURATED_FRACTION = 0.02  # of the readings; including or dropping more lowers the mean
_MIN_READING_COUNT = 10  # for any result
_MIN_GRAIN_COUNT = 10  # for a result with no caveat
_MAX_RELATIVE_HALF_WIDTH = 0.5  # of the mean; a wider interval reflects only the lack of units
_MIN_VITRINITE_REFLECTANCE = 0.1  # per cent; below that of peat


def summarize(
    fields: Readings, *, practice: Practice = DEFAULT_PRACTICE, confidence: float = 0.95
) -> pd.Series:
    """Give a specimen's mean random reflectance, its rank and its blend code.

    The interval is Student's, from a jackknife over fields, or over the grains of a lone field or
    mosaic. It covers the sampling, and not the calibration's own error.

    Parameters
    ----------
    fields : DataFrame or list of them
        The readings of each field, from `read_spots`.
    practice : Practice, optional
        The laboratory's rank limits and required numbers of readings.
    confidence : float, default=0.95
        The interval's confidence level.

    Returns
    -------
    Series
        The `class`; the `mean`, `std` and number of `readings`; the mean's interval `low` to
        `high`, and what was `resampled`; the numbers of `fields`, of `grains` and of readings
        `outside_range` of the standards; for vitrinite, the `rank`, the `blend_code`, that in
        words as `blend`, and the number of `coals` resolved; `caveats` for the customer; and
        `advice` for the analyst. With under ten readings, saturated ones, or a mean that no
        vitrinite has, the figures are NaN.

    Examples
    --------
    >>> values = np.random.default_rng(0).normal(1.2, 0.05, 200)
    >>> summarize(pd.DataFrame({"reflectance": values}))[["readings", "rank", "blend"]].tolist()
    [200, 'bituminous B', 'one seam']
    """
    readings = pool_readings(fields)
    class_names = [*dict.fromkeys(readings.get("class", []))]
    is_vitrinite = _is_vitrinite(readings)
    rejection, advice = _find_rejection(readings, is_vitrinite, practice)
    usable = readings[:0] if rejection else readings
    mean, std = compute_moments(usable)
    half_width, resampled = compute_mean_error(usable, confidence)
    if half_width > _MAX_RELATIVE_HALF_WIDTH * mean:
        half_width = np.nan
    coal_count = len(blend_components(usable)) if is_vitrinite else 0
    code, blend = classify_blend(usable, coal_count) if is_vitrinite else (None, "")
    columns = {
        "class": ", ".join(class_names),
        "mean": mean,
        "std": std,
        "readings": len(readings),
        "low": mean - half_width,
        "high": mean + half_width,
        "resampled": resampled,
        "fields": readings["field"].nunique(),
        "grains": readings.groupby(["field", "grain"]).ngroups,
        "outside_range": int(readings["outside_range"].sum()),
        "rank": practice.rank(mean) if is_vitrinite else "",
        "blend_code": code,
        "blend": blend,
        "coals": coal_count,
    }
    summary = pd.Series(columns, name="reflectance")
    summary["caveats"] = rejection or " ".join(_generate_caveats(summary, readings, practice))
    summary["advice"] = advice
    return summary


def _is_vitrinite(readings: pd.DataFrame) -> bool:
    """Tell whether the readings have a rank. Those of an unnamed class are taken to have one."""
    if "is_vitrinite" in readings:
        return bool(readings["is_vitrinite"].all())
    return all(infer_role(name) == "vitrinite" for name in {*readings.get("class", [])})


def _find_rejection(
    readings: pd.DataFrame, is_vitrinite: bool, practice: Practice
) -> tuple[str, str]:
    """Return why the readings give no result and what to do, or two empty strings."""
    if readings.empty:
        return "No clean spot was found to read.", "Check the labels and the pixel size."
    if (fraction := readings["saturated"].mean()) > _MAX_SATURATED_FRACTION:
        return (
            f"No result: {fraction:.0%} of the readings are saturated.",
            "Shorten the exposure, and calibrate again.",
        )
    if len(readings) < max(2, min(_MIN_READING_COUNT, practice.fewest_readings)):
        return f"No result: too few readings ({len(readings)}).", "Measure more fields."
    mean, _ = compute_moments(readings)
    if is_vitrinite and mean < _MIN_VITRINITE_REFLECTANCE:
        return (
            "No result: the readings are lower than those of any vitrinite.",
            "Check that the standards and the specimen share an exposure and a bit depth.",
        )
    return "", ""


def _generate_caveats(
    summary: pd.Series, readings: pd.DataFrame, practice: Practice
) -> Iterator[str]:
    is_blend = bool(summary["blend_code"]) and summary["blend"] != HIGH_RANK_SEAM
    expected_count = practice.fewest_for_blend if is_blend else practice.fewest_readings
    if len(readings) < expected_count:
        yield f"There are {len(readings)} readings, where {expected_count} or more are usual."
    if np.isnan(summary["low"]):
        yield (
            f"There are too few grains ({summary['grains']}) or fields ({summary['fields']}) for "
            "an interval, and the result holds only for those."
        )
    elif summary["grains"] < _MIN_GRAIN_COUNT:
        yield f"The readings come from few grains ({summary['grains']}), and hold only for those."
    if summary["outside_range"]:
        yield f"{summary['outside_range']} of the readings lie outside the standards' range."
    if is_blend and summary["coals"] == 1:
        yield "The spread is that of a blend, but its coals cannot be told apart."
    if summary["rank"] and is_blend:
        yield "The rank is that of the mean of a blend, and need not be that of any coal in it."
    elif summary["rank"]:
        limits = (summary["mean"] + sign * practice.reproducibility for sign in (-1, 1))
        if other_ranks := sorted({*map(practice.rank, limits)} - {summary["rank"], ""}):
            yield (
                f"Laboratories can differ by {practice.reproducibility:g}, so another might find "
                f"{' or '.join(other_ranks)}."
            )
    yield from filter(None, dict.fromkeys(readings.get("assumed", [])))
