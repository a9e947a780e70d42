"""An image-shaped array that is stored in a temporary file."""

import weakref
from collections.abc import Iterator
from math import prod
from pathlib import Path
from tempfile import TemporaryFile
from threading import Lock
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from coalscope.data.micrograph import Pixels, Region, get_row_blocks, normalize_region


class DiskArray:
    """A zero-initialized array of shape (H, W, ...), read and written by ``[a:b, c:d]``.

    It uses file I/O because the pages of a memory map count against the process's resident size.
    The file has no name, so it disappears on `close`, on garbage collection and on a crash.
    """

    def __init__(
        self, shape: tuple[int, ...], dtype: DTypeLike, directory: Path | None = None
    ) -> None:
        self.shape = tuple(shape)
        self.dtype = np.dtype(dtype)
        self._pixel_bytes = prod(self.shape[2:]) * self.dtype.itemsize
        self._lock = Lock()
        self._file = TemporaryFile(dir=directory)  # noqa: SIM115
        self.close = weakref.finalize(self, self._file.close)
        self._file.truncate(prod(self.shape) * self.dtype.itemsize)

    @classmethod
    def from_pixels(cls, source: Pixels, directory: Path | None = None) -> Self:
        """Copy `source` to a file in `directory`, one block of rows at a time."""
        array = cls(source.shape, source[:1].dtype, directory)
        for rows in get_row_blocks(source.shape):
            array[rows] = source[rows]
        return array

    def __getitem__(self, region: Region) -> np.ndarray:
        rows, columns = normalize_region(region, self.shape)
        block = np.empty(self._get_block_shape(rows, columns), self.dtype)
        with self._lock:
            for run in self._seek_runs(block, rows, columns):
                self._file.readinto(run)
        return block

    def __setitem__(self, region: Region, values: ArrayLike) -> None:
        rows, columns = normalize_region(region, self.shape)
        values = np.broadcast_to(values, self._get_block_shape(rows, columns))
        with self._lock:
            for run in self._seek_runs(np.ascontiguousarray(values, self.dtype), rows, columns):
                self._file.write(run)

    def __iter__(self) -> Iterator[np.ndarray]:
        """Yield blocks of whole rows, from the top."""
        return (self[rows] for rows in get_row_blocks(self.shape))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _get_block_shape(self, rows: slice, columns: slice) -> tuple[int, ...]:
        height = max(0, rows.stop - rows.start)
        width = max(0, columns.stop - columns.start)
        return height, width, *self.shape[2:]

    def _seek_runs(self, block: np.ndarray, rows: slice, columns: slice) -> Iterator[memoryview]:
        """Yield each part of `block` that is contiguous in the file, after seeking to it."""
        runs = [block] if block.shape[1] == self.shape[1] else block
        for row, run in enumerate(runs, rows.start):
            self._file.seek((row * self.shape[1] + columns.start) * self._pixel_bytes)
            yield run.reshape(-1).view(np.uint8).data
