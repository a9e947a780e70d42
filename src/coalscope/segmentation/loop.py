"""The training loop: the schedule, validation and checkpoints around the compiled steps."""

import math
import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from copy import deepcopy
from itertools import batched, count, islice

import jax
import numpy as np
from jax.typing import ArrayLike
from tqdm import tqdm

from coalscope._utils.parallel import map_parallel
from coalscope._utils.progress import create_progress_bar
from coalscope.inference import devices, forward
from coalscope.inference.architecture import Weights
from coalscope.inference.model import SegmentationModel
from coalscope.segmentation import steps
from coalscope.segmentation.checkpoints import Checkpoint
from coalscope.segmentation.config import TrainingConfig
from coalscope.segmentation.progress import HISTORY_KEYS, StoppingCriteria, TrainingProgress
from coalscope.segmentation.sampling import Batch, CropSampler
from coalscope.segmentation.steps import StepHyperparameters, TrainingState
from coalscope.segmentation.training_set import Example
from coalscope.segmentation.validation import (
    compute_validation_iou,
    has_sparse_labels,
    split_examples,
)

CHECKPOINT_INTERVAL = 20.0  # seconds
_MAX_CALL_PIXELS = 2**20  # in one compiled call; bounds the memory of the stacked batches
_MAX_CALL_STEPS = 16  # in one compiled call; more saves no dispatch time
_MAX_CALL_SECONDS = 0.7  # a compiled call cannot be interrupted
_WARMUP_FRACTION = 0.03  # of the run, over which the learning rate rises
_DECAY_FRACTION = 0.6  # of the run, over which it falls linearly to 0
_FREEZE_FRACTION = 0.4  # of the run, after which batch norm uses its running statistics
_MIN_STEPS_TO_FREEZE = 150  # before these, the features still change too fast
_MAX_BATCH_NORM_BATCHES = 16  # from which a short run recomputes the statistics
_HOLDOUT_FRACTION = 0.7  # of the run, after which held-out strokes are trained on too
_MARGIN_SECONDS = 0.3  # before max_time, for copying the result
_PRIOR_FLOOR = 0.02  # added to class frequencies, so that logit adjustment spares rare classes
_PRIOR_PIXEL_COUNTS = (0, 6e7)  # trained pixels, between which tau is interpolated
_PRIOR_TAUS = (0.5, 1.5)  # a briefly trained network is underconfident, a later one overconfident
_BAR_FORMAT = "{l_bar}{bar}| {elapsed}<{remaining}{postfix}"


def get_learning_rate_factor(schedule: str, fraction: float) -> float:
    """Return the factor at `fraction` of the run: constant, or warmup, plateau and linear decay."""
    if schedule == "constant":
        return 1.0
    return min(0.1 + fraction / _WARMUP_FRACTION, 1.0, (1 - fraction) / _DECAY_FRACTION)


def apply_class_prior(weights: Weights, frequencies: np.ndarray, pixel_count: int) -> Weights:
    """Add ``tau * log(frequencies + 0.02)`` to ``head/bias``, if the network has that array.

    This is post-hoc logit adjustment (Menon and others, "Long-tail learning via logit adjustment",
    2021). Strokes give every class a similar area, so the network overestimates the rare ones.
    """
    if (bias := weights.get("head/bias")) is None:
        return weights
    tau = np.interp(pixel_count, _PRIOR_PIXEL_COUNTS, _PRIOR_TAUS)
    shift = np.float32(tau * np.log(frequencies + _PRIOR_FLOOR))
    return weights | {"head/bias": np.asarray(bias) + (np.diff(shift) if len(bias) == 1 else shift)}


class TrainingLoop:
    """One run of the schedule, after `initial_step` steps of earlier rounds.

    A batch depends only on `seed` and the step number, so a resumed run gives the same weights.
    """

    def __init__(
        self,
        config: TrainingConfig,
        model: SegmentationModel,
        examples: list[Example],
        *,
        seed: int,
        initial_step: int,
        start_time: float,
        checkpoint: Checkpoint | None,
    ) -> None:
        self._config = config
        self._model = model
        self._examples = examples
        self._seed = seed
        self._initial_step = initial_step
        self._checkpoint = checkpoint
        class_count = len(model.classes)
        self._objective = steps.Objective.from_config(config, class_count)
        self._is_sparse = config.incremental or has_sparse_labels(examples, class_count)
        split = split_examples(examples, class_count, config.validation_fraction, config.validation)
        self._restores_strokes = split.by_strokes and not config.keep_best
        self._sampler = sampler = self._create_sampler(split.training)
        self._validation_batches = sampler.create_validation_batches(split.validation)
        needs_prior = self._is_sparse and not config.incremental
        self._prior_batches = sampler.sample_uniform_batches() if needs_prior else []
        area = sum(example.area for example in split.training)
        step_limit = config.get_step_limit(math.ceil(area / sampler.batch_pixel_count))
        self._stopping = StoppingCriteria(step_limit, config.max_time, start_time)
        max_call_steps = _MAX_CALL_STEPS if model.architecture.supports_compiled_loop else 1
        self._call_length = max(
            1, min(_MAX_CALL_PIXELS // sampler.batch_pixel_count, max_call_steps)
        )
        self._is_compiled = False
        self._step_seconds = 0.0
        self._validation_seconds = 0.0
        self._saving_seconds = 0.0
        self._saved_at = 0.0

    def run(self, state: TrainingState) -> tuple[TrainingState, TrainingProgress]:
        """Train from `state`, or from the checkpoint, and return a state of NumPy arrays."""
        config = self._config
        progress = TrainingProgress()
        self._best_weights = state.weights
        if self._checkpoint and self._checkpoint.path.exists():
            state, self._best_weights, progress = self._checkpoint.read(state)
            self._stopping.start_time -= progress.seconds
        progress.step_limit = self._stopping.max_steps
        self._progress = progress
        self._state = self._copy_to_devices(state)
        self._save_checkpoint()  # an unwritable path should fail before training
        options = {"total": 1.0, "initial": progress.fraction, "bar_format": _BAR_FORMAT}
        advice = f"Lower batch_size ({config.batch_size}) or crop_size ({config.crop_size})."
        with (
            devices.translate_memory_errors(advice),
            create_progress_bar(None, "Training", config.verbose, **options) as bar,
        ):
            if self._restores_strokes:  # they are too few to withhold once they have given a score
                self._train_until_row(math.ceil(_HOLDOUT_FRACTION * config.n_validations), bar)
                self._sampler = self._create_sampler(self._examples)
                self._validation_batches = []
            self._train_until_row(config.n_validations, bar)
        state = self._state
        if config.keep_best and progress.best_iou >= 0:
            state = state._replace(weights=self._best_weights)
        return jax.tree.map(np.array, state), progress

    def _create_sampler(self, examples: list[Example]) -> CropSampler:
        class_count = len(self._model.classes)
        preprocessing = self._model.preprocessing
        return CropSampler(examples, class_count, preprocessing, self._config, self._is_sparse)

    def _copy_to_devices[Tree](self, arrays: Tree) -> Tree:
        return jax.device_put(arrays, devices.get_shardings(self._sampler.batch_size)[0])

    def _get_history_row(self) -> int:
        return int(self._progress.fraction * self._config.n_validations)

    def _train_until_row(self, row: int, bar: tqdm) -> None:
        def sample_batch(step: int) -> Batch:
            return self._sampler.sample_batch(np.random.default_rng([self._seed, step]), step)

        progress = self._progress
        step_numbers: Iterator[int] = count(self._initial_step + progress.step)
        if max_steps := self._stopping.max_steps:  # so that no batch is prefetched in vain
            batch_count = max_steps - progress.step + self._count_batch_norm_batches(max_steps)
            step_numbers = islice(step_numbers, batch_count)
        batches = map_parallel(sample_batch, step_numbers, self._config.n_jobs, self._call_length)
        with closing(batches):
            while self._get_history_row() < row:
                snapshot = self._state, self._best_weights, deepcopy(progress)
                try:
                    self._run_iteration(batches)
                except KeyboardInterrupt:
                    if self._checkpoint:
                        self._checkpoint.write(*snapshot)
                    raise
                bar.set_postfix_str(_format_progress(progress), refresh=False)
                bar.update(progress.fraction - bar.n)

    def _run_iteration(self, batches: Iterator[Batch]) -> None:
        """Make one compiled call, and then validate and save if either is due."""
        progress = self._progress
        start_time = time.monotonic()
        initial_row = self._get_history_row()
        hyperparameters = self._plan_steps()
        progress.recent_losses += self._run_steps(hyperparameters, batches)
        self._update_timings(time.monotonic() - start_time, len(hyperparameters))
        is_last = progress.fraction == 1
        if is_last:
            self._recompute_batch_norm(batches)
        has_time = self._has_time_to_validate()
        if is_last and has_time and self._prior_batches:
            self._adjust_logits()
        if self._get_history_row() > initial_row:
            self._record_history(validate=has_time and self._is_validation_due())
        progress.seconds = self._stopping.get_elapsed_seconds()
        if is_last or progress.seconds - self._saved_at >= CHECKPOINT_INTERVAL:
            self._save_checkpoint()

    def _plan_steps(self) -> list[StepHyperparameters]:
        """Advance the progress by the steps of one call, which ends at the history's next row."""
        progress = self._progress
        row = self._get_history_row()
        timely_count = int(_MAX_CALL_SECONDS / self._step_seconds) if self._step_seconds else 1
        max_count = np.clip(timely_count, 1, self._call_length)
        scheduled: list[StepHyperparameters] = []
        while self._get_history_row() == row and len(scheduled) < max_count:
            scheduled.append(self._get_hyperparameters())
            progress.is_batch_norm_frozen = scheduled[-1].is_batch_norm_frozen
            progress.step += 1
            reserved_seconds = self._get_reserved_seconds() + len(scheduled) * self._step_seconds
            progress.fraction = self._stopping.update_fraction(
                progress.fraction, progress.step, self._step_seconds, reserved_seconds
            )
        return scheduled

    def _get_hyperparameters(self) -> StepHyperparameters:
        schedule = self._config.schedule
        progress = self._progress
        step = self._initial_step + progress.step
        # The statistics of a few crops are noise that prediction lacks, so batch norm is frozen.
        is_late = self._initial_step > 0 or progress.fraction >= _FREEZE_FRACTION
        factor = get_learning_rate_factor(schedule, progress.fraction)
        return StepHyperparameters(
            learning_rate=factor * self._config.get_learning_rate(),
            batch_norm_update_rate=max(0.1, 1 / (step + 1)),
            is_batch_norm_frozen=schedule == "anneal" and is_late and step >= _MIN_STEPS_TO_FREEZE,
        )

    def _run_steps(
        self, hyperparameters: list[StepHyperparameters], batches: Iterator[Batch]
    ) -> list[float]:
        step_count = len(hyperparameters)
        stacked_batches = _stack_trees(list(islice(batches, step_count)), self._call_length)
        _, sharding = devices.get_shardings(self._sampler.batch_size, axis=1)
        self._state, losses = steps.get_compiled_steps()(
            self._model.architecture,
            self._objective,
            self._state,
            jax.device_put(stacked_batches, sharding),
            _stack_trees(hyperparameters, self._call_length),
            step_count,
        )
        self._check_finite([losses])
        return losses.tolist()[:step_count]

    def _update_timings(self, seconds: float, step_count: int) -> None:
        if self._is_compiled:
            weight = 0.3 if self._step_seconds else 1
            self._step_seconds += weight * (seconds / step_count - self._step_seconds)
        else:  # an upper bound until it is measured: validation compiles too, and no more slowly
            self._is_compiled = True
            self._validation_seconds = seconds

    def _get_reserved_seconds(self) -> float:
        """Return the seconds that one more step and the work after the last would take."""
        validation_seconds = self._validation_seconds if self._has_time_to_validate() else 0
        step_seconds = (
            self._count_batch_norm_batches(self._progress.step) + 1
        ) * self._step_seconds
        return 1.2 * (step_seconds + validation_seconds + self._saving_seconds) + _MARGIN_SECONDS

    def _has_time_to_validate(self) -> bool:
        """Return whether there are batches to predict, in under half of the time for training."""
        remaining_seconds = self._stopping.get_remaining_seconds()
        training_seconds = self._progress.step * self._step_seconds + remaining_seconds
        has_batches = bool(self._validation_batches or self._prior_batches)
        return has_batches and self._validation_seconds < min(
            remaining_seconds, training_seconds / 2
        )

    def _is_validation_due(self) -> bool:
        """Return whether to score this row. A short run skips rows, to bound the cost."""
        config = self._config
        progress = self._progress
        if not self._validation_batches:
            return False
        last_fraction = _HOLDOUT_FRACTION if self._restores_strokes else 1
        is_last = self._get_history_row() >= math.ceil(last_fraction * config.n_validations)
        rows = zip(progress.history["step"], progress.history["validation_iou"], strict=True)
        scored_step = max((step for step, iou in rows if not math.isnan(iou)), default=0)
        is_amortized = progress.step - scored_step >= len(self._validation_batches)
        return is_last or is_amortized or config.keep_best

    def _count_batch_norm_batches(self, step_count: int) -> int:
        if self._progress.is_batch_norm_frozen or self._initial_step:
            return 0
        return min(_MAX_BATCH_NORM_BATCHES, 1 + step_count // 8)

    def _recompute_batch_norm(self, batches: Iterator[Batch]) -> None:
        """Replace the running statistics, which lag, by their mean under the final weights."""
        rates = 1 / np.arange(1, self._count_batch_norm_batches(self._progress.step) + 1)
        for index, chunk in enumerate(batched(rates.tolist(), self._call_length, strict=False)):
            if index and self._stopping.get_remaining_seconds() < self._step_seconds:
                break
            self._run_steps([StepHyperparameters(0.0, rate) for rate in chunk], batches)

    def _adjust_logits(self) -> None:
        means = [self._predict_batch(batch).mean(axis=(1, 2, 3)) for batch in self._prior_batches]
        pixel_count = self._progress.step * self._sampler.batch_pixel_count
        weights = apply_class_prior(self._state.weights, np.mean(means, axis=0), pixel_count)
        # With another sharding, the validation that follows would compile again.
        self._state = self._state._replace(weights=self._copy_to_devices(weights))

    def _predict_batch(self, batch: Batch) -> np.ndarray:
        images = jax.device_put(batch.images, devices.get_shardings(self._sampler.batch_size)[1])
        architecture = self._model.architecture
        return np.asarray(forward.compute_probabilities(architecture, self._state.weights, images))

    def _record_history(self, validate: bool) -> None:
        progress = self._progress
        iou, class_iou = self._run_validation() if validate else (math.nan, [])
        if self._validation_batches and (iou > progress.best_iou or not self._config.keep_best):
            progress.class_iou = class_iou
        if iou > progress.best_iou:
            progress.best_iou = iou
            self._best_weights = self._state.weights
        mean_loss = sum(progress.recent_losses) / len(progress.recent_losses)
        row = progress.step, self._stopping.get_elapsed_seconds(), mean_loss, iou
        for key, value in zip(HISTORY_KEYS, row, strict=True):
            progress.history[key].append(value)
        progress.recent_losses = []

    def _run_validation(self) -> tuple[float, list[float]]:
        predictions = []
        for batch in self._validation_batches:
            start_time = time.monotonic()
            predictions.append(self._predict_batch(batch).argmax(axis=0).astype(np.uint8))
        # The first batch may have compiled, and a forward pass is cheaper than a training step.
        batch_seconds = min(time.monotonic() - start_time, self._step_seconds)
        self._validation_seconds = (len(predictions) + len(self._prior_batches)) * batch_seconds
        truths = np.stack([batch.labels for batch in self._validation_batches])
        return compute_validation_iou(truths, np.stack(predictions), len(self._model.classes))

    def _save_checkpoint(self) -> None:
        start_time = time.monotonic()
        self._check_finite(self._state.weights.values())
        self._progress.seconds = self._saved_at = self._stopping.get_elapsed_seconds()
        if self._checkpoint:
            self._checkpoint.write(self._state, self._best_weights, self._progress)
        self._saving_seconds = time.monotonic() - start_time

    def _check_finite(self, arrays: Iterable[ArrayLike]) -> None:
        if not all(np.isfinite(np.asarray(array)).all() for array in arrays):
            raise FloatingPointError(
                f"Training diverged by step {self._progress.step}: the loss or the weights are not "
                f"finite. Lower learning_rate, which was {self._config.get_learning_rate():g}."
            )


def _format_progress(progress: TrainingProgress) -> str:
    loss = (progress.recent_losses or progress.history["loss"])[-1]
    scores = [iou for iou in progress.history["validation_iou"] if not math.isnan(iou)]
    validation = f", validation IoU {scores[-1]:.3f}" if scores else ""
    return f"step {progress.step}, loss {loss:.3f}{validation}"


def _stack_trees[Tree](trees: list[Tree], length: int) -> Tree:
    """Stack the leaves, padded to `length` with entries that never run but fix the shape."""
    return jax.tree.map(
        lambda *leaves: np.stack(leaves), *trees, *trees[:1] * (length - len(trees))
    )
