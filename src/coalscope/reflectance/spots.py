"""Readings: the mean reflectance of small, even spots within one class."""

from collections.abc import Iterator
from os import PathLike
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage

from coalscope import io
from coalscope._utils.atomic_write import FilePath
from coalscope._utils.errors import CoalscopeError
from coalscope._utils.validation import check_pixel_size
from coalscope.data.counting import align_legends
from coalscope.data.legend import Legend, Names, OneOrMore
from coalscope.data.micrograph import BLOCK_PIXELS, Micrograph, Pixels
from coalscope.data.tagged import get_legend
from coalscope.io.dataset import Image, ImageDataset
from coalscope.reflectance.calibration import ReflectanceCalibration
from coalscope.reflectance.saturation import find_clipping_level

_MIN_SPOT_PIXELS = 3  # across a spot or its margin; with fewer, noise and blur would dominate
_DEFAULT_PIXEL_SIZE = 0.8  # µm
_MAX_CANDIDATE_COUNT = 40_000  # grid positions in one field or mosaic
_MAX_UNEVENNESS = 0.05  # of a spot's reflectance, apart from the noise
_NOISE_ALLOWANCE = 1.4  # times the median difference between pixels two apart
_MIN_SPOTS_FOR_QUARTILE = 20  # to estimate how even a field's cleanest spots are
_MOTTLE_ALLOWANCE = 1.5  # times the lower quartile of a field's unevenness
_MAX_CLIPPED_FRACTION = 0.25  # of a spot's pixels
_MAX_GRAIN_MAP_PIXELS = 2**22  # a larger mask is subsampled to find its grains
_MAX_GRAIN_SIZE = 1000  # µm: the size to which coal is crushed for a pellet


class _SpotGrid(NamedTuple):
    """Lengths in pixels. A window is a spot with its margin."""

    spot: int
    margin: int
    step: int

    @property
    def window(self) -> int:
        return self.spot + 2 * self.margin

    def extract_windows(self, block: np.ndarray) -> np.ndarray:
        return sliding_window_view(block, (self.window,) * 2)[:: self.step, :: self.step]


def read_spots(
    image: Image,
    mask: Pixels | FilePath,
    calibration: ReflectanceCalibration,
    *,
    of: OneOrMore | None = None,
    names: Names | None = None,
    pixel_size: float | None = None,
    spot: float = 4.0,
    margin: float = 2.0,
) -> pd.DataFrame:
    """Take the readings of one field or mosaic, a block of rows at a time.

    Square spots are tried on a grid. One is read if it and its margin lie wholly in the class,
    and are even: no 3x3 pixels there differ from the rest by over 5%, apart from noise. That keeps
    readings off the cracks, scratches and relief that a mask does not show. Where even the cleanest
    quarter of a field's spots are mottled, the limit is 1.5 times their unevenness.

    Parameters
    ----------
    image : array, Micrograph or path
        As the camera stored it.
    mask : array of shape (H, W), or path
        Its labels. Anything that is read by slices will do.
    calibration : ReflectanceCalibration
        Fitted on standards that were imaged with the same settings.
    of : label, name or list of them, optional
        The classes or groups to read. By default, those whose role is vitrinite.
    names : dict of int to str, or Legend, optional
        The name of each label. By default, the mask's own.
    pixel_size : float, optional
        In µm. By default, the image's or else the mask's. With none, pixels count as 0.8 µm.
    spot, margin : float
        The side of a spot, and the clean width around it, in µm. Each is 3 pixels or more.

    Returns
    -------
    DataFrame
        A row for each reading: its center's `row` and `column`, the `class` and whether it
        `is_vitrinite`, the `reflectance` in per cent, its `grain`,
        the area that it represents as its `weight`, whether it is
        `outside_range` of the standards or `saturated`, `spot_um`, and what was `assumed`.

    Examples
    --------
    >>> from coalscope import datasets
    >>> pictures = datasets.Camera().standards([0, 0.59, 1.72], (120, 160), random_state=0)
    >>> calibration = ReflectanceCalibration().fit(pictures, [0, 0.59, 1.72])
    >>> image, mask = datasets.make_coal_section((120, 160), 1.2, spread=0, random_state=0)
    >>> round(float(read_spots(image, mask, calibration)["reflectance"].mean()), 1)
    1.2
    """
    check_pixel_size(pixel_size)
    if not (0 < spot < np.inf and 0 <= margin < np.inf):
        raise CoalscopeError(f"spot and margin must be lengths in µm, not {spot} and {margin}.")
    mask = io.read_mask(mask) if isinstance(mask, str | PathLike) else mask
    legend, (mapping,) = align_legends([get_legend(mask)], names)
    selected, class_name = _select_classes(legend, of)
    is_named = bool(legend.given_names.keys() & selected)
    labels = [label for label in {*mapping, *selected} if mapping.get(label, label) in selected]
    with ImageDataset([image]).open(0) as field:
        if tuple(mask.shape) != field.size:
            raise CoalscopeError(
                f"{field.name} has the size {field.size}, but its mask {mask.shape}."
            )
        stated_size = pixel_size or field.pixel_size or getattr(mask, "pixel_size", None)
        pixel_size = stated_size or _DEFAULT_PIXEL_SIZE
        spot_pixels = max(round(spot / pixel_size), _MIN_SPOT_PIXELS)
        margin_pixels = max(round(margin / pixel_size), _MIN_SPOT_PIXELS)
        step = max(spot_pixels, int(np.sqrt(np.prod(field.size) / _MAX_CANDIDATE_COUNT)))
        grid = _SpotGrid(spot_pixels, margin_pixels, step)
        blocks = _read_candidates(field, calibration, mask, labels, grid)
        *candidates, unevenness = np.hstack([np.empty((5, 0)), *blocks])
        assumptions = calibration.assumptions(field)
    if not stated_size:
        assumptions.append(f"The pixel size is unknown, so spots are {spot_pixels} pixels wide.")
    rows, columns, reflectance, saturated = np.array(candidates)[:, _select_even_spots(unevenness)]
    rows = rows.astype(int)
    columns = columns.astype(int)
    table = {
        "row": rows,
        "column": columns,
        "class": class_name,
        "is_vitrinite": {*selected} <= {*legend.having("vitrinite")} or not is_named,
        "reflectance": reflectance,
        "grain": _label_grains(mask, labels, rows, columns, pixel_size),
        "weight": (step * pixel_size) ** 2,
        "outside_range": reflectance != reflectance.clip(*calibration.range_),
        "saturated": saturated > 0,
        "spot_um": spot_pixels * (stated_size or np.nan),
        "assumed": " ".join(assumptions),
    }
    return pd.DataFrame(table)


def _select_classes(legend: Legend, of: OneOrMore | None) -> tuple[list[int], str]:
    """Return the labels to read, and the name of their readings."""
    if of is None:
        if not (labels := legend.having("vitrinite")):
            class_names = ", ".join([*legend.names.values(), *legend.groups]) or "no names"
            raise CoalscopeError(
                f"No class is called vitrinite or has that role. There are: {class_names}. "
                "Give one that name or role, or say which class to read."
            )
        return labels, "vitrinite"
    labels = legend.labels(of)
    if isinstance(of, str) and of in legend.groups:
        return labels, of
    return labels, ", ".join(Legend.of(labels, legend).names[label] for label in labels)


def _read_candidates(
    field: Micrograph,
    calibration: ReflectanceCalibration,
    mask: Pixels,
    labels: list[int],
    grid: _SpotGrid,
) -> Iterator[Float[np.ndarray, "5 spots"]]:
    """Yield the row, column, reflectance, saturation and unevenness of each block's spots."""
    height, width = field.size
    if width < grid.window:
        return
    spot = slice(grid.margin, grid.margin + grid.spot)
    block_height = max(BLOCK_PIXELS // (width * grid.step), 1) * grid.step
    for top in range(0, height - grid.window + 1, block_height):
        rows = slice(top, top + block_height - grid.step + grid.window)
        is_usable = np.isin(mask[rows], labels, kind="sort")
        if (has_data := field.data_in(rows)) is not None:
            is_usable &= has_data
        indices = np.nonzero(grid.extract_windows(is_usable).all(axis=(2, 3)))
        if not len(indices[0]):
            continue
        stored, percent = calibration.read_rows(field, rows)
        windows = grid.extract_windows(percent)[indices]
        reflectance = windows[:, spot, spot].mean(axis=(1, 2), dtype=float)
        valid_pixels = stored if has_data is None else np.where(has_data, stored, 0)
        level = find_clipping_level(valid_pixels, field.white, calibration.has_noise_) or np.inf
        is_clipped = grid.extract_windows(stored)[..., spot, spot][indices] >= level
        is_saturated = is_clipped.mean(axis=(1, 2)) > _MAX_CLIPPED_FRACTION
        y, x = (index * grid.step + grid.window // 2 for index in indices)
        yield np.array([y + top, x, reflectance, is_saturated, _measure_unevenness(windows)])


def _measure_unevenness(windows: Float[np.ndarray, "n side side"]) -> np.ndarray:
    """Return each window's largest 3x3 deviation from its median, where 1 is the limit.

    The limit includes the window's own noise, so that a dim coal in a blend is read too.
    """
    local_means = ndimage.uniform_filter(windows, (1, 3, 3))[:, 1:-1, 1:-1]
    level = np.median(local_means, axis=(1, 2))
    max_deviation = np.abs(local_means - level[:, None, None]).max(axis=(1, 2))
    noise = np.median(np.abs(windows[:, :, 2:] - windows[:, :, :-2]), axis=(1, 2))
    return max_deviation / (np.hypot(_MAX_UNEVENNESS * level, _NOISE_ALLOWANCE * noise) + 1e-6)


def _select_even_spots(unevenness: np.ndarray) -> np.ndarray:
    has_quartile = len(unevenness) >= _MIN_SPOTS_FOR_QUARTILE
    lower_quartile = np.quantile(unevenness, 0.25) if has_quartile else 0
    return unevenness <= max(1, _MOTTLE_ALLOWANCE * lower_quartile)


def _label_grains(
    mask: Pixels, labels: list[int], rows: np.ndarray, columns: np.ndarray, pixel_size: float
) -> np.ndarray:
    """Number, from 1, the connected component of `labels` that holds each reading.

    A component that spans over `_MAX_GRAIN_SIZE` is several touching grains, or uncrushed coal.
    It is split along a grid of that size.
    """
    if not len(rows):
        return rows
    height, width = mask.shape
    step = int(np.ceil(np.sqrt(height * width / _MAX_GRAIN_MAP_PIXELS)))
    block_height = max(BLOCK_PIXELS // (width * step), 1) * step
    blocks = (np.asarray(mask[top : top + block_height]) for top in range(0, height, block_height))
    in_class = np.concatenate([np.isin(b[::step, ::step], labels, kind="sort") for b in blocks])
    in_class[rows // step, columns // step] = True
    component = ndimage.label(in_class)[0][rows // step, columns // step]
    positions = pd.DataFrame({"y": rows, "x": columns}) * pixel_size / _MAX_GRAIN_SIZE
    by_component = positions.groupby(component)
    extent = by_component.transform("max") - by_component.transform("min")
    cells = np.floor(positions).mul(extent.max(axis=1) > 1, axis=0)
    return cells.groupby([component, "y", "x"]).ngroup().to_numpy() + 1
