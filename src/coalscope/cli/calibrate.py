"""coalscope calibrate"""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Option, echo

from coalscope import workflows
from coalscope._utils.errors import CoalscopeError
from coalscope.cli._options import Overwrite, Plane, declare_output_option, declare_repeated_option
from coalscope.cli._printing import exit_on_problems


def calibrate(
    standard: Annotated[
        list[str],
        declare_repeated_option("--standard", "PERCENT=IMAGE", "A standard. 0 is a dark frame."),
    ],
    output: Annotated[
        Path | None, declare_output_option("CALIBRATION", "The file to write.")
    ] = None,
    check: Annotated[
        Path | None,
        Option(metavar="CALIBRATION", help="Measure this one's drift, and store it there."),
    ] = None,
    gamma: Annotated[
        float | None, Option(help="The camera's gamma, if known. 1 is linear.")
    ] = None,
    plane: Plane = None,
    overwrite: Overwrite = False,
) -> None:
    """Learn the camera's response from images of reflectance standards.

    Image the standards with the lamp, exposure and objective that the specimens get.

    \b
    Examples:
      coalscope calibrate --standard 0=dark.tif --standard 0.59=a.tif --standard 1.72=b.tif -o cal
      coalscope calibrate --standard 1.72=b_again.tif --check cal
    """
    standards = [_parse_standard(text) for text in standard]
    if check and not output:
        table = workflows.check_drift(check, standards, plane=plane)
        echo(table.to_string(index=False, float_format="{:z.3f}".format))
        drifted = table["standard"][~table["ok"]]
        exit_on_problems([f"{name} no longer reads true. Calibrate again." for name in drifted])
    elif output and not check:
        calibration = workflows.calibrate(
            standards, output, gamma=gamma, plane=plane, overwrite=overwrite
        )
        echo(calibration.standards_.to_string(index=False, float_format="{:z.3f}".format))
        echo(f"{calibration.describe()}\nWrote {output}")
    else:
        raise CoalscopeError(
            "Give either -o, for a new calibration, or --check, for an earlier one."
        )


def _parse_standard(text: str) -> tuple[float, Path]:
    value, _, image = text.replace("\uff1d", "=").partition("=")
    with suppress(ValueError):
        if image.strip():
            return float(value.strip("% ").replace(",", ".")), Path(image.strip()).expanduser()
    raise CoalscopeError(f"Each --standard takes PERCENT=IMAGE, such as 0.59=a.tif, not {text!r}.")
