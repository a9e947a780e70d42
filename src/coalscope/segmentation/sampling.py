"""Sampling batches of equal crops from labeled images of any size."""

from collections.abc import Sequence
from itertools import batched
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int16
from PIL import Image

from coalscope.inference.architecture import STRIDE
from coalscope.inference.preprocessing import Preprocessing
from coalscope.segmentation import augmentation
from coalscope.segmentation.config import TrainingConfig
from coalscope.segmentation.labels import UNLABELED
from coalscope.segmentation.training_set import Example
from coalscope.tiling import round_up

_MAX_ANCHOR_COUNT = 2**16  # labeled pixels that crops are centered near, in all images and classes
_MIN_ANCHOR_COUNT = 256  # in each image and class
_COLOR_SAMPLE_COUNT = 128  # anchors of each image and class, for the color separability
_MAX_VALIDATION_CROPS = 96  # bounds the time of one validation
_UNIFORM_BATCH_COUNT = 16  # for estimating class frequencies to a few percent
_MAX_ZOOM = 2.0  # a factor, up or down
_MAX_SPARSE_ZOOM = 1.5  # a few strokes may be all that distinguishes large from small
_UNAUGMENTED_STEPS = 48  # of incremental training, where degraded crops would delay a first result


class Batch(NamedTuple):
    """Standardized crops and their class indices."""

    images: Float[np.ndarray, "n S S C"]
    labels: Int16[np.ndarray, "n S S"]


class CropSampler:
    """Samples crops around labeled pixels, so that every crop holds some, even of a thin stroke.

    A stroke fills little of a crop. If `is_sparse`, crops are therefore two thirds as wide, and
    each sample of a batch is a 2x2 grid of them. `sample_size` is the side of a sample.
    """

    def __init__(
        self,
        examples: Sequence[Example],
        class_count: int,
        preprocessing: Preprocessing,
        config: TrainingConfig,
        is_sparse: bool = False,
    ) -> None:
        self._examples = examples
        self._preprocessing = preprocessing
        self._config = config
        self._is_sparse = is_sparse
        crop_size = round_up(2 * config.crop_size // 3, STRIDE) if is_sparse else config.crop_size
        if not config.incremental:
            longest_side = max(max(example.labels.shape) for example in examples)
            crop_size = min(crop_size, round_up(longest_side, STRIDE))
        self._crop_size = crop_size
        self.sample_size = 2 * crop_size if is_sparse else crop_size
        divisor = 4 if config.incremental else 2 if is_sparse else 1
        self.batch_size = -(-config.batch_size // divisor)
        self.batch_pixel_count = self.batch_size * self.sample_size**2
        self._anchors: dict[tuple[int, int], np.ndarray] = {}  # by example and class
        counts = np.array([example.count_classes(class_count) for example in examples])
        anchor_count = max(_MIN_ANCHOR_COUNT, _MAX_ANCHOR_COUNT // counts.size)
        rng = np.random.default_rng(0)
        color_samples = [
            self._sample_anchors(index, np.flatnonzero(row), anchor_count, rng)
            for index, row in enumerate(counts)
            if row.any()
        ]
        self._probabilities = _compute_sampling_probabilities(counts, config.class_balance)
        # Where color identifies a class, degrading a crop destroys the evidence, and mixing two is
        # realistic. Where only texture and shape do, it is the other way round.
        self._is_color_separable = augmentation.is_color_separable(color_samples)
        self._blurs_seams = bool(np.count_nonzero(counts.sum(axis=0)) > 2)

    def sample_batch(self, rng: np.random.Generator, step: int = 0) -> Batch:
        """Sample a batch, stratified by class, which steadies batch norm's statistics."""
        is_early = self._config.incremental and step < _UNAUGMENTED_STEPS
        augment = self._config.augment and (self._is_color_separable or not is_early)
        crop_count = self.batch_size * (4 if self._is_sparse else 1)
        cumulative = self._probabilities.T.cumsum()
        quantiles = (np.arange(crop_count) + rng.random(crop_count)) / crop_count
        # Shuffled, or a crop's position in a grid would reveal its class.
        strata = rng.permutation(cumulative.searchsorted(cumulative[-1] * quantiles))
        pairs = zip(*np.divmod(strata, len(self._examples)), strict=True)
        crops = [self._sample_crop(index, label, augment, rng) for label, index in pairs]
        images, labels = _stack_crops(crops)
        if self._is_sparse:
            if augment and self._is_color_separable:
                for pair in rng.permutation(crop_count).reshape(-1, 2):
                    images[pair], labels[pair] = augmentation.mix_crops(
                        images[pair], labels[pair], self._blurs_seams, rng
                    )
            images = augmentation.tile_crops(images)
            labels = augmentation.tile_crops(labels)
        if augment and not self._is_color_separable:
            images = np.stack([augmentation.degrade_crop(image, rng) for image in images])
        return Batch(images, labels)

    def sample_uniform_batches(self) -> list[Batch]:
        """Sample unaugmented crops from anywhere in the images, labeled or not."""
        rng = np.random.default_rng(0)
        areas = np.array([example.area for example in self._examples])
        crop_count = _UNIFORM_BATCH_COUNT * self.batch_size
        crops = []
        for index in rng.choice(len(areas), crop_count, p=areas / areas.sum()):
            example = self._examples[int(index)]
            crops.append(self._extract_plain_crop(example, rng.integers(example.labels.shape)))
        return self._create_batches(crops)

    def create_validation_batches(self, examples: Sequence[Example]) -> list[Batch]:
        """Cut the labeled parts of `examples` into full batches, subsampled if there are many."""
        size = self.sample_size
        cells = []
        for example in examples:
            is_labeled = example.labels[:] != UNLABELED
            for top in range(0, is_labeled.shape[0], size):
                for left in range(0, is_labeled.shape[1], size):
                    if is_labeled[top : top + size, left : left + size].any():
                        cells.append((example, np.add((top, left), size / 2)))
        indices = np.linspace(0, len(cells) - 1, min(len(cells), _MAX_VALIDATION_CROPS)).round()
        crops = [self._extract_plain_crop(*cells[int(index)]) for index in indices]
        if padding_count := -len(crops) % self.batch_size:
            image, labels = crops[0]
            crops += [Batch(image, np.full_like(labels, UNLABELED))] * padding_count
        return self._create_batches(crops)

    def _sample_anchors(
        self, index: int, classes: np.ndarray, count: int, rng: np.random.Generator
    ) -> augmentation.ColorSample:
        """Store `count` anchors for each of an example's `classes`, and return some colors."""
        image = self._examples[index].image[:][..., : self._preprocessing.channels]
        labels = self._examples[index].labels[:]
        colors = []
        for label in classes.tolist():
            anchors = np.divmod(rng.choice(np.flatnonzero(labels == label), count), labels.shape[1])
            self._anchors[index, label] = np.column_stack(anchors)
            colors.append(image[anchors][:_COLOR_SAMPLE_COUNT].astype(np.float32))
        standardized = self._preprocessing.standardize(np.concatenate(colors), image.dtype)
        return standardized, classes.repeat(_COLOR_SAMPLE_COUNT)

    def _create_batches(self, crops: Sequence[Batch]) -> list[Batch]:
        return [_stack_crops(batch) for batch in batched(crops, self.batch_size, strict=True)]

    def _extract_plain_crop(self, example: Example, center: np.ndarray) -> Batch:
        gains = np.ones(self._preprocessing.channels)
        return self._extract_crop(example, center, self.sample_size, np.eye(2), gains)

    def _sample_crop(
        self, index: int, label: int, augment: bool, rng: np.random.Generator
    ) -> Batch:
        example = self._examples[index]
        anchor = rng.choice(self._anchors[index, label])
        axes = np.eye(2)
        gains = np.ones(self._preprocessing.channels)
        if augment:
            axes = augmentation.sample_axes(_MAX_SPARSE_ZOOM if self._is_sparse else _MAX_ZOOM, rng)
            gains = augmentation.sample_gains(len(gains), rng)
        size = self._crop_size
        # A stroke stays clear of the grid's seams, beyond which lies another crop.
        max_offset = size / 4 if self._is_sparse else size / 2 - 2
        center = anchor + axes @ rng.uniform(-max_offset, max_offset, 2)
        shape = np.array(example.labels.shape)
        margin = np.minimum(np.abs(axes).max() * size / 2, shape / 2)
        center = center.clip(margin, shape - margin).round()
        return self._extract_crop(example, center, size, axes, gains)

    def _extract_crop(
        self, example: Example, center: np.ndarray, size: int, axes: np.ndarray, gains: np.ndarray
    ) -> Batch:
        """Return the crop whose pixel p, counted from its middle, lies at ``center + axes @ p``."""
        radius = np.abs(axes).sum(axis=1) * size / 2 + 1
        start = np.floor(center - radius).astype(int)
        stop = np.ceil(center + radius).astype(int)
        region = tuple(map(slice, start.clip(0), stop, strict=True))
        pixels = example.image[region][..., : self._preprocessing.channels]
        labels = example.labels[region]
        padding = np.column_stack([-start, stop - example.labels.shape]).clip(0)
        if padding.any():
            pixels = np.pad(pixels, [*padding, (0, 0)], "symmetric")
            labels = np.pad(labels, padding, constant_values=UNLABELED)
        corner = center - start - axes.sum(axis=1) * size / 2
        matrix = np.column_stack([axes[::-1, ::-1], corner[::-1]]).ravel().tolist()  # x before y

        def warp_plane(plane: np.ndarray, method: Image.Resampling) -> np.ndarray:
            source = Image.fromarray(plane.astype(np.float32))
            return np.asarray(
                source.transform((size, size), Image.Transform.AFFINE, matrix, method)
            )

        planes = [
            gain * warp_plane(pixels[..., channel], Image.Resampling.BILINEAR)
            for channel, gain in enumerate(gains.tolist())
        ]
        image = self._preprocessing.standardize(np.dstack(planes), pixels.dtype)
        return Batch(image, warp_plane(labels, Image.Resampling.NEAREST).astype(np.int16))


def _compute_sampling_probabilities(counts: np.ndarray, class_balance: float) -> np.ndarray:
    """Return the probability of each (example, class), from the `counts` of their pixels."""
    areas = counts.sum(axis=0)
    uniform = (areas > 0) / np.count_nonzero(areas)
    class_probabilities = class_balance * uniform + (1 - class_balance) * areas / areas.sum()
    return class_probabilities * counts / np.maximum(areas, 1)


def _stack_crops(crops: Sequence[Batch]) -> Batch:
    return Batch(*map(np.stack, zip(*crops, strict=True)))
