import json

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.exceptions import NotFittedError

from coalscope import CokeNetSegmenter
from coalscope.segmentation import onnx_export
from coalscope.segmentation.onnx_export import export_onnx

onnx = pytest.importorskip("onnx")
runtime = pytest.importorskip("onnxruntime")

IMAGE = np.random.default_rng(0).integers(0, 256, (64, 64, 3), dtype=np.uint8)


@pytest.mark.parametrize(
    ("tile", "options"),
    [(IMAGE, {}), (IMAGE[:40, :50] * np.uint16(257), {"shape": (40, 50), "dtype": np.uint16})],
)
def test_export_matches_predict_proba(tmp_path, segmenter, tile, options):
    path = export_onnx(segmenter, tmp_path / "a.onnx", **options)
    onnx.checker.check_model(path, full_check=True)
    session = runtime.InferenceSession(path)
    (actual,) = session.run(["probabilities"], {"image": np.float32(tile.transpose(2, 0, 1)[None])})
    assert_allclose(actual.transpose(0, 2, 3, 1), segmenter.predict_proba([tile]), atol=1e-4)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == [0, 3, 7]
    assert "does not match light" in session.get_modelmeta().custom_metadata_map["leaves_out"]
    assert list(tmp_path.iterdir()) == [path]


def test_export_discards_incorrect_conversion(tmp_path, segmenter, monkeypatch):
    convert = onnx_export._convert_function
    monkeypatch.setattr(
        onnx_export, "_convert_function", lambda _, tile: convert(lambda x: x / 255, tile)
    )
    with pytest.raises(RuntimeError, match="differs from JAX"):
        export_onnx(segmenter, tmp_path / "a.onnx")
    assert not list(tmp_path.iterdir())


def test_export_rejects_unfitted_model_and_existing_file(tmp_path, segmenter):
    with pytest.raises(NotFittedError):
        export_onnx(CokeNetSegmenter(), tmp_path / "a.onnx")
    (tmp_path / "a.onnx").touch()
    with pytest.raises(FileExistsError):
        export_onnx(segmenter, tmp_path / "a.onnx")
