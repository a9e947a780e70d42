"""Take ten specimens, one of them in stage tiles, from a directory to a workbook and a PDF.

    python examples/laboratory_job.py DIRECTORY

The cokes are synthetic, and their true masks answer the checked points in place of a person.
The PDF needs the extra coalscope[pdf]. On the command line, the same job is:

    coalscope train-segmenter images strokes -o coke.model
    coalscope stitch specimens/K10 -o specimens/K10/mosaic.ome.tif
    coalscope segment coke.model specimens -o labels
    coalscope count labels
    coalscope report labels --pdf -o report
"""

import argparse
from itertools import product
from pathlib import Path

import numpy as np
import tifffile

from coalscope import datasets, io, workflows
from coalscope.labelling import CountSession
from coalscope.mosaic import stitch_tiles
from coalscope.report import Settings, write_report

FIELD_SHAPE = (384, 384)
FIELDS_PER_SPECIMEN = 3
FIELD_SPECIMENS = [f"K{number}" for number in range(1, 10)]
TILED_SPECIMEN = "K10"
TILE_STEP = 288  # pixels; the tiles overlap by a quarter
PIXEL_SIZE = 1.0  # µm
POINTS_PER_SPECIMEN = 150


def write_image(path, image):
    """Write an OME-TIFF that states its pixel size."""
    path.parent.mkdir(parents=True, exist_ok=True)
    metadata = {"PhysicalSizeX": PIXEL_SIZE, "PhysicalSizeY": PIXEL_SIZE}
    tifffile.imwrite(path, np.asarray(image), ome=True, metadata=metadata)


def write_training_set(directory, rng):
    """Write three fields, with a few strokes of each class."""
    (directory / "strokes").mkdir(parents=True)
    for index in range(3):
        image, mask = datasets.make_coke_section(FIELD_SHAPE, random_state=rng)
        write_image(directory / f"images/{index}.tif", image)
        io.write_mask(directory / f"strokes/{index}.png", datasets.make_strokes(mask, 6, rng))


def write_specimens(directory, rng):
    """Write a subdirectory for each specimen. Return the true masks by (specimen, file name)."""
    true_masks = {}
    for specimen, index in product(FIELD_SPECIMENS, range(FIELDS_PER_SPECIMEN)):
        name = f"field_{index + 1}.tif"
        image, mask = datasets.make_coke_section(FIELD_SHAPE, random_state=rng)
        write_image(directory / specimen / name, image)
        true_masks[specimen, name] = mask
    height, width = FIELD_SHAPE
    mosaic_shape = (height + TILE_STEP, width + TILE_STEP)
    image, mask = datasets.make_coke_section(mosaic_shape, random_state=rng)
    for index, (top, left) in enumerate(product([0, TILE_STEP], repeat=2)):
        tile = image[top : top + height, left : left + width]
        write_image(directory / TILED_SPECIMEN / f"tile_{index + 1}.tif", tile)
    true_masks[TILED_SPECIMEN, "mosaic.ome.tif"] = mask
    return true_masks


def record_true_answers(labels, true_masks):
    """Answer each specimen's points from `true_masks`, as a person does in coalscope count."""
    with CountSession(labels, analyst="the true masks", random_state=0) as session:
        for specimen in session.specimens:
            session.select_specimen(specimen)
            for _ in range(POINTS_PER_SPECIMEN):
                point = session.current_point
                mask = true_masks[specimen, point.image_path.name]
                session.record_answer(mask.legend.names[int(mask[point.row, point.column])])


def main():
    """Run the job."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="a new directory for all the files")
    parser.add_argument("--max-steps", type=int, default=200, help="training steps")
    arguments = parser.parse_args()
    directory = arguments.directory
    if directory.exists():
        parser.error(f"{directory} exists. Name a new directory.")
    specimens = directory / "specimens"
    model = directory / "coke.model"
    labels = directory / "labels"
    rng = np.random.default_rng(0)
    write_training_set(directory, rng)
    true_masks = write_specimens(specimens, rng)

    training = {"max_steps": arguments.max_steps, "random_state": 0}
    workflows.train_segmenter(directory / "images", directory / "strokes", model, **training)
    stitch_tiles(specimens / TILED_SPECIMEN, specimens / TILED_SPECIMEN / "mosaic.ome.tif")
    result = workflows.segment(model, specimens, labels)
    print(*result.notes, *result.problems, sep="\n")
    record_true_answers(labels, true_masks)
    settings = Settings(
        laboratory="Your laboratory",
        sample="Ten synthetic cokes",
        remarks="These fields were drawn by a program. Their true masks answered the points.",
    )
    write_report(labels, directory / "report", settings=settings, pdf=True)
    print(f"Open report.pdf and results.xlsx in {directory / 'report'}.")


if __name__ == "__main__":
    main()
