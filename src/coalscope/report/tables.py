"""The report's tables."""

from collections import defaultdict

import numpy as np
import pandas as pd

from coalscope import measure
from coalscope._utils.errors import CoalscopeError
from coalscope._utils.progress import create_progress_bar
from coalscope.data.selection import list_class_names, parse_class_list
from coalscope.io.specimens import DEFAULT_SPECIMEN
from coalscope.measure.lab_counts import select_specimen
from coalscope.report.context import ReportContext
from coalscope.report.fields import Field
from coalscope.report.formatting import format_names
from coalscope.report.reflectance_tables import tabulate_reflectance

type Tables = dict[str, pd.DataFrame]

TABLE_NAMES = (  # in the order of the workbook's sheets
    *("results", "composition", "indices", "comparison", "lab_count"),
    *("verification", "confusion", "accuracy", "areas", "missing", "fields"),
    *("reflectance", "reflectogram", "v_types", "blend", "sizes", "histograms"),
    *("walls", "pores", "readings", "regions"),
)
TARGET_HALF_WIDTH = 3.0  # percentage points: about the precision of a plain count of 500 points
_MEDIAN_TITLES = {
    ("Pore diameter", "pore area"): "Median pore diameter by area",
    ("Wall thickness", "wall length"): "Median wall thickness",
}
_UM2_PER_MM2 = 1e6


def build_tables(context: ReportContext, lab_count: pd.DataFrame | None) -> Tables:
    """Return the tables that apply, each with a `specimen` column."""
    parts = defaultdict(list)
    for specimen in context.specimens:
        for name, table in _tabulate_specimen(context, specimen, lab_count).items():
            if len(table):
                table.insert(0, "specimen", specimen)
                parts[name].append(table)
    if context.calibration and "reflectance" not in parts:
        raise CoalscopeError(f"No reflectance can be read. {context.list_errors()[-1]}")
    if lab_count is not None and "lab_count" not in parts:
        counted = ", ".join(lab_count["specimen"].unique()) or "one unnamed specimen"
        raise CoalscopeError(
            f"The point count is of {counted}, but the report is of "
            f"{', '.join(context.specimens)}. Give the specimens the same names in both."
        )
    if lab_count is not None:
        compared = {table["specimen"].iloc[0] for table in parts["lab_count"]}
        if absent := [specimen for specimen in context.specimens if specimen not in compared]:
            context.batch.notes.append(f"The point count has no rows for {format_names(absent)}.")
    first, *others = parts["results"]
    if others:
        parts["comparison"] = [_compare_results(first, other) for other in others]
    if context.missing:
        rows = [(row.specimen, row.name, row.status, row.reason) for row in context.missing]
        parts["missing"] = [pd.DataFrame(rows, columns=["specimen", "file", "status", "reason"])]
    return {
        name: pd.concat(parts[name], ignore_index=True) for name in TABLE_NAMES if name in parts
    }


def select_rows(tables: Tables, specimen: str) -> Tables:
    """Return the tables of one specimen, without those that name another."""
    selected = {name: table[table["specimen"] == specimen] for name, table in tables.items()}
    return {name: table for name, table in selected.items() if len(table) and name != "comparison"}


def _tabulate_specimen(
    context: ReportContext, specimen: str, lab_count: pd.DataFrame | None
) -> Tables:
    fields = context.specimens[specimen]
    if not any(field.count_pixels(context.legend.counted) for field in fields):
        raise CoalscopeError(
            f"{specimen}: every pixel is unlabelled or of an excluded class. Exclude fewer classes."
        )
    checked = context.checked_points.get(specimen)
    points = checked.table if checked else None
    composition = _compute_composition(context, fields, points)
    tables = {
        "composition": composition.reset_index(),
        "indices": _tabulate_indices(context, fields, points),
        "fields": _tabulate_fields(context, fields),
        "areas": _tabulate_areas(context, specimen),
        "regions": _tabulate_regions(fields),
        **_tabulate_verification(context, specimen),
    }
    if lab_count is not None:
        tables["lab_count"] = _compare_lab_count(context, specimen, composition, lab_count)
    if context.calibration:
        tables |= tabulate_reflectance(context, fields)
    if context.pore_labels:
        tables |= _tabulate_structure(context, fields)
    tables["results"] = _collect_results(tables)

    # Checked points bound the model's error in the area fractions, but not in the sizes.
    is_unverified = context.get_status(specimen) == "unverified"
    kinds = tables["results"]["kind"]
    omits_model_error = (kinds == "size") | (is_unverified & (kinds != "reflectance"))
    _withhold_intervals(tables["results"], omits_model_error & context.has_model_labels(specimen))
    for name in "composition", "indices":
        _withhold_intervals(tables[name], is_unverified)
    return tables


def _withhold_intervals(table: pd.DataFrame, rows: pd.Series | bool) -> None:
    """Move the intervals of `rows`, which omit a model's error, to the `sampling_` columns."""
    selected = pd.Series(rows, table.index)
    for column in table.columns.intersection(
        ["low", "high", "mineral_free_low", "mineral_free_high"]
    ):
        table[f"sampling_{column}"] = table[column].where(selected)
        table[column] = table[column].mask(selected)


def _compute_composition(
    context: ReportContext, fields: list[Field], points: pd.DataFrame | None = None
) -> pd.DataFrame:
    minerals = parse_class_list(context.settings.minerals, list_class_names(context.legend))
    return measure.composition(
        [field.tally for field in fields],
        names=context.legend,
        minerals=minerals or None,
        checked_points=points,
    )


def _tabulate_fields(context: ReportContext, fields: list[Field]) -> pd.DataFrame:
    tables = {
        field.file_name: _compute_composition(context, [field]).assign(
            pixel_size_um=field.pixel_size or np.nan
        )
        for field in fields
        if field.count_pixels(context.legend.counted)
    }
    return pd.concat(tables, names=["file"]).reset_index()


def _tabulate_areas(context: ReportContext, specimen: str) -> pd.DataFrame:
    fields = context.specimens[specimen]
    legend = context.legend
    is_scaled = all(field.pixel_size for field in fields)
    pixel_areas = np.array([field.pixel_size if is_scaled else 1 for field in fields], float) ** 2
    measured, excluded, unlabeled = (
        [field.count_pixels(labels) for field in fields] @ pixel_areas
        for labels in (legend.counted, legend.having("excluded"), legend.having("unlabelled"))
    )
    total = measured + excluded + unlabeled
    unit_area = _UM2_PER_MM2 if is_scaled else 1
    row = {
        "fields": len(fields),
        "unit": "mm2" if is_scaled else "px",
        "pictured": total / unit_area,
        "measured": measured / unit_area,
        "excluded_percent": 100 * excluded / total,
        "unlabelled_percent": 100 * unlabeled / total,
        "missing_fields": sum(entry.specimen == specimen for entry in context.missing),
    }
    return pd.DataFrame([row])


def _tabulate_indices(
    context: ReportContext, fields: list[Field], points: pd.DataFrame | None
) -> pd.DataFrame:
    """Pores count in porosity even where composition excludes them, and never in texture."""
    tallies = [field.tally for field in fields]
    legend = context.legend
    rows = []
    if pore_labels := context.pore_labels:
        porosity = measure.porosity(tallies, pore_labels, names=legend, checked_points=points)
        renames = {"percent": "value", "model_percent": "model_value"}
        rows.append({"quantity": "porosity (%)", **porosity.drop("pixels").rename(renames)})
    if weights := context.settings.weights:
        index = measure.texture_index(
            tallies, weights, names=legend, exclude=pore_labels, checked_points=points
        )
        rows.append({"quantity": "optical texture index", **index})
    return pd.DataFrame(rows)


def _tabulate_verification(context: ReportContext, specimen: str) -> Tables:
    row: dict[str, object] = {"status": context.get_status(specimen), "points": 0}
    if not (checked := context.checked_points.get(specimen)):
        return {"verification": pd.DataFrame([row])}
    tallies = [field.tally for field in context.specimens[specimen]]
    points = checked.table
    assert points is not None
    legends = [context.legend]
    if set(context.pore_labels) - set(context.legend.counted):  # porosity has its own denominator
        legends.append(context.legend.marked(context.pore_labels, "pore"))
    precisions = pd.DataFrame(
        measure.estimate_precision(tallies, points, TARGET_HALF_WIDTH, names=legend)
        for legend in legends
    )
    worst = precisions.astype(float).max(skipna=False)
    row |= {
        "points": measure.count_answers(points),
        "cannot_tell": int(worst["cannot_tell_count"]),
        "unidentified_percent": worst["unidentified"],
        "half_width": worst["half_width"],
        "more_points": worst["more_points"],
        "more_fields": worst["more_fields"],
        "checked_by": ", ".join(checked.analysts),
        "checked_on": checked.last_time.date().isoformat() if checked.last_time else "",
    }
    confusion = measure.confusion_matrix(points, names=context.legend)
    return {
        "verification": pd.DataFrame([row]),
        "confusion": confusion.stack().rename("percent").reset_index(),
        "accuracy": measure.class_accuracy(points, names=context.legend).reset_index(names="class"),
    }


def _tabulate_regions(fields: list[Field]) -> pd.DataFrame:
    rows = [
        (field.file_name, uncertainty, box.top, box.left, *box.size)
        for field in fields
        for uncertainty, box in field.regions
    ]
    table = pd.DataFrame(rows, columns=["file", "uncertainty", "top", "left", "height", "width"])
    return table.sort_values("uncertainty", ascending=False)


def _compare_lab_count(
    context: ReportContext, specimen: str, composition: pd.DataFrame, lab_count: pd.DataFrame
) -> pd.DataFrame:
    """A count need not cover every specimen, and that of a lone specimen need not name it."""
    counted_names = set(lab_count["specimen"])
    is_unnamed = counted_names == {""} or (specimen == DEFAULT_SPECIMEN and len(counted_names) == 1)
    if is_unnamed:
        count = lab_count if len(context.specimen_names) == 1 else None
    else:
        aliases = specimen, context.specimens[specimen][0].specimen  # `sample` may have renamed it
        matches = (select_specimen(lab_count, alias) for alias in aliases)
        count = next((match for match in matches if match is not None), None)
    if count is None:
        return pd.DataFrame()
    try:
        return measure.compare_point_count(composition, count, names=context.legend).reset_index()
    except CoalscopeError as error:
        raise CoalscopeError(f"{specimen}: {error}") from None


def _tabulate_structure(context: ReportContext, fields: list[Field]) -> Tables:
    is_scaled = all(field.pixel_size for field in fields)
    structures = {
        field.file_name: measure.Structure.of(
            context.read_mask(field),
            context.pore_labels,
            pixel_size=field.pixel_size if is_scaled else None,
            smallest=context.settings.smallest,
            split=context.settings.split_pores,
        )
        for field in create_progress_bar(fields, "Pores and walls", context.verbose, unit="mask")
    }
    pores = {name: structure.pores for name, structure in structures.items()}
    walls = {name: structure.walls for name, structure in structures.items()}
    return {
        "pores": pd.concat(pores, names=["file"]).reset_index(),
        "walls": pd.concat(walls, names=["file"]).reset_index("file"),
        "sizes": measure.size_statistics(structures.values()),
        "histograms": measure.size_histograms(structures.values()),
    }


def _collect_results(tables: Tables) -> pd.DataFrame:
    """Gather the figures of the first page."""

    def get_rows(name: str) -> list[dict]:
        return tables[name].to_dict("records") if name in tables else []

    results = []
    for row in get_rows("reflectance"):
        quantity = f"Mean random reflectance of {row['class']} (%)"
        results.append(("reflectance", quantity, row["mean"], row["low"], row["high"]))
    for row in get_rows("indices"):
        results.append(
            ("index", row["quantity"].capitalize(), row["value"], row["low"], row["high"])
        )
    for row in get_rows("sizes"):
        if title := _MEDIAN_TITLES.get((row["quantity"], row["weighted_by"])):
            quantity = f"{title} ({row['unit'].replace('um', 'µm')})"
            results.append(("size", quantity, row["median"], row["median_low"], row["median_high"]))
    for row in get_rows("composition"):
        results.append((row["kind"], row["class"], row["percent"], row["low"], row["high"]))
    return pd.DataFrame(results, columns=["kind", "quantity", "value", "low", "high"])


def _compare_results(first: pd.DataFrame, second: pd.DataFrame) -> pd.DataFrame:
    """Subtract `first` from `second`. `sampling_only` marks an interval that omits model error."""
    sides = [results.set_index(["kind", "quantity"]) for results in (first, second)]
    table = measure.compare(
        *(
            side.fillna({"low": side["sampling_low"], "high": side["sampling_high"]})
            for side in sides
        )
    )
    withheld = [key for side in sides for key in side.index[side["sampling_low"].notna()]]
    table["sampling_only"] = table.index.isin(withheld)
    table = table.dropna(subset="difference").reset_index()
    table.insert(0, "specimen", second["specimen"].iloc[0])
    table.insert(1, "against", first["specimen"].iloc[0])
    return table
