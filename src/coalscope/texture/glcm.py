"""Statistics of the grey-level co-occurrence matrix: the baseline for MF-DFA."""

from collections.abc import Sequence
from numbers import Integral

import numpy as np
from sklearn.utils import check_scalar

from coalscope._utils.errors import CoalscopeError
from coalscope._utils.validation import check_choice
from coalscope.data import Micrograph
from coalscope.data.intensity import to_unit_gray
from coalscope.io.dataset import ImageDataset
from coalscope.mfdfa.cells import Cells
from coalscope.texture.cooccurrence import GLCM_NAMES, glcm_statistics
from coalscope.texture.kernels import map_padded_images
from coalscope.texture.transformer import ImageTransformer


class GLCM(ImageTransformer):
    """Angular second moment, entropy, inertia and correlation of neighbouring grey levels.

    Each is the mean over four symmetric matrices: along rows, columns and both diagonals. So the
    features survive flips and quarter turns. `glcm_statistics` has the equations.

    Parameters
    ----------
    levels : int, default=16
        How many equal steps `range_` is cut into, from 2 to 256.
    distance : int, default=1
        Pixels between the two of a pair, rounded along the diagonals as in scikit-image.
    correlation : {"pearson", "paper"}
        The covariance of a pair over its variance or, as the maceral paper's figures imply,
        over its variance squared. It is 1 for an image within a single level.
    color : {"luminance", "channels"}
        Whether a colour image is made grey, or described channel by channel.
    standardize : bool, default=True
        Whether features are centred and scaled with figures fixed at `fit`.
    n_jobs : int, optional
        Threads. By default, one for each core.

    Attributes
    ----------
    range_ : tuple of float
        The quantised range, where 0 is black and 1 is white; values beyond it saturate. It is
        (0, 1) unless the training images overflow that or fill at most a quarter of it. It then
        ends at the power of two that holds them.
    patch_size_ : (int, int)
        The usual height and width of the training images.

    Examples
    --------
    >>> stripes = np.tile(np.uint8([0, 255]), (8, 4))
    >>> GLCM(levels=2, standardize=False).fit_transform([stripes]).round(2)
    array([[ 0.5 ,  0.69,  0.75, -0.5 ]])
    """

    def __init__(
        self,
        levels: int = 16,
        distance: int = 1,
        correlation: str = "pearson",
        color: str = "luminance",
        standardize: bool = True,
        n_jobs: int | None = None,
    ) -> None:
        self.levels = levels
        self.distance = distance
        self.correlation = correlation
        self.color = color
        self.standardize = standardize
        self.n_jobs = n_jobs

    def _fit_parameters(self, images: ImageDataset, shapes: Sequence[tuple[int, ...]]) -> None:
        check_scalar(self.levels, "levels", Integral, min_val=2, max_val=256)
        check_scalar(self.distance, "distance", Integral, min_val=1)
        check_choice("correlation", self.correlation, ("pearson", "paper"))
        self.range_ = self.intensity_.get_span()

    def _compute_features(self, images: Sequence[Micrograph], cells: Cells | None) -> np.ndarray:
        size = (cells.side * cells.reach,) * 2 if cells else images[0].size
        if min(size) <= self.distance:
            raise CoalscopeError(
                f"{'The window' if cells else images[0].name} has shape {size}, but "
                f"distance={self.distance} needs at least {self.distance + 1} pixels a side."
            )
        low, high = self.range_
        grays = [to_unit_gray(image) for image in images]
        if (low, high) != (0, 1):  # for the usual range, this would only copy each image
            grays = [(gray - low) / (high - low) for gray in grays]
        options = {name: getattr(self, name) for name in ("levels", "distance", "correlation")}
        return map_padded_images(glcm_statistics, grays, cells, self.patch_size_, **options)

    def _list_feature_names(self) -> list[str]:
        return list(GLCM_NAMES)
