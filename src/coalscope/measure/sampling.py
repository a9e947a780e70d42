"""Stratified random sampling of the points at which a person checks a model's labels."""

import zlib
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from coalscope._utils.errors import CoalscopeError
from coalscope.data.counting import align_legends, count_label_pairs
from coalscope.data.legend import Legend, Names
from coalscope.data.micrograph import get_row_blocks
from coalscope.data.tagged import get_legend
from coalscope.measure._masks import check_lazy_mask, check_mask, compute_pixel_areas, list_masks
from coalscope.measure.checked_points import POINT_COLUMNS, check_points, find_unsampled_fields
from coalscope.measure.tally import check_class_count

DEFAULT_POINT_COUNT = 150  # the strata are designed for this count, and serve any other
MAX_POINT_COUNT = 100_000

# A pixel's risk level is the higher of the two that its entropy and its position give.
_LEVEL_NAMES = ("confident", "intermediate", "uncertain")
_ENTROPY_THRESHOLDS = (0.2, 0.45)  # normalized entropy at which levels 1 and 2 begin
_BOUNDARY_DISTANCES = (3, 1)  # pixels to another class within which levels 1 and 2 begin
# Assumed error rate of each level. The first is well above that of a good model, which keeps the
# allocation near enough to proportional for a model that is confidently wrong.
_ERROR_RATES = np.array([0.1, 0.2, 0.35])
_MIN_LEVEL_POINTS = 4.0  # expected points; a smaller level is merged with its neighbor
_MIN_CLASS_POINTS = 0.25  # expected points; rarer classes share one stratum
_MIN_STRATUM_POINTS = 2.0  # allocated points; the fewest that show a variance
_MAX_CLASS_STRATA = 25  # classes with strata of their own; bounds the cost of the minimum above


def sample_points(
    masks: Any,
    point_count: int = DEFAULT_POINT_COUNT,
    *,
    uncertainty: Any = None,
    previous: pd.DataFrame | None = None,
    names: Names | None = None,
    random_state: int | np.random.Generator | None = None,
) -> pd.DataFrame:
    """Draw the points at which a person checks the predicted masks of one specimen.

    The strata are the predicted classes, split by the risk of error, which is higher near a class
    boundary and where `uncertainty` is high. Points are allocated to them by Neyman's rule, and
    are spread evenly over the fields. Any prefix of the table is itself a valid sample.

    Parameters
    ----------
    masks : array or sequence of arrays
        One mask of shape (H, W), or the specimen's fields. They are read in blocks of rows, so an
        object with a `shape` that is read by slices can replace an array.
    point_count : int
        The number of points to draw.
    uncertainty : array or sequence of arrays, optional
        For each mask, the map from `predict_uncertainty` at any resolution, or None.
    previous : DataFrame, optional
        Points to extend, which stay valid even if the masks have changed since. If fields have
        been appended to `masks`, the new points are drawn in those fields only.
    names : dict of int to str, or Legend, optional
        The name of each label. By default, those in the masks' legends.
    random_state : int or Generator, optional
        The seed.

    Returns
    -------
    DataFrame
        A row for each point, in the `order` in which to check them: `field` (an index into
        `masks`), `row`, `column`, an empty `label` for the answer, and the `predicted` class. The
        remaining columns record the design, and must be kept: `sample` identifies the
        stratification, `frame` lists its fields, `stratum_fraction` is the `stratum`'s fraction of
        their area, and `probability` is that of selecting this pixel in one draw from the stratum.

    References
    ----------
    Cochran (1977), Sampling Techniques, chapter 5. Olofsson and others (2014), Good practices for
    estimating area and assessing accuracy of land change, Remote Sens. Environ. 148, 42.

    Examples
    --------
    >>> from coalscope.measure import composition
    >>> truth = np.tri(100, k=-1, dtype=int)
    >>> predicted = np.tri(100, k=10, dtype=int)
    >>> points = sample_points(predicted, random_state=0)
    >>> points["label"] = truth[points["row"], points["column"]]
    >>> row = composition(predicted, checked_points=points).loc["1"]
    >>> round(row["model_percent"]), bool(row["points_low"] < 49.5 < row["points_high"])
    (60, True)
    """
    if not isinstance(point_count, Integral) or not 1 <= point_count <= MAX_POINT_COUNT:
        raise CoalscopeError(
            f"point_count must be an integer from 1 to {MAX_POINT_COUNT}, not {point_count!r}."
        )
    masks = list_masks(masks)
    maps = [None] * len(masks) if uncertainty is None else list_masks(uncertainty)
    if not len(masks) or len(maps) != len(masks):
        raise CoalscopeError(
            f"There are {len(masks)} masks and {len(maps)} uncertainty maps. "
            "Pass at least one mask, and one map (or None) for each."
        )
    rng = np.random.default_rng(random_state)
    if previous is None or previous.empty:
        return Stratification(masks, maps, range(len(masks)), names).draw_points(point_count, rng)
    previous = check_points(previous, len(masks))
    frame = find_unsampled_fields(previous, len(masks)) or range(len(masks))
    # With the seed of `previous`, the same generator would repeat its points.
    rng = np.random.default_rng([rng.integers(2**32), len(previous)])
    points = Stratification(masks, maps, frame, names).draw_points(point_count, rng, previous)
    points["order"] += previous["order"].max() + 1
    extended = pd.concat([previous, points], ignore_index=True)
    extended.attrs = points.attrs
    return extended


class Stratification:
    """A partition of the pixels of the fields in `frame` into strata.

    `cells` has a row for each combination of field, row block, label and risk level, with its
    pixel count and its stratum. Only one block of pixels is in memory at a time.
    """

    def __init__(
        self, masks: Sequence[Any], maps: Sequence[Any], frame: Sequence[int], names: Names | None
    ) -> None:
        self._masks = masks
        self._maps = maps
        self.frame = " ".join(map(str, frame))
        cells, self.legend, self.sample_id = self._count_cells(frame, names)
        if cells.empty:
            raise CoalscopeError("Every pixel of the masks is unlabelled: no point can be drawn.")
        error_rates = _ERROR_RATES[cells["level"]]
        neyman_weights = cells["area"] * np.sqrt(error_rates * (1 - error_rates))
        cells["expected"] = DEFAULT_POINT_COUNT * neyman_weights / neyman_weights.sum()
        self.cells = cells.assign(stratum=_assign_strata(cells))
        self.strata = self.cells.groupby("stratum")[["area", "expected"]].sum()

    def draw_points(
        self, point_count: int, rng: np.random.Generator, previous: pd.DataFrame | None = None
    ) -> pd.DataFrame:
        """Draw `point_count` points, continuing the allocation of those in `previous`."""
        drawn = pd.Series(0, self.strata.index)
        if previous is not None:
            is_same = (previous["sample"] == self.sample_id) & (previous["frame"] == self.frame)
            drawn = previous["stratum"][is_same].value_counts().reindex(drawn.index, fill_value=0)
        rates = np.maximum(self.strata["expected"].to_numpy(), _MIN_STRATUM_POINTS)
        sequence = _allocate_points(rates / rates.sum(), drawn.to_numpy(), point_count, rng)
        cell_indices, ranks = self._select_pixels(sequence, rng)
        cells = self.cells.iloc[cell_indices].reset_index(drop=True)
        rows, columns = self.locate_pixels(cell_indices, ranks).T
        stratum_areas = self.strata["area"].to_numpy()[sequence]
        points = cells.assign(
            row=rows,
            column=columns,
            order=np.arange(point_count),
            label=None,
            sample=self.sample_id,
            frame=self.frame,
            stratum_fraction=stratum_areas / self.strata["area"].sum(),
            probability=cells["pixel_area"] / stratum_areas,
        )[list(POINT_COLUMNS)]
        points.attrs["names"] = dict(self.legend.names)
        return points

    def locate_pixels(self, cell_indices: np.ndarray, ranks: np.ndarray) -> np.ndarray:
        """Return the (row, column) of the pixel of each row-major rank in each cell."""
        positions = np.empty((len(ranks), 2), int)
        cells = self.cells.iloc[cell_indices].reset_index(drop=True)
        for field, field_cells in cells.groupby("field"):
            mask = check_lazy_mask(self._masks[field])
            entropy = self._maps[field]
            for (top, bottom), block_cells in field_cells.groupby(["top", "bottom"]):
                labels, levels = read_risk_levels(mask, entropy, slice(int(top), int(bottom)))
                for (label, level), group in block_cells.groupby(["label", "level"]):
                    pixels = np.flatnonzero((labels == label) & (levels == level))
                    rows, columns = np.divmod(pixels[ranks[group.index]], labels.shape[1])
                    positions[group.index] = np.column_stack([top + rows, columns])
        return positions

    def _select_pixels(
        self, sequence: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Select a cell and a rank within it for each stratum index, uniformly by area."""
        cell_indices = np.empty(len(sequence), int)
        ranks = np.empty(len(sequence), int)
        cell_strata = self.strata.index.get_indexer(self.cells["stratum"])
        areas, pixel_counts = self.cells["area"].to_numpy(), self.cells["pixels"].to_numpy()
        for stratum in np.unique(sequence):
            members = np.flatnonzero(cell_strata == stratum)
            edges = np.append(0, areas[members].cumsum())
            is_drawn = sequence == stratum
            offsets = edges[-1] * _draw_balanced_sequence(is_drawn.sum(), rng)
            slots = np.searchsorted(edges[1:-1], offsets, side="right")
            cells = members[slots]
            cell_indices[is_drawn] = cells
            scaled = (offsets - edges[slots]) / areas[cells] * pixel_counts[cells]
            ranks[is_drawn] = np.minimum(scaled, pixel_counts[cells] - 1)
        return cell_indices, ranks

    def _count_cells(
        self, frame: Sequence[int], names: Names | None
    ) -> tuple[pd.DataFrame, Legend, int]:
        """Return the cells that hold data, the common legend and a checksum of the design."""
        records, legends, pixel_sizes = [], [], []
        checksum = 0
        for field in frame:
            mask = check_lazy_mask(self._masks[field])
            entropy = self._maps[field]
            seen: set[int] = set()
            for rows in get_row_blocks(mask.shape):
                labels, levels = read_risk_levels(mask, entropy, rows)
                checksum = zlib.crc32(levels, zlib.crc32(np.ascontiguousarray(labels), checksum))
                for (label, level), count in sorted(count_label_pairs(labels, levels).items()):
                    records.append((field, rows.start, rows.stop, int(label), level, count))
                    seen.add(int(label))
                check_class_count(len(seen))
            legends.append(get_legend(mask))
            pixel_sizes.append(getattr(mask, "pixel_size", None))
        cells = pd.DataFrame(
            records, columns=["field", "top", "bottom", "label", "level", "pixels"]
        )
        legend, mappings = align_legends(legends, names)
        by_field = dict(zip(frame, mappings, strict=True))
        common = [by_field[field].get(label, label) for field, _, _, label, _, _ in records]
        legend = Legend.of(common, legend)
        pixel_areas = compute_pixel_areas(pixel_sizes)
        cells["predicted"] = [legend.names[label] for label in common]
        cells["pixel_area"] = cells["field"].map(dict(zip(frame, pixel_areas, strict=True)))
        cells["area"] = cells["pixels"] * cells["pixel_area"]
        cells = cells[np.isin(common, legend.classes)].reset_index(drop=True)
        checksum = zlib.crc32(repr((pixel_areas.tolist(), legend.names)).encode(), checksum)
        return cells, legend, checksum % 10**9  # nine digits survive a spreadsheet


def read_risk_levels(mask: Any, entropy: Any, rows: slice) -> tuple[np.ndarray, np.ndarray]:
    """Return the labels of `rows` of `mask`, and each pixel's index into `_LEVEL_NAMES`."""
    height, width = mask.shape
    top = max(rows.start - max(_BOUNDARY_DISTANCES), 0)
    labels = np.asarray(check_mask(mask[top : min(rows.stop + max(_BOUNDARY_DISTANCES), height)]))
    levels = np.zeros(labels.shape, np.uint8)
    for level, distance in enumerate(_BOUNDARY_DISTANCES, 1):
        for values, output in (labels, levels), (labels.T, levels.T):
            differs = values[distance:] != values[:-distance]
            np.copyto(output[distance:], level, where=differs)
            np.copyto(output[:-distance], level, where=differs)
    inner = slice(rows.start - top, rows.stop - top)
    labels, levels = labels[inner], levels[inner]
    if entropy is not None:
        if len(shape := np.shape(entropy)) != 2 or 0 in shape:
            raise CoalscopeError(f"An uncertainty map must have shape (H, W), not {shape}.")
        map_rows = np.arange(rows.start, rows.stop) * shape[0] // height
        values = np.asarray(entropy[map_rows[0] : map_rows[-1] + 1])
        map_levels = sum((values >= limit).view(np.uint8) for limit in _ENTROPY_THRESHOLDS)
        stretched = np.asarray(map_levels)[map_rows - map_rows[0]]
        levels = np.maximum(levels, stretched.take(np.arange(width) * shape[1] // width, axis=1))
    return labels, np.ascontiguousarray(levels)


def _assign_strata(cells: pd.DataFrame) -> list[str]:
    """Name each cell's stratum: its class and level, merged where too few points are expected."""
    expected = cells.groupby(["predicted", "level"])["expected"].sum()
    totals = expected.groupby("predicted").sum().nlargest(_MAX_CLASS_STRATA)
    strata: dict[tuple[str, int], str] = {}
    for name in totals.index[totals >= min(_MIN_CLASS_POINTS, totals.max())]:
        by_level = expected[name]
        groups: list[list[int]] = []
        for level in by_level.index[::-1]:
            if not groups or by_level[groups[-1]].sum() >= _MIN_LEVEL_POINTS:
                groups.append([])
            groups[-1].append(level)
        if len(groups) > 1 and by_level[groups[-1]].sum() < _MIN_LEVEL_POINTS:
            groups[-2:] = [groups[-2] + groups[-1]]
        for levels in groups:
            level_name = _LEVEL_NAMES[levels[0]] if len(groups) > 1 else "all"
            strata |= {(name, level): f"{name}, {level_name}" for level in levels}
    rare = "rare classes"
    if expected.drop(list(strata)).sum() < _MIN_CLASS_POINTS:
        rare = next(iter(strata.values()))  # the riskiest stratum of the commonest class
    return [strata.get(key, rare) for key in zip(cells["predicted"], cells["level"], strict=True)]


def _allocate_points(
    rates: np.ndarray, drawn: np.ndarray, point_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return a random sequence of stratum indices in which every prefix follows `rates`.

    The k-th point of stratum h arrives at time ``(k + uniform) / rates[h]``. The first points of
    all the strata precede the others, so that the shortest prefixes leave no stratum empty.
    """
    ranks = drawn[:, None] + np.arange(point_count)
    jitter = rng.random(ranks.shape)
    times = np.where(ranks == 0, jitter - 1, (ranks + jitter) / rates[:, None])
    return np.argsort(times, axis=None)[:point_count] // point_count


def _draw_balanced_sequence(count: int, rng: np.random.Generator) -> np.ndarray:
    """Return a van der Corput sequence with Owen's nested scrambling.

    Each value is uniform on [0, 1), and every prefix is spread evenly over that interval.
    """
    indices = np.arange(count)
    depth = int(count).bit_length()
    values = rng.random(count) / 2**depth
    for bit in range(depth):
        flips = rng.integers(2, size=2**bit)[indices % 2**bit]
        values += ((indices >> bit) & 1 ^ flips) / 2 ** (bit + 1)
    return values
