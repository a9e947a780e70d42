"""Checks on the class labels of a training set, and on the folds that divide it."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike
from sklearn.model_selection import BaseCrossValidator, StratifiedGroupKFold, check_cv
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d

from coalscope._utils.errors import CoalscopeError

Fold = tuple[np.ndarray, np.ndarray]
type CrossValidation = int | BaseCrossValidator | Iterable[Fold]
RandomState = int | np.random.RandomState | None


def check_labels(y: ArrayLike | None, sample_count: int, cv: CrossValidation) -> np.ndarray:
    """Return `y` as a 1-D array with a label for each image and enough of each class for `cv`."""
    if y is None:
        raise CoalscopeError("fit requires y to be passed, but the target y is None.")
    labels = column_or_1d(y, warn=True)
    if len(labels) != sample_count:
        raise CoalscopeError(
            f"There are {sample_count} images but {len(labels)} labels. Give one each."
        )
    if labels.dtype == object and any(label is None or label != label for label in labels):
        raise CoalscopeError("Some labels are missing (None or NaN). Leave those images out.")
    check_classification_targets(labels)
    classes, counts = np.unique(labels, return_counts=True)
    if len(classes) < 2:
        raise CoalscopeError(f"y holds only one class, '{classes[0]}'. At least two are needed.")
    if counts.min() < (fold_count := cv if isinstance(cv, int | np.integer) else 2):
        shortfalls = [
            f"'{c}' has {n}" for c, n in zip(classes, counts, strict=True) if n < fold_count
        ]
        raise CoalscopeError(
            f"Too few images for {fold_count} folds: each class needs {fold_count}, but "
            f"{', '.join(shortfalls)}. Add images, leave the class out, or lower cv."
        )
    return labels


def check_folds(cv: CrossValidation, y: np.ndarray, groups: ArrayLike | None) -> list[Fold]:
    """Return training and held-out rows, such that each class is both learnt and tested."""
    if groups is not None and isinstance(cv, int | np.integer):
        if (group_count := len(np.unique(groups))) < cv:
            raise CoalscopeError(
                f"{cv} folds need {cv} groups, but there are {group_count}. Lower cv."
            )
        cv = StratifiedGroupKFold(cv)
    splits = check_cv(cv, y, classifier=True).split(y, y, groups)
    folds = [(train, test) for train, test in splits if len(test)]
    held_out = np.concatenate([test for _, test in folds])
    for rows in [held_out, *(train for train, _ in folds)]:
        if missing := np.setdiff1d(y, y[rows]).tolist():
            raise CoalscopeError(
                f"The folds cannot both train on and hold out the classes {missing}. Use "
                "stratified folds; with groups, each class must lie in at least two of them."
            )
    return folds
