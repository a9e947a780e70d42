"""Every route from an image to its labels gives the same result."""

from copy import copy
from dataclasses import replace

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal

from coalscope import io, save, workflows
from coalscope.conditions.resampling import resample_image
from coalscope.data import BoundingBox, Micrograph
from coalscope.data.marks import Mark
from coalscope.inference.forward import compute_probabilities
from coalscope.inference.plan import InferenceOptions, plan_inference
from coalscope.mosaic import segment_array, segment_file, segment_files

pytestmark = pytest.mark.filterwarnings("ignore::coalscope.conditions.DoubtfulImageWarning")

EXCLUDED_BOX = BoundingBox(250, 380, 290, 470)
MAGNIFICATION = 1.5
GAIN = 0.7


@pytest.fixture(scope="module")
def source(image, tmp_path_factory):
    """The training image at another pixel size, under a dimmer and uneven lamp."""
    pixels = np.asarray(resample_image(Micrograph(image, MAGNIFICATION), 1)[:])
    lamp = np.linspace(0.75, 1, pixels.shape[1])[:, None] * np.ones(pixels.shape)
    directory = tmp_path_factory.mktemp("equivalence")
    tifffile.imwrite(directory / "mirror.tif", np.uint8(200 * lamp))
    tifffile.imwrite(directory / "field.tif", np.uint8(np.rint(GAIN * lamp * pixels)))
    return directory / "field.tif"


@pytest.fixture(scope="module")
def mirror(source):
    return source.with_name("mirror.tif")


@pytest.fixture(scope="module")
def marked_segmenter(segmenter, source):
    sizes = (io.read_image(source).shape[:2],)
    model = copy(segmenter)
    model.preprocessing_ = replace(model.preprocessing_, pixel_size=MAGNIFICATION)
    model.marks_ = Mark(sizes, box=tuple(EXCLUDED_BOX)), Mark(sizes, pixel_size=1.0)
    return model


@pytest.fixture(scope="module")
def expected(marked_segmenter, source, mirror):
    return marked_segmenter.predict([source], mirror=mirror)[0]


def test_predict_applies_every_correction(
    segmenter, image, marked_segmenter, source, mirror, expected
):
    (assessment,) = marked_segmenter.assess([source], mirror=mirror)
    assert assessment.shading and assessment.scale == pytest.approx(1 / MAGNIFICATION, abs=0.01)
    assert_allclose(assessment.light.gains, GAIN, atol=0.03)
    is_excluded = np.zeros(expected.shape, bool)
    is_excluded[EXCLUDED_BOX.to_slices()] = True
    assert_array_equal(expected == 255, is_excluded)
    assert expected.pixel_size == 1
    rows, columns = (np.int64((np.arange(side) + 0.4) / MAGNIFICATION) for side in expected.shape)
    original = np.asarray(segmenter.predict([image])[0])[np.ix_(rows, columns)]
    assert (original == expected)[~is_excluded].mean() > 0.85


def test_array_input_matches_predict(marked_segmenter, source, mirror, expected):
    labels = marked_segmenter.predict([io.read_image(source)], mirror=io.read_image(mirror))
    assert_array_equal(labels[0], expected)


def test_segment_file_matches_predict(marked_segmenter, source, mirror, expected, tmp_path):
    target = segment_file(marked_segmenter, source, tmp_path / "labels.tif", mirror=mirror)
    assert_array_equal(io.read_mask(target), expected)


def test_segment_files_matches_predict(marked_segmenter, source, mirror, expected, tmp_path):
    (target,) = segment_files(marked_segmenter, source.parent, tmp_path, mirror=mirror)
    assert_array_equal(io.read_mask(target), expected)


def test_saved_model_matches_predict(marked_segmenter, source, mirror, expected, tmp_path):
    save(marked_segmenter, tmp_path / "a.model")
    workflows.segment(tmp_path / "a.model", source.parent, tmp_path / "labels", mirror=mirror)
    assert_array_equal(io.read_mask(tmp_path / "labels/field_labels.ome.tif"), expected)


def test_segment_array_matches_predict(marked_segmenter, source, mirror, expected):
    pixels = pytest.importorskip("dask.array").from_array(tifffile.imread(source), (90, 110, 3))
    labels = segment_array(marked_segmenter, pixels, block_size=200, mirror=mirror)
    assert_array_equal(labels.compute(scheduler="synchronous"), expected)


def test_segment_array_masks_flat_fill_as_predict_does(segmenter, image):
    pixels = np.pad(image, [(0, 40), (0, 0), (0, 0)])
    lazy_pixels = pytest.importorskip("dask.array").from_array(pixels, (90, 110, 3))
    labels = segment_array(segmenter, lazy_pixels, block_size=200).compute(scheduler="synchronous")
    assert (labels[-40:] == 255).all()
    assert_array_equal(labels, segmenter.predict([pixels])[0])


def test_window_matches_predict(marked_segmenter, source, mirror, expected):
    from coalscope.labelling.training import _predict_classes

    # The window applies marks as it reads an image, and leaves the light to its prediction.
    model = marked_segmenter.get_model()
    (plan,) = plan_inference(model, [source], InferenceOptions(mirror=mirror))
    image = plan.prepare(Micrograph(tifffile.imread(source))).loaded()
    numbers, _ = _predict_classes(replace(model, marks=()), image, [1, 2, 3])
    assert_array_equal(np.array([255, *model.classes])[numbers], expected)


@pytest.fixture(scope="module")
def tile(marked_segmenter, source, mirror):
    """The network's first input tile, and the probabilities where no other tile overlaps it."""
    model = marked_segmenter.get_model()
    (plan,) = plan_inference(model, [source], InferenceOptions(mirror=mirror))
    image = resample_image(plan.apply(Micrograph(tifffile.imread(source))), model.pixel_size)
    unassessed = replace(plan, marks=type(plan.marks)(), shading=None, assessment=None)
    block = model.create_predictor().predict_image(
        image, replace(unassessed, pixel_size=None), BoundingBox(0, 0, 32, 32), probabilities=True
    )
    return np.float32(image[:64, :64])[None], block.probabilities


def test_tile_function_and_validation_match_the_predictor(marked_segmenter, tile):
    pixels, probabilities = tile
    assert_allclose(marked_segmenter.tile_function()(pixels)[0, :32, :32], probabilities, atol=1e-5)
    model = marked_segmenter.get_model()
    crops = model.preprocessing.standardize(pixels, np.dtype(np.uint8))
    planes = compute_probabilities(model.architecture, model.weights, crops)
    assert_allclose(np.moveaxis(planes[:, 0, :32, :32], 0, -1), probabilities, atol=1e-5)


def test_onnx_matches_the_predictor(marked_segmenter, tile, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    from coalscope.segmentation.onnx_export import export_onnx

    pixels, probabilities = tile
    session = runtime.InferenceSession(export_onnx(marked_segmenter, tmp_path / "a.onnx"))
    (planes,) = session.run(None, {"image": pixels.transpose(0, 3, 1, 2)})
    assert_allclose(planes[0, :, :32, :32].transpose(1, 2, 0), probabilities, atol=1e-4)
