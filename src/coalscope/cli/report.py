"""coalscope report"""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option, echo
from typer.models import OptionInfo

from coalscope.cli._options import (
    Exclude,
    Names,
    PixelSize,
    Plane,
    RepeatedValues,
    Specimens,
    declare_output_option,
    declare_repeated_option,
    parse_options,
)
from coalscope.cli._printing import exit_on_problems

Groups = Annotated[
    RepeatedValues,
    declare_repeated_option("--group", "NAME=CLASS,...", "Add up classes or groups."),
]
Roles = Annotated[
    RepeatedValues,
    declare_repeated_option(
        "--role",
        "CLASS=ROLE",
        "Set a class's role: vitrinite, liptinite, inertinite, mineral, pore, excluded or other.",
    ),
]
Pores = Annotated[
    RepeatedValues,
    declare_repeated_option("--pore", "CLASS,...", "Measure as pores, whatever the name."),
]
Weights = Annotated[
    RepeatedValues,
    declare_repeated_option("--weight", "CLASS=NUMBER", "A weight in the texture index."),
]
Minerals = Annotated[
    RepeatedValues, declare_repeated_option("--mineral", "CLASS,...", "Count as minerals.")
]
Order = Annotated[
    RepeatedValues, declare_repeated_option("--order", "CLASS,...", "List these classes first.")
]
Colors = Annotated[
    RepeatedValues, declare_repeated_option("--colour", "CLASS=COLOUR", "As #rrggbb, or by name.")
]
Boxes = Annotated[
    RepeatedValues,
    declare_repeated_option(
        "--leave-out", "X,Y,WIDTH,HEIGHT", "A box not to measure, such as a scale bar."
    ),
]
ReflectanceClasses = Annotated[
    RepeatedValues,
    declare_repeated_option(
        "--reflectance-of", "CLASS,...", "Read these classes in place of vitrinite."
    ),
]
CustomFields = Annotated[
    RepeatedValues,
    declare_repeated_option("--custom-field", "HEADING=TEXT", "A further entry on the first page."),
]
_RUN_OPTIONS = (  # every other option is a parameter of `Settings`
    *("masks", "output", "images", "settings", "calibration", "lab_count"),
    *("pdf", "separate", "overwrite"),
)


def _create_text_option(help_text: str) -> OptionInfo:
    return Option(metavar="TEXT", help=help_text)


def report(
    context: Context,
    masks: Annotated[Path, Argument(metavar="LABELS", help="A mask, or a directory of masks.")],
    output: Annotated[
        Path, declare_output_option("DIRECTORY", "The directory for the report and its tables.")
    ],
    pdf: Annotated[bool, Option("--pdf", help="Write report.pdf too (pdf extra).")] = False,
    separate: Annotated[
        bool, Option("--separate", help="Write each specimen's own report too, in a subdirectory.")
    ] = False,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace another sample's report, or edited files.")
    ] = False,
    images: Annotated[
        Path | None, Option(help="The masks' images. Labels from `segment` record theirs.")
    ] = None,
    settings: Annotated[
        Path | None, Option(metavar="TOML", help="The laboratory's settings file.")
    ] = None,
    calibration: Annotated[
        Path | None, Option(metavar="FILE", help="From `calibrate`. Adds reflectance.")
    ] = None,
    lab_count: Annotated[
        Path | None, Option(metavar="FILE", help="A point count to compare with, as CSV or XLSX.")
    ] = None,
    title: Annotated[str | None, _create_text_option("The report's heading.")] = None,
    sample: Annotated[str | None, _create_text_option("The sample, and a lone specimen.")] = None,
    client: Annotated[str | None, _create_text_option("Who the report is for.")] = None,
    report_number: Annotated[str | None, _create_text_option("Printed on every page.")] = None,
    revision: Annotated[str | None, _create_text_option("Printed on every page.")] = None,
    receipt_date: Annotated[str | None, _create_text_option("When the sample arrived.")] = None,
    analysis_date: Annotated[str | None, _create_text_option("When it was analysed.")] = None,
    analyst: Annotated[str | None, _create_text_option("Who signs as the analyst.")] = None,
    approver: Annotated[str | None, _create_text_option("Who signs as the approver.")] = None,
    preparation: Annotated[str | None, _create_text_option("How the section was made.")] = None,
    objective: Annotated[str | None, _create_text_option("The microscope's objective.")] = None,
    remarks: Annotated[str | None, _create_text_option("Free text on the first page.")] = None,
    custom_fields: CustomFields = None,
    specimens: Specimens = None,
    pixel_size: PixelSize = None,
    plane: Plane = None,
    names: Names = None,
    exclude: Exclude = None,
    roles: Roles = None,
    groups: Groups = None,
    minerals: Minerals = None,
    order: Order = None,
    colours: Colors = None,
    leave_out: Boxes = None,
    reflectance_of: ReflectanceClasses = None,
    pore: Pores = None,
    weights: Weights = None,
    smallest: Annotated[float | None, Option(metavar="UM", help="Minimum pore diameter.")] = None,
    split_pores: Annotated[bool | None, Option(help="Split touching pores at throats.")] = None,
    appendix: Annotated[bool | None, Option(help="End with each field's figures.")] = None,
) -> None:
    """Measure labels, and write an HTML report, a workbook, CSV and JSON.

    Each subdirectory is a specimen. The points from `count` verify the fractions. Options replace
    the values in the settings file, but exclusions add up.

    \b
    Examples:
      coalscope report labels -o report --pdf
      coalscope report labels --settings lab.toml --sample S4 --calibration today.cal -o report
      coalscope report masks --images images --pixel-size 0.5 --name 0=pore -o report
      coalscope report labels --group fusinite=pyrofusinite,oxyfusinite -o report
    """
    from coalscope.report import Settings, write_report

    changes = {
        name: value for name, value in parse_options(context).items() if name not in _RUN_OPTIONS
    }
    record = write_report(
        masks,
        output,
        images=images,
        settings=Settings.read(settings, **changes) if settings else Settings(**changes),
        calibration=calibration,
        lab_count=lab_count,
        pdf=pdf,
        separate=separate,
        overwrite=overwrite,
        progress=True,
    )
    documents = [name for name in record["files"] if not name.endswith(".csv")]
    echo("\n".join([*_format_record(record), *(f"Wrote {output / name}" for name in documents)]))
    exit_on_problems(record["problems"])


def _format_record(record: dict[str, Any]) -> list[str]:
    from coalscope.report.formatting import SHARE_KINDS, format_interval, format_value

    roles = (f"{name} = {role}" for name, role in record["roles"].items())
    lines = [f"Class roles (change with --role): {', '.join(roles)}"]
    for row in record["results"]:
        unit = "%" if row["kind"] in SHARE_KINDS else ""
        line = f"{row['specimen']}: {row['quantity']}: {format_value(row, 'value')}{unit}"
        lines.append(f"{line} ({interval})" if (interval := format_interval(row)) else line)
    for row in record["verification"]:
        if row["status"] == "verified":
            lines.append(f"{row['specimen']}: Verified on {row['points']} points.")
    specimens_by_caveat: dict[str, list[str]] = {}
    for row in record["caveats"]:
        specimens_by_caveat.setdefault(row["caveat"], []).append(row["specimen"])
    lines += [f"{', '.join(names)}: {caveat}" for caveat, names in specimens_by_caveat.items()]
    return lines + record["notes"] + record["advice"]
