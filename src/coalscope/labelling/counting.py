"""The session behind ``coalscope count``: sample points, and record an analyst's answers."""

import getpass
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from datetime import datetime
from math import prod
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from coalscope import io, measure
from coalscope._utils.atomic_write import FilePath
from coalscope._utils.errors import USER_ERRORS, CoalscopeError, format_error
from coalscope.data.bounding_box import BoundingBox
from coalscope.data.counting import align_legends
from coalscope.data.intensity import infer_white_level
from coalscope.data.labels import NO_DATA
from coalscope.data.micrograph import Region, normalize_region
from coalscope.data.tagged import get_label_dtype
from coalscope.io import checked_points
from coalscope.io.checked_points import POINTS_FILE_NAME, PointFile
from coalscope.io.dataset import ImageDataset
from coalscope.io.label_listing import list_label_fields
from coalscope.io.label_provenance import get_uncertainty_path
from coalscope.io.specimens import FieldFile, mark_overlaps
from coalscope.labelling.classes import find_class_name
from coalscope.labelling.workspace import lock_directory

DEFAULT_TARGET = 3.0  # percentage points; about the half-width of a plain count of 500
CONTEXT_RADIUS = 512  # pixels of image on each side of a point
_DRAW_SIZE = 1000  # points; a draw reads every mask twice, and unanswered points cost nothing
_MIN_ADDED_POINTS = 20  # in fields that were added after the count began
_PREFETCH_COUNT = 12  # points whose context is read in one pass over the images


class Point(NamedTuple):
    """A pixel to identify. It does not hold the predicted class."""

    label_path: Path
    image_path: Path
    row: int
    column: int


class PointContext(NamedTuple):
    """The pixels around a point, their position in the image, its white level, and µm a pixel."""

    pixels: np.ndarray
    box: BoundingBox
    white: float
    pixel_size: float | None


class CountSession:
    """Points to check in a label directory, one specimen and one point at a time.

    Each answer is saved at once to ``checked_points.csv`` beside the labels, where `report` finds
    it. A new session on the same directory resumes. Training never reads that file.

    Parameters
    ----------
    labels : path
        The output directory of ``coalscope segment``, or one label file.
    images : path, optional
        The images, if they are no longer where `segment` read them.
    analyst : str, optional
        The name that is stored with each answer. By default, the login name.
    random_state : int, optional
        The seed for sampling new points.

    Attributes
    ----------
    specimens : list of str
        The specimens, in natural order. The first is selected at the start.
    notes : list of str
        The fields that are left out, and why.

    Examples
    --------
    >>> from coalscope import workflows
    >>> _ = workflows.segment("segmenter.model", "images", "new_labels")
    >>> with CountSession("new_labels", analyst="A. N.") as session:
    ...     session.record_answer("pore")
    ...     session.get_precision().point_count
    1
    """

    def __init__(
        self,
        labels: FilePath,
        images: FilePath | None = None,
        *,
        analyst: str | None = None,
        random_state: int | None = None,
    ) -> None:
        listing = list_label_fields(Path(labels), Path(images) if images else None)
        self.notes = [field.reason for field in listing.missing]
        listing.fields = [field for field in listing.fields if _is_countable(field, self.notes)]
        if not listing.fields:
            raise CoalscopeError(f"{labels} holds no labels to check. {' '.join(self.notes[:1])}")
        mark_overlaps(listing)
        self.notes += listing.notes
        self._fields_by_specimen = listing.group_by_specimen()
        self.specimens = list(self._fields_by_specimen)
        self.analyst = analyst or getpass.getuser()
        self._rng = np.random.default_rng(random_state)
        self._resources = ExitStack()
        self._locked_directories: set[Path] = set()
        with self._resources:
            self._reader = self._resources.enter_context(ThreadPoolExecutor(1))
            self.select_specimen(self.specimens[0])
            self._resources = self._resources.pop_all()

    @property
    def specimen(self) -> str:
        """The name of the selected specimen."""
        return self._count.fields[0].specimen

    @property
    def class_names(self) -> list[str]:
        """The classes of the labels, then any others that the answers name."""
        legend = self._count.legend
        names = [legend.names[label] for label in legend.classes]
        for answer in self._count.points["label"].unique():
            if answer and not find_class_name(answer, [*names, measure.CANNOT_TELL, NO_DATA]):
                names.append(answer)
        return names

    @property
    def answer_count(self) -> int:
        """The number of the selected specimen's points that have any answer."""
        return len(self._count.get_indices(answered=True))

    @property
    def current_point(self) -> Point:
        """The next point to identify."""
        return self._count.get_point(self._count.get_indices(answered=False)[0])

    def select_specimen(self, name: str) -> None:
        """Switch to the specimen `name`, and sample its points if it has none left."""
        if name not in self._fields_by_specimen:
            raise CoalscopeError(f"No specimen is called {name!r}: {', '.join(self.specimens)}.")
        fields = self._fields_by_specimen[name]
        if (directory := fields[0].path.parent) not in self._locked_directories:
            self._resources.callback(lock_directory(directory, ".counting.lock").release)
            self._locked_directories.add(directory)
        self._count = _SpecimenCount(fields, self._rng)
        self._contexts: dict[Point, Future[PointContext]] = {}

    def record_answer(self, class_name: str | None) -> None:
        """Save the class of `current_point`, or None for "cannot tell", and go to the next point.

        `class_name` may be a class that the labels lack, or "no data" for a scale bar or caption.
        """
        name = measure.CANNOT_TELL if class_name is None else " ".join(class_name.split())
        if not name:
            raise CoalscopeError("class_name is empty. Name a class, or answer cannot tell.")
        name = find_class_name(name, [*self.class_names, measure.CANNOT_TELL, NO_DATA]) or name
        time = datetime.now().astimezone().isoformat(timespec="seconds")
        index = self._count.get_indices(answered=False)[0]
        self._count.write_answer(index, name, self.analyst, time)

    def undo_answer(self) -> None:
        """Delete the latest answer, if there is one, so that its point is current again."""
        for index in self._count.get_indices(answered=True)[-1:]:
            self._count.write_answer(index, "", "", "")

    def get_precision(self, target: float = DEFAULT_TARGET) -> measure.Precision:
        """Estimate the precision so far, and the points needed for a half-width of `target`.

        It reveals no class's share. Another thread may call it.
        """
        count = self._count
        return measure.estimate_precision(
            count.get_tallies(), count.points, target, names=count.legend
        )

    def fetch_context(self) -> Future[PointContext]:
        """Return the pixels around `current_point`, and prefetch those of the following points."""
        count = self._count
        upcoming = [*map(count.get_point, count.get_indices(answered=False)[: 2 * _PREFETCH_COUNT])]
        previous = [*map(count.get_point, count.get_indices(answered=True)[-2:])]
        self._contexts = {p: self._contexts[p] for p in previous + upcoming if p in self._contexts}
        if any(point not in self._contexts for point in upcoming[:_PREFETCH_COUNT]):
            # Grouped by image, so that a large JPEG or PNG is decoded once for a batch.
            for point in upcoming[:2] + sorted(upcoming[2:]):
                if point not in self._contexts:
                    self._contexts[point] = self._reader.submit(count.read_context, point)
        return self._contexts[upcoming[0]]

    def close(self) -> None:
        """Stop reading, and release the directories. Every answer is saved already."""
        self._reader.shutdown(cancel_futures=True)
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _is_countable(field: FieldFile, notes: list[str]) -> bool:
    """Return whether `field` is readable and has an image. If not, append the reason to `notes`."""
    try:
        io.read_record(field.path)
    except USER_ERRORS as error:
        notes.append(format_error(error, field.path))
        return False
    if field.image is None:
        notes.append(f"The image of {field.path} was not found. Name its directory with --images.")
    return field.image is not None


class _SpecimenCount:
    """The fields and the points of one specimen. It always has an unanswered point."""

    def __init__(self, fields: list[FieldFile], rng: np.random.Generator) -> None:
        self.fields = fields
        self._rng = rng
        self._paths = [field.path for field in fields]
        self._files: dict[Path, PointFile] = {}
        self._tallies: list[measure.Tally] = []
        plane = fields[0].provenance.options.get("plane") if fields[0].provenance else None
        image_paths = [Path(field.image or "") for field in fields]
        self._images = ImageDataset.with_cache(image_paths, plane)
        self._white = 0.0
        self._masks: Sequence[Any]
        records = [io.read_record(path) for path in self._paths]
        if all(record and record.legend.classes for record in records):
            self._masks = [*map(_LabelFile, fields)]
            self.legend = align_legends([record.legend for record in records if record])[0]
        else:
            self._masks = masks = io.MaskSet(self._paths, images=image_paths, plane=plane)
            self.legend = masks.legend
        self.points = checked_points.read_point_table(self._paths)
        self._update_sample()

    def get_indices(self, answered: bool) -> list[int]:
        """Return the indices of the answered or the unanswered `points` in the present fields."""
        points = self.points
        return points.index[((points["label"] != "") == answered) & (points["field"] >= 0)].tolist()

    def get_point(self, index: int) -> Point:
        field, row, column = (int(self.points.at[index, k]) for k in ("field", "row", "column"))
        return Point(self._paths[field], Path(self.fields[field].image or ""), row, column)

    def get_tallies(self) -> list[measure.Tally]:
        if not self._tallies:
            self._tallies = [measure.Tally.of(mask) for mask in self._masks]
        return self._tallies

    def write_answer(self, index: int, label: str, analyst: str, time: str) -> None:
        point = self.points.loc[index]
        file = self._get_file(point["directory"])
        file.write_answer(point["sample_id"], point["point"], label, analyst, time)
        # A new table, since another thread may be estimating the precision from the old one.
        self.points = self.points.assign(
            label=self.points["label"].mask(self.points.index == index, label)
        )
        if not self.get_indices(answered=False):
            self._draw_points(_DRAW_SIZE)

    def read_context(self, point: Point) -> PointContext:
        field = self._paths.index(point.label_path)
        with self._images.open(field) as image:
            pixel = BoundingBox(point.row, point.column, point.row + 1, point.column + 1)
            box = pixel.expand(CONTEXT_RADIUS, image.size)
            pixels = image[box.to_slices()]
        # One level for the specimen: a dark region alone would suggest too few bits.
        self._white = max(self._white, infer_white_level([pixels]))
        pixel_size = io.pixel_size(point.label_path) or image.pixel_size
        return PointContext(np.array(pixels), box, self._white, pixel_size)

    def _update_sample(self) -> None:
        """Sample again if the unanswered points no longer suit the fields or the labels."""
        answer_count = len(self.get_indices(answered=True))
        pending = self.points[self.points["label"] == ""]
        added_fields = measure.find_unsampled_fields(self.points, len(self.fields))
        if answer_count and added_fields:
            # The added fields come first, until they are checked as densely as the others.
            areas = np.array([prod(mask.shape) for mask in self._masks], float)
            ratio = areas[added_fields].sum() / np.delete(areas, added_fields).sum()
            self._draw_points(int(np.clip(answer_count * ratio, _MIN_ADDED_POINTS, _DRAW_SIZE)))
        elif pending.empty or added_fields:
            self._draw_points(_DRAW_SIZE)
        elif (pending["field"] < 0).any():
            # Skipping the points of a removed field would inflate the weights of their strata.
            self._draw_points(_DRAW_SIZE)
        elif not answer_count and checked_points.find_changed_labels(pending, self._paths).any():
            self._draw_points(_DRAW_SIZE)

    def _draw_points(self, point_count: int) -> None:
        """Replace the unanswered points with `point_count` new ones."""
        previous = self.points[self.points["label"] != ""]
        uncertainty_paths = map(get_uncertainty_path, self._paths)
        drawn = measure.sample_points(
            self._masks,
            point_count,
            uncertainty=[io.read_image(p) if p.is_file() else None for p in uncertainty_paths],
            previous=previous,
            names=self.legend,
            random_state=self._rng,
        ).iloc[len(previous) :]
        first_number = max(previous["point"], default=0) + 1
        drawn = drawn.assign(point=range(first_number, first_number + len(drawn)))
        directory = self._paths[0].parent
        rows = checked_points.format_points(drawn, self._paths, directory)
        for other in set(self.points["directory"]) - {directory}:
            self._get_file(other).replace_unanswered(set(self.points["sample_id"]), [])
        self._get_file(directory).replace_unanswered(set(self.points["sample_id"]), rows)
        self.points = checked_points.read_point_table(self._paths)

    def _get_file(self, directory: Path) -> PointFile:
        return self._files.setdefault(directory, PointFile(directory / POINTS_FILE_NAME))


class _LabelFile:
    """A label file that is read by regions, with no data where it repeats an earlier field."""

    def __init__(self, field: FieldFile) -> None:
        self._path = field.path
        self._repeated_boxes = field.repeated_boxes or ()
        self._raster: io.Raster | None = None
        with io.open_image(field.path) as raster:
            self.shape = raster.size
            self.pixel_size = raster.pixel_size()
            legend = (raster.record or io.Record()).legend
        self.legend, self._no_data = legend.with_spare(NO_DATA)

    def __getitem__(self, region: Region) -> np.ndarray:
        box = BoundingBox.from_slices(*normalize_region(region, self.shape))
        # The file stays open down to its last row, so that each of its tiles is decoded once.
        raster = self._raster or io.open_image(self._path)
        labels = raster[box.to_slices()].astype(get_label_dtype(self.legend.names))
        self._raster = raster if box.bottom < self.shape[0] and box.size != (1, 1) else None
        if self._raster is None:
            raster.close()
        for repeated in self._repeated_boxes:
            if shared := repeated.intersect(box):
                labels[shared.to_slices(box)] = self._no_data
        return labels
