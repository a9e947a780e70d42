"""The training loop: timing, compilation, checkpoints and GPU support."""

import itertools
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from quick_models import create_small_segmenter, make_blobs
from sklearn.exceptions import ConvergenceWarning

from coalscope.inference import devices, forward
from coalscope.inference.architecture import build_network
from coalscope.segmentation import loop, progress, steps, trainer
from coalscope.segmentation.sampling import Batch

IMAGE, MASK = make_blobs()
COMPILED_STEPS = steps.get_compiled_steps()
LOOPED_NETWORK = {
    "network": "unet",
    "widths": (4, 4),
    "learning_rate": 0.03,
}  # its steps run in a loop


@pytest.fixture
def observe_steps(monkeypatch):
    """Call a function with the state, hyperparameters and step count of each compiled call."""

    def set_observer(function):
        def run_observed_steps(*arguments):
            function(arguments[2], *arguments[4:])
            return COMPILED_STEPS(*arguments)

        monkeypatch.setattr(steps, "get_compiled_steps", lambda: run_observed_steps)

    return set_observer


@pytest.fixture
def clock(monkeypatch):
    """A simulated clock: 30 s for each compilation, 20 ms a step, and no time for anything else."""
    clock = SimpleNamespace(now=0.0, compilations=0, rates=[], frozen=[])

    def add_simulated_time(function):
        seen = set()

        def call_function(*arguments):
            signature = repr(jax.tree.map(np.shape, arguments[1:]))
            clock.now += 30 * (signature not in seen)
            clock.compilations += signature not in seen
            seen.add(signature)
            if function is COMPILED_STEPS:
                hyperparameters, count = arguments[4:]
                clock.now += 0.02 * count
                clock.rates += hyperparameters.learning_rate[:count].tolist()
                clock.frozen += hyperparameters.is_batch_norm_frozen[:count].tolist()
            return function(*arguments)

        return call_function

    take_steps = add_simulated_time(COMPILED_STEPS)
    monkeypatch.setattr(steps, "get_compiled_steps", lambda: take_steps)
    monkeypatch.setattr(
        forward, "compute_probabilities", add_simulated_time(forward.compute_probabilities)
    )
    for module in (progress, loop, trainer):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def test_fit_completes_schedule_within_max_time_despite_slow_compilation(clock):
    model = create_small_segmenter(max_steps=None, max_time=45, **LOOPED_NETWORK).fit(
        [IMAGE], [MASK]
    )
    assert 44 < clock.now <= 45 and clock.compilations == 1
    assert not clock.frozen[0] and clock.frozen[-1] and clock.rates[-1] < 0.02 * max(clock.rates)
    assert model.score([IMAGE], [MASK]) > 0.95


def test_fit_warns_and_is_unfinished_if_max_time_is_too_short(clock):
    with pytest.warns(ConvergenceWarning, match="max_time"):
        model = create_small_segmenter(max_time=1).fit([IMAGE], [MASK])
    assert not model.trained_on_["finished"]


def test_fit_compiles_once_and_resumes_with_frozen_batch_norm(tmp_path, observe_steps):
    compiled = COMPILED_STEPS._cache_size()
    uninterrupted = create_small_segmenter(max_steps=400, **LOOPED_NETWORK).fit([IMAGE], [MASK])
    seen = []
    assert COMPILED_STEPS._cache_size() <= compiled + 1

    def record_variance(state, hyperparameters, count):
        seen.extend([np.array(state.weights["encoder/0/layers/0/norm/var"])] * count)
        if len(seen) - count < 350 <= len(seen):
            raise KeyboardInterrupt

    observe_steps(record_variance)
    with pytest.raises(KeyboardInterrupt):
        create_small_segmenter(max_steps=400, checkpoint=tmp_path / "run", **LOOPED_NETWORK).fit(
            [IMAGE], [MASK]
        )
    resumed = create_small_segmenter(
        max_steps=400, checkpoint=tmp_path / "run", **LOOPED_NETWORK
    ).fit([IMAGE], [MASK])
    assert len(seen) <= 416  # only the interrupted round was taken again
    jax.tree.map(np.testing.assert_array_equal, resumed.weights_, uninterrupted.weights_)
    np.testing.assert_array_equal(uninterrupted.weights_["encoder/0/layers/0/norm/var"], seen[200])
    assert not np.allclose(seen[100], seen[200], rtol=1e-4)


@pytest.mark.parametrize(
    ("calls", "error"), [(25, KeyboardInterrupt), (62, KeyboardInterrupt), (25, SystemError)]
)
def test_interrupted_fit_resumes_to_same_weights(
    tmp_path, monkeypatch, observe_steps, calls, error
):
    uninterrupted = create_small_segmenter().fit([IMAGE], [MASK])
    count = itertools.count(1)

    def raise_on_call(*_):
        if next(count) == calls:
            raise error

    observe_steps(raise_on_call)
    if error is SystemError:  # as when killed: only what was saved by the clock is left
        monkeypatch.setattr(loop, "CHECKPOINT_INTERVAL", 0)
    with pytest.raises(error):
        create_small_segmenter(checkpoint=tmp_path / "run").fit([IMAGE], [MASK])
    resumed = create_small_segmenter(checkpoint=tmp_path / "run").fit([IMAGE], [MASK])
    assert next(count) < 80  # it did not start again
    jax.tree.map(np.testing.assert_array_equal, resumed.weights_, uninterrupted.weights_)
    assert resumed.history_["loss"] == uninterrupted.history_["loss"]


def test_failed_checkpoint_write_preserves_previous_checkpoint(tmp_path, monkeypatch):
    savez = np.savez
    count = itertools.count(1)
    monkeypatch.setattr(np, "savez", lambda *a, **k: 1 / (next(count) - 9) and savez(*a, **k))
    monkeypatch.setattr(loop, "CHECKPOINT_INTERVAL", 0)
    with pytest.raises(ZeroDivisionError):
        create_small_segmenter(checkpoint=tmp_path / "run").fit([IMAGE], [MASK])
    resumed = create_small_segmenter(checkpoint=tmp_path / "run").fit([IMAGE], [MASK])
    assert (
        resumed.history_["loss"] == create_small_segmenter().fit([IMAGE], [MASK]).history_["loss"]
    )


def test_partial_fit_compiles_once_and_reuses_moments(observe_steps):
    strokes = np.where(np.arange(96) % 24 == 0, MASK, 9)
    model = create_small_segmenter(ignore_label=9, max_steps=80).partial_fit([IMAGE], [strokes])
    compiled = COMPILED_STEPS._cache_size()
    moments = model.moments_
    first = []
    observe_steps(lambda state, *_: first.append(jax.tree.leaves(state.optimizer)))
    for masks in [MASK], [np.where(MASK, 1, 9)], [strokes]:
        model.partial_fit([IMAGE], masks)
    jax.tree.map(np.testing.assert_array_equal, first[0], moments)
    assert COMPILED_STEPS._cache_size() == compiled and model.score([IMAGE], [MASK]) > 0.95


@pytest.mark.parametrize(
    ("platform", "capability", "expected"),
    [("cpu", None, False), ("gpu", "7.5", False), ("gpu", "8.0", True), ("gpu", "12.0", True)],
)
def test_supports_bfloat16_checks_compute_capability(platform, capability, expected):
    attributes = {"compute_capability": capability} if capability else {}
    assert devices.supports_bfloat16(SimpleNamespace(platform=platform, **attributes)) is expected


def test_device_memory_error_names_parameters(monkeypatch, observe_steps):
    def raise_out_of_memory(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while allocating 9GiB")

    observe_steps(raise_out_of_memory)
    with pytest.raises(MemoryError, match=r"batch_size \(2\) or crop_size \(32\)"):
        create_small_segmenter().fit([IMAGE], [MASK])


def test_training_and_prediction_lower_for_cuda():
    architecture, weights = build_network("cokenet", 1, 3, (4, 8), seed=0)
    objective = steps.Objective(3, "focal+dice", 2.0, None, "muon", "bfloat16")
    images, labels = np.zeros((2, 2, 32, 32, 1), np.float32), np.zeros((2, 2, 32, 32), np.int16)
    state = steps.create_state(architecture, "muon", weights)
    hyperparameters = jax.tree.map(lambda dial: np.full(2, dial), steps.StepHyperparameters())
    batches = Batch(images, labels)
    for traced in (
        jax.jit(steps.train_steps, static_argnums=(0, 1)).trace(
            architecture, objective, state, batches, hyperparameters, 2
        ),
        forward.compute_probabilities.trace(architecture, weights, images[0]),
    ):
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
        assert "stablehlo.convolution" in text and "callback" not in text
