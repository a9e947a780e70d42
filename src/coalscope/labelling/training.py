"""Training a project's model on its strokes, in rounds that are short enough to interrupt."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Float32

from coalscope import CokeNetSegmenter, save
from coalscope._utils.errors import USER_ERRORS, CoalscopeError
from coalscope.conditions import Conditions, Sample
from coalscope.data import BoundingBox, Legend, Micrograph
from coalscope.data.labels import encode_classes
from coalscope.inference.architecture import STRIDE
from coalscope.inference.model import DEFAULT_OVERLAP, SegmentationModel
from coalscope.inference.plan import ImagePlan, InferenceOptions, plan_inference
from coalscope.inference.predictor import select_argmax_labels
from coalscope.labelling.label_array import (
    ClassNumbers,
    Position,
    SparseLabelArray,
    get_painted_numbers,
    is_mosaic,
    list_tiles,
)
from coalscope.labelling.project import STEPS_AFTER_CHANGE, Project, load_segmenter
from coalscope.labelling.suggestions import compute_candidates, dilate_strokes, select_candidate
from coalscope.segmentation.initialization import create_model, select_classes
from coalscope.segmentation.progress import TrainingSummary
from coalscope.segmentation.trainer import Trainer
from coalscope.tiling import Tiling, round_up

STEPS_PER_ROUND = 8  # a new stroke waits for the round that is running
_OUTPUT_MULTIPLE = 8  # the network has spare outputs, so that a new class compiles nothing
_MAX_OUTPUTS = 255  # class numbers are 8-bit
_NETWORK_TILE_SIZE = 384  # pixels; images of every size are padded to it, for one compilation
_TILES_PER_ROUND = 10  # read for a training round, or for a suggestion
_MIN_RATE_FACTOR = 0.1  # of the learning rate, at the end of its linear decay
_FINE_TUNING_FACTOR = 0.3  # of the learning rate, when starting from a trained model
_OVERSAMPLED_ROUNDS = 4  # in which a new stroke is repeated
_STROKE_CONTEXT = 64  # pixels around a repeated stroke
_MAX_REPEATS = 48  # of a new stroke in a round
_MAX_REPEATED_PIXELS = 2**21  # in all the repeats of a stroke; bounds the memory
_PSEUDO_LABEL_THRESHOLD = 0.7  # probability
_PSEUDO_LABEL_PERIOD = 32  # pixels between pseudo-labeled squares, which are as sparse as strokes
_PSEUDO_LABEL_SIZE = 4  # pixels

type ImageTile = tuple[int, BoundingBox]  # the index of an image, and one of its tiles
type Example = tuple[Micrograph, ClassNumbers]
type Prediction = tuple[ClassNumbers, Float32[np.ndarray, "H W classes"]]


@dataclass
class _RecentStroke:
    tile: ImageTile
    is_changed: Bool[np.ndarray, "H W"]  # over the tile with its margin
    remaining_rounds: int = _OVERSAMPLED_ROUNDS


class InteractiveTrainer:
    """Trains and applies a network whose outputs are the class numbers. It is not thread-safe.

    Parameters
    ----------
    project : Project
    estimator : CokeNetSegmenter, optional
        The parameters of the network, if the project has no model yet.

    Attributes
    ----------
    trained_numbers : list of int
        The class numbers that the network can predict.
    is_compiled : bool
        Whether `compile_network` has run.
    """

    def __init__(self, project: Project, estimator: CokeNetSegmenter | None = None) -> None:
        self.project = project
        self.trained_numbers: list[int] = []
        self.is_compiled = False
        self._estimator = estimator or CokeNetSegmenter(random_state=0)
        self._trainer: Trainer | None = None
        self._initial_model: SegmentationModel | None = None
        self._initial_numbers: list[int] = []
        self._summary = TrainingSummary(0, 0, 0)
        self._conditions: Conditions | None = None
        self._saved_key: object = None
        self._rng = np.random.default_rng(0)
        self._known_labels = project.painted
        self._recent_strokes: list[_RecentStroke] = []
        self._unlabeled_tiles: list[ImageTile] = []
        self._pseudo_labels: dict[ImageTile, ClassNumbers] = {}
        self._samples: dict[Hashable, Sample] = {}
        self._suggested = defaultdict[int, list[tuple[int, int]]](list)
        if project.initial_model_path.exists():
            self._initial_model, self._initial_numbers = self._load_model(
                project.initial_model_path
            )
        paths = [path for path in (project.model_path, project.initial_model_path) if path.exists()]
        if paths:
            self._resume_from(paths[0])

    @property
    def known_numbers(self) -> set[int]:
        """The class numbers that have strokes, or that the initial model predicts."""
        return get_painted_numbers(self.project.painted.values()) | {*self._initial_numbers}

    @property
    def can_train(self) -> bool:
        """Whether there are strokes, two classes, and steps due since the latest change."""
        project = self.project
        return bool(project.painted) and project.remaining_steps > 0 and len(self.known_numbers) > 1

    @property
    def step_count(self) -> int:
        """The training steps so far."""
        return self._summary.step_count

    def compile_network(self) -> None:
        """Compile training and prediction. A new network is standardized on random tiles."""
        images = dict(self._read_tiles(self._sample_tiles(), skip_unreadable=True))
        if not images:
            raise CoalscopeError("None of the images can be read.")
        if self._trainer is None:
            config = self._estimator.get_training_config()
            output_count = _count_outputs(len(self.project.legend.classes))
            model = create_model(config, list(images.values()), output_count)
            self._trainer = Trainer(config, _apply_window_tiling(model))
            _predict_classes(self._trainer.model, next(iter(images.values())), [1])
        self._trainer.compile()
        self._unlabeled_tiles = list(images)
        self.is_compiled = True

    def train_round(self) -> list[ImageTile]:
        """Take `STEPS_PER_ROUND` steps, and return the newest strokes' tiles, latest first."""
        project, trainer = self.project, self._get_trainer()
        rate_factor = max(_MIN_RATE_FACTOR, project.remaining_steps / STEPS_AFTER_CHANGE)
        rate_factor *= _FINE_TUNING_FACTOR if self._initial_model else 1
        project.remaining_steps -= STEPS_PER_ROUND
        painted = project.painted
        numbers = sorted(get_painted_numbers(painted.values()) | {*self._initial_numbers})
        self._update_recent_strokes(painted)
        recent_tiles = [stroke.tile for stroke in reversed(self._recent_strokes)]
        if examples := self._read_examples(painted, recent_tiles):
            model = self._assign_pixel_size(replace(trainer.model, conditions=None))
            if numbers[-1] > len(model.classes):
                model = self._add_spare_outputs(model, model.classes.tolist())
            batch = [*examples.values(), *self._oversample_recent_strokes(examples)]
            images = [model.intensity.convert_image(image) for image, _ in batch]
            class_indices = [labels.astype(np.int16) - 1 for _, labels in batch]
            trainer.model = model
            trainer.train_round(images, class_indices, STEPS_PER_ROUND, rate_factor)
            self.trained_numbers = numbers
            self._update_summary(painted)
        return recent_tiles

    def predict_image(self, image: Micrograph) -> Prediction:
        """Return the class numbers (0 without data), and the probabilities of `trained_numbers`."""
        return _predict_classes(self._get_trainer().model, image, self.trained_numbers)

    def select_suggestion(self) -> tuple[int, Position] | None:
        """Return an image index and a position in it where a stroke would help most.

        It avoids the existing strokes and the previous suggestions.
        """
        model = self._get_trainer().model
        candidates = []
        positions: list[tuple[int, tuple[int, int]]] = []
        for (index, tile), image in self._read_tiles(self._sample_tiles(), skip_unreadable=True):
            numbers, probabilities = self.predict_image(image)
            region = self.project.images.add_margin(index, tile)
            is_known = self.project.get_labels(index).read_region(region) > 0
            for row, column in self._suggested[index]:
                if pixel := BoundingBox(row, column, row + 1, column + 1).intersect(region):
                    is_known[pixel.to_slices(region)] = True
            pixels = np.atleast_3d(model.intensity.convert_image(image)[:])
            is_eligible = (numbers > 0) & ~dilate_strokes(is_known)
            channels = model.preprocessing.channels
            candidates.append(
                compute_candidates(pixels[..., :channels], probabilities, is_eligible)
            )
            centers = candidates[-1].centers + region[:2]
            positions += [(index, (row, column)) for row, column in centers.tolist()]
        if not positions:
            return None
        _, uncertainty, features = map(np.concatenate, zip(*candidates, strict=True))
        index, position = positions[select_candidate(uncertainty, features)]
        self._suggested[index].append(position)
        return index, position

    def export_model(self) -> SegmentationModel:
        """Return a model of the trained classes alone, with the project's legend and marks."""
        trainer, legend = self._get_trainer(), self.project.legend
        labels = sorted(legend.classes[number - 1] for number in self.trained_numbers)
        columns = [legend.classes.index(label) for label in labels]
        model = select_classes(trainer.config, trainer.model, columns, legend.only(labels))
        return replace(model, marks=tuple(self.project.images.marks))

    def prepare_save(self) -> Callable[[], None]:
        """Take a snapshot of the model, and return a function that saves it on any thread."""
        if not self.trained_numbers:
            return lambda: None
        summary = self._summary
        if self.project.painted:
            summary = replace(summary, is_finished=self.project.remaining_steps <= 0)
        return partial(self._save_model, self.export_model(), summary)

    def _get_trainer(self) -> Trainer:
        assert self._trainer is not None, "compile_network creates the network"
        return self._trainer

    def _load_model(self, path: Path) -> tuple[SegmentationModel, list[int]]:
        """Return the model of a file with class numbers as outputs, and those that it predicts."""
        self._estimator = load_segmenter(path)
        model, legend = self._estimator.get_model(), self.project.legend
        if not model.legend.names.keys() <= legend.names.keys():
            raise CoalscopeError(f"{path} has classes that this project lacks. Move it away.")
        numbers = [legend.classes.index(label) + 1 for label in encode_classes(model.classes)[0]]
        return _apply_window_tiling(self._add_spare_outputs(model, numbers)), numbers

    def _resume_from(self, path: Path) -> None:
        model, self.trained_numbers = self._load_model(path)
        self._summary = self._estimator.get_summary()
        self._conditions = model.conditions
        if self.project.painted:  # a network that trains on these images takes them uncorrected
            model = replace(model, conditions=None)
        self._trainer = Trainer(self._estimator.get_training_config(), model, self.step_count)
        if path == self.project.model_path:
            self._saved_key = _get_save_key(self._estimator.get_model(), self._summary)

    def _add_spare_outputs(self, model: SegmentationModel, numbers: list[int]) -> SegmentationModel:
        """Move each output of `model` to its class number in `numbers`, and add the others."""
        outputs = range(1, _count_outputs(len(self.project.legend.classes)) + 1)
        columns = [numbers.index(output) if output in numbers else None for output in outputs]
        config = self._estimator.get_training_config()
        return select_classes(config, model, columns, Legend.of(outputs))

    def _assign_pixel_size(self, model: SegmentationModel) -> SegmentationModel:
        """Use the initial model's pixel size, or else the median of the painted images'."""
        if self._initial_model and self._initial_model.pixel_size:
            return model
        sizes = [*filter(None, map(self.project.images.get_pixel_size, self.project.painted))]
        pixel_size = statistics.median_low(sizes) if sizes else None
        return replace(model, preprocessing=replace(model.preprocessing, pixel_size=pixel_size))

    def _update_summary(self, painted: dict[int, SparseLabelArray]) -> None:
        # An image whose strokes were erased stays listed, because the weights have seen them.
        image_ids = {*self._summary.image_ids, *map(self.project.images.get_image_id, painted)}
        self._summary = TrainingSummary(
            step_count=self._get_trainer().step_count,
            image_count=len(painted),
            labeled_pixel_count=sum(int(labels.counts.sum()) for labels in painted.values()),
            is_finished=self.project.remaining_steps <= 0,
            image_ids=tuple(sorted(image_ids)),
            pretrained_step_count=self._summary.pretrained_step_count,
        )

    def _sample_tiles(self) -> list[ImageTile]:
        images = self.project.images
        tiles = []
        for index in self._rng.permutation(len(images))[:_TILES_PER_ROUND].tolist():
            with suppress(*USER_ERRORS):  # an unreadable file is reported when it is shown
                tiles += [(index, tile) for tile in list_tiles(images.get_header(index).size)]
        return [tiles[k] for k in self._rng.permutation(len(tiles))[:_TILES_PER_ROUND]]

    def _read_tiles(
        self, tiles: Iterable[ImageTile], skip_unreadable: bool = False
    ) -> Iterator[tuple[ImageTile, Micrograph]]:
        images = self.project.images
        for index, tile in sorted(tiles):
            with suppress(*USER_ERRORS if skip_unreadable else ()):
                yield (index, tile), images.read_region(index, images.add_margin(index, tile))

    def _read_examples(
        self, painted: dict[int, SparseLabelArray], recent_tiles: list[ImageTile]
    ) -> dict[ImageTile, Example]:
        """Read `recent_tiles`, then random painted tiles, up to `_TILES_PER_ROUND` in all."""
        pool = [(index, tile) for index, labels in painted.items() for tile in labels.tiles]
        pool += self._unlabeled_tiles if self._initial_model else []
        tiles = dict.fromkeys(recent_tiles + [pool[k] for k in self._rng.permutation(len(pool))])
        missing_numbers = {*self._initial_numbers} - get_painted_numbers(painted.values())
        examples = {}
        for (index, tile), image in self._read_tiles(list(tiles)[:_TILES_PER_ROUND]):
            labels = painted.get(index) or SparseLabelArray(image.size)
            numbers = labels.read_region(self.project.images.add_margin(index, tile))
            if missing_numbers:
                numbers = self._add_pseudo_labels((index, tile), image, numbers, missing_numbers)
            if numbers.any():
                examples[index, tile] = image, numbers
        return examples

    def _add_pseudo_labels(
        self, tile: ImageTile, image: Micrograph, strokes: ClassNumbers, missing_numbers: set[int]
    ) -> ClassNumbers:
        """Add the initial model's confident predictions of `missing_numbers`, away from `strokes`.

        This prevents catastrophic forgetting of the classes that are not painted.
        """
        if tile not in self._pseudo_labels and self._initial_model:
            numbers, scores = _predict_classes(self._initial_model, image, self._initial_numbers)
            axes = (
                np.arange(side) % _PSEUDO_LABEL_PERIOD < _PSEUDO_LABEL_SIZE for side in image.size
            )
            is_confident = scores.max(axis=2) > _PSEUDO_LABEL_THRESHOLD
            self._pseudo_labels[tile] = numbers * (np.outer(*axes) & is_confident)
        pseudo_labels = self._pseudo_labels[tile]
        is_used = np.isin(pseudo_labels, [*missing_numbers]) & ~dilate_strokes(strokes > 0)
        return np.where(is_used, pseudo_labels, strokes)

    def _update_recent_strokes(self, painted: dict[int, SparseLabelArray]) -> None:
        for stroke in self._recent_strokes:
            stroke.remaining_rounds -= 1
        strokes = [stroke for stroke in self._recent_strokes if stroke.remaining_rounds]
        for index, labels in painted.items() if self.trained_numbers else ():
            previous = self._known_labels.get(index, SparseLabelArray(labels.size))
            for tile in labels.list_changed_tiles(previous):
                region = self.project.images.add_margin(index, tile)
                is_changed = labels.read_region(region) != previous.read_region(region)
                strokes.append(_RecentStroke((index, tile), is_changed))
        self._known_labels = painted
        self._recent_strokes = strokes[-_TILES_PER_ROUND // 2 :]

    def _oversample_recent_strokes(self, examples: dict[ImageTile, Example]) -> list[Example]:
        """Repeat crops of the newest strokes, up to half as many pixels as all the strokes have."""
        labeled_count = sum(np.count_nonzero(numbers) for _, numbers in examples.values())
        repeated: list[Example] = []
        for stroke in (stroke for stroke in self._recent_strokes if stroke.tile in examples):
            image, numbers = examples[stroke.tile]
            rows, columns = np.nonzero(stroke.is_changed & (numbers > 0))
            if len(rows):
                edges = rows.min(), columns.min(), rows.max() + 1, columns.max() + 1
                box = BoundingBox(*map(int, edges))
                box = box.expand(_STROKE_CONTEXT, image.size)
                limit = min(_MAX_REPEATS, _MAX_REPEATED_PIXELS // prod(box.size))
                count = min(labeled_count // (2 * len(rows)), limit) // len(self._recent_strokes)
                crop = Micrograph.of(image[box.to_slices()], image.name)
                repeated += [(crop, numbers[box.to_slices()])] * count
        return repeated

    def _save_model(self, model: SegmentationModel, summary: TrainingSummary) -> None:
        if (key := _get_save_key(model, summary)) == self._saved_key:
            return
        if self.project.painted:
            self._update_conditions(model)
        estimator = self._estimator.with_model(replace(model, conditions=self._conditions), summary)
        save(estimator, self.project.model_path)
        self._saved_key = key

    def _update_conditions(self, model: SegmentationModel) -> None:
        """Fit the light and the material of the painted fields and of the painted mosaic tiles."""
        initial = self._initial_model.conditions if self._initial_model else None
        if self._initial_model and not initial:  # it would refuse its own training images
            return
        images = self.project.images
        samples: dict[Hashable, Sample] = {}
        for index, labels in self.project.painted.items():
            whole = [BoundingBox.from_size(labels.size)]
            for region in sorted(labels.tiles) if is_mosaic(labels.size) else whole:
                key = index, region, images.get_marks(index), model.pixel_size
                if key not in self._samples:
                    image = model.intensity.convert_image(images.read_region(index, region))
                samples[key] = self._samples.get(key) or Sample.from_image(image, model.pixel_size)
        if samples.keys() != self._samples.keys():
            self._conditions = Conditions.from_samples([*samples.values()], initial, images.mirror)
            self._samples = samples


def _count_outputs(class_count: int) -> int:
    return min(round_up(max(class_count, 1), _OUTPUT_MULTIPLE), _MAX_OUTPUTS)


def _get_save_key(model: SegmentationModel, summary: TrainingSummary) -> object:
    """Return what can differ between two saves. The step count stands for the weights."""
    colored_legend = replace(model.legend, colours=model.legend.palette)
    return summary.step_count, summary.is_finished, colored_legend, model.marks


def _apply_window_tiling(model: SegmentationModel) -> SegmentationModel:
    """Configure `model` for tiles from `ImageStore`, which already have the marks applied."""
    tiling = Tiling(_NETWORK_TILE_SIZE, DEFAULT_OVERLAP, STRIDE, min_size=_NETWORK_TILE_SIZE)
    return replace(model, tiling=tiling, marks=(), flip_average=False)


def _predict_classes(model: SegmentationModel, image: Micrograph, numbers: list[int]) -> Prediction:
    """Predict `image`, with the probabilities renormalized over the outputs `numbers`."""
    if model.conditions:
        (plan,) = plan_inference(model, [image], InferenceOptions(force=True))
    else:
        plan = ImagePlan()
        image = model.intensity.convert_image(image)
    block = model.create_predictor().predict_image(image, plan, probabilities=True)
    assert block.probabilities is not None
    planes = np.moveaxis(block.probabilities, 2, 0)[np.array(numbers) - 1]
    totals = planes.sum(axis=0)
    probabilities = np.moveaxis(planes / np.maximum(totals, np.finfo(np.float32).tiny), 0, 2)
    predicted = select_argmax_labels(probabilities, np.array(numbers, np.uint8))
    has_data = image.data_in()
    return predicted if has_data is None else predicted * has_data, probabilities
