"""Encoding tables as CSV and XLSX, in which numbers stay numbers and text stays text."""

from collections.abc import Mapping
from io import BytesIO
from typing import Any

import numpy as np
import pandas as pd

_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")  # full-width too
_MIN_COLUMN_WIDTH = 14  # characters: a date, or one word of a wrapped heading
_MAX_COLUMN_WIDTH = 60  # characters


def escape_formula(cell: object) -> object:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_STARTS):
        return "'" + cell
    return cell


def encode_csv(table: pd.DataFrame, guard: bool = True) -> bytes:
    """Return a table as CSV. The byte-order mark is what makes Excel read it as UTF-8."""
    if guard:
        text = table.select_dtypes(exclude=["number", "bool"])
        table = table.assign(**{name: text[name].map(escape_formula) for name in text})
    text = table.to_csv(index=False, float_format="%.7g", lineterminator="\r\n")
    return text.encode("utf-8-sig", "backslashreplace")


def encode_xlsx(sheets: Mapping[str, pd.DataFrame]) -> bytes:
    """Return a workbook with one sheet for each table. No cell is a formula or a hyperlink."""
    import xlsxwriter

    buffer = BytesIO()
    options = {"in_memory": True, "default_date_format": "yyyy-mm-dd"}
    with xlsxwriter.Workbook(buffer, options) as workbook:
        header_format = workbook.add_format({"bold": True, "text_wrap": True, "bottom": 1})
        float_format = workbook.add_format({"num_format": "0.00#"})
        for name, table in sheets.items():
            sheet = workbook.add_worksheet(name)
            sheet.add_write_handler(str, _write_text)
            sheet.write_row(0, 0, [str(heading) for heading in table], header_format)
            sheet.freeze_panes(1, 1)
            for index, (_, column) in enumerate(table.items()):
                finite = column.replace([np.inf, -np.inf], np.nan)
                cells = finite.astype(object).where(finite.notna(), None).tolist()
                has_decimals = column.dtype.kind == "f" and (finite % 1).any()
                sheet.write_column(1, index, cells, float_format if has_decimals else None)
                text_width = max((len(cell) for cell in cells if isinstance(cell, str)), default=0)
                width = np.clip(text_width + 2, _MIN_COLUMN_WIDTH, _MAX_COLUMN_WIDTH)
                sheet.set_column(index, index, int(width))
    return buffer.getvalue()


def _write_text(sheet: Any, row: int, column: int, text: str, cell_format: Any = None) -> int:
    """Write `text` verbatim. `Worksheet.write` would turn some text into formulas and links."""
    text = text.encode("utf-8", "backslashreplace").decode()  # undecodable bytes of a file name
    if text.startswith("<r>"):  # `write_string` would store it as rich-text XML, unescaped
        return sheet.write_rich_string(row, column, text[0], text[1], text[2:])
    return sheet.write_string(row, column, text, cell_format) if text else 0
