"""The optional outputs beside a label file: probabilities and pooled uncertainty."""

from contextlib import ExitStack
from pathlib import Path

import numpy as np
from tifffile import tiffcomment

from coalscope.data.disk_array import DiskArray
from coalscope.inference.predictor import ENTROPY_STEP, PredictionBlock, get_sampled_box
from coalscope.io.label_provenance import CELL
from coalscope.io.pyramid import write_pyramid

_DTYPE = np.dtype(np.float32)
_CELL_SAMPLES = CELL // ENTROPY_STEP  # entropy samples along the side of a cell


class ProbabilityWriter(ExitStack):
    """Accumulates one full-size channel for each class in temporary files, and writes a TIFF."""

    def __init__(self, path: Path, size: tuple[int, int], names: list[str]) -> None:
        super().__init__()
        self._path = path
        self._size = size
        self._names = names
        self._channels = [self.enter_context(DiskArray(size, _DTYPE, path.parent)) for _ in names]

    def add(self, block: PredictionBlock) -> None:
        assert block.probabilities is not None
        for index, channel in enumerate(self._channels):
            channel[block.box.to_slices()] = block.probabilities[..., index]

    def write(self, pixel_size: float | None) -> None:
        write_pyramid(
            self._path,
            self._channels,
            self._size,
            _DTYPE,
            channel_names=self._names,
            pixel_size=pixel_size,
        )


class UncertaintyWriter:
    """Accumulates the mean entropy of each square of `CELL` pixels, and writes a TIFF."""

    def __init__(self, path: Path, size: tuple[int, int]) -> None:
        self._path = path
        self._size = -(-size[0] // CELL), -(-size[1] // CELL)
        self._sums = np.zeros(self._size, _DTYPE)
        self._counts = np.zeros(self._size, _DTYPE)

    def add(self, block: PredictionBlock) -> None:
        sums = block.sampled_entropy
        assert sums is not None
        if not sums.size:
            return
        cells, counts = [], []
        for axis, span in enumerate(get_sampled_box(block.box).to_slices()):
            cell_indices = np.r_[span] // _CELL_SAMPLES
            indices, starts, count = np.unique(cell_indices, return_index=True, return_counts=True)
            sums = np.add.reduceat(sums, starts, axis)
            cells.append(indices)
            counts.append(count)
        self._sums[np.ix_(*cells)] += sums
        self._counts[np.ix_(*cells)] += np.outer(*counts)

    def write(self, pixel_size: float | None) -> None:
        write_pyramid(
            self._path,
            [[self._sums / self._counts]],
            self._size,
            _DTYPE,
            channel_names=["uncertainty"],
            pixel_size=pixel_size and pixel_size * CELL,
        )


def is_uncertainty_file(path: Path) -> bool:
    """Return whether `UncertaintyWriter` wrote the file at `path`."""
    return 'Name="uncertainty"' in str(tiffcomment(path))
