"""coalscope segment"""

from pathlib import Path
from typing import Annotated

from typer import Context, Option

from coalscope import workflows
from coalscope.cli._options import (
    Mirror,
    Model,
    PixelSize,
    Plane,
    SpecimenImages,
    Specimens,
    declare_output_option,
    parse_options,
)
from coalscope.cli._printing import print_batch_result


def segment(
    context: Context,
    model: Model,
    images: SpecimenImages,
    output: Annotated[
        Path, declare_output_option("LABELS", "The directory where a.tif becomes a_labels.ome.tif.")
    ],
    specimens: Specimens = None,
    pixel_size: PixelSize = None,
    plane: Plane = None,
    mirror: Mirror = None,
    match_light: Annotated[
        bool, Option(help="Correct a change of exposure, white balance or gamma since training.")
    ] = True,
    force: Annotated[
        bool,
        Option("--force", help="Label out-of-distribution images, which are otherwise refused."),
    ] = False,
    window: Annotated[
        int | None,
        Option(min=1, help="For a classifier: the sliding window's side, if not its patches'."),
    ] = None,
    stride: Annotated[
        int | None, Option(min=1, help="For a classifier: the step between windows, in pixels.")
    ] = None,
) -> None:
    """Label every pixel of fields, or of mosaics of any size.

    Only the fields of one specimen may share a light correction. A second run labels only what is
    missing or stale. The report names every image that was refused or failed, and counts fields
    that overlap or repeat once.

    \b
    Examples:
      coalscope segment coke.model specimens -o labels
      coalscope segment coal.model fields --mirror mirror.tif -o labels
      coalscope segment macerals.model field.tif --stride 113 -o labels
    """
    options = parse_options(context)
    print_batch_result(workflows.segment(folder=options.pop("output"), **options), output)
