"""The q-th order means of the windows' fluctuations (equations 5 and 6)."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from coalscope.mfdfa.layout import Layout, Tile
from coalscope.mfdfa.residuals import compute_window_fluctuations

_SMALL_Q = 5e-3  # below this, dividing by q would amplify float32 rounding
_LOG_BOUND = 1e3  # exceeds the logarithm of any float


class Fluctuations(NamedTuple):
    """Statistics with leading axes (rows, columns, trend). They are NaN where no window is left."""

    log_fluctuations: Any  # (..., scale, q): log F_q(s)
    weighted_logs: Any  # (..., scale, q): the derivative of q log F_q(s) by q
    used_windows: Any  # (..., scale)
    flat_windows: Any  # (..., scale)


class _Totals(NamedTuple):
    """Sums over a pool of windows. The powers are of F divided by a reference value."""

    powers: Array  # (pool, q): the sum of F^q
    weighted: Array  # (pool, q): the sum of F^q log F
    logs: Array  # (pool, 1): the sum of log F
    used: Array  # (pool, 1)
    flat: Array  # (pool, 1)


@partial(jax.jit, static_argnames="trends")
def compute_fluctuations(
    image: Array, mask: Array | None, layout: Layout, q: Array, trends: Sequence[str]
) -> Fluctuations:
    """Return the statistics of each of the layout's cells. Call it under `jax.enable_x64`."""
    scale_count = layout.scale_count
    q = q[None]

    def pool_tile(tile: Tile) -> tuple[Array, _Totals]:
        pixels, region = jax.tree.map(
            lambda array: lax.dynamic_slice(array, tile.origin, layout.tile_shape), (image, mask)
        )
        logs, is_valid = compute_window_fluctuations(pixels, region, tile, trends, layout.max_scale)
        pools = _pool_chunks(jnp.concatenate(logs), jnp.tile(is_valid, (len(trends), 1)), q)
        by_trend = jax.tree.map(lambda array: array.reshape(len(trends), len(is_valid), -1), pools)
        return jax.vmap(lambda a, b: _merge_pools(a, b, tile.scale, tile.cell, layout, q))(
            *by_trend
        )

    def merge_tiles(reference: Array, totals: _Totals) -> tuple[Array, _Totals]:
        tile, cell, scale = np.indices((len(reference), math.prod(layout.cells), scale_count))
        pools = jax.tree.map(jnp.concatenate, totals)
        return _merge_pools(
            reference[tile, scale].reshape(scale.size, -1),
            pools,
            scale.ravel(),
            cell.ravel(),
            layout,
            q,
        )

    def reshape_to_cells(total: Array) -> Array:
        return jnp.moveaxis(total.reshape(len(trends), *layout.cells, scale_count, -1), 0, 2)

    if len(layout.tiles.origin) == 1:
        reference, totals = pool_tile(jax.tree.map(lambda table: table[0], layout.tiles))
    else:
        reference, totals = jax.vmap(merge_tiles, 1)(
            *lax.map(jax.checkpoint(pool_tile), layout.tiles)
        )
    return _compute_means(
        reference[None, None], jax.tree.map(reshape_to_cells, totals), q[None, None, None]
    )


def _pool_chunks(logs: Array, is_valid: Array, q: Array) -> tuple[Array, _Totals]:
    """Return the logarithm of each chunk's reference for each q, and its totals."""
    used = is_valid & (logs != -jnp.inf)
    highest = lax.stop_gradient(jnp.where(used, logs, -_LOG_BOUND).max(1, keepdims=True))
    offsets = jnp.where(used, logs - highest, 0).astype("float32")
    lowest = lax.stop_gradient(offsets.min(1, keepdims=True))
    # Chunks go on the last axis, since XLA does not vectorize along a sum.
    values = offsets.T
    weights = used.astype("float32").T

    def sum_powers(order: Array) -> tuple[Array, Array]:
        # Log-sum-exp: relative to the dominant extreme, no power exceeds 1, and float32 is enough.
        powers = weights * jnp.exp(order * (values - jnp.where(order > 0, 0, lowest.T)))
        return powers.sum(0), (powers * values).sum(0)

    powers, weighted = (a.T.astype(logs.dtype) for a in lax.map(sum_powers, q[0].astype("float32")))
    count = used.sum(1, keepdims=True, dtype="int32")
    reference = jnp.where(q > 0, highest, jnp.where(count > 0, highest + lowest, _LOG_BOUND))
    return reference, _Totals(
        powers,
        weighted + powers * highest,
        offsets.sum(1, keepdims=True) + count * highest,
        count,
        is_valid.sum(1, keepdims=True, dtype="int32") - count,
    )


def _merge_pools(
    references: Array, totals: _Totals, scale: Any, cell: Any, layout: Layout, q: Array
) -> tuple[Array, _Totals]:
    """Add up the pools of each cell and scale, against one reference for each scale."""
    sign = jnp.where(q > 0, 1.0, -1.0)
    extreme = jax.ops.segment_max(sign * references, scale, layout.scale_count)
    reference = sign * jnp.maximum(extreme, -_LOG_BOUND)
    rescale = jnp.exp(q * (references - reference[scale]))
    totals = totals._replace(powers=rescale * totals.powers, weighted=rescale * totals.weighted)
    pool = cell * layout.scale_count + scale
    count = math.prod(layout.cells)
    return reference, jax.tree.map(
        lambda total: jax.ops.segment_sum(total, pool, count * layout.scale_count), totals
    )


def _compute_means(reference: Array, totals: _Totals, q: Array) -> Fluctuations:
    has_windows = totals.used > 0
    used = jnp.where(has_windows, totals.used, 1)
    powers = jnp.where(has_windows, totals.powers, 1)
    weighted = totals.weighted / powers
    # Next to q = 0, equation 6 divides rounding by q. There log F_q is the mean of the derivative
    # of q log F_q between 0 and q, by the trapezium rule, which at q = 0 is equation 5.
    near_zero = jnp.abs(q) < _SMALL_Q
    log_mean = jnp.where(
        near_zero,
        (totals.logs / used + weighted) / 2,
        reference + jnp.log(powers / used) / jnp.where(near_zero, 1, q),
    )
    return Fluctuations(
        jnp.where(has_windows, log_mean, jnp.nan),
        jnp.where(has_windows, weighted, jnp.nan),
        totals.used[..., 0],
        totals.flat[..., 0],
    )
