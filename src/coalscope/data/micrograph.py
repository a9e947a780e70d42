"""An image from a microscope, with its metadata."""

from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from coalscope._utils.errors import CoalscopeError
from coalscope._utils.validation import check_image, check_pixel_size
from coalscope.data.tagged import tag_array

type Region = slice | tuple[slice, slice]  # an index into `Pixels`

BLOCK_PIXELS = 2**20  # in one block of rows; bounds the temporaries of a pass over a mosaic


class Pixels(Protocol):
    """Anything that is read by slices, such as an array, a memory map or an open file."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, region: Any, /) -> Any: ...


@dataclass(frozen=True, eq=False)
class Micrograph:
    """Pixels that are read on demand, with their size, their white level and their gaps.

    Estimators take these wherever they take arrays or paths.

    Parameters
    ----------
    pixels : array-like of shape (H, W) or (H, W, C)
        Needs only ``.shape`` and slicing.
    pixel_size : float, optional
        The side of a pixel in µm.
    white : float, optional
        The largest value that the camera gives, where that is known, such as 4095 for 12 bits.
    has_data : array-like of bool, of shape (H, W), optional
        False where nothing was scanned, or where the image is to be left out. Such pixels are
        in no class, no loss and no denominator.
    name : str
        What messages call the image.

    Examples
    --------
    >>> field = Micrograph(np.zeros((40, 60), np.uint8), pixel_size=0.5)
    >>> field.size, field[:10, :20].pixel_size
    ((40, 60), 0.5)
    """

    pixels: Pixels
    pixel_size: float | None = None
    white: float | None = None
    has_data: Pixels | None = None
    name: str = "the image"

    def __post_init__(self) -> None:
        check_pixel_size(self.pixel_size)
        if len(self.shape) not in (2, 3) or 0 in self.shape:
            raise CoalscopeError(
                f"{self.name} must have shape (H, W) or (H, W, C), not {self.shape}."
                + (" If it is flattened, reshape it." if len(self.shape) == 1 else "")
            )
        if self.has_data is not None and tuple(self.has_data.shape) != self.size:
            raise CoalscopeError(
                f"{self.name} is {self.size}, but has_data is {self.has_data.shape}."
            )

    @classmethod
    def of(cls, image: Any, name: str = "the image") -> Micrograph:
        """Wrap an array, with its tags, or an open file. A micrograph is returned as it is."""
        if isinstance(image, Micrograph):
            return image
        if hasattr(image, "micrograph"):  # an open file
            return image.micrograph()
        tags: Any = {tag: getattr(image, tag, None) for tag in ("pixel_size", "white", "has_data")}
        return cls(image if hasattr(image, "shape") else np.asarray(image), **tags, name=name)

    @property
    def shape(self) -> tuple[int, ...]:
        """(H, W) or (H, W, C)."""
        return tuple(self.pixels.shape)

    @property
    def size(self) -> tuple[int, int]:
        """(H, W)."""
        return self.shape[0], self.shape[1]

    def __getitem__(self, region: Region) -> np.ndarray:
        """Read and check ``[a:b]`` or ``[a:b, c:d]``. The result is tagged with the metadata."""
        pixels = check_image(self.pixels[region], self.name)
        return tag_array(
            pixels, pixel_size=self.pixel_size, white=self.white, has_data=self.data_in(region)
        )

    def data_in(self, region: Region = slice(None)) -> np.ndarray | None:
        """Return which pixels of `region` hold data, or None if all do."""
        has_data = None if self.has_data is None else np.asarray(self.has_data[region], bool)
        return None if has_data is None or has_data.all() else has_data

    def loaded(self) -> Micrograph:
        """Return a copy whose pixels are a validated array in memory."""
        return replace(self, pixels=check_image(self.pixels[:], self.name), has_data=self.data_in())


@dataclass(frozen=True)
class OffsetView:
    """A lazy crop of `source`. With a negative `corner`, the larger image that contains it."""

    source: Pixels
    corner: tuple[int, int]
    size: tuple[int, int]

    @classmethod
    def part(cls, source: Pixels, region: Region) -> OffsetView:
        """Return a region of the source, without reading it."""
        rows, columns = normalize_region(region, source.shape)
        size = rows.stop - rows.start, columns.stop - columns.start
        return cls(source, (rows.start, columns.start), size)

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.size, *self.source.shape[2:]

    def __getitem__(self, region: Region) -> np.ndarray:
        spans = zip(normalize_region(region, self.size), self.corner, strict=True)
        rows, columns = (slice(span.start + n, span.stop + n) for span, n in spans)
        is_full_width = columns == slice(0, self.source.shape[1])  # some sources slice only rows
        return self.source[rows if is_full_width else (rows, columns)]


def normalize_region(region: Region, shape: tuple[int, ...]) -> tuple[slice, slice]:
    """Return a region's rows and columns, each with a start and a stop inside the shape."""
    rows, columns = region if isinstance(region, tuple) else (region, slice(None))
    return slice(*rows.indices(shape[0])[:2]), slice(*columns.indices(shape[1])[:2])


def get_row_blocks(shape: tuple[int, ...]) -> list[slice]:
    """Split the rows of an image of shape (H, W, ...) into blocks of about `BLOCK_PIXELS`."""
    height, width = shape[:2]
    step = max(1, BLOCK_PIXELS // max(1, width))
    return [slice(top, min(top + step, height)) for top in range(0, height, step)]
