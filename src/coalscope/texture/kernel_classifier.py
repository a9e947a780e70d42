"""The last step of `MaceralClassifier`: least squares on an RBF kernel, tuned and calibrated."""

from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np
from scipy import linalg, optimize, special
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.kernel_approximation import Nystroem
from sklearn.metrics import euclidean_distances
from sklearn.utils import check_random_state

from coalscope.texture.folds import Fold, RandomState

# Weights of the brightness and color columns, relative to the texture columns.
_NO_EMPHASIS = 0.0
_MILD_EMPHASIS = 2.5
_STRONG_EMPHASIS = 16.0
# Added to the held-out log loss, since a model that relies on those columns is sensitive to light.
_LOSS_PENALTIES = {_NO_EMPHASIS: 0.0, _MILD_EMPHASIS: 0.03, _STRONG_EMPHASIS: 0.06}
_GAMMAS = (0.1, 0.4, 0.8)  # divided by the sum of the squared column weights
_PENALTIES = (1e-3, 1e-2, 0.1, 0.3, 1.0)  # of the ridge regression
_COPY_WEIGHT = 0.3  # sample weight of a degraded copy; more would cost accuracy on clean images
_MAX_LANDMARK_COUNT = 1000  # of the Nystroem approximation, which keeps the time linear


class KernelClassifier(ClassifierMixin, BaseEstimator):
    """Kernel ridge regression on the classes, with temperature scaling on held-out folds.

    The weight of brightness and colour, the kernel's width and the penalty are tuned by held-out
    log loss. A sample that lies farther from all training samples than held-out ones did has its
    logits shrunk towards 0.

    Parameters
    ----------
    emphasised : sequence of int
        Columns that may matter more than their number suggests, as brightness does among textures.
    random_state : int, RandomState or None
        The seed for choosing landmarks.
    exposed : sequence of int
        Columns that change with exposure. They are left out unless they help.
    """

    reach_ = np.inf  # the squared distance beyond which logits shrink

    def __init__(
        self,
        emphasised: Iterable[int] = (),
        random_state: RandomState = None,
        exposed: Iterable[int] = (),
    ) -> None:
        self.emphasised = emphasised
        self.random_state = random_state
        self.exposed = exposed

    def fit(
        self,
        X: np.ndarray,
        y: np.ndarray,
        folds: Sequence[Fold],
        source_rows: np.ndarray | None = None,
    ) -> Self:
        """Tune on these folds, and then learn from all samples.

        Rows of X beyond the labels are degraded copies. `source_rows` gives each row's original.
        The copies are learnt from and calibrated on, but the kernel is chosen by the originals.
        """
        self.classes_, codes = np.unique(y, return_inverse=True)
        targets = np.eye(len(self.classes_))[codes] - np.bincount(codes) / len(codes)
        seed = check_random_state(self.random_state).randint(2**31)
        source_rows = np.arange(len(y)) if source_rows is None else source_rows
        clean = X[: len(y)]
        weights = self._compute_column_weights(clean, codes)
        trials = []
        for emphasis, loss_penalty in _LOSS_PENALTIES.items():
            for gamma in _GAMMAS:
                embedding = self._fit_kernel(clean, weights[emphasis], gamma, seed)
                loss, *_ = _tune_penalty(embedding, targets, codes, folds)
                trials.append((loss + loss_penalty, emphasis, gamma))
        _, emphasis, gamma = min(trials)

        embedding = self._fit_kernel(X, weights[emphasis], gamma, seed)
        targets = targets[source_rows]
        root_weights = np.where(np.arange(len(X)) < len(y), 1, _COPY_WEIGHT**0.5)[:, None]
        rows = [(np.isin(source_rows, train), np.isin(source_rows, test)) for train, test in folds]
        _, inverse_temperature, penalty = _tune_penalty(
            embedding, targets, codes[source_rows], rows, root_weights
        )
        self.best_params_ = {"emphasis": emphasis, "gamma": gamma, "penalty": penalty}
        self.coef_ = (
            inverse_temperature
            * _solve_ridge(root_weights * embedding, root_weights * targets, [penalty])[0]
        )
        landmarks = self.kernel_.component_indices_
        nearest = [
            self._compute_distances(X[test])[:, train[landmarks]].min(1) for train, test in rows
        ]
        min_distance = (X * self.weights_).var(axis=0).sum() / 4  # however dense the samples are
        self.reach_ = float(max(np.quantile(np.concatenate(nearest), 0.95), min_distance, 1e-6))
        return self

    def predict_proba(self, X: np.ndarray) -> np.ndarray:
        """Return each class's probability."""
        embedding = self.kernel_.transform(np.asarray(X) * self.weights_)
        excess = np.maximum(self.compute_nearest_distance(X) / self.reach_, 1)[:, None]
        return special.softmax(np.asarray(embedding) @ self.coef_ / excess**2, axis=1)

    def predict(self, X: np.ndarray) -> np.ndarray:
        """Return the most probable class."""
        return self.classes_[self.predict_proba(X).argmax(axis=1)]

    def compute_nearest_distance(self, X: np.ndarray) -> np.ndarray:
        """Return each sample's squared distance from the nearest training sample."""
        return self._compute_distances(X).min(axis=1)

    def _compute_distances(self, X: np.ndarray) -> np.ndarray:
        weighted = np.asarray(X) * self.weights_
        return euclidean_distances(weighted, self.kernel_.components_, squared=True)

    def _compute_column_weights(self, X: np.ndarray, codes: np.ndarray) -> dict[float, np.ndarray]:
        """Weigh the columns. A strong emphasis goes to those whose variance the classes explain."""
        emphasized_columns = list(self.emphasised)
        mild, strong = np.ones((2, X.shape[1]))
        values = X[:, emphasized_columns]
        means = np.array([values[codes == code].mean(axis=0) for code in range(codes.max() + 1)])
        explained = means[codes].var(axis=0) / (values.var(axis=0) + 1e-12)
        mild[emphasized_columns] = _MILD_EMPHASIS
        strong[emphasized_columns] = 1 + _STRONG_EMPHASIS * explained
        exposure_free = np.where(np.isin(np.arange(X.shape[1]), list(self.exposed)), 0, mild)
        return {_NO_EMPHASIS: exposure_free, _MILD_EMPHASIS: mild, _STRONG_EMPHASIS: strong}

    def _fit_kernel(
        self, X: np.ndarray, weights: np.ndarray, gamma: float, seed: int
    ) -> np.ndarray:
        self.weights_ = weights
        gamma = gamma / (self.weights_**2).sum()
        landmarks = min(len(X), _MAX_LANDMARK_COUNT)
        self.kernel_ = Nystroem(gamma=gamma, n_components=landmarks, random_state=seed)
        return np.asarray(self.kernel_.fit_transform(X * self.weights_))


def _solve_ridge(
    embedding: np.ndarray, targets: np.ndarray, penalties: Sequence[float]
) -> np.ndarray:
    """Return the coefficients, with shape (penalty, landmark, class)."""
    gram = embedding.T @ embedding
    moments = embedding.T @ targets
    ridge = np.eye(embedding.shape[1])
    return np.array(
        [linalg.cho_solve(linalg.cho_factor(gram + p * ridge), moments) for p in penalties]
    )


def _tune_penalty(
    embedding: np.ndarray,
    targets: np.ndarray,
    codes: np.ndarray,
    folds: Sequence[Fold],
    root_weights: np.ndarray | float = 1.0,
) -> tuple[float, float, float]:
    """Return the lowest held-out loss, with its inverse temperature and ridge penalty."""
    weighted_features, weighted_targets = root_weights * embedding, root_weights * targets
    scores = [
        embedding[test]
        @ _solve_ridge(weighted_features[train], weighted_targets[train], _PENALTIES)
        for train, test in folds
    ]
    truth = np.concatenate([codes[test] for _, test in folds])
    by_penalty = zip(np.concatenate(scores, axis=1), _PENALTIES, strict=True)
    return min(
        (*_fit_temperature(penalty_scores, truth), penalty)
        for penalty_scores, penalty in by_penalty
    )


def _fit_temperature(scores: np.ndarray, truth: np.ndarray) -> tuple[float, float]:
    """Return the lowest log loss under temperature scaling, and its inverse temperature.

    As in Platt's scaling, the targets allow for one error more than was seen. Without that, folds
    with no error would give infinite logits.
    """
    n_samples, n_classes = scores.shape
    smoothing = 1 / (n_samples + 2)
    targets = np.where(np.eye(n_classes)[truth], 1 - smoothing, smoothing / (n_classes - 1))

    def compute_loss(log_inverse_temperature: float) -> float:
        logs = special.log_softmax(np.exp(log_inverse_temperature) * scores, axis=1)
        return -(targets * logs).sum() / n_samples

    best = optimize.minimize_scalar(compute_loss, bounds=(-5, 8), options={"xatol": 1e-3})
    return best.fun, float(np.exp(best.x))
