"""How far noise and blur move a transformer's features or a classifier's accuracy."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, clone
from sklearn.metrics import accuracy_score

from coalscope._utils.errors import CoalscopeError
from coalscope._utils.validation import check_choice
from coalscope.data.intensity import IntensityRange
from coalscope.io.dataset import ImageDataset, Images
from coalscope.texture.degradations import DEGRADATIONS, Degradation, generate_degraded_batches

__all__ = ["DEGRADATIONS", "accuracy_under_degradation", "feature_stability"]

Seed = int | np.random.Generator | None

_SCALER_SUFFIXES = ("Scaler", "PowerTransformer", "QuantileTransformer")


def feature_stability(
    transformer: BaseEstimator,
    X: Images,
    y: ArrayLike | None = None,
    *,
    degradations: Mapping[str, Degradation] = DEGRADATIONS,
    relative_to: str = "value",
    summary: str = "mean",
    random_state: Seed = 0,
) -> pd.DataFrame:
    """Return each feature's relative error under each degradation.

    Parameters
    ----------
    transformer : transformer of images
        A copy is fitted on `X`, with ``standardize=False`` and without a pipeline's scalers:
        an error relative to a centred value would mean nothing.
    X : collection of images
        The clean images.
    y : array-like, optional
        Labels, for a transformer that needs them.
    degradations : mapping of name to ``function(image, rng)``, optional
        By default `DEGRADATIONS`: Gaussian noise and speckle of variance 0.05, 2% salt and
        pepper, motion blur of 9 pixels and defocus of radius 5.
    relative_to : {"value", "spread"}
        Divide an image's change in a feature by its clean value, as the paper does, or by the
        feature's standard deviation over the clean images. The first favors a feature that is
        nearly the same for all images; the second says whether images can still be told apart.
    summary : {"mean", "median", "max"}
        How the images' errors are joined.
    random_state : int, Generator or None, default=0
        The seed of the degradations.

    Returns
    -------
    pandas.DataFrame
        A row a feature and a column a degradation; 0.15 is 15%. A change from 0 is infinite.

    Examples
    --------
    >>> from coalscope import GLCM
    >>> X = np.random.default_rng(0).integers(0, 256, (2, 32, 32), np.uint8)
    >>> feature_stability(GLCM(), X).shape  # four features, five degradations
    (4, 5)
    """
    check_choice("relative_to", relative_to, ["value", "spread"])
    check_choice("summary", summary, ["mean", "median", "max"])
    if relative_to == "spread" and len(ImageDataset(X)) < 2:
        raise CoalscopeError("relative_to='spread' needs at least two images.")
    fitted = _clone_without_scaling(transformer)
    clean = np.asarray(fitted.fit_transform(X, y), dtype=float)
    reference = np.abs(clean) if relative_to == "value" else clean.std(axis=0)
    errors = {
        name: getattr(np, summary)(
            _compute_relative_error(np.abs(features - clean), reference), axis=0
        )
        for name, features in _apply_to_degraded(fitted.transform, X, degradations, random_state)
    }
    with suppress(AttributeError):  # a Pipeline has the method even when one of its steps does not
        return pd.DataFrame(errors, index=fitted.get_feature_names_out())
    return pd.DataFrame(errors)


def accuracy_under_degradation(
    classifier: BaseEstimator,
    X: Images,
    y: ArrayLike,
    *,
    degradations: Mapping[str, Degradation] = DEGRADATIONS,
    random_state: Seed = 0,
) -> pd.Series:
    """Score a fitted classifier on test images, clean and then degraded.

    Parameters
    ----------
    classifier : classifier of images
        Already fitted.
    X : collection of images
        The clean images.
    y : array of shape (n,)
        Their classes.
    degradations : mapping of name to ``function(image, rng)``, optional
        By default `DEGRADATIONS`.
    random_state : int, Generator or None, default=0
        The seed of the degradations.

    Returns
    -------
    Series
        The accuracy when "clean", and under each degradation.

    Examples
    --------
    >>> from sklearn.neighbors import KNeighborsClassifier
    >>> from sklearn.pipeline import make_pipeline
    >>> from coalscope import GLCM
    >>> rough = np.random.default_rng(0).integers(0, 256, (32, 32), np.uint8)
    >>> X, y = [rough, np.sort(rough)], ["rough", "smooth"]
    >>> model = make_pipeline(GLCM(), KNeighborsClassifier(1)).fit(X, y)
    >>> float(accuracy_under_degradation(model, X, y)["clean"])
    1.0
    """
    accuracy = {"clean": accuracy_score(y, classifier.predict(X))}
    for name, predicted in _apply_to_degraded(classifier.predict, X, degradations, random_state):
        accuracy[name] = accuracy_score(y, predicted)
    return pd.Series(accuracy, name="accuracy")


def _clone_without_scaling(transformer: BaseEstimator) -> BaseEstimator:
    copy = clone(transformer)
    params = copy.get_params()
    copy.set_params(**{name: False for name in params if name.split("__")[-1] == "standardize"})
    scalers = [
        name for name, step in params.items() if type(step).__name__.endswith(_SCALER_SUFFIXES)
    ]
    return copy.set_params(**dict.fromkeys(scalers, "passthrough"))


def _apply_to_degraded(
    apply: Callable, X: Images, degradations: Mapping[str, Degradation], random_state: Seed
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each degradation's name and `apply` of the degraded images, made a batch at a time."""
    rng = np.random.default_rng(random_state)
    pack = np.stack if getattr(X, "ndim", 0) > 2 else list  # some transformers take only arrays
    intensity = IntensityRange.from_images(images := ImageDataset.with_cache(X))
    for name, degrade in degradations.items():
        batches = generate_degraded_batches(map(intensity.assign_white, images), degrade, rng)
        yield name, np.concatenate([apply(pack(batch)) for batch in batches])


@np.errstate(divide="ignore")
def _compute_relative_error(change: np.ndarray, reference: np.ndarray) -> np.ndarray:
    return change / np.where(change == 0, 1, reference)
