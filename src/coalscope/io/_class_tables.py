"""Class names that CVAT and Roboflow export in a text file beside their masks."""

import csv
import re
from itertools import product
from pathlib import Path
from typing import NamedTuple

from coalscope.io.annotations import normalize_class_name
from coalscope.io.listing import read_text_lines
from coalscope.io.raster import UnusableFileError

MAX_TITLE_ROWS = 10  # above the header of a table
_LABELMAP_LINE = re.compile(r"(.+?)\s*:\s*(\d+)\s*,\s*(\d+)\s*,\s*(\d+)\s*(?::.*)?")


class ClassTable(NamedTuple):
    """The class name of each color (0xRRGGBB), and of each pixel value."""

    path: Path
    by_color: dict[int, str]
    by_value: dict[int, str]


def find_class_table(mask: Path) -> ClassTable | None:
    """Read ``_classes.csv`` beside `mask`, or ``labelmap.txt`` beside it or its directory."""
    directory = mask.absolute().parent
    if (path := directory / "_classes.csv").is_file():
        return _read_roboflow_classes(path)
    for path in directory / "labelmap.txt", directory.parent / "labelmap.txt":
        if path.is_file():
            return _read_cvat_labelmap(path)
    return None


def _read_cvat_labelmap(path: Path) -> ClassTable | None:
    """Parse lines of ``name:r,g,b:parts:actions``. An uncolored mask holds their indices."""
    lines = [(number, line) for number, line in read_text_lines(path) if not line.startswith("#")]
    if not any(":" in line for _, line in lines):
        return None  # object detectors list bare names under this file name
    table = ClassTable(path, {}, {})
    for index, (number, line) in enumerate(lines):
        match = _LABELMAP_LINE.fullmatch(line)
        if not match or max(map(int, match.groups()[1:])) > 255:
            raise _create_line_error(path, number, line, "is not of the form 'pore:255,0,0::'")
        color = int.from_bytes(bytes(map(int, match.groups()[1:])))
        table.by_value[index] = name = normalize_class_name(match[1])
        if table.by_color.setdefault(color, name) != name:
            raise _create_line_error(path, number, line, "repeats the colour of another class")
    return table


def _read_roboflow_classes(path: Path) -> ClassTable | None:
    """Parse rows of ``Pixel Value, Class``, with any delimiter that a spreadsheet writes."""
    lines = read_text_lines(path)
    if lines and lines[0][1].lower().startswith("filename"):
        return None  # a classification export, which describes no mask
    for delimiter, start in product(",;\t|", range(min(len(lines), MAX_TITLE_ROWS + 1))):
        rows = csv.reader(
            (line for _, line in lines[start:]), delimiter=delimiter, skipinitialspace=True
        )
        header = [re.sub(r"[\W_]", "", cell.lower()) for cell in next(rows)]
        if {"pixelvalue", "class"} <= set(header):
            break
    else:
        raise UnusableFileError(f"{path} lacks the header 'Pixel Value, Class'. Restore it.")
    table = ClassTable(path, {}, {})
    for (number, line), row in zip(lines[start + 1 :], rows, strict=False):
        cells = dict(zip(header, map(str.strip, row), strict=False))
        value = cells.get("pixelvalue", "")
        name = cells.get("class", "")
        if not (value or name):
            continue
        if not (name and (match := re.fullmatch(r"(\d+)([.,]0+)?", value))):
            raise _create_line_error(path, number, line, "is not a pixel value and a class name")
        name = normalize_class_name(name)
        is_repeat = name in table.by_value.values() or int(match[1]) in table.by_value
        if is_repeat and table.by_value.get(int(match[1])) != name:
            raise _create_line_error(path, number, line, "repeats another row's value or name")
        table.by_value[int(match[1])] = name
    return table


def _create_line_error(path: Path, number: int, line: str, problem: str) -> UnusableFileError:
    return UnusableFileError(f"{path}, line {number}: {line!r} {problem}. Correct or delete it.")
