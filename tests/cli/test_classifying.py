import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy import ndimage

from coalscope import MFDFA2D, io, load, save

SIGMAS = {"=fine": 0, "丝质体": 2}


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory, run_command):
    """Two classes of texture, and a model trained on them."""
    root, rng = tmp_path_factory.mktemp("lab"), np.random.default_rng(0)
    for name, sigma in SIGMAS.items():
        (root / "classes" / name).mkdir(parents=True)
        for index in range(8):
            image = ndimage.gaussian_filter(rng.integers(0, 256, (64, 64), np.uint8), sigma)
            Image.fromarray(image).save(root / "classes" / name / f"{index}.png")
    result = run_command("train-classifier", root / "classes", "-o", root / "model")
    assert "Held-out scores on 4 of 16 images" in result.stdout
    (root / "images").mkdir()
    shutil.copy(root / "classes/=fine/0.png", root / "images/-a.png")
    shutil.copy(root / "classes/丝质体/0.png", root / "images/煤.png")
    return root


def test_classify_escapes_formulas_and_skips_current_table(run_command, working_directory):
    def run_again(model="model", status=0):
        return run_command("classify", model, "images", "-o", "classes.csv", status=status)

    (working_directory / "images/bad.png").touch()
    assert "bad.png is empty" in run_again(status=1).stderr
    first_bytes = (working_directory / "classes.csv").read_bytes()
    table = pd.read_csv("classes.csv")
    assert first_bytes.startswith(b"\xef\xbb\xbf")
    assert table[["file", "class"]].to_numpy().tolist() == [
        ["'-a.png", "'=fine"],
        ["煤.png", "丝质体"],
    ]
    shutil.copy("classes/=fine/1.png", "images/bad.png")
    assert "3 done, 0 up to date" in run_again().stdout
    (working_directory / "images/bad.png").unlink()
    assert "2 done, 0 up to date" in run_again().stdout
    assert "0 done, 2 up to date" in run_again().stdout
    assert pd.read_csv("classes.csv").drop(columns="stamp").equals(table.drop(columns="stamp"))
    save(load("model").set_params(match_light=False), "other")
    assert "2 done, 0 up to date" in run_again("other").stdout


def test_features_equal_estimator_and_keep_other_directories(run_command, working_directory):
    Image.new("L", (64, 64)).save("images/black.png")
    Image.fromarray(np.eye(8, dtype=np.uint8)).save("images/tiny.png")
    (working_directory / "images/empty.png").touch()
    assert len(run_command("features", "images", "-o", "f.csv", status=1).stderr.splitlines()) == 3
    extractor = MFDFA2D(standardize=False)
    expected = extractor.fit_transform(["images/-a.png", "images/煤.png"])
    np.testing.assert_allclose(
        pd.read_csv("f.csv")[extractor.get_feature_names_out()], expected, 1e-6
    )
    run_command("features", "classes/丝质体", "-o", "f.csv")
    assert "0 done, 8 up to date" in run_command("features", "classes/丝质体", "-o", "f.csv").stdout
    assert pd.read_csv("f.csv")["folder"].value_counts().to_dict() == {
        "classes/丝质体": 8,
        "images": 2,
    }


@pytest.mark.parametrize(
    "edit", [lambda text: "a,b\n1,2\n", lambda text: text.replace("fine", "x")]
)
def test_classify_refuses_edited_table(run_command, working_directory, edit):
    run_command("classify", "model", "images", "-o", "c.csv")
    (working_directory / "c.csv").write_text(
        edited_text := edit((working_directory / "c.csv").read_text("utf-8")), "utf-8"
    )
    assert (
        "c.csv was edited"
        in run_command("classify", "model", "images", "-o", "c.csv", status=1).stderr
    )
    assert (working_directory / "c.csv").read_text("utf-8") == edited_text


def test_evaluate_scores_classifier(run_command, working_directory):
    shutil.copy("images/煤.png", "classes/=fine/misfiled.png")
    assert f"Accuracy: {16 / 17:.3f}" in run_command("evaluate", "model", "classes").stdout


def test_segment_accepts_classifier(run_command, working_directory):
    run_command("segment", "model", "images", "-o", "labels")
    assert io.class_names("labels/煤_labels.ome.tif")[1] == "丝质体"
    assert "丝质体: 50.0%" in run_command("report", "labels", "-o", "report").stdout
