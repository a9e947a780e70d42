"""The table of checked points: its validation, answers, sampling weights and confusion matrix."""

import re
from dataclasses import replace
from itertools import compress
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from coalscope._utils.errors import CoalscopeError
from coalscope.data.counting import align_legends
from coalscope.data.labels import NO_DATA
from coalscope.data.legend import Legend, Names
from coalscope.data.selection import normalize_name
from coalscope.data.tagged import get_legend
from coalscope.measure._masks import check_lazy_mask, iterate_masks

CANNOT_TELL = "cannot tell"
POINT_COLUMNS = (
    *("field", "row", "column", "order", "label", "predicted"),
    *("sample", "frame", "stratum", "stratum_fraction", "probability"),
)
ALL_CLASSES = "(all)"

_INTEGER_COLUMNS = ("field", "row", "column", "order")
_CANNOT_TELL_SPELLINGS = (CANNOT_TELL, "cannot_tell", "can't tell", "can\u2019t tell", "?")
# Relative weight of a sample with an empty stratum: it counts only where no other sample does.
_INCOMPLETE_SAMPLE_WEIGHT = 1e-9
_FRACTION_TOLERANCE = 1e-3  # allows for the rounding of `stratum_fraction` by a spreadsheet


def check_points(points: pd.DataFrame, field_count: int | None = None) -> pd.DataFrame:
    """Validate a table from `sample_points`, and return a copy with normalized columns.

    Without a `frame` column, the points are taken to be drawn from all `field_count` fields.
    """
    optional = {"order", "predicted", "sample", "frame"}
    columns = getattr(points, "columns", ())
    if missing := [name for name in POINT_COLUMNS if name not in columns and name not in optional]:
        raise CoalscopeError(
            f"checked_points lacks the columns {', '.join(missing)}. "
            "Pass the table from sample_points, with the answers in its label column."
        )
    points = points.reset_index(drop=True)
    defaults = {"order": points.index, "predicted": None, "sample": 0, "frame": ""}
    points = points.assign(**{name: defaults[name] for name in optional - set(columns)})
    for name in (*_INTEGER_COLUMNS, "stratum_fraction", "probability"):
        values = pd.to_numeric(points[name], errors="coerce").to_numpy(float, na_value=np.nan)
        is_integer = name in _INTEGER_COLUMNS
        is_valid = values % 1 == 0 if is_integer else (values > 0) & (values <= 1 + 1e-9)
        if not is_valid.all():
            index = int(np.argmin(is_valid))
            raise CoalscopeError(
                f"Point {index} of checked_points has {name}={points[name][index]}. It must be "
                f"{'an integer' if is_integer else 'above 0 and at most 1'}, as sample_points gave."
            )
        points[name] = values.astype(int) if is_integer else values
    if "frame" not in columns:
        field_count = field_count or int(max(points["field"], default=-1)) + 1
        points["frame"] = " ".join(map(str, range(field_count)))
    points["frame"] = points["frame"].fillna("").astype(str)
    return points


def check_field_count(points: pd.DataFrame, field_count: int) -> None:
    """Reject `points` that were drawn from more than `field_count` masks."""
    if (last_field := max(_get_sampled_fields(points), default=-1)) >= field_count:
        raise CoalscopeError(
            f"checked_points was drawn from {last_field + 1} masks, but there are {field_count}. "
            "Pass the masks that sample_points received, in the same order."
        )


def find_unsampled_fields(points: pd.DataFrame, field_count: int) -> list[int]:
    """Find the fields that no sample of `points` covers.

    Parameters
    ----------
    points : DataFrame
        From `sample_points`.
    field_count : int
        The number of fields that the specimen now has.

    Returns
    -------
    list of int
        The fields' indices, in ascending order.

    Examples
    --------
    >>> from coalscope.measure import sample_points
    >>> find_unsampled_fields(sample_points([np.eye(9, dtype=int)] * 2), field_count=3)
    [2]
    """
    points = check_points(points, field_count)
    check_field_count(points, field_count)
    return sorted(set(range(field_count)) - _get_sampled_fields(points))


def count_answers(points: pd.DataFrame) -> int:
    """Count the `points` in existing fields whose label names a class.

    Parameters
    ----------
    points : DataFrame
        From `sample_points`, with the analyst's answers in ``label``.

    Returns
    -------
    int
        The number of answers, without those of "cannot tell".

    Examples
    --------
    >>> count_answers(pd.DataFrame({"field": 0, "label": ["pore", None, CANNOT_TELL, 3]}))
    2
    """
    answers = [_parse_answer(label) for label in points["label"][points["field"] >= 0]]
    return sum(answer not in (None, CANNOT_TELL, NO_DATA) for answer in answers)


def update_predictions(
    points: pd.DataFrame, masks: Any, *, names: Names | None = None
) -> pd.DataFrame:
    """Read the `predicted` class at each point again, after the masks have changed.

    Parameters
    ----------
    points : DataFrame
        From `sample_points`.
    masks, names
        As in `sample_points`. One pixel is read for each point.

    Returns
    -------
    DataFrame
        A copy of `points`. A point that now lies on no data counts in no estimate.

    Examples
    --------
    >>> from coalscope.measure import sample_points
    >>> points = sample_points(np.eye(9, dtype=int))
    >>> set(update_predictions(points, np.ones((9, 9), int), names={1: "wall"})["predicted"])
    {'wall'}
    """
    checked = check_points(points)
    legends, values = [], []
    for field, mask in enumerate(iterate_masks(masks)):
        legends.append(get_legend(mask))
        values.append(read_point_values(checked, field, mask))
    checked = check_points(points, len(legends))
    check_field_count(checked, len(legends))
    legend, mappings = align_legends(legends, names)
    return assign_predictions(checked, values, mappings, legend)


def read_point_values(points: pd.DataFrame, field: int, mask: Any) -> dict[int, int]:
    """Return the value of `mask` at each of the points in `field`, by the point's index."""
    mask = check_lazy_mask(mask)
    height, width = mask.shape
    rows, columns = points["row"].tolist(), points["column"].tolist()
    values = {}
    # In row order, so that a compressed mosaic decodes each of its tiles once.
    for index in sorted(np.flatnonzero(points["field"] == field), key=rows.__getitem__):
        row, column = rows[index], columns[index]
        if not (0 <= row < height and 0 <= column < width):
            raise CoalscopeError(
                f"Point {index} of checked_points is at row {row}, column {column}, outside mask "
                f"{field} of shape {(height, width)}. Pass the masks in their original order."
            )
        values[int(index)] = int(np.asarray(mask[row : row + 1, column : column + 1]).item())
    return values


def assign_predictions(
    points: pd.DataFrame,
    values: list[dict[int, int]],
    mappings: list[dict[int, int]],
    legend: Legend,
) -> pd.DataFrame:
    """Set `predicted` from each field's `read_point_values` and its mapping into `legend`."""
    predicted = points["predicted"].tolist()
    unlabelled = legend.having("unlabelled")
    for field_values, mapping in zip(values, mappings, strict=True):
        for index, value in field_values.items():
            label = mapping.get(value, value)
            name = legend.names.get(label, str(label))
            predicted[index] = NO_DATA if label in unlabelled else name
    points = points.assign(predicted=predicted)
    points.attrs["names"] = dict(legend.names)
    return points


def resolve_answers(
    points: pd.DataFrame, legend: Legend, mappings: list[dict[int, int]]
) -> tuple[pd.DataFrame, Legend]:
    """Return the answered points with class names as `label` and `predicted`, and their legend.

    The legend gains the classes that only the answers name. A numeric label is a value of its own
    field's mask. A point outside the measured area is labelled `NO_DATA`: it stays in the table,
    because it counts in the size of its stratum's sample. A point that was skipped, with no answer
    though a later one has one, is labelled `CANNOT_TELL`, because skipping may not be random.
    """
    answers = [_parse_answer(label) for label in points["label"]]
    answered_orders = points["order"].where([answer is not None for answer in answers])
    by_sample = answered_orders.groupby([points["sample"], points["frame"]], dropna=False)
    is_reached = (points["order"] <= by_sample.transform("max")).to_numpy()
    points = points[is_reached].reset_index(drop=True)
    predictions = [_parse_answer(name) for name in points["predicted"]]
    known_names = {key: _find_class_name(legend, key) for key in set(predictions) - {None}}
    predicted = [known_names.get(key) or (key if key is None else str(key)) for key in predictions]
    resolved: dict[int | str, str] = {}
    labels = []
    answers = list(compress(answers, is_reached))
    for answer, field, prediction in zip(answers, points["field"], predicted, strict=True):
        answer = CANNOT_TELL if answer is None else answer
        if isinstance(answer, int) and 0 <= field < len(mappings):
            answer = mappings[field].get(answer, answer)
        if field < 0 or prediction == NO_DATA:
            answer = NO_DATA
        if answer not in resolved:
            if (name := _find_class_name(legend, answer)) is None:
                legend, name = _add_class(legend, answer)
            resolved[answer] = name
        labels.append(resolved[answer])
    return points.assign(label=labels, predicted=predicted), legend


def compute_weights(answered: pd.DataFrame) -> tuple[np.ndarray, list[dict[str, Any]]]:
    """Return the pixel count that each point represents, and a record of each sample.

    Within a sample, the weight is Hansen and Hurwitz's ``1 / (probability * n)``, where ``n``
    counts the answers in the stratum. Samples that cover the same field share it in proportion to
    their densities of points (Hartley's multiple-frame estimator). A record has the sample's point
    `indices`, the `coverage` of its frame by strata with answers, and its `field_weights`.
    """
    weights = np.zeros(len(answered))
    probabilities = answered["probability"].to_numpy()
    fractions = answered["stratum_fraction"].to_numpy()
    strata = answered["stratum"].astype(str).to_numpy(str)
    samples: list[dict[str, Any]] = []
    total_densities: dict[int, float] = {}
    for (_, frame), indices in answered.groupby(["sample", "frame"], dropna=False).indices.items():
        _, firsts, inverse, sizes = np.unique(
            strata[indices], return_index=True, return_inverse=True, return_counts=True
        )
        weights[indices] = 1 / (probabilities[indices] * sizes[inverse])
        coverage = fractions[indices[firsts]].sum()
        if coverage > 1 + _FRACTION_TOLERANCE:
            raise CoalscopeError(
                f"The strata of checked_points cover {coverage:.0%} of their fields. Extend a "
                "sample with sample_points(previous=...), and keep its sample and frame columns."
            )
        density = (probabilities[indices] * fractions[indices]).sum()
        if coverage < 1 - _FRACTION_TOLERANCE:
            density *= _INCOMPLETE_SAMPLE_WEIGHT
        else:
            coverage = 1.0
        fields = _parse_frame(frame) | {*answered["field"].to_numpy()[indices].tolist()}
        field_weights = dict.fromkeys(fields, density)
        samples.append({"indices": indices, "coverage": coverage, "field_weights": field_weights})
        for field in fields:
            total_densities[field] = total_densities.get(field, 0) + density
    for sample in samples:
        field_weights = sample["field_weights"]
        for field in field_weights:
            field_weights[field] /= total_densities[field]
        fields = answered["field"].to_numpy()[sample["indices"]]
        weights[sample["indices"]] *= [field_weights[field] for field in fields]
    return weights, samples


def confusion_matrix(checked_points: pd.DataFrame, *, names: Names | None = None) -> pd.DataFrame:
    """Estimate the percentage of the pixels in each pair of checked and predicted class.

    Each point is weighted by the area that it represents. Raw counts would overstate the errors,
    because uncertain pixels are sampled more densely.

    Parameters
    ----------
    checked_points : DataFrame
        From `sample_points`, with the answers in `label`.
    names : dict of int to str, or Legend, optional
        The name of each label, and the order of the classes. By default, those of the masks.

    Returns
    -------
    DataFrame
        A row for each `checked` class and a column for each `predicted` class. The cells sum to
        100, with a last row for "cannot tell" if that was an answer.

    Examples
    --------
    >>> from coalscope.measure import sample_points
    >>> points = sample_points(np.tri(4, k=-1, dtype=int)).assign(label=0)
    >>> confusion_matrix(points).loc["0"].round(1).tolist()
    [62.5, 37.5]
    """
    answered, classes = _weigh_answers(checked_points, names)
    table = answered.pivot_table("weight", "label", "predicted", "sum", fill_value=0.0)
    rows = classes + [CANNOT_TELL] * (CANNOT_TELL in table.index)
    table = table.reindex(index=rows, columns=classes, fill_value=0.0)
    return (100 * table / table.to_numpy().sum()).rename_axis("checked")


def class_accuracy(checked_points: pd.DataFrame, *, names: Names | None = None) -> pd.DataFrame:
    """Estimate each class's precision and recall from the checked points.

    Parameters
    ----------
    checked_points, names
        As in `confusion_matrix`. Answers of "cannot tell" are left out.

    Returns
    -------
    DataFrame
        For each class: the `points` that name it; `precision`, the percentage of its predicted
        area that is right; and `recall`, the percentage of its true area that is found. In the last
        row, "(all)", both are the percentage of all pixels that are right.

    Examples
    --------
    >>> from coalscope.measure import sample_points
    >>> points = sample_points(np.tri(4, k=-1, dtype=int)).assign(label=0)
    >>> class_accuracy(points).loc["0"].round(1).to_dict()
    {'points': 150.0, 'precision': 100.0, 'recall': 62.5}
    """
    answered, classes = _weigh_answers(checked_points, names)
    matrix = confusion_matrix(checked_points, names=names).loc[classes]
    hits = pd.Series(np.diag(matrix), classes)
    table = pd.DataFrame(
        {
            "points": answered["label"].value_counts().reindex(classes, fill_value=0),
            "precision": 100 * hits / matrix.sum(axis=0),
            "recall": 100 * hits / matrix.sum(axis=1),
        }
    )
    accuracy = 100 * hits.sum() / (matrix.to_numpy().sum() or np.nan)
    table.loc[ALL_CLASSES] = [table["points"].sum(), accuracy, accuracy]
    return table.astype({"points": int}).rename_axis("class")


def _weigh_answers(points: pd.DataFrame, names: Names | None) -> tuple[pd.DataFrame, list[str]]:
    """Return the answered points in the measured area with their `weight`, and their classes."""
    points = check_points(points)
    legend, _ = align_legends([Legend(points.attrs.get("names", {}))], names)
    has_values = any(isinstance(_parse_answer(label), int) for label in points["label"])
    has_names = any(isinstance(_parse_answer(name), str) for name in points["predicted"])
    if has_values and has_names and not legend.names:
        raise CoalscopeError(
            "The labels of checked_points are numbers, but its predictions are names. Pass names."
        )
    answered, legend = resolve_answers(points, legend, [])
    answered["weight"] = compute_weights(answered)[0]
    answered = answered[answered["label"] != NO_DATA].dropna(subset="predicted")
    if answered.empty:
        raise CoalscopeError("checked_points has no answer. Fill in its label column.")
    present = {*answered["label"], *answered["predicted"]} - {CANNOT_TELL}
    ordered = dict.fromkeys([*legend.names.values(), *sorted(present)])
    return answered, [name for name in ordered if name in present]


def _parse_answer(label: object) -> int | str | None:
    """Return a mask value, a class name, `CANNOT_TELL`, `NO_DATA`, or None for no answer."""
    if label is None or pd.isna(label):
        return None
    if isinstance(label, Real | np.bool_) and float(label).is_integer():
        return int(float(label))
    text = " ".join(str(label).split())
    if re.fullmatch(r"-?\d+(\.0)?", text):  # a number in a text column of a CSV file
        return int(float(text))
    if text.casefold() in _CANNOT_TELL_SPELLINGS:
        return CANNOT_TELL
    return NO_DATA if text.casefold() == NO_DATA else text or None


def _find_class_name(legend: Legend, answer: int | str | None) -> str | None:
    """Return the name in `legend` of the class that `answer` refers to, or None if it has none."""
    if answer in (CANNOT_TELL, NO_DATA):
        return str(answer)
    tables = (legend.drawn_as, legend.names)  # a current name takes precedence over a former one
    exact = {name: label for table in tables for label, name in table.items()}
    folded = {normalize_name(name): label for name, label in exact.items()}
    label = exact.get(str(answer), folded.get(normalize_name(str(answer)), answer))
    if not isinstance(label, int) or label not in legend.names:
        return None
    return legend.names[label] if label in legend.classes else NO_DATA


def _add_class(legend: Legend, answer: int | str) -> tuple[Legend, str]:
    """Add the class that `answer` names. An answer that names a group becomes a member of it."""
    if isinstance(answer, int):
        return Legend.of([answer], legend), str(answer)
    for group, members in legend.groups.items():
        if normalize_name(group) == normalize_name(answer):
            name = f"{group} (unspecified)"
            legend = replace(legend, groups=legend.groups | {group: [*members, name]})
            return legend.with_spare(name, role=None)[0], name
    return legend.with_spare(answer, role=None)[0], answer


def _parse_frame(frame: str) -> set[int]:
    try:
        return {int(float(index)) for index in frame.split()}
    except ValueError:
        raise CoalscopeError(
            f"checked_points has frame={frame!r}. It must list field indices, such as '0 1 2'."
        ) from None


def _get_sampled_fields(points: pd.DataFrame) -> set[int]:
    return set(points["field"]).union(*map(_parse_frame, points["frame"].unique()))
