import threading

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError

from coalscope import CokeNetSegmenter, Legend, MaceralClassifier, io
from coalscope.mosaic import files, segment_file


@pytest.fixture
def source(tmp_path, image):
    path = tmp_path / "source.tif"
    tifffile.imwrite(path, image, tile=(48, 48), compression="zlib", resolution=(50800, 50800))
    return path


@pytest.fixture(params=[10_000, 100], ids=["one strip", "strips"])
def strip_width(request, monkeypatch):
    monkeypatch.setattr(files, "MAX_STRIP_WIDTH", request.param)


class BrightnessClassifier(BaseEstimator):
    """A patch classifier whose answers are known."""

    def fit(self, X=None, y=("dark", "亮")):
        self.classes_ = np.array(y)
        return self

    def predict(self, patches):
        return self.classes_[[int(patch.mean() > 128) for patch in patches]]


@pytest.mark.parametrize(
    "layout", [{}, {"tile": (48, 48)}, {"rowsperstrip": 9, "compression": "lzw"}]
)
def test_segment_file_equals_predict(tmp_path, segmenter, image, labels, layout, strip_width):
    tifffile.imwrite(tmp_path / "a.tif", image, **layout)
    assert_array_equal(
        io.read_mask(segment_file(segmenter, tmp_path / "a.tif", tmp_path / "b.tif")), labels
    )


def test_segment_file_labels_png_smaller_than_tile(tmp_path, segmenter, image):
    Image.fromarray(image[:35, :40]).save(tmp_path / "a.png")
    target = segment_file(segmenter, tmp_path / "a.png", tmp_path / "b.tif")
    assert_array_equal(io.read_mask(target), segmenter.predict([image[:35, :40]])[0])
    assert io.pixel_size(target) is None


def test_segment_file_stores_record_and_shows_progress(tmp_path, segmenter, source, capsys):
    names = {0: "pore", 3: "wall", 7: "inert"}
    target = segment_file(
        segmenter, source, tmp_path / "a.ome.tif", names=names, provenance="m1", verbose=True
    )
    assert (io.pixel_size(target), io.class_names(target), io.provenance(target)) == (
        0.5,
        names,
        "m1",
    )
    assert "100%" in capsys.readouterr().err
    assert set(tmp_path.iterdir()) == {source, target}


def test_segment_file_defaults_to_model_class_names(tmp_path, segmenter, source, monkeypatch):
    names = {0: "pore", 3: "wall", 7: "inert"}
    monkeypatch.setattr(segmenter, "legend_", Legend(names))
    assert io.class_names(segment_file(segmenter, source, tmp_path / "a.tif")) == names


def test_segment_file_writes_probabilities_and_uncertainty(
    tmp_path, segmenter, source, image, strip_width
):
    side_outputs = {"probabilities": tmp_path / "p.tif", "uncertainty": tmp_path / "u.tif"}
    segment_file(segmenter, source, tmp_path / "a.tif", **side_outputs)
    expected = segmenter.predict_proba([image])[0]
    assert_array_equal(tifffile.imread(tmp_path / "p.tif"), np.moveaxis(expected, 2, 0))
    entropy = segmenter.predict_uncertainty([image])[0]
    cells = [
        [entropy[y : y + 32 : 4, x : x + 32 : 4].mean() for x in range(0, 333, 32)]
        for y in range(0, 203, 32)
    ]
    assert_allclose(io.read_image(tmp_path / "u.tif"), cells, atol=1e-5)
    assert io.pixel_size(tmp_path / "u.tif") == 16


@pytest.mark.parametrize("stride", [None, 10, 45])
def test_classifier_labels_pixels_by_nearest_window(tmp_path, source, image, stride):
    target = segment_file(
        BrightnessClassifier().fit(), source, tmp_path / "a.tif", window=30, stride=stride
    )
    starts = [np.arange(0, side - 29, stride or 30) for side in image.shape[:2]]
    windows = np.array(
        [[image[y : y + 30, x : x + 30].mean() > 128 for x in starts[1]] for y in starts[0]]
    )
    nearest = [
        np.abs(np.arange(side)[:, None] + 0.6 - (first + 15)).argmin(axis=1)
        for side, first in zip(image.shape[:2], starts, strict=True)
    ]
    assert_array_equal(io.read_mask(target), windows[np.ix_(*nearest)])
    assert io.class_names(target) == {0: "dark", 1: "亮", 255: "unclassified"}


def test_maceral_classifier_windows_equal_predict(tmp_path, source, image):
    patches = image[:192, :320].reshape(6, 32, 10, 32, 3).swapaxes(1, 2).reshape(60, 32, 32, 3)
    red = patches[..., 0].mean(axis=(1, 2))
    model = MaceralClassifier().fit(patches, (red > np.median(red)).astype(int))
    target = segment_file(model, source, tmp_path / "a.tif")  # its windows are its patches' size
    assert_array_equal(io.read_mask(target)[16:192:32, 16:320:32].ravel(), model.predict(patches))


def test_flat_windows_are_unclassified(tmp_path, image):
    image = image.copy()
    image[30:60, 30:150] = image[60:90, 30:60] = 0
    tifffile.imwrite(tmp_path / "a.tif", image)
    target = segment_file(
        BrightnessClassifier().fit(y=(4, 255)), tmp_path / "a.tif", tmp_path / "b.tif", window=30
    )
    assert io.class_names(target) == {4: "4", 255: "255", 256: "unclassified"}
    assert_array_equal(io.read_mask(target) == 256, ~image.any(axis=-1))


def test_segment_file_requires_overwrite(tmp_path, segmenter, source, labels):
    target = tmp_path / "a.tif"
    target.write_text("user data")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        segment_file(segmenter, source, target)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        segment_file(segmenter, source, tmp_path / "b.tif", uncertainty=target)
    with pytest.raises(ValueError, match="also a source"):
        segment_file(segmenter, source, source, overwrite=True)
    assert target.read_text() == "user data"
    assert_array_equal(
        io.read_mask(segment_file(segmenter, source, target, overwrite=True)), labels
    )


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_interrupted_run_keeps_target_and_stops_threads(tmp_path, source, error):
    class FailingClassifier(BrightnessClassifier):
        call_count = 0

        def predict(self, patches):
            self.call_count += 1
            if self.call_count == 4:
                raise error
            return super().predict(patches)

    target = tmp_path / "a.tif"
    target.write_text("user data")
    initial_threads = set(threading.enumerate())
    with pytest.raises(error):
        segment_file(FailingClassifier().fit(), source, target, window=30, overwrite=True)
    assert target.read_text() == "user data"
    assert set(tmp_path.iterdir()) == {source, target}
    assert all(thread.daemon for thread in set(threading.enumerate()) - initial_threads)


def test_damaged_tile_raises_and_writes_no_file(tmp_path, segmenter, source):
    data = bytearray(source.read_bytes())
    data[-3000:] = bytes(3000)
    source.write_bytes(data)
    with pytest.raises(ValueError, match=r"source\.tif cannot be read"):
        segment_file(segmenter, source, tmp_path / "a.tif", probabilities=tmp_path / "p.tif")
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(
    ("model", "options", "error", "message"),
    [
        (CokeNetSegmenter(), {}, NotFittedError, "Fit it first"),
        ("model.skops", {}, TypeError, "coalscope.load"),
        (BrightnessClassifier().fit(), {}, ValueError, "needs window="),
        (BrightnessClassifier().fit(), {"window": 300}, ValueError, "less than a window"),
        (
            BrightnessClassifier().fit(),
            {"window": 30, "uncertainty": "u.tif"},
            ValueError,
            "need a segmenter",
        ),
    ],
)
def test_segment_file_rejects_invalid_arguments(tmp_path, source, model, options, error, message):
    with pytest.raises(error, match=message):
        segment_file(model, source, tmp_path / "a.tif", **options)
    assert list(tmp_path.iterdir()) == [source]
