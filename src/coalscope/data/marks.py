"""Annotations of images that a model stores: excluded regions and scale bar measurements."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from coalscope.data.micrograph import Micrograph, Pixels, Region, normalize_region

type Edges = tuple[int, int, int, int]  # top, left, bottom, right; a plain tuple in model files


@dataclass(frozen=True)
class Mark:
    """An excluded region or a pixel size, and the images that it applies to.

    A model stores these as ``marks_``, and the inference plan applies them.

    Parameters
    ----------
    sizes : tuple of (H, W)
        The image sizes that it applies to. It was drawn on an image of the first.
    image_id : str, optional
        The hash of the only file that it applies to.
    box : (top, left, bottom, right), optional
        The excluded region. In an image of another size, it keeps its distance from the nearest
        corner.
    pixel_size : float, optional
        The measured pixel size in µm.
    stated : float, optional
        The pixel size that the marked file states. A file that states another keeps its own.

    Examples
    --------
    >>> field = Micrograph(np.zeros((40, 60)))
    >>> Mark(((40, 60),), pixel_size=0.5).applies_to(field, "")
    True
    """

    sizes: tuple[tuple[int, int], ...]
    image_id: str = ""
    box: Edges | None = None
    pixel_size: float | None = None
    stated: float | None = None

    def applies_to(self, image: Micrograph, image_id: str) -> bool:
        """Return whether this applies to `image`, as read from a file with hash `image_id`."""
        has_same_scale = self.box is not None or image.pixel_size == self.stated
        return image.size in self.sizes and self.image_id in ("", image_id) and has_same_scale

    def to_json(self) -> dict[str, Any]:
        """Return the fields as JSON values."""
        return {
            "sizes": [list(size) for size in self.sizes],
            "image_id": self.image_id,
            "box": self.box and list(self.box),
            "pixel_size": self.pixel_size,
            "stated": self.stated,
        }

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Self:
        """Invert `to_json`."""
        return cls(
            sizes=tuple(map(tuple, record["sizes"])),
            image_id=record.get("image_id", ""),
            box=record.get("box") and tuple(record["box"]),
            pixel_size=record.get("pixel_size"),
            stated=record.get("stated"),
        )


@dataclass(frozen=True)
class ImageMarks:
    """The combined effect of marks on one image."""

    boxes: tuple[Edges, ...] = ()
    pixel_size: float | None = None

    @classmethod
    def from_marks(cls, image: Micrograph, image_id: str, marks: Iterable[Mark]) -> Self:
        """Combine the `marks` that apply to `image`. Of several pixel sizes, the last is used."""
        marks = [mark for mark in marks if mark.applies_to(image, image_id)]
        boxes = [_move_box(mark.box, mark.sizes[0], image.size) for mark in marks if mark.box]
        pixel_sizes = [mark.pixel_size for mark in marks if mark.pixel_size]
        return cls(tuple(boxes), pixel_sizes[-1] if pixel_sizes else None)

    def apply(self, image: Micrograph) -> Micrograph:
        """Return `image` with the marked pixel size, and with no data in the boxes."""
        if self.boxes:
            image = replace(image, has_data=_DataMask(self.boxes, image.size, image.has_data))
        return replace(image, pixel_size=self.pixel_size or image.pixel_size)


def _move_box(box: Edges, old_size: tuple[int, int], new_size: tuple[int, int]) -> Edges:
    top, bottom = _move_span(box[0], box[2], old_size[0], new_size[0])
    left, right = _move_span(box[1], box[3], old_size[1], new_size[1])
    return top, left, bottom, right


def _move_span(start: int, stop: int, old_length: int, new_length: int) -> tuple[int, int]:
    """Keep a span's distance from the nearer end of an axis whose length changes."""
    if (start, stop) == (0, old_length):  # from edge to edge, as a data bar is
        return 0, new_length
    shift = new_length - old_length if old_length - stop < start else 0
    return min(max(0, start + shift), new_length), min(max(0, stop + shift), new_length)


@dataclass(frozen=True)
class _DataMask:
    """A lazy boolean image that is False in `boxes`, and wherever `has_data` is False."""

    boxes: tuple[Edges, ...]
    shape: tuple[int, int]
    has_data: Pixels | None

    def __getitem__(self, region: Region) -> np.ndarray:
        rows, columns = (np.r_[span] for span in normalize_region(region, self.shape))
        mask = np.ones((len(rows), len(columns)), bool)
        for top, left, bottom, right in self.boxes:
            row_span = slice(*rows.searchsorted([top, bottom]))
            mask[row_span, slice(*columns.searchsorted([left, right]))] = False
        return mask if self.has_data is None else mask & self.has_data[region]
