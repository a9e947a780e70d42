"""coalscope features, and coalscope classify"""

from pathlib import Path
from typing import Annotated, Literal

from typer import Context, Option

from coalscope import workflows
from coalscope.cli._options import (
    Images,
    Mirror,
    Model,
    Plane,
    SpecimenImages,
    Specimens,
    declare_output_option,
    parse_options,
)
from coalscope.cli._printing import print_batch_result

Table = Annotated[Path, declare_output_option("CSV", "The table to write, or to update.")]


def features(
    images: Images,
    output: Table,
    kind: Annotated[
        Literal["texture", "paper", "hurst"],
        Option("--features", help="paper is the three descriptors, and hurst is h(q)."),
    ] = "texture",
    plane: Plane = None,
) -> None:
    """Compute each image's multifractal features.

    The features are not standardised. A second run updates the table.

    \b
    Examples:
      coalscope features patches -o features.csv
      coalscope features patches --features paper -o descriptors.csv
    """
    print_batch_result(workflows.features(images, output, kind, plane=plane), output)


def classify(
    context: Context,
    model: Model,
    images: SpecimenImages,
    output: Table,
    specimens: Specimens = None,
    plane: Plane = None,
    mirror: Mirror = None,
) -> None:
    """Classify whole images, with the probability of each class.

    Only the images of one specimen may share a light correction. Out-of-distribution images are
    marked. A second run updates the table.

    \b
    Example:
      coalscope classify macerals.model patches -o classes.csv
    """
    print_batch_result(workflows.classify(**parse_options(context)), output)
