"""Encoding a user's masks as indices into a model's classes."""

from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from typing import Any

import numpy as np
from jaxtyping import Int16
from numpy.typing import ArrayLike

from coalscope import io
from coalscope._utils.atomic_write import FilePath
from coalscope._utils.errors import CoalscopeError
from coalscope.data import Legend, tag_array
from coalscope.data.counting import get_ignored_values
from coalscope.data.labels import encode_classes
from coalscope.data.legend import MAX_CLASSES
from coalscope.data.roles import Role
from coalscope.data.tagged import find_unique_labels, get_legend, map_labels
from coalscope.io.dataset import ImageDataset

type Masks = Iterable[ArrayLike | FilePath]

UNLABELED = -1


class MaskEncoder:
    """Validated masks, whose classes are matched to a model's by name where both have names.

    Attributes
    ----------
    classes : ndarray
        The model's classes and any new ones, sorted.
    legend : Legend
        It retains the name or color of `ignore_label`, which other masks may number differently.
    masks : sequence of arrays
        The masks, in their own values.
    """

    def __init__(
        self,
        y: Masks,
        images: ImageDataset,
        ignore_label: object,
        classes: np.ndarray | None = None,
        legend: Legend | None = None,
    ) -> None:
        self.legend = legend.only([*legend.classes, ignore_label]) if legend else Legend()
        self.masks = _load_masks(y, images, self.legend, ignore_label)
        self._mappings: list[dict[object, object]] = []  # for each mask, from its value to a class
        dtypes = [] if classes is None else [classes.dtype]
        values = set() if classes is None else set(classes.tolist())
        for index, mask in enumerate(self.masks):
            self._mappings.append(self._match_classes(mask, ignore_label, images.get_name(index)))
            values.update(self._mappings[-1].values())
            dtypes.append(mask.dtype)
            if len(values) > MAX_CLASSES:
                raise CoalscopeError(
                    f"With that of {images.get_name(index)}, the masks hold {len(values)} "
                    f"values, and the limit is {MAX_CLASSES} classes. Check that it is not an "
                    "image, resized with interpolation, or numbered object by object."
                )
        dtype = np.result_type(*dtypes)
        self.classes = np.array(sorted(values))
        if (self.classes.astype(dtype) == self.classes).all():
            self.classes = self.classes.astype(dtype)
        labels, default_legend = encode_classes(self.classes)
        if labels == self.classes.tolist():
            retained = [*labels, *self.legend.having("unlabelled")]
            self.legend = Legend.of(labels, self.legend.only(retained))
        elif len(labels) != len(self.legend.names):  # text or fractions, numbered by index
            self.legend = default_legend

    def encode(self, index: int, mask: np.ndarray) -> Int16[np.ndarray, "H W"]:
        """Return the index into `classes` of each pixel of ``masks[index]``, or of a part of it."""
        classes = self.classes.tolist()
        indices = {value: classes.index(label) for value, label in self._mappings[index].items()}
        return _map_to_indices(mask, indices)

    def align_predictions(
        self, predicted_masks: Sequence[np.ndarray], model_classes: np.ndarray
    ) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Return the true masks and `predicted_masks`, both as indices into `classes`."""
        true_classes = {label for mapping in self._mappings for label in mapping.values()}
        if self.legend.given_names and true_classes.isdisjoint(model_classes.tolist()):
            raise CoalscopeError(
                f"The masks and the model have no class in common: {self.legend.names}. Read the "
                "masks with names={label or colour: the model's name for it}."
            )
        labels, _ = encode_classes(model_classes)
        indices = dict(zip(labels, self.classes.searchsorted(model_classes), strict=True))
        predictions = [_map_to_indices(mask, indices) for mask in predicted_masks]
        truths = []
        for index, (mask, prediction) in enumerate(zip(self.masks, predictions, strict=True)):
            check_mask_size(mask, prediction.shape, f"image {index}")
            truths.append(np.where(prediction == UNLABELED, UNLABELED, self.encode(index, mask)))
        legend = self._create_index_legend()
        return (
            [tag_array(mask, legend=legend) for mask in truths],
            [tag_array(mask, legend=legend) for mask in predictions],
        )

    def _create_index_legend(self) -> Legend:
        names = {UNLABELED: "(unlabelled)"}
        roles: dict[int, Role] = {UNLABELED: "unlabelled"}
        for index, label in enumerate(encode_classes(self.classes)[0]):
            names[index] = self.legend.names[label]
            roles[index] = self.legend.get_role(label)
        return Legend(names, roles=roles)

    def _match_classes(
        self, mask: np.ndarray, ignore_label: object, name: str
    ) -> dict[object, object]:
        values = find_unique_labels(mask)
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            raise CoalscopeError(
                f"The mask of {name} contains NaN or infinity. Give those pixels a value, and "
                "pass it as ignore_label."
            )
        legend = get_legend(mask)
        ignored = get_ignored_values(legend, self.legend, ignore_label)
        blank = (legend.given_names.keys() & ignored & {ignore_label}) - {*self.legend.names}
        legend = legend.only(legend.names.keys() - ignored | blank).marked(blank, "unlabelled")
        self.legend, mapping = self.legend.joined(legend)
        return {
            value: mapping.get(value, value) for value in values.tolist() if value not in ignored
        }


def check_mask_size(mask: np.ndarray, size: tuple[int, ...], name: str) -> None:
    """Raise an error unless `mask` has the `size` of the image called `name`."""
    if mask.shape != size:
        raise CoalscopeError(f"The mask of {name} measures {mask.shape}, but the image {size}.")


def _map_to_indices(mask: np.ndarray, indices: Mapping[Any, int]) -> np.ndarray:
    return map_labels(mask, indices, default=UNLABELED, dtype=np.int16)


def _load_masks(
    y: Masks, images: ImageDataset, legend: Legend | None, ignore_label: object
) -> Sequence[np.ndarray]:
    if y is None or isinstance(y, str | PathLike) or getattr(y, "ndim", 0) == 2:
        raise CoalscopeError("y must be a collection of masks, one for each image, such as [mask].")
    masks = y if isinstance(y, io.MaskSet) else list(y)
    if len(masks) != len(images):
        raise CoalscopeError(f"X holds {len(images)} images but {len(masks)} masks are in y.")
    if isinstance(masks, io.MaskSet):
        return masks
    paths = {index: item for index, item in enumerate(masks) if isinstance(item, str | PathLike)}
    if paths:
        items = [images.items[index] for index in paths]
        files = io.MaskSet(
            paths.values(),
            like=legend,
            shapes=[images.get_header(index).size for index in paths],
            images=[item if isinstance(item, str | PathLike) else None for item in items],
            strokes=False if ignore_label == 0 else None,  # the caller has identified the blank
            plane=images.plane,
        )
        if len(files) == len(masks):
            return files
        for index, mask in zip(paths, files, strict=True):
            masks[index] = mask
    return [_convert_to_2d(mask, images.get_name(index)) for index, mask in enumerate(masks)]


def _convert_to_2d(mask: object, name: str) -> np.ndarray:
    array = np.asanyarray(mask)
    if array.ndim < 2 or array.shape[2:] not in [(), (1,)]:
        raise CoalscopeError(
            f"The mask of {name} must have shape (H, W), not {array.shape}. For masks drawn in "
            "colours, pass their paths, or read them with coalscope.io.read_masks."
        )
    return array.reshape(array.shape[:2])
