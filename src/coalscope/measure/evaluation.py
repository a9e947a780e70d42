"""The errors of predicted masks against true ones, in overlap and in composition."""

from collections.abc import Sequence

import pandas as pd

from coalscope._utils.errors import CoalscopeError
from coalscope.data.legend import Legend, Names, OneOrMore
from coalscope.measure._masks import check_mask, iterate_masks
from coalscope.metrics import (
    Masks,
    compute_confusion_matrix,
    compute_overlap_scores,
    compute_percentages,
)

POOLED = "(all)"


def evaluate(
    true_masks: Masks,
    predicted_masks: Masks,
    *,
    specimens: Sequence[str] | None = None,
    names: Names | None = None,
    exclude: OneOrMore = (),
    ignore_label: int | None = None,
) -> pd.DataFrame:
    """Compare predicted masks with true ones.

    Parameters
    ----------
    true_masks, predicted_masks : array or iterable of arrays
        Where both carry a legend, their classes are matched by name. Pixels that either calls
        unlabelled count nowhere.
    specimens : list of str, optional
        The specimen of each mask. Errors of opposite sign cancel when specimens are pooled.
    names : dict of int to str, or Legend, optional
        The name of each label in the true masks. By default, their own.
    exclude : label, name or list of them
        Classes left out of both percentages. Confusing them with others still costs Dice.
    ignore_label : int, optional
        Pixels with this true value were not labelled, and count nowhere.

    Returns
    -------
    DataFrame
        `true_percent`, `predicted_percent`, their difference `error` in percentage points, `dice`
        and `iou`, pooled over pixels. The index is the class or, with `specimens`, the specimen
        and the class, ending with the specimen "(all)". The three percentages are NaN where over a
        tenth of any true mask is unlabelled, since strokes have no composition.

    Examples
    --------
    >>> import numpy as np
    >>> evaluate(np.array([[0, 0, 1, 1]]), np.array([[0, 1, 1, 1]]))["error"].tolist()
    [-25.0, 25.0]
    """
    truths = [check_mask(mask) for mask in iterate_masks(true_masks)]
    predictions = [check_mask(mask) for mask in iterate_masks(predicted_masks)]
    confusion, legend = compute_confusion_matrix(truths, predictions, ignore_label, names)
    legend = Legend.of(confusion["predicted"].dropna(), legend).marked(exclude, "excluded")
    if specimens is None:
        return _tabulate_scores(confusion, legend)
    if len(specimens) != len(truths):
        raise CoalscopeError(
            f"There are {len(truths)} masks but {len(specimens)} specimens. Name one for each mask."
        )
    by_specimen = confusion.groupby(confusion["mask"].map(dict(enumerate(specimens))), sort=False)
    tables = {name: _tabulate_scores(rows, legend) for name, rows in by_specimen}
    return pd.concat(tables | {POOLED: _tabulate_scores(confusion, legend)}, names=["specimen"])


def _tabulate_scores(confusion: pd.DataFrame, legend: Legend) -> pd.DataFrame:
    overlaps = compute_overlap_scores(confusion)[["dice", "iou"]]
    return compute_percentages(confusion, legend).join(overlaps).rename(legend.names)
