"""The regions of a field where the model was least certain."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from coalscope.data import BoundingBox

_REGION_SIDE = 256  # pixels: large enough to judge a texture
_MAX_REGIONS = 3  # in one field
_MIN_UNCERTAINTY = 1e-9  # normalized entropy: anything less is rounding error of the box filter


class UncertainRegion(NamedTuple):
    """A box and its mean normalized entropy, from 0 to 1."""

    uncertainty: float
    box: BoundingBox


def find_uncertain_regions(
    uncertainty: np.ndarray, cell_size: int, field_size: tuple[int, ...]
) -> list[UncertainRegion]:
    """Select boxes of high mean `uncertainty` by greedy non-maximum suppression.

    `uncertainty` has one value for each square of `cell_size` pixels.
    """
    side = min(_REGION_SIDE, min(field_size) // _MAX_REGIONS)
    window = np.clip(np.rint(side / cell_size), 1, uncertainty.shape).astype(int)
    means = ndimage.uniform_filter(uncertainty.astype(float), window, origin=-(window // 2))
    means = means[: means.shape[0] - window[0] + 1, : means.shape[1] - window[1] + 1]
    regions: list[UncertainRegion] = []
    while len(regions) < _MAX_REGIONS and means.max() > _MIN_UNCERTAINTY:
        corner = np.array(np.unravel_index(means.argmax(), means.shape))
        start = corner * cell_size
        stop = np.minimum((corner + window) * cell_size, field_size)
        box = BoundingBox(*start.tolist(), *stop.tolist())
        regions.append(UncertainRegion(float(means.max()), box))
        suppressed = BoundingBox(*np.maximum(corner - window + 1, 0), *(corner + window))
        means[suppressed.to_slices()] = 0
    return regions
