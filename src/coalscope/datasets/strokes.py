"""Strokes such as a person would paint, drawn from a true mask."""

from numbers import Integral

import numpy as np
from numpy.random import Generator
from scipy import ndimage
from sklearn.utils import check_scalar

from coalscope.data.legend import Legend
from coalscope.data.tagged import get_label_dtype, get_legend, tag_array
from coalscope.datasets._patterns import Seed

_LENGTH = 60  # pixels, of a stroke
_RADIUS = 2  # pixels, of the brush
_TURN_ANGLES = np.linspace(-0.6, 0.6, 7)  # radians, tried at each step


def make_strokes(mask: np.ndarray, per_class: int = 3, random_state: Seed = None) -> np.ndarray:
    """Paint a few strokes inside each class of a mask, clear of its edges.

    Parameters
    ----------
    mask : array of shape (H, W)
        The true labels.
    per_class : int, default=3
        The number of strokes in each class.
    random_state : int, Generator or None
        The seed.

    Returns
    -------
    array of shape (H, W)
        The strokes, under the mask's legend. The rest has a label with the role "unlabelled".

    Examples
    --------
    >>> strokes = make_strokes(np.tri(200, dtype=np.uint8), random_state=0)
    >>> strokes.legend.names
    {0: '0', 1: '1', 255: 'unlabelled'}
    """
    check_scalar(per_class, "per_class", Integral, min_val=1)
    rng = np.random.default_rng(random_state)
    present = np.unique(mask).tolist()
    legend, unlabelled = Legend.of(present, get_legend(mask)).with_spare("unlabelled")
    strokes = np.full(mask.shape, unlabelled, get_label_dtype(legend.names))
    for label in sorted(set(legend.classes) & set(present)):
        depth = ndimage.distance_transform_edt(np.pad(mask == label, 1))
        off_path = np.ones(depth.shape, bool)
        for _ in range(per_class):
            off_path[*_trace_stroke(depth, rng)] = False
        painted = ndimage.distance_transform_edt(off_path) <= _RADIUS
        strokes[(painted & (depth >= min(2, depth.max())))[1:-1, 1:-1]] = label
    return tag_array(strokes, legend=legend, pixel_size=getattr(mask, "pixel_size", None))


def _trace_stroke(depth: np.ndarray, rng: Generator) -> np.ndarray:
    """Return a random walk from an interior pixel, which avoids the edge and ends at it."""
    clipped_depth = depth.clip(max=4 * _RADIUS)
    start = rng.choice(clipped_depth.size, p=clipped_depth.ravel() ** 3 / (clipped_depth**3).sum())
    points = [np.array(np.unravel_index(start, clipped_depth.shape), float)]
    heading = rng.uniform(0, 7)
    for step in range(_LENGTH):
        headings = heading + (_TURN_ANGLES if step else np.linspace(0, 2 * np.pi, 16))
        directions = np.array([np.sin(headings), np.cos(headings)])
        depth_ahead = ndimage.map_coordinates(
            clipped_depth, points[-1][:, None] + 3 * directions, order=1
        )
        best = np.argmax(
            depth_ahead - np.abs(headings - heading) + rng.normal(0, 0.1, len(depth_ahead))
        )
        if depth_ahead[best] < 1:
            break
        heading = headings[best]
        points.append(points[-1] + directions[:, best])
    return np.rint(points).astype(int).T
