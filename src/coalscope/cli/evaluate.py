"""coalscope evaluate"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option, echo

from coalscope import workflows
from coalscope.cli._options import (
    Exclude,
    Mirror,
    Model,
    Names,
    Overwrite,
    Plane,
    Specimens,
    declare_output_option,
    parse_options,
)
from coalscope.cli._printing import exit_on_problems, print_scores


def evaluate(
    context: Context,
    model: Model,
    images: Annotated[
        Path, Argument(metavar="IMAGES", help="Images by specimen or, for a classifier, by class.")
    ],
    masks: Annotated[
        Path | None, Argument(metavar="[MASKS]", help="True masks, unless beside the images.")
    ] = None,
    specimens: Specimens = None,
    exclude: Exclude = None,
    names: Names = None,
    plane: Plane = None,
    mirror: Mirror = None,
    output: Annotated[
        Path | None, declare_output_option("CSV", "Write the scores here too.")
    ] = None,
    record: Annotated[
        bool, Option("--record", help="Store the scores in MODEL, for reports.")
    ] = False,
    overwrite: Overwrite = False,
) -> None:
    """Score a model on labelled images that it was not trained on.

    A segmenter gets Dice, IoU and, from whole masks, the error in composition in percentage points.
    Each subdirectory is a specimen, and is also scored by itself. Classes are matched by name where
    the masks and the model both have names, and otherwise by value.

    \b
    Examples:
      coalscope evaluate macerals.model test_patches
      coalscope evaluate coke.model test/images test/masks --record
      coalscope evaluate coal.model test/images test/masks --name 1=liptinite --name 2=vitrinite
    """
    result = workflows.evaluate(**parse_options(context))
    print_scores(result, "Mean IoU" if "iou" in result.scores else "Accuracy")
    if "error" in result.scores and result.scores["error"].notna().any():
        error = result.scores["error"].abs().max()
        echo(f"Largest error in composition: {error:.2f} percentage points")
    exit_on_problems(result.problems)
