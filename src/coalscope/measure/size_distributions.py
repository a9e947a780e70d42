"""Statistics and histograms of a specimen's pore sizes and wall thickness."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from coalscope._utils.errors import CoalscopeError
from coalscope.data.legend import OneOrMore
from coalscope.measure._regions import Phases
from coalscope.measure.interval import compute_logit_interval, estimate_ratio
from coalscope.measure.pore_sizes import tabulate_pores
from coalscope.measure.tally import GRID_SIZE, get_cell_index
from coalscope.measure.walls import sum_wall_cells, tabulate_walls

_QUANTILES = {"p10": 0.1, "median": 0.5, "p90": 0.9}
_PORE_QUANTITIES = [
    ("Pore diameter", "diameter", "pore area"),
    ("Pore diameter", "diameter", "number"),
    ("Greatest Feret diameter", "feret_max", "pore area"),
    ("Least Feret diameter", "feret_min", "pore area"),
]


@dataclass(frozen=True, eq=False)
class Structure:
    """The pores and walls of one field, which replace its mask as a `Tally` does.

    Attributes
    ----------
    pores, walls : DataFrame
        The tables of `pores` and `wall_thickness`.
    walls_by_cell : DataFrame
        The walls in each cell of a grid over the field, for the intervals.
    shape : tuple of int
        That of the mask.
    smallest : float
        The least diameter that was measured.
    unit : {"um", "px"}
        The unit of the lengths.

    Examples
    --------
    >>> field = Structure.of(np.pad(np.ones((6, 6), int), 2), pore=1, pixel_size=0.5)
    >>> len(field.pores), round(field.smallest, 1), field.unit
    (1, 1.7, 'um')
    """

    pores: pd.DataFrame
    walls_by_cell: pd.DataFrame
    shape: tuple[int, ...]
    smallest: float
    unit: str

    @classmethod
    def of(
        cls,
        mask: ArrayLike,
        pore: OneOrMore,
        *,
        exclude: OneOrMore = (),
        pixel_size: float | None = None,
        smallest: float | None = None,
        split: bool = False,
    ) -> Self:
        """Measure `mask`. The parameters are those of `pores`."""
        phases = Phases.from_mask(mask, pore, exclude, pixel_size, smallest)
        tables = tabulate_pores(phases, split), tabulate_walls(phases)
        return cls(*tables, phases.wall.shape, float(phases.smallest), phases.unit)

    @property
    def walls(self) -> pd.DataFrame:
        """The table of `wall_thickness`."""
        return sum_wall_cells(self.walls_by_cell)


def size_statistics(fields: Iterable[Structure], confidence: float = 0.95) -> pd.DataFrame:
    """Summarise the sizes of a specimen's pores and walls, with intervals.

    Pores that are cut are left out. The intervals resample fields, or blocks of a lone field, as
    those of `composition` do. For a percentile, the interval of the fraction that lies below it is
    read back through the distribution (Woodruff's method).

    Parameters
    ----------
    fields : list of Structure
        The fields of one specimen.
    confidence : float
        The level of the intervals.

    Returns
    -------
    DataFrame
        A row for each `quantity` and what it is `weighted_by`: its `unit`, `mean`, `p10`, `median`,
        `p90` and `largest`; the ends of the first four's intervals, such as `median_low` and
        `median_high`; the `smallest_measured` diameter; and what was `resampled`. An end is NaN
        where too few pores lie beyond the percentile to determine it.

    Examples
    --------
    >>> mask = np.tile(np.pad(np.ones((6, 6), int), 2), (4, 4))
    >>> size_statistics([Structure.of(mask, pore=1)])["median"].round(1).tolist()
    [6.8, 6.8, 8.5, 6.0, 4.0]
    """
    fields = list(fields)
    rows = []
    for key, sample in _generate_samples(fields):
        sizes, weights = sample["size"].to_numpy(), sample["weight"].to_numpy()
        whole = _sum_by_cell(sample, weights, len(fields))
        mean, half_width, resampled = estimate_ratio(
            _sum_by_cell(sample, weights * sizes, len(fields)), whole, confidence
        )
        row = {"mean": mean}
        ends = {"mean": mean * np.exp(np.array([-half_width, half_width]) / mean)}
        for name, level in _QUANTILES.items():
            row[name], *limits = _estimate_percentile(sample, whole, level, confidence)
            ends[name] = np.array(limits)
        row["largest"] = sizes.max()
        ends["mean"][ends["mean"] > 2 * sizes.max()] = np.nan  # too far out to be a limit
        for name, (low, high) in ends.items():
            row |= {f"{name}_low": low, f"{name}_high": high}
        smallest = max(field.smallest for field in fields)
        rows.append(key | row | {"smallest_measured": smallest, "resampled": resampled})
    return pd.DataFrame(rows)


def size_histograms(fields: Iterable[Structure]) -> pd.DataFrame:
    """Bin the sizes of a specimen's pores and walls.

    Bins double in width, because sizes in coke span orders of magnitude.

    Parameters
    ----------
    fields : list of Structure
        The fields of one specimen.

    Returns
    -------
    DataFrame
        For each `quantity`, `weighted_by` and `unit` of `size_statistics`, the `percent` that lies
        in each bin, `from` one size to `below` the next.

    Examples
    --------
    >>> mask = np.pad(np.ones((6, 6), int), 2)
    >>> size_histograms([Structure.of(mask, 1)]).loc[0, ["from", "below", "percent"]].tolist()
    [4.0, 8.0, 100.0]
    """
    rows = []
    for key, sample in _generate_samples(list(fields)):
        octaves = np.floor(np.log2(sample["size"])).astype(int)
        weights = np.bincount(octaves - octaves.min(), sample["weight"])
        for octave, percent in enumerate(100 * weights / weights.sum(), octaves.min()):
            rows.append(
                key | {"from": 2.0**octave, "below": 2.0 ** (octave + 1), "percent": percent}
            )
    return pd.DataFrame(rows)


def _generate_samples(fields: list[Structure]) -> Iterator[tuple[dict[str, str], pd.DataFrame]]:
    """Yield each quantity's sizes in order, with their weights and their cells among all fields."""
    if len({field.unit for field in fields}) != 1:
        raise CoalscopeError(
            f"fields has the units {sorted({field.unit for field in fields})}. Pass one field or "
            "more, with a pixel size for all of them or for none."
        )
    unit = fields[0].unit
    all_pores, all_walls = [], []
    for index, field in enumerate(fields):
        whole = field.pores[~field.pores["touches_edge"]]  # the size of a cut pore is unknown
        cells = get_cell_index(whole["row"].to_numpy(), whole["column"].to_numpy(), field.shape)
        all_pores.append(whole.set_index(cells + index * GRID_SIZE**2))
        all_walls.append(
            field.walls_by_cell.set_index(field.walls_by_cell.index + index * GRID_SIZE**2)
        )
    pores, walls = pd.concat(all_pores), pd.concat(all_walls)
    weights = {"pore area": pores[f"area_{unit}2"], "number": 1.0}
    samples = {
        (quantity, weighting): (pores[f"{size}_{unit}"], weights[weighting])
        for quantity, size, weighting in _PORE_QUANTITIES
    }
    samples["Wall thickness", "wall length"] = walls[f"thickness_{unit}"], walls[f"length_{unit}"]
    for (quantity, weighting), (sizes, weight) in samples.items():
        if len(sizes):
            sample = pd.DataFrame({"size": sizes, "weight": weight}).sort_values("size")
            yield {"quantity": quantity, "weighted_by": weighting, "unit": unit}, sample


def _sum_by_cell(sample: pd.DataFrame, values: np.ndarray, field_count: int) -> np.ndarray:
    return np.bincount(sample.index, values, field_count * GRID_SIZE**2).reshape(
        field_count, GRID_SIZE, GRID_SIZE
    )


def _estimate_percentile(
    sample: pd.DataFrame, whole: np.ndarray, level: float, confidence: float
) -> list[float]:
    """Return a percentile and the ends of its interval."""
    sizes, weights = sample["size"].to_numpy(), sample["weight"].to_numpy()
    cumulative = np.cumsum(weights) / weights.sum()
    value = sizes[np.searchsorted(cumulative, level)]
    # Of the sizes equal to the percentile, just enough count as below it to make up the level.
    below, equal = sizes < value, sizes == value
    tied = (level * weights.sum() - weights[below].sum()) / weights[equal].sum()
    part = _sum_by_cell(sample, weights * (below + tied * equal), len(whole))
    ends = compute_logit_interval(*estimate_ratio(part, whole, confidence)[:2])
    low, high = np.searchsorted(cumulative, ends)  # NaN sorts last
    # An end that reaches the largest size seen may lie anywhere beyond it.
    ends = np.append(sizes[:-1], [np.nan, np.nan])[[low, high]]
    return [value, *ends]
