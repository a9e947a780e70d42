"""coalscope stitch"""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from coalscope.cli._options import Overwrite, PixelSize, Plane
from coalscope.cli._printing import exit_on_problems


def stitch(
    tiles: Annotated[
        Path,
        Argument(metavar="TILES", help="A directory of tiles, or one file of several positions."),
    ],
    output: Annotated[
        Path, Option("--output", "-o", metavar="MOSAIC.ome.tif", help="The mosaic to write.")
    ],
    mirror: Annotated[
        Path | None,
        Option(metavar="IMAGE", help="An image of a mirror, for flat-field correction."),
    ] = None,
    pixel_size: PixelSize = None,
    plane: Plane = None,
    overwrite: Overwrite = False,
) -> None:
    """Stitch overlapping stage tiles into one mosaic.

    Positions come from TileConfiguration.txt, the files' stage positions or the overlaps, and are
    refined by correlation. Gaps are marked as no data. A tile that cannot be placed is named.

    \b
    Examples:
      coalscope stitch tiles -o mosaic.ome.tif
      coalscope stitch scan.lif --mirror mirror.tif -o mosaic.ome.tif
    """
    from coalscope.mosaic.stitching import stitch_tiles

    result = stitch_tiles(
        tiles, output, mirror=mirror, pixel_size=pixel_size, plane=plane, overwrite=overwrite
    )
    summary = f"{output}: {len(result.done)} tiles placed, {len(result.failed)} left out"
    typer.echo("\n".join([*result.notes, summary]))
    exit_on_problems(result.problems)
