"""The labels of a model's classes, and of pixels that hold no data."""

import numpy as np
from jaxtyping import Float32

from coalscope.data.legend import Legend
from coalscope.data.tagged import get_label_dtype, get_legend, tag_array

NO_DATA = "no data"


def encode_classes(classes: np.ndarray, legend: Legend | None = None) -> tuple[list[int], Legend]:
    """Return a label for each of a model's ``classes_``, and their legend.

    Whole numbers stand for themselves. Other classes are numbered, and named as they were.
    """
    if classes.dtype.kind in "biuf" and (classes == classes.astype(np.int64)).all():
        labels = classes.astype(np.int64).tolist()
        return labels, Legend.of(labels, legend).only(labels)
    return list(range(len(classes))), legend or Legend(dict(enumerate(map(str, classes))))


def mask_invalid_pixels(mask: np.ndarray, gaps: np.ndarray | tuple[slice, slice]) -> np.ndarray:
    """Return a copy of `mask` in which the pixels of `gaps` are labelled `NO_DATA`."""
    legend, spare = get_legend(mask).with_spare(NO_DATA)
    labels = np.array(mask, np.result_type(mask, get_label_dtype([spare])))
    labels[gaps] = spare
    return tag_array(labels, legend=legend, pixel_size=getattr(mask, "pixel_size", None))


def compute_entropy(
    probabilities: Float32[np.ndarray, "*pixels classes"],
) -> Float32[np.ndarray, "*pixels"]:
    """Return the entropy over the last axis, normalized so that a uniform distribution gives 1."""
    nats = -(probabilities * np.log(np.maximum(probabilities, 1e-30))).sum(axis=-1)
    return np.clip(nats / np.float32(np.log(probabilities.shape[-1])), 0, 1)
