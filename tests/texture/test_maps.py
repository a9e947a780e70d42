import numpy as np
import pytest
import reference
from skimage import data
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.svm import SVC

from coalscope import GLCM, MFDFA2D, MaceralClassifier, Micrograph
from coalscope.datasets import load_texture_patches
from coalscope.texture import PatchFeatures, class_map, feature_map, maps

X, _, Y, _ = load_texture_patches()
# Brick, grass, and a black square as large as a window.
FIELD = np.hstack([data.brick()[:96, 300:492], data.grass()[:96, 300:492]])
FIELD[32:, -64:] = 0
MICROGRAPH = Micrograph(FIELD)  # in a plain array, the square would be masked as a stitcher's fill


def extract_windows(image, rows, columns):
    return [image[16 * i : 16 * i + 64, 16 * j : 16 * j + 64] for i in rows for j in columns]


@pytest.mark.parametrize(("transformer", "exact"), [(MFDFA2D(), True), (GLCM(levels=64), False)])
def test_window_by_window_maps_equal_transform(transformer, exact):
    actual = feature_map(transformer.fit(X), MICROGRAPH, 64, exact=exact)
    assert actual.shape[:2] == (3, 21)
    windows = [Micrograph(window) for window in extract_windows(FIELD, [1], range(21))]
    np.testing.assert_array_equal(actual[1], transformer.transform(windows))
    assert np.argwhere(np.isnan(actual).any(axis=2)).tolist() == [[2, 20]]


def test_shared_work_is_exact_where_the_scales_divide_the_stride(monkeypatch):
    monkeypatch.setattr(maps, "_BLOCK_WINDOWS", 8)
    hurst = MFDFA2D("hurst", scales=[4, 8, 16], q=[-3, 0, 3], standardize=False).fit(X)
    expected = [
        reference.analyze_image(w, [4, 8, 16], [-3, 0, 3])["h"]
        for w in extract_windows(FIELD, [1], range(21))
    ]
    np.testing.assert_allclose(feature_map(hurst, MICROGRAPH, 64)[1], expected, atol=1e-5)


@pytest.mark.parametrize("features", [PatchFeatures(), GLCM()])
def test_shared_work_differs_from_transform_by_less_than_patches_do(features):
    actual = feature_map(features.fit(X), MICROGRAPH, 64)[0, :16]
    assert (
        np.median(np.abs(actual - features.transform(extract_windows(FIELD, [0], range(16)))))
        < 0.15
    )


def compute_spread(images):
    return np.std(np.diff(images.astype(float)), axis=(1, 2))[:, None]


@pytest.mark.parametrize(
    "classifier",
    [
        MaceralClassifier(),
        make_pipeline(MFDFA2D(), SVC()),
        make_pipeline(FunctionTransformer(compute_spread), SVC()),
    ],
)
def test_classes_are_mapped_and_a_flat_window_is_unclassified(classifier):
    labels = class_map(classifier.fit(X[:64], Y[:64]), MICROGRAPH, 64)
    assert (labels[:, :9] == "brick").all()
    assert (labels[:, 12:17] == "grass").all()
    assert np.argwhere(labels.mask).tolist() == [[2, 20]]


@pytest.mark.parametrize(
    ("window", "stride", "message"),
    [
        (128, None, "smaller than the window"),
        (12, None, "smaller than scale 16"),
        (64, 0, "stride"),
    ],
)
def test_errors_name_the_cause(window, stride, message):
    with pytest.raises(ValueError, match=message):
        feature_map(MFDFA2D().fit(X), MICROGRAPH, window, stride)
