"""Sliding-window inference, as a pipeline whose stages run concurrently.

One thread reads tiles and groups them into batches. A pool runs the network on them, with the
devices in rotation. The caller's thread blends them on the first device, and another thread copies
the results to the host.
"""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import batched, groupby, pairwise
from typing import Any, NamedTuple

import jax
import numpy as np

from coalscope._utils.parallel import map_parallel, prefetch_items
from coalscope.data import BoundingBox
from coalscope.data.micrograph import OffsetView, Pixels
from coalscope.inference import devices
from coalscope.inference.blending import (
    AccumulatorShape,
    BlendedTiles,
    TilePlacement,
    blend_batch,
)
from coalscope.inference.predictor import PredictionBlock
from coalscope.tiling import Tiling, read_tiles


class TiledRegion(NamedTuple):
    """A `region` of `pixels` to predict. `context` is passed on with its tiles and its blocks."""

    pixels: Pixels
    region: BoundingBox
    context: Any


class Tile(NamedTuple):
    """One input of the network. `parts` are its rows, before any padding to `shape`."""

    source: TiledRegion
    parts: list[np.ndarray]
    placement: TilePlacement
    final_box: BoundingBox  # the pixels that no later tile covers
    ends_row: bool
    accumulator_shape: AccumulatorShape

    @property
    def shape(self) -> tuple[int, int]:
        """(H, W), with any padding."""
        return self.accumulator_shape.tile_shape


def get_tiled_region(tiling: Tiling, region: BoundingBox, size: tuple[int, ...]) -> BoundingBox:
    """Return the part of an image of `size` that lies under the tiles that touch `region`."""
    rows, columns = region.to_slices()
    return BoundingBox.from_slices(
        tiling.touching(rows, size[0])[0], tiling.touching(columns, size[1])[0]
    )


def predict_regions(
    run_network: Callable[[Sequence[Tile], int, jax.Device], jax.Array],
    sources: Iterable[TiledRegion],
    tiling: Tiling,
    class_labels: np.ndarray,
    keep_probabilities: bool,
    n_jobs: int | None,
) -> Generator[tuple[Any, PredictionBlock]]:
    """Yield each source's context with a block for each row of its tiles.

    ``run_network(tiles, batch_size, device)`` returns probabilities (classes, batch_size, H, W).
    """
    local_devices = jax.local_devices()
    thread_count = devices.get_inference_thread_count(n_jobs)

    def run_batch(item: tuple[int, Sequence[Tile]]) -> tuple[Sequence[Tile], jax.Array]:
        index, tiles = item
        batch_size = devices.get_tile_batch_size(tiles[0].shape)
        planes = run_network(tiles, batch_size, local_devices[index % len(local_devices)])
        if len(local_devices) > 1:
            planes = jax.device_put(planes, local_devices[0])
        return tiles, jax.block_until_ready(planes)

    def fetch_batch(item: tuple[Sequence[Tile], BlendedTiles]) -> tuple[Sequence[Tile], Any]:
        return item[0], jax.tree.map(np.asarray, item[1])

    advice = f"Lower tile_size, which is {tiling.size}."
    with devices.translate_memory_errors(advice), ExitStack() as stack:
        tiles = (tile for source in sources for tile in _read_region(source, tiling))
        batches = stack.enter_context(closing(prefetch_items(enumerate(_group_batches(tiles)))))
        outputs = stack.enter_context(closing(map_parallel(run_batch, batches, thread_count)))
        blended = _blend_batches(outputs, class_labels, keep_probabilities)
        results = stack.enter_context(closing(map_parallel(fetch_batch, blended, 1, 1)))
        yield from _assemble_rows(results)


def _read_region(source: TiledRegion, tiling: Tiling) -> Iterator[Tile]:
    """Yield the tiles of the whole image's grid that touch the region, in row-major order."""
    height, width = source.pixels.shape[:2]
    region_rows, region_columns = source.region.to_slices()
    rows, (tops, row_weights) = tiling.touching(region_rows, height)
    columns, (lefts, column_weights) = tiling.touching(region_columns, width)
    shape = row_weights.shape[1], column_weights.shape[1]
    row_edges = [*(rows.start + top for top in tops), rows.stop]
    column_edges = [*(columns.start + left for left in lefts), columns.stop]
    row_overlaps = _compute_overlaps(tops, shape[0])
    column_overlaps = _compute_overlaps(lefts, shape[1])
    # From the whole image's grid, so that every region of it is blended by the same arithmetic.
    max_overlaps = (
        max(_compute_overlaps(tiling.layout(height)[0], shape[0])),
        max(_compute_overlaps(tiling.layout(width)[0], shape[1])),
    )
    accumulator_shape = AccumulatorShape.from_grid(shape, max_overlaps, len(lefts))
    tile_parts = read_tiles(OffsetView.part(source.pixels, (rows, columns)), tops, lefts, shape)
    for (row, column), parts in zip(np.ndindex(len(tops), len(lefts)), tile_parts, strict=True):
        placement = TilePlacement(
            column,
            row_overlaps[row],
            column_overlaps[column],
            row_weights[row],
            column_weights[column],
        )
        final_box = BoundingBox(
            row_edges[row], column_edges[column], row_edges[row + 1], column_edges[column + 1]
        )
        yield Tile(source, parts, placement, final_box, column == len(lefts) - 1, accumulator_shape)


def _compute_overlaps(starts: list[int], side: int) -> list[int]:
    """Return the number of pixels that each tile on an axis shares with the next."""
    return [*(start + side - next_start for start, next_start in pairwise(starts)), 0]


def _group_batches(tiles: Iterable[Tile]) -> Iterator[tuple[Tile, ...]]:
    """Batch consecutive tiles of any images, as long as they share their compiled functions."""
    groups = groupby(tiles, lambda tile: (tile.accumulator_shape, tile.parts[0].dtype))
    for (accumulator_shape, _), group in groups:
        batch_size = devices.get_tile_batch_size(accumulator_shape.tile_shape)
        yield from batched(group, batch_size, strict=False)


def _blend_batches(
    batches: Iterable[tuple[Sequence[Tile], jax.Array]],
    class_labels: np.ndarray,
    keep_probabilities: bool,
) -> Iterator[tuple[Sequence[Tile], BlendedTiles]]:
    shape = None
    for tiles, planes in batches:
        class_count, batch_size = planes.shape[:2]
        if tiles[0].accumulator_shape != shape:
            shape = tiles[0].accumulator_shape
            accumulators = shape.create_zeros(class_count, jax.local_devices()[0])
        # A batch is short only after an image's last tile, whose copies carry nothing on.
        placements = [tile.placement for tile in tiles]
        placements += placements[-1:] * (batch_size - len(tiles))
        stacked = TilePlacement(*map(np.array, zip(*placements, strict=True)))  # type: ignore[arg-type]
        accumulators, blended = blend_batch(
            accumulators, planes, stacked, class_labels, keep_probabilities
        )
        yield tiles, blended


def _assemble_rows(
    batches: Iterable[tuple[Sequence[Tile], Any]],
) -> Iterator[tuple[Any, PredictionBlock]]:
    """Join the final parts of each row of `BlendedTiles`, on the host, within the region."""
    row: list[PredictionBlock] = []
    for tiles, (labels, entropy, planes) in batches:
        for index, tile in enumerate(tiles):
            box, region = tile.final_box, tile.source.region
            probabilities = None if planes is None else np.moveaxis(planes[index], 0, -1)
            block = PredictionBlock(box.top, box.left, labels[index], probabilities, entropy[index])
            if visible_box := box.intersect(region):
                row.append(block.crop(visible_box))
            if row and tile.ends_row:
                yield tile.source.context, PredictionBlock.concatenate(row, axis=1)
                row = []
