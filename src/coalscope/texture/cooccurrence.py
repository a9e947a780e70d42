"""The grey-level co-occurrence matrix and its statistics, in pure JAX."""

from functools import partial
from math import prod

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import entr
from jaxtyping import Bool, Float, Int, Real

from coalscope._utils.validation import check_choice
from coalscope.mfdfa.cells import Cells, compute_sliding_sum
from coalscope.texture.kernels import scale_to_unit

GLCM_NAMES = ("asm", "entropy", "inertia", "correlation")


@partial(jax.jit, static_argnames=("cells", "levels", "distance", "correlation"))
def glcm_statistics(
    image: Real[Array, "H W"],
    mask: Bool[Array, "H W"] | None = None,
    cells: Cells | None = None,
    levels: int = 16,
    distance: int = 1,
    correlation: str = "pearson",
) -> Float[Array, "... 4"]:
    """Return four statistics of neighbouring grey levels (Haralick, Shanmugam and Dinstein, 1973).

    With p(i, j) the fraction of pairs at levels i and j, they are Σ p², -Σ p ln p, Σ (i - j)² p,
    and their correlation. Each is the mean over four directions: along rows, columns and both
    diagonals. It works under `jax.jit` and `jax.vmap`.

    Parameters
    ----------
    image : (H, W) array
        Floats from 0 to 1, or integers that fill their type. Values beyond that saturate.
    mask : (H, W) array of bool, optional
        Only pairs that lie wholly in it are counted.
    cells : Cells, optional
        Describe each window of a map, in place of the whole image.
    levels : int, default=16
        The number of gray levels.
    distance : int, default=1
        The distance in pixels between the two of a pair.
    correlation : {"pearson", "paper"}
        The definition of the correlation, as for `GLCM`.

    Returns
    -------
    Array of shape (4,), or (rows, columns, 4) for a map
        The angular second moment, entropy, inertia and correlation.

    Examples
    --------
    >>> stripes = jnp.tile(jnp.array([0.0, 1.0]), (8, 4))
    >>> [round(value, 2) for value in glcm_statistics(stripes, levels=2).tolist()]
    [0.5, 0.69, 0.75, -0.5]
    """
    check_choice("correlation", correlation, ("pearson", "paper"))
    steps = scale_to_unit(image, mask) * levels + 1e-4  # so that a step's edge is one in any dtype
    counts = _count_pairs(steps.clip(0, levels - 1).astype("int32"), mask, cells, levels, distance)
    counts = (compute_sliding_sum(counts, cells.reach) if cells else counts[0, 0]).astype(float)
    symmetric = counts + counts.mT
    pair_count = 2 * counts.sum(axis=(-2, -1), keepdims=True)
    p = jnp.where(
        symmetric == pair_count, 1, symmetric / pair_count
    )  # XLA's x / x may fall short of 1
    i, j = jnp.indices(p.shape, float, sparse=True)[-2:]
    mean = (p * i).sum(axis=(-2, -1), keepdims=True)
    terms = p**2, entr(p), p * (i - j) ** 2, p * (i - mean) ** 2
    asm, entropy, inertia, variance = (term.sum(axis=(-2, -1)) for term in terms)
    divisor = variance**2 if correlation == "paper" else variance
    ratio = jnp.where(variance > 0, (variance - inertia / 2) / divisor, 1)
    return jnp.stack([asm, entropy, inertia, ratio], axis=-1).mean(axis=-2)


def _count_pairs(
    gray: Int[Array, "H W"], mask: Array | None, cells: Cells | None, levels: int, distance: int
) -> Int[Array, "rows columns 4 levels levels"]:
    """Count the pairs that start in each cell. Those that leave the mask go to an extra level."""
    height, width = (cells.side,) * 2 if cells else gray.shape
    rows = len(gray) // height
    columns = gray.shape[1] // width
    d = distance
    diagonal = round(distance / 2**0.5)
    bin_count = levels + 1
    gray = gray if mask is None else jnp.where(mask, gray, levels)
    padded = jnp.pad(gray, d, constant_values=levels)
    y, x = np.indices((rows * height, columns * width), np.int32, sparse=True)
    cell = jnp.add(y // height * columns, x // width)
    first = cell * bin_count + gray[: y.size, : x.size]

    def count_directions(*steps: tuple[int, int]) -> list[Array]:
        bins = first
        for row_offset, column_offset in steps:
            bins = (
                bins * bin_count + padded[d + row_offset :, d + column_offset :][: y.size, : x.size]
            )
        shape = rows, columns, bin_count, *[bin_count] * len(steps)
        counts = jnp.zeros(prod(shape), "int32").at[bins.ravel()]
        joint = counts.add(1, mode="promise_in_bounds", wrap_negative_indices=False).reshape(shape)
        return [joint.sum(axis=4), joint.sum(axis=3)] if steps[1:] else [joint]

    steps = (0, d), (d, 0), (diagonal, diagonal), (diagonal, -diagonal)
    # Counting is the slow step, so where the table stays small it takes two directions at once.
    groups = (steps[:2], steps[2:]) if bin_count**3 <= height * width / 4 else zip(steps)
    counts = [matrices for group in groups for matrices in count_directions(*group)]
    return jnp.stack(counts, axis=2)[..., :levels, :levels]
