"""Resampling an image to a model's pixel size, and its results back, by sparse matrices."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from scipy import sparse

from coalscope._utils.errors import CoalscopeError
from coalscope.data import Micrograph
from coalscope.data.micrograph import Pixels, Region, normalize_region

_SIZE_TOLERANCE = 0.03  # pixel sizes within this fraction are one size, calibrated twice
_MAX_SCALE = 10  # a larger factor is almost certainly a wrong unit


def get_resampled_size(image: Micrograph, pixel_size: float | None) -> tuple[int, int]:
    """Return an image's (H, W) at `pixel_size`. It is unchanged if either size is unknown."""
    factor = image.pixel_size / pixel_size if image.pixel_size and pixel_size else 1
    if not 1 / _MAX_SCALE <= factor <= _MAX_SCALE:
        raise CoalscopeError(
            f"{image.name} has pixels of {image.pixel_size:g} µm, but the training images had "
            f"{pixel_size:g}, over {_MAX_SCALE} times apart. Correct the size, or retrain."
        )
    height, width = (max(1, round(side * factor)) for side in image.size)
    return image.size if abs(factor - 1) <= _SIZE_TOLERANCE else (height, width)


def resample_image(image: Micrograph, pixel_size: float | None) -> Micrograph:
    """Return a view of `image` at `pixel_size`, which is computed as it is read."""
    if (size := get_resampled_size(image, pixel_size)) == image.size:
        return image
    has_data = None if image.has_data is None else ResampledView(image.has_data, size)
    return replace(
        image, pixels=ResampledView(image, size), pixel_size=pixel_size, has_data=has_data
    )


@dataclass(frozen=True)
class ResampledView:
    """Pixels at another size, in their own dtype. Every region agrees exactly with the whole."""

    source: Pixels
    size: tuple[int, int]

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.size, *self.source.shape[2:]

    def __getitem__(self, region: Region) -> np.ndarray:
        rows, columns = normalize_region(region, self.size)
        height, width = self.source.shape[:2]
        row_weights, source_rows = compute_resampling_weights(rows, height, self.size[0])
        column_weights, source_columns = compute_resampling_weights(columns, width, self.size[1])
        pixels = np.asarray(self.source[source_rows, source_columns])
        resampled = _apply_weights(row_weights, column_weights, pixels)
        return (resampled if pixels.dtype.kind == "f" else np.rint(resampled)).astype(pixels.dtype)


def compute_resampling_weights(
    span: slice, source_length: int, target_length: int
) -> tuple[sparse.csr_array, slice]:
    """Return the weights of a `span` of target pixels on one axis, and their source span."""
    weights = _build_weight_matrix(source_length, target_length)[span]
    source_span = slice(int(weights.indices.min()), int(weights.indices.max()) + 1)
    return weights[:, source_span], source_span


def resample_bands(
    bands: Iterable[np.ndarray], row_weights: sparse.csr_array, column_weights: sparse.csr_array
) -> Iterator[np.ndarray]:
    """Resample bands of rows as they arrive, by two matrices from `compute_resampling_weights`."""
    first_sources = row_weights.indices[row_weights.indptr[:-1]]
    last_sources = row_weights.indices[row_weights.indptr[1:] - 1]
    buffer = None
    buffer_top = 0
    start = 0  # the first target row that has not been yielded
    for band in bands:
        top = first_sources[start]
        buffer = band if buffer is None else np.concatenate([buffer[top - buffer_top :], band])
        buffer_top = top
        if (stop := int(np.searchsorted(last_sources, top + len(buffer)))) > start:
            weights = row_weights[start:stop, top : top + len(buffer)]
            yield _apply_weights(weights, column_weights, buffer)
            start = stop


@lru_cache(maxsize=16)
def _build_weight_matrix(source_length: int, target_length: int) -> sparse.csr_array:
    """Build a triangle filter, which is widened for downsampling to prevent aliasing."""
    centers = (np.arange(target_length) + 0.5) * source_length / target_length - 0.5
    radius = max(1, source_length / target_length)
    taps = np.floor(centers - radius)[:, None] + np.arange(1, 2 * radius + 1.5)
    weights = np.maximum(1 - np.abs(taps - centers[:, None]) / radius, 0)
    weights /= weights.sum(axis=1, keepdims=True)
    indices = np.nonzero(weights)[0], taps[weights > 0].clip(0, source_length - 1).astype(int)
    shape = target_length, source_length
    return sparse.csr_array((weights[weights > 0], indices), shape, np.float32)


def _apply_weights(
    row_weights: sparse.csr_array, column_weights: sparse.csr_array, pixels: np.ndarray
) -> np.ndarray:
    for weights in row_weights, column_weights:
        pixels = (weights @ pixels.reshape(len(pixels), -1)).reshape(-1, *pixels.shape[1:])
        pixels = pixels.swapaxes(0, 1)
    return pixels
