"""Reading a region of a TIFF page without decoding the rest."""

from collections.abc import Iterable, Iterator
from itertools import batched, product
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from coalscope._utils.parallel import map_parallel
from coalscope.io.raster import UnusableFileError, check_allocation

MIN_PARALLEL_BYTES = 2**21  # a smaller region decodes faster than a thread pool starts
TASK_PIXELS = 2**18  # decoded in one task; groups strips of a single row


class _Segment(NamedTuple):
    number: int
    data: bytes | None  # None if it is cached, or if a sparse file omits it
    rows: slice
    columns: slice
    target: np.ndarray  # the view of the result that receives those rows and columns


class PageReader:
    """Reads regions of one page, for any compression and any segments (strips or tiles)."""

    def __init__(self, path: Path, page: Any) -> None:
        self._path = path
        self._page = page
        self._keyframe = keyframe = page.keyframe
        self._file = page.parent.filehandle
        self._plane_count, _, self._height, self._width, self._sample_count = keyframe.shaped
        self._segment_height = keyframe.tilelength or min(keyframe.rowsperstrip, self._height)
        self._segment_width = keyframe.tilewidth or self._width
        self._grid_shape = (
            -(-self._height // self._segment_height),
            -(-self._width // self._segment_width),
        )
        self._segment_cache: dict[int, np.ndarray | None] = {}
        self.is_sparse = 0 in page.databytecounts
        self._check_truncation()

    def _check_truncation(self) -> None:
        """Detect a truncated file now, not after most of it has been segmented."""
        ends = list(map(sum, zip(self._page.dataoffsets, self._page.databytecounts, strict=True)))
        if len(ends) < prod(self._keyframe.chunked) or max(ends) > self._file.size:
            raise UnusableFileError(
                f"{self._path} is truncated: it lacks some of the {self._width} x {self._height} "
                "pixels that its header claims. Copy or export it again."
            )

    def read(self, rows: slice, columns: slice) -> np.ndarray:
        """Return a region of shape (rows, columns, samples)."""
        size = rows.stop - rows.start, columns.stop - columns.start
        dtype = self._keyframe.dtype
        is_raw = self._keyframe.is_final and self._page.is_contiguous
        pixel_bytes = self._plane_count * self._sample_count * dtype.itemsize
        check_allocation(self._path, size, pixel_bytes)
        if not is_raw:
            check_allocation(self._path, (self._segment_height, self._segment_width), pixel_bytes)
        if size == (self._height, self._width):  # tifffile decodes a whole page on several threads
            planes = self._page.asarray(squeeze=False)[:, 0]
        else:
            planes = np.zeros((self._plane_count, *size, self._sample_count), dtype)
            (self._fill_raw if is_raw else self._fill_decoded)(planes, rows, columns)
        return planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, -1)

    def read_all(self) -> np.ndarray:
        return self.read(slice(0, self._height), slice(0, self._width))

    def find_missing_pixels(self, rows: slice, columns: slice) -> np.ndarray:
        """Return which pixels lie in segments that a sparse file omits."""
        is_missing = ~np.reshape(self._page.databytecounts, (-1, *self._grid_shape)).any(axis=0)
        segment_rows = np.r_[rows] // self._segment_height
        return is_missing[segment_rows][:, np.r_[columns] // self._segment_width]

    def _fill_raw(self, planes: np.ndarray, rows: slice, columns: slice) -> None:
        """Read uncompressed pixels in place, even from the middle of one huge strip."""
        dtype = self._keyframe.dtype.newbyteorder(self._page.parent.byteorder)
        for plane, row in np.ndindex(planes.shape[:2]):
            pixel = (plane * self._height + rows.start + row) * self._width + columns.start
            self._file.seek(self._page.dataoffsets[0] + pixel * self._sample_count * dtype.itemsize)
            self._file.read_array(dtype, planes[plane, row].size, out=planes[plane, row].ravel())

    def _fill_decoded(self, planes: np.ndarray, rows: slice, columns: slice) -> None:
        """Read segments in file order on this thread, and decode and copy them on a pool."""
        row_count, column_count = self._grid_shape
        cached = self._segment_cache
        self._segment_cache = {}

        def read_segments() -> Iterator[_Segment]:
            for plane, (i, target_rows, source_rows), (
                j,
                target_columns,
                source_columns,
            ) in product(
                range(self._plane_count),
                _split_span(rows, self._segment_height),
                _split_span(columns, self._segment_width),
            ):
                index = (plane * row_count + i) * column_count + j
                self._file.seek(self._page.dataoffsets[index])
                data = (
                    None if index in cached else self._file.read(self._page.databytecounts[index])
                )
                target = planes[plane, target_rows, target_columns]
                yield _Segment(index, data or None, source_rows, source_columns, target)

        def copy_segments(segments: Iterable[_Segment]) -> None:
            for segment in segments:
                pixels = (
                    cached.pop(segment.number)
                    if segment.number in cached
                    else self._decode_segment(segment)
                )
                if segment.rows.stop < self._segment_height:  # the next block starts in it
                    self._segment_cache[segment.number] = pixels
                if pixels is not None:
                    segment.target[...] = pixels[0, segment.rows, segment.columns]

        if planes.nbytes < MIN_PARALLEL_BYTES:
            copy_segments(read_segments())
        else:
            batch_size = max(1, TASK_PIXELS // (self._segment_height * self._segment_width))
            list(map_parallel(copy_segments, batched(read_segments(), batch_size, strict=False)))

    def _decode_segment(self, segment: _Segment) -> np.ndarray | None:
        tables = {"jpegtables": self._page.jpegtables, "jpegheader": self._keyframe.jpegheader}
        return self._keyframe.decode(segment.data, segment.number, **tables)[0]


def _split_span(span: slice, step: int) -> list[tuple[int, slice, slice]]:
    """For each segment under `span`: its index, its slice of the span, and its own slice."""
    parts = []
    for edge in range(span.start - span.start % step, span.stop, step):
        start = max(span.start, edge)
        stop = min(span.stop, edge + step)
        target = slice(start - span.start, stop - span.start)
        parts.append((edge // step, target, slice(start - edge, stop - edge)))
    return parts
