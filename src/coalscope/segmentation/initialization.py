"""Creating an untrained model, and changing the classes of a trained one."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from coalscope.data import Legend, Micrograph
from coalscope.inference.architecture import Architecture, build_network, get_architecture
from coalscope.inference.model import SegmentationModel
from coalscope.inference.preprocessing import Preprocessing
from coalscope.segmentation.config import TrainingConfig
from coalscope.segmentation.training_set import estimate_preprocessing


def resolve_architecture(
    config: TrainingConfig, channel_count: int, class_count: int
) -> Architecture:
    """Return the architecture that `config` names. Two classes share one output, a sigmoid."""
    output_count = _count_outputs(class_count)
    return get_architecture(config.network, channel_count, output_count, _get_widths(config))


def initialize_model(
    config: TrainingConfig, preprocessing: Preprocessing, classes: np.ndarray, legend: Legend
) -> SegmentationModel:
    """Return a model with random weights."""
    output_count = _count_outputs(len(classes))
    architecture, weights = build_network(
        config.network,
        preprocessing.channels,
        output_count,
        _get_widths(config),
        config.draw_seed(),
    )
    return SegmentationModel(architecture, weights, preprocessing, classes, legend)


def create_model(
    config: TrainingConfig, images: Sequence[Micrograph], class_count: int
) -> SegmentationModel:
    """Return an untrained model of the classes 1 to `class_count`, standardized on `images`."""
    classes = np.arange(1, class_count + 1)
    legend = Legend.of(classes.tolist())
    return initialize_model(config, estimate_preprocessing(images), classes, legend)


def select_classes(
    config: TrainingConfig, model: SegmentationModel, columns: Sequence[int | None], legend: Legend
) -> SegmentationModel:
    """Return a model of `legend`'s classes, whose output ``i`` is `model`'s output ``columns[i]``.

    None adds a class. Its logit starts as the mean of the others, so it changes no prediction.
    """

    channel_count = model.preprocessing.channels
    architecture = resolve_architecture(config, channel_count, len(columns))
    # The output layer's arrays are those whose shapes depend on the number of outputs.
    probe = architecture
    if len(columns) == len(model.classes):
        probe = resolve_architecture(config, channel_count, len(columns) + 1)
    output_weights = {
        name: _select_outputs(np.asarray(model.weights[name]), columns)
        for name, shape in probe.shapes
        if shape != model.weights[name].shape
    }
    return replace(
        model,
        architecture=architecture,
        weights=model.weights | output_weights,
        classes=np.array(sorted(legend.names)),
        legend=legend,
    )


def _select_outputs(array: np.ndarray, columns: Sequence[int | None]) -> np.ndarray:
    if array.shape[-1] == 1:  # sigmoid(x) is the softmax of -x / 2 and x / 2
        array = np.concatenate([-array / 2, array / 2], axis=-1)
    outputs = [array.mean(axis=-1) if column is None else array[..., column] for column in columns]
    selected = np.stack(outputs, axis=-1)
    return np.diff(selected) if len(columns) == 2 else selected


def _count_outputs(class_count: int) -> int:
    return 1 if class_count == 2 else class_count


def _get_widths(config: TrainingConfig) -> tuple[int, ...] | None:
    return None if config.widths is None else tuple(config.widths)
