import jax
import numpy as np
import optax
import pytest

from coalscope.segmentation import dice_loss, focal_loss
from coalscope.segmentation.optimizers import orthogonalize_kernels

RNG = np.random.default_rng(0)
LOGITS = RNG.normal(0, 3, (50, 3)).astype(np.float32)
LABELS = RNG.integers(3, size=50)


def test_focal_loss_equals_cross_entropy_at_gamma_zero():
    expected = optax.softmax_cross_entropy_with_integer_labels(LOGITS, LABELS).mean()
    assert focal_loss(LOGITS, LABELS, gamma=0) == pytest.approx(float(expected), rel=1e-5)


def test_focal_loss_of_one_output_equals_sigmoid_focal_loss():
    expected = optax.sigmoid_focal_loss(LOGITS[:, 0], LABELS % 2.0, alpha=0.25, gamma=2).mean()
    actual = focal_loss(LOGITS[:, :1], LABELS % 2, gamma=2, alpha=np.array([0.75, 0.25]))
    assert actual == pytest.approx(float(expected), rel=1e-5)


@pytest.mark.parametrize("gamma", [0, 0.5, 2])
def test_focal_loss_is_finite_for_extreme_logits(gamma):
    logits = np.float32([[1000], [-1000]])
    labels = np.array([1, 1])
    loss, gradient = jax.value_and_grad(focal_loss)(logits, labels, gamma)
    assert loss == pytest.approx(500)
    np.testing.assert_allclose(gradient, [[0], [-0.5]], atol=1e-6)


def test_dice_loss_matches_manual_calculation():
    # Even odds on four pixels of class 0: (2 * 2 + 1) / (2 + 4 + 1), and 1 / (2 + 1).
    assert dice_loss(np.zeros((4, 1)), np.zeros(4, int)) == pytest.approx(1 - (5 / 7 + 1 / 3) / 2)


@pytest.mark.parametrize("loss", [focal_loss, dice_loss])
def test_losses_ignore_unlabeled_pixels(loss):
    labels = np.where(np.arange(50) < 20, LABELS, -1)
    value, gradient = jax.jit(jax.value_and_grad(loss))(LOGITS, labels)
    assert value == pytest.approx(float(jax.jit(loss)(LOGITS[:20], LABELS[:20])), rel=1e-5)
    assert not np.asarray(gradient)[20:].any()
    assert loss(LOGITS, np.full(50, -1)) == 0


def test_orthogonalize_kernels_matches_optax():
    shapes = [(3, 3, 4, 8), (1, 1, 12, 8), (9, 16)]
    kernels = [RNG.normal(size=shape).astype(np.float32) for shape in shapes]
    matrices = [kernel.reshape(-1, kernel.shape[-1]) for kernel in kernels]
    muon = optax.contrib.scale_by_muon(
        beta=0, nesterov=False, weight_dimension_numbers=[optax.contrib.MuonDimensionNumbers()] * 3
    )
    expected, _ = jax.jit(muon.update)(matrices, muon.init(matrices))
    for actual, reference in zip(jax.jit(orthogonalize_kernels)(kernels), expected, strict=True):
        scale = 0.2 * max(reference.shape) ** 0.5
        np.testing.assert_allclose(actual.reshape(reference.shape), scale * reference, atol=1e-3)
