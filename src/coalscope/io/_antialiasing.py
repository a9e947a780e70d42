"""Undoing what anti-aliasing, resizing and JPEG do to the edges in a mask."""

from collections import Counter
from pathlib import Path

import numpy as np
from scipy.ndimage import maximum_filter, minimum_filter

from coalscope.io._run_length import RunLengthMask
from coalscope.io.raster import UnusableFileError

GRAY = 0x010101  # times a gray level, its color as 0xRRGGBB
MAX_PLAIN_INDICES = 32  # smaller values are class numbers, whose blends look like classes
MAX_DRAWN_CLASSES = 64  # more values, with blends, indicate a photograph
MAX_THIN_CLASSES = 32  # more values than this are inspected for blends
COLOR_TOLERANCE = 12  # levels in each channel, within which two shades are one class
MAX_NOISE_FRACTION = 0.02  # of the flat area; a shade that covers more is a class
MAX_BLEND_LENGTH = 6  # pixels across a blended edge
FILTER_MARGIN = 6  # rows; the reach of the widest pair of filters below


def undo_jpeg(stored: np.ndarray, path: Path) -> np.ndarray:
    """Recover a black and white mask by thresholding. JPEG leaves any other kind ambiguous."""
    is_white = stored.mean(axis=2, dtype=np.float32) > 127
    error = np.where(is_white, 255 - stored.min(axis=2), stored.max(axis=2))
    # Ringing varies from pixel to pixel, whereas a third class is wrong over a whole patch.
    has_third_class = minimum_filter(error, 3).max() > 48 or minimum_filter(error, 9).max() > 8
    if has_third_class or (stored.any() and not is_white.any()):
        raise UnusableFileError(
            f"{path} is a mask saved with lossy (JPEG) compression, which changes pixel values, so "
            "only a black and white mask can be recovered. Export it again as PNG."
        )
    return is_white[..., None] * np.uint8(255)


def undo_antialiasing(runs: RunLengthMask, path: Path, is_color: bool) -> RunLengthMask:
    """Assign blended pixels to the classes on either side. A sharp mask is returned as it is."""
    values = np.unique(runs.values)
    is_indexed = not is_color and values[-1] < MAX_PLAIN_INDICES
    # JPEG's ringing changes from pixel to pixel, whereas a thin line lies between long runs.
    is_noisy = len(values) > 8 and np.median(np.maximum(runs.lengths[1:], runs.lengths[:-1])) < 3
    has_blends = _has_blends(runs, values)
    if not (has_blends or len(values) > MAX_THIN_CLASSES or (is_noisy and not is_indexed)):
        return runs
    if is_indexed:
        raise _create_resize_error(path)
    flat_values, fractions, edge_count, blurred_count = _measure_flat_areas(runs)
    is_blended = len(values) > 2 * len(flat_values)
    if is_blended and blurred_count < 0.1 * edge_count:
        classes, indices = _merge_similar_colors(flat_values, is_color)
        if np.delete(fractions, indices).max(initial=0) > MAX_NOISE_FRACTION:  # a class is lost
            raise _create_resize_error(path)
        if 2 <= len(classes) <= MAX_DRAWN_CLASSES:
            blocks = runs.iter_blocks(FILTER_MARGIN)
            snapped = (_assign_blends(block, classes, is_color)[rows] for block, rows in blocks)
            return RunLengthMask.from_blocks(snapped, runs.size)
    is_blurred = is_blended or blurred_count > 0.25 * runs.lengths.sum()
    if len(values) > MAX_DRAWN_CLASSES and is_blurred:
        raise UnusableFileError(
            f"{path} has {len(values)} different values, like a photograph, a probability map, or "
            "a blurred, smoothly resized or once JPEG-compressed drawing. Export the classes as "
            "PNG, without anti-aliasing."
        )
    if is_blended and has_blends:
        raise _create_resize_error(path)
    return runs


def _create_resize_error(path: Path) -> UnusableFileError:
    return UnusableFileError(
        f"{path} seems to have been resized with a smooth filter, and its classes cannot be told "
        "from the blends along their edges. Export it at its original size, or resize it by "
        "nearest neighbour."
    )


def _has_blends(runs: RunLengthMask, values: np.ndarray) -> bool:
    """Return whether several `values` occur mainly as short steps between a lower and a higher.

    A thin class is above or below its surroundings, and a single rim may be a class.
    """
    codes = np.searchsorted(values, runs.values)
    slopes = np.diff(codes, prepend=codes[0], append=codes[-1])
    is_step = (slopes[:-1] * slopes[1:] > 0) & (runs.lengths <= MAX_BLEND_LENGTH)
    is_blend = np.bincount(codes, is_step) > 0.6 * np.bincount(codes)
    rims = runs.lengths[is_step & is_blend[codes]]
    return bool(
        is_blend.sum() > 1 and len(rims) > len(codes) / 20 and rims.sum() < runs.lengths.sum() / 3
    )


def _measure_flat_areas(runs: RunLengthMask) -> tuple[np.ndarray, np.ndarray, int, int]:
    """Return the values and area fractions of flat 3 x 3 areas, largest first.

    Also count the pixels that are not flat, and those over 5 pixels from any that is.
    """
    areas = Counter[int]()
    edge_count = blurred_count = 0
    for block, rows in runs.iter_blocks(FILTER_MARGIN):
        is_flat = minimum_filter(block, 3) == maximum_filter(block, 3)
        values, counts = np.unique(block[rows][is_flat[rows]], return_counts=True)
        areas.update(dict(zip(values, counts, strict=True)))
        edge_count += (~is_flat[rows]).sum()
        blurred_count += (~maximum_filter(is_flat, 11)[rows]).sum()
    values, counts = np.array(areas.most_common(), np.int64).reshape(-1, 2).T
    return values.astype(runs.values.dtype), counts / areas.total(), edge_count, blurred_count


def _merge_similar_colors(values: np.ndarray, is_color: bool) -> tuple[np.ndarray, list[np.intp]]:
    """Return the first of each group of `values` within `COLOR_TOLERANCE`, and its index."""
    channels = _unpack_channels(values, is_color)
    indices: list[np.intp] = []
    is_pending = np.ones(len(values), bool)
    while is_pending.any() and len(indices) <= MAX_DRAWN_CLASSES:
        indices.append(is_pending.argmax())
        is_pending &= np.abs(channels - channels[indices[-1]]).max(axis=1) > COLOR_TOLERANCE
    classes = values[indices]
    # JPEG shifts flat areas by a level or two, and differently from file to file.
    classes[(np.abs(channels[indices]) <= 2).all(axis=1)] = 0
    classes[(np.abs(channels[indices] - 255) <= 2).all(axis=1)] = 255 * GRAY if is_color else 255
    return classes, indices


def _assign_blends(values: np.ndarray, classes: np.ndarray, is_color: bool) -> np.ndarray:
    """Replace each blended pixel by the most similar of the `classes` that occur near it."""
    is_slope = (minimum_filter(values, 3) < values) & (values < maximum_filter(values, 3))
    is_blend = is_slope | ~np.isin(values, classes)
    blends = _unpack_channels(values[is_blend], is_color)
    colors = _unpack_channels(classes, is_color)
    distances = np.array([np.square(blends - color).sum(axis=1) for color in colors])
    result = values.copy()
    result[is_blend] = classes[distances.argmin(axis=0)]
    # Half-way from black to white must not become a rim of some gray class from elsewhere.
    is_near = np.array([maximum_filter((result == n) & ~is_slope, 7)[is_blend] for n in classes])
    penalties = ~is_near * (distances.max(initial=0) + 1)
    result[is_blend] = classes[(distances + penalties).argmin(axis=0)]
    return result


def _unpack_channels(values: np.ndarray, is_color: bool) -> np.ndarray:
    column = values[:, None]
    # Transparency, which is -1, is far from every color.
    channels = np.where(column < 0, -255, column >> [16, 8, 0] & 255) if is_color else column
    return channels.astype(np.float64)
