"""What every image-to-features transformer shares."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.preprocessing import StandardScaler
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from coalscope._utils import hashing
from coalscope._utils.errors import CoalscopeError
from coalscope._utils.validation import check_choice
from coalscope.data import Micrograph
from coalscope.data.intensity import IntensityRange, IntensityStatistics
from coalscope.io.dataset import ImageDataset, Images
from coalscope.mfdfa.cells import Cells
from coalscope.texture.extraction import ImageInfo, compute_feature_table, get_image_infos

# State that differs between the folds of a search, but does not change an image's raw features.
_POSTPROCESSING_STATE = {"standardize", "scaler_", "intensity_", "patch_size_"}


class ImageEstimator(BaseEstimator):
    """Tells scikit-learn that X is a collection of images, and not a table."""

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = False
        tags.input_tags.three_d_array = True
        return tags


class ImageTransformer(TransformerMixin, ImageEstimator):
    """Turns a collection of images into a table, with a row for each image.

    A subclass implements `_fit_parameters(images, shapes)`, `_compute_features(images, cells)`
    and `_list_feature_names()`.
    """

    color = "luminance"

    def fit(self, X: Images, y: ArrayLike | None = None) -> Self:
        """Fix the white level, the scales of analysis and the standardisation.

        Parameters
        ----------
        X : array of shape (n, H, W) or (n, H, W, C), or a list of arrays, Micrographs or paths
            The training images.
        y : None
            Ignored.

        Returns
        -------
        self
            The fitted transformer.
        """
        if self.standardize:
            self.fit_transform(X)
        else:
            self._inspect_images(X if isinstance(X, ImageDataset) else ImageDataset(X))
        return self

    def fit_transform(self, X: Images, y: ArrayLike | None = None) -> np.ndarray:
        """Fit, and return the features of the same images, reading each once.

        Parameters
        ----------
        X : collection of images
            The training images, as for `fit`.
        y : None
            Ignored.

        Returns
        -------
        ndarray of shape (n_images, n_features)
            The features.
        """
        images = ImageDataset.with_cache(X)
        table = _check_texture(
            self._compute_raw_features(images, self._inspect_images(images))[0], images
        )
        if self.standardize:
            self.scaler_ = StandardScaler().fit(table)
        return self._standardize_features(table)

    def transform(self, X: Images) -> np.ndarray:
        """Return the features of the pixels exactly as they are given.

        Parameters
        ----------
        X : collection of images
            In any form that `fit` accepts.

        Returns
        -------
        ndarray of shape (n_images, n_features)
            The features.

        Raises
        ------
        ValueError
            For a flat image, and for another bit depth than at `fit` unless the images state it.
        """
        check_is_fitted(self)
        images = X if isinstance(X, ImageDataset) else ImageDataset(X)
        table, levels = self._compute_raw_features(images)
        self.intensity_.check_images(levels, images.get_name)
        return self._standardize_features(_check_texture(table, images))

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> np.ndarray:
        """Return the name of each column.

        Parameters
        ----------
        input_features : None
            Ignored.

        Returns
        -------
        ndarray of str
            The names, in column order.
        """
        check_is_fitted(self)
        prefixes = [f"c{c}_" for c in range(self.n_channels_)] if self.n_channels_ > 1 else [""]
        return np.array(
            [p + name for p in prefixes for name in self._list_feature_names()], dtype=object
        )

    def _compute_raw_features(
        self, images: ImageDataset, image_infos: Sequence[ImageInfo] | None = None
    ) -> tuple[np.ndarray, list[IntensityStatistics]]:
        """Return unstandardised features, NaN for a flat image, and each image's levels."""
        state = {
            k: v for k, v in vars(self).items() if k[0] != "_" and k not in _POSTPROCESSING_STATE
        }
        config_hash = hashing.hash_object([type(self), state])
        return compute_feature_table(
            self._compute_batch_features,
            config_hash,
            images,
            self.intensity_,
            self.n_jobs,
            image_infos,
        )

    def _compute_batch_features(
        self, images: Sequence[Micrograph], cells: Cells | None = None
    ) -> np.ndarray:
        """Return the raw features of images of one shape and one stated white, or their maps."""
        if self.color == "luminance":
            return self._compute_features(images, cells)
        if (count := prod(images[0].shape[2:])) != self.n_channels_:
            raise CoalscopeError(
                f"{images[0].name} has {count} channels, but the first training image had "
                f'{self.n_channels_}. Use color="luminance" to mix grey and colour images.'
            )
        planes = [np.atleast_3d(image[:]) for image in images]
        channels = ([replace(images[0], pixels=x[..., c]) for x in planes] for c in range(count))
        return np.concatenate(
            [self._compute_features(channel, cells) for channel in channels], axis=-1
        )

    def _standardize_features(self, table: np.ndarray) -> np.ndarray:
        return (table - self.scaler_.mean_) / self.scaler_.scale_ if self.standardize else table

    def _inspect_images(self, images: ImageDataset) -> list[ImageInfo]:
        check_choice("color", self.color, ("luminance", "channels"))
        shapes, levels, _ = zip(*(image_infos := get_image_infos(images, self.n_jobs)), strict=True)
        self.intensity_ = IntensityRange.from_images(levels)
        self.patch_size_ = sorted(shape[:2] for shape in shapes)[len(shapes) // 2]
        self.n_channels_ = prod(shapes[0][2:]) if self.color == "channels" else 1
        self._fit_parameters(images, shapes)
        return image_infos


def _check_texture(table: np.ndarray, images: ImageDataset) -> np.ndarray:
    if flat := np.flatnonzero(~np.isfinite(table).all(axis=1)).tolist():
        raise CoalscopeError(
            f"{', '.join(map(images.get_name, flat[:5]))}: flat, with no texture to describe at "
            f"some or all scales. Leave such images out ({len(flat)} in all)."
        )
    return table
