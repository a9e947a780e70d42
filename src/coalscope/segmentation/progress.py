"""When a training run stops, how far it has come, and what is recorded of it."""

import math
import time
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from coalscope.inference.model import SegmentationModel

HISTORY_KEYS = ("step", "seconds", "loss", "validation_iou")
MIN_TRAINED_STEPS = 50  # with fewer, a network's class fractions can be wrong by tens of points


@dataclass
class StoppingCriteria:
    """Limits on steps and on seconds. The first to be reached ends the run."""

    max_steps: int | None
    max_time: float | None
    start_time: float = field(default_factory=lambda: time.monotonic())

    def get_elapsed_seconds(self) -> float:
        """Return the seconds since `start_time`."""
        return time.monotonic() - self.start_time

    def get_remaining_seconds(self) -> float:
        """Return the seconds until `max_time`."""
        return math.inf if self.max_time is None else self.max_time - self.get_elapsed_seconds()

    def update_fraction(
        self, fraction: float, step: int, step_seconds: float, reserved_seconds: float
    ) -> float:
        """Return the completed fraction of the run after one more step of `step_seconds`.

        The step earns its share of the remaining time, less `reserved_seconds`. The schedule thus
        stretches over whatever time compilation, validation or a busy machine leave for it.
        """
        available = self.get_remaining_seconds() - reserved_seconds
        if available <= 0:
            return 1.0
        by_time = fraction + (1 - fraction) * step_seconds / (step_seconds + available)
        return min(1.0, max(by_time, step / self.max_steps if self.max_steps else 0))


@dataclass
class TrainingProgress:
    """The position of a run. A checkpoint holds this and the arrays."""

    step: int = 0
    step_limit: int | None = None  # from max_steps and epochs; not stored
    fraction: float = 0.0  # of the run, from 0 to 1
    seconds: float = 0.0
    best_iou: float = -1.0
    is_batch_norm_frozen: bool = False
    class_iou: list[float] = field(default_factory=list)  # on validation, of the retained weights
    recent_losses: list[float] = field(default_factory=list)  # since the last row of `history`
    history: dict[str, list[float]] = field(
        default_factory=lambda: {key: [] for key in HISTORY_KEYS}
    )


@dataclass(frozen=True)
class TrainingSummary:
    """What an estimator records of its training, beside the model."""

    step_count: int
    image_count: int
    labeled_pixel_count: int
    is_finished: bool = True  # False if training stopped before the learning rate had decayed
    image_ids: tuple[str, ...] = ()  # the hashes of the training files
    pretrained_step_count: int = 0  # of the model that a warm start began from
    class_iou: tuple[float, ...] = ()
    history: dict[str, list[float]] = field(default_factory=lambda: TrainingProgress().history)

    @property
    def total_step_count(self) -> int:
        """The steps that the weights have taken since their random initialization."""
        return self.pretrained_step_count + self.step_count

    @property
    def is_trained(self) -> bool:
        """Whether training finished, after at least `MIN_TRAINED_STEPS`."""
        return self.is_finished and self.total_step_count >= MIN_TRAINED_STEPS


class TrainingResult(NamedTuple):
    """A trained model, the record of its training, and after a round the optimizer's moments."""

    model: SegmentationModel
    summary: TrainingSummary
    moments: list[np.ndarray] | None = None
