"""A classifier of patches, applied as a sliding window to label every pixel."""

from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from sklearn.base import BaseEstimator

from coalscope._utils.errors import CoalscopeError
from coalscope.conditions import Conditions
from coalscope.conditions.resampling import get_resampled_size, resample_image
from coalscope.data import BoundingBox, Micrograph
from coalscope.data.labels import encode_classes
from coalscope.data.marks import Mark
from coalscope.inference.predictor import (
    PredictionBlock,
    PredictionRequest,
    Predictor,
    get_source_region,
)
from coalscope.texture.maps import class_map

UNCLASSIFIED = "unclassified"  # the class of a flat window


@dataclass(frozen=True, eq=False)
class WindowedClassifier:
    """An `InferenceModel` of any fitted `classifier` that does not correct the light itself."""

    classifier: BaseEstimator
    window: int
    stride: int
    conditions: Conditions | None = None
    pixel_size: float | None = None
    marks: tuple[Mark, ...] = ()
    match_light: bool = True
    force: bool = False
    intensity: None = None  # the classifier's own transformer checks the range of values

    @classmethod
    def from_estimator(
        cls, estimator: BaseEstimator, window: int, stride: int
    ) -> WindowedClassifier:
        """Describe a `MaceralClassifier`, a search over one, or any other classifier of patches."""
        best = getattr(estimator, "best_estimator_", estimator)
        return cls(
            classifier=getattr(best, "pipeline_", estimator),
            window=window,
            stride=stride,
            conditions=getattr(best, "conditions_", None),
            pixel_size=getattr(best, "pixel_size_", None),
            match_light=getattr(best, "match_light", True),
            force=getattr(best, "force", False),
        )

    def create_predictor(self) -> Predictor:
        """Return a predictor of labels, without probabilities."""
        return WindowPredictor(self)


class WindowPredictor(Predictor):
    """Gives each pixel the class of the window whose center is nearest, at the model's scale."""

    has_probabilities = False

    def __init__(self, model: WindowedClassifier) -> None:
        classes = np.asarray(model.classifier.classes_)
        labels, legend = encode_classes(classes)
        legend, unclassified_label = legend.with_spare(UNCLASSIFIED, role=None)
        super().__init__(legend)
        self._model = model
        self._labels = dict(zip(classes.tolist(), labels, strict=True)) | {None: unclassified_label}

    def _get_input_region(self, image: Micrograph, region: BoundingBox) -> BoundingBox:
        rows, columns = map(self._get_window_span, self._find_nearest_windows(image, region))
        size = get_resampled_size(image, self._model.pixel_size)
        return get_source_region(BoundingBox.from_slices(rows, columns), image.size, size)

    def _predict_requests(
        self, requests: Iterable[PredictionRequest], probabilities: bool
    ) -> Generator[tuple[PredictionRequest, PredictionBlock]]:
        for request in requests:
            for block in self._predict_window_rows(request):
                yield request, block

    def _predict_window_rows(self, request: PredictionRequest) -> Iterator[PredictionBlock]:
        model, region = self._model, request.region
        row_windows, column_windows = self._find_nearest_windows(request.image, region)
        image = resample_image(request.corrected_image, model.pixel_size)
        columns = self._get_window_span(column_windows)
        _, first_rows, heights = np.unique(row_windows, return_index=True, return_counts=True)
        for first_row, height in zip(first_rows.tolist(), heights.tolist(), strict=True):
            pixels = image[self._get_window_span(row_windows[first_row : first_row + 1]), columns]
            (classes,) = class_map(model.classifier, pixels, model.window, model.stride, exact=True)
            window_labels = np.array([self._labels[name] for name in classes.tolist()])
            labels = np.tile(window_labels[column_windows - column_windows[0]], (height, 1))
            yield PredictionBlock(region.top + first_row, region.left, labels)

    def _find_nearest_windows(self, image: Micrograph, region: BoundingBox) -> list[np.ndarray]:
        """Return the index of the nearest window for each row, and for each column, of `region`."""
        window, stride = self._model.window, self._model.stride
        size = get_resampled_size(image, self._model.pixel_size)
        if min(size) < window:
            raise CoalscopeError(
                f"{image.name} has shape {size}, less than a window of {window}. "
                "Use a larger image or a smaller window."
            )
        indices = []
        for span, length, resampled_length in zip(
            region.to_slices(), image.size, size, strict=True
        ):
            positions = (
                (2 * np.arange(span.start, span.stop) + 1) * resampled_length // (2 * length)
            )
            positions -= (window - stride) // 2
            indices.append(np.clip(positions // stride, 0, (resampled_length - window) // stride))
        return indices

    def _get_window_span(self, indices: np.ndarray) -> slice:
        """Return the pixels under the windows at ascending `indices` along one axis."""
        stride = self._model.stride
        return slice(int(indices[0]) * stride, int(indices[-1]) * stride + self._model.window)
