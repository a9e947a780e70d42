"""Losses on logits (..., outputs) and class indices (...), where a negative index is unlabelled.

One output is a sigmoid for class 1. More are a softmax.
"""

import jax
import jax.numpy as jnp

LOSSES = ("focal+dice", "focal", "cross-entropy")


def log_planes(logits: jax.Array) -> jax.Array:
    """Return each class's log probability. Classes come first, so that sums vectorize."""
    planes = jnp.moveaxis(logits.astype(jnp.float32), -1, 0)
    if len(planes) == 1:  # not log_sigmoid, whose log1p XLA takes one pixel at a time
        planes = jnp.concatenate([jnp.zeros_like(planes), planes])
    return jax.nn.log_softmax(planes, axis=0)


def focal_loss(
    logits: jax.Array, labels: jax.Array, gamma: float = 2.0, alpha: jax.Array | None = None
) -> jax.Array:
    """Return the mean over labelled pixels of ``-alpha * (1 - p) ** gamma * log(p)``.

    Here p is the probability of the true class.

    Parameters
    ----------
    logits : array of shape (..., outputs)
        One output for two classes, or one for each class.
    labels : array of int, of shape (...)
        Class indices. A negative one is unlabelled.
    gamma : float, default=2
        How much less an easy pixel counts. 0 gives the cross-entropy.
    alpha : array of shape (classes,), optional
        A weight for each class.

    Returns
    -------
    scalar
        The loss.

    References
    ----------
    Lin and others, "Focal loss for dense object detection" (2017).

    Examples
    --------
    >>> round(float(focal_loss(jnp.zeros((1, 2)), jnp.array([0]))), 3)  # 0.25 log 2
    0.173
    """
    log_p = log_planes(logits)
    log_p = jnp.where(jax.nn.one_hot(labels, len(log_p), dtype=bool, axis=0), log_p, 0).sum(axis=0)
    # The floor keeps the gradient of a power below 1 finite where p is exactly 1.
    losses = -(jnp.maximum(1 - jnp.exp(log_p), 1e-7) ** gamma) * log_p
    if alpha is not None:
        losses *= jnp.asarray(alpha)[labels]
    return losses.sum() / jnp.maximum((labels >= 0).sum(), 1)


def dice_loss(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """Return one minus the mean over classes of the soft Dice score, pooled over the batch.

    With p the probabilities and t the truth, a class scores
    ``(2 * sum(p * t) + 1) / (sum(p + t) + 1)``.

    Parameters
    ----------
    logits, labels
        As for `focal_loss`.

    Returns
    -------
    scalar
        The loss.

    Examples
    --------
    >>> round(float(dice_loss(jnp.zeros((1, 2)), jnp.array([0]))), 3)
    0.267
    """
    p = jnp.exp(log_planes(logits)).reshape(-1, labels.size) * (labels.reshape(1, -1) >= 0)
    truth = jax.nn.one_hot(labels.ravel(), len(p), axis=0)
    return 1 - ((2 * (p * truth).sum(axis=1) + 1) / ((p + truth).sum(axis=1) + 1)).mean()


def named_loss(
    name: str, logits: jax.Array, labels: jax.Array, gamma: float, alpha: tuple[float, ...] | None
) -> jax.Array:
    """Return the loss called `name`, which is one of `LOSSES`."""
    weights = None if alpha is None else jnp.array(alpha)
    loss = focal_loss(logits, labels, 0 if name == "cross-entropy" else gamma, weights)
    return loss + dice_loss(logits, labels) if name == "focal+dice" else loss
