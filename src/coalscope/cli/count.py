"""coalscope count"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo


def count(
    labels: Annotated[
        Path, Argument(metavar="LABELS", help="The output directory of coalscope segment.")
    ],
    analyst: Annotated[
        str | None,
        Option(metavar="NAME", help="Stored with each answer. By default, your login name."),
    ] = None,
    images: Annotated[
        Path | None, Option(metavar="DIRECTORY", help="The images, if they have been moved.")
    ] = None,
) -> None:
    """Verify the composition: identify about 150 sampled points in a window.

    The prediction is hidden. Each answer is saved at once to checked_points.csv beside the
    labels, and the same command resumes. The report then uses the points.

    \b
    Example:
      coalscope count labels --analyst "Your name"
      coalscope report labels -o report
    """
    from coalscope.gui.launch import check_display, run_count_window

    check_display(needs_napari=False)

    from coalscope.labelling import CountSession

    with CountSession(labels, images, analyst=analyst) as session:
        for note in session.notes:
            echo(note)
        run_count_window(session, f"coalscope count: {labels}")
    echo(f"The answers are saved. Next: coalscope report {labels} -o report")
