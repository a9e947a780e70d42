"""Weighted blending of overlapping tiles on the device, in shapes that no image size changes.

Tiles arrive in row-major order. Each is added to the sum carried over from the tiles to its left,
and that to the sum carried over from the rows above. The part of the result that no later tile
covers is then final, and the rest is carried on. The order of the additions at a pixel depends only
on the tiles over it, so the predictions of regions join exactly.
"""

from functools import partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Integer

from coalscope.inference.predictor import ENTROPY_STEP

_MIN_COLUMN_COUNT = 4  # tiles; covers a camera's field, and is doubled for wider images
_NARROW_OVERLAP_RATIO = 4  # a large image's tiles overlap by less than 1/4, so little is carried


class TilePlacement(NamedTuple):
    """A tile's position in its grid. The last tile on an axis has no overlap."""

    column_index: int
    row_overlap: int  # pixels shared with the tile below
    column_overlap: int  # pixels shared with the tile to the right
    row_weights: Float32[np.ndarray, " H"]
    column_weights: Float32[np.ndarray, " W"]


class Accumulators(NamedTuple):
    """The sums carried to the next tile in the row, and to the next tile in each column."""

    left: Float32[Array, "classes H max_column_overlap"]
    above: Float32[Array, "columns classes max_row_overlap W"]


class AccumulatorShape(NamedTuple):
    """The capacity of `Accumulators`, rounded up so that few shapes are compiled."""

    tile_shape: tuple[int, int]
    max_overlaps: tuple[int, int]
    column_count: int

    @classmethod
    def from_grid(
        cls, tile_shape: tuple[int, int], overlaps: tuple[int, int], column_count: int
    ) -> Self:
        """Return a shape that holds a grid whose largest overlaps on each axis are `overlaps`."""
        narrow = tile_shape[0] // _NARROW_OVERLAP_RATIO, tile_shape[1] // _NARROW_OVERLAP_RATIO
        is_narrow = overlaps[0] <= narrow[0] and overlaps[1] <= narrow[1]
        column_count = max(_MIN_COLUMN_COUNT, 1 << (column_count - 1).bit_length())
        return cls(tile_shape, narrow if is_narrow else tile_shape, column_count)

    def create_zeros(self, class_count: int, device: jax.Device) -> Accumulators:
        """Return the initial accumulators, on `device`."""
        (height, width), (row_overlap, column_overlap) = self.tile_shape, self.max_overlaps
        left = np.zeros((class_count, height, column_overlap), np.float32)
        above = np.zeros((self.column_count, class_count, row_overlap, width), np.float32)
        return Accumulators(*jax.device_put((left, above), device))


class BlendedTiles(NamedTuple):
    """The results of a batch. They are final except in each tile's overlaps with later tiles."""

    labels: Integer[Array, "n H W"]
    sampled_entropy: Float32[Array, "n sampled_rows sampled_columns"]
    probabilities: Float32[Array, "n classes H W"] | None


@partial(jax.jit, static_argnames="keep_probabilities", donate_argnames="accumulators")
def blend_batch(
    accumulators: Accumulators,
    planes: Float32[Array, "classes n H W"],
    placements: TilePlacement,
    class_labels: Integer[Array, " classes"],
    keep_probabilities: bool,
) -> tuple[Accumulators, BlendedTiles]:
    """Add a batch of probabilities, whose `placements` are stacked, and reduce the sums."""

    def blend_tile(
        sums: Accumulators, inputs: tuple[Array, TilePlacement]
    ) -> tuple[Accumulators, Array]:
        tile, placement = inputs
        row_sum = _add_carry(tile * placement.column_weights[None, None, :], sums.left)
        above = sums.above[placement.column_index]
        total = _add_carry(row_sum * placement.row_weights[None, :, None], above)
        left = _slice_carry(row_sum, placement.column_overlap, sums.left.shape[2], axis=2)
        above = _slice_carry(total, placement.row_overlap, above.shape[1], axis=1)
        return Accumulators(left, sums.above.at[placement.column_index].set(above)), total

    tiles = planes.swapaxes(0, 1)
    accumulators, totals = jax.lax.scan(blend_tile, accumulators, (tiles, placements), unroll=True)
    samples = totals[:, :, ::ENTROPY_STEP, ::ENTROPY_STEP]
    entropy = -(samples * jnp.log(jnp.maximum(samples, 1e-30))).sum(axis=1) / np.log(len(planes))
    labels = _select_labels(totals, class_labels)
    return accumulators, BlendedTiles(
        labels, entropy.clip(0, 1), totals if keep_probabilities else None
    )


def _add_carry(values: Array, carry: Array) -> Array:
    """Add `carry` to the top left corner of `values`."""
    corner = values[tuple(map(slice, carry.shape))]
    return jax.lax.dynamic_update_slice(values, corner + carry, (0, 0, 0))


def _slice_carry(values: Array, overlap: int, capacity: int, axis: int) -> Array:
    """Return the last `overlap` entries along `axis`, followed by zeros up to `capacity`."""
    tail = jax.lax.slice_in_dim(values, -capacity, None, axis=axis)
    padding = [(0, capacity if index == axis else 0) for index in range(values.ndim)]
    return jax.lax.dynamic_slice_in_dim(jnp.pad(tail, padding), capacity - overlap, capacity, axis)


def _select_labels(
    probabilities: Float32[Array, "n classes H W"], class_labels: Integer[Array, " classes"]
) -> Integer[Array, "n H W"]:
    """Take the argmax by elementwise operations, which XLA vectorizes on a CPU."""
    maximum = probabilities[:, 0]
    labels = jnp.full(maximum.shape, class_labels[0])
    for index in range(1, len(class_labels)):
        labels = jnp.where(probabilities[:, index] > maximum, class_labels[index], labels)
        maximum = jnp.maximum(maximum, probabilities[:, index])
    return labels
