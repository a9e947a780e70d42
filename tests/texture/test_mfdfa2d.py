import pickle

import jax.numpy as jnp
import numpy as np
import pytest
import reference
from cachetools import LRUCache
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline
from sklearn.svm import SVC
from sklearn.utils import estimator_checks

from coalscope import MFDFA2D
from coalscope.datasets import load_texture_patches
from coalscope.texture import extraction

X, X_TEST, Y, Y_TEST = load_texture_patches()
FEW = X[::16]


def make_svm_pipeline():
    return Pipeline([("mf", MFDFA2D()), ("svm", SVC())])


@pytest.fixture(scope="module")
def model():
    return make_svm_pipeline().fit(X, Y)


@pytest.fixture
def empty_feature_cache(monkeypatch):
    monkeypatch.setattr(extraction, "FEATURE_CACHE", LRUCache(1))


def test_pipeline_classifies_real_textures(model):
    assert model.score(X_TEST, Y_TEST) > 0.95


def test_paper_and_hurst_features_are_those_of_the_transcription():
    expected = reference.analyze_image(FEW[0], range(6, 17), np.arange(-5.75, 6, 0.5))
    paper, hurst = (MFDFA2D(name, standardize=False).fit(FEW) for name in ("paper", "hurst"))
    ends = [expected["alpha"].min(), expected["alpha"].max(), expected["f"].max()]
    np.testing.assert_allclose(paper.transform(FEW)[0], ends, atol=1e-5)
    np.testing.assert_allclose(hurst.transform(FEW)[0], expected["h"], atol=1e-5)
    assert list(paper.get_feature_names_out()) == ["alpha_min", "alpha_max", "f_max"]


def test_texture_columns_are_what_their_names_say():
    row = MFDFA2D(standardize=False).set_output(transform="pandas").fit_transform(FEW).iloc[0]

    def compute_log_f(trend, scale, q):
        values = reference.compute_window_fluctuations(
            FEW[0] / 255, scale, trend, 4 if scale > 8 else 1
        )
        return reference.compute_log_mean(values, q)

    expected = {
        "plane_level": compute_log_f("plane", 3, 0),
        "bilinear_slope_s6_8": (compute_log_f("bilinear", 8, 2) - compute_log_f("bilinear", 6, 2))
        / np.log(8 / 6),
        "unsummed_spread_q2_4_s12": np.log(
            compute_log_f("unsummed", 12, 4) - compute_log_f("unsummed", 12, 2)
        ),
        "bilinear_over_unsummed_s4": compute_log_f("bilinear", 4, 2)
        - compute_log_f("unsummed", 4, 2),
    }
    assert dict(row[list(expected)]) == pytest.approx(expected, abs=1e-4)


def test_standardisation_is_fixed_at_fit(model):
    table = model["mf"].transform(X)
    np.testing.assert_allclose(table.mean(axis=0), 0, atol=1e-9)
    np.testing.assert_allclose(table.std(axis=0), 1)


@pytest.mark.usefixtures("empty_feature_cache")
def test_images_features_never_depend_on_its_batch(model):
    images = [*FEW[:3], X[1][:50], np.hstack(X[2:4])]
    alone = np.vstack([model["mf"].transform([image]) for image in images])

    @given(st.lists(st.integers(0, 4), min_size=1, max_size=6))
    def check(order):
        np.testing.assert_array_equal(
            model["mf"].transform([images[k] for k in order]), alone[order]
        )

    check()


def test_padding_to_a_shared_size_changes_nothing():
    images = [X[0][:50], X[40][:, :41], np.hstack(X[70:72]), np.tile(X[5], (1, 20))[:, :1100]]
    table = MFDFA2D("hurst", q=[-4, 4], standardize=False).fit_transform(images)
    expected = [reference.analyze_image(image, range(6, 11), [-4, 4])["h"] for image in images]
    np.testing.assert_allclose(table, expected, atol=1e-5)


def test_transposing_changes_no_feature(model):
    np.testing.assert_allclose(model["mf"].transform(FEW.mT), model["mf"].transform(FEW), atol=1e-3)


@pytest.mark.parametrize(
    "convert",
    [
        lambda images: images.astype(np.uint16) * 257,
        lambda images: images / 255,
        lambda images: jnp.asarray(images / 255),
        lambda images: np.stack([images] * 3, axis=-1),
        lambda images: images[..., None],
    ],
)
def test_features_are_invariant_to_the_input_type(model, convert):
    images = X_TEST[::8]
    features = model["mf"].transform(convert(images))
    np.testing.assert_allclose(features, model["mf"].transform(images), atol=1e-3)
    np.testing.assert_array_equal(model.predict(convert(images)), model.predict(images))


def test_color_channels_describes_each_channel():
    colour, raw = (
        np.stack([X[:3], X[40:43], X[80:83]], axis=-1),
        MFDFA2D("paper", standardize=False),
    )
    channels = clone(raw).set_params(color="channels").fit(colour)
    np.testing.assert_array_equal(channels.transform(colour)[:, 3:6], raw.fit_transform(X[40:43]))
    assert channels.get_feature_names_out()[3] == "c1_alpha_min"
    with pytest.raises(ValueError, match="1 channels"):
        channels.transform(FEW)


def test_paths_are_read_and_named(model, tmp_path):
    for name, pixels in {"good.png": X[0], "black.png": X[0] * 0}.items():
        Image.fromarray(pixels).save(tmp_path / name)
    assert model.predict([tmp_path / "good.png"]) == Y[0]
    with pytest.raises(ValueError, match=r"black\.png: flat"):
        model.predict([tmp_path / "good.png", tmp_path / "black.png"])


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ([X[0], X[0] * 0, X[1]], "image 1: flat"),
        ([X[0] / 255, np.where(X[0] > 99, np.nan, 0.5)], "image 1 contains NaN or infinity"),
        ([np.where(X[0] > 99, np.inf, 0.5)], "image 0 contains NaN or infinity"),
        (np.stack([X[0]] * 3, axis=-1), "Wrap it in a list"),
        (X[0], "Wrap it in a list"),
        (FEW.astype(float), "range .* expects float64 in the range 0 to 1"),
        (FEW.astype(np.uint16), "range .* expects uint16 in the range 0 to 65535"),
        ([X[0][:12]], "image 0 is 12x64, smaller than scale 16"),
        ([], "no images"),
    ],
)
def test_bad_images_are_refused_by_name(model, images, message):
    with pytest.raises(ValueError, match=message):
        model.predict(images)


@pytest.mark.parametrize(
    ("options", "side", "message"),
    [
        ({}, 16, "16x16.*at least 28x28"),
        ({"scales": [6, 65]}, 64, "64x64.*scale 65.*at most 64"),
        ({"scales": [8]}, 64, "two different scales"),
        ({"detrend": "quadratic"}, 64, "trends of its own"),
        ({"features": "all"}, 64, "features must be one of"),
    ],
)
def test_bad_settings_are_refused_at_fit(options, side, message):
    with pytest.raises(ValueError, match=message):
        MFDFA2D(**options).fit(FEW[:, :side, :side])


def test_search_over_the_svm_extracts_each_image_once(monkeypatch):
    described, describe = [], MFDFA2D._compute_batch_features
    monkeypatch.setattr(extraction, "FEATURE_CACHE", LRUCache(1000))
    monkeypatch.setattr(
        MFDFA2D, "_compute_batch_features", lambda *a: described.extend(a[1]) or describe(*a)
    )
    GridSearchCV(make_svm_pipeline(), {"svm__C": [1, 10]}, cv=3).fit(X, Y)
    assert len(described) == len(X)


def test_cache_misses_on_changed_pixels_and_parameters():
    images, raw = FEW.copy(), MFDFA2D("hurst", standardize=False)
    first = raw.fit_transform(images)
    images[0, 5, 5] += 100
    assert (raw.transform(images) != first).any(axis=1).tolist() == [True] + [False] * 5
    assert (raw.set_params(q=raw.q_ + 1).fit_transform(FEW) != first).all()


def test_transformer_pickles_and_runs_in_worker_processes(model):
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(model)).predict(FEW), model.predict(FEW)
    )
    search = GridSearchCV(
        make_svm_pipeline(), {"svm__C": [1, 10]}, cv=2, n_jobs=2, error_score="raise"
    )
    assert search.fit(X, Y).best_score_ > 0.9
    with pytest.raises(NotFittedError):
        clone(model["mf"]).transform(FEW)


@pytest.mark.parametrize(
    "check",
    [
        estimator_checks.check_no_attributes_set_in_init,
        estimator_checks.check_parameters_default_constructible,
        estimator_checks.check_get_params_invariance,
        estimator_checks.check_set_params,
        estimator_checks.check_estimator_cloneable,
        estimator_checks.check_do_not_raise_errors_in_init_or_set_params,
    ],
)
def test_scikit_learns_checks_that_apply_to_images(check):
    check("MFDFA2D", MFDFA2D())
