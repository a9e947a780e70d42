"""Parallel feature extraction, with a process-wide cache.

A search over the later steps of a pipeline requests the same features repeatedly. So features and
each image's `ImageInfo` are cached under hashes of the contents of the array or file.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from os import PathLike
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache

from coalscope._utils import hashing
from coalscope._utils.errors import CoalscopeError
from coalscope._utils.parallel import map_batches
from coalscope.data import Micrograph
from coalscope.data.intensity import IntensityRange, IntensityStatistics
from coalscope.io.dataset import ImageDataset
from coalscope.texture.kernels import get_batch_size

# Python spends about 600 bytes on a key and its entry, beside the numbers.
FEATURE_CACHE = LRUCache[object, Any](64 * 2**20, lambda entry: getattr(entry, "nbytes", 0) + 600)
_CACHE_LOCK = Lock()


class ImageInfo(NamedTuple):
    """An image's shape, intensity statistics and content hash."""

    shape: tuple[int, ...]
    levels: IntensityStatistics
    content_hash: str


def get_image_infos(images: ImageDataset, n_jobs: int | None = None) -> list[ImageInfo]:
    """Return each image's `ImageInfo`, reading only the images that are not cached."""
    sources = [_get_source_key(images, index) for index in range(len(images))]

    def read_infos(indices: Sequence[int]) -> list[ImageInfo]:
        return [_inspect_image(images[k], sources[k]) for k in indices]

    return _fill_missing(_get_cached(sources), read_infos, n_jobs)


def compute_feature_table(
    compute_features: Callable[[Sequence[Micrograph]], np.ndarray],
    config_hash: str,
    images: ImageDataset,
    intensity: IntensityRange,
    n_jobs: int | None = None,
    image_infos: Sequence[ImageInfo] | None = None,
) -> tuple[np.ndarray, list[IntensityStatistics]]:
    """Return a row for each image, and its intensity statistics.

    `compute_features` takes images of one shape, dtype and white. `config_hash` identifies it.
    """
    sources = [
        None if image_infos else _get_source_key(images, index) for index in range(len(images))
    ]
    infos: list = list(image_infos or _get_cached(sources))

    def get_row_key(info: ImageInfo | None) -> tuple | None:
        return info and (config_hash, intensity.get_image_white(info.levels), info.content_hash)

    def get_batch_key(k: int) -> tuple:
        return intensity.get_image_white(infos[k].levels), infos[k].shape, infos[k].levels.dtype

    def compute_rows(indices: Sequence[int]) -> list[np.ndarray]:
        batch = {k: images[k] for k in indices}
        for k in indices:
            infos[k] = infos[k] or _inspect_image(batch[k], sources[k])
        rows = dict(
            zip(indices, _get_cached([get_row_key(infos[k]) for k in indices]), strict=True)
        )
        for (white, *_), run in groupby([k for k in indices if rows[k] is None], get_batch_key):
            group = list(run)
            table = compute_features([replace(batch[k], white=white) for k in group])
            rows |= {
                k: _store_cached(get_row_key(infos[k]), row.copy())
                for k, row in zip(group, table, strict=True)
            }
        return list(rows.values())

    table = np.array(_fill_missing(_get_cached([*map(get_row_key, infos)]), compute_rows, n_jobs))
    return table, [info.levels for info in infos]


def _get_source_key(images: ImageDataset, index: int) -> tuple | None:
    """Return a key for a plain array or a file, which costs far less than reading it."""
    item = images.items[index]
    if type(item) is np.ndarray and item.dtype.kind in "buif" and item.size:
        return item.shape, item.dtype, hashing.hash_parts([item])
    if isinstance(item, str | PathLike):
        with suppress(OSError):  # the reader gives a more specific error
            return images.plane, hashing.hash_file(Path(item))
    return None


def _inspect_image(image: Micrograph, source: tuple | None) -> ImageInfo:
    if image.has_data is not None:
        raise CoalscopeError(
            f"{image.name} has pixels that hold no data. Crop them away, or use feature_map or "
            "class_map, which leave out the windows that touch them."
        )
    levels = IntensityStatistics.from_image(image)
    content_hash = hashing.hash_parts([f"{image.shape}{levels.dtype}", np.asarray(image.pixels)])
    return _store_cached(source, ImageInfo(image.shape, levels, content_hash))


def _fill_missing(
    entries: list, compute: Callable[[Sequence[int]], list], n_jobs: int | None
) -> list:
    if missing := [index for index, entry in enumerate(entries) if entry is None]:
        computed = map_batches(compute, missing, n_jobs, get_batch_size())
        for index, entry in zip(missing, computed, strict=True):
            entries[index] = entry
    return entries


def _get_cached(keys: Sequence[tuple | None]) -> list:
    with _CACHE_LOCK:
        return [FEATURE_CACHE.get(key) for key in keys]


def _store_cached(key: tuple | None, entry: Any) -> Any:
    if key is not None:
        with _CACHE_LOCK:
            FEATURE_CACHE[key] = entry
    return entry
