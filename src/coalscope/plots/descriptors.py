"""The class separation of texture descriptors, and their stability under degradations."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from coalscope._utils.errors import CoalscopeError
from coalscope.data import Legend
from coalscope.plots._axes import add_side_legend, escape_text, get_axes, get_class_colors

_PAPER_NAMES = (r"$\alpha_{\min}$", r"$\alpha_{\max}$", r"$f_{\max}$")


def descriptor_scatter(
    features: ArrayLike, y: ArrayLike, *, names: Sequence[str] | None = None, ax: Any = None
) -> Axes:
    """Plot each image as a point in the space of three descriptors, coloured by class.

    Parameters
    ----------
    features : array-like of shape (n_images, 3)
        The descriptors of each image.
    y : array-like of shape (n_images,)
        The class of each image.
    names : three str, optional
        By default a DataFrame's columns, or else alpha_min, alpha_max and f_max.
    ax : Axes with ``projection="3d"``, optional
        Where to draw. By default, on a new figure.

    Returns
    -------
    Axes

    Examples
    --------
    >>> ax = descriptor_scatter(np.eye(3), ["fusinite", "fusinite", "macrinite"])
    """
    points = np.asarray(features)
    y = np.asarray(y)
    if points.shape != (len(y), 3):
        raise CoalscopeError(f"features must have shape ({len(y)}, 3), not {points.shape}.")
    axes = get_axes(ax, projection="3d")
    if axes.name != "3d":
        raise CoalscopeError('ax must be three-dimensional: figure.add_subplot(projection="3d").')
    classes = np.unique(y).tolist()
    styles = zip(classes, get_class_colors(classes, Legend()).values(), cycle("os^vDP*X"))
    markers = [
        axes.scatter(*points[y == label].T, color=color, marker=marker, s=14)
        for label, color, marker in styles
    ]
    names = getattr(features, "columns", None) if names is None else names
    xlabel, ylabel, zlabel = _PAPER_NAMES if names is None else map(escape_text, names)
    axes.set(xlabel=xlabel, ylabel=ylabel, zlabel=zlabel)
    axes.set_box_aspect(None, zoom=0.85)  # room for the labels
    axes.locator_params(nbins=5)
    axes.set_anchor("W")  # or the square axes drift right, and push the legend off the figure
    add_side_legend(axes, markers, classes)
    return axes


def stability_bars(errors: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Plot each feature's relative error under each degradation, in percent.

    The axis is logarithmic above 1%. An infinite error is marked with a sign in place of a bar.

    Parameters
    ----------
    errors : pandas.DataFrame
        From `coalscope.texture.robustness.feature_stability`: a row a feature, a column a
        degradation. Join several with ``pandas.concat`` to compare transformers.
    ax : Axes, optional
        Where to draw. By default, on a new figure.

    Returns
    -------
    Axes

    Examples
    --------
    >>> ax = stability_bars(pd.DataFrame({"noise": [0.01, 0.2]}, ["alpha_min", "contrast"]))
    """
    axes = get_axes(ax)
    positions = np.arange(len(errors))
    width = 0.8 / errors.shape[1]
    bars = []
    for i, percent in enumerate(100 * errors.to_numpy().T):
        heights = np.nan_to_num(percent, posinf=0)
        bars.append(axes.bar(positions - 0.4 + i * width, heights, width, align="edge"))
        axes.bar_label(bars[-1], ["∞" if np.isinf(value) else "" for value in percent])
    axes.set_yscale("symlog", linthresh=1)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set_xticks(
        positions, [escape_text(name) for name in errors.index], rotation=30, ha="right"
    )
    axes.set_ylabel("relative error (%)")
    add_side_legend(axes, bars, errors.columns)
    return axes
