"""Files that version 0.2.0 wrote, and its results for them. Every later version must open them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal
from typer.testing import CliRunner

from coalscope import CokeNetSegmenter, io, load, save, workflows
from coalscope.cli import app
from coalscope.labelling import Project
from coalscope.report import Settings, write_report

FIXTURES = Path(__file__).parent / "format_2"
EXPECTED = dict(np.load(FIXTURES / "predictions.npz"))
TEST_IMAGE = io.read_image(FIXTURES / "test/images/c.png")
TRAINING_PARAMETERS = {
    "widths": (4, 8),
    "crop_size": 32,
    "batch_size": 2,
    "max_steps": 60,
    "random_state": 0,
}


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "copy"))
    return tmp_path / "copy"


def load_twice(name, tmp_path, **options):
    """Return a released model, and the same after saving it in the current format."""
    save(load(FIXTURES / name, **options), tmp_path / "current")
    return load(FIXTURES / name, **options), load(tmp_path / "current", **options)


def sample_probabilities(model, image=TEST_IMAGE):
    return model.predict_proba([image])[0, ::4, ::4]


def test_segmenter_predicts_as_released(tmp_path):
    dim_image = np.uint8(np.round(0.7 * np.asarray(io.read_image(FIXTURES / "images/b.png"))))
    for model in load_twice("segmenter.model", tmp_path):
        assert_allclose(sample_probabilities(model), EXPECTED["segmenter"], atol=2e-3)
        assert_allclose(
            sample_probabilities(model, dim_image), EXPECTED["segmenter_dim"], atol=0.02
        )
        assert model.legend_.names[1] == "vitrinite"
        assert model.history_["step"][-1] == 60


def test_segmenter_with_a_custom_network_predicts_as_released(tmp_path):
    def build_linear(channels, outputs, *, rngs):
        return nnx.Linear(channels, outputs, rngs=rngs)

    for model in load_twice("own_network.model", tmp_path, network=build_linear):
        assert_allclose(sample_probabilities(model), EXPECTED["own_network"], atol=2e-3)


@pytest.mark.parametrize("name", ["maceral", "mfdfa", "glcm", "patch_features"])
def test_classifier_predicts_as_released(name, tmp_path):
    X, _ = io.read_class_folders(FIXTURES.with_name("format_1") / "patches")
    for model in load_twice(f"{name}.model", tmp_path):
        method = model.predict_proba if name == "maceral" else model.decision_function
        assert_allclose(method(X), EXPECTED[name], atol=1e-4)


def test_calibration_transforms_as_released(tmp_path):
    for calibration in load_twice("today.cal", tmp_path):
        percent = calibration.transform([TEST_IMAGE])[0, ::4, ::4]
        assert_allclose(percent, EXPECTED["calibration"], atol=1e-5)
        assert calibration.standards_["standard"].tolist() == ["0.png", "0.59.png", "1.72.png"]


def test_window_model_keeps_its_marks():
    (mask,) = load(FIXTURES / "work").predict([FIXTURES / "images/b.png"])
    assert (mask[:8, :20] == 255).all()
    assert np.mean(mask == EXPECTED["window_labels"]) >= 0.999
    assert mask.pixel_size == 0.5


def test_labelling_project_keeps_its_classes_and_strokes(working_directory):
    with Project("images", "work") as project:
        assert [*project.legend.names.values()] == ["resin", "vitrinite", "liptinite", "inertinite"]
        assert project.painted.keys() == {0}
        stroke_pixels = np.count_nonzero(EXPECTED["strokes"])
        assert project.painted[0].counts[1:].sum() == stroke_pixels
    assert len(json.loads(Path("work/labelling.state").read_text())["marks"]) == 2


@pytest.mark.parametrize(
    ("model", "output", "options"),
    [("segmenter.model", "labels", {"pixel_size": 0.5}), ("work", "window_labels", {})],
)
def test_label_files_stay_current(working_directory, model, output, options):
    result = workflows.segment(model, "images", output, **options)
    assert (len(result.kept), result.done, result.failed) == (2, [], [])


def test_retouched_labels_are_never_replaced(working_directory):
    workflows.segment("segmenter.model", "images", "labels", overwrite=True)
    assert_array_equal(io.read_mask("labels/b_labels.ome.tif"), EXPECTED["labels_b"])


def test_checkpoint_resumes(working_directory):
    with np.load("interrupted.npz") as checkpoint:
        history = json.loads(str(checkpoint["notes"]))["notes"]["history"]
    model = CokeNetSegmenter(**TRAINING_PARAMETERS, checkpoint="interrupted.npz")
    model.fit(*io.read_pairs("images", "masks"))
    assert model.history_["seconds"][:3] == history["seconds"][:3]  # read, and not repeated
    assert model.n_steps_ == 60


def test_command_checkpoint_resumes(working_directory):
    result = workflows.train_segmenter(
        "images", "masks", "interrupted.model", **TRAINING_PARAMETERS
    )
    assert any("Resumed" in note for note in result.notes)
    assert not [*working_directory.glob("*.checkpoint")]


def test_report_gives_the_released_results(working_directory):
    released = {name: pd.read_csv(f"report/{name}.csv") for name in ("composition", "reflectance")}
    settings = Settings.read("lab.toml", sample="Seam")
    record = write_report("labels", "report", settings=settings, calibration="today.cal")
    assert not record["problems"]
    for name, column in ("composition", "percent"), ("reflectance", "mean"):
        expected = released[name].set_index("class")[column]
        actual = pd.read_csv(f"report/{name}.csv", index_col="class")[column]
        assert actual.to_dict() == pytest.approx(expected.to_dict())
    assert "Tested on 1 " in Path("report/report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("command", "output"),
    [
        ("classify maceral.model patches", "classes.csv"),
        ("features patches --features paper", "features.csv"),
    ],
)
def test_table_is_updated_with_the_released_values(working_directory, command, output):
    released = pd.read_csv(output).select_dtypes("float")
    assert CliRunner().invoke(app, [*command.split(), "-o", output]).exit_code == 0
    assert_allclose(pd.read_csv(output)[released.columns], released, atol=1e-4)
