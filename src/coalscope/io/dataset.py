"""What estimators accept as X: a collection of arrays, micrographs or paths."""

import math
import pickle
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from os import PathLike
from tempfile import SpooledTemporaryFile
from threading import Lock
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from coalscope import io
from coalscope._utils.atomic_write import FilePath
from coalscope._utils.errors import CoalscopeError
from coalscope.data import Micrograph
from coalscope.data.micrograph import Pixels
from coalscope.io.flat_fill import find_flat_fill

Image = ArrayLike | Pixels | FilePath
Images = Iterable[Image]

CACHE_MEMORY_BYTES = 128 * 2**20  # a larger cache moves to a temporary file
MAX_CACHE_BYTES = 2 * 2**30  # further files are decoded on every read
MAX_CACHED_PIXELS = 2**23  # a larger image is a mosaic, which is read by regions
MAX_CHANNEL_COUNT = 16  # a longer last axis, after a first of at most 4, is the width


class ImageDataset(Sequence[Micrograph]):
    """A collection of images. Indexing reads and validates a whole image; `open` is lazy."""

    def __init__(self, X: Images, plane: int | None = None) -> None:
        source = X if isinstance(X, ImageDataset) else None
        self.plane: int | None = source.plane if source else plane
        self.items: Sequence[Image] = source.items if source else _to_items(X)
        self._cache: _DecodeCache | None = source._cache if source else None

    @staticmethod
    def with_cache(X: Images, plane: int | None = None) -> ImageDataset:
        """Return `X` as a dataset that decodes each file once, for a job with several passes."""
        if isinstance(X, MappedDataset):
            return X
        dataset = ImageDataset(X, plane)
        dataset._cache = dataset._cache or _DecodeCache()
        return dataset

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> Micrograph:  # type: ignore[override]
        with self.open(index) as image:
            return image.loaded()

    def __iter__(self) -> Iterator[Micrograph]:
        return (self[index] for index in range(len(self)))

    @contextmanager
    def open(self, index: int) -> Iterator[Micrograph]:
        """Yield an image whose file, if it has one, stays open for the block."""
        item = self.items[index]
        if not isinstance(item, str | PathLike):
            image = self.get_header(index)
            if isinstance(item, np.ndarray) and image.has_data is None and item.dtype.kind in "uif":
                image = replace(image, has_data=find_flat_fill(item))
            yield image
        elif self._cache:
            with self._cache.open(item, self.plane) as image:
                yield image
        else:
            with io.open_image(item, plane=self.plane) as raster:
                yield raster.micrograph()

    def get_header(self, index: int) -> Micrograph:
        """Return an image for its metadata alone: no pixel is read, so no flat fill is masked."""
        item = self.items[index]
        if isinstance(item, str | PathLike):
            with io.open_image(item, plane=self.plane) as raster:
                return raster.get_header()
        name = self.get_name(index)
        image = replace(Micrograph.of(item, name), name=name)
        if len(image.shape) == 3 and image.shape[0] <= 4 and image.shape[2] > MAX_CHANNEL_COUNT:
            raise CoalscopeError(
                f"{name} has shape {image.shape}, with its channels first, but (H, W, C) is "
                "required. Use np.moveaxis(image, 0, -1), or np.moveaxis(X, 1, -1) for all images."
            )
        return image

    def get_name(self, index: int) -> str:
        """Return an image's name for messages: its path, its own name, or else its index."""
        item = self.items[index]
        if isinstance(item, Micrograph) and item.name != Micrograph.name:
            return item.name
        return str(item) if isinstance(item, str | PathLike) else f"image {index}"

    def select(self, indices: Iterable[int]) -> ImageDataset:
        """Return a view of the images at `indices`, which shares this dataset's cache."""
        return MappedDataset(self, lambda _, image: image, [*map(int, indices)])


class MappedDataset(ImageDataset):
    """A view of the images at `indices`, each replaced by ``transform(index, image)`` when read."""

    def __init__(
        self,
        images: ImageDataset,
        transform: Callable[[int, Micrograph], Micrograph],
        indices: Sequence[int] | None = None,
    ) -> None:
        self._images = images
        self._transform = transform
        self._indices = range(len(images)) if indices is None else indices
        self.items = self._indices  # no array or file holds the transformed pixels
        self.plane = images.plane
        self._cache = None

    @contextmanager
    def open(self, index: int) -> Iterator[Micrograph]:
        source_index = self._indices[index]
        yield self._transform(source_index, self._images[source_index])

    def get_header(self, index: int) -> Micrograph:
        with self.open(index) as image:
            return image

    def get_name(self, index: int) -> str:
        return self._images.get_name(self._indices[index])


class _DecodeCache:
    """Stores decoded fields, and keeps the most recent mosaic's file open. It is thread-safe."""

    def __init__(self) -> None:
        self._store = SpooledTemporaryFile(CACHE_MEMORY_BYTES)  # noqa: SIM115
        self._offsets: dict[FilePath, int] = {}
        self._idle_rasters: dict[FilePath, io.Raster] = {}  # at most one
        self._lock = Lock()
        weakref.finalize(self, self._store.close)
        weakref.finalize(self, _close_rasters, self._idle_rasters)

    @contextmanager
    def open(self, path: FilePath, plane: int | None) -> Iterator[Micrograph]:
        if image := self._get_cached(path):
            yield image
            return
        with self._lock:
            raster = self._idle_rasters.pop(path, None)
            _close_rasters(self._idle_rasters)
        raster = raster or io.open_image(path, plane=plane)
        if math.prod(raster.size) <= MAX_CACHED_PIXELS:
            with raster:
                image = raster.micrograph().loaded()
            self._store_cached(path, image)
            yield image
            return
        try:
            yield raster.micrograph()
        finally:
            with self._lock:
                _close_rasters(self._idle_rasters)
                self._idle_rasters[path] = raster

    def _get_cached(self, path: FilePath) -> Micrograph | None:
        with self._lock:
            if path not in self._offsets:
                return None
            self._store.seek(self._offsets[path])
            return pickle.load(self._store)

    def _store_cached(self, path: FilePath, image: Micrograph) -> None:
        with self._lock:
            if (offset := self._store.seek(0, 2)) < MAX_CACHE_BYTES:
                pickle.dump(image, self._store, pickle.HIGHEST_PROTOCOL)
                self._offsets[path] = offset


def _close_rasters(rasters: dict[FilePath, io.Raster]) -> None:
    while rasters:
        rasters.popitem()[1].close()


def _to_items(X: Any) -> Sequence[Image]:
    if isinstance(X, str | PathLike | Micrograph):
        raise CoalscopeError(f"X must be a collection of images. Wrap it in a list: [{X!s:.80}].")
    items = np.asarray(X) if hasattr(X, "__array__") else list(X)
    if isinstance(items, np.ndarray) and items.dtype.kind in "OUT" and items.ndim == 2:
        if items.shape[1] != 1:
            raise CoalscopeError(
                f"X is a table of shape {items.shape}, but one path for each row is required. "
                "Select the column of paths, as in X['path']."
            )
        items = items[:, 0]
    elif isinstance(items, np.ndarray) and items.dtype.kind not in "OUT":
        if items.ndim == 2:
            raise CoalscopeError(
                f"X has shape {items.shape}, but (n, H, W) or (n, H, W, C) is required. If its "
                "rows are flattened images, use X.reshape(len(X), H, W). Is it one image? Wrap it "
                "in a list: [image]."
            )
        if items.ndim == 3 and items.shape[2] in (3, 4):
            raise CoalscopeError(
                f"X has shape {items.shape}, which is one image, not a collection of them. "
                "Wrap it in a list: [image]."
            )
        if items.ndim not in (3, 4):
            raise CoalscopeError(f"X must have shape (n, H, W) or (n, H, W, C), not {items.shape}.")
    if len(items) == 0:
        raise CoalscopeError("X holds no images.")
    return items  # type: ignore[return-value]
