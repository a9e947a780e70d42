import pickle
from copy import deepcopy

import numpy as np
import pytest
from scipy import ndimage
from skimage import data
from skimage.feature import local_binary_pattern
from sklearn.base import clone
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import StratifiedKFold

import coalscope
from coalscope import MaceralClassifier, Micrograph
from coalscope.datasets import load_texture_patches
from coalscope.texture import PatchFeatures, class_map
from coalscope.texture.kernel_classifier import KernelClassifier
from coalscope.texture.robustness import DEGRADATIONS

X, X_TEST, Y, Y_TEST = load_texture_patches()


@pytest.fixture(scope="module")
def model():
    return MaceralClassifier().fit(X, Y)


def test_predict_classifies_real_textures(model):
    assert model.score(X_TEST, Y_TEST) > 0.97
    np.testing.assert_allclose(model.predict_proba(X_TEST).sum(axis=1), 1)


def test_predict_is_invariant_to_flips_rotations_and_bit_depth(model):
    patch = X_TEST[40]
    copies = [np.rot90(side, turns) for side in (patch, patch.T) for turns in range(4)]
    table = model.pipeline_[0].transform([*copies, patch.astype(np.uint16) * 257])
    np.testing.assert_allclose(table, np.broadcast_to(table[0], table.shape), atol=1e-4)


@pytest.mark.filterwarnings("ignore:Applying `local_binary_pattern`")
def test_pattern_fractions_and_moments_match_peers():
    image = np.repeat(np.random.default_rng(0).permutation(64)[None] * 4, 64, axis=0)
    features = PatchFeatures(standardize=False).set_output(transform="pandas")
    row = features.fit_transform([image.astype(np.uint8), X[0]]).iloc[0]
    # Along stripes, scikit-image's circle and a square ring see the same signs. It counts ties
    # as set, so it is given the negative.
    codes = local_binary_pattern(-np.pad(image, 1, "reflect"), 8, 1, "uniform")[1:-1, 1:-1]
    assert row["pattern3_r1"] ** 2 == pytest.approx(np.mean(codes == 5))
    assert row["brightness_mean"] == pytest.approx(image.mean() / 255)
    assert row["brightness_spread"] == pytest.approx(np.log(image.std() / 255), abs=1e-4)
    assert row["one_direction_r1"] == pytest.approx(1, abs=1e-4)


def test_fit_separates_classes_by_color_alone():
    tints = np.array([[1, 0.95, 0.95], [0.95, 0.975, 0.95]])
    labels = np.arange(len(X)) % 2
    train, test = ((x[..., None] * tints[labels, None, None] / 255) for x in (X, X_TEST))
    model = MaceralClassifier().fit(train, labels)
    assert model.score(test, labels) > 0.97
    with pytest.raises(ValueError, match="image 0 is grey"):
        model.predict(X_TEST[:1])


def test_degraded_copies_improve_accuracy_under_noise():
    rng = np.random.default_rng(1)
    noisy = [DEGRADATIONS["speckle"](image, rng) for image in X_TEST]
    plain = MaceralClassifier(degradations=False).fit(X, Y)
    hardened = MaceralClassifier(degradations=["speckle"]).fit(X, Y)
    assert hardened.score(noisy, Y_TEST) > max(0.9, plain.score(noisy, Y_TEST) + 0.2)


def to_uint8(values):
    return np.rint(values).clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize(
    "change",
    [
        lambda images: ndimage.gaussian_filter(images / 1, (0, 1, 1)),
        lambda images: np.random.default_rng(0).normal(images, 10),
        lambda images: 0.6 * images,
        lambda images: 255 * (images / 255) ** 1.4,
    ],
)
def test_accuracy_and_calibration_survive_blur_noise_and_light(model, change):
    probabilities = model.predict_proba(to_uint8(change(X_TEST[::2])))
    accuracy = np.mean(model.classes_[probabilities.argmax(axis=1)] == Y_TEST[::2])
    assert accuracy > 0.95
    assert probabilities.max(axis=1).mean() == pytest.approx(accuracy, abs=0.08)


def make_phase_patches(levels, seed):
    """Patches of one texture, which only brightness tells apart."""
    noise = np.random.default_rng(seed).normal(size=(len(levels), 64, 64))
    grain = ndimage.gaussian_filter(noise, (0, 2, 2))
    return to_uint8(np.reshape(levels, (-1, 1, 1)) * (1 + 0.3 * grain + 0.01 * noise))


LEVELS = np.tile([50, 90, 130, 200], 6)


@pytest.fixture(scope="module")
def brightness_classifier():
    return MaceralClassifier().fit(make_phase_patches(LEVELS, 0), LEVELS)


def test_predict_corrects_a_dim_lamp_within_a_group(brightness_classifier):
    dim = make_phase_patches(0.7 * LEVELS, 1)
    groups = ["specimen"] * len(dim)
    np.testing.assert_array_equal(brightness_classifier.predict(dim, groups), LEVELS)
    gains = [actual.light.gains[0] for actual in brightness_classifier.assess(dim, groups)]
    np.testing.assert_allclose(gains, 0.7, atol=0.05)
    assert class_map(brightness_classifier, np.hstack(dim[:4]), 64, 64).tolist() == [
        [50, 90, 130, 200]
    ]


def test_predict_treats_each_image_by_itself_without_groups(brightness_classifier):
    images = [*make_phase_patches(0.7 * LEVELS[:8], 1), *make_phase_patches(LEVELS[:4], 2)]
    alone = [brightness_classifier.predict_proba([image])[0] for image in images]
    np.testing.assert_allclose(brightness_classifier.predict_proba(images), alone, atol=1e-6)
    grouped = brightness_classifier.predict_proba(images, ["dim"] * 8 + ["bright"] * 4)
    expected = brightness_classifier.predict_proba(images[8:], ["bright"] * 4)
    np.testing.assert_allclose(grouped[8:], expected, atol=1e-6)
    with pytest.raises(ValueError, match="groups has 2 entries, but X has 12"):
        brightness_classifier.predict(images, ["a", "b"])


def test_predict_takes_the_gain_from_a_pair_of_mirrors():
    mirror = np.full((64, 64), 200, np.uint8)
    model = MaceralClassifier(False).fit(make_phase_patches(LEVELS, 0), LEVELS, mirror=mirror)
    dim = make_phase_patches([0.69 * 130], 1)  # as bright as the phase of 90
    assert model.predict(dim, mirror=np.uint8(0.69 * mirror)).tolist() == [130]


def test_predict_does_not_correct_a_bright_phase(brightness_classifier):
    for level in LEVELS[:4]:
        for images in make_phase_patches([level], 1), make_phase_patches([level] * 4, 1):
            assert (brightness_classifier.predict(images) == level).all()
            assert not any(actual.describe() for actual in brightness_classifier.assess(images))


def test_match_light_false_disables_the_correction(brightness_classifier):
    model, dim = (
        deepcopy(brightness_classifier).set_params(match_light=False),
        make_phase_patches(0.7 * LEVELS, 1),
    )
    np.testing.assert_allclose(model.predict_proba(dim), model.pipeline_.predict_proba(dim))
    assert not any(actual.corrections for actual in model.assess(dim))
    np.testing.assert_array_equal(
        model.predict(make_phase_patches(LEVELS[:4], 1) * np.uint16(16)), LEVELS[:4]
    )


@pytest.mark.parametrize("fitted_on", [1, 16])
def test_predict_is_invariant_to_bit_depth(fitted_on):
    def scale_values(images, factor):
        return images if factor == 1 else images * np.uint16(factor)

    model = MaceralClassifier(False).fit(
        scale_values(make_phase_patches(LEVELS, 0), fitted_on), LEVELS
    )
    for factor in 1, 16, 64, 256:
        labels = model.predict(scale_values(make_phase_patches(LEVELS[:4], 1), factor))
        np.testing.assert_array_equal(labels, LEVELS[:4])


def test_predict_resamples_to_the_training_pixel_size():
    def make_grain_patches(sizes, pixel_size, seed):
        side = round(32 / pixel_size)
        noise = np.random.default_rng(seed).normal(size=(len(sizes), side, side))
        blurred = map(ndimage.gaussian_filter, noise, np.divide(sizes, pixel_size), strict=False)
        return [Micrograph(to_uint8(128 + 30 * x / x.std()), pixel_size) for x in blurred]

    sizes = np.tile([1, 2], 6)
    model = MaceralClassifier(False).fit(
        make_grain_patches(sizes[:8], 0.5, 0) + make_grain_patches(sizes[8:], 1, 1), sizes
    )
    magnified = make_grain_patches(sizes, 0.25, 2)
    assert (model.pixel_size_, model.patch_size_) == (0.5, (64, 64))
    np.testing.assert_array_equal(model.predict(magnified), sizes)
    assert model.assess(magnified[:1])[0].scale == 0.5
    assert class_map(model, magnified[0], 128).tolist() == [[1]]
    assert model.predict([magnified[0].pixels]) == 2


def test_unfamiliar_images_get_low_confidence_and_a_flag(model):
    page, blank = data.page()[60:124, 100:164], np.full((64, 64), 128, np.uint8)
    images = [*X_TEST[::16], page, blank, 0 * blank]
    assert model.predict_proba(images)[-3:].max() < 0.7
    familiar = [actual.familiarity == "familiar" for actual in model.assess(images)]
    assert familiar == [True] * 6 + [False] * 3


def test_copies_do_not_leak_across_folds():
    labels = np.random.default_rng(0).integers(0, 2, len(X))
    guesser = MaceralClassifier(degradations=["salt_and_pepper"] * 2).fit(X[:40], labels[:40])
    assert guesser.predict_proba(X_TEST[:32]).max(axis=1).mean() < 0.7


def test_probabilities_match_the_true_posterior():
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 2, 600)
    points, probes = rng.normal(size=(600, 2)), rng.normal(size=(200, 2))
    points[:, 0] += 2 * labels - 1
    fitted = KernelClassifier().fit(points, labels, list(StratifiedKFold(3).split(points, labels)))
    probability = fitted.predict_proba(probes)[:, 1]
    assert np.abs(probability - 1 / (1 + np.exp(-2 * probes[:, 0]))).mean() < 0.05
    peer = KernelRidge(
        alpha=fitted.best_params_["penalty"], kernel="rbf", gamma=fitted.kernel_.gamma
    )
    scores = peer.fit(points, labels - labels.mean()).predict(probes)
    assert np.corrcoef(scores, np.log(probability / (1 - probability)))[0, 1] > 0.9999


def test_classifier_is_deterministic_and_serializable(model, tmp_path):
    coalscope.save(model, tmp_path / "model")
    again = clone(model).fit(X, Y)
    for copy in again, pickle.loads(pickle.dumps(model)), coalscope.load(tmp_path / "model"):
        np.testing.assert_allclose(copy.predict_proba(X_TEST), model.predict_proba(X_TEST))


@pytest.mark.parametrize(
    ("rows", "labels", "groups", "message"),
    [
        (slice(35), Y[:35], None, "Too few images for 5 folds.*'grass' has 3"),
        (slice(20), Y[:20], None, "only one class"),
        (slice(50), Y[:49], None, "50 images but 49 labels"),
        (slice(None), Y, np.arange(96) % 3, "5 folds need 5 groups"),
    ],
)
def test_errors_name_the_cause(rows, labels, groups, message):
    with pytest.raises(ValueError, match=message):
        MaceralClassifier().fit(X[rows], labels, groups)
