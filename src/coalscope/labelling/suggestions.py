"""Active learning: choosing where a stroke would improve the model most.

References
----------
Settles and Craven (2008), An analysis of active learning strategies for sequence labeling tasks,
Proc. EMNLP, 1070: margin sampling, weighted by information density.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import ndimage
from scipy.spatial.distance import cdist

STROKE_RADIUS = 48  # pixels around a stroke in which another adds little; a candidate's side
_SAMPLING_STEP = 4  # pixels between the samples that describe a candidate
_KERNEL_BANDWIDTH = 0.3  # mean squared distance of similar candidates, in standardized features


class Candidates(NamedTuple):
    """Squares of side `STROKE_RADIUS`, at which a stroke could be suggested."""

    centers: Int[np.ndarray, "n 2"]
    uncertainty: Float[np.ndarray, " n"]
    features: Float[np.ndarray, "n features"]


def dilate_strokes(strokes: Bool[np.ndarray, "H W"]) -> Bool[np.ndarray, "H W"]:
    """Return the pixels within `STROKE_RADIUS` rows and columns of any of `strokes`."""
    return ndimage.maximum_filter(strokes, 2 * STROKE_RADIUS + 1)


def compute_candidates(
    pixels: np.ndarray,
    probabilities: Float[np.ndarray, "H W classes"],
    is_eligible: Bool[np.ndarray, "H W"],
) -> Candidates:
    """Describe a grid of squares with eligible centers by color, roughness and prediction.

    A pixel's uncertainty is 1 - (p1 - p2), for its two highest probabilities. Its mean over a
    square ranks an uncertain area above a sharp boundary, which is always uncertain.
    """
    samples = np.s_[::_SAMPLING_STEP, ::_SAMPLING_STEP]
    colors = np.atleast_3d(pixels)[samples].astype(np.float32)
    second, first = np.moveaxis(np.sort(probabilities[samples], axis=2)[..., -2:], 2, 0)
    roughness = np.abs(colors - ndimage.uniform_filter(colors, 3, axes=(0, 1))).mean(axis=2)
    planes = np.dstack([1 - (first - second), colors, roughness, probabilities[samples]])
    means = ndimage.uniform_filter(planes, STROKE_RADIUS // _SAMPLING_STEP, axes=(0, 1))
    grid_step = STROKE_RADIUS // 2 // _SAMPLING_STEP
    cells = np.argwhere(is_eligible[samples])
    cells = cells[(cells % grid_step == grid_step // 2).all(axis=1)]
    return Candidates(cells * _SAMPLING_STEP, means[*cells.T, 0], means[*cells.T, 1:])


def select_candidate(
    uncertainty: Float[np.ndarray, " n"], features: Float[np.ndarray, "n features"]
) -> int:
    """Return the index that maximizes uncertainty times the uncertainty of similar candidates.

    The most uncertain candidate alone is often an outlier, such as a scratch.

    Examples
    --------
    >>> select_candidate(np.array([0.9, 0.6, 0.7, 0.6, 0]), np.array([[5.0], [1], [1], [1], [9]]))
    2
    """
    standardized = features / np.maximum(features.std(axis=0), 1e-9)
    distances = cdist(standardized, standardized, "sqeuclidean")
    similarity = np.exp(-distances / (_KERNEL_BANDWIDTH * features.shape[1]))
    return int((uncertainty * (similarity @ uncertainty)).argmax())
