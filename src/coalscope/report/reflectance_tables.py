"""The report's tables of reflectance."""

import dataclasses
from collections import defaultdict

import pandas as pd

from coalscope import io, reflectance
from coalscope._utils.errors import CoalscopeError
from coalscope._utils.progress import create_progress_bar
from coalscope.data.legend import Class
from coalscope.data.selection import list_class_names, parse_class_list
from coalscope.report.context import ReportContext
from coalscope.report.fields import Field
from coalscope.report.settings import Settings


def create_practice(settings: Settings) -> reflectance.Practice:
    """Build the `Practice` that ``settings.practice`` describes."""
    parameters = [parameter.name for parameter in dataclasses.fields(reflectance.Practice)]
    if unknown := set(settings.practice) - set(parameters):
        raise CoalscopeError(
            f"practice has no parameter {min(unknown)!r}. There are: {', '.join(parameters)}."
        )
    return reflectance.Practice(**settings.practice)


def tabulate_reflectance(context: ReportContext, fields: list[Field]) -> dict[str, pd.DataFrame]:
    """Read a specimen's fields, and return tables with rows for each class that was read."""
    practice = create_practice(context.settings)
    parts = defaultdict(list)
    for spots_by_file in _read_spots(context, fields).values():
        spots = list(spots_by_file.values())
        summary = reflectance.summarize(spots, practice=practice)
        parts["reflectance"].append(pd.DataFrame([summary]))
        parts["readings"].append(pd.concat(spots_by_file, names=["file"]).reset_index("file"))
        if pd.isna(summary["mean"]):
            continue
        distributions = {
            "reflectogram": reflectance.reflectogram(spots),
            "v_types": reflectance.v_types(spots, practice=practice),
            "blend": reflectance.blend_components(spots).reset_index(),
        }
        for name, table in distributions.items():
            table.insert(0, "class", summary["class"])
            parts[name].append(table)
    return {name: pd.concat(tables, ignore_index=True) for name, tables in parts.items()}


def _read_spots(
    context: ReportContext, fields: list[Field]
) -> dict[Class | None, dict[str, pd.DataFrame]]:
    """Return the readings by class and file. The class None stands for vitrinite."""
    settings = context.settings
    classes: list[Class | None] = [
        *parse_class_list(settings.reflectance_of, list_class_names(context.legend))
    ]
    spots: dict[Class | None, dict[str, pd.DataFrame]] = defaultdict(dict)
    assert context.calibration is not None
    for field in create_progress_bar(fields, "Reflectance", context.verbose, unit="field"):
        with context.batch.attempt(field.path):
            if field.image is None:
                raise CoalscopeError(
                    f"{field.path.name} has no image to read reflectance from. Give the directory "
                    "of the images as images= (--images)."
                )
            mask = context.read_mask(field)
            with io.open_image(field.image, plane=field.plane) as raster:
                for name in classes or [None]:
                    readings = reflectance.read_spots(
                        raster.micrograph(),
                        mask,
                        context.calibration,
                        of=name,
                        pixel_size=field.pixel_size,
                        spot=settings.spot,
                    )
                    spots[name][field.file_name] = readings
    return spots
