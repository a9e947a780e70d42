"""Files that version 0.1.0 wrote, and what it predicted from them. They must open for ever."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from typer.testing import CliRunner

from coalscope import CokeNetSegmenter, io, load, save
from coalscope.cli import app
from coalscope.report import write_report

FILES = Path(__file__).parent / "format_1"
EXPECTED = dict(np.load(FILES / "predictions.npz"))
IMAGE, MASK = io.read_image(FILES / "images/a.png"), io.read_mask(FILES / "masks/a.png")


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FILES, tmp_path / "copy"))
    return tmp_path / "copy"


def sample_probabilities(model, image=IMAGE):
    return model.predict_proba([image])[0, ::4, ::4]


def test_segmenter_predicts_as_released(tmp_path):
    save(load(FILES / "segmenter.model"), tmp_path / "again")
    for model in load(FILES / "segmenter.model"), load(tmp_path / "again"):
        assert_allclose(sample_probabilities(model), EXPECTED["segmenter"], atol=2e-3)
        assert_allclose(
            sample_probabilities(model, IMAGE // 2), EXPECTED["segmenter_dim"], atol=2e-3
        )
        assert model.class_names_ == {0: "pore", 1: "wall"}
        assert clone(model).widths == (4, 8) and model.history_["step"][-1] == 60


def test_segmenter_with_a_custom_network_predicts_as_released():
    def build_linear(channels, outputs, *, rngs):
        return nnx.Linear(channels, outputs, rngs=rngs)

    model = load(FILES / "own_network.model", network=build_linear)
    assert_allclose(sample_probabilities(model), EXPECTED["own_network"], atol=2e-3)


@pytest.mark.parametrize("name", ["maceral", "mfdfa", "glcm"])
def test_classifier_predicts_as_released(name):
    model, (X, y) = load(FILES / f"{name}.model"), io.read_class_folders(FILES / "patches")
    method = model.predict_proba if name == "maceral" else model.decision_function
    assert_allclose(method(X), EXPECTED[name], atol=1e-4)
    assert_array_equal(clone(model).fit(X, y).predict(X), y)


def test_checkpoint_resumes(working_directory):
    settings = {"widths": (4, 8), "crop_size": 32, "batch_size": 2, "max_steps": 60}
    with np.load("step_20.npz") as saved:
        assert '"step": 20' in str(saved["notes"])
    model = CokeNetSegmenter(**settings, random_state=0, checkpoint="step_20.npz")
    history = model.fit([IMAGE], [MASK]).history_
    released = load("segmenter.model")
    assert history["loss"][:3] == released.history_["loss"][:3]  # to the bit, so read, not redone
    assert model.score([IMAGE], [MASK]) > released.score([IMAGE], [MASK]) - 0.05


def test_label_files_keep_their_record():
    for path in FILES / "written.png", FILES / "labels/a_labels.ome.tif":
        assert (io.class_names(path), io.pixel_size(path)) == ({0: "pore", 1: "wall"}, 0.5)
    assert_array_equal(io.read_mask(FILES / "written.png"), MASK)
    assert io.provenance(FILES / "written.png") == "a note"


def test_report_reads_the_provenance_and_replaces_the_released_report(working_directory):
    record = write_report("labels", "report")
    assert record["models"][0]["file"] == "segmenter.model"
    assert record["regions"] and not record["problems"]
    pore = 100 * (io.read_mask("labels/a_labels.ome.tif") == 0).mean()
    assert record["composition"][0]["percent"] == pytest.approx(pore)


@pytest.mark.parametrize(
    ("command", "output"),
    [
        ("classify maceral.model patches/coarse", "classes.csv"),
        ("features patches/coarse --features paper", "features.csv"),
    ],
)
def test_table_gains_rows_for_new_images(working_directory, command, output):
    stamps = [
        line.split(",")[-1] for line in (working_directory / output).read_text("utf-8").splitlines()
    ]
    assert CliRunner().invoke(app, [*command.split(), "-o", output]).exit_code == 0
    after = (working_directory / output).read_text("utf-8")
    assert len(after.splitlines()) == 11 and all(stamp in after for stamp in stamps)


def test_segment_labels_new_images_alike(working_directory):
    shutil.copy("images/a.png", "images/b.png")
    command = "segment segmenter.model images -o labels --pixel-size 0.5"
    assert CliRunner().invoke(app, command).exit_code == 0
    assert_array_equal(*io.read_masks(io.list_images("labels")))
