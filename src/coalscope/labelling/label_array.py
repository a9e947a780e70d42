"""The tile grid of an image, and a sparse array of the classes that are painted on it."""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import UInt8

from coalscope import io
from coalscope.data import BoundingBox, Legend
from coalscope.data.tagged import get_label_dtype, map_labels
from coalscope.io.label_files import write_labels
from coalscope.tiling import spans

TILE_SIZE = 1024  # pixels; the unit of storage, training and prediction in the window
TILE_MARGIN = 16  # pixels of context that the network gets around a tile
_MAX_FIELD_TILES = 4  # along a side; a longer image is a mosaic
_VIEWPORT_TILES = 3  # along a side of the part of a mosaic that is held in memory
_NUMBER_COUNT = 256  # of values of a class number

type Size = tuple[int, int]
type Position = tuple[float, float]  # (row, column)
# The class number of ``legend.classes[k]`` is k + 1. Unpainted pixels are 0.
ClassNumbers = UInt8[np.ndarray, "H W"]


def list_tiles(size: Size, region: BoundingBox | None = None) -> list[BoundingBox]:
    """Split an image into nearly equal tiles, and return those that intersect `region`.

    Examples
    --------
    >>> [tile.size for tile in list_tiles((1024, 1360))]
    [(1024, 680), (1024, 680)]
    """
    bounds = (region or BoundingBox.from_size(size)).to_slices()
    row_spans, column_spans = (
        [
            span
            for span in spans(side, TILE_SIZE)
            if bound.start < span.stop
            if span.start < bound.stop
        ]
        for side, bound in zip(size, bounds, strict=True)
    )
    return [BoundingBox.from_slices(*pair) for pair in product(row_spans, column_spans)]


def get_viewport_box(center: Position, size: Size) -> BoundingBox:
    """Return the region to hold in memory: a whole field, or a mosaic's tiles around `center`."""
    return BoundingBox.from_slices(*map(_get_viewport_span, center, size, strict=True))


def is_mosaic(size: Size) -> bool:
    """Return whether an image of `size` is too large to be held whole."""
    return get_viewport_box((0, 0), size).size != size


def count_class_numbers(numbers: ClassNumbers) -> np.ndarray:
    """Return the pixel count of each class number from 0 to 255. That of 0 is left at zero."""
    return np.bincount(numbers[numbers > 0], minlength=_NUMBER_COUNT)


class _CompressedTile(NamedTuple):
    data: bytes
    counts: np.ndarray


@dataclass(frozen=True, eq=False)
class SparseLabelArray:
    """The class numbers of one image. Only painted tiles are stored, compressed.

    It is immutable, so one thread can save it or train on it while another paints its successor.

    Examples
    --------
    >>> empty = SparseLabelArray((9000, 9000))
    >>> labels = empty.replace_region(BoundingBox(0, 0, 2, 3), np.ones((2, 3), np.uint8))
    >>> len(labels.tiles), int(labels.counts[1])
    (1, 6)
    """

    size: Size
    tiles: Mapping[BoundingBox, _CompressedTile] = field(default_factory=dict)

    @classmethod
    def from_mask(cls, mask: np.ndarray, class_numbers: Mapping[int, int]) -> Self:
        """Convert `mask`, given the class number of each of its labels that is a class."""
        size = len(mask), mask.shape[1]
        tiles = {}
        for tile in list_tiles(size):
            numbers = map_labels(mask[tile.to_slices()], class_numbers, default=0, dtype=np.uint8)
            if numbers.any():
                tiles[tile] = _encode_tile(numbers)
        return cls(size, tiles)

    @property
    def counts(self) -> np.ndarray:
        """The pixel count of each class number."""
        return sum((tile.counts for tile in self.tiles.values()), np.zeros(_NUMBER_COUNT, int))

    def select_painted_classes(self, legend: Legend) -> Legend:
        """Return `legend`, restricted to the classes that occur in this array."""
        counts = self.counts
        return legend.only(label for n, label in enumerate(legend.classes, 1) if counts[n])

    def read_region(self, region: BoundingBox) -> ClassNumbers:
        """Return the class numbers in `region`."""
        numbers = np.zeros(region.size, np.uint8)
        for tile, compressed in self.tiles.items():
            if shared := tile.intersect(region):
                values = np.frombuffer(zlib.decompress(compressed.data), np.uint8)
                numbers[shared.to_slices(region)] = values.reshape(tile.size)[
                    shared.to_slices(tile)
                ]
        return numbers

    def replace_region(self, region: BoundingBox, numbers: ClassNumbers) -> SparseLabelArray:
        """Return a copy with `numbers` in `region`. Unchanged tiles are shared."""
        tiles = dict(self.tiles)
        for tile in list_tiles(self.size, region):
            shared = tile.intersect(region) or tile
            values = self.read_region(tile)
            new_values = numbers[shared.to_slices(region)]
            if not np.array_equal(values[shared.to_slices(tile)], new_values):
                values[shared.to_slices(tile)] = new_values
                tiles[tile] = _encode_tile(values)
        painted = {
            tile: compressed for tile, compressed in tiles.items() if compressed.counts.any()
        }
        return SparseLabelArray(self.size, painted)

    def list_changed_tiles(self, previous: SparseLabelArray) -> list[BoundingBox]:
        """Return the tiles that were painted or erased since `previous`."""
        tiles = sorted({*self.tiles, *previous.tiles})
        return [tile for tile in tiles if self.tiles.get(tile) is not previous.tiles.get(tile)]

    def write_file(self, path: Path, labels: Sequence[int], record: io.Record) -> None:
        """Write a label file in which class number n has the value ``labels[n]``."""
        table = np.array(labels, get_label_dtype(labels))
        height, width = self.size
        boxes = (
            BoundingBox.from_slices(rows, slice(0, width)) for rows in spans(height, TILE_SIZE)
        )
        blocks = (table[self.read_region(box)] for box in boxes)
        write_labels(path, blocks, self.size, table.dtype, record)


def get_painted_numbers(arrays: Iterable[SparseLabelArray]) -> set[int]:
    """Return the class numbers that occur in any of `arrays`."""
    return {int(number) for labels in arrays for number in np.flatnonzero(labels.counts)}


def _encode_tile(numbers: ClassNumbers) -> _CompressedTile:
    return _CompressedTile(zlib.compress(numbers.tobytes(), level=1), count_class_numbers(numbers))


def _get_viewport_span(center: float, side: int) -> slice:
    tile_spans = spans(side, TILE_SIZE)
    if len(tile_spans) <= _MAX_FIELD_TILES:
        return slice(0, side)
    first = int(center // tile_spans[0].stop) - _VIEWPORT_TILES // 2
    first = min(max(0, first), len(tile_spans) - _VIEWPORT_TILES)
    return slice(tile_spans[first].start, tile_spans[first + _VIEWPORT_TILES - 1].stop)
