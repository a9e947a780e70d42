"""Vector annotations, and their rasterization into masks."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from unicodedata import normalize

import numpy as np
from PIL import Image, ImageDraw

from coalscope._utils.errors import CoalscopeError
from coalscope.data.micrograph import get_row_blocks
from coalscope.data.tagged import get_label_dtype
from coalscope.io._run_length import RunLengthMask
from coalscope.io.raster import (
    MAX_SIDE,
    UnusableFileError,
    check_allocation,
    check_sides,
    wrap_decoder_errors,
)

BACKGROUND = "background"
UNLABELLED = "unlabelled"
MALFORMED = "it has a faulty shape"
MIN_STROKE_FRACTION = 0.25  # of a file's shapes; with fewer strokes, it is a file of outlines


class Shape(NamedTuple):
    """One shape. ``draw(canvas, code)`` paints it."""

    name: str
    draw: Callable[[ImageDraw.ImageDraw, int], None]
    is_stroke: bool = False  # a line or a point, as opposed to an area


@dataclass
class Annotation:
    """The shapes of one image, in drawing order."""

    path: Path
    shapes: list[Shape]
    size: tuple[int, int] | None = None
    # Whether the program that drew them showed an image file without its orientation tag applied.
    ignores_orientation: Callable[[Path], bool] = lambda _: True
    image: Path | None = None  # the image that the file itself refers to
    image_count: int = 1  # a whole COCO file has several, and cannot be drawn
    legend = None
    pixel_size = None

    @property
    def strokes(self) -> list[str]:
        """The class of each line and point."""
        return [shape.name for shape in self.shapes if shape.is_stroke]

    @property
    def names(self) -> list[str]:
        """The classes that have shapes. They are drawn with the codes 1, 2 and so on."""
        return sorted({shape.name for shape in self.shapes})

    def draw_mask(self, size: tuple[int, int]) -> RunLengthMask:
        """Return the code of each pixel, which is 0 where there is no shape."""
        check_sides(self.path, size)
        check_allocation(self.path, size, 1)
        height, width = size
        codes = {name: code for code, name in enumerate(self.names, 1)}
        dtype = get_label_dtype([len(codes)])
        image = Image.new("L" if dtype == np.uint8 else "I", (width, height))
        canvas = ImageDraw.Draw(image)
        with wrap_decoder_errors(self.path, MALFORMED):
            for shape in self.shapes:
                shape.draw(canvas, codes[shape.name])
        crops = (image.crop((0, rows.start, width, rows.stop)) for rows in get_row_blocks(size))
        runs = RunLengthMask.from_blocks((np.asarray(crop, dtype) for crop in crops), size)
        if self.shapes and not runs.values.any():
            raise UnusableFileError(
                f"{self.path} has no shape inside its image of {width} x {height} pixels. "
                "Export it in pixel coordinates of that image."
            )
        return runs


def is_blank_unlabeled(annotations: Sequence[Annotation], known_names: Collection[str]) -> bool:
    """Return whether the blank in a set is unlabeled, as opposed to the class "background".

    Lines of one class may be cracks in a background, and so may a few among many areas. Then a
    shape or a known class that is the background decides, and otherwise the user must.
    """
    classes = {name for file in annotations for name in file.strokes} - {UNLABELLED}
    has_outlines = any(len(f.strokes) < MIN_STROKE_FRACTION * len(f.shapes) for f in annotations)
    if not classes or BACKGROUND in classes or (len(classes) > 1 and not has_outlines):
        return bool(classes)
    if BACKGROUND in {name for file in annotations for name in file.names}.union(known_names):
        return False
    if UNLABELLED in known_names:
        return True
    raise UnusableFileError(
        f"{next(file.path for file in annotations if file.strokes)} has lines or points of "
        f"{', '.join(sorted(classes))}. Is the blank in these annotations unlabelled, or a class? "
        "If it is unlabelled, pass strokes=True (--ignore-label background; in a report, "
        "--exclude background). If it is a class, pass strokes=False (--name background=NAME), or "
        "outline some of it as _background_."
    )


def normalize_class_name(label: object) -> str:
    """Return a stripped NFC name, with one spelling each for the background and for "ignore"."""
    if label is None or not (name := normalize("NFC", str(label)).strip()):
        raise CoalscopeError("a shape has no label")
    if name.lower() in ("__ignore__", "_ignore_", UNLABELLED):
        return UNLABELLED
    return BACKGROUND if name.strip("_").lower() == BACKGROUND else name


def parse_points(points: Any) -> np.ndarray:
    """Return (x, y) coordinates of shape (n, 2), which must be finite and near an image."""
    points = np.array(points, dtype=float)[:, :2]
    if not (np.abs(points) <= 2 * MAX_SIDE).all():
        raise CoalscopeError("a coordinate is missing or far outside any image")
    return points


def compute_ring_area(ring: np.ndarray) -> float:
    """Return the area inside a closed ring of points, by the shoelace formula."""
    x, y = ring.T
    return abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2


def fill_polygon(rings: list[np.ndarray], canvas: ImageDraw.ImageDraw, code: int) -> None:
    """Fill the pixels whose centers lie inside (even-odd rule), so that areas are unbiased."""
    width, height = canvas.im.size
    x0, y0 = np.concatenate(rings).T - 0.5
    x1, y1 = np.concatenate([np.roll(ring, -1, axis=0) for ring in rings]).T - 0.5
    first_rows, last_rows = np.ceil(np.sort([y0, y1], axis=0)).clip(0, height).astype(int)
    counts = last_rows - first_rows
    edges = np.repeat(np.arange(len(counts)), counts)
    rows = np.arange(len(edges)) + (last_rows - counts.cumsum())[edges]
    x = x0[edges] + (rows - y0[edges]) * (x1 - x0)[edges] / (y1 - y0)[edges]
    order = np.lexsort((x, rows))  # along each scan line, edges enter and leave by turns
    columns = np.ceil(x[order]).clip(0, width).astype(int).tolist()
    for row, left, right in zip(
        rows[order][::2].tolist(), columns[::2], columns[1::2], strict=True
    ):
        if left < right:
            canvas.rectangle((left, row, right - 1, row), fill=code)
