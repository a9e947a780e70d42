import json
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from coalscope import io, load, save

COLORS = np.uint8([[0, 0, 255], [255, 0, 0]])


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory, run_command):
    """Images with colour masks, and a model briefly trained on them."""
    root, rng = tmp_path_factory.mktemp("lab"), np.random.default_rng(0)
    for subdirectory in ("images", "masks"):
        (root / subdirectory).mkdir()
    for name in ("a_1", "b_1"):
        mask = np.kron(rng.integers(0, 2, (7, 6)), np.ones((16, 16), int))
        image = (60 + 120 * mask + rng.integers(0, 20, mask.shape)).astype(np.uint8)
        Image.fromarray(image).save(root / "images" / f"{name}.png")
        Image.fromarray(COLORS[mask]).save(root / "masks" / f"{name}_mask.png")
    options = ["--max-steps", 2, "--name", "#0000ff=pore", "--name", "1=焦炭", "-o", root / "model"]
    result = run_command("train-segmenter", root / "images", root / "masks", *options)
    iou = np.nanmean([*load(root / "model").validation_scores_.values()])
    assert f"Held-out mean IoU: {iou:.3f}" in result.output
    return root


def test_segment_then_report_with_default_options(run_command, working_directory):
    run_command("segment", "model", "images", "-o", "labels", "--pixel-size", 0.5)
    labels = io.read_mask("labels/a_1_labels.ome.tif")
    np.testing.assert_array_equal(labels, load("model").predict(["images/a_1.png"])[0])
    run_command("report", "labels", "-o", "report")
    record = json.loads((working_directory / "report/report.json").read_bytes())
    assert [row["class"] for row in record["composition"]] == ["pore", "焦炭"]
    assert record["fields"][0]["percent"] == pytest.approx(100 * (labels == 0).mean())
    assert record["fields"][0]["pixel_size_um"] == 0.5
    assert "max_steps=2" in record["models"][0]["estimator"]
    page = (working_directory / "report/report.html").read_text("utf-8")
    assert page.count("<img") == 4 and record["regions"]


def test_segment_processes_only_missing_or_stale_labels(run_command, working_directory):
    def run_again(model="model", status=0):
        return run_command("segment", model, "images", "-o", "labels", status=status)

    (working_directory / "images/0.png").write_text("not a picture")
    result = run_again(status=1)
    assert "0.png" in result.stderr
    assert "2 done, 0 up to date, 1 failed" in result.stdout
    (working_directory / "images/0.png").unlink()
    assert "0 done, 2 up to date" in run_again().stdout
    (working_directory / "labels/a_1_labels.ome.tif").unlink()
    assert "1 done, 1 up to date" in run_again().stdout
    shutil.copy("images/a_1.png", "images/b_1.png")
    assert "1 done, 1 up to date" in run_again().stdout
    save(load("model").set_params(overlap=64), "other")
    assert "2 done, 0 up to date" in run_again("other").stdout


def test_segment_corrects_by_specimen_and_refuses_unless_forced(run_command, working_directory):
    for name, gain in ("images/b_1.png", 0.6), ("images/b_2.png", 0), ("images/mirror.png", 0):
        image = gain * np.asarray(Image.open("images/a_1.png")) + 220 * (gain == 0)
        Image.fromarray(np.uint8(image + 0.5)).save(name)
    options = ["-o", "labels", "--specimen", "A=a_*", "--specimen", "B=b_*"]
    command = "segment", "model", "images", *options, "--mirror", "images/mirror.png"
    result = run_command(*command, status=1)
    assert "b_1.png: corrected: shading, exposure x0.6" in result.stdout
    assert "2 done, 0 up to date, 1 failed" in result.stdout
    assert "b_2.png is unlike the training images" in result.stderr
    assert "unfamiliar: it is blank" in run_command(*command, "--force").stdout
    assert "light matching is off" in run_command(*command, "--force", "--no-match-light").stdout


def test_segment_replaces_only_labels_of_same_image(run_command, working_directory):
    run_command("segment", "model", "images", "-o", "labels")
    io.write_mask("labels/a_1_labels.ome.tif", np.eye(5, dtype=int), overwrite=True)
    (working_directory / "masks/b_1_mask.png").rename(working_directory / "b_1.png")
    initial_bytes = {path: path.read_bytes() for path in working_directory.glob("labels/**/*.tif")}
    assert (
        "not from coalscope"
        in run_command("segment", "model", "images", "-o", "labels", status=1).stderr
    )
    assert (
        "another image"
        in run_command("segment", "model", "b_1.png", "-o", "labels", status=1).stderr
    )
    assert {path: path.read_bytes() for path in initial_bytes} == initial_bytes


def test_evaluate_by_specimen_numbers_colors_as_in_training(run_command, working_directory):
    Image.new("RGB", (96, 112), "red").save("masks/b_1_mask.png")
    (working_directory / "masks/a_1_mask.png").unlink()
    result = run_command(
        "evaluate", "model", "images", "masks", "--specimen=B=b_*", "-o", "s.csv", status=1
    )
    assert "a_1.png has no usable mask" in result.stderr
    row = pd.read_csv("s.csv", index_col=[0, 1]).loc["B", "焦炭"]
    predicted_fraction = load("model").predict(["images/b_1.png"]).mean()
    assert row[["true_percent", "error", "iou"]].tolist() == pytest.approx(
        [100, 100 * predicted_fraction - 100, predicted_fraction], abs=1e-4
    )


def test_classify_rejects_segmenter(run_command, working_directory):
    assert (
        "coalscope segment"
        in run_command("classify", "model", "images", "-o", "c.csv", status=1).stderr
    )


def test_renamed_class_still_matches_mask_color(working_directory):
    X, y = io.read_pairs("images", "masks", paths=True)
    model = load("model")
    assert model.score(X, y) == model.score(X, [np.asarray(io.read_image(x)) // 128 for x in X])
    assert model.set_params(warm_start=True).fit(X, y).class_names_ == {0: "pore", 1: "焦炭"}


def test_report_names_and_excludes_stale_labels(run_command, working_directory):
    def report_fields(status):
        errors = run_command("report", "labels", "-o", "report", status=status).stderr
        return {*pd.read_csv("report/fields.csv")["file"].str[0]}, errors

    run_command("segment", "model", "images", "-o", "labels", "--pixel-size", 0.467)
    shutil.move("images/a_1.png", "images/c_1.png")
    assert report_fields(0)[0] == {"a", "b"}
    assert "0.467 µm, typed" in (working_directory / "report/report.html").read_text("utf-8")
    run_command("segment", "model", "images", "-o", "labels")
    Image.open("images/b_1.png").rotate(180).save("images/b_1.png")
    measured, errors = report_fields(1)
    assert measured == {"c"}
    assert "a_1.png was renamed" in errors and "b_1.png has changed" in errors
    (working_directory / "images/b_1.png").unlink()
    assert "b_1.png is gone" in report_fields(1)[1]
    shutil.rmtree("images")
    assert report_fields(1)[0] == {"b", "c"}


def test_evaluate_scores_unfamiliar_image(run_command, working_directory):
    Image.new("L", (96, 112), 0).save("images/b_1.png")
    run_command("segment", "model", "images/b_1.png", "-o", "labels", status=1)
    with pytest.warns(UserWarning, match="b_1.png"):
        assert "Mean IoU" in run_command("evaluate", "model", "images", "masks").stdout
