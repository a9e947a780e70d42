"""Applying a report's settings to the legend of its masks."""

from dataclasses import replace

from PIL.ImageColor import getrgb

from coalscope._utils.errors import CoalscopeError
from coalscope.data.legend import Class, Legend
from coalscope.data.roles import Role
from coalscope.data.selection import list_class_names, normalize_name, parse_class_list
from coalscope.report.settings import Settings

_MACERAL_ORDER: tuple[Role, ...] = ("vitrinite", "liptinite", "inertinite")


def configure_legend(legend: Legend, settings: Settings) -> tuple[Legend, list[int]]:
    """Apply the names, groups, roles and style of `settings`. Return the pore labels too."""
    legend = legend.renamed(settings.names)
    class_names = [*list_class_names(legend), *settings.groups]
    groups = {
        name: parse_class_list(members, class_names) for name, members in settings.groups.items()
    }
    legend = legend.renamed({}, groups)
    for name, role in settings.roles.items():
        legend = legend.with_roles(dict.fromkeys(_match_labels(legend, name), role))
    legend = replace(
        legend, names=_sort_classes(legend, settings), colours=_resolve_colors(legend, settings)
    )
    pore_labels = legend.labels(parse_class_list(settings.pore, class_names))
    excluded = parse_class_list(settings.exclude, class_names)
    return legend.marked(excluded, "excluded"), pore_labels or legend.having("pore")


def _match_labels(legend: Legend, name: Class) -> list[int]:
    """Return the labels of `name`, in any case, or none. "Vitrinite" covers "Vitrinite: Fused"."""
    key = normalize_name(str(name))
    candidates = [*list_class_names(legend), *map(str, legend.names)]
    return legend.labels(
        candidate
        for candidate in candidates
        if key in (normalize_name(candidate), normalize_name(candidate).split(":")[0])
    )


def _sort_classes(legend: Legend, settings: Settings) -> dict[int, str]:
    if order := parse_class_list(settings.order, list_class_names(legend)):
        leading = [label for name in order for label in _match_labels(legend, name)]
    elif list(legend.names) == sorted(legend.names):  # the masks specify no order
        leading = [label for role in _MACERAL_ORDER for label in legend.having(role)]
    else:
        leading = []
    return {label: legend.names[label] for label in leading if label in legend.names} | legend.names


def _resolve_colors(legend: Legend, settings: Settings) -> dict[int, str]:
    """Return each class's color as "#rrggbb", the only form that is safe in a style attribute."""
    colors = dict(legend.palette)
    for name, color in settings.colours.items():
        colors |= dict.fromkeys(_match_labels(legend, name), _parse_color(color, name))
    return {label: _parse_color(color, legend.names[label]) for label, color in colors.items()}


def _parse_color(color: str, name: Class) -> str:
    try:
        return f"#{bytes(getrgb(str(color))[:3]).hex()}"
    except ValueError:
        raise CoalscopeError(
            f'{name} needs a colour like "#1f77b4" or "teal", not {color!r}.'
        ) from None
