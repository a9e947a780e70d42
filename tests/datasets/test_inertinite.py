import numpy as np
import pytest
from sklearn.ensemble import ExtraTreesClassifier

from coalscope.datasets.inertinite import make_inertinite


def test_seed_repeats_eight_balanced_classes():
    X, y = make_inertinite(2, size=32, random_state=0)
    assert (X.shape, X.dtype) == ((16, 32, 32), np.uint8)
    assert np.unique_counts(y).counts.tolist() == [2] * 8
    assert len(np.unique(X, axis=0)) == 16
    np.testing.assert_array_equal(X, make_inertinite(2, size=32, random_state=0)[0])
    assert (make_inertinite(2, size=32, random_state=1)[0] != X).any()


def test_classes_can_be_learnt():
    X, y = make_inertinite(10, size=64, random_state=0)
    maps = X, np.hypot(*np.gradient(X.astype(float), axis=(1, 2)))
    features = np.vstack([np.percentile(m, [5, 25, 50, 75, 95], axis=(1, 2)) for m in maps]).T
    forest = ExtraTreesClassifier(30, random_state=0).fit(features[::2], y[::2])
    assert forest.score(features[1::2], y[1::2]) > 0.7


@pytest.mark.parametrize("arguments", [(0, 64), (1, 8)])
def test_impossible_sizes_are_refused(arguments):
    with pytest.raises(ValueError, match="16 or more"):
        make_inertinite(*arguments)
