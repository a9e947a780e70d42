"""Update directions. The training step applies the learning rate, which may follow the clock.

References
----------
Jordan and others, "Muon: An optimizer for hidden layers in neural networks" (2024).
"""

import math
from collections import defaultdict

import jax
import jax.numpy as jnp
import optax

_MOMENTUM = 0.9
_WEIGHT_DECAY = 0.05  # decoupled, on the kernels that Muon updates
_UPDATE_RMS = 0.2  # that of Adam's updates, so that both optimizers share one learning rate
_MIN_MATRIX_SIDE = 8  # narrower kernels are left to Adam
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # Muon's quintic
_NEWTON_SCHULZ_ITERATIONS = 5


def create_optimizer(name: str) -> optax.GradientTransformation:
    """Return Adam, or Muon for the hidden kernels with Adam for the other parameters."""
    adam = optax.flatten(optax.scale_by_adam())  # one vector compiles faster than many arrays
    if name == "adam":
        return adam
    muon = optax.chain(
        optax.trace(_MOMENTUM, nesterov=True),
        optax.stateless(lambda updates, _: orthogonalize_kernels(updates)),
        optax.add_decayed_weights(_WEIGHT_DECAY),
    )
    return optax.partition({"muon": muon, "adam": adam}, _assign_optimizers)


@jax.default_matmul_precision("highest")  # Gram matrices would magnify a GPU's rounding errors
def orthogonalize_kernels(kernels: optax.Updates) -> optax.Updates:
    """Orthogonalize each kernel, as a matrix with one column for each output channel.

    Kernels of equal width are stacked, so that their iteration compiles once.
    """
    leaves, structure = jax.tree.flatten(kernels)
    indices_by_width = defaultdict(list)
    for index, kernel in enumerate(leaves):
        indices_by_width[kernel.shape[-1]].append(index)
    for width, indices in indices_by_width.items():
        matrices = [leaves[index].reshape(-1, width) for index in indices]
        factors = _compute_inverse_roots(jnp.stack([matrix.T @ matrix for matrix in matrices]))
        for index, matrix, factor in zip(indices, matrices, factors, strict=True):
            scale = _UPDATE_RMS * math.sqrt(max(matrix.shape))
            leaves[index] = scale * (matrix @ factor).reshape(leaves[index].shape)
    return jax.tree.unflatten(structure, leaves)


def _compute_inverse_roots(grams: jax.Array) -> jax.Array:
    """For each ``x.T @ x`` in a stack, return the factor that brings x's singular values near 1.

    This is the Newton-Schulz iteration, on the small Gram matrix instead of the tall matrix x.
    """
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    identity = jnp.eye(grams.shape[-1])[None]

    def run_iteration(_: int, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        gram, factor = carry
        update = linear * identity + cubic * gram + quintic * gram @ gram
        return update @ gram @ update, factor @ update

    scale = jax.lax.rsqrt(jnp.trace(grams, axis1=1, axis2=2) + 1e-24)[:, None, None]
    carry = grams * scale**2, identity * scale
    return jax.lax.fori_loop(0, _NEWTON_SCHULZ_ITERATIONS, run_iteration, carry)[1]


def _assign_optimizers(parameters: dict[str, jax.Array]) -> dict[str, str]:
    def is_hidden_matrix(name: str, array: jax.Array) -> bool:
        if array.ndim < 2 or name.startswith("head/"):
            return False
        return min(array.shape[-1], array.size // array.shape[-1]) >= _MIN_MATRIX_SIDE

    return {
        name: "muon" if is_hidden_matrix(name, array) else "adam"
        for name, array in parameters.items()
    }
