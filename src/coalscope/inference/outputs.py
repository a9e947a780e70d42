"""Whole-image predictions as arrays, in the forms that estimators return."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from operator import attrgetter

import numpy as np

from coalscope.data import Micrograph, tag_array
from coalscope.data.labels import compute_entropy, encode_classes
from coalscope.data.tagged import get_legend
from coalscope.inference.plan import InferenceOptions, plan_inference
from coalscope.inference.predictor import InferenceModel, PredictionBlock
from coalscope.io.dataset import ImageDataset, Images
from coalscope.tiling import Bands, join_bands

type Maps = np.ndarray | list[np.ndarray]
type Groups = Sequence[Hashable] | None


def predict_masks(
    model: InferenceModel, X: Images, options: InferenceOptions, groups: Groups, warn: bool = True
) -> list[np.ndarray]:
    """Return each image's labels, tagged with their legend and the image's pixel size."""
    return _predict_maps(model, X, options, groups, attrgetter("labels"), False, warn)


def predict_probabilities(
    model: InferenceModel, X: Images, options: InferenceOptions, groups: Groups
) -> list[np.ndarray]:
    """Return each image's probabilities, as (H, W, classes)."""
    maps = _predict_maps(model, X, options, groups, attrgetter("probabilities"), True)
    return [*map(np.asarray, maps)]


def predict_entropy(
    model: InferenceModel, X: Images, options: InferenceOptions, groups: Groups
) -> list[np.ndarray]:
    """Return the normalized entropy of each image's probabilities."""

    def compute_block_entropy(block: PredictionBlock) -> np.ndarray:
        assert block.probabilities is not None
        return compute_entropy(block.probabilities)

    return [*map(np.asarray, _predict_maps(model, X, options, groups, compute_block_entropy, True))]


def predict_bands(model: InferenceModel, image: Micrograph) -> Bands:
    """Plan `image` now, and return an iterator of (first row, probabilities)."""
    (plan,) = plan_inference(model, [image])
    replace(plan, name=image.name).warn()
    blocks = model.create_predictor().predict_blocks(image, plan, probabilities=True)
    return ((block.top, np.asarray(block.probabilities)) for block in blocks)


def decode_classes(classes: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Convert labels to the values of `classes`, unless those leave no value for "no data"."""
    has_no_data = len(get_legend(mask).names) > len(classes)
    if encode_classes(classes)[0] != classes.tolist():
        return mask if has_no_data else classes.take(np.asarray(mask))
    is_castable = not has_no_data or np.can_cast(mask.dtype, classes.dtype)
    return mask.astype(classes.dtype, copy=False) if is_castable else mask


def stack_maps(maps: list[np.ndarray]) -> Maps:
    """Stack maps of one shape and one pixel size. Others stay a list, and keep their own."""
    if len({(array.shape, getattr(array, "pixel_size", None)) for array in maps}) > 1:
        return maps
    stack = maps[0][None] if len(maps) == 1 else np.stack(maps)  # a mosaic's is too large to copy
    most_labels = max(maps, key=lambda array: len(get_legend(array).names))
    tags = {name: getattr(most_labels, name, None) for name in ("legend", "pixel_size")}
    return tag_array(stack, **tags)


def _predict_maps(
    model: InferenceModel,
    X: Images,
    options: InferenceOptions,
    groups: Groups,
    select_output: Callable[[PredictionBlock], np.ndarray],
    probabilities: bool,
    warn: bool = True,
) -> list[np.ndarray]:
    images = ImageDataset.with_cache(X, options.plane)
    plans = plan_inference(model, images, options, groups)
    for plan in plans if warn else ():
        plan.warn()
    maps = []
    results = model.create_predictor().predict_images(images, plans, probabilities)
    for image, legend, blocks in results:
        values = join_bands(((block.top, select_output(block)) for block in blocks), image.size[0])
        maps.append(tag_array(values, legend=legend, pixel_size=image.pixel_size))
    return maps
