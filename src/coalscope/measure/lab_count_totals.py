"""Separating the classes of a point count from its totals, subtotals and sub-macerals."""

import re
from collections.abc import Iterable
from itertools import accumulate, takewhile
from typing import NamedTuple
from unicodedata import normalize

from coalscope._utils.errors import CoalscopeError
from coalscope.data.legend import MAX_CLASSES
from coalscope.data.roles import infer_role

_TOTAL_WORDS = re.compile(
    r"\b((grand|sub)[ -]?)?totals?\b|\bsum( of)?\b|^all$|^[\u03c3\u2211]$|[合小总]计", re.IGNORECASE
)
_GROUP_NAMES = re.compile(
    r"(vitrinite|huminite|liptinite|exinite|inertinite|mineral)s?( group| matter)?|..组"
)
_ZERO_SPELLINGS = ("-", "\u2013", "\u2014", "nil")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}([ ,.'\u2019]\d{3})+")
_NUMBER = re.compile(r"\+?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d{1,2})?")
_SUM_TOLERANCE = 2.0  # percentage points by which rounded percentages may miss 100
_SUBTOTAL_TOLERANCE = 0.25  # the same for a subtotal; 1 if the percentages are whole numbers


class Entry(NamedTuple):
    """One amount in a point count, as text."""

    line: int
    name: str
    text: str


class _Amount(NamedTuple):
    line: int
    name: str
    value: float


def make_key(text: str) -> str:
    """Return the form in which names are compared, whatever their case and spacing."""
    return " ".join(normalize("NFKC", text).replace("_", " ").casefold().split()).rstrip(".")


def parse_number(cell: str, is_whole: bool = False) -> float | None:
    """Parse a non-negative number, or return None. If it `is_whole`, "1.200" is 1200."""
    text = make_key(cell).removesuffix("%").strip()
    if text in _ZERO_SPELLINGS:
        return 0.0
    if is_whole and _THOUSANDS.fullmatch(text):
        text = re.sub(r"\D", "", text)
    return float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None


def select_classes(entries: list[Entry], unit: str) -> tuple[dict[str, float], bool]:
    """Return one specimen's disjoint classes with their amounts, and whether those are points.

    `unit` is "points", "percent", or "" to infer it from the amounts.
    """
    if len(entries) > MAX_CLASSES:
        raise CoalscopeError(f"a specimen has over {MAX_CLASSES} rows. List each class once.")
    if not unit:
        values = [parse_number(entry.text) or 0 for entry in entries]
        has_fractions = any(value % 1 for value in values)
        if has_fractions or any("%" in entry.text for entry in entries):
            return select_classes(entries, "percent")
        amounts, _ = select_classes(entries, "points")
        return amounts, abs(sum(amounts.values()) - 100) > _SUM_TOLERANCE
    rows = [_parse_entry(entry, unit) for entry in entries]
    if unit == "percent" and max(row.value for row in rows) <= 1:  # as a workbook stores them
        rows = [row._replace(value=100 * row.value) for row in rows]
    is_rounded = all(row.value % 1 == 0 for row in rows)
    tolerance = 0.0 if unit == "points" else 1.0 if is_rounded else _SUBTOTAL_TOLERANCE
    totals = [row for row in rows if _is_total(row.name)]
    classes = [_remove_total_words(row) for row in rows if not _is_total(row.name)]
    stated = max((row.value for row in totals), default=0) if unit == "points" else 100
    classes = _drop_members(classes, stated, tolerance)
    _check_totals(classes, totals, rows, unit, tolerance)
    blank_lines = [entry.line for entry in entries if not entry.text and not _is_total(entry.name)]
    if blank_lines and not stated:
        raise CoalscopeError(f"line {blank_lines[0]} has no points. Write 0, or add a total.")
    amounts, keys = {}, set()
    for row in classes:
        if make_key(row.name) in keys:
            raise CoalscopeError(f"line {row.line} counts {row.name} a second time.")
        keys.add(make_key(row.name))
        amounts[row.name] = row.value
    return amounts, unit == "points"


def _parse_entry(entry: Entry, unit: str) -> _Amount:
    value = parse_number(entry.text or "0", is_whole=unit == "points")
    if value is None or (unit == "points" and (value % 1 or "%" in entry.text)):
        required = "a whole number" if unit == "points" else "a number"
        raise CoalscopeError(
            f"line {entry.line} has {entry.text!r} as its {unit}. It must be {required}, from 0."
        )
    return _Amount(entry.line, entry.name, value)


def _is_total(name: str) -> bool:
    """Return whether `name` is that of a sum. "Total vitrinite" is a class or group instead."""
    remainder = _TOTAL_WORDS.sub("", name).strip(" ,:-")
    return not name or (remainder != name.strip(" ,:-") and infer_role(remainder) == "other")


def _remove_total_words(row: _Amount) -> _Amount:
    name, replacement_count = _TOTAL_WORDS.subn("", row.name)
    return row._replace(name=name.strip(" ,:-()")) if replacement_count else row


def _drop_members(classes: list[_Amount], stated: float, tolerance: float) -> list[_Amount]:
    """Drop the rows that are parts of a group which has a row of its own."""

    def is_stated_total(selection: Iterable[_Amount]) -> bool:
        slack = _SUM_TOLERANCE * bool(tolerance)
        return stated > 0 and abs(sum(row.value for row in selection) - stated) <= slack

    remaining = list(classes)
    # Subgroups go first, since a group is the sum of its subgroups alone.
    for group in sorted(classes, key=lambda row: (row.value, _is_group(row.name))):
        members = _find_members(remaining, group, tolerance)
        if not is_stated_total(classes):
            remaining = [row for row in remaining if row not in members]
        elif len(members) > 1 and all(infer_role(row.name) != "other" for row in members):
            raise CoalscopeError(
                f"line {group.line} gives {group.name} as the sum of "
                f"{', '.join(row.name for row in members)}, but the total counts both. "
                "Correct the total, or list either the group or its members."
            )
    for group in [row for row in remaining if _is_group(row.name)]:
        role = infer_role(group.name)
        members = [row for row in remaining if row != group and infer_role(row.name) == role]
        members = [row for row in members if make_key(row.name) != make_key(group.name)]
        if members and not group.value:  # a heading above its members
            remaining.remove(group)
        elif members and not is_stated_total(remaining) and role != "mineral":
            raise CoalscopeError(
                f"line {group.line} gives {group.name} as {group.value:g}, which is not the sum of "
                f"{', '.join(row.name for row in members)}. List either the group or its members, "
                "or add a total if they are separate classes."
            )
    return remaining


def _find_members(rows: list[_Amount], group: _Amount, tolerance: float) -> list[_Amount]:
    """Return the adjacent rows whose names and sum make them the members of `group`."""
    if group not in rows:
        return []
    index = rows.index(group)
    role = infer_role(group.name)
    words = set(re.findall(r"\w+", make_key(group.name)))
    is_subgroup = role == "vitrinite" and re.match("telo|detro|gelo|humo", make_key(group.name))

    def is_related(row: _Amount) -> bool:
        if (_is_group(group.name) or is_subgroup) and not _is_group(row.name):
            return infer_role(row.name) == role
        return words < set(re.findall(r"\w+", make_key(row.name)))

    def is_possible(row: _Amount) -> bool:
        return is_related(row) or (_is_group(group.name) and infer_role(row.name) == "other")

    for neighbors in rows[index + 1 :], rows[:index][::-1]:
        run = list(takewhile(is_possible, neighbors))
        for length in range(len(run), 0, -1):
            members = run[:length]
            is_sum = abs(sum(row.value for row in members) - group.value) <= tolerance
            is_plausible = length > 1 or (is_related(members[0]) and _is_group(group.name))
            if is_sum and is_plausible and group.value:
                return members
    return []


def _is_group(name: str) -> bool:
    return bool(_GROUP_NAMES.fullmatch(make_key(name)))


def _check_totals(
    classes: list[_Amount], totals: list[_Amount], rows: list[_Amount], unit: str, tolerance: float
) -> None:
    """Check that each total is the sum of all the `classes`, or of rows adjacent to it."""
    total = sum(row.value for row in classes)
    summary = (
        f"{', '.join(row.name for row in classes) or 'its classes'} add up to {total:g} {unit}"
    )
    if not total or (unit == "percent" and abs(total - 100) > _SUM_TOLERANCE):
        raise CoalscopeError(
            f"{summary}, not {'more' if unit == 'points' else 100}. List every class once."
        )
    for row in totals:
        index = rows.index(row)
        sums = [0.0, total, 100.0 if unit == "percent" else total]
        retained = {(amount.line, amount.value) for amount in classes}
        for side in rows[index + 1 :], rows[:index][::-1]:
            sums += accumulate(other.value for other in side if other not in totals)
            sums += accumulate(
                other.value for other in side if (other.line, other.value) in retained
            )
        if all(abs(row.value - value) > tolerance for value in sums):
            raise CoalscopeError(
                f"line {row.line} gives {row.name or 'a row with no class'} as {row.value:g}, but "
                f"{summary}. List every class once, and correct or delete that line."
            )
