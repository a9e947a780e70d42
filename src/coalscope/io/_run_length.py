"""Run-length encoding, which holds a large mask in little memory."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Self

import numpy as np

from coalscope.data.micrograph import get_row_blocks
from coalscope.data.tagged import get_label_dtype, map_labels


@dataclass(frozen=True)
class RunLengthMask:
    """The value and length of each run of equal pixels, in row-major order."""

    values: np.ndarray
    lengths: np.ndarray
    size: tuple[int, int]

    @classmethod
    def from_blocks(cls, blocks: Iterable[np.ndarray], size: tuple[int, int]) -> Self:
        """Encode consecutive blocks of rows, each of shape (H, W) or (H, W, samples)."""
        values = []
        lengths = []
        for block in blocks:
            pixels = block.reshape(-1, *block.shape[2:])
            samples = np.atleast_2d(pixels.T)
            changes = reduce(np.logical_or, (sample[1:] != sample[:-1] for sample in samples))
            edges = np.r_[0, np.flatnonzero(changes) + 1, len(pixels)]
            values.append(pixels[edges[:-1]])
            lengths.append(np.diff(edges).astype(np.min_scalar_type(np.diff(edges).max())))
        return cls(np.concatenate(values), np.concatenate(lengths), size)

    def iter_blocks(self, margin: int = 0) -> Iterator[tuple[np.ndarray, slice]]:
        """Yield blocks of rows with `margin` more rows on each side, and the slice without them."""
        height, width = self.size
        ends = self.lengths.cumsum(dtype=np.int64)
        for rows in get_row_blocks(self.size):
            top = max(0, rows.start - margin)
            start = top * width
            stop = min(height, rows.stop + margin) * width
            runs = slice(ends.searchsorted(start, "right"), ends.searchsorted(stop) + 1)
            block = np.repeat(self.values[runs], np.diff(ends[runs].clip(max=stop), prepend=start))
            yield block.reshape(-1, width), slice(rows.start - top, rows.stop - top)

    def decode_labels(self, labels: Mapping[int, int]) -> np.ndarray:
        """Return the whole mask, with its values mapped through `labels`."""
        values = self.values
        if any(value != label for value, label in labels.items()):
            values = map_labels(values, labels, default=0, dtype=get_label_dtype(labels.values()))
        return np.repeat(values, self.lengths).reshape(self.size)
