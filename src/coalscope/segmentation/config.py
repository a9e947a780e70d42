"""The settings of a training run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Self

import numpy as np
from sklearn.utils import check_random_state

from coalscope._utils.atomic_write import FilePath
from coalscope._utils.errors import CoalscopeError
from coalscope._utils.validation import check_choice
from coalscope.inference.architecture import STRIDE, Network
from coalscope.segmentation.losses import LOSSES

LEARNING_RATES = {"muon": 1e-2, "adam": 2e-3}  # the default peak of each optimizer
DEFAULT_STEP_COUNT = 1500  # a few minutes on two cores
INCREMENTAL_STEP_COUNT = 30  # in one call of `partial_fit`
_FINE_TUNING_FACTOR = 0.3  # of the default learning rate; the full rate erases the initial weights
_CHOICES = {
    "loss": LOSSES,
    "optimizer": LEARNING_RATES,
    "schedule": ("anneal", "constant"),
    "validation": ("strips", "images"),
}
_INTEGER_FIELDS = ("max_steps", "epochs", "batch_size", "crop_size", "n_validations")
_OPTIONAL_FIELDS = ("max_steps", "epochs", "max_time", "learning_rate")
_UPPER_BOUNDS = {"validation_fraction": 0.5, "class_balance": 1, "focal_gamma": 10}


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """The training parameters of `CokeNetSegmenter`, validated on construction.

    `incremental` marks one of a series of short rounds on changing labels. Such rounds use smaller
    batches of one fixed shape, so that new labels never cause a compilation.
    """

    network: Network = "cokenet"
    max_time: float | None = None
    ignore_label: object = None
    random_state: int | np.random.RandomState | None = None
    max_steps: int | None = None
    epochs: int | None = None
    widths: Sequence[int] | None = None
    crop_size: int = 96
    batch_size: int = 8
    optimizer: str = "muon"
    learning_rate: float | None = None
    schedule: str = "anneal"
    loss: str = "focal+dice"
    focal_gamma: float = 2.0
    focal_alpha: float | Sequence[float] | None = None
    class_balance: float = 0.5
    augment: bool = True
    validation: str = "strips"
    validation_fraction: float = 0.1
    n_validations: int = 10
    keep_best: bool = False
    warm_start: bool = False
    checkpoint: FilePath | None = None
    mixed_precision: bool | None = None
    verbose: bool | None = None
    n_jobs: int | None = None
    incremental: bool = False

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            check_choice(name, getattr(self, name), choices)
        for name in (*_INTEGER_FIELDS, "max_time", "learning_rate"):
            value = getattr(self, name)
            if value is None and name in _OPTIONAL_FIELDS:
                continue
            kind, noun = (Integral, "integer") if name in _INTEGER_FIELDS else (Real, "number")
            if not (isinstance(value, kind) and 0 < float(value) < math.inf):
                raise CoalscopeError(f"{name} must be a positive {noun}, not {value!r}.")
        for name, bound in _UPPER_BOUNDS.items():
            value = getattr(self, name)
            if not (isinstance(value, Real) and 0 <= float(value) <= bound):
                raise CoalscopeError(f"{name} must be from 0 to {bound}, not {value!r}.")
        if self.crop_size % STRIDE:
            raise CoalscopeError(f"crop_size must be a multiple of {STRIDE}, not {self.crop_size}.")

    def to_incremental(self) -> Self:
        """Return the settings of one round, which trains on every label and saves nothing."""
        has_limit = self.max_steps or self.max_time or self.epochs
        return replace(
            self,
            incremental=True,
            max_steps=self.max_steps if has_limit else INCREMENTAL_STEP_COUNT,
            warm_start=False,
            validation_fraction=0,
            checkpoint=None,
        )

    def draw_seed(self) -> int:
        """Draw a seed from `random_state`. An integer always gives the same one."""
        return check_random_state(self.random_state).randint(2**31 - 1)

    def get_learning_rate(self) -> float:
        """Return the peak learning rate, whose default is lower on a warm start."""
        factor = _FINE_TUNING_FACTOR if self.warm_start else 1
        return self.learning_rate or factor * LEARNING_RATES[self.optimizer]

    def get_step_limit(self, steps_per_epoch: int) -> int | None:
        """Return the maximum number of steps, or None if only `max_time` ends the run."""
        limits = filter(None, [self.max_steps, (self.epochs or 0) * steps_per_epoch])
        return min(limits, default=None if self.max_time else DEFAULT_STEP_COUNT)

    def get_class_weights(self, class_count: int) -> tuple[float, ...] | None:
        """Return `focal_alpha` as one weight for each class."""
        if self.focal_alpha is None:
            return None
        alpha = np.asarray(self.focal_alpha, float)
        weights = tuple(map(float, alpha if alpha.ndim else (1 - alpha, alpha)))
        if len(weights) != class_count or min(weights) < 0:
            raise CoalscopeError(
                f"focal_alpha must hold {class_count} weights of 0 or more, one for each class, or "
                f"for two classes the weight of the second; not {self.focal_alpha!r}."
            )
        return weights
