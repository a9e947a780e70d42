"""NumPy arrays that carry their file's metadata, and operations on label arrays."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from coalscope._utils.errors import CoalscopeError
from coalscope.data.legend import Legend


class Tagged(np.ndarray):
    """A NumPy array with a mask's `legend`, or with the metadata of a `Micrograph`.

    The readers return these, so that `fit`, `score` and the measurements need no second argument.
    Crops, channels, copies and pickles keep every tag, and `astype` all but `white`. Other views
    keep the legend alone, since subsampling changes the pixel size. Arithmetic gives a plain array.

    Examples
    --------
    >>> image = tag_array(np.zeros((4, 4)), pixel_size=0.5)
    >>> image[1:, :2].pixel_size, image[::2, ::2].pixel_size
    (0.5, None)
    """

    legend: Legend | None = None
    pixel_size: float | None = None
    white: float | None = None
    has_data: np.ndarray | None = None

    def __array_finalize__(self, source: object) -> None:
        self.legend = getattr(source, "legend", None)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array

    def __getitem__(self, key: Any) -> Any:
        part = super().__getitem__(key)
        keys = key if isinstance(key, tuple) else (key,)
        if keys and keys[0] is ...:
            keys = (slice(None),) * (self.ndim - len(keys) + 1) + keys[1:]
        has_unit_step = [
            index is ... or (isinstance(index, slice) and index.step in (None, 1, -1))
            for index in keys
        ]
        if keys and all(has_unit_step[:2]) and (self.legend is None or all(has_unit_step)):
            vars(part).update(vars(self))
            region = tuple(index for index in keys[:2] if index is not ...)
            part.has_data = None if self.has_data is None else self.has_data[region]
        elif self.legend and self.ndim == 3 and isinstance(key, int | np.integer):
            part.pixel_size = self.pixel_size  # one mask of a stack
        return part

    def copy(self, order: Any = "C") -> Any:
        return tag_array(super().copy(order), **vars(self))

    def astype(self, *args: Any, **options: Any) -> Any:
        # The white level is dropped, as the values are often scaled next.
        return tag_array(np.asarray(self).astype(*args, **options), **vars(self) | {"white": None})

    def __deepcopy__(self, memo: object = None) -> Any:
        return self.copy()

    __copy__ = __deepcopy__

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _restore, (np.asarray(self), vars(self))

    def __repr__(self) -> str:
        return repr(np.asarray(self))


def tag_array(array: ArrayLike, **tags: object) -> np.ndarray:
    """Return a view of an array with some of `Tagged`'s tags, or the plain array if all are None.

    Examples
    --------
    >>> tag_array([[0, 1]], legend=Legend({0: "pore", 1: "wall"})).legend.names[0]
    'pore'
    """
    if all(value is None for value in tags.values()):
        return np.asarray(array)
    view = np.asarray(array).view(Tagged)
    vars(view).update(tags)
    return view


def _restore(array: np.ndarray, tags: dict[str, object]) -> np.ndarray:
    """Rebuild a pickled `Tagged`. Existing pickles refer to this function by name."""
    return tag_array(array, **tags)


def get_legend(mask: object) -> Legend:
    """Return a mask's legend, which for a plain array is empty."""
    return getattr(mask, "legend", None) or Legend()


def map_labels(
    array: ArrayLike,
    mapping: Mapping[int, int],
    *,
    default: int | None = None,
    dtype: DTypeLike | None = None,
) -> np.ndarray:
    """Replace the values of `array` through a lookup table, in one pass.

    Values absent from `mapping` become `default`, or are unchanged if that is None. By default,
    `dtype` is the smallest type that holds the result.
    """
    array = np.asarray(array)
    if dtype is None:
        dtype = get_label_dtype([0, default or 0, *mapping.values()])
        dtype = np.result_type(array.dtype, dtype) if default is None else dtype
    if array.dtype.kind == "u" and array.dtype.itemsize <= 2:  # small enough for a dense table
        table = np.arange(np.iinfo(array.dtype).max + 1).astype(dtype)
        if default is not None:
            table[:] = default
        for source, target in mapping.items():
            if 0 <= source < len(table):
                table[int(source)] = target
        return table[array]
    fallback = array.astype(dtype) if default is None else np.full(array.shape, default, dtype)
    if mapping:
        sources, targets = map(np.array, zip(*sorted(mapping.items()), strict=True))
        indices = np.searchsorted(sources, array).clip(max=len(sources) - 1)
        np.copyto(fallback, targets.astype(dtype)[indices], where=sources[indices] == array)
    return fallback


def remap_labels(mask: np.ndarray, mapping: Mapping[int, int], legend: Legend) -> np.ndarray:
    """Apply a `mapping` from `align_legends` to `mask`, and tag the result with `legend`."""
    changes = {source: target for source, target in mapping.items() if source != target}
    labels = map_labels(mask, changes) if changes else mask
    return tag_array(labels, legend=legend, pixel_size=getattr(mask, "pixel_size", None))


def get_label_dtype(labels: Iterable[int]) -> np.dtype:
    """Return the smallest type that holds the labels and that OME-TIFF allows."""
    labels = list(labels)
    for dtype in (np.uint8, np.uint16, np.int16, np.int32, np.uint32):
        if np.iinfo(dtype).min <= min(labels) and max(labels) <= np.iinfo(dtype).max:
            return np.dtype(dtype)
    raise CoalscopeError(f"Labels from {min(labels)} to {max(labels)} do not fit in 32 bits.")


def find_unique_labels(mask: np.ndarray) -> np.ndarray:
    """Return the sorted values of a mask, sorting only the first value of each run."""
    flat = np.asarray(mask).ravel()
    return np.union1d(flat[:1], flat[1:][flat[1:] != flat[:-1]])
