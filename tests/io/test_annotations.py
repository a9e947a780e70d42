import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image
from skimage.measure import points_in_poly

from coalscope import io


def create_ring(left, top, right, bottom):
    return [[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]


def create_feature(name, *rings, kind="Polygon"):
    geometry = {"type": kind, "coordinates": rings}
    return {"geometry": geometry, "properties": {"classification": {"name": name}} if name else {}}


def create_labelme(*shapes):
    shapes = [
        {"label": name, "points": points, "shape_type": "rectangle"} for name, points in shapes
    ]
    return {"shapes": shapes, "imageHeight": 20, "imageWidth": 30}


@pytest.fixture
def write_json(tmp_path):
    def write_json(document, name="a.geojson", encoding="utf-8"):
        (tmp_path / name).write_text(json.dumps(document, ensure_ascii=False), encoding)
        return tmp_path / name

    return write_json


@pytest.mark.parametrize("wrap", [list, lambda features: {"features": features}])
def test_geojson_draws_holes_islands_and_nested_areas(write_json, wrap):
    features = [
        create_feature(
            "inert", [create_ring(2, 2, 4, 4)], [create_ring(8, 8, 10, 10)], kind="MultiPolygon"
        ),
        create_feature("wall", create_ring(1, 1, 25, 18), create_ring(6, 6, 12, 12)),
        create_feature(None, create_ring(0, 0, 30, 20)),
    ]
    expected = np.zeros((20, 30), int)
    expected[1:18, 1:25], expected[6:12, 6:12] = 2, 0
    expected[2:4, 2:4] = expected[8:10, 8:10] = 1
    path = write_json(wrap(features))
    assert_array_equal(io.read_mask(path, shape=(20, 30)), expected)
    assert io.class_names(path) == {0: "background", 1: "inert", 2: "wall"}


@pytest.mark.parametrize("seed", range(5))
def test_polygon_covers_pixels_with_centers_inside(write_json, seed):
    ring = np.random.default_rng(seed).uniform(-5, 35, (9, 2))
    centers = np.indices((20, 30))[::-1].reshape(2, -1).T + 0.5
    mask = io.read_mask(write_json(create_feature("a", ring.tolist())), shape=(20, 30))
    assert_array_equal(mask.ravel(), points_in_poly(centers, ring))


def test_geojson_takes_size_from_adjacent_image(write_json, tmp_path):
    path = write_json([create_feature("a", create_ring(1, 1, 5, 5))])
    with pytest.raises(ValueError, match=r"a\.geojson.*shape="):
        io.read_mask(path)
    Image.new("L", (30, 20)).save(tmp_path / "a.tif")
    assert io.read_mask(path).shape == (20, 30)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_labelme_names_are_numbered_across_files(write_json, encoding):
    two_classes = create_labelme(("孔", [[9, 9], [0, 0]]), ("wall", [[20, 0], [29, 4]]))
    with_hole = create_labelme(("孔 ", [[0, 0], [9, 9]]), ("_background_", [[2, 2], [3, 3]]))
    paths = [write_json(two_classes, "a.json", encoding), write_json(with_hole, "b.json", encoding)]
    assert io.class_names(paths) == {0: "background", 1: "wall", 2: "孔"}
    counts = [np.bincount(mask.ravel()).tolist() for mask in io.read_masks(paths)]
    assert counts == [[450, 50, 100], [504, 0, 96]]
    assert set(np.unique(io.read_mask(paths[1], names={7: "孔"}))) == {0, 7}


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"images": [], "annotations": []}, "neither LabelMe"),
        ([create_feature(None, create_ring(1, 1, 5, 5))], "no area with a classification"),
        ([create_feature("a", create_ring(100, 100, 500, 500))], "no shape inside"),
        (create_labelme(("a", [[0, 0], [None, 3]])), "coordinate"),
        (create_labelme((None, [[0, 0], [3, 3]])), "no label"),
        ({**create_labelme(), "imageHeight": 10**9}, "the limit"),
    ],
)
def test_unusable_annotation_error_names_file(write_json, document, message):
    with pytest.raises(ValueError, match=f"a.geojson.*{message}"):
        io.read_mask(write_json(document), shape=(20, 30))


def test_class_names_differing_by_case_are_rejected(write_json):
    def write_classes(*names):
        return write_json(create_labelme(*[(name, [[0, 0], [3, 3]]) for name in names]), "a.json")

    assert io.class_names(write_classes("r\u00e9sine", "re\u0301sine")) == {
        0: "background",
        1: "résine",
    }
    with pytest.raises(ValueError, match="'Pore' and 'pore'"):
        io.read_mask(write_classes("pore", "Pore"))
    assert io.read_mask(write_classes("pore", "Pore"), names={1: "pore", 2: "Pore"}).max() == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"shapes": [\n{"label": "a",}]}', "not valid JSON.* line 2 column 14"),
        ("", "not valid JSON"),
        ("7", "neither LabelMe"),
        ('{"shapes": [{"label": "a"}], "imageHeight": 5, "imageWidth": 5}', "faulty shape.*points"),
    ],
)
def test_malformed_json_error_gives_position(tmp_path, text, message):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(ValueError, match=f"a.json.*{message}"):
        io.read_mask(tmp_path / "a.json")
