"""Masks over their images, and the errors of a prediction."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.patches import Patch
from numpy.typing import ArrayLike

from coalscope._utils.errors import CoalscopeError
from coalscope._utils.validation import check_image
from coalscope.data.legend import MAX_CLASSES, Legend
from coalscope.data.tagged import get_legend, remap_labels
from coalscope.plots._axes import add_side_legend, escape_text, get_axes, get_class_colors

_MAX_DISPLAY_SIZE = 2048  # pixels along a side; larger arrays are subsampled
_MIN_COLOR_SCALE = 5.0  # percent at the darkest color, so that slight confusion stays pale


def overlay(
    image: ArrayLike,
    mask: ArrayLike,
    *,
    names: Mapping[Any, str] | Legend | None = None,
    classes: ArrayLike | None = None,
    ignore_label: Any = None,
    alpha: float = 0.4,
    legend: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """Tint an image with the colour of each pixel's class.

    Parameters
    ----------
    image : array of shape (H, W) or (H, W, C)
        Of any bit depth. It is stretched to its own range for display.
    mask : array of shape (H, W)
        Labels of any values. The masked pixels of a masked array stay clear.
    names : mapping or Legend, optional
        The name of each label. By default, the mask's own legend. Colours are those of
        `Legend.palette`, so a class has the same one in every plot. Unlabelled pixels, and those
        where the image holds no data, stay clear.
    classes : array-like, optional
        The labels to show, such as a model's ``classes_``. Others stay clear. By default, those
        in `mask`. Labels that are text and in no legend are coloured in this order.
    ignore_label : optional
        A label to leave clear.
    alpha : float, default=0.4
        Opacity of the tint.
    legend : bool, default=True
        Whether to list the classes beside the image.
    ax : Axes, optional
        Where to draw. By default, on a new figure.

    Returns
    -------
    Axes

    Examples
    --------
    >>> ax = overlay(np.eye(8), np.eye(8, dtype=int), names={0: "pore", 1: "wall"})
    """
    image, mask = np.asanyarray(image), np.asanyarray(mask)
    _check_same_size(image.shape[:2], mask.shape, "image", "mask")
    mask_legend = names if isinstance(names, Legend) else get_legend(mask)
    rgb = _convert_to_rgb(check_image(_subsample_array(image)))
    labels = _subsample_array(mask)
    if (has_data := getattr(image, "has_data", None)) is not None:
        labels = np.ma.masked_where(~_subsample_array(has_data), labels)
    classes = np.unique(np.ma.compressed(labels)) if classes is None else np.asarray(classes)
    if len(classes) > MAX_CLASSES + 1:
        raise CoalscopeError(
            f"The mask has {len(classes)} values; at most {MAX_CLASSES} are drawn. Pass labels."
        )
    colors = get_class_colors(classes.tolist(), mask_legend)
    colors.pop(ignore_label, None)
    for label, color in colors.items():
        inside = np.ma.filled(labels == label, False)
        rgb[inside] = (1 - alpha) * rgb[inside] + alpha * np.array(to_rgb(color))
    titles: dict[Any, str] = {**mask_legend.names, **(names if isinstance(names, Mapping) else {})}
    legend_entries = [(titles.get(label, label), color) for label, color in colors.items()]
    return _draw_image(rgb, mask.shape, legend_entries if legend else [], ax)


def confusion_matrix(table: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Plot the percentage of the area in each pair of checked and predicted class.

    Agreement is gray and confusion is red, each on its own scale, so that small errors show. Each
    row's label gives its recall, and each column's its precision.

    Parameters
    ----------
    table : DataFrame
        From `coalscope.measure.confusion_matrix`.
    ax : Axes, optional
        Where to draw. By default, on a new figure.

    Returns
    -------
    Axes

    Examples
    --------
    >>> classes = ["pore", "wall"]
    >>> ax = confusion_matrix(pd.DataFrame([[40, 3], [2, 55]], classes, classes))
    """
    axes = get_axes(ax)
    percents = table.to_numpy(float)
    is_correct = table.index.to_numpy()[:, None] == table.columns.to_numpy()
    colors = np.ones((*percents.shape, 4))
    for selection, colormap in (is_correct, "Greys"), (~is_correct, "Reds"):
        scale = max(percents[selection].max(initial=0), _MIN_COLOR_SCALE)
        selection = selection & (percents > 0)
        colors[selection] = colormaps[colormap](0.05 + 0.45 * percents[selection] / scale)
    axes.imshow(colors)
    for row, column in np.argwhere(percents > 0):
        axes.text(column, row, f"{percents[row, column]:.1f}", ha="center", va="center")
    hits = percents * is_correct
    is_class = is_correct.any(axis=1)  # "cannot tell" is neither right nor wrong
    recalls = map(
        _format_class_score, table.index, hits.sum(1), percents.sum(1) * is_class, strict=True
    )
    precisions = map(
        _format_class_score, table.columns, hits.sum(0), percents[is_class].sum(0), strict=True
    )
    axes.set_yticks(range(len(table)), list(recalls))
    axes.set_xticks(range(table.shape[1]), list(precisions), rotation=30, ha="right")
    axes.set(title="% of the area", xlabel="predicted (precision)", ylabel="checked (recall)")
    return axes


def _format_class_score(name: object, hits: float, total: float) -> str:
    return escape_text(name) + (f" ({hits / total:.0%})" if total else "")


def error_map(
    true: ArrayLike,
    predicted: ArrayLike,
    *,
    label: Any = None,
    ignore_label: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Show where a predicted mask differs from the true one.

    Parameters
    ----------
    true, predicted : arrays of shape (H, W)
        Where both have a legend, classes are matched by name.
    label : optional
        One class whose found, missed and falsely found pixels are told apart. By default, every
        pixel is either right or wrong.
    ignore_label : optional
        The true value of pixels that are not labelled.
    ax : Axes, optional
        Where to draw. By default, on a new figure.

    Returns
    -------
    Axes

    Examples
    --------
    >>> ax = error_map([[0, 1], [1, 1]], [[0, 0], [1, 1]], label=1)
    """
    true, predicted = np.asanyarray(true), np.asanyarray(predicted)
    _check_same_size(true.shape, predicted.shape, "true mask", "predicted mask")
    legend, mapping = get_legend(true).joined(get_legend(predicted))
    pair = _subsample_array(true), remap_labels(_subsample_array(predicted), mapping, legend)
    regions = _get_error_regions(
        *pair, {name: value for value, name in legend.names.items()}.get(label, label)
    )
    unlabelled = legend.having("unlabelled")
    if unlabelled or ignore_label is not None:
        regions["not labelled", "0.45"] = np.isin(pair, unlabelled).any(0) | (
            pair[0] == ignore_label
        )
    rgb = np.ones((*pair[0].shape, 3))
    for (_, color), inside in regions.items():
        rgb[inside] = to_rgb(color)
    return _draw_image(rgb, true.shape, list(regions), ax)


def _get_error_regions(
    true: np.ndarray, predicted: np.ndarray, label: Any
) -> dict[tuple[str, str], np.ndarray]:
    if label is None:
        return {("right", "0.85"): true == predicted, ("wrong", "tab:red"): true != predicted}
    true, predicted = true == label, predicted == label
    return {
        ("found", "0.85"): true & predicted,
        ("missed", "tab:blue"): true & ~predicted,
        ("falsely found", "tab:red"): ~true & predicted,
    }


def _check_same_size(first: tuple, second: tuple, first_name: str, second_name: str) -> None:
    if first != second or len(second) != 2:
        raise CoalscopeError(
            f"The {first_name} is {first} and the {second_name} is {second}; "
            "both must be of one size, (H, W)."
        )


def _subsample_array(array: np.ndarray) -> np.ndarray:
    step = -(-max(array.shape[:2]) // _MAX_DISPLAY_SIZE)
    return array[::step, ::step]


def _convert_to_rgb(image: np.ndarray) -> np.ndarray:
    if image.ndim == 3 and image.shape[2] in (3, 4):
        rgb = image[..., :3].astype(np.float32)
    else:
        rgb = np.atleast_3d(image).mean(axis=2, keepdims=True, dtype=np.float32).repeat(3, axis=2)
    return (rgb - rgb.min()) / (np.ptp(rgb) or 1)


def _draw_image(
    rgb: np.ndarray, shape: tuple, legend_entries: list[tuple[Any, Any]], ax: Axes | None
) -> Axes:
    axes = get_axes(ax)
    axes.imshow(rgb.clip(0, 1), extent=(-0.5, shape[1] - 0.5, shape[0] - 0.5, -0.5))
    axes.set(xticks=[], yticks=[])
    if legend_entries:
        add_side_legend(
            axes,
            [Patch(color=color) for _, color in legend_entries],
            (name for name, _ in legend_entries),
        )
    return axes
