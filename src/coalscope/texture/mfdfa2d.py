"""Multifractal features as a scikit-learn transformer."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from coalscope._utils.errors import CoalscopeError
from coalscope._utils.validation import check_choice
from coalscope.data import Micrograph
from coalscope.io.dataset import ImageDataset
from coalscope.mfdfa import parameters
from coalscope.mfdfa.cells import Cells
from coalscope.mfdfa.residuals import TRENDS
from coalscope.texture.multifractal import (
    TEXTURE_Q,
    compute_multifractal_features,
    get_texture_scales,
    list_feature_names,
)
from coalscope.texture.transformer import ImageTransformer


class MFDFA2D(ImageTransformer):
    """Texture features from two-dimensional multifractal detrended fluctuation analysis.

    `coalscope.mfdfa.spectrum` gives the equations and their source.

    `X` is an array (n, H, W) or (n, H, W, C), or a list of images or paths, which may differ in
    size. Features of recently seen images are cached, so a search over later steps of a
    pipeline extracts each image once.

    Parameters
    ----------
    features : {"texture", "paper", "hurst"}
        "paper" gives alpha_min, alpha_max and f_max, and "hurst" gives h(q). "texture" describes
        log F_q(s) for several trends by its level, local slopes and spread over q, and by the
        ratios between the trends.
    scales : sequence of int, optional
        Window sizes in pixels. The defaults follow the smallest training image: 3, 4, 6, 8, 12,
        ... for "texture", and otherwise every size from 6 to a quarter of its shorter side.
    q : sequence of float, optional
        By default 0, 2 and 4 for "texture", and otherwise -5.75 to 5.75 in steps of 0.5.
    standardize : bool, default=True
        Whether features are centred and scaled with figures fixed at `fit`.
    detrend : {"plane", "bilinear", "quadratic", "unsummed", "unsummed_bilinear"}
        The trend for "paper" and "hurst". "texture" has trends of its own, and refuses another.
    corners : {4, 1}
        Partition from each corner, or from the top left alone. For scales up to 8, "texture"
        always uses one.
    color : {"luminance", "channels"}
        Whether a colour image is made grey, or described channel by channel.
    n_jobs : int, optional
        Threads. By default, one for each core.

    Attributes
    ----------
    scales_, q_ : ndarray
        The scales and orders in use.
    patch_size_ : (int, int)
        The usual height and width of the training images.

    Examples
    --------
    A constant image has h = 2, since a plane leaves its brightness in:

    >>> constant = np.full((200, 200), 100, np.uint8)
    >>> hurst = MFDFA2D("hurst", scales=[25, 50], q=[-2, 2], standardize=False)
    >>> hurst.fit_transform([constant]).round(2)
    array([[2., 2.]])
    """

    def __init__(
        self,
        features: str = "texture",
        scales: ArrayLike | None = None,
        q: ArrayLike | None = None,
        standardize: bool = True,
        detrend: str = "plane",
        corners: int = 4,
        color: str = "luminance",
        n_jobs: int | None = None,
    ) -> None:
        self.features = features
        self.scales = scales
        self.q = q
        self.standardize = standardize
        self.detrend = detrend
        self.corners = corners
        self.color = color
        self.n_jobs = n_jobs

    def _fit_parameters(self, images: ImageDataset, shapes: Sequence[tuple[int, ...]]) -> None:
        check_choice("features", self.features, ("texture", "paper", "hurst"))
        check_choice("detrend", self.detrend, TRENDS)
        parameters.check_corners(self.corners)
        if (texture := self.features == "texture") and self.detrend != "plane":
            raise CoalscopeError(
                f'features="texture" has trends of its own, so detrend="{self.detrend}" would do '
                'nothing. Leave it out, or choose features="paper" or "hurst".'
            )
        smallest, name = min((shape[:2] for shape in shapes), key=min), "The smallest image"
        if self.scales is None:
            self.scales_ = (get_texture_scales if texture else parameters.get_paper_scales)(
                smallest, name
            )
        else:
            self.scales_ = np.unique(parameters.check_scales(self.scales))
        parameters.check_size(smallest, self.scales_, name)
        default_q = TEXTURE_Q if texture else parameters.PAPER_Q
        q = parameters.check_q(default_q if self.q is None else self.q)
        self.q_ = np.unique(q) if texture else q

    def _compute_features(self, images: Sequence[Micrograph], cells: Cells | None) -> np.ndarray:
        analysis = self.scales_, self.q_, self.features, self.detrend, self.corners
        return compute_multifractal_features(images, *analysis, cells, self.patch_size_)

    def _list_feature_names(self) -> list[str]:
        return list_feature_names(self.features, self.scales_, self.q_)
