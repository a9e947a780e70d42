"""Validation of the masks that the measurements accept."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from coalscope._utils.errors import CoalscopeError


def check_mask(mask: ArrayLike) -> np.ndarray:
    """Return `mask` as a two-dimensional integer array, with its tags."""
    mask = np.asanyarray(mask)
    _check_shape(mask.shape)
    if mask.dtype.kind not in "biu":
        raise CoalscopeError(
            f"The mask must hold whole-number labels, but its dtype is {mask.dtype}."
        )
    return mask


def check_lazy_mask(mask: Any) -> Any:
    """Like `check_mask`, but return an object that is read by slices without reading it."""
    if isinstance(mask, np.ndarray | Sequence) or hasattr(mask, "iloc") or np.isscalar(mask):
        return check_mask(mask)  # type: ignore[arg-type]
    _check_shape(tuple(getattr(mask, "shape", ())))
    return mask


def iterate_masks(masks: Any) -> Iterator[Any]:
    """Iterate over a collection of masks. A single mask is a collection of one."""
    shape: tuple[int, ...] = getattr(masks, "shape", ())
    if len(shape) == 3 and shape[2] in (3, 4):
        _check_shape(shape)  # a color image, not a stack of very narrow masks
    return iter([masks] if len(shape) == 2 or not isinstance(masks, Iterable) else masks)


def list_masks(masks: Any) -> Sequence[Any]:
    """Return `masks` as a sequence. A collection that reads its items on demand stays lazy."""
    is_indexable = hasattr(masks, "__getitem__") and hasattr(masks, "__len__")
    return masks if is_indexable and not hasattr(masks, "shape") else list(iterate_masks(masks))


def compute_pixel_areas(pixel_sizes: Iterable[float | None]) -> np.ndarray:
    """Return each field's pixel area relative to the smallest, or ones if any size is unknown."""
    sizes = np.array([size or np.nan for size in pixel_sizes])
    return np.ones(len(sizes)) if np.isnan(sizes).any() else (sizes / sizes.min()) ** 2


def _check_shape(shape: tuple[int, ...]) -> None:
    if len(shape) != 2 or 0 in shape:
        raise CoalscopeError(
            f"The mask must have shape (H, W), not {shape}. "
            "coalscope.io.read_mask converts a file, colored or not, to labels."
        )
