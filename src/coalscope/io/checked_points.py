"""``checked_points.csv``: the sampled points of a label directory, and the analyst's answers.

A row is one point. It holds its own stratum and sampling probability, so it stays a valid sample
when the labels change. It identifies its field by the hash of the image, so it survives a rename.
"""

import csv
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from io import StringIO
from pathlib import Path
from typing import Any
from unicodedata import normalize

import pandas as pd

from coalscope._utils.atomic_write import open_atomic
from coalscope._utils.errors import CoalscopeError
from coalscope._utils.hashing import hash_bytes, hash_file
from coalscope.io.label_provenance import Provenance, get_relative_path
from coalscope.io.spreadsheets import escape_formula

POINTS_FILE_NAME = "checked_points.csv"
_ANSWER_COLUMNS = ("label", "analyst", "time")
_COLUMNS = (
    *("point", "file", "row", "column", *_ANSWER_COLUMNS),
    *("predicted", "stratum", "stratum_fraction", "probability"),
    *("sample_id", "image_id", "labels_id", "sampled_images"),
)
_INTEGER_COLUMNS = ("point", "row", "column")
_FRACTION_COLUMNS = ("stratum_fraction", "probability")
_DELIMITERS = ",;\t|"
_HASH_PREFIX = "x"  # a spreadsheet would round a hash such as 12e45 to a number
# Text that a spreadsheet would convert to a number, a date or a Boolean, or that looks escaped.
_CONVERTIBLE_TEXT = re.compile(
    r"(?!(0|[1-9]\d{0,9})$)[\d.'(]|(true|false)$"
    r"|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[ /-]?\d+$",
    re.IGNORECASE,
)
_GROUPED_INTEGER = re.compile(r"[1-9]\d{0,2}([ ,.']\d{3})+(?<![,.]000)")


class PointFile:
    """One ``checked_points.csv``. Writing keeps its delimiter and any columns that a user added."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._version: tuple[int, int] | None = None
        self._delimiter = ","
        self._preamble: list[list[str]] = []
        self._header = list(_COLUMNS)
        self._rows: list[list[str]] = []

    def read_points(self) -> list[dict[str, Any]]:
        """Parse every row into a dict of column name to value."""
        self._reload()
        positions = self._get_positions()
        points: dict[tuple[object, object], dict[str, Any]] = {}
        for line_number, cells in enumerate(self._rows, len(self._preamble) + 2):
            if not self._is_point(cells, positions):
                continue
            try:
                point = {name: _parse_cell(name, cells[i]) for name, i in positions.items()}
            except CoalscopeError as error:
                raise CoalscopeError(f"{self.path}, line {line_number}: {error}") from None
            if points.setdefault((point["sample_id"], point["point"]), point) != point:
                raise CoalscopeError(
                    f"{self.path}, line {line_number}: point {point['point']} is listed twice, "
                    "with different values. Delete one of the rows."
                )
        return list(points.values())

    def write_answer(self, sample_id: str, point: int, label: str, analyst: str, time: str) -> None:
        """Set the answer of one point, and save the file."""
        self._reload()
        positions = self._get_positions()
        rows = [
            cells
            for cells in self._rows
            if cells[positions["sample_id"]].strip() == sample_id
            and _parse_cell("point", cells[positions["point"]]) == point
        ]
        if not rows:
            raise CoalscopeError(
                f"{self.path} no longer lists point {point}. Run coalscope count again."
            )
        for cells in rows:
            cells[positions["label"]] = _escape_text(label)
            cells[positions["analyst"]] = _escape_text(analyst)
            cells[positions["time"]] = time
        self._write()

    def replace_unanswered(self, sample_ids: set[str], points: Sequence[dict[str, Any]]) -> None:
        """Delete the unanswered rows of `sample_ids`, append `points`, and save the file."""
        self._reload()
        positions = self._get_positions()
        self._rows = [
            cells
            for cells in self._rows
            if cells[positions["label"]].strip()
            or cells[positions["sample_id"]].strip() not in sample_ids
        ]
        for point in points:
            cells = [""] * len(self._header)
            for name, position in positions.items():
                value = point.get(name, "")
                cells[position] = _escape_text(value) if isinstance(value, str) else str(value)
            self._rows.append(cells)
        self._write()

    def _get_positions(self) -> dict[str, int]:
        headings = [_normalize_heading(cell) for cell in self._header]
        return {name: headings.index(name) for name in _COLUMNS}

    def _is_point(self, cells: list[str], positions: dict[str, int]) -> bool:
        """Exclude empty rows, repeated headings, and notes or totals below the table."""
        identifiers = (cells[positions[name]].strip() for name in ("sample_id", "image_id"))
        return any(identifiers) and cells != self._header

    def _get_version(self) -> tuple[int, int] | None:
        if not self.path.exists():
            return None
        status = self.path.stat()
        return status.st_mtime_ns, status.st_size

    def _reload(self) -> None:
        """Parse the file if it has changed on disk, so that an edit in a spreadsheet is kept."""
        version = self._get_version()
        if version is None or version == self._version:
            return
        try:
            self._parse_text(self.path.read_text(encoding="utf-8-sig"))
        except UnicodeDecodeError, csv.Error:
            raise CoalscopeError(f'{self.path} is not UTF-8 CSV. Save it as "CSV UTF-8".') from None
        self._version = version

    def _parse_text(self, text: str) -> None:
        missing = set(_COLUMNS)
        for delimiter in _DELIMITERS:
            lines = list(csv.reader(StringIO(text), delimiter=delimiter, skipinitialspace=True))
            for index, header in enumerate(lines):
                missing = min(missing, {*_COLUMNS} - {*map(_normalize_heading, header)}, key=len)
                if not missing:
                    self._delimiter = delimiter
                    self._preamble = lines[:index]
                    self._header = header
                    self._rows = [
                        cells + [""] * (len(header) - len(cells)) for cells in lines[index + 1 :]
                    ]
                    return
        raise CoalscopeError(
            f"{self.path} lacks the columns {', '.join(sorted(missing))}. Restore them, or move "
            "the file away to count again."
        )

    def _write(self) -> None:
        self._version = None  # if the write fails, the next call reloads what is on disk
        with (
            open_atomic(self.path, overwrite=True) as partial,
            partial.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file,
        ):
            writer = csv.writer(file, delimiter=self._delimiter)
            writer.writerows([*self._preamble, self._header, *self._rows])
        self._version = self._get_version()


@dataclass(frozen=True)
class CheckedPoints:
    """The answered points of one specimen.

    Attributes
    ----------
    table : DataFrame or None
        For ``measure.composition(checked_points=)``. None if no answer applies to the fields.
    analysts : list of str
        Who answered.
    first_time, last_time : datetime or None
        When, if the file's times can be parsed.
    notes : list of str
        Sentences on labels that have changed, and on answers that are not used.
    """

    table: pd.DataFrame | None = None
    analysts: list[str] = field(default_factory=list)
    first_time: datetime | None = None
    last_time: datetime | None = None
    notes: list[str] = field(default_factory=list)


def read_checked_points(label_paths: Sequence[Path]) -> CheckedPoints:
    """Read the answers for the label files of one specimen. `field` indexes `label_paths`."""
    points = read_point_table(label_paths)
    answers = points[points["label"] != ""]
    if answers.empty:
        return CheckedPoints()
    used = answers[answers["field"] >= 0]
    notes = []
    if unused_files := list(dict.fromkeys(answers.loc[answers["field"] < 0, "file"])):
        notes.append(
            f"{len(answers) - len(used)} checked points are not used, because their fields are "
            f"not in this specimen or their images have changed: {', '.join(unused_files)}."
        )
    if stale_count := int(find_changed_labels(used, label_paths).sum()):
        notes.append(
            f"The labels have changed since {stale_count} of the checked points were sampled. "
            "Those points are reused with their original sampling probabilities."
        )
    times = []
    for text in used["time"]:
        with suppress(ValueError):  # a spreadsheet may have reformatted it
            times.append(datetime.fromisoformat(text).astimezone())
    return CheckedPoints(
        table=None if used.empty else points,
        analysts=[name for name in dict.fromkeys(used["analyst"]) if name],
        first_time=min(times, default=None),
        last_time=max(times, default=None),
        notes=notes,
    )


def read_point_table(label_paths: Sequence[Path]) -> pd.DataFrame:
    """Read every sample that was drawn from any of `label_paths`, with its unanswered points.

    The table has the columns of `measure.sample_points`, those of the file, and `directory`, in
    which the file lies. `field` is -1 where the image is not one of those of `label_paths`.
    """
    rows = [
        point | {"directory": directory}
        for directory in dict.fromkeys(path.parent for path in label_paths)
        for point in PointFile(directory / POINTS_FILE_NAME).read_points()
    ]
    points = pd.DataFrame(rows, columns=[*_COLUMNS, "directory"])
    fields = {_get_image_id(path): index for index, path in enumerate(label_paths)} if rows else {}
    label_files = {path.resolve() for path in label_paths}
    frames = {}
    for sample_id, sample in points.groupby("sample_id", sort=False):
        image_ids = {*sample["image_id"], *" ".join(sample["sampled_images"]).split()}
        indices = sorted(fields[image_id] for image_id in image_ids & fields.keys())
        directory = sample["directory"].iloc[0]
        sampled_files = {(directory / name).resolve() for name in set(sample["file"])}
        if indices or sampled_files & label_files:
            frames[sample_id] = " ".join(map(str, indices))
    points = points[points["sample_id"].isin(frames)]
    points = points.sort_values(["point", "sample_id"], ignore_index=True)
    return points.assign(
        field=[fields.get(image_id, -1) for image_id in points["image_id"]],
        order=points.index,
        sample=[int(re.sub(r"\D", "", text) or 0) for text in points["sample_id"]],
        frame=points["sample_id"].map(frames),
    )


def find_changed_labels(points: pd.DataFrame, label_paths: Sequence[Path]) -> pd.Series:
    """Return, for each point, whether its label file differs from the one that was sampled."""
    labels_ids = {i: _get_labels_id(label_paths[i]) for i in set(points["field"]) if i >= 0}
    return points["labels_id"] != points["field"].map(labels_ids)


def format_points(
    points: pd.DataFrame, label_paths: Sequence[Path], directory: Path
) -> list[dict[str, Any]]:
    """Convert the new rows of one sample from `measure.sample_points` for a `PointFile`."""
    identifiers = {
        index: {
            "file": get_relative_path(label_paths[index], directory),
            "image_id": _get_image_id(label_paths[index]),
            "labels_id": _get_labels_id(label_paths[index]),
        }
        for index in map(int, points["frame"].iloc[0].split())
    }
    design = ["row", "column", "predicted", "stratum", *_FRACTION_COLUMNS]
    rows = [
        {name: point[name] for name in design}
        | identifiers[point["field"]]
        | {"point": point["point"], "sample_id": f"{_HASH_PREFIX}{point['sample']}"}
        for point in points.to_dict("records")
    ]
    rows[0]["sampled_images"] = " ".join(ids["image_id"] for ids in identifiers.values())
    return rows


def _get_image_id(label_path: Path) -> str:
    """Identify the image and plane of a label file. Another program's mask goes by its name."""
    provenance = Provenance.from_file(label_path)
    if not (provenance and provenance.image_id):
        return _HASH_PREFIX + hash_bytes(normalize("NFC", label_path.name).encode(errors="replace"))
    plane = provenance.options.get("plane")
    return _HASH_PREFIX + provenance.image_id + (f"p{plane}" if plane else "")


def _get_labels_id(label_path: Path) -> str:
    return _HASH_PREFIX + hash_file(label_path)


def _escape_text(text: str) -> str:
    """Prefix an apostrophe to text that a spreadsheet would evaluate or convert."""
    return "'" + text if _CONVERTIBLE_TEXT.match(text) else str(escape_formula(text))


def _normalize_heading(cell: str) -> str:
    return "_".join(normalize("NFKC", cell).casefold().split())


def _parse_cell(column: str, cell: str) -> str | int | float:
    if column not in (*_INTEGER_COLUMNS, *_FRACTION_COLUMNS):
        return " ".join(normalize("NFC", cell).split()).removeprefix("'")
    text = normalize("NFKC", cell).strip().removeprefix("'")
    is_integer = column in _INTEGER_COLUMNS
    if is_integer and _GROUPED_INTEGER.fullmatch(text):
        return int(re.sub(r"\D", "", text))
    with suppress(ValueError):
        value = float(text.replace(",", "."))
        if is_integer and value >= 0 and value.is_integer() and not re.search("[,.]000$", text):
            return int(value)
        if not is_integer and 0 < value <= 1:
            return value
    required = "a whole number with no separator" if is_integer else "a number above 0, up to 1"
    raise CoalscopeError(
        f"{column} is {cell!r} (required: {required}). Restore the value that coalscope wrote."
    )
