"""Holding labels out of training, and scoring predictions on them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from coalscope import metrics
from coalscope.segmentation.labels import UNLABELED
from coalscope.segmentation.training_set import ArrayStore, Example

_MIN_STRIP_HEIGHT = 8  # pixels; a thinner strip is all border
_MAX_SPARSE_FRACTION = 0.25  # masks that label less of their area are strokes
_STROKE_MARGIN = 32  # pixels of context around a held-out stroke
_MAX_OVERSHOOT = 2.5  # times validation_fraction; strokes are held out whole
_MAX_CLASS_FRACTION = 0.49  # training always retains most of each class


class ValidationSplit(NamedTuple):
    """The examples to train on and to score on."""

    training: list[Example]
    validation: list[Example]
    by_strokes: bool = False


def count_class_pixels(examples: Sequence[Example], class_count: int) -> np.ndarray:
    """Count the pixels of each class in all `examples`."""
    return np.sum([example.count_classes(class_count) for example in examples], axis=0)


def has_sparse_labels(examples: Sequence[Example], class_count: int) -> bool:
    """Return whether the labels are strokes, as opposed to whole masks."""
    area = sum(example.area for example in examples)
    return bool(count_class_pixels(examples, class_count).sum() < _MAX_SPARSE_FRACTION * area)


def split_examples(
    examples: list[Example], class_count: int, fraction: float, unit: str
) -> ValidationSplit:
    """Hold out bottom strips, whole strokes (both ``unit="strips"``) or whole images.

    The split does not depend on the seed, so a later fit never trains on earlier validation
    pixels. A part stays in training if it holds half or more of a class.
    """
    if not fraction:
        return ValidationSplit(examples, [])
    class_areas = count_class_pixels(examples, class_count)
    shuffled = [examples[index] for index in np.random.default_rng(0).permutation(len(examples))]
    if unit == "strips" and has_sparse_labels(examples, class_count):
        return _split_strokes(shuffled, class_areas, fraction)
    available = class_areas / 2
    split = ValidationSplit([], [])
    for example in shuffled:
        height = example.labels.shape[0]
        if unit == "strips":
            row_count = round(fraction * height) if fraction * height >= _MIN_STRIP_HEIGHT else 0
        else:
            row_count = height if len(split.validation) < round(fraction * len(examples)) else 0
        held_out = example.crop(slice(height - row_count, None))
        counts = held_out.count_classes(class_count)
        if counts.any() and ((counts < available) | (counts == 0)).all():
            available -= counts
            split.validation.append(held_out)
            example = example.crop(slice(height - row_count))
        if example.area:
            split.training.append(example)
    return split


def _split_strokes(
    examples: list[Example], class_areas: np.ndarray, fraction: float
) -> ValidationSplit:
    """Hold out whole strokes until each class has given `fraction` of its area."""
    target_areas = fraction * class_areas
    max_areas = min(_MAX_OVERSHOOT * fraction, _MAX_CLASS_FRACTION) * class_areas
    held_out_areas = np.zeros_like(class_areas)
    store = ArrayStore()
    training = []
    validation: list[Example] = []
    for example in examples:
        labels = np.array(example.labels[:])
        initial_count = len(validation)
        is_present = example.count_classes(len(class_areas)) > 0
        for label in np.flatnonzero(is_present & (held_out_areas < target_areas)):
            strokes, _ = ndimage.label(labels == label, np.ones((3, 3)))
            for number, (rows, columns) in enumerate(ndimage.find_objects(strokes), 1):
                region = _add_margin(rows), _add_margin(columns)
                is_stroke = strokes[region] == number
                area = held_out_areas[label] + is_stroke.sum()
                if held_out_areas[label] < target_areas[label] and area <= max_areas[label]:
                    held_out_areas[label] = area
                    stroke_labels = np.where(is_stroke, labels[region], UNLABELED)
                    validation.append(Example(example.crop(region).image, stroke_labels))
                    labels[region][is_stroke] = UNLABELED
        is_changed = len(validation) > initial_count
        training.append(Example(example.image, store.add(labels)) if is_changed else example)
    return ValidationSplit(training, validation, by_strokes=bool(validation))


def _add_margin(span: slice) -> slice:
    return slice(max(0, span.start - _STROKE_MARGIN), span.stop + _STROKE_MARGIN)


def compute_validation_iou(
    true_indices: np.ndarray, predicted_indices: np.ndarray, class_count: int
) -> tuple[float, list[float]]:
    """Return the mean IoU of a stack of crops, and each class's, which is NaN if it is absent."""
    true_indices = true_indices.reshape(len(true_indices), -1).clip(UNLABELED)
    predicted_indices = predicted_indices.reshape(true_indices.shape)
    iou = metrics.segmentation_scores(true_indices, predicted_indices, UNLABELED)["iou"]
    classes = np.arange(class_count)
    return float(iou.mean()), iou.reindex(classes).where(np.isin(classes, true_indices)).tolist()
