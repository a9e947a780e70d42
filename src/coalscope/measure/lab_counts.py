"""Comparing a laboratory's point count with a measured composition, on one basis."""

import numpy as np
import pandas as pd
from scipy.special import ndtri

from coalscope._utils.errors import CoalscopeError
from coalscope.data.legend import Legend, Names
from coalscope.data.roles import Role, infer_role
from coalscope.measure.comparison import compare
from coalscope.measure.interval import check_confidence
from coalscope.measure.lab_count_totals import make_key

ASSUMED_POINT_COUNT = 500  # behind a count that gives percentages only; the usual minimum
_MAX_OMITTED_PERCENT = 0.5  # of our classes, which a count may omit because it met none
_GROUP_ROLES: tuple[Role, ...] = ("vitrinite", "liptinite", "inertinite", "mineral")
_INTERVAL = ["percent", "low", "high"]


def select_specimen(count: pd.DataFrame, specimen: str) -> pd.DataFrame | None:
    """Return the rows of `count` for `specimen`, whatever its case and spacing.

    Parameters
    ----------
    count : DataFrame
        From `read_point_count`.
    specimen : str
        The specimen's name, with or without a leading "sample" or "specimen" in `count`.

    Returns
    -------
    DataFrame or None
        The specimen's rows, or None if it has none.

    Examples
    --------
    >>> count = pd.DataFrame({"specimen": ["Sample A", "Sample B"], "points": [400, 100]})
    >>> select_specimen(count, "b")["points"].tolist(), select_specimen(count, "C")
    ([100], None)
    """
    keys = count["specimen"].astype(str).map(make_key)
    short_keys = keys.str.replace(r"^(sample|specimen) ", "", regex=True)
    for candidates in keys, short_keys:
        if (is_selected := candidates == make_key(specimen)).any():
            return count[is_selected]
    return None


def compare_point_count(
    ours: pd.DataFrame,
    count: pd.DataFrame,
    specimen: str | None = None,
    confidence: float = 0.95,
    *,
    names: Names | None = None,
) -> pd.DataFrame:
    """Compare a laboratory's point count with a measured composition.

    Classes and groups are matched by name. Where the two sides divide a maceral group or the
    minerals differently, its sums are compared. Both are brought to one basis: what `ours` excludes
    is left out of the count, and so are minerals unless both sides have them. The count's interval
    is Wilson's, for independent points; 500 are assumed if it gives percentages only.

    Parameters
    ----------
    ours : DataFrame
        From `composition`.
    count : DataFrame
        From `read_point_count`. It must have a row for each of our classes, or for its group.
    specimen : str, optional
        The specimen that `ours` measures. It is required if the count holds several.
    confidence : float
        The level of the intervals in `ours`.
    names : Legend, optional
        The legend of `ours`, if it sets roles other than those that the names imply.

    Returns
    -------
    DataFrame
        A row for each class counted: our `percent`, `low` and `high`; `lab_points`, `lab_percent`,
        `lab_low` and `lab_high`; ours less theirs as `difference`, `difference_low` and
        `difference_high`; whether it `differs`; and the `basis` in words. Ours are NaN for a class
        that we lack.

    Examples
    --------
    >>> from coalscope.measure import composition
    >>> ours = composition(np.array([[1, 1, 1, 2]]), names={1: "vitrinite", 2: "inertinite"})
    >>> count = pd.DataFrame({"class": ["Vitrinite", "Inertinite"], "points": [400, 100]})
    >>> compare_point_count(ours, count)["difference"].tolist()
    [-5.0, 5.0]
    """
    check_confidence(confidence)
    measured = ours
    lab = _require_specimen(count, specimen).set_index("class")
    lab = lab.reindex(columns=["points", "percent"])
    measured_names = {make_key(name): name for name in measured.index}
    lab = lab.rename(lambda name: measured_names.get(make_key(name), name))
    roles = {name: infer_role(name) for name in [*measured.index, *lab.index]}
    roles |= Legend.of((), names).get_roles()
    if "mineral_free" in measured:
        roles |= dict.fromkeys(measured.index[measured["mineral_free"].isna()], "mineral")
    measured, lab, basis = _align_basis(measured, lab, roles)
    measured_classes = [
        name for name in measured.index if measured.get("kind", {}).get(name) != "group"
    ]
    measured = measured[_INTERVAL]
    for role in _GROUP_ROLES:
        members = [name for name in measured_classes if roles[name] == role]
        lab_members = [name for name in lab.index if roles.get(name) == role]
        measured, lab = _merge_group(measured, lab, role, members, lab_members)
    _check_coverage(measured, lab, measured_classes)
    measured = measured.reindex(lab.index)
    counted = _compute_wilson_intervals(lab, confidence)
    exact_ends = dict.fromkeys(("low", "high"), measured["percent"])  # where ours has no interval
    differences = compare(counted, measured.fillna(exact_ends)).drop(columns=["first", "second"])
    differences = differences.rename(columns={"low": "difference_low", "high": "difference_high"})
    return pd.concat([measured, counted.add_prefix("lab_"), differences], axis=1).assign(
        basis=basis
    )


def _require_specimen(count: pd.DataFrame, specimen: str | None) -> pd.DataFrame:
    available = list(dict.fromkeys(count.get("specimen", [""])))
    if available == [""] or (specimen is None and len(available) == 1):
        return count
    if (rows := select_specimen(count, specimen or "")) is None:
        raise CoalscopeError(
            f"The point count is of {', '.join(map(str, available))}, not of {specimen!r}. "
            "Give the specimen the same name in both."
        )
    return rows


def _align_basis(
    measured: pd.DataFrame, lab: pd.DataFrame, roles: dict[str, Role]
) -> tuple[pd.DataFrame, pd.DataFrame, str]:
    """Leave out of both sides what either leaves out. Return them, and the basis in words."""
    basis = measured["denominator"].iloc[0]
    excluded_names = basis.removeprefix("all classes").removeprefix(" except ")
    excluded_roles = {infer_role(name) for name in excluded_names.split(", ")} - {"other"}
    excluded_roles = excluded_roles - {roles[name] for name in measured.index} | {"excluded"}
    is_excluded = [
        name not in measured.index
        and (
            f", {make_key(name)}, " in f", {make_key(excluded_names)}, "
            or roles[name] in excluded_roles
        )
        for name in lab.index
    ]
    lab = lab[~np.array(is_excluded, bool)]
    measured_minerals = [name for name in measured.index if roles[name] == "mineral"]
    lab_minerals = [name for name in lab.index if roles[name] == "mineral"]
    if lab_minerals and not measured_minerals:
        return measured, lab.drop(lab_minerals), f"{basis}, mineral-free"
    if not lab_minerals and "mineral_free" in measured:
        columns = ["mineral_free", "mineral_free_low", "mineral_free_high"]
        measured = measured.drop(columns=_INTERVAL).rename(
            columns=dict(zip(columns, _INTERVAL, strict=True))
        )
        return measured.drop(measured_minerals), lab, f"{basis}, mineral-free"
    return measured, lab, basis


def _merge_group(
    measured: pd.DataFrame,
    lab: pd.DataFrame,
    role: Role,
    members: list[str],
    lab_members: list[str],
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Sum the classes of one `role` on both sides, unless the two sides already match."""
    is_matched = all(name in measured.index for name in lab_members) and (
        measured["percent"][lab_members].sum() >= measured["percent"][members].sum() - 1e-9
    )
    if not members or not lab_members or is_matched:
        return measured, lab
    name = members[0] if len(members) == 1 else lab_members[0] if len(lab_members) == 1 else role
    # Adding the ends gives an interval that holds however the members are correlated.
    rows = measured.loc[members]
    sums = rows.fillna(dict.fromkeys(("low", "high"), rows["percent"])).sum().clip(upper=100)
    measured = measured.drop(members)
    measured.loc[name] = sums
    lab = lab.rename(dict.fromkeys(lab_members, name)).groupby(level=0, sort=False).sum(min_count=1)
    return measured, lab


def _check_coverage(measured: pd.DataFrame, lab: pd.DataFrame, measured_classes: list[str]) -> None:
    """Require the count's rows to cover each of our classes exactly once."""
    common = lab.index.intersection(measured.index)
    if common.empty or not lab.sum(axis=None):
        raise CoalscopeError(
            f"The point count has {', '.join(lab.index) or 'only excluded classes'}, but we "
            f"measured {', '.join(measured.index)}. Give the classes the same names, or make "
            "groups with the count's names."
        )
    covered = measured["percent"][common].sum()
    if covered > 100 + _MAX_OMITTED_PERCENT:
        raise CoalscopeError(
            f"The point count's rows {', '.join(common)} overlap: they make {covered:.0f}% of our "
            "composition. List either a group or its members."
        )
    if covered < 100 - _MAX_OMITTED_PERCENT:
        missing = [
            name for name in measured_classes if name in measured.index and name not in common
        ]
        raise CoalscopeError(
            f"The point count has no row for {', '.join(missing)}, so it covers only "
            f"{covered:.1f}% of what we measured. Add a row for each class, with 0 if it had no "
            "points, or exclude the class."
        )


def _compute_wilson_intervals(lab: pd.DataFrame, confidence: float) -> pd.DataFrame:
    amounts = lab["points"].fillna(lab["percent"])
    fractions = amounts / amounts.sum()
    point_count = lab["points"].sum() or ASSUMED_POINT_COUNT
    shrinkage = ndtri((1 + confidence) / 2) ** 2 / point_count
    centers = (fractions + shrinkage / 2) / (1 + shrinkage)
    half_widths = np.sqrt(shrinkage * fractions * (1 - fractions) + shrinkage**2 / 4)
    half_widths /= 1 + shrinkage
    return pd.DataFrame(
        {
            "points": lab["points"],
            "percent": 100 * fractions,
            "low": 100 * (centers - half_widths).clip(lower=0),
            "high": 100 * (centers + half_widths),
        }
    )
