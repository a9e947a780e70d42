"""The size and shape of each pore."""

import numpy as np
import pandas as pd
import skimage  # which loads its submodules on first use
from jaxtyping import Bool, Int
from numpy.typing import ArrayLike
from scipy import ndimage

from coalscope.data.legend import OneOrMore
from coalscope.measure._regions import Phases, encode_runs, find_adjacent_runs, label_runs

_MAX_THROAT_RATIO = 0.75  # of the smaller pore's width
_EIGHT_CONNECTED = np.ones((3, 3))
_MAX_VERTEX_PAIRS = 2**20  # per batch of hulls; bounds the temporaries of the Feret diameters


def pores(
    mask: ArrayLike,
    pore: OneOrMore,
    *,
    exclude: OneOrMore = (),
    pixel_size: float | None = None,
    smallest: float | None = None,
    split: bool = False,
) -> pd.DataFrame:
    """Measure every pore: each set of `pore` pixels that touch at a side or a corner.

    Parameters
    ----------
    mask : array of shape (H, W)
        The labels of one field.
    pore : label, name or list of them
        The classes that are pore.
    exclude : label, name or list of them
        Classes that may hide part of a pore, beyond those that the mask's legend calls excluded
        or unlabelled.
    pixel_size : float, optional
        In µm; by default the mask's own. With it, columns end in `_um` and `_um2`; without it, in
        `_px` and `_px2`.
    smallest : float, optional
        The least diameter to measure, in the columns' unit. A smaller region joins the
        pore or wall around it. By default, regions of under 9 pixels do; 0 keeps all.
    split : bool
        Whether to split pores that touch, as `split_at_throats` does.

    Returns
    -------
    DataFrame
        For each pore: the centroid's `row` and `column` in pixels, `area`, `diameter` (of the
        circle of that area), `feret_max` and `feret_min` (the greatest and least distance between
        parallel tangents, pixels being unit squares), and whether it `touches_edge`: that of the
        field, or of something that may hide part of it.

    Examples
    --------
    >>> mask = np.pad(np.ones((3, 4), int), 2)
    >>> pores(mask, 1)[["area_px2", "feret_max_px", "feret_min_px"]].to_numpy().tolist()
    [[12.0, 5.0, 3.0]]
    """
    return tabulate_pores(Phases.from_mask(mask, pore, exclude, pixel_size, smallest), split)


def tabulate_pores(phases: Phases, split: bool) -> pd.DataFrame:
    """Return the table of `pores`."""
    height, width = phases.wall.shape
    scale, unit = phases.scale, phases.unit
    regions = split_at_throats(phases.get_pore_mask()) if split else phases.get_pore_mask()
    y, start, stop = runs = encode_runs(regions)
    region = regions[y, start] - 1 if split else label_runs(runs)
    length = (stop - start).astype(float)
    area = np.bincount(region, length)
    by_region = np.array([region, *runs])[:, np.argsort(region, kind="stable")]
    greatest, least = compute_feret_diameters(by_region) if len(area) else np.empty((2, 0))
    at_edge = (y == 0) | (y == height - 1) | (start == 0) | (stop == width)
    columns = {
        "row": np.bincount(region, length * y) / area,
        "column": np.bincount(region, length * (start + stop - 1) / 2) / area,
        f"area_{unit}2": area * scale**2,
        f"diameter_{unit}": np.sqrt(4 * area / np.pi) * scale,
        f"feret_max_{unit}": greatest * scale,
        f"feret_min_{unit}": least * scale,
        "touches_edge": np.bincount(
            region, at_edge | find_adjacent_runs(runs, encode_runs(phases.hidden))
        )
        > 0,
    }
    return pd.DataFrame(columns, pd.RangeIndex(1, len(area) + 1, name="pore"))


def split_at_throats(is_pore: Bool[np.ndarray, "H W"]) -> Int[np.ndarray, "H W"]:
    """Label the pores, splitting those that are joined by a throat.

    A throat is a passage under three quarters as wide as the smaller of the pores that it joins,
    a pore's width being that of the largest circle in it. The cut is the watershed of the distance
    from the wall, and takes no pixel from either side.

    Parameters
    ----------
    is_pore : array of bool, of shape (H, W)
        The pore pixels.

    Returns
    -------
    array of int, of shape (H, W)
        A label from 1 for each pore, and 0 elsewhere.

    Examples
    --------
    >>> y, x = np.ogrid[-12:13, -22:23]
    >>> int(split_at_throats(np.hypot(y, abs(x) - 9) < 10).max())
    2
    """
    regions, region_count = ndimage.label(np.asarray(is_pore, bool), _EIGHT_CONNECTED)
    for label, box in enumerate(ndimage.find_objects(regions), 1):
        inside = regions[box] == label
        depth = ndimage.distance_transform_edt(np.pad(inside, 1))
        # After reconstruction, only peaks with a throat between them are distinct maxima.
        # Half a pixel allows for the discretization.
        flattened = skimage.morphology.reconstruction(
            np.maximum(_MAX_THROAT_RATIO * depth - 0.5, 0), depth
        )
        markers, marker_count = ndimage.label(
            skimage.morphology.local_maxima(flattened), _EIGHT_CONNECTED
        )
        if marker_count > 1:
            parts = skimage.segmentation.watershed(-depth, markers, connectivity=2, mask=depth > 0)
            parts = parts[1:-1, 1:-1]
            regions[box][parts > 1] = region_count - 1 + parts[parts > 1]
            region_count += marker_count - 1
    return regions


def compute_feret_diameters(runs: np.ndarray) -> np.ndarray:
    """Return the greatest and least width of each region, its pixels taken as unit squares.

    All the regions are processed at once: `skimage.measure.regionprops` loops over them in Python,
    and has no minimum diameter. `runs` has rows region, y, start, stop, and is sorted by the first
    three. Regions count from 0.
    """
    region, y, x = _compute_convex_hulls(runs)
    corners = np.stack([y, x], axis=1).astype(float)
    sizes = np.bincount(region)
    firsts = np.cumsum(sizes) - sizes
    widths = np.empty((2, len(sizes)))
    for size in np.unique(sizes):
        same_size = np.flatnonzero(sizes == size)
        for batch in np.array_split(same_size, 1 + len(same_size) * size**2 // _MAX_VERTEX_PAIRS):
            widths[:, batch] = _measure_polygon_widths(
                corners[firsts[batch, None] + np.arange(size)]
            )
    return widths


def _measure_polygon_widths(polygons: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the greatest and least width of convex polygons. The least is normal to an edge."""
    y, x = polygons[..., 0], polygons[..., 1]
    dy, dx = y[:, None] - y[..., None], x[:, None] - x[..., None]
    edge_y, edge_x = np.roll(y, -1, axis=1) - y, np.roll(x, -1, axis=1) - x
    heights = np.abs(dy * edge_x[..., None] - dx * edge_y[..., None]).max(axis=2)
    greatest = np.sqrt((dy**2 + dx**2).max(axis=(1, 2)))
    return greatest, (heights / np.hypot(edge_y, edge_x)).min(axis=1)


def _compute_convex_hulls(runs: np.ndarray) -> np.ndarray:
    """Return each region's convex hull, counterclockwise from the top, as rows region, y, x."""
    region, y, start, stop = runs
    firsts = np.flatnonzero(np.r_[True, (np.diff(region) != 0) | (np.diff(y) != 0)])
    lasts = np.r_[firsts[1:], len(y)] - 1
    left = _remove_reflex_vertices(_trace_left_side(region[firsts], y[firsts], start[firsts]))
    right = _remove_reflex_vertices(_trace_left_side(region[lasts], y[lasts], -stop[lasts]))
    right[2] *= -1
    vertices = np.concatenate([left, right[:, ::-1]], axis=1)
    return vertices[:, np.argsort(vertices[0], kind="stable")]


def _trace_left_side(region: np.ndarray, y: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Convert the leftmost `x` of each pixel row to that on each grid line between rows."""
    above = np.arange(len(y)) + region
    side = np.full((3, above[-1] + 2), np.iinfo(x.dtype).max, x.dtype)
    side[:, above] = region, y, x
    side[:, above + 1] = region, y + 1, np.minimum(side[2, above + 1], x)
    return side


def _remove_reflex_vertices(side: np.ndarray) -> np.ndarray:
    """Remove the reflex vertices of each left `side` repeatedly, until it is convex."""
    finished = []
    while side.size:
        region, dy, dx = side[0], np.diff(side[1]).astype(np.int64), np.diff(side[2])
        is_reflex = np.r_[
            False, (region[:-2] == region[2:]) & (dx[:-1] * dy[1:] >= dx[1:] * dy[:-1])
        ]
        is_reflex = np.r_[is_reflex, False]
        unfinished = np.isin(region, region[is_reflex])
        finished.append(side[:, ~unfinished])
        side = side[:, unfinished & ~is_reflex]
    return np.concatenate(finished, axis=1)
