"""Features and classes for every position of a sliding window."""

from collections.abc import Callable
from dataclasses import replace
from numbers import Integral

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view
from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils import check_scalar
from sklearn.utils.validation import check_is_fitted

from coalscope._utils.errors import CoalscopeError
from coalscope._utils.parallel import map_batches
from coalscope.conditions import Sample
from coalscope.conditions.resampling import get_resampled_size, resample_image
from coalscope.data import Micrograph
from coalscope.data.intensity import IntensityStatistics
from coalscope.io.dataset import Image, ImageDataset
from coalscope.mfdfa.cells import Cells
from coalscope.texture.kernels import get_batch_size
from coalscope.texture.transformer import ImageTransformer

_BLOCK_WINDOWS = 45  # windows along a side of what is mapped at once, which bounds the memory
_PREDICTION_BATCH_SIZE = 256  # windows that another library's estimator is given at once
_MAX_SHARED_LEVELS = 32  # a GLCM map that shares its work holds four matrices for every cell


def feature_map(
    transformer: ImageTransformer,
    image: Image,
    window: int,
    stride: int | None = None,
    *,
    exact: bool = False,
) -> np.ndarray:
    """Return a fitted transformer's features for each window, as (rows, columns, features).

    Entry [i, j] is for the window whose top left corner is (i * stride, j * stride). The features
    are NaN for a window that is flat, or that touches pixels with no data.

    Parameters
    ----------
    transformer : MFDFA2D, GLCM or PatchFeatures
        Already fitted.
    image : array or path
        A field.
    window : int
        The side of a window in pixels, usually that of the training patches.
    stride : int, optional
        By default, a quarter of the window.
    exact : bool, default=False
        Whether to transform each window on its own. Otherwise overlapping windows share their
        work, which is many times faster. They then share one partition of the image too, so the
        features differ from a lone window's by sampling noise.

    Returns
    -------
    ndarray of shape (rows, columns, n_features)
        The features of each window.

    Examples
    --------
    >>> from coalscope import GLCM
    >>> field = np.random.default_rng(0).integers(0, 256, (64, 96), np.uint8)
    >>> feature_map(GLCM().fit([field]), field, window=32, stride=32).shape
    (2, 3, 4)
    """
    if not isinstance(transformer, ImageTransformer):
        raise TypeError(f"feature_map needs one of coalscope's transformers, not {transformer!r}.")
    check_is_fitted(transformer)
    field = ImageDataset([image])[0]
    transformer.intensity_.check_images(
        [IntensityStatistics.from_image(field)], lambda _: field.name
    )
    field = transformer.intensity_.assign_white(field)
    stride = _check_window(field, window, stride)
    windows, is_valid = _extract_windows(field, window, stride)
    # Shared work reaches a little beyond each window, where there may be no data.
    exact |= field.has_data is not None or getattr(transformer, "levels", 0) > _MAX_SHARED_LEVELS
    if 2 * stride <= window and window % stride <= window / 16 and not exact:
        features = _compute_shared_features(transformer, field, is_valid.shape, window, stride)
    else:
        features = np.full((*is_valid.shape, len(transformer.get_feature_names_out())), np.nan)
        template = replace(field, has_data=None, name="The window")
        if patches := [replace(template, pixels=windows[i, j]) for i, j in np.argwhere(is_valid)]:
            features[is_valid] = map_batches(
                transformer._compute_batch_features, patches, transformer.n_jobs, get_batch_size()
            )
    features[~is_valid | ~np.isfinite(features).all(axis=-1)] = np.nan
    return transformer._standardize_features(features)


def class_map(
    classifier: object, image: Image, window: int, stride: int | None = None, *, exact: bool = False
) -> np.ma.MaskedArray:
    """Return a fitted classifier's label for each window.

    A window that is flat, or that touches pixels with no data, is masked: unclassified.

    Parameters
    ----------
    classifier : MaceralClassifier, a pipeline, a search over one, or any classifier of patches
        A `MaceralClassifier` corrects the light once for the whole image, and resamples each
        window if the image states another pixel size.
    image : array or path
        A field.
    window : int
        The side of a window, in the image's own pixels.
    stride : int, optional
        The step between windows. By default, a quarter of the window.
    exact : bool, default=False
        Whether to transform each window on its own, as for `feature_map`.

    Returns
    -------
    masked array of shape (rows, columns)
        The class of each window.

    Examples
    --------
    >>> from sklearn.neighbors import KNeighborsClassifier
    >>> from sklearn.pipeline import make_pipeline
    >>> from coalscope import GLCM
    >>> rough = np.random.default_rng(0).integers(0, 256, (32, 32), np.uint8)
    >>> smooth = np.sort(rough)
    >>> model = make_pipeline(GLCM(), KNeighborsClassifier(1)).fit([rough, smooth], ["r", "s"])
    >>> class_map(model, np.hstack([rough, smooth, 0 * rough]), 32, 32).tolist()
    [['r', 's', None]]
    """
    model: BaseEstimator = getattr(classifier, "best_estimator_", classifier)
    field = ImageDataset([image])[0]
    pixel_size = getattr(model, "pixel_size_", None)
    if conditions := getattr(model, "conditions_", None):
        [assessment] = conditions.assess_samples(
            [Sample.from_image(field, pixel_size)], match_light=model.match_light
        )
        field = assessment.corrected(field).loaded()
    model = getattr(model, "pipeline_", model)
    resampled = get_resampled_size(field, pixel_size) != field.size
    if not hasattr(model, "classes_"):
        check_is_fitted(model)
    if isinstance(model, Pipeline) and isinstance(model[0], ImageTransformer) and not resampled:
        inputs = feature_map(model[0], field, window, stride, exact=exact)
        is_valid = ~np.isnan(inputs[..., 0])
        model = model[1:]
    else:
        inputs, is_valid = _extract_windows(field, window, _check_window(field, window, stride))
    names = getattr(model, "feature_names_in_", None)
    labels = np.ma.masked_all(is_valid.shape, np.asarray(model.classes_).dtype)
    rows, columns = np.nonzero(is_valid)
    for first in range(0, len(rows), _PREDICTION_BATCH_SIZE):
        batch = (
            rows[first : first + _PREDICTION_BATCH_SIZE],
            columns[first : first + _PREDICTION_BATCH_SIZE],
        )
        X = inputs[batch] if names is None else pd.DataFrame(inputs[batch], columns=names)
        if resampled:
            X = [resample_image(replace(field, pixels=x, has_data=None), pixel_size) for x in X]
        labels[batch] = model.predict(X)
    return labels


def patch_size(model: object) -> int | None:
    """Return the shorter side of the patches that a model was fitted on.

    Parameters
    ----------
    model : estimator
        One of coalscope's, or any pipeline or search that holds one.

    Returns
    -------
    int or None
        None if the model does not know.

    Examples
    --------
    >>> from coalscope import GLCM
    >>> patch_size(GLCM().fit([np.eye(40, 60)]))
    40
    """
    if size := getattr(model, "patch_size_", None):
        return min(size)
    parts = list(vars(model).values()) if isinstance(model, BaseEstimator) else model
    sizes = map(patch_size, parts if isinstance(parts, list | tuple) else ())
    return next(filter(None, sizes), None)


def _check_window(field: Micrograph, window: int, stride: int | None) -> int:
    check_scalar(window, "window", Integral, min_val=1)
    if window > min(field.size):
        raise CoalscopeError(f"{field.name} is {field.size}, smaller than the window of {window}.")
    stride = max(window // 4, 1) if stride is None else stride
    return check_scalar(stride, "stride", Integral, min_val=1)


def _extract_windows(field: Micrograph, window: int, stride: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a view (rows, columns, window, window, ...), and which have data and two colours."""

    def reduce_windows(reduce: Callable, values: np.ndarray) -> np.ndarray:
        for _ in range(2):
            tops = range(0, len(values) - window + 1, stride)
            values = np.stack([reduce(values[top : top + window], axis=0) for top in tops], axis=1)
        return values

    pixels = np.asarray(field.pixels)
    is_valid = np.atleast_3d(reduce_windows(np.max, pixels) != reduce_windows(np.min, pixels)).max(
        axis=-1
    )
    if field.has_data is not None:
        is_valid &= reduce_windows(np.all, np.asarray(field.has_data))
    view = sliding_window_view(pixels, (window, window), axis=(0, 1))[::stride, ::stride]
    return np.moveaxis(view, (-2, -1), (2, 3)), is_valid


def _compute_shared_features(
    transformer: ImageTransformer, field: Micrograph, counts: tuple, window: int, stride: int
) -> np.ndarray:
    """Map a block at a time, cropped to the cells that lie in the middle of its windows."""
    cells = Cells(stride, window // stride, transformer.n_jobs)
    margin = window % stride // 2

    def split_axis(count: int) -> list[slice]:
        ends = [
            (k, min(k + _BLOCK_WINDOWS, count) - 1 + cells.reach)
            for k in range(0, count, _BLOCK_WINDOWS)
        ]
        return [slice(margin + first * stride, margin + last * stride) for first, last in ends]

    def compute_block(rows: slice, columns: slice) -> np.ndarray:
        return transformer._compute_batch_features(
            [replace(field, pixels=field.pixels[rows, columns])], cells
        )[0]

    return np.vstack(
        [
            np.hstack([compute_block(r, c) for c in split_axis(counts[1])])
            for r in split_axis(counts[0])
        ]
    )
