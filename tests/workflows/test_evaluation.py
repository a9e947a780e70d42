import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from coalscope import Legend, datasets, io, load, workflows
from coalscope.report import write_report


@pytest.fixture
def wall():
    return np.asarray(io.read_image("images/a.png")) > 128


def evaluate_segmenter(**options):
    return workflows.evaluate("segmenter.model", "images", "masks", **options)


def test_evaluate_matches_classes_by_name_and_reports_matching(wall):
    expected = load("segmenter.model").score(["images/a.png"], [wall.astype(int)])
    assert evaluate_segmenter().overall == pytest.approx(expected)

    Image.fromarray(np.uint8(~wall)).save("masks/a.png")
    model = load("segmenter.model")
    model.legend_ = Legend({0: "pore", 1: "wall"})
    by_value = workflows.evaluate(model, "images", "masks")
    assert by_value.overall < 0.5 < expected and "0 = pore (by value)" in by_value.notes[0]
    named = evaluate_segmenter(names={"0": "wall", "1": "pore"})
    assert named.overall == pytest.approx(expected) and "1 = pore (by name)" in named.notes[0]

    io.write_mask("masks/a.png", ~wall, names={0: "wall", 1: "pore"}, overwrite=True)
    assert evaluate_segmenter().overall == pytest.approx(expected)


def test_evaluate_accepts_color_mask_without_one_class():
    Image.new("RGB", (96, 96), "red").save("masks/a.png")
    assert evaluate_segmenter().scores["true_percent"].to_dict() == {"pore": 0, "wall": 100}


def test_evaluate_scores_plane_of_stack(working_directory):
    expected, image = evaluate_segmenter().overall, np.asarray(io.read_image("images/a.png"))
    (working_directory / "images/a.png").unlink()
    tifffile.imwrite("images/a.tif", np.stack([image.T, image]), photometric="minisblack")
    assert evaluate_segmenter(plane=1).overall == expected


def test_recorded_scores_appear_in_report():
    iou = evaluate_segmenter(record=True).scores["iou"]["pore"]
    workflows.segment("segmenter.model", "images", "new")
    (model,) = write_report("new", "out")["models"]
    assert f"Tested on 1 other image, its overlap was: pore {iou:.0%}" in model["words"]


def test_evaluate_refuses_to_record_training_images():
    workflows.train_classifier("patches", "m")
    assert "scores overstate its accuracy" in workflows.evaluate("m", "patches").notes[0]
    with pytest.raises(ValueError, match="trained on 10 of these images"):
        workflows.evaluate("m", "patches", record=True)


def test_evaluate_scores_each_subdirectory_and_names_unmatched_files():
    for specimen in "K10", "K2":
        shutil.copytree("images", f"test/images/{specimen}")
        shutil.copytree("masks", f"test/masks/{specimen}")
    shutil.copy("images/a.png", "test/images/K2/b.png")
    shutil.copy("masks/a.png", "test/masks/K10/c.png")
    result = workflows.evaluate("segmenter.model", "test/images", "test/masks")
    assert result.scores.index.unique(0).tolist() == ["K2", "K10", "(all)"]
    assert result.overall == pytest.approx(evaluate_segmenter().overall)
    assert [path.name for path, _ in result.failed] == ["b.png"]
    assert "K10/c.png" in result.notes[1]


def test_strokes_give_no_composition_error():
    strokes = datasets.make_strokes(io.read_mask("masks/a.png"), random_state=0)
    io.write_mask("masks/a.png", strokes, overwrite=True)
    assert evaluate_segmenter(record=True).scores["error"].isna().all()
    assert load("segmenter.model").trained_on_["test"].keys() == {"images", "iou"}


def test_project_directory_records_only_a_test_on_unpainted_images():
    shutil.copytree(Path(__file__).parents[1] / "released/format_2", "released")
    with pytest.raises(ValueError, match=r"trained on 1 of these images, such as a\.png"):
        workflows.evaluate("released/work", "released/images", "released/masks", record=True)
    workflows.evaluate("released/work", "released/test/images", "released/test/masks", record=True)
    assert load("released/work").trained_on_["test"]["images"] == 1
