"""The interface through which every model labels an image or a region of one."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Float32, Integer

from coalscope.conditions import Assessment
from coalscope.conditions.resampling import compute_resampling_weights
from coalscope.data import BoundingBox, Legend, Micrograph
from coalscope.data.labels import NO_DATA
from coalscope.data.tagged import get_label_dtype
from coalscope.inference.plan import ImagePlan, TrainingContext
from coalscope.io.dataset import ImageDataset

ENTROPY_STEP = 4  # pixels between samples of the entropy, which suffice for the mean of a cell


class PredictionBlock(NamedTuple):
    """The results for a rectangle whose top left pixel is at (`top`, `left`) of the image.

    `sampled_entropy` is at the image's rows and columns that are multiples of `ENTROPY_STEP`.
    """

    top: int
    left: int
    labels: Integer[np.ndarray, "rows columns"]
    probabilities: Float32[np.ndarray, "rows columns classes"] | None = None
    sampled_entropy: Float32[np.ndarray, "sampled_rows sampled_columns"] | None = None

    @property
    def box(self) -> BoundingBox:
        """The rectangle in the image."""
        height, width = self.labels.shape
        return BoundingBox(self.top, self.left, self.top + height, self.left + width)

    @classmethod
    def concatenate(cls, blocks: Sequence[PredictionBlock], axis: int) -> PredictionBlock:
        """Join adjacent blocks along the rows (`axis` 0) or the columns (1), into new arrays."""
        arrays = zip(*(block[2:] for block in blocks), strict=True)
        joined = [None if parts[0] is None else np.concatenate(parts, axis) for parts in arrays]
        return cls(blocks[0].top, blocks[0].left, *joined)  # type: ignore[arg-type]

    def crop(self, box: BoundingBox) -> PredictionBlock:
        """Return a view of the results in `box`, which must lie inside this block."""
        region = box.to_slices(self.box)
        sampled_region = get_sampled_box(box).to_slices(get_sampled_box(self.box))
        return PredictionBlock(
            box.top,
            box.left,
            self.labels[region],
            None if self.probabilities is None else self.probabilities[region],
            None if self.sampled_entropy is None else self.sampled_entropy[sampled_region],
        )


@dataclass(frozen=True, eq=False)
class PredictionRequest:
    """A `region` of an `image` that is prepared except for the light correction of `assessment`."""

    image: Micrograph
    assessment: Assessment | None
    region: BoundingBox

    @property
    def corrected_image(self) -> Micrograph:
        """A lazy view of the image with its light corrected."""
        return self.assessment.corrected(self.image) if self.assessment else self.image


class Predictor(ABC):
    """Applies a model to planned images. Predictions of regions equal those of the whole image.

    Its methods take an image as it was opened, and apply its plan. They are thread-safe.
    """

    has_probabilities: bool

    def __init__(self, legend: Legend) -> None:
        self._legend = legend
        self._legend_with_no_data, self._no_data_label = legend.with_spare(NO_DATA)

    def get_legend(self, image: Micrograph, plan: ImagePlan) -> Legend:
        """Return the legend of every label that `image` can get."""
        return self._get_legend(plan.prepare(image))

    def get_input_region(
        self, image: Micrograph, plan: ImagePlan, region: BoundingBox
    ) -> BoundingBox:
        """Return the part of `image` that is read in order to predict `region`."""
        return self._get_input_region(plan.prepare(image), region)

    def predict_blocks(
        self,
        image: Micrograph,
        plan: ImagePlan,
        region: BoundingBox | None = None,
        probabilities: bool = False,
    ) -> Generator[PredictionBlock]:
        """Predict `region`, by default the whole image, in blocks of rows from the top."""
        requests = [_create_request(image, plan, region)]
        with closing(self._predict_requests(requests, probabilities)) as results:
            for request, block in results:
                yield self._mask_no_data(block, request.image)

    def predict_image(
        self,
        image: Micrograph,
        plan: ImagePlan,
        region: BoundingBox | None = None,
        probabilities: bool = False,
    ) -> PredictionBlock:
        """Return the blocks of `predict_blocks` as one."""
        blocks = list(self.predict_blocks(image, plan, region, probabilities))
        return PredictionBlock.concatenate(blocks, axis=0)

    def predict_images(
        self, images: ImageDataset, plans: Sequence[ImagePlan], probabilities: bool = False
    ) -> Generator[tuple[Micrograph, Legend, Iterator[PredictionBlock]]]:
        """Yield each image as prepared, its legend and its blocks. A batch may span images."""
        open_files: dict[PredictionRequest, ExitStack] = {}

        def open_requests() -> Iterator[PredictionRequest]:
            for index, plan in enumerate(plans):
                file = stack.enter_context(ExitStack())
                request = _create_request(file.enter_context(images.open(index)), plan, None)
                open_files[request] = file
                yield request

        with (
            ExitStack() as stack,
            closing(self._predict_requests(open_requests(), probabilities)) as results,
        ):
            for request, pairs in groupby(results, itemgetter(0)):
                with open_files.pop(request):
                    blocks = (self._mask_no_data(block, owner.image) for owner, block in pairs)
                    yield request.image, self._get_legend(request.image), blocks

    @abstractmethod
    def _get_input_region(self, image: Micrograph, region: BoundingBox) -> BoundingBox:
        """Implement `get_input_region` for a prepared image."""

    @abstractmethod
    def _predict_requests(
        self, requests: Iterable[PredictionRequest], probabilities: bool
    ) -> Generator[tuple[PredictionRequest, PredictionBlock]]:
        """Yield writable blocks that cover each request's region, in order."""

    def _get_legend(self, image: Micrograph) -> Legend:
        return self._legend if image.has_data is None else self._legend_with_no_data

    def _mask_no_data(self, block: PredictionBlock, image: Micrograph) -> PredictionBlock:
        """Give pixels without data the spare label, and zero probabilities and entropy."""
        labels = block.labels.astype(get_label_dtype(self._get_legend(image).names), copy=False)
        if (has_data := image.data_in(block.box.to_slices())) is not None:
            is_missing = ~has_data
            labels[is_missing] = self._no_data_label
            if block.probabilities is not None:
                block.probabilities[is_missing] = 0
            if block.sampled_entropy is not None:
                block.sampled_entropy[sample_grid(is_missing, block.top, block.left)] = 0
        return block._replace(labels=labels)


class InferenceModel(TrainingContext, Protocol):
    """A model that can be planned for and applied: a segmenter or a windowed classifier."""

    def create_predictor(self) -> Predictor:
        """Return a predictor, which may be reused for any number of images."""


def _create_request(
    image: Micrograph, plan: ImagePlan, region: BoundingBox | None
) -> PredictionRequest:
    plan.check()
    region = region or BoundingBox.from_size(image.size)
    return PredictionRequest(plan.prepare(image), plan.assessment, region)


def get_source_region(
    region: BoundingBox, source_size: tuple[int, int], target_size: tuple[int, int]
) -> BoundingBox:
    """Return the pixels that resampling reads in order to compute `region` of the target."""
    spans = zip(region.to_slices(), source_size, target_size, strict=True)
    return BoundingBox.from_slices(*(compute_resampling_weights(*span)[1] for span in spans))


def get_sampled_box(box: BoundingBox) -> BoundingBox:
    """Return the indices of the entropy samples that lie in `box`."""
    return BoundingBox(*(-(-edge // ENTROPY_STEP) for edge in box))


def sample_grid(values: np.ndarray, top: int, left: int) -> np.ndarray:
    """Return the `values` of a block at (`top`, `left`) that lie on the entropy's sampling grid."""
    return values[-top % ENTROPY_STEP :: ENTROPY_STEP, -left % ENTROPY_STEP :: ENTROPY_STEP]


def select_argmax_labels(probabilities: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return ``values[probabilities.argmax(-1)]``, vectorized over pixels and not over classes."""
    maximum, *other_planes = np.moveaxis(probabilities, -1, 0)
    argmax = np.zeros(maximum.shape, np.uint8)
    for index, plane in enumerate(other_planes, 1):
        np.maximum(argmax, (plane > maximum) * np.uint8(index), out=argmax)
        maximum = np.maximum(maximum, plane)
    return values.take(argmax)
