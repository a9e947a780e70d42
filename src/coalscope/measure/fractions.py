"""Composition, porosity and texture index: ratios of areas, from masks or from checked points."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from coalscope._utils.errors import CoalscopeError
from coalscope.data.counting import align_legends
from coalscope.data.legend import Class, Legend, Names, OneOrMore
from coalscope.measure._masks import check_mask, compute_pixel_areas, iterate_masks
from coalscope.measure.checked_points import (
    assign_predictions,
    check_field_count,
    check_points,
    count_answers,
    read_point_values,
    resolve_answers,
)
from coalscope.measure.interval import compute_logit_interval, estimate_ratio
from coalscope.measure.stratified_estimate import StratifiedEstimate
from coalscope.measure.tally import GRID_SIZE, Tally

Fields = np.ndarray | Tally | Iterable[Any]
Groups = Mapping[str, OneOrMore]

_ALL_PORES = "all pores"


def composition(
    masks: Fields,
    *,
    names: Names | None = None,
    exclude: OneOrMore = (),
    groups: Groups | None = None,
    minerals: OneOrMore | None = None,
    confidence: float = 0.95,
    checked_points: pd.DataFrame | None = None,
) -> pd.DataFrame:
    """Measure the area fraction of each class and group in one specimen.

    Parameters
    ----------
    masks : array or iterable of arrays
        One mask of shape (H, W), or the specimen's fields. A `Tally` can replace a mask.
    names : dict of int to str, or Legend, optional
        The name of each label. By default the masks' own legends, matched by name, give the names,
        order, groups and roles. A named class has a row even where it is absent.
    exclude : label, name or list of them
        Classes or groups to leave out of the denominator, in addition to those whose role is
        "excluded", such as resin.
    groups : dict of str to list, optional
        Rows to add, each the sum of some classes or of other groups.
    minerals : label, name or list of them, optional
        What to leave out on the mineral-free basis. By default, classes whose role is "mineral".
    confidence : float
        The level of the intervals.
    checked_points : DataFrame, optional
        The table from `sample_points`, with what a person saw in `label`: a class name, a mask
        value or "cannot tell". Rows after the last answer are ignored, and a row skipped before it
        counts as "cannot tell". The percentages are then estimated from the answers, and are
        unbiased however wrong the masks are.

    Returns
    -------
    DataFrame
        A row for each class, then each group: `kind`, `pixels`, `percent`, its interval `low` to
        `high`, what was `resampled` for it, and the `denominator` in words. Where there are
        minerals, `mineral_free`, `mineral_free_low` and `mineral_free_high` follow.

        Without `checked_points`, the interval leaves out the masks' errors. With them it has both
        the points' error, which alone gives `points_low` to `points_high`, and the half-width from
        the variation between fields, `fields_error`. It allows for all or none of the
        `unidentified` percentage of the area being the class. `points` counts the answers that
        name the class, and `model_percent` is that of the masks.

    Examples
    --------
    >>> mask = np.array([[0, 1, 1, 1, 2]])
    >>> composition(mask, names={0: "resin", 1: "vitrinite"})["percent"].to_dict()
    {'vitrinite': 75.0, '2': 25.0}
    """
    specimen = Specimen(masks, names, groups, exclude, checked_points)
    legend = specimen.legend
    table = specimen.tabulate_fractions(legend, confidence)
    mineral_labels = legend.having("mineral") if minerals is None else legend.labels(minerals)
    organic = legend.marked(mineral_labels, "excluded")
    if organic.counted == legend.counted or not specimen.has_area(organic.counted):
        return table
    mineral_free = specimen.tabulate_fractions(organic, confidence)
    return table.assign(
        mineral_free=mineral_free["percent"],
        mineral_free_low=mineral_free["low"],
        mineral_free_high=mineral_free["high"],
    )


def porosity(
    masks: Fields,
    pore: OneOrMore,
    *,
    names: Names | None = None,
    exclude: OneOrMore = (),
    confidence: float = 0.95,
    checked_points: pd.DataFrame | None = None,
) -> pd.Series:
    """Measure the percentage of the area that is `pore`: one row of `composition`.

    Parameters
    ----------
    pore : label, name or list of them
        The classes that are pore. They count even where their role is "excluded".
    masks, names, exclude, confidence, checked_points
        As in `composition`.

    Returns
    -------
    Series
        The columns of `composition`, except `kind`.

    Examples
    --------
    >>> float(porosity(np.array([[0, 1, 1, 2]]), pore=0)["percent"])
    25.0
    """
    specimen = Specimen(masks, names, {_ALL_PORES: pore}, exclude, checked_points)
    legend = specimen.legend
    if set(legend.labels(pore)) & set(legend.labels(exclude)):
        raise CoalscopeError(
            f"pore={pore!r} overlaps exclude={exclude!r}. Porosity needs the pores in its "
            "denominator: do not exclude them."
        )
    table = specimen.tabulate_fractions(legend.marked(pore, "pore"), confidence)
    return table.loc[_ALL_PORES].drop("kind").rename("porosity")


def texture_index(
    masks: Fields,
    weights: Mapping[Class, float],
    *,
    names: Names | None = None,
    exclude: OneOrMore = (),
    groups: Groups | None = None,
    confidence: float = 0.95,
    checked_points: pd.DataFrame | None = None,
) -> pd.Series:
    """Measure an optical texture index: the sum of each class's weight times its area fraction.

    Parameters
    ----------
    weights : dict
        A number for each class or group. Every class must be weighted or excluded, so that none
        counts as zero by oversight.
    masks, names, exclude, groups, confidence, checked_points
        As in `composition`.

    Returns
    -------
    Series
        `value`, `low`, `high`, `resampled` and `denominator`. With `checked_points`, also
        `model_value`, `points_low`, `points_high`, `fields_error` and `unidentified`.

    Examples
    --------
    >>> texture_index(np.array([[0, 1, 1, 2]]), {1: 1, 2: 4}, exclude=0)["value"]
    2.0
    """
    specimen = Specimen(masks, names, groups, exclude, checked_points)
    label_weights = _resolve_weights(specimen.legend, weights)
    # Rescaled to 0-1, the index is an area fraction like any other.
    offset = min(label_weights.values())
    scale = max(label_weights.values()) - offset or 1
    scaled = {label: (weight - offset) / scale for label, weight in label_weights.items()}
    index = specimen.estimate_mean(scaled, specimen.legend.counted, confidence, scale, offset)
    index["denominator"] = _describe_denominator(specimen.legend)
    return pd.Series(index, name="texture index")


def point_count(
    masks: Fields,
    spacing: float | Sequence[float],
    *,
    names: Names | None = None,
    exclude: OneOrMore = (),
    groups: Groups | None = None,
) -> pd.DataFrame:
    """Count the classes of the masks under a square grid of points, as a counting stage would.

    The grid is centered on each field. Points on excluded classes are skipped.

    Parameters
    ----------
    spacing : float or list of float
        The step between points in pixels, or one step for each mask.
    masks, names, exclude, groups
        As in `composition`.

    Returns
    -------
    DataFrame
        A row for each class, then each group: `points`, `percent` and `denominator`.

    Examples
    --------
    >>> point_count(np.tri(40, k=-5, dtype=int), spacing=10)["points"].tolist()
    [10, 6]
    """
    grids = []
    for index, mask in enumerate(map(check_mask, iterate_masks(masks))):
        step = np.ravel(spacing)[index if np.ndim(spacing) else 0]
        grids.append(mask[np.ix_(*(_make_grid_positions(side, step) for side in mask.shape))])
    table = composition(grids, names=names, exclude=exclude, groups=groups, minerals=())
    return table[["pixels", "percent", "denominator"]].rename(columns={"pixels": "points"})


class Specimen:
    """The pixel counts of a specimen's fields under one `legend`, and its checked points."""

    def __init__(
        self,
        masks: Fields,
        names: Names | None,
        groups: Groups | None,
        exclude: OneOrMore,
        checked_points: pd.DataFrame | None,
    ) -> None:
        points = None if checked_points is None else check_points(checked_points)
        tallies, point_values = [], []
        for field, mask in enumerate(iterate_masks(masks)):
            is_tally = isinstance(mask, Tally)
            tallies.append(mask if is_tally else Tally.of(mask))
            point_values.append(
                {} if is_tally or points is None else read_point_values(points, field, mask)
            )
        if not tallies:
            raise CoalscopeError("There are no masks to measure. Pass at least one.")
        legend, mappings = align_legends((tally.legend for tally in tallies), names)
        self.field_count = len(tallies)
        self.pixel_areas = compute_pixel_areas(tally.pixel_size for tally in tallies)
        shape = self.field_count, GRID_SIZE, GRID_SIZE
        self._pixel_counts = defaultdict[int, np.ndarray](lambda: np.zeros(shape, int))
        for field, (tally, mapping) in enumerate(zip(tallies, mappings, strict=True)):
            for label, counts in tally.moved(mapping, legend).counts.items():
                self._pixel_counts[label][field] = counts
        self._labels = set(self._pixel_counts)
        legend = Legend.of(self._labels, legend, groups)
        self.answered = None
        if checked_points is not None and points is not None:
            if "frame" not in checked_points:  # its default needs the number of fields
                points = check_points(checked_points, len(tallies))
            check_field_count(points, len(tallies))
            points = assign_predictions(points, point_values, mappings, legend)
            self.answered, legend = resolve_answers(points, legend, mappings)
        self.legend = legend.marked(exclude, "excluded")
        if self.answered is None and not self.has_area(self.legend.counted):
            raise CoalscopeError(
                "Every pixel is excluded or unlabelled, so nothing is left to measure."
            )

    @cached_property
    def verified(self) -> StratifiedEstimate:
        """The estimate from the checked points."""
        assert self.answered is not None
        if not count_answers(self.answered):
            raise CoalscopeError(
                "checked_points has no answer that names a class. Fill in its label column."
            )
        cell_areas = np.array([self._sum_areas({label: 1}) for label in self.legend.classes])
        return StratifiedEstimate(self.answered, self.legend, cell_areas, self.pixel_areas)

    def has_area(self, labels: list[int]) -> bool:
        """Return whether the answers, or else the masks, contain any of `labels`."""
        if self.answered is None:
            return self._count_pixels(labels) > 0
        return bool(
            self.answered["label"].isin([self.legend.names[label] for label in labels]).any()
        )

    def tabulate_fractions(self, legend: Legend, confidence: float) -> pd.DataFrame:
        """Return the table of `composition` on the basis of `legend`'s counted classes."""
        rows = {}
        counted = legend.counted
        for name, labels in list_row_labels(legend).items():
            row = {"kind": "group" if name in legend.groups else "class"}
            numerator = dict.fromkeys(labels, 1.0)
            estimate = self.estimate_mean(numerator, counted, confidence, scale=100)
            rows[name] = row | {"pixels": self._count_pixels(labels)} | estimate
            if self.answered is not None:
                rows[name]["points"] = self.verified.count_points(labels)
        table = pd.DataFrame(list(rows.values()), pd.Index(list(rows), name="class"))
        table = table.rename(columns={"value": "percent", "model_value": "model_percent"})
        return table.assign(denominator=_describe_denominator(legend))

    def estimate_mean(
        self,
        weights: dict[int, float],
        denominator: list[int],
        confidence: float,
        scale: float,
        offset: float = 0.0,
    ) -> dict[str, Any]:
        """Estimate ``offset + scale * mean(weights)`` over the area of the `denominator` labels."""
        part = self._sum_areas(weights)
        whole = self._sum_areas(dict.fromkeys(denominator, 1.0))
        if self.answered is None:
            value, half_width, resampled = estimate_ratio(part, whole, confidence)
            low, high = compute_logit_interval(value, half_width)
            values = {"value": value, "low": low, "high": high}
            details: dict[str, Any] = {"resampled": resampled}
        else:
            ratio = self.verified.estimate_ratio(weights, denominator, confidence)
            if np.isnan(ratio.value):
                raise CoalscopeError(
                    "Every answer in checked_points names an excluded class. Check more points."
                )
            columns = ("value", "low", "high", "points_low", "points_high")
            values = {column: getattr(ratio, column) for column in columns}
            values["model_value"] = part.sum() / (whole.sum() or np.nan)
            details = {
                "fields_error": scale * ratio.fields_error,
                "unidentified": 100 * ratio.unidentified,
                "resampled": ratio.resampled,
            }
        return {name: float(offset + scale * value) for name, value in values.items()} | details

    def _count_pixels(self, labels: Iterable[int]) -> int:
        return int(sum(self._pixel_counts[label].sum() for label in {*labels} & self._labels))

    def _sum_areas(self, weights: dict[int, float]) -> np.ndarray:
        """Return the weighted area in each cell, with shape (field, row, column)."""
        total = np.zeros((self.field_count, GRID_SIZE, GRID_SIZE))
        for label in sorted(weights.keys() & self._labels):
            total += weights[label] * self._pixel_counts[label]
        return total * self.pixel_areas[:, None, None]


def list_row_labels(legend: Legend) -> dict[str, set[int]]:
    """Return the counted labels of each class and group. One that has none gets no row."""
    uncounted = set(legend.names) - set(legend.counted)
    rows = {name: {label} for label, name in legend.names.items()}
    rows |= {name: set(legend.labels(name)) for name in legend.groups}
    return {name: labels - uncounted for name, labels in rows.items() if labels - uncounted}


def _make_grid_positions(side: int, step: float) -> np.ndarray:
    if not 1 <= step < np.inf:
        raise CoalscopeError(f"spacing must be at least one pixel, not {step}.")
    position_count = max(round(side / step), 1)
    return (side / 2 + step * (np.arange(position_count) - (position_count - 1) / 2)).astype(int)


def _resolve_weights(legend: Legend, weights: Mapping[Class, float]) -> dict[int, float]:
    """Return the weight of each counted label, given those of classes and groups."""
    by_label: dict[int, float] = {}
    for name, weight in weights.items():
        for label in legend.labels(name):
            if not np.isfinite(weight) or by_label.setdefault(label, weight) != weight:
                raise CoalscopeError(
                    f"{legend.names.get(label, label)} needs one finite weight, but "
                    f"weights[{name!r}] = {weight} is not finite or contradicts another."
                )
    if missing := [legend.names[label] for label in legend.counted if label not in by_label]:
        raise CoalscopeError(
            f"No weight is given for {', '.join(missing)}. Add each to weights, or exclude it."
        )
    return {label: by_label[label] for label in legend.counted}


def _describe_denominator(legend: Legend) -> str:
    excluded = [legend.names[label] for label in legend.classes if label not in legend.counted]
    return f"all classes except {', '.join(excluded)}" if excluded else "all classes"
