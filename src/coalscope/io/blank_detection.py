"""Detecting stroke masks whose blank value has not been marked as unlabelled."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy import ndimage

from coalscope._utils.errors import CoalscopeError
from coalscope.data.micrograph import Pixels
from coalscope.data.tagged import get_legend
from coalscope.io.dataset import ImageDataset

_MIN_BLANK_FRACTION = 0.85  # of every mask; strokes cover far less than the rest
_MAX_MASK_COUNT = 4  # bounds the time of the check, like the next two
_SEARCH_RADIUS = 1024  # pixels around the first labeled pixel
_MAX_COMPONENT_COUNT = 40  # of each class
_RING_WIDTH = 2  # pixels around a component, with which its intensity is compared
_MIN_ELONGATION = 2.5  # a stroke's length over its width
_MAX_CONTRAST = 0.75  # standard deviations of the ring; a real phase differs by more


def check_blank(images: ImageDataset, masks: Sequence[np.ndarray]) -> None:
    """Raise an error if `masks` seem to be strokes whose blank would be learned as a class.

    Rare phases in a matrix also leave a mask nearly all of one value. But they are visible in the
    image, whereas the two sides of a stroke's edge look alike.
    """
    components: list[tuple[object, bool]] = []
    for index in range(min(len(masks), _MAX_MASK_COUNT)):
        mask = masks[index]
        legend = get_legend(mask)
        values, counts = np.unique(np.asarray(mask[::4, ::4]), return_counts=True)
        blank = values[counts.argmax()].item()
        if counts.max() < _MIN_BLANK_FRACTION * counts.sum() or blank in legend.having(
            "unlabelled"
        ):
            return
        with images.open(index) as image:
            if image.size == mask.shape:
                components += _classify_components(image, np.asarray(mask), blank)
    stroke_values = [value for value, is_stroke in components if is_stroke]
    if len(set(stroke_values)) > 1 and 2 * len(stroke_values) > len(components):
        raise CoalscopeError(
            f"The masks look like strokes on a blank of {legend.names.get(blank, blank)}, which "
            f"would be learnt as a class. If it is unlabelled, pass ignore_label={blank!r} "
            f"(--ignore-label {blank}). If it is a class, pass a value that the masks do not hold."
        )


def _classify_components(
    image: Pixels, mask: np.ndarray, blank: object
) -> Iterator[tuple[object, bool]]:
    """Yield the value of each connected component in a part of `mask`, and if it is a stroke."""
    center = map(int, np.unravel_index((mask != blank).argmax(), mask.shape))
    region = tuple(
        slice(max(0, index - _SEARCH_RADIUS), index + _SEARCH_RADIUS) for index in center
    )
    pixels = np.atleast_3d(image[region])
    mask = mask[region]
    for value in {*np.unique(mask).tolist()} - {blank}:
        numbers, _ = ndimage.label(mask == value, np.ones((3, 3)))
        for number, box in enumerate(ndimage.find_objects(numbers, _MAX_COMPONENT_COUNT), 1):
            if box:
                box = tuple(
                    slice(max(0, span.start - _RING_WIDTH), span.stop + _RING_WIDTH) for span in box
                )
                yield value, _is_stroke(numbers[box] == number, pixels[box])


def _is_stroke(component: np.ndarray, pixels: np.ndarray) -> bool:
    width = 2 * ndimage.distance_transform_cdt(np.pad(component, 1)).max() - 1
    ring = ndimage.binary_dilation(component, iterations=_RING_WIDTH) & ~component
    if component.sum() < _MIN_ELONGATION * max(width, 3) ** 2 or not ring.any():
        return False
    ring_pixels = pixels[ring].astype(float)
    contrast = np.abs(pixels[component].astype(float).mean(axis=0) - ring_pixels.mean(axis=0))
    return bool((contrast <= _MAX_CONTRAST * ring_pixels.std(axis=0)).all())
