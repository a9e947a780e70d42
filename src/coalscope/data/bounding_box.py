"""Axis-aligned rectangles of pixels."""

from typing import NamedTuple


class BoundingBox(NamedTuple):
    """The pixels in rows ``top:bottom`` and columns ``left:right``.

    Examples
    --------
    >>> box = BoundingBox(top=0, left=10, bottom=4, right=30)
    >>> box.size, box.intersect(BoundingBox.from_size((8, 16)))
    ((4, 20), BoundingBox(top=0, left=10, bottom=4, right=16))
    """

    top: int
    left: int
    bottom: int
    right: int

    @classmethod
    def from_size(cls, size: tuple[int, ...]) -> BoundingBox:
        """Return the box that covers an image of shape (H, W, ...)."""
        return cls(0, 0, size[0], size[1])

    @classmethod
    def from_slices(cls, rows: slice, columns: slice) -> BoundingBox:
        """Return the box of two slices that each have a start and a stop."""
        return cls(rows.start, columns.start, rows.stop, columns.stop)

    @property
    def size(self) -> tuple[int, int]:
        """(H, W)."""
        return self.bottom - self.top, self.right - self.left

    @property
    def center(self) -> tuple[float, float]:
        """(row, column)."""
        return (self.top + self.bottom) / 2, (self.left + self.right) / 2

    def to_slices(self, outer: BoundingBox | None = None) -> tuple[slice, slice]:
        """Return its rows and columns in an array that covers `outer`, by default the image."""
        top, left = outer[:2] if outer else (0, 0)
        return slice(self.top - top, self.bottom - top), slice(self.left - left, self.right - left)

    def translate(self, row_count: int, column_count: int) -> BoundingBox:
        """Move it down by `row_count` and right by `column_count`."""
        top, left, bottom, right = self
        return BoundingBox(
            top + row_count, left + column_count, bottom + row_count, right + column_count
        )

    def expand(self, margin: int, image_size: tuple[int, int]) -> BoundingBox:
        """Add `margin` pixels on every side, clipped to an image of `image_size`."""
        return BoundingBox(
            max(0, self.top - margin),
            max(0, self.left - margin),
            min(image_size[0], self.bottom + margin),
            min(image_size[1], self.right + margin),
        )

    def intersect(self, other: BoundingBox) -> BoundingBox | None:
        """Return the intersection with `other`, or None if it is empty."""
        shared = BoundingBox(
            *map(max, self[:2], other[:2], strict=False),
            *map(min, self[2:], other[2:], strict=False),
        )
        return shared if min(shared.size) > 0 else None
