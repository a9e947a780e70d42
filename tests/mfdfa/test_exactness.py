"""`spectrum` against the literal float64 transcription."""

import numpy as np
import pytest
import reference
from scipy import ndimage

from coalscope.datasets import make_cascade
from coalscope.mfdfa import spectrum

Q = [-6, -2, -1e-3, -1e-9, 0, 1e-6, 0.006, 0.25, 2, 6]


def make_terrain(shape, seed=0):
    """Values in 0-1, with strong contrast at large scales and faint noise at small ones."""
    rng = np.random.default_rng(seed)
    coarse = ndimage.zoom(rng.random((9, 9)), np.divide(shape, 9), order=1)
    return 0.97 * coarse + 0.03 * rng.random(shape)


def convert_dtype(image, kind):
    return {
        "uint8": lambda: (image * 255).astype(np.uint8),
        "uint16": lambda: (image * 65535).astype(np.uint16),
        "offset": lambda: (60_000 + image * 200).astype(np.uint16),
        "float32": lambda: image.astype(np.float32),
        "float64": lambda: 1e6 + image,
    }[kind]()


def assert_exact(image, scales, detrend="plane", q=Q, **options):
    result = spectrum(image, scales, q, detrend, **options)
    for name, expected in reference.analyze_image(image, scales, q, detrend, **options).items():
        np.testing.assert_allclose(getattr(result, name), expected, atol=1e-4, rtol=0, err_msg=name)
    return result


@pytest.mark.parametrize("detrend", ["plane", "bilinear", "quadratic"])
@pytest.mark.parametrize("kind", ["uint8", "uint16", "offset", "float32"])
def test_every_trend_and_bit_depth(detrend, kind):
    assert_exact(convert_dtype(make_terrain((227, 190)), kind), range(6, 48), detrend)


@pytest.mark.parametrize("detrend", ["unsummed", "unsummed_bilinear"])
def test_unsummed_trends(detrend):
    assert_exact(convert_dtype(make_terrain((32, 32)), "uint8"), [3, 4, 8, 32], detrend)


def test_spectrum_preserves_float64_input():
    assert_exact(convert_dtype(make_terrain((32, 32)), "float64"), [6, 7, 8], "quadratic")


def test_one_corner():
    assert_exact(convert_dtype(make_terrain((45, 70)), "uint8"), [4, 7, 11], corners=1)


@pytest.mark.parametrize(("kind", "detrend"), [("offset", "quadratic"), ("float32", "bilinear")])
def test_largest_images(kind, detrend):
    image = convert_dtype(make_terrain((4096, 4096)), kind)
    assert_exact(image, [6, 100, 1023], detrend, q=[-6, 0, 6])


def test_hundreds_of_thousands_of_windows_in_one_tile():
    assert_exact(
        convert_dtype(make_terrain((1000, 900)), "uint8"), [3, 4, 50, 200], "bilinear", q=[-2, 2]
    )


def test_full_contrast_does_not_overflow_at_the_edge_of_the_int64_route():
    image = np.random.default_rng(0).integers(0, 2, (130, 130), dtype=np.uint16)
    image[:45, :45] += 65534
    assert_exact(image, [32, 64], "quadratic")


def test_six_decades_of_brightness():
    assert_exact(make_cascade(10, random_state=0), [6, 20, 64, 256], "bilinear")


@pytest.mark.parametrize("detrend", ["plane", "bilinear", "quadratic"])
@pytest.mark.parametrize("kind", ["uint8", "float32"])
def test_flat_windows_are_left_out_and_counted(detrend, kind):
    image = np.random.default_rng(0).random((227, 190))
    image[60:72, 60:72], image[100:150, 20:80] = 0, 1
    assert assert_exact(convert_dtype(image, kind), range(6, 48), detrend).flat_windows > 0


def test_mask_excludes_outside_pixels():
    image, mask = make_terrain((90, 80)), np.ones((90, 80), bool)
    mask[70:, 30:], mask[5, 5] = False, False
    result = assert_exact(image, [4, 9, 20], mask=mask)
    spoilt = spectrum(np.where(mask, image, np.nan), [4, 9, 20], Q, mask=mask)
    np.testing.assert_array_equal(spoilt.h, result.h)


def test_fit_skips_a_scale_without_windows():
    image, mask = make_terrain((90, 80)), np.zeros((90, 80), bool)
    mask[:19] = True
    result = spectrum(image, [4, 9, 20], Q, mask=mask)
    assert np.isnan(result.log_fluctuations[2]).all()
    expected = reference.analyze_image(image, [4, 9], Q, mask=mask)["h"]
    np.testing.assert_allclose(result.h, expected, atol=1e-4)
