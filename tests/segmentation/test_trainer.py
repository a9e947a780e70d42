"""`Trainer` in short rounds, and the translation between a model and an estimator."""

import jax
import numpy as np
import pytest
from quick_models import create_small_segmenter, make_blobs

from coalscope import Legend, Micrograph
from coalscope.inference.forward import compute_probabilities
from coalscope.segmentation import steps, training_set
from coalscope.segmentation.initialization import create_model, select_classes
from coalscope.segmentation.progress import TrainingSummary
from coalscope.segmentation.trainer import Trainer

IMAGE, MASK = make_blobs(classes=3)
CONFIG = create_small_segmenter().get_training_config()


def create_trainer():
    return Trainer(CONFIG, create_model(CONFIG, [Micrograph.of(IMAGE)], 3))


def predict_planes(model):
    images = model.preprocessing.standardize(np.float32(IMAGE[None, ..., None]), IMAGE.dtype)
    return np.asarray(compute_probabilities(model.architecture, model.weights, images))


@pytest.fixture(scope="module")
def trainer():
    trainer = create_trainer()
    for _ in range(4):
        trainer.train_round([Micrograph.of(IMAGE)], [MASK], 40)
    return trainer


def test_compile_changes_nothing_and_serves_rounds_of_any_size():
    trainer = create_trainer()
    weights = trainer.model.weights
    trainer.compile()
    jax.tree.map(np.testing.assert_array_equal, trainer.model.weights, weights)
    compilation_count = steps.get_compiled_steps()._cache_size()
    trainer.train_round([Micrograph.of(IMAGE)], [MASK], 3)
    trainer.train_round([Micrograph.of(IMAGE[:5, :9])], [MASK[:5, :9]], 2)
    trainer.train_round([Micrograph.of(IMAGE)], [np.full_like(MASK, -1)], 2)
    assert steps.get_compiled_steps()._cache_size() == compilation_count
    assert trainer.step_count == 5


def test_with_model_returns_fitted_copy(trainer):
    template = create_small_segmenter()
    summary = TrainingSummary(trainer.step_count, 1, MASK.size, image_ids=("a",))
    estimator = template.with_model(trainer.model, summary)
    assert not hasattr(template, "weights_")
    assert estimator.score([IMAGE], [MASK + 1]) > 0.99
    assert (estimator.trained_on_["steps"], estimator.trained_on_["finished"]) == (160, True)
    assert estimator.get_summary().image_ids == ("a",)


@pytest.mark.parametrize("columns", [[2, 0, 1], [2, 0], [1, None, 2, 0]])
def test_select_classes_preserves_odds_of_retained_classes(trainer, columns):
    legend = Legend.of(range(len(columns)))
    actual = predict_planes(select_classes(CONFIG, trainer.model, columns, legend))
    actual = actual[[column is not None for column in columns]]
    expected = predict_planes(trainer.model)[[column for column in columns if column is not None]]
    np.testing.assert_allclose(actual / actual.sum(0), expected / expected.sum(0), atol=1e-3)


def test_warm_start_accumulates_recorded_steps():
    model = create_small_segmenter(max_steps=30, warm_start=True).fit([IMAGE], [MASK])
    assert not model.trained_on_["finished"]
    model.fit([IMAGE], [MASK])
    assert (model.n_steps_, model.trained_on_["steps"]) == (30, 60)
    assert model.trained_on_["finished"]


@pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")
def test_epoch_limit_is_not_blamed_on_max_time():
    assert create_small_segmenter(epochs=1, max_time=1000).fit([IMAGE], [MASK]).n_steps_ == 5


def test_short_fit_validates_only_when_amortized():
    image, mask = make_blobs((400, 400))  # the strip makes 13 batches
    scores = create_small_segmenter(max_steps=10).fit([image], [mask]).history_["validation_iou"]
    assert np.isnan(scores).tolist() == [True] * 9 + [False]


def test_array_store_shares_files_and_preserves_values(monkeypatch):
    monkeypatch.setattr(training_set, "MAX_MEMORY_BYTES", 0)
    monkeypatch.setattr(training_set, "_FILE_BYTES", 64 * 100)
    store = training_set.ArrayStore()
    arrays = [IMAGE[index : index + 30, : 33 + index] for index in range(30)] + [IMAGE]
    views = [store.add(array) for array in arrays]
    for view, array in zip(views, arrays, strict=True):
        np.testing.assert_array_equal(view[:], array)
    assert len({id(view.source) for view in views}) == 11
