from itertools import combinations

import numpy as np
import pytest
from sklearn.datasets import make_blobs
from sklearn.metrics import hinge_loss
from sklearn.model_selection import KFold, StratifiedKFold, cross_val_predict
from sklearn.multiclass import OneVsOneClassifier
from sklearn.svm import SVC
from sklearn.utils.estimator_checks import parametrize_with_checks

from coalscope import PairwiseSVC
from coalscope.texture import pairwise_svc
from coalscope.texture.folds import check_folds

GRID = {"C": [0.25, 4, 64], "gamma": [0.125, 2]}
X, CODES = make_blobs(80, centers=4, cluster_std=2.5, random_state=0)
Y = np.array(list("abcd"))[CODES]


@parametrize_with_checks([PairwiseSVC({"C": [1, 8], "gamma": [0.5]})])
def test_estimator_checks(estimator, check):
    check(estimator)


def search_pair_exhaustively(pair, folds):
    """Search for one pair with plain binary machines."""
    rows = np.isin(Y, pair)
    position = np.cumsum(rows) - 1
    folds = [tuple(position[part[rows[part]]] for part in fold) for fold in folds]
    x, y = X[rows], Y[rows] == pair[1]
    results = []
    for gamma in GRID["gamma"]:
        for C in GRID["C"]:
            svc = SVC(C=C, gamma=gamma)
            values = cross_val_predict(svc, x, y, cv=folds, method="decision_function")
            results.append((np.mean((values > 0) != y), hinge_loss(y, values), gamma, C))
    return min(results), {result[2:]: result[1] for result in results}


@pytest.mark.parametrize("most_precomputed", [0, 4096])
def test_fit_matches_an_exhaustive_search_per_pair(most_precomputed, monkeypatch):
    monkeypatch.setattr(pairwise_svc, "_MAX_PRECOMPUTED_SAMPLES", most_precomputed)
    choices = PairwiseSVC(GRID, cv=3, n_jobs=2).fit(X, Y).choices_
    folds = list(StratifiedKFold(3).split(X, Y))
    for row, pair in zip(choices.itertuples(), combinations("abcd", 2), strict=True):
        (error, hinge, *_), hinges = search_pair_exhaustively(pair, folds)
        assert (row.first, row.second) == pair
        assert row.cv_accuracy == pytest.approx(1 - error)
        assert hinges[row.gamma, row.C] == pytest.approx(hinge, abs=2e-3)


def test_votes_and_ties_match_one_vs_one():
    points = np.random.default_rng(0).uniform(-12, 12, (500, 2))
    actual = PairwiseSVC({"C": [4], "gamma": [0.5]}).fit(X, Y)
    peer = OneVsOneClassifier(SVC(C=4, gamma=0.5)).fit(X, Y)
    np.testing.assert_allclose(actual.decision_function(points), peer.decision_function(points))


def test_single_feature_is_enough():
    assert PairwiseSVC(GRID).fit(CODES[:, None], Y).score(CODES[:, None], Y) == 1


def test_eight_classes_make_28_machines():
    model = PairwiseSVC({"gamma": ["scale"]}, cv=2).fit(*make_blobs(32, centers=8, random_state=0))
    assert len(model.choices_) == 28
    assert set(model.choices_["C"]) <= set(2.0 ** np.arange(-5, 6))


def test_groups_prevent_leakage_between_folds():
    rng = np.random.default_rng(0)
    groups = np.tile(np.arange(30), 3)
    x, y = rng.normal(size=(30, 4))[groups], groups % 2
    assert PairwiseSVC(GRID).fit(x, y).cv_accuracy_ > 0.95
    assert PairwiseSVC(GRID).fit(x, y, groups=groups).cv_accuracy_ < 0.75
    assert all(set(groups[a]).isdisjoint(groups[b]) for a, b in check_folds(5, y, groups))


@pytest.mark.parametrize(
    ("options", "y", "groups", "message"),
    [
        ({}, ["a"] * 80, None, "only one class, 'a'"),
        ({}, Y[:-1], None, "80 images but 79 labels"),
        ({}, ["a"] * 78 + ["b"] * 2, None, "5 folds.*'b' has 2"),
        ({}, [None, *Y[1:]], None, "labels are missing"),
        ({}, Y, np.arange(80) % 3, "5 folds need 5 groups"),
        ({"cv": 2}, Y, CODES, "at least two of them"),
        ({"cv": KFold(2)}, np.sort(Y), None, "stratified"),
        ({"param_grid": {"kernel": ["poly"]}}, Y, None, "only 'C' and 'gamma'"),
        ({"param_grid": {"C": [0]}}, Y, None, "positive numbers"),
    ],
)
def test_bad_input_is_named(options, y, groups, message):
    with pytest.raises(ValueError, match=message):
        PairwiseSVC(**options).fit(X, y, groups=groups)
