import os
import subprocess
import sys
import threading
from copy import copy
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal

from coalscope import io, save
from coalscope._utils.hashing import hash_file
from coalscope.conditions import Assessment, Light, UnfamiliarImageError
from coalscope.data import BoundingBox, Micrograph
from coalscope.data.labels import compute_entropy
from coalscope.data.marks import Mark
from coalscope.inference import devices
from coalscope.inference import model as model_module
from coalscope.inference.forward import compute_probabilities
from coalscope.inference.plan import ImagePlan
from coalscope.inference.sliding_window import TiledRegion, predict_regions
from coalscope.tiling import Tiling, assemble_tile, blend_tiles

pytestmark = pytest.mark.filterwarnings("ignore::coalscope.conditions.DoubtfulImageWarning")

BATCH_SIZE = 5  # divides no row of tiles in these tests


@pytest.fixture(scope="module")
def predictor(segmenter):
    return segmenter.get_model().create_predictor()


@pytest.fixture(scope="module")
def prediction(predictor, image):
    return predictor.predict_image(Micrograph(image), ImagePlan(), probabilities=True)


def test_prediction_matches_numpy_blending(segmenter, image, prediction):
    tiling = segmenter.get_model().tiling
    expected = blend_tiles(segmenter.tile_function(), np.float32(image), tiling)
    assert_allclose(prediction.probabilities, expected, atol=1e-5)
    assert_array_equal(prediction.labels, segmenter.classes_[prediction.probabilities.argmax(-1)])
    assert_allclose(prediction.sampled_entropy, compute_entropy(expected[::4, ::4]), atol=1e-4)


@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize("overlap", [4, 16])  # a narrow carry; three tiles over one pixel
def test_device_blending_matches_numpy_for_any_overlap(monkeypatch, overlap, batch_size):
    monkeypatch.setattr(devices, "get_tile_batch_size", lambda _: batch_size)
    tiling = Tiling(32, overlap, align=4, min_size=32)
    rng = np.random.default_rng(0)
    images = [rng.random((*size, 2), np.float32) for size in [(53, 170), (85, 141), (9, 20)]]

    def subtract_mean(tiles):
        return tiles - tiles.mean(axis=(1, 2), keepdims=True)  # differs between overlapping tiles

    def run_network(tiles, batch_size, device):
        batch = np.zeros((batch_size, 32, 32, 2), np.float32)
        for tile, out in zip(tiles, batch, strict=False):
            assemble_tile(tile.parts, out)
        return np.moveaxis(subtract_mean(batch), -1, 0)

    sources = [TiledRegion(x, BoundingBox.from_size(x.shape), k) for k, x in enumerate(images)]
    results = list(predict_regions(run_network, sources, tiling, np.uint8([0, 1]), True, 2))
    for index, image in enumerate(images):
        actual = np.concatenate([block.probabilities for k, block in results if k == index])
        assert_allclose(actual, blend_tiles(subtract_mean, image, tiling), atol=1e-6)


@pytest.mark.parametrize("box", [(0, 0, 1, 1), (37, 50, 141, 263), (200, 301, 203, 333)])
def test_region_equals_that_part_of_the_whole(predictor, image, prediction, box):
    region = BoundingBox(*box)
    block = predictor.predict_image(Micrograph(image), ImagePlan(), region, probabilities=True)
    for actual, expected in zip(block, prediction.crop(region), strict=True):
        assert_array_equal(actual, expected)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
def test_light_correction_of_tiles_equals_that_of_the_image(predictor, image, dtype):
    plan = ImagePlan(assessment=Assessment(Light((0.8, 0.9, 1.1), gamma=1.2)))
    actual = predictor.predict_image(Micrograph(image.astype(dtype)), plan, probabilities=True)
    corrected = Micrograph(plan.assessment.light.undo(image))
    expected = predictor.predict_image(corrected, ImagePlan(), probabilities=True)
    assert_allclose(actual.probabilities, expected.probabilities, atol=1e-5)


def test_batches_are_filled_across_images(segmenter, image, monkeypatch):
    images = [image[:96, :96], np.uint8(0.7 * image[100:196, :96]), image[:64, 200:296]]
    expected = segmenter.predict_proba(images)
    tile_counts = []
    run_network = model_module.NetworkPredictor._run_network

    def count_tiles(self, tiles, *arguments):
        tile_counts.append(len(tiles))
        return run_network(self, tiles, *arguments)

    monkeypatch.setattr(devices, "get_tile_batch_size", lambda _: BATCH_SIZE)
    monkeypatch.setattr(model_module.NetworkPredictor, "_run_network", count_tiles)
    actual = segmenter.predict_proba(images)
    assert sum(tile_counts) == 10 and tile_counts[0] == BATCH_SIZE
    for actual_map, expected_map in zip(actual, expected, strict=True):
        assert_allclose(actual_map, expected_map, atol=1e-5)


def test_float16_agrees_with_float32_and_survives_a_hot_pixel(segmenter, image):
    model = segmenter.get_model()
    tiles = model.preprocessing.standardize(np.float32(image[None, :64, :64]), image.dtype)
    forward = partial(compute_probabilities, model.architecture, model.weights)
    assert_allclose(forward(tiles, compute_dtype="float16"), forward(tiles), atol=2e-2)
    tiles[0, 5, 5] = 1e6
    assert np.isfinite(forward(tiles, compute_dtype="float16")).all()


SIMULATED_DEVICES_SCRIPT = """
import sys, jax, numpy as np, coalscope
from coalscope.inference import devices, model

devices.get_tile_batch_size = lambda shape: {batch_size}
used_devices, run_network = set(), model.NetworkPredictor._run_network

def record_device(*arguments):
    planes = run_network(*arguments)
    used_devices.update(planes.devices())
    return planes

model.NetworkPredictor._run_network = record_device
np.save("actual.npy", coalscope.load("a.model").predict_proba([np.load("image.npy")])[0])
assert len(used_devices) == 2, used_devices
"""


def run_script(script, directory, **environment):
    environment = os.environ | {"JAX_PLATFORMS": "cpu"} | environment
    environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    subprocess.run([sys.executable, "-c", script], cwd=directory, env=environment, check=True)


def test_batches_on_simulated_devices_match_one_device(segmenter, image, prediction, tmp_path):
    save(segmenter, tmp_path / "a.model")
    np.save(tmp_path / "image.npy", image)
    script = SIMULATED_DEVICES_SCRIPT.format(batch_size=BATCH_SIZE)
    run_script(script, tmp_path, JAX_NUM_CPU_DEVICES="2")
    assert_allclose(np.load(tmp_path / "actual.npy"), prediction.probabilities, atol=1e-5)


TRACE_CACHE_SCRIPT = """
import sys, numpy as np, coalscope
np.save("actual.npy", coalscope.load("a.model").predict_proba([np.load("image.npy")])[0])
assert ("flax" in sys.modules) == {is_traced}
"""


def test_stored_trace_replaces_flax_unless_damaged(segmenter, image, prediction, tmp_path):
    save(segmenter, tmp_path / "a.model")
    np.save(tmp_path / "image.npy", image)

    def check_prediction(is_traced):
        run_script(
            TRACE_CACHE_SCRIPT.format(is_traced=is_traced),
            tmp_path,
            JAX_COMPILATION_CACHE_DIR=str(tmp_path / "cache"),
            JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
        )
        assert_allclose(np.load(tmp_path / "actual.npy"), prediction.probabilities, atol=1e-5)

    check_prediction(is_traced=True)
    check_prediction(is_traced=False)
    (trace,) = (tmp_path / "cache/traces").iterdir()
    trace.write_bytes(trace.read_bytes()[:-100])
    check_prediction(is_traced=True)


def test_predictor_refuses_unfamiliar_plan_unless_forced(predictor, image):
    plan = ImagePlan("a.tif", assessment=Assessment(familiarity="unfamiliar", reason="it is blank"))
    with pytest.raises(UnfamiliarImageError, match=r"a\.tif"):
        predictor.predict_image(Micrograph(image), plan)
    assert predictor.predict_image(Micrograph(image), replace(plan, force=True)).labels.any()


def test_abandoned_or_failed_prediction_leaves_no_thread(predictor, image):
    class TruncatedPixels:
        shape = image.shape

        def __getitem__(self, rows):
            if rows.stop > 100:
                raise OSError("truncated")
            return image[rows]

    thread_count = threading.active_count()
    blocks = predictor.predict_blocks(Micrograph(image), ImagePlan())
    next(blocks)
    blocks.close()
    with pytest.raises(OSError, match="truncated"):
        predictor.predict_image(Micrograph(TruncatedPixels()), ImagePlan())
    assert threading.active_count() <= thread_count


def test_each_image_is_corrected_alone_unless_grouped(segmenter, image, monkeypatch):
    images = [image, np.uint8(0.7 * image), np.uint8(0.85 * image[::-1])]
    assert segmenter.assess(images) == [segmenter.assess([x])[0] for x in images]
    assert_array_equal(segmenter.predict(images)[1], segmenter.predict(images[1:2])[0])
    received_groups = []

    def assess_samples(self, samples, groups, **options):
        received_groups.append(groups)
        return [Assessment()] * len(samples)

    monkeypatch.setattr(type(segmenter.conditions_), "assess_samples", assess_samples)
    for name in "predict", "predict_proba", "predict_uncertainty", "assess":
        getattr(segmenter, name)(images, groups="aab")
    segmenter.score(images, np.zeros((3, *image.shape[:2]), int), groups="aab")
    assert received_groups == ["aab"] * 5


def test_masks_keep_their_own_pixel_sizes(segmenter, image):
    masks = segmenter.predict([Micrograph(image, 0.5), Micrograph(image, 2.0)])
    assert [mask.pixel_size for mask in masks] == [0.5, 2.0]
    stack = segmenter.predict([Micrograph(image, 0.5)] * 2)
    assert stack.shape == (2, *image.shape[:2]) and stack[1].pixel_size == 0.5


def test_mark_of_one_file_applies_to_that_file_only(segmenter, image, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", image)
    tifffile.imwrite(tmp_path / "b.tif", image[::-1])
    model = copy(segmenter)
    model.marks_ = (Mark((image.shape[:2],), hash_file(tmp_path / "a.tif"), (0, 0, 10, 20)),)
    masks = model.predict(io.list_images(tmp_path))
    assert (masks == 255).sum(axis=(1, 2)).tolist() == [200, 0]
    assert not model.predict_proba([tmp_path / "a.tif"])[0, :10, :20].any()


def test_mark_survives_json():
    mark = Mark(((40, 60), (50, 70)), "abc", (1, 2, 3, 4), 0.5, 2.0)
    assert Mark.from_json(mark.to_json()) == mark
