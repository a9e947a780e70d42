import numpy as np
import pytest
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from coalscope import GLCM
from coalscope.texture.robustness import DEGRADATIONS, accuracy_under_degradation, feature_stability

GREY = np.full((200, 200), 0.5)
LEVELS = np.array([0.1, 0.2, 0.6])[:, None, None] * np.ones((8, 8))
BRIGHTEN = {"brighten": lambda image, rng: image + 0.1}
MEAN = FunctionTransformer(lambda X: np.mean(X, axis=(1, 2))[:, None])


def apply_degradation(name, image):
    return DEGRADATIONS[name](image, np.random.default_rng(0))


@pytest.mark.parametrize("name", DEGRADATIONS)
@pytest.mark.parametrize("channels", [(), (3,)])
def test_every_bit_depth_is_degraded_alike(name, channels):
    image = np.random.default_rng(1).integers(0, 256, (20, 30, *channels), dtype=np.uint8)
    expected = apply_degradation(name, image / 255)
    assert np.abs(expected - image / 255).max() > 0.1
    for copy, white in [(image, 255), (image * np.uint16(257), 65535), (np.float32(image), 255)]:
        before = copy.copy()
        degraded = apply_degradation(name, copy)
        assert (degraded.shape, degraded.dtype) == (copy.shape, copy.dtype)
        np.testing.assert_allclose(degraded / white, expected, atol=0.51 / 255)
        np.testing.assert_array_equal(copy, before)


def test_noise_has_the_papers_strength():
    quartiles = np.percentile(apply_degradation("gaussian_noise", GREY), [25, 75])
    assert (np.diff(quartiles) / 1.349) ** 2 == pytest.approx(0.05, rel=0.04)
    assert (apply_degradation("speckle", GREY) / GREY).var() == pytest.approx(0.05, rel=0.03)
    shares = np.unique_counts(apply_degradation("salt_and_pepper", GREY)).counts / GREY.size
    np.testing.assert_allclose(shares, [0.01, 0.98, 0.01], atol=0.002)


@pytest.mark.parametrize(
    ("name", "variances"), [("motion_blur", [0, 9**2 / 12]), ("defocus", [5**2 / 4] * 2)]
)
def test_blurs_spread_a_point_over_a_line_and_a_disc(name, variances):
    point = np.pad([[1.0]], 10)
    spread = apply_degradation(name, point).ravel()
    covariance = np.cov(np.indices(point.shape).reshape(2, -1), aweights=spread, ddof=0)
    assert spread.sum() == pytest.approx(1)
    np.testing.assert_allclose(np.linalg.eigvalsh(covariance), variances, atol=0.25)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (1 + 1 / 2 + 1 / 6) / 3),
        ({"summary": "max"}, 1),
        ({"summary": "median"}, 1 / 2),
        ({"relative_to": "spread"}, 0.1 / LEVELS.std()),
    ],
)
def test_errors_are_those_of_the_unscaled_feature(options, expected):
    scaled = make_pipeline(MEAN, StandardScaler())
    errors = feature_stability(scaled, LEVELS, degradations=BRIGHTEN, **options)
    assert errors["brighten"].item() == pytest.approx(expected)
    assert isinstance(scaled[-1], StandardScaler)


def test_feature_stability_disables_standardization():
    X = np.random.default_rng(0).integers(0, 256, (70, 12, 12), dtype=np.uint8)
    errors = feature_stability(GLCM(standardize=True), X)
    assert errors.equals(feature_stability(make_pipeline(GLCM(standardize=False)), list(X)))
    assert errors.index.tolist() == ["asm", "entropy", "inertia", "correlation"]
    assert errors.columns.tolist() == list(DEGRADATIONS)


def test_accuracy_falls_when_a_degradation_crosses_classes():
    y = ["dark", "dim", "bright"]
    model = make_pipeline(MEAN, KNeighborsClassifier(1)).fit(LEVELS, y)
    accuracy = accuracy_under_degradation(model, LEVELS, y, degradations=BRIGHTEN)
    assert accuracy.to_dict() == pytest.approx({"clean": 1, "brighten": 2 / 3})
