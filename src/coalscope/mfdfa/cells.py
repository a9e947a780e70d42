"""Pooling the statistics of an image's cells, for maps and for the bootstrap."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax import Array

from coalscope.mfdfa.fluctuations import Fluctuations


class Cells(NamedTuple):
    """A feature map, with an entry for each `reach` by `reach` cells of `side` pixels.

    `n_jobs` is the number of threads, for the functions that use any.
    """

    side: int
    reach: int
    n_jobs: int | None = None


def pool_cells(
    cells: Fluctuations, q: np.ndarray, sum_cells: Callable[[np.ndarray], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return log F_q(s) and the weighted logs of the groups of cells that `sum_cells` adds up."""
    logs, weighted, used, _ = cells
    used = used[..., None]
    with np.errstate(invalid="ignore", divide="ignore"):  # a group with no window is NaN
        exponent = np.where(used, q * logs, -np.inf)
        peak = exponent.max(axis=tuple(range(logs.ndim - 2)))
        powers = used * np.exp(exponent - peak)
        total = sum_cells(powers)
        derivative = sum_cells(powers * np.where(used, weighted, 0)) / total
        log_mean = (peak + np.log(total / sum_cells(used))) / q
    return np.where(np.abs(q) < 1e-7, derivative, log_mean), derivative


def compute_sliding_sum[AnyArray: (np.ndarray, Array)](cells: AnyArray, reach: int) -> AnyArray:
    """Sum each square of `reach` by `reach` cells of the first two axes."""
    for _ in range(2):
        shifted = [cells[k : len(cells) - reach + 1 + k] for k in range(reach)]
        cells = sum(shifted[1:], shifted[0]).swapaxes(0, 1)
    return cells
