"""Scores for class labels and for masks."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from coalscope._utils.errors import CoalscopeError
from coalscope.data.counting import align_legends, count_label_pairs
from coalscope.data.labels import NO_DATA
from coalscope.data.legend import Legend, Names
from coalscope.data.tagged import get_legend

__all__ = [
    "classification_scores",
    "macro_f",
    "mean_iou",
    "score_composition",
    "score_dice",
    "score_iou",
    "segmentation_scores",
]

Masks = np.ndarray | Iterable[np.ndarray]

# Of a true mask's pixels. People skip the pixels that are hardest to label, so the composition of
# a mask with more unlabelled pixels than this is not that of its image.
MAX_UNLABELLED_FRACTION = 0.1


def classification_scores(y_true: ArrayLike, y_pred: ArrayLike) -> pd.DataFrame:
    """Return precision, recall and F for each class, and their macro forms.

    For a class, ``precision = hits / predicted``, ``recall = hits / true`` and
    ``f = 2 * precision * recall / (precision + recall)``: equations 12 to 14 of Liu, Wang, Chen and
    Zhang, Appl. Sci. 9, 5509 (2019).

    Parameters
    ----------
    y_true, y_pred : array-like of shape (n_samples,)
        The true and the predicted labels.

    Returns
    -------
    pandas.DataFrame
        Columns ``precision``, ``recall``, ``f`` and ``support``. There is a row for each class
        in either argument, and a last row, ``"macro"``, whose F is that of `macro_f`. A class
        that is never predicted has precision 0; one that is never true has recall 0.

    Examples
    --------
    >>> classification_scores(["a", "a", "b"], ["a", "b", "b"])["recall"].to_dict()
    {'a': 0.5, 'b': 1.0, 'macro': 0.75}
    """
    from sklearn.metrics import precision_recall_fscore_support
    from sklearn.utils.multiclass import unique_labels

    columns = precision_recall_fscore_support(y_true, y_pred, average=None, zero_division=0)
    precision, recall, _, support = columns
    means = precision.mean(), recall.mean()
    macro = (*means, _divide_or_zero(2 * means[0] * means[1], sum(means)), support.sum())
    return pd.DataFrame(
        [*zip(*columns, strict=True), macro],
        index=pd.Index([*unique_labels(y_true, y_pred).tolist(), "macro"], name="class"),
        columns=["precision", "recall", "f", "support"],
    ).astype({"f": float, "support": int})


def macro_f(y_true: ArrayLike, y_pred: ArrayLike) -> float:
    """Return the harmonic mean of macro-precision and macro-recall.

    scikit-learn's ``f1_score(average="macro")`` is the mean of the classes' F, which is never
    higher. For a grid search, wrap this function in ``sklearn.metrics.make_scorer``.

    Parameters
    ----------
    y_true, y_pred : array-like of shape (n_samples,)
        The true and the predicted labels.

    Returns
    -------
    float

    Examples
    --------
    >>> round(macro_f([0, 0, 1, 1], [0, 1, 1, 1]), 3)  # precision 5/6, recall 3/4
    0.789
    """
    return float(classification_scores(y_true, y_pred)["f"].iloc[-1])


def segmentation_scores(
    true_masks: Masks, predicted_masks: Masks, ignore_label: int | None = None
) -> pd.DataFrame:
    """Return each class's scores, pooled over all pixels of all masks.

    Pixels are counted first and divided once, so a large mask weighs more than a small one, and
    an image that lacks a class in both truth and prediction does not move that class's precision,
    recall, Dice or IoU. For scores of one image, pass that image alone: a class absent from both
    of its masks then has no row, and counts neither as 0 nor as 1.

    With `true` and `predicted` a class's areas, and `hits` the area that they share::

        precision = hits / predicted              recall = hits / true
        dice = 2 * hits / (true + predicted)      iou = hits / (true + predicted - hits)

    Parameters
    ----------
    true_masks, predicted_masks : sequence of arrays of shape (H, W), or one such array
        Masks of any label values. Sizes may differ from one pair to the next. Where masks carry
        a legend, classes are matched by name, and rows have the true masks' labels. Pixels that
        either legend calls unlabelled count nowhere.
    ignore_label : optional
        Pixels with this true value are left out. Predicting it elsewhere is a miss.

    Returns
    -------
    pandas.DataFrame
        A row for each class in truth or prediction, with columns ``precision``, ``recall``,
        ``dice``, ``iou`` and ``accuracy`` (of that class against the rest). 0/0 is 0, never NaN.

    Examples
    --------
    >>> segmentation_scores(np.array([[0, 0, 1]]), np.array([[0, 1, 1]]))["recall"].to_dict()
    {0: 0.5, 1: 1.0}
    """
    confusion, _ = compute_confusion_matrix(true_masks, predicted_masks, ignore_label)
    return compute_overlap_scores(confusion)


def mean_iou(true_masks: Masks, predicted_masks: Masks, ignore_label: int | None = None) -> float:
    """Return the mean over classes of the pooled IoU of `segmentation_scores`.

    Parameters
    ----------
    true_masks, predicted_masks, ignore_label
        As in `segmentation_scores`.

    Returns
    -------
    float

    Examples
    --------
    >>> mean_iou([np.array([[0, 0, 255]])], [np.array([[0, 255, 255]])])
    0.5
    """
    return float(segmentation_scores(true_masks, predicted_masks, ignore_label)["iou"].mean())


def score_iou(estimator: Any, X: Any, y: Any) -> float:
    """Score a segmenter by its mean IoU over classes, as its `score` method does.

    This, `score_dice` and `score_composition` are scorers for scikit-learn's ``scoring=``. Unlike
    ``make_scorer(mean_iou)``, they accept mask files, respect ``ignore_label`` and refuse no image.

    Parameters
    ----------
    estimator : CokeNetSegmenter
        A fitted segmenter, or a pipeline that ends in one.
    X, y : collections of images and of masks
        As for its `fit`.

    Returns
    -------
    float

    Examples
    --------
    >>> from sklearn.model_selection import GridSearchCV
    >>> from coalscope import CokeNetSegmenter
    >>> scoring = {"iou": score_iou, "dice": score_dice, "composition": score_composition}
    >>> grid = {"learning_rate": [0.003, 0.01]}
    >>> search = GridSearchCV(CokeNetSegmenter(), grid, scoring=scoring, refit="iou")
    """
    return mean_iou(*_predict_aligned(estimator, X, y))


def score_dice(estimator: Any, X: Any, y: Any) -> float:
    """Score a segmenter by its mean Dice coefficient over classes.

    Parameters
    ----------
    estimator, X, y
        As in `score_iou`.

    Returns
    -------
    float

    Examples
    --------
    >>> from sklearn.model_selection import GridSearchCV
    >>> from coalscope import CokeNetSegmenter
    >>> grid = {"max_steps": [300, 600]}
    >>> search = GridSearchCV(CokeNetSegmenter(), grid, scoring=score_dice)
    """
    return float(segmentation_scores(*_predict_aligned(estimator, X, y))["dice"].mean())


def score_composition(estimator: Any, X: Any, y: Any) -> float:
    """Score a segmenter by minus its largest error in a class's percentage.

    `y` must be whole masks: strokes have no composition.

    Parameters
    ----------
    estimator, X, y
        As in `score_iou`.

    Returns
    -------
    float

    Examples
    --------
    >>> from sklearn.model_selection import GridSearchCV
    >>> from coalscope import CokeNetSegmenter
    >>> grid = {"max_steps": [300, 600]}
    >>> search = GridSearchCV(CokeNetSegmenter(), grid, scoring=score_composition)
    """
    confusion, legend = compute_confusion_matrix(*_predict_aligned(estimator, X, y))
    if has_partial_masks(confusion):
        raise CoalscopeError(
            f"score_composition needs whole masks, but over {MAX_UNLABELLED_FRACTION:.0%} of a "
            "mask in y is unlabelled. Use score_iou for strokes."
        )
    return -float(compute_percentages(confusion, legend)["error"].abs().max())


def compute_confusion_matrix(
    true_masks: Masks,
    predicted_masks: Masks,
    ignore_label: int | None = None,
    names: Names | None = None,
) -> tuple[pd.DataFrame, Legend]:
    """Count the `pixels` of each `mask` by `true` and `predicted` label, under one legend.

    `names` applies to the true masks, and the predictions are matched to the result. `true` is None
    for unlabelled pixels, and `predicted` is None where it is `ignore_label`. Pixels with no data
    have no row.
    """
    truths, predictions = _list_masks(true_masks), _list_masks(predicted_masks)
    if len(truths) != len(predictions):
        raise CoalscopeError(
            f"There are {len(truths)} true masks but {len(predictions)} predictions."
        )
    pair_counts = list(map(_count_pairs, truths, predictions, range(len(truths)), strict=True))
    legend, true_mappings = align_legends(map(get_legend, truths), names)
    seen = {
        mapping.get(value, value)
        for mapping, counts in zip(true_mappings, pair_counts, strict=True)
        for value, _ in counts
    }
    legend = Legend.of((label for label in seen if not isinstance(label, str)), legend)
    legend, predicted_mappings = align_legends(map(get_legend, predictions), legend)
    unlabelled = legend.having("unlabelled")
    rows = []
    for index, counts in enumerate(pair_counts):
        for (true_value, predicted_value), pixel_count in counts.items():
            true: int | None = true_mappings[index].get(true_value, true_value)
            predicted: int | None = predicted_mappings[index].get(predicted_value, predicted_value)
            if predicted in unlabelled or (true in unlabelled and legend.names[true] == NO_DATA):
                continue
            if true_value == ignore_label or true in unlabelled:
                true = None
            if predicted_value == ignore_label and predicted != true:
                predicted = None
            rows.append((index, true, predicted, pixel_count))
    if all(true is None for _, true, _, _ in rows):
        raise CoalscopeError(
            f"There are no labelled pixels to score (ignore_label={ignore_label!r})."
        )
    confusion = pd.DataFrame(rows, columns=["mask", "true", "predicted", "pixels"], dtype=object)
    return confusion.astype({"mask": int, "pixels": int}), legend


def compute_overlap_scores(confusion: pd.DataFrame) -> pd.DataFrame:
    """Return the table of `segmentation_scores` from rows of `compute_confusion_matrix`."""
    counts = _sum_by_class(confusion)
    true, predicted, hits = counts["true"], counts["predicted"], counts["hits"]
    union = true + predicted - hits
    scores = {
        "precision": _divide_or_zero(hits, predicted),
        "recall": _divide_or_zero(hits, true),
        "dice": _divide_or_zero(2 * hits, true + predicted),
        "iou": _divide_or_zero(hits, union),
        "accuracy": 1 - (union - hits) / true.sum(),
    }
    return pd.DataFrame(scores)


def compute_percentages(confusion: pd.DataFrame, legend: Legend) -> pd.DataFrame:
    """Return each counted class's true and predicted percentage, or NaN for partial masks."""
    counts = _sum_by_class(confusion)
    counted = Legend.of(counts.index, legend).counted
    counts = counts.loc[[label for label in counted if label in counts.index]]
    true, predicted = (100 * counts[side] / counts[side].sum() for side in ("true", "predicted"))
    table = pd.DataFrame({"true_percent": true, "predicted_percent": predicted})
    table["error"] = predicted - true
    return table * np.nan if has_partial_masks(confusion) else table


def has_partial_masks(confusion: pd.DataFrame) -> bool:
    """Return whether any true mask has over `MAX_UNLABELLED_FRACTION` of unlabelled pixels."""
    totals = confusion.groupby("mask")["pixels"].sum()
    unlabelled = confusion[confusion["true"].isna()].groupby("mask")["pixels"].sum()
    return bool((unlabelled > np.ceil(MAX_UNLABELLED_FRACTION * totals[unlabelled.index])).any())


def _sum_by_class(confusion: pd.DataFrame) -> pd.DataFrame:
    """Return the `true`, `predicted` and common (`hits`) labelled pixels of each class."""
    labelled = confusion[confusion["true"].notna()]
    diagonal = labelled[labelled["true"] == labelled["predicted"]]
    sums = {
        "true": labelled.groupby("true")["pixels"].sum(),
        "predicted": labelled.groupby("predicted")["pixels"].sum(),
        "hits": diagonal.groupby("true")["pixels"].sum(),
    }
    return pd.DataFrame(sums).fillna(0).sort_index().rename_axis("class")


def _predict_aligned(estimator: Any, X: Any, y: Any) -> tuple[Masks, Masks]:
    while hasattr(estimator, "steps"):  # a Pipeline
        X = estimator[:-1].transform(X) if len(estimator) > 1 else X
        estimator = estimator[-1]
    if not hasattr(estimator, "predict_aligned"):
        raise CoalscopeError(
            f"estimator must be a segmenter, not {type(estimator).__name__}. For a classifier, "
            "use sklearn.metrics.make_scorer(macro_f)."
        )
    return estimator.predict_aligned(X, y)


def _divide_or_zero(part: pd.Series, whole: pd.Series) -> pd.Series:
    return part / np.where(whole == 0, 1, whole)


def _list_masks(masks: Masks) -> list[np.ndarray]:
    return [np.asanyarray(mask) for mask in ([masks] if getattr(masks, "ndim", 0) == 2 else masks)]


def _count_pairs(true: np.ndarray, predicted: np.ndarray, index: int) -> Counter[tuple[int, int]]:
    if true.ndim != 2 or true.shape != predicted.shape:
        raise CoalscopeError(
            f"Mask {index} has shape {true.shape}, and its prediction {predicted.shape}. "
            "They must have the same shape (H, W)."
        )
    pair_counts = count_label_pairs(true, predicted)
    if pd.isna(np.array(list(pair_counts))).any():
        raise CoalscopeError(
            f"Mask {index} or its prediction contains NaN. Give such pixels a value, and pass it "
            "as ignore_label."
        )
    return pair_counts
