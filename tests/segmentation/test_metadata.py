"""Class names, pixel sizes and no-data pixels, from the files through the model to its masks."""

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from quick_models import create_small_segmenter, make_blobs
from skimage.transform import resize
from sklearn.model_selection import cross_val_score

from coalscope import Legend, Micrograph, io, measure
from coalscope.conditions.resampling import ResampledView
from coalscope.data import tag_array
from coalscope.inference import forward
from coalscope.mosaic import files, segment_array, segment_file
from coalscope.segmentation import training_set

IMAGE, MASK = make_blobs(classes=3)
COLORS = np.uint8([[0, 0, 0], [0, 200, 0], [255, 0, 0]])
NAMES = Legend({0: "resin", 1: "vitrinite", 2: "inertinite"})
LONG_RUN = {"max_steps": 140}


@pytest.fixture(scope="module")
def model():
    return create_small_segmenter(**LONG_RUN).fit(
        [tag_array(IMAGE, pixel_size=0.5)], [tag_array(MASK, legend=NAMES)]
    )


def save_pair(directory, name, image, mask):
    directory.mkdir(exist_ok=True)
    Image.fromarray(image).save(directory / f"{name}.png")
    Image.fromarray(COLORS[mask]).save(directory / f"{name}_mask.png")


def test_score_matches_colors_when_class_is_missing(tmp_path):
    save_pair(tmp_path / "train", "a", IMAGE, MASK)
    save_pair(tmp_path / "test", "b", np.maximum(IMAGE, 120), np.maximum(MASK, 1))
    fitted = create_small_segmenter(**LONG_RUN).fit(*io.read_pairs(tmp_path / "train"))
    assert fitted.class_names_ == {0: "#000000", 1: "#00c800", 2: "#ff0000"}
    for paths in False, True:
        assert fitted.score(*io.read_pairs(tmp_path / "test", paths=paths)) > 0.99


def test_renamed_class_matches_its_color(tmp_path):
    save_pair(tmp_path, "a", IMAGE, MASK)
    X, y = io.read_pairs(tmp_path, paths=True)
    fitted = create_small_segmenter(**LONG_RUN, warm_start=True).fit(X, y)
    fitted.legend_ = fitted.legend_.renamed({"#000000": "pore"})
    assert fitted.fit(X, y).score(X, y) > 0.99
    assert fitted.class_names_ == {0: "pore", 1: "#00c800", 2: "#ff0000"}


def test_score_matches_classes_by_name(model):
    swapped = tag_array(2 - MASK, legend=Legend({0: "inertinite", 1: "vitrinite", 2: "resin"}))
    assert model.score([IMAGE], [swapped]) == model.score([IMAGE], [MASK]) > 0.99
    with pytest.raises(ValueError, match="no class in common"):
        model.score([IMAGE], [tag_array(MASK, legend=Legend({0: "a", 1: "b", 2: "c"}))])


def test_legends_survive_cross_validation():
    other = tag_array(
        MASK[::-1] + 5, legend=Legend({n + 5: name for n, name in NAMES.names.items()})
    )
    X = [IMAGE, IMAGE[::-1]]
    y = [tag_array(MASK, legend=NAMES), other]
    assert cross_val_score(create_small_segmenter(**LONG_RUN), X, y, cv=2).min() > 0.99


def test_no_data_pixels_are_not_trained_or_scored():
    has_data = np.indices(MASK.shape).min(axis=0) < 48
    image = Micrograph(IMAGE * has_data, has_data=has_data)
    fitted = create_small_segmenter(**LONG_RUN).fit(
        [image], [tag_array(np.where(has_data, MASK, 2), legend=NAMES)]
    )
    assert fitted.trained_on_["labelled_pixels"] == has_data.sum()
    (predicted,) = fitted.predict([image])
    assert_array_equal(predicted == 255, ~has_data)
    assert fitted.score([image], [np.where(has_data, MASK, 1)]) > 0.99
    shares = measure.composition(predicted)["percent"]
    assert shares["vitrinite"] == pytest.approx(
        100 * (MASK[has_data & (MASK > 0)] == 1).mean(), abs=0.5
    )


def test_validation_score_is_nan_for_absent_class():
    mask = MASK.copy()
    mask[-10:] = np.minimum(mask[-10:], 1)
    scores = create_small_segmenter(**LONG_RUN).fit([IMAGE], [mask]).validation_scores_
    assert scores[0] > 0.9 and np.isnan(scores[2])


@pytest.mark.parametrize("size", [(192, 200), (41, 30), (96, 131)])
def test_resampling_is_bilinear_and_consistent_across_regions(size):
    resampled = ResampledView(np.float32(IMAGE), size)
    expected = Image.fromarray(np.float32(IMAGE)).resize(size[::-1], Image.Resampling.BILINEAR)
    assert_allclose(resampled[:][2:-2, 2:-2], np.array(expected)[2:-2, 2:-2], atol=1e-2)
    assert_array_equal(resampled[7:29, 5:23], resampled[:][7:29, 5:23])


@pytest.mark.parametrize("zoom", [2, 0.7])
def test_file_at_other_pixel_size_is_resampled(segmenter, image, tmp_path, monkeypatch, zoom):
    calibrated = type(segmenter)()
    vars(calibrated).update(vars(segmenter))
    calibrated.preprocessing_ = type(segmenter.preprocessing_)(
        **vars(segmenter.preprocessing_) | {"pixel_size": 0.5}
    )
    size = round(zoom * image.shape[0]), round(zoom * image.shape[1])
    other = np.uint8(resize(image, size, order=3, preserve_range=True).round())
    tifffile.imwrite(tmp_path / "a.tif", other, resolution=(50800 * zoom,) * 2)
    (whole,) = calibrated.predict([tmp_path / "a.tif"])
    expected = resize(segmenter.predict([image])[0], size, order=0)
    assert (whole != expected).mean() < 0.6 * (calibrated.predict([other])[0] != expected).mean()
    monkeypatch.setattr(files, "MAX_STRIP_WIDTH", 100)
    assert_array_equal(
        io.read_mask(segment_file(calibrated, tmp_path / "a.tif", tmp_path / "b.tif")), whole
    )
    pytest.importorskip("dask")
    lazy = segment_array(calibrated, other, block_size=150, pixel_size=0.5 / zoom)
    assert_array_equal(lazy.compute(scheduler="synchronous"), whole)


def test_mixed_pixel_sizes_are_resampled_for_training(model):
    doubled = [np.kron(array, np.ones((2, 2), array.dtype)) for array in (IMAGE, MASK)]
    X = [tag_array(IMAGE, pixel_size=0.5)] * 2 + [tag_array(doubled[0], pixel_size=0.25)]
    fitted = create_small_segmenter().fit(X, [MASK, MASK, doubled[1]])
    assert (fitted.preprocessing_.pixel_size, fitted.trained_on_["labelled_pixels"]) == (
        0.5,
        3 * 96**2,
    )
    with pytest.raises(ValueError, match="over 10 times apart"):
        model.predict([tag_array(IMAGE, pixel_size=50)])


def test_disk_backed_examples_train_same_model(model, monkeypatch):
    monkeypatch.setattr(training_set, "MAX_MEMORY_BYTES", 0)
    for name, weights in create_small_segmenter(**LONG_RUN).fit([IMAGE], [MASK]).weights_.items():
        assert_array_equal(weights, model.weights_[name])


def test_fit_reads_only_labeled_tiles_of_mosaic():
    class Mosaic:
        shape = (6000, 6000)
        read = 0

        def __getitem__(self, region):
            part = np.broadcast_to(np.resize(IMAGE[0], 6000), self.shape)[region]
            self.read += part.size
            return part

    strokes = np.full(Mosaic.shape, 9, np.uint8)
    mosaic = Mosaic()
    strokes[3000, :96] = MASK[0]
    assert (
        create_small_segmenter(ignore_label=9, **LONG_RUN)
        .fit([mosaic], [strokes])
        .score([IMAGE], [MASK])
        > 0.9
    )
    assert mosaic.read <= 1024**2


def test_partial_fit_adds_class_without_forgetting():
    fitted = create_small_segmenter(max_steps=None, ignore_label=1)
    for _ in range(3):
        fitted.partial_fit([IMAGE], [MASK])
    assert (fitted.classes_.tolist(), fitted.n_steps_) == ([0, 2], 90)
    before = fitted.predict_proba([IMAGE])
    fitted.set_params(ignore_label=None, max_steps=1, learning_rate=1e-9).partial_fit(
        [IMAGE], [MASK]
    )
    after = fitted.predict_proba([IMAGE])[..., [0, 2]]
    assert_array_equal(after.argmax(-1)[:, MASK != 1], before.argmax(-1)[:, MASK != 1])
    fitted.set_params(max_steps=140, learning_rate=0.1).partial_fit([IMAGE], [MASK])
    assert fitted.score([IMAGE], [MASK]) > 0.99


def test_each_file_is_decoded_once(model, tmp_path, monkeypatch):
    save_pair(tmp_path, "a", IMAGE, MASK)
    decoded = []
    prepare = Image.open(tmp_path / "a.png").__class__.load_prepare
    monkeypatch.setattr(
        "PIL.PngImagePlugin.PngImageFile.load_prepare",
        lambda self: decoded.append(1) or prepare(self),
    )
    create_small_segmenter(checkpoint=tmp_path / "run").fit(*io.read_pairs(tmp_path, paths=True))
    segment_file(model, tmp_path / "a.png", tmp_path / "a.tif")
    assert len(decoded) == 3


def test_mixed_image_sizes_compile_at_most_four_times(model):
    compiled, image = forward.compute_probabilities._cache_size(), np.tile(IMAGE, (4, 4))
    model.predict([image[:h, :w] for h, w in np.random.default_rng(0).integers(40, 384, (20, 2))])
    assert forward.compute_probabilities._cache_size() - compiled <= 4


def test_predicted_masks_retain_pixel_size(model):
    masks = model.predict([tag_array(IMAGE, pixel_size=0.5)] * 2)
    assert [mask.pixel_size for mask in (masks[1], *masks, masks[:1][0])] == [0.5] * 4
    assert masks[:, :, ::2][0].pixel_size is None
    assert model.predict([IMAGE, tag_array(IMAGE, pixel_size=0.5)])[0].pixel_size is None
