"""One RBF machine for each pair of classes, each with its own C and gamma."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import combinations, product
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn import config_context
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import ParameterGrid
from sklearn.svm import SVC
from sklearn.utils.validation import check_is_fitted, validate_data

from coalscope._utils.errors import CoalscopeError
from coalscope._utils.parallel import map_parallel
from coalscope.texture.folds import CrossValidation, Fold, check_folds, check_labels

Grid = Mapping[str, ArrayLike] | Sequence[Mapping[str, ArrayLike]]

_DEFAULT_RANGE = 2.0 ** np.arange(-5, 6)
_MAX_PRECOMPUTED_SAMPLES = (
    4096  # samples; past this, libsvm's bounded cache replaces the full kernel
)


class PairwiseSVC(ClassifierMixin, BaseEstimator):
    """A vote among RBF support vector machines, one tuned for each pair of classes.

    Each pair takes the grid point with the fewest held-out errors. Among equals, which are many
    when a pair is easy, it takes the lowest held-out hinge loss, then the lowest gamma and C.

    The class with the most votes wins. A tie goes to the class with the largest sum of signed
    decision values, and then to the first in `classes_`.

    The kernel is ``exp(-gamma * |x - x'| ** 2)``. The scheme is that of Liu, Wang, Chen and Zhang,
    Appl. Sci. 9, 5509 (2019), equation 11 and Figure 11.

    Parameters
    ----------
    param_grid : dict or list of dicts, optional
        Values of ``"C"`` and ``"gamma"``. Either defaults to 2^-5, 2^-4, ..., 2^5. A gamma may
        be ``"scale"`` or ``"auto"``, as in ``SVC``. Features are used as given, not scaled.
    cv : int, splitter or iterable of splits, default=5
        An integer gives stratified folds, which keep each of `groups` whole.
    n_jobs : int, optional
        Threads for the search. By default, one for each core.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The sorted classes.
    estimators_ : list of SVC
        The machines, for the pairs (0, 1), (0, 2), ..., (1, 2), ... of `classes_`.
    cv_accuracy_ : ndarray of shape (n_pairs,)
        Each machine's held-out accuracy. It is the best of a grid, and so optimistic.
    choices_ : pandas.DataFrame
        A row for each machine: its two classes, C, gamma and held-out accuracy.

    Examples
    --------
    >>> X, y = np.arange(30)[:, None], np.repeat(["a", "b", "c"], 10)
    >>> PairwiseSVC({"C": [1, 10], "gamma": [0.1]}).fit(X, y).choices_.shape
    (3, 5)
    """

    def __init__(
        self, param_grid: Grid | None = None, cv: CrossValidation = 5, n_jobs: int | None = None
    ) -> None:
        self.param_grid = param_grid
        self.cv = cv
        self.n_jobs = n_jobs

    def fit(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Tune and train the machines.

        Parameters
        ----------
        X : array of shape (n, n_features)
            The features, already scaled.
        y : array of shape (n,)
            The classes.
        groups : array of shape (n,), optional
            Each sample's specimen. Samples of one specimen share a fold.

        Returns
        -------
        self
            The fitted classifier.
        """
        features = validate_data(self, X, dtype=np.float64)
        try:
            labels = check_labels(y, len(features), self.cv)
        except ValueError as error:  # scikit-learn expects the size of tiny data in these terms
            size = "n_samples={}, n_features={}".format(*features.shape)
            raise CoalscopeError(f"{error} (X has {size}.)") from None
        self.classes_, codes = np.unique(labels, return_inverse=True)
        grid = _expand_grid(self.param_grid, features)
        folds = check_folds(self.cv, labels, groups)
        best, self.cv_accuracy_ = tune_pairs(features, codes, grid, folds, self.n_jobs)
        members = get_pair_signs(len(self.classes_)).T[:, codes] != 0
        self.estimators_ = [
            SVC(C=C, gamma=gamma, random_state=0).fit(features[rows], codes[rows])
            for (gamma, C), rows in zip(best.tolist(), members, strict=True)
        ]
        return self

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """Count each class's votes, plus a tie-breaking term between -1/3 and 1/3.

        Parameters
        ----------
        X : array of shape (n, n_features)
            The features, already scaled.

        Returns
        -------
        ndarray of shape (n, n_classes)
            With two classes, the one machine's values, positive for ``classes_[1]``.
        """
        check_is_fitted(self, "estimators_")
        features = validate_data(self, X, dtype=np.float64, reset=False)
        values = np.column_stack([svc.decision_function(features) for svc in self.estimators_])
        if len(self.classes_) == 2:
            return values[:, 0]
        signs = get_pair_signs(len(self.classes_)).T
        votes = (values > 0) @ signs.clip(min=0) + (values <= 0) @ (-signs).clip(min=0)
        confidence = values @ signs
        return votes + confidence / (3 * (np.abs(confidence) + 1))

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Return the class that wins the vote.

        Parameters
        ----------
        X : array of shape (n, n_features)
            The features, already scaled.

        Returns
        -------
        ndarray of shape (n,)
            Values of `classes_`.
        """
        scores = self.decision_function(X)
        return self.classes_[(scores > 0).astype(int) if scores.ndim == 1 else scores.argmax(1)]

    @property
    def choices_(self) -> pd.DataFrame:
        """What the search chose for each pair of classes."""
        check_is_fitted(self, "estimators_")
        table = pd.DataFrame(combinations(self.classes_, 2), columns=["first", "second"])
        table.index = pd.RangeIndex(1, len(table) + 1, name="machine")
        return table.assign(
            C=[svc.C for svc in self.estimators_],
            gamma=[svc.gamma for svc in self.estimators_],
            cv_accuracy=self.cv_accuracy_,
        )


def tune_pairs(
    X: np.ndarray, y: np.ndarray, grid: np.ndarray, folds: Sequence[Fold], n_jobs: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return each pair's best (gamma, C) and its held-out accuracy.

    `y` holds 0 to k - 1, and `grid` has sorted rows of (gamma, C). Pairs come in the order of
    ``itertools.combinations``.
    """
    tasks = list(product(folds, np.unique(grid[:, 0])))
    fold_scores = map_parallel(
        lambda task: _score_fold(X, y, grid, *task), tasks, n_jobs, len(tasks)
    )
    by_fold = np.concatenate(list(fold_scores)).reshape(len(folds), len(grid), 3, -1)
    errors, hinge, held_out = by_fold.sum(axis=0).swapaxes(0, 1)
    best = np.lexsort((hinge, errors), axis=0)[0]
    return grid[best], 1 - errors.min(axis=0) / held_out[0]


def get_pair_signs(n_classes: int) -> np.ndarray:
    """Return a (class, pair) table: -1 for a pair's first class, +1 for its second, else 0."""
    first, second = np.triu_indices(n_classes, 1)
    return np.eye(n_classes)[:, second] - np.eye(n_classes)[:, first]


@config_context(assume_finite=True, skip_parameter_validation=True)
def _score_fold(
    X: np.ndarray, y: np.ndarray, grid: np.ndarray, fold: Fold, gamma: float
) -> np.ndarray:
    """Return errors, hinge loss and sample count on one fold, with shape (C, 3, pair)."""
    train, test = fold
    penalties = grid[grid[:, 0] == gamma, 1]
    signs = get_pair_signs(y.max() + 1)[y[test]]
    in_pair = signs != 0
    fold_scores = []
    for values in _generate_decision_values(X[train], y[train], X[test], gamma, penalties):
        is_wrong, hinge = (values > 0) != (signs > 0), np.maximum(1 - signs * values, 0)
        fold_scores.append(np.sum([is_wrong, hinge, in_pair], axis=1, where=in_pair))
    return np.array(fold_scores)


def _generate_decision_values(
    train: np.ndarray, y: np.ndarray, test: np.ndarray, gamma: float, penalties: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield (sample, pair) decision values for each rising C, positive for the second class."""
    # SVC is one-against-one inside, so a single fit trains every pair's machine.
    create_svc = partial(
        SVC, gamma=gamma, decision_function_shape="ovo", shrinking=False, random_state=0
    )
    if len(train) <= _MAX_PRECOMPUTED_SAMPLES:
        create_svc = partial(create_svc, kernel="precomputed")
        train, test = rbf_kernel(train, gamma=gamma), rbf_kernel(test, train, gamma=gamma)
    is_at_bound = True
    for C in penalties:
        # Once no multiplier reaches its bound, a larger C has the same solution.
        if is_at_bound:
            machine = create_svc(C=C).fit(train, y)
            values = machine.decision_function(test)
            is_at_bound = np.abs(machine.dual_coef_).max() >= C
        yield values[:, None] if values.ndim == 1 else -values


def _expand_grid(param_grid: Grid | None, X: np.ndarray) -> np.ndarray:
    """Return the grid's distinct (gamma, C) rows, sorted."""
    parts = [param_grid or {}] if isinstance(param_grid, Mapping | None) else param_grid
    if unknown := {name for part in parts for name in part} - {"C", "gamma"}:
        raise CoalscopeError(f"param_grid takes only 'C' and 'gamma', not {sorted(unknown)}.")
    named = {"scale": 1 / (X.shape[1] * (X.var() or 1)), "auto": 1 / X.shape[1]}
    points = ParameterGrid([{"C": _DEFAULT_RANGE, "gamma": _DEFAULT_RANGE, **p} for p in parts])
    grid = np.array([(named.get(p["gamma"], p["gamma"]), p["C"]) for p in points])
    if grid.size == 0 or grid.dtype.kind not in "iuf" or not ((grid > 0) & (grid < np.inf)).all():
        raise CoalscopeError(
            f"C and gamma must be positive numbers, but param_grid is {param_grid}."
        )
    return np.unique(grid.astype(float), axis=0)
