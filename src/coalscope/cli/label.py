"""coalscope label"""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option, echo

from coalscope._utils.errors import CoalscopeError
from coalscope._utils.progress import create_progress_bar
from coalscope.cli import _options
from coalscope.cli._options import Images, Mirror, Plane

if TYPE_CHECKING:
    from coalscope.labelling import Session


def label(
    images: Images,
    output: Annotated[
        Path, _options.declare_output_option("DIRECTORY", "Where the strokes and the model go.")
    ],
    classes: Annotated[
        str, Option(metavar="NAME,...", help="The classes to paint, or the list coal or coke.")
    ] = "",
    strokes: Annotated[
        Path | None, Option(metavar="DIRECTORY", help="Start from annotation or mask files.")
    ] = None,
    ignore_label: Annotated[
        str | None, Option(metavar="CLASS", help='The value that means "not labelled" in those.')
    ] = None,
    initial_model: Annotated[
        Path | None, Option("--from", metavar="MODEL", help="Start from this trained model.")
    ] = None,
    retouch: Annotated[
        bool, Option("--retouch", help="Correct the labels that segment wrote to DIRECTORY.")
    ] = False,
    mirror: Mirror = None,
    plane: Plane = None,
) -> None:
    """Train a model in a window: paint a few strokes, see the prediction, and correct it.

    Every change is saved at once, and the same command resumes. If you close the window while
    the model is training, training finishes in the terminal.

    \b
    Examples:
      coalscope label images -o work --classes coal
      coalscope segment work images -o labels
      coalscope label images -o labels --retouch
    """
    from coalscope.gui.launch import check_display, run_label_window
    from coalscope.labelling import Project, Retouching, Session

    if retouch and (strokes or initial_model or mirror):
        raise CoalscopeError(
            "--retouch trains nothing, so it takes no --strokes, --from or --mirror."
        )
    check_display()
    workspace: Project | Retouching
    if retouch:
        workspace = Retouching(images, output, plane=plane)
    else:
        workspace = Project(
            images,
            output,
            strokes=strokes,
            ignore_label=ignore_label,
            initial_model=initial_model,
            mirror=mirror,
            plane=plane,
        )
    with Session(workspace) as session:
        workspace.add_classes(classes)
        for note in workspace.notes:
            echo(note)
        run_label_window(session)
        if session.needs_training:
            _finish_training(session)
    if session.needs_training and session.error_message:
        raise CoalscopeError(f"Training is unfinished. {session.error_message}")
    if isinstance(workspace, Project) and workspace.model_path.exists():
        if session.needs_training:
            echo("Training is unfinished, and a report will say so. The same command resumes it.")
        echo(f"The model is in {output}. Next: coalscope segment {output} {images} -o labels")


def _finish_training(session: Session) -> None:
    echo("Finishing the training. Ctrl-C stops it.")
    with suppress(KeyboardInterrupt), create_progress_bar(None, "", bar_format="{desc}") as bar:
        for status in session.finish_training():
            bar.set_description_str(status)
