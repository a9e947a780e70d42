"""Making a reflectance calibration from images of standards, and checking it later."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import pandas as pd

from coalscope import ReflectanceCalibration, save
from coalscope._utils.atomic_write import FilePath, open_atomic
from coalscope.io.dataset import ImageDataset
from coalscope.model_files import load_calibration

type Standards = Mapping[float, FilePath] | Iterable[tuple[float, FilePath]]


def calibrate(
    standards: Standards,
    output: FilePath,
    *,
    gamma: float | None = None,
    plane: int | None = None,
    overwrite: bool = False,
) -> ReflectanceCalibration:
    """Fit a `ReflectanceCalibration` to images of standards, and save it.

    Parameters
    ----------
    standards : dict, or list of (float, path)
        Each certified reflectance in per cent, with its image. A dark frame has 0.
    output : path
        The calibration file to write.
    gamma : float, optional
        The camera's gamma, if it is known.
    plane : int, optional
        Which image of each stack to read.
    overwrite : bool, default=False
        Whether to replace an existing file.

    Returns
    -------
    ReflectanceCalibration
        Its ``standards_`` say how well each standard fits.

    Examples
    --------
    >>> from PIL import Image
    >>> for gray in 10, 70, 180:
    ...     Image.new("L", (64, 64), gray).save(f"{gray}.png")
    >>> round(calibrate({0: "10.png", 0.6: "70.png", 1.7: "180.png"}, "today.cal").gamma_, 1)
    1.0
    """
    Path(output).parent.mkdir(parents=True, exist_ok=True)
    with open_atomic(output, overwrite) as partial:
        calibration = ReflectanceCalibration(gamma=gamma).fit(*_split_standards(standards, plane))
        save(calibration, partial)
    return calibration


def check_drift(
    calibration: ReflectanceCalibration | FilePath,
    standards: Standards,
    *,
    plane: int | None = None,
) -> pd.DataFrame:
    """Read standards that were imaged again, and store the check in the calibration.

    A report with that calibration then gives the drift.

    Parameters
    ----------
    calibration : ReflectanceCalibration, or the path of one
        A file is saved again, with the check added.
    standards : dict, or list of (float, path)
        As for `calibrate`. One standard is enough.
    plane : int, optional
        Which image of each stack to read.

    Returns
    -------
    DataFrame
        That of `ReflectanceCalibration.drift`.

    Examples
    --------
    >>> from PIL import Image
    >>> for gray in 10, 70, 180:
    ...     Image.new("L", (64, 64), gray).save(f"{gray}.png")
    >>> calibration = calibrate({0: "10.png", 0.6: "70.png", 1.7: "180.png"}, "today.cal")
    >>> check_drift("today.cal", {0.6: "70.png"})["ok"].tolist()
    [True]
    """
    estimator = load_calibration(calibration)
    table = estimator.record_drift(*_split_standards(standards, plane))
    if not isinstance(calibration, ReflectanceCalibration):
        save(estimator, calibration)
    return table


def _split_standards(standards: Standards, plane: int | None) -> tuple[ImageDataset, list[float]]:
    pairs = list(standards.items() if isinstance(standards, Mapping) else standards)
    return ImageDataset([path for _, path in pairs], plane), [value for value, _ in pairs]
