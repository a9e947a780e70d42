"""Checks on single images and on parameters."""

from collections.abc import Collection
from typing import Any

import numpy as np

from coalscope._utils.errors import CoalscopeError

# ITU-R BT.601 in 256ths, so that the luminance of 8-bit colour is exact in 16 bits.
LUMINANCE_256THS = (77, 150, 29)
_LUMINANCE = np.array(LUMINANCE_256THS) / 256


def check_image(image: Any, name: str = "the image") -> np.ndarray:
    """Return a finite array of shape (H, W) or (H, W, C > 1), in the image's own dtype."""
    image = np.asarray(image)
    if image.dtype.kind not in "buif":
        raise CoalscopeError(f"{name} must hold real numbers, but its dtype is {image.dtype}.")
    if image.ndim not in (2, 3) or image.size == 0:
        raise CoalscopeError(f"{name} must have shape (H, W) or (H, W, C), not {image.shape}.")
    if image.dtype.kind == "f" and not np.isfinite(image).all():
        raise CoalscopeError(f"{name} contains NaN or infinity.")
    image = image.astype(image.dtype.newbyteorder("="), copy=False)
    return image[..., 0] if image.shape[2:] == (1,) else image


def convert_to_gray(image: np.ndarray, name: str = "the image") -> np.ndarray:
    """Return a grey image as it is and an RGB or RGBA one as luminance, in the same units."""
    if image.ndim == 2:
        return image
    if image.shape[2] not in (3, 4):
        raise CoalscopeError(
            f"{name} has shape {image.shape}, but luminance needs (H, W, 3) or (H, W, 4). "
            "Move the channels to the last axis, or choose one of them."
        )
    # float32 stays float32, so that later steps know how finely it was rounded.
    return image[..., :3] @ _LUMINANCE.astype(np.float32 if image.dtype == np.float32 else float)


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    """Refuse a parameter that is none of its named choices."""
    if not isinstance(value, str) or value not in choices:
        raise CoalscopeError(
            f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}."
        )


def check_pixel_size(pixel_size: float | None) -> None:
    """Refuse a pixel size that is given, but is no length."""
    if pixel_size is not None and not 0 < pixel_size < np.inf:
        raise CoalscopeError(f"The pixel size must be a positive number of µm, not {pixel_size}.")
