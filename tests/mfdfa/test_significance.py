import numpy as np
import pytest

from coalscope.datasets import make_cascade
from coalscope.mfdfa import spectrum, surrogate_test, width_interval

SCALES, Q = [4, 8, 16], [-3, 0, 3]


def make_cascades(count, rng):
    """A stationary multifractal: independent cascades, side by side."""
    return np.block(
        [[make_cascade(4, random_state=rng) for _ in range(count)] for _ in range(count)]
    )


def test_surrogate_test_detects_a_cascade_at_its_nominal_error_rate():
    rng = np.random.default_rng(0)
    cascade = make_cascade(7, random_state=rng)
    assert surrogate_test(cascade, SCALES, Q, n_surrogates=19).p_value == 0.05
    shuffled = (rng.permutation(cascade.ravel()).reshape(128, 128) for _ in range(20))
    p = [
        surrogate_test(image, SCALES, Q, n_surrogates=9, random_state=rng).p_value
        for image in shuffled
    ]
    assert 0.35 < np.mean(p) < 0.75


def test_interval_covers_the_mean_width_of_such_fields():
    rng = np.random.default_rng(0)
    intervals = [
        width_interval(make_cascades(8, rng), SCALES, Q, random_state=rng) for _ in range(100)
    ]
    width, low, high = np.transpose(intervals)
    assert np.mean((low <= width.mean()) & (width.mean() <= high)) >= 0.93
    assert np.median(high - width) < 3.5 * width.std()  # and not by being wide


def test_interval_covers_where_blocks_are_few_and_one_window_decides():
    images = np.random.default_rng(0).random((100, 128, 128))
    intervals = [width_interval(item, [4, 8, 16, 32], [-5, 0, 5], "bilinear") for item in images]
    width, low, high = np.transpose(intervals)
    assert np.mean((low <= width.mean()) & (width.mean() <= high)) >= 0.93


def test_significance_functions_respect_a_mask():
    image, mask = make_cascade(7, random_state=0), np.ones((128, 128), bool)
    mask[100:] = False
    spoilt = np.where(mask, image, 5.0)
    width = np.ptp(np.asarray(spectrum(image, SCALES, Q, mask=mask).alpha))
    test = surrogate_test(spoilt, SCALES, Q, mask=mask, n_surrogates=3)
    assert test.width == pytest.approx(width)
    assert (
        test.surrogate_widths.max()
        < 2 * surrogate_test(image, SCALES, Q, n_surrogates=3).surrogate_widths.max()
    )
    assert width_interval(spoilt, SCALES, Q, mask=mask) == width_interval(
        image, SCALES, Q, mask=mask
    )


def test_too_few_blocks_and_flat_images_are_refused():
    with pytest.raises(ValueError, match="4 blocks"):
        width_interval(make_cascade(5, random_state=0), SCALES, Q)
    with pytest.raises(ValueError, match="flat"):
        surrogate_test(np.zeros((128, 128)), SCALES, Q)
