"""Rendering the report as HTML, and that HTML as PDF."""

from types import ModuleType
from typing import Any

import jinja2

from coalscope._utils.extras import import_extra
from coalscope.io.specimens import DEFAULT_SPECIMEN
from coalscope.report import formatting
from coalscope.report.context import ReportContext
from coalscope.report.messages import Caveat, describe_missing_fields, merge_caveats, strip_remedy
from coalscope.report.overlays import BODY_OVERLAY_COUNT, Overlay

_MAX_COLUMN_COUNT = 9  # of figures across A4, under headings of short words
_LONG_WORD_COLUMN_COUNT = 6  # under headings such as "inertodetrinite"
_MAX_SHORT_WORD_LENGTH = 10  # characters


def render_html(
    context: ReportContext,
    record: dict[str, Any],
    caveats: dict[str, list[Caveat]],
    overlays: list[Overlay],
) -> str:
    """Return a self-contained page, in which all text is escaped."""

    def get_rows(table_name: str, **values: object) -> list[dict[str, Any]]:
        """Return the rows of a table of `record` whose columns have `values`."""
        return [row for row in record.get(table_name, ()) if values.items() <= row.items()]

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("coalscope.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["escape_css"] = lambda text: "".join(f"\\{ord(c):06x}" for c in text)
    environment.filters["strip_remedy"] = strip_remedy
    legend = context.legend
    environment.globals.update(
        {name: value for name, value in vars(formatting).items() if not name.startswith("_")},
        BODY_OVERLAY_COUNT=BODY_OVERLAY_COUNT,
        DEFAULT_SPECIMEN=DEFAULT_SPECIMEN,
        context=context,
        settings=context.settings,
        specimens=context.specimen_names,
        colors={legend.names[label]: color for label, color in legend.palette.items()},
        excluded_names=[legend.names[label] for label in legend.having("excluded")],
        max_column_count=_choose_column_count(list(legend.names.values())),
        report=record,
        get_rows=get_rows,
        caveats=merge_caveats(caveats),
        missing_fields=describe_missing_fields(context),
        overlays=overlays,
    )
    return environment.get_template("report.html").render()


def _choose_column_count(names: list[str]) -> int:
    """Return how many columns of figures fit across a page whose headings are `names`."""
    word_length = max(len(word) for name in names for word in name.split(" "))
    return _MAX_COLUMN_COUNT if word_length <= _MAX_SHORT_WORD_LENGTH else _LONG_WORD_COLUMN_COUNT


def import_weasyprint() -> ModuleType:
    """Import WeasyPrint, or raise an `ImportError` that names what to install."""
    try:
        return import_extra("weasyprint", "pdf")
    except OSError as error:
        raise ImportError(
            "Writing a PDF needs the system library Pango, which WeasyPrint could not load. "
            "Install it (apt install libpangoft2-1.0-0, brew install pango, or conda install "
            "pango), or print report.html from a browser."
        ) from error


def render_pdf(html: str) -> bytes:
    """Convert `html` to PDF. Only ``data:`` URLs are resolved: no file or host is ever read."""
    weasyprint = import_weasyprint()
    fetcher = weasyprint.URLFetcher(allowed_protocols={"data"})
    return weasyprint.HTML(string=html, url_fetcher=fetcher).write_pdf()
