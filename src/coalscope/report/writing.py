"""`write_report`, and the record that report.json holds."""

import re
from contextlib import ExitStack
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import Any

import pandas as pd

from coalscope import __version__, measure, reflectance
from coalscope._utils import hashing
from coalscope._utils.atomic_write import FilePath
from coalscope.io.spreadsheets import encode_csv
from coalscope.report import messages, page
from coalscope.report.context import ReportContext, build_context
from coalscope.report.output_directory import OutputDirectory
from coalscope.report.overlays import draw_overlays
from coalscope.report.reflectance_tables import create_practice
from coalscope.report.settings import Settings
from coalscope.report.tables import Tables, build_tables, select_rows
from coalscope.report.workbook import encode_workbook

_CSV_ONLY_TABLES = ("pores", "readings")  # a mosaic can have a million rows of either
_UNSAFE_FILE_NAME = re.compile(r'[<>:"/\\|?*\x00-\x1f]|^[. ]|[. ]$')
_MAX_DIRECTORY_NAME = 60  # characters: under 255 bytes in any script


def write_report(
    masks: FilePath,
    folder: FilePath,
    *,
    images: FilePath | None = None,
    settings: Settings | None = None,
    calibration: reflectance.ReflectanceCalibration | FilePath | None = None,
    lab_count: FilePath | None = None,
    pdf: bool = False,
    separate: bool = False,
    overwrite: bool = False,
    progress: bool = False,
) -> dict[str, Any]:
    """Measure masks, and write report.html, results.xlsx, report.json and a CSV for each table.

    Points that were checked with ``coalscope count`` are used where they exist. Without them, the
    fractions that a model labelled are reported as unverified, and have no interval.

    Parameters
    ----------
    masks : path
        A mask file, or a directory of them. Each subdirectory is a specimen.
    folder : path
        The output directory. It is created if it does not exist.
    images : path, optional
        The images, matched to the masks by name. Labels from ``coalscope segment`` record theirs.
    settings : Settings, optional
        What to measure, and the text of the first page.
    calibration : ReflectanceCalibration, or the path of one, optional
        With it, reflectance is read from the images.
    lab_count : path, optional
        The laboratory's own point count, as `measure.read_point_count` reads it.
    pdf : bool, default=False
        Whether to write report.pdf too. It needs the ``pdf`` extra.
    separate : bool, default=False
        Whether to write each of several specimens' own report too, in a subdirectory. Those of an
        earlier run that are not written again are removed, except for edited files.
    overwrite : bool, default=False
        Whether to replace a report of another sample or client, or files that were edited. An
        unedited report of the same sample is always replaced.
    progress : bool, default=False
        Whether to show progress bars on a terminal.

    Returns
    -------
    dict
        What report.json holds. Its "problems" name the files that could not be used.

    Examples
    --------
    >>> record = write_report("labels", "report", settings=Settings(exclude=["pore"]))
    >>> [(row["class"], row["percent"]) for row in record["composition"]]
    [('wall', 100.0)]
    """
    if pdf:
        page.import_weasyprint()
    with ExitStack() as stack:
        directory = OutputDirectory(Path(folder), overwrite, stack)
        count = measure.read_point_count(lab_count) if lab_count else None
        loaded_calibration = _load_calibration(calibration) if calibration else None
        image_path = Path(images) if images else None
        context = build_context(Path(masks), image_path, settings or Settings(), progress)
        context.calibration = loaded_calibration
        directory.check_identity(context)
        tables = build_tables(context, count)
        caveats = messages.collect_caveats(context, tables)
        is_separated = separate and len(context.specimen_names) > 1
        subdirectories = _create_subdirectory_names(list(context.specimens) if is_separated else [])
        directory.remove_stale_reports(subdirectories.values())
        record = _stage_report(
            directory, context, tables, caveats, pdf, specimen_reports=[*subdirectories.values()]
        )
        for specimen, name in subdirectories.items():
            subdirectory = OutputDirectory(directory.path / name, overwrite, stack)
            own_context = context.select_specimen(specimen)
            subdirectory.check_identity(own_context)
            own_tables = select_rows(tables, specimen)
            own_caveats = {specimen: caveats[specimen]}
            _stage_report(
                subdirectory, own_context, own_tables, own_caveats, pdf, is_specimen_report=True
            )
    return record


def _load_calibration(source: object) -> reflectance.ReflectanceCalibration:
    from coalscope.model_files import load_calibration  # imports scikit-learn, which takes 1 s

    return load_calibration(source)


def _create_subdirectory_names(specimens: list[str]) -> dict[str, str]:
    """Return a name for each specimen that is valid, and unique, on any file system."""
    names: dict[str, str] = {}
    for specimen in specimens:
        name = _UNSAFE_FILE_NAME.sub("_", specimen[:_MAX_DIRECTORY_NAME])
        while name.casefold() in map(str.casefold, names.values()):
            name += "_"
        names[specimen] = name
    return names


def _stage_report(
    directory: OutputDirectory,
    context: ReportContext,
    tables: Tables,
    caveats: dict[str, list[messages.Caveat]],
    pdf: bool,
    **record_entries: object,
) -> dict[str, Any]:
    overlays = draw_overlays(context, tables.get("readings"))
    record = _build_record(context, tables, caveats) | record_entries
    html = page.render_html(context, record, caveats, overlays).encode("utf-8", "backslashreplace")
    files = {f"{name}.csv": encode_csv(table) for name, table in tables.items()}
    files["report.html"] = html
    files["results.xlsx"] = encode_workbook(context, tables, record)
    if pdf:
        files["report.pdf"] = page.render_pdf(html.decode())
    directory.stage_files(record, files)
    return record


def _build_record(
    context: ReportContext, tables: Tables, caveats: dict[str, list[messages.Caveat]]
) -> dict[str, Any]:
    return {
        "coalscope": __version__,
        "created": datetime.now().astimezone().isoformat(timespec="seconds"),
        "settings": asdict(context.settings),  # its keys are the public parameters
        "classes": context.legend.names,
        "roles": context.legend.get_roles(),
        "inputs": [
            {"specimen": specimen, "file": field.file_name, "id": field.content_id}
            for specimen, fields in context.specimens.items()
            for field in fields
        ],
        "models": messages.describe_models(context),
        "calibration": _describe_calibration(context),
        "conditions": messages.describe_conditions(context),
        "problems": messages.list_problems(context),
        "notes": messages.collect_notes(context),
        "advice": messages.collect_advice(context, tables),
        "caveats": [
            {"specimen": specimen, "figure": caveat.figure, "caveat": caveat.format_sentence()}
            for specimen, entries in caveats.items()
            for caveat in entries
        ],
        **{name: _to_rows(table) for name, table in tables.items() if name not in _CSV_ONLY_TABLES},
    }


def _describe_calibration(context: ReportContext) -> dict[str, Any] | None:
    if not (calibration := context.calibration):
        return None
    practice = create_practice(context.settings)
    return {
        "words": calibration.describe(),
        "date": calibration.calibrated_at_,
        "id": hashing.get_model_id(calibration),
        "standards": _to_rows(calibration.standards_),
        "drift_checks": _to_rows(calibration.drift_checks_),
        "rank_scheme": practice.rank_scheme,
        "blend_scheme": practice.blend_scheme,
    }


def _to_rows(table: pd.DataFrame) -> list[dict[Any, Any]]:
    """Convert to a list of dicts, with None for NaN, which JSON lacks."""
    return table.astype(object).where(table.notna(), None).to_dict("records")
