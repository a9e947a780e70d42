"""The precision that checked points have reached, and the points or fields that a target needs."""

from dataclasses import dataclass
from math import ceil

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from coalscope._utils.errors import CoalscopeError
from coalscope.data.legend import Names, OneOrMore
from coalscope.measure.checked_points import CANNOT_TELL, count_answers
from coalscope.measure.fractions import Fields, Specimen, list_row_labels
from coalscope.measure.sampling import DEFAULT_POINT_COUNT

_MIN_FORECAST_POINTS = 30  # fewer answers say too little of the model to extrapolate from
_TYPICAL_HALF_WIDTH = 3.5  # percentage points, from `DEFAULT_POINT_COUNT` points and a good model
_MAX_FIELD_COUNT = 10_000  # the largest forecast


@dataclass(frozen=True)
class Precision:
    """Half-widths in percentage points, each for the class where it is largest.

    Attributes
    ----------
    point_count, cannot_tell_count : int
        The number of answers that name a class, and of those that do not.
    half_width : float
        That of `composition`'s interval, from all the sources of error.
    points_half_width, fields_half_width : float
        That from the points alone, and that from the variation between fields alone.
    unidentified : float
        The percentage of the area that is "cannot tell", or that no answer represents.
    more_points : int or None
        About how many further points bring `points_half_width` to the target. None if the answers
        of "cannot tell" alone exceed it.
    more_fields : int
        About how many further fields bring `fields_half_width` to the target.

    Examples
    --------
    >>> from coalscope.measure import sample_points
    >>> masks = [np.tri(40, dtype=int)] * 2
    >>> points = sample_points(masks, 50)
    >>> estimate_precision(masks, points.assign(label=points["predicted"])).point_count
    50
    """

    point_count: int
    cannot_tell_count: int
    half_width: float
    points_half_width: float
    fields_half_width: float
    unidentified: float
    more_points: int | None
    more_fields: int


def estimate_precision(
    masks: Fields,
    checked_points: pd.DataFrame,
    target: float = 3.0,
    *,
    names: Names | None = None,
    exclude: OneOrMore = (),
    confidence: float = 0.95,
) -> Precision:
    """Estimate the precision of a verified composition, without revealing the composition.

    Parameters
    ----------
    target : float
        The required half-width, in percentage points.
    masks, checked_points, names, exclude, confidence
        As in `composition`. No point need be answered yet.

    Returns
    -------
    Precision

    Examples
    --------
    >>> from coalscope.measure import sample_points
    >>> mask = np.tri(100, dtype=int)
    >>> points = sample_points(mask, 150, random_state=0)
    >>> points["label"] = points["predicted"]
    >>> precision = estimate_precision(mask, points, target=5)
    >>> precision.point_count, precision.more_points
    (150, 0)
    """
    if not 0 < target < np.inf:
        raise CoalscopeError(f"target must be a positive half-width in percent, not {target}.")
    specimen = Specimen(masks, names, None, exclude, checked_points)
    assert specimen.answered is not None
    point_count = count_answers(specimen.answered)
    cannot_tell_count = int((specimen.answered["label"] == CANNOT_TELL).sum())
    typical_count = ceil(DEFAULT_POINT_COUNT * (_TYPICAL_HALF_WIDTH / target) ** 2)
    counted = specimen.legend.counted
    if not specimen.has_area(counted):
        return Precision(point_count, cannot_tell_count, 50, 50, np.nan, 100, typical_count, 0)
    ratios = pd.DataFrame(
        specimen.verified.estimate_ratio(dict.fromkeys(labels, 1.0), counted, confidence)
        for labels in list_row_labels(specimen.legend).values()
    )
    half_widths = 50 * (ratios["points_high"] - ratios["points_low"])
    unidentified = 100 * ratios["unidentified"].max()
    answer_count = point_count + cannot_tell_count
    more_points: int | None
    if half_widths.max() <= target:
        more_points = 0
    elif answer_count < _MIN_FORECAST_POINTS or (not cannot_tell_count and unidentified):
        more_points = max(typical_count - answer_count, 1)
    elif unidentified / 2 >= target:
        more_points = None
    else:
        random_errors = np.maximum(half_widths - unidentified / 2, 0)
        bootstrap_errors = np.maximum(100 * ratios["bootstrap_half_width"] - unidentified / 2, 0)
        factor = _solve_sample_factor(random_errors, bootstrap_errors, target - unidentified / 2)
        more_points = max(ceil(answer_count * (factor - 1)), 1)
    fields_half_width = 100 * ratios["fields_error"].max()
    return Precision(
        point_count=point_count,
        cannot_tell_count=cannot_tell_count,
        half_width=float(50 * (ratios["high"] - ratios["low"]).max()),
        points_half_width=float(half_widths.max()),
        fields_half_width=float(fields_half_width),
        unidentified=float(unidentified),
        more_points=more_points,
        more_fields=_forecast_fields(specimen.field_count, fields_half_width, target, confidence),
    )


def _solve_sample_factor(errors: pd.Series, bootstrap_errors: pd.Series, target: float) -> float:
    """Return the factor m on the point count at which every class's error is at most `target`.

    The bootstrap's variance falls as 1 / m, and that of the pseudo-point as 1 / m**2.
    """
    linear = bootstrap_errors**2
    quadratic = np.maximum(errors**2 - linear, 0)
    return ((linear + np.sqrt(linear**2 + 4 * quadratic * target**2)) / (2 * target**2)).max()


def _forecast_fields(field_count: int, half_width: float, target: float, confidence: float) -> int:
    """Return how many further fields bring Student's `half_width` down to `target`."""
    if not half_width > target:
        return 0
    counts = np.arange(field_count, field_count + _MAX_FIELD_COUNT + 1)
    freedoms = np.where(counts == 1, 8, counts - 1)  # a single field is resampled as nine blocks
    factors = stdtrit(freedoms, (1 + confidence) / 2) / np.sqrt(counts)
    is_enough = half_width * factors / factors[0] <= target
    return int(np.argmax(is_enough)) if is_enough.any() else _MAX_FIELD_COUNT
