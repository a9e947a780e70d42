"""Applying a function to overlapping tiles of an image of any size, and blending the results."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched, chain
from typing import Any

import numpy as np

from coalscope._utils.errors import CoalscopeError
from coalscope._utils.parallel import map_parallel
from coalscope.data.micrograph import Pixels, get_row_blocks

type TileFunction = Callable[[np.ndarray], Any]
type Layout = tuple[list[int], np.ndarray]
type Bands = Iterator[tuple[int, np.ndarray]]

# A compiled function is compiled again for each shape, so a tile's side is quantized.
_SIDE_COUNT_SINGLE = 4  # possible sides where one tile covers the axis
_SIDE_COUNT_MULTIPLE = 16  # possible sides where several tiles each repeat the padding
_SHORT_SIDE_RATIO = 9 / 16  # of `size`, for the shorter side of `two_sides`


@dataclass(frozen=True)
class Tiling:
    """How an image is divided into tiles.

    Parameters
    ----------
    size : int
        The longest side of a tile. A shorter side is used where as few tiles cover the image.
    overlap : int
        The minimum number of pixels that neighboring tiles share, at most half of `size`.
    align : int
        The origins and sides of tiles are multiples of this. If it is a network's total stride,
        every tile pools the same pixels together.
    batch_size : int
        The number of tiles in each call.
    threads : int
        The number of concurrent calls. More than one requires a thread-safe function.
    two_sides : bool
        Whether each side is either `size` or a little over half of it, so that a compiled function
        gets at most four shapes. It costs about a fifth more pixels on images of a few tiles.
    min_size : int
        The shortest side of a tile. If it equals `size`, all tiles have one shape.

    Examples
    --------
    >>> Tiling(size=64, overlap=16).layout(160)[0]
    [0, 48, 96]
    """

    size: int = 512
    overlap: int = 32
    align: int = 1
    batch_size: int = 1
    threads: int = 1
    two_sides: bool = False
    min_size: int = 1

    def __post_init__(self) -> None:
        for name in "align", "batch_size", "threads":
            if (value := getattr(self, name)) < 1:
                raise CoalscopeError(f"The tiles' {name} must be positive, not {value}.")
        if self.size < 1 or self.size % self.align:
            raise CoalscopeError(
                f"The tile size must be a positive multiple of {self.align}, not {self.size}."
            )
        if self.overlap < 0 or 2 * round_up(self.overlap, self.align) > self.size:
            raise CoalscopeError(
                f"The tile overlap, rounded up to a multiple of {self.align}, must be from 0 to "
                f"half the tile size of {self.size}, not {self.overlap}."
            )

    def layout(self, length: int) -> Layout:
        """Position the tiles along one axis.

        Parameters
        ----------
        length : int
            The number of pixels on the axis.

        Returns
        -------
        starts : list of int
            The first pixel of each tile.
        weights : array of shape (tiles, side)
            Each tile's blending weight at each of its pixels. The weights at a pixel sum to 1.
        """
        length = round_up(length, self.align)
        overlap = round_up(self.overlap, self.align)
        side = max(self._choose_side(length, overlap), round_up(self.min_size, self.align))
        tile_count = _count_tiles(length, side, overlap)
        last_step = max(0, length - side) // self.align
        starts = [
            index * last_step // max(1, tile_count - 1) * self.align for index in range(tile_count)
        ]
        return starts, _compute_blending_weights(starts, side)

    def touching(self, span: slice, length: int) -> tuple[slice, Layout]:
        """Find the tiles that intersect part of an axis.

        Parameters
        ----------
        span : slice
            The part of the axis, with a start and a stop.
        length : int
            The number of pixels on the whole axis.

        Returns
        -------
        extent : slice
            The pixels under those tiles.
        layout : tuple
            As from `layout`, with the starts relative to ``extent.start``.
        """
        starts, weights = self.layout(length)
        side = weights.shape[1]
        indices = [k for k, start in enumerate(starts) if span.start - side < start < span.stop]
        extent = slice(starts[indices[0]], min(starts[indices[-1]] + side, length))
        return extent, ([starts[index] - extent.start for index in indices], weights[indices])

    def _choose_side(self, length: int, overlap: int) -> int:
        if self.two_sides:
            short_side = round_up(int(self.size * _SHORT_SIDE_RATIO) or 1, self.align)
            sides = self.size, min(self.size, short_side)
            return min(sides, key=lambda side: side * _count_tiles(length, side, overlap))
        tile_count = _count_tiles(length, self.size, overlap)
        required_side = -(-(length + (tile_count - 1) * overlap) // tile_count)
        step = -(-self.size // (_SIDE_COUNT_SINGLE if tile_count == 1 else _SIDE_COUNT_MULTIPLE))
        return min(self.size, round_up(required_side, round_up(step, self.align)))


def blend_bands(
    function: TileFunction,
    source: Pixels,
    tiling: Tiling | None = None,
    layouts: tuple[Layout, Layout] | None = None,
) -> Bands:
    """Apply a function to overlapping tiles, and yield the blended result from top to bottom.

    One row of tiles is in memory at a time. Tiles that extend past the image are padded by
    reflection.

    Parameters
    ----------
    function : callable
        Maps tiles ``(n, h, w, ...)`` to results ``(n, h, w, ...)``.
    source : array-like of shape (H, W) or (H, W, C)
        Needs only ``.shape`` and ``source[a:b]``. Each row is read once, from the top.
    tiling : Tiling, optional
        By default, tiles of 512 pixels that overlap by 32.
    layouts : pair of layouts, optional
        The tiles along the rows and the columns, where `source` is part of a larger image and must
        share its tiles. By default, ``tiling.layout`` of the height and the width.

    Yields
    ------
    first_row : int
        The index of the band's first row.
    band : float32 array of shape (rows, W, ...)
        The blended results of those rows.

    Examples
    --------
    >>> [(top, band.shape) for top, band in blend_bands(np.sqrt, np.ones((6, 9)), Tiling(4, 2))]
    [(0, (2, 9)), (2, (4, 9))]
    """
    tiling = tiling or Tiling()
    height, width = source.shape[:2]
    (tops, row_weights), (lefts, column_weights) = layouts or map(tiling.layout, (height, width))
    tile_height, tile_width = tile_shape = row_weights.shape[1], column_weights.shape[1]
    batches = batched(read_tiles(source, tops, lefts, tile_shape), tiling.batch_size, strict=False)
    apply_function = partial(_apply_function, function, (tiling.batch_size, *tile_shape))
    results = chain.from_iterable(map_parallel(apply_function, batches, tiling.threads))
    total = None
    for top, next_top, row_weight in zip(tops, [*tops[1:], height], row_weights, strict=True):
        for left, column_weight, result in zip(lefts, column_weights, results, strict=False):
            if total is None:  # in the results' memory order, which NumPy adds fastest
                shape = (tile_height, lefts[-1] + tile_width, *result.shape[2:])
                total = np.zeros_like(result, np.float32, shape=shape)
            weight = np.expand_dims(np.outer(row_weight, column_weight), (*range(2, result.ndim),))
            total[:, left : left + tile_width] += weight * result
        assert total is not None
        final_count = next_top - top
        for rows in get_row_blocks((final_count, width)):
            yield top + rows.start, total[rows, :width].copy("K")
        total[: tile_height - final_count] = total[final_count:]
        total[tile_height - final_count :] = 0


def blend_tiles(function: TileFunction, image: Pixels, tiling: Tiling | None = None) -> np.ndarray:
    """Return the whole result of `blend_bands` as one array.

    Parameters
    ----------
    function, image, tiling
        As for `blend_bands`.

    Returns
    -------
    float32 array of shape (H, W, ...)
        The blended results.

    Examples
    --------
    >>> blend_tiles(lambda tiles: tiles + 1, np.zeros((2, 3)), Tiling(size=2, overlap=1))
    array([[1., 1., 1.],
           [1., 1., 1.]], dtype=float32)
    """
    return join_bands(blend_bands(function, image, tiling), image.shape[0])


def join_bands(bands: Iterable[tuple[int, np.ndarray]], height: int) -> np.ndarray:
    """Copy (first row, band) pairs, from the top, into one array of `height` rows."""
    for top, band in bands:
        if top == 0:
            joined = np.empty((height, *band.shape[1:]), band.dtype)
        joined[top : top + len(band)] = band
    return joined


def read_tiles(
    source: Pixels, tops: Sequence[int], lefts: Sequence[int], shape: tuple[int, int]
) -> Iterator[list[np.ndarray]]:
    """Yield each tile in row-major order, as views for `assemble_tile`. Each row is read once."""
    bands: list[tuple[int, np.ndarray]] = []
    read_count = 0
    for top in tops:
        # The overlap is copied, so that the rest of the previous band can be freed.
        bands = [
            (max(start, top), band[max(0, top - start) :].copy())
            for start, band in bands
            if start + len(band) > top
        ]
        start = max(read_count, top)
        read_count = min(top + shape[0], source.shape[0])
        bands.append((start, np.asarray(source[start:read_count])))
        for left in lefts:
            yield [band[:, left : left + shape[1]] for _, band in bands]


def assemble_tile(parts: Sequence[np.ndarray], out: np.ndarray) -> None:
    """Concatenate the rows in `parts` into `out`, padding by reflection if they are too small."""
    if (sum(map(len, parts)), parts[0].shape[1]) == out.shape[:2]:
        np.concatenate(parts, out=out, casting="unsafe")
    else:
        out[...] = pad_to(np.concatenate(parts), out.shape[:2])


def pad_to(image: np.ndarray, shape: tuple[int, int], fill: int | None = None) -> np.ndarray:
    """Pad `image` at the bottom and right to `shape`, with `fill` or by default by reflection."""
    if image.shape[:2] == shape:
        return image
    padding = [(0, shape[0] - image.shape[0]), (0, shape[1] - image.shape[1])]
    padding += [(0, 0)] * (image.ndim - 2)
    if fill is None:
        return np.pad(image, padding, mode="symmetric")
    return np.pad(image, padding, constant_values=fill)


def spans(length: int, longest: int, multiple: int = 1) -> list[slice]:
    """Split `length` into nearly equal slices of about `longest` that start at a `multiple`."""
    span_count = -(-length // longest)
    step = round_up(-(-length // span_count), multiple)
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def round_up(number: int, multiple: int) -> int:
    """Return the least multiple of `multiple` that is not below `number`."""
    return -(-number // multiple) * multiple


def _count_tiles(length: int, side: int, overlap: int) -> int:
    return max(1, -(-(length - overlap) // max(1, side - overlap)))


def _compute_blending_weights(starts: list[int], side: int) -> np.ndarray:
    """Weight by the squared distance from the tile's border, where its context is smallest."""
    distances = np.minimum(np.arange(side), np.arange(side)[::-1]) + 0.5
    positions = np.add.outer(starts, np.arange(side))
    totals = np.bincount(positions.ravel(), np.tile(distances**2, len(starts)))
    return (distances**2 / totals[positions]).astype(np.float32)


def _apply_function(
    function: TileFunction, shape: tuple[int, int, int], tiles: Sequence[list[np.ndarray]]
) -> np.ndarray:
    """Call `function` on a batch of `shape` (n, h, w), which repeats its last tile if short."""
    batch = np.empty((*shape, *tiles[0][0].shape[2:]), tiles[0][0].dtype)
    for index, out in enumerate(batch):
        assemble_tile(tiles[min(index, len(tiles) - 1)], out)
    results = np.asarray(function(batch))
    if results.shape[:3] != shape:
        raise CoalscopeError(
            f"The function must keep the number, height and width of the tiles, {shape}, "
            f"but it returned shape {results.shape}."
        )
    return results[: len(tiles)]
