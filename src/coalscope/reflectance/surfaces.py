"""Robust polynomial surfaces over the camera's frame, which ignore dust and scratches."""

import numpy as np
from jaxtyping import Float
from numpy.polynomial import chebyshev

from coalscope._utils.errors import CoalscopeError

type Surface = Float[np.ndarray, "order order"]  # Chebyshev coefficients, by row and by column

_CELL_COUNT = 32  # along each side of the frame
_MIN_CELL_SIDE = 4  # pixels
_MIN_VALID_CELL_FRACTION = 0.8
# The total degree in each reweighting round: low at first, so that a blemish becomes an outlier.
_DEGREES = (2, 4, 4, 6, 6, 8, 8, 8)
_OUTLIER_SCALE = 5  # median absolute residuals, beyond which a cell's weight falls


def get_normalized_coordinates(length: int) -> np.ndarray:
    """Return the centers of `length` pixels, on an axis from -1 to 1."""
    return (2 * np.arange(length) + 1) / length - 1


FRAME_GRID = get_normalized_coordinates(64)  # fine enough to represent the whole frame


def evaluate_surface(
    surface: Surface, rows: np.ndarray = FRAME_GRID, columns: np.ndarray = FRAME_GRID
) -> np.ndarray:
    """Evaluate `surface` on the grid of normalized coordinates `rows` by `columns`."""
    row_basis = chebyshev.chebvander(rows, len(surface) - 1)
    column_basis = chebyshev.chebvander(columns, len(surface) - 1)
    return (row_basis @ surface).astype(rows.dtype) @ column_basis.T


def project_surface(values: np.ndarray) -> Surface:
    """Return the least-squares surface of smooth `values` on `FRAME_GRID`."""
    projection = np.linalg.pinv(chebyshev.chebvander(FRAME_GRID, max(_DEGREES)))
    return projection @ values @ projection.T


def fit_surface(values: Float[np.ndarray, "H W"]) -> tuple[Surface, np.ndarray]:
    """Fit a surface to `values` by iteratively reweighted least squares. NaN marks no data.

    Return the surface, and the residual of each cell of a coarse grid.
    """
    rows, columns, levels = _summarize_cells(values)
    order = max(_DEGREES) + 1
    terms = chebyshev.chebvander2d(rows, columns, [order - 1] * 2)
    term_degrees = np.add.outer(range(order), range(order)).ravel()
    max_degree = min(len(set(rows)), len(set(columns))) // 3  # few cells determine few terms
    weights = np.ones(len(levels))
    for degree in _DEGREES:
        design = terms * (term_degrees <= min(degree, max_degree))
        coefficients = np.linalg.lstsq(design * weights[:, None], levels * weights)[0]
        residuals = levels - terms @ coefficients
        scale = _OUTLIER_SCALE * np.median(np.abs(residuals)) + 1e-4 * np.abs(levels).mean()
        weights = 1 / np.hypot(1, (residuals / (scale or 1)) ** 2)
    return coefficients.reshape(order, order), residuals


def _summarize_cells(values: np.ndarray) -> Float[np.ndarray, "3 cells"]:
    """Return the row, the column and the interquartile mean of each cell that holds data."""
    row_groups, column_groups = (
        np.array_split(np.arange(length), np.clip(length // _MIN_CELL_SIDE, 1, _CELL_COUNT))
        for length in values.shape
    )
    y, x = map(get_normalized_coordinates, values.shape)
    cells = []
    for rows in row_groups:
        for columns in column_groups:
            cell = values[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1].ravel()
            if not np.isnan(cell).any():
                quarter = len(cell) // 4
                level = np.sort(cell)[quarter : len(cell) - quarter].mean()
                cells.append((y[rows].mean(), x[columns].mean(), level))
    if (fraction := len(cells) / (len(row_groups) * len(column_groups))) < _MIN_VALID_CELL_FRACTION:
        raise CoalscopeError(
            f"A standard holds data in {fraction:.0%} of its image (required: "
            f"{_MIN_VALID_CELL_FRACTION:.0%}). It must fill the frame."
        )
    return np.array(cells).T
