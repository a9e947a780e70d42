"""Crop sampling, validation splits and the learning rate schedule."""

import numpy as np
import pytest
from quick_models import create_sampler

from coalscope.data.intensity import IntensityRange
from coalscope.inference.preprocessing import Preprocessing
from coalscope.segmentation.config import TrainingConfig
from coalscope.segmentation.loop import get_learning_rate_factor
from coalscope.segmentation.progress import StoppingCriteria
from coalscope.segmentation.sampling import CropSampler
from coalscope.segmentation.training_set import Example
from coalscope.segmentation.validation import count_class_pixels, split_examples


def render_image(labels):
    return np.uint8(100 * (labels == 1))[..., None]


@pytest.mark.parametrize(("balance", "low", "high"), [(0, 0, 0.05), (1, 0.4, 0.6)])
def test_class_balance_sets_frequency_of_rare_class(balance, low, high):
    labels = np.zeros((300, 300), np.int16)
    labels[100:103, 200:203] = 1
    sampler = create_sampler(
        [render_image(labels)], [labels], class_balance=balance, batch_size=300
    )
    crops = sampler.sample_batch(np.random.default_rng(0)).labels
    assert low <= (crops == 1).any(axis=(1, 2)).mean() <= high


def test_crops_contain_strokes_aligned_with_their_pixels():
    labels = np.full((200, 20), -1, np.int16)
    labels[2:5, :5] = 1
    labels[188:191, 7:10] = 0
    sampler = create_sampler([render_image(labels)], [labels], batch_size=100)
    images, crops = sampler.sample_batch(np.random.default_rng(0))
    assert (crops >= 0).any(axis=(1, 2)).mean() > 0.9
    assert images[crops == 1].min() > images[crops == 0].max()


def test_warped_crops_align_pixels_with_labels():
    labels = np.arange(15 * 16, dtype=np.int16).reshape(15, 16).repeat(8, 0).repeat(8, 1)
    image = np.uint8(labels)[..., None]
    identity = Preprocessing(IntensityRange.from_images([image]), (0.0,), (1 / 255,))
    config = TrainingConfig(crop_size=32, class_balance=0, batch_size=40)
    sampler = CropSampler([Example(image, labels)], 240, identity, config)
    images, crops = sampler.sample_batch(np.random.default_rng(0))
    for crop, crop_labels in zip(images[..., 0], crops, strict=True):
        gain = np.median(crop[crop_labels > 0] / crop_labels[crop_labels > 0])
        assert 0.88 <= gain <= 1.12
        assert np.isclose(crop, gain * crop_labels, atol=0.01)[crop_labels >= 0].mean() > 0.65
    cell_counts = [len(np.unique(crop_labels)) for crop_labels in crops]
    assert min(cell_counts) < 16 and max(cell_counts) > 30  # unscaled crops meet 16 to 25


def test_validation_crops_equal_source_pixels():
    labels = np.int16(np.random.default_rng(0).integers(2, size=(40, 32)))
    image = render_image(labels)
    sampler = create_sampler([image], [labels], batch_size=3)
    ((images, crops),) = sampler.create_validation_batches([Example(image, labels)])
    np.testing.assert_array_equal(crops.reshape(-1, 32)[:40], labels)
    np.testing.assert_array_equal(images.reshape(-1, 32)[:40] > 0, labels)
    assert (crops.reshape(-1, 32)[40:] < 0).all()


@pytest.mark.parametrize("unit", ["strips", "images"])
def test_split_partitions_pixels_by_fraction(unit):
    pixels = np.arange(10 * 40 * 30).reshape(10, 40, 30, 1)
    examples = [Example(image, np.int16(image[..., 0] % 2)) for image in pixels]
    training, validation = (
        np.concatenate([example.image[:].ravel() for example in part])
        for part in split_examples(examples, 2, 0.3, unit)[:2]
    )
    assert len(validation) == 0.3 * pixels.size
    np.testing.assert_array_equal(np.sort([*training, *validation]), pixels.ravel())


@pytest.mark.parametrize("unit", ["strips", "images"])
@pytest.mark.parametrize("rare_index", range(4))
def test_split_retains_rare_class_in_training(unit, rare_index):
    masks = np.zeros((4, 40, 40), np.int16)
    masks[rare_index, -2:] = 1
    split = split_examples([Example(mask[..., None], mask) for mask in masks], 2, 0.25, unit)
    assert split.validation and count_class_pixels(split.training, 2)[1] == 80


def test_split_holds_out_whole_strokes_without_changing_input():
    labels = np.full((200, 100), -1, np.int16)
    labels[:160:20, :40] = 0
    labels[5:160:20, 50:80] = 1
    labels[190, :50] = 2
    example = Example(labels[..., None], labels.copy())
    split = split_examples([example], 3, 0.1, "strips")
    assert count_class_pixels(split.validation, 3).tolist() == [40, 30, 0]
    assert count_class_pixels(split.training, 3).tolist() == [7 * 40, 7 * 30, 50]
    assert np.array_equal(example.labels, labels)


def test_schedule_stretches_over_time_after_compilation():
    stopping = StoppingCriteria(max_steps=None, max_time=1000)
    stopping.start_time -= 400
    fraction = 0.0
    factors = []
    while fraction < 1:
        factors.append(get_learning_rate_factor("anneal", fraction))
        stopping.start_time -= 5
        fraction = stopping.update_fraction(fraction, len(factors), 5, reserved_seconds=100)
    assert len(factors) == 100
    assert factors[0] < 0.2 and max(factors) == 1 and factors[-1] < 0.02
