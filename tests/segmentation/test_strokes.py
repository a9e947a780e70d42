"""Learning from strokes, which show neither boundaries nor the class frequencies."""

import numpy as np
import pytest
from quick_models import SMALL_RUN, create_sampler, create_small_segmenter
from scipy import ndimage

from coalscope import CokeNetSegmenter, io
from coalscope.io.blank_detection import check_blank
from coalscope.io.dataset import ImageDataset
from coalscope.segmentation.augmentation import compute_separability
from coalscope.segmentation.loop import apply_class_prior
from coalscope.segmentation.losses import log_planes


def make_section(seed):
    """Return noisy square pores between walls 3 and 17 pixels thick, and their mask."""
    line = np.tile(np.repeat([1, 0, 1, 0], [17, 21, 3, 24]), 2)
    walls = np.roll(line[:, None] | line, 5 * seed, axis=(0, 1))
    return np.uint8(np.random.default_rng(seed).normal(60 + 100 * walls, 8)), walls


def test_outlines_follow_edges_that_no_stroke_touches():
    image, walls = make_section(0)
    depth = sum(ndimage.distance_transform_edt(walls == label) for label in (0, 1))
    strokes = np.where((depth > 7) & (depth < 10), walls, 9)
    model = CokeNetSegmenter(widths=(16, 16), ignore_label=9, validation_fraction=0, **SMALL_RUN)
    test_image, truth = make_section(1)
    (actual,) = (
        model.set_params(max_steps=300, batch_size=4).fit([image], [strokes]).predict([test_image])
    )
    inner = [ndimage.binary_erosion(truth == label) for label in (0, 1)]
    assert (actual == truth)[inner[0] | inner[1]].mean() > 0.999  # the middles of thin walls too
    assert abs(actual.mean() - truth.mean()) < 0.01


@pytest.mark.parametrize("outputs", [1, 2])
@pytest.mark.parametrize(("pixel_count", "odds"), [(0, 2), (3e7, 4), (1e9, 8)])
def test_class_prior_raises_odds_of_common_class(outputs, pixel_count, odds):
    shifted = apply_class_prior(
        {"head/bias": np.zeros(outputs)}, np.array([0.188, 0.812]), pixel_count
    )
    rare, common = np.exp(log_planes(shifted["head/bias"]))
    assert common / rare == pytest.approx(odds, 1e-5)


def test_grid_position_is_independent_of_class():
    labels = np.zeros((2, 64, 64), np.int16) + np.int16([0, 1])[:, None, None]
    images = np.uint8(100 * labels)[..., None]
    sampler = create_sampler(images, labels, is_sparse=True, augment=False, batch_size=2)
    batches = [sampler.sample_batch(np.random.default_rng(seed)) for seed in range(100)]
    grids, actual = map(np.concatenate, zip(*batches, strict=True))
    assert np.array_equal(grids[..., 0] > 0, actual == 1)
    assert (actual.mean(axis=(1, 2)) == 0.5).all()
    assert np.abs(actual.mean(axis=0) - 0.5).max() < 0.15


@pytest.mark.parametrize(("gap", "expected"), [(1, 0.691), (2, 0.841), (20, 1)])
def test_separability_of_two_gaussians_matches_theory(gap, expected):
    labels = np.arange(8000) % 2
    colors = np.random.default_rng(0).normal(gap * labels)[:, None]
    assert compute_separability(colors, labels) == pytest.approx(expected, abs=0.04)


@pytest.mark.parametrize("is_separable", [True, False])
def test_crops_are_mixed_if_color_separable_and_else_degraded(is_separable):
    labels = np.zeros((2, 64, 64), np.int16) + np.int16([0, 1])[:, None, None]
    images = np.uint8(np.random.default_rng(0).normal(100 + 50 * is_separable * labels, 5))[
        ..., None
    ]
    sampler = create_sampler(images, labels, is_sparse=True, batch_size=128)
    crops, actual = sampler.sample_batch(np.random.default_rng(0))
    assert any({0, 1} <= set(grid[:32, :32].ravel()) for grid in actual) == is_separable
    assert (crops.std(axis=(1, 2, 3)).max() > 1.8) != is_separable  # only more contrast gives that


def test_exposure_differences_between_images_do_not_cause_degradation():
    """Each image's classes lie 10 deviations apart, but the pooled intensities overlap."""
    labels = np.tile(np.int16([0, 1]), (8, 64, 32))
    exposures = np.linspace(50, 190, 8)[:, None, None]
    images = np.uint8(np.random.default_rng(0).normal(exposures + 20 * labels, 2))[..., None]
    assert compute_separability(np.float32(images.reshape(-1, 1)), labels.ravel()) < 0.7
    sampler = create_sampler(images, labels, batch_size=200)
    crops = sampler.sample_batch(np.random.default_rng(0)).images
    assert crops.std(axis=(1, 2, 3)).max() < 1.15 * images[0].std() / images.std()


def make_marked_field(contrast, blank=0):
    """Return a noisy image and a mask of four lines, which stand out in it by `contrast`."""
    mask = np.full((128, 128), blank, np.uint8)
    for index in range(4):
        mask[20 + 25 * index : 25 + 25 * index, 30:90] = 1 + index % 2
    return np.uint8(np.random.default_rng(0).normal(100 + contrast * (mask != blank), 8)), mask


@pytest.mark.parametrize("blank", [0, 255])
def test_fit_rejects_strokes_without_ignore_label(blank):
    image, mask = make_marked_field(0, blank)
    with pytest.raises(ValueError, match=f"look like strokes.*ignore_label={blank}"):
        CokeNetSegmenter(**SMALL_RUN).fit([image], [mask])


def test_fit_accepts_visible_rare_phases():
    image, mask = make_marked_field(30)
    assert CokeNetSegmenter(**SMALL_RUN).fit([image], [mask]).classes_.tolist() == [0, 1, 2]


@pytest.mark.parametrize("name", ["superalloy", "uhcs", "lumenstone"])
def test_check_blank_distinguishes_real_strokes_from_masks(data, name):
    pairs = io.find_pairs(data / name / "train/images", data / name / "strokes").pairs
    with pytest.raises(ValueError, match="blank of 99"):
        check_blank(ImageDataset(image for image, _ in pairs), io.MaskSet(m for _, m in pairs))
    X, y = io.read_pairs(data / name / "test/images", data / name / "test/masks")
    check_blank(ImageDataset(X), y)


def test_held_out_strokes_are_scored_and_then_trained_on():
    """The first stroke of class 1 is held out, and is nearer in shade to class 0."""
    shades = np.repeat(np.uint8([140, 240, 240, 240, 240, 80, 80, 80, 80, 80]), 16)
    image = np.tile(shades[:, None], 64)
    strokes = np.full((160, 64), 9)
    strokes[7::16, 8:56] = np.repeat([1, 0], 5)[:, None]
    model = create_small_segmenter(ignore_label=9, max_steps=400, augment=False).fit(
        [image], [strokes]
    )
    assert model.validation_scores_[1] == 0
    assert np.isnan(model.history_["validation_iou"]).tolist() == [False] * 7 + [True] * 3
    assert model.score([image], [strokes]) == 1
