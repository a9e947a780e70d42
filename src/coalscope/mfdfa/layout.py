"""Where the windows lie: index tables that let one compiled kernel serve every scale.

A *band* is a run of rows, or of columns, given by its start and size. A window is where a row band
crosses a column band. Windows are pooled by scale and by the *cell* that holds their centre, and
are packed into *chunks* that never mix pools. A large image is cut into overlapping *tiles*, which
bounds the working memory.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

import jax
import numpy as np

CHUNK_SIZE = 32  # windows; a multiple of the SIMD width, with little padding at large scales
_MAX_TILE_CORE = 1024  # pixels; bounds the working memory

type Shape = tuple[int, int]


class Scale(NamedTuple):
    """A window size, and whether the image is partitioned from 1 corner or from 4."""

    size: int
    corners: int


class Tile(NamedTuple):
    """The windows of one tile, in its own coordinates."""

    origin: Any  # (2,)
    row_bands: Any  # (2, bands): start and size
    column_bands: Any  # (2, bands)
    row_band: Any  # (chunks, CHUNK_SIZE): each window's index in row_bands
    column_band: Any  # (chunks, CHUNK_SIZE)
    size: Any  # (chunks, 1)
    length: Any  # (chunks, 1): the rest of a chunk is padding
    scale: Any  # (chunks,)
    cell: Any  # (chunks,)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Layout:
    """An image's tiles, stacked on a first axis."""

    tiles: Tile
    tile_shape: Shape = field(metadata={"static": True})
    cells: Shape = field(metadata={"static": True})
    scale_count: int = field(metadata={"static": True})
    max_scale: int = field(metadata={"static": True})


class _Span(NamedTuple):
    """One tile along one axis: its extent, and the part of each cell that it covers."""

    start: int
    length: int
    borders: np.ndarray


class _Bands(NamedTuple):
    table: np.ndarray  # (2, bands)
    first: np.ndarray  # (scale, cell): where the cell's bands begin in the table
    number: np.ndarray  # (scale, cell)


@lru_cache(maxsize=8)
def build_layout(
    shape: Shape, scales: tuple[Scale, ...], canvas: Shape | None = None, cell: int | None = None
) -> Layout:
    """Index the windows of an image, as one cell or as square cells of side `cell`.

    For pixels that are padded to a `canvas`, the tables are sized for the canvas, so that all
    images on it share a compilation.
    """
    max_scale = max(scale.size for scale in scales)
    canvas = canvas or shape
    row_spans, column_spans = (_split_axis(length, max_scale, cell or length) for length in canvas)
    spans = list(product(row_spans, column_spans))
    tables = [_build_tile(shape, scales, *pair) for pair in spans]
    largest_tables = (
        tables
        if shape == canvas
        else tables + [_build_tile(canvas, scales, *pair) for pair in spans]
    )
    tiles = Tile(
        *map(
            _stack_tables,
            zip(*tables, strict=True),
            zip(*largest_tables, strict=True),
            strict=False,
        )
    )
    with jax.ensure_compile_time_eval():  # the cache must not keep a tracer
        tiles = jax.device_put(tiles)
    return Layout(
        tiles,
        tile_shape=(row_spans[0].length, column_spans[0].length),
        cells=(len(row_spans[0].borders) - 1, len(column_spans[0].borders) - 1),
        scale_count=len(scales),
        max_scale=max_scale,
    )


def _split_axis(length: int, max_scale: int, cell: int) -> list[_Span]:
    """Split an axis equally among tiles, each with a margin for the largest window."""
    max_core = max(_MAX_TILE_CORE, max_scale)
    count = 1 if length <= max_core + max_scale else -(-length // max_core)
    core = -(-length // count)
    side = min(length, core + max_scale + 1)
    borders = np.arange(0, length + cell, cell)
    return [
        _Span(
            start=min(max(edge - (max_scale + 1) // 2, 0), length - side),
            length=side,
            borders=borders.clip(edge, edge + core),
        )
        for edge in range(0, length, core)
    ]


def _build_bands(length: int, scales: Sequence[Scale], span: _Span) -> _Bands:
    tables, counts = [], []
    for size, corners in scales:
        starts = np.arange(length // size) * size
        if corners == 4:  # from the far end too
            starts = np.sort(np.concatenate([starts, starts + length % size]))
        cuts = np.searchsorted(starts + size / 2, span.borders)
        local_starts = starts[cuts[0] : cuts[-1]] - span.start
        tables.append([local_starts, np.full_like(local_starts, size)])
        counts.append(np.diff(cuts))
    count = np.array(counts)
    return _Bands(np.hstack(tables), _compute_offsets(count.ravel()).reshape(count.shape), count)


def _build_tile(shape: Shape, scales: Sequence[Scale], row_span: _Span, column_span: _Span) -> Tile:
    rows, columns = (
        _build_bands(shape[0], scales, row_span),
        _build_bands(shape[1], scales, column_span),
    )
    window_counts = rows.number[:, :, None] * columns.number[:, None, :]
    chunk_counts = -(-window_counts.ravel() // CHUNK_SIZE)
    pool = np.repeat(np.arange(window_counts.size), chunk_counts)[:, None]
    scale, i, j = np.indices(window_counts.shape).reshape(3, -1)[:, pool]
    first = CHUNK_SIZE * (np.arange(len(pool))[:, None] - _compute_offsets(chunk_counts)[pool])
    length = np.minimum(window_counts[scale, i, j] - first, CHUNK_SIZE)
    row, column = np.divmod(first + np.arange(CHUNK_SIZE) % length, columns.number[scale, j])
    tile = Tile(
        origin=(row_span.start, column_span.start),
        row_bands=rows.table,
        column_bands=columns.table,
        row_band=rows.first[scale, i] + row,
        column_band=columns.first[scale, j] + column,
        size=np.array(scales)[scale, 0],
        length=length,
        scale=scale.ravel(),
        cell=(i * window_counts.shape[2] + j).ravel(),
    )
    return Tile(*(np.asarray(table, np.int32) for table in tile))


def _compute_offsets(counts: np.ndarray) -> np.ndarray:
    return np.cumsum(counts) - counts


def _stack_tables(tables: Sequence[np.ndarray], largest_tables: Sequence[np.ndarray]) -> np.ndarray:
    stacked = np.zeros((len(tables), *np.max([t.shape for t in largest_tables], axis=0)), np.int32)
    for target, table in zip(stacked, tables, strict=True):
        target[tuple(map(slice, table.shape))] = table
    return stacked
