"""Reading a laboratory's point count from a CSV file or an Excel workbook."""

import csv
import io
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from coalscope._utils.atomic_write import FilePath
from coalscope._utils.errors import CoalscopeError
from coalscope.data.roles import infer_role
from coalscope.measure.lab_count_totals import Entry, make_key, parse_number, select_classes

MAX_FILE_BYTES = 2**22  # of a CSV file, or of a workbook once unzipped
_MAX_ROWS = 20_000  # read from one sheet
_MAX_COLUMNS = 500  # read from one sheet

_SPECIMEN = r"(specimen|sample)s?( ?(id|no|name|number|code|ref)\.?)?"
# The kind of a column, by the words in its heading. The first match decides.
_HEADINGS = {
    "ignored": r"±|\+/-|\b(sd|std|error|cumulative|mean|average|notes?|remarks?|comments?|date)\b",
    "percent": r"%|per ?cent(age)?|\b(pct|vol|volume|share)\b",
    "points": r"\b((no\.?|number) of )?(point|count|hit)s?\b|^n$",
    "specimen": r"\b(specimen|sample)s?\b",
    "class": r"\b(class|(sub-?)?macerals?|name|component|texture|phase|group|label)\b",
}
_MINERAL_FREE = r"\bd?m\.?m\.?f\b|mineral.?(matter.?)?free"
_NOT_SPECIMENS = r"no|#|code|id|total|sum|unit"  # numeric columns that may stand beside specimens

type Row = tuple[int, list[str]]  # the line number, and the cells


class _AmountColumn(NamedTuple):
    position: int
    unit: str  # "points", "percent", or "" where the heading does not say
    name: str  # the specimen or, in a table with a row for each specimen, the class


class _Layout(NamedTuple):
    class_positions: list[int]  # empty in a table with a column for each class
    specimen_position: int | None
    amounts: list[_AmountColumn]


def read_point_count(path: FilePath) -> pd.DataFrame:
    """Read a point count from a CSV file in UTF-8, or from an Excel workbook.

    The table has a column headed "class" or "maceral", and one of "points" or "percent". Several
    specimens may be named in a column headed "specimen" or "sample", or have a column, a row or a
    sheet each. Titles and empty rows are skipped. Totals and subtotals are checked and dropped, and
    so are sub-macerals that are listed with their group.

    Parameters
    ----------
    path : path
        The file. In CSV, commas, semicolons or tabs may separate the cells.

    Returns
    -------
    DataFrame
        `specimen` ("" if the file names none), `class`, `points` (NaN if not given) and `percent`,
        which is computed from the points where there are any.

    Examples
    --------
    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = Path(directory, "count.csv")
    ...     _ = path.write_text("Maceral;Points\\nVitrinite;400\\nInertinite;100\\nTotal;500\\n")
    ...     read_point_count(path)["percent"].tolist()
    [80.0, 20.0]
    """
    try:
        counts = _read_entries(Path(path))
        if not counts:
            raise CoalscopeError("there is no count below the headings.")
        records = []
        for specimen, (unit, entries) in counts.items():
            amounts, is_points = select_classes(entries, unit)
            total = sum(amounts.values())
            for name, amount in amounts.items():
                points = amount if is_points else np.nan
                records.append((specimen, name, points, 100 * amount / total))
    except UnicodeDecodeError:
        raise CoalscopeError(
            f'{path} is not UTF-8 text. Save it as "CSV UTF-8", or as an .xlsx workbook.'
        ) from None
    except (CoalscopeError, csv.Error) as error:
        raise CoalscopeError(f"{path}: {error}") from None
    return pd.DataFrame(records, columns=["specimen", "class", "points", "percent"])


def _read_entries(path: Path) -> dict[str, tuple[str, list[Entry]]]:
    """Return the unit and the entries of each specimen in the file."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise CoalscopeError(f"it is over {MAX_FILE_BYTES >> 20} MiB. Keep only the point count.")
    if zipfile.is_zipfile(path):
        sheets = {name: _find_table([rows]) for name, rows in _read_sheets(path).items()}
    else:
        text = path.read_text(encoding="utf-8-sig")
        sheets = {"": _find_table([_split_text(text, delimiter) for delimiter in ",;\t|"])}
    tables = {name: table for name, table in sheets.items() if table}
    if not tables:
        raise CoalscopeError(
            'no line has the headings "class" (or "maceral") and "points" or "percent".'
        )
    counts: dict[str, tuple[str, list[Entry]]] = {}
    spellings: dict[str, str] = {}
    for sheet_name, table in tables.items():
        for specimen, unit, entry in _iterate_entries(*table):
            specimen = specimen or (sheet_name if len(tables) > 1 else "")
            specimen = spellings.setdefault(make_key(specimen), specimen)
            counts.setdefault(specimen, (unit, []))[1].append(entry)
    return counts


def _read_sheets(path: Path) -> dict[str, list[Row]]:
    import openpyxl  # here, because it takes 0.1 s

    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_FILE_BYTES:
            raise CoalscopeError(f"it unzips to over {MAX_FILE_BYTES >> 20} MiB. Save it as CSV.")
    try:
        workbook = openpyxl.load_workbook(
            io.BytesIO(path.read_bytes()), data_only=True, read_only=True
        )
        sheets = {}
        for sheet in workbook.worksheets:
            sheet.reset_dimensions()  # some programs state wrong ones
            rows = enumerate(sheet.iter_rows(max_col=_MAX_COLUMNS, values_only=True), 1)
            sheets[sheet.title] = [_clean_row(*row) for row in _limit_rows(rows) if row]
    except CoalscopeError:
        raise
    except Exception as error:  # openpyxl raises whatever its XML and ZIP readers do
        raise CoalscopeError(f"it is no readable .xlsx workbook ({error}).") from None
    return sheets


def _split_text(text: str, delimiter: str) -> list[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    return [_clean_row(*row) for row in _limit_rows((reader.line_num, cells) for cells in reader)]


def _limit_rows[T](rows: Iterator[tuple[int, T]]) -> Iterator[tuple[int, T]]:
    for line, cells in rows:
        if line > _MAX_ROWS:
            raise CoalscopeError(f"it has over {_MAX_ROWS} rows. Keep only the point count.")
        yield line, cells


def _clean_row(line: int, cells: list | tuple) -> Row:
    """Convert the cells to text with plain single spaces."""
    texts = ["" if cell is None else str(cell) for cell in cells]
    return line, [re.sub(r"[^\S\t]+", " ", text.replace("\u200b", "")).strip() for text in texts]


def _find_table(candidates: list[list[Row]]) -> tuple[list[Row], int, _Layout] | None:
    """Return the rows, the index of the headings and the layout of the first split that has any."""
    for needs_unit in (True, False):  # headings with no unit are easily confused with a title
        for all_rows in candidates:
            rows = [row for row in all_rows if any(row[1])]
            for index in range(len(rows)):
                layout = _parse_headings(rows, index, needs_unit)
                if layout and not _parse_headings(rows, index + 1, needs_unit):
                    return rows, index, layout
    return None


def _parse_headings(rows: list[Row], index: int, needs_unit: bool) -> _Layout | None:
    """Return the layout that row `index` describes, or None if it is no row of headings."""
    cells = rows[index][1] if index < len(rows) else []
    if not cells or any(re.search("[;\t|]", cell) for cell in cells):  # the wrong delimiter
        return None
    kinds = [_classify_heading(cell) for cell in cells]
    positions = {kind: [i for i in range(len(cells)) if kinds[i] == kind] for kind in _HEADINGS}
    specimen = next(iter(positions["specimen"]), None)
    roles = [infer_role(cell) for cell in cells]
    if not positions["class"]:
        if specimen is None or sum(role != "other" for role in roles) < 2:
            return None
        amounts = [
            _AmountColumn(i, "percent" if "%" in cells[i] else "", _remove_unit(cells[i]))
            for i in range(specimen + 1, len(cells))
            if kinds[i] != "ignored" and _remove_unit(cells[i])
        ]
        return _Layout([], specimen, amounts)
    if unit := next((unit for unit in ("points", "percent") if positions[unit]), ""):
        amounts = _name_amount_columns(rows, index, positions[unit], unit)
        if len(amounts) > 1 and specimen is not None:
            raise CoalscopeError(f"line {rows[index][0]} has several columns of {unit}. Keep one.")
        return _Layout(positions["class"], specimen, amounts)
    next_cells = [*(rows[index + 1][1] if index + 1 < len(rows) else []), *[""] * len(cells)]
    if needs_unit or all(parse_number(cell) is None for cell in next_cells):
        return None
    is_specimen_column = specimen is not None and re.fullmatch(_SPECIMEN, make_key(cells[specimen]))
    amounts = [
        _AmountColumn(i, "", "" if is_specimen_column else cells[i])
        for i in range(len(cells))
        if cells[i] and kinds[i] in (None, "specimen")
        if not re.fullmatch(f"{_NOT_SPECIMENS}|{_SPECIMEN}", make_key(cells[i]))
    ]
    if not amounts or (is_specimen_column and len(amounts) > 1):
        return None
    return _Layout(positions["class"], specimen if is_specimen_column else None, amounts)


def _classify_heading(cell: str) -> str | None:
    key = make_key(cell)
    if parse_number(cell) is not None:  # such as "60%"
        return None
    return next((kind for kind, pattern in _HEADINGS.items() if re.search(pattern, key)), None)


def _name_amount_columns(
    rows: list[Row], index: int, positions: list[int], unit: str
) -> list[_AmountColumn]:
    """Name the specimen of each column of amounts, from its heading or from the row above."""
    line, cells = rows[index]
    whole_basis = [i for i in positions if not re.search(_MINERAL_FREE, make_key(cells[i]))]
    positions = whole_basis or positions
    if len(positions) == 1:
        return [_AmountColumn(positions[0], unit, "")]
    above = [*(rows[index - 1][1] if index else []), *[""] * len(cells)]
    merged = pd.Series(above).replace("", None).ffill().fillna("").tolist()
    for names in [_remove_unit(cells[i]) for i in positions], [merged[i] for i in positions]:
        if all(names) and len(set(map(make_key, names))) == len(names):
            return [_AmountColumn(i, unit, name) for i, name in zip(positions, names, strict=True)]
    raise CoalscopeError(
        f"line {line} has several columns of {unit}. Head each with its specimen, or keep one."
    )


def _remove_unit(heading: str) -> str:
    pattern = f"{_HEADINGS['percent']}|{_HEADINGS['points']}"
    text = re.sub(pattern, "", heading.replace("_points", "").replace("_percent", ""), flags=re.I)
    return re.sub(r"[(\[][\s.]*[)\]]", "", text).strip(" ,.:-_")


def _iterate_entries(
    rows: list[Row], heading_index: int, layout: _Layout
) -> Iterator[tuple[str, str, Entry]]:
    """Yield the specimen, the unit and the entry of each amount below the headings."""
    headings = rows[heading_index][1]
    specimen = ""
    for index, (line, cells) in enumerate(rows):
        if index == heading_index or cells == headings:
            continue
        if layout.specimen_position is None and (title := _parse_specimen_title(cells)):
            specimen = title
            continue
        if index < heading_index:
            continue
        if any(cells[len(headings) :]):
            raise CoalscopeError(f"line {line} has more cells than there are headings.")
        is_short = len(cells) <= layout.amounts[0].position  # a note below the table
        cells = cells + [""] * (len(headings) - len(cells))
        names = [cells[i] for i in layout.class_positions if cells[i]]
        names = [name for name in names if parse_number(name) is None] or names
        if layout.specimen_position is not None and (cell := cells[layout.specimen_position]):
            if re.fullmatch(r"(grand |sub-?)?total\b.*|sum|all|mean|average", make_key(cell)):
                continue  # it summarizes the other specimens
            if not is_short:
                specimen = cell  # a merged cell names it once
        for column in () if is_short else layout.amounts:
            amount = cells[column.position]
            if not layout.class_positions:
                yield specimen, column.unit, Entry(line, column.name, amount)
            elif names or parse_number(amount):
                name = names[-1] if names else ""
                yield column.name or specimen, column.unit, Entry(line, name, amount)


def _parse_specimen_title(cells: list[str]) -> str | None:
    """Return the specimen that a line such as "Sample: B" names."""
    text = ":".join(cell for cell in cells if cell)
    match = re.fullmatch(rf"{_SPECIMEN}\s*:[\s:]*(?P<name>[^:]+)(:.*)?", text, re.IGNORECASE)
    return match["name"].strip() if match else None
