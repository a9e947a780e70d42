"""A whole job on synthetic coal, whose files stay as an example."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import tifffile

from coalscope import datasets, io, measure
from coalscope._utils.atomic_write import FilePath
from coalscope.data.tagged import get_legend
from coalscope.labelling import CountSession
from coalscope.report import Settings, write_report
from coalscope.workflows.calibrating import calibrate
from coalscope.workflows.segmenting import segment
from coalscope.workflows.training import train_segmenter

_FIELD_COUNT = 5
_PAINTED_FIELD_COUNT = 3
_STROKES_PER_CLASS = 6  # in each painted field
_STEP_COUNT = 200  # enough for these classes, and about half a minute on two cores
_POINT_COUNT = 150
_REFLECTANCE = 0.9  # per cent
_PIXEL_SIZE = 0.5  # µm
_STANDARDS = {0: "dark", 0.59: "sapphire", 0.9: "yag", 1.72: "ggg"}  # by reflectance in per cent
_ANALYST = "the true masks (demo)"
_SETTINGS = """\
laboratory = "Your laboratory"
sample = "Synthetic coal from coalscope demo"
remarks = "These fields were drawn by a program, and are not coal. Their true masks, and no \
person, answered the checked points."
"""
_README = """\
images/       fields of a synthetic coal section
strokes/      a few strokes on the first three, which is all that the model learns from
true_masks/   the true classes. They answered the checked points, in place of a person
labels/       the model's labels, and the answers in checked_points.csv
standards/    a dark frame and three reflectance standards, under the same light
lab.toml      what the report's first page says
report/       open report.html in a browser, or results.xlsx in a spreadsheet

These commands, run in this directory, do the same job. In the window of count, you answer.

coalscope train-segmenter images strokes -o my.model --max-steps {step_count}
coalscope segment my.model images -o my_labels
coalscope count my_labels
coalscope calibrate {standards} -o my.cal
coalscope report my_labels --settings lab.toml --calibration my.cal -o my_report
"""


def demo(
    folder: FilePath, *, tell: Callable[[str], object] = lambda step: None, **parameters: object
) -> pd.DataFrame:
    """Go from strokes on a synthetic coal section to a verified report with reflectance.

    The true masks answer the checked points, as a person would in ``coalscope count``.

    Parameters
    ----------
    folder : path
        A new or empty directory. Its README.txt lists the files, and the commands that make them.
    tell : callable, optional
        Is called with a line of text as each step starts.
    **parameters
        Those of `CokeNetSegmenter`. By default it trains for 200 steps.

    Returns
    -------
    DataFrame
        Each maceral's fraction and the vitrinite's reflectance, in per cent: `reported`, with the
        95% interval from `low` to `high`, and `true`.

    Examples
    --------
    >>> table = demo("demo", widths=(8, 16), crop_size=32, max_steps=60)
    >>> table.loc["vitrinite reflectance", ["reported", "true"]].round(1).tolist()
    [0.9, 0.9]
    """
    directory = Path(folder)
    directory.mkdir(parents=True, exist_ok=True)
    if any(directory.iterdir()):
        raise FileExistsError(f"{directory} is not empty. Name a new directory for the demo.")
    tell(
        f"Drawing {_FIELD_COUNT} fields of synthetic coal, "
        f"with strokes on {_PAINTED_FIELD_COUNT} of them."
    )
    true_masks = _write_fields(directory)
    standards = _write_standards(directory)
    options = [f"--standard {value}=standards/{path.name}" for value, path in standards.items()]
    readme = _README.format(standards=" ".join(options), step_count=_STEP_COUNT)
    (directory / "README.txt").write_text(readme)
    (directory / "lab.toml").write_text(_SETTINGS)

    tell("Training a segmenter on the strokes.")
    images = directory / "images"
    model = directory / "coal.model"
    labels = directory / "labels"
    training: dict[str, Any] = {"max_steps": _STEP_COUNT, "random_state": 0} | parameters
    train_segmenter(images, directory / "strokes", model, **training)
    tell("Labelling every field.")
    segment(model, images, labels)
    tell(f"Checking {_POINT_COUNT} points. The true masks answer, in place of a person.")
    _record_true_answers(labels, true_masks)
    tell("Calibrating on the standards, and writing the report.")
    report = write_report(
        labels,
        directory / "report",
        settings=Settings.read(directory / "lab.toml"),
        calibration=calibrate(standards, directory / "today.cal"),
    )
    return _compare_with_truth(report, list(true_masks.values()))


def _write_fields(directory: Path) -> dict[str, np.ndarray]:
    """Write the images, strokes and true masks, and return the masks by the name of the field."""
    for subdirectory in "images", "strokes", "true_masks":
        (directory / subdirectory).mkdir()
    metadata = {"PhysicalSizeX": _PIXEL_SIZE, "PhysicalSizeY": _PIXEL_SIZE}
    masks = {}
    for number in range(1, _FIELD_COUNT + 1):
        name = f"field_{number}"
        image, mask = datasets.make_coal_section(reflectance=_REFLECTANCE, random_state=number)
        tifffile.imwrite(directory / f"images/{name}.tif", image, ome=True, metadata=metadata)
        io.write_mask(directory / f"true_masks/{name}.png", mask)
        if number <= _PAINTED_FIELD_COUNT:
            strokes = datasets.make_strokes(mask, _STROKES_PER_CLASS, random_state=number)
            io.write_mask(directory / f"strokes/{name}.png", strokes)
        masks[name] = mask
    return masks


def _write_standards(directory: Path) -> dict[float, Path]:
    (directory / "standards").mkdir()
    paths = {percent: directory / f"standards/{name}.tif" for percent, name in _STANDARDS.items()}
    images = datasets.Camera().standards(paths, random_state=0)
    for path, image in zip(paths.values(), images, strict=True):
        tifffile.imwrite(path, image)
    return paths


def _record_true_answers(labels: Path, true_masks: dict[str, np.ndarray]) -> None:
    with CountSession(labels, analyst=_ANALYST, random_state=0) as session:
        for _ in range(_POINT_COUNT):
            point = session.current_point
            mask = true_masks[point.image_path.stem]
            session.record_answer(get_legend(mask).names[int(mask[point.row, point.column])])


def _compare_with_truth(report: dict[str, Any], true_masks: list[np.ndarray]) -> pd.DataFrame:
    table = pd.DataFrame(report["composition"]).set_index("class")[["percent", "low", "high"]]
    table = table.rename(columns={"percent": "reported"}).rename_axis(None).astype(float)
    table["true"] = measure.composition(true_masks)["percent"]
    reflectance = report["reflectance"][0]
    measured = [reflectance[key] for key in ("mean", "low", "high")]
    table.loc["vitrinite reflectance"] = np.array([*measured, _REFLECTANCE], float)
    return table
