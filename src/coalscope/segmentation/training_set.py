"""Reading labeled images once, at one pixel size and bit depth."""

import math
import statistics
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, Self

import numpy as np

from coalscope.conditions import Conditions, Light, Sample, Shading, remove_shading
from coalscope.conditions.light import CorrectedView
from coalscope.conditions.resampling import resample_image
from coalscope.conditions.sample import count_informative_channels
from coalscope.data import Micrograph, tag_array
from coalscope.data.disk_array import DiskArray
from coalscope.data.intensity import IntensityRange, get_extreme_values
from coalscope.data.micrograph import OffsetView, Pixels, Region
from coalscope.inference.model import SegmentationModel
from coalscope.inference.preprocessing import Preprocessing, select_channels
from coalscope.io.dataset import ImageDataset
from coalscope.segmentation.labels import UNLABELED, MaskEncoder, check_mask_size

MAX_MEMORY_BYTES = 256 * 2**20  # of examples; the rest go to temporary files
MAX_WHOLE_PIXELS = 2**25  # of a larger image, only the tiles that hold labels are read
_TILE_SIZE = 1024  # pixels
_FILE_BYTES = 2**28  # arrays share temporary files of this size, to spare file descriptors
_SAMPLED_PIXEL_COUNT = 2**20  # for each channel's mean and standard deviation


class Example(NamedTuple):
    """An image (H, W, C) in its stored values, and its class indices (H, W)."""

    image: Pixels
    labels: Pixels

    @property
    def area(self) -> int:
        """The number of pixels, labeled or not."""
        return math.prod(self.labels.shape)

    def crop(self, region: Region) -> Example:
        """Return a lazy view of `region`."""
        return Example(OffsetView.part(self.image, region), OffsetView.part(self.labels, region))

    def count_classes(self, class_count: int) -> np.ndarray:
        """Count the pixels of each class."""
        labels = self.labels[:]
        return np.array([np.count_nonzero(labels == index) for index in range(class_count)])


class ArrayStore:
    """Holds arrays in memory up to `MAX_MEMORY_BYTES`, and further ones on disk."""

    def __init__(self) -> None:
        self._byte_count = 0
        self._open_files: dict[tuple[object, ...], tuple[DiskArray, int]] = {}

    def add(self, array: np.ndarray) -> Pixels:
        """Return `array` itself, or a view of its copy in a temporary file."""
        self._byte_count += array.nbytes
        if self._byte_count <= MAX_MEMORY_BYTES:
            return array
        height, width, *channels = array.shape
        row_shape = 1 << (width - 1).bit_length(), *channels  # similar widths share a file
        file, top = self._open_files.get((row_shape, array.dtype), (None, 0))
        if file is None or top + height > file.shape[0]:
            row_count = max(height, _FILE_BYTES // (math.prod(row_shape) * array.itemsize))
            file = DiskArray((row_count, *row_shape), array.dtype)
            top = 0
        self._open_files[row_shape, array.dtype] = file, top + height
        region = slice(top, top + height), slice(0, width)
        file[region] = array
        return OffsetView.part(file, region)


class TrainingSet(NamedTuple):
    """The examples, and what a model records of them. `conditions` completes during training."""

    examples: list[Example]
    preprocessing: Preprocessing
    conditions: Future[Conditions | None]


def read_training_set(
    images: ImageDataset,
    masks: MaskEncoder,
    initial_model: SegmentationModel | None,
    mirror: Shading | None = None,
    max_whole_pixels: float = MAX_WHOLE_PIXELS,
) -> TrainingSet:
    """Read `images`, and learn their preprocessing and conditions.

    The preprocessing of `initial_model` is retained, and its conditions are extended. If it has no
    conditions it gets none, because `images` are not all that it was trained on.
    """
    headers = [images.get_header(index) for index in range(len(images))]
    pixel_size = initial_model.pixel_size if initial_model else _get_median_pixel_size(headers)
    conditions = initial_model.conditions if initial_model else None
    stride = _get_sampling_stride(headers)
    store = ArrayStore()
    examples = []
    summaries = []
    samples = []
    for pixels, indices, name in _read_labeled_tiles(images, masks, mirror, max_whole_pixels):
        image, indices = resample_example(Micrograph.of(pixels, name), indices, pixel_size)
        examples.append(Example(store.add(np.atleast_3d(image.pixels[:])), store.add(indices)))
        summaries.append(_ImageSummary.from_image(image, stride))
        if conditions or not initial_model:
            samples.append(Sample.from_image(image))
    executor = ThreadPoolExecutor(1)
    future = executor.submit(
        lambda: Conditions.from_samples(samples, conditions, mirror) if samples else None
    )
    executor.shutdown(wait=False)
    depths = {(sample.statistics.dtype, sample.statistics.white) for sample in samples}
    if (initial_model or len(depths) > 1) and (fitted := future.result()):
        for index, sample in enumerate(samples):
            if light := _get_depth_conversion(fitted, sample, initial_model is None):
                example = examples[index]
                examples[index] = Example(CorrectedView(example.image, light), example.labels)
                summaries[index] = summaries[index].convert_depth(light)
    if initial_model:
        _check_summaries(summaries, initial_model.intensity, initial_model.preprocessing.channels)
        return TrainingSet(examples, initial_model.preprocessing, future)
    return TrainingSet(examples, _compute_preprocessing(summaries, pixel_size), future)


def estimate_preprocessing(images: Sequence[Micrograph]) -> Preprocessing:
    """Learn the standardization of `images`, with no pixel size."""
    stride = _get_sampling_stride(images)
    return _compute_preprocessing([_ImageSummary.from_image(image, stride) for image in images])


def resample_example(
    image: Micrograph, indices: np.ndarray, pixel_size: float | None
) -> tuple[Micrograph, np.ndarray]:
    """Resample an image and its class `indices` to `pixel_size`, and unlabel no-data pixels."""
    image = resample_image(image, pixel_size).loaded()
    for axis, (source, target) in enumerate(zip(indices.shape, image.size, strict=True)):
        if source != target:
            indices = indices.take((2 * np.arange(target) + 1) * source // (2 * target), axis)
    indices = indices.astype(np.int16)
    if (has_data := image.data_in()) is not None:
        indices[~has_data] = UNLABELED
    return image, indices


def _get_median_pixel_size(images: Sequence[Micrograph]) -> float | None:
    sizes = [image.pixel_size for image in images if image.pixel_size]
    return statistics.median_low(sizes) if sizes else None


def _get_sampling_stride(images: Sequence[Micrograph]) -> int:
    return 1 + math.isqrt(sum(math.prod(image.size) for image in images) // _SAMPLED_PIXEL_COUNT)


def _get_depth_conversion(
    conditions: Conditions, sample: Sample, is_first_fit: bool
) -> Light | None:
    """Return the conversion to the model's bit depth, or None if the image has that depth."""
    has_dtype = sample.statistics.dtype == conditions.dtype
    if is_first_fit and has_dtype and sample.statistics.white in (None, conditions.white):
        return None
    light = conditions.get_depth_conversion(sample)
    return None if has_dtype and light.is_same else light


def _read_labeled_tiles(
    images: ImageDataset, masks: MaskEncoder, mirror: Shading | None, max_whole_pixels: float
) -> Iterator[tuple[np.ndarray, np.ndarray, str]]:
    """Yield the pixels, class indices and name of each image, or of a mosaic's labeled tiles."""
    for index, mask in enumerate(masks.masks):
        with images.open(index) as source:
            image = remove_shading(source, mirror)
            check_mask_size(mask, image.size, image.name)
            if mask.size <= max_whole_pixels:
                yield image[:], masks.encode(index, mask), image.name
                continue
            height, width = image.size
            for top in range(0, height, _TILE_SIZE):
                rows = slice(top, top + _TILE_SIZE)
                indices = masks.encode(index, mask[rows])
                tiles = [slice(left, left + _TILE_SIZE) for left in range(0, width, _TILE_SIZE)]
                if tiles := [tile for tile in tiles if (indices[:, tile] != UNLABELED).any()]:
                    band = image[rows, : tiles[-1].stop]
                    for tile in tiles:
                        yield band[:, tile].copy(), indices[:, tile], image.name


class _ImageSummary(NamedTuple):
    """What the preprocessing needs of one example."""

    pixels: np.ndarray  # a subsample, of shape (n, C)
    extremes: np.ndarray
    channel_count: int
    name: str

    @classmethod
    def from_image(cls, image: Micrograph, stride: int) -> Self:
        pixels = np.atleast_3d(image.pixels[:])
        subsample = pixels[::stride, ::stride]
        if (has_data := image.data_in()) is not None:
            subsample = subsample[has_data[::stride, ::stride]]
        subsample = np.array(subsample).reshape(-1, pixels.shape[2])
        channel_count = count_informative_channels(pixels)
        return cls(subsample, get_extreme_values(image), channel_count, image.name)

    def convert_depth(self, light: Light) -> Self:
        extremes = light.undo(np.asarray(self.extremes)[None])[0]
        return self._replace(
            pixels=light.undo(self.pixels[None])[0],
            extremes=tag_array(extremes, white=light.trained_white),
        )


def _check_summaries(
    summaries: list[_ImageSummary], intensity: IntensityRange, channel_count: int
) -> None:
    for summary in summaries:
        intensity.check_image(summary.extremes, summary.name)
        select_channels(summary.pixels[None], channel_count, summary.name)


def _compute_preprocessing(
    summaries: list[_ImageSummary], pixel_size: float | None = None
) -> Preprocessing:
    channel_count = max(summary.channel_count for summary in summaries)
    intensity = IntensityRange.from_images(summary.extremes for summary in summaries)
    _check_summaries(summaries, intensity, channel_count)
    pixels = [summary.pixels[:, :channel_count] for summary in summaries]
    return Preprocessing.from_samples(pixels, intensity, pixel_size)
