"""A directory in which every change to the painted labels is saved as it is made."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from threading import RLock
from typing import Self

from filelock import BaseFileLock, FileLock, Timeout

from coalscope import io
from coalscope._utils.atomic_write import FilePath, open_atomic
from coalscope._utils.errors import USER_ERRORS, CoalscopeError, format_error
from coalscope.data import BoundingBox, Legend
from coalscope.data.labels import NO_DATA
from coalscope.data.tagged import get_legend
from coalscope.io.label_listing import list_label_fields
from coalscope.io.label_provenance import Provenance
from coalscope.labelling.classes import (
    append_classes,
    merge_legend,
    parse_class_names,
    update_legend_class,
)
from coalscope.labelling.images import ImageStore
from coalscope.labelling.label_array import ClassNumbers, SparseLabelArray


def lock_directory(directory: Path, lock_name: str) -> BaseFileLock:
    """Acquire and return the lock that keeps a second window out of `directory`."""
    lock = FileLock(directory / lock_name, thread_local=False)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise FileExistsError(f"{directory} is open in another window. Close that one.") from None
    return lock


class Workspace(ABC):
    """The base of `Project` and `Retouching`. Use it as a context manager, or call `close`.

    Attributes
    ----------
    images : ImageStore
    directory : Path
    legend : Legend
        The class number of ``legend.classes[k]`` is k + 1.
    index : int
        The index of the current image.
    error_message : str
        Why the latest changes could not be saved, or "".
    notes : list of str
        Messages about the files that were opened.
    listeners : list of callable
        Each is called after every change.
    """

    images: ImageStore

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.legend = Legend()
        self.index = 0
        self.error_message = ""
        self.notes: list[str] = []
        self.listeners: list[Callable[[], None]] = []
        self._labels: dict[int, SparseLabelArray] = {}
        self._saved_labels: dict[int, SparseLabelArray] = {}
        self._save_executor = ThreadPoolExecutor(1)
        self._save_lock = RLock()
        self._directory_lock = lock_directory(directory, ".labelling.lock")

    @abstractmethod
    def _read_labels(self, index: int) -> SparseLabelArray:
        """Return the labels that the directory holds for an image."""

    @abstractmethod
    def _write_labels(self, index: int, labels: SparseLabelArray) -> None:
        """Save the labels of an image atomically."""

    @property
    def painted(self) -> dict[int, SparseLabelArray]:
        """A snapshot of the labels that are not empty, by the index of their image."""
        return {index: labels for index, labels in dict(self._labels).items() if labels.tiles}

    def get_labels(self, index: int) -> SparseLabelArray:
        """Return what is painted on an image."""
        if index not in self._labels:
            labels = self._saved_labels.setdefault(index, self._read_labels(index))
            self._labels.setdefault(index, labels)
        return self._labels[index]

    def paint_region(self, index: int, region: BoundingBox, numbers: ClassNumbers) -> None:
        """Replace the class numbers in `region` of an image."""
        if numbers.max() > len(self.legend.classes):
            raise CoalscopeError(f"There is no class number {numbers.max()}. Add a class first.")
        previous = self.get_labels(index)
        labels = previous.replace_region(region, numbers)
        if labels.list_changed_tiles(previous):
            self._labels[index] = labels
            self._on_change(needs_training=True)

    def add_classes(self, text: str) -> None:
        """Add the list "coal" or "coke", or class names that are separated by commas."""
        self.legend = append_classes(self.legend, parse_class_names(text))
        self._on_change(needs_training=False)

    def update_class(self, number: int, name: str, is_counted: bool) -> None:
        """Rename the class `number`, and set whether it counts in the percentages."""
        self.legend = update_legend_class(
            self.legend, self.legend.classes[number - 1], name, is_counted
        )
        self._on_change(needs_training=False)

    def save_changes(self) -> None:
        """Write everything that has changed."""
        with self._save_lock:
            for index, labels in list(self._labels.items()):
                if labels is not self._saved_labels.get(index):
                    self._write_labels(index, labels)
                    self._saved_labels[index] = labels

    def submit_save(self) -> Future[None]:
        """Save on another thread. A failure sets `error_message`, and the next save retries."""
        return self._save_executor.submit(self._try_save)

    def close(self) -> None:
        """Save, and release the directory."""
        self._save_executor.shutdown(cancel_futures=True)
        try:
            self.save_changes()
        finally:
            self.images.close()
            self._directory_lock.release()

    def _on_change(self, needs_training: bool) -> None:
        self.submit_save()
        for listener in self.listeners:
            listener()

    def _try_save(self) -> None:
        try:
            self.save_changes()
            self.error_message = ""
        except USER_ERRORS as error:
            self.error_message = f"Not saved: {format_error(error)}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Retouching(Workspace):
    """The label files of ``coalscope segment``, opened for correction.

    A file that is painted on is marked as retouched, and `segment` never replaces it. Erased
    pixels are in no class and no percentage.

    Parameters
    ----------
    images : path
        An image, or a directory of images.
    directory : path
        Their labels, from ``coalscope segment``.
    plane : int, optional
        The plane of each stack to show. By default, the one that was segmented.

    Examples
    --------
    >>> from coalscope import workflows
    >>> _ = workflows.segment("segmenter.model", "images", "new_labels")
    >>> with Retouching("images", "new_labels") as labels:
    ...     [*labels.legend.names.values()]
    ['pore', 'wall']
    """

    def __init__(self, images: FilePath, directory: FilePath, *, plane: int | None = None) -> None:
        listing = list_label_fields(Path(directory), Path(images))
        fields = [field for field in listing.fields if field.image and field.provenance]
        if not fields:
            raise CoalscopeError(
                f"{directory} holds no current labels of {images}. Run coalscope segment first."
            )
        self._label_paths = [field.path for field in fields]
        self._records: dict[int, io.Record] = {}
        legend = Legend()
        for path in self._label_paths:
            legend, _ = merge_legend(legend, (io.read_record(path) or io.Record()).legend)
        if plane is None and fields[0].provenance:
            plane = fields[0].provenance.options.get("plane")
        super().__init__(Path(directory))
        paths = {field.name: field.image for field in fields if field.image}
        self.images = ImageStore(paths, plane, self.directory)
        self.legend = legend
        self.notes += [*listing.notes, *(missing.reason for missing in listing.missing)]

    def update_class(self, number: int, name: str, is_counted: bool) -> None:
        """Raise an error, because the other label files would keep the old name."""
        raise CoalscopeError("Rename or exclude classes in the report, with --name or --exclude.")

    def _read_labels(self, index: int) -> SparseLabelArray:
        path = self._label_paths[index]
        provenance = Provenance.from_file(path)
        if not provenance or provenance.image_id != self.images.get_image_id(index):
            raise CoalscopeError(
                f"{self.images.paths[index]} has changed since {path} was made. Segment it again."
            )
        mask = io.read_mask(path)
        self.legend, class_numbers = merge_legend(self.legend, get_legend(mask))
        retouched = replace(provenance, retouched=True).to_json()
        self._records[index] = io.Record(get_legend(mask), io.pixel_size(path), retouched)
        return SparseLabelArray.from_mask(mask, class_numbers)

    def _write_labels(self, index: int, labels: SparseLabelArray) -> None:
        """Keep the file's label values. A class that is new to it gets an unused value."""
        record = self._records[index]
        legend = self.legend
        file_legend, mapping = record.legend.joined(labels.select_painted_classes(legend))
        legend_with_no_data, no_data = file_legend.with_spare(NO_DATA)
        if labels.counts.sum() < labels.size[0] * labels.size[1]:
            file_legend = legend_with_no_data
        values = [no_data, *(mapping.get(label, no_data) for label in legend.classes)]
        with open_atomic(self._label_paths[index], overwrite=True) as partial:
            labels.write_file(partial, values, replace(record, legend=file_legend))
