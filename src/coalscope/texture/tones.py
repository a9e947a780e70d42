"""A quick test of whether patches may have been taken under another light.

Matching the light costs more than classifying a patch, and a needless correction costs accuracy.
So it is tried only where brightness or colour is unusual for the classes that the patches seem to
be. The test costs nothing, since it reads features that the classifier needs anyway.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Float

_MIN_LIGHT_CHANGE = 0.01  # a relative change of light below which no class should change
_GROUP_THRESHOLD = 2.0  # standard errors
_IMAGE_THRESHOLD = 4.0  # standard deviations


@dataclass(frozen=True, eq=False)
class Tones:
    """Each class's mean brightness, contrast and tints, and their spread within the classes."""

    columns: tuple[int, ...]
    means: Float[np.ndarray, "classes tones"]
    spread: Float[np.ndarray, " tones"]

    @classmethod
    def from_features(cls, table: np.ndarray, names: Sequence[str], labels: np.ndarray) -> Self:
        """Learn from the training images' unstandardised `PatchFeatures`."""
        tone_names = "brightness_mean", "brightness_spread", "red_green_mean", "yellow_blue_mean"
        columns = tuple(list(names).index(name) for name in tone_names if name in names)
        tones = _extract_tones(table, columns)
        classes, codes = np.unique(labels, return_inverse=True)
        means = np.array([tones[labels == label].mean(axis=0) for label in classes])
        return cls(columns, means, (tones - means[codes]).std(axis=0))

    def find_outliers(
        self,
        table: np.ndarray,
        probabilities: Float[np.ndarray, "images classes"],
        groups: Sequence[Hashable],
    ) -> np.ndarray:
        """Flag the rows whose own tone, or whose group's mean tone, is unusual for their class."""
        residuals = _extract_tones(table, self.columns) - self.means[probabilities.argmax(axis=1)]
        ids_by_group = {group: index for index, group in enumerate(groups)}
        group_ids = np.array([ids_by_group[group] for group in groups])
        sums = np.zeros_like(residuals)
        np.add.at(sums, group_ids, residuals)
        counts = np.bincount(group_ids)[group_ids, None]
        group_limit = np.maximum(_GROUP_THRESHOLD * self.spread / counts**0.5, _MIN_LIGHT_CHANGE)
        image_limit = np.maximum(_IMAGE_THRESHOLD * self.spread, _MIN_LIGHT_CHANGE)
        is_group_outlier = np.abs(sums[group_ids] / counts) > group_limit
        return (is_group_outlier | (np.abs(residuals) > image_limit)).any(axis=1)


def _extract_tones(
    table: np.ndarray, columns: tuple[int, ...]
) -> Float[np.ndarray, "images tones"]:
    """Return log and ratio features, which a change of light shifts equally in every patch."""
    mean, log_spread, *tints = table[:, columns].T
    mean = np.maximum(np.abs(mean), 1e-4)
    return np.column_stack([np.log(mean), log_spread, *(tint / mean for tint in tints)])
