"""Writing a tiled, compressed, pyramidal OME-TIFF from blocks of rows."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from imagecodecs import deflate_encode, delta_encode
from tifffile import TiffWriter

from coalscope._utils.parallel import map_parallel
from coalscope.data.disk_array import DiskArray

TILE_SIDE = 256  # pixels
MAX_LAST_LEVEL_SIDE = 1024  # pixels; levels are added until one fits a screen
MAX_LEVEL_MEMORY_BYTES = 64 * 2**20  # a larger level waits in a temporary file
TILES_PER_TASK = 16  # amortizes the dispatch to a thread
GDAL_NODATA_TAG = 42113


def write_pyramid(
    path: Path,
    channels: Sequence[Iterable[np.ndarray]],
    size: tuple[int, ...],
    dtype: np.dtype,
    *,
    channel_names: Sequence[str],
    pixel_size: float | None,
    description: str = "",
    is_continuous: bool = False,
    bit_depth: int | None = None,
    no_data_value: int | None = None,
) -> None:
    """Write channels that each arrive as blocks of rows, holding one row of tiles at a time.

    `size` is (H, W), or (H, W, 3) for one RGB channel. Each level averages 2 x 2 pixels of the one
    before if `is_continuous`, and otherwise takes every other pixel, as labels require.
    """
    shapes = [size]
    while max(shapes[-1][:2]) > MAX_LAST_LEVEL_SIDE:
        shapes.append(_halve_shape(shapes[-1]))
    is_rgb = len(size) == 3
    metadata: dict[str, Any] = {
        "axes": "CYXS" if is_rgb else "CYX",
        "Channel": {"Name": list(channel_names)},
        "Description": description,
        "PhysicalSizeX": pixel_size,
        "PhysicalSizeY": pixel_size,
        "SignificantBits": bit_depth,
    }
    tags = [] if no_data_value is None else [(GDAL_NODATA_TAG, "s", 0, str(no_data_value), False)]
    uses_predictor = is_continuous and dtype.kind in "iu"
    byte_count = len(channels) * prod(size) * dtype.itemsize
    with TiffWriter(path, bigtiff=byte_count > 2**31, ome=True) as tiff:
        for level, shape in enumerate(shapes):
            is_small = byte_count / 4 ** (level + 1) <= MAX_LEVEL_MEMORY_BYTES
            halves: list[Any] = [
                np.empty(_halve_shape(shape), dtype)
                if is_small
                else DiskArray(_halve_shape(shape), dtype, path.parent)
                for _ in channels
            ]
            groups = chain.from_iterable(
                _split_into_tiles(blocks, shape, half, is_continuous)
                for blocks, half in zip(channels, halves, strict=True)
            )
            encoded = map_parallel(lambda tiles: _encode_tiles(tiles, uses_predictor), groups)
            tiff.write(
                chain.from_iterable(encoded),
                shape=(len(channels), *shape),
                dtype=dtype,
                photometric="rgb" if is_rgb else "minisblack",
                tile=(TILE_SIDE, TILE_SIDE),
                compression="zlib",
                predictor=uses_predictor,
                subifds=None if level else len(shapes) - 1,
                subfiletype=1 if level else 0,
                metadata=None
                if level
                else {key: value for key, value in metadata.items() if value},
                extratags=tags,
                resolution=(1e4 / (pixel_size * 2**level),) * 2 if pixel_size else None,
                resolutionunit="CENTIMETER" if pixel_size else None,
            )
            encoded.close()
            channels = [[half] if is_small else half for half in halves]


def _halve_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return -(-shape[0] // 2), -(-shape[1] // 2), *shape[2:]


def _split_into_tiles(
    blocks: Iterable[np.ndarray], shape: tuple[int, ...], half: Any, is_continuous: bool
) -> Iterator[list[np.ndarray]]:
    """Yield groups of tiles in file order, and store the next level in `half`."""
    group_width = TILES_PER_TASK * TILE_SIDE
    for index, rows in enumerate(_regroup_rows(blocks, shape, half.dtype)):
        reduced = _average_pairs(rows) if is_continuous else rows[::2, ::2]
        top = index * TILE_SIDE // 2
        half[top : top + len(reduced)] = reduced
        for start in range(0, shape[1], group_width):
            lefts = range(start, min(start + group_width, shape[1]), TILE_SIDE)
            yield [rows[:, left : left + TILE_SIDE].copy() for left in lefts]


def _average_pairs(rows: np.ndarray) -> np.ndarray:
    """Average 2 x 2 pixels. An odd last row or column stands for itself."""
    total = rows[::2].astype(np.float32)
    total[: len(rows) // 2] += rows[1::2]
    total[len(rows) // 2 :] *= 2
    mean = total[:, ::2].copy()
    mean[:, : rows.shape[1] // 2] += total[:, 1::2]
    mean[:, rows.shape[1] // 2 :] *= 2
    mean /= 4
    return mean if rows.dtype.kind == "f" else np.rint(mean, out=mean)


def _encode_tiles(tiles: list[np.ndarray], uses_predictor: bool) -> list[bytes]:
    encoded = []
    for tile in tiles:
        if tile.shape[:2] != (TILE_SIDE, TILE_SIDE):
            padding = [(0, TILE_SIDE - side) for side in tile.shape[:2]]
            tile = np.pad(tile, padding + [(0, 0)] * (tile.ndim - 2))
        differences = delta_encode(tile, axis=1) if uses_predictor else tile
        encoded.append(bytes(deflate_encode(differences.data, level=1)))
    return encoded


def _regroup_rows(
    blocks: Iterable[np.ndarray], shape: tuple[int, ...], dtype: np.dtype
) -> Iterator[np.ndarray]:
    """Regroup blocks of any height into rows of tiles, in one buffer that is reused."""
    buffer = np.empty((TILE_SIDE, *shape[1:]), dtype)
    filled = 0
    for block in blocks:
        while len(block):
            count = min(TILE_SIDE - filled, len(block))
            buffer[filled : filled + count] = block[:count]
            block = block[count:]
            filled = (filled + count) % TILE_SIDE
            if not filled:
                yield buffer
    if filled:
        yield buffer[:filled]
