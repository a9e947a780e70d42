"""A mask classified into pore, wall and hidden pixels, and its regions as run-length encodings.

Runs are far fewer than the pixels of a mosaic.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Int
from numpy.typing import ArrayLike
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from coalscope._utils.errors import CoalscopeError
from coalscope._utils.validation import check_pixel_size
from coalscope.data.legend import OneOrMore
from coalscope.data.tagged import get_legend
from coalscope.measure._masks import check_mask

_BLOCK_ROWS = 256  # rows encoded at a time; bounds the temporaries
_MIN_REGION_PIXELS = 9  # a region under 3x3 has no measurable shape, and is often noise


@dataclass(frozen=True)
class Phases:
    """Where a field is wall, and where it is excluded or unlabelled. The rest is pore."""

    wall: Bool[np.ndarray, "H W"]
    hidden: Bool[np.ndarray, "H W"]
    scale: float  # the side of a pixel
    unit: str
    smallest: float  # the diameter of the smallest region kept

    @classmethod
    def from_mask(
        cls,
        mask: ArrayLike,
        pore: OneOrMore,
        exclude: OneOrMore,
        pixel_size: float | None,
        smallest: float | None,
    ) -> Self:
        """Classify a mask's pixels. A region under `smallest` joins the phase that surrounds it."""
        check_pixel_size(pixel_size)
        if smallest is not None and not 0 <= smallest < np.inf:
            raise CoalscopeError(f"smallest must be a diameter of 0 or more, not {smallest}.")
        pixel_side = pixel_size or getattr(mask, "pixel_size", None)
        scale = float(pixel_side or 1)
        min_pixels = _MIN_REGION_PIXELS if smallest is None else np.pi / 4 * (smallest / scale) ** 2
        legend = get_legend(mask).marked(exclude, "excluded").marked(pore, "pore")
        labels = np.asarray(check_mask(mask))
        is_pore = np.isin(labels, legend.labels(pore), kind="sort")  # "table" would copy to int64
        hidden_labels = legend.having("excluded") + legend.having("unlabelled")
        hidden = np.isin(labels, hidden_labels, kind="sort")
        if hidden.any():
            remove_small_regions(hidden, min_pixels)
        remove_small_regions(is_pore, min_pixels)
        solid = np.invert(is_pore, out=is_pore)
        remove_small_regions(solid, min_pixels)
        solid ^= hidden
        diameter = scale * np.sqrt(4 * max(min_pixels, 1) / np.pi)
        return cls(solid, hidden, scale, "um" if pixel_side else "px", diameter)

    def get_pore_mask(self) -> Bool[np.ndarray, "H W"]:
        """Return the pore pixels. They are not stored, to reduce the peak memory on a mosaic."""
        return self.wall == self.hidden  # no pixel is both


class Runs(NamedTuple):
    """A run-length encoding of the rows of a mask, in row-major order."""

    y: Int[np.ndarray, " runs"]
    start: Int[np.ndarray, " runs"]
    stop: Int[np.ndarray, " runs"]


def encode_runs(regions: np.ndarray) -> Runs:
    """Return the runs of each nonzero value in `regions`."""
    blocks = []
    zero = regions.dtype.type(0)
    for top in range(0, len(regions), _BLOCK_ROWS):
        block = regions[top : top + _BLOCK_ROWS]
        changes = np.diff(block, axis=1, prepend=zero, append=zero).astype(bool, copy=False)
        y, x = np.divmod(np.flatnonzero(changes), changes.shape[1])
        if regions.dtype == bool:  # starts and stops alternate
            blocks.append(np.array([y[::2] + top, x[::2], x[1::2]], np.int32))
        else:
            starts = np.flatnonzero(y[1:] == y[:-1])
            starts = starts[block[y[starts], x[starts]] != 0]
            blocks.append(np.array([y[starts] + top, x[starts], x[starts + 1]], np.int32))
    return Runs(*np.concatenate(blocks, axis=1))


def label_runs(runs: Runs) -> Int[np.ndarray, " runs"]:
    """Label the 8-connected components of `runs`, from 0 and in row-major order."""
    first, last_exclusive = _find_touching_range(runs, runs, row_offset=1)
    ends = np.append(0, np.cumsum(last_exclusive - first))
    below = np.arange(ends[-1]) + np.repeat(first - ends[:-1], last_exclusive - first)
    graph = csr_array((np.ones(len(below)), below, ends), shape=(len(first), len(first)))
    return connected_components(graph, directed=False)[1]


def find_adjacent_runs(runs: Runs, others: Runs) -> Bool[np.ndarray, " runs"]:
    """Return whether each run is 8-adjacent to any of `others`."""
    is_adjacent = np.zeros(len(runs.y), bool)
    for row_offset in (-1, 0, 1) if len(others.y) else ():
        is_adjacent |= np.less(*_find_touching_range(runs, others, row_offset))
    return is_adjacent


def remove_small_regions(selected: Bool[np.ndarray, "H W"], min_pixels: float) -> None:
    """Erase, in place, the regions of under `min_pixels` pixels."""
    runs = encode_runs(selected)
    region = label_runs(runs)
    is_small = np.bincount(region, runs.stop - runs.start) < min(min_pixels, selected.size)
    y, start, stop = (part[is_small[region]] for part in runs)
    length = stop - start
    x = np.arange(length.sum()) + np.repeat(stop - np.cumsum(length), length)
    selected[np.repeat(y, length), x] = False


def _find_touching_range(
    runs: Runs, others: Runs, row_offset: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the index range of the `others` that each run touches, `row_offset` rows below it."""
    row = (runs.y.astype(np.int64) + row_offset) << 32
    other_row = others.y.astype(np.int64) << 32
    first = np.searchsorted(other_row + others.stop, row + runs.start, "left")
    return first, np.searchsorted(other_row + others.start, row + runs.stop, "right")
