"""results.xlsx: a summary with one row for each specimen, and then the report's tables."""

from contextlib import suppress
from datetime import date
from typing import Any

import pandas as pd

from coalscope.io.spreadsheets import encode_xlsx
from coalscope.report.context import ReportContext
from coalscope.report.formatting import SHARE_KINDS
from coalscope.report.messages import strip_remedy
from coalscope.report.tables import Tables, select_rows

_MAX_SHEET_ROWS = 20_000  # about 1 s to encode; a longer table is only in its CSV file
_DATE_HEADINGS = ("Received", "Analysed")
_STATUS_TEXT = {
    "verified": "Verified on {points} points",
    "unverified": "Unverified: a model's fractions, with no interval",
    "supplied": "Supplied labels: intervals cover sampling only",
}


def encode_workbook(context: ReportContext, tables: Tables, record: dict[str, Any]) -> bytes:
    """Return the workbook. It omits what only the analyst needs."""
    sheets = {"Summary": _build_summary(context, tables, record)}
    for name, table in tables.items():
        if name == "regions":
            continue
        if len(table) > _MAX_SHEET_ROWS:
            table = pd.DataFrame({"note": [f"The {len(table):,} rows are in {name}.csv."]})
        elif name == "missing":
            table = table.assign(reason=table["reason"].map(strip_remedy))
        sheets[name] = table.drop(columns="advice", errors="ignore")
    return encode_xlsx(sheets)


def _build_summary(context: ReportContext, tables: Tables, record: dict[str, Any]) -> pd.DataFrame:
    settings = context.settings
    header: dict[str, object] = {"Date": date.fromisoformat(record["created"][:10])}
    for heading, text in [*settings.header_fields, ("Remarks", settings.remarks)]:
        if text and heading != "Sample":
            header[heading] = _parse_date(text) if heading in _DATE_HEADINGS else text
    figures = []
    caveats = []
    for specimen in context.specimen_names:
        figures.append(_collect_figures(select_rows(tables, specimen)))
        own_caveats = (row["caveat"] for row in record["caveats"] if row["specimen"] == specimen)
        caveats.append(" ".join(own_caveats))
    parts = [
        pd.DataFrame({"Specimen": context.specimen_names, "Sample": settings.sample}),
        pd.DataFrame(figures).dropna(axis="columns", how="all"),
        pd.DataFrame([header] * len(figures)),
        pd.DataFrame({"Caveats": caveats}),
    ]
    return pd.concat(parts, axis="columns")


def _collect_figures(tables: Tables) -> dict[str, object]:
    """Return one specimen's cells by heading."""
    cells: dict[str, object] = {"Verification": "No field was measured", "Fields": 0}
    cells["Fields missing"] = len(tables.get("missing", ()))
    if "results" not in tables:
        return cells

    def add_figure(name: str, unit: str, value: float, low: float, high: float) -> None:
        cells[f"{name} {unit}".strip()] = value
        cells[f"{name}, 95% low {unit}".strip()] = low
        cells[f"{name}, 95% high {unit}".strip()] = high

    verification = tables["verification"].iloc[0]
    area = tables["areas"].iloc[0]
    cells["Verification"] = _STATUS_TEXT[verification["status"]].format(**verification)
    cells["Fields"] = area["fields"]
    cells[f"Area measured ({'mm²' if area['unit'] == 'mm2' else 'pixels'})"] = area["measured"]
    for row in tables["results"].itertuples():
        unit = "(vol %)" if row.kind in SHARE_KINDS else ""
        add_figure(row.quantity, unit, row.value, row.low, row.high)
    for row in tables["composition"].to_dict("records"):
        if "mineral_free" in row:
            values = (row[f"mineral_free{suffix}"] for suffix in ("", "_low", "_high"))
            add_figure(row["class"], "(vol %, mineral-free)", *values)
    cells["Basis of vol %"] = tables["composition"]["denominator"].iloc[0]
    for row in tables.get("reflectance", pd.DataFrame()).to_dict("records"):
        if row["rank"]:
            cells |= {"Rank": row["rank"], "Blend code": row["blend_code"], "Blend": row["blend"]}
    return cells


def _parse_date(text: str) -> date | str:
    """Convert YYYY-MM-DD. Any other form is ambiguous, and stays text."""
    with suppress(ValueError):
        return date.strptime(text, "%Y-%m-%d")
    return text
