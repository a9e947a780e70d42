"""The directory of strokes, classes and marks. Nothing here trains."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import hypothesis
import numpy as np
import pytest
import tifffile
from hypothesis import strategies as st
from PIL import Image

from coalscope import io
from coalscope.data import BoundingBox
from coalscope.labelling import Project, Session
from coalscope.labelling.label_array import SparseLabelArray
from coalscope.labelling.project import parse_length

FIELD = BoundingBox(0, 0, 96, 128)
CRASH_SCRIPT = """
import os, time, numpy as np
from coalscope.labelling import Project
from coalscope.data import BoundingBox
project = Project("images", "work", classes="coal")
project.index = 1
project.paint_region(1, BoundingBox(2, 3, 4, 9), np.full((2, 6), 5, np.uint8))
while not os.path.exists("work/strokes/b.ome.tif") and not project.error_message:
    time.sleep(0.01)
os._exit(0)
"""


def count_class_pixels(path):
    mask = io.read_mask(path)
    return {name: int((mask == label).sum()) for label, name in mask.legend.names.items()}


CORNERS = st.tuples(st.integers(0, 1299), st.integers(0, 2099))


@hypothesis.given(st.lists(st.tuples(CORNERS, CORNERS, st.integers(0, 3)), max_size=4))
def test_sparse_array_equals_a_dense_array(rectangles):
    dense = np.zeros((1300, 2100), np.uint8)
    sparse = SparseLabelArray(dense.shape)
    for first, second, number in rectangles:
        box = BoundingBox(*np.minimum(first, second), *np.maximum(first, second) + 1)
        dense[box.to_slices()] = number
        sparse = sparse.replace_region(box, np.full(box.size, number, np.uint8))
    assert np.array_equal(sparse.read_region(BoundingBox.from_size(sparse.size)), dense)
    assert sparse.counts[1:4].tolist() == [(dense == n).sum() for n in (1, 2, 3)]


def test_project_resumes_after_a_crash():
    subprocess.run([sys.executable, "-c", CRASH_SCRIPT], check=True)
    with Project("images", "work", classes="coal") as project:
        assert (project.index, project.get_labels(1).counts[5]) == (1, 12)
        assert project.remaining_steps > 0
        assert len(project.legend.classes) == 5
    assert count_class_pixels("work/strokes/b.ome.tif") == {"resin": 12, "unlabelled": 7988}
    assert io.read_mask("work/strokes/b.ome.tif").legend.having("excluded") == [5]


def test_stroke_files_follow_renaming_and_erasing(strokes):
    with Project("images", "work", classes="a, b, c") as project:
        project.paint_region(0, FIELD, strokes)
        project.save_changes()
        project.update_class(2, "煤, fine", is_counted=True)
        for invalid_name in "A", " ", "unlabelled":
            with pytest.raises(ValueError, match="called"):
                project.update_class(2, invalid_name, is_counted=True)
        with pytest.raises(ValueError, match="no class number 4"):
            project.paint_region(0, FIELD, strokes + 1)
    assert count_class_pixels("work/strokes/a.ome.tif")["煤, fine"] == (strokes == 2).sum()
    with Project("images", "work") as project:
        project.paint_region(0, FIELD, 0 * strokes)
    assert not [*Path("work/strokes").iterdir()]


def test_failed_save_is_reported_and_retried(strokes):
    with Project("images", "work", classes="a, b, c") as project:
        Path("work/strokes").write_text("in the way")
        project.paint_region(0, FIELD, strokes)
        project.submit_save().result()
        assert project.error_message.startswith("Not saved: work/strokes")
        Path("work/strokes").unlink()
    assert count_class_pixels("work/strokes/a.ome.tif")["c"] == (strokes == 3).sum()


def test_labelme_and_qupath_strokes_are_copied_once():
    line = {"label": "Vitrinite", "shape_type": "line", "points": [[10, 20], [60, 20]]}
    Path("images/a.json").write_text(json.dumps({"shapes": [line]}))
    ring = [[0, 0], [10, 0], [10, 10], [0, 10], [0, 0]]
    feature = {
        "geometry": {"type": "Polygon", "coordinates": [ring]},
        "properties": {"objectType": "annotation", "classification": {"name": "pyrite"}},
    }
    Path("images/b.geojson").write_text(json.dumps([feature]))
    Project("images", "work", classes="vitrinite").close()
    with Project("images", "work", strokes="images") as project:
        assert sorted(project.legend.names.values()) == ["pyrite", "vitrinite"]
        assert project.get_labels(0).read_region(FIELD)[20, 30] == 1
        assert project.get_labels(1).counts[2] == 100
        project.paint_region(0, FIELD, np.zeros(FIELD.size, np.uint8))
    with Project("images", "work", strokes="images") as project:
        assert not project.get_labels(0).tiles


def test_masks_among_the_images_are_imported_as_strokes(strokes):
    io.write_mask("images/a_mask.png", np.where(strokes, strokes - 1, 99))
    with Project("images", "work", strokes="images", ignore_label="99") as project:
        assert [path.name for path in project.images.paths] == ["a.png", "b.png"]
        assert np.array_equal(project.get_labels(0).read_region(FIELD), strokes)
        assert project.legend.classes == [0, 1, 2]


def test_strokes_are_bound_to_their_image(strokes):
    with Project("images", "work", classes="a, b, c") as project:
        project.paint_region(0, FIELD, strokes)
        with pytest.raises(FileExistsError, match="another window"):
            Project("images", "work")
    with Project("images/b.png", "work") as project:
        assert [path.name for path in project.images.paths] == ["b.png", "a.png"]
        assert np.array_equal(project.get_labels(1).read_region(FIELD), strokes)
    shutil.copytree("images", "others")
    Image.open("images/a.png").rotate(180).save("others/a.png")
    with pytest.raises(ValueError, match="painted on another image"):
        Project("others", "work")
    Path("work/labelling.state").write_text("{")
    with pytest.raises(ValueError, match="damaged"):
        Project("images", "work")
    Path("work/labelling.state").unlink()
    with pytest.raises(FileExistsError, match="not from coalscope label"):
        Project("images", "work")
    assert count_class_pixels("work/strokes/a.ome.tif")["a"] == (strokes == 1).sum()


def test_shared_marks_follow_their_corner_and_skip_mosaics():
    tifffile.imwrite("images/mosaic.tif", np.zeros((400, 500), np.uint8))
    io.write_mask("images/own_scale.tif", np.zeros((96, 128), np.uint8), pixel_size=2)
    with Project("images", "work") as project:
        project.exclude_region(BoundingBox(86, 100, 200, 125), all_images=True)
        project.exclude_region(BoundingBox(0, 0, 5, 5))
        project.set_scale((90, 50), (90, 100), 25, all_images=True)
    with Project("images", "work") as project:
        images = project.images
        assert images.get_marks(0).boxes == ((86, 100, 96, 125), (0, 0, 5, 5))
        assert images.get_marks(1).boxes == ((70, 72, 80, 97),)
        assert images.get_marks(2).boxes == ()
        assert [*map(images.get_pixel_size, range(4))] == [0.5, 0.5, 0.5, 2]
        project.index = 1
        project.clear_marks()
        assert (images.get_marks(0).boxes, images.get_pixel_size(0)) == (((0, 0, 5, 5),), None)


@pytest.mark.parametrize("text", ["100", " 100 µm", "100μm", "0,1 mm", "１００ um", "100 microns"])  # noqa: RUF001
def test_parse_length_accepts_common_spellings(text):
    assert parse_length(text) == pytest.approx(100)


@pytest.mark.parametrize("text", ["", "1,000", "1.000 µm", "ten", "3 inches", "-5"])
def test_parse_length_rejects_ambiguous_text(text):
    with pytest.raises(ValueError, match=r"length|thousands"):
        parse_length(text)


@pytest.mark.parametrize("name", ["mosaic.tif", "mosaic.bmp"])
def test_mosaic_viewport_follows_the_view(name, monkeypatch):
    monkeypatch.setattr("coalscope.labelling.images.MAX_CACHED_PIXELS", 0)
    mosaic = np.random.default_rng(0).integers(256, size=(300, 8192, 3), dtype=np.uint8)
    Image.fromarray(mosaic).save(name)
    with Session(Project(name, "work", classes="a")) as session:
        session.show_image(0).result()
        session.set_view(BoundingBox(0, 7000, 300, 7600)).result()
        viewport = session.viewport
        assert viewport.box == (0, 5120, 300, 8192)
        assert np.array_equal(viewport.pixels, mosaic[:, 5120:])
        assert np.array_equal(viewport.overview[0], mosaic[::4, ::4])
        session.workspace.paint_region(0, BoundingBox(5, 7160, 6, 7180), np.ones((1, 20), np.uint8))
    assert np.flatnonzero(io.read_mask("work/strokes/mosaic.ome.tif")[5] == 1)[0] == 7160


def test_unreadable_image_is_named_and_others_open():
    Path("images/a.png").write_bytes(b"not an image")
    with Session(Project("images", "work")) as session:
        session.show_image(0).result()
        assert session.viewport is None
        assert "a.png" in session.error_message
        session.show_image(1).result()
        assert (session.viewport.image_size, session.error_message) == ((80, 100), "")


def test_blank_around_imported_strokes_is_not_a_class():
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (90, 90), np.uint8)).save("c.png")
    lines = np.zeros((90, 90), np.uint8)
    lines[20:24, 10:70], lines[60:64, 10:70] = 1, 2
    io.write_mask("c_mask.png", lines)
    with pytest.raises(ValueError, match="--ignore-label 0"):
        Project("c.png", "work", strokes="c_mask.png")
    with Project("c.png", "work", strokes="c_mask.png", ignore_label="0") as project:
        assert project.legend.classes == [1, 2]


def test_class_roles_follow_names_unless_overridden():
    with Project("images", "work", classes="vitrinite, epoxy, x") as project:
        assert project.legend.counted == [1, 3]
        project.update_class(3, "Resin", is_counted=True)  # renamed, with the box untouched
        assert project.legend.counted == [1]
        project.update_class(2, "epoxy", is_counted=True)
        project.update_class(1, "vitrinite", is_counted=False)
        project.update_class(1, "telinite", is_counted=False)
    with Project("images", "work") as project:
        assert project.legend.counted == [2]
        project.update_class(1, "telinite", is_counted=True)
        assert project.legend.get_role(1) == "vitrinite"


def test_resin_that_version_0_2_counted_stays_counted():
    Project("images", "work", classes="coal").close()
    state = json.loads(Path("work/labelling.state").read_text())
    del state["format"]
    Path("work/labelling.state").write_text(json.dumps(state))
    with Project("images", "work") as project:
        assert project.legend.counted == [1, 2, 3, 4, 5]


def test_specimen_subdirectories_may_repeat_file_names(strokes):
    for specimen, angle in ("K10", 0), ("K2", 180):
        Path("lab", specimen).mkdir(parents=True)
        Image.open("images/a.png").rotate(angle).save(f"lab/{specimen}/a.png")
    with Project("lab", "work", classes="a, b, c") as project:
        assert project.images.names == ["K2/a.png", "K10/a.png"]
        project.paint_region(0, FIELD, strokes * (strokes == 1))
        project.paint_region(1, FIELD, strokes)
    with Project("lab/K10", "work") as project:
        assert project.images.names == ["a.png", "K2/a.png"]
        assert np.array_equal(project.get_labels(0).read_region(FIELD), strokes)
    with Project("lab", "copy", strokes="work/strokes") as project:
        assert [np.count_nonzero(project.get_labels(k).counts) for k in (0, 1)] == [1, 3]
