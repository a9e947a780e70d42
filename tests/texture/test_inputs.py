"""What all the texture estimators do with files, bit depths, gaps and scikit-learn's settings."""

import numpy as np
import pytest
from PIL import Image
from sklearn import config_context
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline, make_union
from sklearn.svm import SVC

from coalscope import GLCM, MFDFA2D, MaceralClassifier, Micrograph, PairwiseSVC, io
from coalscope.data.intensity import infer_white_level
from coalscope.datasets import load_texture_patches
from coalscope.io import dataset
from coalscope.texture import (
    PatchFeatures,
    class_map,
    degradations,
    extraction,
    feature_map,
)
from coalscope.texture.maps import patch_size

X, _, Y, _ = load_texture_patches()
X, Y = X[:64:6], Y[:64:6]
TWELVE_BITS = np.rint(X * (4095 / 255)).astype(np.uint16)


@pytest.mark.parametrize("in_memory", [1, 2**20])
@pytest.mark.parametrize("model", [MFDFA2D(), GLCM(), MaceralClassifier(["defocus"], cv=2)])
def test_fit_decodes_each_file_once(model, in_memory, tmp_path, monkeypatch):
    paths = [tmp_path / f"{index}.png" for index in range(len(X))]
    for path, pixels in zip(paths, X, strict=True):
        Image.fromarray(pixels).save(path)
    opened, open_image = [], io.open_image
    monkeypatch.setattr(io, "open_image", lambda x, **_: opened.append(x) or open_image(x))
    monkeypatch.setattr(dataset, "CACHE_MEMORY_BYTES", in_memory)
    extraction.FEATURE_CACHE.clear()
    fitted = clone(model).fit(paths, Y), clone(model).fit(X, Y)
    assert sorted(opened) == sorted(paths)
    clone(model).fit(paths[::-1], Y[::-1])
    assert isinstance(model, MaceralClassifier) or len(opened) == len(paths)
    answers = (getattr(item, "predict_proba", None) or item.transform for item in fitted)
    np.testing.assert_array_equal(*(answer(X) for answer in answers))


@pytest.mark.parametrize(
    ("image", "white"),
    [
        (np.uint8([[3]]), 255),
        (np.uint16([[1000]]), 1023),
        (np.uint16([[4095]]), 4095),
        (np.uint16([[4096]]), 16383),
        (np.uint16([[40000]]), 65535),
        (np.float32([[1.2]]), 1),
        (np.float32([[260]]), 255),
        (np.int32([[3000]]), 4095),
        (Micrograph(np.uint16([[9]]), white=4095), 4095),
    ],
)
def test_white_is_stated_or_recognised(image, white):
    assert infer_white_level([image]) == white


def test_model_of_twelve_bits_reads_eight_and_a_stated_white():
    model = MFDFA2D(standardize=False).fit(TWELVE_BITS)
    expected = model.transform(X)
    np.testing.assert_allclose(model.transform(TWELVE_BITS)[:, 0], expected[:, 0], atol=1e-3)
    stated = [Micrograph(image * np.uint16(4), white=1020) for image in X]
    np.testing.assert_allclose(model.transform(stated), expected, atol=1e-4)


def test_degraded_copies_are_scaled_to_twelve_bit_data(monkeypatch):
    whites, noise = [], degradations.add_gaussian_noise

    def record_white_level(image, rng):
        whites.append(infer_white_level([image]))
        return noise(image, rng)

    monkeypatch.setattr(degradations, "DEGRADATIONS", {"gaussian_noise": record_white_level})
    one_dark = np.concatenate([TWELVE_BITS[:-1], TWELVE_BITS[-1:] // 8])
    MaceralClassifier(["gaussian_noise"], cv=2).fit(one_dark, Y)
    assert whites == [4095] * len(X)
    assert degradations.add_salt_and_pepper(TWELVE_BITS[0], np.random.default_rng(0)).max() == 4095


DEPTHS = {
    "8": X,
    "12": TWELVE_BITS,
    "14": TWELVE_BITS * 4,
    "16": TWELVE_BITS * 16,
    "full 16": TWELVE_BITS * 16 + np.random.default_rng(0).integers(16, size=X.shape, dtype="u2"),
    "0-1": X / 255,
    "0-255": X / 1,
    "0-4095": TWELVE_BITS / 1,
}


@pytest.mark.parametrize("fitted_on", DEPTHS)
def test_no_change_of_bit_depth_passes_silently(fitted_on):
    glcm = GLCM(standardize=False).fit(DEPTHS[fitted_on])
    expected, passed = glcm.transform(DEPTHS[fitted_on]), []
    for name, images in DEPTHS.items():
        try:
            actual = glcm.transform(images)
        except ValueError as error:
            assert "bit depth" in str(error)
        else:
            np.testing.assert_allclose(actual, expected, atol=0.06, err_msg=name)
            passed.append(name)
    assert {fitted_on, "8"} <= set(passed)


def test_dark_patch_is_not_taken_for_another_bit_depth():
    for images in DEPTHS.values():
        dark = images[:1] // 8 if images.dtype.kind == "u" else images[:1] / 8
        GLCM().fit([*images, *dark]).transform(dark)
        GLCM().fit(images).transform([*dark, *images])


@pytest.mark.parametrize("transformer", [MFDFA2D(), GLCM(), PatchFeatures()])
def test_pixels_with_no_data_count_in_no_feature(transformer):
    field, has_data = np.hstack(X[:2]), np.tile(np.arange(128) < 100, (64, 1))
    images = [Micrograph(np.where(has_data, field, fill), has_data=has_data) for fill in (0, 255)]
    black, white = (feature_map(transformer.fit(X), image, 64) for image in images)
    np.testing.assert_array_equal(black, white)
    assert np.isnan(black[0, :, 0]).tolist() == [False] * 3 + [True] * 2
    with pytest.raises(ValueError, match="image 1 has pixels that hold no data"):
        transformer.transform([X[0], images[0]])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "model",
    [
        MaceralClassifier(["defocus"], cv=2),
        make_pipeline(GLCM(), PairwiseSVC({"C": [1], "gamma": [0.1]}, cv=2)),
        make_pipeline(make_union(MFDFA2D(), PatchFeatures()), SVC()),
    ],
)
def test_tables_may_be_pandas(model):
    expected = clone(model).fit(X, Y).predict(X)
    with config_context(transform_output="pandas"):
        np.testing.assert_array_equal(model.fit(X, Y).predict(X), expected)
        assert class_map(model, X[0], 64).item() == expected[0]


def test_size_of_the_training_patches_is_kept():
    images = [*X[:-1, :, :60], X[-1]]
    search = GridSearchCV(make_pipeline(GLCM(), SVC()), {"svc__C": [1]}, cv=2)
    assert patch_size(search) is None
    assert patch_size(search.fit(images, Y)) == 60
    assert MaceralClassifier(cv=2, n_jobs=1).fit(X, Y).patch_size_ == (64, 64)
