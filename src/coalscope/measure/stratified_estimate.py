"""The design-based estimate of class areas from checked points, and its confidence intervals.

References
----------
Rubin (1981), The Bayesian bootstrap, Ann. Stat. 9, 130. Fay and Feuer (1997), Confidence intervals
for directly standardized rates, Stat. Med. 16, 791. Horowitz and Manski (2000), Nonparametric
analysis of randomized experiments with missing data, J. Am. Stat. Assoc. 95, 77. Zou and Donner
(2008), Construction of confidence limits about effect measures, Stat. Med. 27, 1693.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from coalscope.data.legend import Legend
from coalscope.measure.checked_points import CANNOT_TELL, compute_weights
from coalscope.measure.interval import (
    check_confidence,
    compute_effective_count,
    compute_logit_interval,
    estimate_ratio,
    has_multiple_units,
)

_DRAW_COUNT = 4000  # bootstrap draws; their noise is about 2% of a half-width
_PSEUDO_COUNT = 0.75  # unseen adverse points allowed for; 0.5 is mid-P and 1 is Clopper-Pearson
_AREA_TOLERANCE = 1e-3  # relative; a smaller gain in the area with data is rounding


class VerifiedRatio(NamedTuple):
    """A ratio of areas from checked points. All the values are fractions."""

    value: float
    low: float  # with both sources of error
    high: float
    points_low: float  # with the points' error alone
    points_high: float
    bootstrap_half_width: float  # the part of the points' error that falls as 1 / sqrt(points)
    fields_error: float  # the half-width from the variation between fields alone
    unidentified: float  # the fraction of the denominator that may be of any class
    resampled: str


class StratifiedEstimate:
    """The area of each class, estimated from `answered` points, with Bayesian bootstrap draws.

    `cell_areas` has shape (class, field, row, column): the predicted area of each of
    ``legend.classes`` in each cell of each field's grid. It serves only for the variation between
    fields, so the estimate is unbiased whatever the masks hold.
    """

    def __init__(
        self,
        answered: pd.DataFrame,
        legend: Legend,
        cell_areas: np.ndarray,
        pixel_areas: np.ndarray,
    ) -> None:
        self._classes = legend.classes
        self._cell_areas = cell_areas
        # Categories are the classes, then "cannot tell", then whatever is not measured.
        names = pd.Index([*(legend.names[label] for label in legend.classes), CANNOT_TELL])
        self._categories = names.get_indexer(answered["label"]) % (len(names) + 1)
        self._predicted = names[:-1].get_indexer(answered["predicted"])
        self._fields = answered["field"].to_numpy()
        pixel_counts, samples = compute_weights(answered)
        self._weights = pixel_counts * np.where(self._fields < 0, 0, pixel_areas[self._fields])
        keys = ["sample", "frame", "stratum"]
        self._strata = answered.groupby(keys, dropna=False).ngroup().to_numpy()
        self._sizes = np.bincount(self._strata)
        self._max_weights = pd.Series(self._weights).groupby(self._strata).max().to_numpy()
        self._unchecked_area = self._compute_unchecked_area(answered, samples, pixel_areas)
        self._areas = np.zeros((len(self._sizes), len(names) + 1))
        np.add.at(self._areas, (self._strata, self._categories), self._weights)
        self._imputed_weights = self._impute_weights()
        self._calibration = self._fit_calibration()
        # A fixed seed makes the intervals a deterministic function of the answers.
        self._area_draws = self._draw_areas(np.random.default_rng(0))

    def count_points(self, labels: set[int]) -> int:
        """Count the answers that name one of `labels`."""
        return int(self._to_vector(dict.fromkeys(labels, 1.0))[self._categories].sum())

    def estimate_ratio(
        self, numerator: dict[int, float], denominator: list[int], confidence: float
    ) -> VerifiedRatio:
        """Estimate the mean over the `denominator` classes of `numerator`, a weight from 0 to 1."""
        check_confidence(confidence)
        part = self._to_vector(numerator)
        whole = self._to_vector(dict.fromkeys(denominator, 1.0))
        area = self._imputed_weights @ whole[self._categories]
        if not area:
            return VerifiedRatio(np.nan, 0, 1, 0, 1, 0.5, np.nan, 1, "0 points")
        value = self._imputed_weights @ part[self._categories] / area
        fields_error, fields = self._estimate_fields_error(part, whole, value, confidence)
        fields_ends = np.nan_to_num(compute_logit_interval(value, fields_error), nan=value)
        # The upper end of a ratio is one minus the lower end of its complement.
        lower = self._compute_lower_limit(part, whole, confidence)
        upper = 1 - self._compute_lower_limit(whole - part, whole, confidence)
        bounds, bootstrap_ends, points_ends = np.column_stack([lower, upper])
        # Random errors add in quadrature (MOVER), outside the bounds that missing answers set.
        reaches = np.hypot(points_ends - bounds, fields_ends - value)
        low, high = np.clip(bounds + [-1, 1] * reaches, 0, 1)
        point_count = self.count_points(set(self._classes))
        return VerifiedRatio(
            value=value,
            low=min(low, value),
            high=max(high, value),
            points_low=min(points_ends[0], value),
            points_high=max(points_ends[1], value),
            bootstrap_half_width=np.ptp(bootstrap_ends) / 2,
            fields_error=fields_error,
            unidentified=round(bounds[1] - bounds[0], 12) + 0.0,
            resampled=f"{point_count} point{'s' * (point_count != 1)}, {fields}",
        )

    def _compute_lower_limit(
        self, part: np.ndarray, whole: np.ndarray, confidence: float
    ) -> np.ndarray:
        """Return the worst-case ratio, and its lower limit without and with a pseudo-point.

        In the worst case, all the unidentified area is in the denominator only. The bootstrap sees
        no error that no point has hit, so an adverse pseudo-point is added to the stratum in which
        it lowers the ratio most, as in Fay and Feuer's interval.
        """
        whole = whole.copy()
        whole[len(self._classes)] = 1
        area = self._areas.sum(axis=0) @ whole + self._unchecked_area
        bound = self._areas.sum(axis=0) @ part / area
        draws = self._area_draws @ part / (self._area_draws @ whole + self._unchecked_area)
        stratum_areas = np.maximum(self._areas.sum(axis=1), np.finfo(float).tiny)
        mean_residuals = self._areas @ (part - bound * whole) / stratum_areas
        shifts = (mean_residuals + bound) * self._max_weights / area  # of one adverse point
        worst = np.argmax(shifts * self._sizes / (self._sizes + _PSEUDO_COUNT))
        adverse_draws = draws - shifts[worst] * _draw_pseudo_counts(int(self._sizes[worst]))
        rank = int(_DRAW_COUNT * (1 - confidence) / 2)
        limits = np.partition([draws, adverse_draws], rank)[:, rank]
        return np.append(bound, np.clip(limits, 0, bound))

    def _estimate_fields_error(
        self, part: np.ndarray, whole: np.ndarray, value: float, confidence: float
    ) -> tuple[float, str]:
        """Return the half-width from the variation between fields, and the resampled units.

        The masks, calibrated by the confusion matrix, give the variation that the model sees. The
        points' residuals add what it misses: their variance between fields, less their own noise.
        """
        part_cells, whole_cells = (
            np.tensordot(self._calibration @ vector, self._cell_areas, 1)
            for vector in (part, whole)
        )
        if not whole_cells.any():
            return np.nan, "0 fields"
        _, half_width, resampled = estimate_ratio(part_cells, whole_cells, confidence)
        field_areas = whole_cells.sum(axis=(1, 2))
        if not has_multiple_units(field_areas):
            return half_width, resampled
        scores = part - value * whole
        expected_scores = np.append(self._calibration @ scores, 0)[self._predicted]
        residuals = self._imputed_weights * (scores[self._categories] - expected_scores)
        seen = (part_cells - value * whole_cells).sum(axis=(1, 2))
        missed = np.bincount(self._fields.clip(0), residuals, len(field_areas))
        excess = ((seen + missed) ** 2).sum() - (residuals**2).sum() - (seen**2).sum()
        freedom = max(compute_effective_count(field_areas) - 1, 1)
        variance = max(excess, 0) * (freedom + 1) / freedom / field_areas.sum() ** 2
        missed_half_width = stdtrit(freedom, (1 + confidence) / 2) * np.sqrt(variance)
        return float(np.hypot(half_width, missed_half_width)), resampled

    def _to_vector(self, weights: dict[int, float]) -> np.ndarray:
        """Return the weight of each category, given those of some labels."""
        return np.array([*(weights.get(label, 0.0) for label in self._classes), 0.0, 0.0])

    def _impute_weights(self) -> np.ndarray:
        """Give the weight of each "cannot tell" to the identified points of its stratum."""
        class_count = len(self._classes)
        identified = self._areas[:, :class_count].sum(axis=1)
        factors = 1 + self._areas[:, class_count] / np.where(identified > 0, identified, np.inf)
        return self._weights * factors[self._strata] * (self._categories < class_count)

    def _fit_calibration(self) -> np.ndarray:
        """Return P(category | predicted class). A class with no point is assumed to be right."""
        identity = np.eye(len(self._classes), self._areas.shape[1])
        joint = np.zeros_like(identity)
        is_known = self._predicted >= 0
        cells = self._predicted[is_known], self._categories[is_known]
        np.add.at(joint, cells, self._imputed_weights[is_known])
        joint = np.where(joint.any(axis=1, keepdims=True), joint, identity)
        return joint / joint.sum(axis=1, keepdims=True)

    def _draw_areas(self, rng: np.random.Generator) -> np.ndarray:
        """Draw each category's area, with Dirichlet weights on the points of each stratum."""
        points = np.column_stack([self._strata, self._categories, self._weights])
        cells, counts = np.unique(points, axis=0, return_counts=True)
        strata, categories = cells[:, :2].astype(int).T
        gammas = rng.standard_gamma(counts, (_DRAW_COUNT, len(counts)))
        totals = np.add.reduceat(gammas, np.unique(strata, return_index=True)[1], axis=1)
        areas = gammas / totals[:, strata] * (self._sizes[strata] * cells[:, 2])
        return areas @ np.eye(self._areas.shape[1])[categories]

    def _compute_unchecked_area(
        self, answered: pd.DataFrame, samples: list[dict], pixel_areas: np.ndarray
    ) -> float:
        """Return the area in strata with no answer, and that added since the points were drawn."""
        field_areas = self._cell_areas.sum(axis=(0, 2, 3))
        frame_pixels = 1 / (answered["probability"] * answered["stratum_fraction"]).to_numpy()
        frame_areas = frame_pixels * pixel_areas[self._fields]
        checked_area = 0.0
        for sample in samples:
            fields = [field for field in sample["field_weights"] if field >= 0]
            weights = [sample["field_weights"][field] for field in fields]
            sampled_area = frame_areas[sample["indices"]].max() * (1 + _AREA_TOLERANCE)
            retained = sampled_area / max(field_areas[fields].sum(), sampled_area)
            checked_area += sample["coverage"] * retained * (field_areas[fields] @ weights)
        unchecked_area = field_areas.sum() - checked_area
        return unchecked_area if unchecked_area > 1e-6 * field_areas.sum() else 0.0


@lru_cache(maxsize=256)
def _draw_pseudo_counts(stratum_size: int) -> np.ndarray:
    """Draw the pseudo-point's Dirichlet weight, in units of one of the stratum's points."""
    return stratum_size * np.random.default_rng(1).beta(_PSEUDO_COUNT, stratum_size, _DRAW_COUNT)
