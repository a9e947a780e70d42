"""Counting and aligning the labels of masks that may each have their own legend."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from coalscope.data.legend import Legend, Names
from coalscope.data.micrograph import get_row_blocks


def count_label_pairs(first: np.ndarray, second: np.ndarray) -> Counter[tuple[int, int]]:
    """Count the pixels that hold each pair of values, in bounded memory.

    Only the first pixel of each run of equal pairs is sorted: runs are far fewer than pixels.
    """
    import pandas as pd  # here, so that predicting does not pay for importing it

    counts: Counter[tuple[int, int]] = Counter()
    for rows in get_row_blocks(first.shape) if first.size else ():
        left, right = first[rows].ravel(), second[rows].ravel()
        changes = (left[1:] != left[:-1]) | (right[1:] != right[:-1])
        starts = np.append(0, np.flatnonzero(changes) + 1)
        left_values, left_codes = np.unique(left[starts], return_inverse=True)
        right_values, right_codes = np.unique(right[starts], return_inverse=True)
        run_codes, pair_codes = pd.factorize(left_codes * len(right_values) + right_codes)
        left_codes, right_codes = np.divmod(pair_codes, len(right_values))
        pairs = zip(
            left_values[left_codes].tolist(), right_values[right_codes].tolist(), strict=True
        )
        pixel_counts = np.bincount(run_codes, np.diff(starts, append=left.size)).astype(int)
        counts.update(dict(zip(pairs, pixel_counts.tolist(), strict=True)))
    return counts


def get_ignored_values(masks: Legend, model: Legend, ignore_label: object) -> list[object]:
    """Return the values that are no class in `masks`, which `model` may number differently."""
    _, mapping = model.joined(masks)
    unlabelled = model.having("unlabelled")
    ignored = [
        label for label in masks.names if label not in masks.classes or mapping[label] in unlabelled
    ]
    is_renumbered_class = any(
        source == ignore_label != target and target in model.classes
        for source, target in mapping.items()
    )
    return [*ignored] if is_renumbered_class else [*ignored, ignore_label]


def align_legends(
    legends: Iterable[Legend], names: Names | None = None
) -> tuple[Legend, list[dict[int, int]]]:
    """Match `legends` by name. Return the common legend, and each one's label mapping into it.

    A `Legend` as `names` comes first, and keeps its labels. A dict renames the result.
    """
    common = Legend()
    mappings = []
    has_explicit_order = False
    for legend in [names if isinstance(names, Legend) else Legend(), *legends]:
        common, mapping = common.joined(legend)
        mappings.append(mapping)
        has_explicit_order |= list(legend.names) != sorted(legend.names)
    if not has_explicit_order:
        common = replace(common, names=dict(sorted(common.names.items())))
    return common.renamed({**names}) if isinstance(names, Mapping) else common, mappings[1:]
