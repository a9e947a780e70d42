"""The base class of the image readers: one plane of a file, read by regions."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, reduce
from math import prod
from pathlib import Path
from threading import Lock, RLock
from typing import Self

import numpy as np
from cachetools import LRUCache, cached
from numpy.typing import DTypeLike

from coalscope._utils.atomic_write import FilePath
from coalscope._utils.errors import CoalscopeError
from coalscope.data import Micrograph
from coalscope.data.micrograph import Region, get_row_blocks
from coalscope.io.flat_fill import FillMask, find_flat_fill
from coalscope.io.record import Record

type RegionReader = Callable[[slice, slice], np.ndarray]

MAX_SIDE = 500_000  # pixels; larger than any mosaic, so a header that claims more is damaged
MAX_BYTES = 8 * 2**30  # in one allocation
FILL_CACHE_SIZE = 256  # files; a job reopens a mosaic for each region, and the search reads it all


class UnusableFileError(CoalscopeError):
    """A file that cannot be used as requested. The message names it."""


class Raster(ABC):
    """An open image file, read on demand and upright: ``raster[a:b]``, ``raster[a:b, c:d]``.

    `open_image` returns one.

    Attributes
    ----------
    path : Path
        The file.
    size : tuple
        (H, W).
    shape : tuple
        (H, W) or (H, W, 3).
    dtype : numpy.dtype
        The file's own bit depth.
    white : int or None
        The largest value, if the file states that it uses fewer bits than it stores.
    record : Record or None
        The metadata of a label file that coalscope wrote.
    plane_count : int
        The number of images in the file.

    Examples
    --------
    >>> import tempfile
    >>> from coalscope import io
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     io.write_mask(f"{directory}/a.png", np.eye(8, dtype=np.uint8), pixel_size=0.5)
    ...     with io.open_image(f"{directory}/a.png") as raster:
    ...         raster.size, raster.pixel_size(), raster[:2].shape
    ((8, 8), 0.5, (2, 8))
    """

    palette: np.ndarray | None = None
    white: int | None = None
    record: Record | None = None
    description = ""  # of an OME image
    is_lossy = False
    data_bar_height = 0  # rows below the image, which are cropped
    _inversion_level: int | None = None  # the stored value of black in a min-is-white file
    _has_alpha = False
    _no_data_value: float | tuple[int, ...] | None = None

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = RLock()
        self._gap_readers: list[RegionReader] = []  # each is True where there is no data
        self._last_read: tuple[tuple[slice, slice], np.ndarray] | None = None

    @abstractmethod
    def _open_plane(self, plane: int | None) -> None:
        """Read the header of one plane, and end by calling `_set_layout`."""

    @abstractmethod
    def _read_region(self, rows: slice, columns: slice) -> np.ndarray:
        """Return (rows, columns, samples) as stored: gray, index or RGB, and then alpha."""

    @abstractmethod
    def _read_pixel_size(self) -> float | None:
        """Return the pixel size that the format's own fields state."""

    def _read_stage_position(self) -> tuple[float, float] | None:
        """Return the stage's (y, x) in µm, if the format states it."""
        return None

    @abstractmethod
    def close(self) -> None:
        """Release the file, as the end of a ``with`` block does."""

    def _select_plane[Plane](self, planes: Sequence[Plane], index: int | None, axes: str) -> Plane:
        """Return ``planes[index]``. Only a file of one plane allows None."""
        self.plane_count = len(planes)
        self._plane_index = index or 0
        if index is None and len(planes) == 1:
            return planes[0]
        if index is None or not 0 <= index < len(planes):
            raise UnusableFileError(
                f"{self.path} holds {len(planes)} image(s) ({axes}). Choose one with plane=0 to "
                f"plane={len(planes) - 1}, as in read_image(path, plane=0), or with --plane on the "
                "command line."
            )
        return planes[index]

    def _set_layout(
        self, size: tuple[int, int], sample_count: int, dtype: DTypeLike, orientation: int = 1
    ) -> None:
        """Set the stored size, the samples of a pixel and the TIFF or EXIF orientation (1 to 8)."""
        check_sides(self.path, size)
        self._is_transposed = orientation in (5, 6, 7, 8)
        self._row_step = -1 if orientation in (3, 4, 7, 8) else 1
        self._column_step = -1 if orientation in (2, 3, 6, 7) else 1
        self.is_reoriented = orientation in range(2, 9)
        self.size = size[::-1] if self._is_transposed else size
        self._prototype = np.zeros((1, 1, sample_count), dtype)
        converted = self._convert_samples(self._prototype)
        self.shape = (*self.size, *converted.shape[2:])
        self.dtype = converted.dtype
        if self._has_alpha or self._no_data_value is not None:
            self._gap_readers.append(self._find_transparent_pixels)

    def _set_bit_depth(self, bit_depth: int, dtype: np.dtype) -> None:
        """Set `white` if the camera uses only `bit_depth` of the bits of `dtype`."""
        if dtype.kind == "u" and 0 < bit_depth < 8 * dtype.itemsize:
            self.white = 2**bit_depth - 1

    def pixel_size(self) -> float | None:
        """Return the side of a pixel in µm, or None if the file does not state it."""
        with wrap_decoder_errors(self.path):
            return self.record.pixel_size if self.record else self._read_pixel_size()

    def get_stage_position(self) -> tuple[float, float] | None:
        """Return the stage's (y, x) in µm, or None. Its axes need not point as the image's do."""
        with wrap_decoder_errors(self.path):
            return self._read_stage_position()

    def micrograph(self) -> Micrograph:
        """Return the image with its metadata and gaps. It can be read while the file is open."""
        image = self.get_header()
        with suppress(UnusableFileError):  # damaged pixels raise again when they are requested
            if not (self.record or self._gap_readers):  # a file that marks gaps marks them all
                return replace(image, has_data=_find_file_fill(self))
        return image

    def get_header(self) -> Micrograph:
        """Return `micrograph` without decoding any pixel, and so without masking a flat fill."""
        has_data = _ValidityMask(self) if self._gap_readers else None
        return Micrograph(self, self.pixel_size(), self.white, has_data, str(self.path))

    def stored(self, rows: slice = slice(None), columns: slice = slice(None)) -> np.ndarray:
        """Return a region of shape (rows, columns, samples), with palette indices and alpha."""
        return self._read_upright(self._read_cached, (rows, columns), self._prototype)

    def apply_orientation(self, array: np.ndarray) -> np.ndarray:
        """Transpose and flip an array in the file's stored orientation, as the image is."""
        array = array.swapaxes(0, 1) if self._is_transposed else array
        return array[:: self._row_step, :: self._column_step]

    def __getitem__(self, region: Region) -> np.ndarray:
        return self._convert_samples(self._read_upright(self._read_cached, region, self._prototype))

    def _convert_samples(self, stored: np.ndarray) -> np.ndarray:
        """Convert stored samples to gray or RGB, with zero as black."""
        pixels = stored[..., :3] if stored.shape[2] >= 3 else stored[..., 0]
        if self.palette is not None:
            is_gray = (self.palette == self.palette[:, :1]).all()
            return (self.palette[:, 0] if is_gray else self.palette)[pixels.astype(np.uint16)]
        if self._inversion_level is not None:
            return ~pixels if pixels.dtype == bool else self._inversion_level - pixels
        if self._no_data_value is not None and pixels.dtype.kind == "f":  # NaN, or a huge number
            is_gap = np.isclose(pixels, self._no_data_value, 0, 0, equal_nan=True)
            return np.where(is_gap, 0, pixels)
        return np.ascontiguousarray(pixels)

    def _read_upright(self, read: RegionReader, region: Region, like: np.ndarray) -> np.ndarray:
        """Call `read` on the stored part that is `region` of the upright image."""
        slices = region if isinstance(region, tuple) else (region, slice(None))
        if not all(isinstance(part, slice) and part.step in (None, 1) for part in slices):
            raise TypeError(f"An open image is read as [a:b] or [a:b, c:d], not as [{region}].")
        axes = zip(self.size, slices, (self._row_step, self._column_step), strict=True)
        spans = [range(side)[::step][part][::step] for side, part, step in axes]
        if not all(spans):
            return np.empty((*map(len, spans), *like.shape[2:]), like.dtype)
        rows, columns = (slice(span.start, span.stop) for span in spans)
        try:
            with self._lock, wrap_decoder_errors(self.path):
                stored = read(columns, rows) if self._is_transposed else read(rows, columns)
        except MemoryError as error:
            byte_count = prod(self.size) * self._prototype.nbytes
            raise _create_memory_error(self.path, self.size, byte_count) from error
        return self.apply_orientation(stored)

    def _read_cached(self, rows: slice, columns: slice) -> np.ndarray:
        """Cache the last region if it encodes its own gaps, which are requested next."""
        if self._last_read and self._last_read[0] == (rows, columns):
            return self._last_read[1]
        stored = self._read_region(rows, columns)
        if self._find_transparent_pixels in self._gap_readers:
            self._last_read = (rows, columns), stored
        return stored

    def _find_transparent_pixels(self, rows: slice, columns: slice) -> np.ndarray:
        stored = self._read_cached(rows, columns)
        if self._has_alpha:
            is_clear = stored[..., -1] == 0
            return ~is_clear if is_clear.all() and self._is_alpha_unused else is_clear
        key = np.array(self._no_data_value, stored.dtype if stored.dtype.kind == "f" else None)
        is_key = stored[..., :3] == key
        if stored.dtype.kind == "f":
            is_key |= np.isnan(stored[..., :3])
        return reduce(np.logical_and, np.moveaxis(is_key, 2, 0))

    @cached_property
    def _is_alpha_unused(self) -> bool:
        """Some programs write zero throughout for "no alpha"."""
        return not any(self.stored(rows)[..., -1].any() for rows in get_row_blocks(self.size))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _ValidityMask:
    """The `has_data` of an open file, computed for the region that is requested."""

    def __init__(self, raster: Raster) -> None:
        self._raster = raster
        self.shape = raster.size

    def __getitem__(self, region: Region) -> np.ndarray:
        raster = self._raster
        like = np.zeros((1, 1), bool)
        gaps = (raster._read_upright(read, region, like) for read in raster._gap_readers)
        return ~reduce(np.logical_or, gaps)


def get_file_identity(path: Path) -> tuple[Path, int, int, int]:
    """Return a cache key that changes when the file does."""
    status = path.stat()
    return path, status.st_ino, status.st_ctime_ns, status.st_size


@cached(LRUCache(FILL_CACHE_SIZE), lambda r: (get_file_identity(r.path), r._plane_index), Lock())
def _find_file_fill(raster: Raster) -> FillMask | None:
    return find_flat_fill(raster, raster.is_lossy)


@contextmanager
def wrap_decoder_errors(
    path: FilePath, cause: str = "it is truncated, damaged or of an unsupported kind"
) -> Iterator[None]:
    """Convert whatever a decoder raises into an `UnusableFileError` that names `path`."""
    try:
        yield
    except UnusableFileError, ImportError, MemoryError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.filename:
            raise
        raise UnusableFileError(
            f"{path} cannot be read: {cause} ({type(error).__name__}: {error}). "
            "Copy or export it again."
        ) from error


def check_sides(path: FilePath, size: Sequence[int]) -> None:
    """Reject a `size` that is empty or exceeds `MAX_SIDE`."""
    if not all(0 < side <= MAX_SIDE for side in size):
        raise UnusableFileError(
            f"{path} claims {size[1]} x {size[0]} pixels, but the limit is 1 to {MAX_SIDE:,} a "
            "side. Its header may be damaged."
        )


def check_allocation(path: FilePath, shape: Sequence[int], itemsize: int) -> None:
    """Reject an array of `shape` that exceeds the memory limit."""
    if (byte_count := prod(shape) * itemsize) > _get_memory_limit():
        raise _create_memory_error(path, shape, byte_count)


def _get_memory_limit() -> int:
    """Return `MAX_BYTES`, or the process's address space limit if that is lower."""
    with suppress(ImportError):  # Windows has no such limit
        import resource

        if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) > 0:
            return min(limit, MAX_BYTES)
    return MAX_BYTES


def _create_memory_error(path: FilePath, shape: Sequence[int], byte_count: int) -> CoalscopeError:
    return UnusableFileError(
        f"{path} needs {byte_count / 2**30:,.1f} GiB at once for {shape[1]} x {shape[0]} pixels, "
        f"but the limit is {_get_memory_limit() / 2**30:.1f} GiB, or the free memory if that is "
        "less. Export it as a tiled TIFF, which io.open_image and segment read in parts."
    )
