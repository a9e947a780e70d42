import numpy as np
import pytest
from quick_models import create_small_segmenter, create_two_layer_network, make_blobs
from sklearn import metrics as sklearn_metrics
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

from coalscope import load, metrics, save


def test_classification_scores_reproduce_published_table():
    true = np.repeat(np.arange(8), 20)
    predicted = true.copy()
    predicted[[0, 1, 2, 40, 60, 80, 81, 140]] = [1, 1, 4, 1, 4, 3, 3, 6]
    scores = metrics.classification_scores(true, predicted)
    f = [0.9189, 0.9302, 0.9744, 0.9268, 0.9, 1, 0.9756, 0.9744]
    np.testing.assert_allclose(scores["f"][:-1], f, atol=1e-4)
    assert scores.loc["macro", "precision"] == pytest.approx(0.9533, abs=1e-4)
    assert scores.loc["macro", "support"] == 160


def test_macro_f_is_the_harmonic_mean_of_the_macro_scores():
    true, predicted = list("aabb"), list("abbb")
    assert metrics.macro_f(true, predicted) == pytest.approx(15 / 19)
    assert metrics.macro_f(true, predicted) > sklearn_metrics.f1_score(
        true, predicted, average="macro"
    )
    assert metrics.macro_f(["macro", "b"], ["b", "macro"]) == 0


@pytest.mark.parametrize(
    "labels",
    [np.uint8([0, 85, 255]), np.array([False, True]), np.array([-3, 7, 2**40]), np.r_[0.0, 2.0]],
)
def test_pooled_scores_match_scikit_learn(labels, monkeypatch):
    monkeypatch.setattr("coalscope.data.micrograph.BLOCK_PIXELS", 50)
    rng = np.random.default_rng(0)
    true, predicted = ([rng.choice(labels, shape) for shape in [(9, 13), (1, 1)]] for _ in "tp")
    flat = [np.concatenate([mask.ravel() for mask in masks]) for masks in (true, predicted)]
    expected = [
        *sklearn_metrics.precision_recall_fscore_support(*flat, average=None)[:3],
        sklearn_metrics.jaccard_score(*flat, average=None),
        [np.mean((flat[0] == label) == (flat[1] == label)) for label in labels],
    ]
    scores = metrics.segmentation_scores(true, predicted)
    assert scores.index.tolist() == labels.tolist()
    np.testing.assert_allclose(scores.T, expected)


def test_segmentation_scores_respect_ignore_label():
    true, predicted = np.array([[0, 0, 1, 1, 2]]), np.array([[9, 2, 1, 0, 2]])
    scores = metrics.segmentation_scores([true, 0 * true], [predicted] * 2, ignore_label=0)
    assert scores["iou"].to_dict() == {1: 0.5, 2: 1.0}
    assert scores["accuracy"].tolist() == pytest.approx([2 / 3, 1])


def test_empty_masks_give_no_nan():
    empty, full = np.zeros((4, 4), bool), np.ones((4, 4), bool)
    assert metrics.mean_iou(empty, empty) == 1
    assert (metrics.segmentation_scores(empty, full) == 0).all(axis=None)


@pytest.mark.parametrize(
    ("true", "predicted", "message"),
    [
        (np.ones((2, 3, 3)), np.ones((1, 3, 3)), "2 true masks but 1"),
        (np.ones((3, 4)), np.ones((4, 3)), r"Mask 0 has shape \(3, 4\)"),
        ([np.ones((3, 3, 3))], [np.ones((3, 3, 3))], r"shape \(H, W\)"),
        (np.zeros((3, 3)), np.ones((3, 3)), "no labelled pixels"),
        (np.full((3, 3), np.nan), np.ones((3, 3)), "NaN"),
        ([], [], "no labelled pixels"),
    ],
)
def test_mean_iou_rejects_invalid_masks(true, predicted, message):
    with pytest.raises(ValueError, match=message):
        metrics.mean_iou(true, predicted, ignore_label=0)


def test_scorers_work_in_grid_search_and_survive_save(tmp_path):
    images, masks = zip(*(make_blobs(seed=seed) for seed in range(2)), strict=True)
    masks = [np.where(np.eye(96, dtype=bool), 9, 85 * mask) for mask in masks]
    scoring = {
        "iou": metrics.score_iou,
        "dice": metrics.score_dice,
        "composition": metrics.score_composition,
    }
    search = GridSearchCV(
        create_small_segmenter(ignore_label=9),
        {"max_steps": [60]},
        cv=2,
        scoring=scoring,
        refit="dice",
    ).fit(list(images), masks)
    assert search.cv_results_["mean_test_iou"][0] > 0.9
    assert -5 < search.cv_results_["mean_test_composition"][0] <= 0

    model = search.best_estimator_
    shifted = np.roll(masks[0], 9, axis=0) * (np.arange(96) > 20)
    is_labelled = shifted != 9
    true, predicted = shifted[is_labelled], np.asarray(model.predict(images[:1]))[0][is_labelled]
    expected = [
        sklearn_metrics.jaccard_score(true, predicted, average="macro"),
        sklearn_metrics.f1_score(true, predicted, average="macro"),
        -100 * abs(np.mean(true == 85) - np.mean(predicted == 85)),
    ]
    scores = [scorer(make_pipeline(model), images[:1], [shifted]) for scorer in scoring.values()]
    assert scores == pytest.approx(expected)
    with pytest.raises(ValueError, match="needs whole masks"):
        metrics.score_composition(model, images[:1], [np.where(np.tri(96), 9, masks[0])])

    save(search, tmp_path / "search.model")
    restored = load(tmp_path / "search.model", network=create_two_layer_network)
    assert restored.score(images[:1], [shifted]) == pytest.approx(expected[1])
