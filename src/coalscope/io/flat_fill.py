"""Detecting the constant value with which a stitcher fills the margins of a mosaic.

A fill reaches a corner, and ends abruptly at straight, axis-aligned edges beyond which the image is
noisy. A flat or saturated phase has a curved or gradual boundary, and a drawing has no noise.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np

from coalscope.data.micrograph import Pixels, Region, get_row_blocks, normalize_region

MIN_EDGE_LENGTH = 32  # pixels that end at exactly one depth; a curved boundary has fewer
MIN_PLATEAU_LENGTH = 4  # consecutive pixels of an edge, between pores of the fill's own value
MIN_STRAIGHT_FRACTION = 0.5  # of a margin's boundary
MIN_SPANNING_FRACTION = 0.25  # of a margin that spans a whole side, at exactly its least depth
MIN_NOISY_FRACTION = 0.25  # of the pixels along an edge differ from the one before
MIN_STEP_RATIO = 3  # the step across an edge, over the next step in the same direction
JPEG_TOLERANCE = 12  # gray levels of ringing beside an edge


@dataclass(frozen=True, eq=False)
class FillMask:
    """A `has_data` mask, held as the depth of the fill from each side, for each row or column."""

    left: np.ndarray
    right: np.ndarray
    top: np.ndarray
    bottom: np.ndarray

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.left), len(self.top)

    def __getitem__(self, region: Region) -> np.ndarray:
        rows, columns = normalize_region(region, self.shape)
        height, width = self.shape
        y = np.r_[rows][:, None]
        x = np.r_[columns]
        has_data = (x >= self.left[rows, None]) & (x < width - self.right[rows, None])
        has_data &= (y >= self.top[columns]) & (y < height - self.bottom[columns])
        return has_data


def find_flat_fill(pixels: Pixels, is_lossy: bool = False) -> FillMask | None:
    """Return the mask of a fill. Only the corners are read unless one of them is constant."""
    height, width = pixels.shape[:2]
    if min(height, width) <= MIN_EDGE_LENGTH:
        return None
    for value in _find_constant_corners(pixels):
        depths, edges = _measure_runs(pixels, value, JPEG_TOLERANCE if is_lossy else 0)
        limits = width, width, height, height
        margins = [
            _select_straight_margins(depth, edge - _to_gray(value), limit)
            for depth, edge, limit in zip(depths, edges, limits, strict=True)
        ]
        if any(margin.any() for margin in margins):
            for margin, depth, limit in zip(margins, depths, limits, strict=True):
                margin[depth == limit] = limit
            return FillMask(*margins)
    return None


def _find_constant_corners(pixels: Pixels) -> list[np.ndarray]:
    """Return the distinct values that run from a corner along a side for `MIN_EDGE_LENGTH`."""
    ends = {1: slice(MIN_EDGE_LENGTH), -1: slice(-MIN_EDGE_LENGTH, None)}
    values = {}
    for row_step, column_step in product(ends, repeat=2):
        corner = np.atleast_3d(pixels[ends[row_step], ends[column_step]])[::row_step, ::column_step]
        if corner[0, 0, 0] != corner[1, 1, 0]:
            continue  # the usual case, and much faster than the comparisons below
        if (corner[:2] == corner[0, 0]).all() or (corner[:, :2] == corner[0, 0]).all():
            values[corner[0, 0].tobytes()] = np.array(corner[0, 0])
    return list(values.values())


def _to_gray(pixels: np.ndarray) -> np.ndarray:
    return np.einsum("...k->...", pixels, dtype=np.float32, casting="unsafe") / pixels.shape[-1]


def _measure_runs(
    pixels: Pixels, value: np.ndarray, tolerance: float
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return the runs of `value` from the left, right, top and bottom, and 2 grays beyond each."""
    height, width = pixels.shape[:2]
    depths = [np.full(height, width), np.full(height, width)]
    depths += [np.full(width, height), np.full(width, height)]
    edges = [np.zeros((len(depth), 2), np.float32) for depth in depths]
    for rows in get_row_blocks(pixels.shape):
        block = np.atleast_3d(np.asarray(pixels[rows]))
        if tolerance:
            differs = np.abs(_to_gray(block) - _to_gray(value)) > tolerance
        else:
            differs = np.logical_or.reduce([block[..., k] != value[k] for k in range(len(value))])
        for side, step in (0, 1), (1, -1):
            (y,) = np.nonzero(differs.any(axis=1))
            x = differs[:, ::step].argmax(axis=1)[y]
            depths[side][rows.start + y] = x
            edges[side][rows.start + y] = _sample_edge(block[:, ::step], y, x)
        for side, step, offset in (2, 1, rows.start), (3, -1, height - rows.stop):
            (x,) = np.nonzero(differs.any(axis=0) & (depths[side] > offset))
            y = differs[::step, x].argmax(axis=0)
            depths[side][x] = offset + y
            edges[side][x] = _sample_edge(block[::step].swapaxes(0, 1), x, y)
    return depths, edges


def _sample_edge(block: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return the gray at each (row, column), and in the next column."""
    columns = np.minimum(columns[:, None] + [0, 1], block.shape[1] - 1)
    return _to_gray(block[rows[:, None], columns])


def _select_straight_margins(depths: np.ndarray, steps: np.ndarray, limit: int) -> np.ndarray:
    """Return the depth of the fill along one side, or 0 where a run is not fill.

    `steps` is the gray of the two pixels after each run, less the fill's. A run of `limit` crosses
    the whole image.
    """
    margins = np.zeros_like(depths)
    (indices,) = np.nonzero((depths > 0) & (depths < limit))
    for stretch in np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1):
        if len(stretch) < MIN_EDGE_LENGTH:
            continue
        depth = depths[stretch]
        plateaus = np.cumsum(np.diff(depth, prepend=-1) != 0)
        is_straight = np.bincount(plateaus)[plateaus] >= MIN_PLATEAU_LENGTH
        is_straight &= np.bincount(depth, is_straight)[depth] >= MIN_EDGE_LENGTH
        is_spanning = depths.all() and (depth == depth.min()).mean() >= MIN_SPANNING_FRACTION
        if not is_straight.any() or not (
            is_spanning or is_straight.mean() >= MIN_STRAIGHT_FRACTION
        ):
            continue
        first, second = steps[stretch[is_straight]].T
        is_noisy = (np.diff(first) != 0).mean() >= MIN_NOISY_FRACTION
        if is_noisy and np.median(np.abs(first)) > MIN_STEP_RATIO * np.median(
            np.abs(second - first)
        ):
            # A pore of the fill's value lengthens a run, so it is cut to the edges on either side.
            edge_depths = np.pad(depth[is_straight], 1, "edge")
            before = np.cumsum(is_straight)
            bound = np.minimum(edge_depths[before], edge_depths[before + 1])
            margins[stretch] = np.where(is_straight, depth, np.minimum(depth, bound))
    return margins
