"""A trained segmentation network, with everything that prediction needs."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import groupby
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from coalscope.conditions import Conditions, Light
from coalscope.conditions.resampling import (
    compute_resampling_weights,
    get_resampled_size,
    resample_bands,
    resample_image,
)
from coalscope.data import BoundingBox, Legend, Micrograph
from coalscope.data.intensity import IntensityRange
from coalscope.data.labels import compute_entropy, encode_classes
from coalscope.data.marks import Mark
from coalscope.data.micrograph import get_row_blocks
from coalscope.data.tagged import get_label_dtype
from coalscope.inference.architecture import STRIDE, Architecture, Weights
from coalscope.inference.forward import InputTransform, compute_probabilities
from coalscope.inference.predictor import (
    PredictionBlock,
    PredictionRequest,
    Predictor,
    get_source_region,
    sample_grid,
    select_argmax_labels,
)
from coalscope.inference.preprocessing import Preprocessing, select_channels
from coalscope.inference.sliding_window import Tile, TiledRegion, get_tiled_region, predict_regions
from coalscope.inference.trace_cache import call_with_cached_trace
from coalscope.tiling import Tiling, assemble_tile

DEFAULT_TILE_SIZE = 480  # pixels; at 512 a tile needs over 32 MiB, which malloc maps on every call
DEFAULT_OVERLAP = 32  # pixels; one step of the tile grid
_LEVEL_COUNT = 256  # of an 8-bit image


def create_tiling(
    tile_size: int = DEFAULT_TILE_SIZE, overlap: int = DEFAULT_OVERLAP, two_sides: bool = True
) -> Tiling:
    """Return a network's tile grid, which is aligned so that all tiles pool the same pixels."""
    return Tiling(tile_size, overlap, STRIDE, two_sides=two_sides)


@dataclass(frozen=True, eq=False)
class SegmentationModel:
    """The learned state of a segmenter, and its prediction settings. It is an `InferenceModel`.

    The settings have the meanings of `CokeNetSegmenter`'s parameters.
    """

    architecture: Architecture
    weights: Weights
    preprocessing: Preprocessing
    classes: np.ndarray
    legend: Legend
    conditions: Conditions | None = None
    marks: tuple[Mark, ...] = ()
    tiling: Tiling = create_tiling()  # noqa: RUF009
    flip_average: bool = False
    match_light: bool = True
    force: bool = False
    mixed_precision: bool | None = None
    n_jobs: int | None = None

    @property
    def pixel_size(self) -> float | None:
        """The pixel size in µm at which the network works, if the training images stated one."""
        return self.preprocessing.pixel_size

    @property
    def intensity(self) -> IntensityRange:
        """The range of the training images' values."""
        return self.preprocessing.intensity

    def create_tile_function(
        self, dtype: DTypeLike | None = None
    ) -> Callable[[jax.Array], jax.Array]:
        """Return a function from tiles (n, H, W, C) of `dtype`'s range to (n, H, W, classes)."""
        white = self.intensity.get_white(self.preprocessing.resolve_dtype(dtype))
        transform = InputTransform.from_preprocessing(self.preprocessing, np.array([white], "f4"))

        def predict_tiles(tiles: jax.Array) -> jax.Array:
            planes = compute_probabilities(
                self.architecture, self.weights, tiles, transform, self.flip_average
            )
            return jnp.moveaxis(planes, 0, -1)

        return predict_tiles

    def create_predictor(self) -> Predictor:
        """Copy the weights to the devices, and return a predictor that uses them."""
        return NetworkPredictor(self)


class NetworkPredictor(Predictor):
    """Applies a network at its own pixel size, on one grid of tiles for the whole image."""

    has_probabilities = True

    def __init__(self, model: SegmentationModel) -> None:
        labels, legend = encode_classes(model.classes, model.legend)
        super().__init__(legend)
        self._model = model
        self._class_labels = np.array(labels, get_label_dtype(labels))
        local_devices = jax.local_devices()
        self._weights = {device: jax.device_put(model.weights, device) for device in local_devices}
        builtin_key = model.architecture.builtin_key
        # float16 is as fast as bfloat16, whose rounding moves probabilities by over 0.02. Its range
        # is known to suffice only for the built-in networks.
        is_half_safe = builtin_key and model.mixed_precision is not False
        use_float16 = is_half_safe and local_devices[0].platform == "gpu"
        settings = {
            "flip_average": model.flip_average,
            "compute_dtype": "float16" if use_float16 else "float32",
        }
        self._forward = partial(compute_probabilities, model.architecture, **settings)
        self._trace_key = builtin_key and (*builtin_key, *settings.values())

    def _get_input_region(self, image: Micrograph, region: BoundingBox) -> BoundingBox:
        size = get_resampled_size(image, self._model.pixel_size)
        region = get_source_region(region, size, image.size)
        region = get_tiled_region(self._model.tiling, region, size)
        return get_source_region(region, image.size, size)

    def _predict_requests(
        self, requests: Iterable[PredictionRequest], probabilities: bool
    ) -> Generator[tuple[PredictionRequest, PredictionBlock]]:
        for is_resampled, group in groupby(requests, self._needs_resampling):
            results = predict_regions(
                self._run_network,
                map(self._get_network_input, group),
                self._model.tiling,
                self._class_labels,
                probabilities or is_resampled,
                self._model.n_jobs,
            )
            with closing(results):
                if not is_resampled:
                    yield from results
                    continue
                for request, pairs in groupby(results, itemgetter(0)):
                    blocks = (block for _, block in pairs)
                    for block in self._resample_blocks(request, blocks, probabilities):
                        yield request, block

    def _needs_resampling(self, request: PredictionRequest) -> bool:
        return get_resampled_size(request.image, self._model.pixel_size) != request.image.size

    def _get_network_input(self, request: PredictionRequest) -> TiledRegion:
        """Return the pixels to cut into tiles. Unless resampled, they are corrected as tiles."""
        image, region = request.image, request.region
        if self._needs_resampling(request):
            image = resample_image(request.corrected_image, self._model.pixel_size)
            region = get_source_region(region, image.size, request.image.size)
        return TiledRegion(replace(image, has_data=None), region, request)

    def _run_network(self, tiles: Sequence[Tile], batch_size: int, device: jax.Device) -> jax.Array:
        """Stack raw tiles and run the forward pass, which corrects 8-bit ones by a lookup table."""
        model, channels = self._model, self._model.preprocessing.channels
        is_8_bit = tiles[0].parts[0].dtype == np.uint8
        shape = batch_size, *tiles[0].shape, channels
        batch = np.zeros(shape, np.uint8 if is_8_bit else np.float32)
        tables = np.zeros((batch_size, channels, _LEVEL_COUNT), np.float32) if is_8_bit else None
        whites = np.ones(batch_size, np.float32)
        for index, tile in enumerate(tiles):
            request = tile.source.context
            is_corrected = request.assessment is None or self._needs_resampling(request)
            light = None if is_corrected else request.assessment.light
            parts = [select_channels(part, channels, request.image.name) for part in tile.parts]
            if tables is not None:
                tables[index] = values = _create_lookup_table(light, channels)
            else:
                parts = [light.undo(part) for part in parts] if light else parts
                values = parts[0]
            whites[index] = model.intensity.get_white(values.dtype)
            assemble_tile(parts, batch[index])
        transform = InputTransform.from_preprocessing(model.preprocessing, whites, tables)
        arguments = self._weights[device], batch, transform  # the call runs where the weights are
        return call_with_cached_trace(self._forward, self._trace_key, *arguments)

    def _resample_blocks(
        self, request: PredictionRequest, blocks: Iterable[PredictionBlock], keep: bool
    ) -> Iterator[PredictionBlock]:
        """Interpolate probabilities to the image's pixel size. They are returned only if `keep`."""
        size = get_resampled_size(request.image, self._model.pixel_size)
        row_weights, column_weights = (
            compute_resampling_weights(span, old, new)[0]
            for span, old, new in zip(
                request.region.to_slices(), size, request.image.size, strict=True
            )
        )
        bands = (
            block.probabilities[rows]
            for block in blocks
            if block.probabilities is not None
            for rows in get_row_blocks(block.labels.shape)
        )
        top, left = request.region[:2]
        for probabilities in resample_bands(bands, row_weights, column_weights):
            labels = select_argmax_labels(probabilities, self._class_labels)
            entropy = compute_entropy(sample_grid(probabilities, top, left))
            yield PredictionBlock(top, left, labels, probabilities if keep else None, entropy)
            top += len(labels)


@lru_cache(maxsize=64)
def _create_lookup_table(light: Light | None, channels: int) -> np.ndarray:
    """Return the corrected value of each 8-bit level, as (channels, levels)."""
    levels = np.tile(np.arange(_LEVEL_COUNT, dtype=np.uint8)[None, :, None], channels)
    return (light.undo(levels) if light else levels)[0].T
