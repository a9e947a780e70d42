"""The thickness of the walls between pores."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import ndimage

from coalscope.data.legend import OneOrMore
from coalscope.measure._regions import Phases
from coalscope.measure.tally import GRID_SIZE, get_cell_index

_BLOCK_ROWS = 32  # rows examined at a time; their temporaries stay in the CPU cache
_MAX_COSINE = -0.5  # cos(120°): nearest pores at a wider angle lie on opposite sides


def wall_thickness(
    mask: ArrayLike,
    pore: OneOrMore,
    *,
    exclude: OneOrMore = (),
    pixel_size: float | None = None,
    smallest: float | None = None,
) -> pd.DataFrame:
    """Measure how much wall there is of each thickness.

    The thickness at a point of a wall's centre line is the diameter of the largest circle there
    that fits in the wall. The centre line is where that circle touches pore on opposite sides,
    over 120° apart. Circles that the edge of the field cuts, or that touch an excluded class
    or unlabelled pixels, are left out.

    Parameters
    ----------
    mask : array of shape (H, W)
        The labels of one field.
    pore, exclude : label, name or list of them
        The classes that are pore, and those that are neither pore nor wall. The rest is wall.
    pixel_size : float, optional
        In µm; by default the mask's own. With it, columns end in `_um`; without it, in `_px`.
    smallest : float, optional
        The diameter below which a pore or an island of wall is removed, as in `pores`.

    Returns
    -------
    DataFrame
        Each `thickness` found, to the nearest pixel, and the `length` of centre line that has it.

    References
    ----------
    Hesselink and Roerdink (2008), Euclidean skeletons of digital image and volume data in linear
    time by the integer medial axis transform, IEEE Trans. Pattern Anal. Mach. Intell. 30, 2204.

    Examples
    --------
    >>> mask = np.zeros((20, 20), int)
    >>> mask[:, 8:13] = 1
    >>> wall_thickness(mask, pore=0)["thickness_px"].tolist()
    [5.0]
    """
    return sum_wall_cells(
        tabulate_walls(Phases.from_mask(mask, pore, exclude, pixel_size, smallest))
    )


def tabulate_walls(phases: Phases) -> pd.DataFrame:
    """Return the table of `wall_thickness` for each `cell` of the field's grid."""
    hidden = phases.hidden
    scale, unit = phases.scale, phases.unit
    lengths = np.zeros((min(hidden.shape) + 2, GRID_SIZE**2))
    if phases.get_pore_mask().any():
        nearest = ndimage.distance_transform_edt(
            phases.wall, return_distances=False, return_indices=True
        )
        for top in range(0, len(hidden), _BLOCK_ROWS):
            for step in ((0, 1), (1, 0)):
                (y, x), thickness, length = _find_medial_crossings(nearest, hidden, top, step)
                indices = np.rint(thickness).astype(int) * GRID_SIZE**2 + get_cell_index(
                    y, x, hidden.shape
                )
                np.add.at(lengths.reshape(-1), indices, length)
    thicknesses, cell = np.nonzero(lengths)
    columns = {
        f"thickness_{unit}": thicknesses * scale,
        f"length_{unit}": lengths[thicknesses, cell] * scale,
    }
    return pd.DataFrame(columns, pd.Index(cell, name="cell"))


def sum_wall_cells(walls: pd.DataFrame) -> pd.DataFrame:
    """Sum over the cells of `tabulate_walls`."""
    return walls.groupby(walls.columns[0], as_index=False).sum()


def _find_medial_crossings(
    nearest: np.ndarray, hidden: np.ndarray, top: int, step: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the position, thickness and length of the medial axis between adjacent pixels."""
    pixel, first, second = _find_feature_jumps(nearest, top, step)
    offset = np.array(step)[:, None]
    center = pixel + offset / 2
    to_first, to_second = first - center, second - center
    opposite = (to_first * to_second).sum(axis=0) < _MAX_COSINE * _compute_norms(
        to_first
    ) * _compute_norms(to_second)
    thickness = _compute_norms(first - pixel) + _compute_norms(second - pixel - offset)
    edge_distance = np.minimum(center + 0.5, np.array(hidden.shape)[:, None] - 0.5 - center).min(
        axis=0
    )
    keep = opposite & (thickness <= 2 * edge_distance) & ~hidden[*first] & ~hidden[*second]
    # A unit of line crosses cos a rows and sin a columns, so these weights add up to its length.
    chord = second - first
    length = np.abs(chord[step[1]]) / _compute_norms(chord)
    return pixel[:, keep], thickness[keep], length[keep]


def _find_feature_jumps(
    nearest: np.ndarray, top: int, step: tuple[int, int]
) -> tuple[np.ndarray, ...]:
    """Return the pixels where the feature transform jumps, and the nearest pore on each side."""
    row_step, column_step = step
    block = nearest[:, top : top + _BLOCK_ROWS + row_step].reshape(2, -1)
    width = nearest.shape[2]
    stride = row_step * width + column_step
    indices = np.flatnonzero(block[column_step, stride:] - block[column_step, :-stride] > 1)
    indices = indices[indices % width < width - column_step]
    pixel = np.array([indices // width + top, indices % width])
    first, second = block.take(indices, axis=1), block.take(indices + stride, axis=1)
    (y1, x1), (y2, x2) = first - pixel, second - pixel
    between = np.flatnonzero(y1 * y2 + x1 * x2 <= np.abs(y2) + np.abs(x2))  # a cheap prefilter
    return tuple(points.take(between, axis=1) for points in (pixel, first, second))


def _compute_norms(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(np.square(vectors, dtype=float).sum(axis=0))
