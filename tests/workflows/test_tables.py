import errno
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tifffile
from PIL import Image

from coalscope import MFDFA2D, MaceralClassifier, io, workflows
from coalscope.io import Raster
from coalscope.texture import extraction


def test_concurrent_run_into_same_table_is_refused(monkeypatch):
    extract = MFDFA2D.fit_transform

    def extract_during_second_run(self, X):
        with pytest.raises(FileExistsError, match=r"f\.csv is being written by another run"):
            workflows.features("patches/coarse", "f.csv", "paper")
        return extract(self, X)

    with monkeypatch.context() as patch:
        patch.setattr(MFDFA2D, "fit_transform", extract_during_second_run)
        workflows.features("patches/fine", "f.csv", "paper")
    workflows.features("patches/coarse", "f.csv", "paper")
    assert len(pd.read_csv("f.csv")) == 10


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
@pytest.mark.parametrize(
    "job",
    [
        lambda: workflows.features("patches/fine", "out"),
        lambda: workflows.classify("maceral.model", "patches/fine", "out"),
        lambda: workflows.evaluate("maceral.model", "patches", output="out"),
        lambda: workflows.train_classifier("patches", "out"),
        lambda: workflows.train_segmenter("images", "masks", "out"),
    ],
)
def test_unwritable_output_fails_before_reading_images(monkeypatch, job, code):
    def raise_os_error(*_):
        raise OSError(code, "refused")

    monkeypatch.setattr(Path, "write_bytes", raise_os_error)
    monkeypatch.setattr(Raster, "stored", lambda *_: pytest.fail("An image was read."))
    with pytest.raises(OSError) as raised:
        job()
    assert (raised.value.errno, raised.value.filename) == (code, "out")


@pytest.mark.parametrize(
    "job",
    [
        lambda: workflows.features("patches/coarse", "out", "paper"),
        lambda: workflows.classify("maceral.model", "patches/coarse", "out"),
        lambda: workflows.train_classifier("patches", "out"),
    ],
)
def test_each_file_is_decoded_once(monkeypatch, job):
    from PIL.PngImagePlugin import PngImageFile

    extraction.FEATURE_CACHE.clear()  # cached features need no decoding
    decoded, load_end = [], PngImageFile.load_end
    monkeypatch.setattr(PngImageFile, "load_end", lambda self: decoded.append(load_end(self)))
    assert len(job().done) == len(decoded)


def test_classify_updates_rows_when_plane_changes():
    planes = [io.read_image(f"patches/{name}/0.png") for name in ("coarse", "fine")]
    tifffile.imwrite("stack.tif", np.stack(planes), photometric="minisblack")
    assert "--plane" in workflows.classify("maceral.model", "stack.tif", "c.csv").problems[0]
    for plane, name in enumerate(["coarse", "fine"]):
        workflows.classify("maceral.model", "stack.tif", "c.csv", plane=plane)
        assert pd.read_csv("c.csv")["class"].tolist() == [name]


def test_classify_groups_by_specimen_and_marks_unfamiliar_images(monkeypatch):
    model = MaceralClassifier().fit(*io.read_class_folders("patches"))
    Image.new("L", (32, 32), 128).save("patches/fine/blank.png")
    predict, group_sizes = MaceralClassifier.predict_proba, []

    def record_groups(self, X, **arguments):
        assert len(set(arguments["groups"])) == 1
        group_sizes.append(len(X))
        return predict(self, X, **arguments)

    monkeypatch.setattr(MaceralClassifier, "predict_proba", record_groups)
    specimens = {"A": "0,1", "B": "2,3,4,blank"}
    result = workflows.classify(model, "patches/fine", "c.csv", specimens=specimens)
    table = pd.read_csv("c.csv")
    assert group_sizes == [2, 4] and "".join(table["specimen"]) == "AABBBB"
    assert table["file"][table["familiarity"] == "unfamiliar"].tolist() == ["blank.png"]
    assert "such as blank.png" in result.notes[0]


def test_classify_takes_subdirectories_as_specimens():
    Path("patches/fine/scan.vsi").write_bytes(bytes(100))
    result = workflows.classify("maceral.model", "patches", "c.csv")
    table = pd.read_csv("c.csv")
    assert table["specimen"].tolist() == table["class"].tolist() == ["coarse"] * 5 + ["fine"] * 5
    assert [path.name for path, _ in result.failed] == ["scan.vsi"]


def test_table_outside_home_directory_does_not_name_user(working_directory, monkeypatch):
    home = working_directory / "user_name"
    shutil.copytree("patches/fine", home / "fine")
    monkeypatch.setattr(Path, "home", lambda: home)
    results = [workflows.features(home / "fine", "f.csv", "paper") for _ in range(2)]
    assert [len(result.done) for result in results] == [5, 0]
    (directory,) = set(pd.read_csv("f.csv")["folder"])
    assert directory.startswith("fine (") and "user_name" not in directory
