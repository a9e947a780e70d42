"""The record of `segment` in each directory of labels: one JSON line for each input file.

It is written before the first label file, so a run that is killed still lists its inputs.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, Literal, NamedTuple

from filelock import FileLock

from coalscope._utils.atomic_write import open_atomic
from coalscope._utils.errors import CoalscopeError
from coalscope.data.bounding_box import BoundingBox
from coalscope.io.label_provenance import get_labels_path

RUN_RECORD_NAME = "segment.jsonl"
_LOCK_NAME = ".segment.lock"

type InputStatus = Literal["done", "pending", "refused", "failed"]


class RecordedOverlap(NamedTuple):
    """The `box` of an image that the image with `image_id` also shows, or a copy of that image."""

    image_id: str
    box: BoundingBox
    is_duplicate: bool


@dataclass
class InputRecord:
    """The status of one input file of `segment`.

    Attributes
    ----------
    image, image_id : str
        Its path relative to the record's directory, and its hash.
    specimen : str
        Its specimen, or "" if it has neither a subdirectory nor a pattern.
    has_named_specimen : bool
        Whether the user named `specimen`, which may then span several image directories.
    is_from_directory : bool
        Whether `segment` was given its directory, so that any later image there needs labels too.
    status : {"done", "pending", "refused", "failed"}
    reason : str
        Why it was refused or failed.
    job_id : str
        The `Provenance.job_id` of its labels. If they have it, a pending image was finished.
    batch_id : str
        Equal for the images that were searched for overlaps together, and "" before the search.
    overlaps : tuple of RecordedOverlap
        What earlier images of its specimen also show.
    """

    image: str
    image_id: str = ""
    specimen: str = ""
    has_named_specimen: bool = False
    status: InputStatus = "pending"
    reason: str = ""
    job_id: str = ""
    batch_id: str = ""
    overlaps: tuple[RecordedOverlap, ...] = ()
    is_from_directory: bool = False

    @property
    def name(self) -> str:
        """The image's file name."""
        return PurePosixPath(self.image).name


_JSON_KEYS = (
    "image",
    "status",
    "reason",
    "specimen",
    "has_named_specimen",
    "is_from_directory",
    "image_id",
    "job_id",
    "batch_id",
    "overlaps",
)


def read_run_record(directory: Path) -> list[InputRecord]:
    """Return the inputs that the record in `directory` lists, or [] if there is no record."""
    path = directory / RUN_RECORD_NAME
    if not path.is_file():
        return []
    try:
        lines = path.read_text("utf-8-sig").splitlines()
        return [_parse_input(json.loads(line)) for line in lines if line.strip()]
    except (TypeError, ValueError) as error:
        raise CoalscopeError(
            f"{path} is damaged. Delete it, and run coalscope segment again."
        ) from error


def update_run_record(directory: Path, inputs: Sequence[InputRecord]) -> None:
    """Merge `inputs` into the record in `directory`. Concurrent runs keep each other's lines."""
    directory.mkdir(parents=True, exist_ok=True)
    image_ids = {record.name: record.image_id for record in inputs}
    images = {record.image for record in inputs}

    def is_retained(record: InputRecord) -> bool:
        if record.image in images or image_ids.get(record.name) == record.image_id:
            return False
        if resolve_image_path(record.image, directory).exists():
            return True
        has_labels = get_labels_path(Path(record.image), directory).exists()
        return has_labels and record.name not in image_ids

    with FileLock(directory / _LOCK_NAME):
        records = [*filter(is_retained, read_run_record(directory)), *inputs]
        lines = [{key: getattr(record, key) for key in _JSON_KEYS} for record in records]
        with open_atomic(directory / RUN_RECORD_NAME, overwrite=True) as partial:
            partial.write_text("".join(f"{json.dumps(line)}\n" for line in lines), "utf-8")


def resolve_image_path(relative_path: str, directory: Path) -> Path:
    """Invert `get_relative_path`. An image that is a symbolic link keeps its own location."""
    path = directory.resolve() / relative_path
    return path.parent.resolve() / path.name


def _parse_input(line: dict[str, Any]) -> InputRecord:
    record = InputRecord(**{key: line[key] for key in _JSON_KEYS if key in line})
    record.overlaps = tuple(
        RecordedOverlap(image_id, BoundingBox(*box), is_duplicate)
        for image_id, box, is_duplicate in record.overlaps
    )
    return record
