"""Helpers that all plots share: new axes, class colors and legends of plain text."""

from collections.abc import Iterable, Sequence
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes

from coalscope.data import Legend


def get_axes(ax: Axes | None, projection: str | None = None) -> Any:
    """Return `ax`, or the axes of a new figure if it is None."""
    if ax is not None:
        return ax
    from matplotlib import pyplot  # here, so that callers with their own Figure start no backend

    return pyplot.figure(layout="constrained").add_subplot(projection=projection)


def get_class_colors(classes: Sequence[Any], legend: Legend) -> dict[Any, str]:
    """Return the legend's color for each class. Unknown text and non-integers go by index."""
    by_name = {name: label for label, name in legend.names.items()}
    labels = {value: by_name.get(value, index) for index, value in enumerate(classes)}
    if all(not isinstance(value, str) and value % 1 == 0 for value in classes):
        labels = {value: int(value) for value in classes}
    palette = Legend.of(labels.values(), legend).palette
    return {value: palette[label] for value, label in labels.items() if label in palette}


def escape_text(name: object) -> str:
    """Escape `name` so that matplotlib does not parse it as mathtext."""
    return str(name).replace("$", r"\$")


def add_side_legend(ax: Axes, handles: Sequence[Artist], names: Iterable[object]) -> None:
    labels = [escape_text(name) for name in names]
    ax.legend(handles, labels, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
