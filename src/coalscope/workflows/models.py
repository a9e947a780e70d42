"""What the workflows share: opening a model, running it over files, and returning its scores."""

from __future__ import annotations  # `inspect.signature` would evaluate the type-only imports

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from inspect import signature
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from sklearn.base import BaseEstimator

import coalscope
from coalscope._utils.atomic_write import FilePath
from coalscope._utils.batch import BatchResult, run_batch
from coalscope._utils.errors import USER_ERRORS, CoalscopeError
from coalscope.data import Legend
from coalscope.io.dataset import ImageDataset

if TYPE_CHECKING:
    import pandas as pd

type Model = BaseEstimator | FilePath

_PROBE_BATCH_SIZE = 128  # images; only a batch that fails is repeated one image at a time


def _create_empty_table() -> pd.DataFrame:
    import pandas as pd  # deferred: `segment` needs no tables

    return pd.DataFrame()


@dataclass
class Scored(BatchResult):
    """A `BatchResult` with a model, and its scores on images that it was not trained on.

    Attributes
    ----------
    done, kept, failed, notes
        As in `BatchResult`.
    model : estimator
        The fitted model.
    scores : DataFrame
        A row for each class. It is empty if nothing could be held out.
    overall : float
        A classifier's accuracy, or a segmenter's mean IoU.

    Examples
    --------
    >>> float(Scored().add_scores(np.array([1, 1, 2, 2]), np.array([1, 2, 2, 2])).overall)
    0.75
    """

    model: BaseEstimator = None
    scores: pd.DataFrame = field(default_factory=_create_empty_table)
    overall: float = np.nan

    def add_scores(self, true: np.ndarray, predicted: np.ndarray) -> Self:
        """Set `scores` and `overall` from a classifier's predictions.

        Parameters
        ----------
        true, predicted : array
            The class of each image.

        Returns
        -------
        self
        """
        from coalscope.metrics import classification_scores

        self.scores = classification_scores(true, predicted)
        self.overall = np.mean(true == predicted)
        return self


def load_fitted_model(model: Model) -> BaseEstimator:
    """Return `model` if it is an estimator, or else load it. It must be fitted to classes."""
    estimator = model if isinstance(model, BaseEstimator) else coalscope.load(model)
    if not hasattr(estimator, "classes_"):
        raise CoalscopeError(
            f"{model} is a {type(estimator).__name__} that is not fitted to classes. "
            "Name a trained segmenter or classifier."
        )
    return estimator


def describe_class_matching(masks: Legend, model: Legend) -> str:
    """Describe which class of `model` each class of `masks` is matched with, and by what."""
    pairs = []
    _, mapping = model.joined(masks)
    for label in masks.classes:
        target = mapping[label]
        if model.roles.get(target) == "unlabelled":
            continue
        if label in masks.given_names and target in model.given_names:
            criterion = "name"
        else:
            criterion = "value" if target == label else "colour"
        match = f"{model.names[target]} (by {criterion})" if target in model.names else "new"
        drawn_as = masks.drawn_as.get(label) or masks.colours.get(label)
        pairs.append(f"{label} ({drawn_as}) = {match}" if drawn_as else f"{label} = {match}")
    return f"The masks' classes, as the model's: {', '.join(pairs)}."


def get_specimen_arguments(
    classifier: BaseEstimator, image_count: int, mirror: object
) -> dict[str, Any]:
    """Return the arguments of `classifier.predict` for images that are all of one specimen."""
    if "mirror" in signature(classifier.predict).parameters:
        return {"groups": np.zeros(image_count, int), "mirror": mirror}
    if mirror:
        raise CoalscopeError(
            f"A {type(classifier).__name__} corrects no light. Leave out mirror (--mirror)."
        )
    return {}


def compute_jointly[Value](
    compute: Callable[[ImageDataset], Iterable[Value]],
    paths: Sequence[Path],
    plane: int | None,
    result: BatchResult,
) -> dict[Path, Value]:
    """Call `compute` on all usable `paths` at once, and add the others to ``result.failed``."""

    def compute_values(subset: Sequence[Path]) -> dict[Path, Value]:
        return dict(zip(subset, compute(ImageDataset(subset, plane)), strict=True))

    try:
        return compute_values(paths)
    except USER_ERRORS:
        usable: list[Path] = []
    for batch in batched(paths, _PROBE_BATCH_SIZE, strict=False):
        try:
            usable += compute_values(batch)
        except USER_ERRORS:
            usable += run_batch(lambda path: compute_values([path]), batch, result)
    try:
        return compute_values(usable) if usable else {}
    except USER_ERRORS as error:  # each is usable alone, but they are incompatible
        result.failed += [(path, error) for path in usable]
        return {}
