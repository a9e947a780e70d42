"""The moments of brightness and colour, in pure JAX."""

from collections.abc import Sequence
from functools import partial, reduce
from itertools import combinations, combinations_with_replacement
from math import prod
from operator import mul

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Real

from coalscope.mfdfa.cells import Cells
from coalscope.texture.kernels import scale_to_unit, sum_windows

MOMENT_NAMES = ("mean", "spread", "skewness", "kurtosis")
JOINT_TERMS = (
    *combinations(range(3), 2),
    *(term for term in combinations_with_replacement(range(3), 3) if len(set(term)) > 1),
)
_MIN_VARIANCE = 1e-6  # keeps the ratios finite on a flat image


@partial(jax.jit, static_argnames="cells")
def moments(
    image: Real[Array, "H W"], mask: Bool[Array, "H W"] | None = None, cells: Cells | None = None
) -> Float[Array, "... 4"]:
    """Return the mean, and the spread, skewness and kurtosis on scales that compress their tails.

    Parameters
    ----------
    image : (H, W) array
        Floats from 0 to 1, or integers that fill their type.
    mask : (H, W) array of bool, optional
        The pixels to include.
    cells : Cells, optional
        Describe each window of a map. Enable 64 bits for it, since windows differ in brightness.

    Returns
    -------
    Array of shape (4,), or (rows, columns, 4) for a map
        The mean, the logarithm of the standard deviation, and arcsinh of skewness and kurtosis.

    Examples
    --------
    >>> [round(value, 2) for value in moments(jnp.eye(2)).tolist()]
    [0.5, -0.69, 0.0, 0.88]
    """
    x, center = _subtract_mean(image, mask, cells)
    count = sum_windows(jnp.ones_like(x), mask, cells)
    m1, m2, m3, m4 = (sum_windows(x**power, mask, cells) / count for power in (1, 2, 3, 4))
    variance = jnp.maximum(m2 - m1**2, 0) + _MIN_VARIANCE
    third = m3 - 3 * m1 * m2 + 2 * m1**3
    fourth = m4 - 4 * m1 * m3 + 6 * m1**2 * m2 - 3 * m1**4
    tails = jnp.arcsinh(third / variance**1.5), jnp.arcsinh(fourth / variance**2)
    return jnp.stack([m1 + center, jnp.log(variance) / 2, *tails], axis=-1)


def joint_moments(
    planes: Sequence[Float[Array, "H W"]],
    mask: Bool[Array, "H W"] | None = None,
    cells: Cells | None = None,
) -> Float[Array, "... 10"]:
    """Return how three planes vary together, such as whether the brightest grains are the reddest.

    Parameters
    ----------
    planes : three (H, W) arrays of floats
        For example, brightness and two color differences.
    mask : (H, W) array of bool, optional
        The pixels to include.
    cells : Cells, optional
        Describe each window of a map, in place of the whole image.

    Returns
    -------
    Array of shape (10,), or (rows, columns, 10) for a map
        The mean product of the standardised planes that each of `JOINT_TERMS` lists: three
        correlations, and seven coskewnesses.

    Examples
    --------
    >>> ramp = jnp.arange(16.0).reshape(4, 4)
    >>> [round(value, 2) for value in joint_moments([ramp, 2 * ramp, -ramp])[:3].tolist()]
    [1.0, -1.0, -1.0]
    """
    centered = [_subtract_mean(plane, mask, cells)[0] for plane in planes]
    count = sum_windows(jnp.ones_like(centered[0]), mask, cells)

    def compute_raw_moment(*term: int) -> Array:
        return sum_windows(reduce(mul, (centered[k] for k in term)), mask, cells) / count

    def compute_central_moment(a: int, b: int, c: int | None = None) -> Array:
        if c is None:
            return compute_raw_moment(a, b) - compute_raw_moment(a) * compute_raw_moment(b)
        lower = (
            compute_raw_moment(a) * compute_central_moment(b, c)
            + compute_raw_moment(b) * compute_central_moment(a, c)
            + compute_raw_moment(c) * compute_raw_moment(a, b)
        )
        return compute_raw_moment(a, b, c) - lower

    spreads = [
        jnp.sqrt(jnp.maximum(compute_central_moment(k, k), 0) + _MIN_VARIANCE) for k in range(3)
    ]
    return jnp.stack(
        [compute_central_moment(*t) / prod(spreads[k] for k in t) for t in JOINT_TERMS], axis=-1
    )


def _subtract_mean(image: Array, mask: Array | None, cells: Cells | None) -> tuple[Array, Array]:
    values = scale_to_unit(image, mask).astype(float if cells else "float32")
    center = sum_windows(values, mask, None) / sum_windows(jnp.ones_like(values), mask, None)
    return values - center, center
