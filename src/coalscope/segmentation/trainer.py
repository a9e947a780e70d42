"""Training a `SegmentationModel`: in one run from images and masks, or in short rounds."""

import math
import time
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import jax
import numpy as np
from sklearn.exceptions import ConvergenceWarning

from coalscope._utils.errors import CoalscopeError
from coalscope.conditions import Shading
from coalscope.data import Micrograph
from coalscope.inference.model import SegmentationModel
from coalscope.inference.preprocessing import select_channels
from coalscope.io.blank_detection import check_blank
from coalscope.io.dataset import ImageDataset, Images
from coalscope.segmentation.checkpoints import Checkpoint, compute_run_id
from coalscope.segmentation.config import TrainingConfig
from coalscope.segmentation.initialization import initialize_model, select_classes
from coalscope.segmentation.labels import MaskEncoder, Masks
from coalscope.segmentation.loop import TrainingLoop
from coalscope.segmentation.progress import (
    MIN_TRAINED_STEPS,
    TrainingProgress,
    TrainingResult,
    TrainingSummary,
)
from coalscope.segmentation.steps import create_state
from coalscope.segmentation.training_set import (
    Example,
    TrainingSet,
    read_training_set,
    resample_example,
)
from coalscope.segmentation.validation import count_class_pixels


@dataclass(eq=False)
class Trainer:
    """Holds a model and its optimizer's `moments` from one run or round to the next.

    `model` may be replaced between rounds. The moments are reset if its shapes change.
    """

    config: TrainingConfig
    model: SegmentationModel
    step_count: int = 0
    moments: list[np.ndarray] | None = None

    def train(
        self,
        examples: list[Example],
        checkpoint: Checkpoint | None = None,
        start_time: float | None = None,
    ) -> TrainingProgress:
        """Run the schedule once. `max_time` counts from `start_time`, of `time.monotonic`."""
        model = self.model
        loop = TrainingLoop(
            self.config,
            model,
            examples,
            seed=self.config.draw_seed(),
            initial_step=self.step_count,
            start_time=time.monotonic() if start_time is None else start_time,
            checkpoint=checkpoint,
        )
        state = create_state(model.architecture, self.config.optimizer, model.weights, self.moments)
        state, progress = loop.run(state)
        self.model = replace(model, weights=state.weights)
        self.moments = jax.tree.leaves(state.optimizer)
        self.step_count += progress.step
        return progress

    def train_round(
        self,
        images: Sequence[Micrograph],
        class_indices: Sequence[np.ndarray],
        step_count: int,
        learning_rate_factor: float = 1.0,
    ) -> None:
        """Take `step_count` steps on `images`, which must have the model's bit depth.

        `class_indices` index ``model.classes``, and -1 is unlabeled. No label means no step.
        """
        examples = []
        for image, indices in zip(images, class_indices, strict=True):
            image, indices = resample_example(image, indices, self.model.pixel_size)
            pixels = select_channels(image.pixels[:], self.model.preprocessing.channels, image.name)
            if indices.max() >= 0:
                examples.append(Example(pixels, indices))
        if examples:
            trainer = self._create_round_trainer(step_count, learning_rate_factor)
            trainer.train(examples)
            self.model = trainer.model
            self.moments = trainer.moments
            self.step_count = trainer.step_count

    def compile(self) -> None:
        """Compile the step of `train_round`, by one discarded step on a blank image."""
        preprocessing = self.model.preprocessing
        image = np.zeros((1, 1, preprocessing.channels), preprocessing.intensity.dtypes[0])
        self._create_round_trainer(1, 1.0).train([Example(image, np.zeros((1, 1), np.int16))])

    def _create_round_trainer(self, step_count: int, learning_rate_factor: float) -> Trainer:
        config = self.config.to_incremental()
        config = replace(
            config,
            max_steps=step_count,
            max_time=None,
            epochs=None,
            learning_rate=learning_rate_factor * config.get_learning_rate(),
            focal_alpha=None,  # the classes change between rounds
            n_validations=1,
            verbose=False,
        )
        return replace(self, config=config)


def train_model(
    config: TrainingConfig,
    X: Images,
    y: Masks,
    initial: TrainingResult | None = None,
    mirror: Shading | None = None,
) -> TrainingResult:
    """Train a new model on the images `X` and the masks `y`, or continue from `initial`."""
    start_time = time.monotonic()
    config = replace(config, warm_start=config.warm_start and initial is not None)
    initial_model = initial.model if initial else None
    if initial_model:
        initial_model.architecture.graph.check_weights(initial_model.weights)
    images = ImageDataset(X)
    masks = _encode_masks(config, images, y, initial_model)
    training_set = read_training_set(images, masks, initial_model, mirror)
    examples = training_set.examples
    if not (pixel_count := int(count_class_pixels(examples, len(masks.classes)).sum())):
        raise CoalscopeError("The masks in y label no pixel that holds data.")
    model = _prepare_model(config, training_set, masks, initial_model)

    def compute_legacy_id() -> str:
        uncut = read_training_set(images, masks, initial_model, mirror, max_whole_pixels=math.inf)
        return compute_run_id(config, model, uncut.examples)

    checkpoint = None
    if config.checkpoint is not None:
        run_id = compute_run_id(config, model, examples)
        checkpoint = Checkpoint(Path(config.checkpoint), run_id, compute_legacy_id)
    trainer = Trainer(config, model)
    if initial and config.incremental:
        trainer = Trainer(config, model, initial.summary.step_count, initial.moments)
    initial_step_count = initial.summary.total_step_count if initial else 0
    pretrained_step_count = initial_step_count - trainer.step_count
    progress = trainer.train(examples, checkpoint, start_time)
    # Wait for the conditions' thread first: while it runs, its warning filters can hide a warning.
    trained_model = replace(trainer.model, conditions=training_set.conditions.result())
    summary = TrainingSummary(
        trainer.step_count,
        len(images),
        pixel_count,
        is_finished=config.incremental or not _is_cut_short(progress),
        image_ids=initial.summary.image_ids if initial else (),
        pretrained_step_count=pretrained_step_count,
        class_iou=tuple(progress.class_iou),
        history=progress.history,
    )
    if not summary.is_finished:
        message = (
            f"max_time={config.max_time:g} left time for only {progress.step} step(s), and "
            f"training needs at least {MIN_TRAINED_STEPS}. Raise max_time."
        )
        warnings.warn(message, ConvergenceWarning, stacklevel=4)
    return TrainingResult(trained_model, summary, trainer.moments if config.incremental else None)


def _is_cut_short(progress: TrainingProgress) -> bool:
    """Return whether `max_time` ended a run before `MIN_TRAINED_STEPS`."""
    return progress.step < min(MIN_TRAINED_STEPS, progress.step_limit or MIN_TRAINED_STEPS)


def _encode_masks(
    config: TrainingConfig, images: ImageDataset, y: Masks, model: SegmentationModel | None
) -> MaskEncoder:
    initial_classes = (model.classes, model.legend) if model else ()
    masks = MaskEncoder(y, images, config.ignore_label, *initial_classes)
    if len(masks.classes) < 2:
        raise CoalscopeError(
            f"Training needs at least two classes, but the masks' labels other than ignore_label "
            f"are {masks.classes.tolist()}. Label some background too."
        )
    if config.ignore_label is None:
        check_blank(images, masks.masks)
    return masks


def _prepare_model(
    config: TrainingConfig,
    training_set: TrainingSet,
    masks: MaskEncoder,
    model: SegmentationModel | None,
) -> SegmentationModel:
    """Return a new model, or `model` with an output for each new class in `masks`."""
    if model is None:
        model = initialize_model(config, training_set.preprocessing, masks.classes, masks.legend)
    elif len(masks.classes) > len(model.classes):
        known_columns = {label: column for column, label in enumerate(model.classes.tolist())}
        columns = [known_columns.get(label) for label in masks.classes.tolist()]
        model = select_classes(config, model, columns, masks.legend)
    return replace(model, classes=masks.classes, legend=masks.legend)
