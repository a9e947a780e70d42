"""A field reduced to the pixel counts that its composition and interval need."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Self

import numpy as np

from coalscope._utils.errors import CoalscopeError
from coalscope._utils.validation import check_pixel_size
from coalscope.data.counting import count_label_pairs
from coalscope.data.legend import MAX_CLASSES, Legend
from coalscope.data.micrograph import get_row_blocks
from coalscope.data.tagged import get_legend
from coalscope.measure._masks import check_lazy_mask, check_mask

GRID_SIZE = 12  # cells along each side of a field; divisible into 3x3 blocks of 4x4 cells


def get_cell_index(row: np.ndarray, column: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return the row-major index of the grid cell that contains each pixel position."""
    return (row * GRID_SIZE // shape[0] * GRID_SIZE + column * GRID_SIZE // shape[1]).astype(int)


def check_class_count(label_count: int) -> None:
    """Reject a mask with more distinct values than `MAX_CLASSES` and one unlabelled value."""
    if label_count > MAX_CLASSES + 1:
        raise CoalscopeError(
            f"The mask has over {MAX_CLASSES} distinct values. Pass labels, not a picture."
        )


@dataclass(frozen=True)
class Tally:
    """The pixel count of each label in each cell of a 12x12 grid over one field.

    It replaces its mask in `composition`, `porosity` and `texture_index`, so that any number of
    mosaics can be pooled in bounded memory. Fields of differing pixel size are pooled by area.

    Attributes
    ----------
    counts : dict of int to array of shape (12, 12)
        The pixel counts of each label.
    pixel_size : float or None
        The side of a pixel in µm.
    legend : Legend
        The mask's legend.

    Examples
    --------
    >>> tally = Tally.of(np.eye(24, dtype=int), pixel_size=0.5)
    >>> int(tally.counts[1].sum())
    24
    """

    counts: dict[int, np.ndarray]
    pixel_size: float | None = None
    legend: Legend = field(default_factory=Legend)

    @classmethod
    def of(cls, mask: Any, pixel_size: float | None = None) -> Self:
        """Count `mask`, in blocks of rows. `pixel_size`, in µm, defaults to the mask's own.

        `mask` is an array of shape (H, W), or any object with a `shape` that is read by slices.
        """
        check_pixel_size(pixel_size)
        mask = check_lazy_mask(mask)
        row_edges, column_edges = (
            np.arange(GRID_SIZE + 1) * side // GRID_SIZE for side in mask.shape
        )
        column_cells = np.repeat(np.arange(GRID_SIZE, dtype=np.uint8), np.diff(column_edges))
        counts: dict[int, np.ndarray] = {}
        for cell_row, (top, bottom) in enumerate(pairwise(row_edges.tolist())):
            for rows in get_row_blocks((bottom - top, mask.shape[1])):
                block = np.asarray(check_mask(mask[top + rows.start : top + rows.stop]))
                pairs = count_label_pairs(block, np.broadcast_to(column_cells, block.shape))
                for (label, cell_column), pixel_count in pairs.items():
                    if label not in counts:
                        counts[label] = np.zeros((GRID_SIZE, GRID_SIZE), int)
                        check_class_count(len(counts))
                    counts[label][cell_row, cell_column] += pixel_count
        return cls(counts, pixel_size or getattr(mask, "pixel_size", None), get_legend(mask))

    def cells(self, weights: dict[int, float]) -> np.ndarray:
        """Return the 12x12 weighted pixel counts. A label absent from `weights` has weight 0."""
        terms = (weights[label] * self.counts[label] for label in self.counts if label in weights)
        return sum(terms, np.zeros((GRID_SIZE, GRID_SIZE)))

    def moved(self, moves: dict[int, int], legend: Legend) -> Tally:
        """Return the same counts under `legend`, with the labels remapped by `moves`."""
        counts: dict[int, np.ndarray] = {}
        for source, cell_counts in self.counts.items():
            target = moves.get(source, source)
            counts[target] = counts.get(target, 0) + cell_counts
        return Tally(counts, self.pixel_size, legend)
