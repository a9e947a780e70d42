"""Editing the legend of the classes that a user paints."""

import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import count
from unicodedata import normalize

from coalscope._utils.errors import CoalscopeError
from coalscope.data import Legend
from coalscope.data.labels import NO_DATA
from coalscope.data.legend import MAX_CLASSES
from coalscope.data.selection import COMMAS
from coalscope.io.annotations import UNLABELLED

CLASS_LISTS = {
    "coal": ("vitrinite", "liptinite", "inertinite", "mineral", "resin"),
    "coke": ("pore", "isotropic", "mosaic", "fibrous", "inert"),
}


def parse_class_names(text: str) -> list[str]:
    """Parse a key of `CLASS_LISTS`, or class names that are separated by commas.

    Examples
    --------
    >>> parse_class_names("pore, wall"), parse_class_names("Coal")[0]
    (['pore', 'wall'], 'vitrinite')
    """
    names = CLASS_LISTS.get(_get_name_key(text)) or re.split(f"[;{COMMAS}]", text)
    return [name for name in map(_normalize_spacing, names) if name]


def find_class_name(name: str, known_names: Iterable[str]) -> str | None:
    """Return the one of `known_names` that equals `name`, ignoring case and spacing."""
    key = _get_name_key(name)
    return next((match for match in known_names if _get_name_key(match) == key), None)


def append_classes(legend: Legend, names: Iterable[str]) -> Legend:
    """Return `legend` with those of `names` that it lacks, after its own classes."""
    for name in names:
        if find_class_name(name, legend.names.values()) is None:
            label = next(label for label in count(1) if label not in legend.names)
            legend = replace(legend, names=legend.names | {label: _check_class_name(name)})
    return freeze_colors(legend)


def merge_legend(legend: Legend, source: Legend) -> tuple[Legend, dict[int, int]]:
    """Add the classes of `source`. Return the result, and the class number of each source label."""
    source = source.only(source.classes)
    respelled_names = {
        label: match
        for label, name in source.given_names.items()
        if (match := find_class_name(name, legend.names.values()))
    }
    merged, mapping = legend.joined(replace(source, names=source.names | respelled_names))
    class_numbers = {old: merged.classes.index(new) + 1 for old, new in mapping.items()}
    return freeze_colors(merged), class_numbers


def update_legend_class(legend: Legend, label: int, name: str, is_counted: bool) -> Legend:
    """Rename `label`, and set whether it counts in the percentages.

    A class that is only renamed takes the role of its new name, so one renamed to "resin" is
    excluded. A role is stored only where it differs from the one that the name implies.
    """
    name = _check_class_name(name)
    if find_class_name(name, (text for other, text in legend.names.items() if other != label)):
        raise CoalscopeError(f"There is a class called {name} already. Choose another name.")
    is_toggled = is_counted != (label in legend.counted)
    if name == legend.names[label] and not is_toggled:
        return legend
    roles = {other: role for other, role in legend.roles.items() if other != label}
    by_name = replace(legend, names=legend.names | {label: name}, roles=roles)
    was_overridden = legend.counted != replace(legend, roles=roles).counted
    if (is_toggled or was_overridden) and is_counted != (label in by_name.counted):
        return by_name.marked(label, "other" if is_counted else "excluded")
    return by_name


def freeze_colors(legend: Legend) -> Legend:
    """Store each class's color, so that the window, the labels and the report agree."""
    if len(legend.classes) >= MAX_CLASSES:
        raise CoalscopeError(
            f"There are {len(legend.classes)} classes, but the limit is {MAX_CLASSES - 1}."
        )
    return replace(legend, colours=legend.palette)


def _normalize_spacing(name: str) -> str:
    return " ".join(normalize("NFC", name).split())


def _get_name_key(name: str) -> str:
    return _normalize_spacing(normalize("NFKC", name)).casefold()


def _check_class_name(name: str) -> str:
    if _get_name_key(name) in ("", UNLABELLED, NO_DATA):
        raise CoalscopeError(f"A class cannot be called {name!r}. Choose another name.")
    return _normalize_spacing(name)
