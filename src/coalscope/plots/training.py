"""A segmenter's learning curves."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes

from coalscope._utils.validation import check_choice
from coalscope.plots._axes import get_axes


def training_curves(
    history: Mapping[str, Sequence[float | None]], *, x: str = "step", ax: Axes | None = None
) -> Axes:
    """Plot the training loss and, on a second y axis, the validation IoU.

    Parameters
    ----------
    history : mapping
        A segmenter's ``history_``: lists under "step", "seconds", "loss" and "validation_iou".
        Entries that are None or NaN are skipped.
    x : {"step", "seconds"}
        The horizontal axis.
    ax : Axes, optional
        Where to draw. By default, on a new figure.

    Returns
    -------
    Axes

    Examples
    --------
    >>> ax = training_curves({"step": [1, 2], "loss": [0.9, 0.4], "validation_iou": [None, 0.7]})
    """
    check_choice("x", x, ["step", "seconds"])
    axes = get_axes(ax)
    axes.set_xlabel(x)
    _draw_curve(axes, history[x], history["loss"], "training loss", "tab:blue")
    iou = np.array(history.get("validation_iou", []), dtype=float)
    if np.isfinite(iou).any():
        _draw_curve(axes.twinx(), history[x], iou, "validation mean IoU", "tab:orange")
    return axes


def _draw_curve(ax: Axes, x: object, y: object, name: str, color: str) -> None:
    points = np.array([x, y], dtype=float)
    ax.plot(*points[:, np.isfinite(points[1])], ".-", color=color)
    ax.set_ylabel(name, color=color)
