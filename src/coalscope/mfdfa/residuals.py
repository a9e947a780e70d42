"""The detrended fluctuation of every window (equations 2 to 4), exact at any size and offset.

The terms of `compute_window_sums` cancel by twenty digits or more. So they are taken in wrapping
int64, which gives the low 64 bits exactly. Where a sum may need more bits than that, the same
terms are taken again in float64, which gives the high bits, and the gradient.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from coalscope.mfdfa.layout import CHUNK_SIZE, Tile
from coalscope.mfdfa.sums import (
    Order,
    Sums,
    build_summed_area_table,
    compute_binomial,
    compute_box_sum,
    compute_window_sums,
)

TRENDS = ("plane", "bilinear", "quadratic", "unsummed", "unsummed_bilinear")

_INT64_MODULUS = 2.0**64


def compute_window_fluctuations(
    pixels: Array, mask: Array | None, tile: Tile, trends: Sequence[str], max_scale: int
) -> tuple[Array, Array]:
    """Return log F with shape (trend, chunk, CHUNK_SIZE), and which windows lie wholly in the mask.

    It is minus infinity for a window that is flat to rounding.
    """
    is_valid = jnp.arange(CHUNK_SIZE)[None] < tile.length
    if mask is not None:
        is_valid &= compute_box_sum(build_summed_area_table((~mask).astype(jnp.int32)), tile) == 0
        pixels = jnp.where(mask, pixels, pixels.ravel()[mask.argmax()])
    compute_sums = (
        _compute_integer_sums if _can_use_int64(pixels.dtype, max_scale) else _compute_extended_sums
    )
    sums, level, unit = compute_sums(pixels, tile, _list_moment_orders(trends))
    size = jnp.maximum(tile.size, 3).astype(jnp.float64)  # padding has size 0
    rounding = (_estimate_rounding_error(pixels.dtype, level, unit, size) * size) ** 2

    def compute_log_fluctuation(trend: str) -> Array:
        residual, total = _compute_residual(trend, sums, level, size)
        flat = residual <= 1e-13 * total + rounding
        return jnp.log(jnp.where(flat, 0.0, residual * (unit / size) ** 2)) / 2

    return jnp.stack([compute_log_fluctuation(trend) for trend in trends]), is_valid


def _list_moment_orders(trends: Sequence[str]) -> list[Order]:
    """Return the moments that these trends need."""
    orders = [(0, 0), (1, 1), (1, 2), (2, 1), (2, 2)]
    orders += [(1, 3), (3, 1)] * ("quadratic" in trends)
    return orders + [(0, 1), (1, 0)] * any(trend.startswith("unsummed") for trend in trends)


def _can_use_int64(dtype: np.dtype, max_scale: int) -> bool:
    """Whether no image of this dtype can overflow: a centered window has ΣG² < range² s⁶ / 37."""
    return jnp.dtype(dtype).kind in "bui" and 256**dtype.itemsize * max_scale**3 < 1.8e10


def _estimate_rounding_error(
    dtype: np.dtype, level: Array, unit: Array | float, size: Array
) -> Array:
    """Return the largest F, in units, that rounding alone could give a flat window."""
    if jnp.issubdtype(dtype, jnp.floating):
        return 3 + float(jnp.finfo(dtype).eps) * jnp.abs(level) * size / 4
    return jnp.where(unit > 1, 3.0, 0.0)


def _compute_integer_sums(
    pixels: Array, tile: Tile, orders: Sequence[Order]
) -> tuple[Sums, Array, float]:
    """Return the centered sums, the level taken from each window, and the unit of both."""
    sums = compute_window_sums(build_summed_area_table(pixels.astype(jnp.int64)), tile, orders)
    level = _compute_window_level(sums, tile)
    centered = _subtract_level(sums, level.astype(jnp.int64), tile.size)
    return jax.tree.map(lambda value: value.astype(jnp.float64), centered), level, 1.0


def _compute_extended_sums(
    pixels: Array, tile: Tile, orders: Sequence[Order]
) -> tuple[Sums, Array, Array]:
    """As `_compute_integer_sums`, for any dtype, with S rounded to the finest exact unit."""
    pixels = pixels.astype(jnp.float64)
    step = (
        _round_up_to_power_of_two(jnp.ptp(pixels)) * 2.0**-12
    )  # so coarse that whole numbers stay exact
    offset = lax.stop_gradient(jnp.round(pixels.mean() / step) * step)
    area = build_summed_area_table(pixels - offset)
    # float64 must place the sum of S² within half a wrap, 2⁶³, to tell the high bits.
    bits = min(46, int(56 - np.log2(pixels.size) / 2))
    unit = _round_up_to_power_of_two(jnp.abs(area).max()) * 2.0**-bits
    area = area / unit
    area = area + lax.stop_gradient(jnp.round(area) - area)

    low = compute_window_sums(lax.stop_gradient(area).astype(jnp.int64), tile, orders)
    # The branch is always taken. It makes XLA free one set of tables before it builds the next.
    high = lax.cond(
        unit > 0,
        lambda: jax.tree.map(_combine_bits, compute_window_sums(area, tile, orders), low),
        lambda: jax.tree.map(lambda bits: jnp.full(bits.shape, jnp.nan), low),
    )
    level = _compute_window_level(low, tile)
    centered = (
        _subtract_level(high, level, tile.size),
        _subtract_level(low, level.astype(jnp.int64), tile.size),
    )
    return jax.tree.map(_combine_bits, *centered), level + offset / unit, unit


def _round_up_to_power_of_two(value: Array) -> Array:
    """Return a power of two that is no smaller than the value. Dividing by it rounds nothing."""
    # Not frexp, which JAX may expand after the caller's jit has left 64-bit mode.
    bits = lax.bitcast_convert_type(lax.stop_gradient(value), jnp.int64) >> 52 << 52
    return jnp.where(bits > 0, 2 * lax.bitcast_convert_type(bits, jnp.float64), 1.0)


def _combine_bits(estimate: Array, low_bits: Array) -> Array:
    """Return the integer near `estimate` that has these low 64 bits."""
    low = low_bits.astype(jnp.float64)
    exact = low + _INT64_MODULUS * jnp.round((lax.stop_gradient(estimate) - low) / _INT64_MODULUS)
    return exact + (estimate - lax.stop_gradient(estimate))


def _compute_window_level(sums: Sums, tile: Tile) -> Array:
    return jnp.round(sums.moments[0, 0] / jnp.maximum(tile.size, 1).astype(jnp.float64) ** 2)


def _subtract_level(sums: Sums, level: Array, size: Array) -> Sums:
    """Return the sums as they would be with `level` taken from each window's pixels."""
    size = size.astype(jnp.int64)
    ones = [compute_binomial(size, order + 1) for order in range(4)]
    m = sums.moments
    end = size + 1
    ij_moment = end * (end * m[1, 1] - m[1, 2] - m[2, 1]) + m[2, 2]
    squares = end * ones[1] - ones[2]
    return Sums(
        {(a, b): moment - level * ones[a] * ones[b] for (a, b), moment in m.items()},
        sums.surface_squares - level * (2 * ij_moment - level * squares * squares),
        sums.pixel_squares - level * (2 * m[0, 0] - level * size * size),
    )


def _compute_residual(trend: str, sums: Sums, level: Array, size: Array) -> tuple[Array, Array]:
    """Return the sum of squares that least squares leaves, and the total that it began with."""
    # Orthogonal polynomials of degree 0, 1 and 2, as weights on the moments, and their norms.
    weights: list[list[Any]] = [
        [1],
        [-(size + 1) / 2, 1],
        [(size + 1) * (size + 2) / 6, -(size + 2), 2],
    ]
    linear = size * (size**2 - 1) / 12
    norms = [size, linear, linear * (size**2 - 4) / 15]
    unsummed = trend.startswith("unsummed")
    first, total = (0, sums.pixel_squares) if unsummed else (1, sums.surface_squares)

    def project_surface(row_degree: int, column_degree: int) -> Any:
        return sum(
            u * v * sums.moments[first + a, first + b]
            for a, u in enumerate(weights[row_degree])
            for b, v in enumerate(weights[column_degree])
        )

    def compute_explained_squares(degrees: Sequence[Order]) -> Any:
        return sum(project_surface(a, b) ** 2 * (1 / (norms[a] * norms[b])) for a, b in degrees)

    residual = total - compute_explained_squares([(0, 0), (0, 1), (1, 0)])
    if trend != "unsummed":
        residual -= compute_explained_squares([(1, 1)])
    if trend == "plane":  # a plane leaves the i·j term, which is where the level went
        residual += (project_surface(1, 1) * (1 / linear) + level * linear) ** 2
    if trend == "quadratic":
        residual -= compute_explained_squares([(0, 2), (2, 0)])
    return residual, total
