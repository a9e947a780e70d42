import pickle

import numpy as np
import pytest
from scipy import ndimage
from skimage.feature import graycomatrix, graycoprops
from sklearn.base import clone

from coalscope import GLCM

NOISE = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(3, 31, 44)), (0, 1, 2))
X = (255 * (NOISE - NOISE.min()) / np.ptp(NOISE)).astype(np.uint8)


def compute_raw_features(images, **options):
    return GLCM(standardize=False, **options).fit_transform(images)


@pytest.mark.parametrize(("levels", "distance"), [(16, 1), (256, 1), (8, 2), (32, 5)])
def test_features_match_scikit_image(levels, distance):
    angles = np.arange(4) * np.pi / 4
    p = graycomatrix(X[0] // (256 // levels), [distance], angles, levels, True, True)
    expected = [
        graycoprops(p, name).mean() for name in ("ASM", "entropy", "contrast", "correlation")
    ]
    np.testing.assert_allclose(
        compute_raw_features(X, levels=levels, distance=distance)[0], expected
    )
    paper = compute_raw_features(X, levels=levels, distance=distance, correlation="paper")[0, 3]
    assert paper == pytest.approx(
        np.mean(graycoprops(p, "correlation") / graycoprops(p, "variance"))
    )


@pytest.mark.parametrize("levels", [15, 16, 255])
def test_glcm_is_invariant_to_bit_depth_color_and_orientation(levels):
    glcm = GLCM(levels).fit(X)
    copies = [X * np.uint16(257), X / 255, np.float32(X / 255), np.stack([X] * 3, axis=-1)]
    for copy in [*copies, X[:, ::-1], np.rot90(X, axes=(1, 2))]:
        np.testing.assert_allclose(glcm.transform(copy), glcm.transform(X), atol=1e-9)


def test_12_bit_and_signed_data_keep_their_texture():
    np.testing.assert_allclose(compute_raw_features(X * np.uint16(16)), compute_raw_features(X))
    np.testing.assert_allclose(compute_raw_features(X / 127.5 - 1), compute_raw_features(X))


def test_flat_image_is_finite():
    assert compute_raw_features(np.zeros((1, 8, 8), np.uint8)).tolist() == [[1, 0, 0, 1]]


def test_glcm_follows_the_transformer_contract():
    glcm = GLCM()
    table = glcm.fit_transform(X)
    np.testing.assert_allclose(table.std(axis=0), 1)
    np.testing.assert_array_equal(clone(glcm).fit(list(X)).transform(X[1:]), table[1:])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(glcm)).transform(X), table)


def test_glcm_describes_each_channel():
    np.testing.assert_allclose(
        compute_raw_features([np.dstack(X)], color="channels")[0], compute_raw_features(X).ravel()
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"levels": 257}, "levels"),
        ({"distance": 0}, "distance"),
        ({"distance": 31}, r"image 0 has shape \(31, 44\).*32 pixels"),
        ({"correlation": "spearman"}, "'pearson', 'paper'"),
    ],
)
def test_bad_parameters_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        GLCM(**options).fit(X)
