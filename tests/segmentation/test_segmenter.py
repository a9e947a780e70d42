"""Most tests train a two-layer network of the user's own, which compiles quickly."""

import os
import pickle
import subprocess
import sys

import jax
import numpy as np
import pytest
from flax import nnx
from PIL import Image
from quick_models import SMALL_RUN, create_small_segmenter, create_two_layer_network, make_blobs
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.utils import estimator_checks

from coalscope import CokeNetSegmenter
from coalscope.segmentation import steps
from coalscope.tiling import join_bands


def assert_same_weights(first, second):
    jax.tree.map(np.testing.assert_array_equal, first.weights_, second.weights_)


IMAGE, MASK = make_blobs()


@pytest.fixture(scope="module")
def fitted_model():
    return create_small_segmenter().fit([IMAGE], [MASK])


@pytest.fixture(scope="module")
def cokenet():
    model = CokeNetSegmenter(widths=(16, 16), **{**SMALL_RUN, "max_steps": 100})
    return model.fit([IMAGE], [MASK])


def test_short_fit_predicts_as_well_as_it_validated(cokenet):
    image, mask = make_blobs((350, 525), seed=1)
    assert cokenet.predict([image]).shape == (1, 350, 525)
    assert cokenet.score([image], [mask]) > max(0.95, cokenet.history_["validation_iou"][-1] - 0.02)


def test_tile_offset_changes_few_labels(cokenet):
    image, _ = make_blobs((400, 400), seed=2)
    whole, moved = cokenet.predict([image, image[37:, 64:]])
    assert (whole[37:, 64:] != moved).mean() < 0.005


def test_dark_and_bright_tiles_join_without_seam(cokenet):
    mask = np.repeat([[0, 1]], 256, axis=1).repeat(128, axis=0)
    errors = cokenet.predict([np.uint8(40 + 160 * mask)])[0] != mask
    assert not np.delete(errors, [255, 256], axis=1).any()


def test_flip_average_commutes_with_flips(cokenet):
    model = pickle.loads(pickle.dumps(cokenet)).set_params(flip_average=True)
    image, _ = make_blobs((128, 128))
    upright, flipped = model.predict_proba([image, image[::-1]])
    np.testing.assert_allclose(upright, flipped[::-1], atol=1e-5)


def test_predict_bands_and_tile_function_match_predict_proba(cokenet):
    image, _ = make_blobs((300, 128))
    expected = cokenet.predict_proba([image])[0]
    np.testing.assert_array_equal(join_bands(cokenet.predict_bands(image), 300), expected)
    tile = jax.jit(cokenet.tile_function())(np.float32(image[None, :128, :, None]))
    np.testing.assert_allclose(tile, cokenet.predict_proba([image[:128]]), atol=1e-5)


def test_batch_norm_statistics_match_final_weights():
    model = create_small_segmenter(max_steps=3, augment=False).fit(
        [IMAGE[:32, :32]], [MASK[:32, :32]]
    )
    kernel, variance = (model.weights_[f"layers/0/{name}"] for name in ("kernel", "norm/var"))
    np.testing.assert_allclose(variance, kernel.ravel() ** 2, rtol=1e-3)  # the input's is 1


@pytest.mark.parametrize(
    "values",
    [np.uint8([0, 255]), np.array([False, True]), np.uint8([0, 85, 170, 255]), [0, 1, 3, 5, 7]],
    ids=str,
)
def test_predict_returns_training_label_values(values):
    image, labels = make_blobs(classes=len(values))
    mask = np.asarray(values)[labels]
    model = create_small_segmenter(max_steps=300).fit([image], [mask])
    np.testing.assert_array_equal(model.classes_, values)
    assert model.predict([image]).dtype == mask.dtype
    assert model.score([image], [mask]) > 0.9


def test_strokes_train_and_score_on_labeled_pixels():
    strokes = np.zeros_like(MASK)
    strokes[::20] = MASK[::20] + 1
    model = create_small_segmenter(ignore_label=0).fit([IMAGE], [strokes])
    np.testing.assert_array_equal(model.predict([IMAGE])[0], MASK + 1)
    assert model.score([IMAGE], [strokes]) == 1


def test_fit_accepts_mixed_sizes_down_to_one_pixel():
    sizes = [(96, 96), (1, 1), (5, 40), (3, 2)]
    images, masks = ([array[:h, :w] for h, w in sizes] for array in (IMAGE, MASK))
    model = create_small_segmenter().fit(images, masks)
    assert [mask.shape for mask in model.predict(images)] == sizes
    assert model.score(images, masks) == 1


def test_fit_accepts_five_16_bit_channels():
    image = np.random.default_rng(0).integers(4096, size=(96, 96, 5), dtype=np.uint16)
    image[..., 4] = IMAGE * np.uint16(16)
    assert create_small_segmenter().fit(image[None], MASK[None]).score([image], [MASK]) > 0.99


def test_predict_is_invariant_to_storage_format(fitted_model):
    rgba = np.dstack([IMAGE] * 3 + [np.full_like(IMAGE, 255)])
    expected, *others = fitted_model.predict_proba(
        [IMAGE, IMAGE * np.uint16(257), IMAGE / 255, rgba[..., :3], rgba]
    )
    np.testing.assert_allclose(others, [expected] * 4, atol=1e-5)


def test_color_masks_retain_labels_when_class_is_missing(tmp_path):
    colors = np.uint8([[0, 0, 255], [255, 0, 0]])
    files = {"a": IMAGE, "a_mask": colors[MASK], "red": colors[np.ones_like(MASK)]}
    for name, array in files.items():
        Image.fromarray(array).save(tmp_path / f"{name}.png")
    model = create_small_segmenter().fit([tmp_path / "a.png"], [tmp_path / "a_mask.png"])
    assert model.class_names_ == {0: "#0000ff", 1: "#ff0000"}
    assert model.score([np.full_like(IMAGE, 200)], [tmp_path / "red.png"]) == 1


def test_score_is_one_without_foreground(fitted_model):
    assert fitted_model.score([np.full_like(IMAGE, 40)], [np.zeros_like(MASK)]) == 1


def test_predict_uncertainty_equals_entropy(fitted_model):
    ramp = np.arange(256, dtype=np.uint8).reshape(16, 16)
    p = fitted_model.predict_proba([ramp]).astype(float)
    np.testing.assert_allclose(p.sum(axis=-1), 1, atol=1e-5)
    expected = -(p * np.log2(p + 1e-30)).sum(axis=-1)
    np.testing.assert_allclose(fitted_model.predict_uncertainty([ramp]), expected, atol=1e-5)


def test_random_state_repeats_fit_without_recompiling(fitted_model):
    compiled = steps.get_compiled_steps()._cache_size()
    assert_same_weights(clone(fitted_model).fit([IMAGE], [MASK]), fitted_model)
    assert steps.get_compiled_steps()._cache_size() == compiled
    assert (
        create_small_segmenter(random_state=1).fit([IMAGE], [MASK]).history_["loss"]
        != fitted_model.history_["loss"]
    )


def test_fit_records_history_and_shows_progress(capsys):
    history = create_small_segmenter(verbose=True, n_validations=4).fit([IMAGE], [MASK]).history_
    assert list(history) == ["step", "seconds", "loss", "validation_iou"]
    assert history["step"] == [15, 30, 45, 60] and history["loss"][-1] < history["loss"][0]
    assert "100%" in capsys.readouterr().err
    unvalidated = create_small_segmenter(validation_fraction=0, keep_best=True).fit([IMAGE], [MASK])
    assert np.isnan(unvalidated.history_["validation_iou"]).all()
    assert unvalidated.score([IMAGE], [MASK]) == 1


def test_keep_best_returns_best_validated_weights():
    mask = MASK.copy()
    mask[-10:] = 1 - mask[-10:]  # the strip agrees with the first fit, which the second undoes
    model = create_small_segmenter().fit([IMAGE], [1 - MASK])
    model.set_params(warm_start=True, keep_best=True, n_validations=60)
    scores = model.fit([IMAGE], [mask]).history_["validation_iou"]
    assert model.score([IMAGE[-10:]], [mask[-10:]]) == pytest.approx(max(scores))
    assert max(scores) > scores[-1]


def test_paper_recipe_counts_epochs_over_training_split():
    model = CokeNetSegmenter.paper().set_params(network=create_two_layer_network, epochs=3)
    images, masks = zip(*[make_blobs((32, 32), seed=seed) for seed in range(20)], strict=True)
    assert model.fit(images, masks).n_steps_ == 3 * 14 // 2


def test_warm_start_continues_from_fitted_model(fitted_model):
    model = create_small_segmenter().fit([IMAGE], [MASK]).set_params(warm_start=True, max_steps=1)
    model.set_params(learning_rate=1e-6).fit([IMAGE // 2 + 60], [MASK])
    assert model.preprocessing_ == fitted_model.preprocessing_
    kernels = [estimator.weights_["layers/1/kernel"] for estimator in (model, fitted_model)]
    np.testing.assert_allclose(*kernels, atol=1e-5)
    with pytest.raises(ValueError, match="another network"):
        model.set_params(network="unet", widths=(2, 2)).fit([IMAGE], [MASK])


def test_checkpoint_of_other_run_is_rejected_and_preserved(tmp_path):
    model = create_small_segmenter(checkpoint=tmp_path / "run").fit([IMAGE], [MASK])
    with pytest.raises(ValueError, match="other images"):
        model.fit([IMAGE], [1 - MASK])
    model.checkpoint.write_text("notes")
    with pytest.raises(ValueError, match="not a whole checkpoint"):
        model.fit([IMAGE], [MASK])
    assert model.checkpoint.read_text() == "notes"


def test_divergence_raises_and_leaves_estimator_unfitted():
    model = create_small_segmenter(learning_rate=1e30)
    with pytest.raises(FloatingPointError, match="learning_rate"):
        model.fit([IMAGE], [MASK])
    with pytest.raises(NotFittedError):
        model.predict([IMAGE])


def test_mixed_precision_trains_float32_weights(fitted_model):
    model = create_small_segmenter(mixed_precision=True).fit([IMAGE], [MASK])
    assert model.score([IMAGE], [MASK]) == 1
    assert model.history_["loss"] != fitted_model.history_["loss"]
    assert {(type(w), w.dtype.name) for w in model.weights_.values()} == {(np.ndarray, "float32")}


def test_module_instance_trains_without_being_modified():
    rngs = nnx.Rngs(0)
    module = nnx.Sequential(nnx.Linear(1, 2, rngs=rngs), nnx.Dropout(0.1, rngs=rngs))
    before = np.array(module.layers[0].kernel[...])
    model = (
        clone(create_small_segmenter(network=module))
        .set_params(network=module)
        .fit([IMAGE], [MASK])
    )
    assert pickle.loads(pickle.dumps(model)).score([IMAGE], [MASK]) == 1
    np.testing.assert_array_equal(module.layers[0].kernel[...], before)
    with pytest.raises(ValueError, match="3 classes"):
        model.fit(*[[array] for array in make_blobs(classes=3)])


def test_grid_search_runs_in_two_processes():
    def create_linear(channels, outputs, *, rngs):
        return nnx.Linear(channels, outputs, kernel_init=nnx.initializers.zeros, rngs=rngs)

    search = GridSearchCV(
        create_small_segmenter(network=create_linear),
        {"max_steps": [20]},
        cv=2,
        n_jobs=2,
        refit=False,
    )
    assert search.fit([IMAGE, IMAGE.T], [MASK, MASK.T]).best_score_ == 1


def test_two_devices_train_same_model(fitted_model, tmp_path):
    script = """
import pathlib, pickle, runpy, sys, numpy as np
from coalscope.inference.devices import get_shardings
sys.path.append(str(pathlib.Path(sys.argv[1]).parents[1]))
test_module = runpy.run_path(sys.argv[1])
assert len(get_shardings(2)[1].device_set) == 2
model = pickle.loads(sys.stdin.buffer.read()).fit([test_module["IMAGE"]], [test_module["MASK"]])
result = model.weights_, model.predict_proba([np.tile(test_module["IMAGE"], (1, 3))])
open(sys.argv[2], "wb").write(pickle.dumps(result))
"""
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    command = [sys.executable, "-c", script, __file__, tmp_path / "result"]
    subprocess.run(
        command, env=environment, input=pickle.dumps(create_small_segmenter()), check=True
    )
    weights, probabilities = pickle.loads((tmp_path / "result").read_bytes())
    assert all(type(array) is np.ndarray for array in weights.values())
    expected = fitted_model.predict_proba([np.tile(IMAGE, (1, 3))])
    np.testing.assert_allclose(probabilities, expected, atol=1e-2)


@pytest.mark.parametrize(
    "check",
    [
        "no_attributes_set_in_init",
        "parameters_default_constructible",
        "get_params_invariance",
        "set_params",
    ],
)
def test_estimator_follows_scikit_learn_conventions(check):
    getattr(estimator_checks, f"check_{check}")("CokeNetSegmenter", CokeNetSegmenter())


@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        (np.dstack([IMAGE] * 3), [MASK], "Wrap it in a list"),
        ([IMAGE], MASK, "collection of masks"),
        ([IMAGE], [MASK, MASK], "1 images but 2 masks"),
        ([IMAGE], [MASK[1:]], r"image 0 measures \(95, 96\)"),
        ([IMAGE], [np.dstack([MASK] * 3)], "read_masks"),
        ([IMAGE], [MASK * 0], "two classes"),
        ([IMAGE], [np.where(MASK, 1, np.nan)], "NaN"),
        ([IMAGE], [np.arange(96 * 96).reshape(96, 96)], "limit is 255"),
        ([IMAGE, np.dstack([IMAGE, IMAGE.T, IMAGE])], [MASK, MASK], "image 0 has 1 channel"),
    ],
)
def test_fit_rejects_invalid_data(X, y, message):
    with pytest.raises(ValueError, match=message):
        create_small_segmenter().fit(X, y)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("network", "resnet"),
        ("max_time", 0),
        ("batch_size", 2.5),
        ("crop_size", 100),
        ("validation_fraction", 1),
        ("focal_alpha", (1, 2, 3)),
        ("loss", "hinge"),
    ],
)
def test_fit_rejects_invalid_parameter(name, value):
    with pytest.raises(ValueError, match=name):
        create_small_segmenter(**{name: value}).fit([IMAGE], [MASK])


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (np.where(MASK, 0.5, np.nan), "NaN"),
        (np.dstack([IMAGE, IMAGE.T, IMAGE]), "3 channel"),
    ],
)
def test_predict_rejects_incompatible_image(fitted_model, image, message):
    with pytest.raises(ValueError, match=message):
        fitted_model.predict([image])


def test_dark_band_does_not_change_inferred_bit_depth(fitted_model):
    image = np.tile(IMAGE * np.uint16(257), (4, 1))
    image[:200] = 9
    np.testing.assert_array_equal(fitted_model.predict([image])[0, -96:], MASK)
