"""Finding the stored value at which a camera clips, which need not be its white level."""

import numpy as np

_FLOAT_WHITE_LEVELS = (1, 255, 4095, 65535)
_BIT_DEPTHS = (10, 12, 14, 15, 16)  # of cameras whose files store 16 bits
_NEAR_WHITE = 0.98  # of a white level: a histogram peak above this is clipping, even without noise
_RINGING = 0.05  # of the maximum: JPEG and sharpening overshoot a clipped area by up to this
_MAX_FRACTION_ABOVE = 0.05  # of a peak's pixels; a phase's own peak has a larger upper tail
_MIN_CHANGE_RATE = 0.5  # of neighboring pixels that differ, in an image with visible noise
_NOISE_SAMPLE_ROWS = 64


def find_clipping_level(
    values: np.ndarray, white: float | None, is_camera_noisy: bool = False
) -> float | None:
    """Return the value at which a 2-D image is clipped, or None. `white` is what its file states.

    Without clipping, noise makes the histogram fall off gradually towards its maximum. Clipping
    moves that whole tail into one bin. `is_camera_noisy` decides for an image that is all clipped.
    """
    maximum = values.max()
    if maximum <= 0:
        return None
    white_levels = _list_white_levels(values.dtype, white)
    levels, counts = np.unique(values[values >= (1 - _RINGING) * maximum], return_counts=True)
    peak = counts.argmax()
    level = levels[peak].item()
    exceeds_lower_bins = counts[peak] > counts[max(0, peak - 2) : peak].sum()
    fraction_above = counts[peak + 1 :].sum() / counts[peak]
    if exceeds_lower_bins and counts[peak] > 1:
        is_near_white = any(_NEAR_WHITE * top <= level <= top for top in white_levels)
        is_noisy = is_camera_noisy or has_noise(values, level)
        if is_near_white or (is_noisy and fraction_above < _MAX_FRACTION_ABOVE):
            return level
    return maximum.item() if maximum in white_levels else None


def _list_white_levels(dtype: np.dtype, white: float | None) -> list[float]:
    if white:
        return [white]
    if dtype.kind == "f":
        return [*_FLOAT_WHITE_LEVELS]
    if dtype.itemsize == 1:
        return [255]
    # A camera's bits may be stored at the low end of the 16, or shifted to the high end.
    return [top for bits in _BIT_DEPTHS for top in (2**bits - 1, 2**16 - 2 ** (16 - bits))]


def has_noise(values: np.ndarray, level: float = np.inf) -> bool:
    """Tell whether the pixels below `level` vary from one to the next."""
    rows = values[:: 1 + len(values) // _NOISE_SAMPLE_ROWS]
    is_unclipped = (rows[:, 1:] < level) & (rows[:, :-1] < level) & (rows[:, 1:] > 0)
    changes = (rows[:, 1:] != rows[:, :-1])[is_unclipped]
    return len(changes) > 0 and bool(changes.mean() > _MIN_CHANGE_RATE)
