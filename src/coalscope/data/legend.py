"""The names, groups, colors and roles of the labels in a mask."""

from collections.abc import Iterable, Mapping
from colorsys import hls_to_rgb
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

from coalscope._utils.errors import CoalscopeError
from coalscope.data.roles import ROLES, Role, infer_role

Class = int | str  # a value in the mask, or the name of a class or group
OneOrMore = Class | Iterable[Class]

MAX_CLASSES = 255
_FIRST_SPARE_LABEL = 255  # the first value tried for a label that is no class
_DEFAULT_COLORS = (
    "#1f77b4 #ff7f0e #2ca02c #d62728 #9467bd #8c564b #e377c2 #393b79 #bcbd22 #17becf #ffd92f "
    "#aec7e8 #ffbb78 #98df8a #ff9896 #c5b0d5 #c49c94 #f7b6d2 #dbdb8d #9edae5"
)
_FIRST_HUE = 0.58  # turns; the hue of the first default color
_HUE_STEP = 0.3853  # turns per label; separates consecutive labels, and 0, 85, 170 and 255


@dataclass(frozen=True)
class Legend:
    """The classes of a set of masks, or of a model.

    Parameters
    ----------
    names : dict of int to str
        The name of each label, in display order.
    groups : dict of str to list
        The members of each group: labels, class names or names of other groups.
    colours : dict of int to str
        Explicit colors, as ``"#rrggbb"``. `palette` supplies the others.
    roles : dict of int to str
        Explicit roles: "vitrinite", "liptinite", "inertinite", "mineral", "pore", "excluded",
        "other" or "unlabelled". `get_role` infers the others from the names. An excluded class is
        learnt, but left out of percentages. An unlabelled value is no class: it marks pixels that
        have no annotation or no data.
    drawn_as : dict of int to str
        The color or name that a class has in mask files, where that differs from its name here.

    Examples
    --------
    >>> legend = Legend.of([0, 1, 2], {0: "resin", 1: "pyro", 2: "oxy"}, {"fusinite": [1, "oxy"]})
    >>> legend.labels("fusinite")
    [1, 2]
    >>> legend.get_roles()
    {'resin': 'excluded', 'pyro': 'inertinite', 'oxy': 'inertinite'}
    >>> legend.counted, legend.with_roles({"resin": "other"}).counted
    ([1, 2], [0, 1, 2])
    """

    names: dict[int, str] = field(default_factory=dict)
    groups: dict[str, list[Class]] = field(default_factory=dict)
    colours: dict[int, str] = field(default_factory=dict)
    roles: dict[int, Role] = field(default_factory=dict)
    drawn_as: dict[int, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        all_names = [*self.names.values(), *self.groups]
        if duplicates := {name for name in all_names if all_names.count(name) > 1}:
            raise CoalscopeError(
                f"{min(duplicates)!r} names more than one class or group. "
                "Give each its own name, and join classes in a group."
            )

    @classmethod
    def of(
        cls,
        seen: Iterable[int] = (),
        names: Names | None = None,
        groups: Mapping[str, OneOrMore] | None = None,
    ) -> Legend:
        """Create a legend from the labels `seen` in masks, their `names` and their `groups`.

        A label that has no name is named by its value.
        """
        base = names if isinstance(names, Legend) else cls(dict(sorted((names or {}).items())))
        unnamed = {int(label): str(int(label)) for label in seen if label not in base.names}
        all_names = {int(label): str(name) for label, name in base.names.items()} | unnamed
        if list(base.names) == sorted(base.names):  # no explicit order to preserve
            all_names = dict(sorted(all_names.items()))
        new_groups = {name: _make_list(members) for name, members in (groups or {}).items()}
        return replace(base, names=all_names, groups=base.groups | new_groups)

    @property
    def classes(self) -> list[int]:
        """The labels that are classes: all except the unlabelled."""
        return [label for label in self.names if self.roles.get(label) != "unlabelled"]

    @property
    def counted(self) -> list[int]:
        """The classes in the denominator of percentages: all except the excluded."""
        return [label for label in self.classes if self.get_role(label) != "excluded"]

    @property
    def given_names(self) -> dict[int, str]:
        """The names that are not just the label's value."""
        return {label: name for label, name in self.names.items() if name != str(label)}

    @property
    def palette(self) -> dict[int, str]:
        """Each class's color. The default depends only on the label, so that all plots agree."""
        return {
            label: self.colours.get(label) or _get_default_color(label) for label in self.classes
        }

    def labels(self, wanted: OneOrMore, _parents: tuple[str, ...] = ()) -> list[int]:
        """Return the sorted labels of `wanted`: a label, a class or group name, or a list."""
        labels: set[int] = set()
        for member in _make_list(wanted):
            if member in _parents:
                raise CoalscopeError(f"The group {member!r} contains itself. Remove that member.")
            if member in self.groups:
                labels.update(self.labels(self.groups[str(member)], (*_parents, str(member))))
            else:
                labels.add(self._get_label(member))
        return sorted(labels)

    def get_role(self, label: int) -> Role:
        """Return the role of `label`: explicit, or else inferred from its name or its group's."""
        return self.roles.get(label) or self._infer_role(label)

    def get_roles(self) -> dict[str, Role]:
        """Return the role of each class, by name."""
        return {self.names[label]: self.get_role(label) for label in self.classes}

    def having(self, role: Role) -> list[int]:
        """Return the labels that have `role`.

        An excluded class also keeps the role that its name implies. Explicit pores replace those
        inferred from names.
        """
        explicit = [label for label in self.roles if self.roles[label] == role]
        if role == "unlabelled" or (role == "pore" and explicit):
            return explicit
        inferred = [
            label
            for label in self.names
            if self.roles.get(label) in (None, "excluded") and self._infer_role(label) == role
        ]
        return list(dict.fromkeys(explicit + inferred))

    def marked(self, wanted: OneOrMore, role: Role) -> Legend:
        """Return a copy in which the classes or groups `wanted` have `role`."""
        labels = self.labels(wanted)
        return replace(Legend.of(labels, self), roles=self.roles | dict.fromkeys(labels, role))

    def with_roles(self, roles: Mapping[Any, str]) -> Legend:
        """Return a copy with explicit `roles`, keyed by label, class name or group name."""
        legend = self
        roles_by_name = {str(role): role for role in ROLES}
        for member, role in roles.items():
            if (key := str(role).strip().casefold()) not in roles_by_name:
                raise CoalscopeError(
                    f"The role of {member!r} must be one of {', '.join(ROLES)}, not {role!r}."
                )
            legend = legend.marked(member, roles_by_name[key])
        return legend

    def renamed(
        self, names: Mapping[Any, str], groups: Mapping[str, OneOrMore] | None = None
    ) -> Legend:
        """Return a copy with new `names`, keyed by label or old name, and additional `groups`."""
        new_names = {}
        for key, name in names.items():
            is_value = str(key).isdecimal() and key not in self.names.values()
            new_names[int(key) if is_value else self._get_label(key)] = name
        old_names = {
            label: name
            for label, name in self.given_names.items()
            if new_names.get(label, name) != name
        }
        legend = Legend.of(new_names, self)
        legend = replace(legend, names=legend.names | new_names, drawn_as=old_names | self.drawn_as)
        return Legend.of((), legend, groups)

    def with_spare(self, name: str, role: Role | None = "unlabelled") -> tuple[Legend, int]:
        """Add a label called `name` above the classes (255 if free). Return the legend and it."""
        next_label = max([_FIRST_SPARE_LABEL - 1, *self.names]) + 1
        label = self._index_by_name().get(name, next_label)
        legend = replace(self, names=self.names | {label: name})
        return legend.marked(label, role) if role else legend, label

    def only(self, labels: Iterable[object]) -> Legend:
        """Return a copy restricted to `labels`."""
        selected = set(labels)
        names, *other_tables = (
            {label: value for label, value in getattr(self, table).items() if label in selected}
            for table in ("names", "colours", "roles", "drawn_as")
        )
        return Legend(names, self.groups, *other_tables)

    def joined(self, other: Legend) -> tuple[Legend, dict[int, int]]:
        """Merge `other` into a copy. Return it, and the mapping from the labels of `other` to its.

        Classes are matched by case-insensitive name, then by drawn color, then by value. The
        mapping is injective: two classes never become one.
        """
        names = dict(self.names)
        mapping = self._match_labels(other)
        target_names = self.given_names
        source_names = other.given_names
        unlabelled = other.having("unlabelled")
        for label, name in other.names.items():
            used = [*mapping.values(), *(self.classes if label in unlabelled else ())]
            has_conflict = label in used or (label in source_names and label in target_names)
            if label not in mapping and has_conflict:
                candidates = count(_FIRST_SPARE_LABEL if label in unlabelled else 0)
                mapping[label] = next(
                    value for value in candidates if value not in names and value not in other.names
                )
            target = mapping.setdefault(label, label)
            has_better_name = label in source_names and (
                target not in target_names or target_names[target] == other.drawn_as.get(label)
            )
            if target not in names or has_better_name:
                names[target] = str(target) if name in names.values() else name
        merged_tables = [
            {mapping[label]: value for label, value in getattr(other, table).items()}
            | getattr(self, table)
            for table in ("colours", "roles", "drawn_as")
        ]
        return Legend(names, other.groups | self.groups, *merged_tables), mapping

    def _infer_role(self, label: int) -> Role:
        """Return the role implied by the class's name, or else by the nearest group holding it."""
        names = [self.names.get(label, str(label))]
        aliases = {label, str(label), self.drawn_as.get(label)}
        for name in names:  # breadth-first: `names` grows by the groups that contain `name`
            if (role := infer_role(name)) != "other":
                return role
            names += [
                group
                for group, members in self.groups.items()
                if group not in names and not aliases.union([name]).isdisjoint(members)
            ]
        return "other"

    def _match_labels(self, other: Legend) -> dict[int, int]:
        """Match the labels of `other` one to one, greedily from the most reliable criterion."""
        by_name = self._index_by_name()
        by_folded_name = {name.casefold(): label for label, name in self.names.items()}
        source_names = other.given_names
        pairs = [(label, by_name.get(name)) for label, name in source_names.items()]
        renamed_colors = {self.drawn_as.get(label) for label in self.given_names}
        for label, color in other.drawn_as.items():
            # A color that both legends have named differently is two classes.
            if label not in source_names or color not in renamed_colors:
                pairs.append((label, by_name.get(color)))
        for label, name in other.names.items():
            pairs.append((label, by_folded_name.get(name.casefold())))
        for label in other.names.keys() - {*source_names, *self.names}:
            pairs.append((label, by_name.get(_format_gray(label))))
        mapping: dict[int, int] = {}
        for label, match in pairs:
            if match is not None and match not in mapping.values():
                mapping.setdefault(label, match)
        return mapping

    def _index_by_name(self) -> dict[str, int]:
        """Return the label of each name and color. An unnamed label is also its gray level."""
        grays = {label: _format_gray(label) for label in self.names.keys() - self.given_names}
        tables = (grays, self.drawn_as, self.names)
        return {name: label for table in tables for label, name in table.items()}

    def _get_label(self, member: Class) -> int:
        if not isinstance(member, str):
            return int(member)  # not checked, since a field need not contain every class
        by_text = {str(label): label for label in self.names} | self._index_by_name()
        if member not in by_text:
            available = ", ".join([*self.names.values(), *self.groups])
            raise CoalscopeError(f"No class or group is called {member!r}. There are: {available}.")
        return by_text[member]


Names = Mapping[int, str] | Legend


def _get_default_color(label: int) -> str:
    if 0 <= label < len(colors := _DEFAULT_COLORS.split()):
        return colors[label]
    rgb = hls_to_rgb(_FIRST_HUE + _HUE_STEP * label, 0.35 + 0.1 * (label % 3), 0.7)
    return "#" + bytes(round(255 * channel) for channel in rgb).hex()


def _format_gray(label: int) -> str:
    return "#" + f"{label:02x}" * 3


def _make_list(members: OneOrMore) -> list[Class]:
    is_single = isinstance(members, str) or not isinstance(members, Iterable)
    return [members] if is_single else list(members)  # type: ignore[list-item, arg-type]
