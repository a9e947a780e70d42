"""The sums that detrending needs, for every window, without visiting the window's pixels.

With S the summed-area table, the cumulative surface (equation 1) of the window at (r, t) is

    G(i, j) = S(r + i, t + j) - S(r, t + j) - S(r + i, t) + S(r, t).

Its moments are a few look-ups in repeated running sums of S. Expanding the sum of G² leaves a box
sum of S² and products along the window's top and left edges, which are running sums along its two
bands. A scale therefore costs N²/s in place of N².

Everything here is a polynomial in S with integer coefficients, so in wrapping int64 it is exact
modulo 2⁶⁴, however large the terms that cancel.
"""

from collections.abc import Callable, Collection
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from coalscope.mfdfa.layout import Tile

type Order = tuple[int, int]


class Sums(NamedTuple):
    """Sums over each window."""

    # (a, b): the far corner of G after a more running sums down and b more across. So (0, 0) is
    # the sum of the pixels, (1, 1) that of G, and (2, 1) that of (s + 1 - i) G.
    moments: dict[Order, Array]
    surface_squares: Array
    pixel_squares: Array  # 0 unless the pixels' own moments, (0, 1) and (1, 0), are requested


def compute_running_sum(rows: Any, compute_term: Callable[[Any], Array] = lambda row: row) -> Array:
    """Return the running sum of `compute_term(row)` down the first axis."""

    def sum_by_scan(rows: Any) -> Array:
        def add_row(total: Array, row: Any) -> tuple[Array, Array]:
            total = total + compute_term(row)
            return total, total

        first = compute_term(jax.tree.map(lambda array: array[0], rows))
        return lax.scan(add_row, jnp.zeros_like(first), rows)[1]

    def sum_by_cumsum(rows: Any) -> Array:
        return jnp.cumsum(jax.vmap(compute_term)(rows), axis=0)

    # XLA's cumsum is slow on a CPU, and a step for each row is slow anywhere else.
    return lax.platform_dependent(rows, cpu=sum_by_scan, default=sum_by_cumsum)


def build_summed_area_table(pixels: Array) -> Array:
    """Return the summed-area table, with a leading row and column of zeros."""
    return compute_running_sum(compute_running_sum(jnp.pad(pixels, ((1, 0), (1, 0))).T).T)


def gather_values(table: Array, row: Array | int, column: Array) -> Array:
    """Return table[row, column], for indices that are known to be in range."""
    flat = row * table.shape[1] + column
    return table.ravel().at[flat].get(mode="promise_in_bounds", wrap_negative_indices=False)


def compute_box_sum(table: Array, tile: Tile) -> Array:
    """Return each window's total from a summed-area table."""
    top, left = get_window_origins(tile)
    bottom, right = top + tile.size, left + tile.size
    return (
        gather_values(table, bottom, right)
        - gather_values(table, top, right)
        - gather_values(table, bottom, left)
        + gather_values(table, top, left)
    )


def get_window_origins(tile: Tile) -> tuple[Array, Array]:
    """Return each window's first row and first column."""
    return gather_values(tile.row_bands, 0, tile.row_band), gather_values(
        tile.column_bands, 0, tile.column_band
    )


def compute_binomial(size: Array, order: int) -> Array:
    """Return the last of `size` ones after `order` running sums: a binomial coefficient."""
    value = jnp.ones_like(size, jnp.int64)
    for k in range(order):
        value = lax.div(value * (size + k), jnp.int64(k + 1))
    return value


def compute_window_sums(area: Array, tile: Tile, orders: Collection[Order]) -> Sums:
    """Return the sums over every window of a tile, in the dtype of its summed-area table."""
    top, left = get_window_origins(tile)
    size = tile.size

    @cache
    def get_table(row_order: int, column_order: int) -> Array:
        if row_order:
            return compute_running_sum(get_table(row_order - 1, column_order))
        return compute_running_sum(get_table(0, column_order - 1).T).T if column_order else area

    @cache
    def get_corner_value(
        row_order: int, column_order: int, at_bottom: bool, at_right: bool
    ) -> Array:
        return gather_values(
            get_table(row_order, column_order), top + size * at_bottom, left + size * at_right
        )

    def restart_sum(order: int, running: Callable[[int, bool], Array]) -> Array:
        """What a repeated running sum reaches at the window's end, had it begun at its start."""
        inherited = (
            compute_binomial(size, k) * running(order - k, False) for k in range(order + 1)
        )
        return running(order, True) - sum(inherited)

    def compute_moment(row_order: int, column_order: int) -> Array:
        return restart_sum(
            row_order,
            lambda a, bottom: restart_sum(
                column_order, lambda b, right: get_corner_value(a, b, bottom, right)
            ),
        )

    moments = {order: compute_moment(*order) for order in orders}
    corner = get_corner_value(0, 0, False, False)
    top_edge = get_corner_value(0, 1, False, True) - get_corner_value(0, 1, False, False)
    left_edge = get_corner_value(1, 0, True, False) - get_corner_value(1, 0, False, False)
    surface_squares = (
        compute_box_sum(build_summed_area_table(area[1:, 1:] ** 2), tile)
        + _sum_edge_products(area.T, get_table(1, 0).T, tile.row_bands, tile.row_band, left, size)
        + _sum_edge_products(area, get_table(0, 1), tile.column_bands, tile.column_band, top, size)
        + corner * (2 * moments[1, 1] - size * (size * corner))
        + 2 * top_edge * left_edge
    )
    if (0, 1) not in orders:
        return Sums(moments, surface_squares, jnp.zeros_like(size, area.dtype))
    pixels = jnp.diff(jnp.diff(area, axis=0), axis=1)
    return Sums(moments, surface_squares, compute_box_sum(build_summed_area_table(pixels**2), tile))


def _sum_edge_products(
    area: Array, row_sums: Array, bands: Array, band: Array, top: Array, size: Array
) -> Array:
    """Sum L² - 2 L S over each window, where L is S on the window's left edge."""
    start, width = bands

    def compute_term(rows: tuple[Array, Array]) -> Array:
        area_row, sum_row = (row[None] for row in rows)
        edge = gather_values(area_row, 0, start)
        band_sum = gather_values(sum_row, 0, start + width) - gather_values(sum_row, 0, start)
        return edge * (width * edge - 2 * band_sum)

    products = compute_running_sum((area, row_sums), compute_term)
    return gather_values(products, top + size, band) - gather_values(products, top, band)
