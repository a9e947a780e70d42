"""One field of a report: its files, its pixel size and its pixel counts."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from coalscope import io
from coalscope._utils.batch import BatchResult
from coalscope._utils.errors import CoalscopeError
from coalscope._utils.hashing import hash_file
from coalscope.data import BoundingBox
from coalscope.data.selection import parse_class_list
from coalscope.io.dataset import ImageDataset
from coalscope.io.label_provenance import LABELS_SUFFIX, Provenance
from coalscope.io.masks import check_mask_size
from coalscope.io.specimens import FieldFile
from coalscope.measure import Tally
from coalscope.report.settings import Settings
from coalscope.report.uncertain_regions import UncertainRegion

_PIXEL_SIZE_TOLERANCE = 0.01  # relative: PNG and TIFF resolution tags round the value


@dataclass(eq=False)
class Field:
    """A mask file, with what its image, its provenance and the settings add to it."""

    path: Path
    file_name: str  # unique in the report, and without the user's directories
    specimen: str
    provenance: Provenance | None
    content_id: str  # the hash of the image, or of the mask if there is no image
    plane: int | None
    repeated_boxes: Sequence[BoundingBox]  # the regions that a previous field also shows
    image: Path | None = None
    pixel_sizes: dict[str, float] = field(
        default_factory=dict
    )  # distinct, by origin and precedence
    has_gaps: bool = False  # part of the image holds no data
    mask_index: int = 0  # into `ReportContext.masks`
    size: tuple[int, ...] = ()
    tally: Tally = field(default_factory=lambda: Tally({}))
    regions: list[UncertainRegion] = field(default_factory=list)

    @property
    def name(self) -> str:
        """The name on the page, where the specimen is evident."""
        return self.qualified_name.rpartition("/")[2]

    @property
    def qualified_name(self) -> str:
        """The name on the page, after any subdirectory."""
        return self.file_name.removesuffix(LABELS_SUFFIX)

    @property
    def pixel_size(self) -> float | None:
        """The pixel size that is used, in µm."""
        return next(iter(self.pixel_sizes.values()), None)

    @property
    def assessment(self) -> dict[str, Any]:
        """The comparison of the image with the training images, from `Assessment.as_json`."""
        return (self.provenance and self.provenance.assessment) or {}

    def count_pixels(self, labels: Iterable[int]) -> int:
        """Return the number of pixels that have one of `labels`."""
        return sum(int(self.tally.counts[n].sum()) for n in labels if n in self.tally.counts)


def open_field(source: FieldFile, settings: Settings, batch: BatchResult) -> Field:
    """Inspect a mask and its image. An unusable image is recorded in `batch`."""
    options = source.provenance.options if source.provenance else {}
    opened = Field(
        path=source.path,
        file_name=source.name,
        specimen=source.specimen,
        provenance=source.provenance,
        content_id=(source.provenance and source.provenance.image_id)
        or hash_file(source.image or source.path),
        plane=options.get("plane", settings.plane),
        repeated_boxes=source.repeated_boxes or (),
    )
    mask_pixel_size = io.pixel_size(source.path)
    image_pixel_size = None
    if source.image:
        with batch.attempt(source.image):
            check_mask_size(source.path, source.image, opened.plane)
            with ImageDataset([source.image], opened.plane).open(0) as image:
                opened.has_gaps = image.has_data is not None
                image_pixel_size = image.pixel_size
            opened.image = source.image
    candidates = {  # in order of precedence
        "typed for this report": settings.pixel_size,
        "typed for the segmentation": options.get("pixel_size"),
        "from a scale bar": source.provenance and source.provenance.scale_bar,
        "from the image file": image_pixel_size,
        "from the mask file": mask_pixel_size,
        "from the laboratory's settings": settings.default_pixel_size,
    }
    for origin, size in candidates.items():
        sizes = opened.pixel_sizes.values()
        if size and not any(math.isclose(size, s, rel_tol=_PIXEL_SIZE_TOLERANCE) for s in sizes):
            opened.pixel_sizes[origin] = size
    return opened


def parse_boxes(boxes: Iterable[Any], field_size: Sequence[int]) -> list[BoundingBox]:
    """Parse boxes given as (x, y, width, height) or as such text. Negative x and y wrap around.

    Examples
    --------
    >>> parse_boxes(["-30,-10,30,10"], (80, 100))
    [BoundingBox(top=70, left=70, bottom=80, right=100)]
    """
    boxes = list(boxes)
    field_height, field_width = field_size
    parsed = []
    for box in [boxes] if boxes and isinstance(boxes[0], int) else boxes:
        try:
            x, y, width, height = map(int, parse_class_list(box, ()))
        except ValueError, TypeError:
            raise CoalscopeError(
                f"A box to leave out must be X,Y,WIDTH,HEIGHT in pixels, not {box}."
            ) from None
        left = x + field_width if x < 0 else x
        top = y + field_height if y < 0 else y
        if not (0 <= left < field_width and 0 <= top < field_height and min(width, height) > 0):
            raise CoalscopeError(
                f"The box {box} lies outside the field of {field_width} x {field_height} pixels."
            )
        parsed.append(BoundingBox(top, left, top + height, left + width))
    return parsed
