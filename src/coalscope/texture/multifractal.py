"""Multifractal features of a batch of images, or of every window of a map."""

from collections.abc import Sequence
from itertools import groupby, pairwise, product

import numpy as np

from coalscope._utils.parallel import map_batches
from coalscope.data import Micrograph
from coalscope.data.intensity import to_integer_gray
from coalscope.mfdfa import parameters
from coalscope.mfdfa.cells import Cells, compute_sliding_sum, pool_cells
from coalscope.mfdfa.exponents import compute_exponents
from coalscope.mfdfa.fluctuations import Fluctuations, compute_fluctuations
from coalscope.mfdfa.layout import Layout, Scale, build_layout
from coalscope.texture.kernels import get_batch_size, get_canvas_size, map_images
from coalscope.tiling import pad_to

type Columns = list[tuple[str, np.ndarray]]

TEXTURE_Q = np.array([0.0, 2, 4])
TEXTURE_TRENDS = ("plane", "bilinear", "unsummed", "unsummed_bilinear")
_MIN_SPREAD = 1e-4  # a scale with one window has no spread, and no logarithm of it
_MAX_SINGLE_CORNER_SCALE = 8  # pixels; such windows are so many that more corners add only time


def compute_multifractal_features(
    images: Sequence[Micrograph],
    scales: np.ndarray,
    q: np.ndarray = TEXTURE_Q,
    features: str = "texture",
    detrend: str = "plane",
    corners: int = 4,
    cells: Cells | None = None,
    usual_size: tuple[int, int] | None = None,
) -> np.ndarray:
    """Return the unstandardized features of `MFDFA2D` for images of one shape.

    The result has shape (images, features), or (images, rows, columns, features) with `cells`, and
    is NaN where there is no texture. For "texture", `scales` and `q` must be ascending. Images of
    `usual_size` get their own compilation; others are padded to a canvas.
    """
    size = (cells.side * cells.reach,) * 2 if cells else images[0].size
    parameters.check_size(size, scales, "The window" if cells else images[0].name)
    trends, max_single_corner = (
        (TEXTURE_TRENDS, _MAX_SINGLE_CORNER_SCALE) if features == "texture" else ((detrend,), 0)
    )
    windows = tuple(Scale(s, corners if s > max_single_corner else 1) for s in scales.tolist())
    grays, whites = zip(*map(to_integer_gray, images), strict=True)  # integers take half the time
    if cells:
        layout = build_layout(size, windows, cell=cells.side)
        tables = [_analyze_cells(gray, cells, layout, q, trends) for gray in grays]
        logs, weighted = map(np.array, zip(*tables, strict=True))
    else:
        canvas = size if size == usual_size else get_canvas_size(size)
        layout = build_layout(size, windows, canvas)
        statistics = _analyze_images([pad_to(gray, canvas) for gray in grays], layout, q, trends)
        logs = statistics.log_fluctuations[:, 0, 0]
        weighted = statistics.weighted_logs[:, 0, 0]
    columns = _compute_columns(features, (logs.T - np.log(whites)).T, weighted, scales, q)
    return np.stack([values for _, values in columns], axis=-1)


def _analyze_images(
    images: Sequence[np.ndarray], layout: Layout, q: np.ndarray, trends: tuple[str, ...]
) -> Fluctuations:
    """Return the statistics of `images`, stacked on a first axis."""
    runs = (list(run) for _, run in groupby(images, lambda image: image.dtype))
    return _concatenate_statistics(
        [map_images(compute_fluctuations, run, None, layout, q, trends=trends) for run in runs]
    )


def _concatenate_statistics(parts: Sequence[Fluctuations]) -> Fluctuations:
    return Fluctuations(*map(np.concatenate, zip(*parts, strict=True)))


def _analyze_cells(
    gray: np.ndarray, cells: Cells, layout: Layout, q: np.ndarray, trends: tuple[str, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """Analyse an image once, in tiles as large as a window, which stay in cache."""
    cell, reach, n_jobs = cells
    counts = [length // cell for length in gray.shape]
    corners = list(product(*([*range(0, n - reach, reach), n - reach] for n in counts)))
    tiles = [gray[i * cell :, j * cell :][: cell * reach, : cell * reach] for i, j in corners]
    batches = map_batches(
        lambda batch: [_analyze_images(batch, layout, q, trends)], tiles, n_jobs, get_batch_size()
    )
    cell_tables = []
    for tile_tables in _concatenate_statistics(batches):
        table = np.empty((*counts, *tile_tables.shape[3:]), tile_tables.dtype)
        for (i, j), tile_table in zip(corners, tile_tables, strict=True):
            table[i : i + reach, j : j + reach] = tile_table
        cell_tables.append(table)
    cell_statistics = Fluctuations(*cell_tables)
    return pool_cells(cell_statistics, q, lambda table: compute_sliding_sum(table, reach))


@np.errstate(invalid="ignore")  # a flat image is NaN throughout
def _compute_columns(
    features: str, logs: np.ndarray, weighted: np.ndarray, scales: np.ndarray, q: np.ndarray
) -> Columns:
    """Return a set's features by name, from tables with shape (..., trend, scale, q)."""
    if features == "texture":
        return _compute_texture_columns(logs, scales, q)
    h, _, alpha, f, _ = compute_exponents(logs[..., 0, :, :], weighted[..., 0, :, :], scales, q)
    if features == "hurst":
        return _make_named_columns("h({:g})", h, q)
    return [("alpha_min", alpha.min(-1)), ("alpha_max", alpha.max(-1)), ("f_max", f.max(-1))]


def _compute_texture_columns(logs: np.ndarray, scales: np.ndarray, q: np.ndarray) -> Columns:
    """Return the shape of log F_q(s) for several trends, with no straight line forced on it."""
    level, power = logs[..., 0, np.abs(q).argmin()], logs[..., np.abs(q - 2).argmin()]
    slopes = np.diff(power) / np.diff(np.log(scales))
    spreads = np.log(np.maximum(np.diff(logs), _MIN_SPREAD))
    columns: Columns = []
    for k, trend in enumerate(TEXTURE_TRENDS[:3]):
        columns += [(f"{trend}_level", level[..., k])]
        columns += _make_named_columns(
            f"{trend}_slope_s{{}}_{{}}", slopes[..., k, :], scales, scales[1:]
        )
        for step, (a, b) in enumerate(pairwise(q.tolist())):
            columns += _make_named_columns(
                f"{trend}_spread_q{a:g}_{b:g}_s{{}}", spreads[..., k, :, step], scales
            )
    for k in 1, 3:
        ratios = power[..., k, :] - power[..., 2, :]
        columns += _make_named_columns(f"{TEXTURE_TRENDS[k]}_over_unsummed_s{{}}", ratios, scales)
    return columns


def get_texture_scales(shape: tuple[int, ...], name: str) -> np.ndarray:
    """Return 3, 4, 6, 8, 12, ... up to 24, or to an eighth of a larger image's shorter side."""
    quarter = parameters.get_paper_scales(shape, name)[-1]
    candidates = np.outer(2 ** np.arange(10), [3, 4]).ravel()
    return candidates[candidates <= max(min(quarter, 24), quarter // 2)]


def list_feature_names(features: str, scales: np.ndarray, q: np.ndarray) -> list[str]:
    """Return the names of a set's features."""
    empty_table = np.empty((0, len(TEXTURE_TRENDS), len(scales), len(q)))
    return [name for name, _ in _compute_columns(features, empty_table, empty_table, scales, q)]


def _make_named_columns(pattern: str, values: np.ndarray, *labels: np.ndarray) -> Columns:
    return [
        (name, values[..., k]) for k, name in enumerate(map(pattern.format, *labels, strict=False))
    ]
